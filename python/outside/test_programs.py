"""GeomLoss, POT and GPyTorch, unchanged, against their own dense paths. `scripts/test-outside` runs them."""

import gpytorch
import numpy as np
import ot
import pytest
import torch
from geomloss import SamplesLoss
from torch.testing import assert_close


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


@pytest.mark.parametrize("debias", [False, True])
def test_pot_through_geomloss(debias):
    a, x, b, y = (array.detach().numpy() for array in clouds())

    def outcome(backend):
        value, log = ot.bregman.empirical_sinkhorn2_geomloss(x, y, 0.02, a, b, debias=debias, log=True, backend=backend)
        return np.asarray(value), log["f"], log["g"]

    assert_close(outcome("online"), outcome("tensorized"), rtol=1e-6, atol=1e-9)


def test_pots_lazy_solver():
    a, x, b, y = clouds()
    lazy = ot.solve_sample(x, y, a, b, reg=0.05, method="geomloss_online", scaling=0.99)
    dense = ot.solve_sample(x, y, a, b, reg=0.05, method="geomloss_tensorized", scaling=0.99)
    assert_close(lazy.value, dense.value)
    assert_close(lazy.potentials, dense.potentials)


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
            objective = gpytorch.mlls.ExactMarginalLogLikelihood(process.likelihood, process)
            optimiser, likelihoods = torch.optim.Adam(process.parameters(), 0.1), []
            for _ in range(8):
                optimiser.zero_grad()
                likelihoods.append(objective(process(x), y))
                (-likelihoods[-1]).backward()
                optimiser.step()
            assert likelihoods[-1] > likelihoods[0] + 0.2
            with torch.no_grad(), gpytorch.settings.skip_posterior_variances():
                return *likelihoods, *process.parameters(), process.eval()(test).mean

    assert_close(outcome(gpytorch.kernels.keops), outcome(gpytorch.kernels), rtol=1e-5, atol=1e-6)
