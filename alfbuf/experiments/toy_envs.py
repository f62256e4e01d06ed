"""Two small envs, each of which cannot be learned without one of the replay transforms."""

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from alfbuf.experiments.config import configurable
from alfbuf.system.memory import Array

Step = tuple[Any, float, bool, bool, dict[str, Any]]


class BitFlip(gymnasium.Env[Any, Any]):
    """Flip one bit a step until all match a random goal, in at most `bits` steps.

    The only reward is 1 for success, so the mean return is the success rate.
    """

    def __init__(self, bits: int = 20) -> None:
        goals = ("achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict(
            {name: spaces.Box(-1, 1, (bits,), np.int8) for name in goals}
        )
        self.action_space = spaces.Discrete(bits)
        self._size = bits

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps = 0
        while True:
            signs = self.np_random.choice([-1, 1], (2, self._size))
            self._bits, self._goal = signs.astype(np.int8)
            if not self._is_solved():
                return self._observe(), {}

    def step(self, action: int) -> Step:
        self._bits[action] *= -1
        self._steps += 1
        solved = self._is_solved()
        return self._observe(), float(solved), solved, self._steps >= self._size, {}

    def compute_reward(self, achieved: Array, desired: Array, info: Any) -> Array:
        """The rewards for a batch of goals, as a goal env gives them to `GoalEnvReward`."""
        return np.asarray((achieved == desired).all(-1), np.float32)

    def _is_solved(self) -> bool:
        return bool(self._bits.tobytes() == self._goal.tobytes())

    def _observe(self) -> dict[str, Array]:
        return {"achieved_goal": self._bits.copy(), "desired_goal": self._goal.copy()}


@configurable  # in place, so that it can be pickled for a spawned actor
def goal_reached(achieved: torch.Tensor, desired: torch.Tensor) -> torch.Tensor:
    """`BitFlip`'s reward and its termination, for `Hindsight`."""
    return (achieved == desired).all(-1)


class Catch(gymnasium.Env[Any, Any]):
    """Move a paddle under a ball that falls at a random slant and wraps round the screen's sides.

    A frame, uint8 ``[size, size]``, does not show the slant. The only reward is 1 for a catch, so
    the mean return is the catch rate.
    """

    def __init__(self, size: int = 7) -> None:
        self.observation_space = spaces.Box(0, 255, (size, size), np.uint8)
        self.action_space = spaces.Discrete(3)
        self._size = size

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._row, self._paddle = 0, self._size // 2
        self._column = int(self.np_random.integers(self._size))
        self._slant = int(self.np_random.integers(-2, 3))
        return self._observe(), {}

    def step(self, action: int) -> Step:
        self._paddle = min(max(self._paddle + int(action) - 1, 0), self._size - 1)
        self._row += 1
        self._column = (self._column + self._slant) % self._size
        landed = self._row == self._size - 2
        return self._observe(), float(landed and self._column == self._paddle), landed, False, {}

    def _observe(self) -> Array:
        frame = np.zeros((self._size, self._size), np.uint8)
        frame[self._row, self._column] = frame[-1, self._paddle] = 255
        return frame
