"""Times keopsc and its peers on a GPU, and prints Markdown. It is the bundle's `time` stage."""

from __future__ import annotations

import argparse
import io
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import gpu_paths
import numpy as np
import pruning
from cases import Arrays, Job, Reference
from gpu_cases import FROM_RUST, TIMED, Runner, runners, sized, tolerance
from processes import HERE, SCRATCH, Keopsc, Process, RunnerError
from race import TOLERANCE
from report import paragraph, progress, table

# In the order of timing, so that the most telling size comes first.
SIZES, SMALL_SIZES = (100_000, 1_000_000, 1000, 10_000), (200, 100)
OTHERS = ("pruning", "paths", "fit", "ridge", "transport")
# The seconds of each timing, and those after which a runner counts as stuck.
SECONDS, PATIENCE, COMPILE_PATIENCE = 0.1, 40, 90
# A third of the checked rows. At a million columns, each takes half a second.
FIRST_ROWS = 6
# Both have an error of their method, far above that of rounding.
SOLVER_TOLERANCE = 0.03


class OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class Timing:
    kernel: float | None
    whole: float
    error: float
    # The times are those of this share of the rows.
    share: float = 1
    note: str = ""

    def __str__(self) -> str:
        times = (own and own / self.share for own in (self.kernel, self.whole))
        return " / ".join(map(milliseconds, times)) + " †" * (self.share < 1)


def milliseconds(seconds: float | None) -> str:
    return "–" if seconds is None else f"{float(f'{1e3 * seconds:.3g}'):g}"


def versions() -> str:
    found = []
    for name in "torch", "triton", "jax":
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return ", ".join(found)


class Session:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.end = options, time.monotonic() + options.seconds
        self.sizes = SMALL_SIZES if options.small else SIZES
        self.cases = [name for name in TIMED if name in options.case]
        with Keopsc(TIMED["gauss3"].job(), device="cuda") as keopsc:
            self.gpu = self.ask(keopsc, "name gpu")
        self.peers: dict[tuple[str, Runner], Process] = {}
        self.timings: dict[tuple[str, Runner, int], Timing] = {}
        self.others: dict[str, Timing] = {}
        self.failures: list[str] = []
        self.notes: list[str] = []
        self.is_complete = False

    def receive(self, process: Process, until: float) -> dict[str, Any]:
        try:
            return process.receive(max(0, min(until, self.end) - time.monotonic()))
        except RunnerError:
            if time.monotonic() >= self.end:
                raise OutOfTime from None
            raise

    def ask(self, process: Process, do: str, **details: Any) -> dict[str, Any]:
        process.send({"do": do, **details})
        return self.receive(process, time.monotonic() + PATIENCE)

    @contextmanager
    def attempt(self, label: str) -> Iterator[None]:
        """Notes a failure and goes on. The table is then saved, in case of a kill."""
        try:
            yield
        except RunnerError as error:
            self.failures.append(f"{label}: {' '.join(str(error).split())}")
            progress(f"failed: {self.failures[-1]}")
        self.save()

    @contextmanager
    def watching(self, key: tuple[str, Runner]) -> Iterator[Process]:
        """A peer that fails is ended, and started anew for the next size."""
        try:
            yield self.peers[key]
        except RunnerError:
            with self.peers.pop(key) as process:
                print(process.log.read_text(errors="replace")[-4000:], file=sys.stderr)
            raise

    def checked(self, label: str, timing: Timing, limit: float) -> Timing:
        progress(f"{label}: {timing} ms, error {timing.error:.1e}; {timing.note}")
        if not timing.error <= limit:
            raise RunnerError(f"its error is {timing.error:.1e}, over {limit:g}")
        return timing

    def time_keopsc(
        self,
        job: Job,
        data: Arrays,
        error: Callable[[Keopsc], float],
        how: str = "time",
    ) -> Timing:
        with Keopsc(job, data, "cuda") as keopsc:
            if (engine := self.ask(keopsc, "plan")["engine"]) != "cuda":
                raise RunnerError(f"the engine was {engine}")
            kernel = self.ask(keopsc, "time kernels", seconds=SECONDS)["seconds"]
            whole = self.ask(keopsc, how, seconds=SECONDS)
            note = f"it visits {whole['share']:.2%}" if "share" in whole else ""
            return Timing(kernel, whole["seconds"], error(keopsc), note=note)

    def error_of(self, reference: Reference, keopsc: Keopsc) -> float:
        values = self.ask(keopsc, "values", rows=reference.rows)["values"]
        return error_in(reference, values, len(reference.rows))

    def time_peer(
        self, key: tuple[str, Runner], rows: int, size: int, reference: Reference
    ) -> Timing:
        checked = [row for row in reference.rows if row < rows]
        with self.watching(key) as process:
            answer = self.ask(process, "time", seconds=SECONDS, rows=checked)
        for form in answer["skipped"]:
            self.notes.append(f"{label_of(*key, size)} did without the form {form}.")
        error = error_in(reference, answer["values"], len(checked))
        times = answer["kernel"], answer["whole"]
        return Timing(*times, error, rows / size, answer["form"])

    def start_compiling(self, key: tuple[str, Runner], size: int) -> None:
        name, runner = key
        if key not in self.peers:
            device = "cpu" if self.options.cpu_arrays else "cuda"
            settings = (
                runner.name,
                runner.precision,
                device,
                self.gpu["multiprocessors"],
            )
            command = [sys.executable, HERE / "gpu_peers.py", *settings]
            self.peers[key] = Process([str(word) for word in command], {})
        self.peers[key].send({"do": "compile", "name": name, "size": size})

    def race(self, size: int, pool: ThreadPoolExecutor) -> None:
        """All runners compile side by side, and are then timed one at a time."""
        keys = [(name, runner) for name in self.cases for runner in runners(name)]
        peers = [key for key in keys if key[1].name != FROM_RUST.name]
        progress(f"compiling for N = {size}")
        for key in peers:
            self.start_compiling(key, size)
        cases = {name: sized(name, size) for name in self.cases}
        data = {name: case.data() for name, case in cases.items()}
        pending = {
            name: pool.submit(Reference, case, data[name], FIRST_ROWS)
            for name, case in cases.items()
        }
        shares, until = {}, time.monotonic() + COMPILE_PATIENCE
        for key in peers:
            with self.attempt(label_of(*key, size)), self.watching(key) as process:
                shares[key] = self.receive(process, until)["rows"]
        references = {name: future.result() for name, future in pending.items()}
        for key in keys:
            (name, runner), label = key, label_of(*key, size)
            with self.attempt(label):
                if runner.name == FROM_RUST.name:
                    precision = (
                        "exact" if runner == FROM_RUST else runner.precision.lower()
                    )
                    job = replace(cases[name].job(), precision=precision)
                    error = partial(self.error_of, references[name])
                    timing = self.time_keopsc(job, data[name], error)
                elif key in shares:
                    timing = self.time_peer(key, shares[key], size, references[name])
                else:
                    continue
                limit = tolerance(name, runner)
                self.timings[name, runner, size] = self.checked(label, timing, limit)

    def pruning(self) -> None:
        size = max(self.sizes)
        data = pruning.narrow(size, 0.01)
        case = sized("knn3", size)
        of_sums = partial(
            pruning.largest_error, data=data, rows=np.arange(0, size, size // 16)
        )
        of_neighbours = partial(self.error_of, Reference(case, case.data(), FIRST_ROWS))
        for name, job, error in [
            (
                f"Gaussian, σ = 0.01, tolerance {pruning.TOLERANCE:g}",
                pruning.GAUSSIAN,
                of_sums,
            ),
            ("knn3", pruning.NEAREST, of_neighbours),
        ]:
            for state, own in ("off", replace(job, prune=False)), ("on", job):
                label = f"{name}, N = {size}, pruning {state}"
                with self.attempt(label):
                    timing = self.time_keopsc(own, data, error, "time afresh")
                    self.others[label] = self.checked(label, timing, TOLERANCE["f32"])

    def paths(self) -> None:
        for label, job, data, rows, expected in gpu_paths.jobs(self.options.small):

            def error(
                keopsc: Keopsc, rows: list[int] = rows, expected: np.ndarray = expected
            ) -> float:
                found = self.ask(keopsc, "values", rows=rows)["values"]
                return float(
                    np.abs(found - expected.ravel()).max() / np.abs(expected).max()
                )

            with self.attempt(label):
                timing = self.time_keopsc(job, data, error)
                self.others[label] = self.checked(label, timing, TOLERANCE["f32"])

    def solve(self, do: str, label: str, **details: int) -> None:
        command = [sys.executable, str(HERE / "gpu_solvers.py")]
        with self.attempt(label), Process(command, {}) as process:
            answer = self.ask(process, do, **details)
            timing = Timing(error=answer.pop("off by"), **answer)
            self.others[label] = self.checked(label, timing, SOLVER_TOLERANCE)

    def fit(self) -> None:
        size, centers = (1000, 60) if self.options.small else (1_000_000, 4000)
        label = f"Falkon, N = {size}, D = 3, {centers} centres"
        self.solve("fit", label, size=size, centers=centers)

    def ridge(self) -> None:
        for factored, size in (True, 20_000), (False, 100_000):
            size, method = (
                300 if self.options.small else size,
                "a Cholesky factor" if factored else "iterations",
            )
            self.solve(
                "ridge",
                f"Ridge by {method} in f64, N = {size}, D = 3",
                size=size,
                factored=factored,
            )

    def transport(self) -> None:
        size = self.sizes[0]
        label = f"Sinkhorn with its gradient, N = {size}, blur 0.05"
        self.solve("transport", label, size=size)

    def run(self) -> None:
        with ExitStack() as stack, suppress(OutOfTime):
            pool = stack.enter_context(ThreadPoolExecutor())
            stack.callback(self.end_peers)
            self.race(self.sizes[0], pool)
            for name in OTHERS:
                if name in self.options.case:
                    getattr(self, name)()
            for size in self.sizes[1:]:
                self.race(size, pool)
            self.is_complete = True
        self.save()

    def end_peers(self) -> None:
        with ExitStack() as stack:
            for process in self.peers.values():
                stack.enter_context(process)

    def print_tables(self) -> None:
        if self.gpu["name"].startswith("Stand-in") or self.options.cpu_arrays:
            paragraph("**These are not GPU timings: this was a rehearsal on the CPU.**")
        paragraph(
            f"{self.gpu['name']}, {self.gpu['multiprocessors']} multiprocessors;"
            f" {versions()}. Each cell has the kernels' time by CUDA events, then that"
            " of the whole call, in milliseconds. Errors are against f64."
        )
        sizes, rows = sorted(self.sizes), []
        for name in self.cases:
            for runner in runners(name):
                own = [self.timings.get((name, runner, size)) for size in sizes]
                errors = [timing.error for timing in own if timing]
                cells = [str(timing or "") for timing in own]
                error = f"{max(errors):.0e}" if errors else ""
                rows.append([name, runner.name, runner.precision, *cells, error])
        if rows:
            columns = [f"N = M = {size}" for size in sizes]
            table(["Case", "Runner", "Precision", *columns, "Error"], rows)
        if any(timing.share < 1 for timing in self.timings.values()):
            paragraph("† Scaled up from a share of the rows.")
        if self.others:
            rows = [
                [label, str(timing), f"{timing.error:.0e}", timing.note]
                for label, timing in self.others.items()
            ]
            table(["keopsc, in f32", "Milliseconds", "Error", "Note"], rows)
        for line in [*self.notes, *(f"Failed: {own}" for own in self.failures)]:
            paragraph(line)
        if not self.is_complete:
            paragraph("Time ran out before the rest.")

    def save(self) -> None:
        if self.options.table:
            with redirect_stdout(io.StringIO()) as text:
                self.print_tables()
            self.options.table.write_text(text.getvalue(), encoding="utf-8")


def label_of(name: str, runner: Runner, size: int) -> str:
    return f"{name}, {runner.name} in {runner.precision}, N = {size}"


def error_in(reference: Reference, values: list[float], rows: int) -> float:
    try:
        return reference.error(values, rows)
    except IndexError:
        raise RunnerError("it names a neighbour that does not exist") from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--case", action="append", choices=[*TIMED, *OTHERS], help="default: all")
    add("--seconds", type=float, default=3600, help="stop after this long")
    add("--table", type=Path, help="keep the tables so far in this file")
    add("--small", action="store_true", help="tiny sizes, for the stand-in driver")
    add("--cpu-arrays", action="store_true", help="rehearse the peers on the CPU")
    options = parser.parse_args()
    options.case = options.case or [*TIMED, *OTHERS]
    SCRATCH.mkdir(parents=True, exist_ok=True)
    session = Session(options)
    session.run()
    session.print_tables()
    if not session.is_complete:
        sys.exit(f"error: time ran out, and {len(session.failures)} timings failed")
    if session.failures:
        sys.exit(f"error: {len(session.failures)} failed, first {session.failures[0]}")


if __name__ == "__main__":
    try:
        main()
    except RunnerError as failure:
        sys.exit(f"error: {failure}")
    except OutOfTime:
        sys.exit("error: time ran out")
