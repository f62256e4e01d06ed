"""A member is what one factory made: an env, or a vector env. It fills its rows of the arrays."""

import pickle
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from alfbuf import nest
from alfbuf.envs.agents import AgentsAsEnvs
from alfbuf.envs.arrays import take, write
from alfbuf.envs.infos import FINAL_KEYS, PickledInfos, as_numpy, split
from alfbuf.envs.rewards import reward_shape
from alfbuf.errors import InvalidValueError, ShapeError
from alfbuf.nest.structure import Nest
from alfbuf.system.memory import Array

Options: TypeAlias = dict[str, Any] | None


class Description(NamedTuple):
    size: int
    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    reward_shape: tuple[int, ...]
    metadata: dict[str, Any]
    render_mode: str | None


class Member:
    """`reset` and `step` write to the member's rows, and append its non-empty infos to `infos`."""

    def __init__(
        self,
        env: Any,
        mode: AutoresetMode,
        size: int,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
    ) -> None:
        self.env = env
        self.size = size
        self.description = Description(
            size, observation_space, action_space, reward_shape(env), env.metadata, env.render_mode
        )
        self._resets_at_once = mode is AutoresetMode.SAME_STEP

    def attach(self, arrays: Nest, first: int) -> None:
        self._first, self._rows = first, slice(first, first + self.size)
        self.env_ids = range(first, first + self.size)
        self._observation, self._action = arrays["observation"], arrays["action"]
        self._reward = arrays["reward"]
        self._terminated, self._truncated = arrays["terminated"], arrays["truncated"]

    def _write_reward(self, rows: int | slice, reward: Any) -> None:
        try:
            write(self._reward, rows, reward, "reward")
        except ShapeError as error:
            raise ShapeError(
                f"{error}. Set `reward_space` on the outermost wrapper to give the reward's shape"
            ) from None

    def is_wrapped(self, wrapper: type) -> list[bool]:
        layers = list(_layers(self.env))
        inner = getattr(layers[-1], "envs", []) if isinstance(layers[-1], VectorEnv) else []
        return [
            any(isinstance(layer, wrapper) for layer in (*layers, *_layers(env)))
            for env in inner or [None] * self.size
        ]


class Single(Member):
    """One env. A cheap env steps in a few microseconds, so `step` avoids all that it can."""

    def __init__(self, env: gymnasium.Env[Any, Any], mode: AutoresetMode) -> None:
        super().__init__(env, mode, 1, env.observation_space, env.action_space)
        self._ended = False  # whether the env's rows hold a flag

    def attach(self, arrays: Nest, first: int) -> None:
        super().attach(arrays, first)
        self._rewards = self._reward.data  # a memoryview sets one item sooner than an array does
        self._no_reward: Any = np.zeros(self._reward.shape[1:]) if self._reward.ndim > 1 else 0.0
        self._action_is_scalar = type(self._action) is np.ndarray and self._action.ndim == 1
        # An observation with exactly this dtype and shape goes to the slot with no more checks.
        self._slot_dtype = self._slot_shape = None
        if type(self._observation) is np.ndarray:
            self._slot = self._observation[first, ...]
            self._slot_dtype, self._slot_shape = self._slot.dtype, self._slot.shape

    def reset(
        self, infos: PickledInfos, seeds: list[int | None], mask: Array, options: Options
    ) -> None:
        row = self._first
        if mask[row]:
            observation, info = self.env.reset(seed=seeds[row], options=options)
            write(self._observation, row, observation, "observation")
            self._terminated[row] = self._truncated[row] = self._ended = False
            if info:
                infos.append((row, pickle.dumps(info)))

    def step(self, infos: PickledInfos) -> None:
        row = self._first
        if self._ended and not self._resets_at_once:
            observation, info = self.env.reset()
            reward = self._no_reward
            terminated = False
            truncated = False
        else:
            action = self._action[row] if self._action_is_scalar else take(self._action, row)
            observation, reward, terminated, truncated, info = self.env.step(action)
        try:
            self._rewards[row] = float(reward)
        except (TypeError, ValueError, RuntimeError):  # the reward, or its row, is a vector
            self._write_reward(row, reward)
        # Workers share the flags' cache lines, so a flag that stays false is not written again.
        if terminated or truncated or self._ended:
            self._terminated[row], self._truncated[row] = bool(terminated), bool(truncated)
            self._ended = bool(terminated or truncated)
            if self._ended and self._resets_at_once:
                infos.append((row, pickle.dumps({"final_obs": observation, "final_info": info})))
                observation, info = self.env.reset()
        if (
            type(observation) is np.ndarray
            and observation.shape == self._slot_shape
            and observation.dtype == self._slot_dtype
        ):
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
    """A vector env, which resets its own envs."""

    def __init__(self, env: VectorEnv[Any, Any, Any], mode: AutoresetMode) -> None:
        super().__init__(
            env, mode, env.num_envs, env.single_observation_space, env.single_action_space
        )

    def reset(
        self, infos: PickledInfos, seeds: list[int | None], mask: Array, options: Options
    ) -> None:
        mask = mask[self._rows]
        seeds = seeds[self._rows]
        if not mask.any():
            return
        if not mask.all():
            options = {**(options or {}), "reset_mask": mask.copy()}
        kept = self._first + np.flatnonzero(~mask)
        before = nest.flatten(take(self._observation, kept))
        observation, info = self.env.reset(seed=_seed_for(self.env, seeds, mask), options=options)
        write(self._observation, self._rows, observation, "observation")
        after = nest.flatten(take(self._observation, kept))
        if any(old.tobytes() != new.tobytes() for old, new in zip(before, after, strict=True)):
            raise InvalidValueError(f"{self.env} changed envs that reset_mask left out")
        self._terminated[self._rows][mask] = self._truncated[self._rows][mask] = False
        for index, own in enumerate(self._split(info)):
            if own and mask[index]:
                infos.append((self._first + index, pickle.dumps(own)))

    def step(self, infos: PickledInfos) -> None:
        rows = self._rows
        observation, reward, terminated, truncated, info = self.env.step(take(self._action, rows))
        write(self._observation, rows, observation, "observation")
        self._write_reward(rows, reward)
        self._terminated[rows], self._truncated[rows] = as_numpy(terminated), as_numpy(truncated)
        for row, own in enumerate(self._split(info), self._first):
            if not (self._terminated[row] or self._truncated[row]):
                # With no mask beside it, as in ale-py, `final_obs` has junk for the other envs.
                own = {key: value for key, value in own.items() if key not in FINAL_KEYS}
            if own:
                infos.append((row, pickle.dumps(own)))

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

    def _split(self, info: Any) -> list[dict[str, Any]]:
        if not len(info):
            return []
        has_tuple = isinstance(info, dict) and isinstance(info.get("final_obs"), tuple)
        if has_tuple and type(self._observation) is not tuple:  # so it has an item for each env
            info = info | {"final_obs": list(info["final_obs"])}
        return split(info, self.size)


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


def _seed_for(env: Any, seeds: list[int | None], mask: Array) -> Any:
    """`seeds`, one for each of the vector env's envs, in a form that it takes."""
    first = seeds[0]
    implied = [None if first is None else first + index for index in range(len(seeds))]
    atari = sys.modules.get("ale_py.vector_env")
    is_atari = atari is not None and isinstance(env.unwrapped, atari.AtariVectorEnv)
    if is_atari and (seeds != implied or not mask.all()):
        # It takes no list, wants seeds only for the envs that it resets, and spells None as -1.
        return np.array([-1 if seed is None else seed for seed in seeds])[mask]
    # Every vector env takes None or an int, but only some take a list.
    return first if seeds == implied else seeds
