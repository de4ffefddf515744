"""Serves fits and a transport to benches/gpu.py, each with a known answer."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from keopsc._native import KernelTimer
from keopsc.solve import Cholesky, Falkon, Kernel, Ridge, sinkhorn
from peer_process import serve

WARM_UP_POINTS = 200
SIGMA, SHIFT = 0.5, 0.25


def timed(call: Callable[[], Any]) -> tuple[Any, dict[str, float]]:
    """Both times are of one run, since beside a solver's work the events cost little."""
    timer, start = KernelTimer(0), time.perf_counter()
    result = call()
    return result, {"whole": time.perf_counter() - start, "kernel": timer.seconds()}


def target(x: np.ndarray) -> np.ndarray:
    return np.sin(2 * x.sum(1))


class Server:
    def fit(self, size: int, centers: int) -> dict[str, Any]:
        """The error is of the model in dense f64, on new points, against the truth."""
        rng = np.random.default_rng(0)
        x, new = rng.random((size, 3), np.float32), rng.random((256, 3))
        y = target(x) + 0.01 * rng.standard_normal(size, np.float32)

        def fitted(size: int, centers: int) -> Any:
            kernel = Kernel("gaussian", sigma=SIGMA)
            falkon = Falkon(kernel, x[:size], y[:size], centers=centers, engine="cuda")
            return falkon.fit(1e-6), falkon.center_rows

        fitted(WARM_UP_POINTS, WARM_UP_POINTS // 10)
        (model, rows), times = timed(lambda: fitted(size, centers))
        squared = ((new[:, None] - x[rows]) ** 2).sum(2)
        found = np.exp(-squared / (2 * SIGMA**2)) @ model.coefficients[:, 0]
        error = np.linalg.norm(found - target(new)) / np.linalg.norm(target(new))
        return times | {"off by": float(error), "note": model.outcome.message}

    def ridge(self, size: int, factored: bool) -> dict[str, Any]:
        """By a Cholesky factor or by iterations. The error is the residual of some rows, in dense f64."""
        x, ridge = np.random.default_rng(0).random((size, 3)), 1e-2
        y, kernel = target(x), Kernel("gaussian", sigma=SIGMA / 10)

        def fitted(size: int) -> Any:
            if factored:
                return Cholesky(kernel, x[:size], ridge, engine="cuda").fit(y[:size])
            return Ridge(kernel, x[:size], y[:size], tolerance=1e-6, engine="cuda").fit(
                ridge
            )

        fitted(min(size, 2 * WARM_UP_POINTS))
        model, times = timed(lambda: fitted(size))
        squared, alpha = ((x[:64, None] - x) ** 2).sum(2), model.coefficients[:, 0]
        left = np.exp(-squared / (2 * (SIGMA / 10) ** 2)) @ alpha + ridge * alpha[:64]
        error = np.linalg.norm(left - y[:64]) / np.linalg.norm(y[:64])
        return times | {
            "off by": float(error),
            "note": model.outcome.message if model.outcome else "",
        }

    def transport(self, size: int) -> dict[str, Any]:
        """From a cloud to its translate by t, the divergence is |t|²/2 at any blur."""
        x = np.random.default_rng(0).random((size, 3), np.float32)

        def divergence(x: np.ndarray) -> Any:
            options = {"gradients": (True, False), "engine": "cuda"}
            # Under the cost by name, both clouds would be centred, and be one.
            return sinkhorn(
                x, x + np.float32(SHIFT), 0.05, 2, "SqDist(x,y)/2", **options
            )

        divergence(x[:WARM_UP_POINTS])
        found, times = timed(lambda: divergence(x))
        error = abs(found.value / (3 * SHIFT**2 / 2) - 1)
        return times | {
            "off by": error,
            "note": f"{found.outcome.iterations} iterations",
        }


if __name__ == "__main__":
    serve(Server)
