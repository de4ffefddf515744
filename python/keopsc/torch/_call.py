"""A call as the arguments of an operator: a text that says what to compute, tensors, and plain numbers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._engine import text_of
from .._routine import Routine, from_recipe
from .._setting import Setting

Arguments = tuple[str, list[Tensor], list[float]]


def pack(routine: Routine, setting: Setting, arrays: Sequence[Any], options: str = "") -> Arguments:
    """The tensors are those among the arrays, and then those of the setting."""
    layout, tensors, numbers = "", [], []
    for array in arrays:
        if isinstance(array, Tensor):
            layout += "tensor "
            tensors.append(array)
        elif isinstance(array, list):
            layout += f"{len(array)} "
            numbers += array
        else:
            layout += "number "
            numbers.append(array)
    for array in setting.kept:
        tensors.append(array if isinstance(array, Tensor) else torch.from_numpy(np.array(array)))
    engine = "" if setting.engine is None else text_of(setting.engine)
    return f"{routine.recipe}\n{layout}\n{setting.form}\n{options}\n{engine}", tensors, numbers


class Call(NamedTuple):
    routine: Routine
    setting: Setting
    options: str
    places: tuple[int, ...]
    """Of the tensors among the arrays."""
    numbers: tuple[tuple[int, int | slice], ...]
    """The place of each other array, and where the numbers have it."""

    def arrays(self, tensors: Sequence[Any], numbers: Sequence[float]) -> list[Any]:
        arrays = list(tensors[: len(self.places)])
        for place, where in self.numbers:
            arrays.insert(place, numbers[where])
        return arrays

    def setting_with(self, tensors: Sequence[Tensor]) -> Setting:
        if not self.setting.form:
            return self.setting
        return Setting(self.setting.engine, self.setting.form, tuple(tensors[len(self.places) :]))


@functools.lru_cache(maxsize=1024)
def call_of(text: str) -> Call:
    recipe, layout, form, options, engine = text.split("\n", 4)
    places, numbers, start = [], list[tuple[int, int | slice]](), 0
    for place, word in enumerate(layout.split()):
        if word == "tensor":
            places.append(place)
        else:
            end = start + (1 if word == "number" else int(word))
            numbers.append((place, start if word == "number" else slice(start, end)))
            start = end
    return Call(from_recipe(recipe), Setting(engine or None, form), options, tuple(places), tuple(numbers))
