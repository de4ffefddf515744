"""Entropic optimal transport, and the Sinkhorn divergence."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from .._engine import Engine
from .._inputs import for_solver
from .._tracing import shape_of
from . import _transport
from ._model import Kernel, Progress
from ._transport import PARAM, Divergence


def sinkhorn(
    x: Any,
    y: Any,
    blur: float = 0.05,
    p: int = 2,
    cost: str | Kernel | None = None,
    *,
    a: Any = None,
    b: Any = None,
    params: Mapping[str, Any] | None = None,
    epsilon: float | None = None,
    debias: bool = True,
    reach: float | tuple[float | None, float | None] | None = None,
    init: Any = None,
    gradients: tuple[bool, bool] = (False, False),
    param_gradients: bool = False,
    tolerance: float | None = None,
    max_iterations: int | None = None,
    scaling: float | None = None,
    extra_iterations: int | None = None,
    truncation: float | None = None,
    accuracy: float | None = None,
    progress: Progress | None = None,
    engine: Engine | str | None = None,
    **named: Any,
) -> Divergence:
    """The entropic transport between two clouds of points. It converges, or raises `RuntimeError`.

    With torch's or JAX's arrays, the value is differentiable in the points, the weights and the cost's parameters.

    Args:
        x, y: Of shapes (..., N, D) and (..., M, D). The batch axes broadcast.
        blur: The finest length that counts. ε is `blur**p`, unless `epsilon` gives it.
        p: 1 for the cost |x - y|, or 2 for |x - y|²/2.
        cost: A formula in `x` and `y`, in place of those. Its parameters are in `params`, or are further keywords.
        a, b: The weights of x and of y, of shapes (..., N) and (..., M). The default is equal ones that add up to 1.
        debias: Whether to subtract half of each cloud's transport to itself, so that equal clouds give 0.
        reach: For the unbalanced form, about the furthest that mass travels. A pair has one, or None, for each side.
        init: An earlier result, or its plan's potentials, to start from.
        gradients, param_gradients: Whether to compute the gradient by x, and by y; and those by the parameters.
        tolerance: The share of the mass by which the plan may miss its marginals. The default is 1e-3.
        scaling, extra_iterations: Either asks for GeomLoss's fixed schedule, which warns if it has not converged: the
            ratio of each blur to the one before, and the most steps after the last.
        truncation, accuracy: As `tolerance` and `accuracy` in `keopsc.Reduction`. By default it chooses both.
    """
    values = {**(cost.params if isinstance(cost, Kernel) else {}), **(params or {}), **named}
    if values and cost is None:
        raise TypeError(f"`{next(iter(values))}` is no option of `sinkhorn`, and there is no `cost` that could use it")
    settings = {
        "blur": blur,
        "p": p,
        "cost": cost.formula if isinstance(cost, Kernel) else cost,
        "epsilon": epsilon,
        "debias": bool(debias),
        "reach": tuple(reach) if isinstance(reach, (tuple, list)) else (reach, reach),
        "gradients": tuple(gradients),
        "param_gradients": bool(param_gradients),
        "tolerance": tolerance,
        "max_iterations": max_iterations,
        "scaling": scaling,
        "extra_iterations": extra_iterations,
        "truncation": truncation,
        "accuracy": accuracy,
    }
    x, y, a, b = for_solver(x=x, y=y, a=a, b=b)
    arrays = {"x": x, "y": y}
    for name, weights, points in ("a", a, x), ("b", b, y):
        if weights is not None:
            arrays[name] = weights[..., 0] if _is_column(weights, points) else weights
    for name, value in values.items():
        arrays[PARAM + name] = value
    return _solver(arrays)(settings, arrays, engine=engine, init=init, progress=progress)


def _is_column(weights: Any, points: Any) -> bool:
    if getattr(weights, "ndim", 0) < 2 or getattr(points, "ndim", 0) < 1 or shape_of(weights)[-1] != 1:
        return False
    return shape_of(points)[-min(points.ndim, 2)] != 1 or weights.ndim >= points.ndim


def _solver(arrays: dict[str, Any]) -> Any:
    for array in arrays.values():
        if "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor):
            from ..torch import _transport as with_torch

            return with_torch.solve
        if "jax" in sys.modules and isinstance(array, (sys.modules["jax"].Array, sys.modules["jax"].core.Tracer)):
            from . import _jax_transport

            return _jax_transport.solve
    return _transport.solve
