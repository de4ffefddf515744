"""NumPy as a `Library`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _routine
from .._routine import Routine
from .._setting import Setting
from .._system import solve_in_numpy

ARRAY = "numpy.ndarray"
_NAMES = {np.dtype(name): name for name in ("float16", "float32", "float64", "complex64", "complex128")}


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray)


def run(routine: Routine, setting: Setting, arrays: Sequence[Any], out: Any = None) -> tuple[Any, ...]:
    outputs = _routine.run(routine, setting, arrays, out)
    # Half precision is computed with in float32.
    if out is None and any(type(array) is np.ndarray and array.itemsize == 2 for array in arrays):
        return tuple(output.astype(np.float16) if output.dtype.kind == "f" else output for output in outputs)
    return outputs


solve = solve_in_numpy


def dtype_name(array: Any) -> str:
    return _NAMES.get(array.dtype) or array.dtype.name


def as_real(array: Any) -> Any:
    is_adjacent = array.strides[-1] == array.itemsize
    return (array if is_adjacent else np.ascontiguousarray(array)).view(array.real.dtype)


def as_complex(array: Any) -> Any:
    return array.view(np.result_type(array.dtype, np.complex64))


def to_numpy(array: Any) -> Any:
    return array


def from_numpy(array: Any, like: Any) -> Any:
    return array


def add_rows(rows: Any, labels: Any, count: int) -> Any:
    sums = np.zeros((count, *rows.shape[1:]))
    np.add.at(sums, labels, rows)
    return sums.astype(rows.dtype if rows.dtype.kind == "f" else float)
