"""Where reductions run."""

from __future__ import annotations

import functools
import json
import operator
import os
import re
import weakref
from dataclasses import dataclass, replace
from typing import Any

from . import _native

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


@dataclass(frozen=True)
class Costs:
    """What a plan or a solver needs, and what it has cost so far. The caller's arrays do not count.

    `measured_error` is the relative error that a plan with an accuracy found in its latest run.
    """

    engine: str
    kernels_compiled: int
    compile_seconds: float
    planned_bytes: int
    peak_bytes: int
    pairs_evaluated: int
    measured_error: float | None = None


@dataclass(frozen=True)
class Engine:
    """A device, with its threads, its loaded kernels and its workspaces. Threads can share it.

    Args:
        device: "auto", "cpu", "interpreter", "cuda", "cuda:1", or several GPUs as "cuda:0,1".
        threads: The most CPU threads for one call. The default is one for each core, or `OMP_NUM_THREADS` if less.
        memory: A budget for the working memory of one call, in bytes or as "512M".
        cache_dir: The folder of compiled kernels.
    """

    device: str = "auto"
    threads: int | None = None
    memory: int | str | None = None
    cache_dir: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        self._open()
        self._describe()

    def _describe(self) -> None:
        threads = None if self.threads is None else operator.index(self.threads)
        folder = None if self.cache_dir is None else os.fsdecode(self.cache_dir)
        self.__dict__["_text"] = text = json.dumps([str(self.device), threads, _bytes(self.memory), folder])
        _described[text] = self

    def _open(self) -> _native.Engine:
        native = self.__dict__.get("_native")
        if native is None:
            threads = None if self.threads is None else whole_number("threads", self.threads)
            native = _native.Engine(str(self.device), threads, _bytes(self.memory), self.cache_dir)
            self.__dict__["_native"] = native
        return native

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name not in ("_native", "_text")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._describe()


def whole_number(name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"`{name}` must be a whole number, not {value!r}") from None
    if not 0 <= number < 1 << 63:
        raise ValueError(f"`{name}` must be from 0 to 2^63, not {value!r}")
    return number


def _bytes(size: int | str | None) -> int | None:
    if isinstance(size, str):
        match = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]?)(?:i?b)?", size.strip().lower())
        if match is None:
            raise ValueError(f"`memory` must be a size such as '512M' or '2G', not {size!r}")
        size = int(float(match[1]) * _UNITS[match[2]])
    return None if size is None else whole_number("memory", size)


_configured: Engine | None = None
_by_device: dict[str | None, _native.Engine] = {}
_described: weakref.WeakValueDictionary[str, Engine] = weakref.WeakValueDictionary()


def configure(
    device: str = "auto",
    *,
    threads: int | None = None,
    memory: int | str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> None:
    """Replaces the default engine, which `keopsc.numpy` and `keopsc.torch` use too. See `Engine` for the settings.

    Arrays that are on a GPU go to that GPU, with the other settings.
    """
    global _configured
    _configured = Engine(device, threads, memory, cache_dir)
    _by_device.clear()
    _native.forget_xla_calls()


def text_of(request: Engine | str | None) -> str:
    """A request as text, for the programs of torch and JAX. It can stand for the request in `resolve`."""
    if isinstance(request, Engine):
        return request._text  # type: ignore[attr-defined]
    if request is not None and not isinstance(request, str):
        raise TypeError(f"`engine` must be an Engine or the name of a device, not {request!r}")
    return request or ""


@functools.lru_cache(maxsize=8)
def _rebuilt(text: str) -> Engine:
    return Engine(*json.loads(text))


def resolve(request: Engine | str | None, gpu: int | None = None) -> _native.Engine:
    """The engine that was asked for, itself or by its device, for arrays on this GPU or on the host."""
    if request is None and gpu is None and None in _by_device:
        return _by_device[None]
    if isinstance(request, Engine):
        return request._open()
    if request is not None and text_of(request).startswith("["):
        return (_described.get(request) or _rebuilt(request))._open()
    if gpu is not None and request in (None, "cuda"):
        request = f"cuda:{gpu}"
    native = _by_device.get(request)
    if native is None:
        if _configured is None:
            engine = Engine(request or "auto")
        else:
            engine = _configured if request in (None, _configured.device) else replace(_configured, device=request)
        native = _by_device[request] = engine._open()
    return native


def _start_child() -> None:
    _native.after_fork(True)
    # A child cannot use its parent's GPU, so "auto" chooses again.
    _by_device.clear()
    if _configured is not None:
        _configured.__dict__.pop("_native", None)


os.register_at_fork(
    before=_native.before_fork, after_in_parent=lambda: _native.after_fork(False), after_in_child=_start_child
)
