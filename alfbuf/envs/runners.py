"""Resetting and stepping the envs, with the shared arrays as their input and output.

A *runner* drives what one of the user's `env_fns` made: a single env, or a vector env. It reads
its envs' actions from their rows of the shared arrays, and writes their results there. An env's
row is its env id.
"""

import abc
import pickle
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from alfbuf import nest
from alfbuf.envs.arrays import copy_rows, write_rows
from alfbuf.envs.infos import Info, PickledInfos, as_numpy, split_by_env, without_final_keys
from alfbuf.envs.multi_agent import AgentsAsEnvs
from alfbuf.envs.rewards import reward_shape
from alfbuf.errors import InvalidValueError, ShapeError
from alfbuf.nest.structure import Nest
from alfbuf.system.memory import Array

ResetOptions: TypeAlias = dict[str, Any] | None
# A seed or None for each env.
Seeds: TypeAlias = list[int | None]


class EnvDescription(NamedTuple):
    """What the parent needs to know of a runner's envs. The spaces and shape are one env's."""

    num_envs: int
    observation_space: gymnasium.Space[Nest]
    action_space: gymnasium.Space[Nest]
    reward_shape: tuple[int, ...]
    metadata: dict[str, Any]
    render_mode: str | None


class EnvRunner(abc.ABC):
    """Drives one env or vector env. Call `attach` before anything else.

    Where an argument has a value for each env, it covers all envs of the pool and is indexed by
    env id. A result has a value only for each of this runner's envs.
    """

    def __init__(
        self,
        env: Any,
        num_envs: int,
        observation_space: gymnasium.Space[Nest],
        action_space: gymnasium.Space[Nest],
    ) -> None:
        self.env = env
        self.num_envs = num_envs
        self.description = EnvDescription(
            num_envs=num_envs,
            observation_space=observation_space,
            action_space=action_space,
            reward_shape=reward_shape(env),
            metadata=env.metadata,
            render_mode=env.render_mode,
        )

    def attach(self, arrays: dict[str, Nest], first_env_id: int) -> None:
        """Gives the runner the pool's shared arrays, and tells it which rows are its own."""
        self.env_ids = range(first_env_id, first_env_id + self.num_envs)
        self._first_row = first_env_id
        self._rows = slice(first_env_id, first_env_id + self.num_envs)
        self._observation = arrays["observation"]
        self._action = arrays["action"]
        self._reward = arrays["reward"]
        self._terminated = arrays["terminated"]
        self._truncated = arrays["truncated"]

    @abc.abstractmethod
    def reset(self, infos: PickledInfos, seeds: Seeds, mask: Array, options: ResetOptions) -> None:
        """Resets the envs where `mask` is true, and appends their nonempty infos to `infos`."""

    @abc.abstractmethod
    def step(self, infos: PickledInfos) -> None:
        """Steps the envs, and appends their nonempty infos to `infos`."""

    @abc.abstractmethod
    def call(self, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> list[object]:
        """Returns each env's attribute `name`, or the result of calling it if it is callable."""

    @abc.abstractmethod
    def set_attr(self, name: str, values: list[Any]) -> list[object]:
        """Sets each env's attribute `name` to its item of `values`. The result is not used."""

    @abc.abstractmethod
    def render(self) -> list[object]:
        """Returns each env's frame."""

    def is_wrapped(self, wrapper_class: type) -> list[bool]:
        """Returns for each env whether it, or the vector env around it, has such a wrapper."""
        layers = list(_layers(self.env))
        if any(isinstance(layer, wrapper_class) for layer in layers):
            return [True] * self.num_envs
        innermost = layers[-1]
        inner_envs = getattr(innermost, "envs", []) if isinstance(innermost, VectorEnv) else []
        if not inner_envs:
            return [False] * self.num_envs
        return [
            any(isinstance(layer, wrapper_class) for layer in _layers(env)) for env in inner_envs
        ]

    def _write_reward(self, rows: int | slice, reward: object) -> None:
        try:
            write_rows(self._reward, rows, reward, "reward")
        except ShapeError as error:
            raise ShapeError(
                f"{error}. Set `reward_space` on the outermost wrapper to give the reward's shape"
            ) from None


class SingleEnvRunner(EnvRunner):
    """Drives one env, and resets it as the autoreset mode says.

    A cheap env steps in a few microseconds, so `step` is one function that avoids every call and
    check that it can, and `attach` prepares its shortcuts.
    """

    def __init__(self, env: gymnasium.Env[Nest, Nest], mode: AutoresetMode) -> None:
        super().__init__(env, 1, env.observation_space, env.action_space)
        self._resets_in_same_step = mode is AutoresetMode.SAME_STEP
        # Whether the last step ended an episode, so that a flag is set in the env's row.
        self._has_ended = False

    def attach(self, arrays: dict[str, Nest], first_env_id: int) -> None:
        super().attach(arrays, first_env_id)
        # A memoryview sets one item faster than an array does.
        self._reward_view = self._reward.data
        is_reward_vector = self._reward.ndim > 1
        self._zero_reward = np.zeros(self._reward.shape[1:]) if is_reward_vector else 0.0
        self._is_action_scalar = type(self._action) is np.ndarray and self._action.ndim == 1
        # An observation with exactly this dtype and shape is copied with no further checks.
        self._observation_dtype = None
        self._observation_shape = None
        if type(self._observation) is np.ndarray:
            self._observation_row = self._observation[first_env_id, ...]
            self._observation_dtype = self._observation_row.dtype
            self._observation_shape = self._observation_row.shape

    def reset(self, infos: PickledInfos, seeds: Seeds, mask: Array, options: ResetOptions) -> None:
        row = self._first_row
        if not mask[row]:
            return
        observation, info = self.env.reset(seed=seeds[row], options=options)
        write_rows(self._observation, row, observation, "observation")
        self._terminated[row] = False
        self._truncated[row] = False
        self._has_ended = False
        if info:
            infos.append((row, pickle.dumps(info)))

    def step(self, infos: PickledInfos) -> None:
        row = self._first_row
        if self._has_ended and not self._resets_in_same_step:
            observation, info = self.env.reset()
            reward = self._zero_reward
            terminated = False
            truncated = False
        else:
            action = self._action[row] if self._is_action_scalar else copy_rows(self._action, row)
            observation, reward, terminated, truncated, info = self.env.step(action)

        try:
            self._reward_view[row] = float(reward)
        except (TypeError, ValueError, RuntimeError):  # The reward, or its row, is a vector.
            self._write_reward(row, reward)

        # Workers share the flags' cache lines, so a flag that stays false is not written again.
        if terminated or truncated or self._has_ended:
            self._terminated[row] = bool(terminated)
            self._truncated[row] = bool(truncated)
            self._has_ended = bool(terminated or truncated)
            if self._has_ended and self._resets_in_same_step:
                infos.append((row, pickle.dumps({"final_obs": observation, "final_info": info})))
                observation, info = self.env.reset()

        if (
            type(observation) is np.ndarray
            and observation.shape == self._observation_shape
            and observation.dtype == self._observation_dtype
        ):
            self._observation_row[...] = observation
        else:
            write_rows(self._observation, row, observation, "observation")
        if info:
            infos.append((row, pickle.dumps(info)))

    def call(self, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> list[object]:
        attribute = self.env.get_wrapper_attr(name)
        return [attribute(*args, **kwargs) if callable(attribute) else attribute]

    def set_attr(self, name: str, values: list[Any]) -> list[object]:
        return [self.env.set_wrapper_attr(name, values[self._first_row])]

    def render(self) -> list[object]:
        return [self.env.render()]


class VectorEnvRunner(EnvRunner):
    """Drives a vector env, which does its own autoresets."""

    def __init__(self, env: VectorEnv[Nest, Nest, Array]) -> None:
        super().__init__(env, env.num_envs, env.single_observation_space, env.single_action_space)

    def reset(self, infos: PickledInfos, seeds: Seeds, mask: Array, options: ResetOptions) -> None:
        own_mask = mask[self._rows]
        if not own_mask.any():
            return
        if not own_mask.all():
            options = {**(options or {}), "reset_mask": own_mask.copy()}

        # Some vector envs ignore the mask. That shows in the observations of the envs left out.
        rows_left_out = self._first_row + np.flatnonzero(~own_mask)
        before = self._observation_bytes(rows_left_out)
        seed = _seed_argument(self.env, seeds[self._rows], own_mask)
        observation, info = self.env.reset(seed=seed, options=options)
        write_rows(self._observation, self._rows, observation, "observation")
        if self._observation_bytes(rows_left_out) != before:
            raise InvalidValueError(f"{self.env} changed envs that reset_mask left out")

        self._terminated[self._rows][own_mask] = False
        self._truncated[self._rows][own_mask] = False
        for row, env_info in enumerate(self._split_info(info), self._first_row):
            if env_info and mask[row]:
                infos.append((row, pickle.dumps(env_info)))

    def step(self, infos: PickledInfos) -> None:
        rows = self._rows
        actions = copy_rows(self._action, rows)
        observation, reward, terminated, truncated, info = self.env.step(actions)
        write_rows(self._observation, rows, observation, "observation")
        self._write_reward(rows, reward)
        self._terminated[rows] = as_numpy(terminated)
        self._truncated[rows] = as_numpy(truncated)
        for row, env_info in enumerate(self._split_info(info), self._first_row):
            if not (self._terminated[row] or self._truncated[row]):
                # ale-py gives `final_obs` no mask, and it holds junk for the envs that go on.
                env_info = without_final_keys(env_info)
            if env_info:
                infos.append((row, pickle.dumps(env_info)))

    def call(self, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> list[object]:
        if hasattr(self.env.unwrapped, "call"):
            return list(self.env.unwrapped.call(name, *args, **kwargs))
        attribute = getattr(self._innermost_layer_with(name), name)
        result = attribute(*args, **kwargs) if callable(attribute) else attribute
        return [result] * self.num_envs

    def set_attr(self, name: str, values: list[Any]) -> list[object]:
        values = values[self._rows]
        if hasattr(self.env.unwrapped, "set_attr"):
            self.env.unwrapped.set_attr(name, values)
        elif all(value is values[0] or np.array_equal(value, values[0]) for value in values):
            setattr(self._innermost_layer_with(name), name, values[0])
        else:
            raise InvalidValueError(f"{self.env} has one {name!r} for all its envs, got {values}")
        return []

    def render(self) -> list[object]:
        frames = self.env.render()
        if frames is None:
            return [None] * self.num_envs
        return list(frames)

    def _observation_bytes(self, rows: Array) -> list[bytes]:
        """Returns each leaf of the observations in `rows` as bytes, in which NaN equals NaN."""
        return [leaf.tobytes() for leaf in nest.flatten(copy_rows(self._observation, rows))]

    def _innermost_layer_with(self, name: str) -> object:
        """Returns the innermost layer that has the attribute, or the env itself if none has.

        An outer layer would not do, since PettingZoo's wrappers forward reads but not writes.
        """
        layers = list(_layers(self.env))
        for layer in reversed(layers):
            if hasattr(layer, name):
                return layer
        return layers[-1]

    def _split_info(self, info: Info | list[Info]) -> list[Info]:
        """Returns one info for each env, or an empty list if `info` is empty."""
        if not len(info):
            return []
        if isinstance(info, dict) and isinstance(info.get("final_obs"), tuple):
            # Unless an observation is itself a tuple, this tuple has one item for each env.
            is_observation_tuple = type(self._observation) is tuple
            if not is_observation_tuple:
                info = info | {"final_obs": list(info["final_obs"])}
        return split_by_env(info, self.num_envs)


def make_runner(env: object, mode: AutoresetMode) -> EnvRunner:
    """Returns the runner for a gymnasium env, a vector env or a PettingZoo parallel env."""
    if isinstance(env, gymnasium.Env):
        return SingleEnvRunner(env, mode)
    if hasattr(env, "possible_agents"):
        return VectorEnvRunner(AgentsAsEnvs(env, mode))
    if not isinstance(env, VectorEnv):
        raise InvalidValueError(f"expected an Env, a VectorEnv or a ParallelEnv, got {env!r}")
    own_mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
    if own_mode is not mode:
        raise InvalidValueError(f"{env} has the autoreset mode {own_mode}, and {mode} is needed")
    return VectorEnvRunner(env)


def _layers(env: object) -> Iterator[object]:
    """Yields `env` and everything that it wraps, outermost first."""
    while env is not None:
        yield env
        if not hasattr(env, "__dict__"):
            return
        # `vars` sees only this layer's own attributes, and not those that it forwards.
        attributes = vars(env)
        env = attributes.get("env", attributes.get("aec_env"))


def _seed_argument(
    env: VectorEnv[Nest, Nest, Array], seeds: Seeds, mask: Array
) -> int | Seeds | Array | None:
    """Turns a seed for each of `env`'s envs into a `seed` argument that its `reset` accepts."""
    first = seeds[0]
    if first is None:
        follow_from_first = all(seed is None for seed in seeds)
    else:
        follow_from_first = seeds == list(range(first, first + len(seeds)))

    atari = sys.modules.get("ale_py.vector_env")
    is_atari = atari is not None and isinstance(env.unwrapped, atari.AtariVectorEnv)
    if is_atari and not (follow_from_first and mask.all()):
        # ale-py takes no list, wants seeds only for the envs that it resets, and spells None as -1.
        atari_seeds: Array = np.array([-1 if seed is None else seed for seed in seeds])[mask]
        return atari_seeds
    # Every vector env takes None or an int, but only some take a list.
    return first if follow_from_first else seeds
