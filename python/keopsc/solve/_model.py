"""Kernels, and the models that are fitted with them."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._engine import Engine, resolve, whole_number
from .._inputs import for_solver

Progress = Callable[[str, int, int, "float | None"], object]
"""Takes the stage, the steps done, their total, and the residual if there is one. Raising cancels the solver."""


def listed(params: Mapping[str, Any]) -> list[tuple[str, list[float]]]:
    return [(name, np.asarray(value, float).ravel().tolist()) for name, value in params.items()]


class Kernel:
    """A kernel by name, or a formula in `x` and `y`, with its parameters: `Kernel("gaussian", sigma=6)`.

    The names are "gaussian" or "rbf", "laplacian", "matern:NU", "rational_quadratic", "periodic", "linear",
    "polynomial:DEGREE" and "ntk:DEPTH". Their `sigma` may have a value for each column.
    """

    def __init__(self, name_or_formula: str, /, **params: Any) -> None:
        self.__setstate__((name_or_formula, listed(params)))

    @property
    def formula(self) -> str:
        return self._native.describe()[0]

    @property
    def params(self) -> dict[str, list[float]]:
        return dict(self._native.describe()[1])

    def __getstate__(self) -> tuple[str, Any]:
        return self._source

    def __setstate__(self, state: tuple[str, Any]) -> None:
        self._source, self._native = state, _native.Kernel(*state)

    def __repr__(self) -> str:
        return f"Kernel({self.formula!r}{''.join(f', {name}={value}' for name, value in self.params.items())})"


def native_kernel(kernel: Kernel | str) -> _native.Kernel:
    return (kernel if isinstance(kernel, Kernel) else Kernel(kernel))._native


@dataclass(frozen=True)
class Outcome:
    """Why a solver stopped."""

    iterations: int
    residual: float
    converged: bool
    message: str


@dataclass(frozen=True)
class Process:
    """What a Gaussian process has learned beside its kernel. An output's deviations are multiplied by its scale."""

    method: str
    variance: float
    noise: float
    scales: list[float]
    log_likelihood: float
    standard_error: float


class Model:
    """f(x) = intercept + Σ k(x, centre)·coefficient. It can be pickled, and its file is that of `keopsc fit`."""

    def __init__(self, native: _native.Model, outcome: Outcome | None = None) -> None:
        self._native = native
        self.outcome = outcome
        """How its fit ended. A file does not hold this."""

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Model:
        return Model(_native.Model.load(path))

    def save(self, path: str | os.PathLike[str]) -> None:
        """A file that is there is replaced all at once, or not at all."""
        self._native.save(path)

    def _points(self, x: Any) -> Any:
        """A table's columns are found by the names that the model has, if it has all of them."""
        names = self.features if hasattr(x, "columns") else None
        return for_solver(x=x[names] if names and set(names) <= set(x.columns) else x)[0]

    def predict(self, x: Any, *, engine: Engine | str | None = None) -> NDArray[Any]:
        """A row of outputs for each row of x."""
        return self._native.predict(resolve(engine), self._points(x))

    def std(self, x: Any, *, noise: bool = True, engine: Engine | str | None = None) -> NDArray[Any]:
        """A Gaussian process's deviations, with a row for each row of x. `noise` includes that of a new observation."""
        return self._native.posterior(resolve(engine), self._points(x), noise, ("std", 0, 0))

    def covariance(self, x: Any, *, noise: bool = True, engine: Engine | str | None = None) -> NDArray[Any]:
        """Its covariance between the rows of x, for an output whose scale is 1."""
        return self._native.posterior(resolve(engine), self._points(x), noise, ("covariance", 0, 0))

    def sample(
        self, x: Any, count: int = 1, *, seed: int = 0, noise: bool = True, engine: Engine | str | None = None
    ) -> NDArray[Any]:
        """Its joint samples, of shape (rows, outputs, count)."""
        request = "sample", whole_number("count", count), whole_number("seed", seed)
        return self._native.posterior(resolve(engine), self._points(x), noise, request)

    @property
    def kernel(self) -> Kernel:
        """It sees points after their `scaling`."""
        formula, params = self._native.kernel().describe()
        return Kernel(formula, **dict(params))

    @property
    def scaling(self) -> tuple[NDArray[Any], NDArray[Any]] | None:
        """A shift and a scale for each column, if the kernel sees (x - shift)/scale."""
        scaling = self._native.describe()["scaling"]
        return scaling and (np.array(scaling[0]), np.array(scaling[1]))

    @property
    def intercept(self) -> NDArray[Any]:
        """One for each output."""
        return np.array(self._native.describe()["intercept"] or [0.0] * self.coefficients.shape[1])

    @property
    def features(self) -> list[str]:
        """The names of the columns of a point, if they are known."""
        return self._native.describe()["features"]

    @property
    def process(self) -> Process | None:
        process = self._native.describe()["process"]
        return process and Process(*process)

    @property
    def coefficients(self) -> NDArray[Any]:
        """A row for each centre."""
        return self._native.coefficients()

    @property
    def classes(self) -> list[str]:
        """The names of the outputs, if the `keopsc` command fitted it as a classifier."""
        return self._native.classes()

    def __getstate__(self) -> tuple[bytes, Outcome | None]:
        return self._native.to_bytes(), self.outcome

    def __setstate__(self, state: tuple[bytes, Outcome | None]) -> None:
        self._native, self.outcome = _native.Model.from_bytes(state[0]), state[1]
