import contextlib
import queue
import time

import pytest
import torch

from alfbuf import Queue, ReplayBuffer, RingBuffer, TensorSpec
from alfbuf.errors import BlockingError, InvalidValueError
from alfbuf.replay import SamplesPerInsert
from tests.buffers.processes.children import Child, holder, in_child

NUMBER = TensorSpec((), torch.int64)


def ring_of(*rows):
    ring = RingBuffer(NUMBER, 2, 2, allow_multiprocess=True)
    for row in rows:
        ring.enqueue([row, -row])
    return ring


def take(ring, **arguments):
    steps = ring.dequeue(blocking=True, **arguments)
    return None if steps is None else steps.tolist()


MAKE_ROOM = {
    "dequeue": lambda ring: ring.dequeue(),
    "remove_up_to": lambda ring: ring.remove_up_to(1),
    "clear": lambda ring: ring.clear(),
    "load_state_dict": lambda ring: ring.load_state_dict(ring_of().state_dict()),
}
BRING_DATA = {
    "enqueue": lambda ring: ring.enqueue([2, -2]),
    "extend": lambda ring: ring.extend([[2], [-2]], blocking=True),
    "load_state_dict": lambda ring: ring.load_state_dict(ring_of(1, 2).state_dict()),
}


@pytest.mark.parametrize("change", MAKE_ROOM.values(), ids=MAKE_ROOM)
def test_every_way_to_make_room_wakes_a_writer(change):
    ring = ring_of(1, 2)
    with Child(lambda: ring.enqueue([3, -3], blocking=True)) as writer:
        writer.await_sleep()
        change(ring)
        assert writer.result() is True
    assert ring.dequeue(n=len(ring) // 2)[:, -1].tolist() == [3, -3]


@pytest.mark.parametrize("change", BRING_DATA.values(), ids=BRING_DATA)
def test_every_way_to_bring_data_wakes_a_reader(change):
    ring = ring_of(1)
    with Child(lambda: take(ring, n=2)) as reader:
        reader.await_sleep()
        change(ring)
        assert reader.result() == [[1, 2], [-1, -2]]


def test_a_write_waits_until_all_its_envs_have_room_for_all_its_steps():
    ring = ring_of(1)
    with Child(lambda: ring.extend([[2, 3], [-2, -3]], blocking=True)) as writer:
        ring.clear([0])
        writer.await_sleep()
        assert len(ring) == 1
        ring.clear([1])
        assert writer.result() is True
    assert take(ring, n=2) == [[2, 3], [-2, -3]]


def test_a_timeout_changes_nothing():
    ring = ring_of(1)
    began = time.monotonic()
    assert ring.extend([[2, 3], [2, 3]], blocking=True, timeout=0.03) is False
    assert take(ring, n=2, timeout=0.03) is None
    assert time.monotonic() - began >= 0.06
    assert take(ring, timeout=0) == [[1], [-1]]


def test_changes_that_do_not_help_do_not_extend_a_timeout():
    ring = ring_of()
    with Child(lambda: take(ring, env_ids=[0], timeout=0.1)) as reader:
        while not reader.is_done():
            ring.enqueue([1], [1])
            time.sleep(0.005)
        assert reader.result() is None


def test_stop_ends_every_wait_until_revive():
    ring = ring_of(1)
    with (
        Child(lambda: ring.extend([[2, 3], [2, 3]], blocking=True)) as writer,
        Child(lambda: take(ring, n=2)) as reader,
    ):
        writer.await_sleep()
        reader.await_sleep()
        in_child(ring.stop)
        assert (writer.result(), reader.result()) == (False, None)
    assert (ring.enqueue([2, -2], blocking=True), take(ring)) == (False, None)
    assert ring.enqueue([2, -2])
    in_child(ring.revive)
    assert take(ring, n=2) == [[1, 2], [-1, -2]]


def test_waits_that_could_never_end_are_refused():
    with pytest.raises(InvalidValueError, match="for ever"):
        ring_of().extend(torch.zeros(2, 3, dtype=torch.int64), blocking=True)
    with pytest.raises(InvalidValueError, match="for ever"):
        take(ring_of(), n=3)
    private = RingBuffer(NUMBER, 1)
    for call in (lambda: take(private), lambda: private.enqueue([1], blocking=True)):
        with pytest.raises(AssertionError, match="allow_multiprocess"):
            call()
    ring = ring_of()
    with ring.frozen(), pytest.raises(BlockingError, match="frozen"):
        take(ring)


def waits():
    """A buffer of each kind with a call that must wait, and what its timeout gives or raises."""
    ring = ring_of(1)
    items = Queue(NUMBER, 2)
    crowded = Queue(NUMBER, 2)
    items.put(1)
    crowded.put(1)
    empty = ReplayBuffer(NUMBER, 1, allow_multiprocess=True)
    limited = ReplayBuffer(NUMBER, 1, limiter=SamplesPerInsert(1, 0, 1), allow_multiprocess=True)
    limited.add(1)
    return [
        (ring, lambda timeout: take(ring, n=2, timeout=timeout), None),
        (ring, lambda timeout: ring.extend([[1, 2]], [0], True, timeout), False),
        (items, lambda timeout: items.get_batch(2, timeout=timeout), queue.Empty),
        (crowded, lambda timeout: crowded.put_batch([1, 2], timeout=timeout), queue.Full),
        (empty, lambda timeout: empty.get_batch(1, timeout=timeout or 1e9), TimeoutError),
        (limited, lambda timeout: limited.add(1, timeout=timeout), TimeoutError),
    ]


def test_timeouts_hold_while_another_process_keeps_the_buffer_frozen():
    cases = waits()
    with contextlib.ExitStack() as stack:
        for buffer in {buffer for buffer, *_ in cases}:
            stack.enter_context(holder(buffer.frozen()))
        waiters = [stack.enter_context(Child(wait, 0.01)) for _, wait, _ in cases]
        for waiter, (*_, outcome) in zip(waiters, cases, strict=True):
            if isinstance(outcome, type):
                with pytest.raises(outcome):
                    waiter.result()
            else:
                assert waiter.result() is outcome


def test_waiters_use_no_cpu_and_answer_ctrl_c():
    with contextlib.ExitStack() as stack:
        frozen = ring_of()
        stack.enter_context(holder(frozen.frozen()))
        waiters = [stack.enter_context(Child(wait, None)) for _, wait, _ in waits()]
        waiters.append(stack.enter_context(Child(frozen.enqueue, [1, 2])))
        for waiter in waiters:
            waiter.await_sleep()
        before = sum(waiter.cpu_seconds() for waiter in waiters)
        time.sleep(0.6)
        # The clock ticks in steps of 0.01 s. One spinner would take far more, even under load.
        assert sum(waiter.cpu_seconds() for waiter in waiters) - before <= 0.05
        for waiter in waiters:
            waiter.interrupt()
            with pytest.raises(KeyboardInterrupt):
                waiter.result()


def test_a_learner_waits_for_its_first_window():
    buffer = ReplayBuffer(NUMBER, 1, allow_multiprocess=True)
    buffer.add(1)
    with Child(lambda: buffer.get_batch(1, 2, timeout=60)[0].tolist()) as learner:
        learner.await_sleep()
        buffer.add(2)
        assert learner.result() == [[1, 2]]
