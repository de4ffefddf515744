"""Looks for cliffs: a width that takes longer for a pair than a larger one."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path

from cases import GAUSSIAN, Job, aliases, points
from processes import Keopsc, Process, alternate
from report import at_most, paragraph, progress, table

THRESHOLDS = (16, 32, 64, 128, 256)
AROUND_THRESHOLDS = [at + step for at in THRESHOLDS for step in (-1, 0, 1)]
WIDTHS = sorted([1, 2, 3, 4, 6, 8, 12, 24, 48, 512, 1024, 2048, *AROUND_THRESHOLDS])
QUICK_WIDTHS = [1, 4, 16, 17, 64, 65, 257, 2048]
FORMULAS = {"Gaussian": GAUSSIAN, "L1": "Exp(-Sum(Abs(x-y))/l)*b"}
AXES = {"D": "D, with one column of b", "columns": "columns of b, with D = 3"}
SIDE = 2048

# Nanoseconds for a pair at each width, by formula and axis.
Curves = dict[tuple[str, str], list[float]]


def measure(
    formula: str, axis: str, widths: list[int], rounds: int, seconds: float
) -> list[float]:
    runners: list[Process] = []
    with ExitStack() as stack:
        for width in widths:
            shape = (width, 1) if axis == "D" else (3, width)
            job, data = Job(formula, aliases(*shape)), points(SIDE, SIDE, *shape)
            runners.append(stack.enter_context(Keopsc(job, data)))
            runners[-1].ask("plan")
        return [1e9 * time / SIDE**2 for time in alternate(runners, rounds, seconds)]


def worst_cliff(times: list[float]) -> tuple[float, int, int]:
    """The largest ratio of a time to any later one, and their places."""
    return max(
        (times[small] / times[large], small, large)
        for large in range(len(times))
        for small in range(large)
    )


def plot(widths: list[int], curves: Curves, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = dict(zip(AXES, figure.subplots(1, len(AXES), sharey=True)))
    for (name, axis), times in curves.items():
        panels[axis].loglog(widths, times, "o-", markersize=3, label=FORMULAS[name])
    ticks = [1, 4, 16, 64, 256, 1024]
    for axis, panel in panels.items():
        panel.set_xlabel(AXES[axis])
        panel.set_xticks(ticks, map(str, ticks))
        panel.set_xticks([], minor=True)
        panel.yaxis.set_major_formatter("{x:g}")
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    panels["D"].set_ylabel("nanoseconds for a pair")
    panels["D"].legend(frameon=False, prop={"family": "monospace"})
    figure.suptitle(f"keopsc, native engine, f32, N = M = {SIDE}")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def run(widths: list[int], rounds: int, seconds: float, picture: Path | None) -> None:
    curves: Curves = {}
    for name, formula in FORMULAS.items():
        for axis in AXES:
            progress(f"sweeping {axis} of {formula}")
            curves[name, axis] = measure(formula, axis, widths, rounds, seconds)
    paragraph(
        f"Nanoseconds for a pair, at N = M = {SIDE}. The Gaussian is `{GAUSSIAN}`, and"
        f" L1 is `{FORMULAS['L1']}`. The sweeps are of {', and of '.join(AXES.values())}."
    )
    names = [f"{name} by {axis}" for name, axis in curves]
    cells = ([f"{time:.3g}" for time in times] for times in curves.values())
    table(["Width", *names], list(zip(widths, *cells)))
    rows = []
    for name, times in zip(names, curves.values()):
        ratio, small, large = worst_cliff(times)
        where = f"{widths[small]} over {widths[large]}"
        rows.append([name, f"{ratio:.2f}", where, at_most(ratio, 1.3)])
    table(["Sweep", "Worst time over a larger width's", "Widths", "Target"], rows)
    if picture:
        plot(widths, curves, picture)
        progress(f"wrote {picture}")
