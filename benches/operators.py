"""A step on 10 points in torch and in JAX, against the same step in dense arithmetic. Run as a script, it times one."""

from __future__ import annotations

import json
import sys
import timeit
from collections.abc import Callable
from typing import Any

from processes import package_jobs
from report import at_most, paragraph, table

Steps = dict[str, Callable[[], Any]]
# The most that the step of a `Reduction` may take, as a multiple of the dense one.
LIMITS = {"torch": 1.5, "jax": 2.0}


def forms(exp: Callable[[Any], Any], y: Any, b: Any) -> dict[str, Callable[[Any], Any]]:
    import keopsc

    conv = keopsc.Reduction("Exp(-SqDist(x,y)/l)*b", i="x", j="y b")
    return {
        "dense": lambda x: exp(-((x[:, None] - y) ** 2).sum(-1) / 0.5) @ b,
        "Reduction": lambda x: conv(x=x, y=y, b=b, l=0.5),
    }


def torch_steps() -> Steps:
    import torch
    from keopsc.torch import Vi, Vj

    x, y, b = (
        torch.rand(10, 3, requires_grad=True),
        torch.rand(10, 3),
        torch.rand(10, 1),
    )
    functions = forms(torch.exp, y, b)
    functions["LazyTensor"] = lambda x: (-Vi(x).sqdist(Vj(y)) / 0.5).exp() @ b

    def step(function: Callable[[Any], Any]) -> Callable[[], Any]:
        return lambda: function(x).sum().backward()

    return {name: step(function) for name, function in functions.items()}


def jax_steps() -> Steps:
    import jax

    x, y, b = (
        jax.random.uniform(jax.random.key(k), (10, width))
        for k, width in enumerate([3, 3, 1])
    )

    def step(function: Callable[[Any], Any]) -> Callable[[], Any]:
        slope = jax.jit(jax.grad(lambda x: (function(x) ** 2).sum()))
        return lambda: slope(x).block_until_ready()

    return {
        name: step(function) for name, function in forms(jax.numpy.exp, y, b).items()
    }


def best_times(steps: Steps) -> dict[str, float]:
    rounds = [
        [timeit.timeit(step, number=500) / 500 for step in steps.values()]
        for _ in range(15)
    ]
    return dict(zip(steps, map(min, zip(*rounds, strict=True)), strict=True))


def run(install: Callable[[str], str | None]) -> None:
    ask, rows = package_jobs(__file__, install, "torch==2.13.*", "jax"), []
    for library, limit in LIMITS.items():
        times = ask(library)
        for name, seconds in times.items():
            ratio = seconds / times["dense"]
            verdict = at_most(ratio, limit) if name == "Reduction" else ""
            rows.append(
                [library, name, f"{1e6 * seconds:.1f} µs", f"{ratio:.2f}", verdict]
            )
    paragraph(
        "A forward and a backward pass of a Gaussian sum on 10 points. JAX's is under `jit`."
    )
    table(["Library", "Form", "Time", "Of dense", "Target"], rows)


if __name__ == "__main__":
    print(
        json.dumps(best_times({"torch": torch_steps, "jax": jax_steps}[sys.argv[1]]()))
    )
