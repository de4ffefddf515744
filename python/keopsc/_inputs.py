"""Inputs as people hold them: tables, nested lists and NumPy's scalars."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from ._routine import Routine


class Untyped(np.ndarray):
    """The numbers of a table or a nested list, which take the precision of the arrays beside them."""

    columns: list[Any] | None = None


def is_table(value: Any) -> bool:
    """Whether it is a nested list, or something like a DataFrame or a Series."""
    if isinstance(value, (list, tuple)):
        return len(value) > 0 and isinstance(value[0], (list, tuple, np.ndarray))
    if isinstance(value, (float, int)) or hasattr(type(value), "__dlpack__"):
        return isinstance(value, Untyped)
    is_array = (
        isinstance(value, np.generic) or hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")
    )
    return hasattr(value, "__array__") and not is_array


def keeping_digits(name: str, values: Any) -> Any:
    """Refuses whole numbers that float64 would round, such as times in nanoseconds."""
    array = np.asarray(values) if hasattr(values, "__array__") or isinstance(values, (list, tuple)) else np.empty(0)
    if array.dtype.kind in "iu" and array.dtype.itemsize == 8:
        for value in map(int, array[(array > 2**53) | (array < -(2**53))]):
            if float(value) != value:
                raise ValueError(f"{value} in `{name}` has more digits than float64 holds: subtract an offset")
    return values


def _floats(name: str, subject: str, values: Any) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(f"the rows of {subject} have different lengths") from None
    # pandas's types that allow missing values have the kind of their numbers.
    if getattr(getattr(values, "dtype", None), "kind", array.dtype.kind) not in "biuf":
        raise TypeError(f"{subject} has dtype {getattr(values, 'dtype', array.dtype)}, and must hold numbers")
    if array.dtype == object:
        return np.asarray(values.astype(float))
    return array if array.dtype == np.float32 else keeping_digits(name, array).astype(float, copy=False)


def numbers_of(name: str, table: Any) -> Untyped:
    """They are float32 if all the columns are, and else float64."""
    if isinstance(table, Untyped):
        return table
    if not hasattr(table, "columns") or not hasattr(table, "items"):
        return _floats(name, f"`{name}`", table).view(Untyped)
    columns = [_floats(name, f"the column {label!r} of `{name}`", column) for label, column in table.items()]
    numbers = (np.stack(columns, axis=1) if columns else np.empty(table.shape)).view(Untyped)
    numbers.columns = list(table.columns)
    return numbers


def in_one_order(tables: Sequence[Any]) -> list[Any]:
    """Tables that have the same columns in different orders get the order of the first."""
    orders: dict[frozenset[Any], list[Any]] = {}

    def ordered(table: Any) -> Any:
        own = table.columns if isinstance(table, Untyped) else None
        if own is None or len(set(own)) < len(own):
            return table
        first = orders.setdefault(frozenset(own), own)
        return table if first == own else table[:, [own.index(label) for label in first]]

    return [ordered(table) for table in tables]


def for_solver(**arrays: Any) -> list[Any]:
    """A solver's arrays may differ in their types, and may hold labels and counts."""

    def read(name: str, value: Any) -> Any:
        if value is None or type(value).__name__ == "Tensor":
            return value
        is_whole = isinstance(value, np.ndarray) and value.dtype.kind in "biu"
        return numbers_of(name, value) if is_whole or isinstance(value, (list, tuple)) or is_table(value) else value

    values = in_one_order([read(name, value) for name, value in arrays.items()])
    return [np.asarray(value) if isinstance(value, Untyped) else value for value in values]


def _is_loose(value: Any) -> bool:
    return value.ndim == 0 if type(value) is np.ndarray else is_table(value)


def adopted(routine: Routine, arrays: Sequence[Any]) -> Sequence[Any]:
    """Gives tables and nested lists the dtype, and the library, of the arrays beside them."""
    for array in arrays:
        kind = type(array)
        if (
            (array.ndim == 0)
            if kind is np.ndarray
            else kind is not float and kind.__name__ != "Tensor" and is_table(array)
        ):
            return adopted_by_name([variable.name for variable in routine.variables], arrays)
    return arrays


def adopted_by_name(names: Sequence[str], arrays: Sequence[Any]) -> list[Any]:
    typed = [array for array in arrays if not _is_loose(array) and not isinstance(array, np.generic)]
    like = next((array for array in typed if hasattr(array, "dtype")), None)
    values = in_one_order(
        [
            array if not _is_loose(array) else array[()] if type(array) is np.ndarray else numbers_of(name, array)
            for name, array in zip(names, arrays, strict=True)
        ]
    )
    tables = {place: np.asarray(value) for place, value in enumerate(values) if isinstance(value, Untyped)}
    for place, table in tables.items():
        dtype = str(np.result_type(*tables.values()) if like is None else like.dtype)
        if dtype.endswith(("float16", "float32")):
            table = _in_float32(names[place], table)
        if hasattr(like, "new_tensor"):
            values[place] = like.new_tensor(np.ascontiguousarray(table))  # type: ignore[union-attr]
        else:
            values[place] = table.astype(getattr(like, "dtype", dtype) if "float" in dtype else float, copy=False)
    return values


def _in_float32(name: str, table: NDArray[Any]) -> NDArray[Any]:
    """It is rounded, but not so far that it loses digits before the point."""
    with np.errstate(over="ignore"):
        rounded = table.astype(np.float32, copy=False)
    for value in table[(np.abs(table) >= 2**24) & (np.abs(table) < 2**64) & (rounded != table)][:1]:
        raise ValueError(
            f"{value} in `{name}` would lose digits in the arrays' float32: use float64 arrays, or subtract an offset"
        )
    return rounded
