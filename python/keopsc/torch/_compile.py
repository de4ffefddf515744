"""Imported only while `torch.compile` reads a program, since this decorator takes seconds to load."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from .._routine import Routine, Variable, from_recipe
from .._tracing import CONSTANTS


class _Outline:
    """What the front ends read of a routine. Only plain values come back from a constant function in every release."""

    def __init__(self, recipe: str, variables: Any, are_indices: Any, *rest: Any) -> None:
        self.recipe, self.are_indices = recipe, are_indices
        self.differentiated, self.source, self.lists_pairs = rest
        self.variables = [Variable(*variable) for variable in variables]

    @property
    def native(self) -> Any:
        return from_recipe(self.recipe).native


@torch.compiler.assume_constant_result
def _plain_result(name: str, *arguments: Any) -> tuple[bool, Any]:
    own = CONSTANTS[name](*arguments)
    if not isinstance(own, Routine):
        return False, own
    variables = tuple(map(tuple, own.variables))
    return True, (own.recipe, variables, own.are_indices, own.differentiated, own.source, own.lists_pairs)


def _specialised(value: Any) -> Any:
    """With `dynamic=True`, even the default of a keyword is a symbol. A comparison with it makes a guard."""
    if isinstance(value, tuple):
        return tuple([_specialised(own) for own in value])
    if isinstance(value, float):
        return 0.0 if value == 0 else guard_scalar(value)
    return operator.index(value) if isinstance(value, int) and not isinstance(value, bool) else value


def evaluate(name: str, *arguments: Any) -> Any:
    is_routine, result = _plain_result(name, *_specialised(arguments))
    return _Outline(*result) if is_routine else result
