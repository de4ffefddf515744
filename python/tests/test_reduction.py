"""The native interface, on NumPy's arrays."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from keopsc import Engine, Reduction

CONV = Reduction("Exp(-SqDist(x,y)/l)*b", i="x", j="y b")


def squared(x, y):
    return ((x[..., :, None, :] - y[..., None, :, :]) ** 2).sum(-1)


def dense(x, y, b, l):  # noqa: E741
    return np.exp(-squared(x, y) / l) @ b


@pytest.fixture
def arrays(random):
    return {"x": random(7, 3), "y": random(5, 3), "b": random(5, 2), "l": 0.5}


@pytest.mark.parametrize("engine", ["cpu", "interpreter"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-13)])
def test_the_main_job(arrays, engine, dtype, tolerance):
    found = CONV({name: value if name == "l" else value.astype(dtype) for name, value in arrays.items()}, engine=engine)
    assert found.dtype == dtype
    assert_allclose(found, dense(**arrays), rtol=tolerance)


def test_any_layout_gives_the_same_bits(arrays):
    x = arrays["x"]
    misaligned = np.frombuffer(b"0" + x.tobytes(), offset=1).reshape(x.shape)
    packed = np.zeros(x.shape, [("value", "f8"), ("flag", "u1")])
    packed["value"] = x
    strided = [np.asfortranarray(x), x[::-1].copy()[::-1], np.repeat(x, 2, axis=1)[:, ::2]]
    for same in [*strided, x.astype(">f8"), misaligned, packed["value"]]:
        assert_array_equal(CONV(arrays, x=same), CONV(arrays))


def test_arrays_are_not_copied(random):
    y = random(3, 500_000).T
    tracemalloc.start()
    found = CONV(x=y[:1], y=y, b=y, l=1.0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < y.nbytes / 100
    assert_allclose(found, dense(y[:1], y, y, 1.0))


def test_any_producer_of_dlpack_is_read(arrays):
    class Producer:
        __dlpack__, __dlpack_device__ = arrays["x"].__dlpack__, arrays["x"].__dlpack_device__

    assert_array_equal(CONV(arrays, x=Producer()), CONV(arrays))


def test_a_copy_from_dlpack_is_no_destination(arrays):
    out = np.zeros((7, 2))

    class Copier:
        __dlpack_device__ = out.__dlpack_device__

        def __dlpack__(self, **options):
            return out.__dlpack__(**options, copy=True)

    with pytest.raises(ValueError, match="can only be copied"):
        CONV(arrays, out=Copier())


def test_out_is_filled_even_where_it_is_an_input(random):
    x, out = random(6, 2), np.zeros((2, 6)).T
    expected = dense(x, x, x, 1.0)
    assert CONV(x=x, y=x, b=x, l=1.0, out=out) is out
    assert_allclose(out, expected)
    CONV(x=x, y=x, b=x, l=1.0, out=x)
    assert_allclose(x, expected)


def test_indices_batches_and_empty_arrays(random):
    x, y = random(2, 1, 4, 3), random(3, 6, 3)
    nearest = Reduction("SqDist(x,y)", "KMin_ArgKMin", k=2, i="x", j="y")
    values, indices = nearest(x=x, y=y)
    assert_allclose(values, np.sort(squared(x, y))[..., :2])
    assert_array_equal(indices, np.argsort(squared(x, y))[..., :2], strict=True)
    assert nearest(x=random(0, 3), y=random(2, 3))[0].shape == (0, 2)
    assert nearest(x=random(1, 3), y=random(0, 3))[1].tolist() == [[-1, -1]]


def test_ranges_and_blocks():
    x, product = np.array([1.0, 2.0, 5.0]), Reduction("x*y", i="x", j="y")
    assert product(x=x, y=x, blocks=[[2, 2], [1, 1]]).tolist() == [[3], [6], [25]]
    assert product(x=x, y=x, ranges=[[0, 2, 1, 3]]).tolist() == [[7], [14], [0]]


def test_derivatives_and_joined_reductions_survive_pickling():
    cube, arrays = Reduction("Pow(x-y,3)", i="x", j="y"), {"x": np.array([2.0]), "y": np.array([0.0, 1.0])}
    second = pickle.loads(pickle.dumps(cube.gradient("x", "e").directional({"x": "u"})))
    assert second(arrays, e=1.0, u=1.0).tolist() == [18]
    both = pickle.loads(pickle.dumps(cube & Reduction("x-y", "ArgMin")))
    assert [output.tolist() for output in both(arrays)] == [[[9]], [[1]]]


def test_a_plan_keeps_to_its_budget(random):
    arrays = {"x": random(3000, 3), "y": random(2000, 3), "b": random(2000, 1), "l": 0.5}
    plan = CONV.plan(arrays, engine=Engine("interpreter", memory="64k"))
    assert_allclose(plan(arrays), CONV(arrays))
    assert 0 < plan.costs.peak_bytes <= plan.memory <= 64 << 10
    assert plan.costs.pairs_evaluated == 6_000_000
    assert "N = 3000" in plan.explain()
    with pytest.raises(ValueError, match="the smallest that works"):
        CONV.plan(arrays, engine=Engine("interpreter", memory=16))


def test_a_tolerance_skips_pairs(random):
    x = random(4000, 2)
    arrays = {"x": x, "y": x, "b": x, "l": 1e-4}
    plan = Reduction("Exp(-SqDist(x,y)/l)*b", i="x", j="y b", tolerance=1e-6, prune=True).plan(arrays)
    assert_allclose(plan(arrays), CONV(arrays), rtol=1e-6)
    assert plan.costs.pairs_evaluated < 4000**2 / 4


def test_precompiled_kernels_are_found(tmp_path, arrays):
    declared = Reduction("x*y", aliases=["x=Vi(3)", "y=Vj(3)"])
    assert declared.precompile("host", "float64", engine=Engine("cpu", cache_dir=tmp_path / "cache")) > 0
    costs = declared.plan(x=arrays["x"], y=arrays["y"], engine=Engine("cpu", cache_dir=tmp_path / "cache")).costs
    assert (costs.engine, costs.kernels_compiled) == ("native", 0)


def test_threads_share_a_reduction(arrays):
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda scale: CONV(arrays, l=scale), range(1, 200)))
    assert_allclose(found, [dense(**arrays | {"l": scale}) for scale in range(1, 200)])


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"b": np.ones((4, 2))}, ValueError, "`b` has shape"),
        ({"y": np.ones((5, 2))}, ValueError, "dimension"),
        ({"y": np.ones((5, 3), np.float32)}, TypeError, "`y` has dtype float32"),
        ({"y": np.ones((5, 3), complex)}, TypeError, "`y` has dtype complex128"),
        ({"y": np.ones((5, 3), complex)}, TypeError, "`y` has dtype complex"),
        ({"y": np.full((5, 3), None)}, TypeError, "`y` has dtype object"),
        ({"y": np.ma.masked_less(np.ones((5, 3)), 2)}, TypeError, "`y` is a masked array"),
        ({"y": "text"}, TypeError, "`y` must be an array"),
        ({"y": None}, TypeError, "`y` must be an array"),
        ({"l": 1j}, TypeError, "`l`"),
        ({"out": np.ones((7, 3))}, ValueError, "has shape"),
        ({"out": np.ones((7, 2), np.float32)}, TypeError, "`out` has dtype"),
        ({"out": np.broadcast_to(1.0, (7, 2))}, ValueError, "read-only"),
        ({"ranges": [[0, 8, 0, 5]]}, ValueError, "out of range"),
        ({"ranges": [[0, -1, 0, 5]]}, ValueError, "negative"),
        ({"engine": "tpu"}, ValueError, "tpu"),
    ],
)
def test_bad_input_is_named(arrays, change, kind, message):
    with pytest.raises(kind, match=message):
        CONV(**arrays | change)


def test_bad_formulas_and_settings_are_named(arrays):
    with pytest.raises(ValueError, match=r"Exp\(x\+\)\n +\^"):
        Reduction("Exp(x+)")
    with pytest.raises(ValueError, match="tolerance"):
        Reduction("x", tolerance=-1)
    with pytest.raises(ValueError, match="missing variable `b`"):
        CONV(x=arrays["x"], y=arrays["y"], l=1)
    with pytest.raises(ValueError, match="`memory`"):
        Engine(memory="much")


def test_an_output_that_no_memory_holds_is_an_exception():
    x = np.broadcast_to(1.0, (1 << 27, 1))
    with pytest.raises((MemoryError, ValueError)):
        Reduction("x*y", "None", i="x", j="y")(x=x, y=x)


def test_a_forgotten_role_is_refused(random):
    x, y, b = random(7, 3), random(5, 3), random(5, 1)
    forgetful = Reduction("Exp(-SqDist(x,y))*b", i="x", j="y")
    for array in (b, b[:, 0]):
        with pytest.raises(ValueError, match=r"`b` has shape .* a row for each j.*`j=`.*b=Pm\("):
            forgetful(x=x, y=y, b=array)
    assert Reduction("Exp(-SqDist(x,y))*b", i="x", j="y", aliases=["b=Pm(1)"])(x=x, y=y, b=b).shape == (5, 7, 1)
    assert forgetful(x=x, y=y, b=b[:4]).shape == (4, 7, 1)
    assert forgetful(x=random(5, 7, 3), y=y, b=b).shape == (5, 7, 1)


def test_an_array_with_two_readings_needs_an_alias(random):
    x, y, w = random(7, 3), random(5, 3), random(3, 3)
    with pytest.raises(ValueError, match="one 3×3 matrix, or a batch of 3"):
        Reduction("MatVecMult(W,y-x)", i="x", j="y")(x=x, y=y, W=w)
    found = Reduction("MatVecMult(W,y-x)", i="x", j="y", aliases=["W=Pm(9)"])(x=x, y=y, W=w)
    assert_allclose(found, (y - x[:, None]).sum(1) @ w.T)
    with pytest.raises(ValueError, match="1 point of dimension 3, or 3 of dimension 1"):
        Reduction("SqDist(x,y)", i="x", j="y")(x=x[2], y=y)


def test_a_list_does_not_lose_its_digits_beside_float32():
    with pytest.raises(ValueError, match="1700000010 in `x` would lose digits"):
        Reduction("x*b", i="x", j="b")(x=[1700000010], b=np.ones(1, np.float32))
