"""Runs programs that were written for pykeops, unedited.

Call `install()` before they import it, or start them as `python -m keopsc.compat program.py`.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .._keops import options

__all__ = ["install"]

_TOP, _DENSE = f"{__name__}._pykeops", f"{__name__}._dense"
_LIBRARIES = ("numpy", "torch")
_INNER = ("operations", "generic", "generic.generic_red", "generic.generic_ops", "lazytensor", "lazytensor.LazyTensor")

_SAME = {f"pykeops.{lib}{inner}": f"keopsc.{lib}{inner}" for lib in _LIBRARIES for inner in ("", ".cluster")}
"""The modules that are ours under another name."""
_VIEWS: dict[str, str | None] = {
    "pykeops": _TOP,
    "pykeops.config": _TOP,
    "pykeops.common": None,
    "pykeops.common.gpu_utils": _TOP,
    "pykeops.common.lazy_tensor": f"{__name__}._generic",
    **{f"pykeops.{lib}.utils": _DENSE for lib in _LIBRARIES},
    **{f"pykeops.{lib}.{inner}": f"keopsc.{lib}" for lib in _LIBRARIES for inner in _INNER},
    "keopscore": _TOP,
    "keopscore.config": _TOP,
    "keopscore.config.config": _TOP,
}
"""The modules that take their names from one of ours. Of the names set in them, only `gpu_available` has an effect."""
_SHIMS = os.path.join(os.path.dirname(__file__), "_shims")
"""A folder of modules named pykeops and keopscore, which call `install` in another interpreter."""


class _View(ModuleType):
    def __getattr__(self, name: str) -> Any:
        path, source = f"{self.__name__}.{name}", _VIEWS[self.__name__]
        if path in _SAME or path in _VIEWS:
            return importlib.import_module(path)
        if source is not None and (name in ("__version__", "__all__") or not name.startswith("_")):
            value = getattr(importlib.import_module(source), name, self)
            if value is not self:
                return value
        raise AttributeError(f"`{path}` is not supported by keopsc, which stands in for pykeops")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "gpu_available":
            options.may_use_gpu = bool(value)
        super().__setattr__(name, value)


class _Importer:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if name in _SAME or name in _VIEWS:
            return ModuleSpec(name, _Importer, is_package=True)  # type: ignore[arg-type]
        # A test runner may look for pykeops's own tests, in a folder that it names.
        if name.rpartition(".")[0] in _VIEWS and not path:
            raise ModuleNotFoundError(f"`{name}` is not supported by keopsc, which stands in for pykeops", name=name)
        return None

    @staticmethod
    def create_module(spec: ModuleSpec) -> ModuleType:
        return _View(spec.name) if spec.name in _VIEWS else ModuleType(spec.name)

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        if module.__name__ in _SAME:
            sys.modules[module.__name__] = importlib.import_module(_SAME[module.__name__])


def install() -> None:
    """Makes `import pykeops` give `keopsc.numpy` and `keopsc.torch`, whether or not pykeops is installed.

    It acts on this process, and through `sys.path` and `PYTHONPATH` on the workers and interpreters that it starts from
    now on. Calling it again does nothing.
    """
    for name in ("pykeops", "keopscore"):
        if sys.modules.get(name) is not None and not isinstance(sys.modules[name], _View):
            raise RuntimeError(f"{name} has been imported already: call keopsc.compat.install() before that")
    if _Importer not in sys.meta_path:
        sys.meta_path.insert(0, _Importer)
    if _SHIMS not in sys.path:
        # Not first, since `python -m keopsc.compat` and multiprocessing keep that place for the program's folder.
        sys.path.insert(1, _SHIMS)
    inherited = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    if _SHIMS not in inherited:
        os.environ["PYTHONPATH"] = os.pathsep.join([_SHIMS, *inherited])
    importlib.import_module("pykeops")
    importlib.import_module("keopscore")
