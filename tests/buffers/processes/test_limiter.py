import contextlib
import time

import pytest
import torch

from alfbuf import ReplayBuffer, TensorSpec
from alfbuf.errors import InvalidValueError, NotEnoughDataError
from alfbuf.replay import Normalize, SamplesPerInsert
from tests.buffers.processes.children import Child, in_child


def limited(ratio, min_size, tolerance):
    limiter = SamplesPerInsert(ratio, min_size, tolerance)
    return ReplayBuffer(
        TensorSpec((), torch.int64), 2, 16, limiter=limiter, allow_multiprocess=True
    )


def how_often(call):
    """How many times `call` goes through before the limiter holds it back."""
    for count in range(100):
        try:
            call()
        except TimeoutError:
            return count
    return None


def test_each_side_is_held_at_the_tolerance_whichever_process_it_is():
    buffer = limited(ratio=2, min_size=3, tolerance=4)

    def writes():
        return in_child(how_often, lambda: buffer.add(0, timeout=0))

    def draws():
        return in_child(how_often, lambda: buffer.get_batch(2, timeout=0))

    assert [draws(), writes(), draws(), writes()] == [0, 5, 4, 4]
    assert len(buffer) == 9


def test_two_writers_and_two_learners_keep_the_ratio():
    buffer = limited(ratio=4, min_size=10, tolerance=8)

    def check():
        state = buffer.state_dict()
        added = int(state["state|cursors"][1].sum())
        drawn = int(state["state|drawn"])
        assert drawn == 0 if added < 10 else abs(4 * (added - 10) - drawn) <= 8

    def repeat(call, count):
        for _ in range(count):
            call()
            check()

    with contextlib.ExitStack() as stack:
        jobs = [(lambda: buffer.add(0, 0), 105), (lambda: buffer.add(0, 1), 105)]
        jobs += [(lambda: buffer.get_batch(8), 50)] * 2
        for child in [stack.enter_context(Child(repeat, *job)) for job in jobs]:
            child.result()
    assert buffer.state_dict()["state|drawn"] == 800


def test_a_batch_that_waits_for_the_lock_halfway_is_counted_once():
    # Normalize takes the lock a second time, after the limiter has admitted the batch.
    flag = TensorSpec((), torch.bool)
    buffer = ReplayBuffer(
        {"observation": TensorSpec(()), "terminated": flag, "truncated": flag},
        1,
        16,
        episodes="next_step",
        limiter=SamplesPerInsert(1, 0, 1e12),
        transforms=[Normalize()],
        allow_multiprocess=True,
    )
    for number in range(8):
        buffer.add({"observation": float(number), "terminated": False, "truncated": False})

    def hold_the_lock_again_and_again():
        for _ in range(12):
            with buffer.frozen():
                time.sleep(0.15)
            time.sleep(0.01)

    batches = 0
    with Child(hold_the_lock_again_and_again) as holder:
        while not holder.is_done():
            buffer.get_batch(4096)
            batches += 1
        holder.result()
    assert buffer.state_dict()["state|drawn"] == batches * 4096


def test_stop_releases_both_sides():
    ahead = limited(1, 0, 1)
    behind = limited(1, 5, 1)
    empty = limited(1, 5, 1)
    ahead.add(7)
    behind.add(7)
    with (
        Child(ahead.add, 8) as writer,
        Child(lambda: behind.get_batch(1)[0].tolist()) as learner,
        Child(empty.get_batch, 1) as starved,
    ):
        for child, buffer in [(writer, ahead), (learner, behind), (starved, empty)]:
            child.await_sleep()
            buffer.stop()
        writer.result()
        assert (len(ahead), learner.result()) == (2, [7])
        with pytest.raises(NotEnoughDataError):
            starved.result()


def test_a_learner_with_no_valid_anchor_lets_writers_on():
    buffer = limited(1, 1, 1)
    with Child(lambda: buffer.get_batch(1, 8)[0].tolist()) as learner:
        for number in range(8):
            buffer.add(number, timeout=60)
        assert learner.result() == [[*range(8)]]


def test_a_killed_waiter_holds_nobody_up():
    buffer = limited(1, 0, 1)
    buffer.add(1)
    with Child(buffer.add, 2) as writer:
        writer.await_sleep()
    buffer.get_batch(1, timeout=0)
    buffer.add(3, timeout=0)
    assert buffer.gather_all()[0][0].tolist() == [1, 3]


def test_sizes_that_would_block_both_sides_are_an_error():
    with pytest.raises(InvalidValueError, match="for ever"):
        limited(4, 0, 2)
    buffer = limited(1, 0, 4)
    buffer.add_batch([1, 2])
    with pytest.raises(InvalidValueError, match=r"tolerance of 4\.5"):
        buffer.get_batch(7)
    assert buffer.get_batch(6, timeout=0)[0].shape == (6,)
