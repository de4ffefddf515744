"""Child processes, and limits on threads."""

import os
import textwrap

import pytest

PROGRAM = """
    import multiprocessing, subprocess, sys
    import numpy as np
    {install}

    def work(number):
        from pykeops.numpy import Vi, Vj

        x = np.full((2, 1), float(number))
        return Vi.__module__, (Vi(x) * Vj(x)).sum(1).sum().item()

    if __name__ == "__main__":
        {install_later}
        for method in ("spawn", "forkserver"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                print(pool.map_async(work, [1, 2]).get(120) == [("keopsc.numpy", 4), ("keopsc.numpy", 16)])
        child = "import keopscore.config, pykeops.numpy as own; print(own.__name__ == 'keopsc.numpy')"
        sys.stdout.flush()
        subprocess.run([sys.executable, "-c", child], check=True)
"""


@pytest.mark.parametrize("is_launched", [True, False])
def test_workers_and_child_interpreters_use_keopsc(program, tmp_path, is_launched):
    (tmp_path / "site" / "pykeops").mkdir(parents=True)
    (tmp_path / "site" / "pykeops" / "__init__.py").write_text("raise SystemExit('the real pykeops')")
    later = "" if is_launched else "import keopsc.compat; keopsc.compat.install()"
    source = PROGRAM.format(install="import pykeops" if is_launched else "", install_later=later)
    (tmp_path / "program.py").write_text(textwrap.dedent(source))
    path = os.pathsep.join([*os.environ.get("PYTHONPATH", "").split(os.pathsep), str(tmp_path / "site")])
    launcher = ["-m", "keopsc.compat"] if is_launched else []
    assert program(None, *launcher, str(tmp_path / "program.py"), PYTHONPATH=path) == "True\n" * 3


HELPERS = """
    import glob, numpy as np, keopsc

    def helpers():
        keopsc.Reduction("Sin(x*y)", i="x", j="y")(x=np.ones(3000), y=np.ones(3000), engine="interpreter")
        return sum(open(path).read().startswith("keopsc") for path in glob.glob("/proc/self/task/*/comm"))
"""
needs_cores = pytest.mark.skipif(
    not os.path.exists("/proc") or len(os.sched_getaffinity(0)) < 2, reason="it has one core"
)


@needs_cores
@pytest.mark.parametrize(("value", "is_alone"), [("1", True), (" 1,4", True), ("2", False), ("", False), ("0", False)])
def test_omp_num_threads(program, value, is_alone):
    assert program(HELPERS + "\n    print(helpers() == 0)", OMP_NUM_THREADS=value) == f"{is_alone}\n"


@needs_cores
def test_threadpoolctl_and_joblib(program):
    source = """
    from joblib import Parallel, delayed
    from threadpoolctl import threadpool_info, threadpool_limits

    with threadpool_limits(1):
        print(helpers(), [own["num_threads"] for own in threadpool_info() if own["user_api"] == "keopsc"])
    print(helpers() > 0)
    del os.environ["OMP_NUM_THREADS"]
    print(Parallel(n_jobs=os.cpu_count())([delayed(helpers)()]))
    """
    assert program("    import os" + HELPERS + source, OMP_NUM_THREADS="2") == "0 [1]\nTrue\n[0]\n"
