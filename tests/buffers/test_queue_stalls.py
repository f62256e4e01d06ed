"""A producer that finds no room, and a consumer that wants more than is there, do not hang."""

import os
import queue
import signal

import numpy as np
import pytest

from alfbuf import Queue, RaggedSpec, RingBuffer, TensorSpec
from alfbuf.errors import NoSpaceError, StateError
from tests.buffers.processes.children import Child, in_child, until
from tests.faults import PATIENCE, suspend

BYTES = RaggedSpec((), "uint8")


def produce(items, numbers, size=600_000):
    for number in numbers:
        items.put(np.full(size, number, np.uint8))


def numbers_in(batch, size=600_000):
    assert (batch.lengths == size).all()
    rows = batch.values.numpy().reshape(-1, size)
    assert (rows == rows[:, :1]).all()
    return rows[:, 0].tolist()


@pytest.mark.parametrize("size", [600_000, 2_000_000])
def test_a_batch_may_be_larger_than_the_default_room(size):
    items = Queue(BYTES, 64)
    with Child(produce, items, range(64), size) as producer:
        assert numbers_in(items.get_batch(32, timeout=PATIENCE), size) == [*range(32)]
        assert numbers_in(items.get_batch(32, timeout=PATIENCE), size) == [*range(32, 64)]
        producer.result()


def test_two_consumers_of_such_batches_get_each_item_once():
    items = Queue(BYTES, 64)

    def consume():
        return numbers_in(items.get_batch(32, timeout=PATIENCE))

    with Child(produce, items, range(64)), Child(consume) as first, Child(consume) as second:
        assert sorted(first.result() + second.result()) == [*range(64)]


def with_items_set_aside():
    """A queue of 33 items, of which a get that timed out has taken the first 27."""
    items = Queue(BYTES, 32)
    produce(items, range(27))
    batch = [np.full(600_000, number, np.uint8) for number in range(27, 33)]
    with Child(items.put_batch, batch) as producer:
        until(items.full)
        with items.frozen():  # so that the producer does not hold the lock when it stops
            suspend(producer)
        with pytest.raises(queue.Empty):
            items.get_batch(32, block=False)
        os.kill(producer.pid, signal.SIGCONT)
        producer.result()
    return items


def test_a_get_that_times_out_between_its_parts_loses_nothing():
    items = with_items_set_aside()
    assert items.qsize() == 33
    assert in_child(items.qsize) == 6, "a child got its own copy of the items that were set aside"
    assert items.get().values[0] == 0
    items.close()
    assert numbers_in(items.get_batch(32)) == [*range(1, 33)]
    assert items.empty()


@pytest.mark.parametrize("how", ["clear", "load"])
def test_items_that_were_set_aside_are_removed_with_the_others(how):
    items = with_items_set_aside()
    with pytest.raises(StateError, match="use get"):
        items.dequeue()
    items.remove_up_to(2)
    assert (items.get().values[0], len(items)) == (2, 30)
    items.clear() if how == "clear" else items.load_state_dict(Queue(BYTES, 32).state_dict())
    assert items.empty()


def test_a_batch_that_a_given_room_cannot_hold_raises_and_takes_nothing():
    items = Queue(BYTES, 64, max_bytes=2_000_000)
    with Child(produce, items, range(6)):
        with pytest.raises(NoSpaceError, match="max_bytes=2,000,000"):
            items.get_batch(4, timeout=PATIENCE)
        assert items.full()
        assert numbers_in(items.get_batch(3, timeout=PATIENCE)) == [0, 1, 2]
        assert numbers_in(items.get_batch(3, timeout=PATIENCE)) == [3, 4, 5]
    assert not items.full()


def test_so_does_a_blocking_dequeue():
    ring = RingBuffer(BYTES, 1, 64, allow_multiprocess=True, max_bytes=25)

    def fill():
        for _ in range(3):
            ring.enqueue([np.zeros(10, np.uint8)], blocking=True)

    with Child(fill), pytest.raises(NoSpaceError, match="max_bytes=25"):
        ring.dequeue(n=3, blocking=True, timeout=PATIENCE)
    assert len(ring) == 2


def test_batches_of_sizes_that_do_not_divide_the_capacity_pass():
    items = Queue(TensorSpec((), "int64"), 8)

    def fill():
        for first in range(0, 60, 5):
            items.put_batch(range(first, first + 5))

    with Child(fill):
        batches = [items.get_batch(6, timeout=PATIENCE).tolist() for _ in range(10)]
    assert batches == np.arange(60).reshape(10, 6).tolist()
