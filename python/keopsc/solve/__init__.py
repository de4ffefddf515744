"""Solvers: a kernel operator, Falkon, kernel ridge regression and optimal transport.

Arrays have one row for each point, and are read in place; one on a GPU is also copied to the host. The points' dtype
sets the precision, but float64 is used where targets, or the points of a prediction, would lose digits in float32.
Results are NumPy arrays.
Each solver keeps to its engine's budget, and stops on Ctrl-C.
"""

from ._coupling import Coupling
from ._model import Kernel, Model, Outcome, Process, Progress
from ._operator import Operator
from ._regression import Cholesky, Falkon, Ridge
from ._sinkhorn import sinkhorn
from ._transport import Divergence

__all__ = [
    "Cholesky",
    "Coupling",
    "Divergence",
    "Falkon",
    "Kernel",
    "Model",
    "Operator",
    "Outcome",
    "Process",
    "Progress",
    "Ridge",
    "sinkhorn",
]

# A pickle names its class's module, so that must be the public one.
for _class in Cholesky, Coupling, Divergence, Falkon, Kernel, Model, Operator, Outcome, Process, Ridge:
    _class.__module__ = __name__
