"""All of a call but its routine and its arrays."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from ._engine import Engine
from ._native import PairList

Kept = tuple[Any, Any] | PairList | None
"""Ranges and blocks, or a list."""


class Setting:
    """Derivatives inherit it. The arrays that say which pairs are kept stay as given, for a tracer to follow."""

    def __init__(self, engine: Engine | str | None = None, form: str = "", kept: tuple[Any, ...] = ()) -> None:
        self.engine, self.kept = engine, kept
        self.form = form
        """What `kept` holds: "ranges", "blocks", both, "pairs", or "keops" with the axis and the terms a row needs."""
        self._pairs: Kept = None

    @property
    def pairs(self) -> Kept:
        if self._pairs is None and self.kept:
            words = self.form.split()
            arrays = [np.asarray(array.cpu() if hasattr(array, "cpu") else array) for array in self.kept]
            if words[0] == "pairs":
                self._pairs = PairList(*(_whole("pairs", array) for array in arrays))
            elif words[0] == "keops":
                rectangles = _rectangles(arrays[0], arrays[1], arrays[2], int(words[1]))
                if words[2] != "0":
                    check_terms(int(words[2]), _fewest_terms(rectangles, int(words[1])))
                self._pairs = rectangles, None
            else:
                rows = {name: _rows(name, array, WIDTHS[name]) for name, array in zip(words, arrays, strict=True)}
                self._pairs = rows.get("ranges"), rows.get("blocks")
        return self._pairs

    @property
    def list_shapes(self) -> list[tuple[int, ...]]:
        """Of a padded table, or of offsets and indices. With no list there are none."""
        return [tuple(array.shape) for array in self.kept] if self.form == "pairs" else []


DEFAULT = Setting()
WIDTHS = {"ranges": 4, "blocks": 2}


def check_terms(k: int, count: int) -> None:
    """Refuses to ask for more indices than there are points, since pykeops would pad them with 0, which is a point."""
    if count < k:
        raise ValueError(
            f"K is {k}, and there are only {count} points to choose from, so an index of 0 could be the "
            "first point or none: lower K, or use keopsc.Reduction, which pads with -1"
        )


def _whole(name: str, array: Any) -> Any:
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"`{name}` has dtype {array.dtype}, and must hold whole numbers")
    return array.astype(np.int64, copy=False)


def _rows(name: str, array: Any, width: int) -> Any:
    return _whole(name, array) if array.size else np.empty((0, width), np.int64)


def _fewest_terms(rectangles: Any, axis: int) -> int:
    """The fewest pairs that ranges leave to a row that has any."""
    rows, columns = (rectangles[:, :2], rectangles[:, 2:]) if axis else (rectangles[:, 2:], rectangles[:, :2])
    edges, places = np.unique(rows.ravel(), return_inverse=True)
    counts = np.bincount(places, (np.diff(columns) * [1, -1]).ravel(), len(edges)).cumsum()
    return int(counts.min(initial=sys.maxsize, where=counts > 0))


def _rectangles(bands: Any, ends: Any, intervals: Any, axis: int) -> Any:
    """Three of KeOps's six arrays as rows (i0, i1, j0, j1). The half for one axis serves the gradients too."""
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
