"""The memory contract, measured from outside the `keopsc` command."""

from __future__ import annotations

import json
import re
import resource
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from cases import GAUSSIAN
from processes import SCRATCH, RunnerError, build
from report import at_most, paragraph, progress, table

MB = 1 << 20


@dataclass
class Measured:
    seconds: float
    pairs: int
    planned: int
    heap: int


def run_command(folder: Path, arguments: list[str], cap: int | None = None) -> Measured:
    """`cap` limits the process's private memory. Its mapped files do not count."""

    def limit() -> None:
        if cap:
            resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))

    fixed = [
        "--device",
        "cpu",
        "--no-prune",
        "-o",
        "out.npy",
        "--report",
        "report.json",
    ]
    child = subprocess.Popen(
        [build()["keopsc"], "run", *arguments, *fixed],
        cwd=folder,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=limit,  # noqa: PLW1509
    )
    heap = 0
    while child.poll() is None:
        status = Path(f"/proc/{child.pid}/status").read_text()
        if found := re.search(r"RssAnon:\s*(\d+)", status):
            heap = max(heap, int(found[1]) << 10)
        time.sleep(0.02)
    if errors := child.communicate()[1] if child.returncode else "":
        raise RunnerError(errors.strip())
    report = json.loads((folder / "report.json").read_text())
    names = "run_seconds", "pairs_evaluated", "planned_bytes"
    seconds, pairs, planned = (report[name] for name in names)
    return Measured(seconds, pairs, planned, heap)


def save(path: Path, shape: tuple[int, ...]) -> None:
    """Uniform in the unit cube, written a block at a time."""
    array = np.lib.format.open_memmap(path, "w+", np.float32, shape)
    rng, step = np.random.default_rng(len(path.stem)), 64 * MB // array[0].nbytes
    for start in range(0, len(array), step):
        rng.random(dtype=np.float32, out=array[start : start + step])


def gaussian(folder: Path, n: int, m: int, dim: int) -> list[str]:
    for name, shape in ("x", (n, dim)), ("yy", (m, dim)), ("bbb", (m, 1)):
        save(folder / f"{name}.npy", shape)
    arrays = ["--i", "x=x.npy", "--j", "y=yy.npy", "--j", "b=bbb.npy"]
    return [GAUSSIAN, *arrays, "--p", f"l={dim / 6}"]


def megabytes(count: int) -> str:
    return f"{count / MB:.1f} MB"


def growth(folder: Path, largest: int) -> None:
    rows, runs = [], []
    for side in largest // 10, largest:
        progress(f"N = M = {side}")
        runs.append(run_command(folder, gaussian(folder, side, side, 3)))
        rate = runs[-1].pairs / runs[-1].seconds / 1e9
        row = [side, f"{runs[-1].seconds:.1f} s", f"{rate:.2f}"]
        row += [megabytes(runs[-1].planned), megabytes(runs[-1].heap)]
        rows.append([*row, at_most(runs[-1].heap / MB, 64, " MB")])
    paragraph(
        f"`{GAUSSIAN}` in 3-D with no budget. Rates are 1e9 pairs/s, and the heap is all"
        " of the process's resident memory that is not a file."
    )
    table(["N = M", "Time", "Rate", "Planned", "Heap", "Target"], rows)


def large_file(folder: Path, gigabytes: float) -> None:
    dim, cap = 15, 256 * MB
    m = int(gigabytes * 1024 * MB) // (4 * dim)
    progress(f"writing {gigabytes} GB")
    measured = run_command(folder, gaussian(folder, 16, m, dim), cap)
    x, y, b = (np.load(folder / f"{name}.npy", "r") for name in ("x", "yy", "bbb"))
    expected, point = 0.0, x[0].astype(np.float64)
    for start in range(0, m, MB):
        distances = np.square(y[start : start + MB] - point).sum(axis=1)
        expected += np.exp(-distances / (dim / 6)) @ b[start : start + MB, 0]
    error = abs(np.load(folder / "out.npy")[0, 0] / expected - 1)
    paragraph(f"16 rows against a file of {m} points, under a cap of {megabytes(cap)}.")
    row = [megabytes(y.nbytes), f"{measured.seconds:.1f} s", megabytes(measured.heap)]
    table(["Input", "Time", "Heap", "Error of a row"], [[*row, f"{error:.0e}"]])


def streaming(folder: Path, rounds: int) -> None:
    def matrix() -> list[str]:
        save(folder / "k.npy", (8192, 8192))
        save(folder / "bbb.npy", (8192, 1))
        return ["k*b", "--ij", "k=k.npy", "--j", "b=bbb.npy"]

    jobs = [
        ("Gaussian, D = 3", lambda: gaussian(folder, 4000, 500_000, 3)),
        ("Gaussian, D = 64", lambda: gaussian(folder, 4000, 100_000, 64)),
        ("Gaussian, D = 784", lambda: gaussian(folder, 2000, 30_000, 784)),
        ("The same, larger", lambda: gaussian(folder, 2000, 150_000, 784)),
        ("A stored matrix by a vector", matrix),
    ]
    rows = []
    for name, make in jobs:
        progress(name)
        for old in folder.glob("*.npy"):
            old.unlink()
        arguments = [*make(), "--repeat", "2"]
        size = sum(path.stat().st_size for path in folder.glob("*.npy"))
        budgets = ["--memory", "64G"], ["--memory", str(size // 10)]
        runs = [
            [run_command(folder, arguments + budget).seconds for budget in budgets]
            for _ in range(rounds)
        ]
        free, tight = map(min, zip(*runs))
        row = [name, megabytes(size), f"{free:.3f} s", f"{tight:.3f} s"]
        rows.append([*row, f"{tight / free:.2f}", at_most(tight / free, 1.1)])
    paragraph("Each job with no limit, and with a budget of a tenth of its inputs.")
    table(["Job", "Inputs", "Unlimited", "In the budget", "Ratio", "Target"], rows)


def run(rounds: int, quick: bool) -> None:
    with tempfile.TemporaryDirectory(dir=SCRATCH) as name:
        streaming(Path(name), rounds)
        large_file(Path(name), 0.5 if quick else 4)
        growth(Path(name), 200_000 if quick else 1_000_000)
