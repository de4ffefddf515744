"""The dense kernels of `pykeops.numpy.utils` and `pykeops.torch.utils`, which its examples compare with."""

from __future__ import annotations

from typing import Any

import numpy as np


def differences(x: Any, y: Any) -> Any:
    """x[i] - y[j], with shape (D, N, M)."""
    return x.T[:, :, None] - y.T[:, None, :]


def squared_distances(x: Any, y: Any) -> Any:
    return sum(difference**2 for difference in (x[:, k, None] - y[None, :, k] for k in range(x.shape[1])))


def _log_kernel(xp: Any, x: Any, y: Any, s: Any, kernel: str) -> Any:
    u = squared_distances(x, y) / s**2
    if kernel == "gaussian":
        return -u
    if kernel == "laplacian":
        return -xp.sqrt(u)
    if kernel in ("cauchy", "inverse_multiquadric"):
        return -xp.log1p(u) * (1 if kernel == "cauchy" else 0.5)
    raise ValueError(f"unknown kernel {kernel!r}")


def log_np_kernel(x: Any, y: Any, s: Any, kernel: str) -> Any:
    return _log_kernel(np, x, y, s, kernel)


def np_kernel(x: Any, y: Any, s: Any, kernel: str) -> Any:
    return np.exp(log_np_kernel(x, y, s, kernel))


def grad_np_kernel(x: Any, y: Any, s: Any, kernel: str) -> Any:
    """The kernel's derivative by the squared distance."""
    value, squared = np_kernel(x, y, s, kernel), squared_distances(x, y)
    if kernel == "gaussian":
        return -value / s**2
    if kernel == "laplacian":
        return -value / (2 * s * np.sqrt(squared))
    return -value / (s**2 + squared) * (1 if kernel == "cauchy" else 0.5)


def np_kernel_sphere(nalpha: Any, nbeta: Any, s: Any, kernel: str) -> Any:
    """A kernel between unit vectors, of their cosine or of its square."""
    powers = {"linear": 1, "binet": 2, "gaussian_oriented": 1, "gaussian_unoriented": 2}
    if kernel not in powers:
        raise ValueError(f"unknown kernel {kernel!r}")
    closeness = (nalpha @ nbeta.T) ** powers[kernel]
    return np.exp(2 * (closeness - 1) / s**2) if kernel.startswith("gaussian") else closeness


def torch_kernel(x: Any, y: Any, s: Any, kernel: str) -> Any:
    import torch

    return _log_kernel(torch, x, y, s, kernel).exp()


def log_sum_exp(mat: Any, axis: int = 0) -> Any:
    return np.logaddexp.reduce(mat, axis=axis)


def WarmUpGpu() -> None:
    """There is nothing to do."""
