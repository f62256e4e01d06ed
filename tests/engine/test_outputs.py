"""Large outputs reuse memory, but never that of an output which somebody still holds."""

import io
import os
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest
import torch

from alfbuf import RingBuffer, TensorSpec
from alfbuf.engine.outputs import OutputAllocator
from alfbuf.specs import NUMPY_DTYPES
from tests.conftest import use_engine
from tests.faults import isolated

WIDTH = 50_021


@pytest.fixture
def read():
    """A function that reads a row of `WIDTH` bytes, each of which equals its argument."""
    with use_engine("c"):
        ring = RingBuffer(TensorSpec((WIDTH,), "uint8"), 1, 8)
        ring.extend(np.arange(8, dtype=np.uint8)[None, :, None].repeat(WIDTH, 2))
        yield lambda value: ring.get_field(None, 0, value)


@pytest.mark.parametrize("dtype", NUMPY_DTYPES, ids=str)
@pytest.mark.parametrize("outer", [(), (0,), (2, 3)], ids=str)
def test_an_output_is_an_ordinary_tensor_over_its_array(dtype, outer):
    arrays, tensors = OutputAllocator([TensorSpec((), dtype), TensorSpec((4,), dtype)]).make(
        outer, False
    )
    for array, tensor, shape in zip(arrays, tensors, [outer, (*outer, 4)], strict=True):
        expected = torch.ones(shape, dtype=dtype)
        array[...] = (expected.view(torch.int16) if dtype is torch.bfloat16 else expected).numpy()
        assert (tensor.dtype, tensor.stride()) == (dtype, expected.stride())
        assert tensor.tolist() == expected.tolist()


def test_the_memory_of_a_freed_output_is_used_again(read):
    # Earlier tests may have filled the pool. So many requests use or free every block in it.
    emptied_the_pool = [read(0) for _ in range(400)]
    address = read(1).data_ptr()
    others = [np.ones(WIDTH + extra, np.uint8) for extra in range(0, 160, 16)]
    held = [read(2) for _ in range(64)]
    assert address in [tensor.data_ptr() for tensor in held]
    assert all(other.all() for other in others)
    assert address not in [tensor.data_ptr() for tensor in emptied_the_pool]


HOLDERS = {
    "view": (lambda tensor: tensor[5:9], np.asarray),
    "array": (lambda tensor: tensor.numpy()[5:], np.asarray),
    "storage": (torch.Tensor.untyped_storage, lambda storage: np.array([storage[0]])),
    "capsule": (torch.to_dlpack, lambda capsule: torch.from_dlpack(capsule).numpy()),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_memory_is_not_reused_while_anything_holds_it(read, holder):
    hold, values_of = HOLDERS[holder]
    held = hold(read(1))
    later = [read(2) for _ in range(70)]
    assert (values_of(held) == 1).all()
    assert all((tensor.numpy() == 2).all() for tensor in later)


def test_an_array_outlives_its_tensor():
    allocator = OutputAllocator([TensorSpec((WIDTH,), "uint8")])
    view = allocator.make((), False)[0][0][7:]
    view[:] = 1
    later = [allocator.make((), False)[1][0].zero_() for _ in range(70)]
    assert view.all() and len({tensor.data_ptr() for tensor in later}) == 70


def test_an_output_can_be_saved_and_shared(read):
    file = io.BytesIO()
    torch.save(read(3), file)
    file.seek(0)
    shared = read(4).share_memory_()
    read(5)
    assert torch.load(file).tolist() == [3] * WIDTH
    assert shared.tolist() == [4] * WIDTH


def test_threads_and_a_forked_child_get_memory_of_their_own(read):
    wrong = []

    def work(value):
        held = []
        for _ in range(300):
            held = [*held[-3:], read(value)]
            wrong.extend(value for tensor in held if (tensor.numpy() != value).any())

    def in_child():
        work(7)
        assert not wrong

    threads = [threading.Thread(target=work, args=(value,)) for value in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    held = read(6)
    isolated(in_child)
    assert not wrong
    assert (held.numpy() == 6).all()


def test_the_pool_is_bounded():
    """Address space is counted, so no page has to be touched."""
    allocator = OutputAllocator([TensorSpec((40 * 2**20,), "uint8")])
    held = [allocator.make((), False) for _ in range(20)]
    before = psutil.Process().memory_info().vms
    held.clear()
    kept = 20 * 40 - (before - psutil.Process().memory_info().vms) / 2**20
    asan_quarantine = 256 if "asan" in os.environ.get("LD_PRELOAD", "") else 0
    assert kept <= 128 + asan_quarantine


WITHOUT_EXCHANGE = """
import torch

torch.Tensor.__dlpack_c_exchange_api__ = None
from alfbuf import ReplayBuffer, TensorSpec

buffer = ReplayBuffer({"x": TensorSpec((2,)), "y": TensorSpec((), "bfloat16")}, 1, 1)
buffer.add({"x": torch.arange(4.0)[1::2], "y": torch.tensor(5, dtype=torch.bfloat16)})
batch, info = buffer.get_batch(1)
print(batch["x"].tolist(), batch["y"], info.positions.tolist())
"""


def test_a_torch_without_the_exchange_api_gives_the_same():
    """Older releases of torch lack it, so their tensors are read and made through NumPy."""
    command = [sys.executable, "-c", WITHOUT_EXCHANGE]
    environment = os.environ | {"ALFBUF_KERNELS": "c"}
    printed = subprocess.check_output(command, env=environment, text=True, timeout=120)
    assert printed == "[[1.0, 3.0]] tensor([5.], dtype=torch.bfloat16) [0]\n"
