"""Runs keopsc's benchmarks, and prints Markdown."""

from __future__ import annotations

import argparse
import importlib
import os
import platform
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import bus
import costs
import far_field
import formulas
import graphs
import memory
import models
import operators
import programs
import pruning
import sass
import solvers
import sweep
import tables
import transport
from cases import CASES
from peers import CORES
from processes import SCRATCH, Keopsc, RunnerError
from race import NAMES, Race
from report import paragraph, progress

SECTIONS = (
    "race",
    "cuda",
    "sass",
    "bus",
    "latency",
    "compile",
    "blocks",
    "backward",
    "selections",
    "memory",
    "pruning",
    "far-field",
    "sweep",
    "formulas",
    "fits",
    "defaults",
    "processes",
    "workloads",
    "sinkhorn",
    "transport",
    "graphs",
    "tables",
    "python",
    "operators",
)
# What pip installs for each peer. Its version is that of the first.
PACKAGES = {
    "keops": ["pykeops==2.3"],
    "jax": ["jax"],
    "torch": ["torch==2.13.*"],
    "numpy": ["numpy", "threadpoolctl"],
    "sklearn": ["scikit-learn"],
    "scipy": ["scipy"],
}
SLOW_TO_COMPILE = ("keops", "torch")
GPU_PEERS = ("keops", "torch")
SWEEP_PICTURE = Path("docs/images/sweep.png")


def version(requirement: str) -> str | None:
    """Installs a package if need be, and gives its version, or None if that fails."""
    name = requirement.split("==")[0]
    if not any(metadata.distributions(name=name)):
        progress(f"installing {requirement} into target/peers")
        pip = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"]
        subprocess.run([*pip, "install", requirement], stdout=sys.stderr, check=False)
        importlib.invalidate_caches()
    return next((found.version for found in metadata.distributions(name=name)), None)


def present_peers(names: list[str]) -> list[str]:
    present, notes = [], []
    for name in names:
        versions = [version(package) for package in PACKAGES.get(name, [])]
        if all(versions):
            present.append(name)
            notes.append(" ".join([NAMES[name], *map(str, versions[:1])]))
        else:
            notes.append(f"{NAMES[name]} is absent (pip could not install it)")
    paragraph(f"Peers: {', '.join(notes) or 'none'}.")
    return present


def gpu_name() -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader", "--id=0"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    return answer.stdout.strip() if answer.returncode == 0 else None


def describe_machine() -> str:
    """Prints the machine, and returns the CPU level that keopsc compiles for."""
    with Keopsc(CASES["gauss3"].job()) as keopsc:
        target = keopsc.ask("name target", target="host")["target"]
    info = Path("/proc/cpuinfo")
    pattern = r"cpu family\s*: (.*)\nmodel\s*: (.*)\nmodel name\s*: (.*)"
    found = re.search(pattern, info.read_text() if info.exists() else "")
    cpu = found.expand(r"\3 (family \1, model \2)") if found else platform.machine()
    capped = " (KEOPSC_CPU caps keopsc and the C peer only)"
    paragraph(
        f"Machine: {cpu}, {CORES} cores, target {target}"
        f"{capped if os.environ.get('KEOPSC_CPU') else ''}."
        f" Load before the run: {os.getloadavg()[0]:.1f}."
    )
    return str(target).removesuffix("-zen").removesuffix("-generic")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benches/run", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        help=f"sections ({', '.join(SECTIONS)}) or cases of the race"
        f" ({', '.join(CASES)}); default: everything",
    )
    parser.add_argument(
        "--quick",
        action="store_true",
        help="shorter rounds, fewer widths, and no peer that is slow to compile",
    )
    parser.add_argument("--peers", help=f"some of {','.join(NAMES)}, or none")
    parser.add_argument("--rounds", type=int, help="default: 3, or 2 with --quick")
    parser.add_argument("--plot", action="store_true", help=f"write {SWEEP_PICTURE}")
    options = parser.parse_args()
    if options.peers is None:
        options.peers = [
            n for n in NAMES if not (options.quick and n in SLOW_TO_COMPILE)
        ]
    else:
        options.peers = [n for n in options.peers.split(",") if n != "none"]
    for given, known in (options.names, [*SECTIONS, *CASES]), (options.peers, NAMES):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"unknown name `{unknown[0]}`: use {', '.join(known)}")
    if options.rounds is None:
        options.rounds = 2 if options.quick else 3
    elif options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


def run_section(section: str, options: argparse.Namespace, level: str) -> None:
    rounds, seconds = options.rounds, 0.1 if options.quick else 0.25
    cases = [CASES[name] for name in options.names if name in CASES] or [
        *CASES.values()
    ]
    match section:
        case "race":
            Race("cpu", rounds, seconds).run(cases, present_peers(options.peers), level)
        case "cuda" if gpu := gpu_name():
            paragraph(f"Timed on {gpu}, with the arrays on the device.")
            peers = present_peers([name for name in options.peers if name in GPU_PEERS])
            Race("cuda", rounds, seconds).run(cases, peers, level)
        case "cuda":
            paragraph("Skipped: nvidia-smi finds no GPU.")
        case "sass":
            sass.run()
        case "bus":
            bus.run()
        case "latency":
            costs.latency(rounds, seconds)
        case "compile":
            costs.compile_times((rounds + 2) // 3)
        case "blocks":
            costs.blocks(rounds, seconds)
        case "backward":
            costs.backward(rounds, seconds)
        case "formulas":
            formulas.run(rounds, seconds)
        case "memory":
            memory.run(rounds, options.quick)
        case "fits":
            solvers.real_data(version, options.peers)
        case "defaults":
            models.defaults(version)
        case "processes":
            models.processes(version, options.quick)
        case "workloads":
            solvers.workloads(options.quick)
        case "sinkhorn":
            solvers.sinkhorn(version, options.peers, rounds)
        case "transport":
            transport.run(version)
        case "graphs":
            graphs.run(version)
        case "tables":
            tables.run()
        case "python":
            programs.run(version, rounds, seconds)
        case "operators":
            operators.run(version)
        case "selections":
            costs.selections(rounds, seconds)
        case "pruning":
            pruning.run(rounds, bool(present_peers(["scipy"])))
        case "far-field":
            far_field.run(version, rounds, options.quick)
        case "sweep":
            if options.plot and not version("matplotlib"):
                raise RunnerError(
                    "--plot needs matplotlib, which pip could not install"
                )
            widths = sweep.QUICK_WIDTHS if options.quick else sweep.WIDTHS
            sweep.run(
                widths, rounds, seconds / 8, SWEEP_PICTURE if options.plot else None
            )


def main() -> int:
    options = parse_options()
    sections = [name for name in SECTIONS if name in options.names or not options.names]
    if set(options.names) & set(CASES) and not {"race", "cuda"} & set(sections):
        sections.insert(0, "race")
    SCRATCH.mkdir(parents=True, exist_ok=True)
    level = describe_machine()
    status = 0
    for section in sections:
        paragraph(f"## {section}")
        try:
            run_section(section, options, level)
        except RunnerError as error:
            paragraph(f"Failed: {error}")
            status = 1
    return status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except RunnerError as failure:
        sys.exit(f"error: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)
