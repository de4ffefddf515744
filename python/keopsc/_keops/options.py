"""Translates pykeops's options."""

from __future__ import annotations

import re
from typing import Any

from .._native import gpu_count
from .._setting import DEFAULT, Setting
from .._tracing import constant

_WITHOUT_EFFECT = {"dtype", "cuda_type", "enable_chunks", "rec_multVar_highdim", "use_fast_math", "keepdim", "keepdims"}

may_use_gpu = True
"""A program clears it by assigning `pykeops.config.gpu_available`."""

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
    for name in others:
        if name not in _WITHOUT_EFFECT:
            raise TypeError(f"the option `{name}` is not supported")
    if dtype_acc not in ("auto", "float16", "float32", "float64"):
        raise ValueError(f"`dtype_acc` must be 'auto', 'float16', 'float32' or 'float64', not {dtype_acc!r}")
    return "f64" if use_double_acc or dtype_acc == "float64" else sum_scheme, tolerance, None, accuracy, precision


def setting(axis: int, terms: int, backend: str | None = "auto", device_id: int = -1, ranges: Any = None) -> Setting:
    """`terms` is how many pairs the ranges must leave to a row that has any."""
    if backend in ("auto", None) and not may_use_gpu:
        backend = "CPU"
    if backend == "auto" and device_id == -1 and ranges is None:
        return DEFAULT
    if ranges is None or len(ranges) == 0:
        return Setting(_device(backend, device_id))
    if len(ranges) != 6:
        raise ValueError(f"`ranges` must be six arrays, as `from_matrix` gives them, not {len(ranges)}")
    return Setting(_device(backend, device_id), f"keops {axis} {terms}", tuple(ranges[:3] if axis else ranges[3:]))


@constant
def _device(backend: str | None, device_id: int) -> str | None:
    if backend in ("auto", None):
        return None if device_id < 0 or gpu_count() == 0 else f"cuda:{device_id}"
    if backend == "CPU":
        return "cpu"
    if re.fullmatch("GPU(_[12]D(_host|_device)?)?", str(backend)):
        return "cuda" if device_id < 0 else f"cuda:{device_id}"
    raise ValueError(f"`backend` must be 'auto', 'CPU', 'GPU', 'GPU_1D' or 'GPU_2D', not {backend!r}")
