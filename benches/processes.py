"""Runners, each in a process of its own, so that they share no thread pool."""

from __future__ import annotations

import dataclasses
import json
import os
import select
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from cases import Arrays, Job
from report import progress

HERE = Path(__file__).resolve().parent
SCRATCH = HERE.parent / "target" / "benches"


class RunnerError(Exception):
    """A runner refused a request, or died."""


class Process:
    """Answers each line of JSON with another."""

    def __init__(self, command: list[str], settings: dict[str, str]) -> None:
        self.folder = tempfile.TemporaryDirectory(dir=SCRATCH)
        self.log = Path(self.folder.name, "log")
        with self.log.open("w") as log:
            self.child = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=os.environ | settings,
            )

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *_: object) -> None:
        self.child.kill()
        # Not `communicate`, since a compiler that it started may hold the pipes open.
        with self.child:
            self.folder.cleanup()

    def send(self, message: dict[str, Any]) -> None:
        assert self.child.stdin
        try:
            os.write(self.child.stdin.fileno(), f"{json.dumps(message)}\n".encode())
        except BrokenPipeError:
            # Its last answer, or its log, says why.
            pass

    def ask(self, do: str, **details: Any) -> dict[str, Any]:
        self.send({"do": do, **details})
        return self.receive()

    def receive(self, patience: float | None = None) -> dict[str, Any]:
        """The next answer, unless it takes more seconds than `patience`."""
        assert self.child.stdout
        if not select.select([self.child.stdout], [], [], patience)[0]:
            raise RunnerError("it gave no answer in time")
        line = self.child.stdout.readline()
        if not line:
            last_words = self.log.read_text().strip().splitlines()[-2:]
            raise RunnerError(" ".join(last_words) or f"exit {self.child.wait()}")
        answer = json.loads(line)
        if "error" in answer:
            raise RunnerError(answer["error"])
        return answer


@cache
def build(*targets: str) -> dict[str, str]:
    """Builds in release mode, and gives each target's file.

    Every call selects the workspace and the worker, so that all share one build of the library.
    """
    command = ["cargo", "build", "--release", "--workspace", "--bench=worker", *targets]
    built = subprocess.run(
        [*command, "--message-format=json-render-diagnostics"],
        cwd=HERE.parent,
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    if built.returncode:
        sys.exit(f"error: `{' '.join(command)}` failed")
    messages = map(json.loads, built.stdout.splitlines())
    return {
        message["target"]["name"]: message["filenames"][0]
        for message in messages
        if "filenames" in message and "lib" not in message["target"]["kind"]
    }


def package_jobs(
    script: str, install: Callable[[str], str | None], *peers: str
) -> Callable[..., Any]:
    """Builds the Python package. The result runs a job of the script in a new process."""
    for peer in peers:
        if not install(peer):
            raise RunnerError(f"pip cannot install {peer}")
    package = HERE.parent / "python"
    shutil.copy(build("--lib")["keopsc_native"], package / "keopsc/_native.abi3.so")

    def ask(*job: str) -> Any:
        progress(" ".join(job))
        environment = os.environ | {"PYTHONPATH": str(package)}
        said = subprocess.check_output([sys.executable, script, *job], env=environment)
        # A peer may print a greeting first.
        return json.loads(said.splitlines()[-1])

    return ask


class Keopsc(Process):
    """keopsc, holding one job. Its cache starts empty if `cold`.

    On one GPU, its arrays are there too unless they are `on_host`.
    """

    def __init__(
        self,
        job: Job,
        data: Arrays | None = None,
        device: str = "cpu",
        blocks: list[list[int]] | None = None,
        cold: bool = False,
        on_host: bool = False,
        settings: dict[str, str] | None = None,
    ) -> None:
        self.cache = tempfile.TemporaryDirectory() if cold else None
        cache = {"KEOPSC_CACHE": self.cache.name} if self.cache else {}
        worker = os.environ.get("KEOPSC_BENCH_WORKER") or build()["worker"]
        super().__init__([worker, "serve"], cache | (settings or {}))
        names = [alias.split("=")[0] for alias in job.aliases]
        names += ["e"] if job.gradients else []
        inputs: dict[str, Any] = {}
        for name, array in (data or {}).items():
            if name in names:
                path = Path(self.folder.name, f"{len(inputs)}.raw")
                dtype = np.float64 if job.dtype == "f64" else np.float32
                array.astype(dtype).tofile(path)
                inputs[name] = {"path": str(path), "shape": array.shape}
        setting = {
            "inputs": inputs,
            "device": device,
            "blocks": blocks,
            "on host": on_host,
        }
        self.send(dataclasses.asdict(job) | setting)

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        if self.cache:
            self.cache.cleanup()


class Peer(Process):
    """One of the libraries of benches/peers.py."""

    def __init__(self, name: str, device: str, level: str) -> None:
        command = [sys.executable, str(HERE / "peer_process.py"), name, device, level]
        keops_cache = SCRATCH / "keops"
        keops_cache.mkdir(exist_ok=True)
        settings = {
            "KEOPS_CACHE_FOLDER": str(keops_cache),
            "TORCHINDUCTOR_CACHE_DIR": str(SCRATCH / "torch"),
            "JAX_PLATFORMS": "cpu",
            "JAX_ENABLE_X64": "1",
        }
        if device == "cpu":
            settings["CUDA_VISIBLE_DEVICES"] = ""
        super().__init__(command, settings)


def alternate(runners: list[Process], rounds: int, seconds: float) -> list[float]:
    """The best time of each runner, over rounds in which they take turns."""
    times = [
        [runner.ask("time", seconds=seconds)["seconds"] for runner in runners]
        for _ in range(rounds)
    ]
    return [min(column) for column in zip(*times)]
