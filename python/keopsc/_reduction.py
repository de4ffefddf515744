"""Reductions from formula strings."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from . import _native, _routine, _system
from ._engine import Costs, Engine, resolve
from ._inputs import adopted
from ._libraries import first_foreign, library_of
from ._pairs import Pairs, arrays_of, in_library_of
from ._routine import Routine
from ._search import Search
from ._setting import DEFAULT, Setting
from ._tracing import constant, is_compiling, shape_of

Names = str | Iterable[str]
_SIGNATURES = 64


def _split(names: Names) -> list[str]:
    return names.replace(",", " ").split() if isinstance(names, str) else list(names)


def _setting(engine: Engine | str | None, ranges: Any, blocks: Any, pairs: Any = None) -> Setting:
    if pairs is not None:
        if ranges is not None or blocks is not None:
            raise ValueError("`pairs` cannot go with `ranges` or `blocks`")
        return Setting(engine, "pairs", arrays_of(pairs))
    if ranges is None and blocks is None:
        return DEFAULT if engine is None else Setting(engine)
    if ranges is not None and blocks is not None:
        return Setting(engine, "ranges blocks", (ranges, blocks))
    return Setting(engine, "ranges", (ranges,)) if blocks is None else Setting(engine, "blocks", (blocks,))


def _check_is_parameter(name: str, shape: _routine.Shape, roles: Mapping[str, str], arrays: Mapping[str, Any]) -> None:
    """Refuses an array that was given no role, and has as many rows as there are points."""
    rows = shape[-min(len(shape), 2)]
    shapes = [
        (role, shape_of(arrays[other]) if hasattr(arrays[other], "shape") else np.shape(arrays[other]))
        for other, role in roles.items()
        if role != "param"
    ]
    # Its rows are explained by the points' own batch, or its components by their dimension.
    axis = {"i": -3, "j": -3, "ij": -4} if len(shape) > 1 else {"i": -1, "j": -1, "ij": -1}
    if rows == 1 or any(len(own) >= max(2, -axis[role]) and own[axis[role]] == rows for role, own in shapes):
        return
    indices = sorted({role for role, own in shapes if role != "ij" and own and own[-min(len(own), 2)] == rows})
    if indices:
        dim = shape[-1]
        other = f"a batch of {rows} parameters" if len(shape) > 1 else f"one parameter of dimension {dim}"
        raise ValueError(
            f"`{name}` has shape {shape} and no role, so it could have a row for each {' or '.join(indices)}, or be "
            f'{other}: list it in `{"=` or `".join(indices)}=` for the first, or give the alias "{name}=Pm({dim})"'
        )


@constant
def _declared_roles(aliases: tuple[str, ...], formula: str, weight: str | None) -> tuple[tuple[str, str], ...]:
    return tuple((name, role) for name, role, _ in _routine.declarations(aliases, formula, weight).values())


@constant
def _tables(recipe: str) -> tuple[str, ...]:
    """The names that `Lookup` reads, which can only be parameters."""
    return tuple(re.findall(r"Lookup\(\s*(\w+)\s*,", recipe))


@constant
def _joined(first: str, second: str) -> Routine:
    return _routine.from_recipe(first).join(_routine.from_recipe(second))


@constant
def _bound(
    recipe: str, roles: tuple[tuple[str, str], ...], derivations: tuple[Any, ...], given: tuple[str, ...]
) -> Routine:
    """The routine for a call with these names."""
    seeds, role_of = [seed for _, _, seeds in derivations for seed in seeds], dict(roles)
    names = sorted(set(given).union(role_of).difference(seeds))
    routine = _routine.from_recipe(recipe).bind([(name, role_of.get(name, "param")) for name in names])
    for is_reverse, by, new in derivations:
        for name in set(by).difference(names):
            raise ValueError(f"cannot differentiate by `{name}`, which is not a variable")
        routine = routine.derive(is_reverse, tuple(map(names.index, by)), new)
        names += new
    return routine


def _list_pairs(routine: Routine, setting: Setting, arrays: Sequence[Any], out: Any) -> Pairs:
    if out is not None:
        raise ValueError("the length of the list that `ArgWhere` gives is known only after a run, so it takes no `out`")
    like, arrays = first_foreign(arrays), [library_of([array]).detached(array) for array in arrays]
    lists = routine.native.pair_lists(resolve(setting.engine, _routine.gpu_of(arrays)), arrays, setting.pairs)
    return Pairs(*(in_library_of(like, own) for own in lists))


class Reduction:
    """A formula F(i, j), and what is made of its terms. Call it with an array for each variable.

    It remembers what it has compiled, so keep it between calls. It can be pickled, and shared by threads.
    `a & b` computes two reductions in one pass, and gives the outputs of both.

    Args:
        formula: As in "Exp(-SqDist(x,y)/l)*b".
        reduce: "Sum", "LogSumExp", "ArgKMin", "ArgWhere", "None" for the terms themselves, and so on.
        i, j, ij: The variables that have a vector for each i, for each j, and for each pair, as "y b" or as a list.
            All others are parameters, but one with a row for each point needs an alias to say so.
        aliases: KeOps declarations such as "x=Vi(3)", which give roles too, and check dimensions.
        over: The index that is reduced, or "ij" for both.
        k: The number of terms that the `KMin` and `KMax` families keep.
        weight: The second formula of `LogSumExp` or `SumSoftMaxWeight`.
        sum_scheme: "block", "kahan" or "f64".
        tolerance: Lets a run skip terms that add up to at most this share of Σ|F|.
        prune: Whether to look for pairs to skip. The default is to decide for each run.
        accuracy: Lets a run interpolate far pairs, to this relative error. That takes linear time in up to 4 axes.
        precision: "exact", or "tf32" or "bf16" for fewer bits in wide float32 products on a GPU.
        exclude_self: Leaves out the pairs with i = j.
    """

    def __init__(
        self,
        formula: str,
        reduce: str = "Sum",
        *,
        i: Names = (),
        j: Names = (),
        ij: Names = (),
        aliases: Iterable[str] = (),
        over: str = "j",
        k: int | None = None,
        weight: str | None = None,
        sum_scheme: str = "block",
        tolerance: float = 0.0,
        prune: bool | None = None,
        accuracy: float | None = None,
        precision: str = "exact",
        exclude_self: bool = False,
    ) -> None:
        aliases = (aliases,) if isinstance(aliases, str) else tuple(aliases)
        numerics = sum_scheme, tolerance, prune, accuracy, precision
        self._clauses = [(formula, reduce, k, weight, over, aliases, *numerics, exclude_self)]
        self._derivations: list[tuple[bool, list[str], list[str]]] = []
        self._roles: dict[str, str] = {}
        self._start()
        self._add_roles(_declared_roles(aliases, formula, weight))
        for role, names in (("i", i), ("j", j), ("ij", ij)):
            self._add_roles([(name, role) for name in _split(names)])

    def _start(self) -> None:
        first, *others = [_routine.parse(*clause[:5], tuple(clause[5]), *clause[6:]) for clause in self._clauses]
        for other in others:
            first = _joined(first.recipe, other.recipe)
        self._recipe = first.recipe
        self._bound: dict[tuple[str, ...], tuple[Routine, list[str], list[int]]] = {}

    def _add_roles(self, roles: Iterable[tuple[str, str]]) -> None:
        for name, role in roles:
            if self._roles.get(name, role) != role:
                raise ValueError(f"`{name}` has two roles, {self._roles[name]} and {role}")
            self._roles[name] = role

    def __getstate__(self) -> dict[str, Any]:
        return {"_clauses": self._clauses, "_derivations": self._derivations, "_roles": dict(self._roles)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._start()

    def _with(self, **changes: Any) -> Reduction:
        changed = object.__new__(type(self))
        changed.__setstate__(self.__getstate__() | changes)
        return changed

    def __repr__(self) -> str:
        text = " & ".join(f"Reduction({clause[0]!r}, {clause[1]!r})" for clause in self._clauses)
        for is_reverse, by, seeds in self._derivations:
            text += f".gradient({by}, {seeds})" if is_reverse else f".directional({dict(zip(by, seeds, strict=True))})"
        return text

    def __and__(self, other: Reduction) -> Reduction:
        if not isinstance(other, Reduction):
            return NotImplemented
        if self._derivations or other._derivations:
            raise ValueError("a derivative cannot be joined to another reduction: join them, then differentiate")
        joined = self._with(_clauses=self._clauses + other._clauses)
        joined._add_roles(other._roles.items())
        return joined

    def gradient(self, by: Names, cotangent: Names) -> Reduction:
        """The reduction whose outputs are the gradients by these variables, all from one fused backward pass.

        `cotangent` names a new variable for each output of values, in that output's shape.
        """
        return self._with(_derivations=[*self._derivations, (True, _split(by), _split(cotangent))])

    def directional(self, tangents: Mapping[str, str]) -> Reduction:
        """The reduction whose outputs are the derivatives of the values. Each variable maps to its tangent's name."""
        return self._with(_derivations=[*self._derivations, (False, list(tangents), list(tangents.values()))])

    def _routine(self, given: tuple[str, ...]) -> Routine:
        derivations = [(is_reverse, tuple(by), tuple(seeds)) for is_reverse, by, seeds in self._derivations]
        return _bound(self._recipe, tuple(self._roles.items()), tuple(derivations), given)

    def _signed(self, given: tuple[str, ...]) -> tuple[Routine, list[str], list[int]]:
        """The routine, its names in order, and the places of the parameters that were given no role."""
        routine = self._routine(given)
        variables = list(enumerate(routine.variables))
        stated = (*self._roles, *_tables(self._recipe))
        places = [place for place, own in variables if own.role == "param" and own.name not in stated]
        return routine, [own.name for _, own in variables], places

    def _bind(self, mapping: Mapping[str, Any] | None, arrays: dict[str, Any]) -> tuple[Routine, Sequence[Any]]:
        if mapping is not None:
            if not isinstance(mapping, Mapping):
                raise TypeError("give the arrays by name, as in `reduction(x=x, y=y)`")
            arrays = {**mapping, **arrays}
        signature = tuple(arrays)
        bound = self._signed(signature) if is_compiling() else self._bound.get(signature)
        if bound is None:
            if len(self._bound) >= _SIGNATURES:
                self._bound.clear()
            bound = self._bound[signature] = self._signed(signature)
        routine, names, without_role = bound
        try:
            ordered = adopted(routine, [arrays[name] for name in names])
        except KeyError as missing:
            raise ValueError(f"missing variable `{missing.args[0]}`") from None
        for place in without_role:
            if type(ordered[place]) is not float and getattr(ordered[place], "ndim", 0) > 0:
                _check_is_parameter(names[place], shape_of(ordered[place]), self._roles, arrays)
        return routine, ordered

    def __call__(
        self,
        mapping: Mapping[str, Any] | None = None,
        /,
        *,
        ranges: Any = None,
        blocks: Any = None,
        pairs: Any = None,
        out: Any = None,
        engine: Engine | str | None = None,
        **arrays: Any,
    ) -> Any:
        """Gives the output, or a tuple of several, in the arrays' own library. torch and JAX differentiate it.

        Args:
            mapping: Arrays by name, for names that cannot be keywords.
            ranges: Keeps only the pairs in these disjoint rectangles, whose rows are (i0, i1, j0, j1).
            blocks: Keeps only diagonal blocks of these sizes, whose rows are (rows, columns).
            pairs: Keeps only the listed pairs: an (N, K) array with -1 for none, `(offsets, indices)`, or a sparse
                matrix of SciPy's. An `ij` variable then has a row for each pair.
            out: An array to write into, or one for each output.
            engine: An engine, or the name of a device.
        """
        routine, ordered = self._bind(mapping, arrays)
        setting = _setting(engine, ranges, blocks, pairs)
        if routine.lists_pairs:
            return _list_pairs(routine, setting, ordered, out)
        outputs = library_of(ordered).run(routine, setting, ordered, _routine.destinations(out))
        return outputs[0] if len(outputs) == 1 else outputs

    def search(
        self, mapping: Mapping[str, Any] | None = None, /, *, engine: Engine | str | None = None, **arrays: Any
    ) -> Search:
        """Copies the arrays that stay the same from query to query: every variable of j, and any parameters."""
        if self._derivations:
            raise ValueError("a derivative keeps no tree: search with the reduction itself")
        return Search(self._recipe, self._roles, {**(mapping or {}), **arrays}, engine)

    def solve(
        self,
        unknown: str,
        mapping: Mapping[str, Any] | None = None,
        /,
        *,
        alpha: Any = 0.0,
        eps: float | None = None,
        ranges: Any = None,
        blocks: Any = None,
        engine: Engine | str | None = None,
        **arrays: Any,
    ) -> Any:
        """Solves (alpha + K)·a = b, where K·a is this sum, and K is symmetric. torch and JAX differentiate a.

        Args:
            unknown: The variable in which the formula is linear. Its array is b, of shape (..., points, dimension).
            eps: The true relative residual to reach, or else it raises `LinAlgError`. The default solves to 1e-6, and
                accepts up to 1e-3 where rounding leaves that.
        """
        routine, ordered = self._bind(mapping, arrays)
        places = [place for place, variable in enumerate(routine.variables) if variable.name == unknown]
        if routine.source is None or not places:
            raise ValueError(f"only a plain sum can be solved, for one of its variables; `{unknown}` is not such")
        system, library = (
            _system.System(routine, _setting(engine, ranges, blocks), places[0], eps),
            library_of([*ordered, alpha]),
        )
        return (_system.solve_in_numpy if library is _routine else library.solve)(system, ordered, alpha)

    def plan(
        self,
        mapping: Mapping[str, Any] | None = None,
        /,
        *,
        ranges: Any = None,
        blocks: Any = None,
        pairs: Any = None,
        engine: Engine | str | None = None,
        **arrays: Any,
    ) -> Plan:
        """Checks the arrays, compiles, and sizes the work. No working memory is allocated yet."""
        routine, ordered = self._bind(mapping, arrays)
        setting = _setting(engine, ranges, blocks, pairs)
        if routine.lists_pairs:
            raise ValueError("the memory of `ArgWhere` is known only once it has counted, so it has no plan")
        ordered = [array.detach() if getattr(array, "requires_grad", False) else array for array in ordered]
        native = routine.native.plan(resolve(engine, _routine.gpu_of(ordered)), ordered, setting.pairs)
        return Plan(self, routine, setting, native)

    def precompile(self, target: str, dtype: Any = "float32", *, engine: Engine | str | None = "cpu") -> int:
        """Fills the cache for a target such as "sm_90" or "x86-64-v3", and gives the number of kernels compiled.

        It sees no arrays, so every variable needs an alias.
        """
        name = np.dtype(dtype).name
        if name not in ("float32", "float64"):
            raise TypeError(f"`dtype` must be float32 or float64, not {name}")
        return self._routine(()).native.precompile(resolve(engine), target, name == "float32")


class Plan:
    """A reduction, compiled and sized by `Reduction.plan`. It runs on any arrays of the shapes that it was made for."""

    def __init__(self, reduction: Reduction, routine: Routine, setting: Setting, native: _native.Plan) -> None:
        self._reduction, self._routine, self._setting, self._native = reduction, routine, setting, native

    @property
    def memory(self) -> int:
        """The most working memory that a run takes in any one place, in bytes."""
        return self.costs.planned_bytes

    @property
    def costs(self) -> Costs:
        """What planning and the latest run have cost."""
        return Costs(**self._native.costs())

    def explain(self) -> str:
        """Describes the plan for a person."""
        return self._native.explain()

    def __call__(self, mapping: Mapping[str, Any] | None = None, /, *, out: Any = None, **arrays: Any) -> Any:
        """Runs in the plan's own workspace. It records no gradients: plan `Reduction.gradient` for those."""
        routine, ordered = self._reduction._bind(mapping, arrays)
        if routine.recipe != self._routine.recipe:
            raise ValueError(f"the plan is for {', '.join(variable.name for variable in self._routine.variables)}")
        library, out = library_of(ordered), _routine.destinations(out)
        if library is _routine:
            outputs = self._native.run(ordered, self._setting.pairs, out)
        else:
            outputs = library.run_plan(self._native, routine, self._setting, ordered, out)
        return outputs[0] if len(outputs) == 1 else outputs
