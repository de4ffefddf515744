"""The interface of `pykeops.torch`, for torch tensors, with autograd."""

from __future__ import annotations

from typing import Any, ClassVar

from .._keops import genred as _genred
from .._keops import lazy as _lazy
from .._keops.library import Library as _Library
from .._tracing import is_compiling as _is_compiling
from . import _library, _transport, cluster  # noqa: F401
from ._library import OPERATORS as _OPERATORS

__all__ = [
    "ComplexLazyTensor",
    "Genred",
    "KernelSolve",
    "LazyTensor",
    "Pm",
    "Vi",
    "Vj",
    "cluster",
    "generic_argkmin",
    "generic_argmin",
    "generic_logsumexp",
    "generic_sum",
]


class Genred(_genred.Genred):
    __doc__ = _genred.Genred.__doc__
    _library: ClassVar[_Library] = _library


class KernelSolve(_genred.KernelSolve):
    __doc__ = _genred.KernelSolve.__doc__
    _library: ClassVar[_Library] = _library


class LazyTensor(_lazy.LazyTensor):
    __doc__ = _lazy.LazyTensor.__doc__
    _library: ClassVar[_Library] = _library

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """`torch.compile` gives an operator with a tensor on either side to torch, which passes it on to this."""
        found = [meaning for known, meaning in _OPERATORS if function is known]
        if not found or len(args) != 2 or kwargs:
            return NotImplemented
        method, is_reflected = found[0]
        # It swaps the operands of `lazy @ tensor`, and does not say so.
        if is_reflected or method == "__matmul__" and _is_compiling() and not isinstance(args[0], LazyTensor):
            args = args[1], args[0]
        if isinstance(args[0], LazyTensor):
            return getattr(args[0], method)(args[1])
        return NotImplemented if method == "__matmul__" else getattr(LazyTensor(args[0]), method)(args[1])


class ComplexLazyTensor(_lazy.ComplexLazyTensor, LazyTensor):
    __doc__ = _lazy.ComplexLazyTensor.__doc__


LazyTensor._classes = (LazyTensor, ComplexLazyTensor)


def Vi(x_or_ind: Any, dim: int | None = None) -> _lazy.LazyTensor:
    """A variable of i, from an (N, D) array, or from its position in a later call and its dimension."""
    return _lazy.variable(LazyTensor, x_or_ind, dim, 0)


def Vj(x_or_ind: Any, dim: int | None = None) -> _lazy.LazyTensor:
    """A variable of j, from an (M, D) array, or from its position in a later call and its dimension."""
    return _lazy.variable(LazyTensor, x_or_ind, dim, 1)


def Pm(x_or_ind: Any, dim: int | None = None) -> _lazy.LazyTensor:
    """A parameter, from numbers or a (D) array, or from its position in a later call and its dimension."""
    return _lazy.variable(LazyTensor, x_or_ind, dim, 2)


_shorthands = _genred.Shorthands(Genred)
generic_sum, generic_logsumexp = _shorthands.generic_sum, _shorthands.generic_logsumexp
generic_argmin, generic_argkmin = _shorthands.generic_argmin, _shorthands.generic_argkmin
