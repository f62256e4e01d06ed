"""A `stop` ends every wait that had begun, even if `revive` comes before the waiter wakes."""

import os
import signal
import time

import pytest

from alfbuf import Queue, ReplayBuffer, RingBuffer
from alfbuf.data import mix, prefetch
from alfbuf.errors import NotEnoughDataError, QueueClosedError
from alfbuf.replay import SamplesPerInsert
from tests.buffers.processes.children import Child, until
from tests.faults import REAL, STEP, each, outcome, steps, suspend, thread_states

LONG = 1000  # seconds


def ring():
    buffer = RingBuffer(REAL, 1, 2, allow_multiprocess=True)
    buffer.enqueue([1.0])
    return buffer


def full_ring():
    buffer = ring()
    buffer.enqueue([2.0])
    return buffer


def empty_queue():
    return Queue(REAL, 1)


def full_queue():
    items = empty_queue()
    items.put(1.0)
    return items


def empty():
    return ReplayBuffer(REAL, 1, allow_multiprocess=True)


def limited(min_size=0):
    """With a `min_size` of 0 its writers wait, and with a large one its learners."""
    limiter = SamplesPerInsert(1, min_size, 2)
    buffer = ReplayBuffer(STEP, 1, episodes="next_step", limiter=limiter, allow_multiprocess=True)
    buffer.add_episode(steps([1.0, 2.0]))
    return buffer


ONE = {"observation": 1.0, "reward": 0.0, "terminated": False, "truncated": False}

# A buffer, a call that waits on it, and what that gives or raises after a stop.
WAITS = {
    "enqueue": (full_ring, lambda ring: ring.enqueue([1.0], blocking=True), False),
    "extend": (ring, lambda ring: ring.extend([[1.0, 2.0]], blocking=True, timeout=LONG), False),
    "dequeue": (ring, lambda ring: ring.dequeue(n=2, blocking=True), None),
    "put": (full_queue, lambda items: items.put(1.0), QueueClosedError),
    "put_batch": (full_queue, lambda items: items.put_batch([1.0]), QueueClosedError),
    "get": (empty_queue, Queue.get, QueueClosedError),
    "a queue's get_batch": (empty_queue, lambda items: items.get_batch(1), QueueClosedError),
    "iteration": (empty_queue, lambda items: [*iter(items)], []),
    "get_batch": (empty, lambda buffer: buffer.get_batch(1, timeout=LONG), NotEnoughDataError),
    "prefetch": (empty, lambda buffer: next(prefetch(buffer, 1, timeout=LONG)), NotEnoughDataError),
    "mix": (
        empty,
        lambda buffer: mix([buffer], [1]).get_batch(1, timeout=LONG),
        NotEnoughDataError,
    ),
    "a limited get_batch": (
        lambda: limited(100),
        lambda buffer: buffer.get_batch(1)[0]["observation"].tolist(),
        [1],
    ),
    "add": (limited, lambda buffer: buffer.add(ONE) or len(buffer), 3),
    "add_batch": (limited, lambda buffer: buffer.add_batch(steps([1.0])) or len(buffer), 3),
    "add_episode": (limited, lambda buffer: (buffer.add_episode(steps([1.0])), len(buffer))[1], 3),
}


def await_sleep(child):
    for _ in range(5):
        time.sleep(0.003)
        until(lambda: child.is_done() or thread_states(child.pid) == {"S"})
    assert not child.is_done(), f"it did not wait, and gave {child.result()!r}"


@each("case", WAITS)
def test_no_waiter_misses_a_stop_that_is_undone_at_once(case):
    make, wait, expected = case
    buffer = make()
    with Child(wait, buffer) as waiter:
        await_sleep(waiter)
        with buffer.frozen():  # so that the waiter is not suspended with the lock
            suspend(waiter)
        buffer.stop()
        buffer.revive()
        os.kill(waiter.pid, signal.SIGCONT)
        if isinstance(expected, type):
            with pytest.raises(expected):
                outcome(waiter)
        else:
            assert outcome(waiter) == expected


@each("case", WAITS)
def test_a_stop_that_was_undone_ends_no_later_wait(case):
    make, wait, _ = case
    buffer = make()
    buffer.stop()
    buffer.revive()
    with Child(wait, buffer) as waiter:
        await_sleep(waiter)
