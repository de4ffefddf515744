"""JAX's CUDA arrays, against dense f64 on the CPU."""

import os
import unittest
from functools import partial

import common
import numpy as np
from common import GAUSSIAN, NEAREST, ON_GPU, data, gaussian

# JAX reads these when it is imported. The expected values need the CPU too.
os.environ["JAX_PLATFORMS"] = "cuda,cpu" if ON_GPU else "cpu"
os.environ["JAX_ENABLE_X64"] = "1"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax
import jax.numpy as jnp

DEVICE, HOST = jax.devices("cuda" if ON_GPU else "cpu")[0], jax.devices("cpu")[0]
dense = partial(common.dense, exp=jnp.exp)


def on_device(arrays, dtype="float32"):
    return [jax.device_put(array.astype(dtype), DEVICE) for array in arrays]


def loss(function):
    return lambda *arrays: (function(*arrays) ** 2).sum()


class Arrays(common.Case):
    def to_host(self, found):
        self.assertIsInstance(found, jax.Array)
        self.assertEqual(found.devices(), {DEVICE})
        return np.asarray(found)

    def compare_under(self, transform, arrays=None):
        arrays = arrays or data()
        with jax.default_device(HOST):
            expected = jax.tree.leaves(transform(dense)(*map(jnp.asarray, arrays)))
        for dtype in "float32", "float64":
            found = jax.tree.leaves(transform(gaussian)(*on_device(arrays, dtype)))
            for place, (own, other) in enumerate(zip(found, expected, strict=True)):
                with self.subTest(dtype=dtype, result=place):
                    self.assert_close(own, other, dtype)

    def test_narrow_and_wide_sums(self):
        self.compare_under(lambda f: f)
        self.compare_under(lambda f: f, data(dim=64, width=10))

    def test_a_plan_is_for_the_cuda_engine(self):
        x, y, b, s = on_device(data())
        plan = GAUSSIAN.plan(x=x, y=y, b=b, s=s)
        self.assert_close(plan(x=x, y=y, b=b, s=s), common.dense(*data()), "float32")
        self.assertEqual(plan.costs.engine, "cuda" if ON_GPU else "interpreter")

    def test_slices_and_a_number(self):
        self.compare_under(lambda f: lambda x, y, b, s: f(x[1::2], y[::-1], b.T.T, 2.0))

    def test_a_result_is_the_next_input(self):
        def twice(function, x, y, b, s):
            return function(y, x, function(x, y, b, s), s)

        self.compare_under(lambda f: partial(twice, f))

    def test_first_order(self):
        self.compare_under(lambda f: jax.grad(loss(f), (0, 1, 2, 3)))

    def test_second_order(self):
        self.compare_under(lambda f: jax.grad(loss(jax.grad(loss(f))), (0, 1, 2, 3)))
        self.compare_under(lambda f: jax.hessian(loss(f), 3))

    def test_forward_mode(self):
        def tangent(function, *arrays):
            return jax.jvp(function, arrays, tuple(map(jnp.cos, arrays)))

        self.compare_under(lambda f: partial(tangent, f))

    def test_vmap(self):
        def mapped(function, x, y, b, s):
            scales = jnp.stack([s, 2 * s])
            return jax.vmap(lambda s: function(x, y, b, s))(scales)

        self.compare_under(lambda f: partial(mapped, f))

    def test_jit(self):
        self.compare_under(jax.jit)
        self.compare_under(lambda f: jax.jit(jax.grad(loss(f), (0, 3))))

    def test_indices(self):
        def nearest(x, y):
            return NEAREST(x=x, y=y)

        for function in nearest, jax.jit(nearest):
            values, indices = function(*on_device(data()[:2]))
            expected = self.assert_nearest(self.to_host(indices), *data()[:2])
            self.assert_close(values, expected, "float32")

    def test_a_compiled_call_has_no_callback(self):
        text = jax.jit(gaussian).lower(*on_device(data())).as_text()
        self.assertIn("keopsc_reduce", text)
        self.assertNotIn("callback", text)
        self.compare_under(jax.jit, data(dim=64, width=10))

    def test_a_product_is_transposed(self):
        def transposed(function, x, y, b, s):
            return jax.linear_transpose(lambda b: function(x, y, b, s), b)(x[:, :2])

        self.compare_under(lambda f: jax.jit(partial(transposed, f)))

    def test_a_loop_runs_on_the_stream(self):
        def powers(function, x, y, b, s):
            def step(_, b):
                return function(y, y, b, s) / len(y)

            return jax.lax.fori_loop(0, 3, step, b)

        self.compare_under(lambda f: jax.jit(partial(powers, f)))

    def test_out_is_refused(self):
        arrays = on_device(data())
        found = gaussian(*arrays)
        with self.assertRaisesRegex(TypeError, "cannot be written to"):
            gaussian(*arrays, out=found)
        self.assert_close(found, common.dense(*data()), "float32")

    def test_inputs_are_awaited_and_the_result_is_consumed(self):
        @jax.jit
        def slowly(x, matrix):
            for _ in range(12):
                matrix = jnp.tanh(jnp.matmul(matrix, matrix, precision="highest"))
            return jnp.where(jnp.isfinite(matrix.sum()), x, jnp.nan)

        side = 8192 if ON_GPU else 16
        matrix = jax.random.normal(jax.random.key(0), (side, side), jnp.float32)
        # Each round has other points, so that a reused buffer holds wrong ones.
        for seed in range(3):
            x, *rest = jax.block_until_ready(on_device(data(seed=seed)))
            late = slowly(x, matrix)
            # The first round compiles.
            if ON_GPU and seed:
                self.assertFalse(late.is_ready(), "the stream is not busy")
            found = 2 * gaussian(late, *rest)
            self.assert_close(found, 2 * common.dense(*data(seed=seed)), "float32")


if __name__ == "__main__":
    unittest.main()
