"""Small envs whose every output can be worked out by hand."""

import os
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Counter(gymnasium.Env):
    """Counts from 0 and ends at `length`. It reuses one observation array and one info dict."""

    observation_space = spaces.Box(0, 1000, (1,), np.int64)
    action_space = spaces.Discrete(1000)

    def __init__(self, length=3, truncates=False, on_step=None, closed_file=None):
        self.length = length
        self.truncates = truncates
        self.on_step = on_step
        self.closed_file = closed_file
        self.on_close = None
        self.count = np.zeros(1, np.int64)
        self.info = {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[0] = 0
        self.options = options
        self.info["count"] = 0
        return self.count, self.info

    def step(self, action):
        if self.on_step:
            self.on_step()
        self.count += 1
        self.info["count"] = int(self.count[0])
        ended = self.info["count"] == self.length
        flags = ended and not self.truncates, ended and self.truncates
        return self.count, float(action), *flags, self.info

    def pid(self):
        return os.getpid()

    def run(self, function, *args, **kwargs):
        return function(*args, **kwargs)

    def close(self):
        if self.on_close:
            self.on_close()
        if self.closed_file:
            Path(self.closed_file).touch()


class Echo(gymnasium.Env):
    """Observes its last action, ends at random, and gives infos of every kind, now and then."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        return self.observation_space.sample(), dict(options or {})

    def step(self, action):
        draws = self.np_random.random(4)
        info = {
            "text": "hello",
            "flag": True,
            "inner": {"number": np.float32(draws[0]), "array": draws.copy()},
        }
        return action, draws[0], draws[1] < 0.15, draws[2] < 0.15, info if draws[3] < 0.5 else {}


class Duel(ParallelEnv):
    """The first agent is terminated at step 1, and the second truncated at step 3."""

    possible_agents = ("short", "long")

    def observation_space(self, agent):
        return spaces.Discrete(9)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.time = 0
        return dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        self.agents = ["long"] if self.time < 3 else []
        return (
            dict.fromkeys(actions, self.time),
            actions,
            {agent: agent == "short" for agent in actions},
            dict.fromkeys(actions, self.time == 3),
            {agent: {"time": self.time} for agent in actions},
        )


def nested_space():
    return spaces.Dict(
        image=spaces.Box(0, 255, (2, 3), np.uint8),
        flags=spaces.Box(0, 1, (3,), bool),
        big=spaces.Box(2**53 + 1, 2**62, (2,), np.int64),
        floats=spaces.Tuple(
            spaces.Box(-1, 1, shape, dtype)
            for shape, dtype in [((2,), np.float16), ((), np.float32), ((1,), np.float64)]
        ),
        choices=spaces.Dict(
            one=spaces.Discrete(5, start=-2),
            many=spaces.MultiDiscrete([3, 4]),
            bits=spaces.MultiBinary(3),
        ),
    )


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def assert_same(got, wanted, path="result"):
    """Equal containers, dtypes, shapes and values."""
    if isinstance(wanted, dict):
        assert got.keys() == wanted.keys(), path
        for key in wanted:
            assert_same(got[key], wanted[key], f"{path}.{key}")
    elif isinstance(wanted, tuple) or getattr(wanted, "dtype", None) == np.dtype(object):
        assert type(got) is type(wanted), path
        for index, pair in enumerate(zip(got, wanted, strict=True)):
            assert_same(*pair, f"{path}.{index}")
    else:
        np.testing.assert_array_equal(got, wanted, path, strict=True)
