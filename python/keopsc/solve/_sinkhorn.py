"""The Sinkhorn divergence."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from .. import _native
from .._engine import Costs, Engine, resolve
from .._inputs import for_solver
from ._model import Outcome, Progress


@dataclass(frozen=True)
class Divergence:
    """A Sinkhorn divergence. Each pair is for x, then for y."""

    value: float
    potentials: tuple[NDArray[Any], NDArray[Any]]
    weight_gradients: tuple[NDArray[Any], NDArray[Any]]
    point_gradients: tuple[NDArray[Any] | None, NDArray[Any] | None]
    outcome: Outcome
    costs: Costs


def sinkhorn(
    x: Any,
    y: Any,
    blur: float = 0.05,
    *,
    a: Any = None,
    b: Any = None,
    scaling: float = 0.5,
    reach: float | None = None,
    gradients: tuple[bool, bool] = (False, False),
    extra_iterations: int = 0,
    tolerance: float | None = None,
    truncation: float | None = None,
    accuracy: float | None = None,
    progress: Progress | None = None,
    engine: Engine | str | None = None,
) -> Divergence:
    """The debiased Sinkhorn divergence between two clouds of points, for the cost |x - y|²/2.

    Args:
        blur: The finest length that counts.
        a, b: The weights of x and of y. The default is equal weights that add up to 1.
        scaling: The ratio of each blur to the one before.
        reach: For the unbalanced form, about the furthest that mass travels.
        gradients: Whether to compute the gradient by x, and by y.
        extra_iterations: The most iterations at the last blur, until the marginals are within `tolerance`.
        truncation: Lets each log-sum skip far pairs that move it by at most this much.
        accuracy: Lets each log-sum interpolate, as in `keopsc.Reduction`.
    """
    settings = {
        "scaling": scaling,
        "reach": reach,
        "gradients": gradients,
        "extra_iterations": extra_iterations,
        "tolerance": tolerance,
        "truncation": truncation,
        "accuracy": accuracy,
    }
    x, y, a, b = for_solver(x=x, y=y, a=a, b=b)
    facts = _native.sinkhorn(resolve(engine), [(x, a), (y, b)], blur, settings, progress)
    facts.update(outcome=Outcome(*facts["outcome"]), costs=Costs(**facts["costs"]))
    return Divergence(**facts)
