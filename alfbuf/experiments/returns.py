"""The returns that an env itself gives, under wrappers that scale, clip or shape its rewards."""

from collections.abc import Callable
from typing import Any

import gymnasium

from alfbuf.collect.acting import OWN_RETURN

# The attribute of a wrapped env that holds the `RewardTally` of the env inside.
TALLY = "_alfbuf_reward_tally"


class RewardTally:
    """Takes the place of an env's ``step``, and sums its rewards.

    A wrapper would hide the env's attributes from the user's own wrappers.
    """

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        self.total: float | None = None
        self._step = env.step
        env.step = self  # type: ignore[method-assign]

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        outcome = self._step(*arguments, **options)
        self.total = (self.total or 0.0) + float(outcome[1])
        return outcome


class OwnReturn(gymnasium.Wrapper[Any, Any, Any, Any]):
    """The env that `env_fn` makes. The info that ends an episode has its `own_return`."""

    def __init__(self, env_fn: Callable[[], gymnasium.Env[Any, Any]]) -> None:
        super().__init__(env_fn())
        self._tally: RewardTally | None = getattr(self.env, TALLY, None)
        self._outer_return = 0.0

    @property
    def own_return(self) -> float:
        """Of the episode so far, without the steps that a wrapper took to reset."""
        inner = self._tally.total if self._tally else None
        return self._outer_return if inner is None else inner

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        outcome = self.env.reset(seed=seed, options=options)
        self._outer_return = 0.0
        if self._tally:
            self._tally.total = None
        return outcome

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._outer_return += float(reward)
        if terminated or truncated:
            info = {**info, OWN_RETURN: self.own_return}
        return observation, reward, terminated, truncated, info
