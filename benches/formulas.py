"""Times other formulas against a plain one that has the same products."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from cases import CASES, GAUSSIAN, Job, aliases, points
from processes import Keopsc, alternate
from report import paragraph, progress, table

ROWS, COLUMNS = 4096, 16384
MAPPED = "SqNorm2(MatVecMult(A,x-y))"
WEIGHTED = "WeightedSqDist(S,x,y)"


def comparisons() -> list[tuple[str, int, Job, Job]]:
    """Each with its name, its dimension, its job and the plain job."""
    found = []
    for dim in 12, 64:
        kernel = Job(GAUSSIAN, aliases(dim))
        nearest = replace(CASES["knn128"], dim=dim).job()
        plain = {
            "Gaussian": kernel,
            "gradient by x": replace(kernel, gradients=("x",)),
            "10 neighbours": nearest,
        }
        for distance, matrix in (MAPPED, "A"), (WEIGHTED, "S"):
            for name, job in plain.items():
                other = replace(
                    job,
                    formula=job.formula.replace("SqDist(x,y)", distance),
                    aliases=(*job.aliases, f"{matrix}=Pm({dim * dim})"),
                )
                found.append((f"`{distance}`: {name}", dim, other, job))
    for formula in (
        "Powf(1+SqDist(x,y)/l,-1.5)*b",
        "Powf(1+SqDist(x,y)/l,-1.7)*b",
        "Exp(-SqNorm2((x-y)/(2+Abs(b)))/l)*b",
    ):
        plain_job = Job(GAUSSIAN, aliases(3))
        found.append(
            (f"`{formula}`", 3, replace(plain_job, formula=formula), plain_job)
        )
    attention = CASES["attention64"].job()
    for name in "x", "y", "b":
        gradient = replace(attention, gradients=(name,))
        found.append((f"attention64: gradient by {name}", 64, gradient, attention))
    return found


def run(rounds: int, seconds: float) -> None:
    rng, rows = np.random.default_rng(1), []
    for name, dim, job, plain in comparisons():
        progress(f"timing {name}")
        width = dim if job.weight else 1
        matrix = rng.standard_normal((dim, dim)) / dim**0.5
        data = points(ROWS, COLUMNS, dim, width) | {
            "A": matrix.ravel(),
            "S": (matrix.T @ matrix).ravel(),
            "e": rng.standard_normal((ROWS, width)),
        }
        with Keopsc(job, data) as first, Keopsc(plain, data) as second:
            first.ask("plan")
            second.ask("plan")
            time, plain_time = alternate([first, second], rounds, seconds)
        each = 1e9 * time / (ROWS * COLUMNS)
        rows.append([name, str(dim), f"{each:.3g}", f"{time / plain_time:.2f}"])
    paragraph(
        f"N = {ROWS} and M = {COLUMNS}. The plain job has `SqDist` for the distance, the"
        " Gaussian for the kernel, or is the forward pass of attention."
    )
    table(["Job", "D", "Nanoseconds for a pair", "Over the plain job"], rows)
