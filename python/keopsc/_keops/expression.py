"""The base of a lazy tensor: a graph, with the sizes of its arrays."""

from __future__ import annotations

import numbers
import operator
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from .._inputs import Untyped, is_table, numbers_of
from .._shapes import broadcast
from .._tracing import shape_of
from . import graph
from .graph import Leaf, Node, Operation
from .library import Library

if TYPE_CHECKING:
    from .lazy import LazyTensor, Pending

_REALS = ("float16", "bfloat16", "float32", "float64")
_PARTS = {"complex64": "float32", "complex128": "float64"}


class Expression:
    _library: ClassVar[Library]
    _classes: ClassVar[tuple[type[LazyTensor], type[LazyTensor]]]
    """The real and the complex class of this library."""
    is_complex: ClassVar[bool] = False
    # NumPy's operators then leave `array * lazy` to us.
    __array_ufunc__ = None

    _node: Node
    ndim: int
    """The number of real components. As in pykeops, it is not the number of axes."""
    ni: int | None = None
    nj: int | None = None
    batchdims: tuple[int, ...] | None = None
    ranges: Any = None
    """The pairs to keep. Results inherit it."""
    backend: str | None = None
    _dtype: str | None = None
    _pending: Pending | None = None

    def __init__(self, x: Any = None, axis: int | None = None, is_complex: bool = False) -> None:
        if is_complex:
            self._make_complex()
        if x is None:
            return
        if self._library.is_array(x):
            self._hold_array(x, axis)
        elif not isinstance(x, tuple) and is_table(x):
            self._hold_array(numbers_of("x", x), axis)
        elif isinstance(x, tuple):
            if len(x) != 3 or not all(isinstance(n, numbers.Integral) for n in x) or x[0] < 0 or x[2] not in (0, 1, 2):
                raise ValueError(f"a symbolic variable is (position, dimension, category from 0 to 2), not {x}")
            if axis is not None:
                raise ValueError("a symbolic variable has its own category, so it takes no `axis`")
            self._node, self.ndim = Leaf(None, None, int(x[1]), int(x[2]), int(x[0])), int(x[1])
        elif isinstance(x, (numbers.Number, list)):
            if axis not in (None, 2):
                raise ValueError("numbers are parameters, so `axis` must be None or 2")
            self._hold_numbers(x)
        else:
            given = f"{type(x).__module__}.{type(x).__name__}"
            raise TypeError(
                f"this LazyTensor is made from a {self._library.ARRAY}, a number or a list, not from a {given}"
            )

    def _make_complex(self) -> None:
        # `torch.compile` cannot follow a `__new__` that would choose the class.
        if not self.is_complex:
            self.__class__ = self._classes[1]

    def _hold_numbers(self, x: Any) -> None:
        if isinstance(x, int) and not self.is_complex:
            self._node, self.ndim = graph.number(x), 1
            return
        values = x if isinstance(x, list) else [x]
        if not values:
            raise ValueError("a list of parameters cannot be empty")
        if any([isinstance(value, (complex, np.complexfloating)) for value in values]):
            self._make_complex()
        parts = np.array(values, complex).view(float).tolist() if self.is_complex else [float(own) for own in values]
        self._node, self.ndim = Leaf(Operation(""), parts, len(parts), 2), len(parts)

    def _hold_array(self, x: Any, axis: int | None) -> None:
        is_untyped, shape, array = isinstance(x, Untyped), shape_of(x), x
        dtype = "float64" if is_untyped else self._library.dtype_name(x)
        if dtype in _PARTS:
            self._make_complex()
        if is_untyped and len(shape) == 1 and axis in (0, 1):
            shape, array = (*shape, 1), x[:, None]
        if dtype not in _REALS and dtype not in _PARTS:
            raise TypeError(f"`x` has dtype {dtype}, and a LazyTensor needs real or complex floats")
        if len(shape) >= 3:
            if axis is not None:
                raise ValueError(f"`x` has shape {shape}, which says what it varies with, so it takes no `axis`")
            if shape[-3] != 1 and shape[-2] != 1:
                raise ValueError(f"`x` has shape {shape}, and needs (..., N, 1, D), (..., 1, M, D) or (..., 1, 1, D)")
            axis = 0 if shape[-3] != 1 else 1 if shape[-2] != 1 else 2
            array = x.squeeze(-2 - axis) if axis < 2 else x.reshape((*shape[:-3], shape[-1]))
            self.batchdims = shape[:-3] or None
        elif len(shape) == 2:
            if axis not in (0, 1, 2):
                raise ValueError(f"`x` has shape {shape}, so `axis` must say if its rows are for i (0) or for j (1)")
            if axis == 2:
                array = x[0] if shape[0] == 1 else x
                self.batchdims = None if shape[0] == 1 else shape[:1]
        elif axis in (None, 2):
            axis, array = 2, x if shape else x.reshape(1)
        else:
            raise ValueError(f"`x` has shape {shape}, so it is a parameter: a variable of i or j needs (points, D)")
        if self.is_complex:
            array = self._library.as_real(array if dtype in _PARTS else array + 0j)
        shape = shape_of(array)
        self.ni, self.nj = (shape[-2] if axis == 0 else None), (shape[-2] if axis == 1 else None)
        # A tracer may keep the numbers of points open, but the formula has the dimension in its text.
        self.ndim, self._dtype = operator.index(shape[-1]), None if is_untyped else _PARTS.get(dtype, dtype)
        self._node = Leaf(x, array, self.ndim, axis)

    def _wrap(self, value: Any) -> LazyTensor:
        if isinstance(value, self._classes[0]):
            return value
        if isinstance(value, (float, int, numbers.Real)):
            constant = self._classes[0]()
            constant._node = graph.number(int(value) if isinstance(value, np.integer) else value)
            constant.ndim = 1
            return constant
        if value is None:
            raise TypeError("None cannot be an operand of a LazyTensor")
        return self._classes[0](value)

    def _make(self, template: str, operands: tuple[Expression, ...], ndim: int, is_complex: bool = False) -> LazyTensor:
        """The result of an operation, with the sizes, the ranges and the backend of its operands."""
        result = self._classes[int(is_complex)]()
        result._node, result.ndim = Operation(template, [operand._node for operand in operands]), ndim
        for operand in operands:
            result._inherit(operand)
        return result

    def _inherit(self, other: Expression) -> None:
        # Written out, since a loop over the names would take most of the time of building an expression.
        if other.ni is not None:
            self.ni = other.ni if self.ni is None else self._merge("ni", self.ni, other.ni)
        if other.nj is not None:
            self.nj = other.nj if self.nj is None else self._merge("nj", self.nj, other.nj)
        if other._dtype is not None:
            self._dtype = other._dtype if self._dtype is None else self._merge("_dtype", self._dtype, other._dtype)
        if other.batchdims is not None or other.backend is not None or other.ranges is not None:
            for name in ("batchdims", "backend", "ranges"):
                ours, theirs = getattr(self, name), getattr(other, name)
                if theirs is not None:
                    setattr(self, name, theirs if ours is None else self._merge(name, ours, theirs))

    def _merge(self, name: str, ours: Any, theirs: Any) -> Any:
        if name == "ranges":
            if len(ours) == len(theirs) and all([own is theirs[place] for place, own in enumerate(ours)]):
                return ours
            arrays = [[self._library.to_numpy(array) for array in ranges] for ranges in (ours, theirs)]
            if len(ours) == len(theirs) and all(map(np.array_equal, *arrays)):
                return ours
            raise ValueError("the operands have different `ranges`")
        if ours == theirs:
            return ours
        if name == "batchdims":
            batch = broadcast([ours, theirs])
            if batch is None:
                raise ValueError(f"the operands' batch axes, {ours} and {theirs}, do not broadcast")
            return batch
        subject = {"ni": "numbers of i points", "nj": "numbers of j points", "_dtype": "dtypes"}.get(name, "backends")
        raise ValueError(f"the operands have different {subject}: {ours} on the left, and {theirs} on the right")

    def _copy(self) -> Any:
        copy = self._classes[int(self.is_complex)]()
        copy._node, copy.ndim, copy._pending = self._node, self.ndim, self._pending
        copy._inherit(self)
        return copy

    @property
    def _width(self) -> int:
        """The number of components, real or complex."""
        return self.ndim // 2 if self.is_complex else self.ndim

    @property
    def nbatchdims(self) -> int:
        return len(self.batchdims or ())

    @property
    def _shape(self) -> tuple[int, ...]:
        return (*(self.batchdims or ()), *(1 if size is None else size for size in (self.ni, self.nj)), self.ndim)

    @property
    def shape(self) -> tuple[int, ...]:
        """The batch axes, N, M, and the number of components unless that is 1."""
        return self._shape[:-1] if self._width == 1 else (*self._shape[:-1], self._width)

    def dim(self) -> int:
        """The number of axes, with that of the components."""
        return self.nbatchdims + 3

    @property
    def dtype(self) -> str | None:
        if self.is_complex and self._dtype is not None:
            return "complex128" if self._dtype == "float64" else "complex64"
        return self._dtype

    @property
    def axis(self) -> int | None:
        """0, 1 or 2 for a variable of i, a variable of j or a parameter, and None for any other expression."""
        return self._node.axis if isinstance(self._node, Leaf) else None

    @property
    def formula(self) -> str:
        """Its text. The variables are x, y and p with their places, and `numbers`."""
        return graph.text_of(self._node).formula

    def _text(self) -> graph.Text:
        weight = None if self._pending is None else self._pending.weight
        return graph.text_of(self._node, None if weight is None else weight._node)

    @property
    def variables(self) -> tuple[Any, ...]:
        return tuple(leaf.array for leaf in self._text().leaves if leaf.array is not None)

    @property
    def symbolic_variables(self) -> tuple[tuple[int, int, int], ...]:
        return tuple((leaf.position, leaf.dim, leaf.axis) for leaf in self._text().leaves if leaf.position is not None)

    def __repr__(self) -> str:
        text = graph.text_of(self._node)
        formula = text.formula.replace("\n", " ")
        variables = ", ".join(text.aliases)
        return f"keopsc LazyTensor\n    formula: {formula}\n    variables: {variables}\n    shape: {self.shape}"

    def t(self) -> LazyTensor:
        """Swaps i and j."""
        result = self._copy()
        result._node, result.ni, result.nj = graph.transposed(self._node), self.nj, self.ni
        if self.ranges is not None:
            result.ranges = (*self.ranges[3:], *self.ranges[:3])
        return result

    @property
    def T(self) -> LazyTensor:
        return self.t()
