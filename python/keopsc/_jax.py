"""Routines as one JAX primitive, whose derivatives, transposes and batches are that primitive again."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from . import _native, _routine, _system
from ._engine import resolve, text_of
from ._routine import PLAIN, Routine
from ._setting import WIDTHS, Setting
from ._shapes import output_shapes, stand_ins

_TARGET = "keopsc_reduce"
_type_of = jax.typeof if hasattr(jax, "typeof") else jax.core.get_aval
_reduction = Primitive("keopsc")
_reduction.multiple_results = True


def run(routine: Routine, setting: Setting, arrays: Sequence[Any], out: Sequence[Any] | None = None) -> tuple[Any, ...]:
    if out is not None:
        raise TypeError("JAX's arrays cannot be written to, so `out` is not supported with them")
    names = [variable.name for variable in routine.variables]
    is_weak = [isinstance(array, PLAIN) or getattr(array, "weak_type", False) for array in arrays]
    is_whole = [np.dtype(getattr(array, "dtype", type(array))).kind in "biu" for array in arrays]
    # A whole number is an integer variable only beside another.
    if not any(whole and not weak for whole, weak in zip(is_whole, is_weak, strict=True)):
        is_whole = [False] * len(arrays)
    arrays = [
        _integers(*own) if whole else jnp.asarray(own[1]) for *own, whole in zip(names, arrays, is_whole, strict=True)
    ]
    strong = [place for place, weak in enumerate(is_weak) if not weak and not is_whole[place]]
    dtype = arrays[strong[0]].dtype if strong else jnp.result_type(float)
    for place in strong:
        name, own = names[place], arrays[place].dtype
        if not jnp.issubdtype(own, jnp.floating):
            raise TypeError(f"`{name}` has dtype {own}, and must have float32 or float64")
        if own != dtype:
            raise TypeError(
                f"`{name}` has dtype {own}, and `{names[strong[0]]}` has {dtype}: the arrays must have one dtype"
            )
    wide = jnp.promote_types(dtype, jnp.float32)
    arrays = [
        array if array.dtype == wide or whole and array.dtype.itemsize >= 4 else array.astype(wide)
        for array, whole in zip(arrays, is_whole, strict=True)
    ]
    if setting.form == "pairs":
        # They are operands, so that a trace can compute them.
        if any(array.size and np.dtype(array.dtype).kind not in "iu" for array in setting.kept):
            raise TypeError("`pairs` must hold whole numbers")
        arrays += [_integers("pairs", array).astype(int) for array in setting.kept]
        setting = _listed(text_of(setting.engine))
    if any(_manual_mesh(_type_of(array)) is not None for array in arrays if isinstance(array, jax.core.Tracer)):
        # Under `shard_map`, all must vary among the same devices. JAX then adds up the gradients of those that did not.
        one: Any = math.prod(jnp.ones_like(array, wide, shape=()) for array in arrays)
        arrays = [array * one.astype(array.dtype) for array in arrays]
    outputs = _reduction.bind(*arrays, routine=routine, setting=setting)
    pairs = zip(outputs, routine.are_indices, strict=True)
    return tuple(output if is_indices or dtype == wide else output.astype(dtype) for output, is_indices in pairs)


def _integers(name: str, array: Any) -> Any:
    """Refuses NumPy's integers where JAX would drop their upper halves."""
    if isinstance(array, (np.ndarray, np.generic, int)):
        array = np.asarray(array)
        for value in array[array != array.astype(jax.dtypes.canonicalize_dtype(array.dtype))][:1]:
            raise ValueError(f"{value} in `{name}` has more than the 32 bits of JAX's integers: set `jax_enable_x64`")
    return jnp.asarray(array)


@functools.lru_cache(maxsize=64)
def _listed(engine: str) -> Setting:
    return Setting(engine or None, "pairs")


def _parted(routine: Routine, arrays: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    """The operands of the primitive: the variables, and the arrays that list the pairs."""
    return arrays[: len(routine.variables)], arrays[len(routine.variables) :]


def detached(array: Any) -> Any:
    """An array whose values can be read now."""
    if isinstance(array, jax.core.Tracer):
        raise TypeError(
            "`ArgWhere` and a search cannot be traced: find the pairs outside jit and grad, or by `ArgKMin`"
        )
    return array.astype(jnp.float32) if array.dtype == jnp.bfloat16 else array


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


def _manual_mesh(kind: Any) -> Any:
    mesh = getattr(getattr(kind, "sharding", None), "mesh", None)
    return mesh if getattr(mesh, "manual_axes", ()) else None


def _to_jax(output: Any) -> Any:
    return jnp.from_dlpack(output) if isinstance(output, _native.DeviceArray) else jnp.asarray(output)


@functools.lru_cache(maxsize=256)
def _compiled(routine: Routine, engine: str, form: str) -> Any:
    return jax.jit(functools.partial(_reduction.bind, routine=routine, setting=Setting(engine or None, form)))


def _evaluate(*operands: Any, routine: Routine, setting: Setting) -> list[Any]:
    """On a GPU, a compiled call stays in XLA's stream. New ranges would compile it again."""
    if not setting.kept and not jax.config.jax_disable_jit and _routine.gpu_of(operands) is not None:
        return _compiled(routine, text_of(setting.engine), setting.form)(*operands)
    arrays, lists = _parted(routine, operands)
    setting = Setting(setting.engine, "pairs", tuple(lists)) if lists else setting
    return [_to_jax(output) for output in _routine.run(routine, setting, arrays)]


def _describe(*arrays: Any, routine: Routine, setting: Setting) -> list[Any]:
    index, first = jax.dtypes.canonicalize_dtype(np.int64), arrays[0]
    real = next((own.dtype for own in arrays if own.dtype.kind == "f"), jnp.result_type(float))
    shapes = output_shapes(routine, *_parted(routine, [array.shape for array in arrays]))
    kinds = [
        (shape, index if is_indices else real) for shape, is_indices in zip(shapes, routine.are_indices, strict=True)
    ]
    if (mesh := _manual_mesh(first)) is None:
        return [jax.core.ShapedArray(*kind) for kind in kinds]
    whole = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    return [first.update(*kind, weak_type=False, sharding=whole) for kind in kinds]


def _call_handler(*arrays: Any, routine: Routine, setting: Setting) -> list[Any]:
    kinds = _describe(*map(_type_of, arrays), routine=routine, setting=setting)
    # An index has 64 bits. Where JAX has no such type, it is the first of two halves.
    are_split = [kind.dtype == np.int32 for kind in kinds]
    results = [
        jax.ShapeDtypeStruct(kind.shape + (2,) * is_split, kind.dtype)
        for kind, is_split in zip(kinds, are_split, strict=True)
    ]
    pairs = zip(("ranges", "blocks"), setting.pairs if isinstance(setting.pairs, tuple) else (), strict=False)
    attributes = {name: _checked(name, rows) for name, rows in pairs if rows is not None}
    text = f"{routine.recipe}\n{text_of(setting.engine)}"
    outputs = jax.ffi.ffi_call(_TARGET, results)(*arrays, call=text, **attributes)
    return [output[..., 0] if is_split else output for output, is_split in zip(outputs, are_split, strict=True)]


def _checked(name: str, rows: Any) -> Any:
    if rows.ndim != 2 or rows.shape[1] != WIDTHS[name] or (rows < 0).any():
        raise ValueError(f"`{name}` must have {WIDTHS[name]} whole numbers in each row, and none can be negative")
    return rows.ravel()


def _resolve(text: str, gpu: int | None) -> tuple[_native.Routine, _native.Engine]:
    """The handler asks once for each text."""
    recipe, engine = text.split("\n", 1)
    return _routine.from_recipe(recipe).native, resolve(engine or None, gpu)


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, routine: Routine, setting: Setting) -> tuple[Any, Any]:
    outputs = _reduction.bind(*arrays, routine=routine, setting=setting)
    arrays, lists = _parted(routine, arrays)
    moves = [type(tangent) is not ad.Zero and tangent.dtype != jax.dtypes.float0 for tangent in tangents]
    by = tuple(place for place in range(len(arrays)) if moves[place])
    slopes = []
    if by and not all(routine.are_indices):
        moved = [tangents[place] for place in by]
        slopes = list(_reduction.bind(*arrays, *moved, *lists, routine=routine.directional(by), setting=setting))
    return outputs, [
        ad.Zero(_type_of(output).to_tangent_aval()) if is_indices or not slopes else slopes.pop(0)
        for output, is_indices in zip(outputs, routine.are_indices, strict=True)
    ]


def _transpose(cotangents: Sequence[Any], *operands: Any, routine: Routine, setting: Setting) -> list[Any]:
    seeds = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
    arrays, lists = _parted(routine, operands)
    linear = tuple(place for place, array in enumerate(arrays) if ad.is_undefined_primal(array))
    if routine.origin is not None and linear[0] >= (count := len(routine.origin[0].variables)):
        # A derivative is linear in its seeds, and its transpose is the derivative of the other mode.
        parent, is_reverse, by = routine.origin
        other = parent.directional(by) if is_reverse else parent.gradient(by)
        outputs = dict(
            enumerate(_reduction.bind(*arrays[:count], *seeds, *lists, routine=other, setting=setting), count)
        )
    else:
        zeros = [ad.instantiate_zeros(ad.Zero(own.aval)) if ad.is_undefined_primal(own) else own for own in arrays]
        names = [routine.variables[place].name for place in linear]
        if not routine.native.is_linear_in(
            names, *stand_ins(routine, [own.shape for own in zeros], [own.shape for own in lists])
        ):
            raise NotImplementedError(
                f"the formula is not linear in `{'`, `'.join(names)}`, so it has no transpose: use jax.vjp"
            )
        gradients = _reduction.bind(*zeros, *seeds, *lists, routine=routine.gradient(linear), setting=setting)
        outputs = dict(zip(linear, gradients, strict=True))
    return [outputs[place] if place in linear else None for place in range(len(operands))]


def _batch(arrays: Sequence[Any], axes: Sequence[Any], *, routine: Routine, setting: Setting) -> tuple[Any, Any]:
    size = next(array.shape[axis] for array, axis in zip(arrays, axes, strict=True) if axis is not None)
    (arrays, lists), (axes, of_lists) = _parted(routine, arrays), _parted(routine, axes)
    if any(axis is not None for axis in of_lists):
        return _one_by_one([*arrays, *lists], [*axes, *of_lists], routine, setting)
    pairs = zip(arrays, axes, strict=True)
    leading = [jnp.expand_dims(array, 0) if axis is None else jnp.moveaxis(array, axis, 0) for array, axis in pairs]
    stacked = routine.stack(leading, size, jnp.broadcast_to, [own.shape for own in lists])
    outputs = stacked.restore(_reduction.bind(*stacked.arrays, *lists, routine=routine.settled, setting=setting))
    return list(outputs), [0] * len(outputs)


def _one_by_one(arrays: Sequence[Any], axes: Sequence[Any], routine: Routine, setting: Setting) -> tuple[Any, Any]:
    """A `vmap` in which each call has a list of its own."""
    mapped = {place: jnp.moveaxis(arrays[place], axis, 0) for place, axis in enumerate(axes) if axis is not None}

    def call(own: dict[int, Any]) -> Any:
        return _reduction.bind(
            *(own.get(place, array) for place, array in enumerate(arrays)), routine=routine, setting=setting
        )

    outputs = jax.lax.map(call, mapped)
    return outputs, [0] * len(outputs)


for _platform, _handler in zip(("cpu", "CUDA"), _native.xla_handlers(_resolve), strict=True):
    jax.ffi.register_ffi_target(_TARGET, _handler, platform=_platform)
_reduction.def_impl(_evaluate)
_reduction.def_abstract_eval(_describe)
mlir.register_lowering(_reduction, mlir.lower_fun(_call_handler, multiple_results=True))
ad.primitive_jvps[_reduction] = _jvp
ad.primitive_transposes[_reduction] = _transpose
batching.primitive_batchers[_reduction] = _batch
