"""Shared buffers, the writers and learners that use them, and timing them in several processes."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from alfbuf import ReplayBuffer, spec_like
from alfbuf.replay import FrameStack, NStep, Prioritized
from benchmarks import system
from benchmarks.frames import FRAME, STACK
from benchmarks.records import (
    ALPHA,
    BATCH,
    BETA,
    GAMMA,
    MEAN_EPISODE,
    random_endings,
    random_priorities,
    random_records,
)
from benchmarks.timing import Call

ENVS = 16
N_STEP = 3
BLOCK = 256
DISTINCT_STEPS = 16
# Long enough for every process to wake before a turn starts.
WAKE_SECONDS = 0.01


def random_steps(frames: bool, *outer: int) -> dict[str, Any]:
    """Frames or vector records, with no flag set."""
    observation, action, reward, _, _ = random_records(*outer)
    if frames:
        rng = np.random.default_rng(0)
        observation = rng.integers(256, size=(*outer, *FRAME), dtype=np.uint8)
        action = rng.integers(6, size=outer)
    flags = dict.fromkeys(("terminated", "truncated"), np.zeros(outer, bool))
    return {"observation": observation, "action": action, "reward": reward, **flags}


class SharedReplay:
    """A full shared buffer with 3-step returns, and `ENVS` envs and `steps` steps for each writer.

    So a writer goes round as much memory alone as it does beside others.
    """

    def __init__(self, frames: bool, prioritized: bool, writers: int, steps: int) -> None:
        self.frames = frames
        self.prioritized = prioritized
        envs = ENVS * writers
        length = steps // ENVS
        block = random_steps(frames, ENVS, BLOCK)
        self.buffer = ReplayBuffer(
            spec_like({name: leaf[0, 0] for name, leaf in block.items()}),
            envs,
            length,
            episodes="next_step",
            selector=Prioritized(ALPHA, BETA) if prioritized else None,
            transforms=[FrameStack("observation", STACK)] * frames + [NStep(N_STEP, GAMMA)],
            allow_multiprocess=True,
        )
        rng = np.random.default_rng(0)
        for env_ids in np.arange(envs).reshape(writers, ENVS):
            for _ in range(length // BLOCK):
                ends = rng.random((ENVS, BLOCK)) < 1 / MEAN_EPISODE
                self.buffer.extend(block | {"terminated": ends}, env_ids)
        if prioritized:
            priorities = random_priorities(envs, length)
            self.buffer.update_priority(np.arange(envs)[:, None], np.arange(length), priorities)

    def writer(self, index: int) -> Call:
        """Adds a step to each of the envs that are this writer's own."""
        buffer = self.buffer
        env_ids = ENVS * index + np.arange(ENVS)
        block = random_steps(self.frames, DISTINCT_STEPS, ENVS)
        ends = random_endings(ENVS, index)
        steps = itertools.cycle(
            [{name: leaf[at] for name, leaf in block.items()} for at in range(DISTINCT_STEPS)]
        )
        return lambda: buffer.add_batch(next(steps) | {"terminated": next(ends)}, env_ids)

    def learner(self, _: int = 0) -> Call:
        """Samples a batch. With priorities, it also takes the weights, and updates."""
        buffer = self.buffer
        errors = itertools.cycle(torch.from_numpy(random_priorities(MEAN_EPISODE, BATCH)))

        def sample() -> Any:
            batch, info = buffer.get_batch(BATCH)
            if self.prioritized:
                batch["weights"] = info.importance_weights
                buffer.update_priority(info.env_ids, info.positions, next(errors))
            return batch

        return sample


def frame_copiers(steps: int) -> Callable[[int], Call]:
    """Gives, for a process's index, one NumPy call that gathers the frames of a learner's batch."""
    frames = np.ones((steps, *FRAME), np.uint8)
    both_stacks = np.concatenate([np.arange(STACK), np.arange(STACK) + N_STEP])

    def copier(index: int) -> Call:
        starts = np.random.default_rng(index).integers(steps - both_stacks[-1], size=(64, BATCH, 1))
        rows = itertools.cycle(starts + both_stacks)
        return lambda: frames.take(next(rows), 0)

    return copier


def flat_out(call: Call, turn: tuple[float, float]) -> float:
    """Calls a second over a turn. A call that is held up past the turn's end lengthens it."""
    start, stop = turn
    while time.monotonic() < start:
        pass
    calls = 0
    now = start
    while now < stop:
        call()
        calls = calls + 1
        now = time.monotonic()
    return calls / (now - start)


@contextlib.contextmanager
def children(works: Iterable[Callable[[Any], Any]]) -> Iterator[list[Connection]]:
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(system.child(work)) for work in works]


def processes(calls: Iterable[Call]) -> contextlib.AbstractContextManager[list[Connection]]:
    """A process for each call, which sleeps until `rates` gives it a turn."""
    return children(functools.partial(flat_out, call) for call in calls)


def ask(pipes: Sequence[Connection], message: Any) -> list[Any]:
    for pipe in pipes:
        pipe.send(message)
    return [pipe.recv() for pipe in pipes]


def rates(pipes: Sequence[Connection], seconds: float) -> list[float]:
    """Runs some of `processes` at the same time. Gives the calls a second of each."""
    start = time.monotonic() + WAKE_SECONDS
    return ask(pipes, (start, start + seconds))
