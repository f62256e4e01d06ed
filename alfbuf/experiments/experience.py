"""Where an off-policy learner's buffer and actors live."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypedDict

import torch
from torch import nn

from alfbuf.collect import Actors
from alfbuf.collect.acting import Actor, EnvFactory, Totals, policy_copy
from alfbuf.collect.hangs import HANG_SECONDS
from alfbuf.errors import BlockingError, InvalidValueError, NotEnoughDataError
from alfbuf.experiments.clock import Clock
from alfbuf.experiments.configurables import configurable
from alfbuf.nest.structure import Nest
from alfbuf.replay import SamplesPerInsert, Selector, Transform
from alfbuf.replay.batch_info import BatchInfo
from alfbuf.replay.replay_buffer import ReplayBuffer

if TYPE_CHECKING:
    from alfbuf.distributed import RemoteActors

# The longest wait for a batch, after which the training loop looks for signals again.
_BATCH_WAIT_SECONDS = 0.25


class BufferArguments(TypedDict):
    """The arguments of `ReplayBuffer` that do not depend on where the buffer lives."""

    data_spec: Nest
    num_environments: int
    max_length: int
    max_bytes: int | None
    episodes: str
    selector: Selector | None
    transforms: Sequence[Transform]
    limiter: SamplesPerInsert | None


class WindowArguments(TypedDict, total=False):
    """The arguments with which ``get_batch`` draws windows. With none, it draws single steps."""

    batch_length: int
    burn_in: int
    boundary: str


@dataclasses.dataclass(frozen=True)
class Job:
    """What a learner asks an `Experience` to collect.

    Attributes:
        env_fn: makes one env. It can be pickled, and brings gin's bindings along.
        policy: the exploring policy. It shares the learner's weights, which may be on a device, so
            actors run a copy of it on the host.
        buffer_arguments: what to make the buffer with.
        root_dir: the run folder, for what is saved outside the ``state_dict``.
        clock: the learner's clock. The learner counts all of `Experience.get_batch` as "buffer",
            apart from what is timed as something else inside it.
        window: what to draw each batch with.
    """

    env_fn: EnvFactory
    policy: nn.Module
    buffer_arguments: BufferArguments
    root_dir: Path
    clock: Clock = dataclasses.field(default_factory=Clock)
    window: WindowArguments = dataclasses.field(default_factory=lambda: WindowArguments())


class Experience(Protocol):
    """A buffer and the actors that fill it. `OffPolicy` makes one as ``experience(job)``.

    It is also an `nn.Module`, whose ``state_dict`` is its part of the checkpoint. Three more
    members are optional:

    - ``env_seconds``: the time that actors in other processes have spent stepping.
    - ``buffer``: the one `ReplayBuffer`, which the running statistics of `Normalize` come from.
    - ``release()``: frees what had to outlast `close` for the sake of the last checkpoint.
    """

    @property
    def totals(self) -> Totals:
        """What the actors have done since `start`. It is also read before, and after `close`."""

    @property
    def fill(self) -> float:
        """The share of the buffer that is in use."""

    def start(self, seed: int, version: int) -> None:
        """Starts the actors, with the policy's current weights as `version`.

        Any checkpoint has been loaded by then.
        """

    def get_batch(self, batch_size: int) -> tuple[Nest, BatchInfo] | None:
        """Returns a batch on the host, or None soon if there is none, so signals get an answer."""

    def update_priority(self, info: BatchInfo, priorities: torch.Tensor) -> None:
        """Sets the priorities of a batch. It is called only if the selector takes priorities."""

    def publish(self) -> None:
        """Sends the policy's current weights to the actors, as the next version."""

    def frozen(self) -> contextlib.AbstractContextManager[object]:
        """Returns the context in which the ``state_dict`` is taken and written."""

    def close(self) -> None:
        """Ends the actors, if they were started."""


def try_get_batch(
    actors: "Actors | RemoteActors", batch_size: int, job: Job
) -> tuple[Nest, BatchInfo] | None:
    """Returns a batch, or None if none comes within a short wait.

    It first tries without waiting, so that a batch that was ready does not count as "waiting".
    """
    with contextlib.suppress(TimeoutError):
        return actors.get_batch(batch_size, **job.window, timeout=0)
    with job.clock.timing("waiting"), contextlib.suppress(TimeoutError):
        return actors.get_batch(batch_size, **job.window, timeout=_BATCH_WAIT_SECONDS)
    return None


class _SingleBufferExperience(nn.Module):
    """What the kinds of `Experience` that have one `ReplayBuffer` on this machine share."""

    def __init__(self, job: Job, is_shared: bool) -> None:
        super().__init__()
        self.buffer = ReplayBuffer(**job.buffer_arguments, allow_multiprocess=is_shared)
        self._job = job

    @property
    def fill(self) -> float:
        capacity = self.buffer.num_environments * self.buffer.internals.store.max_length
        return len(self.buffer) / capacity

    def update_priority(self, info: BatchInfo, priorities: torch.Tensor) -> None:
        self.buffer.update_priority(info.env_ids, info.positions, priorities)

    def frozen(self) -> contextlib.AbstractContextManager[object]:
        return self.buffer.frozen()


@configurable
class LocalExperience(_SingleBufferExperience):
    """A buffer in shared memory, which `Actors` in other processes of this machine fill.

    It is the default of ``OffPolicy.experience``. You bind its settings, and `OffPolicy` calls it.

    Args:
        job: the env, the policy and the buffer's arguments. `OffPolicy` passes it.
        num_actors: the number of actor processes, which share out the envs.
        max_restarts: how often each actor is started again after it dies or hangs.
        context: how the processes are started, such as ``"fork"`` or ``"spawn"``.
        hang_timeout: an actor is killed and restarted if one step of its envs takes more seconds
            than this. None waits for ever.
    """

    def __init__(
        self,
        job: Job,
        num_actors: int = 1,
        max_restarts: int = 3,
        context: str | None = None,
        hang_timeout: float | None = HANG_SECONDS,
    ) -> None:
        super().__init__(job, is_shared=True)
        self._num_actors = num_actors
        self._max_restarts = max_restarts
        self._context = context
        self._hang_timeout = hang_timeout
        self._actors: Actors | None = None

    @property
    def totals(self) -> Totals:
        """The env steps and episodes that the actors have made since `start`."""
        return self._actors.totals if self._actors else Totals()

    @property
    def env_seconds(self) -> float:
        """The time that the actors have spent on their envs and policies, added up."""
        return self._actors.env_seconds if self._actors else 0.0

    def start(self, seed: int, version: int) -> None:
        """Starts the actors from `seed`, with the policy's current weights as `version`."""
        self._actors = Actors(
            self._job.env_fn,
            self._job.policy,
            self.buffer,
            self._num_actors,
            seed=seed,
            version=version,
            max_restarts=self._max_restarts,
            context=self._context,
            hang_timeout=self._hang_timeout,
        )

    def get_batch(self, batch_size: int) -> tuple[Nest, BatchInfo] | None:
        """Returns `batch_size` samples and their info, or None if none come within a short wait."""
        assert self._actors
        return try_get_batch(self._actors, batch_size, self._job)

    def publish(self) -> None:
        """Sends the policy's current weights to the actors."""
        assert self._actors
        self._actors.publish()

    def close(self) -> None:
        """Ends the actors, if they were started. The buffer keeps its rows."""
        if self._actors:
            self._actors.close()


class SerialExperience(_SingleBufferExperience):
    """One actor in the learner's process, which takes a step whenever no batch can be drawn."""

    def __init__(self, job: Job) -> None:
        if job.buffer_arguments["limiter"] is None:
            raise InvalidValueError("train.single_process needs OffPolicy.limiter to set the pace")
        super().__init__(job, is_shared=False)
        self._actor: Actor | None = None
        self._version = 0

    @property
    def totals(self) -> Totals:
        return self._actor.totals if self._actor else Totals()

    def start(self, seed: int, version: int) -> None:
        env_ids = range(self.buffer.num_environments)
        self._actor = Actor(self._job.env_fn, policy_copy(self._job.policy), env_ids, seed)
        self._version = version

    def get_batch(self, batch_size: int) -> tuple[Nest, BatchInfo] | None:
        """Returns a batch if one can be drawn. Otherwise it steps each env once, and gives None."""
        assert self._actor
        window = self._job.window
        if self.buffer.can_sample(batch_size, **window):
            return self.buffer.get_batch(batch_size, **window)
        with self._job.clock.timing("envs"):
            step = self._actor.step(self._version)
        try:
            self.buffer.add_batch(**step)
        except BlockingError:
            # The limiter says that it is the learner's turn, but no window is long enough yet. A
            # draw that fails for that reason makes the limiter let one write pass.
            with contextlib.suppress(NotEnoughDataError, BlockingError):
                self.buffer.get_batch(batch_size, **window)
            self.buffer.add_batch(**step)
        return None

    def publish(self) -> None:
        assert self._actor
        self._actor.policy.load_state_dict(self._job.policy.state_dict())
        self._version += 1

    def close(self) -> None:
        if self._actor:
            self._actor.close()
