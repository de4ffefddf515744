"""Lazy tensors, and their reductions."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._inputs import adopted, is_table, numbers_of
from .._routine import destinations
from .._system import System
from .._tracing import shape_of
from . import graph, options
from .genred import needed_terms, results, routine_of
from .graph import Leaf, Operation
from .operations import Operations

_AT_CALL = ("backend", "device_id", "ranges", "out", "alpha", "eps")
_OF_THE_CODE_GENERATOR = {"init", "join", "promote", "get_tools", "tools", "new_variable_index", "separate_kwargs"}


class Pending(NamedTuple):
    """A reduction or a system that waits for its call."""

    reduce: str
    axis: int
    k: int | None
    weight: LazyTensor | None
    keywords: dict[str, Any]
    unknown: Leaf | None = None
    right_side: LazyTensor | None = None


def _reduction(name: str) -> Callable[..., Any]:
    def method(self: LazyTensor, axis: int | None = None, dim: int | None = None, **kwargs: Any) -> Any:
        return self.reduction(name, axis=axis, dim=dim, **kwargs)

    method.__doc__ = f"The `{name}` reduction over i or j. The keywords are those of `reduction`."
    return method


def _ranking(name: str) -> Callable[..., Any]:
    def method(self: LazyTensor, K: int, axis: int | None = None, dim: int | None = None, **kwargs: Any) -> Any:
        return self.reduction(name, opt_arg=K, axis=axis, dim=dim, **kwargs)

    method.__doc__ = f"The `{name}` reduction over i or j. The keywords are those of `reduction`."
    return method


def _along_any_axis(name: str) -> Callable[..., Any]:
    def method(self: LazyTensor, axis: int = -1, dim: int | None = None, **kwargs: Any) -> Any:
        axis = axis if dim is None else dim
        if axis not in (-1, self.dim() - 1):
            return self.reduction(name, axis=axis, **kwargs)
        if name == "Sum" and self.is_complex:
            return self._make("ComplexSum({})", (self,), 2, True)
        return self._call(name, ndim=1)

    method.__doc__ = f"`{name}` of the components, which is lazy, or the reduction over i or j."
    return method


class LazyTensor(Operations):
    """A symbolic (..., N, M, D) array, which is computed only as it is reduced over i or j.

    It is made from:

    - an array of shape (..., N, 1, D), (..., 1, M, D) or (..., 1, 1, D);
    - one of shape (N, D) with `axis=0`, or (M, D) with `axis=1`;
    - a number, a list, or an array of shape (D), as a parameter;
    - (position, dimension, category), as an argument of a later call.
    """

    sum, min, max, argmin, argmax = map(_along_any_axis, ("Sum", "Min", "Max", "ArgMin", "ArgMax"))
    sum_reduction, min_reduction, max_reduction = map(_reduction, ("Sum", "Min", "Max"))
    argmin_reduction, argmax_reduction = map(_reduction, ("ArgMin", "ArgMax"))
    __min__, __max__ = min, max
    min_argmin = min_argmin_reduction = _reduction("Min_ArgMin")
    max_argmax = max_argmax_reduction = _reduction("Max_ArgMax")
    Kmin = Kmin_reduction = _ranking("KMin")
    argKmin = argKmin_reduction = _ranking("ArgKMin")
    Kmin_argKmin = Kmin_argKmin_reduction = _ranking("KMin_ArgKMin")

    def logsumexp(self, axis: int | None = None, dim: int | None = None, weight: Any = None, **kwargs: Any) -> Any:
        """log Σ weight·exp(self) over i or j, without overflow."""
        weight = kwargs.pop("other", None) if weight is None else weight
        return self.reduction("LogSumExp", other=weight, axis=axis, dim=dim, **kwargs)

    def sumsoftmaxweight(self, weight: Any, axis: int | None = None, dim: int | None = None, **kwargs: Any) -> Any:
        """Σ weight·exp(self) / Σ exp(self) over i or j, without overflow."""
        return self.reduction("SumSoftMaxWeight", other=weight, axis=axis, dim=dim, **kwargs)

    logsumexp_reduction, sumsoftmaxweight_reduction = logsumexp, sumsoftmaxweight

    def reduction(
        self,
        reduction_op: str,
        other: Any = None,
        opt_arg: int | None = None,
        axis: int | None = None,
        dim: int | None = None,
        call: bool = True,
        is_complex: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Reduces over i or j, whose axes follow the batch axes. The other keywords are those of `Genred` and its call.

        With symbolic variables, or without `call`, the result is a LazyTensor to be called with their arrays.
        """
        result = self._copy()
        weight = None if other is None else self._wrap(other)
        if weight is not None:
            result._inherit(weight)
        axis = axis if dim is None else dim
        if not isinstance(axis, (int, numbers.Integral)) or (axis := int(axis)) - result.nbatchdims not in (0, 1):
            if axis not in (-3, -2):
                first = result.nbatchdims
                raise ValueError(f"`axis` must be {first} for i or {first + 1} for j, not {axis}")
            axis += result.dim()
        is_linear = reduction_op == "Sum" or reduction_op == "SumSoftMaxWeight" and not self.is_complex
        if (self.is_complex or weight is not None and weight.is_complex) and not is_linear:
            raise NotImplementedError(f"the `{reduction_op}` reduction is not supported for complex LazyTensors")
        result._pending = Pending(reduction_op, axis - result.nbatchdims, opt_arg, weight, kwargs)
        return result._finish((), {}, may_wait=True) if call else result

    def solve(self, other: Any, var: LazyTensor | None = None, call: bool = True, **kwargs: Any) -> Any:
        """Solves (alpha + self)·a = other, as `KernelSolve` does. With `var`, self is linear in that instead."""
        if is_table(other):
            other = numbers_of("other", other)
            other = self._classes[0](other, axis=0 if other.ndim < 3 else None)
        is_plain = self._library.is_array(other) and other.ndim >= 2
        b = self._classes[0](other[..., None, :]) if is_plain and other.ndim > 2 else other
        b = self._classes[0](other, axis=0) if is_plain and other.ndim == 2 else b
        b = self._wrap(b)
        if self.is_complex or b.is_complex:
            raise NotImplementedError("`solve` is not supported for complex LazyTensors")
        if b.ni is not None and b.nj is not None:
            raise ValueError("the right side must vary with only one of i and j")
        if var is None:
            var = self._classes[0]()
            axis = 0 if b.nj is not None or b.axis == 1 else 1
            var._node, var.ndim = Leaf(Operation(""), None, b.ndim, axis), b.ndim
            result = self * var
        else:
            result = self._copy()
        if not isinstance(var._node, Leaf) or var._node.axis == 2:
            raise ValueError("`var` must be a variable of i or of j")
        result._pending = Pending("Sum", var._node.axis, None, None, kwargs, var._node, b)
        return result._finish((), {}, may_wait=True) if call else result

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs a reduction or a solve that waits for the arrays of its symbolic variables."""
        return self._finish(args, kwargs, may_wait=False)

    @property
    def callfun(self) -> Callable[..., Any]:
        """What a call runs. It takes the same arrays, and then others in the place of `variables`."""
        if self._pending is None:
            raise AttributeError("callfun")

        def call(*args: Any, **kwargs: Any) -> Any:
            return self._finish(args, kwargs, may_wait=False, replaces=True)

        return call

    @property
    def kwargs(self) -> dict[str, Any]:
        """The keywords for `callfun`."""
        return {} if self._pending is None else dict(self._pending.keywords)

    def _finish(self, args: tuple[Any, ...], keywords: dict[str, Any], may_wait: bool, replaces: bool = False) -> Any:
        if self._pending is None:
            raise ValueError("only the result of a reduction or of `solve` can be called")
        reduce, axis, k, weight, earlier, unknown, b = self._pending
        text = self._text()
        needed = [leaf for leaf in text.leaves if unknown is None or not leaf.is_same(unknown)]
        needed += [] if b is None else graph.text_of(b._node).leaves
        positions = [leaf.position for leaf in needed if leaf.position is not None]
        if positions and may_wait:
            return self
        skipped = unknown.position if unknown is not None and unknown.position not in positions else None
        places = [place for place in range(max([-1, *positions]) + 1) if place != skipped]
        # In pykeops's `callfun`, a right side that is an array comes first.
        has_right_side = replaces and b is not None and not places
        held = [place for place, leaf in enumerate(text.leaves) if leaf.array is not None] if replaces else []
        count = len(places) + int(has_right_side)
        # The expression's own numbers may be left out.
        least = count + len([place for place in held if not isinstance(text.leaves[place].source, list)])
        if not least <= len(args) <= count + len(held):
            raise TypeError(f"the LazyTensor takes {count + len(held)} arrays, not {len(args)}")
        given = {place: args[number] for number, place in enumerate(places)}

        keywords = {"backend": self.backend or "auto", "ranges": self.ranges, **earlier, **keywords}
        at_call = {name: keywords.pop(name) for name in _AT_CALL if name in keywords}
        routine = routine_of(text.formula, text.aliases, reduce, axis, k, text.weight, options.numerics(**keywords))
        arrays = [leaf.array if leaf.position is None else given.get(leaf.position) for leaf in text.leaves]
        for number, array in enumerate(args[count:]):
            arrays[held[number]] = array
        if unknown is None or b is None:
            ready, out = adopted(routine, arrays), destinations(at_call.pop("out", None))
            setting = options.setting(axis, needed_terms(routine, ready, axis, k), **at_call)
            if self.is_complex or weight is not None and weight.is_complex:
                if out is not None:
                    raise NotImplementedError("`out` is not supported for complex LazyTensors")
                return self._library.as_complex(self._library.run(routine, setting, ready, None)[0])
            return results(routine, self._library.run(routine, setting, ready, out))

        linear = [place for place, leaf in enumerate(text.leaves) if leaf.is_same(unknown)]
        if not linear:
            raise ValueError("the expression does not depend on `var`")
        arrays[linear[0]] = args[0] if has_right_side else b._values(given)
        alpha, eps = at_call.pop("alpha", 1e-10), at_call.pop("eps", None)
        system = System(routine, options.setting(axis, 0, **at_call), linear[0], eps)
        return self._library.solve(system, adopted(routine, arrays), alpha)

    def _values(self, given: dict[int, Any]) -> Any:
        """The (..., points, D) array of an expression of one index."""
        text = graph.text_of(self._node)
        arrays = [given.get(leaf.position, leaf.array) for leaf in text.leaves]  # type: ignore[arg-type]
        if self.axis in (0, 1):
            return arrays[0]
        axis = int(all(leaf.axis != 1 for leaf in text.leaves))
        routine = routine_of(text.formula, text.aliases, "Sum", axis, None, None, options.numerics())
        return self._library.run(routine, options.setting(axis, 0), adopted(routine, arrays), None)[0]

    def __matmul__(self, v: Any, **kwargs: Any) -> Any:
        """The product by an array of shape (M) or (..., M, columns)."""
        if self._width != 1:
            raise ValueError(f"`@` needs a LazyTensor of scalars, and this one has dimension {self._width}")
        if is_table(v):
            v = numbers_of("v", v)
        elif not self._library.is_array(v):
            raise TypeError(f"`@` multiplies a LazyTensor by a {self._library.ARRAY}, not a {type(v).__name__}")
        shape = shape_of(v)
        if not shape or self.nj not in (None, shape[max(len(shape) - 2, 0)]):
            raise ValueError(f"`v` has shape {shape}, and the LazyTensor has shape {self.shape}")
        matrix: Any = v[:, None] if len(shape) == 1 else v  # type: ignore[index]
        columns = self._classes[0](matrix, axis=1) if matrix.ndim == 2 else self._classes[0](matrix[..., None, :, :])
        if self._dtype and columns._dtype and columns._dtype != self._dtype:
            raise ValueError(f"`v` has dtype {columns.dtype}, and the LazyTensor has {self.dtype}")
        out = kwargs.get("out")
        if out is not None and len(shape) == 1 and out.ndim == self.nbatchdims + 1:
            kwargs["out"] = out[..., None]
        product = (self * columns).reduction("Sum", axis=-2, **kwargs)
        return product[..., 0] if len(shape) == 1 else product

    def matvec(self, v: Any) -> Any:
        """`self @ v`, for SciPy's `aslinearoperator`. NumPy's array gives NumPy's, in this tensor's precision."""
        if not isinstance(v, np.ndarray):
            return self @ v
        if np.iscomplexobj(v) and not self.is_complex:
            return self.matvec(v.real) + 1j * self.matvec(v.imag)
        like = next((array for array in self.variables if self._library.is_array(array)), None)
        return self._library.to_numpy(self @ self._library.from_numpy(np.array(v, self.dtype or float), like))

    def rmatvec(self, v: Any) -> Any:
        """The product of the adjoint."""
        return (self.T.conj() if self.is_complex else self.T).matvec(v)

    def fixvariables(self) -> LazyTensor:
        """The same expression: variables get their places as it is reduced."""
        return self._copy()

    def lt_constructor(self, x: Any = None, axis: int | None = None, is_complex: bool = False) -> LazyTensor:
        return self._classes[0](x, axis, is_complex)

    def __getattr__(self, name: str) -> Any:
        if name in _OF_THE_CODE_GENERATOR:
            raise AttributeError(f"`LazyTensor.{name}` is internal to pykeops, and is not supported by keopsc")
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


class ComplexLazyTensor(LazyTensor):
    """A LazyTensor of complex numbers. `LazyTensor` gives one for complex input."""

    is_complex = True

    def _parts(self, name: str) -> LazyTensor:
        return self._make(f"{name}({{}})", (self,), self._width)

    @property
    def real(self) -> LazyTensor:
        return self._parts("ComplexReal")

    @property
    def imag(self) -> LazyTensor:
        return self._parts("ComplexImag")

    def angle(self) -> LazyTensor:
        return self._parts("ComplexAngle")

    def abs(self) -> LazyTensor:  # type: ignore[override]
        return self._parts("ComplexAbs")

    def conj(self) -> LazyTensor:
        return self._make("Conj({})", (self,), self.ndim, True)

    def exp(self) -> LazyTensor:  # type: ignore[override]
        return self._make("ComplexExp({})", (self,), self.ndim, True)

    def sqnorm2(self) -> LazyTensor:  # type: ignore[override]
        return self._make("SqNorm2({})", (self,), 1)

    def norm2(self) -> LazyTensor:  # type: ignore[override]
        return self._make("Norm2({})", (self,), 1)

    def __pow__(self, other: Any) -> LazyTensor:
        if not isinstance(other, numbers.Integral) or other == 0:
            raise NotImplementedError("only whole powers other than 0 are supported for complex LazyTensors")
        power: LazyTensor = self._copy()
        for bit in bin(abs(int(other)))[3:]:
            power = power * power * self if bit == "1" else power * power
        return power if int(other) > 0 else 1 / power


def variable(lazy: type[LazyTensor], x_or_ind: Any, dim: int | None, axis: int) -> LazyTensor:
    """For `Vi`, `Vj` and `Pm`."""
    return lazy(x_or_ind, axis=axis) if dim is None else lazy((x_or_ind, dim, axis))
