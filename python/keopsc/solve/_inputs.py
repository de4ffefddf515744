"""Checks the arrays that solvers take."""

from __future__ import annotations

from typing import Any

import numpy as np


def targets(values: Any) -> Any:
    """Labels and counts are welcome as targets and weights."""
    is_whole = isinstance(values, (list, tuple)) or isinstance(values, np.ndarray) and values.dtype.kind in "biu"
    return np.asarray(keeping_digits("y", values), float) if is_whole else values


def keeping_digits(name: str, values: Any) -> Any:
    """Refuses whole numbers that float64 would round, such as times in nanoseconds."""
    array = np.asarray(values) if hasattr(values, "__array__") or isinstance(values, (list, tuple)) else np.empty(0)
    if array.dtype.kind in "iu" and array.dtype.itemsize == 8:
        for value in map(int, array[(array > 2**53) | (array < -(2**53))]):
            if float(value) != value:
                raise ValueError(f"{value} in `{name}` has more digits than float64 holds: subtract an offset")
    return values
