"""What programs that were written for pykeops use, beyond its documented core."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.sparse.linalg import aslinearoperator, eigsh
from torch.testing import assert_close

from keopsc.torch import Genred, LazyTensor, Vi, Vj


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_scipy_takes_a_torch_lazy_tensor(random, dtype):
    x = torch.tensor(random(30, 2), dtype=dtype, requires_grad=True)
    dense = (-(x[:, None] - x).square().sum(-1)).exp().detach().numpy()
    assert_allclose(eigsh(aslinearoperator((-Vi(x).sqdist(Vj(x))).exp()), 3)[0], np.linalg.eigvalsh(dense)[-3:], 1e-4)
    operator, v = aslinearoperator((-Vi(x).sqdist(Vj(x[:20]))).exp()), random(30, 2) + 1j
    assert_allclose(operator.H @ v, dense[:20] @ v, 1e-5)


def test_callfun_takes_other_arrays(random):
    x, y, b, z = (torch.tensor(random(rows, 1)) for rows in (3, 4, 4, 5))
    pending = (0.7 * Vi(x) * Vj(0, 1)).logsumexp(1, weight=Vj(b), call=False, backend="CPU")
    assert_close(pending.callfun(y, *pending.variables, **pending.kwargs), pending(y))
    assert_close(pending.callfun(y, z, 2 * b), ((0.7 * z @ y.T).exp() @ (2 * b)).log())
    system = (Vi(y) * Vj(y)).solve(Vi(b), alpha=1.0, call=False)
    assert_close(system.callfun(2 * b, *system.variables, **system.kwargs), 2 * system())
    with pytest.raises(TypeError, match="takes 4 arrays, not 1"):
        pending.callfun(y)
    assert not hasattr(Vi(x), "callfun")


def test_a_program_can_count_and_turn_off_the_gpu(program):
    source = """
        import keopsc.compat
        keopsc.compat.install()
        import pykeops
        from pykeops.common.gpu_utils import get_gpu_number
        from keopsc._keops.options import setting

        print(get_gpu_number() >= pykeops.config.gpu_available, setting(1, 0).engine)
        pykeops.config.gpu_available = False
        print(pykeops.config.gpu_available, setting(1, 0).engine, setting(1, 0, "GPU").engine)
    """
    assert program(source) == "True None\nFalse cpu cuda\n"


def complex_arrays(random, *shapes):
    return [torch.tensor(random(*shape) - 1 + 2j * random(*shape), requires_grad=True) for shape in shapes]


def assert_same_with_gradients(found, expected, arrays):
    assert_close(found, expected)
    assert_close(
        *(
            torch.autograd.grad((own * own.conj() + own).real.sum(), arrays, retain_graph=True)
            for own in (found, expected)
        )
    )


def test_the_cauchy_kernel_of_a_state_space_model(random):
    """Σ v/(z - w) over poles that come in conjugate pairs, for each channel."""
    v, w, z = arrays = complex_arrays(random, (3, 2, 4), (1, 2, 4), (5,))
    z = z + 2
    expected = (v[..., None] / (z - w[..., None]) + v.conj()[..., None] / (z - w.conj()[..., None])).sum(-2)
    formula = "ComplexDivide(v,z-w)+ComplexDivide(Conj(v),z-Conj(w))"
    cauchy = Genred(formula, ["v=Vj(2)", "z=Vi(2)", "w=Vj(2)"], axis=1)
    found = torch.view_as_complex(cauchy(*(torch.view_as_real(own) for own in (v, z[None, None], w))))
    poles, weights, points = LazyTensor(w[..., None, :, None]), LazyTensor(v[..., None, :, None]), Vi(z[:, None])
    lazy = (weights / (points - poles) + weights.conj() / (points - poles.conj())).sum(dim=3)[..., 0]
    assert_same_with_gradients(torch.stack([found, lazy]), torch.stack([expected, expected]), arrays)


def test_the_vandermonde_kernel_of_a_state_space_model(random):
    """Σ v·exp(x·l) at each step l, and the product by the transposed matrix."""
    v, x, u = arrays = complex_arrays(random, (2, 4), (2, 4), (2, 6))
    steps = torch.arange(6.0, dtype=torch.float64)
    powers = (x[..., None] * steps).exp()
    expected = torch.cat([(v[..., None] * powers).sum(1), (u[:, None] * powers).sum(2)], 1)
    aliases = ["x=Vj(2)", "l=Vi(1)"]
    forward = Genred("ComplexMult(v,ComplexExp(x*l))", [*aliases, "v=Vj(2)"], axis=1)
    backward = Genred("ComplexMult(u,ComplexExp(x*l))", [*aliases, "u=Vi(2)"], axis=0)
    found = [
        own(torch.view_as_real(x), steps[None, :, None], torch.view_as_real(last))
        for own, last in [(forward, v), (backward, u)]
    ]
    assert_same_with_gradients(torch.view_as_complex(torch.cat(found, 1)), expected, arrays)
