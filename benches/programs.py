"""Python programs for pykeops, timed on it and on keopsc. Run as a script, it serves one of the two."""

from __future__ import annotations

import json
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from peer_process import best_time, wait_until_idle
from processes import HERE, SCRATCH, Process, RunnerError, alternate, build
from report import at_least, at_most, paragraph, progress, table

PACKAGES = ("torch==2.13.*", "pykeops==2.3", "geomloss==0.3.1", "gpytorch==1.15.2")
PACKAGE = HERE.parent / "python"
Program = Callable[[], Any]


def geomloss(count: int, loss: str, backend: str) -> Program:
    import torch
    from geomloss import SamplesLoss

    x, y = torch.rand(count, 3, requires_grad=True), torch.rand(count, 3) + 0.25
    distance = SamplesLoss(loss, blur=0.05, backend=backend)
    return lambda: torch.autograd.grad(distance(x, y), x)[0]


def gpytorch(count: int, name: str) -> Program:
    import torch
    from gpytorch.kernels import keops

    x, v = torch.rand(count, 3), torch.rand(count, 11)
    kernel = getattr(keops, name)()
    return lambda: torch.autograd.grad((kernel(x) @ v).mean(), kernel.raw_lengthscale)[
        0
    ]


def small_call(library: str) -> Program:
    import importlib

    arrays = importlib.import_module(library)
    x = arrays.linspace(0, 1, 30, dtype=arrays.float32).reshape(10, 3)
    conv = importlib.import_module(f"pykeops.{library}").Genred(
        "Exp(-SqDist(x,y))*b", ["x=Vi(3)", "y=Vj(3)", "b=Vj(3)"], axis=1
    )
    return lambda: conv(x, x, x)


# With the least gain that each must show.
PROGRAMS: dict[str, tuple[Callable[[], Program], float]] = {
    "GeomLoss, online Sinkhorn, 5000 points": (
        lambda: geomloss(5000, "sinkhorn", "online"),
        10,
    ),
    "GeomLoss, multiscale Sinkhorn, 20000": (
        lambda: geomloss(20000, "sinkhorn", "multiscale"),
        10,
    ),
    "GeomLoss, Gaussian loss, 10000": (
        lambda: geomloss(10000, "gaussian", "online"),
        10,
    ),
    "GeomLoss, energy distance, 10000": (
        lambda: geomloss(10000, "energy", "online"),
        10,
    ),
    "GPyTorch, RBF, 10000, 11 columns": (lambda: gpytorch(10000, "RBFKernel"), 10),
    "GPyTorch, Matérn 5/2, the same": (lambda: gpytorch(10000, "MaternKernel"), 10),
    "A warm 10×10 call, NumPy": (lambda: small_call("numpy"), 1),
    "A warm 10×10 call, torch": (lambda: small_call("torch"), 1),
}


def peak_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def jacobian() -> dict[str, float]:
    """Workload 3 by `jacfwd`, through products with a lazy kernel."""
    import time

    import torch
    from pykeops.torch import Vi, Vj

    imported = peak_bytes()
    x, y = torch.rand(10000, 10).double(), torch.rand(10000, 1).double()
    eye, sigma = torch.eye(100).double(), 0.1

    def kernel(params: Any) -> Any:
        u, scale = params[1:].reshape(100, 10), params[:1]
        return (-Vi(x).sqdist(Vj(u)) / (2 * scale**2)).exp()

    def residual(params: Any) -> Any:
        k, fixed = kernel(params), kernel(params.detach()) @ eye
        inverse = torch.linalg.inv(fixed.T @ fixed + sigma**2 * eye)
        c = inverse @ (fixed.T @ y)
        # A Newton step leaves the solution where it is, and gives it its derivative.
        c = c + inverse @ (k.t() @ (y - k @ c) - sigma**2 * c)
        return torch.cat([y - k @ c, -sigma * c])[:, 0]

    params, start = (
        torch.cat([torch.ones(1), torch.rand(1000)]).double(),
        time.perf_counter(),
    )
    found = torch.func.jacfwd(residual)(params)
    seconds = time.perf_counter() - start
    peak = peak_bytes()
    errors = [
        ((residual(params + step) - residual(params - step)) / 2e-5 - own).norm()
        / own.norm()
        for step, own in zip(1e-5 * torch.eye(1001).double()[::250], found.T[::250])
    ]
    return {
        "seconds": seconds,
        "peak": peak,
        "imported": imported,
        "difference": float(max(errors)),
    }


def serve(library: str) -> None:
    # KeOps and its compiler print.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    if library == "keopsc":
        import keopsc.compat

        keopsc.compat.install()
    import torch

    for request in map(json.loads, sys.stdin):
        torch.manual_seed(0)
        if request["do"] == "jacobian":
            answer = jacobian()
        elif request["do"] == "prepare":
            program = PROGRAMS[request["name"]][0]()
            answer = {"norm": float(torch.as_tensor(program()).norm())}
        else:
            answer = {"seconds": best_time(program, request["seconds"])}
        wait_until_idle()
        print(json.dumps(answer), file=answers)


def server(library: str) -> Process:
    (SCRATCH / "keops").mkdir(exist_ok=True)
    settings = {
        "KEOPS_CACHE_FOLDER": str(SCRATCH / "keops"),
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": str(PACKAGE),
    }
    return Process([sys.executable, __file__, library], settings)


def run(install: Callable[[str], str | None], rounds: int, seconds: float) -> None:
    for package in PACKAGES:
        if not install(package):
            raise RunnerError(f"pip cannot install {package}")
    shutil.copy(build("--lib")["keopsc_native"], PACKAGE / "keopsc/_native.abi3.so")
    rows = []
    with ExitStack() as stack:
        servers = [stack.enter_context(server(name)) for name in ("keopsc", "pykeops")]
        for name, (_, target) in PROGRAMS.items():
            progress(name)
            norms = [one.ask("prepare", name=name)["norm"] for one in servers]
            own, other = alternate(servers, rounds, seconds)
            times = [
                f"{1e3 * own:.3g} ms",
                f"{1e3 * other:.4g} ms",
                f"{other / own:.1f}",
            ]
            rows.append(
                [
                    name,
                    *times,
                    at_least(other / own, target),
                    f"{abs(norms[0] / norms[1] - 1):.0e}",
                ]
            )
    paragraph(
        "In f32. The times of GeomLoss and GPyTorch include a gradient, whose norms are compared."
    )
    table(["Program", "keopsc", "pykeops", "Gain", "Target", "Difference"], rows)
    progress("the Jacobian")
    with server("keopsc") as fresh:
        answer = fresh.ask("jacobian")
    paragraph(
        f"The 10100×1001 Jacobian in forward mode takes {answer['seconds']:.0f} s, and is within"
        f" {answer['difference']:.0e} of differences. The process peaks at {answer['peak'] / 1e6:.0f} MB"
        f" ({at_most(answer['peak'] / 1e9, 1, ' GB')}), of which importing torch takes {answer['imported'] / 1e6:.0f} MB."
    )


if __name__ == "__main__":
    serve(sys.argv[1])
