"""Falkon and kernel ridge regression."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._engine import Costs, Engine, resolve
from .._inputs import for_solver
from ._model import Kernel, Model, Outcome, Progress, native_kernel


class _Regression:
    _native: _native.Fit

    @property
    def costs(self) -> Costs:
        """The memory that it needs, which is known before the first fit, and what it has cost so far."""
        return Costs(**self._native.costs())

    def fit(self, penalty: float, *, progress: Progress | None = None) -> Model:
        """Fits, and warns if that does not converge. Later fits reuse the factors and the memory of the first."""
        native, ending = self._native.fit(penalty, progress)
        outcome = Outcome(*ending)
        if not outcome.converged:
            warnings.warn(outcome.message, _native.KeopscWarning, stacklevel=2)
        return Model(native, outcome)


class Falkon(_Regression):
    """Plans a Nyström kernel regression of y on x, which minimises the mean loss plus penalty·|f|².

    It borrows the arrays, which must not change while it lives.

    Args:
        centers: How many centres to draw from the rows, or which rows to take.
        weights: One for each point.
        logistic: Whether to use the logistic loss. Then y holds -1 and 1, and the model predicts log-odds.
        seed: For drawing the centres.
        jitter: This times the number of centres is added to the diagonal of their matrix. The default is 0.
        method: "auto", "direct" or "iterative". The default is "auto", or "iterative" if `max_iterations` is given.
        max_iterations: The default is 100.
        tolerance: The relative residual to reach. The default is 1e-4 in float32, and 1e-7 in float64.
        accuracy: Lets the products with K interpolate, as in `keopsc.Reduction`.
    """

    def __init__(
        self,
        kernel: Kernel | str,
        x: Any,
        y: Any,
        *,
        centers: int | Sequence[int] | NDArray[Any] = 1000,
        weights: Any = None,
        logistic: bool = False,
        seed: int = 0,
        jitter: float | None = None,
        method: str | None = None,
        max_iterations: int | None = None,
        tolerance: float | None = None,
        accuracy: float | None = None,
        engine: Engine | str | None = None,
    ) -> None:
        settings = {
            "center_rows" if np.ndim(centers) else "centers": np.asarray(centers).tolist(),
            "logistic": logistic,
            "seed": seed,
            "jitter": jitter,
            "method": method,
            "max_iterations": max_iterations,
            "tolerance": tolerance,
            "accuracy": accuracy,
        }
        x, y, weights = for_solver(x=x, y=y, weights=weights)
        self._native = _native.Fit.falkon(resolve(engine), native_kernel(kernel), x, y, weights, settings)

    @property
    def center_rows(self) -> NDArray[np.int64]:
        return np.array(self._native.center_rows(), np.int64)


class Ridge(_Regression):
    """Plans the solution of (K + penalty·I)·a = y by preconditioned conjugate gradients. It borrows the arrays.

    Args:
        rank: The most points in the preconditioner's low-rank part; 0 alone leaves the preconditioner out.
        neighbors: Those of a point in its sparse part.
        seed: For its random choices.
        max_iterations: The default is 1000.
        tolerance: The relative residual to reach. The default is 1e-4 in float32, and 1e-10 in float64.
        accuracy: Lets the products with K interpolate, as in `keopsc.Reduction`.
    """

    def __init__(
        self,
        kernel: Kernel | str,
        x: Any,
        y: Any,
        *,
        rank: int | None = None,
        neighbors: int | None = None,
        seed: int = 0,
        max_iterations: int | None = None,
        tolerance: float | None = None,
        accuracy: float | None = None,
        engine: Engine | str | None = None,
    ) -> None:
        settings = dict(
            rank=rank,
            neighbors=neighbors,
            seed=seed,
            max_iterations=max_iterations,
            tolerance=tolerance,
            accuracy=accuracy,
        )
        x, y = for_solver(x=x, y=y)
        self._native = _native.Fit.ridge(resolve(engine), native_kernel(kernel), x, y, settings)


class Cholesky:
    """The factor of K + ridge·I, which takes half of K's memory and serves any number of targets.

    It borrows x. A pickle holds x and the factor, so loading it factors nothing.
    """

    def __init__(
        self,
        kernel: Kernel | str,
        x: Any,
        ridge: float,
        *,
        progress: Progress | None = None,
        engine: Engine | str | None = None,
    ) -> None:
        [x] = for_solver(x=x)
        self._source = {"kernel": kernel, "x": x, "ridge": ridge, "engine": engine}
        self._native = _native.Cholesky(resolve(engine), native_kernel(kernel), x, ridge, progress, None)

    def __getstate__(self) -> dict[str, Any]:
        return {**self._source, "rows": self._native.values()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._source = {name: state[name] for name in ("kernel", "x", "ridge", "engine")}
        engine, kernel = resolve(state["engine"]), native_kernel(state["kernel"])
        self._native = _native.Cholesky(engine, kernel, state["x"], state["ridge"], None, state["rows"])

    def solve(self, y: Any) -> NDArray[Any]:
        """(K + ridge·I)⁻¹·y, in the shape of y."""
        [y] = for_solver(y=y)
        return self._native.solve(y).reshape(np.shape(y))

    def fit(self, y: Any) -> Model:
        return Model(self._native.fit(*for_solver(y=y)))

    @property
    def log_determinant(self) -> float:
        return self._native.log_determinant()

    @property
    def costs(self) -> Costs:
        return Costs(**self._native.costs())
