"""What keopsc costs beside its rate: compiling, small calls, blocks and gradients."""

from __future__ import annotations

import time
from dataclasses import replace

import numpy as np
from cases import CASES, GAUSSIAN, Job, aliases, points
from processes import Keopsc, RunnerError, alternate
from report import at_least, at_most, paragraph, progress, table

CONVOLUTION = Job(
    "W = Exp(-SqDist(x,y)*Square(2-(Extract(F,0,3)|m)));"
    " H = ReLU(MatVecMult(A1,MatVecMult(F,y-x))+B1);"
    " W*ReLU(MatVecMult(A2,H)+B2)*f",
    ("x=Vi(3)", "F=Vi(9)", "y=Vj(3)", "m=Vj(3)", "f=Vj(8)")
    + ("A1=Pm(24)", "B1=Pm(8)", "A2=Pm(64)", "B2=Pm(8)"),
)
CONVOLUTION_BACKWARD = replace(
    CONVOLUTION, gradients=("f", "F", "A1", "B1", "A2", "B2")
)


def neural_tangent_kernel(depth: int, dim: int) -> Job:
    """Of an infinitely wide ReLU network, with weight and bias variances w and c."""
    steps = [
        f"S0 = w*(x|y)/{dim}+c; T0 = S0",
        f"p0 = w*SqNorm2(x)/{dim}+c; q0 = w*SqNorm2(y)/{dim}+c",
    ]
    for n in range(depth):
        steps += [
            f"r{n} = Sqrt(ReLU(p{n}*q{n}-Square(S{n})))",
            f"D{n} = (pi-Atan2(r{n},S{n}))/(2*pi)",
            f"S{n + 1} = w*(r{n}/(2*pi)+D{n}*S{n})+c",
            f"T{n + 1} = S{n + 1}+w*D{n}*T{n}",
        ]
        if n + 1 < depth:
            steps.append(f"p{n + 1} = w*p{n}/2+c; q{n + 1} = w*q{n}/2+c")
    formula = "; ".join([*steps, f"T{depth}*b"])
    return Job(formula, (*aliases(dim)[:3], "w=Pm(1)", "c=Pm(1)"))


def cold_compile(job: Job, target: str, rounds: int) -> tuple[float, int]:
    """Seconds from the formula's text to every kernel in the cache, and their number."""
    answers = []
    for _ in range(rounds):
        with Keopsc(job, cold=True) as keopsc:
            answer = keopsc.ask("precompile", target=target)
        answers.append((answer["seconds"], answer["kernels"]))
    return min(answers)


def latency(rounds: int, seconds: float) -> None:
    job, data = CASES["gauss3"].job(), points(10, 10, 3)
    first_calls = []
    for _ in range(rounds):
        with Keopsc(job, data, cold=True) as keopsc:
            first_calls.append(keopsc.ask("plan")["seconds"])
    cold = {
        "Cold first call, native": min(first_calls),
        "Cold compile for any N and M, native": cold_compile(job, "host", rounds)[0],
        "Cold compile for any N and M, sm_90": cold_compile(job, "sm_90", rounds)[0],
    }
    rows = [[name, f"{t:.3f} s", at_most(t, 0.5, " s")] for name, t in cold.items()]
    calls = {"Reduction::run": "time without a plan", "Plan::run_into": "time"}
    with Keopsc(job, data) as keopsc:
        keopsc.ask("plan")
        for name, request in calls.items():
            answer = keopsc.ask(request, seconds=rounds * seconds, calls=200)
            micros = 1e6 * answer["seconds"]
            verdict = at_most(micros, 5, " µs")
            rows.append([f"Warm call by {name}", f"{micros:.2f} µs", verdict])
    paragraph(
        f"`{GAUSSIAN}` on 10 by 10 points in 3-D, from Rust. Cold is a fresh process"
        " with an empty cache. A warm time is the mean of the best batch of 200 calls."
    )
    table(["What", "Time", "Target"], rows)


def compile_times(rounds: int) -> None:
    tensor_dot = Job(
        "TensorDot(x,y,[20,8,27],[27,3,64],[2],[0])", ("x=Vi(4320)", "y=Vj(5184)")
    )
    ntk = neural_tangent_kernel(depth=10, dim=784)
    jobs = [
        ("(x|y), D = 51000", Job("(x|y)", aliases(51000)[:2]), 2),
        ("TensorDot of 20x8x27 and 27x3x64", tensor_dot, 2),
        ("dMaSIF convolution, six gradients", CONVOLUTION_BACKWARD, 5),
        ("NTK of depth 10, D = 784", ntk, 3),
        ("Its gradient by x", replace(ntk, gradients=("x",)), 3),
    ]
    rows = []
    for name, job, limit in jobs:
        progress(f"compiling {name}")
        for label, target in ("native", "host"), ("sm_90", "sm_90"):
            seconds, kernels = cold_compile(job, target, rounds)
            verdict = at_most(seconds, limit, " s")
            rows.append([name, label, kernels, f"{seconds:.2f} s", verdict])
    paragraph(
        "From the formula's text to every kernel that any N and M may need, in f32, in"
        " a fresh process with an empty cache."
    )
    table(["Reduction", "For", "Kernels", "Time", "Target"], rows)

    nested = "Grad(" * 200 + "Exp(Sin(x*y)/(1+Cos(x+y)))" + ",x,y)" * 200
    too_large = {
        "200 nested gradients": Job(nested, aliases(1)[:2]),
        "A Laplacian, D = 100000": Job("Laplacian(Exp(x|y),x)", aliases(100000)[:2]),
    }
    times = {name: refusal(job, rounds) for name, job in too_large.items()}
    table(
        ["Past the size limit", "Refused after", "Target"],
        [[name, f"{t:.2f} s", at_most(t, 0.5, " s")] for name, t in times.items()],
    )


def refusal(job: Job, rounds: int) -> float:
    times = []
    for _ in range(rounds):
        with Keopsc(job) as keopsc:
            keopsc.ask("name target", target="host")
            start = time.perf_counter()
            try:
                keopsc.ask("precompile", target="host")
            except RunnerError as error:
                if "limit" not in str(error):
                    raise
                times.append(time.perf_counter() - start)
    return min(times, default=float("inf"))


def blocks(rounds: int, seconds: float) -> None:
    count, side, dense_side = 10000, 50, 16384
    job, diagonal = CASES["gauss3"].job(), [[side, side]] * count
    with (
        Keopsc(job, points(count * side, count * side, 3), blocks=diagonal) as sparse,
        Keopsc(job, points(dense_side, dense_side, 3)) as dense,
    ):
        sparse.ask("plan")
        dense.ask("plan")
        sparse_time, dense_time = alternate([sparse, dense], rounds, seconds)
        launches = sparse.ask("time")["launches"]
    rate, dense_rate = count * side**2 / sparse_time, dense_side**2 / dense_time
    paragraph(
        f"`{GAUSSIAN}` in 3-D on {count} diagonal blocks of {side} by {side}, against"
        f" a dense {dense_side} by {dense_side}. Rates are 1e9 kept pairs/s."
    )
    row = [launches, at_most(launches, 1), f"{rate / 1e9:.3g}"]
    row += [f"{dense_rate / 1e9:.3g}", f"{rate / dense_rate:.2f}"]
    table(
        ["Launches", "Target", "Rate", "Dense rate", "Ratio", "Target"],
        [[*row, at_least(rate / dense_rate, 1 / 3)]],
    )


def backward(rounds: int, seconds: float) -> None:
    count, rng = 4096, np.random.default_rng(0)
    frames = np.linalg.qr(rng.standard_normal((count, 3, 3)))[0]
    positions = 2 * rng.random((count, 3))
    data = {"x": positions, "y": positions, "m": frames[:, 0]}
    data["F"] = frames.reshape(count, 9)
    shapes = {"f": (count, 8), "e": (count, 8)}
    data |= {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    sizes = {"A1": 24, "B1": 8, "A2": 64, "B2": 8}
    data |= {name: rng.standard_normal(size) for name, size in sizes.items()}
    with Keopsc(CONVOLUTION, data) as one, Keopsc(CONVOLUTION_BACKWARD, data) as other:
        one.ask("plan")
        other.ask("plan")
        times = alternate([one, other], rounds, seconds)
    paragraph(
        f"The dMaSIF convolution on {count} points, and its backward pass with the"
        f" gradients by {', '.join(CONVOLUTION_BACKWARD.gradients)}."
    )
    ratio = times[1] / times[0]
    table(
        ["Forward", "Backward", "Ratio", "Target"],
        [[*(f"{1e3 * t:.1f} ms" for t in times), f"{ratio:.2f}", at_most(ratio, 6)]],
    )


def selections(rounds: int, seconds: float) -> None:
    rows, columns, results = 1024, 131072, []
    data = points(rows, columns, 3)
    for k in 8, 32, 128, 512, 2048:
        progress(f"the gradients of the {k} least")
        forward = Job("SqDist(x,y)", aliases(3)[:2], "KMin", k=k)
        data["e"] = np.ones((rows, k))
        with (
            Keopsc(forward, data) as one,
            Keopsc(replace(forward, gradients=("x", "y")), data) as other,
        ):
            one.ask("plan")
            other.ask("plan")
            times = alternate([one, other], rounds, seconds)
        each = 1e9 * (times[1] - times[0]) / (rows * k)
        results.append([k, *(f"{1e3 * t:.1f} ms" for t in times), f"{each:.0f} ns"])
    paragraph(
        f"`KMin` of `SqDist(x,y)` on {rows} by {columns} points in 3-D, and its"
        " gradients by x and y, which include the forward pass."
    )
    table(["K", "Forward", "Gradients", "Difference for a selected pair"], results)
