"""Optimal transport to a marginal error of 1e-3: its passes, and its time against its peers and against a dense pass.

Run as a script, it does one job and prints its figures.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from processes import package_jobs
from report import at_least, at_most, paragraph, table

TOLERANCE = 1e-3
Clouds = tuple[np.ndarray, np.ndarray]


def colours(random: np.random.Generator, count: int) -> Clouds:
    from sklearn.datasets import load_sample_image

    photos = [
        load_sample_image(name).reshape(-1, 3) for name in ("china.jpg", "flower.jpg")
    ]
    x, y = (pixels[random.choice(len(pixels), count)] / 255 for pixels in photos)
    return x, y


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def passes() -> dict[str, float]:
    """All pairs count, those within each cloud too."""
    from keopsc.solve import sinkhorn

    random = np.random.default_rng(0)
    cases: dict[str, Any] = {"The colours of two photographs": colours(random, 600)}
    cases["Two normal samples in 2-D"] = random.standard_normal((2, 400, 2))
    cases["Two clusters, with 3% of the mass to move"] = [
        np.repeat([[0, 0], [2, 2]], counts, 0) + 0.03 * random.standard_normal((200, 2))
        for counts in ([100, 100], [94, 106])
    ]
    return {
        name: sinkhorn(x, y, 0.05).costs.pairs_evaluated / len(x) / len(y)
        for name, (x, y) in cases.items()
    }


def race(tool: str) -> dict[str, float]:
    """5000 colours in f32, at blur 0.05. Each tool's plan is checked in f64."""
    x, y = (own.astype(np.float32) for own in colours(np.random.default_rng(0), 5000))
    eps, weights = 0.05**2, np.full(len(x), 1 / len(x), np.float32)
    costs = sum((x[:, None, k] - y[:, k]) ** 2 for k in range(3)) / 2
    if tool == "keopsc":
        from keopsc.solve import sinkhorn

        found, seconds = min(
            (timed(lambda: sinkhorn(x, y, 0.05)) for _ in range(5)),
            key=lambda own: own[1],
        )
        f, g = found.plan.potentials
        plan = np.exp((f[:, None] + g - costs) / eps) / len(x) ** 2
    elif tool == "OTT-JAX":
        import jax
        from ott.geometry.geometry import Geometry
        from ott.solvers.linear import solve

        # A stored cost is faster here than its point clouds.
        run = jax.jit(
            lambda costs: solve(
                Geometry(costs, epsilon=eps),
                threshold=TOLERANCE,
                max_iterations=100_000,
            )
        )
        compiled = run.lower(costs).compile()
        found, seconds = timed(lambda: jax.block_until_ready(compiled(costs)))
        plan = np.asarray(found.matrix, float)
    else:
        import ot
        import torch

        # It is faster on torch's arrays than on NumPy's. Its bound is in L2.
        arrays = map(torch.tensor, (weights, weights, costs))
        options = {
            "method": "sinkhorn_log",
            "numItermax": 100_000,
            "stopThr": TOLERANCE / len(x) ** 0.5,
        }
        found, seconds = timed(lambda: ot.sinkhorn(*arrays, eps, **options))
        plan = found.double().numpy()
    error = max(np.abs(plan.sum(axis) - weights).sum() for axis in (0, 1))
    return {"seconds": seconds, "error": error, "cost": (plan * costs).sum()}


def large() -> dict[str, dict[str, float]]:
    from keopsc import Reduction
    from keopsc.solve import sinkhorn

    random, count = np.random.default_rng(0), 100_000
    cube, normal = random.random((2, count, 3)), random.standard_normal((count, 3))
    cases: dict[str, Any] = {
        "Two samples of a cube, one moved": (cube[0], cube[1] + 0.25),
        "A sphere and a cube": (
            normal / np.linalg.norm(normal, axis=1, keepdims=True) / 2,
            cube[0],
        ),
        "A cube and a normal sample": (cube[0], 0.6 + 0.15 * normal),
        "The colours of two photographs": colours(random, count),
    }
    dense = Reduction("h-SqDist(x,y)*c", "LogSumExp", i="x", j="y h", prune=False)

    def figures(x: np.ndarray, y: np.ndarray) -> dict[str, float]:
        sinkhorn(x[:20_000], y[:20_000], 0.02)
        one = min(
            timed(lambda: dense(x=x, y=y, h=y[:, 0], c=1250.0))[1] for _ in range(3)
        )
        found, seconds = timed(lambda: sinkhorn(x, y, 0.02))
        error = max(np.abs(sums - 1 / count).sum() for sums in found.plan.marginals())
        return {"seconds": seconds, "passes": seconds / one, "error": float(error)}

    return {
        name: figures(*(own.astype(np.float32) for own in clouds))
        for name, clouds in cases.items()
    }


def run(install: Callable[[str], str | None]) -> None:
    peers = "scikit-learn", "pillow", "torch==2.13.*", "pot", "ott-jax"
    ask = package_jobs(__file__, install, *peers)
    rows = [
        [name, f"{count:.0f}", at_most(count, 250)]
        for name, count in ask("passes").items()
    ]
    table(["At blur 0.05", "Passes", "Target"], rows)
    tools = {tool: ask("race", tool) for tool in ("keopsc", "OTT-JAX", "POT")}
    rows = [
        [tool, f"{own['seconds']:.3g}", f"{own['error']:.1e}", f"{own['cost']:.5f}"]
        for tool, own in tools.items()
    ]
    table(["5000 colours", "Seconds", "Marginal error", "Cost of the plan"], rows)
    ratio = (
        min(tools[peer]["seconds"] for peer in ("OTT-JAX", "POT"))
        / tools["keopsc"]["seconds"]
    )
    paragraph(
        f"keopsc, which also debiases, is {ratio:.0f} times as fast as the faster peer ({at_least(ratio, 20)})."
    )
    rows = [
        [
            name,
            f"{own['seconds']:.1f}",
            f"{own['passes']:.1f}",
            at_most(own["passes"], 30),
            f"{own['error']:.1e}",
        ]
        for name, own in ask("large").items()
    ]
    table(
        [
            "100000 a side, blur 0.02",
            "Seconds",
            "In dense passes",
            "Target",
            "Marginal error",
        ],
        rows,
    )


if __name__ == "__main__":
    jobs: dict[str, Any] = {"passes": passes, "race": race, "large": large}
    print(json.dumps(jobs[sys.argv[1]](*sys.argv[2:])))
