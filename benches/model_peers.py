"""The peers of models.py. Each runs in a process of its own, and prints one line of JSON."""

from __future__ import annotations

import json
import sys
import time
from typing import Any

import numpy as np

Answer = dict[str, Any]


def load(stem: str) -> list[Any]:
    return [np.load(f"{stem}_{part}.npy") for part in ("x", "y", "test_x", "test_y")]


def calibration(truth: Any, mean: Any, deviation: Any) -> Answer:
    z = (truth - mean) / deviation
    return {
        "rmse": float(np.sqrt(np.mean((truth - mean) ** 2))),
        "nats": float(np.mean(np.log(deviation) + (z**2 + np.log(2 * np.pi)) / 2)),
        "inside": float(np.mean(abs(z) <= 1.96)),
    }


def svm(stem: str, kind: str) -> Answer:
    """Standardised, with nine settings tried on three folds, on every core."""
    from sklearn.compose import TransformedTargetRegressor
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVC, SVR

    x, y, test_x, test_y = load(stem)
    start = time.perf_counter()
    grid = {"C": [1, 10, 100], "gamma": np.array([0.1, 0.6, 3.6]) / x.shape[1]}
    search = GridSearchCV(SVC() if kind == "classes" else SVR(), grid, cv=3, n_jobs=-1)
    model = make_pipeline(StandardScaler(), search)
    if kind != "classes":
        model = TransformedTargetRegressor(model, transformer=StandardScaler())
    score = model.fit(x, y).score(test_x, test_y)
    return {"score": score, "seconds": time.perf_counter() - start}


def gpboost(stem: str) -> Answer:
    from gpboost import GPModel

    x, y, test_x, test_y = load(stem)
    start = time.perf_counter()
    kernel = {"cov_function": "matern", "cov_fct_shape": 1.5}
    model = GPModel(gp_coords=x, gp_approx="vecchia", num_neighbors=20, **kernel)
    model.fit(y - y.mean())
    found = model.predict(gp_coords_pred=test_x, predict_var=True)
    seconds = time.perf_counter() - start
    scores = calibration(test_y, found["mu"] + y.mean(), np.sqrt(found["var"]))
    return scores | {"seconds": seconds}


def likelihood(stem: str, *values: str) -> Answer:
    """The exact one for a Matérn 3/2 kernel, from its variance, noise and widths."""
    from scipy.linalg import cho_factor, cho_solve
    from scipy.spatial.distance import cdist

    (x, y, _, _), (variance, noise, *widths) = load(stem), map(float, values)
    r, y = np.sqrt(3) * cdist(x / widths, x / widths), y - y.mean()
    matrix = variance * (1 + r) * np.exp(-r)
    matrix.flat[:: len(x) + 1] += noise
    factor = cho_factor(matrix, overwrite_a=True)
    halves = y @ cho_solve(factor, y) + len(y) * np.log(2 * np.pi)
    return {"value": -halves / 2 - np.log(np.diag(factor[0])).sum()}


def gpytorch(stem: str, limit: str) -> Answer:
    """Adam on standardised data, as in GPyTorch's manual, until the time is up.

    It gives the parameters after each step, in the data's units.
    """
    import gpytorch as gp
    import torch

    x, y, _, _ = load(stem)
    scale = x.std()
    points = torch.tensor((x - x.mean(0)) / scale, dtype=torch.float32)
    targets = torch.tensor((y - y.mean()) / y.std(), dtype=torch.float32)
    noise = gp.likelihoods.GaussianLikelihood()

    class Model(gp.models.ExactGP):
        def __init__(self) -> None:
            super().__init__(points, targets, noise)
            self.kernel = gp.kernels.ScaleKernel(gp.kernels.MaternKernel(1.5))

        def forward(self, at: Any) -> Any:
            return gp.distributions.MultivariateNormal(0 * at[:, 0], self.kernel(at))

    model, start, steps = Model(), time.perf_counter(), []
    objective = gp.mlls.ExactMarginalLogLikelihood(noise, model)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.1)
    while time.perf_counter() - start < float(limit):
        optimiser.zero_grad()
        (-objective(model(points), targets)).backward()
        optimiser.step()
        variances = [
            own.item() * y.var() for own in (model.kernel.outputscale, noise.noise)
        ]
        width = model.kernel.base_kernel.lengthscale.item() * scale
        steps.append([time.perf_counter() - start, *variances, width])
    return {"steps": steps}


if __name__ == "__main__":
    jobs: dict[str, Any] = {
        job.__name__: job for job in (svm, gpboost, likelihood, gpytorch)
    }
    print(json.dumps(jobs[sys.argv[1]](*sys.argv[2:])))
