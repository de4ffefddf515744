"""Clusters of points, and the ranges that keep some pairs of clusters. Labels and ranges are worked out on the host."""

from __future__ import annotations

from typing import Any

import numpy as np

from .library import Library


class Clusters:
    def __init__(self, library: Library, grid_starts_at_corner: bool) -> None:
        self._library = library
        # pykeops's grid starts at the corner of the points for torch, and at the origin for NumPy.
        self._grid_starts_at_corner = grid_starts_at_corner

    def _host(self, array: Any) -> Any:
        return np.asarray(self._library.to_numpy(array))

    def _labels(self, lab: Any) -> Any:
        labels = self._host(lab).reshape(-1)
        if labels.dtype.kind not in "iu":
            raise TypeError(f"`lab` has dtype {labels.dtype}, and must hold whole numbers")
        if (labels < 0).any():
            raise ValueError("`lab` has a negative label")
        return labels.astype(np.int64, copy=False)

    def grid_cluster(self, x: Any, size: Any) -> Any:
        """Labels the rows of x by their cells in a grid of this size. Cells that hold a point count from 0."""
        points, sizes = self._host(x), self._host(size)
        if points.ndim != 2:
            raise ValueError(f"`x` has shape {points.shape}, and needs (points, dimension)")
        if not (sizes > 0).all() or not np.isfinite(points).all():
            raise ValueError("`size` must be positive, and `x` must be finite")
        if points.dtype.kind == "f":
            sizes = sizes.astype(points.dtype)
        if self._grid_starts_at_corner and len(points):
            points = points - points.min(axis=0)
        cells = np.floor(points / sizes)
        order = np.lexsort(cells.T[::-1])
        cells, labels = cells[order], np.zeros(len(points), np.int32)
        labels[order[1:]] = np.cumsum((cells[1:] != cells[:-1]).any(axis=1))
        return self._library.from_numpy(labels, x)

    def sort_clusters(self, x: Any, lab: Any) -> tuple[Any, Any]:
        """Sorts the rows of x, or of each of a tuple or a list of arrays, and the labels, by label."""
        order = self._library.from_numpy(np.argsort(self._labels(lab), kind="stable"), lab)
        for array in x if isinstance(x, (tuple, list)) else [x]:
            if len(array) != len(order):
                raise ValueError(f"`x` has {len(array)} rows, and `lab` has {len(order)}")
        rows = type(x)(array[order] for array in x) if isinstance(x, (tuple, list)) else x[order]
        return rows, lab.reshape(-1)[order]

    def cluster_ranges(self, lab: Any, Nlab: Any = None) -> Any:
        """The start and the end of each cluster among the sorted points. `Nlab` is their sizes, if known."""
        counts = (np.bincount(self._labels(lab)) if Nlab is None else self._host(Nlab)).astype(np.int64)
        ends = np.cumsum(counts)
        return self._library.from_numpy(np.stack([ends - counts, ends], axis=1), lab)

    def _totals(self, values: Any, lab: Any) -> Any:
        labels = self._labels(lab)
        if len(values) != len(labels):
            raise ValueError(f"there are {len(values)} points or weights, and `lab` has {len(labels)}")
        return self._library.add_rows(values, labels, int(labels.max(initial=-1)) + 1)

    def cluster_centroids(self, x: Any, lab: Any, Nlab: Any = None, weights: Any = None, weights_c: Any = None) -> Any:
        """The weighted mean of each cluster. `Nlab` and `weights_c` are their sizes and weights, if known."""
        if weights is None:
            sums, totals = self._totals(x, lab), self._totals(x[:, 0] * 0 + 1, lab) if Nlab is None else Nlab
        else:
            sums = self._totals(x * weights.reshape(-1, 1), lab)
            totals = self._totals(weights.reshape(-1), lab) if weights_c is None else weights_c
        return sums / totals.reshape(-1, 1)

    def cluster_ranges_centroids(
        self, x: Any, lab: Any, weights: Any = None, min_weight: float = 1e-9
    ) -> tuple[Any, Any, Any]:
        """The range, the centroid and the total weight of each cluster. No point weighs less than `min_weight`."""
        weights = x[:, 0] * 0 + 1 if weights is None else weights.reshape(-1).clip(min_weight, None)
        totals = self._totals(weights, lab)
        return self.cluster_ranges(lab), self.cluster_centroids(x, lab, weights=weights, weights_c=totals), totals

    def from_matrix(self, ranges_i: Any, ranges_j: Any, keep: Any) -> tuple[Any, ...]:
        """The six arrays of `ranges=` that keep the pairs of clusters where the matrix `keep` is true."""
        mask, sides = self._host(keep).astype(bool, copy=False), (self._host(ranges_i), self._host(ranges_j))
        if mask.shape != (len(sides[0]), len(sides[1])):
            raise ValueError(
                f"`keep` has shape {mask.shape}, and there are {len(sides[0])} and {len(sides[1])} clusters"
            )

        def half(rows: Any, columns: Any) -> tuple[Any, Any]:
            kept = np.flatnonzero(rows)
            ends = np.searchsorted(kept, np.arange(1, len(rows) + 1) * len(columns))
            intervals = columns.take(kept % max(len(columns), 1), axis=0)
            return self._library.from_numpy(ends, ranges_i), self._library.from_numpy(intervals, ranges_i)

        return (ranges_i, *half(mask, sides[1]), ranges_j, *half(mask.T, sides[0]))

    @staticmethod
    def swap_axes(ranges: Any) -> Any:
        """The ranges of the transposed matrix."""
        return None if ranges is None else (*ranges[3:], *ranges[:3])
