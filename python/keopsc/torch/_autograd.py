"""Routines as one autograd function, whose derivatives and batches are that function again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active as _is_transformed
from torch.autograd import forward_ad

from .. import _native
from .._routine import Routine, Setting
from ._tensors import execute

HALVES = (torch.float16, torch.bfloat16)


def is_recorded(arrays: Sequence[Any]) -> bool:
    """Whether any mode of differentiation, or a `vmap`, may have to see a call."""
    if forward_ad._current_level >= 0 or _is_transformed():
        return True
    return torch.is_grad_enabled() and any(isinstance(array, Tensor) and array.requires_grad for array in arrays)


def run(
    routine: Routine, setting: Setting, arrays: Sequence[Any], out: Sequence[Any] | None = None
) -> tuple[Tensor, ...]:
    first = next((array for array in arrays if isinstance(array, Tensor)), None)
    if first is not None and first.dtype in HALVES:
        outputs = run(routine, setting, widened(routine, arrays, first.dtype))
        outputs = tuple(output.to(first.dtype) if output.is_floating_point() else output for output in outputs)
    elif first is not None and is_recorded(arrays):
        outputs = apply(routine, setting, as_tensors(routine, arrays, first))
    elif out is not None and is_recorded(out):
        outputs = execute(routine, setting, arrays)
    else:
        return execute(routine, setting, arrays, out)
    if out is None:
        return outputs
    if [(tensor.shape, tensor.dtype) for tensor in out] != [(output.shape, output.dtype) for output in outputs]:
        wanted = ", ".join(f"{tuple(output.shape)} of {output.dtype}" for output in outputs)
        raise ValueError(f"`out` must have shape {wanted}")
    return tuple(tensor.copy_(output) for tensor, output in zip(out, outputs, strict=True))


def run_plan(
    plan: _native.Plan, routine: Routine, setting: Setting, arrays: Sequence[Any], out: Any
) -> tuple[Tensor, ...]:
    if is_recorded(arrays):
        raise ValueError("a plan records no gradients: call the reduction itself, or use torch.no_grad()")
    return execute(routine, setting, arrays, out, plan)


def widened(routine: Routine, arrays: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    """Half precision is computed with in float32."""
    for variable, array in zip(routine.variables, arrays, strict=True):
        if isinstance(array, Tensor) and array.dtype != dtype:
            raise TypeError(f"`{variable.name}` has dtype {array.dtype}, and another array has {dtype}")
    return [array.float() if isinstance(array, Tensor) else array for array in arrays]


def as_tensors(routine: Routine, arrays: Sequence[Any], like: Tensor) -> list[Any]:
    """Leaves only those values that a `vmap` need not touch as they are."""
    tensors = list(arrays)
    for place, array in enumerate(arrays):
        if isinstance(array, np.ndarray):
            tensors[place] = torch.tensor(array)
        elif place in routine.differentiated and not isinstance(array, Tensor):
            tensors[place] = torch.tensor(array, dtype=like.dtype, device=like.device)
    return tensors


def apply(routine: Routine, setting: Setting, arrays: Sequence[Any]) -> tuple[Tensor, ...]:
    if _is_transformed():
        return _Transformable.apply(routine, setting, *arrays)
    if any(isinstance(array, Tensor) and torch._C._functorch.is_legacy_batchedtensor(array) for array in arrays):
        return _apply_to_legacy_batch(routine, setting, arrays)
    return _Eager.apply(routine, setting, *arrays)


def _apply_to_legacy_batch(routine: Routine, setting: Setting, arrays: Sequence[Any]) -> tuple[Tensor, ...]:
    """`is_grads_batched` and `vectorize=True` use an older `vmap`, which asks no function for its rule."""
    level = torch._C._vmapmode_increment_nesting() - 1
    torch._C._vmapmode_decrement_nesting()
    leading = [torch._remove_batch_dim(array, level, 1, 0) if isinstance(array, Tensor) else array for array in arrays]
    size = max(array.shape[0] for array in leading if isinstance(array, Tensor))
    stacked = routine.stack(leading, size, Tensor.expand)
    outputs = stacked.restore(_Eager.apply(routine.settled, setting, *stacked.arrays))
    return tuple(torch._add_batch_dim(output, 0, level) for output in outputs)


def save(ctx: Any, arrays: Sequence[Any]) -> None:
    tensors = [array if isinstance(array, Tensor) else None for array in arrays]
    ctx.constants = [None if isinstance(array, Tensor) else array for array in arrays]
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)
    # Then a variable that does not move has no tangent, and costs nothing.
    ctx.set_materialize_grads(False)


def saved(ctx: Any) -> list[Any]:
    pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
    return [constant if tensor is None else tensor for tensor, constant in pairs]


def with_leading_axis(arrays: Sequence[Any], axes: Sequence[Any]) -> list[Any]:
    return [
        array if not isinstance(array, Tensor) else array.unsqueeze(0) if axis is None else array.movedim(axis, 0)
        for array, axis in zip(arrays, axes, strict=True)
    ]


def _needed(ctx: Any) -> tuple[int, ...]:
    return tuple(place for place, is_needed in enumerate(ctx.needs_input_grad[2:]) if is_needed)


def _remember(ctx: Any, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    ctx.routine, ctx.setting, *arrays = inputs
    ctx.second_half = None
    ctx.shapes = [output.shape for output in outputs]
    save(ctx, arrays)
    ctx.mark_non_differentiable(*(output for output in outputs if not output.is_floating_point()))


class _Eager(torch.autograd.Function):
    """The older form of a function, whose calls are several times cheaper."""

    @staticmethod
    def forward(ctx: Any, routine: Routine, setting: Setting, *arrays: Any) -> tuple[Tensor, ...]:
        by = _needed(ctx)
        halves = routine.halves(by) if by else None
        outputs = execute(routine if halves is None else halves[0], setting, arrays)
        count = len(routine.are_indices)
        _remember(ctx, (routine, setting, *arrays), outputs[:count])
        if halves is not None:
            ctx.second_half = halves[1], list(outputs[count:])
        return outputs[:count]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        by = _needed(ctx)
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        known = next((cotangent for cotangent in cotangents if cotangent is not None), None)
        if by and known is not None and not all(ctx.routine.are_indices):
            seeds = [
                known.new_zeros(()).expand(shape) if cotangent is None else cotangent
                for cotangent, shape, is_indices in zip(cotangents, ctx.shapes, ctx.routine.are_indices, strict=True)
                if not is_indices
            ]
            arrays = saved(ctx) + seeds
            # What the forward pass has left has no derivatives of its own.
            if ctx.second_half is None or is_recorded(arrays):
                outputs = apply(ctx.routine.gradient(by), ctx.setting, arrays)
            else:
                outputs = apply(ctx.second_half[0], ctx.setting, arrays + ctx.second_half[1])
            for place, gradient in zip(by, outputs, strict=True):
                gradients[2 + place] = gradient
        return tuple(gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor | None, ...]:
        routine, arrays, tangents = ctx.routine, saved(ctx), tangents[2:]
        by = tuple(place for place, tangent in enumerate(tangents) if isinstance(tangent, Tensor))
        if all(routine.are_indices):
            return (None,) * len(routine.are_indices)
        slopes = iter(apply(routine.directional(by), ctx.setting, arrays + [tangents[place] for place in by]))
        return tuple(None if is_indices else next(slopes) for is_indices in routine.are_indices)


class _Transformable(_Eager):
    """The form that `torch.func` needs."""

    @staticmethod
    def forward(routine: Routine, setting: Setting, *arrays: Any) -> tuple[Tensor, ...]:  # type: ignore[override]
        return execute(routine, setting, arrays)

    setup_context = staticmethod(_remember)

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], routine: Routine, setting: Setting, *arrays: Any) -> tuple[Any, Any]:
        stacked = routine.stack(with_leading_axis(arrays, axes[2:]), info.batch_size, Tensor.expand)
        outputs = stacked.restore(apply(routine.settled, setting, stacked.arrays))
        return outputs, (0,) * len(outputs)
