"""Solves (alpha + K)·a = b, where K is a reduction that is linear in one variable."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._native import KeopscWarning
from .._routine import OWN_AXES, PLAIN, Routine, Setting, Shape

# Exact arithmetic needs one iteration for each unknown; rounding needs more.
_ITERATIONS_PER_UNKNOWN = 10
_LEAST_ITERATIONS = 1000


@dataclass(frozen=True, eq=False)
class System:
    routine: Routine
    setting: Setting
    unknown: int
    """The place of the linear variable. A call has b there."""
    eps: float

    def substitute(self, arrays: Sequence[Any], value: Any) -> list[Any]:
        return [*arrays[: self.unknown], value, *arrays[self.unknown + 1 :]]

    def shape(self, arrays: Sequence[Any]) -> Shape:
        """The solution's, which has the batch axes of all the arrays."""
        name, b = self.routine.variables[self.unknown].name, arrays[self.unknown]
        if getattr(b, "ndim", 0) < 2:
            raise ValueError(f"`{name}` has shape {tuple(np.shape(b))}, and needs (points, dimension)")
        pairs = zip(arrays, self.routine.variables, strict=True)
        batches = {
            own: array.shape[: -OWN_AXES[role]] for array, (own, role, _) in pairs if not isinstance(array, PLAIN)
        }
        try:
            return (*np.broadcast_shapes(*batches.values()), *b.shape[-2:])
        except ValueError:
            listing = ", ".join(f"{tuple(batch)} of `{own}`" for own, batch in batches.items())
            raise ValueError(f"the batch axes do not broadcast: {listing}") from None


def solve(xp: Any, run: Callable[..., tuple[Any, ...]], system: System, arrays: Sequence[Any], alpha: Any) -> Any:
    """Each batch element has its own steps. `xp` is the arrays' library, and b has the shape of the solution."""
    name, b = system.routine.variables[system.unknown].name, arrays[system.unknown]
    if bool(xp.any(xp.asarray(alpha) < 0)) or not system.eps >= 0:
        raise ValueError("`alpha` and `eps` cannot be negative")

    def multiply(vector: Any) -> Any:
        (product,) = run(system.routine, system.setting, system.substitute(arrays, vector))
        if product.shape != vector.shape:
            shapes = f"`{name}` has shape {tuple(vector.shape)}, and the reduction gives {tuple(product.shape)}"
            raise ValueError(f"the system is not square: {shapes}")
        return product + alpha * vector

    def dot(left: Any, right: Any) -> Any:
        return (left * right).sum(axis=(-2, -1), keepdims=True)

    solution = xp.zeros_like(b)
    # This checks the arrays, too.
    if bool(xp.any(xp.abs(multiply(solution)) > 0)):
        raise ValueError(f"the formula is not linear in `{name}`")
    if 0 in b.shape:
        return solution
    scale = xp.amax(xp.abs(b), axis=(-2, -1), keepdims=True)
    scale = xp.where(scale == 0, 1, scale)
    residual = direction = b / scale
    initial = squared = dot(residual, residual)
    size = math.prod(b.shape[-2:])
    # pykeops's bound on the residual is absolute. Ours is also relative, so that a small b does not give 0.
    goal = xp.minimum((system.eps * math.sqrt(size) / scale) ** 2, system.eps**2 * initial)
    goal = xp.maximum(goal, xp.finfo(b.dtype).eps ** 4 * initial)
    limit = max(_LEAST_ITERATIONS, _ITERATIONS_PER_UNKNOWN * size)
    for _ in range(limit):
        is_done = squared <= goal
        if bool(xp.all(is_done)):
            return solution * scale
        product = multiply(direction)
        curvature = xp.where(is_done, 1, dot(direction, product))
        if not bool(xp.all(xp.isfinite(curvature) & (curvature != 0))):
            raise np.linalg.LinAlgError(f"cannot solve for `{name}`: the system is singular or not finite")
        step = xp.where(is_done, 0, squared / curvature)
        solution = solution + step * direction
        residual = residual - step * product
        previous, squared = squared, dot(residual, residual)
        direction = residual + squared / xp.where(is_done, 1, previous) * direction
    left = math.sqrt(float((squared / xp.where(initial == 0, 1, initial)).max()))
    message = f"conjugate gradients stopped after {limit} iterations at a relative residual of {left:.1e}; raise alpha"
    warnings.warn(message, KeopscWarning, stacklevel=4)
    return solution * scale
