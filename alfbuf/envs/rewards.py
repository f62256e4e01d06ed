"""The shape of an env's reward, which in multi-objective RL is a vector."""

import math
from typing import Any

import gymnasium
from gymnasium.vector import VectorRewardWrapper

from alfbuf.errors import UnsupportedError


def reward_shape(env: Any) -> tuple[int, ...]:
    """The shape of one env's ``reward_space``, or ``()`` for a single number.

    A wrapper may turn the vector into a number and leave the space beneath it as it is. So the
    search passes only through wrappers that are known to keep a reward's shape.
    """
    while True:
        for name in ("single_reward_space", "reward_space"):
            # Not `getattr` alone, since some wrappers forward it.
            if name in dir(env) and isinstance(space := getattr(env, name), gymnasium.Space):
                return space.shape if space.shape and math.prod(space.shape) > 1 else ()
        if not (hasattr(env, "env") and _keeps_shape(env)):
            return ()
        env = env.env


def require_scalar_reward(shape: tuple[int, ...], who: str) -> None:
    if shape:
        raise UnsupportedError(
            f"{who} needs one number as a reward, and the env's reward_space has shape {shape}. "
            "Wrap the env to give one, or step it in a SharedVectorEnv"
        )


def _keeps_shape(wrapper: Any) -> bool:
    kind = type(wrapper)
    if kind.__module__.startswith("mo_gymnasium."):
        return kind.__name__.startswith("MO")
    changes_rewards = isinstance(wrapper, gymnasium.RewardWrapper | VectorRewardWrapper)
    return not changes_rewards and wrapper.step.__module__.startswith("gymnasium.")
