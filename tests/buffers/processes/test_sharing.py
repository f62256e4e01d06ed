"""Many writers and learners on one buffer, as processes and as threads."""

import contextlib
import copy
import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from alfbuf import DataBuffer, ReplayBuffer, RingBuffer, TensorSpec
from alfbuf.replay import FrameStack, NStep, Prioritized
from tests.buffers.processes.children import Child, die_on_writing_to, holder, in_child

NUMBER = TensorSpec((), torch.int64)
FLAG = TensorSpec((), torch.bool)


# Processes share a buffer, which is always on the C engine.
every_runner = pytest.mark.parametrize(
    ("engine_name", "runner"),
    [("c", "processes"), ("c", "threads"), ("plain", "threads")],
    indirect=["engine_name"],
)


def run_together(runner, jobs):
    with contextlib.ExitStack() as stack:
        if runner == "threads":
            running = [*map(stack.enter_context(ThreadPoolExecutor(len(jobs))).submit, jobs)]
        else:
            running = [stack.enter_context(Child(job)) for job in jobs]
        return [job.result() for job in running]


@every_runner
def test_no_record_is_torn(engine_name, runner):
    # Over a megabyte, so that the copies give up the GIL.
    spec = {"first": TensorSpec((2**17,), torch.int64), "second": TensorSpec((9,), torch.int64)}
    buffer = DataBuffer(spec, 2, allow_multiprocess=runner == "processes")

    def write(values=range(60)):
        for value in values:
            buffer.add_batch({name: np.full((1, *spec[name].shape), value) for name in spec})

    def sample():
        for _ in range(40):
            rows = np.hstack([*buffer.get_batch(2).values()])
            assert (rows == rows[:, :1]).all()

    write([0])
    run_together(runner, [write, sample, write, sample])
    assert buffer.current_pos == 121


@every_runner
def test_writers_and_learners_each_use_every_feature(engine_name, runner):
    """An observation is 10 * episode + t. Episodes have 4 steps, each with a reward of 1."""
    buffer = ReplayBuffer(
        {"observation": NUMBER, "reward": TensorSpec(()), "terminated": FLAG, "truncated": FLAG},
        *(2, 32),
        episodes="same_step",
        selector=Prioritized(alpha=1, eps=0),
        transforms=[FrameStack("observation", 2), NStep(2, gamma=0.5)],
        allow_multiprocess=runner == "processes",
    )

    def write(env, episodes=range(1, 40)):
        for episode, t in ((episode, t) for episode in episodes for t in range(4)):
            step = {"observation": 10 * episode + t, "reward": 1.0, "truncated": False}
            step["terminated"] = t == 3
            buffer.add(step, env, final_observation=10 * episode + 4, priorities=1 + t)

    def learn(length):
        for _ in range(50):
            batch, info = buffer.get_batch(8, length, boundary="pad")
            now = batch["observation"][info.mask]
            after = batch["next_observation"][info.mask]
            t = now[:, 1] % 10
            assert torch.equal(now[:, 0], now[:, 1] - (t > 0).long())
            assert torch.equal(after[:, 1], now[:, 1] + (4 - t).clamp(max=2))
            assert torch.equal(batch["reward"][info.mask], torch.where(t == 3, 1, 1.5))
            assert torch.equal(batch["discount"][info.mask], torch.where(t < 2, 0.25, 0))
            buffer.update_priority(info.env_ids, info.positions, 1 + info.positions % 5)

    write(0, [0])
    write(1, [0])
    jobs = [lambda: write(0), lambda: learn(None), lambda: write(1), lambda: learn(3)]
    run_together(runner, jobs)
    # Each env holds positions 168 to 199: a step that has lost its frame, then 6 episodes.
    _, info = buffer.get_batch(64)
    assert info.positions.min() >= 170
    assert torch.allclose(info.probabilities, (1 + info.positions % 5) / 120)


def test_a_priority_set_in_one_process_steers_another():
    buffer = ReplayBuffer(NUMBER, 1, selector=Prioritized(eps=0), allow_multiprocess=True)
    buffer.extend([[10, 11, 12]])
    buffer.get_batch(1)
    in_child(buffer.update_priority, 0, [0, 1, 2], [0, 5, 0])
    assert buffer.get_batch(20)[0].tolist() == [11] * 20


@pytest.mark.parametrize("shared", [True, False])
def test_children_never_repeat_each_others_draws(engine_name, shared):
    buffer = DataBuffer(NUMBER, 1000, allow_multiprocess=shared, seed=0)
    buffer.add_batch(torch.arange(1000))

    def draw():
        return tuple(buffer.get_batch(8).tolist())

    assert len({in_child(draw), in_child(draw), draw()}) == 3


def test_a_private_buffer_stays_private_and_unlocked_in_a_child(engine_name):
    ring = RingBuffer(NUMBER, 1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ring.frozen().__enter__).result()
        assert in_child(lambda: copy.deepcopy(ring).enqueue([1]) and len(ring)) == 0
        pool.submit(ring.frozen().__exit__, None, None, None).result()
    assert len(ring) == 0


def test_others_go_on_when_a_process_dies_in_frozen():
    ring = RingBuffer(NUMBER, 1, allow_multiprocess=True)
    with holder(ring.frozen()) as frozen, Child(ring.enqueue, [1]) as writer:
        writer.await_sleep()
        frozen.kill()
        assert writer.result()
    assert len(ring) == 1


@pytest.mark.parametrize(("moment", "left"), [("in the copy", [2]), ("in the commit", [2, 3])])
def test_a_writer_killed_at_a_chosen_moment(moment, left):
    envs = mmap.PAGESIZE // 2  # so that a number for each env takes four pages
    ring = RingBuffer([NUMBER, NUMBER], envs, 2, allow_multiprocess=True)
    ring.extend([np.tile([1, 2], (envs, 1))] * 2)
    store = ring.internals.store
    half_written = {"in the copy": store.columns[1][:, 0], "in the commit": store.next}[moment]

    def write():
        die_on_writing_to(half_written[envs // 2 :])
        ring.enqueue([np.full(envs, 3)] * 2)

    with pytest.raises(EOFError):
        in_child(write)
    assert half_written[0] == 3 != half_written[-1]
    assert [leaf.tolist() for leaf in ring.dequeue(n=len(left))] == [[left] * envs] * 2
    assert len(ring) == 0
