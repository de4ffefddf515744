"""What the interface needs of an array library."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from .._routine import Routine
from .._setting import Setting
from .._system import System


class Library(Protocol):
    ARRAY: str
    """The name of its type."""

    def is_array(self, value: Any, /) -> bool: ...

    def run(self, routine: Routine, setting: Setting, arrays: Sequence[Any], out: Any, /) -> Sequence[Any]: ...

    def solve(self, system: System, arrays: Sequence[Any], alpha: Any, /) -> Any: ...

    def dtype_name(self, array: Any, /) -> str: ...

    def as_real(self, array: Any, /) -> Any:
        """A complex array as a real one, with a last axis twice as long."""

    def as_complex(self, array: Any, /) -> Any: ...

    def to_numpy(self, array: Any, /) -> Any: ...

    def from_numpy(self, array: Any, like: Any, /) -> Any:
        """An array on the device of `like`."""

    def add_rows(self, rows: Any, labels: Any, count: int, /) -> Any:
        """For each label below `count`, the sum of the rows that have it."""
