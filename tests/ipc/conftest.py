import importlib.util
import sys

import pytest


@pytest.fixture
def locks(twin, monkeypatch):
    """`alfbuf.ipc.locks`, run afresh, since RLock takes its base class from the twin at import."""
    spec = importlib.util.find_spec("alfbuf.ipc.locks")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setitem(sys.modules, spec.name, module)
    return module
