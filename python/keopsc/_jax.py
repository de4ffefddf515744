"""Routines as one JAX primitive, whose derivatives, transposes and batches are that primitive again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from . import _native, _routine, _system
from ._routine import PLAIN, Routine, Setting

_reduction = Primitive("keopsc")
_reduction.multiple_results = True


def run(routine: Routine, setting: Setting, arrays: Sequence[Any], out: Sequence[Any] | None = None) -> tuple[Any, ...]:
    if out is not None:
        raise TypeError("JAX's arrays cannot be written to, so `out` is not supported with them")
    is_weak = [isinstance(array, PLAIN) or getattr(array, "weak_type", False) for array in arrays]
    arrays = [jnp.asarray(array) for array in arrays]
    strong = [place for place, weak in enumerate(is_weak) if not weak]
    dtype = arrays[strong[0]].dtype if strong else jnp.result_type(float)
    for place in strong:
        name, own = routine.variables[place].name, arrays[place].dtype
        if not jnp.issubdtype(own, jnp.floating):
            raise TypeError(f"`{name}` has dtype {own}, and must have float32 or float64")
        if own != dtype:
            first = routine.variables[strong[0]].name
            raise TypeError(f"`{name}` has dtype {own}, and `{first}` has {dtype}: the arrays must have one dtype")
    arrays = [array.astype(jnp.promote_types(dtype, jnp.float32)) for array in arrays]
    outputs = _reduction.bind(*arrays, routine=routine, setting=setting)
    pairs = zip(outputs, routine.are_indices, strict=True)
    return tuple(output if is_indices else output.astype(dtype) for output, is_indices in pairs)


def run_plan(
    plan: _native.Plan, routine: Routine, setting: Setting, arrays: Sequence[Any], out: Any
) -> tuple[Any, ...]:
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        raise TypeError("a plan cannot be traced: call the reduction itself under jit, grad and vmap")
    return tuple(_to_jax(output) for output in plan.run(arrays, setting.pairs, out))


def solve(system: _system.System, arrays: Sequence[Any], alpha: Any) -> Any:
    """JAX differentiates the solution through the product, so the solver itself can stay on the host."""
    b = jnp.broadcast_to(arrays[system.unknown], system.shape(arrays))
    places = [place for place, array in enumerate(arrays) if not isinstance(array, PLAIN) and place != system.unknown]

    def product(v: Any) -> Any:
        return run(system.routine, system.setting, system.substitute(arrays, v))[0] + jnp.asarray(alpha, b.dtype) * v

    def on_host(right: Any, alpha: Any, *values: Any) -> Any:
        given = dict(zip(places, (np.asarray(value, right.dtype) for value in values), strict=True))
        own = [given.get(place, array) for place, array in enumerate(arrays)]
        return _system.solve(system, system.substitute(own, np.asarray(right)), np.asarray(alpha))

    def inverse(_: Any, right: Any) -> Any:
        fixed = jax.lax.stop_gradient([jnp.asarray(alpha), *(jnp.asarray(arrays[place]) for place in places)])
        return jax.pure_callback(
            on_host, jax.ShapeDtypeStruct(b.shape, b.dtype), right, *fixed, vmap_method="sequential"
        )

    return jax.lax.custom_linear_solve(product, b, inverse, symmetric=True)


def _to_jax(output: Any) -> Any:
    return jnp.from_dlpack(output) if isinstance(output, _native.DeviceArray) else jnp.asarray(output)


def _evaluate(*arrays: Any, routine: Routine, setting: Setting) -> list[Any]:
    return [_to_jax(output) for output in _routine.run(routine, setting, arrays)]


def _describe(*arrays: Any, routine: Routine, setting: Setting) -> list[Any]:
    dtype, index = arrays[0].dtype, jax.dtypes.canonicalize_dtype(np.int64)
    outputs = routine.native.outputs([np.broadcast_to(np.zeros((), dtype), array.shape) for array in arrays])
    return [jax.core.ShapedArray(tuple(shape), index if is_indices else dtype) for shape, is_indices in outputs]


def _call_back(*arrays: Any, routine: Routine, setting: Setting) -> list[Any]:
    kinds = _describe(*arrays, routine=routine, setting=setting)

    def on_host(*values: Any) -> list[Any]:
        outputs = _routine.run(routine, setting, [np.asarray(value) for value in values])
        return [output.astype(kind.dtype, copy=False) for output, kind in zip(outputs, kinds, strict=True)]

    return jax.pure_callback(on_host, [jax.ShapeDtypeStruct(kind.shape, kind.dtype) for kind in kinds], *arrays)


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, routine: Routine, setting: Setting) -> tuple[Any, Any]:
    outputs = _reduction.bind(*arrays, routine=routine, setting=setting)
    by = tuple(place for place, tangent in enumerate(tangents) if type(tangent) is not ad.Zero)
    slopes = []
    if by and not all(routine.are_indices):
        moved = [tangents[place] for place in by]
        slopes = list(_reduction.bind(*arrays, *moved, routine=routine.directional(by), setting=setting))
    return outputs, [
        ad.Zero(jax.typeof(output).to_tangent_aval()) if is_indices or not slopes else slopes.pop(0)
        for output, is_indices in zip(outputs, routine.are_indices, strict=True)
    ]


def _transpose(cotangents: Sequence[Any], *arrays: Any, routine: Routine, setting: Setting) -> list[Any]:
    """A derivative is linear in its seeds, and its transpose is the derivative of the other mode."""
    count = len(routine.origin[0].variables) if routine.origin else len(arrays)
    if routine.origin is None or any(ad.is_undefined_primal(array) for array in arrays[:count]):
        raise NotImplementedError("a reduction is not known to be linear, so it cannot be transposed: use jax.vjp")
    parent, is_reverse, by = routine.origin
    seeds = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
    other = parent.directional(by) if is_reverse else parent.gradient(by)
    outputs = _reduction.bind(*arrays[:count], *seeds, routine=other, setting=setting)
    pairs = zip(outputs, arrays[count:], strict=True)
    return [None] * count + [output if ad.is_undefined_primal(seed) else None for output, seed in pairs]


def _batch(arrays: Sequence[Any], axes: Sequence[Any], *, routine: Routine, setting: Setting) -> tuple[Any, Any]:
    size = next(array.shape[axis] for array, axis in zip(arrays, axes, strict=True) if axis is not None)
    pairs = zip(arrays, axes, strict=True)
    leading = [jnp.expand_dims(array, 0) if axis is None else jnp.moveaxis(array, axis, 0) for array, axis in pairs]
    stacked = routine.stack(leading, size, jnp.broadcast_to)
    outputs = stacked.restore(_reduction.bind(*stacked.arrays, routine=routine.settled, setting=setting))
    return list(outputs), [0] * len(outputs)


_reduction.def_impl(_evaluate)
_reduction.def_abstract_eval(_describe)
mlir.register_lowering(_reduction, mlir.lower_fun(_call_back, multiple_results=True))
ad.primitive_jvps[_reduction] = _jvp
ad.primitive_transposes[_reduction] = _transpose
batching.primitive_batchers[_reduction] = _batch
