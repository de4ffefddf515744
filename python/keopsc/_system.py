"""Solves (alpha + K)·a = b, where K is a symmetric reduction that is linear in one variable.

The reduction itself gives the products, in float64. Its formula, read as a kernel, only preconditions them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._engine import resolve
from ._kernel_of_sum import kernel_of_sum
from ._routine import OWN_AXES, PLAIN, Routine, Shape
from ._setting import Setting
from ._shapes import broadcast
from ._tracing import shape_of

# Exact arithmetic needs one iteration for each unknown; rounding needs more.
_ITERATIONS_PER_UNKNOWN = 10
_LEAST_ITERATIONS = 1000
# Systems of no more unknowns are tried first with no preconditioner, and with all batch elements at once.
_SMALL = 128
_DEFAULT_EPS = 1e-6
# With no stated eps, rounding may leave a relative residual of up to this.
_ROUNDED = 1e-3


@dataclass(frozen=True, eq=False)
class System:
    routine: Routine
    setting: Setting
    unknown: int
    """The place of the linear variable. A call has b there."""
    eps: float | None
    original: int | None = None
    """For a transposed system, the place of the first one's linear variable."""

    def substitute(self, arrays: Sequence[Any], value: Any) -> list[Any]:
        return [*arrays[: self.unknown], value, *arrays[self.unknown + 1 :]]

    def shape(self, arrays: Sequence[Any]) -> Shape:
        """The solution's, which has the batch axes of all the arrays."""
        name, b = self.routine.variables[self.unknown].name, arrays[self.unknown]
        if getattr(b, "ndim", 0) < 2:
            raise ValueError(f"`{name}` has shape {tuple(np.shape(b))}, and needs (points, dimension)")
        batches = {
            variable.name: shape_of(arrays[place])[: -OWN_AXES[variable.role]]
            for place, variable in enumerate(self.routine.variables)
            if not isinstance(arrays[place], PLAIN)
        }
        batch = broadcast(batches.values())
        if batch is None:
            listing = ", ".join(f"{batch} of `{own}`" for own, batch in batches.items())
            raise ValueError(f"the batch axes do not broadcast: {listing}")
        return (*batch, *b.shape[-2:])


def solve(system: System, arrays: Sequence[Any], alpha: Any, gpu: int | None = None) -> NDArray[Any]:
    """The arrays are NumPy's, and b has the shape of the solution. `gpu` is where they came from."""
    name, b = system.routine.variables[system.unknown].name, arrays[system.unknown]
    eps = _DEFAULT_EPS if system.eps is None else system.eps
    if not np.all(np.isfinite(alpha)) or np.any(np.less(alpha, 0)) or not eps >= 0:
        raise ValueError("`alpha` and `eps` cannot be negative, and `alpha` must be finite")
    # This checks the arrays in their own types.
    [(shape, _)] = system.routine.native.outputs(arrays)
    if tuple(shape) != b.shape:
        raise ValueError(
            f"the system is not square: `{name}` has shape {b.shape}, and the reduction gives {tuple(shape)}"
        )
    if b.size == 0:
        return np.zeros_like(b)
    wide = [array if isinstance(array, PLAIN) else np.asarray(array, np.float64) for array in arrays]
    whole = _Equations(system, resolve(system.setting.engine, gpu), wide, np.broadcast_to(np.float64(alpha), b.shape))
    if np.any(np.abs(whole.reduce(np.zeros(b.shape))) > 0):
        raise ValueError(f"the formula is not linear in `{name}`")
    if not np.isfinite(whole.right).all():
        raise np.linalg.LinAlgError(f"cannot solve for `{name}`: the right side is not finite")

    size = math.prod(b.shape[-2:])
    # pykeops's bound on the residual is absolute. Ours is also relative, so that a small b does not give 0.
    rule = (
        eps / max(1.0, _norms(whole.right).max() / math.sqrt(size)),
        max(_LEAST_ITERATIONS, _ITERATIONS_PER_UNKNOWN * size),
    )
    solution, (_, residual, _, message) = (
        whole.solve(None, rule) if size <= _SMALL else (whole.right, (0, math.inf, False, ""))
    )
    if residual > eps:
        solution, (_, residual, _, message) = whole.solve_each(rule)
    allowed = max(eps, 64 * np.finfo(float).eps, _ROUNDED if system.eps is None else 0)
    if residual > allowed:
        raise np.linalg.LinAlgError(f"cannot solve for `{name}`: it {message}. A larger alpha helps")
    with np.errstate(over="ignore"):
        rounded = solution.astype(b.dtype if b.dtype.itemsize > 2 else np.float32)
    if rounded.dtype != solution.dtype:
        left = _norms(whole.right - whole.multiply(rounded.astype(float))) / np.maximum(_norms(whole.right), 1e-300)
        if not left.max() <= allowed:
            raise np.linalg.LinAlgError(
                f"cannot solve for `{name}` in float32: rounding the exact solution to that leaves a relative residual "
                f"of {left.max():.1e}. Use float64, or a larger alpha or eps"
            )
    return rounded.astype(b.dtype, copy=False)


def _norms(vectors: NDArray[Any]) -> NDArray[Any]:
    """Of each batch element, with no overflow."""
    return np.hypot.reduce(vectors.reshape(-1, math.prod(vectors.shape[-2:])), axis=1, initial=0.0)


_Ending = tuple[int, float, bool, str]


@dataclass(frozen=True)
class _Equations:
    system: System
    engine: _native.Engine
    arrays: list[Any]
    alpha: NDArray[Any]

    @property
    def right(self) -> NDArray[Any]:
        return self.arrays[self.system.unknown]

    @property
    def source(self) -> tuple[Routine, int]:
        """The routine that has the formula, and its linear variable."""
        routine, system = self.system.routine, self.system
        while routine.origin is not None:
            routine = routine.origin[0]
        return routine, system.unknown if system.original is None else system.original

    def reduce(self, vectors: NDArray[Any]) -> NDArray[Any]:
        arrays = self.system.substitute(self.arrays, vectors)
        return self.system.routine.native.run(self.engine, arrays, self.system.setting.pairs)[0]

    def multiply(self, vectors: NDArray[Any]) -> NDArray[Any]:
        return self.reduce(vectors) + self.alpha * vectors

    def _batch(self, place: int) -> Shape:
        array, variables = self.arrays[place], self.system.routine.variables
        if isinstance(array, PLAIN):
            return ()
        own = 2 if variables[place].role == "seed" else self.system.routine.own_axes(place, array.shape)
        return array.shape[: max(0, array.ndim - own)]

    def solve_each(self, rule: tuple[float, int]) -> tuple[NDArray[Any], _Ending]:
        """Batch elements that share their matrix are solved together, with its preconditioner."""
        (routine, unknown), solution = self.source, np.empty(self.right.shape)
        places = [place for place in range(len(routine.variables)) if place != unknown]
        matrices = np.broadcast_shapes((1,) * (solution.ndim - 2), *map(self._batch, places))
        endings = []
        for index in np.ndindex(matrices):

            def cut(batch: Shape, index: Shape = index) -> tuple[slice, ...]:
                axes = zip(batch[::-1], index[::-1], matrices[::-1], strict=False)
                return tuple(slice(k, k + 1) if min(own, all) > 1 else slice(None) for own, k, all in axes)[::-1]

            arrays = [
                array[cut(batch)] if (batch := self._batch(place)) else array for place, array in enumerate(self.arrays)
            ]
            own = cut(solution.shape[:-2])
            part = replace(self, arrays=arrays, alpha=self.alpha[own])
            solution[own], ending = part.solve(part._kernel(), rule)
            endings.append(ending)
        # The worst ending stands for all.
        return solution, max(endings, key=lambda ending: ending[1])

    def _kernel(self) -> tuple[_native.Kernel, NDArray[Any], bool] | None:
        """A kernel that is close to the one matrix, its points, and whether it is scalar."""
        if self.system.setting.pairs is not None:
            return None
        shape, is_scalar = self.right.shape, True
        if shape[-1] > 1:
            random = np.random.default_rng(0)
            factors = 1 + random.random(shape[-1])
            product = self.reduce(np.broadcast_to(random.random((shape[-2], 1)) * factors, shape)) / factors
            is_scalar = bool(
                np.ptp(product, axis=-1).max() <= 1e-3 * np.abs(product).max()
                and np.all(np.ptp(self.alpha, axis=-1) == 0)
            )
        found = kernel_of_sum(*self.source, self.arrays, shape[-2:], is_scalar)
        return found and (*found, is_scalar)

    def solve(
        self, like: tuple[_native.Kernel, NDArray[Any], bool] | None, rule: tuple[float, int]
    ) -> tuple[NDArray[Any], _Ending]:
        """Each batch element is a column of the solver's. With a scalar kernel, so is each component."""
        shape = self.right.shape
        inner = shape[-1] if like is not None and like[2] else 1
        rows = shape[-2] * shape[-1] // inner

        def as_columns(array: NDArray[Any]) -> NDArray[Any]:
            return array.reshape(-1, rows, inner).swapaxes(0, 1).reshape(rows, -1)

        def as_given(columns: NDArray[Any]) -> NDArray[Any]:
            return columns.reshape(rows, -1, inner).swapaxes(0, 1).reshape(shape)

        def product(columns: NDArray[Any]) -> NDArray[Any]:
            result = as_columns(self.multiply(as_given(columns)))
            if not np.isfinite(result).all():
                raise np.linalg.LinAlgError("cannot solve the system: it is singular or not finite")
            return result

        system, shifts = self.system, as_columns(self.alpha)
        hint = like and (like[0], like[1], shifts.mean(axis=1).tolist())
        parts = system.routine.native, self.arrays, system.setting.pairs, system.unknown, inner, shifts
        try:
            solution, ending = _native.solve_system(self.engine, product, as_columns(self.right), hint, rule, parts)
        except RuntimeError:
            # A GPU does not call the product, which names a system that is not finite.
            product(as_columns(self.right))
            raise
        return as_given(solution), ending


def solve_in_numpy(system: System, arrays: Sequence[Any], alpha: Any) -> NDArray[Any]:
    """The same for a b that may lack batch axes."""
    b = np.broadcast_to(arrays[system.unknown], system.shape(arrays))
    return solve(system, system.substitute(arrays, b), alpha)
