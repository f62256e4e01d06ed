"""Filling a rollout from the envs, step by step."""

from collections.abc import Mapping

import numpy as np
import torch

from alfbuf import nest
from alfbuf.collect.episode_stats import EpisodeTracker
from alfbuf.collect.rollout import Rollout
from alfbuf.envs.arrays import ALL_ROWS, SharedArrays, batched_spec, map_arrays, write_rows
from alfbuf.envs.infos import EnvInfos
from alfbuf.envs.pool import EnvPool
from alfbuf.errors import DTypeError, InvalidValueError, ShapeError, StructureError
from alfbuf.nest.structure import Nest, join_path
from alfbuf.specs import NUMPY_DTYPES, TensorSpec
from alfbuf.system.memory import Array
from alfbuf.typing import TensorLike


class RolloutWriter:
    """Fills one `Rollout` from the pool's arrays.

    For each step of each env, call `record_actions` and then `record_results`. Then call `finish`.

    Args:
        pool: the envs.
        horizon: the number of steps of each env.
        info_spec: the specs of the env infos to keep.
        extras: one batch of the policy's extras, from which their specs are taken.
    """

    def __init__(
        self, pool: EnvPool, horizon: int, info_spec: dict[str, Nest], extras: Nest
    ) -> None:
        self._pool = pool
        self._extras_spec = nest.map_structure(_spec_of_one_row, extras)
        step_spec = pool.spec | {
            "is_first": TensorSpec((), torch.bool),
            "extras": self._extras_spec,
            "info": info_spec,
        }
        self._shared = SharedArrays(
            {
                "steps": batched_spec(step_spec, pool.num_envs, horizon),
                "bootstrap_observation": batched_spec(pool.spec["observation"], pool.num_envs),
            },
            is_private=not pool.num_workers,
        )
        self._steps = self._shared.arrays["steps"]
        self._extras_with_paths = nest.flatten_with_path(self._shared.tensors()["steps"]["extras"])
        # The steps hold float32 rewards, but the episodes' returns are summed from these float64s.
        self._rewards = np.zeros((pool.num_envs, horizon))
        # The observations that followed truncated steps, by env id and time.
        self._final_observations: dict[tuple[int, int], Nest] = {}

    def record_actions(
        self, env_ids: Array, time: int, is_first: Array, action: Nest, extras: Nest
    ) -> None:
        """Records the envs' current observations, and the policy's outputs for them.

        Call it before the envs start their step, which overwrites the observations.
        """
        self._steps["is_first"][env_ids, time] = is_first
        _copy_to_column(self._steps["observation"], self._pool.arrays["observation"], env_ids, time)
        write_rows(self._steps["action"], (env_ids, time), action, "action")
        self._record_extras(env_ids, time, extras)

    def record_results(self, env_ids: Array, time: int, infos: EnvInfos) -> None:
        """Records the rewards, flags and infos of the step that the envs have just finished."""
        terminated = self._pool.arrays["terminated"]
        truncated = self._pool.arrays["truncated"]
        self._steps["terminated"][env_ids, time] = terminated[env_ids]
        self._steps["truncated"][env_ids, time] = truncated[env_ids]
        self._rewards[env_ids, time] = self._pool.arrays["reward"][env_ids]
        for env_id, info in infos:
            if terminated[env_id] or truncated[env_id]:
                if truncated[env_id] and "final_obs" in info:
                    self._final_observations[env_id, time] = info["final_obs"]
                info = info.get("final_info", {})  # The other keys describe the next episode.
            _copy_info(self._steps["info"], info, (env_id, time), "info")

    def finish(self, tracker: EpisodeTracker) -> Rollout:
        """Adds the recorded steps to `tracker`, and returns the rollout."""
        pool = self._pool
        steps = self._steps
        steps["reward"][:] = self._rewards
        ended = steps["terminated"] | steps["truncated"]
        for time in range(ended.shape[1]):
            tracker.add_step(pool.all_envs.env_ids, self._rewards[:, time], ended[:, time])
        bootstrap = self._shared.arrays["bootstrap_observation"]
        write_rows(bootstrap, ALL_ROWS, pool.arrays["observation"], "observation")
        return Rollout(self._shared, self._stack_final_observations(), tracker.take_finished())

    def _record_extras(self, env_ids: Array, time: int, extras: Nest) -> None:
        """Stores the extras. They must have exactly the shapes and dtypes of the first ones."""
        leaves = nest.flatten_up_to(self._extras_spec, extras)
        rows = torch.from_numpy(env_ids)
        for (path, stored), leaf in zip(self._extras_with_paths, leaves, strict=True):
            given = torch.as_tensor(leaf, device="cpu")
            if given.shape[:1] != (len(env_ids),):
                raise ShapeError(
                    f"field {join_path('extras', path)!r}: the first axis must have one row for "
                    f"each of the {len(env_ids)} envs in this call, got {tuple(given.shape)}. If "
                    "this is a recurrent state [layers, B, H], return state.transpose(0, 1)"
                )
            shape = (len(env_ids), *stored.shape[2:])
            if given.shape != shape or given.dtype != stored.dtype:
                error_class = DTypeError if given.shape == shape else ShapeError
                raise error_class(
                    f"field {join_path('extras', path)!r}: expected {stored.dtype} {shape}, "
                    f"got {given.dtype} {tuple(given.shape)}"
                )
            stored[rows, time] = given

    def _stack_final_observations(self) -> Nest:
        """Returns tensors ``[K, ...]`` of the observations that followed the K truncated steps."""
        truncated_steps = np.argwhere(self._steps["truncated"]).tolist()
        stacked = map_arrays(
            lambda spec: np.zeros((len(truncated_steps), *spec.shape), NUMPY_DTYPES[spec.dtype]),
            self._pool.spec["observation"],
        )
        for row, (env_id, time) in enumerate(truncated_steps):
            if (env_id, time) not in self._final_observations:
                raise InvalidValueError(
                    f"env {env_id} was truncated with no 'final_obs' in its info"
                )
            write_rows(stacked, row, self._final_observations[env_id, time], "final_obs")
        return map_arrays(torch.from_numpy, stacked)


def _spec_of_one_row(batch: TensorLike) -> TensorSpec:
    return TensorSpec.from_tensor(torch.as_tensor(batch), from_dim=1)


def _copy_to_column(steps: Nest, current: Nest, env_ids: Array, time: int) -> None:
    """Does ``steps[env_ids, time] = current[env_ids]`` for each leaf, with no checks."""
    if type(steps) is np.ndarray:
        steps[env_ids, time] = current[env_ids]
        return
    keys = steps.keys() if type(steps) is dict else range(len(steps))
    for key in keys:
        _copy_to_column(steps[key], current[key], env_ids, time)


def _copy_info(stored: dict[str, Nest], info: object, step: tuple[int, int], path: str) -> None:
    """Copies the keys of `info` that `stored` has arrays for, to the env id and time in `step`.

    An array whose key `info` lacks keeps its zero there.
    """
    if not isinstance(info, Mapping):
        raise StructureError(f"field {path!r}: info_spec has a dict there, and the info {info!r}")
    for key, arrays in stored.items():
        if key not in info:
            continue
        if type(arrays) is dict:
            _copy_info(arrays, info[key], step, f"{path}.{key}")
        else:
            write_rows(arrays, step, info[key], f"{path}.{key}")
