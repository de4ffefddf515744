"""The transport plan, as an operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._engine import Engine, resolve, whole_number
from .._inputs import for_solver


class Coupling:
    """A transport plan: the matrix of the mass that goes from each point of x to each point of y. It is never stored.

    It has `@` and `.T`, SciPy takes it as a `LinearOperator`, and it can be pickled. Its results are NumPy's, and have
    no derivatives. With batch axes, `plan[k]` is one element's.
    """

    # NumPy then leaves `array @ plan` to `__rmatmul__`.
    __array_ufunc__ = None

    def __init__(
        self,
        plans: NDArray[Any],
        settings: dict[str, Any],
        dtype: Any,
        engine: Engine | str | None,
        is_transposed: bool,
    ) -> None:
        self._plans, self._settings, self._engine, self._is_transposed = plans, settings, engine, is_transposed
        self.dtype, self.shape = np.dtype(dtype), (*plans.shape, *self._oriented(plans.flat[0]).shape())
        self.ndim = len(self.shape)

    def _oriented(self, plan: Any) -> _native.Coupling:
        return plan.transposed() if self._is_transposed else plan

    def _each(self, work: Callable[..., NDArray[Any]], *matrices: Any) -> NDArray[Any]:
        """Calls `work` with each element's plan and matrices, and stacks what it gives."""
        batch = np.broadcast_shapes(self._plans.shape, *(own.shape[:-2] for own in matrices))
        plans, whole = (
            np.broadcast_to(self._plans, batch),
            [np.broadcast_to(own, batch + own.shape[-2:]) for own in matrices],
        )
        results = [work(self._oriented(plans[at]), *(own[at] for own in whole)) for at in np.ndindex(batch)]
        return np.stack(results).reshape(batch + results[0].shape)

    def __getitem__(self, index: Any) -> Coupling:
        if not self._plans.ndim:
            raise IndexError("only the batch axes of a plan can be indexed: multiply it by columns of the identity")
        return Coupling(
            np.asarray(self._plans[index], object), self._settings, self.dtype, self._engine, self._is_transposed
        )

    @property
    def T(self) -> Coupling:
        """The plan from y to x. Batch axes stay in front."""
        return Coupling(self._plans, self._settings, self.dtype, self._engine, not self._is_transposed)

    @property
    def potentials(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """f and g, in float64, for which the plan is a·b·exp((f + g - cost)/ε). They are never debiased."""
        return self._each(lambda plan: plan.potentials()[0]), self._each(lambda plan: plan.potentials()[1])

    def __matmul__(self, v: Any) -> NDArray[Any]:
        v = np.asarray(*for_solver(v=v))
        if v.ndim == 0 or v.shape[-min(v.ndim, 2)] != self.shape[-1]:
            raise ValueError(f"the plan has shape {self.shape}, so it cannot multiply an array of shape {v.shape}")
        if v.ndim == 1:
            return (self @ v[:, None])[..., 0]
        if np.iscomplexobj(v):
            return self @ v.real + 1j * (self @ v.imag)
        engine = resolve(self._engine)
        return self._each(lambda plan, own: plan.apply(engine, own), v).astype(np.result_type(self.dtype, v.dtype))

    def __rmatmul__(self, v: Any) -> NDArray[Any]:
        v = np.asarray(v)
        return self.T @ v if v.ndim < 2 else (self.T @ v.swapaxes(-1, -2)).swapaxes(-1, -2)

    def matvec(self, v: Any) -> NDArray[Any]:
        return self @ v

    def rmatvec(self, v: Any) -> NDArray[Any]:
        return self.T @ v

    matmat, rmatmat = matvec, rmatvec

    def marginals(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The sums of its rows and of its columns."""
        return self @ np.ones(self.shape[-1], self.dtype), self.T @ np.ones(self.shape[-2], self.dtype)

    def map(self, points: Any = None) -> NDArray[Any]:
        """The barycentric map: the mean of the points that each row's mass goes to; or the same for new points."""
        engine = resolve(self._engine)
        if points is None:
            return self._each(lambda plan: plan.map(engine, None)).astype(self.dtype)
        points = np.asarray(*for_solver(points=points))
        points = points.reshape(-1, 1) if points.ndim < 2 else points
        return self._each(lambda plan, own: plan.map(engine, own), points).astype(self.dtype)

    def largest(self, k: int = 1) -> Any:
        """The k largest entries of each row, as a `csr_array` of SciPy's."""
        from scipy.sparse import csr_array

        if self._plans.ndim:
            raise ValueError("a sparse matrix has no batch axes: take one element first, as in `plan[0].largest(k)`")
        entries, columns = self._oriented(self._plans[()]).largest(resolve(self._engine), whole_number("k", k))
        is_filled = entries > 0
        offsets = np.concatenate([[0], is_filled.sum(1).cumsum()])
        return csr_array(
            (entries[is_filled].astype(self.dtype), columns[is_filled], offsets), self.shape
        ).sorted_indices()

    def __getstate__(self) -> dict[str, Any]:
        plans = [(plan.clouds(), plan.potentials()) for plan in self._plans.flat]
        return {
            "plans": plans,
            "batch": self._plans.shape,
            "rest": (self._settings, self.dtype, self._engine, self._is_transposed),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        settings, engine = state["rest"][0], resolve("interpreter")
        plans = [_native.Coupling(engine, clouds, settings, potentials) for clouds, potentials in state["plans"]]
        Coupling.__init__(self, as_batch(plans, state["batch"]), *state["rest"])

    def __repr__(self) -> str:
        return f"<{'x'.join(map(str, self.shape))} transport plan with dtype={self.dtype}>"


def as_batch(plans: Sequence[_native.Coupling], batch: tuple[int, ...]) -> NDArray[Any]:
    return np.fromiter(plans, object).reshape(batch)
