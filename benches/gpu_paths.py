"""Jobs for benches/gpu.py that each take a path of their own on a GPU."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from cases import GAUSSIAN, NEIGHBOURS, Arrays, Job, aliases, points

ROWS = [0, 1, 7, 19]


def jobs(is_small: bool) -> Iterator[tuple[str, Job, Arrays, list[int], np.ndarray]]:
    """Each with its label, its arrays, and the f64 values of some rows of its first output."""
    few, some, many = (20, 100, 3000) if is_small else (1000, 10_000, 1_000_000)

    def clouds(n: int, m: int, dim: int = 3) -> tuple[Arrays, np.ndarray, np.ndarray]:
        """Also x - y and its squared norm, for the checked rows."""
        data = {
            name: array.astype(np.float32).astype(np.float64)
            for name, array in points(n, m, dim).items()
        }
        differences = data["x"][ROWS, None] - data["y"]
        return data, differences, (differences**2).sum(2)

    data, _, squared = clouds(few, many)
    job = Job("SqDist(x,y)", aliases(3)[:2], "KMin", k=NEIGHBOURS)
    nearest = np.sort(squared, 1)[:, :NEIGHBOURS]
    yield f"KMin, N = {few}, M = {many}", job, data, ROWS, nearest

    size = many // 10
    data, differences, squared = clouds(size, size)
    job = Job(job.formula, job.aliases, "KMin", k=NEIGHBOURS, gradients=("x", "y"))
    chosen = np.argsort(squared, 1)[:, :NEIGHBOURS, None]
    slopes = 2 * np.take_along_axis(differences, chosen, 1).sum(1)
    data["e"] = np.ones((size, NEIGHBOURS))
    yield f"Gradients of KMin, N = {size}", job, data, ROWS, slopes

    data, _, squared = clouds(some, some)
    matrix = np.exp(-squared / data["l"]) * data["b"][:, 0]
    job = Job(GAUSSIAN, aliases(3), "None")
    yield f"The whole matrix, N = {some}", job, data, ROWS, matrix

    weights = np.random.default_rng(1).random((some, some, 1), np.float32)
    job = Job(f"w*{GAUSSIAN}", (*aliases(3), "w=Vij(1)"))
    sums = (weights[ROWS, :, 0] * matrix).sum(1)
    yield f"A sum with Vij, N = {some}", job, data | {"w": weights}, ROWS, sums

    size = 3 * some
    data, _, _ = clouds(size, size, 64)
    data["b"], data["e"] = data["y"][::-1] - 0.5, data["x"][::-1] - 0.5
    declared = aliases(64, 64)[:3]
    job = Job("(x|y)/8", declared, "SumSoftMaxWeight", None, "b", ("x", "y", "b"))
    shares = np.exp(data["x"][ROWS] @ data["y"].T / 8)
    shares /= shares.sum(1, keepdims=True)
    dots = data["e"][ROWS] @ data["b"].T
    slopes = shares * (dots - (shares * dots).sum(1, keepdims=True)) @ data["y"] / 8
    yield f"Gradients of attention64, N = {size}", job, data, ROWS, slopes
