import contextlib
import gc
import os
import sys

import hypothesis
import pytest
import torch

from alfbuf import engine
from alfbuf.store import tensors
from alfbuf.system import choice

os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.register_profile(
    "long", hypothesis.settings.get_profile("seeded"), derandomize=False, max_examples=3000
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that was imported, in every forked child too


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@contextlib.contextmanager
def use_engine(name):
    """Buffers that are made inside the block, or by its children, run on that engine.

    Shared buffers, and those with fields of no fixed size, always run on "c".
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ALFBUF_KERNELS", name)
        patch.setattr(engine, "NAME", name)
        patch.setattr(choice, "KERNELS", name)
        yield name


@contextlib.contextmanager
def use_tensor_storage():
    """Treats the CPU as an accelerator, so that the code for one runs on real tensors."""
    original = tensors.is_host
    with pytest.MonkeyPatch.context() as patch:
        for name, module in list(sys.modules.items()):
            if name.startswith("alfbuf.") and getattr(module, "is_host", None) is original:
                patch.setattr(module, "is_host", lambda device: False)
        yield


@pytest.fixture(params=["c", "plain"])
def engine_name(request):
    """Runs the test on the host engine in C, and again on the device engine in plain torch."""
    with use_engine(request.param):
        yield request.param


@pytest.fixture
def storage_on_tensors():
    with use_tensor_storage():
        yield
