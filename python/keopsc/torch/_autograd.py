"""The operator `keopsc::reduce`, whose derivatives and batches are that operator again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._routine import Routine
from .._setting import Setting
from .._shapes import output_shapes
from ._call import Call, call_of, pack
from ._operator import Operator
from ._tensors import check_alike, dtype_of, execute, first_of_floats


def apply(routine: Routine, setting: Setting, arrays: Sequence[Any]) -> Sequence[Tensor]:
    """The arrays are tensors, floats and lists of floats."""
    return operator.call(*pack(routine, setting, arrays))


def _compute(text: str, tensors: Sequence[Tensor], numbers: list[float]) -> Sequence[Tensor]:
    call = call_of(text)
    return execute(call.routine, call.setting_with(tensors), call.arrays(tensors, numbers))


def _fake(text: str, tensors: Sequence[Tensor], numbers: list[float]) -> Sequence[Tensor]:
    call = call_of(text)
    arrays = call.arrays(tensors, numbers)
    check_alike(call.routine, arrays)
    shapes = [
        tuple(own.shape) if isinstance(own, Tensor) else (len(own),) if isinstance(own, list) else () for own in arrays
    ]
    shapes = output_shapes(call.routine, shapes, call.setting_with(tensors).list_shapes)
    like, outputs = first_of_floats(tensors), zip(shapes, call.routine.are_indices, strict=True)
    return [
        like.new_empty(shape, dtype=torch.int64 if is_indices else dtype_of(tensors)) for shape, is_indices in outputs
    ]


def save(ctx: Any, call: Call, numbers: list[float], tensors: Sequence[Tensor]) -> None:
    ctx.call, ctx.numbers = call, numbers
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)
    # Then a variable that does not move has no tangent, and costs nothing.
    ctx.set_materialize_grads(False)


def marked(call: Call, flags: Sequence[Any], count: int) -> tuple[int, ...]:
    """The places below `count` whose tensors are flagged. The flags are for the inputs of a function."""
    return tuple([place for place, flag in zip(call.places, flags[2:], strict=False) if flag and place < count])


def stacked_arrays(call: Call, axes: Sequence[Any], numbers: list[float], tensors: Sequence[Tensor]) -> list[Any]:
    """The arrays of a `vmap`, each with a first axis."""
    if any(axis is not None for axis in axes[2 + len(call.places) :]):
        raise ValueError("ranges, blocks and lists of pairs cannot vary under vmap")
    pairs = zip(tensors, axes[2:], strict=True)
    return call.arrays([own.unsqueeze(0) if axis is None else own.movedim(axis, 0) for own, axis in pairs], numbers)


def _remember(ctx: Any, call: Call, numbers: list[float], tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    save(ctx, call, numbers, tensors)
    ctx.second_half = None
    ctx.shapes = [output.shape for output in outputs]
    if len(outputs) > 1 or call.routine.are_indices[0]:
        # Only the routine that a half stands for has derivatives.
        kinds = (call.routine.whole or call.routine).are_indices
        ctx.mark_non_differentiable(*(own for k, own in enumerate(outputs) if k >= len(kinds) or kinds[k]))


def _recalled(ctx: Any) -> tuple[Routine, Setting, list[Any]]:
    call, tensors = ctx.call, ctx.saved_tensors
    routine = call.routine.whole or call.routine
    return routine, call.setting_with(tensors), call.arrays(tensors, ctx.numbers)[: len(routine.variables)]


class _Eager(torch.autograd.Function):
    """The older form of a function, whose calls are several times cheaper."""

    @staticmethod
    def forward(ctx: Any, text: str, numbers: list[float], *tensors: Tensor) -> tuple[Tensor, ...]:
        call = call_of(text)
        routine = call.routine
        by = marked(call, ctx.needs_input_grad, len(routine.variables))
        halves = routine.halves(by) if by and routine.whole is None else None
        text = text if halves is None else halves[0].recipe + text[text.index("\n") :]
        outputs = operator.below_autograd(text, tensors, numbers)
        count = len(routine.are_indices)
        _remember(ctx, call, numbers, tensors, outputs[:count])
        if halves is not None:
            ctx.second_half = halves[1], outputs[count:]
        return tuple(outputs[:count])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        routine, setting, arrays = _recalled(ctx)
        by = marked(ctx.call, ctx.needs_input_grad, len(arrays))
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        known = next((cotangent for cotangent in cotangents if cotangent is not None), None)
        if by and known is not None and False in routine.are_indices:
            arrays += [
                known.new_zeros(()).expand(shape) if cotangent is None else cotangent
                for cotangent, shape, is_indices in zip(cotangents, ctx.shapes, routine.are_indices, strict=False)
                if not is_indices
            ]
            gradient, saved = ctx.second_half or (routine.gradient(by), [])
            for place, output in zip(by, apply(gradient, setting, [*arrays, *saved]), strict=True):
                gradients[2 + ctx.call.places.index(place)] = output
        return tuple(gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor | None, ...]:
        routine, setting, arrays = _recalled(ctx)
        by = marked(ctx.call, [isinstance(tangent, Tensor) for tangent in tangents], len(arrays))
        slopes: list[Tensor | None] = [None] * len(ctx.shapes)
        if by and False in routine.are_indices:
            arrays += [tangents[2 + ctx.call.places.index(place)] for place in by]
            of_values = [number for number, is_indices in enumerate(routine.are_indices) if not is_indices]
            for number, slope in zip(of_values, apply(routine.directional(by), setting, arrays), strict=True):
                slopes[number] = slope
        return tuple(slopes)


class _Transformable(_Eager):
    """The form that `torch.func` needs."""

    @staticmethod
    def forward(text: str, numbers: list[float], *tensors: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return tuple(operator.call(text, list(tensors), numbers))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        _remember(ctx, call_of(inputs[0]), inputs[1], inputs[2:], outputs)

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], text: str, numbers: list[float], *tensors: Tensor) -> tuple[Any, Any]:
        call = call_of(text)
        arrays, setting = stacked_arrays(call, axes, numbers, tensors), call.setting_with(tensors)
        stacked = call.routine.stack(arrays, info.batch_size, Tensor.expand, setting.list_shapes)
        outputs = stacked.restore(apply(call.routine.settled, setting, stacked.arrays))
        return outputs, (0,) * len(outputs)


operator = Operator("reduce", _compute, _fake, _Transformable, _Eager)
