"""Lists of neighbours, layers over them, molecular forces, and single queries.

Run as a script, it does one job and prints its figures.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from processes import HERE, package_jobs
from report import at_least, at_most, table

CHANNELS = 32


def best(work: Callable[[], Any], rounds: int = 3) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(once() for _ in range(rounds))


def cloud(count: int) -> tuple[np.ndarray, float]:
    """Points in the unit cube, and the radius that holds about 30."""
    points = np.random.default_rng(0).random((count, 3))
    return points, (30 / count / (4 / 3 * np.pi)) ** (1 / 3)


def radius() -> list[float]:
    """In f64, as SciPy is. Each time includes making the tree."""
    from keopsc import Reduction
    from scipy.spatial import cKDTree

    x, r = cloud(1_000_000)
    near = Reduction("SqDist(x,y)<=r*r", "ArgWhere", i="x", j="y")
    ours = best(lambda: near(x=x, y=x, r=r))
    lists: list[Any] = []
    balls = best(
        lambda: lists.extend(
            cKDTree(x).query_ball_point(x, r, workers=-1, return_sorted=True)
        ),
        1,
    )
    if not np.array_equal(near(x=x, y=x, r=r).indices, np.concatenate(lists)):
        sys.exit("the lists differ")
    return [ours, balls]


def layer(tool: str) -> list[float]:
    """The seconds and the bytes of a step, and a sum of its gradients to compare."""
    import torch
    from keopsc import Reduction

    x, r = cloud(100_000)
    pairs = Reduction("SqDist(x,y)<=r*r", "ArgWhere", i="x", j="y")(x=x, y=x, r=r)
    sources, targets = torch.from_numpy(pairs.edge_index())
    torch.manual_seed(0)
    sizes = (len(x), CHANNELS), (CHANNELS, 2 * CHANNELS), (CHANNELS, CHANNELS)
    h, U, V = arrays = [(torch.randn(own) / 8).requires_grad_() for own in sizes]
    weights = torch.randn(len(x), CHANNELS)
    conv = Reduction("MatVecMult(V,ReLU(MatVecMult(U,Concat(h,g-h))))", i="h", j="g")

    def step(rows: int = len(x)) -> Any:
        if tool == "keopsc":
            own = pairs.offsets[: rows + 1], pairs.indices[: pairs.offsets[rows]]
            found = conv(h=h[:rows], g=h, U=U.ravel(), V=V.ravel(), pairs=own)
        else:
            i, j = (own[: pairs.offsets[rows]] for own in (targets, sources))
            own = h.index_select(0, i)
            edges = torch.cat([own, h.index_select(0, j) - own], 1)
            messages = torch.relu(edges @ U.T) @ V.T
            found = torch.zeros(rows, CHANNELS).index_add(0, i, messages)
        return torch.autograd.grad(found, arrays, weights[:rows])

    step(1000)
    # This resets the peak of resident memory.
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = resident_peak()
    seconds = best(step)
    check = sum(own.double().abs().sum() for own in step())
    return [seconds, resident_peak() - before, float(check)]


def resident_peak() -> int:
    with open("/proc/self/status") as file:
        return next(1024 * int(own.split()[1]) for own in file if "VmHWM" in own)


def forces() -> list[float]:
    sys.path.append(str(HERE.parent / "examples"))
    import argon_krypton as liquid  # type: ignore[import-not-found]

    def seconds(atoms: int) -> float:
        random, side = np.random.default_rng(0), (atoms / liquid.DENSITY) ** (1 / 3)
        species = random.integers(0, 2, atoms)
        fixed = {"s": species, "t": species, "side": side, "cutoff": liquid.CUTOFF}
        fixed["table"] = liquid.mixing_table().astype(np.float32)
        # Atoms move, so no step has the order of the last.
        clouds = [(side * random.random((atoms, 3))).astype("f") for _ in range(4)]
        return best(lambda: liquid.FORCES(fixed, x=(x := clouds.pop()), y=x), 4)

    return [seconds(100_000), seconds(1_000_000)]


def query() -> list[float]:
    from keopsc import Reduction

    y = cloud(1_000_000)[0].astype(np.float32)
    queries = np.random.default_rng(1).random((2000, 1, 3), np.float32)
    kept, dense = (
        Reduction("SqDist(x,y)", "ArgKMin", k=10, i="x", j="y", prune=prune)
        for prune in (None, False)
    )
    search = kept.search(y=y)
    if any((search(x=x) != dense(x=x, y=y)).any() for x in queries[:20]):
        sys.exit("the neighbours differ")
    return [
        best(lambda: [search(x=x) for x in queries]) / len(queries),
        best(lambda: [dense(x=x, y=y) for x in queries[:50]]) / 50,
    ]


def run(install: Callable[[str], str | None]) -> None:
    ask = package_jobs(__file__, install, "scipy", "torch==2.13.*")
    ours, scipy = ask("radius")
    fused, stored = (ask("layer", tool) for tool in ("keopsc", "torch"))
    if abs(fused[2] / stored[2] - 1) > 1e-3:
        sys.exit("the layer's gradients differ")
    (few, many), (kept, dense) = ask("forces"), ask("query")
    rows = [
        ("30 neighbours of a million points, s", ours, scipy, "cKDTree", 3),
        ("A layer, forward and backward, s", fused[0], stored[0], "torch", 2),
        ("The same, MB", fused[1] / 1e6, stored[1] / 1e6, "torch", 10),
        ("One query of a million points, µs", kept * 1e6, dense * 1e6, "dense", 100),
    ]
    table(
        ["Job", "keopsc", "Against", "Ratio", "Target"],
        [
            [
                name,
                f"{own:.4g}",
                f"{peer}: {other:.4g}",
                f"{other / own:.1f}",
                at_least(other / own, target),
            ]
            for name, own, other, peer, target in rows
        ],
    )
    table(
        ["Lennard-Jones forces", "100000 atoms", "A million", "Ratio", "Target"],
        [
            [
                "Seconds",
                f"{few:.3g}",
                f"{many:.3g}",
                f"{many / few:.1f}",
                at_most(many / few, 13),
            ]
        ],
    )


if __name__ == "__main__":
    jobs: dict[str, Any] = {own.__name__: own for own in (radius, layer, forces, query)}
    print(json.dumps(jobs[sys.argv[1]](*sys.argv[2:])))
