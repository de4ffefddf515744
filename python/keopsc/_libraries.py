"""Finds the library that some arrays are of, and imports no other."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from . import _routine
from ._tracing import is_compiling

_LIBRARIES: dict[type, ModuleType] = {}
"""By the type of an array. An import statement would take a tenth of a small call."""


def library_of(arrays: Sequence[Any]) -> ModuleType:
    """The module whose `run` suits these arrays."""
    for array in arrays:
        kind = type(array)
        if kind is np.ndarray or kind is float:
            continue
        if not is_compiling() and kind in _LIBRARIES:
            return _LIBRARIES[kind]
        if (library := _imported_library(array)) is not None:
            return library if is_compiling() else _LIBRARIES.setdefault(kind, library)
    return _routine


def _imported_library(array: Any) -> ModuleType | None:
    if "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor):
        from .torch import _library

        return _library
    if "jax" in sys.modules and isinstance(array, (sys.modules["jax"].Array, sys.modules["jax"].core.Tracer)):
        from . import _jax

        return _jax
    return None


def first_foreign(arrays: Iterable[Any]) -> Any:
    """The array whose library and device the results take."""
    return next((array for array in arrays if _imported_library(array) is not None), None)
