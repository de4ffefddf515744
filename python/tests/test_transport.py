"""Optimal transport, against POT's converged results and against exact assignments."""

import pickle

import numpy as np
import ot
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from scipy.special import kl_div

from keopsc import KeopscWarning
from keopsc.solve import sinkhorn

SCALE = np.array([1.0, 2.0])


def log_cost(d):
    return np.log1p(((d / SCALE) ** 2).sum(-1)) + 0.3 * d[..., 0]


# The options, and the cost and its slope as functions of x - y. The last is not symmetric.
COSTS = {
    "p=2": ({}, lambda d: (d**2).sum(-1) / 2, lambda d: d),
    "p=1": ({"p": 1}, lambda d: np.hypot(*d.T).T, lambda d: d / np.maximum(np.hypot(*d.T).T, 1e-300)[..., None]),
    "formula": (
        {"cost": "d=x-y; Log1p(SqNorm2(d/s))+0.3*Elem(d,0)", "s": SCALE},
        log_cost,
        lambda d: 2 * d / SCALE**2 / (1 + ((d / SCALE) ** 2).sum(-1, keepdims=True)) + [0.3, 0],
    ),
}


@pytest.fixture
def clouds(random):
    a, b = random(30), random(41)
    return random(30, 2), random(41, 2) + 0.2, a / a.sum(), b / b.sum()


def reference(cost, slope, x, y, a, b, eps, rhos):
    """The primal value of POT's plan, the plan, and the gradients by x and y."""
    d = x[:, None] - y
    if rhos == [np.inf] * 2:
        plan = ot.sinkhorn(a, b, cost(d), eps, method="sinkhorn_log", numItermax=100_000, stopThr=1e-13)
    else:
        plan = ot.unbalanced.sinkhorn_unbalanced(a, b, cost(d), eps, rhos, numItermax=100_000, stopThr=1e-14)
    misses = zip(rhos, (plan.sum(1), plan.sum(0)), (a, b), strict=True)
    value = (plan * cost(d)).sum() + eps * kl_div(plan, np.outer(a, b)).sum()
    value += sum(rho * kl_div(own, given).sum() for rho, own, given in misses if rho < np.inf)
    forces = plan[..., None] * slope(d)
    return value, plan, forces.sum(1), -forces.sum(0)


@pytest.mark.parametrize("debias", [False, True])
@pytest.mark.parametrize("reach", [(None, None), (0.7, 0.7), (0.5, None), (None, 0.5), (0.4, 1.1)])
@pytest.mark.parametrize("name", COSTS)
def test_values_plans_and_gradients_are_pots(clouds, name, reach, debias):
    (options, *cost), (x, y, a, b), eps = COSTS[name], clouds, 0.03
    b = b if reach == (None, None) else 1.4 * b
    rhos = [np.inf if own is None else own ** options.get("p", 2) for own in reach]
    value, plan, by_x, by_y = reference(*cost, x, y, a, b, eps, rhos)
    if debias:
        of_x, of_y = reference(*cost, x, x, a, a, eps, rhos), reference(*cost, y, y, b, b, eps, rhos)
        value += eps / 2 * (a.sum() - b.sum()) ** 2 - (of_x[0] + of_y[0]) / 2
        by_x, by_y = by_x - (of_x[2] + of_x[3]) / 2, by_y - (of_y[2] + of_y[3]) / 2
    options = options | {"a": a, "b": b, "epsilon": eps, "reach": reach, "debias": debias, "gradients": (True, True)}
    for tolerance, slack in (1e-9, 1e-8), (None, 3e-3):
        found = sinkhorn(x, y, tolerance=tolerance, **options)
        assert_allclose(found.value, value, rtol=slack / 10, atol=1e-10)
        assert np.abs(found.plan @ np.eye(len(y)) - plan).sum() < slack
        for own, other in zip(found.point_gradients, (by_x, by_y), strict=True):
            assert np.abs(own - other).sum() < slack


@pytest.mark.parametrize(("dtype", "counts"), [(np.float64, (60, 60)), (np.float32, (60, 60)), (np.float32, (75, 50))])
def test_it_tends_to_the_exact_transport(random, dtype, counts):
    x, y = (random(count, 2).astype(dtype) for count in counts)
    costs = cdist(x, y, "sqeuclidean") / 2
    exact = ot.emd2([], [], costs)
    errors = [sinkhorn(x, y, blur, debias=False).value / exact - 1 for blur in (0.1, 0.01, 1e-3, 1e-4)]
    assert errors[0] > errors[1] > 10 * abs(errors[2]) and abs(errors[3]) < 2e-3
    plan = sinkhorn(x, y, 1e-4).plan
    for found, count in zip(plan.marginals(), counts, strict=True):
        assert np.abs(found - 1 / count).sum() < 1e-3
    if counts[0] == counts[1]:
        assert plan.largest().indices.tolist() == linear_sum_assignment(costs)[1].tolist()


def test_mass_crosses_between_two_clusters():
    x, y = (np.repeat([[0.0, 0], [1, 1]], counts, 0) for counts in ([75, 25], [70, 30]))
    assert_allclose(sinkhorn(x, y).value, 0.0496, atol=1e-4)
    with pytest.warns(KeopscWarning, match="fixed schedule did not converge"):
        assert_allclose(sinkhorn(x, y, scaling=0.5).value, 0.0044, atol=1e-4)


def hard_cases():
    rng = np.random.default_rng(0)
    grid = np.linspace(0, 1, 700)[:, None]
    peaks = [np.exp(-(((grid[:, 0] - centre) / 0.04) ** 2)) for centre in (0.2, 0.7)]
    clusters = [
        np.repeat([[0, 0], [2, 2]], n, 0) + 0.03 * rng.standard_normal((1100, 2)) for n in ([550] * 2, [517, 583])
    ]
    uneven = np.exp(3 * rng.standard_normal((2, 600))) * (rng.random((2, 600)) > 0.2)
    yield "normal", *rng.standard_normal((2, 600, 2)), {}
    yield "clusters", *clusters, {}
    yield "densities", grid, grid, {"a": peaks[0] / peaks[0].sum(), "b": peaks[1] / peaks[1].sum(), "blur": 0.01}
    yield "uneven", *rng.random((2, 600, 3)), {"a": uneven[0] / uneven[0].sum(), "b": uneven[1] / uneven[1].sum()}
    yield "few against many", rng.random((5, 2)), rng.random((3000, 2)), {"blur": 0.01}
    yield "far apart", rng.random((600, 2)), 1000 + rng.random((550, 2)), {"p": 1}
    yield "wide", *rng.integers(0, 16, (2, 150, 40)), {}
    yield "wide, with a wide blur", *rng.random((2, 300, 64)), {"blur": 0.1}
    yield "outliers", *rng.standard_cauchy((2, 600, 2)), {"reach": 1.0, "blur": 0.1}
    yield "outliers on one side", *rng.standard_cauchy((2, 600, 2)), {"reach": (1.0, None), "blur": 0.1}
    yield "heavy tails", *rng.standard_t(2, (2, 600, 2)), {"blur": 0.1}
    yield "long reach", *rng.random((2, 600, 2)), {"reach": 100.0, "b": np.full(600, 2 / 600)}


@pytest.mark.parametrize("case", list(hard_cases()), ids=lambda case: case[0])
def test_the_default_meets_its_marginals_in_float32(case):
    _, x, y, options = case
    x, y = x.astype(np.float32), y.astype(np.float32)
    found, eps = sinkhorn(x, y, **options), options.get("blur", 0.05) ** options.get("p", 2)
    (f, g), costs = found.plan.potentials, cdist(x, y) if "p" in options else cdist(x, y, "sqeuclidean") / 2
    a, b = (options.get(name, np.full(len(own), 1 / len(own))) for name, own in zip("ab", (x, y), strict=True))
    with np.errstate(divide="ignore"):
        plan = np.exp((f[:, None] + g - costs) / eps + np.log(a)[:, None] + np.log(b))
    reaches = np.broadcast_to(options.get("reach"), 2)
    for sums, weights, potential, reach in zip((plan.sum(1), plan.sum(0)), (a, b), (f, g), reaches, strict=True):
        target = weights * np.exp(-potential / (reach or np.inf) ** 2)
        assert np.abs(sums - target).sum() <= 1e-3 * target.sum()
    assert found.outcome.iterations < 1000 and found.potentials[0].dtype == np.float32


def test_clouds_out_of_reach_lose_all_their_mass(random):
    found = sinkhorn(random(600, 2), 3 + random(600, 2), 0.02, reach=0.1, debias=False)
    assert_allclose(found.value, 2 * 0.1**2 + 0.02**2)
    assert found.plan.marginals()[0].sum() < 1e-50


def test_the_plan_is_an_operator(clouds, random):
    x, y, a, b = clouds
    found, v, new = sinkhorn(x, y, 0.2, a=a, b=b), random(41, 3), random(4, 2)
    f, g = found.plan.potentials

    def rows(points):
        return b * np.exp((g - cdist(points, y, "sqeuclidean") / 2) / 0.04)

    dense = (a * np.exp(f / 0.04))[:, None] * rows(x)
    for plan in found.plan, pickle.loads(pickle.dumps(found)).plan:
        assert plan.shape == (30, 41) and plan.T.shape == (41, 30)
        assert_allclose(plan @ v, dense @ v)
        assert_allclose(a @ plan, a @ dense)
        assert_allclose(plan.T @ x, dense.T @ x)
        assert_allclose(np.concatenate(plan.marginals()), np.concatenate([dense.sum(1), dense.sum(0)]))
        assert_allclose(plan.map(), dense @ y / dense.sum(1, keepdims=True))
        assert_allclose(plan.T.map(), dense.T @ x / dense.sum(0)[:, None])
        assert_allclose(plan.map(new), rows(new) @ y / rows(new).sum(1, keepdims=True))
        assert_allclose(plan.largest(3).toarray(), dense * (dense >= np.sort(dense)[:, [-3]]))
        assert_allclose(plan.T.largest(100).toarray(), dense.T)
    assert_allclose(found.map(new), found.plan.map(new))
    with pytest.raises(ValueError, match="cannot multiply an array of shape"):
        found.plan @ x
    with pytest.raises(ValueError, match="the new points have 3 columns"):
        found.map(v)


def test_batches_broadcast(clouds, random):
    (_, y, _, b), x, a, v = clouds, random(2, 1, 30, 2), random(3, 30), random(41, 2)
    a /= a.sum(1, keepdims=True)
    found = sinkhorn(x, y, 0.2, a=a, b=b[:, None], gradients=(True, False))
    one = sinkhorn(x[1, 0], y, 0.2, a=a[2], b=b, gradients=(True, False))
    assert found.value.shape == (2, 3) and found.value[1, 2] == one.value and found.plan.shape == (2, 3, 30, 41)
    assert_allclose(found.point_gradients[0][1, 2], one.point_gradients[0])
    assert_allclose((found.plan @ v)[1, 2], one.plan @ v)
    assert_allclose(found.plan[1, 2].map(), one.map())
    assert sinkhorn(x, y, 0.2, a=a, b=b, init=found).outcome.iterations == 0
    x[1, 0, 4, 1] = np.nan
    with pytest.raises(ValueError, match=r"in batch element \(1, 0\): x has NaN in row 4"):
        sinkhorn(x, y, 0.2)


def test_a_warm_start_saves_work_and_a_bad_one_does_no_harm(random):
    x, y = random(200, 2), random(150, 2)
    first = sinkhorn(x, y, debias=False)
    for moved in (x + 0.002 * random(200, 2) + 0.5, y), (x, y + 0.002 * random(150, 2)):
        cold, warm = sinkhorn(*moved, debias=False), sinkhorn(*moved, debias=False, init=first)
        assert_allclose(warm.value, cold.value, rtol=1e-4)
        assert moved[1] is y or warm.costs.pairs_evaluated < cold.costs.pairs_evaluated / 2
    assert_allclose(sinkhorn(x, y, debias=False, init=(100 * random(200), -random(150))).value, first.value, rtol=1e-4)
    with pytest.raises(ValueError, match="the potential of y has 3 values"):
        sinkhorn(x, y, init=(random(200), random(3)))


def test_clouds_in_different_spaces(random):
    x, y, w = random(20, 2), random(20, 3), random(3, 2)
    found = sinkhorn(x, y, cost="SqDist(MatVecMult(w,x),y)", w=w, epsilon=1e-5, debias=False)
    assert_allclose(found.value, ot.emd2([], [], cdist(x @ w.T, y, "sqeuclidean")), rtol=1e-3)
    with pytest.raises(ValueError, match="debiasing needs the cost within each cloud"):
        sinkhorn(x, y, cost="SqDist(MatVecMult(w,x),y)", w=w)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"a": np.full(30, 0.04)}, ValueError, "masses are unequal: the weights of x add up to 1.2"),
        ({"b": np.r_[-0.1, np.full(40, 0.0275)]}, ValueError, "y's weights has -0.1 in row 0"),
        ({"a": np.full(30, np.nan)}, ValueError, "x's weights has NaN in row 0"),
        ({"cost": "-Log(SqDist(x,y))"}, ValueError, "cost is not finite: it is inf from row 0 of x to row 0 of x"),
        ({"cost": "Sqrt(Elem(y-x,0))"}, ValueError, "cost is not finite: it is NaN from row 0 of x"),
        ({"cost": "x-y"}, ValueError, "the cost has dimension 2"),
        ({"cost": "SqDist(x,y)/l"}, ValueError, "`l`"),
        ({"cost": "SqDist(x,y)", "l": 1}, ValueError, "does not use the parameter `l`"),
        ({"blurr": 1}, TypeError, "`blurr` is no option"),
        ({"p": 3}, ValueError, "p must be 1 or 2"),
        ({"epsilon": 0}, ValueError, "epsilon must be positive"),
        ({"max_iterations": 3}, RuntimeError, "did not converge in 3 iterations"),
        ({"blur": 1e-9}, RuntimeError, "rounding stops any further progress"),
        ({"tolerance": 0}, RuntimeError, "rounding stops any further progress"),
    ],
)
def test_failures_name_their_cause(clouds, options, kind, message):
    with pytest.raises(kind, match=message):
        sinkhorn(*clouds[:2], **options)
