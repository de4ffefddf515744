"""The operations of a lazy tensor that give another."""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .expression import Expression
from .graph import Leaf

if TYPE_CHECKING:
    from .lazy import LazyTensor

_COMPLEX = {"+": "ComplexAdd", "-": "ComplexSubtract", "*": "ComplexMult", "/": "ComplexDivide"}


def _common(name: str, widths: Sequence[int]) -> int:
    if len(set(widths) - {1}) > 1:
        raise ValueError(f"the operands of `{name}` must have one dimension or be scalars, not {list(widths)}")
    return max(widths)


def _listed(values: Sequence[int]) -> str:
    return str([operator.index(value) for value in values])


def _elementwise(name: str, arity: int = 1) -> Callable[..., LazyTensor]:
    def method(self: Operations, *others: Any, **named: Any) -> LazyTensor:
        others = (*others, *(named[key] for key in sorted(named)))
        if len(others) != arity - 1 or named.keys() - {"other", "other1", "other2"}:
            raise TypeError(f"`{name}` takes {arity - 1} more operands, not {len(others)}")
        return self._call(name, others)

    method.__doc__ = f"`{name}` of each component."
    return method


def _to_scalar(name: str) -> Callable[..., LazyTensor]:
    def method(self: Operations) -> LazyTensor:
        return self._call(name, ndim=1)

    method.__doc__ = f"`{name}` of the components."
    return method


def _arithmetic(symbol: str, is_reversed: bool = False) -> Callable[..., LazyTensor]:
    template = f"{{}}{symbol}{{}}"

    def method(self: Operations, other: Any) -> LazyTensor:
        left, right = (self._wrap(other), self) if is_reversed else (self, self._wrap(other))
        if not left.is_complex and not right.is_complex:
            ndim = left.ndim if left.ndim == right.ndim else _common(symbol, (left.ndim, right.ndim))
            return self._make(template, (left, right), ndim)
        if symbol not in _COMPLEX:
            raise NotImplementedError(f"`{symbol}` is not supported for complex LazyTensors")
        ndim = 2 * _common(symbol, (left._width, right._width))
        if symbol == "*" and 1 in (left.ndim, right.ndim) or symbol == "/" and right.ndim == 1:
            return self._make(template, (left, right), ndim, True)
        operands = tuple(side if side.is_complex else side.real2complex() for side in (left, right))
        return self._make(f"{_COMPLEX[symbol]}({{}},{{}})", operands, ndim, True)

    return method


class Operations(Expression):
    def _call(
        self, name: str, others: Sequence[Any] = (), ndim: int | None = None, tail: str = "", is_complex: bool = False
    ) -> LazyTensor:
        """An operator of real operands. They broadcast, unless the result's dimension is given."""
        operands = (self, *map(self._wrap, others))
        if any(operand.is_complex for operand in operands):
            raise NotImplementedError(f"`{name}` is not supported for complex LazyTensors")
        if ndim is None:
            ndim = _common(name, [operand.ndim for operand in operands]) if others else self.ndim
        return self._make(f"{name}({{}}{',{}' * len(others)}{tail})", operands, ndim, is_complex)

    __add__ = addop = _arithmetic("+")
    __sub__ = subop = _arithmetic("-")
    __mul__ = mulop = _arithmetic("*")
    __truediv__ = divop = _arithmetic("/")
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_arithmetic(symbol, is_reversed=True) for symbol in "+-*/")
    __lt__, __le__, __gt__, __ge__ = map(_arithmetic, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_arithmetic, ("==", "!="))  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]

    exp, log, xlogx, sqrt, rsqrt = map(_elementwise, ("Exp", "Log", "XLogX", "Sqrt", "Rsqrt"))
    sin, cos, asin, acos, atan, sinxdivx = map(_elementwise, ("Sin", "Cos", "Asin", "Acos", "Atan", "SinXDivX"))
    abs, sign, step, relu, normalize = map(_elementwise, ("Abs", "Sign", "Step", "ReLU", "Normalize"))
    atan2, clamp, ifelse = _elementwise("Atan2", 2), _elementwise("Clamp", 3), _elementwise("IfElse", 3)
    sqnorm2, norm2 = map(_to_scalar, ("SqNorm2", "Norm2"))
    # pykeops lacks these.
    tan, sinh, cosh, tanh, erf = map(_elementwise, ("Tan", "Sinh", "Cosh", "Tanh", "Erf"))
    log1p, expm1, sigmoid, softplus = map(_elementwise, ("Log1p", "Expm1", "Sigmoid", "Softplus"))

    def __abs__(self) -> LazyTensor:
        return self.abs()

    def __neg__(self) -> LazyTensor:
        return self._make("-{}", (self,), self.ndim, self.is_complex)

    def __pos__(self) -> LazyTensor:
        return self._copy()

    def __pow__(self, other: Any) -> LazyTensor:
        if isinstance(other, numbers.Real):
            if other in (2, 0.5, -0.5):
                return self._call({2: "Square", 0.5: "Sqrt", -0.5: "Rsqrt"}[float(other)])
            # An exponent that is being tuned may pass through whole numbers, and must not compile at each.
            if isinstance(other, numbers.Integral) or other in range(-4, 5):
                return self._call("Pow", tail=f",{int(other)}")  # type: ignore[call-overload]
        return self._call("Powf", [other])

    def __rpow__(self, other: Any) -> LazyTensor:
        return self._wrap(other)._call("Powf", [self])

    def power(self, other: Any) -> LazyTensor:
        return self**other

    def square(self) -> LazyTensor:
        return self**2

    def sinc(self) -> LazyTensor:
        """sin(πx)/(πx)."""
        return self._call("SinXDivX", tail="*pi")

    def mod(self, modulus: Any, offset: Any = 0) -> LazyTensor:
        """The remainder from `offset` up to `offset + modulus`."""
        return self._call("Mod", [modulus, offset])

    def round(self, other: int = 0) -> LazyTensor:
        """Rounds to this many decimal places."""
        return self._call("Round", tail=f",{operator.index(other)}")

    def _paired(self, name: str, other: Any) -> LazyTensor:
        other = self._wrap(other)
        _common(name, (self.ndim, other.ndim))
        return self._call(name, [other], 1)

    def __or__(self, other: Any) -> LazyTensor:
        """The dot product."""
        return self._paired("Scalprod", other)

    __ror__ = __or__

    def sqdist(self, other: Any) -> LazyTensor:
        return self._paired("SqDist", other)

    def norm(self, dim: int = -1) -> LazyTensor:
        if dim not in (-1, self.dim() - 1):
            raise ValueError(f"`norm` is only supported along the last axis, not along {dim}")
        return self.norm2()

    def weightedsqnorm(self, other: Any) -> LazyTensor:
        """The squared norm under a scalar, a diagonal or a full matrix."""
        weights = self._wrap(other)
        if weights.ndim not in (1, self.ndim, self.ndim**2):
            raise ValueError(f"the weights must have dimension 1, {self.ndim} or {self.ndim**2}, not {weights.ndim}")
        return weights._call("WeightedSqNorm", [self], 1)

    def weightedsqdist(self, g: Any, s: Any) -> LazyTensor:
        return (self - g).weightedsqnorm(s)

    def softdtw_sqdist(self, other: Any, gamma: Any) -> LazyTensor:
        return self._call("SoftDTW_SqDist", [other, gamma], 1)

    def difference_matrix(self, other: Any) -> LazyTensor:
        """self[k] - other[l], row by row."""
        other = self._wrap(other)
        return self.tensorprod([1.0] * other.ndim) - self._wrap([1.0] * self.ndim).tensorprod(other)

    def elem(self, i: int) -> LazyTensor:
        """Component i."""
        return self.extract(i, 1)

    def extract(self, i: int, d: int) -> LazyTensor:
        """The d components from i on."""
        i, d, parts = operator.index(i), operator.index(d), 1 + self.is_complex
        if i < 0 or d < 1 or i + d > self._width:
            raise ValueError(f"components {i}:{i + d} are out of bounds for dimension {self._width}")
        return self._make(f"Extract({{}},{parts * i},{parts * d})", (self,), parts * d, self.is_complex)

    def __getitem__(self, key: Any) -> LazyTensor:
        if isinstance(key, tuple):
            *leading, key = key
            is_whole = all(isinstance(part, slice) and part == slice(None) for part in leading)
            if not (is_whole and len(leading) == self.dim() - 1 or len(leading) == 1 and leading[0] is Ellipsis):
                raise ValueError("indexing a LazyTensor is only supported along its last axis")
        if isinstance(key, numbers.Integral):
            return self.elem(int(key) + (self._width if int(key) < 0 else 0))
        if not isinstance(key, slice) or key.step not in (None, 1):
            raise ValueError(f"indexing a LazyTensor by {key!r} is not supported: use a number, or a slice of step 1")
        bounds = (key.start or 0, self._width if key.stop is None else key.stop)
        start, stop = (bound + self._width if bound < 0 else bound for bound in bounds)
        return self.extract(start, stop - start)

    __iter__ = None

    def one_hot(self, D: int) -> LazyTensor:
        if self.ndim != 1:
            raise ValueError(f"`one_hot` needs a scalar, not dimension {self.ndim}")
        return self._call("OneHot", ndim=D, tail=f",{operator.index(D)}")

    def bspline(self, x: Any, k: int = 0) -> LazyTensor:
        """Every B-spline of degree k on these knots, at the scalar x."""
        return self._call("BSpline", [x], self.ndim - k - 1, f",{operator.index(k)}")

    def concat(self, other: Any) -> LazyTensor:
        sides: tuple[Operations, ...] = (self, self._wrap(other))
        if sides[0].is_complex != sides[1].is_complex:
            sides = tuple(side if side.is_complex else side.real2complex() for side in sides)
        return self._make("Concat({},{})", sides, sides[0].ndim + sides[1].ndim, sides[0].is_complex)

    @staticmethod
    def concatenate(tuple_of_lt: Sequence[LazyTensor], axis: int = -1) -> LazyTensor:
        if len(tuple_of_lt) == 0:
            raise ValueError("there is nothing to concatenate")
        joined = functools.reduce(lambda left, right: left.concat(right), tuple_of_lt)
        if axis not in (-1, joined.dim() - 1):
            raise ValueError(f"concatenation is only supported along the last axis, not along {axis}")
        return joined

    @staticmethod
    def cat(tuple_of_lt: Sequence[LazyTensor], dim: int = -1) -> LazyTensor:
        return Operations.concatenate(tuple_of_lt, dim)

    def _by_matrix(self, name: str, other: LazyTensor, matrix: int, vector: int) -> LazyTensor:
        if matrix % vector:
            raise ValueError(f"`{name}` cannot multiply a matrix of {matrix} entries and a vector of {vector}")
        return self._call(name, [other], matrix // vector)

    def matvecmult(self, other: Any) -> LazyTensor:
        other = self._wrap(other)
        return self._by_matrix("MatVecMult", other, self.ndim, other.ndim)

    def vecmatmult(self, other: Any) -> LazyTensor:
        other = self._wrap(other)
        return self._by_matrix("VecMatMult", other, other.ndim, self.ndim)

    def tensorprod(self, other: Any) -> LazyTensor:
        other = self._wrap(other)
        return self._call("TensorProd", [other], self.ndim * other.ndim)

    def keops_tensordot(
        self,
        other: Any,
        dimfa: Sequence[int],
        dimfb: Sequence[int],
        contfa: Sequence[int],
        contfb: Sequence[int],
        *args: Sequence[int],
    ) -> LazyTensor:
        """Contracts tensors of these shapes over these axes. A last list moves each kept axis to its place."""
        kept = [
            size
            for shape, axes in ((dimfa, contfa), (dimfb, contfb))
            for axis, size in enumerate(shape)
            if axis not in axes
        ]
        tail = "".join(f",{_listed(values)}" for values in (dimfa, dimfb, contfa, contfb, *args))
        return self._call("TensorDot", [other], int(math.prod(kept)), tail)

    def keops_kron(self, other: Any, dimfself: Sequence[int], dimfother: Sequence[int]) -> LazyTensor:
        other = self._wrap(other)
        return self._call("Kron", [other], self.ndim * other.ndim, f",{_listed(dimfself)},{_listed(dimfother)}")

    def _by_variable(self, name: str, variable: Any, ndim: Callable[[int], int], *seed: Any) -> LazyTensor:
        if not isinstance(variable, Expression) or not isinstance(variable._node, Leaf):
            raise ValueError(f"`{name}` differentiates by a variable, and not by an expression")
        return self._call(name, [variable, *seed], ndim(variable.ndim))

    def grad(self, other: LazyTensor, gradin: Any) -> LazyTensor:
        """The transposed Jacobian by the variable `other`, times `gradin`."""
        return self._by_variable("Grad", other, lambda dim: dim, gradin)

    def diff(self, other: LazyTensor, diffin: Any) -> LazyTensor:
        """The Jacobian by the variable `other`, times `diffin`."""
        return self._by_variable("Diff", other, lambda _: self.ndim, diffin)

    def grad_matrix(self, other: LazyTensor) -> LazyTensor:
        return self._by_variable("GradMatrix", other, lambda dim: self.ndim * dim)

    def divergence(self, var: LazyTensor) -> LazyTensor:
        return self._by_variable("Divergence", var, lambda _: 1)

    def laplacian(self, var: LazyTensor) -> LazyTensor:
        return self._by_variable("Laplacian", var, lambda _: 1)

    def trace_operator(self, var: LazyTensor) -> LazyTensor:
        return self._by_variable("TraceOperator", var, lambda _: 1)

    def factorize(self, other: Any) -> LazyTensor:
        """The same expression: repeated parts are always computed once."""
        return self._copy()

    def auto_factorize(self) -> LazyTensor:
        return self._copy()

    def real2complex(self) -> LazyTensor:
        return self._call("Real2Complex", ndim=2 * self.ndim, is_complex=True)

    def imag2complex(self) -> LazyTensor:
        return self._call("Imag2Complex", ndim=2 * self.ndim, is_complex=True)

    def exp1j(self) -> LazyTensor:
        return self._call("ComplexExp1j", ndim=2 * self.ndim, is_complex=True)

    def _spell(self, parts: Sequence[Any], template: str, dimres: int | None, is_complex: bool | None) -> LazyTensor:
        operands = tuple(map(self._wrap, parts))
        ndim = dimres or max(operand.ndim for operand in operands)
        is_complex = any(operand.is_complex for operand in operands) if is_complex is None else is_complex
        return self._make(template, operands, ndim, is_complex)

    def unary(
        self,
        operation: str,
        dimres: int | None = None,
        opt_arg: Any = None,
        opt_arg2: Any = None,
        is_complex: bool | None = None,
    ) -> LazyTensor:
        """Any operator of the formula language. `dimres` is the dimension of its result, if that differs."""
        tail = "".join(f",{argument}" for argument in (opt_arg, opt_arg2) if argument is not None)
        return self._spell([self], f"{operation}({{}}{tail})", dimres, is_complex)

    def binary(
        self,
        other: Any,
        operation: str,
        is_operator: bool = False,
        dimres: int | None = None,
        dimcheck: str | None = "sameor1",
        opt_arg: Any = None,
        opt_pos: str = "last",
        rversion: bool = False,
        is_complex: bool | None = None,
    ) -> LazyTensor:
        """As `unary`, for two operands. The compiler checks their dimensions."""
        parts, slots = [other, self] if rversion else [self, other], ["{}", "{}"]
        if opt_arg is not None:
            place = 1 if opt_pos == "middle" else 2
            slots.insert(place, "{}" if isinstance(opt_arg, Expression) else str(opt_arg))
            parts[place:place] = [opt_arg] if isinstance(opt_arg, Expression) else []
        template = operation.join(slots) if is_operator else f"{operation}({','.join(slots)})"
        return self._spell(parts, template, dimres, is_complex)

    def ternary(
        self,
        other1: Any,
        other2: Any,
        operation: str,
        dimres: int | None = None,
        dimcheck: str | None = "sameor1",
        opt_arg: Any = None,
    ) -> LazyTensor:
        """As `unary`, for three operands."""
        tail = "" if opt_arg is None else f",{opt_arg}"
        return self._spell([self, other1, other2], f"{operation}({{}},{{}},{{}}{tail})", dimres, None)
