"""Stepping some envs with a policy, in whichever process that is."""

import copy
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from torch import nn

from alfbuf import nest
from alfbuf.envs.actions import clip_in_place
from alfbuf.envs.rewards import require_scalar_reward, reward_shape
from alfbuf.envs.sending import is_shared_buffer, shared_objects_in
from alfbuf.errors import InvalidValueError
from alfbuf.nest.structure import Nest
from alfbuf.system.memory import Array

EnvFactory: TypeAlias = Callable[[], gymnasium.Env[Any, Any]]

# If the info that ends an episode has this key, `Totals` counts it in place of the rewards' sum.
OWN_RETURN = "alfbuf_own_return"

_OWN_FIELDS = {"observation", "action", "reward", "terminated", "truncated", "version"}


class Totals(NamedTuple):
    """Env steps written, episodes ended, and the sum of those episodes' returns."""

    steps: int = 0
    episodes: int = 0
    return_sum: float = 0.0


def add_totals(one: Totals, other: Totals) -> Totals:
    return Totals._make(map(sum, zip(one, other, strict=True)))


def policy_copy(policy: nn.Module) -> nn.Module:
    """A copy on the CPU in eval mode, with weights of its own. All else that is shared stays so."""
    weights = {id(tensor) for tensor in (*policy.parameters(), *policy.buffers())}
    kept: dict[int, object] = {}
    for shared in shared_objects_in(policy):
        if is_shared_buffer(shared):
            # Another module on the same rows, so that `cpu` and `eval` leave the caller's alone.
            kept[id(shared)] = copy.copy(shared)
        elif id(shared) not in weights:
            kept[id(shared)] = shared
    return copy.deepcopy(policy, kept).cpu().eval()


def for_policy(array: Array) -> torch.Tensor:
    """A copy, since a policy may change its input in place."""
    if isinstance(array, str):
        raise InvalidValueError("a policy takes only tensors: leave the Text space out")
    return torch.from_numpy(array.copy())


def for_env(value: Any) -> Array:
    """A copy, since an action may be a view of the weights."""
    return np.array(value.numpy(force=True) if isinstance(value, torch.Tensor) else value)


def _single(env: Any) -> gymnasium.Env[Any, Any]:
    if not isinstance(env, gymnasium.Env):
        raise InvalidValueError(f"env_fn must make one gymnasium.Env, got {env!r}")
    require_scalar_reward(reward_shape(env), "An actor")
    return env


def _checked_choice(result: Any) -> tuple[Nest, dict[str, Nest]]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict | None)):
        raise InvalidValueError(f"a policy returns (action, a dict of extras), got {result!r}")
    action = result[0]
    extras = result[1] or {}
    if taken := _OWN_FIELDS.intersection(extras):
        raise InvalidValueError(
            f"the actor writes {sorted(taken)}, so extras cannot have that name"
        )
    return action, extras


class _ActorEnvs(SyncVectorEnv):
    """Batches only the info that an actor reads. gymnasium fails on some infos that differ."""

    def _add_info(
        self, vector_infos: dict[str, Any], env_info: dict[str, Any], env_num: int
    ) -> dict[str, Any]:
        if OWN_RETURN not in env_info:
            return vector_infos
        return super()._add_info(vector_infos, {OWN_RETURN: env_info[OWN_RETURN]}, env_num)


class Actor:
    """One actor's envs and policy, in the current process. `seconds` is the time in `step`."""

    def __init__(
        self, env_fn: EnvFactory, policy: nn.Module, env_ids: Sequence[int], seed: int
    ) -> None:
        self.policy = policy
        self.totals = Totals()
        self.seconds = 0.0
        # Gymnasium's own autoreset loses the final observation of an env that reuses one array.
        self._envs = _ActorEnvs(
            [lambda: _single(env_fn())] * len(env_ids), autoreset_mode=AutoresetMode.DISABLED
        )
        self._observation: Nest = self._envs.reset(seed=seed)[0]
        self._env_ids = np.array(env_ids, np.int64)
        self._is_first = np.ones(len(env_ids), bool)
        self._returns = np.zeros(len(env_ids))

    def step(self, version: int | None) -> dict[str, Any]:
        """Steps each env once. Returns the arguments for ``add_batch``, layout "same_step"."""
        observation = self._observation
        began = time.perf_counter()
        with torch.no_grad():
            seen = nest.map_structure(for_policy, observation)
            choice = self.policy(seen, for_policy(self._is_first), for_policy(self._env_ids))
        action, extras = _checked_choice(choice)
        action = nest.map_structure(for_env, action)
        # The buffer gets the action as the policy chose it.
        clipped = nest.map_structure(np.copy, action)
        clip_in_place(clipped, self._envs.single_action_space)
        outcome = self._envs.step(clipped)
        reached, reward, terminated, truncated, infos = outcome
        ended = terminated | truncated
        self._count(reward, ended, infos)
        self._observation = reached
        final = None
        if ended.any():
            self._observation, final = self._envs.reset(options={"reset_mask": ended})[0], reached
        batch = dict(extras, observation=observation, action=action, reward=reward)
        batch.update(terminated=terminated, truncated=truncated)
        if version is not None:
            batch["version"] = np.full(len(reward), version)
        self.seconds += time.perf_counter() - began
        return {"batch": batch, "env_ids": self._env_ids, "final_observation": final}

    def close(self) -> None:
        self._envs.close()

    def _count(self, reward: Array, ended: Array, infos: dict[str, Any]) -> None:
        self._returns += reward
        if OWN_RETURN in infos:
            np.copyto(self._returns, infos[OWN_RETURN], where=infos[f"_{OWN_RETURN}"])
        more = Totals(len(ended), int(ended.sum()), float(self._returns[ended].sum()))
        self.totals = add_totals(self.totals, more)
        self._returns[ended] = 0
        self._is_first = ended
