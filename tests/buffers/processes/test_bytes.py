"""Fields of no fixed size are copied outside the lock, by several processes at once."""

import contextlib
import itertools
import os
import signal

import numpy as np
import pytest

from alfbuf import CompressedSpec, DataBuffer, Queue, RaggedSpec, TensorSpec
from alfbuf.errors import QueueFullError
from tests.buffers.processes.children import PATIENCE, Child, until

BYTES = RaggedSpec((), "uint8")
LARGE = 4_000_000


def item(number, size):
    return np.full(size + number, number, np.uint8)


def numbers_in(batch, size):
    rows = np.split(batch.values.numpy(), batch.lengths.cumsum(0)[:-1].tolist())
    assert all(np.array_equal(row, item(int(row[0]), size)) for row in rows), "a torn item"
    return [int(row[0]) for row in rows]


def stop_in_a_copy(child, buffer):
    """Leaves it stopped in a copy, without the lock."""
    store = buffer.internals.store

    def is_caught():
        os.kill(child.pid, signal.SIGSTOP)
        until(child.is_stopped)
        if child.pid in store.runtime.copying_threads() and store.lock.call(lambda: True, 0, False):
            return True
        os.kill(child.pid, signal.SIGCONT)
        return False

    until(is_caught)


def test_writers_of_one_ring_leave_no_gap_and_tear_no_item():
    size = 50_000
    buffer = DataBuffer(BYTES, 64, allow_multiprocess=True, max_bytes=5 * size)

    def write(number):
        for count in itertools.cycle([1, 2, 1, 7]):  # seven are more than the ring holds
            buffer.add_batch([item(number, size)] * count)

    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(Child(write, number)) for number in range(3)]
        seen = set()

        def has_seen_all():
            if len(buffer):
                with buffer.frozen():
                    seen.update(numbers_in(buffer.get_all(), size) if len(buffer) else ())
                    buffer.internals.store.bytes.check()
            return len(seen) == len(writers) and buffer.get_current_position() > 2000

        until(has_seen_all)


@pytest.mark.parametrize("fate", [signal.SIGCONT, signal.SIGKILL])
def test_a_write_goes_on_behind_a_stopped_one(fate):
    buffer = DataBuffer(BYTES, 8, allow_multiprocess=True, max_bytes=4 * LARGE)

    def write(number, times):
        row = item(number, LARGE)
        for _ in range(times):
            buffer.add_batch([row])

    with Child(write, 1, 10**9) as first:
        stop_in_a_copy(first, buffer)
        reserved = buffer.internals.store.runtime.arrays["reserved_bytes"]
        first_claim_end = int(reserved[0])
        end = int(buffer.get_current_position())
        with Child(write, 2, 1) as second:
            until(lambda: reserved[0] > first_claim_end)
            os.kill(first.pid, fate)
            second.result()
    buffer.internals.store.bytes.check()
    assert buffer.get_current_position() > end
    numbers = numbers_in(buffer.get_all(), LARGE)
    assert fate == signal.SIGCONT or numbers[-1] == 2


def test_a_producer_keeps_off_the_bytes_that_a_consumer_is_copying():
    items = Queue(BYTES, 8, max_bytes=LARGE + 1000)

    def produce():
        for number in itertools.cycle(range(256)):
            items.put(item(number, LARGE))

    def consume():
        for number in itertools.cycle(range(256)):
            assert numbers_in(items.get_batch(1, timeout=PATIENCE), LARGE) == [number]

    with Child(produce), Child(consume) as consumer:
        stop_in_a_copy(consumer, items)
        end = int(items.get_current_position())
        assert items.empty()
        with pytest.raises(QueueFullError):
            items.put(item(0, LARGE), timeout=0)
        os.kill(consumer.pid, signal.SIGCONT)
        until(lambda: items.get_current_position() > end + 1 or consumer.is_done())
        assert not consumer.is_done(), consumer.result()


def test_a_clear_does_not_take_the_reference_from_a_write_that_is_being_copied():
    """Half of each frame is noise, so that it is relative and yet a long copy."""
    frames = np.random.default_rng(0).integers(0, 256, (2, LARGE), np.uint8)
    frames[1, : LARGE // 2] = frames[0, : LARGE // 2]
    spec = CompressedSpec(TensorSpec((LARGE,), "uint8"), "lz4", level=0)
    buffer = DataBuffer(spec, 4, allow_multiprocess=True, max_bytes=4 * LARGE)
    buffer.add_batch(frames[:1])

    def write():
        while True:
            buffer.add_batch(frames[1:])

    with Child(write) as writer:
        stop_in_a_copy(writer, buffer)
        with buffer.internals.store.lock:
            os.kill(writer.pid, signal.SIGCONT)
            buffer.clear()
        until(lambda: len(buffer))
    buffer.internals.store.bytes.check()
    assert (buffer.get_all().numpy() == frames[1]).all()
