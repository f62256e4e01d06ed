"""Stacks of Atari-sized frames. Each function fills a buffer and gives its sampling call.

Whether a batch's memory is reused or mapped anew depends on the largest block that its process has
freed. So each library is timed in a fresh process, which fills it step by step, as a training run
does, and frees nothing large.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from alfbuf import ReplayBuffer, spec_like
from alfbuf.replay import FrameStack, NStep
from benchmarks import system
from benchmarks.contenders import BareCopy
from benchmarks.records import GAMMA, Setting
from benchmarks.timing import COPY, OURS, Call, Measure, Row, Run, against_fastest, row, timer

FRAME = (84, 84)
STACK = 4
BATCH = 32
EPISODE = 1000
STEPS = 50_000
QUICK_STEPS = 5_000
MOST_BYTES = 7_200
TARGET = 3


def episode() -> dict[str, Any]:
    """The rows of one episode, the last of them final."""
    rng = np.random.default_rng(0)
    return {
        "observation": rng.integers(256, size=(EPISODE, *FRAME), dtype=np.uint8),
        "action": rng.integers(6, size=EPISODE),
        "reward": rng.random(EPISODE, np.float32),
        "terminated": np.arange(EPISODE) == EPISODE - 2,
        "truncated": np.zeros(EPISODE, bool),
    }


# These are kept, since to free them would change how the process allocates.
kept_episode = functools.cache(episode)


@functools.cache
def kept_stacks() -> Any:
    """The stack of each row of `kept_episode`, and one more, with the frames on the last axis."""
    frames = kept_episode()["observation"]
    stacks = np.empty((EPISODE + 1, *FRAME, STACK), np.uint8)
    for index, stack in enumerate(stacks):
        stack[:] = frames[(index + np.arange(STACK)) % EPISODE].transpose(1, 2, 0)
    return stacks


def alfbuf(steps: int, size: int = BATCH) -> Call:
    data = kept_episode()
    transforms = [FrameStack("observation", STACK), NStep(1, GAMMA)]
    spec = spec_like({name: leaf[0] for name, leaf in data.items()})
    buffer = ReplayBuffer(spec, 1, steps, episodes="next_step", transforms=transforms)
    for step in range(steps):
        buffer.add_batch({name: leaf[step % EPISODE, None] for name, leaf in data.items()})
    return lambda: buffer.get_batch(size)[0]


def cpprb(steps: int, size: int = BATCH, compress: bool = True) -> Call:
    from cpprb import ReplayBuffer

    data = kept_episode()
    stacks = kept_stacks()
    fields = {"obs": {"shape": (*FRAME, STACK), "dtype": np.uint8}, "act": {"dtype": np.int64}}
    fields |= {"rew": {}, "done": {}}
    buffer = ReplayBuffer(steps, fields, next_of="obs", stack_compress="obs" if compress else None)
    rest = {"act": data["action"], "rew": data["reward"], "done": np.roll(data["terminated"], 1)}
    for _ in range(steps // EPISODE):
        for step in range(EPISODE):
            others = {name: leaf[step] for name, leaf in rest.items()}
            buffer.add(obs=stacks[step], next_obs=stacks[step + 1], **others)
        buffer.on_episode_end()
    return lambda: {name: torch.from_numpy(leaf) for name, leaf in buffer.sample(size).items()}


def sb3(steps: int, size: int = BATCH) -> Call:
    from gymnasium.spaces import Box, Discrete
    from stable_baselines3.common.buffers import ReplayBuffer

    spaces = Box(0, 255, (STACK, *FRAME), np.uint8), Discrete(6)
    buffer = ReplayBuffer(
        steps, *spaces, "cpu", optimize_memory_usage=True, handle_timeout_termination=False
    )
    for array in (buffer.observations, buffer.actions, buffer.rewards, buffer.dones):
        array[:] = 1
    buffer.timeouts[:] = 0
    buffer.full = True
    return lambda: buffer.sample(size)


def tianshou(steps: int, size: int = BATCH) -> Call:
    from tianshou.data import Batch, ReplayBuffer

    data = kept_episode()
    buffer = ReplayBuffer(steps, stack_num=STACK, ignore_obs_next=True, save_only_last_obs=True)
    stack = data["observation"][:STACK]
    buffer.add(Batch(obs=stack, act=0, rew=0.0, terminated=False, truncated=False))
    for name, leaf in zip(
        ("obs", "act", "rew", "terminated", "truncated"), data.values(), strict=True
    ):
        getattr(buffer, name).reshape(-1, *leaf.shape)[:] = leaf
    buffer.done[:] = buffer.terminated
    buffer._size = steps

    def sample() -> Any:
        batch, _ = buffer.sample(size)
        return {k: torch.from_numpy(batch[k]) for k in ("obs", "act", "rew", "obs_next", "done")}

    return sample


def bare_copy(steps: int, size: int = BATCH) -> Call:
    both_stacks = [*range(STACK), *range(1, STACK + 1)]
    return BareCopy(Setting(steps, 1, batch=size), FRAME[0] * FRAME[1], both_stacks).sample


BUILDERS: dict[str, Callable[..., Call]] = {
    OURS: alfbuf,
    "cpprb": cpprb,
    "cpprb, whole stacks": functools.partial(cpprb, compress=False),
    "SB3": sb3,
    "Tianshou": tianshou,
}


def sampling_timer(build: Callable[..., Call], steps: int, size: int, seconds: float) -> Measure:
    return timer(build(steps, size), seconds)


def sample_times(run: Run, steps: int, size: int) -> dict[str, list[float]]:
    with contextlib.ExitStack() as stack:
        measures = {
            name: stack.enter_context(system.fresh(sampling_timer, build, steps, size, run.seconds))
            for name, build in (BUILDERS | {COPY: bare_copy}).items()
        }
        return run.interleave(measures)


def bytes_a_step(build: Callable[..., Call], steps: int) -> float:
    build(EPISODE)()  # So that the library's own code is not counted.
    before = system.resident()
    sample = build(steps)
    sample()
    return (system.resident() - before) / steps


def rows(run: Run) -> Iterator[Row]:
    steps = QUICK_STEPS if run.quick else STEPS
    for size, target in [(BATCH, TARGET), (2 * BATCH, None)]:
        if run.wants(name := f"frames: sample {size}"):
            yield against_fastest("frames", name, sample_times(run, steps, size), target)
    if run.wants(name := "frames: memory"):
        sizes = {column: [bytes_a_step(build, steps)] for column, build in BUILDERS.items()}
        yield row("frames", name, "bytes a step", sizes, at_most=MOST_BYTES)
