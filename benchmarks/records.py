"""The vector record, and what a contender does with it. This needs only NumPy and torch."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

OBSERVATION = 17
ACTION = 6
BATCH = 256
ALPHA = 0.6
BETA = 0.4
GAMMA = 0.99
MEAN_EPISODE = 200
WINDOWS = 16
WINDOW_LENGTH = 64


class Setting(NamedTuple):
    """What kind of buffer a row uses. `steps` counts all envs."""

    steps: int
    envs: int = 16
    prioritized: bool = False
    shared: bool = False
    windows: bool = False
    batch: int = BATCH


class Record(NamedTuple):
    observation: Any
    action: Any
    reward: Any
    next_observation: Any
    done: Any


def random_records(*outer: int) -> Record:
    rng = np.random.default_rng(0)
    shapes = [(OBSERVATION,), (ACTION,), (), (OBSERVATION,)]
    floats = [rng.random((*outer, *shape), np.float32) for shape in shapes]
    return Record(*floats, rng.random(outer) < 1 / MEAN_EPISODE)


def as_tensors(record: Record) -> Record:
    return Record(*map(torch.from_numpy, record))


def stream(envs: int, tensors: bool = False) -> Iterator[Record]:
    """Steps of `envs` envs, made beforehand so that making them is not timed."""
    block = random_records(MEAN_EPISODE, envs)
    leaves = as_tensors(block) if tensors else block
    return itertools.cycle(map(Record._make, zip(*leaves, strict=True)))


def random_endings(envs: int, seed: int = 0) -> Iterator[Any]:
    """Flags ``[envs]``, step after step. Each is set with a chance of one in `MEAN_EPISODE`.

    In a short cycle of steps, some envs would never end and others often. These are many slices of
    one array, from random places, which take little memory and no time to make.
    """
    rng = np.random.default_rng(seed)
    flags = rng.random(2**20) < 1 / MEAN_EPISODE
    starts = rng.integers(len(flags) - envs, size=2**16).tolist()
    return itertools.cycle([flags[start : start + envs] for start in starts])


def single_endings(envs: int) -> Iterator[Any]:
    """Flags ``[envs]``, step after step. One is set, in an env that is drawn anew at each step."""
    choices = list(np.eye(envs, dtype=bool))
    ending = np.random.default_rng(0).integers(envs, size=2**20).tolist()
    return itertools.cycle([choices[env] for env in ending])


def random_priorities(*shape: int) -> Any:
    return np.random.default_rng(1).random(shape, np.float32) + np.float32(0.01)


class Contender:
    """A full buffer whose pages have been written. Subclasses give `add` and `sample`.

    `add` stores one step of each env, and builds whatever container its library takes. `sample`
    gives a batch as tensors; with priorities it also gives their weights, and updates them.
    """

    takes_tensors = False

    def __init__(self, setting: Setting) -> None:
        self.prioritized = setting.prioritized
        self.batch = setting.batch
        self.steps = stream(setting.envs, self.takes_tensors)
        errors = random_priorities(MEAN_EPISODE, setting.batch)
        self.errors = itertools.cycle(torch.from_numpy(errors) if self.takes_tensors else errors)

    add: Any
    sample: Any

    def round(self) -> Any:
        self.add()
        return self.sample()
