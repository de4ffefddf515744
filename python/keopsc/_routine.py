"""A reduction as a function of arrays in a fixed order, with its derivatives. Every front end is built on it."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from . import _native
from ._engine import resolve, whole_number
from ._setting import Setting
from ._tracing import constant

Shape = tuple[int, ...]

ROLES = ("i", "j", "param", "ij")
"""In the order of KeOps's categories."""
OWN_AXES = {"i": 2, "j": 2, "param": 1, "ij": 3}
"""The axes of a variable that are not batch axes."""
PLAIN = (int, float, list, tuple, np.generic)
"""Values that have no batch axes, and take the precision of the arrays."""

_DECLARATION = re.compile(r"(?:\b(\w+)\s*=\s*)?\b(Vi|Vj|Pm|Vij|Var)\s*\(([\d\s,]*)\)")
_KINDS = ("Vi", "Vj", "Pm", "Vij")
_GPU_DEVICE_TYPES = (2, 13)


class Variable(NamedTuple):
    name: str
    role: str
    """One of `ROLES`, or "seed" for a tangent or a cotangent."""
    like: int | None
    """The place of the variable whose shape it has. That is None for the cotangent of a reduction's own output."""


class Declared(NamedTuple):
    name: str
    role: str
    dim: int


def usual_axes(role: str, is_listed: bool) -> int:
    return OWN_AXES["i" if is_listed and role == "ij" else role]


def batch_of_list(lists: Sequence[Shape]) -> Shape:
    """Given the shapes of its arrays."""
    return lists[0][: len(lists) - 3] if lists else ()


def declarations(aliases: Sequence[str], *formulas: str | None) -> dict[int, Declared]:
    """The variables of aliases and formulas that the compiler has accepted, by position."""
    found: dict[int, Declared] = {}
    in_formulas = re.sub("#.*", "", "\n".join(formula or "" for formula in formulas))
    for place, text in enumerate([*aliases, in_formulas]):
        for name, kind, arguments in _DECLARATION.findall(text):
            numbers = [int(number) for number in arguments.replace(",", " ").split()]
            role = ROLES[numbers.pop() if kind == "Var" else _KINDS.index(kind)]
            position = numbers[0] if len(numbers) == 2 else place
            name = name if name and place < len(aliases) else str(position)
            found.setdefault(position, Declared(name, role, numbers[-1]))
    return dict(sorted(found.items()))


def with_names(formula: str, aliases: Sequence[str], spell: Callable[[str], str]) -> str:
    """The formula with no comments, and with a name in place of each variable that it declares."""
    known = declarations(aliases, formula)

    def name(match: re.Match[str]) -> str:
        [position] = declarations([], match[0])
        return (f"{match[1]}=" if match[1] else "") + spell(known[position].name)

    return _DECLARATION.sub(name, re.sub("#.*", "", formula))


@dataclass(frozen=True, eq=False, repr=False)
class Routine:
    native: _native.Routine
    recipe: str
    """The steps that make it, as JSON. Saved programs of torch and JAX hold it, so each step keeps its meaning."""
    are_indices: tuple[bool, ...]
    output_likes: tuple[int | None, ...]
    """As `Variable.like`, for each output."""
    variables: tuple[Variable, ...] = ()
    differentiated: tuple[int, ...] = ()
    """The places of the variables by which this is a derivative, at any order."""
    origin: tuple[Routine, bool, tuple[int, ...]] | None = None
    """For a derivative: of what, whether in reverse mode, and by which variables."""
    dims: Mapping[str, int] = field(default_factory=dict)
    """Of the variables that have an alias."""
    source: tuple[str, str, tuple[str, ...]] | None = None
    """For a plain sum: its formula, the index that it reduces, and its aliases."""
    lists_pairs: bool = False
    """Whether it is "ArgWhere", whose outputs have no shapes before a run."""
    whole: Routine | None = None
    """For one of `halves`: the routine that it stands for. It has further outputs, or further variables."""
    _derivatives: dict[tuple[bool, tuple[int, ...]], Routine] = field(default_factory=dict, init=False)
    _halves: dict[tuple[int, ...], tuple[Routine, Routine] | None] = field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return f"Routine({', '.join(variable.name for variable in self.variables)})"

    def _then(self, *step: Any) -> str:
        return f"{self.recipe[:-1]}, {json.dumps(step)}]"

    def bind(self, variables: Sequence[tuple[str, str]]) -> Routine:
        """Sets the names and the roles of its arrays, in order."""
        bound = tuple(Variable(name, role, place) for place, (name, role) in enumerate(variables))
        native = self.native.bind([(name, role) for name, role in variables])
        return replace(self, native=native, recipe=self._then("bind", variables), variables=bound)

    def join(self, other: Routine) -> Routine:
        native, are_indices = self.native.join(other.native), self.are_indices + other.are_indices
        recipe, dims = self._then("join", json.loads(other.recipe)), {**self.dims, **other.dims}
        return Routine(native, recipe, are_indices, (None,) * len(are_indices), dims=dims)

    def gradient(self, by: tuple[int, ...]) -> Routine:
        """It takes the same arrays and a cotangent for each output of values, and gives one gradient for each place."""
        return self._derivatives.get((True, by)) or self._derivatives.setdefault((True, by), self.derive(True, by))

    def directional(self, by: tuple[int, ...]) -> Routine:
        """It takes the same arrays and a tangent for each place, and gives the derivative of each output of values."""
        return self._derivatives.get((False, by)) or self._derivatives.setdefault((False, by), self.derive(False, by))

    def halves(self, by: tuple[int, ...]) -> tuple[Routine, Routine] | None:
        """For a log-sum: itself with further outputs, and a gradient that takes those after the cotangent."""
        if by not in self._halves:
            cotangent = f"cotangent {len(self.variables)}"
            found = self.native.halves([self.variables[place].name for place in by], cotangent)
            self._halves[by] = None
            if found is not None:
                forward, backward, saved = found
                gradient = self.derive(True, by, [cotangent])
                seeds = tuple(Variable(name, "seed", None) for name in saved)
                first = replace(self, are_indices=(False,) * 3, output_likes=(None,) * 3)
                second = replace(gradient, variables=gradient.variables + seeds)
                self._halves[by] = (
                    replace(first, native=forward, recipe=self._then("half", by, 0), whole=self),
                    replace(second, native=backward, recipe=self._then("half", by, 1), whole=gradient),
                )
        return self._halves[by]

    def derive(self, is_reverse: bool, by: tuple[int, ...], seeds: Sequence[str] | None = None) -> Routine:
        of_values = [like for like, is_index in zip(self.output_likes, self.are_indices, strict=True) if not is_index]
        of_values = of_values or list(self.output_likes)
        of_variables = [self.variables[place].like for place in by]
        inputs, outputs = (of_values, of_variables) if is_reverse else (of_variables, of_values)
        if seeds is None:
            kind = "cotangent" if is_reverse else "tangent"
            seeds = [f"{kind} {len(self.variables) + number}" for number in range(len(inputs))]
        elif len(seeds) != len(inputs):
            raise ValueError(f"there are {len(inputs)} outputs of values, and {len(seeds)} cotangents")
        names = [self.variables[place].name for place in by]
        return Routine(
            (self.native.gradient if is_reverse else self.native.directional)(names, seeds),
            self._then("derive", is_reverse, by, seeds),
            (False,) * len(outputs),
            tuple(outputs),
            self.variables + tuple(Variable(name, "seed", like) for name, like in zip(seeds, inputs, strict=True)),
            self.differentiated + by,
            (self, is_reverse, by),
            self.dims,
        )

    @functools.cached_property
    def settled(self) -> Routine:
        """The routine for stacked arrays, whose first axis is a batch whatever else it could be."""
        origin = None if self.origin is None else (self.origin[0].settled, *self.origin[1:])
        return replace(
            self,
            native=self.native.settled(),
            recipe=self._then("settle"),
            origin=origin,
            whole=self.whole and self.whole.settled,
        )

    def own_axes(self, place: int, shape: Shape, is_listed: bool = False) -> int:
        """A declared matrix may have two axes of components."""
        name, role, _ = self.variables[place]
        own = usual_axes(role, is_listed)
        return own + (len(shape) > own and shape[-1] != self.dims.get(name, shape[-1]))

    def stack(
        self, arrays: Sequence[Any], size: int, expand: Callable[[Any, Shape], Any], lists: Sequence[Shape] = ()
    ) -> Stacked:
        """Makes one call of `size` calls, for a `vmap`. Each array has a first axis of that length, or of 1."""
        is_listed, of_list = len(lists) > 0, len(batch_of_list(lists))
        own = [() if isinstance(array, PLAIN) else tuple(array.shape[1:]) for array in arrays]
        given = {
            place: own[place] if len(own[place]) >= usual_axes(role, is_listed) else (*own[place], 1)
            for place, (_, role, _) in enumerate(self.variables)
            if role != "seed"
        }
        # An array of listed pairs has none of the list's own batch axes.
        ranks = {
            place: len(shape) - self.own_axes(place, shape, is_listed) + of_list * (self.variables[place].role == "ij")
            for place, shape in given.items()
        }
        rank = max(of_list, *ranks.values())
        stacked = []
        for place, (array, (_, role, like)) in enumerate(zip(arrays, self.variables, strict=True)):
            if not isinstance(array, PLAIN):
                shape = own[place] if like is None else (1,) * (rank - ranks[like]) + given[like]
                array = array.reshape((array.shape[0], *shape))
                # A gradient has the shape of its variable, and each call needs its own.
                if role == "seed" or place in self.differentiated:
                    array = expand(array, (size, *shape))
            stacked.append(array)
        return Stacked(stacked, [None if like is None else (size, *own[like]) for like in self.output_likes])


@constant
def parse(
    formula: str,
    reduce: str,
    k: int | None,
    weight: str | None,
    over: str,
    aliases: tuple[str, ...],
    sum_scheme: str,
    tolerance: float,
    prune: bool | None,
    accuracy: float | None,
    precision: str = "exact",
    excludes_self: bool = False,
) -> Routine:
    k = None if k is None else whole_number("K", k)
    native = _native.Routine(formula, reduce, k, weight, over, aliases, (sum_scheme, precision))
    native = native.tune(tolerance, prune, accuracy or 0.0)
    native = native.excluding_self() if excludes_self else native
    numerics = sum_scheme, float(tolerance), None if prune is None else bool(prune), float(accuracy or 0), precision
    recipe = json.dumps([["parse", formula, reduce, k, weight, over, aliases, *numerics, bool(excludes_self)]])
    name = reduce.lower()
    are_indices = (False, True) if "_arg" in name else (name.startswith("arg"),)
    dims = {variable.name: variable.dim for variable in declarations(aliases, formula, weight).values()}
    source = (formula, over, aliases) if name == "sum" and len(over) == 1 and not excludes_self else None
    return Routine(
        native,
        recipe,
        are_indices,
        (None,) * len(are_indices),
        dims=dims,
        source=source,
        lists_pairs=name == "argwhere",
    )


@constant
def from_recipe(recipe: str) -> Routine:
    *earlier, step = json.loads(recipe)
    if step[0] == "parse":
        return parse(*(tuple(value) if isinstance(value, list) else value for value in step[1:]))
    routine = from_recipe(json.dumps(earlier))
    match step:
        case ["bind", variables]:
            return routine.bind(variables)
        case ["join", other]:
            return routine.join(from_recipe(json.dumps(other)))
        case ["derive", is_reverse, by, seeds]:
            return routine.derive(is_reverse, tuple(by), seeds)
        case ["half", by, number] if halves := routine.halves(tuple(by)):
            return halves[number]
        case ["settle"]:
            return routine.settled
    raise ValueError(f"the program has a step, {step[0]!r}, that only a later release of keopsc knows")


class Stacked(NamedTuple):
    arrays: list[Any]
    shapes: list[Shape | None]

    def restore(self, outputs: Sequence[Any]) -> tuple[Any, ...]:
        """Takes out the axes that gradients got from their variables' padding."""
        pairs = zip(outputs, self.shapes, strict=True)
        return tuple(output if shape is None else output.reshape(shape) for output, shape in pairs)


def gpu_of(arrays: Sequence[Any]) -> int | None:
    """The GPU of the first array that is on one."""
    for array in arrays:
        if type(array) is np.ndarray or type(array) is float:
            continue
        if hasattr(array, "__dlpack_device__"):
            device_type, ordinal = array.__dlpack_device__()
            if device_type in _GPU_DEVICE_TYPES:
                return int(ordinal)
        elif (ordinal := _native.gpu_holding(array)) is not None:
            return ordinal
    return None


def run(routine: Routine, setting: Setting, arrays: Sequence[Any], out: Sequence[Any] | None = None) -> tuple[Any, ...]:
    """Runs on NumPy's arrays, or on any with DLPack or CUDA's array interface."""
    return routine.native.run(resolve(setting.engine, gpu_of(arrays)), arrays, setting.pairs, out)


def detached(array: Any) -> Any:
    """An array whose values can be read now."""
    return array


def destinations(out: Any) -> Sequence[Any] | None:
    return out if out is None or isinstance(out, (tuple, list)) else (out,)
