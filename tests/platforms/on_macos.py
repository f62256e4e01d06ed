"""Tests that test_macos.py runs on the simulated system."""

import ctypes
import errno
import os
import platform
import signal
import tempfile

import pytest
import torch

from alfbuf import Queue, ReplayBuffer, TensorSpec, engine, load
from alfbuf.envs import SharedVectorEnv
from alfbuf.errors import UnsupportedError
from alfbuf.ipc import RLock
from alfbuf.system import available, choice, portable
from tests.buffers.processes.children import (
    PATIENCE,
    Child,
    holder,
    in_child,
    shared_integers,
    until,
)
from tests.envs.toys import Counter
from tests.platforms import kernel


def test_linuxs_own_calls_are_gone():
    assert (choice.NAME, engine.NAME) == ("portable", "c")
    numbers, futex = kernel.NUMBERS[platform.machine()]
    libc = ctypes.CDLL(None, use_errno=True)
    for number in [*numbers, futex]:
        assert libc.syscall(number, *[None] * 6) == -1
        assert ctypes.get_errno() == errno.ENOSYS
    assert available.available_memory() is None


def test_a_killed_holder_that_its_parent_has_not_waited_for_passes_the_lock_on():
    lock = RLock()
    # The waiter starts before the kill, since multiprocessing reaps its dead at each start.
    with holder(lock) as first, Child(lock.acquire, True, PATIENCE / 2) as waiter:
        os.kill(first.pid, signal.SIGKILL)
        assert waiter.result()
        os.kill(first.pid, 0)  # its id is still taken


def test_a_holder_with_another_roll_keeps_the_lock_until_it_dies(tmp_path):
    lock = RLock()
    holds = shared_integers(1)

    def hold():
        tempfile.tempdir = str(tmp_path)
        portable.prepare_to_share.__wrapped__()
        with lock:
            holds[0] = 1
            signal.pause()

    with Child(hold):
        until(lambda: holds[0])
        assert [file.stat().st_size for file in tmp_path.iterdir()] == [0]
        assert not lock.acquire(timeout=0.05)
    assert in_child(lock.acquire, True, PATIENCE / 2)


def test_a_child_that_leaves_its_parents_with_block_does_not_free_the_lock():
    lock = RLock()
    with lock:
        in_child(lock.__exit__, None, None, None)
        assert lock.held() and not in_child(lock.acquire, False)


def test_a_waiter_that_polls_takes_little_of_a_core():
    with Child(Queue(TensorSpec(()), 1).get) as waiter:
        waiter.await_sleep()
        before = waiter.cpu_seconds()
        assert not waiter._reports.poll(0.5)
        assert waiter.cpu_seconds() - before < 0.1


def test_a_folder_keeps_what_a_killed_writer_stored(tmp_path):
    def write_and_die():
        buffer = ReplayBuffer(TensorSpec(()), 1, 8, path=tmp_path)
        buffer.add(1.0)
        buffer.flush()
        buffer.add(2.0)
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(EOFError):
        in_child(write_and_die)
    assert torch.equal(load(tmp_path).gather_all()[0], torch.tensor([[1.0, 2.0]]))


def test_pinning_is_refused():
    with pytest.raises(UnsupportedError, match="cpu_affinity needs Linux"):
        SharedVectorEnv([Counter], cpu_affinity=[0])
