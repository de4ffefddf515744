"""Solvers on a GPU's arrays, and `solve` with its vectors there, on the stand-in driver."""

import ctypes
import os
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal


def check(path):
    driver = ctypes.CDLL(path)
    driver.stand_in_counter.restype = ctypes.c_uint64
    from keopsc import Reduction, _native
    from keopsc.solve import Cholesky, Falkon, Kernel, Operator, Ridge, sinkhorn

    context = ctypes.c_void_p()
    assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert driver.cuCtxSetCurrent(context) == 0

    class OnGpu:
        """It keeps the strides of its values."""

        def __init__(self, values):
            memory, size = ctypes.c_void_p(), ctypes.c_size_t(values.nbytes)
            assert driver.cuMemAlloc_v2(ctypes.byref(memory), size) == 0
            assert driver.cuMemcpyHtoD_v2(memory, ctypes.c_void_p(values.ctypes.data), size) == 0
            self.shape, self.dtype = values.shape, values.dtype
            self.__cuda_array_interface__ = values.__array_interface__ | {"data": (memory.value, False)}

    def moved():
        return driver.stand_in_counter(b"bytes_to_device") + driver.stand_in_counter(b"bytes_to_host")

    rng, kernel = np.random.default_rng(0), Kernel("gaussian", sigma=0.3)
    x, y = np.asfortranarray(rng.random((150, 3))), rng.random((150, 2))

    def answers(x, y, v):
        model = Falkon(kernel, x, y, centers=20, method="iterative", engine="cuda").fit(1e-3)
        return [
            model.predict(x, engine="cuda"),
            Ridge(kernel, x, y, rank=30, engine="cuda").fit(1.0).coefficients,
            Cholesky(kernel, x, 1.0, engine="cuda").solve(y),
            Operator(kernel, x, engine="cuda") @ v,
            sinkhorn(x, x, 0.5, engine="cuda").potentials[0],
        ]

    for found, expected in zip(answers(OnGpu(x), OnGpu(y), y), answers(x, y, y), strict=True):
        assert_array_equal(found, expected)
    # Points in float32 are widened, since such targets would lose their digits.
    single, large = x.astype(np.float32), y + 1e9
    found, expected = (Cholesky(kernel, x, 1.0).solve(own) for own in (OnGpu(single), single))
    assert_array_equal(found, expected)
    found, expected = (Ridge(kernel, own(single), own(large), engine="cpu").fit(1.0) for own in (OnGpu, np.asarray))
    assert_array_equal(found.coefficients, expected.coefficients)

    solve, costs = _native.solve_system, []

    def counting(*arguments):
        totals = []
        for iterations in 1, 3:
            before = moved()
            solve(*arguments[:3], None, (0.0, iterations), *arguments[5:])
            totals.append(moved() - before)
        costs.append((totals[1] - totals[0]) / 2)
        return solve(*arguments)

    _native.solve_system = counting
    product = Reduction("Exp(-SqDist(x,y)/l)*a", i="x", j="y a")
    # Batch elements that share their matrix, small ones that do not, and a shift for each point.
    for points, shape in [(x, (3, 150, 2)), (rng.random((4, 30, 3)), (4, 30, 2))]:
        b, alpha = rng.random(shape), 1 + rng.random((shape[1], 1))
        found = product.solve("a", x=points, y=points, a=b, l=0.2, alpha=alpha, eps=1e-10, engine="cuda")
        matrix = np.exp(-((points[..., None, :] - points[..., None, :, :]) ** 2).sum(-1) / 0.2)
        assert_allclose(matrix @ found + alpha * found, b, atol=1e-8)
    assert len(costs) == 2 and all(0 < cost <= 1000 for cost in costs), costs
    with pytest.raises(np.linalg.LinAlgError, match="not finite"):
        product.solve("a", x=x, y=x, a=y, l=np.nan, alpha=1.0, engine="cuda")


@pytest.mark.skipif("KEOPSC_STAND_IN" not in os.environ, reason="KEOPSC_STAND_IN does not name the stand-in driver")
def test_solvers_take_cuda_arrays_and_keep_their_vectors_there(program):
    assert program(None, __file__, os.environ["KEOPSC_STAND_IN"]) == "right\n"


if __name__ == "__main__":
    check(sys.argv[1])
    sys.stdout.write("right\n")
