"""Counts what calls and solvers ask of the driver, on the stand-in at 132 multiprocessors.

Run as a script, it counts for the solvers.
"""

from __future__ import annotations

import ctypes
import json
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from cases import CASES, NEIGHBOURS, Arrays, Job
from processes import HERE, SCRATCH, Keopsc, build
from report import at_most, paragraph, table

MOST_BYTES = 1000
POINTS, CENTERS, ITERATIONS = 600, 70, 5


def run() -> None:
    built, package = build("--lib"), HERE.parent / "python"
    shutil.copy(built["keopsc_native"], package / "keopsc/_native.abi3.so")
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
        stand_in = shutil.copy(built["keopsc_stand_in"], Path(folder, "libcuda.so.1"))
        libraries = [folder, os.environ.get("LD_LIBRARY_PATH")]
        settings = {
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
            "PYTHONPATH": str(package),
            "STAND_IN_SMS": "132",
        }
        calls(settings)
        iterations(str(stand_in), settings)


def calls(settings: dict[str, str]) -> None:
    def count(job: Job, data: Arrays, on_host: bool = False) -> dict[str, int]:
        with Keopsc(job, data, "cuda", on_host=on_host, settings=settings) as keopsc:
            keopsc.ask("plan")
            return keopsc.ask("count")

    case = replace(CASES["gauss3"], rows=1000, columns=1000)
    gaussian, data = replace(case.job(), prune=True), case.data()
    nearest = replace(CASES["knn3"].job(), reduce="KMin", gradients=("x", "y"))
    cotangent = {"e": np.ones((case.rows, NEIGHBOURS))}
    floors = {
        "A Gaussian on device arrays": (
            count(gaussian, data),
            {"waits": 0, "bytes": 0, "launches": 3},
        ),
        "The same on host arrays": (count(gaussian, data, True), {"calls": 30}),
        "The gradient of KMin on device arrays": (
            count(nearest, data | cotangent),
            {"waits": 0, "bytes": 0},
        ),
    }
    paragraph("A warm call on 1000 points. These are counts, not timings.")
    names = "calls", "launches", "waits", "bytes"
    rows = [
        [
            label,
            *(
                f"{counts[name]} ({at_most(counts[name], most[name])})"
                if name in most
                else counts[name]
                for name in names
            ),
        ]
        for label, (counts, most) in floors.items()
    ]
    table(("Call", "Driver calls", "Launches", "Waits", "Bytes over the bus"), rows)


def iterations(stand_in: str, settings: dict[str, str]) -> None:
    done = subprocess.run(
        [sys.executable, __file__, stand_in],
        env=os.environ | settings,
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
        # Larger clouds are also uploaded once for each level.
        "Transport": largest(
            lambda progress: sinkhorn(
                x[:500], y[:500, :3], 0.05, progress=progress, engine="cuda"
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
