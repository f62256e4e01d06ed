"""Stacks of Atari-sized frames. Each function fills a buffer and gives its sampling call."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from alfbuf import ReplayBuffer, spec_like
from alfbuf.replay import FrameStack, NStep
from benchmarks import system
from benchmarks.contenders import BareCopy
from benchmarks.records import GAMMA, Setting
from benchmarks.timing import COPY, OURS, Call, Row, Run, against_fastest, row

FRAME, STACK, BATCH, EPISODE = (84, 84), 4, 32, 1000
STEPS, QUICK_STEPS, MOST_BYTES = 50_000, 5_000, 7_200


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


def alfbuf(steps: int) -> Call:
    data, transforms = episode(), [FrameStack("observation", STACK), NStep(1, GAMMA)]
    spec = spec_like({name: leaf[0] for name, leaf in data.items()})
    buffer = ReplayBuffer(spec, 1, steps, episodes="next_step", transforms=transforms)
    for _ in range(steps // EPISODE):
        buffer.add_episode(data)
    return lambda: buffer.get_batch(BATCH)[0]


def cpprb(steps: int, compress: bool = True) -> Call:
    from cpprb import ReplayBuffer

    data = episode()
    frames = np.concatenate([data["observation"], data["observation"][:STACK]])
    stacks = np.lib.stride_tricks.sliding_window_view(frames, STACK, axis=0).copy()
    fields = {"obs": {"shape": (*FRAME, STACK), "dtype": np.uint8}, "act": {"dtype": np.int64}}
    fields |= {"rew": {}, "done": {}}
    buffer = ReplayBuffer(steps, fields, next_of="obs", stack_compress="obs" if compress else None)
    rest = {"act": data["action"], "rew": data["reward"], "done": np.roll(data["terminated"], 1)}
    for _ in range(steps // EPISODE):
        buffer.add(obs=stacks[:-1], next_obs=stacks[1:], **rest)
        buffer.on_episode_end()
    return lambda: {name: torch.from_numpy(leaf) for name, leaf in buffer.sample(BATCH).items()}


def sb3(steps: int) -> Call:
    from gymnasium.spaces import Box, Discrete
    from stable_baselines3.common.buffers import ReplayBuffer

    spaces = Box(0, 255, (STACK, *FRAME), np.uint8), Discrete(6)
    buffer = ReplayBuffer(
        steps, *spaces, "cpu", optimize_memory_usage=True, handle_timeout_termination=False
    )
    for array in (buffer.observations, buffer.actions, buffer.rewards, buffer.dones):
        array[:] = 1
    buffer.timeouts[:], buffer.full = 0, True
    return lambda: buffer.sample(BATCH)


def tianshou(steps: int) -> Call:
    from tianshou.data import Batch, ReplayBuffer

    data = episode()
    buffer = ReplayBuffer(steps, stack_num=STACK, ignore_obs_next=True, save_only_last_obs=True)
    stack = data["observation"][:STACK]
    buffer.add(Batch(obs=stack, act=0, rew=0.0, terminated=False, truncated=False))
    for name, leaf in zip(
        ("obs", "act", "rew", "terminated", "truncated"), data.values(), strict=True
    ):
        getattr(buffer, name).reshape(-1, *leaf.shape)[:] = leaf
    buffer.done[:], buffer._size = buffer.terminated, steps

    def sample() -> Any:
        batch, _ = buffer.sample(BATCH)
        return {k: torch.from_numpy(batch[k]) for k in ("obs", "act", "rew", "obs_next", "done")}

    return sample


def rows(run: Run) -> Iterator[Row]:
    steps = QUICK_STEPS if run.quick else STEPS
    builders = {
        OURS: alfbuf,
        "cpprb": cpprb,
        "cpprb, whole stacks": lambda steps: cpprb(steps, compress=False),
        "SB3": sb3,
        "Tianshou": tianshou,
    }
    calls, sizes = {}, {}
    for name, build in builders.items():
        build(EPISODE)()  # So that the library's own code is not counted.
        before = system.resident()
        calls[name] = build(steps)
        calls[name]()
        sizes[name] = [(system.resident() - before) / steps]
    both_stacks = [*range(STACK), *range(1, STACK + 1)]
    calls[COPY] = BareCopy(Setting(steps, 1, batch=BATCH), FRAME[0] * FRAME[1], both_stacks).sample
    yield against_fastest("frames", "frames: sample 32", run.time(calls), 1)
    yield row("frames", "frames: memory", "bytes a step", sizes, at_most=MOST_BYTES)
