"""An off-policy learner's buffer and actors on a Ray cluster."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from alfbuf.collect.acting import Totals
from alfbuf.collect.hangs import HANG_SECONDS
from alfbuf.distributed import RemoteActors, ShardedReplay
from alfbuf.distributed.cluster import import_ray, start_on_this_machine
from alfbuf.errors import ConfigError, FormatError
from alfbuf.experiments.config import configurable, require_positive
from alfbuf.experiments.experience import Job, batch_from
from alfbuf.experiments.run_files import SHARDS
from alfbuf.nest.structure import Nest
from alfbuf.replay.batch_info import BatchInfo


@configurable
class RayExperience(nn.Module):
    """A `ShardedReplay` and its `RemoteActors`, whose arguments these are.

    The shards save to ``shards/`` in the run folder, which every node must see at the same path.

    Args:
        address: of the cluster's head, as ``"host:port"``. None starts Ray on this machine, on
            loopback and with a token, for as long as this process lives. If this process has
            joined a cluster, that one is used.
        resume_empty: whether a run that has learned may go on with an empty buffer, if its shards'
            files are gone.
    """

    _replay: ShardedReplay

    def __init__(
        self,
        job: Job,
        address: str | None = None,
        num_shards: int = 2,
        actors_per_shard: int = 1,
        write_steps: int = 32,
        prefetch: int = 8,
        patience: float = 5.0,
        max_restarts: int = 3,
        hang_timeout: float | None = HANG_SECONDS,
        resume_empty: bool = False,
    ) -> None:
        super().__init__()
        import_ray()
        require_positive("RayExperience", num_shards=num_shards, actors_per_shard=actors_per_shard)
        if num_shards * actors_per_shard > (envs := job.buffer_arguments["num_environments"]):
            raise ConfigError(
                f"{num_shards} shards with {actors_per_shard} actors each need an env for each "
                f"actor, but OffPolicy.num_envs is {envs}"
            )
        self._job = job
        self._address = address
        self._replay_options: Any = {
            "num_shards": num_shards,
            "write_steps": write_steps,
            "prefetch": prefetch,
            "patience": patience,
            "skip_missing_shards": True,  # the learner goes on, and saves, while a node is away
        }
        self._actor_options: Any = {
            "actors_per_shard": actors_per_shard,
            "max_restarts": max_restarts,
            "hang_timeout": hang_timeout,
        }
        self._actors: Any = None
        self._resume_empty = resume_empty
        self._releasing = contextlib.ExitStack()

    @property
    def totals(self) -> Totals:
        return self._actors.totals if self._actors else Totals()

    @property
    def env_seconds(self) -> float:
        return self._actors.env_seconds if self._actors else 0.0

    @property
    def fill(self) -> float:
        return len(self._replay) / (self._replay.num_environments * self._replay.max_length)

    def start(self, seed: int, version: int) -> None:
        job = self._job
        folder = self._job.root_dir / SHARDS
        _join(self._address)
        self._replay = ShardedReplay(
            **job.buffer_arguments, **self._replay_options, seed=seed, checkpoint_dir=folder
        )
        self._releasing.enter_context(self._replay)
        if not len(self._replay):
            if version and not self._resume_empty:
                raise FormatError(
                    f"{folder} holds no steps, though the run has learned from some: restore it, "
                    "or bind RayExperience.resume_empty = True to go on with an empty buffer"
                )
            self._replay.save()  # to find out now if the nodes do not share the folder
        parts = job.env_fn, job.policy, self._replay
        self._actors = RemoteActors(*parts, seed=seed, version=version, **self._actor_options)

    def get_batch(self, batch_size: int) -> tuple[Nest, BatchInfo] | None:
        return batch_from(self._actors, batch_size, self._job)

    def update_priority(self, info: BatchInfo, priorities: torch.Tensor) -> None:
        self._replay.update_priority(info.env_ids, info.positions, priorities)

    def publish(self) -> None:
        self._actors.publish()

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Saves the shards, which are in no ``state_dict``."""
        try:
            if self._actors:
                self._replay.save()
        finally:
            yield  # the agent is saved even if the shards cannot be

    def close(self) -> None:
        if self._actors:
            self._actors.close()

    def release(self) -> None:
        """Ends the shards, which frees their folder for the next run."""
        self._releasing.close()


def _join(address: str | None) -> None:
    ray = import_ray()
    handler = signal.getsignal(signal.SIGTERM)
    if ray.is_initialized():
        return
    if address is None:
        start_on_this_machine()
    else:
        ray.init(address)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # Ray's own would exit without a checkpoint
