"""The solvers, against dense NumPy."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.linalg import cg, eigsh, svds

from keopsc import KeopscWarning
from keopsc.sklearn import FalkonRegressor
from keopsc.solve import Cholesky, Falkon, Kernel, Model, Operator, Ridge, sinkhorn

KERNEL = Kernel("gaussian", sigma=0.3)


def gram(x, y):
    return np.exp(-((x[:, None] - y) ** 2).sum(-1) / (2 * 0.3**2))


def test_falkon_solves_its_system_and_its_model_is_kept(random, tmp_path):
    x, y, stages = random(200, 2), random(200, 2), set()
    falkon = Falkon(KERNEL, x, y, centers=15, jitter=0, tolerance=1e-11)
    model = falkon.fit(1e-3, progress=lambda stage, *_: stages.add(stage))
    k, centres = gram(x, x[falkon.center_rows]), x[falkon.center_rows]
    expected = k @ np.linalg.solve(k.T @ k / 200 + 1e-3 * gram(centres, centres), k.T @ y / 200)
    assert_allclose(model.predict(x), expected, atol=1e-7)
    assert model.outcome.converged and len(stages) > 1
    assert falkon.costs.peak_bytes <= falkon.costs.planned_bytes
    model.save(tmp_path / "model")
    for copy in Model.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert_array_equal(copy.predict(x), model.predict(x))


def test_both_ways_to_solve_a_ridge_regression(random):
    x, y = random(60, 2), random(60)
    matrix = gram(x, x) + 0.1 * np.eye(60)
    factor = Cholesky(KERNEL, x, 0.1)
    assert_allclose(factor.solve(y), np.linalg.solve(matrix, y))
    assert_allclose(factor.log_determinant, np.linalg.slogdet(matrix)[1])
    assert_allclose(Ridge(KERNEL, x, y).fit(0.1).coefficients[:, 0], np.linalg.solve(matrix, y), atol=1e-7)


def test_a_factor_is_pickled_with_its_values(random):
    for x in random(200, 2), random(30, 2).astype(np.float32):
        factor = Cholesky(KERNEL, x, 0.1)
        copy = pickle.loads(pickle.dumps(factor))
        assert_array_equal(copy.solve(x), factor.solve(x))
        assert copy.costs.pairs_evaluated == 0 and copy.log_determinant == factor.log_determinant


def test_scipy_takes_an_operator(random):
    x, y, b = random(80, 2), random(50, 2), random(80)
    square, matrix = pickle.loads(pickle.dumps(Operator(KERNEL, x, ridge=0.1))), gram(x, x) + 0.1 * np.eye(80)
    assert_allclose(eigsh(square, 3)[0], np.linalg.eigvalsh(matrix)[-3:])
    assert_allclose(cg(square, b, rtol=1e-12)[0], np.linalg.solve(matrix, b), atol=1e-9)
    wide = Operator(KERNEL, x, y)
    assert_allclose(svds(wide, 2)[1], np.linalg.svd(gram(x, y))[1][1::-1])
    assert_allclose(wide @ np.eye(50, dtype=int), gram(x, y), atol=1e-14)
    assert_allclose((1j * b) @ wide, 1j * (wide.T @ b))
    blocks = Operator(Kernel("Exp(-SqDist(x,y)/0.18)*m", m=[1, 2, 3, 4]), x, y)
    assert_allclose(blocks.T @ np.eye(160), np.kron(gram(x, y), [[1, 2], [3, 4]]).T, atol=1e-13)
    with pytest.raises(ValueError, match=r"shape \(80, 50\)"):
        wide @ b


def test_the_divergence_of_a_shift_is_half_its_square(random):
    x = random(50, 2)
    divergence = sinkhorn(x, x + [0.5, 0], blur=0.2, gradients=(True, False), extra_iterations=500, tolerance=1e-9)
    assert_allclose(divergence.value, 0.125, rtol=1e-5)
    assert_allclose(divergence.point_gradients[0].sum(0), [-0.5, 0], atol=1e-5)


def test_failures_say_why(random, tmp_path):
    x, y = random(100, 2), random(100)
    with pytest.warns(KeopscWarning, match="residual"):
        Falkon(KERNEL, x, y, centers=20, max_iterations=1).fit(1e-9)
    with pytest.raises(ZeroDivisionError):
        Falkon(KERNEL, x, y, centers=20).fit(1e-3, progress=lambda *_: 1 / 0)
    x[3, 1] = np.nan
    with pytest.raises(ValueError, match="row 3"):
        Falkon(KERNEL, x, y, centers=20).fit(1e-3)
    (tmp_path / "model").write_bytes(b"nothing")
    with pytest.raises(ValueError, match="model"):
        Model.load(tmp_path / "model")


def test_a_fit_and_a_prediction_keep_the_digits_of_their_inputs():
    x, times = np.float32([[0], [1]]), np.array([1700000000, 1700000010])
    model = Falkon(Kernel("gaussian", sigma=0.01), x, times, centers=2).fit(1e-14)
    assert_allclose(np.diff(model.predict(x).ravel()), 10, rtol=1e-3)
    far = Falkon(Kernel("gaussian", sigma=1.0), np.float32([[2**24]]), np.float32([1]), centers=1).fit(1e-6)
    assert_allclose(far.predict(np.array([[2**24 + 1.0]])), np.exp(-0.5), rtol=1e-4)
    with pytest.raises(ValueError, match="1700000000000000001 in `X`"):
        FalkonRegressor().fit(np.array([[0], [1700000000000000001]]), [0, 1])
