"""Reads a sum that is linear in one variable as a kernel, whose points hold its other arrays side by side."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._routine import Routine, Shape, with_names

# A kernel of larger blocks would cost more than it saves.
_LARGEST_BLOCK = 8
_NAME = re.compile(r"(?<![\w.])[^\W\d]\w*\b(?!\s*\()")


def kernel_of_sum(
    routine: Routine, unknown: int, arrays: Sequence[Any], shape: Shape, is_scalar: bool
) -> tuple[_native.Kernel, NDArray[Any]] | None:
    """Gives None if the terms depend on more than the points. `shape` is the unknown's, and no array has a batch."""
    if routine.source is None or not is_scalar and shape[1] > _LARGEST_BLOCK:
        return None
    formula, over, aliases = routine.source
    names = {variable.name: f"v{place}" for place, variable in enumerate(routine.variables)}

    def rename(match: re.Match[str]) -> str:
        return names.get(match[0]) or (match[0] if match[0] in ("pi", "inf") else f"t_{match[0]}")

    # The marks keep a variable that has only a position apart from a number.
    formula = with_names(formula, aliases, lambda name: f"_at_{name}" if name.isdigit() else name)
    names |= {f"_at_{name}": new for name, new in names.items()}
    formula = _NAME.sub(rename, formula)
    if re.search(r"\b[IJ]\s*\(", formula):
        return None
    columns: list[NDArray[Any]] = []
    params, definitions = [(f"v{unknown}", [1.0] + [0.0] * (shape[1] - 1))], ""
    for place, ((_, role, _), array) in enumerate(zip(routine.variables, arrays, strict=False)):
        if place == unknown or not re.search(rf"\bv{place}\b", formula):
            continue
        if role == "param":
            params.append((f"v{place}", np.ravel(array).astype(float).tolist()))
            continue
        if role == "ij" or np.size(array) % shape[0]:
            return None
        array = np.reshape(array, (shape[0], -1))
        same = (k for k, known in enumerate(columns) if np.array_equal(array, known, equal_nan=True))
        earlier = next(same, len(columns))
        if earlier == len(columns):
            columns.append(array)
        start = sum(known.shape[1] for known in columns[:earlier])
        definitions += f"v{place} = Extract({'y' if role == over else 'x'},{start},{array.shape[1]}); "
    intermediates, mark, result = formula.rstrip().rstrip(";").rpartition(";")
    result = f"Elem({result},0)" if is_scalar else f"GradMatrix({result},v{unknown})"
    return (
        (_native.Kernel(f"{definitions}{intermediates}{mark}{result}", params), np.hstack(columns)) if columns else None
    )
