"""torch as a `Library`. `torch.compile` reads this code as far as the operators."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _native
from .._routine import Routine
from .._setting import Setting
from .._system import System
from . import _autograd, _solve
from ._operator import HALVES, in_float32, is_autocast, is_differentiated, is_plain, is_traced
from ._tensors import dtype_of, execute, first_of_floats

ARRAY = "torch.Tensor"
OPERATORS = [
    (getattr(owner, spelling), (f"__{name}__", spelling.startswith("__r")))
    for name in ("add", "sub", "mul", "truediv", "pow", "matmul", "or", "lt", "le", "gt", "ge", "eq", "ne")
    for stem in dict.fromkeys([name, name.removeprefix("true")])
    for owner in (Tensor, operator)
    for spelling in (stem, f"__{stem}__", f"__r{stem}__", f"bitwise_{stem}")
    if hasattr(owner, spelling)
]
"""For each function of torch's for a binary operator: a lazy tensor's method, and whether the operands are swapped."""


def is_array(value: Any) -> bool:
    return isinstance(value, Tensor)


def _operands(routine: Routine, arrays: Sequence[Any], like: Tensor) -> tuple[list[Any], torch.dtype | None]:
    """Tensors, floats and lists of floats. Half precision is computed with in float32, and that dtype is given too."""
    has_integers = any([_holds_integers(array) for array in arrays])
    operands = [
        array if isinstance(array, Tensor) else _operand(routine, place, array, like, has_integers)
        for place, array in enumerate(arrays)
    ]
    if not any([isinstance(array, Tensor) and array.dtype in HALVES for array in arrays]):
        return operands, None
    if is_autocast(like):
        return in_float32(operands), None
    for place, array in enumerate(arrays):
        if isinstance(array, Tensor) and array.dtype != like.dtype and not _holds_integers(array):
            raise TypeError(
                f"`{routine.variables[place].name}` has dtype {array.dtype}, and another array has {like.dtype}"
            )
    return in_float32(operands), like.dtype


def _holds_integers(array: Any) -> bool:
    if isinstance(array, Tensor):
        return not array.dtype.is_floating_point and not array.dtype.is_complex
    return isinstance(array, np.ndarray) and not is_dynamo_compiling() and array.dtype.kind in "biu"


def _operand(routine: Routine, place: int, value: Any, like: Tensor, has_integers: bool) -> Any:
    if isinstance(value, np.ndarray) or has_integers and isinstance(value, (int, np.integer)):
        return torch.tensor(value)
    is_list, name = isinstance(value, (list, tuple)), routine.variables[place].name
    values = list(value) if is_list else [value]
    if not all([isinstance(own, (float, numbers.Real, np.bool_)) for own in values]):
        if hasattr(value, "__dlpack__"):
            return torch.from_dlpack(value)
        raise TypeError(f"`{name}` must be a tensor, a real number or a list of those, not {value!r}")
    values = [float(own) for own in values]
    # A derivative needs a shape that `vmap` can extend. A compiled program would start again for each new number.
    if place in routine.differentiated or is_dynamo_compiling() and values:
        one = like.new_ones((), dtype=torch.promote_types(dtype_of([like]), torch.float32))
        return torch.stack([one * own for own in values]) if is_list else one * values[0]
    return values if is_list else values[0]


def _is_observed(tensors: Sequence[Tensor]) -> bool:
    """Whether a tracer, a transform or autograd has to see a call."""
    return not is_plain(tensors) or is_differentiated(tensors)


def _tensors_among(arrays: Sequence[Any]) -> list[Tensor]:
    return [array for array in arrays if isinstance(array, Tensor)]


def _usual_tensors(arrays: Sequence[Any]) -> list[Tensor] | None:
    """The tensors of a call whose arrays need no conversion."""
    tensors = []
    for array in arrays:
        if type(array) is float or type(array) is list and set(map(type, array)) == {float}:
            continue
        if not isinstance(array, Tensor) or array.element_size() == 2:
            return None
        tensors.append(array)
    return tensors


def run(
    routine: Routine, setting: Setting, arrays: Sequence[Any], out: Sequence[Any] | None = None
) -> Sequence[Tensor]:
    if out is None and not routine.differentiated and not is_dynamo_compiling() and (tensors := _usual_tensors(arrays)):
        if setting.kept or _is_observed(tensors):
            return tuple(_autograd.apply(routine, setting, arrays))
        return execute(routine, setting, arrays)
    if not (tensors := _tensors_among(arrays)):
        return execute(routine, setting, arrays, out)
    operands, half = _operands(routine, arrays, first_of_floats(tensors))
    if out is not None and half is None and not _is_observed(_tensors_among([*operands, *out, *setting.kept])):
        return execute(routine, setting, operands, out)
    outputs = _autograd.apply(routine, setting, operands)
    if half is not None:
        outputs = [output.to(half) if output.is_floating_point() else output for output in outputs]
    if out is None:
        return tuple(outputs)
    if [(tensor.shape, tensor.dtype) for tensor in out] != [(output.shape, output.dtype) for output in outputs]:
        wanted = ", ".join(f"{tuple(output.shape)} of {output.dtype}" for output in outputs)
        raise ValueError(f"`out` must have shape {wanted}")
    return tuple([tensor.copy_(outputs[number]) for number, tensor in enumerate(out)])


def run_plan(
    plan: _native.Plan, routine: Routine, setting: Setting, arrays: Sequence[Any], out: Any
) -> Sequence[Tensor]:
    if is_differentiated(_tensors_among(arrays)):
        raise ValueError("a plan records no gradients: call the reduction itself, or use torch.no_grad()")
    if not is_plain(_tensors_among(arrays)):
        return run(routine, setting, arrays, out)
    return execute(routine, setting, arrays, out, plan)


def solve(system: System, arrays: Sequence[Any], alpha: Any) -> Tensor:
    b = arrays[system.unknown]
    if not isinstance(b, Tensor):
        raise TypeError(f"`{system.routine.variables[system.unknown].name}` must be a tensor")
    operands, half = _operands(system.routine, arrays, b)
    b, shape = operands[system.unknown], system.shape(operands)
    alpha = (
        b.new_ones(()) * alpha
        if isinstance(alpha, (int, float))
        else (alpha if isinstance(alpha, Tensor) else torch.tensor(np.array(alpha))).to(b)
    )
    solution = _solve.apply(system, system.substitute(operands, b.expand(shape)), alpha.expand(shape))
    return solution if half is None else solution.to(half)


def dtype_name(array: Tensor) -> str:
    """Of the results that it gives."""
    if array.dtype == torch.float32 or array.dtype in HALVES and is_autocast(array):
        return "float32"
    return str(array.dtype).removeprefix("torch.")


def as_real(array: Tensor) -> Tensor:
    return torch.view_as_real(array.resolve_conj()).flatten(-2)


def as_complex(array: Tensor) -> Tensor:
    return torch.complex(array[..., 0::2], array[..., 1::2])


def to_numpy(array: Any) -> Any:
    """The values of a tensor on the host, also inside `torch.func.grad` and its kin."""
    if not isinstance(array, Tensor):
        return array
    if is_traced():
        raise RuntimeError(
            "clusters and their ranges are worked out on the host, which a trace would not repeat: make them outside it"
        )
    try:
        return array.numpy(force=True)
    except RuntimeError:
        # No public API takes a tensor out of its wrappers while their transform is running.
        with torch._C._DisableFuncTorch():
            while torch._C._functorch.is_gradtrackingtensor(array):
                array = torch._C._functorch.get_unwrapped(array)
            if torch._C._functorch.is_batchedtensor(array):
                raise ValueError("ranges, labels and lists of pairs cannot vary under vmap") from None
            return array.numpy(force=True)


def detached(array: Tensor) -> Any:
    """A tensor whose values can be read now."""
    if is_traced():
        raise RuntimeError("a trace would not repeat `ArgWhere` or a search: find the pairs outside it")
    values = array.detach() if is_plain([array]) else torch.from_numpy(to_numpy(array))
    return in_float32([values])[0]


def from_numpy(array: Any, like: Any) -> Tensor:
    return torch.as_tensor(array, device=getattr(like, "device", None))


def add_rows(rows: Tensor, labels: Any, count: int) -> Tensor:
    return rows.new_zeros((count, *rows.shape[1:])).index_add(0, from_numpy(labels, rows), rows)
