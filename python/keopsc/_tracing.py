"""Lets torch's tracers pass through the front ends. It imports torch only if they run."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")
CONSTANTS: dict[str, Callable[..., Any]] = {}


def is_compiling() -> bool:
    """Whether `torch.compile` is reading this code, and not running it."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def constant(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Caches a function of plain values. `torch.compile` then calls it, and does not read it."""
    name = f"{function.__module__}.{function.__name__}"
    cached = CONSTANTS[name] = functools.lru_cache(maxsize=512, typed=True)(function)

    def call(*arguments: Any) -> _Result:
        if is_compiling():
            from .torch._compile import evaluate

            return evaluate(name, *arguments)
        return cached(*arguments)

    return call


def identities() -> Callable[[Any], int]:
    """A function like `id`, which `torch.compile` has for none of the objects that are made as it reads."""
    if not is_compiling():
        return id
    seen: list[Any] = []

    def number(value: Any) -> int:
        for place, other in enumerate(seen):
            if other is value:
                return place
        seen.append(value)
        return len(seen) - 1

    return number


def shape_of(array: Any) -> tuple[int, ...]:
    """Under `torch.jit.trace`, lengths are tensors that warn when they are read. A replay checks its own shapes."""
    shape = tuple(array.shape)
    if not shape or isinstance(shape[0], int) or not hasattr(shape[0], "dtype"):
        return shape
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return tuple(map(int, shape))
