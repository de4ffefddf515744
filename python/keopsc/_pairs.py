"""Lists of pairs, and the forms in which other libraries hold them."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np


def on_host(array: Any) -> Any:
    return np.asarray(array.detach().cpu() if hasattr(array, "detach") else array)


def in_library_of(like: Any, array: Any) -> Any:
    """A NumPy array as one of the library, and on the device, of another."""
    if "torch" in sys.modules and isinstance(like, sys.modules["torch"].Tensor):
        return sys.modules["torch"].from_numpy(array).to(like.device)
    if "jax" in sys.modules and isinstance(like, sys.modules["jax"].Array):
        return sys.modules["jax"].numpy.asarray(array)
    return array


def _is_array(value: Any) -> bool:
    """torch 2.4 cannot compile `hasattr` of a tensor."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor) or hasattr(value, "shape")


def arrays_of(pairs: Any) -> tuple[Any, ...]:
    """A padded table, or offsets and indices."""
    sparse = sys.modules.get("scipy.sparse")
    if sparse is not None and isinstance(pairs, (sparse.spmatrix, getattr(sparse, "sparray", sparse.spmatrix))):
        pairs = pairs.tocsr()
        return pairs.indptr, pairs.indices
    is_two = isinstance(pairs, (tuple, list)) and len(pairs) == 2 and (isinstance(pairs, tuple) or _is_array(pairs[0]))
    return tuple(own if _is_array(own) else np.asarray(own) for own in (pairs if is_two else [pairs]))


class Pairs(NamedTuple):
    """Pairs (i, j) as compressed rows, as "ArgWhere" gives them and `pairs=` takes them.

    Row i has `indices[offsets[i]:offsets[i + 1]]`. In a batch, `offsets` has the batch axes first.
    """

    offsets: Any
    indices: Any

    @classmethod
    def from_table(cls, table: Any) -> Pairs:
        """From an (N, K) array with -1 for none, as "ArgKMin" gives."""
        values = on_host(table)
        if values.ndim != 2:
            raise ValueError(f"a table of pairs has shape (N, K), not {values.shape}")
        offsets = np.concatenate([[0], (values != -1).sum(1).cumsum()]).astype(np.int64)
        return cls(in_library_of(table, offsets), in_library_of(table, values[values != -1]))

    @classmethod
    def from_edge_index(cls, edge_index: Any, rows: int) -> tuple[Pairs, Any]:
        """From PyTorch Geometric's sources j and targets i. `edge_attr[order]` then has a row for each pair.

        Returns:
            The pairs, and `order`.
        """
        edges = on_host(edge_index)
        if edges.ndim != 2 or len(edges) != 2 or edges.dtype.kind not in "iu":
            raise ValueError(f"`edge_index` must be two rows of whole numbers, not {edges.shape} of {edges.dtype}")
        sources, targets = edges.astype(np.int64)
        for edge in np.flatnonzero((targets < 0) | (targets >= rows))[:1]:
            raise ValueError(f"edge {edge} has the target {targets[edge]}, which is out of range for {rows} rows")
        order = np.argsort(targets, kind="stable")
        offsets = np.concatenate([[0], np.bincount(targets, minlength=rows).cumsum()]).astype(np.int64)
        offsets, indices, order = (in_library_of(edge_index, own) for own in (offsets, sources[order], order))
        return cls(offsets, indices), order

    def _flat(self, columns: int | None) -> tuple[Any, Any, tuple[int, int]]:
        """The offsets, the indices and the shape of one graph, in which those of a batch are diagonal blocks."""
        offsets, indices = on_host(self.offsets), on_host(self.indices)
        offsets = offsets.reshape(-1, offsets.shape[-1])
        count, rows = len(offsets), offsets.shape[1] - 1
        columns = max(rows, int(indices.max(initial=-1)) + 1) if columns is None else columns
        if count != 1:
            indices = indices + np.repeat(np.arange(count) * columns, offsets[:, -1] - offsets[:, 0])
        return np.append(offsets[:, :-1], len(indices)), indices, (count * rows, count * columns)

    def to_scipy(self, values: Any = None, columns: int | None = None) -> Any:
        """A `scipy.sparse.csr_array`. The lists of a batch become its diagonal blocks.

        Args:
            values: One for each pair, as the reduction "None" gives. The default is ones.
            columns: M. The default is N, or as many more as the indices need.
        """
        from scipy.sparse import csr_array

        offsets, indices, shape = self._flat(columns)
        values = np.ones(len(indices)) if values is None else on_host(values)
        if values.size != len(indices):
            raise ValueError(f"there are {len(indices)} pairs, and `values` has shape {values.shape}")
        return csr_array((values.ravel(), indices, offsets), shape=shape, copy=True)

    def edge_index(self, columns: int | None = None) -> Any:
        """PyTorch Geometric's (2, E) array, with the sources j above the targets i. A batch becomes one graph.

        Args:
            columns: As in `to_scipy`.
        """
        offsets, indices, (rows, _) = self._flat(columns)
        return in_library_of(self.indices, np.stack([indices, np.repeat(np.arange(rows), np.diff(offsets))]))
