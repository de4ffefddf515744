"""Runs docs/recipes.md, and draws its pictures into docs/images.

Run it at the root, with the package, matplotlib and the command installed.
"""

import re
import subprocess
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

PAGE = Path("docs/recipes.md").read_text()
IMAGES = Path("docs/images")


def code(heading: str, language: str) -> str:
    """The first block of this language under the heading."""
    section = PAGE[PAGE.index(heading) :]
    return re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)[0]


def run(heading: str) -> dict[str, Any]:
    names: dict[str, Any] = {}
    exec(code("# Recipes", "python") + code(heading, "python"), names)  # noqa: S102
    return names


def save(name: str) -> None:
    plt.savefig(IMAGES / name, dpi=80, bbox_inches="tight")
    plt.close()


def k_means() -> None:
    own = run("## k-means")
    atoms, order = own["atoms"], own["atoms"][:, 0].argsort()[::-1]
    plt.figure(figsize=(4.5, 4.5))
    plt.scatter(*atoms[order, 1:].T, c=own["labels"][order], s=8, cmap="tab10", vmax=9)
    plt.axis("equal")
    plt.axis("off")
    save("k-means.png")


def spline() -> None:
    own = run("## A spline")
    axis, samples = np.linspace(0, 1, 200), own["samples"]
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    heights = own["spline"](x=grid, y=samples, a=own["weights"])
    plt.figure(figsize=(4.5, 4.5))
    plt.contourf(axis, axis, heights.reshape(200, 200), 20)
    plt.scatter(*samples.T, c="white", s=6)
    save("spline.png")


def process() -> None:
    own = run("## A Gaussian process")
    times = np.linspace(0, 10, 300)
    mean, std = own["process"].predict(times[:, None], return_std=True)
    plt.figure(figsize=(8, 3))
    plt.fill_between(times, mean - 2 * std, mean + 2 * std, alpha=0.25)
    plt.plot(times, mean)
    plt.scatter(own["times"], own["values"], c="black", s=8)
    save("process.png")


if __name__ == "__main__":
    k_means()
    spline()
    process()
    subprocess.run(["bash", "-ec", code("## A density map", "sh")], check=True)
    Path("density.png").replace(IMAGES / "density.png")
