"""CuPy's arrays, through DLPack and through `__cuda_array_interface__` alone.

CuPy has no arrays on the CPU, so NumPy rehearses for it.
"""

import sys
import unittest
from itertools import product

import common
import keopsc
import numpy as np
from common import (
    BUSY_CYCLES,
    GAUSSIAN,
    NEAREST,
    ON_GPU,
    OnlyInterface,
    data,
    dense,
    gaussian,
    needs_gpu,
)

if ON_GPU:
    import cupy as xp
else:
    xp = np

SPIN = """
extern "C" __global__ void spin(long long cycles) {
    long long start = clock64();
    while (clock64() - start < cycles) {}
}
"""


def on_device(arrays, dtype="float32"):
    return [xp.asarray(array.astype(dtype)) for array in arrays]


class ThroughDlpack(common.Case):
    def lend(self, array):
        return array

    def take(self, result):
        return xp.from_dlpack(result)

    def call(self, arrays, **options):
        return gaussian(*map(self.lend, arrays), **options)

    def to_host(self, found):
        if not ON_GPU:
            return found
        if not isinstance(found, xp.ndarray):
            self.assertIsInstance(found, keopsc.DeviceArray)
            found = self.take(found)
        return found.get()

    def test_narrow_and_wide_sums(self):
        for dim, dtype in product((3, 64), ("float32", "float64")):
            with self.subTest(dim=dim, dtype=dtype):
                found = self.call(on_device(data(dim), dtype))
                self.assert_close(found, dense(*data(dim)), dtype)

    def test_a_plan_is_for_the_cuda_engine(self):
        arrays = dict(zip("xybs", map(self.lend, on_device(data())), strict=True))
        plan = GAUSSIAN.plan(arrays)
        self.assert_close(plan(arrays), dense(*data()), "float32")
        self.assertEqual(plan.costs.engine, "cuda" if ON_GPU else "interpreter")

    def test_views(self):
        def offset(array):
            # Off every boundary of 8 bytes and more.
            view = xp.full(array.size + 1, np.nan, array.dtype)[1:].reshape(array.shape)
            view[...] = array
            return view

        def strided(array):
            rows, width = array.shape
            view = xp.full((2 * rows + 1, 3 * width + 1), np.nan, array.dtype)[
                1::2, 1::3
            ]
            view[...] = array
            return view

        for view, dim in product((offset, strided, xp.asfortranarray), (3, 64)):
            with self.subTest(view.__name__, dim=dim):
                *arrays, s = on_device(data(dim))
                found = self.call([*map(view, arrays), s])
                self.assert_close(found, dense(*data(dim)), "float32")

    def test_out_is_written_in_place_and_nothing_beside_it(self):
        room = xp.full((common.ROWS + 2, 2), np.nan, "float32")
        out = self.lend(room[1:-1])
        self.assertIs(self.call(on_device(data()), out=out), out)
        self.assert_close(room[1:-1], dense(*data()), "float32")
        self.assertTrue(np.isnan(self.to_host(room)[[0, -1]]).all())

    def test_a_result_is_taken_in_place_and_outlives_its_object(self):
        found = self.call(on_device(data()))
        taken = self.take(found)
        if ON_GPU:
            self.assertEqual(taken.data.ptr, found.__cuda_array_interface__["data"][0])
        del found
        # Its memory, had it been freed, would be this call's.
        self.call(on_device(data(seed=1)))
        self.assert_close(taken, dense(*data()), "float32")

    def test_a_gradient(self):
        arrays = [*data(), np.ones((common.ROWS, 2))]
        named = dict(zip("xybse", map(self.lend, on_device(arrays)), strict=True))
        found = GAUSSIAN.gradient("x", "e")(named)
        self.assert_close(found, common.dense_gradient(*arrays), "float32")

    def test_indices_stay_on_the_device(self):
        x, y = map(self.lend, on_device(data()[:2]))
        values, indices = NEAREST(x=x, y=y)
        expected = self.assert_nearest(self.to_host(indices), *data()[:2])
        self.assert_close(values, expected, "float32")

    @needs_gpu
    def test_what_is_refused_leaves_the_gpu_usable(self):
        x, y, b, s = on_device(data())
        with self.assertRaisesRegex(ValueError, "negative stride"):
            self.call([x[::-1], y, b, s])
        with self.assertRaisesRegex(TypeError, "`y` has dtype int32"):
            self.call([x, y.astype("int32"), b, s])
        self.assert_close(self.call([x, y, b, s]), dense(*data()), "float32")

    @needs_gpu
    def test_a_busy_stream_fills_the_inputs_and_uses_out(self):
        spin, expected = xp.RawKernel(SPIN, "spin"), dense(*data())
        arrays = on_device([*data(), np.ones_like(expected)])
        streams = xp.cuda.Stream(non_blocking=True), xp.cuda.Stream.null
        # The first round compiles and allocates, which wait for the whole device.
        for stream, is_warm in product(streams, (False, True)):
            *late, out = (xp.full_like(array, np.nan) for array in arrays)
            before, doubled = xp.empty_like(out), xp.empty_like(out)
            xp.cuda.Device().synchronize()
            with stream:
                spin((1,), (1,), (np.int64(BUSY_CYCLES),))
                for target, array in zip([*late, out], arrays, strict=True):
                    xp.add(array, 0, out=target)
                xp.add(out, 0, out=before)
                if is_warm:
                    self.assertFalse(stream.done, "the stream is not busy")
                self.call(late, out=self.lend(out))
                xp.add(out, out, out=doubled)
            stream.synchronize()
            self.assertTrue((before.get() == 1).all())
            self.assert_close(doubled, 2 * expected, "float32")


@needs_gpu
class ThroughTheArrayInterface(ThroughDlpack):
    def lend(self, array):
        return OnlyInterface(array)

    def take(self, result):
        return xp.asarray(OnlyInterface(result))


if __name__ == "__main__":
    if ON_GPU and not xp.cuda.runtime.getDeviceCount():
        sys.exit("error: CuPy finds no GPU")
    unittest.main()
