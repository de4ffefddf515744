"""Kernel reductions from formulas, without the N×M matrix.

    conv = keopsc.Reduction("Exp(-SqDist(x,y)/l)*b", i="x", j="y b")
    a = conv(x=x, y=y, b=b, l=0.5)

The arrays may be NumPy's, torch's or JAX's. `keopsc.solve` and `keopsc.sklearn` have the solvers. `keopsc.numpy` and
`keopsc.torch` have the interface of pykeops, and `keopsc.compat.install()` gives them its name.
"""

import importlib
from types import ModuleType

from . import _threads
from ._engine import Costs, Engine, configure
from ._native import DeviceArray, KeopscWarning, __version__
from ._pairs import Pairs
from ._reduction import Plan, Reduction
from ._search import Search

__all__ = [
    "Costs",
    "DeviceArray",
    "Engine",
    "KeopscWarning",
    "Pairs",
    "Plan",
    "Reduction",
    "Search",
    "__version__",
    "configure",
]

_threads.register()


def __getattr__(name: str) -> ModuleType:
    # Some of these import torch or scikit-learn, which take seconds and may be missing.
    if name in ("compat", "numpy", "sklearn", "solve", "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
