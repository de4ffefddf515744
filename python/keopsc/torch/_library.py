"""torch as a `Library`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _autograd, _solve, _tensors

ARRAY: type[Any] = Tensor
run, solve, to_numpy = _autograd.run, _solve.solve, _tensors.to_numpy


def dtype_name(array: Tensor) -> str:
    return str(array.dtype).removeprefix("torch.")


def as_real(array: Tensor) -> Tensor:
    return torch.view_as_real(array.resolve_conj()).flatten(-2)


def as_complex(array: Tensor) -> Tensor:
    return torch.complex(array[..., 0::2], array[..., 1::2])


def from_numpy(array: Any, like: Any) -> Tensor:
    return torch.as_tensor(array, device=getattr(like, "device", None))


def add_rows(rows: Tensor, labels: Any, count: int) -> Tensor:
    return rows.new_zeros((count, *rows.shape[1:])).index_add(0, from_numpy(labels, rows), rows)
