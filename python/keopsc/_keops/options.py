"""Translates pykeops's options."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from .._native import gpu_count
from .._routine import DEFAULT, Setting
from .library import Library

_WITHOUT_EFFECT = {"dtype", "cuda_type", "enable_chunks", "rec_multVar_highdim", "use_fast_math", "keepdim", "keepdims"}

# The sum scheme, the tolerance, whether to prune, the accuracy and the precision.
Numerics = tuple[str, float, None, "float | None", str]


def numerics(
    dtype_acc: str = "auto",
    use_double_acc: bool = False,
    sum_scheme: str = "auto",
    tolerance: float = 0.0,
    accuracy: float | None = None,
    precision: str = "exact",
    **others: Any,
) -> Numerics:
    for name in others.keys() - _WITHOUT_EFFECT:
        raise TypeError(f"the option `{name}` is not supported")
    if dtype_acc not in ("auto", "float16", "float32", "float64"):
        raise ValueError(f"`dtype_acc` must be 'auto', 'float16', 'float32' or 'float64', not {dtype_acc!r}")
    return "f64" if use_double_acc or dtype_acc == "float64" else sum_scheme, tolerance, None, accuracy, precision


def setting(
    library: Library, axis: int, backend: str | None = "auto", device_id: int = -1, ranges: Any = None
) -> Setting:
    if backend == "auto" and device_id == -1 and ranges is None:
        return DEFAULT
    if backend in ("auto", None):
        device = None if device_id < 0 or gpu_count() == 0 else f"cuda:{device_id}"
    elif backend == "CPU":
        device = "cpu"
    elif re.fullmatch("GPU(_[12]D(_host|_device)?)?", str(backend)):
        device = "cuda" if device_id < 0 else f"cuda:{device_id}"
    else:
        raise ValueError(f"`backend` must be 'auto', 'CPU', 'GPU', 'GPU_1D' or 'GPU_2D', not {backend!r}")
    return Setting(device, None if ranges is None or len(ranges) == 0 else (rectangles(library, ranges, axis), None))


def rectangles(library: Library, ranges: Any, axis: int) -> Any:
    """KeOps's six arrays as rows (i0, i1, j0, j1). The half for this axis serves the gradients too."""
    if len(ranges) != 6:
        raise ValueError(f"`ranges` must be six arrays, as `from_matrix` gives them, not {len(ranges)}")
    bands, ends, intervals = (np.asarray(library.to_numpy(array)) for array in (ranges[:3] if axis else ranges[3:]))
    if any(array.size and array.dtype.kind not in "iu" for array in (bands, ends, intervals)):
        raise TypeError("`ranges` must hold whole numbers")
    if ends.ndim != 1 or bands.shape != (len(ends), 2) or intervals.size and intervals.shape[1:] != (2,):
        shapes = f"{bands.shape}, {ends.shape} and {intervals.shape}"
        raise ValueError(f"`ranges` must have shapes (P, 2), (P,) and (Q, 2), not {shapes}")
    counts = np.diff(ends.astype(np.int64), prepend=0)
    total = int(counts.sum())
    if (counts < 0).any() or total > len(intervals):
        raise ValueError(f"the slices of `ranges` must rise from 0 to at most {len(intervals)}")
    if total == 0:
        return np.empty((0, 4), np.int64)
    starts, stops = intervals[:total, 0], intervals[:total, 1]
    if (starts > stops).any():
        raise ValueError("an interval of `ranges` ends before it starts")
    # Neighbouring clusters become one interval, which fills the kernels' tiles better.
    is_first = np.ones(total + 1, bool)
    is_first[1:-1] = starts[1:] != stops[:-1]
    is_first[ends] = True
    edges = np.flatnonzero(is_first)
    rows = bands[np.searchsorted(ends, edges[:-1], side="right")]
    columns = np.stack([starts[edges[:-1]], stops[edges[1:] - 1]], axis=1)
    return np.concatenate([rows, columns] if axis else [columns, rows], axis=1, dtype=np.int64)
