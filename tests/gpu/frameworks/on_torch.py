"""torch's CUDA tensors, against dense f64 on the CPU."""

import sys
import unittest
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import common
import numpy as np
import torch
from common import (
    BUSY_CYCLES,
    GAUSSIAN,
    NEAREST,
    ON_GPU,
    OnlyInterface,
    data,
    gaussian,
    needs_gpu,
    squared_distances,
)
from keopsc.torch import Genred, LazyTensor, Vi, Vj, cluster
from torch import func
from torch.autograd import forward_ad, grad
from torch.fx.experimental.proxy_tensor import make_fx

DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
DTYPES = ("float32", "float64")
dense = partial(common.dense, exp=torch.exp)


def tensors(arrays, dtype="float32", device=DEVICE, requires_grad=False):
    options = {"dtype": getattr(torch, dtype), "requires_grad": requires_grad}
    return [torch.tensor(array, device=device, **options) for array in arrays]


def lazy(x, y, b, s):
    return ((-Vi(x).sqdist(Vj(y)) * LazyTensor(s)).exp() * Vj(b)).sum(1)


class Case(common.Case):
    def to_host(self, found):
        self.assertIsInstance(found, torch.Tensor)
        self.assertEqual(found.device, DEVICE)
        found = found.detach().cpu()
        return (found.double() if found.is_floating_point() else found).numpy()

    def compare(self, ours, plain, arrays, dtypes=DTYPES, requires_grad=False):
        """Each function gives a tensor or several. `plain` gets f64 on the CPU."""

        def results(function, dtype, device):
            found = function(*tensors(arrays, dtype, device, requires_grad))
            return [found] if isinstance(found, torch.Tensor) else found

        expected = results(plain, "float64", "cpu")
        for dtype in dtypes:
            pairs = zip(results(ours, dtype, DEVICE), expected, strict=True)
            for place, (own, other) in enumerate(pairs):
                with self.subTest(dtype=dtype, result=place):
                    self.assert_close(own, other.detach(), dtype)

    def compare_under(self, transform, **options):
        self.compare(transform(gaussian), transform(dense), data(), **options)


class Values(Case):
    def test_narrow_and_wide_sums(self):
        self.compare(gaussian, dense, data())
        self.compare(gaussian, dense, data(dim=64, width=10))

    def test_a_plan_is_for_the_cuda_engine(self):
        x, y, b, s = tensors(data())
        plan = GAUSSIAN.plan(x=x, y=y, b=b, s=s)
        self.assert_close(plan(x=x, y=y, b=b, s=s), common.dense(*data()), "float32")
        self.assertEqual(plan.costs.engine, "cuda" if ON_GPU else "interpreter")

    def test_half_types(self):
        # On this grid, both types hold the inputs exactly.
        arrays = [np.round(64 * array) / 64 for array in data()]
        self.compare(gaussian, dense, arrays, ("float16", "bfloat16"))

    def test_views(self):
        def offset(array):
            # Off every boundary of 8 bytes and more, in f32.
            flat = torch.cat([array.new_full((1,), torch.nan), array.flatten()])
            return flat[1:].view(array.shape)

        def strided(array):
            rows, width = array.shape
            room = array.new_full((2 * rows + 1, 3 * width + 1), torch.nan)
            return room[1::2, 1::3].copy_(array)

        def transposed(array):
            return array.T.contiguous().T

        def through(view, x, y, b, s):
            return gaussian(view(x), view(y), view(b), s)

        for view in offset, strided, transposed:
            for dim in 3, 64:
                with self.subTest(view.__name__, dim=dim):
                    self.compare(partial(through, view), dense, data(dim))

    def test_expanded_weights_and_a_number(self):
        self.compare_under(
            lambda f: lambda x, y, b, s: f(x, y, b[0].expand(b.shape), 2)
        )

    def test_tensors_whose_values_are_not_in_memory(self):
        self.compare_under(lambda f: lambda x, y, b, s: f(x, y, torch._neg_view(b), s))

        def at_zero(function):
            def call(x, *rest):
                zero = torch._efficientzerotensor(
                    x.shape, dtype=x.dtype, device=x.device
                )
                return function(zero if function is gaussian else 0 * x, *rest)

            return call

        self.compare_under(at_zero)

    def test_batches(self):
        self.compare_under(lambda f: lambda x, *rest: f(torch.stack([x, x / 2]), *rest))

    def test_no_rows_and_no_columns(self):
        x, y, b, s = tensors(data())
        self.assertEqual(self.to_host(gaussian(x[:0], y, b, s)).shape, (0, 2))
        self.assertEqual(
            np.count_nonzero(self.to_host(gaussian(x, y[:0], b[:0], s))), 0
        )
        self.assert_close(gaussian(x, y, b, s), common.dense(*data()), "float32")

    def test_out_is_written_in_place_and_nothing_beside_it(self):
        arrays = tensors(data())
        room = torch.full((common.ROWS + 2, 2), torch.nan, device=DEVICE)
        out, version = room[1:-1], room._version
        self.assertIs(gaussian(*arrays, out=out), out)
        self.assert_close(room[1:-1], common.dense(*data()), "float32")
        self.assertTrue(room[[0, -1]].isnan().all())
        self.assertGreater(room._version, version)

    def test_indices(self):
        x, y = tensors(data()[:2])
        values, indices = NEAREST(x=x, y=y)
        self.assertEqual(indices.dtype, torch.int64)
        expected = self.assert_nearest(self.to_host(indices), *data()[:2])
        self.assert_close(values, expected, "float32")
        out = torch.full_like(values, torch.nan), torch.full_like(indices, -1)
        NEAREST(x=x, y=y, out=out)
        self.assertTrue(out[0].equal(values) and out[1].equal(indices))

    def test_threads(self):
        def call(seed):
            return gaussian(*tensors(data(seed=seed)))

        with ThreadPoolExecutor(4) as pool:
            for seed, found in enumerate(pool.map(call, range(8))):
                self.assert_close(found, common.dense(*data(seed=seed)), "float32")

    @needs_gpu
    def test_what_is_refused_leaves_the_gpu_usable(self):
        x, y, b, s = tensors(data())
        with self.assertRaisesRegex(ValueError, "`y` is on the host"):
            gaussian(x, y.cpu(), b, s)
        with self.assertRaisesRegex(ValueError, "must be contiguous"):
            gaussian(x, y, b, s, out=x.new_empty(2, len(x)).T)
        with self.assertRaisesRegex(ValueError, "shares memory"):
            gaussian(y, y, b, s, out=b)
        self.assert_close(gaussian(x, y, b, s), common.dense(*data()), "float32")

    @needs_gpu
    def test_host_tensors_on_the_cuda_engine(self):
        arrays = [tensor.pin_memory() for tensor in tensors(data(), device="cpu")]
        found = gaussian(*arrays, engine="cuda")
        self.assertFalse(found.is_cuda)
        self.assert_close(found.to(DEVICE), common.dense(*data()), "float32")


class Lazy(Case):
    def test_reductions_with_their_gradients(self):
        def ours(x, y, b, s):
            scores = -Vi(x).sqdist(Vj(y)) * LazyTensor(s)
            return (
                lazy(x, y, b, s),
                scores.logsumexp(0),
                scores.sumsoftmaxweight(Vj(b), 1),
                scores.exp() @ b,
            )

        def plain(x, y, b, s):
            scores = -squared_distances(x, y) * s
            sums = scores.exp() @ b
            return sums, scores.logsumexp(0)[:, None], scores.softmax(1) @ b, sums

        def with_gradients(function, *arrays):
            values = function(*arrays)
            loss = sum(value.square().sum() for value in values)
            return *values, *grad(loss, arrays)

        both = (partial(with_gradients, function) for function in (ours, plain))
        self.compare(*both, data(), requires_grad=True)

    def test_neighbours(self):
        x, y = tensors(data()[:2])
        indices = Vi(x).sqdist(Vj(y)).argKmin(common.NEIGHBOURS, dim=1)
        self.assert_nearest(self.to_host(indices), *data()[:2])

    def test_genred(self):
        aliases = ["x=Vi(3)", "y=Vj(3)", "b=Vj(2)", "s=Pm(1)"]
        routine = Genred("Exp(-SqDist(x,y)*s)*b", aliases, axis=1)
        backend = "GPU" if ON_GPU else "auto"
        self.compare(partial(routine, backend=backend), dense, data())

    def test_a_solve_in_both_modes(self):
        # Beside K's largest eigenvalue, this keeps the condition number below 10.
        ridge = common.COLUMNS / 8

        def ours(y, b):
            kernel = (-Vi(y).sqdist(Vj(y))).exp()
            return kernel.solve(Vi(b), alpha=ridge, eps=1e-14)

        def plain(y, b):
            kernel = (-squared_distances(y, y)).exp()
            return torch.linalg.solve(
                kernel + ridge * torch.eye(len(y), dtype=y.dtype), b
            )

        def modes(solve, y, b):
            gradient = func.grad(lambda y: solve(y, b).square().sum())(y)
            return *func.jvp(solve, (y, b), (y.cos(), b.cos())), gradient

        both = (partial(modes, solve) for solve in (ours, plain))
        self.compare(*both, data()[1:3], ["float64"])

    def test_clusters_inside_a_transform(self):
        def loss(function, x, y, b, s):
            labels = cluster.grid_cluster(x, 0.5)
            self.assertEqual(labels.device, x.device)
            return (function(x, y, b, s) * (1 + labels[:, None])).sum()

        self.compare_under(lambda f: func.grad(partial(loss, f)), dtypes=["float64"])
        (x,) = tensors(data()[:1])
        with self.assertRaisesRegex(ValueError, "cannot vary under vmap"):
            func.vmap(lambda x: cluster.grid_cluster(x, 0.5))(torch.stack([x, x]))


class Derivatives(Case):
    def test_first_order(self):
        def gradients(function, *arrays):
            return grad(function(*arrays).square().sum(), arrays)

        for arrays in data(), data(dim=64, width=10):
            both = (partial(gradients, function) for function in (gaussian, dense))
            self.compare(*both, arrays, requires_grad=True)

    def test_a_cotangent_with_no_strides(self):
        self.compare_under(
            lambda f: lambda *own: grad(f(*own).sum(), own), requires_grad=True
        )

    def test_second_order(self):
        def second(function, *arrays):
            loss = function(*arrays).square().sum()
            (by_x,) = grad(loss, arrays[0], create_graph=True)
            return grad(by_x.square().sum(), arrays)

        self.compare_under(lambda f: partial(second, f), requires_grad=True)

    def test_of_the_nearest(self):
        def ours(x, y):
            return grad(NEAREST(x=x, y=y)[0].sum(), (x, y))

        def plain(x, y):
            nearest = squared_distances(x, y).topk(common.NEIGHBOURS, largest=False)
            return grad(nearest.values.sum(), (x, y))

        # In f32, a near tie could select another point.
        self.compare(ours, plain, data()[:2], ["float64"], requires_grad=True)

    def test_forward_mode(self):
        def tangent(function, x, *rest):
            with forward_ad.dual_level():
                dual = function(forward_ad.make_dual(x, x.cos()), *rest)
                return forward_ad.unpack_dual(dual).tangent

        self.compare_under(lambda f: partial(tangent, f))

    def test_batched_cotangents(self):
        def gradients(function, *arrays):
            value = function(*arrays)
            cotangents = torch.stack([torch.ones_like(value), value.detach()])
            return grad(value, arrays, cotangents, is_grads_batched=True)

        self.compare_under(lambda f: partial(gradients, f), requires_grad=True)

    def test_function_transforms(self):
        def transforms(function, x, y, b, s):
            def loss(s):
                return function(x, y, b, s).square().sum()

            return (
                func.vmap(func.grad(loss))(torch.stack([s, 2 * s])),
                func.jacfwd(function, 3)(x, y, b, s),
                func.hessian(loss)(s),
            )

        self.compare_under(lambda f: partial(transforms, f))


class Streams(Case):
    """Each array is NaN until a busy stream fills it, so a missing wait shows."""

    def while_busy(self, arrays, work, streams=("side", "default")):
        """Yields what `work` makes of the arrays, on each stream in turn."""
        for name in streams if ON_GPU else ():
            stream = (
                torch.cuda.Stream() if name == "side" else torch.cuda.default_stream()
            )
            # The first round compiles and allocates, which wait for the whole device.
            for is_warm in False, True:
                late = [torch.full_like(array, torch.nan) for array in arrays]
                torch.cuda.synchronize()
                with torch.cuda.stream(stream):
                    torch.cuda._sleep(BUSY_CYCLES)
                    for target, array in zip(late, arrays, strict=True):
                        target.copy_(array)
                    if is_warm:
                        self.assertFalse(stream.query(), "the stream is not busy")
                    found = work(*late)
                stream.synchronize()
                yield found
        if not ON_GPU:
            yield work(*arrays)

    def test_inputs_are_awaited_and_the_result_is_consumed(self):
        expected = 2 * common.dense(*data())
        for found in self.while_busy(tensors(data()), lambda *own: 2 * gaussian(*own)):
            self.assert_close(found, expected, "float32")

    def test_a_plan_awaits_its_inputs(self):
        arrays = tensors(data())
        plan = GAUSSIAN.plan(dict(zip("xybs", arrays, strict=True)))
        for found in self.while_busy(
            arrays, lambda x, y, b, s: plan(x=x, y=y, b=b, s=s)
        ):
            self.assert_close(found, common.dense(*data()), "float32")

    def test_out_is_not_written_while_the_stream_still_uses_it(self):
        arrays, expected = tensors(data()), common.dense(*data())

        def work(out):
            return out.clone(), gaussian(*arrays, out=out)

        for before, after in self.while_busy(tensors([np.ones_like(expected)]), work):
            self.assertTrue((before == 1).all())
            self.assert_close(after, expected, "float32")

    def test_the_backward_pass_awaits_its_cotangent(self):
        cotangent = np.ones((common.ROWS, 2))

        def work(x, y, b, s, e):
            x = x.detach().requires_grad_()
            value, late = gaussian(x, y, b, s), torch.full_like(e, torch.nan)
            if ON_GPU:
                torch.cuda._sleep(BUSY_CYCLES)
            return grad(value, x, late.copy_(e))[0]

        expected = common.dense_gradient(*data(), cotangent)
        for found in self.while_busy(tensors([*data(), cotangent]), work):
            self.assert_close(found, expected, "float32")

    @needs_gpu
    def test_another_stream_follows_a_result_as_it_does_any_of_torchs(self):
        other = torch.cuda.Stream()

        def work(*arrays):
            found = gaussian(*arrays)
            other.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(other):
                copy = found.clone()
            other.synchronize()
            return copy

        for found in self.while_busy(tensors(data()), work):
            self.assert_close(found, common.dense(*data()), "float32")

    @needs_gpu
    def test_a_step_returns_while_the_stream_is_busy(self):
        def work(x, y, b, s):
            leaves = [own.detach().requires_grad_() for own in (x, y, s)]
            x, y, s = leaves
            loss = gaussian(torch.stack([x, x]), y, b, s).sum()
            grad(loss + NEAREST(x=x, y=y)[0].sum(), leaves)
            return torch.cuda.current_stream().query()

        are_idle = [*self.while_busy(tensors(data()), work)]
        self.assertEqual(are_idle[1::2], [False, False])

    @needs_gpu
    def test_the_workspace_is_torchs(self):
        arrays, out = tensors(data()), torch.empty(common.ROWS, 2, device=DEVICE)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        gaussian(*arrays, out=out)
        self.assertGreater(torch.cuda.max_memory_allocated(), before)
        self.assertEqual(torch.cuda.memory_allocated(), before)

    @needs_gpu
    def test_the_array_interface_alone(self):
        def work(*arrays):
            return gaussian(*map(OnlyInterface, arrays))

        # torch's interface names no stream, which stands for the default one.
        for found in self.while_busy(tensors(data()), work, ["default"]):
            for taken in (
                torch.from_dlpack(found),
                torch.as_tensor(found, device=DEVICE),
            ):
                self.assert_close(taken, common.dense(*data()), "float32")


@needs_gpu
class Graphs(Case):
    def setUp(self):
        """A timer's events would be captured too. Only the GPU can replay a graph."""

    def test_a_step_is_captured_and_replayed_on_new_values(self):
        def step(function, nearest, x, y, b, s):
            value = function(x, y, b, s)
            return value, *grad(value.sum() + nearest(x, y).sum(), (x, y, s))

        def plain_nearest(x, y):
            return squared_distances(x, y).topk(common.NEIGHBOURS, largest=False)[0]

        ours = partial(step, gaussian, lambda x, y: NEAREST(x=x, y=y)[0])
        arrays = tensors(data(), "float64", requires_grad=True)
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            ours(*arrays)
        with torch.cuda.graph(graph, stream=side):
            found = ours(*arrays)
        for seed in 1, 2:
            new = tensors(data(seed=seed), "float64", "cpu", requires_grad=True)
            for array, values in zip(arrays, new, strict=True):
                array.detach().copy_(values.detach())
            graph.replay()
            for own, other in zip(found, step(dense, plain_nearest, *new), strict=True):
                self.assert_close(own, other.detach(), "float64")


class Operator(Case):
    def check_trace(self, trace):
        for function in gaussian, lazy:
            traced = trace(function, tensors(data(), requires_grad=True))
            arrays = tensors(data(seed=1), requires_grad=True)
            exact = tensors(data(seed=1), "float64", "cpu", requires_grad=True)
            results = traced(*arrays), dense(*exact)
            slopes = grad(results[0].sum(), arrays), grad(results[1].sum(), exact)
            for own, other in [results, *zip(*slopes, strict=True)]:
                self.assert_close(own, other.detach(), "float32")

    def test_compile(self):
        # Inductor's own kernels would need a C compiler on this machine.
        options = {"backend": "aot_eager", "fullgraph": torch.__version__ >= "2.13"}
        self.check_trace(lambda function, _: torch.compile(function, **options))

    def test_make_fx(self):
        self.check_trace(lambda f, arrays: make_fx(lambda *own: f(*own))(*arrays))

    def test_opcheck(self):
        arrays = tensors(data(), "float64", requires_grad=True)
        graph = make_fx(lambda *own: gaussian(*own))(*arrays).graph
        operator = torch.ops.keopsc.reduce.default
        [text] = (node.args[0] for node in graph.nodes if node.target is operator)
        x, y, b, s = arrays
        torch.library.opcheck(operator, (text, [b, s, x, y], []))

    def test_autocast(self):
        x, *rest = tensors(data())
        with torch.autocast(DEVICE.type, torch.bfloat16):
            points = x @ torch.eye(3, device=DEVICE)
            found = gaussian(points, *rest), lazy(points, *rest)
        expected = common.dense(self.to_host(points), *data()[1:])
        for own in found:
            self.assert_close(own, expected, "float32")


if __name__ == "__main__":
    if ON_GPU and not torch.cuda.is_available():
        sys.exit(f"error: torch {torch.__version__} finds no GPU")
    unittest.main()
