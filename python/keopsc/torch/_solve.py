"""The operator `keopsc::solve`. A derivative of a solution is the solution of another system."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _system
from .._system import System
from . import _autograd
from ._call import Call, call_of, pack
from ._operator import Operator


def apply(system: System, arrays: Sequence[Any], alpha: Tensor) -> Tensor:
    """b is in the place of the unknown. It and alpha have the shape of the solution."""
    options = f"{system.unknown} {system.eps} {system.original}"
    return operator.call(*pack(system.routine, system.setting, [*arrays, alpha], options))[0]


def _system_of(call: Call, tensors: Sequence[Tensor]) -> System:
    unknown, eps, original = (None if word == "None" else word for word in call.options.split())
    setting = call.setting_with(tensors)
    return System(call.routine, setting, int(unknown or 0), eps and float(eps), original and int(original))  # type: ignore[arg-type]


def _compute(text: str, tensors: Sequence[Tensor], numbers: list[float]) -> Sequence[Tensor]:
    call, device = call_of(text), tensors[0].device
    *arrays, alpha = call.arrays([tensor.numpy(force=True) for tensor in tensors], numbers)
    solution = _system.solve(_system_of(call, tensors), arrays, alpha, device.index if device.type == "cuda" else None)
    return [torch.as_tensor(solution, device=device).contiguous()]


def _fake(text: str, tensors: Sequence[Tensor], numbers: list[float]) -> Sequence[Tensor]:
    alpha = tensors[len(call_of(text).places) - 1]
    return [alpha.new_empty(alpha.shape)]


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(text: str, numbers: list[float], *tensors: Tensor) -> tuple[Tensor]:
        return (operator.below_autograd(text, tensors, numbers)[0],)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        text, numbers, *tensors = inputs
        call = call_of(text)
        tensors[call.places.index(_system_of(call, tensors).unknown)] = outputs[0]
        _autograd.save(ctx, call, numbers, tensors)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if cotangent is None:
            return tuple(gradients)
        call, tensors = ctx.call, ctx.saved_tensors
        system, (*arrays, alpha) = _system_of(call, tensors), call.arrays(tensors, ctx.numbers)
        solution = arrays[system.unknown]
        # K is symmetric, but its derivative by one of its two clouds is not, so higher orders need the true transpose.
        original = system.unknown if system.original is None else system.original
        transposed = replace(
            system, routine=system.routine.gradient((system.unknown,)), unknown=len(arrays), original=original
        )
        adjoint = apply(transposed, [*system.substitute(arrays, solution.detach()), cotangent], alpha)
        needed = _autograd.marked(call, ctx.needs_input_grad, len(arrays) + 1)
        by = tuple(place for place in needed if place not in (system.unknown, len(arrays)))
        found = {system.unknown: adjoint, len(arrays): -adjoint * solution}
        if by:
            outputs = _autograd.apply(system.routine.gradient(by), system.setting, [*arrays, -adjoint])
            found.update(zip(by, outputs, strict=True))
        for place in needed:
            gradients[2 + call.places.index(place)] = found[place]
        return tuple(gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor]:
        # torch turns forward mode off here, which would hide this arithmetic from an outer `jvp`.
        with forward_ad._set_fwd_grad_enabled(True):
            call, tensors = ctx.call, [forward_ad.unpack_dual(tensor).primal for tensor in ctx.saved_tensors]
            system, (*arrays, alpha) = _system_of(call, tensors), call.arrays(tensors, ctx.numbers)
            solution = arrays[system.unknown]
            moved = {place: own for place, own in zip(call.places, tangents[2:], strict=False) if own is not None}
            right_side = moved.pop(system.unknown) if system.unknown in moved else torch.zeros_like(solution)
            if len(arrays) in moved:
                right_side = right_side - moved.pop(len(arrays)) * solution
            if moved:
                directional = system.routine.directional(tuple(moved))
                right_side = right_side - _autograd.apply(directional, system.setting, [*arrays, *moved.values()])[0]
            return (apply(system, system.substitute(arrays, right_side), alpha),)

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], text: str, numbers: list[float], *tensors: Tensor) -> tuple[Any, Any]:
        call = call_of(text)
        system, (*arrays, alpha) = _system_of(call, tensors), _autograd.stacked_arrays(call, axes, numbers, tensors)
        arrays = system.routine.stack(arrays, info.batch_size, Tensor.expand).arrays
        shape = (info.batch_size, *arrays[system.unknown].shape[1:])
        arrays = system.substitute(arrays, arrays[system.unknown].expand(shape))
        return (apply(system, arrays, alpha.expand(shape)),), (0,)


operator = Operator("solve", _compute, _fake, _Solve, _Solve)
