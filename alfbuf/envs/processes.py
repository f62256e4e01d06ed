"""The parent's side of the worker processes: starting them, requests, faults and shutdown."""

import collections
import dataclasses
import math
import multiprocessing
import multiprocessing.util
import os
import pickle
import socket
import time
from collections.abc import Iterable, Sequence
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn, TypeAlias

from alfbuf.envs import sending
from alfbuf.envs.channel import LIVENESS_CHECK_SECONDS, MAX_UNREAD, Channel
from alfbuf.envs.child_process import GRACE_SECONDS, as_context
from alfbuf.envs.errors import EnvsClosedError, EnvTimeoutError
from alfbuf.envs.worker import (
    IDLE,
    SPIN_SECONDS,
    WORKER_MEMORY_BYTES,
    FactoriesByIndex,
    Failure,
    WorkerResources,
    serve,
)
from alfbuf.errors import StateError, WorkerError
from alfbuf.system.forking import start_process
from alfbuf.system.memory import SharedMemory
from alfbuf.system.processes import usable_cores
from alfbuf.system.semaphore import SEMAPHORE_BYTES, Semaphore

# The index of a worker, and the pickled ``(command, *arguments)`` to send it.
Request: TypeAlias = tuple[int, bytes]

# The least timeout while the workers start. An interpreter takes seconds, however short a step is.
_START_SECONDS = 120.0
# How long a worker has between SIGTERM and SIGKILL.
_TERMINATE_SECONDS = 1.0
_JOIN_POLL_SECONDS = 0.002


@dataclasses.dataclass(slots=True)
class Reply:
    """The answer to one request. It is made with the request, and filled in when that is answered.

    Attributes:
        closes_on_error: whether an exception in the worker closes all workers, and is raised as
            soon as it arrives. Otherwise it is kept in `error`, for `WorkerProcesses.wait`.
        arrived: whether the worker has answered.
        results: what the worker's command returned.
        error: the worker's exception, if it raised one.
    """

    closes_on_error: bool
    arrived: bool = False
    results: Any = None
    error: WorkerError | None = None


@dataclasses.dataclass
class _WorkerProcess:
    """What the parent keeps about one worker.

    Attributes:
        current_runner: see `WorkerResources.current_runner`.
        awaited: the replies that have not arrived yet, oldest first.
        busy_since: when the worker could begin on the oldest of those, by `time.monotonic`.
    """

    process: BaseProcess
    channel: Channel
    current_runner: memoryview
    awaited: collections.deque[Reply] = dataclasses.field(default_factory=collections.deque)
    busy_since: float = 0.0


class WorkerProcesses:
    """Worker processes, each of which answers its requests in order.

    If a worker dies or hangs, the method that finds out closes all workers and raises.

    Args:
        env_fns_by_worker: for each worker, the functions that make its envs.
        context: a start method or a multiprocessing context, or None for the default.
        timeout: the seconds that a worker may take for one request, or None for no limit.

    Attributes:
        env_names: for each runner, what error messages call its envs.
        is_starting: while this is true, a request may take longer than `timeout`. The owner
            clears it once the envs are made.
    """

    def __init__(
        self,
        env_fns_by_worker: Sequence[FactoriesByIndex],
        context: str | BaseContext | None,
        timeout: float | None,
    ) -> None:
        self.env_names = {
            index: f"env_fns[{index}]" for env_fns in env_fns_by_worker for index in env_fns
        }
        self.is_starting = True
        self._timeout = timeout or math.inf
        self._workers: list[_WorkerProcess] = []
        self._any_reply_memory = SharedMemory(SEMAPHORE_BYTES)
        self._any_reply = Semaphore(self._any_reply_memory.array)
        self._next_health_check = 0.0
        self._owner_pid = os.getpid()
        # Unlike atexit's handlers, this runs before multiprocessing joins its children.
        self._finalizer = multiprocessing.util.Finalize(
            self, _shut_down, (self._workers,), exitpriority=1
        )
        context = as_context(context)
        # A process spins before it sleeps only if that takes no core from a busy worker.
        spare_cores = usable_cores() - len(env_fns_by_worker)
        self._spin_seconds = SPIN_SECONDS if spare_cores > 0 else 0.0
        try:
            for env_fns in env_fns_by_worker:
                self._start_worker(context, env_fns, may_spin=spare_cores >= 0)
        except BaseException:
            self.close()
            raise

    def require_open(self) -> None:
        """Raises after `close`, and in any process but the one that started the workers."""
        if self._finalizer.still_active():  # It is false after `close`, and in a forked child.
            return
        if os.getpid() != self._owner_pid:
            raise StateError("the envs can be used only in the process that made them")
        raise EnvsClosedError("the envs are closed")

    def close(self, grace_seconds: float = GRACE_SECONDS) -> None:
        """Ends the workers. They get `grace_seconds` to close their envs."""
        if os.getpid() == self._owner_pid:  # A forked child must not end its parent's workers.
            _shut_down(self._workers, grace_seconds)
        self._finalizer.cancel()

    def submit(self, requests: Iterable[Request], closes_on_error: bool = True) -> list[Reply]:
        """Sends the requests, and returns a `Reply` for each, to be filled in later."""
        self.require_open()
        replies = []
        now = time.monotonic()  # It is read again only after a call that may have blocked.
        try:
            for index, message in requests:
                worker = self._workers[index]
                while len(worker.awaited) >= MAX_UNREAD:
                    self.receive()
                    now = time.monotonic()
                if not worker.awaited:
                    worker.busy_since = now
                reply = Reply(closes_on_error)
                replies.append(reply)
                worker.awaited.append(reply)
                if not worker.channel.start_send(message):
                    self._finish_send(worker, message)
                    now = time.monotonic()
        except BaseException:  # After Ctrl-C too, half of a message may have been sent.
            self.close()
            raise
        return replies

    def broadcast(
        self, command: str, *arguments: object, closes_on_error: bool = True
    ) -> list[Reply]:
        """Waits until all earlier requests are answered, then sends every worker this one."""
        self.require_open()
        while any(worker.awaited for worker in self._workers):
            self.receive()
        # Each worker gets its own pickle, since a pickled file descriptor can be opened only once.
        requests = [
            (index, sending.dumps((command, *arguments))) for index in range(len(self._workers))
        ]
        return self.submit(requests, closes_on_error)

    def wait_for_arrival(self, replies: Sequence[Reply], seconds: float) -> bool:
        """Returns whether all of `replies` arrive within `seconds`. Late ones may still arrive."""
        deadline = time.monotonic() + seconds
        self.receive(seconds=0)
        while not all(reply.arrived for reply in replies):
            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0:
                return False
            self.receive(seconds=min(seconds_left, LIVENESS_CHECK_SECONDS))
        return True

    def wait(self, replies: Sequence[Reply]) -> list[list[Any]]:
        """Waits for `replies`, and returns the results of each, or raises the first error."""
        for reply in replies:
            while not reply.arrived:
                self.receive()
            if reply.error is not None:
                raise reply.error
        return [reply.results for reply in replies]

    def receive(self, seconds: float = LIVENESS_CHECK_SECONDS) -> bool:
        """Waits up to `seconds` for any reply, and then fills in all those that have come.

        Returns:
            Whether any reply had come.
        """
        self.require_open()
        if seconds:
            self._any_reply.wait(self._spin_seconds, seconds)  # Ctrl-C here closes nothing.
        # The semaphore is emptied before the replies are read, so no later one is slept through.
        while self._any_reply.take():
            pass
        any_came = False
        now = time.monotonic()
        try:
            for worker in self._workers:
                while worker.awaited and worker.channel.unread.take():
                    self._read_reply(worker)
                    any_came = True
            if now > self._next_health_check:
                self._check_health(now)
        except BaseException:
            self.close()
            raise
        return any_came

    def _start_worker(
        self, context: BaseContext, env_fns: FactoriesByIndex, *, may_spin: bool
    ) -> None:
        parents_socket, workers_socket = socket.socketpair()
        memory = SharedMemory(WORKER_MEMORY_BYTES)
        resources = WorkerResources(workers_socket, memory, self._any_reply_memory)
        current_runner = resources.current_runner()
        current_runner[0] = IDLE
        with workers_socket:
            process = start_process(
                context,
                serve,
                (resources, sending.ProcessArgument(env_fns), may_spin),
                name="alfbuf-env",
                daemon=False,  # so that an env can start processes of its own
            )
        channel = Channel(
            parents_socket,
            memory,
            is_parent=True,
            timeout=self._timeout,
            is_peer_alive=process.is_alive,
        )
        self._workers.append(_WorkerProcess(process, channel, current_runner))

    def _finish_send(self, worker: _WorkerProcess, message: bytes) -> None:
        try:
            worker.channel.finish_send(message)
        except (TimeoutError, ConnectionError) as error:
            self._raise_for_broken_message(worker, error)

    def _read_reply(self, worker: _WorkerProcess) -> None:
        """Receives the worker's next message, and fills in its oldest awaited reply."""
        try:
            message = worker.channel.receive()
        except (TimeoutError, ConnectionError) as error:
            self._raise_for_broken_message(worker, error)
        answer = pickle.loads(message) if message else []
        reply = worker.awaited.popleft()
        worker.busy_since = time.monotonic()
        if type(answer) is Failure:
            where = self._describe(worker, answer.runner)
            reply.error = WorkerError(f"{where} raised an exception:\n\n{answer.traceback}")
            if reply.closes_on_error:
                raise reply.error
        else:
            reply.results = answer
        reply.arrived = True

    def _check_health(self, now: float) -> None:
        """Raises if a worker has exited, or has taken too long over a request.

        `now` must be from before the replies were read. Otherwise a pause of this process could
        pass for a worker's hang.
        """
        self._next_health_check = now + LIVENESS_CHECK_SECONDS
        limit = max(self._timeout, _START_SECONDS) if self.is_starting else self._timeout
        for worker in self._workers:
            if worker.process.exitcode is not None:
                self._raise_for_exit(worker)
            if worker.awaited and now - worker.busy_since > limit:
                self._kill_and_raise_for_hang(worker, limit)

    def _raise_for_broken_message(self, worker: _WorkerProcess, error: OSError) -> NoReturn:
        if isinstance(error, TimeoutError):
            self._kill_and_raise_for_hang(worker, self._timeout)
        self._raise_for_exit(worker)

    def _raise_for_exit(self, worker: _WorkerProcess) -> NoReturn:
        _join([worker], GRACE_SECONDS)
        where = self._describe(worker, worker.current_runner[0])
        raise WorkerError(f"{where}: the process ended with exit code {worker.process.exitcode}")

    def _kill_and_raise_for_hang(self, worker: _WorkerProcess, limit: float) -> NoReturn:
        where = self._describe(worker, worker.current_runner[0])
        worker.process.terminate()
        _join([worker], _TERMINATE_SECONDS)
        worker.process.kill()
        raise EnvTimeoutError(f"{where}: no answer within {limit:g} s (timeout)")

    def _describe(self, worker: _WorkerProcess, runner: int) -> str:
        """Returns words such as "env 3 in worker 1", or just "worker 1" if `runner` is `IDLE`."""
        worker_name = f"worker {self._workers.index(worker)}"
        if runner == IDLE:
            return worker_name
        return f"{self.env_names[runner]} in {worker_name}"


def _shut_down(workers: list[_WorkerProcess], grace_seconds: float = GRACE_SECONDS) -> None:
    """Lets the workers close their envs, then interrupts those that are stuck, then kills them."""
    for worker in workers:
        worker.channel.hang_up()
    _join(workers, grace_seconds)
    for worker in workers:
        worker.process.terminate()
    _join(workers, _TERMINATE_SECONDS)
    for worker in workers:
        worker.process.kill()
    _join(workers, GRACE_SECONDS)
    workers.clear()


def _join(workers: list[_WorkerProcess], seconds: float) -> None:
    """Waits up to `seconds` for the workers to exit.

    It polls, since `Process.join` waits on a pipe that a worker's own children inherit.
    """
    deadline = time.monotonic() + seconds
    while any(worker.process.is_alive() for worker in workers) and time.monotonic() < deadline:
        time.sleep(_JOIN_POLL_SECONDS)
