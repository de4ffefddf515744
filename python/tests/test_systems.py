"""Linear systems of a reduction: `LazyTensor.solve`, `KernelSolve` and `Reduction.solve`."""

import numpy as np
import pytest
from numpy.linalg import LinAlgError, norm
from numpy.testing import assert_allclose

from keopsc import Reduction, _native
from keopsc.numpy import KernelSolve, LazyTensor, Vi, Vj


def gram(x):
    return np.exp(-((x[..., :, None, :] - x[..., None, :, :]).astype(float) ** 2).sum(-1))


def lazy(x):
    return (-LazyTensor(x[..., :, None, :]).sqdist(LazyTensor(x[..., None, :, :]))).exp()


@pytest.fixture
def iterations(monkeypatch):
    """Those of each solve."""
    counts, solve = [], _native.solve_system

    def counting(*arguments):
        solution, ending = solve(*arguments)
        counts.append(ending[0])
        return solution, ending

    monkeypatch.setattr(_native, "solve_system", counting)
    return counts


def test_single_precision_meets_eps_or_raises(random):
    x, b = random(500, 2).astype(np.float32), random(500, 1).astype(np.float32)
    for settings in {"alpha": 1e-5, "eps": 1e-6}, {"alpha": 1e-5}, {}, {"alpha": 1e-2, "eps": 1e-7}:
        with pytest.raises(LinAlgError, match="residual"):
            lazy(x).solve(b, **settings)
    for alpha, eps in (1e-2, 1e-4), (10, 1e-6):
        found = lazy(x).solve(b, alpha=alpha, eps=eps)
        assert found.dtype == np.float32 and norm(gram(x) @ found + alpha * found - b) <= eps * norm(b)


def test_any_formula_is_preconditioned(random, iterations):
    x, w, b = random(1000, 2) * 3, 1 + random(1000, 1), random(1000, 2)
    solver = KernelSolve(
        "y2 = Exp(-SqDist(y,Var(1,2,1))*Pm(4,1)); # scaled\n y2*x*Vj(3,1)*Var(5,2,0)",
        ["y=Vi(2)", "z=Vj(2)", "x=Vi(1)", "u=Vj(1)", "g=Pm(1)", "a=Vi(2)"],
        "a",
    )
    found = solver(x, x, w, w, np.ones(1), b, alpha=1e-5)
    assert norm(gram(x) * w * w.T @ found + 1e-5 * found - b) <= 1e-6 * norm(b)
    rough = (-Vi(x).sqdist(Vj(x)).sqrt()).exp().solve(b, alpha=1e-4)
    assert norm(np.exp(-np.sqrt(-np.log(gram(x)))) @ rough + 1e-4 * rough - b) <= 1e-6 * norm(b)
    assert len(iterations) == 2 and max(iterations) <= 10


def test_a_matrix_valued_kernel_is_preconditioned(random, iterations):
    x, b, matrix = random(100, 2), random(100, 2), np.array([[2.0, 1.0], [1.0, 3.0]])
    product = Reduction("Exp(-SqDist(x,y))*MatVecMult(m,a)", i="x", j="y a")
    found = product.solve("a", x=x, y=x, a=b, m=matrix.ravel(), alpha=1e-4, eps=1e-9)
    assert_allclose(found.ravel(), np.linalg.solve(np.kron(gram(x), matrix) + 1e-4 * np.eye(200), b.ravel()), atol=1e-3)
    assert max(iterations) <= 10


@pytest.mark.parametrize("count", [20, 150])
def test_batches_take_a_plain_right_side(random, count):
    x, b = random(3, 1, count, 2), random(3, 2, count, 2)
    for points in x, x[:1]:
        expected = np.linalg.solve(gram(points) + 0.01 * np.eye(count), b)
        assert_allclose(lazy(points).solve(b, alpha=0.01, eps=1e-10), expected, atol=1e-6)


def test_indefinite_systems_and_blocks_are_solved(random):
    x, b = random(150, 2), random(150, 1)
    distances = np.sqrt(((x[:, None] - x) ** 2).sum(-1))
    assert norm(distances @ Vi(x).sqdist(Vj(x)).sqrt().solve(b, alpha=0) - b) <= 1e-6 * norm(b)
    product = Reduction("Exp(-SqDist(x,y))*a", i="x", j="y a")
    found = product.solve("a", x=x, y=x, a=b, alpha=0.1, eps=1e-10, blocks=[[50, 50], [100, 100]])
    assert_allclose(found[:50], np.linalg.solve(gram(x[:50]) + 0.1 * np.eye(50), b[:50]), atol=1e-7)


def test_what_cannot_be_solved_is_named(random):
    x, b = random(150, 2), random(150, 1)
    with pytest.raises(ValueError, match="not linear in `a`"):
        Reduction("SqDist(x,y)+a", i="x", j="y a").solve("a", x=x, y=x, a=b)
    with pytest.raises(ValueError, match="not square"):
        Reduction("SqDist(x,y)*a", i="x", j="y a").solve("a", x=x[:9], y=x, a=b)
    with pytest.raises(ValueError, match="plain sum"):
        Reduction("SqDist(x,y)*a", "Max", i="x", j="y a").solve("a", x=x, y=x, a=b)
    with pytest.raises((LinAlgError, ValueError), match="finite|NaN"):
        lazy(x * np.nan).solve(b, alpha=1)
