"""A transport's value as a function that JAX differentiates once. The solver runs in a callback."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from . import _transport
from ._transport import Divergence, batch_of, gradient_shape


def solve(settings: dict[str, Any], arrays: dict[str, Any], **options: Any) -> Divergence:
    names, given = list(arrays), [jnp.asarray(own) for own in arrays.values()]
    dtype = jnp.result_type(given[0], given[1], jnp.float32)
    given = [own.astype(dtype) for own in given]
    batch = batch_of({name: own.shape for name, own in zip(names, given, strict=True)})

    def on_host(wanted: tuple[str, ...], values: Sequence[Any]) -> Divergence:
        return _transport.solve(settings, dict(zip(names, map(np.asarray, values), strict=True)), wanted, **options)

    if not any(isinstance(own, jax.core.Tracer) for own in arrays.values()):
        with jax.ensure_compile_time_eval():
            result = on_host((), [jnp.asarray(own, dtype) for own in arrays.values()])
        return dataclasses.replace(result, value=jnp.asarray(result.value, dtype))

    def with_gradients(wanted: tuple[str, ...], values: Sequence[Any]) -> list[Any]:
        shapes = [batch, *(gradient_shape(name, values[names.index(name)].shape, batch) for name in wanted)]

        def callback(*values: Any) -> list[Any]:
            result = on_host(wanted, values)
            outputs = [result.value, *map(result._gradient, wanted)]
            return [np.asarray(own, dtype).reshape(shape) for own, shape in zip(outputs, shapes, strict=True)]

        kinds = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
        return jax.pure_callback(callback, kinds, *values, vmap_method="sequential")

    @jax.custom_jvp
    def value(*values: Any) -> Any:
        return with_gradients((), values)[0]

    def slope(values: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        moved = {name: own for name, own in zip(names, tangents, strict=True) if not isinstance(own, SymbolicZero)}
        found, *gradients = with_gradients(tuple(moved), values)
        terms = (
            (gradient * own).reshape(*batch, -1).sum(-1)
            for gradient, own in zip(gradients, moved.values(), strict=True)
        )
        return found, sum(terms, jnp.zeros_like(found))

    value.defjvp(slope, symbolic_zeros=True)
    return _transport.traced(value(*given))
