"""What is raced: the formulas, their data, their targets and their dense f64 values."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]

NEIGHBOURS = 10
GAUSSIAN = "Exp(-SqDist(x,y)/l)*b"


@dataclass(frozen=True)
class Job:
    """A reduction as keopsc takes it. The cotangent of its gradients is `e`."""

    formula: str
    aliases: tuple[str, ...]
    reduce: str = "Sum"
    k: int | None = None
    weight: str | None = None
    gradients: tuple[str, ...] = ()
    dtype: str = "f32"
    # Rates are those of dense runs, unless a benchmark asks otherwise.
    prune: bool = False
    tolerance: float = 0
    accuracy: float = 0
    precision: str = "exact"


def aliases(dim: int, width: int = 1) -> tuple[str, ...]:
    return (f"x=Vi({dim})", f"y=Vj({dim})", f"b=Vj({width})", "l=Pm(1)")


def points(rows: int, columns: int, dim: int, width: int = 1) -> Arrays:
    """x and y uniform in the unit cube, b normal, and l their mean squared distance."""
    rng = np.random.default_rng(0)
    return {
        "y": rng.random((columns, dim)),
        "b": rng.standard_normal((columns, width)),
        "x": rng.random((rows, dim)),
        "l": np.array([dim / 6]),
    }


def formula_of(kind: str) -> str:
    r = "Sqrt(SqDist(x,y)*(IntCst(5)/l))"
    return {
        "gauss": GAUSSIAN,
        "grad": GAUSSIAN,
        "cauchy": "b/(1+SqDist(x,y)/l)",
        "laplace": "Exp(-Norm2(x-y)/l)*b",
        "matern": f"(1+{r}+Square({r})/3)*Exp(-{r})*b",
        "lse": "b-SqDist(x,y)/l",
        "attention": "(x|y)/8",
        "knn": "SqDist(x,y)",
    }[kind]


@dataclass(frozen=True)
class Case:
    name: str
    kind: str
    rows: int
    dim: int
    # Operations for a pair: 3D for differences or 2D for a product, 12 for an
    # exponential (24 in f64), 2 for each column of b, and 1 for anything else.
    flops: int
    # The rate to reach, as a multiple of the fastest peer's or of a named one's.
    target: float | None = None
    against: str | None = None
    width: int = 1
    dtype: str = "f32"
    columns: int = 16384

    def on(self, device: str) -> Case:
        """A GPU gets 32 times the pairs, so that a call lasts for milliseconds."""
        if device == "cpu":
            return self
        return replace(self, rows=4 * self.rows, columns=8 * self.columns)

    def job(self) -> Job:
        formula, declared = formula_of(self.kind), aliases(self.dim, self.width)
        if self.kind == "knn":
            return Job(formula, declared[:2], "ArgKMin", k=NEIGHBOURS)
        if self.kind == "attention":
            return Job(formula, declared[:3], "SumSoftMaxWeight", weight="b")
        return Job(
            formula,
            declared,
            "LogSumExp" if self.kind == "lse" else "Sum",
            gradients=("x",) if self.kind == "grad" else (),
            dtype=self.dtype,
        )

    def data(self) -> Arrays:
        """The same arrays in every process."""
        arrays = points(self.rows, self.columns, self.dim, self.width)
        if self.kind == "grad":
            arrays["e"] = np.ones((self.rows, 1))
        dtype = np.float64 if self.dtype == "f64" else np.float32
        return {name: array.astype(dtype) for name, array in arrays.items()}


CASES = {
    case.name: case
    for case in [
        Case("gauss3", "gauss", 65536, 3, flops=23, target=3.2),
        Case("cauchy3", "cauchy", 65536, 3, flops=12),
        Case("laplace3", "laplace", 65536, 3, flops=24),
        Case("gauss3-f64", "gauss", 32768, 3, flops=35, target=2.5, dtype="f64"),
        Case("grad3", "grad", 65536, 3, flops=28, target=3.2),
        Case("matern10", "matern", 32768, 10, flops=51, target=2),
        Case("lse3", "lse", 65536, 3, flops=24, target=3),
        Case("gauss64", "gauss", 16384, 64, flops=143, target=1.5),
        Case("gauss784x10", "gauss", 4096, 784, flops=1601, target=1.4, width=10),
        Case("attention64", "attention", 8192, 64, flops=271, target=1.4, width=64),
        Case("knn128", "knn", 8192, 128, flops=258, target=2.5),
        Case("knn3", "knn", 65536, 3, flops=9, target=10, against="keops"),
    ]
}


class Reference:
    """A case's values on a few rows, by the plainest dense f64 evaluation."""

    def __init__(self, case: Case, data: Arrays, first: int = 16) -> None:
        # Every runner covers the first rows, however small its share.
        spread = np.linspace(first, case.rows - 1, 2 * first).astype(int)
        self.rows = [*range(first), *spread.tolist()]
        self.kind = case.kind
        x, y, b, length = (data[name].astype(np.float64) for name in "xybl")
        self.values = np.array([self.row(x[i], y, b, length[0]) for i in self.rows])

    def row(self, x: np.ndarray, y: np.ndarray, b: np.ndarray, length: float) -> Any:
        if self.kind == "attention":
            weights = np.exp(y @ x / 8)
            return weights @ b / weights.sum()
        difference = x - y
        squared = np.einsum("jd,jd->j", difference, difference)
        gaussian, r = np.exp(-squared / length), np.sqrt(5 * squared / length)
        return {
            "gauss": lambda: gaussian @ b,
            "grad": lambda: -2 / length * (gaussian * b[:, 0]) @ difference,
            "cauchy": lambda: 1 / (1 + squared / length) @ b,
            "laplace": lambda: np.exp(-np.sqrt(squared) / length) @ b,
            "matern": lambda: ((1 + r + r * r / 3) * np.exp(-r)) @ b,
            "lse": lambda: np.log(gaussian @ np.exp(b)),
            "knn": lambda: squared,
        }[self.kind]()

    def error(self, values: list[float], rows: int) -> float:
        """max |difference| / max |expected|, on the first `rows` of the checked rows.

        Neighbours are judged by their true distances, so that a tie costs nothing.
        """
        found = np.array(values, dtype=np.float64).reshape(rows, -1)
        expected = self.values[:rows]
        if self.kind == "knn":
            found = np.take_along_axis(expected, found.astype(int), axis=1)
            expected = np.sort(expected, axis=1)[:, :NEIGHBOURS]
        return float(np.abs(found - expected).max() / np.abs(expected).max())
