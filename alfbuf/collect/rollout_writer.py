"""Filling a rollout from the envs, step by step."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from alfbuf import nest
from alfbuf.collect.episode_stats import EpisodeTracker
from alfbuf.collect.rollout import Rollout
from alfbuf.envs.arrays import SharedArrays, batched, map_arrays, write
from alfbuf.envs.pool import EnvInfos, EnvPool
from alfbuf.errors import DTypeError, InvalidValueError, ShapeError, StructureError
from alfbuf.nest.structure import Nest, join_path
from alfbuf.specs import CARRIERS, TensorSpec
from alfbuf.system.memory import Array


class RolloutWriter:
    """Fills a `Rollout` from the pool's arrays.

    Args:
        extras: one batch of the policy's extras, from which their specs are taken.
    """

    def __init__(
        self, pool: EnvPool, horizon: int, info_spec: dict[str, Nest], extras: Nest
    ) -> None:
        self._pool = pool
        self._extras_spec = nest.map_structure(_row_spec, extras)
        more = {"is_first": pool.spec["terminated"], "extras": self._extras_spec, "info": info_spec}
        self._shared = SharedArrays(
            {
                "steps": batched(pool.spec | more, pool.num_envs, horizon),
                "bootstrap_observation": batched(pool.spec["observation"], pool.num_envs),
            },
            is_private=not pool.num_workers,
        )
        self._steps = self._shared.arrays["steps"]
        self._extras = nest.flatten_with_path(self._shared.tensors()["steps"]["extras"])
        self._rewards = np.zeros((pool.num_envs, horizon))  # float64, for the statistics
        self._finals: dict[tuple[int, int], Nest] = {}

    def add_choice(
        self, ids: Array, time: int, is_first: Array, action: Nest, extras: Nest
    ) -> None:
        """Call it before the envs are sent their actions, which overwrites the observations."""
        self._steps["is_first"][ids, time] = is_first
        _copy_rows(self._steps["observation"], self._pool.arrays["observation"], ids, time)
        write(self._steps["action"], (ids, time), action, "action")
        leaves = nest.flatten_up_to(self._extras_spec, extras)
        rows = torch.from_numpy(ids)
        for (path, stored), leaf in zip(self._extras, leaves, strict=True):
            given = torch.as_tensor(leaf, device="cpu")
            shape = (len(ids), *stored.shape[2:])
            if given.shape != shape or given.dtype != stored.dtype:
                raise (DTypeError if given.shape == shape else ShapeError)(
                    f"field {join_path('extras', path)!r}: expected {stored.dtype} {shape}, "
                    f"got {given.dtype} {tuple(given.shape)}"
                )
            stored[rows, time] = given

    def add_outcome(self, ids: Array, time: int, infos: EnvInfos) -> None:
        arrays = self._pool.arrays
        for name in ("terminated", "truncated"):
            _copy_rows(self._steps[name], arrays[name], ids, time)
        self._rewards[ids, time] = arrays["reward"][ids]
        for env_id, info in infos:
            if arrays["terminated"][env_id] or arrays["truncated"][env_id]:
                if arrays["truncated"][env_id] and "final_obs" in info:
                    self._finals[env_id, time] = info["final_obs"]
                info = info.get("final_info", {})  # the other keys describe the next episode
            _copy_info(self._steps["info"], info, (env_id, time), "info")

    def finish(self, tracker: EpisodeTracker) -> Rollout:
        pool = self._pool
        steps = self._steps
        steps["reward"][:] = self._rewards
        ended = steps["terminated"] | steps["truncated"]
        for time in range(ended.shape[1]):
            tracker.add(pool.everyone.env_ids, self._rewards[:, time], ended[:, time])
        last = pool.arrays["observation"]
        write(self._shared.arrays["bootstrap_observation"], slice(None), last, "observation")
        places = np.argwhere(steps["truncated"]).tolist()
        finals = map_arrays(
            lambda spec: np.zeros((len(places), *spec.shape), CARRIERS[spec.dtype]),
            pool.spec["observation"],
        )
        for row, (env_id, time) in enumerate(places):
            if (env_id, time) not in self._finals:
                raise InvalidValueError(
                    f"env {env_id} was truncated with no 'final_obs' in its info"
                )
            write(finals, row, self._finals[env_id, time], "final_obs")
        return Rollout(self._shared, map_arrays(torch.from_numpy, finals), tracker.take())


def _row_spec(leaf: Any) -> TensorSpec:
    return TensorSpec.from_tensor(torch.as_tensor(leaf), from_dim=1)


def _copy_rows(steps: Nest, current: Nest, ids: Array, time: int) -> None:
    if type(steps) is np.ndarray:
        steps[ids, time] = current[ids]
        return
    for key in steps if type(steps) is dict else range(len(steps)):
        _copy_rows(steps[key], current[key], ids, time)


def _copy_info(chosen: dict[str, Nest], info: Any, place: tuple[int, int], path: str) -> None:
    """Keys that `info` lacks stay zero."""
    if not isinstance(info, Mapping):
        raise StructureError(f"field {path!r}: info_spec has a dict there, and the info {info!r}")
    for key, arrays in chosen.items():
        if key in info and type(arrays) is dict:
            _copy_info(arrays, info[key], place, f"{path}.{key}")
        elif key in info:
            write(arrays, place, info[key], f"{path}.{key}")
