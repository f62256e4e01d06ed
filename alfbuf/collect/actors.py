"""Processes that run envs and a policy, and write their steps to a shared buffer."""

import contextlib
import logging
import time
import traceback
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, Self

import numpy as np
from gymnasium.vector.utils import CloudpickleWrapper
from torch import nn

from alfbuf.buffers.inputs import as_count
from alfbuf.collect.acting import Actor, EnvFactory, Totals, policy_copy
from alfbuf.collect.seeds import derive_seed, given_or_drawn, seed_process
from alfbuf.collect.weights import SharedWeights
from alfbuf.data.waiting import slices
from alfbuf.envs.processes import as_context
from alfbuf.envs.worker import GRACE_SECONDS, set_up_process
from alfbuf.errors import InvalidValueError, StateError, WaitTimeoutError, WorkerError
from alfbuf.ipc.memory import SharedMemory
from alfbuf.kernels.protocol import Array
from alfbuf.nest.structure import Nest
from alfbuf.replay.batch_info import BatchInfo
from alfbuf.replay.replay_buffer import ReplayBuffer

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
            `extras` is a dict of further fields of the buffer, or ``{}``.
        buffer: shared, with ``episodes="same_step"``. If it has an integer field ``version``,
            each step gets the version of the weights that chose its action.
        num_actors: the number of processes.
        seed: fixes each actor's envs and random draws. None follows ``torch.manual_seed``.
        version: the number of the first weights.
        max_restarts: how often each actor is started again after a death.
        context: multiprocessing's start method. None is the platform's.

    Attributes:
        failures: a description of each death so far, with its traceback or exit code.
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
    ) -> None:
        _check_arguments(buffer, num_actors, seed)
        self.failures: list[str] = []
        self._policy, self._buffer = policy, buffer
        self._max_restarts = as_count("max_restarts", max_restarts, 0)
        self._weights = SharedWeights(policy, version)
        self._recipe = CloudpickleWrapper((env_fn, policy_copy(policy)))  # type: ignore[arg-type]
        self._seed = given_or_drawn(seed)
        self._context: Any = as_context(context)
        shares = np.array_split(np.arange(buffer.num_environments), num_actors)
        self._env_ids = [share.tolist() for share in shares]
        self._board = _Board(num_actors)
        self._deaths = [0] * num_actors
        self._running: dict[int, tuple[BaseProcess, Connection]] = {}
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
        steps, episodes, return_sum = self._board.totals().sum(0).tolist()
        return Totals(int(steps), int(episodes), return_sum)

    @property
    def pids(self) -> list[int | None]:
        """Each actor's process id."""
        return [process.pid for process, _ in self._running.values()]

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
        """Logs each actor that has died, closes its open episodes, and starts it again.

        Raises:
            WorkerError: an actor died more than `max_restarts` times. All are then closed.
        """
        if not self._running:
            raise StateError("the actors are closed")
        for index, (process, reports) in self._running.items():
            if process.exitcode is None:
                continue
            failure = f"actor {index} (envs {self._env_ids[index]}) {_cause(process, reports)}"
            self.failures.append(failure)
            self._deaths[index] += 1
            if self._deaths[index] > self._max_restarts:
                self.close()
                raise WorkerError(f"after {self._max_restarts} restarts, {failure}")
            _logger.warning("restarting: %s", failure)
            self._buffer.end_episodes(self._env_ids[index])
            self._start(index)
            reports.close()

    def close(self) -> None:
        """Ends the actors and closes their open episodes. The buffer stays usable."""
        running, self._running = self._running, {}
        self._board.closing()[0] = 1
        deadline = time.monotonic() + GRACE_SECONDS
        for index, (process, reports) in running.items():
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
            process.join()
            reports.close()
            self._buffer.end_episodes(self._env_ids[index])

    def _start(self, index: int) -> None:
        reports, reporter = self._context.Pipe(duplex=False)
        seed = derive_seed(self._seed, index, self._deaths[index])
        shared = (self._buffer, self._weights, self._board, reporter)
        process = self._context.Process(
            target=_run,
            args=(self._recipe, index, self._env_ids[index], seed, *shared),
            name=f"alfbuf-actor-{index}",
            daemon=True,
        )
        with reporter:
            process.start()
        self._running[index] = process, reports


class _Board:
    """A flag that tells the actors to close, then one row of `Totals` for each."""

    def __init__(self, num_actors: int) -> None:
        self._memory = SharedMemory(8 + 8 * len(Totals._fields) * num_actors)

    def closing(self) -> Array:
        return self._memory.array[:1]

    def totals(self) -> Array:
        return self._memory.array[8:].view(np.float64).reshape(-1, len(Totals._fields))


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


def _cause(process: BaseProcess, reports: Connection) -> str:
    with contextlib.suppress(EOFError):
        if reports.poll():
            return f"raised:\n{reports.recv_bytes().decode(errors='replace')}"
    return f"exited with code {process.exitcode}"


def _run(
    recipe: Any,
    index: int,
    env_ids: list[int],
    seed: int,
    buffer: ReplayBuffer,
    weights: SharedWeights,
    board: _Board,
    reporter: Connection,
) -> None:
    set_up_process()
    seed_process(seed)
    env_fn, policy = recipe.fn
    closing, totals = board.closing(), board.totals()[index]
    earlier, is_tagged = totals.copy(), "version" in buffer.data_spec
    try:
        with contextlib.closing(Actor(env_fn, policy, env_ids, seed)) as actor:
            version, write = None, None
            while not closing[0]:
                if write is None:
                    version = weights.pull(policy, version)
                    write = actor.step(version if is_tagged else None)
                with contextlib.suppress(TimeoutError):
                    buffer.add_batch(**write, timeout=_POLL_SECONDS)
                    totals[:], write = earlier + actor.totals, None
    except Exception:
        report = traceback.format_exc().rstrip()[-_REPORT_CHARACTERS:]
        reporter.send_bytes(report.encode(errors="replace"))
