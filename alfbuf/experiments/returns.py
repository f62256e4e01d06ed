"""Measuring an env's own return, beneath wrappers that scale, clip or shape its rewards."""

from collections.abc import Callable
from typing import Any, SupportsFloat, TypeAlias

import gymnasium

from alfbuf.collect.acting import OWN_RETURN
from alfbuf.nest.structure import Nest

# `make_env` gives its outermost wrapper this attribute, with the `RewardTally` of the env inside.
TALLY_ATTRIBUTE = "_alfbuf_reward_tally"

Info: TypeAlias = dict[str, Any]
# The observation, the reward, whether the episode terminated or was truncated, and the info.
StepResult: TypeAlias = tuple[Nest, SupportsFloat, bool, bool, Info]


class RewardTally:
    """Takes the place of an env's ``step`` method, and adds up the rewards that it gives.

    It is no wrapper, because that would hide the env's attributes from the user's own wrappers.

    Attributes:
        total: the sum so far, or None if the env has not stepped since this was last cleared.
    """

    def __init__(self, env: gymnasium.Env[Nest, Nest]) -> None:
        self.total: float | None = None
        self._step: Callable[..., StepResult] = env.step
        env.step = self  # type: ignore[method-assign]

    def __call__(self, *arguments: object, **options: object) -> StepResult:
        result = self._step(*arguments, **options)
        reward = result[1]
        self.total = (self.total or 0.0) + float(reward)
        return result


class OwnReturn(gymnasium.Wrapper[Nest, Nest, Nest, Nest]):
    """Wraps the env that `env_fn` makes, and puts `own_return` in the info that ends an episode."""

    def __init__(self, env_fn: Callable[[], gymnasium.Env[Nest, Nest]]) -> None:
        super().__init__(env_fn())
        self._tally: RewardTally | None = getattr(self.env, TALLY_ATTRIBUTE, None)
        self._outer_return = 0.0

    @property
    def own_return(self) -> float:
        """The inner env's return so far in this episode.

        Steps that a wrapper took in its ``reset`` do not count. Without a tally that has seen a
        step, it is the sum of the rewards that came out of the wrappers.
        """
        if self._tally and self._tally.total is not None:
            return self._tally.total
        return self._outer_return

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Nest, Info]:
        result = self.env.reset(seed=seed, options=options)
        self._outer_return = 0.0
        if self._tally:
            self._tally.total = None
        return result

    def step(self, action: Nest) -> StepResult:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._outer_return += float(reward)
        if terminated or truncated:
            info = {**info, OWN_RETURN: self.own_return}
        return observation, reward, terminated, truncated, info
