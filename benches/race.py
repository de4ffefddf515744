"""Races keopsc against its peers on the same data, in alternating rounds."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from dataclasses import dataclass

from cases import Case, Reference
from processes import Keopsc, Peer, Process, RunnerError, alternate
from report import at_least, at_most, paragraph, progress, table

NAMES = {
    "c": "C by hand",
    "keops": "KeOps",
    "jax": "JAX",
    "torch": "torch",
    "numpy": "NumPy",
    "sklearn": "scikit-learn",
    "scipy": "SciPy",
}
SHARE_OF_C = {"native": 0.9, "interpreter": 0.25}
TOLERANCE = {"f32": 2e-5, "f64": 1e-12}


@dataclass
class Entry:
    """One runner in one case."""

    process: Process
    rows: int
    variant: str = ""
    rate: float = 0
    error: float = 0


class Race:
    def __init__(self, device: str, rounds: int, seconds: float) -> None:
        self.device, self.rounds, self.seconds = device, rounds, seconds
        self.results: dict[Case, dict[str, Entry]] = {}
        self.failures: list[str] = []
        self.peak = 0.0

    def run(self, cases: list[Case], peer_names: list[str], level: str) -> None:
        with ExitStack() as stack:
            peers = {
                name: stack.enter_context(Peer(name, self.device, level))
                for name in {*peer_names, "c"}
            }
            for case in cases:
                progress(f"{case.name} on {self.device}")
                racing = {name: peers[name] for name in peer_names}
                self.run_case(case.on(self.device), racing)
                if self.device == "cpu":
                    # Where gauss.c does not build, the table has no peak.
                    with suppress(RunnerError):
                        flops = peers["c"].ask("peak", seconds=self.seconds)["flops"]
                        self.peak = max(self.peak, flops)
        self.print_summary()
        self.print_runners()
        for failure in self.failures:
            paragraph(failure)

    def run_case(self, case: Case, peers: dict[str, Peer]) -> None:
        data = case.data()
        devices = [self.device]
        if case.name == "gauss3" and self.device == "cpu":
            devices.append("interpreter")
        entries = {}
        with ExitStack() as stack:
            for device in devices:
                ours = stack.enter_context(Keopsc(case.job(), data, device))
                entries[ours.ask("plan")["engine"]] = Entry(ours, case.rows)
            for name, peer in peers.items():
                try:
                    plan = peer.ask("plan", case=case.name, seconds=self.seconds)
                except RunnerError as error:
                    self.failures.append(f"{NAMES[name]} failed {case.name}: {error}")
                    continue
                if plan["rows"]:
                    entries[name] = Entry(peer, plan["rows"], plan["variant"])
            runners = [entry.process for entry in entries.values()]
            times = alternate(runners, self.rounds, self.seconds)
            reference = Reference(case, data)
            for entry, seconds in zip(entries.values(), times):
                rows = [row for row in reference.rows if row < entry.rows]
                values = entry.process.ask("values", rows=rows)["values"]
                entry.error = reference.error(values, len(rows))
                entry.rate = entry.rows * case.columns / seconds / 1e9
        self.results[case] = entries

    def summary_row(self, case: Case, engine: str) -> list[str]:
        entries = self.results[case]
        ours = entries[engine]
        ratios = {n: ours.rate / e.rate for n, e in entries.items() if n in NAMES}
        libraries = [name for name in ratios if name != "c"]
        fastest = min(libraries, key=ratios.__getitem__, default=None)
        row = [case.name, engine, f"{ours.rate:.3g}"]
        if fastest:
            row += [f"{NAMES[fastest]} {entries[fastest].rate:.3g}"]
            row += [f"{ratios[fastest]:.2f}x"]
        else:
            row += ["", ""]
        against = case.against or fastest
        if engine == "native" and case.target and against and against in ratios:
            unit = f"x {NAMES[against]}" if case.against else "x"
            row.append(at_least(ratios[against], case.target, unit))
        else:
            row.append("")
        row.append(f"{ratios['keops']:.3g}x" if "keops" in ratios else "")
        if "c" in ratios:
            verdict = at_least(100 * ratios["c"], 100 * SHARE_OF_C[engine], "%")
            row.append(f"{ratios['c']:.0%} ({verdict})")
        else:
            row.append("")
        peak = self.peak / 2 if case.dtype == "f64" else self.peak
        row.append(f"{1e9 * ours.rate * case.flops / peak:.0%}" if peak else "")
        return [
            *row,
            f"{ours.error:.0e} ({at_most(ours.error, TOLERANCE[case.dtype])})",
        ]

    def print_summary(self) -> None:
        columns = next(iter(self.results)).columns
        paragraph(
            f"Rates are 1e9 pairs/s with M = {columns}, the best of {self.rounds}"
            " alternating rounds. Errors are against dense f64 on a subset of rows,"
            " relative to the largest value."
        )
        if self.peak:
            paragraph(
                f"FMA peak in this run: {self.peak / 1e9:.0f} GFLOP/s in f32, and half"
                " of it in f64. The operations of a pair are counted in"
                " benches/cases.py."
            )
        header = ["Case", "Engine", "Rate", "Fastest peer", "Over it", "Target"]
        header += ["Over KeOps", "Of C by hand", "Of peak", "Error"]
        rows = [
            self.summary_row(case, name)
            for case, entries in self.results.items()
            for name in entries
            if name not in NAMES
        ]
        table(header, rows)

    def print_runners(self) -> None:
        rows = [
            [
                case.name,
                NAMES[name],
                entry.variant,
                f"{entry.rows} of {case.rows}",
                f"{entry.rate:.3g}",
                f"{entry.error:.0e}",
            ]
            for case, entries in self.results.items()
            for name, entry in sorted(entries.items(), key=lambda item: -item[1].rate)
            if name in NAMES
        ]
        if rows:
            table(["Case", "Peer", "Its fastest form", "Rows", "Rate", "Error"], rows)
