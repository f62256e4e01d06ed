"""Making the experiment's env, and scoring a policy on it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import gymnasium
import numpy as np
import torch
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from torch import nn

from alfbuf import nest
from alfbuf.collect.acting import for_env, for_policy
from alfbuf.envs.actions import clip_in_place
from alfbuf.errors import ConfigError, MissingExtraError
from alfbuf.experiments.config import configurable, first_line, suggest
from alfbuf.experiments.returns import TALLY, OwnReturn, RewardTally
from alfbuf.nest.structure import Nest

Env: TypeAlias = gymnasium.Env[Any, Any]

# An env without a time limit must not keep an evaluation going for ever.
MAX_EPISODE_STEPS = 100_000


@configurable
def make_env(
    env: str | Callable[..., Env] | None = None,
    options: Mapping[str, Any] | None = None,
    wrappers: Sequence[Callable[[Env], Env]] = (),
) -> Env:
    """One env of the experiment.

    Args:
        env: a gymnasium id, or a reference to a class or function that makes an env.
        options: keyword arguments for ``gymnasium.make``, or for that class or function.
        wrappers: references to wrappers, innermost first. The agent learns from their rewards,
            but the returns that a run reports are those of the env inside them.
    """
    if isinstance(env, str):
        made = _make_registered(env, options or {})
    elif callable(env):
        made = env(**options or {})
    else:
        raise ConfigError(f"make_env.env must be a gymnasium id or a @reference, got {env!r}")
    tally = RewardTally(made) if wrappers else None
    for wrapper in wrappers:
        try:
            made = wrapper(made)
        except gymnasium.error.DependencyNotInstalled as error:
            raise MissingExtraError(first_line(error)) from None
    if tally:
        setattr(made, TALLY, tally)
    return made


def _make_registered(name: str, options: Mapping[str, Any]) -> Env:
    if ":" not in name and name not in gymnasium.registry:
        raise ConfigError(f"there is no env {name!r}{suggest(name, gymnasium.registry)}")
    try:
        return gymnasium.make(name, **options)
    except (gymnasium.error.Error, ImportError, TypeError) as error:
        raise ConfigError(f"cannot make {name!r}: {' '.join(str(error).split())}") from None


@torch.no_grad()
def choose_actions(
    policy: nn.Module, observations: Nest, is_first: torch.Tensor, space: gymnasium.Space[Any]
) -> Nest:
    """The actions for envs 0, 1 and so on, as arrays ``[B, ...]`` within one env's `space`."""
    env_ids = torch.arange(len(nest.flatten(observations)[0]))
    action, _ = policy(observations, is_first, env_ids)
    action = nest.map_structure(for_env, action)
    clip_in_place(action, space)
    return action


class Evaluator:
    """Plays episodes side by side, on envs that it keeps.

    Attributes:
        successes: of the last episodes, if they all ended with ``info["is_success"]``: the share
            in which that was true, under the name ``eval_success``. Otherwise it is empty.
    """

    def __init__(self, env_fn: Callable[[], Env] = make_env) -> None:
        self._env_fn = env_fn
        self._envs: list[OwnReturn] = []
        self.successes: dict[str, float] = {}

    def mean_return(
        self, policy: nn.Module, seeds: range, is_stopped: Callable[[], bool] = lambda: False
    ) -> float | None:
        """The mean over one episode from each seed, or None if `is_stopped` said so first."""
        if any(is_stopped() for _ in self.play(policy, seeds)):
            return None
        return sum(env.own_return for env in self._envs[: len(seeds)]) / len(seeds)

    def play(self, policy: nn.Module, seeds: range) -> Iterator[None]:
        """Plays one episode from each seed. It yields after the reset, and after each step."""
        self._envs += [OwnReturn(self._env_fn) for _ in range(len(seeds) - len(self._envs))]
        envs = self._envs
        count = len(seeds)
        observations = [envs[index].reset(seed=seed)[0] for index, seed in enumerate(seeds)]
        space = envs[0].observation_space
        action_space = batch_space(envs[0].action_space, count)
        batch: Any = create_empty_array(space, count, np.zeros)
        playing = set(range(count))
        wins = [None] * count
        yield
        for step in range(MAX_EPISODE_STEPS):
            inputs = nest.map_structure(for_policy, concatenate(space, observations, batch))
            is_first = torch.full((count,), step == 0)
            action = choose_actions(policy, inputs, is_first, envs[0].action_space)
            actions = list(iterate(action_space, action))
            for index in sorted(playing):
                outcome = envs[index].step(actions[index])
                observations[index], _, terminated, truncated, info = outcome
                wins[index] = info.get("is_success")
                if terminated or truncated:
                    playing.remove(index)
            yield
            if not playing:
                break
        is_told = all(win is not None for win in wins)
        self.successes = {"eval_success": sum(map(bool, wins)) / count} if is_told else {}

    def close(self) -> None:
        while self._envs:
            self._envs.pop().close()
