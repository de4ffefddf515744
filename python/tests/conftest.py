import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import keopsc

# The crate's own tests compare the engines. Here the interpreter spares a compile for each formula.
keopsc.configure("interpreter")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and "KEOPSC_TEST_FULL" not in os.environ:
        pytest.skip("it needs --full")


@pytest.fixture
def random():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.uniform(0.1, 0.9, shape)


@pytest.fixture
def program():
    """Runs a program in a process of its own, and gives what it printed."""

    def run(source, *arguments, **environment):
        command = [sys.executable, *arguments] if source is None else [sys.executable, "-c", textwrap.dedent(source)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=600, env=os.environ | environment)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
