"""A reduction over points that stay the same."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from . import _native, _routine
from ._engine import Engine, resolve
from ._inputs import adopted_by_name, is_table
from ._libraries import first_foreign, library_of
from ._pairs import Pairs, in_library_of
from ._routine import Routine


class Search:
    """A reduction over points that stay the same, made by `Reduction.search`. Call it with the other variables.

    It keeps the tree that its first call makes, so a few more queries cost what their neighbours do. It can be shared
    by threads. It records no gradients: for those, give its indices to a reduction as `pairs`.
    """

    def __init__(
        self, recipe: str, roles: Mapping[str, str], fixed: Mapping[str, Any], engine: Engine | str | None
    ) -> None:
        self._unbound, self._roles, self._routines = (
            _routine.from_recipe(recipe),
            roles,
            dict[tuple[str, ...], Routine](),
        )
        if missing := [name for name, role in roles.items() if role == "j" and name not in fixed]:
            raise ValueError(f"`{missing[0]}` is a variable of j, so it must be given when the search is made")
        routine, arrays = self._bind(fixed)
        self._native = _native.Search(resolve(engine, _routine.gpu_of(arrays)), routine.native, arrays)
        is_single = any(str(getattr(array, "dtype", "")).endswith(("float16", "float32")) for array in arrays)
        self._beside = np.empty(0, np.float32 if is_single else float)

    def _bind(self, arrays: Mapping[str, Any], *beside: Any) -> tuple[Routine, Sequence[Any]]:
        names = tuple(arrays)
        if names not in self._routines:
            self._routines[names] = self._unbound.bind([(name, self._roles.get(name, "param")) for name in names])
        routine, values = self._routines[names], [library_of([array]).detached(array) for array in arrays.values()]
        if any(type(value) is not np.ndarray and is_table(value) for value in values):
            values = adopted_by_name([*names, ""][: len(names) + len(beside)], [*values, *beside])[: len(names)]
        return routine, values

    def __call__(self, mapping: Mapping[str, Any] | None = None, /, **arrays: Any) -> Any:
        """Gives what the reduction itself would."""
        arrays = arrays if mapping is None else {**mapping, **arrays}
        routine, values = self._bind(arrays, self._beside)
        outputs = self._native.run(routine.native, values)
        if library_of(list(arrays.values())) is not _routine:
            outputs = [in_library_of(first_foreign(arrays.values()), output) for output in outputs]
        return Pairs(*outputs) if routine.lists_pairs else outputs[0] if len(outputs) == 1 else tuple(outputs)
