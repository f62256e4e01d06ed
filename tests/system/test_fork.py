"""A fork may come at any moment, whatever the other threads are doing with a buffer."""

import contextlib
import copy
import itertools
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from alfbuf import DataBuffer, ReplayBuffer, TensorSpec
from alfbuf.caching import cached_property
from alfbuf.data import BatchDataset, prefetch
from alfbuf.replay import Prioritized, Recent, Transform
from tests import faults
from tests.faults import REAL, STEP, each, isolated, steps

pytestmark = [
    pytest.mark.usefixtures("engine_name"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork"),
]
sharing = pytest.mark.parametrize("shared", [False, True], ids=["private", "shared"])

FORKS = 12
ROWS = 2**14


@contextlib.contextmanager
def repeated(call):
    """Has a thread make `call` flat out during the block."""
    done = threading.Event()
    errors = []

    def repeat():
        try:
            while not done.is_set():
                call()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(faults.PATIENCE)
    assert not (errors or thread.is_alive())


class Noise(Transform):
    """Spends nearly all of its time in the generator, whose lock it then holds."""

    def bind(self, read, rows, rng):
        rng.standard_normal(8 * len(rows.positions))
        return read


def replay(shared, **parts):
    buffer = ReplayBuffer(REAL, 1, ROWS, allow_multiprocess=shared, **parts)
    buffer.extend(np.ones((1, ROWS), np.float32))
    return lambda size: buffer.get_batch(size)[0]


def transformed(shared):
    buffer = ReplayBuffer(
        STEP, 1, episodes="next_step", transforms=[Noise()], allow_multiprocess=shared
    )
    buffer.add_episode(steps([1.0] * 9))
    return lambda size: buffer.get_batch(size)[0]["observation"]


def items(shared):
    buffer = DataBuffer(REAL, ROWS, allow_multiprocess=shared)
    buffer.add_batch(np.ones(ROWS, np.float32))
    return buffer


SAMPLERS = {
    "Uniform": replay,
    "Prioritized": lambda shared: replay(shared, selector=Prioritized()),
    "Recent": lambda shared: replay(shared, selector=Recent(100, 0.5)),
    "a transform that draws": transformed,
    "DataBuffer": lambda shared: items(shared).get_batch,
}


@sharing
@each("make", SAMPLERS)
def test_a_child_samples_although_a_thread_was_sampling_at_its_fork(make, shared):
    sample = make(shared)
    with repeated(lambda: sample(ROWS)):
        for _ in range(FORKS):
            time.sleep(0.001)
            assert isolated(lambda: sample(4).tolist()) == [1] * 4


@sharing
def test_a_loaders_workers_sample_beside_a_prefetching_thread(shared):
    buffer = items(shared)
    dataset = BatchDataset(buffer, 4, num_batches=2)
    loader = DataLoader(
        dataset, None, num_workers=1, timeout=faults.PATIENCE, multiprocessing_context="fork"
    )
    with prefetch(buffer, 16 * ROWS) as batches, repeated(batches.__next__):
        for _ in range(FORKS):
            assert [batch.tolist() for batch in loader] == [[1] * 4] * 2


@sharing
def test_a_child_finds_whole_rows_and_writes_although_a_thread_was_writing_at_its_fork(shared):
    size = 2**17
    buffer = ReplayBuffer(TensorSpec((size,)), 1, 4, allow_multiprocess=shared)
    rows = itertools.cycle([np.full(size, number, np.float32) for number in range(5)])
    for _ in range(4):
        buffer.add(next(rows))

    def use():
        before = buffer.gather_all()[0][0].numpy()
        own = buffer if shared else copy.deepcopy(buffer)
        own.add(next(rows))
        found = np.concatenate([before, own.get_batch(8)[0].numpy()])
        assert (found == found[:, :1]).all()

    with repeated(lambda: buffer.add(next(rows))):
        for _ in range(FORKS):
            time.sleep(0.001)
            isolated(use)


def test_a_child_gathers_large_batches_after_its_parent_did_so_with_several_threads():
    def run():
        torch.set_num_threads(4)
        buffer = DataBuffer(TensorSpec((2**16,)), 8)
        buffer.add_batch(np.ones((8, 2**16), np.float32))
        with repeated(lambda: buffer.get_batch(32)):
            for _ in range(FORKS):
                assert isolated(lambda: buffer.get_batch(32).numpy().min()) == 1

    isolated(run)


def test_a_child_reads_a_cached_property_that_a_thread_was_computing_at_its_fork():
    class Lazy:
        def __init__(self, compute):
            self._compute = compute

        @cached_property
        def value(self):
            return self._compute()

    meeting = threading.Barrier(2, timeout=faults.PATIENCE)
    slow = Lazy(lambda: [meeting.wait(), meeting.wait()])
    with repeated(lambda: slow.value):
        meeting.wait()
        assert isolated(lambda: Lazy(lambda: 1).value) == 1
        meeting.wait()
