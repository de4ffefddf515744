"""What the package does to its process: signals, forks, threads, memory and imports."""

import os
import re

LONG_JOB = """
    import os, signal, threading, time
    import numpy as np
    import keopsc

    keopsc.configure("interpreter", threads=2)
    conv = keopsc.Reduction("Exp(-SqDist(x,y))", i="x", j="y", prune=False)
    # 1e14 pairs: it ends only if it is stopped.
    x = np.broadcast_to(0.0, (10**7, 1))
"""


def test_another_thread_runs_meanwhile_and_ctrl_c_stops_the_call(program):
    rest = """
    # A shell starts its background jobs with this signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        conv(x=x, y=x)
    except KeyboardInterrupt:
        print(conv(x=x[:1], y=x[:3]))
    """
    assert program(LONG_JOB + rest) == "[[3.]]\n"


def test_a_child_that_is_forked_during_a_call_works(program):
    rest = """
    threading.Thread(target=lambda: conv(x=x, y=x), daemon=True).start()
    for _ in range(5):
        time.sleep(0.05)
        if (child := os.fork()) == 0:
            os._exit(int((conv(x=x[:2000], y=x[:2000]) != 2000).any()))
        print(os.waitpid(child, 0)[1], end="")
    """
    assert program(LONG_JOB + rest) == "00000"


def test_training_steps_of_changing_size_leave_memory_flat(program):
    steps = 100_000 if "KEOPSC_TEST_FULL" in os.environ else 2000
    source = f"""
    import torch
    from keopsc.torch import Vi, Vj

    def resident_after(steps):
        for step in range(steps):
            x, y = torch.rand(5 + step % 41, 3, requires_grad=True), torch.rand(3 + step % 37, 3, requires_grad=True)
            (-Vi(x).sqdist(Vj(y)) / (1 + step / 7)).exp().sum(1).sum().backward()
        return int(open("/proc/self/statm").read().split()[1]) * 4096

    before = resident_after(1600)
    print(resident_after({steps}) - before)
    """
    assert int(program(source)) < 256 << 10


def test_with_no_compiler_it_warns_and_works(program, tmp_path):
    source = """
    import sys, warnings
    import numpy as np
    from keopsc.numpy import Vi, Vj

    with warnings.catch_warnings(record=True) as caught:
        print((Vi(np.ones((1, 2))) | Vj(np.ones((3, 2)))).sum(1), caught[0].message, "torch" in sys.modules)
    """
    assert re.fullmatch(
        r"\[\[6.]] using the interpreter.* False\n", program(source, PATH="", KEOPSC_CACHE=str(tmp_path))
    )


def test_a_program_for_pykeops_runs_unedited(program, tmp_path):
    (tmp_path / "old.py").write_text(
        "import sys, numpy, pykeops\n"
        "from pykeops.numpy import LazyTensor\n"
        "from pykeops.numpy.cluster import from_matrix\n"
        "x = numpy.ones((2, 1, 1))\n"
        "print((LazyTensor(x) * 3).sum(0), pykeops.config.gpu_available, sys.argv[1:])\n"
        "try:\n"
        "    import pykeops.common.keops_io\n"
        "except ImportError as error:\n"
        "    print('not supported' in str(error))\n"
    )
    assert program(None, "-m", "keopsc.compat", str(tmp_path / "old.py"), "one") == "[[6.]] False ['one']\nTrue\n"
