"""The shapes of a routine's outputs, for tracers, whose arrays have no values and may have lengths that are symbols."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ._native import PairList
from ._routine import Routine, Shape, batch_of_list, usual_axes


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


def stand_ins(routine: Routine, shapes: Sequence[Shape], lists: Sequence[Shape]) -> tuple[list[Any], PairList | None]:
    """Arrays of these shapes that take no memory, and a list that goes with them."""
    if not lists:
        return blanks(shapes), None
    of_pairs = [
        shape[-routine.own_axes(place, shape, True) :][0]
        for place, shape in enumerate(shapes)
        if routine.variables[place].role == "ij"
    ]
    count, batch = lists[1][0] if len(lists) == 2 else next(iter(of_pairs), 0), batch_of_list(lists)
    offsets = np.full((*batch, lists[0][len(batch)] + 2 - len(lists)), count)
    offsets.flat[0] = 0
    return blanks(shapes), PairList(offsets, np.broadcast_to(0, count))


def output_shapes(routine: Routine, shapes: Sequence[Shape], lists: Sequence[Shape] = ()) -> list[Shape]:
    """Only the dimensions of the variables are fixed. Numbers of points and batch axes stay symbols.

    `lists` has the shapes of the arrays that list the pairs, if any do.
    """
    if not lists and all(isinstance(length, int) for shape in shapes for length in shape):
        return [tuple(shape) for shape, _ in routine.native.outputs(blanks(shapes))]
    if routine.origin is None:
        return _symbolic(routine, shapes, lists)
    parent, is_reverse, by = routine.origin
    if is_reverse:
        return [shapes[place] for place in by]
    outputs = output_shapes(parent, shapes[: len(parent.variables)], lists)
    return [shape for shape, is_indices in zip(outputs, parent.are_indices, strict=True) if not is_indices] or outputs


def _symbolic(routine: Routine, shapes: Sequence[Shape], lists: Sequence[Shape]) -> list[Shape]:
    """Asks for the shapes with no batch, at two numbers of points. An axis that follows one of them has its symbol."""
    of_list, is_listed = batch_of_list(lists), len(lists) > 0
    # Listed pairs have the index e.
    counts: dict[str, Any] = {"i": lists[0][len(of_list)] - (len(lists) - 1)} if is_listed else {}
    batches, layouts = [of_list], []
    if len(lists) == 2:
        counts["e"] = lists[1][0]
    for place, ((name, role, _), shape) in enumerate(zip(routine.variables, shapes, strict=True)):
        indices = "" if role == "param" else "e" if is_listed and role == "ij" else role
        own = routine.own_axes(place, shape, is_listed) if len(shape) >= usual_axes(role, is_listed) else len(shape)
        start = len(shape) - own
        for index, length in zip(indices, shape[start:], strict=False):
            counts.setdefault(index, length // routine.dims.get(name, 1) if own == 1 else length)
        dims = tuple(map(int, shape[start + len(indices) :]))
        batches.append(shape[:start] + (1,) * len(of_list) * (indices == "e"))
        layouts.append((indices, dims or ((routine.dims.get(name, 1),) if indices else ())))

    def at(lengths: dict[str, int]) -> list[list[int]]:
        arrays = blanks((*(lengths[index] for index in indices), *dims) for indices, dims in layouts)
        offsets = np.array([0] + [lengths["e"]] * lengths["i"])
        pairs = PairList(offsets, np.zeros(lengths["e"], np.int64)) if is_listed else None
        return [shape for shape, _ in routine.settled.native.outputs(arrays, pairs)]

    batch = broadcast(batches)
    if batch is None:
        raise ValueError(f"the batch axes do not broadcast: {', '.join(map(str, batches[1:]))}")
    indices_of = {(2, 3): "i", (3, 2): "j", (4, 5): "e"}
    outputs = []
    for both in zip(at({"i": 2, "j": 3, "e": 4}), at({"i": 3, "j": 2, "e": 5}), strict=True):
        axes = [one if one == other else indices_of[one, other] for one, other in zip(*both, strict=True)]
        if "e" in axes and "e" not in counts or is_listed and "j" in axes and "j" not in counts:
            raise ValueError(
                "the output's shape depends on the values of `pairs`, which a trace cannot see: "
                "give them as `(offsets, indices)`, and give a variable of j"
            )
        own_batch = batch[: len(batch) - len(of_list)] if "e" in axes else batch
        outputs.append((*own_batch, *(counts.get(axis, 1) if isinstance(axis, str) else axis for axis in axes)))
    return outputs
