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
from .._routine import Routine, Setting


def _capsule(name: str, tensor: Tensor) -> Any:
    try:
        # These two kinds do not have their values in memory.
        return to_dlpack(tensor.clone() if tensor.is_neg() or tensor._is_zerotensor() else tensor)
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
    operands, on_gpu = list(arrays), None
    for place, (variable, array) in enumerate(zip(routine.variables, arrays, strict=True)):
        if isinstance(array, Tensor):
            operands[place] = _capsule(variable.name, array)
            if array.is_cuda:
                on_gpu = array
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
    if plan is None:
        outputs = routine.native.run(resolve(setting.engine, gpu), operands, setting.pairs, delivery, stream, allocate)
    else:
        outputs = plan.run(operands, setting.pairs, delivery, stream, allocate)
    if out is not None:
        for tensor in out:
            torch.autograd.graph.increment_version(tensor)
        return tuple(out)
    return tuple(map(torch.from_numpy, outputs)) if on_gpu is None else outputs


def to_numpy(array: Any) -> Any:
    """The values of a tensor on the host, also inside `torch.func.grad` and its kin."""
    if not isinstance(array, Tensor):
        return array
    with torch._C._DisableFuncTorch():
        while torch._C._functorch.is_gradtrackingtensor(array):
            array = torch._C._functorch.get_unwrapped(array)
        if torch._C._functorch.is_batchedtensor(array):
            raise ValueError("ranges and labels cannot vary under vmap")
        return array.detach().cpu().numpy()
