"""An off-policy learner's buffer and actors on a Ray cluster."""

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator

import torch
from torch import nn

from alfbuf.collect.acting import Totals
from alfbuf.collect.hangs import HANG_SECONDS
from alfbuf.distributed import RemoteActors, ShardedReplay
from alfbuf.distributed.cluster import import_ray, start_on_this_machine
from alfbuf.errors import ConfigError, FormatError
from alfbuf.experiments.configurables import configurable, require_positive
from alfbuf.experiments.experience import Job, try_get_batch
from alfbuf.experiments.run_files import SHARDS
from alfbuf.nest.structure import Nest
from alfbuf.replay.batch_info import BatchInfo


@configurable
class RayExperience(nn.Module):
    """An `Experience` that consists of a `ShardedReplay` and the `RemoteActors` that fill it.

    The shards save to ``shards/`` in the run folder, which every node must see at the same path.
    `ShardedReplay` describes `num_shards`, `write_steps`, `prefetch` and `patience`, and
    `RemoteActors` describes `actors_per_shard`, `max_restarts` and `hang_timeout`.

    Args:
        job: the env, the policy and the buffer's arguments. `OffPolicy` passes it.
        address: the cluster's head, as ``"host:port"``. None starts Ray on this machine, on
            loopback and with a token, for as long as this process lives. If this process has
            already joined a cluster, that one is used.
        resume_empty: whether a run that has learned may go on with an empty buffer, if its shards'
            files are gone.
    """

    _replay: ShardedReplay  # `start` makes it.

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
        import_ray()  # If the extra is missing, this says so before anything is started.
        require_positive("RayExperience", num_shards=num_shards, actors_per_shard=actors_per_shard)
        num_envs = job.buffer_arguments["num_environments"]
        if num_shards * actors_per_shard > num_envs:
            raise ConfigError(
                f"{num_shards} shards with {actors_per_shard} actors each need an env for each "
                f"actor, but OffPolicy.num_envs is {num_envs}"
            )
        self._job = job
        self._address = address
        self._resume_empty = resume_empty
        self._make_replay: Callable[..., ShardedReplay] = functools.partial(
            ShardedReplay,
            num_shards=num_shards,
            write_steps=write_steps,
            prefetch=prefetch,
            patience=patience,
            skip_missing_shards=True,  # The learner goes on, and saves, while a node is away.
        )
        self._make_actors = functools.partial(
            RemoteActors,
            actors_per_shard=actors_per_shard,
            max_restarts=max_restarts,
            hang_timeout=hang_timeout,
        )
        self._actors: RemoteActors | None = None
        self._to_release = contextlib.ExitStack()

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
        """Joins the cluster, starts the shards with what they last saved, and starts the actors."""
        job = self._job
        folder = job.root_dir / SHARDS
        _join_cluster(self._address)
        self._replay = self._make_replay(**job.buffer_arguments, seed=seed, checkpoint_dir=folder)
        self._to_release.enter_context(self._replay)
        if len(self._replay) == 0:
            has_learned = version > 0
            if has_learned and not self._resume_empty:
                raise FormatError(
                    f"{folder} holds no steps, though the run has learned from some: restore it, "
                    "or bind RayExperience.resume_empty = True to go on with an empty buffer"
                )
            self._replay.save()  # If the nodes do not share the folder, it is better to fail now.
        self._actors = self._make_actors(
            job.env_fn, job.policy, self._replay, seed=seed, version=version
        )

    def get_batch(self, batch_size: int) -> tuple[Nest, BatchInfo] | None:
        assert self._actors
        return try_get_batch(self._actors, batch_size, self._job)

    def update_priority(self, info: BatchInfo, priorities: torch.Tensor) -> None:
        self._replay.update_priority(info.env_ids, info.positions, priorities)

    def publish(self) -> None:
        assert self._actors
        self._actors.publish()

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Saves the shards, which are in no ``state_dict``, before the block saves the agent.

        If the shards cannot be saved, the block still runs, and the error is raised after it.
        """
        try:
            if self._actors:
                self._replay.save()
        finally:
            yield

    def close(self) -> None:
        if self._actors:
            self._actors.close()

    def release(self) -> None:
        """Ends the shards, which frees their folder for the next run."""
        self._to_release.close()


def _join_cluster(address: str | None) -> None:
    """Connects to the cluster at `address`, or starts one here, unless Ray is connected already."""
    ray = import_ray()
    if ray.is_initialized():
        return
    own_handler = signal.getsignal(signal.SIGTERM)
    if address is None:
        start_on_this_machine()
    else:
        ray.init(address)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, own_handler)  # Ray's handler would exit without a checkpoint.
