"""What benches/gpu.py times, and with which runners."""

from __future__ import annotations

from dataclasses import dataclass, replace

from cases import CASES, Case
from race import TOLERANCE

# A training step is the Gaussian sum with its gradients by x, y and b. That by x is checked.
TIMED = {name: CASES[name] for name in ("gauss3", "gauss64", "attention64", "knn3")}
TIMED["step3"] = CASES["grad3"]
TIMED["step128"] = replace(CASES["grad3"], dim=128)
# The most error, of the largest value, at which a peer still computes the same thing.
PEER_TOLERANCES = {"f32": 1e-3, "3×TF32": 1e-3, "TF32": 3e-2, "bf16": 1e-1}


@dataclass(frozen=True)
class Runner:
    name: str
    precision: str = "f32"


FROM_RUST, FROM_TORCH = Runner("keopsc"), Runner("keopsc from torch")


def sized(name: str, size: int) -> Case:
    return replace(TIMED[name], rows=size, columns=size)


def tolerance(name: str, runner: Runner) -> float:
    if runner in (FROM_RUST, FROM_TORCH):
        return TOLERANCE[runner.precision]
    # Among a million points, a product's rounding is 1e-3 of a neighbour's distance.
    return 1e-2 if TIMED[name].kind == "knn" else PEER_TOLERANCES[runner.precision]


def runners(name: str) -> list[Runner]:
    case = TIMED[name]
    # With few dimensions, tensor cores have nothing to gain.
    precisions = ("f32", "TF32") if case.dim > 10 else ("f32",)
    modes = ("torch eager", "torch compiled")
    found = [FROM_TORCH, *(Runner(mode, own) for mode in modes for own in precisions)]
    if case.kind == "grad":
        return found
    if case.dim > 10:
        found += [replace(FROM_RUST, precision=own) for own in ("TF32", "bf16")]
    if case.kind == "attention":
        found += [Runner("torch fused"), Runner("torch fused", "bf16")]
    found.append(Runner("JAX"))
    if case.kind == "gauss":
        wide = [Runner("Triton", "3×TF32"), Runner("Triton", "TF32")]
        found += wide if case.dim > 10 else [Runner("Triton")]
    return [FROM_RUST, *found]
