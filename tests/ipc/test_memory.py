import gc
import os
import pickle
import resource

import pytest

from alfbuf.errors import InvalidValueError, NoSpaceError, UnsupportedError
from alfbuf.system.memory import SharedMemory, private_memory
from tests.buffers.processes.children import in_child


def test_shared_memory_is_zeroed_reserved_and_shared():
    memory = SharedMemory(100_000)
    assert os.fstat(memory.descriptor).st_blocks * 512 >= 100_000
    assert memory.array.shape == (100_000,)
    assert not memory.array.any()
    in_child(memory.array.fill, 7)
    assert (memory.array == 7).all()


def test_private_memory_stays_private_across_a_fork():
    array = private_memory(100)
    in_child(array.fill, 7)
    assert not array.any()


def test_a_view_outlives_its_owner():
    view = SharedMemory(16).array[8:]
    gc.collect()
    view[:] = 3
    assert view.sum() == 24


def test_plain_pickle_and_empty_blocks_are_refused():
    with pytest.raises(UnsupportedError, match="multiprocessing"):
        pickle.dumps(SharedMemory(1))
    with pytest.raises(InvalidValueError, match="at least 1"):
        SharedMemory(0)


def test_a_reservation_that_fails_is_an_error_and_no_late_signal():
    def reserve():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        SharedMemory(8192)

    with pytest.raises(NoSpaceError, match="cannot reserve 8,192 bytes"):
        in_child(reserve)
