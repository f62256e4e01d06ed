"""A timeout holds, and says who is to blame, while a stopped process has the lock."""

import concurrent.futures
import contextlib
import queue
import re

import pytest

from alfbuf import Queue, ReplayBuffer, RingBuffer
from alfbuf.data import mix, prefetch
from alfbuf.replay import Prioritized, SamplesPerInsert
from tests import faults
from tests.buffers.processes.children import Child, holder
from tests.faults import REAL, STEP, contents, each, outcome, steps, suspend

ONE = {"observation": 1.0, "reward": 0.0, "terminated": False, "truncated": False}


def replay(**parts):
    buffer = ReplayBuffer(STEP, 1, 8, episodes="same_step", allow_multiprocess=True, **parts)
    buffer.add(ONE)
    return buffer


def check_timeouts(buffer, calls):
    """Makes all calls at once. Each comes with the error that it must raise, or its result."""
    before = contents(buffer)
    with contextlib.ExitStack() as stack:
        stuck = stack.enter_context(holder(buffer.frozen()))
        suspend(stuck)
        callers = [stack.enter_context(Child(call)) for call, _ in calls]
        for caller, (_, expected) in zip(callers, calls, strict=True):
            if not isinstance(expected, type):
                assert outcome(caller) is expected
                continue
            with pytest.raises(expected) as caught:
                outcome(caller)
            assert re.search(rf"\b{stuck.pid}\b", str(caught.value)), caught.value
            assert "limiter" not in str(caught.value)
    assert contents(buffer) == before


PARTS = {
    "plain": dict,
    "Prioritized": lambda: {"selector": Prioritized()},
    "a limiter with room": lambda: {"limiter": SamplesPerInsert(1, 0, 100)},
}


@each("parts", PARTS)
def test_writes_time_out_and_name_the_holder(parts):
    buffer = replay(**parts())
    calls = [
        lambda: buffer.add(ONE, timeout=0.5),
        lambda: buffer.add(ONE, timeout=0),
        lambda: buffer.add(ONE | {"terminated": True}, final_observation=2.0, timeout=0.5),
        lambda: buffer.add_batch(steps([1.0]), timeout=0.5),
        lambda: buffer.add_episode(steps([1.0, 2.0]), final_observation=3.0, timeout=0.5),
    ]
    if isinstance(buffer.selector, Prioritized):
        calls.append(lambda: buffer.add(ONE, priorities=2, timeout=0.5))
    check_timeouts(buffer, [(call, TimeoutError) for call in calls])


@each("parts", PARTS)
def test_draws_time_out_and_name_the_holder(parts):
    # The window is not stored, so even a reader that takes no lock has to wait for a writer.
    buffer = replay(**parts())
    calls = [
        lambda: buffer.get_batch(2, 4, timeout=0.5),
        lambda: next(prefetch(buffer, 2, batch_length=4, timeout=0.5)),
        lambda: mix([buffer], [1]).get_batch(2, batch_length=4, timeout=0.5),
    ]
    check_timeouts(buffer, [(call, TimeoutError) for call in calls])


def test_a_queue_times_out_and_names_the_holder():
    items = Queue(REAL, 4)
    items.put(1.0)
    calls = [
        (lambda: items.put(1.0, timeout=0.5), queue.Full),
        (lambda: items.put_batch([1.0], timeout=0.5), queue.Full),
        (lambda: items.put_nowait(1.0), queue.Full),
        (lambda: items.get(timeout=0.5), queue.Empty),
        (lambda: items.get_batch(1, timeout=0.5), queue.Empty),
        (items.get_nowait, queue.Empty),
    ]
    check_timeouts(items, calls)


def test_a_rings_blocking_calls_give_up():
    ring = RingBuffer(REAL, 1, 4, allow_multiprocess=True)
    ring.enqueue([1.0])
    calls = [
        (lambda: ring.enqueue([1.0], blocking=True, timeout=0.5), False),
        (lambda: ring.extend([[1.0]], blocking=True, timeout=0.5), False),
        (lambda: ring.dequeue(blocking=True, timeout=0.5), None),
    ]
    check_timeouts(ring, calls)


@pytest.mark.parametrize("shared", [False, True], ids=["private", "shared"])
def test_a_write_times_out_while_another_thread_has_the_lock(engine_name, shared):
    buffer = ReplayBuffer(REAL, 1, allow_multiprocess=shared)
    with concurrent.futures.ThreadPoolExecutor(1) as pool, buffer.frozen():
        error = pool.submit(buffer.add, 1.0, timeout=0.1).exception(faults.PATIENCE)
    assert isinstance(error, TimeoutError) and len(buffer) == 0
