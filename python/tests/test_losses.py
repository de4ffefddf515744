"""A transport's value as a loss in torch and JAX."""

import sys

import pytest
import torch
from torch.autograd import gradcheck
from torch.testing import assert_close

from keopsc.solve import sinkhorn

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
SHAPES = [(2, 5, 2), (4, 2), (2, 5), (4,), (2,)]
COST = "SqDist(x*s,y*s)+0.2*Elem(x,0)*Elem(y,1)"


def loss(x, y, a, b, s, **options):
    if options.get("reach") is None:
        a, b = a / a.sum(-1)[..., None], b / b.sum()
    options = {"cost": COST, "s": s} | options if "p" not in options else options
    return sinkhorn(x, y, 0.3, a=a, b=b, tolerance=1e-11, engine="interpreter", **options).value


@pytest.fixture
def arrays(random):
    return tuple(torch.tensor(random(*shape), requires_grad=True) for shape in SHAPES)


@pytest.mark.parametrize("debias", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"reach": 0.5}, {"reach": (None, 0.5)}, {"p": 2}, {"p": 1, "reach": 0.5}], ids=str
)
def test_its_gradients_are_those_of_its_value(arrays, options, debias):
    assert gradcheck(lambda *own: loss(*own, debias=debias, **options), arrays, check_forward_ad=True, fast_mode=True)


def test_the_rest_of_the_result_comes_with_it(arrays):
    x, y = arrays[0][0].float(), arrays[1].detach().numpy()
    found = sinkhorn(x, y, 0.3, progress=lambda *_: None)
    assert found.value.dtype == torch.float32 and found.value.requires_grad and found.map().shape == (5, 2)
    assert sinkhorn(x, y, 0.3, init=found).outcome.iterations == 0


def test_a_second_derivative_is_never_taken_for_zero(arrays):
    (slope,) = torch.autograd.grad(loss(*arrays).sum(), arrays[0], create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        slope.square().sum().backward()
    assert torch.func.hessian(lambda s: loss(*arrays[:4], s).sum())(arrays[4]).isnan().all()


def test_tracers_and_transforms(arrays):
    def with_gradients(function):
        new = [(1.1 * own).detach().requires_grad_() for own in arrays]
        return (value := function(*new)), torch.autograd.grad(value.sum(), new)

    def whole(x, y, a, b, s):
        return loss(x, y, a, b, s)

    from torch.fx.experimental.proxy_tensor import make_fx

    for function in [
        make_fx(whole)(*arrays),
        torch.compile(whole, backend="aot_eager", fullgraph=torch.__version__ >= "2.13"),
        torch.vmap(whole, (0, None, 0, None, None)),
    ]:
        assert_close(with_gradients(function), with_gradients(whole))


def check_jax():
    import jax
    import numpy as np
    from jax.test_util import check_grads

    jax.config.update("jax_enable_x64", True)
    arrays = [jax.numpy.asarray(np.random.default_rng(0).uniform(0.1, 0.9, shape)) for shape in SHAPES]
    for function in loss, jax.jit(lambda *own: loss(*own, reach=0.5)), jax.vmap(loss, (0, None, 0, None, None)):
        check_grads(lambda *own, f=function: f(*map(jax.numpy.asarray, own)), arrays, 1, eps=1e-5)
    found = sinkhorn(*arrays[:2], 0.3, engine="interpreter")
    assert isinstance(found.value, jax.Array) and found.map().shape == (2, 5, 2)
    with pytest.raises(ValueError, match="JVP"):
        jax.hessian(lambda s: loss(*arrays[:4], s).sum())(arrays[4])


def test_in_jax(program):
    assert program(None, __file__) == "right\n"


if __name__ == "__main__":
    check_jax()
    sys.stdout.write("right\n")
