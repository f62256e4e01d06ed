"""One actor: some envs that a policy steps. It knows nothing of processes or buffers.

`Actors` runs one in each child process, `RemoteActors` in each Ray actor, and an experiment may run
one in the learner's own process.
"""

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
from alfbuf.envs.infos import Info
from alfbuf.envs.rewards import require_scalar_reward, reward_shape
from alfbuf.envs.sending import is_shared_buffer, shared_objects_in
from alfbuf.errors import InvalidValueError
from alfbuf.nest.structure import Nest
from alfbuf.system.memory import Array
from alfbuf.typing import TensorLike

EnvFactory: TypeAlias = Callable[[], gymnasium.Env[Any, Any]]

# If the info that ends an episode has this key, `Totals` counts it in place of the rewards' sum.
OWN_RETURN = "alfbuf_own_return"

# The fields that an actor fills itself, so that a policy's extras cannot have these names.
_RESERVED_FIELDS = {"observation", "action", "reward", "terminated", "truncated", "version"}


class Totals(NamedTuple):
    """The numbers of env steps and of finished episodes, and the sum of those episodes' returns."""

    steps: int = 0
    episodes: int = 0
    return_sum: float = 0.0


def add_totals(one: Totals, other: Totals) -> Totals:
    return Totals(
        steps=one.steps + other.steps,
        episodes=one.episodes + other.episodes,
        return_sum=one.return_sum + other.return_sum,
    )


def require_env_fn_and_policy(env_fn: object, policy: object) -> None:
    """Raises for arguments that would make every actor fail, so that none has to be started."""
    if not callable(env_fn):
        raise InvalidValueError(
            f"env_fn: expected a function that makes an env, got {type(env_fn).__name__}"
        )
    if not isinstance(policy, nn.Module):
        raise InvalidValueError(f"policy: expected an nn.Module, got {type(policy).__name__}")


def policy_copy(policy: nn.Module) -> nn.Module:
    """Returns a deep copy of `policy` on the CPU, in eval mode.

    The copy has weights of its own, even if the policy's are in shared memory. Any other shared
    object in the policy, such as a queue or a lock, stays shared with the copy.
    """
    weight_ids = {id(tensor) for tensor in (*policy.parameters(), *policy.buffers())}
    # `deepcopy` does not copy an object whose id is in its memo, and uses the memo's value instead.
    memo: dict[int, object] = {}
    for shared in shared_objects_in(policy):
        if is_shared_buffer(shared):
            # This is a second module on the same rows, so `cpu` and `eval` do not change the first.
            memo[id(shared)] = copy.copy(shared)
        elif id(shared) not in weight_ids:
            memo[id(shared)] = shared
    return copy.deepcopy(policy, memo).cpu().eval()


def copy_to_tensor(array: Array) -> torch.Tensor:
    """Returns `array` as a tensor. It is a copy, since a policy may change its input in place."""
    if isinstance(array, str):
        raise InvalidValueError("a policy takes only tensors: leave the Text space out")
    return torch.from_numpy(array.copy())


def copy_to_array(action: TensorLike) -> Array:
    """Returns `action` as an array. It is a copy, since an action may be a view of the weights."""
    if isinstance(action, torch.Tensor):
        action = action.numpy(force=True)
    return np.array(action)


def _make_checked_env(env_fn: EnvFactory) -> gymnasium.Env[Nest, Nest]:
    env = env_fn()
    if not isinstance(env, gymnasium.Env):
        raise InvalidValueError(f"env_fn must make one gymnasium.Env, got {env!r}")
    require_scalar_reward(reward_shape(env), "An actor")
    return env


def _action_and_extras(result: object) -> tuple[Nest, dict[str, Nest]]:
    """Checks what a policy returned. Extras of None become an empty dict."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict | None)):
        raise InvalidValueError(f"a policy returns (action, a dict of extras), got {result!r}")
    action = result[0]
    extras = result[1] or {}
    reserved = _RESERVED_FIELDS.intersection(extras)
    if reserved:
        raise InvalidValueError(
            f"the actor writes {sorted(reserved)}, so extras cannot have that name"
        )
    return action, extras


class _ActorEnvs(SyncVectorEnv):
    """A vector env that drops all of its envs' infos except `OWN_RETURN`.

    An actor reads nothing else, and gymnasium fails to batch some infos that differ between envs.
    """

    def _add_info(self, vector_infos: Info, env_info: Info, env_num: int) -> Info:
        if OWN_RETURN not in env_info:
            return vector_infos
        return super()._add_info(vector_infos, {OWN_RETURN: env_info[OWN_RETURN]}, env_num)


class Actor:
    """Some envs and a policy, which step in the current process.

    Args:
        env_fn: makes one env.
        policy: as for `Actors`.
        env_ids: the buffer's id for each env to make.
        seed: the first env's seed. Each further env gets the next number.

    Attributes:
        totals: what the envs have done so far.
        seconds: the time spent in `step` so far.
    """

    def __init__(
        self, env_fn: EnvFactory, policy: nn.Module, env_ids: Sequence[int], seed: int
    ) -> None:
        self.policy = policy
        self.totals = Totals()
        self.seconds = 0.0
        # gymnasium's own autoreset loses the final observation of an env that reuses one array.
        self._envs = _ActorEnvs(
            [lambda: _make_checked_env(env_fn)] * len(env_ids),
            autoreset_mode=AutoresetMode.DISABLED,
        )
        self._observation: Nest = self._envs.reset(seed=seed)[0]
        self._env_ids = np.array(env_ids, np.int64)
        self._is_first = np.ones(len(env_ids), bool)
        self._open_returns = np.zeros(len(env_ids))

    def step(self, version: int | None) -> dict[str, Any]:
        """Steps each env once, and resets those whose episode ends.

        Args:
            version: the value for the steps' field ``version``, or None to leave that field out.

        Returns:
            The keyword arguments for ``add_batch`` of a buffer with the layout "same_step".
        """
        began = time.perf_counter()
        observation = self._observation
        action, extras = self._run_policy()
        # The envs get a clipped copy, and the buffer gets the action as the policy chose it.
        clipped = nest.map_structure(np.copy, action)
        clip_in_place(clipped, self._envs.single_action_space)
        self._observation, reward, terminated, truncated, infos = self._envs.step(clipped)

        ended = terminated | truncated
        self._is_first = ended
        self._update_totals(reward, ended, infos)
        final_observation = None
        if ended.any():
            final_observation = self._observation
            self._observation, _ = self._envs.reset(options={"reset_mask": ended})

        batch = {
            **extras,
            "observation": observation,
            "action": action,
            "reward": reward,
            "terminated": terminated,
            "truncated": truncated,
        }
        if version is not None:
            batch["version"] = np.full(len(reward), version)
        self.seconds += time.perf_counter() - began
        return {"batch": batch, "env_ids": self._env_ids, "final_observation": final_observation}

    def close(self) -> None:
        self._envs.close()

    def _run_policy(self) -> tuple[Nest, dict[str, Nest]]:
        """Returns the policy's action, as arrays, and its extras at the current observation."""
        with torch.no_grad():
            observation = nest.map_structure(copy_to_tensor, self._observation)
            is_first = copy_to_tensor(self._is_first)
            result = self.policy(observation, is_first, copy_to_tensor(self._env_ids))
        action, extras = _action_and_extras(result)
        return nest.map_structure(copy_to_array, action), extras

    def _update_totals(self, reward: Array, ended: Array, infos: Info) -> None:
        """Adds one step's rewards to the open episodes, and counts the episodes that ended."""
        self._open_returns += reward
        if OWN_RETURN in infos:
            np.copyto(self._open_returns, infos[OWN_RETURN], where=infos[f"_{OWN_RETURN}"])
        this_step = Totals(
            steps=len(ended),
            episodes=int(ended.sum()),
            return_sum=float(self._open_returns[ended].sum()),
        )
        self.totals = add_totals(self.totals, this_step)
        self._open_returns[ended] = 0
