"""The operator `keopsc::transport`: a transport's value, and the gradients from which its first derivatives follow."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._engine import text_of
from .._tracing import constant
from ..solve import _transport
from ..solve._transport import Divergence, batch_of, gradient_shape
from ._operator import Operator, in_float32, is_differentiated, is_plain


class _Direct(list[float]):
    """In the place of the numbers of a call that no tracer sees, it carries what text cannot, there and back."""

    options: dict[str, Any]
    result: Divergence


@constant
def _text(settings: tuple[tuple[str, Any], ...], names: tuple[str, ...], wanted: tuple[str, ...], engine: str) -> str:
    return json.dumps([dict(settings), names, wanted, engine], default=lambda number: number.item())


def solve(settings: dict[str, Any], arrays: dict[str, Any], engine: Any, init: Any, progress: Any) -> Divergence:
    like = [own for own in arrays.values() if isinstance(own, Tensor)][0]
    tensors = in_float32([own if isinstance(own, Tensor) else _tensor(name, own, like) for name, own in arrays.items()])
    names, is_direct = tuple(arrays), is_plain(tensors)
    wanted = tuple([name for place, name in enumerate(names) if not is_direct or is_differentiated([tensors[place]])])
    text = _text(tuple(settings.items()), names, wanted, text_of(engine))
    if not is_direct:
        return _transport.traced(operator.call(text, tensors, [])[0])
    carrier = _Direct()
    carrier.options = {"init": init, "progress": progress}
    value = operator.call(text, tensors, carrier)[0]
    return dataclasses.replace(carrier.result, value=value)


def _tensor(name: str, value: Any, like: Tensor) -> Tensor:
    is_cloud = name in ("x", "y") and like.dtype == torch.float32
    return torch.tensor(
        value, dtype=torch.float32 if is_cloud else torch.float64, device=like.device if name == "x" else None
    )


def _outputs(text: str, tensors: Sequence[Tensor]) -> list[tuple[int, ...]]:
    _, names, wanted, _ = json.loads(text)
    shapes = {name: tuple(own.shape) for name, own in zip(names, tensors, strict=True)}
    batch = batch_of(shapes)
    return [batch, *(gradient_shape(name, shapes[name], batch) for name in wanted)]


def _dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    return tensors[0].dtype if tensors[0].is_floating_point() else torch.float64


def _compute(text: str, tensors: Sequence[Tensor], numbers: list[float]) -> Sequence[Tensor]:
    (settings, names, wanted, engine), device = json.loads(text), tensors[0].device
    values = [own.numpy(force=True) if own.is_floating_point() else own.double().numpy(force=True) for own in tensors]
    engine = engine or (f"cuda:{device.index}" if device.type == "cuda" else None)
    options = numbers.options if isinstance(numbers, _Direct) else {}
    result = _transport.solve(settings, dict(zip(names, values, strict=True)), tuple(wanted), engine, **options)
    if isinstance(numbers, _Direct):
        numbers.result = result
    outputs = zip([result.value, *map(result._gradient, wanted)], _outputs(text, tensors), strict=True)
    return [torch.tensor(np.reshape(own, shape), dtype=_dtype(tensors), device=device) for own, shape in outputs]


def _fake(text: str, tensors: Sequence[Tensor], numbers: list[float]) -> Sequence[Tensor]:
    return [tensors[0].new_empty(shape, dtype=_dtype(tensors)) for shape in _outputs(text, tensors)]


class _Transport(torch.autograd.Function):
    @staticmethod
    def forward(text: str, numbers: list[float], *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(operator.below_autograd(text, tensors, numbers))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        _, names, wanted, _ = json.loads(inputs[0])
        ctx.places, ctx.rank = [2 + names.index(name) for name in wanted], outputs[0].ndim
        ctx.kinds = [(inputs[place].shape, inputs[place].dtype, inputs[place].device) for place in ctx.places]
        ctx.save_for_backward(*outputs[1:])
        ctx.save_for_forward(*outputs)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None, *further: Tensor | None) -> tuple[Tensor | None, ...]:
        if any(own is not None for own in further):
            raise NotImplementedError("a transport has no second derivatives")
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        for place, gradient, (shape, dtype, device) in zip(ctx.places, ctx.saved_tensors, ctx.kinds, strict=True):
            if cotangent is not None and ctx.needs_input_grad[place]:
                weighted = gradient * cotangent.reshape(cotangent.shape + (1,) * (gradient.ndim - ctx.rank))
                gradients[place] = weighted.sum_to_size(shape).to(device, dtype)
        return tuple(gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor, ...]:
        value, *gradients = ctx.saved_tensors
        slope = torch.zeros_like(value)
        for place, gradient in zip(ctx.places, gradients, strict=True):
            if tangents[place] is not None:
                slope = slope + (gradient * tangents[place].to(gradient)).reshape(*value.shape, -1).sum(-1)
        # Nothing says whether these will be used, and a second derivative of 0 would pass for a true one.
        return slope, *(torch.full_like(gradient, torch.nan) for gradient in gradients)

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], text: str, numbers: list[float], *tensors: Tensor) -> tuple[Any, Any]:
        def element(k: int) -> Sequence[Tensor]:
            pairs = zip(tensors, axes[2:], strict=True)
            return operator.call(text, [own if axis is None else own.select(axis, k) for own, axis in pairs], [])

        outputs = tuple(map(torch.stack, zip(*map(element, range(info.batch_size)), strict=True)))
        return outputs, (0,) * len(outputs)


operator = Operator("transport", _compute, _fake, _Transport, _Transport)
