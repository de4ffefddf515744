"""The base classes of `pykeops.common.lazy_tensor`, for `isinstance`."""

from .._keops.lazy import ComplexLazyTensor as ComplexGenericLazyTensor
from .._keops.lazy import LazyTensor as GenericLazyTensor

__all__ = ["ComplexGenericLazyTensor", "GenericLazyTensor"]
