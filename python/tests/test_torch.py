"""Autograd, `torch.func`, and workers."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.testing import assert_close

from keopsc import Reduction
from keopsc.torch import Genred, LazyTensor, Vi, Vj, _autograd

# torch warns of its own use of `torch.jit.script` in forward mode.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def arrays(random):
    return tuple(torch.tensor(random(*shape), requires_grad=True) for shape in [(4, 2), (5, 2), (5, 1), (1,)])


def lazy(x, y, b, scale):
    return ((-Vi(x).sqdist(Vj(y)) * LazyTensor(scale)).exp() * Vj(b)).sum(1)


def dense(x, y, b, scale):
    return (-((x[:, None] - y) ** 2).sum(-1) * scale).exp() @ b


@pytest.mark.parametrize(
    "reduce",
    [
        lambda f, b: (f.exp() * b).sum(1),
        lambda f, b: f.logsumexp(0, weight=b),
        lambda f, b: f.sumsoftmaxweight(b, 1),
        lambda f, b: (f * b).Kmin_argKmin(2, 1)[0],
        lambda f, b: (f * b).max(0),
    ],
)
def test_both_modes_at_two_orders(arrays, reduce):
    def function(x, y, b, scale):
        return reduce(Vi(x).sqdist(Vj(y)) * LazyTensor(scale), Vj(b))

    assert gradcheck(function, arrays, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(function, arrays, check_fwd_over_rev=True, fast_mode=True)


def test_the_fourth_order(arrays):
    def fourth(function):
        value = function(*arrays)
        for by in (0, 1, 3, 0):
            (value,) = torch.autograd.grad(value.square().sum(), arrays[by], create_graph=True)
        return value

    assert_close(fourth(lazy), fourth(dense))


def test_all_gradients_come_from_one_call(arrays, monkeypatch):
    value, calls, execute = lazy(*arrays).sum(), [], _autograd.execute
    monkeypatch.setattr(_autograd, "execute", lambda *arguments: calls.append(0) or execute(*arguments))
    assert_close(torch.autograd.grad(value, arrays), torch.autograd.grad(dense(*arrays).sum(), arrays))
    assert len(calls) == 1


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jacrev(f, (0, 1, 2, 3)),
        lambda f: jacfwd(f, (0, 1, 2, 3)),
        lambda f: hessian(lambda *arrays: f(*arrays).square().sum(), (0, 3)),
        lambda f: jacfwd(jacfwd(f, 1), 3),
        lambda f: lambda x, y, b, s: vmap(f, (None, 1, None, 0))(x, torch.stack([y, 2 * y], 1), b, torch.stack([s, s])),
        lambda f: lambda x, *rest: vmap(grad(lambda x, s: f(x, *rest[:2], s).sum(), 1), (0, None))(x[:, None], rest[2]),
    ],
)
def test_function_transforms(arrays, transform):
    assert_close(transform(lazy)(*arrays), transform(dense)(*arrays))


def test_one_tensor_in_both_roles_and_the_native_interface(random):
    x = torch.tensor(random(2, 4, 3), requires_grad=True)
    reduction = Reduction("Sin(x|y)*l", i="x", j="y")
    assert gradcheck(lambda x: reduction(x=x, y=x[0], l=2.0, blocks=[[1, 3], [3, 1]]), x, check_forward_ad=True)


def test_a_solve_is_differentiable(arrays):
    def solve(y, b):
        return (-Vi(y).sqdist(Vj(y))).exp().solve(Vi(b), alpha=0.5, eps=1e-13)

    assert gradcheck(solve, arrays[1:3], check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(solve, arrays[1:3], fast_mode=True)


def test_complex_gradients(random):
    x, y = (torch.tensor(random(3, 1) + 1j * random(3, 1), requires_grad=True) for _ in "xy")
    assert gradcheck(lambda x, y: (Vi(x) * Vj(y).conj()).exp().sum(1), (x, y))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_results_have_the_dtype_of_the_arrays(arrays, dtype):
    narrow = [array.to(dtype) for array in arrays]
    assert_close(lazy(*narrow), dense(*(array.double() for array in narrow)).to(dtype))


def test_bad_tensors_are_named():
    product, x = Genred("x*y", ["x=Vi(1)", "y=Vj(1)"]), torch.ones(2, 1)
    for y, kind in (
        (x.double(), TypeError),
        (x.cfloat(), TypeError),
        (x.to("meta"), ValueError),
        (x.to_sparse(), ValueError),
    ):
        with pytest.raises(kind, match="`y`"):
            product(x, y)


def test_a_jacobian_in_forward_mode_through_a_least_squares_fit(random):
    x, target, inducing = (torch.tensor(random(*shape)) for shape in [(40, 3), (40, 1), (6, 3)])

    def residual(kernel):
        def of(u):
            k = kernel(u)
            return target - k @ torch.linalg.solve(k.T @ k + 0.01 * torch.eye(6), k.T @ target)

        return jacfwd(of)(inducing)

    assert_close(
        residual(lambda u: (-Vi(x).sqdist(Vj(u))).exp() @ torch.eye(6, dtype=x.dtype)),
        residual(lambda u: (-((x[:, None] - u) ** 2).sum(-1)).exp()),
    )


def test_forked_workers_get_the_right_answer(random):
    x = torch.tensor(random(1500, 2))

    class Sums(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, number):
            return (Vi(x) | Vj(x * number)).sum(1)

    expected = torch.stack([Sums()[number] for number in range(4)])
    loader = torch.utils.data.DataLoader(Sums(), num_workers=2, multiprocessing_context="fork", timeout=120)
    assert_close(torch.cat(list(loader)), expected)


def test_vmap_over_vectors_is_not_taken_for_a_matrix():
    x, w = torch.rand(4, 3, dtype=torch.float64), torch.rand(3, 3, dtype=torch.float64)
    product = Reduction("MatVecMult(w,x)", i="x")
    assert_close(torch.vmap(lambda row: product(x=x, w=row))(w)[..., 0], w @ x.T)
    matrix, stack = Reduction("MatVecMult(w,x)", i="x", aliases=["w=Pm(9)"]), torch.stack([w, 2 * w])
    assert_close(torch.vmap(lambda one: matrix(x=x, w=one))(stack), x @ stack.mT)


@pytest.mark.parametrize("width", [1e-6, 1e-4, 1e-2])
def test_a_steep_softmax_has_gradients_as_accurate_as_dense_ones(width):
    generator = torch.Generator().manual_seed(0)
    arrays = [torch.rand(rows, 3, generator=generator) for rows in (200, 300, 300)]
    attention = Reduction("-SqDist(x,y)/l", "SumSoftMaxWeight", weight="b", i="x", j="y b")

    def dense(x, y, b):
        return (-((x[:, None] - y) ** 2).sum(-1) / width).softmax(1) @ b

    def slopes(function, dtype):
        leaves = [array.to(dtype).requires_grad_() for array in arrays]
        return torch.autograd.grad(function(*leaves).square().sum(), leaves)

    found = slopes(lambda x, y, b: attention(x=x, y=y, b=b, l=width), torch.float32)
    for ours, theirs, exact in zip(found, slopes(dense, torch.float32), slopes(dense, torch.float64), strict=True):
        assert (ours - exact).abs().max() <= 10 * (theirs - exact).abs().max()


def test_the_gradient_of_a_log_sum_does_not_repeat_its_forward_pass(arrays, monkeypatch):
    x, y, *_ = arrays
    value, calls, execute = Vi(x).sqdist(Vj(y)).logsumexp(1), [], _autograd.execute
    monkeypatch.setattr(_autograd, "execute", lambda *own: calls.append(own[2]) or execute(*own))
    found = torch.autograd.grad(value.square().sum(), (x, y))
    plain = (x[:, None] - y).square().sum(2).logsumexp(1)
    assert_close(found, torch.autograd.grad(plain.square().sum(), (x, y)))
    # The points, the cotangent, and the saved sums and shifts.
    assert [len(own) for own in calls] == [5]
