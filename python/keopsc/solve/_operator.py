"""A kernel matrix that SciPy takes as a `LinearOperator`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._engine import Costs, Engine, resolve
from .._inputs import for_solver
from ._model import Kernel, native_kernel


class Operator:
    """The matrix K of a kernel between the rows of x and those of y, plus ridge·I.

    It has `@`, `.T` and what SciPy's `cg`, `eigsh` and their kin need. K is stored or recomputed, as the engine's
    budget allows. It borrows the arrays, and can be pickled.

    Args:
        y: The default is x.
        accuracy: Lets the products interpolate, as in `keopsc.Reduction`.
    """

    ndim = 2
    # NumPy then leaves `array @ operator` to `__rmatmul__`.
    __array_ufunc__ = None

    def __init__(
        self,
        kernel: Kernel | str,
        x: Any,
        y: Any = None,
        *,
        ridge: float = 0.0,
        accuracy: float | None = None,
        engine: Engine | str | None = None,
    ) -> None:
        x, y = for_solver(x=x, y=x if y is None else y)
        self._source = {"kernel": kernel, "x": x, "y": y, "ridge": ridge, "accuracy": accuracy, "engine": engine}
        self._is_transposed = False
        # Shared with its transpose: the columns that the latest plan is for, and that plan.
        self._plan: dict[int, _native.Operator] = {}
        self._block = native_kernel(kernel).block_size(math.prod(np.shape(x)[1:]))
        self._planned(1)
        self.shape = (np.shape(x)[0] * self._block, np.shape(y)[0] * self._block)
        is_single = not hasattr(x, "tocsr") and str(x.dtype).endswith(("float16", "float32"))
        self.dtype = np.dtype(np.float32 if is_single else np.float64)
        if not math.isfinite(ridge) or ridge and self.shape[0] != self.shape[1]:
            raise ValueError(f"`ridge` must be finite, and needs a square matrix; this one has shape {self.shape}")

    def _planned(self, columns: int) -> _native.Operator:
        if columns not in self._plan:
            self._plan.clear()
            kernel, x, y, _, accuracy, engine = self._source.values()
            width = columns * self._block
            self._plan[columns] = _native.Operator(resolve(engine), native_kernel(kernel), x, y, width, accuracy or 0.0)
        return self._plan[columns]

    def __getstate__(self) -> dict[str, Any]:
        return {"source": self._source, "is_transposed": self._is_transposed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        operator = Operator(**state["source"])
        self.__dict__.update((operator.T if state["is_transposed"] else operator).__dict__)

    def __repr__(self) -> str:
        return f"<{self.shape[0]}x{self.shape[1]} Operator of {self._source['kernel']!r} with dtype={self.dtype}>"

    @property
    def costs(self) -> Costs:
        """Of the plan for the latest product's number of columns."""
        return Costs(**self._planned(next(iter(self._plan), 1)).costs())

    @property
    def T(self) -> Operator:
        other = object.__new__(Operator)
        other.__dict__.update(self.__dict__, shape=self.shape[::-1], _is_transposed=not self._is_transposed)
        return other

    def __matmul__(self, v: Any) -> NDArray[Any]:
        v = np.asarray(v)
        if v.ndim not in (1, 2) or len(v) != self.shape[1]:
            raise ValueError(f"the operator has shape {self.shape}, so it cannot multiply an array of shape {v.shape}")
        if np.iscomplexobj(v):
            return self @ v.real + 1j * (self @ v.imag)
        if v.size == 0:
            return np.zeros((self.shape[0], 0), self.dtype)
        [v] = for_solver(v=v)
        rows = v.reshape(len(v) // self._block, -1)
        product = self._planned(v.size // len(v)).apply(rows, self._is_transposed).reshape(self.shape[0], *v.shape[1:])
        return product + self._source["ridge"] * v if self._source["ridge"] else product

    def __rmatmul__(self, v: Any) -> NDArray[Any]:
        return (self.T @ np.transpose(v)).T

    def matvec(self, v: Any) -> NDArray[Any]:
        return self @ v

    def rmatvec(self, v: Any) -> NDArray[Any]:
        return self.T @ v

    matmat, rmatmat = matvec, rmatvec
