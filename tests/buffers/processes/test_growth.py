"""Rings grow, wrap and are compacted while other processes and threads write and sample."""

import contextlib
import itertools
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from alfbuf import ReplayBuffer, TensorSpec
from alfbuf.replay import Prioritized, Uniform
from tests import crash
from tests.buffers.processes.children import PATIENCE, Child, shared_integers, until
from tests.crash import ENVS, FLAG, INTEGER, check_steps, steps_at

ROWS = 300


def growing(kind, selector, **options):
    spec = {"observation": crash.wide_spec(kind), "reward": INTEGER}
    spec |= {"terminated": FLAG, "truncated": FLAG}
    return ReplayBuffer(spec, ENVS, None, episodes="next_step", selector=selector, **options)


def write(buffer, kind, env_ids):
    env_ids = np.array(env_ids)
    buffer.continue_episodes(env_ids)
    for position in range(int(buffer.get_current_position()[env_ids[0]]), ROWS):
        buffer.add_batch(steps_at(env_ids, position, kind), env_ids)
        os.sched_yield()


def sample(buffer, kind, draws, is_over):
    while not is_over[0]:
        if buffer.can_sample():
            batch, info = buffer.get_batch(64)  # a megabyte, for which a thread lets the others run
            check_steps(batch, info.env_ids.numpy(), info.positions.numpy(), kind)
            draws[0] += 1


def curate(buffer, kind, is_over):
    """Removals make the rings wrap, so that growing moves rows. An edit gives the same value."""
    for turn in itertools.takewhile(lambda _: not is_over[0], itertools.count()):
        with buffer.frozen():
            if not buffer.has_data(n=8):
                continue
            if turn % 4 == 0 and buffer.get_earliest_position().max() < ROWS // 2:
                buffer.remove_up_to(1)
            env_ids = np.arange(ENVS)
            positions = buffer.get_earliest_position().numpy()
            observations = steps_at(env_ids, positions, kind)["observation"]
            buffer.set_field("observation", env_ids, positions, observations)
        if turn % 8 == 0:
            buffer.compact()


def assert_all_is_there(buffer, kind):
    assert buffer.get_current_position().tolist() == [ROWS] * ENVS
    for env, oldest in enumerate(buffer.get_earliest_position().tolist()):
        assert oldest <= ROWS // 2
        positions = np.arange(oldest, ROWS)
        check_steps(buffer.get_field(None, env, positions), env, positions, kind)


@pytest.mark.parametrize(
    ("kind", "selector", "is_on_disk"),
    [("fixed", Prioritized, False), ("text", Uniform, False), ("text", Prioritized, True)],
)
def test_processes_that_are_killed_now_and_then(kind, selector, is_on_disk, tmp_path):
    options = {"path": tmp_path} if is_on_disk else {"allow_multiprocess": True}
    buffer = growing(kind, selector(), **options)
    draws, is_over = shared_integers(2, 1)
    roles = [(write, buffer, kind, [0, 2]), (write, buffer, kind, [1, 3])]
    with contextlib.ExitStack() as stack:
        sampler = stack.enter_context(Child(sample, buffer, kind, draws, is_over))
        curator = stack.enter_context(Child(curate, buffer, kind, is_over))
        for goal in range(20, ROWS, 40):
            with Child(*roles[0]), Child(*roles[1]):
                until(lambda goal=goal: buffer.get_current_position().min() >= goal)
        writers = [stack.enter_context(Child(*role)) for role in roles]
        for child in writers:
            child.result()
        until(lambda: draws[0] or sampler.is_done())
        is_over[0] = True
        sampler.result()
        curator.result()
    assert_all_is_there(buffer, kind)


@pytest.mark.parametrize("kind", ["fixed", "text"])
def test_threads_of_a_private_buffer(kind):
    buffer = growing(kind, Prioritized())
    draws = [0]
    is_over = [False]
    with ThreadPoolExecutor(4) as pool:
        others = [pool.submit(sample, buffer, kind, draws, is_over) for _ in range(2)]
        try:
            for writer in [pool.submit(write, buffer, kind, ids) for ids in ([0, 2], [1, 3])]:
                writer.result(PATIENCE)
        finally:
            is_over[0] = True
        for other in others:
            other.result(PATIENCE)
    assert_all_is_there(buffer, kind)


def test_one_that_was_sent_follows_what_the_sender_adds():
    buffer = ReplayBuffer(TensorSpec((1000,)), 1, None, allow_multiprocess=True)
    sender, receiver = multiprocessing.Pipe()
    sender.send(buffer)
    buffer.extend(np.arange(500.0)[None, :, None].repeat(1000, 2))
    other = receiver.recv()
    assert other.read(0, 499)[0].unique().tolist() == [499]
    other.extend(np.full((1, 500, 1000), 7.0))
    assert buffer.read(0, 999)[0].unique().tolist() == [7]
