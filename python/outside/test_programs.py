"""GeomLoss and GPyTorch, unchanged, against their own dense paths. `scripts/test-outside` installs and runs them."""

import pytest
import torch
from torch.testing import assert_close

import keopsc.compat

keopsc.compat.install()

import gpytorch  # noqa: E402
from geomloss import SamplesLoss  # noqa: E402

from keopsc.torch import _autograd  # noqa: E402


@pytest.fixture(autouse=True)
def goes_through_keopsc(monkeypatch):
    """Both libraries fall back to dense arithmetic in silence."""
    torch.manual_seed(0)
    calls, execute = [], _autograd.execute
    monkeypatch.setattr(_autograd, "execute", lambda *arguments: calls.append(0) or execute(*arguments))
    yield
    assert calls


def loss_and_gradients(backend, arrays, **settings):
    value = SamplesLoss(backend=backend, **settings)(*arrays)
    return value, *torch.autograd.grad(value.sum(), arrays)


def clouds(*batch):
    x, y = torch.rand(*batch, 700, 3).double(), torch.rand(*batch, 600, 3).double() / 2 + 0.3
    a, b = (torch.rand(points.shape[:-1]).double().softmax(-1) for points in (x, y))
    return [array.requires_grad_() for array in (a, x, b, y)]


LOSSES = [
    {"loss": "sinkhorn", "p": 2, "blur": 0.05},
    {"loss": "sinkhorn", "p": 1, "blur": 0.05},
    {"loss": "sinkhorn", "p": 2, "blur": 0.05, "reach": 0.3},
    {"loss": "gaussian", "blur": 0.1},
    {"loss": "laplacian", "blur": 0.1},
    {"loss": "energy"},
]


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("settings", LOSSES, ids=str)
def test_geomloss_online(settings, batch):
    arrays = clouds(*batch)
    found, expected = (loss_and_gradients(backend, arrays, **settings) for backend in ("online", "tensorized"))
    # The dense path keeps distances above 1e-4, so a point is that far from itself.
    is_smooth = settings.get("p") == 2 or settings["loss"] == "gaussian"
    assert_close(found, expected, rtol=1e-6, atol=1e-9 if is_smooth else 1e-4)


@pytest.mark.parametrize("settings", [LOSSES[0] | {"scaling": 0.95}, LOSSES[3]], ids=str)
def test_geomloss_multiscale(settings):
    arrays = clouds()
    found, expected = (loss_and_gradients(backend, arrays, **settings) for backend in ("multiscale", "tensorized"))
    # It is another approximation, by coarse clusters and truncated kernels.
    for own, other in zip(found, expected, strict=True):
        assert (own - other).norm() <= 0.02 * other.norm()


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize(
    ("name", "settings"),
    [("RBFKernel", {}), ("PeriodicKernel", {}), *(("MaternKernel", {"nu": nu}) for nu in (0.5, 1.5, 2.5))],
)
def test_gpytorch_kernels(name, settings, batch):
    x, z, v = (torch.rand(*batch, *shape).double().requires_grad_() for shape in [(900, 3), (850, 3), (850, 4)])

    def product_and_gradients(kernels):
        kernel = getattr(kernels, name)(ard_num_dims=3, batch_shape=torch.Size(batch), **settings).double()
        product = kernel(x, z) @ v
        return product, *torch.autograd.grad(product.square().mean(), [x, z, v, *kernel.parameters()])

    assert_close(product_and_gradients(gpytorch.kernels.keops), product_and_gradients(gpytorch.kernels))


def test_a_gaussian_process_trains_and_predicts():
    x, test = torch.rand(1000, 2).double(), torch.rand(900, 2).double()
    y = torch.sin(6 * x.sum(1))

    class Process(gpytorch.models.ExactGP):
        def __init__(self, kernels):
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.kernel = gpytorch.kernels.ScaleKernel(kernels.RBFKernel())

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))

    def outcome(kernels):
        torch.manual_seed(1)
        process = Process(kernels).double()
        with gpytorch.settings.cg_tolerance(1e-8), gpytorch.settings.eval_cg_tolerance(1e-8):
            likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(process.likelihood, process)(process(x), y)
            gradients = torch.autograd.grad(likelihood, list(process.parameters()))
            with torch.no_grad(), gpytorch.settings.skip_posterior_variances():
                return likelihood, *gradients, process.eval()(test).mean

    assert_close(outcome(gpytorch.kernels.keops), outcome(gpytorch.kernels), rtol=1e-5, atol=1e-6)
