"""Serves one runner of one case to benches/gpu.py, at one size after another."""

from __future__ import annotations

import os
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import peers
from cases import NEIGHBOURS, Arrays, Case
from gpu_cases import sized
from peer_process import best_time, serve
from peers import Variant

# A dense block holds up to this many pairs: 1 GB, which keeps the card busy.
BLOCK_PAIRS = 250_000_000
# Beyond this many, a runner takes a share of the rows: these blocks, if it has blocks.
SHARE_PAIRS, SHARE_BLOCKS = 10**10, 10
# For each multiprocessor, rows that make whole waves at most tile sizes and occupancies.
WAVE_ROWS = 1536
# About a millisecond, in which the host queues a call's launches.
HEAD_START_CYCLES = 2_000_000
TRIAL_SECONDS = 0.01

Call = Callable[[], Any]


def in_place(case: Case, data: Arrays, device: str, size: int) -> Variant:
    """Eager torch, with as few passes over each block as its operations allow."""
    import torch

    y, b = (torch.as_tensor(data[name], device=device) for name in "yb")
    yt, norms, inverse = y.T, (y * y).sum(1), 1 / float(data["l"][0])

    def block(x: Any) -> Any:
        if case.kind == "attention":
            return ((x / 8) @ yt).softmax(1) @ b
        if case.kind == "knn":
            scores = torch.addmm(norms, x, yt, alpha=-2)
            return scores.topk(NEIGHBOURS, largest=False).indices
        scores = torch.addmm(norms, x, yt, beta=-inverse, alpha=2 * inverse)
        return (scores.exp_() @ b) * ((x * x).sum(1, keepdim=True) * -inverse).exp()

    def prepare(x: np.ndarray) -> Call:
        blocks = torch.as_tensor(x, device=device).split(size)
        return lambda: peers.joined([block(rows) for rows in blocks])

    return Variant("in place", prepare, size)


def steps(
    case: Case, data: Arrays, device: str, size: int, is_compiled: bool
) -> Iterator[Variant]:
    """A training step. Each block goes forward and backward before the next starts."""
    import torch

    torch.compiler.reset()
    forward = replace(case, kind="gauss")
    leaf = partial(torch.tensor, device=device, requires_grad=True)

    def prepare(form: peers.Form, x: np.ndarray) -> Call:
        def block(rows: Any, yt: Any, b: Any) -> Any:
            norms = (yt * yt).sum(0) if form.by_product else None
            return form.block(torch, rows, yt, norms, b).flatten()

        run = peers.compiled(block) if is_compiled else block
        blocks = [leaf(rows) for rows in x.reshape(-1, size, case.dim)]
        yt, b = leaf(data["y"].T.copy()), leaf(data["b"])
        cotangent = torch.ones(size, device=device)

        def step() -> Any:
            yt.grad = b.grad = None
            for rows in blocks:
                rows.grad = None
                run(rows, yt, b).backward(cotangent)
            return peers.joined([rows.grad for rows in blocks])

        return step

    # The other two mix these, and each takes long to compile.
    for form in peers.Form(forward, False, False), peers.Form(forward, True, True):
        yield Variant(str(form), partial(prepare, form), size)


def fused(data: Arrays, device: str, is_bf16: bool) -> Iterator[Variant]:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    dtype = torch.bfloat16 if is_bf16 else torch.float32
    prepare = partial(peers.fused_attention, data, device, dtype)

    def forced(backend: Any, x: np.ndarray) -> Call:
        attention = prepare(x)

        def call() -> Any:
            with sdpa_kernel(backend):
                return attention()

        return call

    yield Variant("torch's choice", prepare, 1)
    if is_bf16:
        yield Variant("flash", partial(forced, SDPBackend.FLASH_ATTENTION), 1)
    if is_bf16 and device == "cuda":
        yield Variant("cuDNN", partial(forced, SDPBackend.CUDNN_ATTENTION), 1)


def from_torch(case: Case, data: Arrays, device: str) -> Variant:
    import keopsc
    import torch

    job, is_step = case.job(), case.kind == "grad"
    options = {"k": job.k, "weight": job.weight, "prune": False}
    reduction = keopsc.Reduction(
        job.formula, job.reduce, aliases=job.aliases, **options
    )
    names = [alias.split("=")[0] for alias in job.aliases]

    def prepare(x: np.ndarray) -> Call:
        arrays = data | {"x": x}
        tensors = {name: torch.as_tensor(arrays[name], device=device) for name in names}
        call = partial(reduction, tensors, engine=device)
        if not is_step:
            return call
        leaves = [tensors[name].requires_grad_() for name in "xyb"]
        cotangent = torch.ones(len(x), 1, device=device)
        return lambda: torch.autograd.grad(call(), leaves, cotangent)[0]

    return Variant("Reduction", prepare, 1)


class Server:
    def __init__(self, runner: str, precision: str, device: str, sms: str) -> None:
        self.runner, self.precision, self.device = runner, precision, device
        self.multiprocessors = int(sms)
        # JAX waits by itself, and has no stream that an event could be recorded on.
        self.torch: Any = None
        if runner == "JAX":
            os.environ["JAX_PLATFORMS"] = "cuda,cpu" if device == "cuda" else "cpu"
            os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
            os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
            import jax

            # It raises, where the default device would be the CPU in silence.
            jax.devices(device)
        else:
            # Every runner compiles at the same time, so none gets a pool.
            os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
            if device == "cpu":
                os.environ["TRITON_INTERPRET"] = "1"
            import torch

            torch.set_float32_matmul_precision(
                "high" if precision == "TF32" else "highest"
            )
            self.torch = torch if device == "cuda" else None
        self.calls: dict[str, Call] = {}
        self.skipped: list[str] = []
        self.winner = ""

    def variants(self, case: Case, data: Arrays) -> Iterable[Variant]:
        device, size = self.device, min(case.rows, BLOCK_PAIRS // case.columns)
        is_compiled = self.runner == "torch compiled"
        match self.runner:
            case "keopsc from torch":
                return [from_torch(case, data, device)]
            case "JAX":
                return peers.jax_variants(case, data, device, [size])
            case "Triton":
                import gauss_triton

                settings = self.precision == "TF32", self.multiprocessors
                return gauss_triton.variants(case, data, device, *settings)
            case "torch fused":
                return fused(data, device, self.precision == "bf16")
            case _ if case.kind == "grad":
                return steps(case, data, device, size, is_compiled)
        found = [*peers.torch_blocks(case, data, device, size, is_compiled)]
        return found if is_compiled else [*found, in_place(case, data, device, size)]

    def finish(self, call: Call) -> Any:
        result = call()
        if self.torch:
            self.torch.cuda.synchronize()
        return result

    def warm_up(self) -> None:
        """Runs each form, and drops those that fail, as a tile that is too large does."""
        for label, call in [*self.calls.items()]:
            try:
                self.finish(call)
            except Exception as error:
                del self.calls[label]
                if not self.calls:
                    raise
                traceback.print_exc()
                self.skipped.append(f"{label}: {type(error).__name__}")
            self.release()

    def release(self) -> None:
        """The other runners share the card."""
        if self.torch:
            self.torch.cuda.empty_cache()

    def compile(self, name: str, size: int) -> dict[str, Any]:
        case = sized(name, size)
        data = case.data()
        variants, rows = [*self.variants(case, data)], size
        if size * size > SHARE_PAIRS and variants[0].block > 1:
            rows = SHARE_BLOCKS * variants[0].block
        elif size * size > SHARE_PAIRS:
            rows = min(size, WAVE_ROWS * self.multiprocessors)
            # Each call now takes up to seconds, and an earlier size has filled the card.
            variants = [own for own in variants if own.label == self.winner] or variants
        self.calls = {own.label: own.prepare(data["x"][:rows]) for own in variants}
        self.skipped = []
        # These compile little, and would only disturb the others' autotuning.
        self.is_warm = self.runner in ("torch compiled", "JAX", "Triton")
        if self.is_warm:
            self.warm_up()
        return {"rows": rows}

    def kernel_seconds(self, call: Call) -> float:
        cuda = self.torch.cuda
        if self.runner == "keopsc from torch":
            from keopsc._native import KernelTimer

            timer = KernelTimer(0)
            call()
            return timer.seconds()
        start, end = (cuda.Event(enable_timing=True) for _ in range(2))
        cuda._sleep(HEAD_START_CYCLES)
        start.record()
        call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    def time(self, seconds: float, rows: list[int]) -> dict[str, Any]:
        """Times the fastest form, and gives its values in these rows."""
        if not self.is_warm:
            self.warm_up()
        trials = {
            label: best_time(partial(self.finish, call), TRIAL_SECONDS)
            for label, call in self.calls.items()
        }
        self.winner = min(trials, key=trials.__getitem__)
        call, results = self.calls[self.winner], [None]

        def kept() -> None:
            results[0] = self.finish(call)

        whole = min(trials[self.winner], best_time(kept, seconds))
        kernels: list[float] = []
        end = time.perf_counter() + seconds
        while self.torch and (not kernels or time.perf_counter() < end):
            kernels.append(self.kernel_seconds(call))
        result: Any = results.pop()
        result = result.cpu().double() if hasattr(result, "cpu") else result
        self.calls = {}
        self.release()
        return {
            "whole": whole,
            "kernel": min(kernels, default=None),
            "values": np.asarray(result)[rows].ravel().tolist(),
            "form": self.winner,
            "skipped": self.skipped,
        }


if __name__ == "__main__":
    serve(Server)
