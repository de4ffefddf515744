"""Solves a transport on arrays that have values, one batch element after another."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._engine import Costs, Engine, resolve
from .._routine import Shape
from .._shapes import broadcast
from ._coupling import Coupling, as_batch
from ._model import Outcome, Progress, listed

OWN_AXES = {"x": 2, "y": 2, "a": 1, "b": 1}
"""Those that are not batch axes. Any other array is a parameter, whose name follows `PARAM`."""
PARAM = "param "


@dataclass(frozen=True)
class Divergence:
    """What `sinkhorn` gives. Each pair is for x, then for y. Batch axes come first.

    With torch's or JAX's arrays, `value` is one of theirs, and is differentiable once. The rest is NumPy's, and is None
    under their compilers and transforms.

    Args:
        potentials: Less those within each cloud, if the value is debiased. The plan's own are `plan.potentials`.
        outcome: That of the batch element with the largest residual.
    """

    value: Any
    potentials: tuple[NDArray[Any], NDArray[Any]]
    weight_gradients: tuple[NDArray[Any], NDArray[Any]]
    point_gradients: tuple[NDArray[Any] | None, NDArray[Any] | None]
    outcome: Outcome
    costs: Costs
    plan: Coupling = None  # type: ignore[assignment]
    param_gradients: dict[str, NDArray[Any]] | None = None

    def map(self, points: Any = None) -> NDArray[Any]:
        """The plan's barycentric map, of x or of new points."""
        if self.plan is None:
            raise ValueError("this result has no plan: it was traced, or stored by an earlier release")
        return self.plan.map(points)

    def _gradient(self, name: str) -> Any:
        if name.startswith(PARAM):
            return (self.param_gradients or {})[name.removeprefix(PARAM)]
        return (*self.point_gradients, *self.weight_gradients)["xyab".index(name)]


def traced(value: Any) -> Divergence:
    return Divergence(value, None, None, None, None, None)  # type: ignore[arg-type]


def batch_of(shapes: Mapping[str, Shape]) -> Shape:
    batches = {name: tuple(shape[: -OWN_AXES[name]]) for name, shape in shapes.items() if name in OWN_AXES}
    batch = broadcast(batches.values())
    if batch is None:
        listing = ", ".join(f"{own} of `{name}`" for name, own in batches.items())
        raise ValueError(f"the batch axes do not broadcast: {listing}")
    return batch


def gradient_shape(name: str, shape: Shape, batch: Shape) -> Shape:
    """Each batch element has its own."""
    return (*batch, *(shape[-OWN_AXES[name] :] if name in OWN_AXES else shape))


def solve(
    settings: dict[str, Any],
    arrays: Mapping[str, Any],
    wanted: tuple[str, ...] = (),
    engine: Engine | str | None = None,
    init: Any = None,
    progress: Progress | None = None,
) -> Divergence:
    """`wanted` names further arrays by which it gives the gradient."""
    params = listed({name.removeprefix(PARAM): own for name, own in arrays.items() if name not in OWN_AXES})
    settings = settings | {
        "cost": settings["cost"] and (settings["cost"], params),
        "gradients": [asked or name in wanted for name, asked in zip("xy", settings["gradients"], strict=True)],
        "param_gradients": settings["param_gradients"] or any(name not in OWN_AXES for name in wanted),
    }
    clouds = {name: own for name, own in arrays.items() if name in OWN_AXES}
    shapes = {name: tuple(getattr(own, "shape", ())) for name, own in clouds.items()}
    batch = batch_of(shapes)
    if 0 in batch:
        raise ValueError(f"the batch has shape {batch}, so there is nothing to solve")
    starts = None if init is None else _starts(init, batch)

    def element(at: Shape) -> dict[str, Any]:
        def of(name: str) -> Any:
            own = shapes[name][: -OWN_AXES[name]] if name in clouds else ()
            index = tuple(k % length for k, length in zip(at[len(at) - len(own) :], own, strict=True))
            return clouds[name][index] if own else clouds.get(name)

        start = starts and [own[at] for own in starts]
        try:
            return _native.sinkhorn(
                resolve(engine), [(of("x"), of("a")), (of("y"), of("b"))], settings, start, progress
            )
        except (ValueError, RuntimeError) as error:
            if not batch or type(error) not in (ValueError, RuntimeError):
                raise
            raise type(error)(f"in batch element {at}: {error}") from None

    return _joined([element(at) for at in np.ndindex(batch)], batch, settings, engine)


def _starts(init: Any, batch: Shape) -> list[NDArray[Any]]:
    plan = init.plan if isinstance(init, Divergence) else init
    pair = plan.potentials if isinstance(plan, Coupling) else plan
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise TypeError("`init` must be an earlier result, its plan, or a pair of potentials")
    arrays = [np.atleast_1d(np.asarray(own, float)) for own in pair]
    if broadcast([batch, *(own.shape[:-1] for own in arrays)]) != batch:
        raise ValueError(
            f"the potentials of `init` have shapes {arrays[0].shape} and {arrays[1].shape}, and the batch is {batch}"
        )
    return [np.broadcast_to(own, (*batch, own.shape[-1])) for own in arrays]


def _joined(results: list[dict[str, Any]], batch: Shape, settings: dict[str, Any], engine: Any) -> Divergence:
    def stacked(part: Callable[[dict[str, Any]], Any]) -> Any:
        parts = [part(result) for result in results]
        return parts[0] if parts[0] is None or not batch else np.stack(parts).reshape(batch + np.shape(parts[0]))

    def pair(name: str) -> tuple[Any, Any]:
        return stacked(lambda own: own[name][0]), stacked(lambda own: own[name][1])

    every = [Costs(**result["costs"]) for result in results]
    totals: dict[str, Any] = {
        name: sum(getattr(own, name) for own in every)
        for name in ("kernels_compiled", "compile_seconds", "pairs_evaluated")
    }
    potentials, names = pair("potentials"), results[0]["param_gradients"]
    return Divergence(
        stacked(lambda own: own["value"]),
        potentials,
        pair("weight_gradients"),
        pair("point_gradients"),
        Outcome(*max((result["outcome"] for result in results), key=lambda ending: ending[1])),
        dataclasses.replace(max(every, key=lambda own: own.peak_bytes), **totals),
        Coupling(as_batch([result["plan"] for result in results], batch), settings, potentials[0].dtype, engine, False),
        {name: stacked(lambda own, name=name: own["param_gradients"][name]) for name in names},  # type: ignore[misc]
    )
