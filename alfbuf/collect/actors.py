"""Processes that run envs and a policy, and write their steps to a shared buffer."""

import contextlib
import logging
import os
import signal
import time
import traceback
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, Self

import numpy as np
from torch import nn

from alfbuf.collect.acting import Actor, EnvFactory, Totals, policy_copy
from alfbuf.collect.hangs import HANG_SECONDS, Heartbeat, Watchdog, as_hang_timeout
from alfbuf.collect.weights import SharedWeights
from alfbuf.envs.processes import as_context
from alfbuf.envs.seeds import derive_seed, given_or_drawn, seed_of_this_rank, seed_process
from alfbuf.envs.sending import Parcel
from alfbuf.envs.worker import GRACE_SECONDS, set_up_process
from alfbuf.errors import InvalidValueError, StateError, WaitTimeoutError, WorkerError
from alfbuf.feeding.waiting import slices
from alfbuf.nest.structure import Nest
from alfbuf.replay.batch_info import BatchInfo
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.store.inputs import as_count
from alfbuf.system.forking import start_process
from alfbuf.system.memory import Array, SharedMemory

_POLL_SECONDS = 0.25
_REPORT_CHARACTERS = 8000  # fits in a pipe, so that a failing actor never waits to send it

_logger = logging.getLogger("alfbuf")


class Actors:
    """Processes that each run some envs and a CPU copy of a policy, and fill a shared buffer.

    The buffer's envs are divided evenly among the actors. They start at once and run until
    `close`, or the death of this process. Only the buffer's limiter slows them.

    Args:
        env_fn: makes one gymnasium env.
        policy: ``policy(observation, is_first, env_ids) -> (action, extras)``, on batches.
            `extras` is a dict of further fields of the buffer, or ``{}``. The env gets the action
            clipped to the bounds of its space, and the buffer gets it as it was chosen.
        buffer: shared, with ``episodes="same_step"``. If it has an integer field ``version``,
            each step gets the version of the weights that chose its action.
        num_actors: the number of processes.
        seed: fixes each actor's envs and random draws. None follows ``torch.manual_seed``.
            Each rank of torch.distributed derives its own.
        version: the number of the first weights.
        max_restarts: how often each actor is started again after a death or a hang.
        context: multiprocessing's start method. None is the platform's.
        hang_timeout: an actor is killed and restarted when one step of its envs, with the policy
            and any resets, takes more seconds than this, or when it is stopped for that long.
            Waiting for the buffer does not count. Starting may take 10 minutes more. With None,
            no actor is killed.

    Attributes:
        failures: a description of each death or hang so far, with its traceback or exit code.
    """

    def __init__(
        self,
        env_fn: EnvFactory,
        policy: nn.Module,
        buffer: ReplayBuffer,
        num_actors: int = 1,
        *,
        seed: int | None = None,
        version: int = 0,
        max_restarts: int = 3,
        context: str | None = None,
        hang_timeout: float | None = HANG_SECONDS,
    ) -> None:
        _check_arguments(buffer, num_actors, seed)
        self.failures: list[str] = []
        self._policy = policy
        self._buffer = buffer
        self._max_restarts = as_count("max_restarts", max_restarts, 0)
        self._hang_timeout = as_hang_timeout(hang_timeout)
        self._owner = os.getpid()
        self._weights = SharedWeights(policy, version)
        self._env_fn = env_fn
        self._actors_policy = policy_copy(policy)
        self._seed = seed_of_this_rank(given_or_drawn(seed))
        self._context: Any = as_context(context)
        shares = np.array_split(np.arange(buffer.num_environments, dtype=np.int64), num_actors)
        self._env_ids = [share.tolist() for share in shares]
        self._board = _Board(num_actors)
        self._deaths = [0] * num_actors
        self._running: dict[int, _Child] = {}
        try:
            for index in range(num_actors):
                self._start(index)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def totals(self) -> Totals:
        """``steps``, ``episodes`` and ``return_sum``, over all actors since the start."""
        steps, episodes, return_sum, _ = self._board.totals().sum(0).tolist()
        return Totals(int(steps), int(episodes), return_sum)

    @property
    def env_seconds(self) -> float:
        """The time that the actors have spent in their policies and envs, added up."""
        return float(self._board.totals()[:, -1].sum())

    @property
    def pids(self) -> list[int | None]:
        """Each actor's process id."""
        return [child.process.pid for child in self._running.values()]

    def publish(self) -> int:
        """Calls `check`, then sends the policy's current weights. Returns their version.

        Each actor takes them before it next chooses an action.
        """
        self.check()
        return self._weights.publish(self._policy)

    def get_batch(
        self, *arguments: Any, timeout: float | None = None, **options: Any
    ) -> tuple[Nest, BatchInfo]:
        """The buffer's ``get_batch``. It waits for data, and calls `check` while it does."""
        for seconds in slices(timeout, _POLL_SECONDS):
            self.check()
            with contextlib.suppress(TimeoutError):
                return self._buffer.get_batch(*arguments, timeout=seconds, **options)
        raise WaitTimeoutError(f"the actors gave no batch in {timeout} s")

    def check(self) -> None:
        """Logs each actor that has died or hung, closes its open episodes, and starts it again.

        Raises:
            WorkerError: an actor died more than `max_restarts` times. All are then closed.
        """
        if os.getpid() != self._owner:
            raise StateError("the actors can be used only in the process that started them")
        if not self._running:
            raise StateError("the actors are closed")
        for index, child in self._running.items():
            if child.process.exitcode is None:
                continue
            failure = f"actor {index} (envs {self._env_ids[index]}) {_cause(child)}"
            self.failures.append(failure)
            self._deaths[index] += 1
            if self._deaths[index] > self._max_restarts:
                self.close()
                raise WorkerError(f"after {self._max_restarts} restarts, {failure}")
            _logger.warning("restarting: %s", failure)
            self._buffer.end_episodes(self._env_ids[index])
            self._start(index)
            child.reports.close()

    def close(self) -> None:
        """Ends the actors and closes their open episodes. The buffer stays usable."""
        if os.getpid() != self._owner:  # a forked child must not end its parent's actors
            return
        running, self._running = self._running, {}
        self._board.closing()[0] = 1
        deadline = time.monotonic() + GRACE_SECONDS
        for child in running.values():
            child.process.join(max(deadline - time.monotonic(), 0))
            child.process.kill()
            child.process.join()
            child.reports.close()
        for index in running:  # only now, since a stopped actor may have held the buffer's lock
            self._buffer.end_episodes(self._env_ids[index])

    def _start(self, index: int) -> None:
        reports, reporter = self._context.Pipe(duplex=False)
        job = _Job(
            env_fn=self._env_fn,
            policy=self._actors_policy,
            number=index,
            env_ids=self._env_ids[index],
            seed=derive_seed(self._seed, index, self._deaths[index]),
            buffer=self._buffer,
            weights=self._weights,
            board=self._board,
            heartbeat=Heartbeat(self._hang_timeout),
            reporter=reporter,
        )
        with reporter:
            process = start_process(
                self._context, _run, (Parcel(job),), name=f"alfbuf-actor-{index}", daemon=True
            )
        self._running[index] = _Child(process, reports, Watchdog(process, job.heartbeat))


class _Board:
    """Shared memory with a flag that tells the actors to close, and each one's `Totals`."""

    _WORDS = len(Totals._fields) + 1  # the last is the actor's seconds

    def __init__(self, num_actors: int) -> None:
        self._memory = SharedMemory(8 + 8 * self._WORDS * num_actors)

    def closing(self) -> Array:
        return self._memory.array[:1]

    def totals(self) -> Array:
        return self._memory.array[8:].view(np.float64).reshape(-1, self._WORDS)


class _Job(NamedTuple):
    """All that an actor's process is given."""

    env_fn: EnvFactory
    policy: nn.Module
    number: int
    env_ids: list[int]
    seed: int
    buffer: ReplayBuffer
    weights: SharedWeights
    board: _Board
    heartbeat: Heartbeat
    reporter: Connection


class _Child(NamedTuple):
    """The learner's end of one actor. `reports` brings its traceback if it raises."""

    process: BaseProcess
    reports: Connection
    watchdog: Watchdog


def _check_arguments(buffer: ReplayBuffer, num_actors: int, seed: int | None) -> None:
    if not (isinstance(buffer, ReplayBuffer) and buffer.is_shared):
        raise InvalidValueError("Actors need a ReplayBuffer with allow_multiprocess=True")
    if buffer.episodes is None or buffer.episodes.layout != "same_step":
        raise InvalidValueError('Actors need a buffer with episodes="same_step"')
    if as_count("num_actors", num_actors) > buffer.num_environments:
        limit = f"the buffer's {buffer.num_environments} envs"
        raise InvalidValueError(f"num_actors must be from 1 to {limit}, got {num_actors}")
    if seed is not None:
        as_count("seed", seed, 0, 2**64)


def _cause(child: _Child) -> str:
    with contextlib.suppress(EOFError):
        if child.reports.poll():
            return f"raised:\n{child.reports.recv_bytes().decode(errors='replace')}"
    if child.watchdog.verdict and child.process.exitcode == -signal.SIGKILL:
        return child.watchdog.verdict
    return f"exited with code {child.process.exitcode}"


def _run(parcel: Parcel[_Job]) -> None:
    job = parcel.content
    set_up_process()
    seed_process(job.seed)
    # The envs are closed after the report is sent, since a broken env may hang in `close`.
    with contextlib.ExitStack() as closing:
        try:
            actor = Actor(job.env_fn, job.policy, job.env_ids, job.seed)
            closing.callback(actor.close)
            _collect(actor, job)
        except Exception:
            report = traceback.format_exc().rstrip()[-_REPORT_CHARACTERS:]
            job.reporter.send_bytes(report.encode(errors="replace"))


def _collect(actor: Actor, job: _Job) -> None:
    """Steps and writes until the learner sets the closing flag."""
    closing = job.board.closing()
    totals = job.board.totals()[job.number]
    before_restart = totals.copy()
    is_tagged = "version" in job.buffer.data_spec
    heartbeat = job.heartbeat
    version = None
    write = None
    heartbeat.start()
    while not closing[0]:
        if write is None:
            version = job.weights.pull(actor.policy, version)
            heartbeat.begin_step()
            write = actor.step(version if is_tagged else None)
            heartbeat.end_step()
        with contextlib.suppress(TimeoutError):
            job.buffer.add_batch(**write, timeout=_POLL_SECONDS)
            totals[:], write = np.add(before_restart, (*actor.totals, actor.seconds)), None
