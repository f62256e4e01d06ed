"""Envs in worker processes, behind shared arrays. The vector env and the sampler both use it."""

import os
import pickle
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.context import BaseContext
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from alfbuf.envs import sending
from alfbuf.envs.actions import clip_in_place
from alfbuf.envs.arrays import ALL, SharedArrays, batched, take, write
from alfbuf.envs.in_process import InProcess
from alfbuf.envs.infos import FINAL_KEYS, EnvInfos, unpickle
from alfbuf.envs.members import Description, Options
from alfbuf.envs.processes import Processes, Reply
from alfbuf.envs.spaces import step_spec_of
from alfbuf.errors import InvalidValueError
from alfbuf.nest.structure import Nest
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_count, as_distinct_env_ids, as_timeout
from alfbuf.system.choice import require_sharing
from alfbuf.system.memory import Array
from alfbuf.system.processes import require_pinning, usable_cores

__all__ = ["EnvInfos", "EnvPool", "Group", "as_factories"]


class Group(NamedTuple):
    """Envs that are stepped together.

    Attributes:
        requests: ``(worker, pickled request)`` for each worker that holds some of the envs.
        parts: the ids of the envs that each of the requests steps.
    """

    env_ids: Array
    requests: list[tuple[int, bytes]]
    parts: list[Array]


class EnvPool:
    """Envs in worker processes. Each worker calls a consecutive share of the factories.

    A factory may make several envs. Env ids count through all the factories' envs in order.

    Attributes:
        arrays: ``observation``, ``action``, ``reward``, ``terminated`` and ``truncated``, each
            ``[envs, ...]``. An env's rows are the worker's from `send` until its reply arrives.
        member_of: for each env, the index of the factory that made it.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        num_workers: int | None,
        mode: AutoresetMode,
        context: str | BaseContext | None,
        timeout: float | None,
        cpu_affinity: Sequence[int] | None,
    ) -> None:
        factories = as_factories("env_fns", env_fns)
        if not factories:
            raise InvalidValueError("env_fns must be one or more functions, got none")
        if num_workers is None:
            num_workers = len(cpu_affinity or ()) or usable_cores()
        if (seconds := as_timeout(timeout)) == 0:
            raise InvalidValueError(f"timeout must be positive or None, got {timeout}")
        self.num_workers = min(as_count("num_workers", num_workers, 0), len(factories))
        if self.num_workers:
            require_sharing()
        elif cpu_affinity is not None:
            raise InvalidValueError("cpu_affinity pins workers, and num_workers is 0")
        hosts = self.num_workers or 1
        cpus = _cpus(cpu_affinity, hosts)
        runs = [run.tolist() for run in np.array_split(range(len(factories)), hosts)]
        own_fns = [{index: factories[index] for index in run} for run in runs]
        self.processes = (
            Processes(own_fns, context, seconds) if self.num_workers else InProcess(*own_fns)
        )
        try:
            requests = enumerate(pickle.dumps(("make", mode, cpu)) for cpu in cpus)
            made = self.processes.wait(self.processes.submit(requests))
            self._attach([description for own in made for description in own])
        except BaseException:
            self.processes.close()
            raise
        self._worker_of = np.repeat(range(hosts), list(map(len, runs)))[self.member_of]
        self.everyone = self.group(np.arange(self.num_envs, dtype=np.int64))

    def group(self, env_ids: Any) -> Group:
        ids = as_distinct_env_ids(env_ids, self.num_envs)
        if not ids.size:
            raise InvalidValueError("env_ids: expected at least one")
        workers = self._worker_of[ids]
        requests = []
        parts = []
        for worker in sorted(set(workers.tolist())):
            part = ids[workers == worker]
            members = sorted(set(self.member_of[part].tolist()))
            if self._sizes[members].sum() != len(part):
                raise InvalidValueError(
                    f"env_ids must hold all of the envs that one factory made, or none; got {ids}"
                )
            requests.append((worker, pickle.dumps(("step", members))))
            parts.append(part)
        return Group(ids, requests, parts)

    def send(self, actions: Nest, group: Group, *, clip: bool = False) -> list[Reply]:
        """Starts a step. There is one reply for each of ``group.parts``.

        With `clip`, the envs get the actions clipped to the bounds of their space.
        """
        rows = ALL if group is self.everyone else group.env_ids
        write(self.arrays["action"], rows, actions, "action")
        if clip:
            clipped = take(self.arrays["action"], rows)
            clip_in_place(clipped, self.description.action_space)
            write(self.arrays["action"], rows, clipped, "action")
        return self.processes.submit(group.requests)

    def wait(self, replies: Sequence[Reply]) -> EnvInfos:
        """Waits for a step under same-step autoreset, and returns at most one info for each env.

        The info of an env that ended has ``final_info``. Where a vector env gave none, as
        ale-py's does not, that is the info which it returned with the step.
        """
        infos: dict[int, dict[str, Any]] = {}
        for answer in self.processes.wait(replies):
            for env_id, info in unpickle(answer):
                infos[env_id] = infos[env_id] | info if env_id in infos else info
        terminated = self.arrays["terminated"]
        truncated = self.arrays["truncated"]
        for env_id, info in infos.items():
            if "final_info" not in info and (terminated[env_id] or truncated[env_id]):
                info["final_info"] = {key: info[key] for key in info if key not in FINAL_KEYS}
        return list(infos.items())

    def reset(self, seeds: list[int | None], mask: Array) -> None:
        self.processes.wait(self.start_reset(seeds, mask, None))

    def start_reset(self, seeds: list[int | None], mask: Array, options: Options) -> list[Reply]:
        """Each reply brings the pickled infos of a worker's envs."""
        return self.processes.broadcast(sending.dumps, "reset", seeds, mask, options)

    def each(self, method: str, *arguments: Any) -> tuple[Any, ...]:
        """One result for each env, from a method of the members. An error leaves the pool open."""
        return self.results_of(self.start_each(method, *arguments))

    def start_each(self, method: str, *arguments: Any) -> list[Reply]:
        return self.processes.broadcast(sending.dumps, "each", method, *arguments, is_vital=False)

    def results_of(self, replies: Sequence[Reply]) -> tuple[Any, ...]:
        """Waits for the replies to `start_each`."""
        return tuple(result for answer in self.processes.wait(replies) for result in answer)

    def _attach(self, members: list[Description]) -> None:
        self.description = first = members[0]
        self.spec = step_spec_of(first.observation_space, first.action_space, first.reward_shape)
        for index, member in enumerate(members):
            for kind in ("observation_space", "action_space", "reward_shape"):
                if getattr(member, kind) != getattr(first, kind):
                    raise InvalidValueError(
                        f"env_fns[{index}] has the {kind} {getattr(member, kind)}, "
                        f"and env_fns[0] has {getattr(first, kind)}"
                    )
        self._sizes = np.array([member.size for member in members])
        self.member_of = np.repeat(range(len(members)), self._sizes)
        self.num_envs = len(self.member_of)
        firsts = (np.cumsum(self._sizes) - self._sizes).tolist()
        spec = self.spec | {"reward": TensorSpec(first.reward_shape, torch.float64)}
        shared = SharedArrays(batched(spec, self.num_envs), is_private=not self.num_workers)
        self.arrays: dict[str, Nest] = shared.arrays
        self.processes.wait(self.processes.broadcast(sending.dumps, "attach", shared, firsts))
        self.processes.is_starting = False
        for index, (start, size) in enumerate(zip(firsts, self._sizes, strict=True)):
            name = f"env {start}" if size == 1 else f"envs {start} to {start + size - 1}"
            self.processes.names[index] = name


def as_factories(name: str, env_fns: Any) -> list[Callable[[], Any]]:
    factories: list[Any] = list(env_fns) if isinstance(env_fns, Iterable) else [None]
    if not all(map(callable, factories)):
        raise InvalidValueError(
            f"{name} must be a list of one or more functions, such as [make_env] * 8; "
            f"got {env_fns!r:.80}"
        )
    return factories


def _cpus(cpu_affinity: Sequence[int] | None, num_workers: int) -> Sequence[int | None]:
    if cpu_affinity is None:
        return [None] * num_workers
    known = range(os.cpu_count() or 1)
    if not cpu_affinity or any(cpu not in known for cpu in cpu_affinity):
        raise InvalidValueError(f"cpu_affinity must list CPUs in {known}, got {cpu_affinity}")
    require_pinning()
    return [cpu_affinity[worker % len(cpu_affinity)] for worker in range(num_workers)]
