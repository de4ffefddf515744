"""The interface of `pykeops.numpy`, for NumPy arrays."""

from __future__ import annotations

from typing import Any, ClassVar

from .._keops import genred as _genred
from .._keops import lazy as _lazy
from .._keops.library import Library as _Library
from . import _library, cluster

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
