import pytest
import torch

import keopsc.compat
from keopsc.torch import _autograd, _library

keopsc.compat.install()


@pytest.fixture(autouse=True)
def goes_through_keopsc(monkeypatch):
    """These libraries fall back to dense arithmetic in silence."""
    torch.manual_seed(0)
    calls, execute = [], _autograd.execute
    for module in _autograd, _library:
        monkeypatch.setattr(module, "execute", lambda *arguments: calls.append(0) or execute(*arguments))
    yield
    assert calls
