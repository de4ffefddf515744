"""Runs a program or a module with keopsc in the place of pykeops."""

import os
import runpy
import sys

from . import install


def main() -> None:
    is_module = sys.argv[1:2] == ["-m"]
    arguments = sys.argv[1 + is_module :]
    if not arguments or arguments[0].startswith("-"):
        sys.exit("usage: python -m keopsc.compat (PROGRAM.py | -m MODULE) [ARGUMENT ...]")
    install()
    sys.argv = arguments
    if is_module:
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.abspath(arguments[0]))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    main()
