"""Two small envs, each of which cannot be learned without one of the replay transforms."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from alfbuf.experiments.configurables import configurable
from alfbuf.experiments.returns import Info, StepResult
from alfbuf.nest.structure import Nest
from alfbuf.system.memory import Array


class BitFlip(gymnasium.Env[Nest, Nest]):
    """Flip one bit a step until all match a random goal, in at most `bits` steps.

    A bit is -1 or 1. The only reward is 1 for success, so the mean return is the success rate.
    Random flips almost never succeed, so learning needs `Hindsight`.
    """

    def __init__(self, bits: int = 20) -> None:
        goals = ("achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict(
            {name: spaces.Box(-1, 1, (bits,), np.int8) for name in goals}
        )
        self.action_space = spaces.Discrete(bits)
        self._size = bits

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Nest, Info]:
        super().reset(seed=seed)
        self._steps = 0
        while True:
            signs = self.np_random.choice([-1, 1], (2, self._size))
            self._bits, self._goal = signs.astype(np.int8)
            if not self._is_solved():
                return self._observe(), {}

    def step(self, action: int) -> StepResult:
        self._bits[action] *= -1
        self._steps += 1
        terminated = self._is_solved()
        truncated = self._steps >= self._size
        return self._observe(), float(terminated), terminated, truncated, {}

    def compute_reward(self, achieved: Array, desired: Array, info: object) -> Array:
        """Returns the rewards ``[B]`` for goals ``[B, bits]``. `GoalEnvReward` calls this."""
        return np.asarray((achieved == desired).all(-1), np.float32)

    def _is_solved(self) -> bool:
        return bool(self._bits.tobytes() == self._goal.tobytes())

    def _observe(self) -> dict[str, Array]:
        return {"achieved_goal": self._bits.copy(), "desired_goal": self._goal.copy()}


# The wrapper that `registry` would make of this function could not be pickled for a spawned actor.
@configurable
def goal_reached(achieved: torch.Tensor, desired: torch.Tensor) -> torch.Tensor:
    """Returns whether each goal is reached. It is `BitFlip`'s reward and its termination."""
    return (achieved == desired).all(-1)


class Catch(gymnasium.Env[Nest, Nest]):
    """Move a paddle under a ball that falls at a random slant and wraps round the screen's sides.

    A frame, uint8 ``[size, size]``, does not show the slant, so learning needs `FrameStack`. The
    actions are left, stay and right. The only reward is 1 for a catch, so the mean return is the
    catch rate.
    """

    def __init__(self, size: int = 7) -> None:
        self.observation_space = spaces.Box(0, 255, (size, size), np.uint8)
        self.action_space = spaces.Discrete(3)
        self._size = size

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Nest, Info]:
        super().reset(seed=seed)
        self._row = 0
        self._paddle = self._size // 2
        self._column = int(self.np_random.integers(self._size))
        self._slant = int(self.np_random.integers(-2, 3))
        return self._observe(), {}

    def step(self, action: int) -> StepResult:
        move = int(action) - 1
        self._paddle = min(max(self._paddle + move, 0), self._size - 1)
        self._row += 1
        self._column = (self._column + self._slant) % self._size
        has_landed = self._row == self._size - 2  # The last row is the paddle's.
        is_caught = has_landed and self._column == self._paddle
        return self._observe(), float(is_caught), has_landed, False, {}

    def _observe(self) -> Array:
        frame = np.zeros((self._size, self._size), np.uint8)
        frame[self._row, self._column] = 255
        frame[-1, self._paddle] = 255
        return frame
