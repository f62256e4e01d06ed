"""Where an off-policy learner's buffer and actors live."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from alfbuf.collect import Actors
from alfbuf.collect.acting import Actor, EnvFactory, Totals, policy_copy
from alfbuf.collect.hangs import HANG_SECONDS
from alfbuf.errors import BlockingError, InvalidValueError, NotEnoughDataError
from alfbuf.experiments.clock import Clock
from alfbuf.experiments.config import configurable
from alfbuf.nest.structure import Nest
from alfbuf.replay.batch_info import BatchInfo
from alfbuf.replay.replay_buffer import ReplayBuffer

WAIT_SECONDS = 0.25


@dataclasses.dataclass(frozen=True)
class Job:
    """What a learner wants collected.

    Attributes:
        env_fn: makes one env. It can be pickled, and brings gin's bindings along.
        policy: the exploring policy. It shares the learner's weights, which may be on a device, so
            actors run a copy of it on the host.
        buffer_arguments: keyword arguments for `ReplayBuffer`, all but where it lives.
        root_dir: the run folder, for what is saved outside the ``state_dict``.
        clock: the learner's. `get_batch` counts as "buffer", but for what is timed inside it.
        window: keyword arguments for the buffer's ``get_batch``. With none, it draws single steps.
    """

    env_fn: EnvFactory
    policy: nn.Module
    buffer_arguments: dict[str, Any]
    root_dir: Path
    clock: Clock = dataclasses.field(default_factory=Clock)
    window: dict[str, Any] = dataclasses.field(default_factory=dict)


class Experience(Protocol):
    """A buffer and the actors that fill it, made as ``experience(job)``.

    It is also an `nn.Module`, whose ``state_dict`` is its part of the checkpoint. If its actors
    run in other processes, it has their ``env_seconds``. If it holds something that must
    outlast `close` for the last checkpoint, it has a ``release()``, which is called after that.
    """

    @property
    def totals(self) -> Totals:
        """What the actors have done since `start`. Also read before it, and after `close`."""

    @property
    def fill(self) -> float:
        """The share of the buffer that is in use."""

    def start(self, seed: int, version: int) -> None:
        """Starts the actors, with the policy's current weights as `version`. Follows any load."""

    def get_batch(self, batch_size: int) -> tuple[Nest, BatchInfo] | None:
        """A batch on the host, or None after a short wait, so that signals can be answered."""

    def update_priority(self, info: BatchInfo, priorities: torch.Tensor) -> None:
        """Sets the priorities of a batch. Called only if the selector takes them."""

    def publish(self) -> None:
        """Sends the policy's current weights to the actors, as the next version."""

    def frozen(self) -> contextlib.AbstractContextManager[Any]:
        """Is held while the ``state_dict`` is taken and written."""

    def close(self) -> None:
        """Ends the actors, if there are any."""


def batch_from(actors: Any, batch_size: int, job: Job) -> tuple[Nest, BatchInfo] | None:
    """`Experience.get_batch` for `Actors` or `RemoteActors`."""
    batch: tuple[Nest, BatchInfo] | None = None
    try:
        batch = actors.get_batch(batch_size, **job.window, timeout=0)
    except TimeoutError:
        with job.clock.timing("waiting"), contextlib.suppress(TimeoutError):
            batch = actors.get_batch(batch_size, **job.window, timeout=WAIT_SECONDS)
    return batch


class _OneBuffer(nn.Module):
    def __init__(self, job: Job, is_shared: bool) -> None:
        super().__init__()
        self.buffer = ReplayBuffer(**job.buffer_arguments, allow_multiprocess=is_shared)
        self._job = job
        self._actors: Any = None

    @property
    def totals(self) -> Totals:
        return self._actors.totals if self._actors else Totals()

    @property
    def fill(self) -> float:
        return len(self.buffer) / (
            self.buffer.num_environments * self.buffer.internals.store.max_length
        )

    def update_priority(self, info: BatchInfo, priorities: torch.Tensor) -> None:
        self.buffer.update_priority(info.env_ids, info.positions, priorities)

    def frozen(self) -> contextlib.AbstractContextManager[Any]:
        return self.buffer.frozen()

    def close(self) -> None:
        if self._actors:
            self._actors.close()


@configurable
class LocalExperience(_OneBuffer):
    """A buffer in shared memory, and `Actors` on this machine, whose arguments these are."""

    def __init__(
        self,
        job: Job,
        num_actors: int = 1,
        max_restarts: int = 3,
        context: str | None = None,
        hang_timeout: float | None = HANG_SECONDS,
    ) -> None:
        super().__init__(job, is_shared=True)
        self._options: Any = {
            "num_actors": num_actors,
            "max_restarts": max_restarts,
            "context": context,
            "hang_timeout": hang_timeout,
        }

    @property
    def env_seconds(self) -> float:
        return self._actors.env_seconds if self._actors else 0.0

    def start(self, seed: int, version: int) -> None:
        parts = self._job.env_fn, self._job.policy, self.buffer
        self._actors = Actors(*parts, seed=seed, version=version, **self._options)

    def get_batch(self, batch_size: int) -> tuple[Nest, BatchInfo] | None:
        return batch_from(self._actors, batch_size, self._job)

    def publish(self) -> None:
        self._actors.publish()


class SerialExperience(_OneBuffer):
    """One actor in the learner's process, which steps whenever the limiter holds the learner."""

    def __init__(self, job: Job) -> None:
        if job.buffer_arguments["limiter"] is None:
            raise InvalidValueError("train.single_process needs OffPolicy.limiter to set the pace")
        super().__init__(job, is_shared=False)

    def start(self, seed: int, version: int) -> None:
        env_ids = range(self.buffer.num_environments)
        self._actors = Actor(self._job.env_fn, policy_copy(self._job.policy), env_ids, seed)
        self._version = version

    def get_batch(self, batch_size: int) -> tuple[Nest, BatchInfo] | None:
        if self.buffer.can_sample(batch_size, **self._job.window):
            return self.buffer.get_batch(batch_size, **self._job.window)
        with self._job.clock.timing("envs"):
            write = self._actors.step(self._version)
        try:
            self.buffer.add_batch(**write)
        except BlockingError:  # It is the learner's turn, but no window is long enough yet.
            with contextlib.suppress(NotEnoughDataError, BlockingError):
                self.buffer.get_batch(batch_size, **self._job.window)  # which lets one write pass
            self.buffer.add_batch(**write)
        return None

    def publish(self) -> None:
        self._actors.policy.load_state_dict(self._job.policy.state_dict())
        self._version += 1
