"""The time and the memory that reading a long table takes."""

from __future__ import annotations

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from processes import build
from report import table

BLOCK = 100_000


def read(command: str, source: str) -> tuple[float, float]:
    """The seconds and the peak megabytes of a sum over two columns."""
    start = time.perf_counter()
    job = [command, "run", "y", "--j", f"y={source}", "--device", "interpreter"]
    child = subprocess.Popen(job, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"error: keopsc cannot read {source}")
    return time.perf_counter() - start, usage.ru_maxrss / 1e3


def run() -> None:
    command, draw = build("--bin=keopsc")["keopsc"], random.Random(0).random
    block = "".join(
        f"{draw():.6f},some name,2021-03-14,{draw():.6f}\n" for _ in range(BLOCK)
    )
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        for count in (1_000_000, 10_000_000):
            with path.open("w") as file:
                file.write("a,name,date,b\n")
                file.writelines(block for _ in range(count // BLOCK))
            seconds, peak = read(command, f"{path}:a,b")
            sizes = path.stat().st_size / 1e6, 16 * count / 1e6, peak
            rows.append(
                [str(count), f"{seconds:.2f}", *(f"{own:.0f}" for own in sizes)]
            )
    table(["Rows", "Seconds", "File, MB", "Chosen values, MB", "Peak, MB"], rows)
