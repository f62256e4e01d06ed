"""Buffers, locks and events on their way to other processes.

A process that is not forked takes seconds to start, so each test sends all kinds at once.
"""

import copy
import multiprocessing
import pickle

import cloudpickle
import pytest
import torch

from alfbuf import DataBuffer, Queue, ReplayBuffer, RingBuffer, TensorSpec
from alfbuf.errors import StateError
from alfbuf.ipc import Event, RLock
from alfbuf.replay import Prioritized
from alfbuf.system.memory import SharedMemory
from tests.buffers.processes.children import PATIENCE

NUMBER = TensorSpec((), torch.int64)


@pytest.fixture(params=["fork", "spawn", "forkserver"])
def context(request):
    before = multiprocessing.get_start_method(allow_none=True)
    yield multiprocessing.get_context(request.param)
    multiprocessing.set_start_method(before, force=True)  # spawning settles it


class Cargo:
    def __init__(self, folder):
        before = multiprocessing.get_start_method(allow_none=True)
        self.buffers = [
            RingBuffer(NUMBER, 1, allow_multiprocess=True),
            DataBuffer(NUMBER, 8, allow_multiprocess=True),
            Queue(NUMBER, 8),
            ReplayBuffer(NUMBER, 1, selector=Prioritized(), allow_multiprocess=True),
            torch.nn.Sequential(RingBuffer(NUMBER, 1)).share_memory()[0],
            RingBuffer(NUMBER, 1, path=folder),
        ]
        self.private = RingBuffer(NUMBER, 1)
        self.private.enqueue([7])
        self.lock = RLock()
        self.event = Event()
        self.memory = SharedMemory(1)
        assert multiprocessing.get_start_method(allow_none=True) == before

    def visit(self):
        assert self.private.get_field("", 0, 0).item() == 7
        with pytest.raises(StateError, match="share_memory"):
            self.private.enqueue([8])
        for buffer in self.buffers:
            buffer.enqueue([42])
        self.memory.array[0] = 42
        assert not self.lock.acquire(block=False)
        self.event.set()

    def check(self):
        assert self.event.wait(PATIENCE)
        assert [buffer.dequeue().item() for buffer in self.buffers] == [42] * 6
        assert (self.memory.array[0], len(self.private)) == (42, 1)


def visit_both(cargo, inbox):
    cargo.visit()
    inbox.get().visit()


def test_through_a_process_and_a_queue(context, tmp_path):
    first = Cargo(tmp_path / "first")
    inbox = context.Queue()
    with first.lock:
        process = context.Process(target=visit_both, args=(first, inbox), daemon=True)
        process.start()
        second = Cargo(tmp_path / "second")  # too late to be inherited
        with second.lock:
            inbox.put(second)
            process.join(PATIENCE)
    assert process.exitcode == 0
    first.check()
    second.check()
    inbox.close()
    inbox.join_thread()


def make_queue():
    items = Queue(NUMBER, 1)
    items.put(42)
    return items


def test_through_a_pool_and_back(context, tmp_path):
    first = Cargo(tmp_path / "first")
    second = Cargo(tmp_path / "second")
    with first.lock, second.lock, context.Pool(1, Cargo.visit, (first,)) as pool:
        pool.apply_async(Cargo.visit, (second,)).get(PATIENCE)
        returned = pool.apply_async(make_queue).get(PATIENCE)
    first.check()
    second.check()
    assert returned.get_nowait() == 42


class Draws(torch.utils.data.IterableDataset):
    def __init__(self, cargo, buffer):
        self.cargo = cargo
        self.buffer = buffer

    def __iter__(self):
        self.cargo.visit()
        yield self.buffer.get_batch(16)


def test_through_a_data_loader(context, tmp_path):
    cargo = Cargo(tmp_path)
    buffer = DataBuffer(NUMBER, 1000, allow_multiprocess=True)
    buffer.add_batch(torch.arange(1000))
    alone = copy.deepcopy(buffer)
    loader = torch.utils.data.DataLoader(
        Draws(cargo, buffer), None, num_workers=1, multiprocessing_context=context
    )
    with cargo.lock:
        (batch,) = loader
    cargo.check()
    # The worker took its turn in the one stream of draws.
    assert torch.equal(batch, alone.get_batch(16))
    assert torch.equal(buffer.get_batch(16), alone.get_batch(16))


@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
def test_pickles_are_copies(pickler, tmp_path):
    for buffer in Cargo(tmp_path).buffers:
        buffer.enqueue([1])
        other = pickler.loads(pickler.dumps(buffer))
        other.enqueue([2])
        assert (len(buffer), other.dequeue(n=2).tolist()) == (1, [[1, 2]])


def numbers(seed=0):
    buffer = DataBuffer(NUMBER, 1000, seed=seed)
    buffer.add_batch(torch.arange(1000))
    return buffer


def draw(buffer):
    return tuple(buffer.get_batch(8).tolist())


def test_tasks_that_get_one_private_buffer_draw_different_batches():
    buffer = numbers()
    with multiprocessing.get_context("fork").Pool(2) as pool:
        drawn = pool.map_async(draw, [buffer] * 4, chunksize=1).get(PATIENCE)
        returned = pool.apply_async(numbers).get(PATIENCE)
    own = draw(buffer)
    assert len({own, *drawn}) == 5
    assert own == draw(returned) == draw(numbers())


def add_one(buffer):
    buffer.add_batch([5])
    return buffer


def add_after_sharing(buffer):
    add_one(buffer.share_memory())


def add_to_own_copy(buffer):
    return add_one(copy.deepcopy(buffer))


def test_a_task_writes_only_to_a_buffer_of_its_own_and_may_hand_that_back():
    buffer = DataBuffer(NUMBER, 4)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        for task in (add_one, add_after_sharing):
            with pytest.raises(StateError, match="deepcopy"):
                pool.apply_async(task, (buffer,)).get(PATIENCE)
        returned = pool.apply_async(add_to_own_copy, (buffer,)).get(PATIENCE)
    assert add_one(returned).get_all().tolist() == [5, 5]
    assert len(buffer) == 0
