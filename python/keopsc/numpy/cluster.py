"""The interface of `pykeops.numpy.cluster`: clusters of points, and block-sparse ranges."""

from .._keops.cluster import Clusters
from . import _library

_clusters = Clusters(_library, grid_starts_at_corner=False)

grid_cluster = _clusters.grid_cluster
sort_clusters = _clusters.sort_clusters
cluster_ranges = _clusters.cluster_ranges
cluster_centroids = _clusters.cluster_centroids
cluster_ranges_centroids = _clusters.cluster_ranges_centroids
from_matrix = _clusters.from_matrix
swap_axes = _clusters.swap_axes

__all__ = [
    "cluster_centroids",
    "cluster_ranges",
    "cluster_ranges_centroids",
    "from_matrix",
    "grid_cluster",
    "sort_clusters",
    "swap_axes",
]
