"""Linear systems under autograd. A derivative of the solution is the solution of another system."""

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
from ._tensors import to_numpy


def solve(system: System, arrays: Sequence[Any], alpha: Any) -> Tensor:
    b = arrays[system.unknown]
    if not isinstance(b, Tensor):
        raise TypeError(f"`{system.routine.variables[system.unknown].name}` must be a tensor")
    if b.dtype in _autograd.HALVES:
        return solve(system, _autograd.widened(system.routine, arrays, b.dtype), alpha).to(b.dtype)
    shape = system.shape(arrays)
    alpha = (alpha if isinstance(alpha, Tensor) else torch.tensor(alpha, dtype=b.dtype)).to(b)
    arrays = _autograd.as_tensors(system.routine, system.substitute(arrays, b.expand(shape)), b)
    return _Solve.apply(system, alpha.expand(shape), *arrays)


class _Solve(torch.autograd.Function):
    """Its inputs are the system, alpha in the shape of the solution, and the arrays, with b for the unknown."""

    @staticmethod
    def forward(system: System, alpha: Tensor, *arrays: Any) -> Tensor:
        b = arrays[system.unknown]
        on_host = [
            to_numpy(array.clone() if isinstance(array, Tensor) and array.is_neg() else array) for array in arrays
        ]
        solution = _system.solve(system, on_host, to_numpy(alpha), b.device.index if b.is_cuda else None)
        return torch.as_tensor(solution, device=b.device)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], solution: Tensor) -> None:
        ctx.system, alpha, *arrays = inputs
        _autograd.save(ctx, [alpha, *ctx.system.substitute(arrays, solution)])

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        system, (alpha, *arrays) = ctx.system, _autograd.saved(ctx)
        gradients: list[Tensor | None] = [None] * len(arrays)
        if cotangent is None:
            return None, None, *gradients
        solution = arrays[system.unknown]
        # K is symmetric, but its derivative by one of its two clouds is not, so higher orders need the true transpose.
        original = system.unknown if system.original is None else system.original
        transposed = replace(
            system, routine=system.routine.gradient((system.unknown,)), unknown=len(arrays), original=original
        )
        adjoint = _Solve.apply(transposed, alpha, *system.substitute(arrays, solution.detach()), cotangent)
        gradients[system.unknown] = adjoint
        by = tuple(place for place, flag in enumerate(ctx.needs_input_grad[2:]) if flag and place != system.unknown)
        if by:
            outputs = _autograd.apply(system.routine.gradient(by), system.setting, [*arrays, -adjoint])
            for place, gradient in zip(by, outputs, strict=True):
                gradients[place] = gradient
        return None, -adjoint * solution if ctx.needs_input_grad[1] else None, *gradients

    @staticmethod
    def jvp(ctx: Any, _: None, of_alpha: Tensor | None, *tangents: Any) -> Tensor:
        # torch turns forward mode off here, which would hide this arithmetic from an outer `jvp`.
        with forward_ad._set_fwd_grad_enabled(True):
            saved = _autograd.saved(ctx)
            alpha, *arrays = (forward_ad.unpack_dual(x).primal if isinstance(x, Tensor) else x for x in saved)
            system, solution = ctx.system, arrays[ctx.system.unknown]
            right_side = tangents[system.unknown]
            if right_side is None:
                right_side = torch.zeros_like(solution)
            if of_alpha is not None:
                right_side = right_side - of_alpha * solution
            by = tuple(k for k, tangent in enumerate(tangents) if isinstance(tangent, Tensor) and k != system.unknown)
            if by:
                moved = arrays + [tangents[place] for place in by]
                right_side = right_side - _autograd.apply(system.routine.directional(by), system.setting, moved)[0]
            return _Solve.apply(system, alpha, *system.substitute(arrays, right_side))

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], system: System, *inputs: Any) -> tuple[Tensor, int]:
        alpha, *arrays = _autograd.with_leading_axis(inputs, axes[1:])
        arrays = system.routine.stack(arrays, info.batch_size, Tensor.expand).arrays
        shape = (info.batch_size, *arrays[system.unknown].shape[1:])
        return _Solve.apply(
            system, alpha.expand(shape), *system.substitute(arrays, arrays[system.unknown].expand(shape))
        ), 0
