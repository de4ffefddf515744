"""The top level of `pykeops`, and its `config`."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.util
import os
from typing import Any

from .. import _engine, _native
from .._keops import options

__version__ = "2.3"
verbose = False
default_device_id = 0


def set_verbose(val: bool) -> None:
    """keopsc prints nothing in any case."""


def clean_pykeops(recompile_jit_binaries: bool = True) -> None:
    """There is nothing to clean: an entry of the cache is checked whenever it is loaded."""


def set_build_folder(path: str | os.PathLike[str] | None = None) -> None:
    """Sets the folder of compiled kernels."""
    current: dict[str, Any] = {} if _engine._configured is None else dataclasses.asdict(_engine._configured)
    current["cache_dir"] = path
    _engine.configure(**current)


def get_build_folder() -> str:
    """The folder of compiled kernels."""
    chosen = _engine._configured and _engine._configured.cache_dir or os.environ.get("KEOPSC_CACHE")
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.fspath(chosen or os.path.join(home, "keopsc"))


def _check_bindings(library: str) -> None:
    x = importlib.import_module(library).asarray([[0.0], [3.0]])
    genred = importlib.import_module(f"keopsc.{library}").Genred("SqDist(x,y)", ["x=Vi(1)", "y=Vj(1)"])
    if genred(x, x).tolist() != [[9.0], [9.0]]:
        raise RuntimeError(f"keopsc gives a wrong sum with {library}")
    print(f"keopsc works with {library}")


def test_numpy_bindings() -> None:
    """Runs a small sum, and prints that it worked."""
    _check_bindings("numpy")


def test_torch_bindings() -> None:
    """Runs a small sum, and prints that it worked."""
    _check_bindings("torch")


def check_health(infos: str = "all") -> None:
    """Prints the GPUs, and runs a small sum. `keopsc doctor` says more."""
    show_cuda_status()
    test_numpy_bindings()


def show_cuda_status() -> None:
    """Prints the number of GPUs."""
    print(f"keopsc sees {_native.gpu_count()} GPUs")


def get_gpu_number() -> int:
    return _native.gpu_count()


def __getattr__(name: str) -> Any:
    # Counting GPUs starts the driver, which a program that is about to fork may not want.
    if name in ("gpu_available", "use_cuda"):
        return options.may_use_gpu and _native.gpu_count() > 0
    if name in ("numpy_found", "torch_found"):
        return importlib.util.find_spec(name.removesuffix("_found")) is not None
    raise AttributeError(name)
