"""Envs in worker processes, behind shared arrays. The vector env and the sampler both use it."""

import os
import pickle
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.context import BaseContext
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from alfbuf.envs.actions import clip_in_place
from alfbuf.envs.arrays import ALL_ROWS, SharedArrays, batched_spec, copy_rows, write_rows
from alfbuf.envs.in_process import InProcessWorker
from alfbuf.envs.infos import EnvInfos, Info, unpickle_infos, without_final_keys
from alfbuf.envs.processes import Reply, Request, WorkerProcesses
from alfbuf.envs.runners import EnvDescription, ResetOptions, Seeds
from alfbuf.envs.spaces import fixed_size_step_spec
from alfbuf.errors import InvalidValueError
from alfbuf.nest.structure import Nest
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_count, as_distinct_env_ids, as_timeout
from alfbuf.system.choice import require_sharing
from alfbuf.system.memory import Array
from alfbuf.system.processes import require_pinning, usable_cores
from alfbuf.typing import Integers


class EnvGroup(NamedTuple):
    """Envs that are stepped together, with their requests pickled in advance.

    Attributes:
        env_ids: the ids of all the envs.
        requests: a request to step, for each worker that holds some of the envs.
        env_ids_by_request: the ids of the envs that each of the requests steps.
    """

    env_ids: Array
    requests: list[Request]
    env_ids_by_request: list[Array]


class EnvPool:
    """Envs in worker processes. The arguments are those of `SharedVectorEnv`.

    Each worker calls a consecutive share of `env_fns`, and makes a runner (runners.py) for each
    result. A runner has the index of its function, and may hold several envs. Env ids count
    through the envs of all runners in order.

    Attributes:
        workers: sends requests to the workers, and takes in their replies.
        arrays: ``observation``, ``action``, ``reward``, ``terminated`` and ``truncated``, each
            ``[envs, ...]``. From `start_step` until the reply arrives, an env's rows belong to its
            worker, and the caller must not touch them.
        spec: the spec of one step of one env.
        description: the first runner's. All runners have the same spaces and reward shape.
        runner_of_env: ``[envs]``, the index of each env's runner.
        all_envs: the group of every env.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], object]],
        num_workers: int | None,
        mode: AutoresetMode,
        context: str | BaseContext | None,
        timeout: float | None,
        cpu_affinity: Sequence[int] | None,
    ) -> None:
        factories = as_factories("env_fns", env_fns)
        if not factories:
            raise InvalidValueError("env_fns must be one or more functions, got none")
        timeout_seconds = as_timeout(timeout)
        if timeout_seconds == 0:
            raise InvalidValueError(f"timeout must be positive or None, got {timeout}")
        self.num_workers = _choose_num_workers(num_workers, len(factories), cpu_affinity)

        num_shares = max(self.num_workers, 1)  # With no workers, this process takes every env.
        cpus = _cpu_of_each_worker(cpu_affinity, num_shares)
        shares = [
            {index: factories[index] for index in indices.tolist()}
            for indices in np.array_split(range(len(factories)), num_shares)
        ]
        self.workers: WorkerProcesses | InProcessWorker
        if self.num_workers:
            self.workers = WorkerProcesses(shares, context, timeout_seconds)
        else:
            self.workers = InProcessWorker(shares[0])
        try:
            self._set_up_arrays(self._make_envs(mode, cpus))
        except BaseException:
            self.workers.close()
            raise

        worker_of_runner = np.repeat(range(num_shares), [len(share) for share in shares])
        self._worker_of_env = worker_of_runner[self.runner_of_env]
        self.all_envs = self.make_group(np.arange(self.num_envs, dtype=np.int64))

    def make_group(self, env_ids: Integers) -> EnvGroup:
        """Prepares to step `env_ids` together. They must include all envs of a runner, or none."""
        ids = as_distinct_env_ids(env_ids, self.num_envs)
        if not ids.size:
            raise InvalidValueError("env_ids: expected at least one")
        workers = self._worker_of_env[ids]
        requests = []
        env_ids_by_request = []
        for worker in sorted(set(workers.tolist())):
            ids_in_worker = ids[workers == worker]
            runners = sorted(set(self.runner_of_env[ids_in_worker].tolist()))
            if self._envs_per_runner[runners].sum() != len(ids_in_worker):
                raise InvalidValueError(
                    f"env_ids must hold all of the envs that one factory made, or none; got {ids}"
                )
            requests.append((worker, pickle.dumps(("step", runners))))
            env_ids_by_request.append(ids_in_worker)
        return EnvGroup(ids, requests, env_ids_by_request)

    def start_step(self, actions: Nest, group: EnvGroup, *, clip: bool = False) -> list[Reply]:
        """Starts a step of the group's envs, and returns a reply for each of its requests.

        `actions` is ``[len(group.env_ids), ...]``. With `clip`, the envs get the actions clipped
        to the bounds of their space.
        """
        rows = ALL_ROWS if group is self.all_envs else group.env_ids
        write_rows(self.arrays["action"], rows, actions, "action")
        if clip:
            clipped = copy_rows(self.arrays["action"], rows)
            clip_in_place(clipped, self.description.action_space)
            write_rows(self.arrays["action"], rows, clipped, "action")
        return self.workers.submit(group.requests)

    def finish_step(self, replies: Sequence[Reply]) -> EnvInfos:
        """Waits for a step under same-step autoreset, and returns at most one info for each env.

        The info of an env that ended has ``final_info``. If a vector env gave none, as ale-py's
        does not, ``final_info`` is the info that it returned with the step.
        """
        infos: dict[int, Info] = {}
        for pickled_infos in self.workers.wait(replies):
            for env_id, info in unpickle_infos(pickled_infos):
                # An env that ended may send two infos: that of its step, and that of its reset.
                if env_id in infos:
                    info = infos[env_id] | info
                infos[env_id] = info
        terminated = self.arrays["terminated"]
        truncated = self.arrays["truncated"]
        for env_id, info in infos.items():
            if "final_info" not in info and (terminated[env_id] or truncated[env_id]):
                info["final_info"] = without_final_keys(info)
        return list(infos.items())

    def has_ended(self, env_ids: Array) -> Array:
        """Returns for each of `env_ids` whether its last step terminated or was truncated."""
        ended: Array = self.arrays["terminated"][env_ids] | self.arrays["truncated"][env_ids]
        return ended

    def reset_all(self, first_seed: int) -> None:
        """Resets every env and waits for it. Env ``i`` gets the seed ``first_seed + i``."""
        seeds: Seeds = [first_seed + env_id for env_id in range(self.num_envs)]
        self.workers.wait(self.start_reset(seeds, np.ones(self.num_envs, bool), None))

    def start_reset(self, seeds: Seeds, mask: Array, options: ResetOptions) -> list[Reply]:
        """Starts a reset of the envs where `mask` is true. The replies bring the pickled infos."""
        return self.workers.broadcast("reset", seeds, mask, options)

    def call(self, method: str, *arguments: object) -> tuple[Any, ...]:
        """Calls a method of every `EnvRunner`, and returns a result for each env.

        If an env raises, the pool stays open.
        """
        return self.finish_call(self.start_call(method, *arguments))

    def start_call(self, method: str, *arguments: object) -> list[Reply]:
        """Starts a `call`. Pass the replies to `finish_call`."""
        return self.workers.broadcast("call_runners", method, *arguments, closes_on_error=False)

    def finish_call(self, replies: Sequence[Reply]) -> tuple[Any, ...]:
        """Waits for the replies to `start_call`, and returns a result for each env."""
        return tuple(result for results in self.workers.wait(replies) for result in results)

    def _make_envs(self, mode: AutoresetMode, cpus: Sequence[int | None]) -> list[EnvDescription]:
        """Has the workers call their `env_fns`, and returns a description from each runner."""
        requests = [
            (worker, pickle.dumps(("make_envs", mode, cpu))) for worker, cpu in enumerate(cpus)
        ]
        by_worker = self.workers.wait(self.workers.submit(requests))
        return [description for descriptions in by_worker for description in descriptions]

    def _set_up_arrays(self, descriptions: list[EnvDescription]) -> None:
        """Numbers the envs, makes the shared arrays, and hands those to the workers."""
        first = descriptions[0]
        self.description = first
        self.spec = fixed_size_step_spec(
            first.observation_space, first.action_space, first.reward_shape
        )
        _require_equal_spaces(descriptions)
        self._envs_per_runner = np.array([description.num_envs for description in descriptions])
        self.runner_of_env = np.repeat(range(len(descriptions)), self._envs_per_runner)
        self.num_envs = len(self.runner_of_env)
        first_env_ids = (np.cumsum(self._envs_per_runner) - self._envs_per_runner).tolist()

        # gymnasium's vector envs give float64 rewards.
        spec = self.spec | {"reward": TensorSpec(first.reward_shape, torch.float64)}
        shared = SharedArrays(batched_spec(spec, self.num_envs), is_private=not self.num_workers)
        self.arrays: dict[str, Nest] = shared.arrays
        self.workers.wait(self.workers.broadcast("attach", shared, first_env_ids))

        self.workers.is_starting = False
        for runner, first_id in enumerate(first_env_ids):
            last_id = first_id + descriptions[runner].num_envs - 1
            name = f"env {first_id}" if first_id == last_id else f"envs {first_id} to {last_id}"
            self.workers.env_names[runner] = name


def as_factories(name: str, env_fns: Iterable[Callable[[], object]]) -> list[Callable[[], object]]:
    """Returns `env_fns` as a list, or raises unless it holds only functions. It may be empty."""
    if isinstance(env_fns, Iterable):
        factories = list(env_fns)
        if all(callable(factory) for factory in factories):
            return factories
    raise InvalidValueError(
        f"{name} must be a list of one or more functions, such as [make_env] * 8; "
        f"got {env_fns!r:.80}"
    )


def _choose_num_workers(
    requested: int | None, num_factories: int, cpu_affinity: Sequence[int] | None
) -> int:
    """Returns how many processes to start, or raises if they cannot be used as requested."""
    if requested is None:
        requested = len(cpu_affinity) if cpu_affinity else usable_cores()
    num_workers = min(as_count("num_workers", requested, 0), num_factories)
    if num_workers:
        require_sharing()
    elif cpu_affinity is not None:
        raise InvalidValueError("cpu_affinity pins workers, and num_workers is 0")
    return num_workers


def _cpu_of_each_worker(
    cpu_affinity: Sequence[int] | None, num_workers: int
) -> Sequence[int | None]:
    """Returns the CPU to pin each worker to, or None for a worker that is not pinned."""
    if cpu_affinity is None:
        return [None] * num_workers
    known = range(os.cpu_count() or 1)
    if not cpu_affinity or any(cpu not in known for cpu in cpu_affinity):
        raise InvalidValueError(f"cpu_affinity must list CPUs in {known}, got {cpu_affinity}")
    require_pinning()
    return [cpu_affinity[worker % len(cpu_affinity)] for worker in range(num_workers)]


def _require_equal_spaces(descriptions: list[EnvDescription]) -> None:
    for index, description in enumerate(descriptions):
        for name in ("observation_space", "action_space", "reward_shape"):
            value = getattr(description, name)
            expected = getattr(descriptions[0], name)
            if value != expected:
                raise InvalidValueError(
                    f"env_fns[{index}] has the {name} {value}, and env_fns[0] has {expected}"
                )
