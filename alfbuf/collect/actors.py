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
import torch
from torch import nn

from alfbuf.collect.acting import Actor, EnvFactory, Totals, policy_copy, require_env_fn_and_policy
from alfbuf.collect.hangs import HANG_SECONDS, Heartbeat, Watchdog, as_hang_timeout
from alfbuf.collect.waiting import short_timeouts
from alfbuf.collect.weights import SharedWeights
from alfbuf.envs.arrays import SharedArrays
from alfbuf.envs.child_process import GRACE_SECONDS, as_context, set_up_child_process
from alfbuf.envs.seeds import derive_seed, given_or_random_seed, seed_of_this_rank, seed_process
from alfbuf.envs.sending import ProcessArgument
from alfbuf.errors import InvalidValueError, StateError, WaitTimeoutError, WorkerError
from alfbuf.nest.structure import Nest
from alfbuf.replay.batch_info import BatchInfo
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_count
from alfbuf.system.forking import start_process

# A wait for the buffer is interrupted this often: by the learner to check on the actors, and by an
# actor to see whether it should close.
_POLL_SECONDS = 0.25
# A traceback of this length fits in a pipe, so a failing actor never waits to send it.
_MAX_TRACEBACK_CHARACTERS = 8000

_logger = logging.getLogger("alfbuf")


class Actors:
    """Processes that each run some envs and a CPU copy of a policy, and fill a shared buffer.

    The buffer's envs are divided evenly among the actors. They start at once and run until
    `close`, or the death of this process. Only the buffer's limiter slows them.

    Args:
        env_fn: a function that makes one gymnasium env.
        policy: an ``nn.Module``, since the actors get its weights through its ``state_dict``. It is
            called as ``policy(observation, is_first, env_ids) -> (action, extras)``, on batches.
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

    Raises:
        InvalidValueError: if `env_fn` is no function or `policy` no module, if the buffer is
            private or has another layout, if it has fewer envs than `num_actors`, or if a number is
            out of range.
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
        require_env_fn_and_policy(env_fn, policy)
        _check_arguments(buffer, num_actors, seed)
        self.failures: list[str] = []
        self._policy = policy
        self._buffer = buffer
        self._max_restarts = as_count("max_restarts", max_restarts, 0)
        self._hang_timeout = as_hang_timeout(hang_timeout)
        self._owner_pid = os.getpid()
        self._weights = SharedWeights(policy, version)
        self._env_fn = env_fn
        self._policy_for_actors = policy_copy(policy)
        self._seed = seed_of_this_rank(given_or_random_seed(seed))
        self._context = as_context(context)
        shares = np.array_split(np.arange(buffer.num_environments, dtype=np.int64), num_actors)
        self._env_ids_by_actor = [share.tolist() for share in shares]
        self._status = _new_status(num_actors)
        self._num_failures = [0] * num_actors
        self._actors: dict[int, _ActorProcess] = {}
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
        """The ``steps``, ``episodes`` and ``return_sum`` that all actors have written so far."""
        steps, episodes, return_sum = self._status.arrays["totals"].sum(0).tolist()
        return Totals(int(steps), int(episodes), return_sum)

    @property
    def env_seconds(self) -> float:
        """The time that the actors have spent in their policies and envs, added up."""
        return float(self._status.arrays["env_seconds"].sum())

    @property
    def pids(self) -> list[int | None]:
        """Each actor's process id."""
        return [actor.process.pid for actor in self._actors.values()]

    def publish(self) -> int:
        """Calls `check`, and then sends the policy's current weights to the actors.

        Each actor takes them before it next chooses an action.

        Returns:
            The version of these weights, which is one more than the last.
        """
        self.check()
        return self._weights.publish(self._policy)

    def get_batch(
        self, *arguments: Any, timeout: float | None = None, **options: Any
    ) -> tuple[Nest, BatchInfo]:
        """Draws a batch from the buffer. It waits for data, and calls `check` while it does.

        Args:
            *arguments: passed to the buffer's ``get_batch``.
            timeout: the most seconds to wait. With None, it waits as long as it takes.
            **options: passed to the buffer's ``get_batch``.

        Returns:
            The batch and its info, as the buffer gives them.

        Raises:
            WaitTimeoutError: if no batch could be drawn in `timeout` seconds.
            WorkerError: as in `check`.
        """
        for seconds in short_timeouts(timeout, _POLL_SECONDS):
            self.check()
            with contextlib.suppress(TimeoutError):
                return self._buffer.get_batch(*arguments, timeout=seconds, **options)
        raise WaitTimeoutError(f"the actors gave no batch in {timeout} s")

    def check(self) -> None:
        """Logs each actor that has died or hung, closes its open episodes, and starts it again.

        Raises:
            WorkerError: if an actor died more than `max_restarts` times. All are then closed.
            StateError: after `close`, or in another process than the one that started the actors.
        """
        if os.getpid() != self._owner_pid:
            raise StateError("the actors can be used only in the process that started them")
        if not self._actors:
            raise StateError("the actors are closed")
        for index, actor in self._actors.items():
            if actor.process.exitcode is not None:
                self._restart(index)

    def close(self) -> None:
        """Ends the actors and closes their open episodes. The buffer stays usable."""
        if os.getpid() != self._owner_pid:  # A forked child must not end its parent's actors.
            return
        actors = self._actors
        self._actors = {}
        self._status.arrays["is_closing"][0] = True
        deadline = time.monotonic() + GRACE_SECONDS
        for actor in actors.values():
            actor.process.join(max(deadline - time.monotonic(), 0))
            actor.process.kill()
            actor.process.join()
            actor.traceback_reader.close()
        # This waits until all are dead, since a stopped actor may be holding the buffer's lock.
        for index in actors:
            self._buffer.end_episodes(self._env_ids_by_actor[index])

    def _start(self, index: int) -> None:
        traceback_reader, traceback_writer = self._context.Pipe(duplex=False)
        job = _ActorJob(
            env_fn=self._env_fn,
            policy=self._policy_for_actors,
            actor_index=index,
            env_ids=self._env_ids_by_actor[index],
            seed=derive_seed(self._seed, index, self._num_failures[index]),
            buffer=self._buffer,
            weights=self._weights,
            status=self._status,
            heartbeat=Heartbeat(self._hang_timeout),
            traceback_writer=traceback_writer,
        )
        with traceback_writer:
            process = start_process(
                self._context,
                _run_actor,
                (ProcessArgument(job),),
                name=f"alfbuf-actor-{index}",
                daemon=True,
            )
        watchdog = Watchdog(process, job.heartbeat)
        self._actors[index] = _ActorProcess(process, traceback_reader, watchdog)

    def _restart(self, index: int) -> None:
        """Replaces an actor whose process has ended, or raises if it has no restarts left."""
        dead = self._actors[index]
        env_ids = self._env_ids_by_actor[index]
        failure = f"actor {index} (envs {env_ids}) {_describe_exit(dead)}"
        self.failures.append(failure)
        self._num_failures[index] += 1
        if self._num_failures[index] > self._max_restarts:
            self.close()
            raise WorkerError(f"after {self._max_restarts} restarts, {failure}")
        _logger.warning("restarting: %s", failure)
        self._buffer.end_episodes(env_ids)
        self._start(index)
        dead.traceback_reader.close()


class _ActorJob(NamedTuple):
    """Everything that an actor's process is given."""

    env_fn: EnvFactory
    policy: nn.Module
    actor_index: int
    env_ids: list[int]
    seed: int
    buffer: ReplayBuffer
    weights: SharedWeights
    status: SharedArrays
    heartbeat: Heartbeat
    traceback_writer: Connection


class _ActorProcess(NamedTuple):
    """What the learner keeps about one actor. If the actor raises, it sends its traceback."""

    process: BaseProcess
    traceback_reader: Connection
    watchdog: Watchdog


def _new_status(num_actors: int) -> SharedArrays:
    """Returns the arrays through which the learner stops the actors, and they report progress."""
    return SharedArrays(
        {
            "is_closing": TensorSpec((1,), torch.bool),
            "totals": TensorSpec((num_actors, len(Totals._fields)), torch.float64),
            "env_seconds": TensorSpec((num_actors,), torch.float64),
        }
    )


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


def _describe_exit(actor: _ActorProcess) -> str:
    """Says why an actor's process ended: by an exception, by the watchdog, or with which code."""
    with contextlib.suppress(EOFError):
        if actor.traceback_reader.poll():
            return f"raised:\n{actor.traceback_reader.recv_bytes().decode(errors='replace')}"
    if actor.watchdog.kill_reason and actor.process.exitcode == -signal.SIGKILL:
        return actor.watchdog.kill_reason
    return f"exited with code {actor.process.exitcode}"


def _run_actor(argument: ProcessArgument[_ActorJob]) -> None:
    """Makes the envs and fills the buffer. This is the main function of an actor's process."""
    job = argument.value
    set_up_child_process()
    seed_process(job.seed)
    # The envs are closed after the traceback is sent, since a broken env may hang in `close`.
    with contextlib.ExitStack() as on_exit:
        try:
            actor = Actor(job.env_fn, job.policy, job.env_ids, job.seed)
            on_exit.callback(actor.close)
            _fill_buffer(actor, job)
        except Exception:
            text = traceback.format_exc().rstrip()[-_MAX_TRACEBACK_CHARACTERS:]
            job.traceback_writer.send_bytes(text.encode(errors="replace"))


def _fill_buffer(actor: Actor, job: _ActorJob) -> None:
    """Steps the envs and adds their steps to the buffer, until the learner sets ``is_closing``."""
    is_closing = job.status.arrays["is_closing"]
    totals = job.status.arrays["totals"]
    env_seconds = job.status.arrays["env_seconds"]
    # After a restart, the counts go on from those of the actor that this one replaces.
    earlier_totals = totals[job.actor_index].copy()
    earlier_seconds = float(env_seconds[job.actor_index])
    stores_version = "version" in job.buffer.data_spec
    version = None
    unwritten_step = None
    job.heartbeat.start()
    while not is_closing[0]:
        if unwritten_step is None:
            version = job.weights.pull(actor.policy, version)
            job.heartbeat.begin_step()
            unwritten_step = actor.step(version if stores_version else None)
            job.heartbeat.end_step()
        try:
            job.buffer.add_batch(**unwritten_step, timeout=_POLL_SECONDS)
        except TimeoutError:  # The limiter is holding the write back, so it is tried again.
            continue
        unwritten_step = None
        totals[job.actor_index] = np.add(earlier_totals, actor.totals)
        env_seconds[job.actor_index] = earlier_seconds + actor.seconds
