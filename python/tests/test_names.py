"""The public names and signatures. A release may add to `names.txt`, and never takes from it."""

import importlib
import inspect
import os
from pathlib import Path

MODULES = ["", ".compat", ".numpy", ".numpy.cluster", ".sklearn", ".solve", ".torch", ".torch.cluster"]


def describe(path, value):
    if not inspect.isfunction(value) and not inspect.ismethod(value):
        return path
    parameters = inspect.signature(value).parameters.values()
    return f"{path}{inspect.Signature([one.replace(annotation=one.empty) for one in parameters])}"


def names():
    for module in (importlib.import_module(f"keopsc{name}") for name in MODULES):
        for name in sorted(module.__all__):
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            yield describe(path, value)
            own = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("keopsc")]
            if name.endswith("LazyTensor") and module.__name__ != "keopsc.numpy":
                continue
            own = own[:2] if name == "ComplexLazyTensor" else own
            for member in sorted({member for base in own for member in vars(base)}):
                if member in ("__init__", "__call__") or not member.startswith(("_", "set_")):
                    yield describe(f"{path}.{member}", inspect.getattr_static(value, member))


def test_the_public_names_are_those_of_the_snapshot():
    snapshot, found = Path(__file__).with_name("names.txt"), list(names())
    if os.environ.get("INSTA_UPDATE") == "always":
        snapshot.write_text("\n".join(found) + "\n")
    assert found == snapshot.read_text().splitlines()
