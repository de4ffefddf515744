"""The shapes of a routine's outputs, for tracers, whose arrays have no values and may have lengths that are symbols."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ._routine import OWN_AXES, Routine, Shape


def broadcast(shapes: Iterable[Shape]) -> Shape | None:
    """It compares no length with another if one is a symbol. The run checks those."""
    result: list[Any] = []
    for shape in shapes:
        result = [1] * (len(shape) - len(result)) + result
        for axis, length in enumerate(shape, len(result) - len(shape)):
            known = result[axis]
            if isinstance(known, int) and known == 1:
                result[axis] = length
            elif isinstance(known, int) and isinstance(length, int) and length != 1 and length != known:
                return None
    return tuple(result)


def blanks(shapes: Iterable[Shape]) -> list[Any]:
    """Arrays that take no memory."""
    return [np.broadcast_to(0.0, shape) for shape in shapes]


def output_shapes(routine: Routine, shapes: Sequence[Shape]) -> list[Shape]:
    """Only the dimensions of the variables are fixed. Numbers of points and batch axes stay symbols."""
    if all(isinstance(length, int) for shape in shapes for length in shape):
        return [tuple(shape) for shape, _ in routine.native.outputs(blanks(shapes))]
    if routine.origin is None:
        return _symbolic(routine, shapes)
    parent, is_reverse, by = routine.origin
    if is_reverse:
        return [shapes[place] for place in by]
    outputs = output_shapes(parent, shapes[: len(parent.variables)])
    return [shape for shape, is_indices in zip(outputs, parent.are_indices, strict=True) if not is_indices] or outputs


def _symbolic(routine: Routine, shapes: Sequence[Shape]) -> list[Shape]:
    """Asks for the shapes with no batch, at two numbers of points. An axis that follows one of them has its symbol."""
    counts: dict[str, Any] = {}
    batches, layouts = [], []
    for place, ((name, role, _), shape) in enumerate(zip(routine.variables, shapes, strict=True)):
        indices = "" if role == "param" else role
        own = routine.own_axes(place, shape) if len(shape) >= OWN_AXES[role] else len(shape)
        start = len(shape) - own
        for index, length in zip(indices, shape[start:], strict=False):
            counts.setdefault(index, length // routine.dims.get(name, 1) if own == 1 else length)
        dims = tuple(map(int, shape[start + len(indices) :]))
        batches.append(shape[:start])
        layouts.append((indices, dims or ((routine.dims.get(name, 1),) if indices else ())))

    def at(lengths: dict[str, int]) -> list[list[int]]:
        arrays = blanks((*(lengths[index] for index in indices), *dims) for indices, dims in layouts)
        return [shape for shape, _ in routine.settled.native.outputs(arrays)]

    batch, symbols = broadcast(batches), {(2, 3): counts.get("i", 1), (3, 2): counts.get("j", 1)}
    if batch is None:
        raise ValueError(f"the batch axes do not broadcast: {', '.join(map(str, batches))}")
    return [
        (*batch, *(one if one == other else symbols[one, other] for one, other in zip(*both, strict=True)))
        for both in zip(at({"i": 2, "j": 3}), at({"i": 3, "j": 2}), strict=True)
    ]
