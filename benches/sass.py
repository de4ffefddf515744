"""Counts the machine instructions that a GPU thread runs for a pair in the hot loop."""

from __future__ import annotations

import os
import re
import subprocess
from collections import Counter
from dataclasses import dataclass, replace

from cases import CASES
from processes import SCRATCH, Keopsc, RunnerError
from report import at_most, paragraph, table

# Each is a case, with its precision and the most instructions that a pair may take.
COUNTED = [
    ("gauss3", "exact", 9.6),
    ("cauchy3", "exact", None),
    ("laplace3", "exact", None),
    ("grad3", "exact", None),
    ("lse3", "exact", 11.5),
    ("knn3", "exact", 9),
    ("gauss64", "exact", 20),
    ("attention64", "exact", 40),
    ("attention64", "tf32", None),
    ("attention64", "bf16", 20),
    ("grad128", "exact", None),
]
KNOWN = CASES | {"grad128": replace(CASES["grad3"], dim=128)}
GROUPS = {
    "FP32": ("FADD", "FMUL", "FFMA"),
    "MUFU": ("MUFU",),
    "HMMA": ("HMMA",),
    "LDS": ("LDS", "LDSM"),
}
ARITHMETIC = (*GROUPS["FP32"], "MUFU", "HMMA")
INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]{4,}\*/\s+(@\S+\s+)?([A-Z0-9_]+)([^;]*);")


@dataclass(frozen=True)
class Instruction:
    opcode: str
    successors: tuple[int, ...]


def read_instructions(listing: str) -> list[Instruction]:
    places: dict[str, int] = {}
    lines: list[tuple[str, ...]] = []
    for line in listing.splitlines():
        if line.startswith(".L") and line.endswith(":"):
            places[line[:-1]] = len(lines)
        elif match := INSTRUCTION.match(line):
            lines.append(match.groups(""))
    code = []
    for place, (predicate, opcode, operands) in enumerate(lines):
        successors = []
        if opcode == "BRA":
            successors += [places[label] for label in re.findall(r"\.L\w+", operands)]
        is_conditional = predicate or (opcode == "BRA" and "," in operands)
        goes_on = is_conditional or opcode not in ("BRA", "EXIT", "RET")
        if goes_on and place + 1 < len(lines):
            successors.append(place + 1)
        code.append(Instruction(opcode, tuple(successors)))
    return code


def paths_from(code: list[Instruction], start: int, barred: int = -1) -> dict[int, int]:
    """For each place that `start` reaches, the one before it on a shortest path."""
    before, frontier = {start: start}, [start]
    for place in frontier:
        for successor in code[place].successors:
            if successor not in before and successor != barred:
                before[successor] = place
                frontier.append(successor)
    return before


def shortest_trips(code: list[Instruction]) -> dict[int, list[int]]:
    """For the head of each loop, the shortest way round it, which skips rare work."""
    live = paths_from(code, 0)
    heads = {to for at in live for to in code[at].successors if to != at + 1}
    trips = {}
    for head in heads:
        # A jump closes a loop if it cannot be reached but through the loop's head.
        outside, before = paths_from(code, 0, barred=head), paths_from(code, head)
        ends = [at for at in before if head in code[at].successors]
        if ends := [at for at in ends if at not in outside]:
            trip = [ends[0]]
            while trip[-1] != head:
                trip.append(before[trip[-1]])
            trips[head] = trip
    return trips


def hot_loop(code: list[Instruction], dim: int, pairs: int) -> Counter[str]:
    """The opcodes of one trip of the loop that has the most arithmetic of its own.

    A loop over components is no whole trip. It is counted as often as it must run for
    the `dim` components, inside the loop that holds it.
    """
    trips = shortest_trips(code)

    def opcodes(places: list[int]) -> Counter[str]:
        return Counter(code[place].opcode for place in places)

    def inner_heads(head: int) -> list[int]:
        holds = (other for other in trips if other in trips[head] and other != head)
        return [other for other in holds if len(trips[other]) < len(trips[head])]

    def own_arithmetic(head: int) -> int:
        nested = {place for inner in inner_heads(head) for place in trips[inner]}
        counts = opcodes([place for place in trips[head] if place not in nested])
        return sum(counts[opcode] for opcode in ARITHMETIC)

    if not trips:
        raise RunnerError("the kernel has no loop")
    if dim <= 3:
        return opcodes(trips[max(trips, key=own_arithmetic)])

    # A wide Gaussian has one exponential for each pair, which marks the whole trip.
    whole = [head for head in trips if opcodes(trips[head])["MUFU"] >= pairs]
    if not whole:
        raise RunnerError(f"no loop has the exponentials of {pairs} pairs")
    head = min(whole, key=lambda head: len(trips[head]))
    counts = opcodes(trips[head])
    for inner in inner_heads(head):
        body = opcodes(trips[inner])
        # An m16n8k8 product does 32 multiplications a thread, a third of them in each
        # part of a split TF32 product.
        products = body["FFMA"] + body["HMMA"] * 32 / 3
        missing = pairs * dim - counts["FFMA"] - counts["HMMA"] * 32 / 3 + pairs
        for _ in range(round(missing / products) if products else 0):
            counts += body
    return counts


def count(name: str, precision: str, target: float | None) -> list[object]:
    case = KNOWN[name]
    name += "" if precision == "exact" else f"-{precision}"
    cubin = SCRATCH / f"{name}.cubin"
    with Keopsc(replace(case.job(), precision=precision)) as keopsc:
        answer = keopsc.ask("emit", target="sm_90", path=str(cubin))
    over_pairs = r"for each \w, over \w\n.*register tile of (\d+) by (\d+)"
    tile = re.search(over_pairs, answer["explanation"])
    if not tile:
        raise RunnerError(f"the explanation of {name} gives no register tile")
    pairs = int(tile[1]) * int(tile[2])
    command = [os.environ["KEOPSC_NVDISASM"], str(cubin)]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    cubin.with_suffix(".sass").write_text(listing)

    code = read_instructions(listing)
    counts = hot_loop(code, case.dim, pairs)
    groups = [sum(counts[opcode] for opcode in group) for group in GROUPS.values()]
    total = counts.total()
    registers = re.search(
        r"EIATTR_REGCOUNT[^@]*@\(pairs_.*?\.word\s+(\w+)", listing, re.DOTALL
    )
    return [
        name,
        f"{tile[1]} x {tile[2]}",
        *(f"{part / pairs:.2f}" for part in (*groups, total - sum(groups), total)),
        at_most(total / pairs, target) if target else "",
        int(registers[1], 16) if registers else "?",
        counts["LDL"] + counts["STL"],
        at_most(counts["LDG"] + counts["STG"], 0),
    ]


def run() -> None:
    paragraph(
        "These are counts, not timings: SASS instructions for a pair, on the shortest"
        " way round the hot loop of the large-N kernel for sm_90. That way inserts no"
        " neighbour and rescales no sum. The last two columns have one trip's loads and"
        " stores of local and of global memory. The listings are in target/benches."
    )
    header = [
        "Case",
        "Tile",
        *GROUPS,
        "Other",
        "Total",
        "Target",
        "Registers",
        "Spills",
        "Global",
    ]
    table(header, [count(*own) for own in COUNTED])
