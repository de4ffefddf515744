"""Passes torch's tensors to a routine, in place."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from .. import _native
from .._engine import resolve
from .._routine import Routine
from .._setting import Setting


def _capsule(name: str, tensor: Tensor) -> Any:
    try:
        return to_dlpack(tensor.resolve_neg() if tensor.is_neg() else tensor)
    except (RuntimeError, BufferError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(
            f"`{name}` is a {tensor.layout} tensor on {tensor.device} that cannot be read: {reason}"
        ) from None


def _workspace(device: torch.device, size: int) -> tuple[Tensor, int] | None:
    """Memory from torch's allocator. With None, the call tries smaller tiles."""
    try:
        tensor = torch.empty(size, dtype=torch.uint8, device=device)
    except torch.cuda.OutOfMemoryError:
        return None
    return tensor, tensor.data_ptr()


def execute(
    routine: Routine,
    setting: Setting,
    arrays: Sequence[Any],
    out: Sequence[Any] | None = None,
    plan: _native.Plan | None = None,
) -> tuple[Tensor, ...]:
    """Runs, and records nothing for autograd."""
    operands, on_gpu, integers = list(arrays), None, None
    for place, array in enumerate(arrays):
        if type(array) is not float and isinstance(array, Tensor):
            if array.is_cuda:
                if array.is_floating_point():
                    on_gpu = array
                else:
                    # Integers are read on the host.
                    integers, array = array, array.cpu()
            operands[place] = _capsule(routine.variables[place].name, array)
    gpu = stream = allocate = None
    delivery: Any = None
    if on_gpu is not None:
        gpu, stream = on_gpu.device.index, torch.cuda.current_stream(on_gpu.device).cuda_stream
        allocate = partial(_workspace, on_gpu.device)

        def delivery(shape: tuple[int, ...], is_indices: bool) -> tuple[Tensor, Any]:
            tensor = on_gpu.new_empty(shape, dtype=torch.int64 if is_indices else on_gpu.dtype)
            return tensor, to_dlpack(tensor)

    if out is not None:
        if not all(isinstance(tensor, Tensor) and not tensor.is_neg() for tensor in out):
            raise TypeError("`out` must be a tensor")
        delivery = [_capsule("out", tensor) for tensor in out]
    pairs = setting.pairs if setting.kept else None
    if plan is None:
        outputs = routine.native.run(resolve(setting.engine, gpu), operands, pairs, delivery, stream, allocate)
    else:
        outputs = plan.run(operands, pairs, delivery, stream, allocate)
    if out is not None:
        for tensor in out:
            torch.autograd.graph.increment_version(tensor)
        return tuple(out)
    if on_gpu is not None:
        return outputs
    outputs = tuple(map(torch.from_numpy, outputs))
    if integers is not None:
        device = first_of_floats([array for array in arrays if isinstance(array, Tensor)]).device
        outputs = tuple(output.to(device) for output in outputs)
    return outputs


def first_of_floats(tensors: Sequence[Tensor]) -> Tensor:
    """The tensor whose device the results have. If all hold integers, it is the first."""
    floats = [tensor for tensor in tensors if tensor.dtype.is_floating_point or tensor.dtype.is_complex]
    return (floats or tensors)[0]


def dtype_of(tensors: Sequence[Tensor]) -> torch.dtype:
    """Of the values that they give."""
    dtype = first_of_floats(tensors).dtype
    return dtype if dtype.is_floating_point or dtype.is_complex else torch.float64


def check_alike(routine: Routine, arrays: Sequence[Any]) -> None:
    """What a run checks, for tensors that have no values."""
    named = zip(routine.variables, arrays, strict=True)
    tensors = [(variable.name, own) for variable, own in named if isinstance(own, Tensor)]
    if not (floats := [(name, own) for name, own in tensors if own.dtype == dtype_of([own])]):
        return
    (first_name, first), *others = floats
    if first.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"`{first_name}` has dtype {first.dtype}, and must have float32 or float64")
    for name, own in others:
        if own.dtype != first.dtype:
            raise TypeError(
                f"`{name}` has dtype {own.dtype}, and `{first_name}` has {first.dtype}: the arrays must have one dtype"
            )
        if own.device != first.device:
            raise ValueError(
                f"`{name}` is on {own.device}, and `{first_name}` is on {first.device}: "
                "the arrays must be on one device"
            )
