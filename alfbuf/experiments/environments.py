"""Making the experiment's env, and scoring a policy on it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import gymnasium
import numpy as np
import torch
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from torch import nn

from alfbuf import nest
from alfbuf.collect.acting import copy_to_array, copy_to_tensor
from alfbuf.envs.actions import clip_in_place
from alfbuf.errors import ConfigError, MissingExtraError
from alfbuf.experiments.configurables import configurable
from alfbuf.experiments.messages import first_line, one_line, suggest
from alfbuf.experiments.returns import TALLY_ATTRIBUTE, OwnReturn, RewardTally
from alfbuf.nest.structure import Nest

Env: TypeAlias = gymnasium.Env[Nest, Nest]

# An env without a time limit must not keep an evaluation going for ever.
MAX_EPISODE_STEPS = 100_000


@configurable
def make_env(
    env: str | Callable[..., Env] | None = None,
    options: Mapping[str, object] | None = None,
    wrappers: Sequence[Callable[[Env], Env]] = (),
) -> Env:
    """Makes one env of the experiment.

    Args:
        env: a gymnasium id, or a reference to a class or function that makes an env.
        options: keyword arguments for ``gymnasium.make``, or for that class or function.
        wrappers: references to wrappers, innermost first. The agent learns from their rewards,
            but the returns that a run reports are those of the env inside them.

    Returns:
        The env inside its wrappers.

    Raises:
        ConfigError: if `env` is not given, or gymnasium cannot make an env of that id.
        MissingExtraError: if a wrapper needs a package that is not installed.
    """
    options = options or {}
    if isinstance(env, str):
        instance = _make_registered(env, options)
    elif callable(env):
        instance = env(**options)
    else:
        raise ConfigError(f"make_env.env must be a gymnasium id or a @reference, got {env!r}")
    if not wrappers:
        return instance

    tally = RewardTally(instance)
    for wrapper in wrappers:
        try:
            instance = wrapper(instance)
        except gymnasium.error.DependencyNotInstalled as error:
            raise MissingExtraError(first_line(error)) from None
    setattr(instance, TALLY_ATTRIBUTE, tally)
    return instance


def _make_registered(env_id: str, options: Mapping[str, Any]) -> Env:
    # An id of the form "module:Name" is registered only once gymnasium has imported that module.
    if ":" not in env_id and env_id not in gymnasium.registry:
        raise ConfigError(f"there is no env {env_id!r}{suggest(env_id, gymnasium.registry)}")
    try:
        return gymnasium.make(env_id, **options)
    except (gymnasium.error.Error, ImportError, TypeError) as error:
        raise ConfigError(f"cannot make {env_id!r}: {one_line(error)}") from None


@torch.no_grad()
def choose_actions(
    policy: nn.Module, observations: Nest, is_first: torch.Tensor, space: gymnasium.Space[Nest]
) -> Nest:
    """Calls `policy` on observations ``[B, ...]``, as those of the envs 0 to B - 1.

    Returns the actions as arrays ``[B, ...]``, clipped to `space`, which is that of one env.
    """
    num_envs = len(nest.flatten(observations)[0])
    actions, _ = policy(observations, is_first, torch.arange(num_envs))
    actions = nest.map_structure(copy_to_array, actions)
    clip_in_place(actions, space)
    return actions


class Evaluator:
    """Plays episodes side by side, on envs that it makes when it first needs them and then keeps.

    Attributes:
        success_metrics: ``{"eval_success": share}``, the share of the last evaluation's episodes
            that ended with a true ``info["is_success"]``. It is empty unless the last info of each
            episode had that key.
    """

    def __init__(self, env_fn: Callable[[], Env] = make_env) -> None:
        self._env_fn = env_fn
        self._envs: list[OwnReturn] = []
        self.success_metrics: dict[str, float] = {}

    def mean_return(
        self, policy: nn.Module, seeds: range, is_stopped: Callable[[], bool] = lambda: False
    ) -> float | None:
        """Returns the mean return of one episode from each seed.

        It calls `is_stopped` after each step, and returns None as soon as that is true.
        """
        for _ in self.play(policy, seeds):
            if is_stopped():
                return None
        return sum(env.own_return for env in self._envs[: len(seeds)]) / len(seeds)

    def play(self, policy: nn.Module, seeds: range) -> Iterator[None]:
        """Plays one episode from each seed. It yields after the reset, and after each step.

        The policy always gets the whole batch. An env that has ended repeats its last observation.
        """
        num_envs = len(seeds)
        while len(self._envs) < num_envs:
            self._envs.append(OwnReturn(self._env_fn))
        envs = self._envs[:num_envs]
        observations = [env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)]
        observation_space = envs[0].observation_space
        action_space = envs[0].action_space
        batched_action_space = batch_space(action_space, num_envs)
        batch: Nest = create_empty_array(observation_space, num_envs, np.zeros)
        still_playing = set(range(num_envs))
        successes: list[object] = [None] * num_envs
        yield

        for step in range(MAX_EPISODE_STEPS):
            arrays = concatenate(observation_space, observations, batch)
            inputs = nest.map_structure(copy_to_tensor, arrays)
            is_first = torch.full((num_envs,), step == 0)
            batched_actions = choose_actions(policy, inputs, is_first, action_space)
            actions = list(iterate(batched_action_space, batched_actions))
            for index in sorted(still_playing):
                observation, _, terminated, truncated, info = envs[index].step(actions[index])
                observations[index] = observation
                successes[index] = info.get("is_success")
                if terminated or truncated:
                    still_playing.remove(index)
            yield
            if not still_playing:
                break

        self.success_metrics = {}
        if all(success is not None for success in successes):
            wins = sum(1 for success in successes if success)
            self.success_metrics["eval_success"] = wins / num_envs

    def close(self) -> None:
        while self._envs:
            self._envs.pop().close()
