"""SB3ReplayBuffer beside SB3's own buffers: ``python -m benchmarks.sb3``."""

import itertools
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common import buffers

from alfbuf import nest
from alfbuf.data.sb3 import SB3ReplayBuffer
from benchmarks.__main__ import RESULTS, record
from benchmarks.records import ACTION, BATCH, MEAN_EPISODE, OBSERVATION
from benchmarks.timing import OURS, Call, Row, Run, against_fastest

TABLE = "Stable-Baselines3"
THEIRS = "SB3"
VECTOR = spaces.Box(0, 1, (OBSERVATION,))
GOALS = spaces.Dict(dict.fromkeys(["observation", "achieved_goal", "desired_goal"], VECTOR))
FRAMES = spaces.Box(0, 255, (4, 84, 84), np.uint8)
# The name, SB3's class, the observations, the steps stored, the envs, the batch, more arguments.
WORKLOADS: list[tuple[str, Any, Any, int, int, int, dict[str, Any]]] = [
    ("vectors, 1 env", buffers.ReplayBuffer, VECTOR, 2**17, 1, BATCH, {}),
    ("vectors, 16 envs", buffers.ReplayBuffer, VECTOR, 2**20, 16, BATCH, {}),
    (
        "3-step, 16 envs",
        buffers.NStepReplayBuffer,
        VECTOR,
        2**18,
        16,
        BATCH,
        {"n_steps": 3, "gamma": 0.99},
    ),
    ("Dict, 16 envs", buffers.DictReplayBuffer, GOALS, 2**18, 16, BATCH, {}),
    ("frames, 1 env", buffers.ReplayBuffer, FRAMES, 2**12, 1, 32, {}),
]


def make_steps(space: Any, envs: int) -> list[tuple[Any, ...]]:
    """The arguments of `add`, for a cycle of steps in which each follows on from the last."""
    rng = np.random.default_rng(0)
    samples = [[space.sample() for _ in range(envs)] for _ in range(MEAN_EPISODE)]
    observations = [nest.map_structure(lambda *each: np.stack(each), *step) for step in samples]
    return [
        (
            *pair,
            rng.random((envs, ACTION), np.float32),
            rng.random(envs, np.float32),
            rng.random(envs) < 1 / MEAN_EPISODE,
            [{"TimeLimit.truncated": False}] * envs,
        )
        for pair in itertools.pairwise([*observations, observations[0]])
    ]


def full_buffer(buffer: Any, steps: list[tuple[Any, ...]], batch: int) -> dict[str, Call]:
    stream = itertools.cycle(steps)
    while not buffer.full:
        buffer.add(*next(stream))
    return {
        "add": lambda: buffer.add(*next(stream)),
        f"sample {batch}": lambda: buffer.sample(batch),
    }


def training(kind: Any) -> Call:
    env = gymnasium.make("CartPole-v1")
    model = DQN("MlpPolicy", env, replay_buffer_class=kind, seed=0, device="cpu").learn(200)
    return lambda: model.learn(100, reset_num_timesteps=False)


def rows(run: Run) -> Iterator[Row]:
    for name, theirs, space, size, envs, batch, options in WORKLOADS:
        steps = make_steps(space, envs)
        arguments = (size, space, spaces.Box(0, 1, (ACTION,)))
        calls = {
            label: full_buffer(kind(*arguments, "cpu", envs, **options), steps, batch)
            for label, kind in [(OURS, SB3ReplayBuffer), (THEIRS, theirs)]
        }
        for what in calls[OURS]:
            samples = run.time({label: calls[label][what] for label in calls}, rounds=7)
            yield against_fastest(TABLE, f"{name}: {what}", samples, None)
    samples = run.time({OURS: training(SB3ReplayBuffer), THEIRS: training(None)}, rounds=7)
    yield against_fastest(TABLE, "DQN on CartPole-v1: 100 steps of learn", samples, None)


def main() -> None:
    torch.set_num_threads(1)
    run = Run()
    record("sb3", rows(run), run, RESULTS)


if __name__ == "__main__":
    main()
