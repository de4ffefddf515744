"""Registers an operator with torch's dispatcher, so that every tracer and transform sees its calls.

`torch.library.custom_op` would give it neither forward mode nor `torch.func.grad`. An autograd function has both, so
one serves as the operator's kernel for autograd, and as its kernel for all of `torch.func`.

Three steps have no public API: asking whether anything is listening to the dispatcher, going on below autograd, and
opening the batches of `is_grads_batched`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_dynamo_compiling

HALVES = (torch.float16, torch.bfloat16)
Kernel = Callable[[str, Sequence[Tensor], list[float]], Sequence[Tensor]]

_library = torch.library.Library("keopsc", "DEF")
_Key = torch._C.DispatchKey
_active_keys = torch._C._dispatch_tls_local_include_set
# torch 2.4 cannot compare sets of keys, and has no numbers for them.
_number = getattr(torch._C.DispatchKeySet, "raw_repr", repr)
# What a thread has with no tracer, transform or mode; and in inference mode.
_PLAIN_KEYS = [
    _number(torch._C.DispatchKeySet(_Key.BackendSelect).add(key)) for key in (_Key.ADInplaceOrView, _Key.BackendSelect)
]
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_traced() -> bool:
    """Whether a tracer or a mode records what the dispatcher is asked for."""
    keys = _active_keys()
    return torch.jit.is_tracing() or keys.has(_Key.Python) or keys.has(_Key.PreDispatch)


def is_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether the dispatcher would only pass a call on to autograd. Going round it saves a third of a small call."""
    if is_dynamo_compiling() or _number(_active_keys()) not in _PLAIN_KEYS:
        return False
    try:
        for tensor in tensors:
            if type(tensor) not in _PLAIN_TYPES or not tensor.data_ptr() and (tensor.is_meta or tensor.numel()):
                return False
    except RuntimeError:
        # It is a wrapper, which has no memory of its own.
        return False
    return True


def is_differentiated(tensors: Sequence[Tensor]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return True
    # Outside forward mode, a tensor is its own primal.
    if unpack_dual(tensors[0])[0] is tensors[0]:
        return False
    return any(unpack_dual(tensor).tangent is not None for tensor in tensors)


def is_autocast(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def in_float32(tensors: Sequence[Any]) -> list[Any]:
    return [own.float() if isinstance(own, Tensor) and own.dtype in HALVES else own for own in tensors]


class Numbers(list[float]):
    """`torch.func` would take a plain list apart."""


class Operator:
    """Its functions take the text, the numbers and each tensor. `function` has the form that `torch.func` needs."""

    def __init__(self, name: str, compute: Kernel, fake: Kernel, function: Any, eager_function: Any) -> None:
        schema = f"{name}(str call, Tensor[] tensors, float[] numbers) -> Tensor[]"
        _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        self._dispatch = getattr(torch.ops.keopsc, name).default
        self._compute, self._function, self._eager_function = compute, function, eager_function
        for key, kernel in {
            "CompositeExplicitAutograd": compute,
            "Autograd": self._autograd,
            "AutocastCPU": partial(self._autocast, "cpu"),
            "AutocastCUDA": partial(self._autocast, "cuda"),
            "FuncTorchDynamicLayerFrontMode": self._transformed,
            "Batched": self._older_vmap,
        }.items():
            _library.impl(name, kernel, key)
        torch.library.register_fake(f"keopsc::{name}", fake, lib=_library)

    def call(self, text: str, tensors: Sequence[Tensor], numbers: list[float]) -> Sequence[Tensor]:
        if not is_plain(tensors):
            return self._dispatch(text, tensors, numbers)
        if is_differentiated(tensors):
            return self._eager_function.apply(text, numbers, *tensors)
        return self._compute(text, tensors, numbers)

    def below_autograd(self, text: str, tensors: Sequence[Tensor], numbers: list[float]) -> Sequence[Tensor]:
        if is_plain(tensors):
            return self._compute(text, tensors, numbers)
        with torch._C._AutoDispatchBelowAutograd():
            return self._dispatch(text, list(tensors), numbers)

    def _autograd(self, text: str, tensors: list[Tensor], numbers: list[float]) -> Sequence[Tensor]:
        if is_differentiated(tensors):
            return self._eager_function.apply(text, numbers, *tensors)
        return self.below_autograd(text, tensors, numbers)

    def _autocast(self, device: str, text: str, tensors: list[Tensor], numbers: list[float]) -> Sequence[Tensor]:
        with torch.autocast(device, enabled=False):
            return self._dispatch(text, in_float32(tensors), numbers)

    def _transformed(self, text: str, tensors: list[Tensor], numbers: list[float]) -> Sequence[Tensor]:
        tensors = in_float32(tensors) if is_autocast(tensors[0]) else tensors
        return self._function.apply(text, Numbers(numbers), *tensors)

    def _older_vmap(self, text: str, tensors: list[Tensor], numbers: list[float]) -> Sequence[Tensor]:
        """That of `is_grads_batched` and `vectorize=True`, which asks no function for its rule."""
        level = torch._C._vmapmode_increment_nesting() - 1
        torch._C._vmapmode_decrement_nesting()
        leading = [torch._remove_batch_dim(tensor, level, 1, 0) for tensor in tensors]
        info = SimpleNamespace(batch_size=max(len(tensor) for tensor in leading))
        axes = [None if len(tensor) == 1 else 0 for tensor in leading]
        tensors = [tensor[0] if axis is None else tensor for tensor, axis in zip(leading, axes, strict=True)]
        outputs, _ = self._function.vmap(info, (None, None, *axes), text, numbers, *tensors)
        return [torch._add_batch_dim(output, 0, level) for output in outputs]
