"""Counts the bytes that cross the bus in an iteration of each solver, on the stand-in driver."""

from __future__ import annotations

import ctypes
import json
import os
import subprocess
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from report import at_most, paragraph, table

MOST_BYTES = 1000
POINTS, CENTERS, ITERATIONS = 600, 70, 5


def bytes_per_iteration(
    stand_in: str, settings: dict[str, str], python: str = sys.executable
) -> None:
    """Prints the table. `python` must import keopsc with these settings in its environment."""
    environment = os.environ | settings | {"STAND_IN_SMS": "132"}
    done = subprocess.run(
        [python, __file__, stand_in],
        env=environment,
        stdout=subprocess.PIPE,
        check=True,
    )
    paragraph(
        f"Bytes over the bus in an iteration, both ways, for {POINTS} points. These are counts, not timings."
    )
    rows = [
        (name, count, at_most(count / 1000, MOST_BYTES / 1000, " kB"))
        for name, count in json.loads(done.stdout).items()
    ]
    table(("Solver", "Bytes", "Floor"), rows)


def measure(stand_in: str) -> dict[str, int]:
    counter = ctypes.CDLL(stand_in).stand_in_counter
    counter.restype = ctypes.c_uint64
    from keopsc import KeopscWarning, Reduction, _native
    from keopsc.solve import Falkon, Kernel, Ridge, sinkhorn

    warnings.simplefilter("ignore", KeopscWarning)

    def moved() -> int:
        return counter(b"bytes_to_device") + counter(b"bytes_to_host")

    def largest(run: Callable[[Callable[..., None]], Any]) -> int:
        """Of the iterations but the last, which also finds the true residual."""
        seen: dict[int, int] = {}

        def progress(stage: str, done: int, *_: Any) -> None:
            if stage == "iterating":
                seen.setdefault(done, moved())

        run(progress)
        return int(np.diff(list(seen.values()))[:-1].max())

    def fitted(plan: Any) -> int:
        return largest(lambda progress: plan.fit(1e-6, progress=progress))

    rng = np.random.default_rng(0)
    x, wide, y = (rng.random((POINTS, columns)) for columns in (3, 20, 64))
    narrow, broad = Kernel("gaussian", sigma=0.1), Kernel("gaussian", sigma=1.0)
    common: dict[str, Any] = {"max_iterations": ITERATIONS, "engine": "cuda"}
    counts = {
        "Ridge": fitted(Ridge(narrow, x, y[:, :1], rank=64, **common)),
        "Ridge, 64 columns": fitted(Ridge(narrow, x, y, rank=64, **common)),
        "Falkon, D = 3": fitted(Falkon(narrow, x, y[:, :1], centers=CENTERS, **common)),
        "Falkon, D = 20": fitted(
            Falkon(broad, wide, y[:, :1], centers=CENTERS, **common)
        ),
        "Falkon, linear": fitted(
            Falkon("linear", wide, y[:, :1], centers=CENTERS, **common)
        ),
        "Sinkhorn": largest(
            lambda progress: sinkhorn(
                x, y[:, :3], 0.05, progress=progress, engine="cuda"
            )
        ),
    }

    # It reports no progress, so two solves that differ only in their iterations give the count.
    solve, totals = _native.solve_system, []

    def twice(*arguments: Any) -> Any:
        for iterations in 1, ITERATIONS:
            before = moved()
            solve(*arguments[:3], None, (0.0, iterations), *arguments[5:])
            totals.append(moved() - before)
        return solve(*arguments)

    _native.solve_system = twice  # type: ignore[assignment]
    product = Reduction("Exp(-SqDist(x,y))*a", i="x", j="y a")
    product.solve("a", x=x, y=x, a=y[:, :1], alpha=0.1, engine="cuda")
    return counts | {"Reduction.solve": (totals[1] - totals[0]) // (ITERATIONS - 1)}


if __name__ == "__main__":
    json.dump(measure(sys.argv[1]), sys.stdout)
