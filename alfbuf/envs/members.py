"""A member is what one factory made: an env, or a vector env. It fills its rows of the arrays."""

import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from alfbuf import nest
from alfbuf.envs.agents import AgentsAsEnvs
from alfbuf.envs.arrays import take, write
from alfbuf.errors import InvalidValueError
from alfbuf.kernels.protocol import Array
from alfbuf.nest.structure import Nest

# (env id, pickled info). Pickling at once keeps an info from an env that reuses its objects.
Infos: TypeAlias = list[tuple[int, bytes]]
Options: TypeAlias = dict[str, Any] | None


class Description(NamedTuple):
    size: int
    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    metadata: dict[str, Any]
    render_mode: str | None


class Member:
    def __init__(self, env: Any, mode: AutoresetMode, size: int, *spaces: Any) -> None:
        self.env, self.size = env, size
        self.description = Description(size, spaces[0], spaces[1], env.metadata, env.render_mode)
        self._resets_at_once = mode is AutoresetMode.SAME_STEP

    def attach(self, arrays: Nest, first: int) -> None:
        self._first, self._rows = first, slice(first, first + self.size)
        self._observation, self._action = arrays["observation"], arrays["action"]
        self._reward = arrays["reward"]
        self._terminated, self._truncated = arrays["terminated"], arrays["truncated"]

    def is_wrapped(self, wrapper: type) -> list[bool]:
        layers = list(_layers(self.env))
        inner = getattr(layers[-1], "envs", []) if isinstance(layers[-1], VectorEnv) else []
        return [
            any(isinstance(layer, wrapper) for layer in (*layers, *_layers(env)))
            for env in inner or [None] * self.size
        ]


class Single(Member):
    def __init__(self, env: gymnasium.Env[Any, Any], mode: AutoresetMode) -> None:
        super().__init__(env, mode, 1, env.observation_space, env.action_space)
        self._ended = False

    def attach(self, arrays: Nest, first: int) -> None:
        """Prepares shortcuts, since a cheap env's whole step takes only a few microseconds."""
        super().attach(arrays, first)
        self._outcome = self._reward.data, self._terminated.data, self._truncated.data
        self._action_is_scalar = type(self._action) is np.ndarray and self._action.ndim == 1
        self._slot_kind = None
        if type(self._observation) is np.ndarray:
            self._slot = self._observation[first, ...]
            self._slot_kind = self._slot.dtype, self._slot.shape

    def reset(self, infos: Infos, seeds: list[int | None], mask: Array, options: Options) -> None:
        row = self._first
        if mask[row]:
            observation, info = self.env.reset(seed=seeds[row], options=options)
            write(self._observation, row, observation, "observation")
            self._terminated[row] = self._truncated[row] = self._ended = False
            if info:
                infos.append((row, pickle.dumps(info)))

    def step(self, infos: Infos) -> None:
        row, (rewards, terminations, truncations) = self._first, self._outcome
        if self._ended:
            (observation, info), reward, terminated, truncated = self.env.reset(), 0.0, False, False
        else:
            action = self._action[row] if self._action_is_scalar else take(self._action, row)
            observation, reward, terminated, truncated, info = self.env.step(action)
        rewards[row], terminations[row], truncations[row] = float(reward), terminated, truncated
        self._ended = terminated or truncated
        if self._ended and self._resets_at_once:
            infos.append((row, pickle.dumps({"final_obs": observation, "final_info": info})))
            (observation, info), self._ended = self.env.reset(), False
        is_array = type(observation) is np.ndarray
        if is_array and (observation.dtype, observation.shape) == self._slot_kind:
            self._slot[...] = observation
        else:
            write(self._observation, row, observation, "observation")
        if info:
            infos.append((row, pickle.dumps(info)))

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        found = self.env.get_wrapper_attr(name)
        return [found(*args, **kwargs) if callable(found) else found]

    def set_attr(self, name: str, values: list[Any]) -> list[Any]:
        return [self.env.set_wrapper_attr(name, values[self._first])]

    def render(self) -> list[Any]:
        return [self.env.render()]


class Batch(Member):
    def __init__(self, env: VectorEnv[Any, Any, Any], mode: AutoresetMode) -> None:
        spaces = env.single_observation_space, env.single_action_space
        super().__init__(env, mode, env.num_envs, *spaces)

    def reset(self, infos: Infos, seeds: list[int | None], mask: Array, options: Options) -> None:
        mask, seeds = mask[self._rows], seeds[self._rows]
        if not mask.any():
            return
        if not mask.all():
            options = {**(options or {}), "reset_mask": mask.copy()}
        kept = self._first + np.flatnonzero(~mask)
        before = nest.flatten(take(self._observation, kept))
        observation, info = self.env.reset(seed=_one_seed_if_possible(seeds), options=options)
        write(self._observation, self._rows, observation, "observation")
        after = nest.flatten(take(self._observation, kept))
        if any(old.tobytes() != new.tobytes() for old, new in zip(before, after, strict=True)):
            raise InvalidValueError(f"{self.env} changed envs that reset_mask left out")
        self._terminated[self._rows][mask] = self._truncated[self._rows][mask] = False
        self._add_infos(infos, info)

    def step(self, infos: Infos) -> None:
        rows = self._rows
        observation, reward, terminated, truncated, info = self.env.step(take(self._action, rows))
        write(self._observation, rows, observation, "observation")
        write(self._reward, rows, reward, "reward")
        self._terminated[rows], self._truncated[rows] = terminated, truncated
        self._add_infos(infos, info)

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        if hasattr(self.env.unwrapped, "call"):
            return list(self.env.unwrapped.call(name, *args, **kwargs))
        found = getattr(self._owner(name), name)
        return [found(*args, **kwargs) if callable(found) else found] * self.size

    def set_attr(self, name: str, values: list[Any]) -> list[Any]:
        values = values[self._rows]
        if hasattr(self.env.unwrapped, "set_attr"):
            self.env.unwrapped.set_attr(name, values)
        elif all(value is values[0] or np.array_equal(value, values[0]) for value in values):
            setattr(self._owner(name), name, values[0])
        else:
            raise InvalidValueError(f"{self.env} has one {name!r} for all its envs, got {values}")
        return []

    def render(self) -> list[Any]:
        frames = self.env.render()
        return [None] * self.size if frames is None else list(frames)

    def _owner(self, name: str) -> Any:
        """The innermost layer that has `name`: PettingZoo's wrappers forward reads, not writes."""
        layers = list(_layers(self.env))
        return next((layer for layer in reversed(layers) if hasattr(layer, name)), layers[-1])

    def _add_infos(self, infos: Infos, batch: dict[str, Any]) -> None:
        for index in range(self.size if batch else 0):
            if info := _info_of(batch, index):
                infos.append((self._first + index, pickle.dumps(info)))


def as_member(env: Any, mode: AutoresetMode) -> Single | Batch:
    if isinstance(env, gymnasium.Env):
        return Single(env, mode)
    if hasattr(env, "possible_agents"):
        return Batch(AgentsAsEnvs(env, mode), mode)
    if not isinstance(env, VectorEnv):
        raise InvalidValueError(f"expected an Env, a VectorEnv or a ParallelEnv, got {env!r}")
    own_mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
    if own_mode is not mode:
        raise InvalidValueError(f"{env} has the autoreset mode {own_mode}, and {mode} is needed")
    return Batch(env, mode)


def _layers(env: Any) -> Iterator[Any]:
    """`env` and all that it wraps, outermost first."""
    while env is not None:
        yield env
        env = vars(env).get("env", vars(env).get("aec_env")) if hasattr(env, "__dict__") else None


def _one_seed_if_possible(seeds: list[int | None]) -> Any:
    """Every vector env takes None or an int; only some take a list."""
    first = seeds[0]
    implied = [None if first is None else first + index for index in range(len(seeds))]
    return first if seeds == implied else seeds


def _info_of(batch: dict[str, Any], index: int) -> dict[str, Any]:
    """One env's part of a vector env's infos."""
    info = {}
    for key, values in batch.items():
        is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in batch
        if is_mask or (f"_{key}" in batch and not batch[f"_{key}"][index]):
            continue
        if isinstance(values, dict):
            info[key] = _info_of(values, index)
        elif isinstance(values, np.ndarray) and values.ndim:
            # gymnasium would batch np.bool_ as objects.
            is_flag = values.dtype == bool and values.ndim == 1
            info[key] = values.item(index) if is_flag else values[index]
        else:
            info[key] = values
    return info
