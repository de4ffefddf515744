"""Lets threadpoolctl limit keopsc's threads, if it is installed."""

from __future__ import annotations

from ._native import __version__


def register() -> None:
    try:
        from threadpoolctl import LibController, register
    except ImportError:
        return

    class Controller(LibController):
        user_api = internal_api = "keopsc"
        filename_prefixes = ("_native",)
        check_symbols = ("keopsc_get_num_threads", "keopsc_set_num_threads")

        def get_num_threads(self) -> int:
            return self.dynlib.keopsc_get_num_threads()

        def set_num_threads(self, num_threads: int) -> None:
            self.dynlib.keopsc_set_num_threads(num_threads)

        def get_version(self) -> str:
            return __version__

    register(Controller)
