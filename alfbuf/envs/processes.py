"""The parent's side of the workers: requests, replies, faults and the end."""

import collections
import dataclasses
import math
import multiprocessing
import multiprocessing.util
import os
import pickle
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.context import BaseContext
from typing import Any, NoReturn

from alfbuf.envs.channel import CHANNEL_BYTES, CHECK_SECONDS, MAX_UNREAD, Channel
from alfbuf.envs.errors import EnvsClosedError, EnvTimeoutError
from alfbuf.envs.sending import Parcel
from alfbuf.envs.worker import GRACE_SECONDS, IDLE, SPIN_SECONDS, Link, serve
from alfbuf.errors import InvalidValueError, StateError, WorkerError
from alfbuf.system.forking import start_process
from alfbuf.system.memory import SharedMemory
from alfbuf.system.processes import usable_cores
from alfbuf.system.semaphore import SEMAPHORE_BYTES, Semaphore

# Starting an interpreter takes seconds, however short a step is.
_START_SECONDS = 120.0


@dataclasses.dataclass(slots=True)
class Reply:
    """Filled in when the worker answers.

    If the request raised an exception, the pool closes if `is_vital`. Otherwise `value` is a
    `WorkerError`, which `Processes.wait` raises.
    """

    is_vital: bool
    arrived: bool = False
    value: Any = None


@dataclasses.dataclass
class _Worker:
    process: Any
    channel: Channel
    busy_with: memoryview
    awaited: collections.deque[Reply] = dataclasses.field(default_factory=collections.deque)
    busy_since: float = 0.0


class Processes:
    """Worker processes, each of which answers its requests in order.

    Args:
        env_fns: for each worker, its factories by their index among all.

    Attributes:
        names: how errors name the member that each factory made.
    """

    def __init__(
        self,
        env_fns: Sequence[dict[int, Callable[[], Any]]],
        context: str | BaseContext | None,
        timeout: float | None,
    ) -> None:
        self.names = {index: f"env_fns[{index}]" for own in env_fns for index in own}
        self.timeout = timeout or math.inf
        self.is_starting = True
        self._workers: list[_Worker] = []
        self._bell_memory = SharedMemory(SEMAPHORE_BYTES)
        self._bell = Semaphore(self._bell_memory.array)
        self._next_check = 0.0
        self._owner = os.getpid()
        # Unlike atexit's handlers, this runs before multiprocessing joins its children.
        self._finalize = multiprocessing.util.Finalize(self, _end, (self._workers,), exitpriority=1)
        context = as_context(context)
        # A process polls before it sleeps only where that takes no core from a busy worker.
        spare_cores = usable_cores() - len(env_fns)
        self._spin = SPIN_SECONDS if spare_cores > 0 else 0.0
        try:
            for own in env_fns:
                self._start(context, own, may_spin=spare_cores >= 0)
        except BaseException:
            self.close()
            raise

    def require_open(self) -> None:
        if self._finalize.still_active():  # false after `close`, and in a forked child
            return
        if os.getpid() != self._owner:
            raise StateError("the envs can be used only in the process that made them")
        raise EnvsClosedError("the envs are closed")

    def close(self, grace: float = GRACE_SECONDS) -> None:
        if os.getpid() == self._owner:  # a forked child's hang-up would end its parent's workers
            _end(self._workers, grace)
        self._finalize.cancel()

    def submit(self, requests: Iterable[tuple[int, bytes]], is_vital: bool = True) -> list[Reply]:
        """Sends each ``(worker, pickled request)``."""
        self.require_open()
        replies = []
        now = time.monotonic()
        try:
            for index, request in requests:
                worker = self._workers[index]
                while len(worker.awaited) >= MAX_UNREAD:
                    self.receive()
                    now = time.monotonic()
                if not worker.awaited:
                    worker.busy_since = now
                reply = Reply(is_vital)
                replies.append(reply)
                worker.awaited.append(reply)
                if not worker.channel.announce(request):
                    self._finish_sending(worker, request)
                    now = time.monotonic()
        except BaseException:  # Ctrl-C too: half a message may have gone
            self.close()
            raise
        return replies

    def broadcast(self, dumps: Any, *request: Any, is_vital: bool = True) -> list[Reply]:
        """Sends one request to every worker, once all have answered those before it.

        `dumps` runs once for each worker, since a pickled file descriptor can be opened only once.
        """
        self.drain()
        messages = [(index, bytes(dumps(request))) for index in range(len(self._workers))]
        return self.submit(messages, is_vital)

    def arrive_within(self, replies: Sequence[Reply], seconds: float) -> bool:
        """Whether all of `replies` come in that time. If they do not, they may still come later."""
        deadline = time.monotonic() + seconds
        self.receive(seconds=0)
        while not all(reply.arrived for reply in replies):
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            self.receive(seconds=min(left, CHECK_SECONDS))
        return True

    def wait(self, replies: Sequence[Reply]) -> list[Any]:
        for reply in replies:
            while not reply.arrived:
                self.receive()
            if isinstance(reply.value, WorkerError):
                raise reply.value
        return [reply.value for reply in replies]

    def drain(self) -> None:
        self.require_open()
        while any(worker.awaited for worker in self._workers):
            self.receive()

    def receive(self, seconds: float = CHECK_SECONDS) -> bool:
        """Takes in the replies that have come. Returns whether there were any.

        It first waits for a reply, but not for longer than `seconds`.
        """
        self.require_open()
        if seconds:
            self._bell.wait(self._spin, seconds)  # Ctrl-C here leaves the pool usable
        # The bell is cleared before the replies are read, so no later reply is slept through.
        while self._bell.take():
            pass
        any_came = False
        now = time.monotonic()
        try:
            for worker in self._workers:
                while worker.awaited and worker.channel.unread.take():
                    self._read(worker)
                    any_came = True
            if now > self._next_check:
                self._check_health(now)
        except BaseException:
            self.close()
            raise
        return any_came

    def _start(
        self, context: Any, env_fns: dict[int, Callable[[], Any]], *, may_spin: bool
    ) -> None:
        own_end, workers_end = socket.socketpair()
        link = Link(workers_end, SharedMemory(CHANNEL_BYTES + 8), self._bell_memory)
        busy_with = link.busy_with()
        busy_with[0] = IDLE
        with workers_end:
            process = start_process(
                context,
                serve,
                (link, Parcel(env_fns), may_spin),
                name="alfbuf-env",
                daemon=False,  # so that an env can start processes of its own
            )
        channel = Channel(
            own_end,
            link.memory,
            is_parent=True,
            timeout=self.timeout,
            is_peer_alive=process.is_alive,
        )
        self._workers.append(_Worker(process, channel, busy_with))

    def _finish_sending(self, worker: _Worker, request: bytes) -> None:
        try:
            worker.channel.finish(request)
        except (TimeoutError, ConnectionError) as error:
            self._report_broken_message(worker, error)

    def _read(self, worker: _Worker) -> None:
        try:
            message = worker.channel.receive()
        except (TimeoutError, ConnectionError) as error:
            self._report_broken_message(worker, error)
        succeeded, value = pickle.loads(message) if message else (True, [])
        reply, worker.busy_since = worker.awaited.popleft(), time.monotonic()
        if not succeeded:
            index, trace = value
            value = WorkerError(f"{self._culprit(worker, index)} raised an exception:\n\n{trace}")
            if reply.is_vital:
                raise value
        reply.value = value
        reply.arrived = True

    def _check_health(self, now: float) -> None:
        """`now` is from before the replies were read, so a pause of the parent is no hang."""
        self._next_check = now + CHECK_SECONDS
        limit = max(self.timeout, _START_SECONDS) if self.is_starting else self.timeout
        for worker in self._workers:
            if worker.process.exitcode is not None:
                self._report_exit(worker)
            if worker.awaited and now - worker.busy_since > limit:
                self._report_hang(worker, limit)

    def _report_broken_message(self, worker: _Worker, error: OSError) -> NoReturn:
        if isinstance(error, TimeoutError):
            self._report_hang(worker, self.timeout)
        self._report_exit(worker)

    def _report_exit(self, worker: _Worker) -> NoReturn:
        _join([worker], GRACE_SECONDS)
        code = worker.process.exitcode
        raise WorkerError(f"{self._culprit(worker)}: the process ended with exit code {code}")

    def _report_hang(self, worker: _Worker, limit: float) -> NoReturn:
        error = EnvTimeoutError(f"{self._culprit(worker)}: no answer within {limit:g} s (timeout)")
        worker.process.terminate()
        _join([worker], 1.0)
        worker.process.kill()
        raise error

    def _culprit(self, worker: _Worker, index: int | None = None) -> str:
        index = worker.busy_with[0] if index is None else index
        place = f"worker {self._workers.index(worker)}"
        return place if index == IDLE else f"{self.names[index]} in {place}"


def as_context(context: str | BaseContext | None) -> BaseContext:
    if isinstance(context, BaseContext):
        return context
    methods = multiprocessing.get_all_start_methods()
    if context not in (None, *methods):
        raise InvalidValueError(f"context must be one of {methods}, got {context!r}")
    # Asking for the default context would fix the global start method.
    return multiprocessing.get_context(
        context or multiprocessing.get_start_method(allow_none=True) or methods[0]
    )


def _end(workers: list[_Worker], grace: float = GRACE_SECONDS) -> None:
    """Lets the workers close their envs, then interrupts those that are stuck, then kills them."""
    for worker in workers:
        worker.channel.hang_up()
    _join(workers, grace)
    for worker in workers:
        worker.process.terminate()
    _join(workers, 1.0)
    for worker in workers:
        worker.process.kill()
    _join(workers, GRACE_SECONDS)
    workers.clear()


def _join(workers: list[_Worker], seconds: float) -> None:
    """Polls, since `Process.join` waits on a pipe that a worker's own children inherit."""
    deadline = time.monotonic() + seconds
    while any(worker.process.is_alive() for worker in workers) and time.monotonic() < deadline:
        time.sleep(0.002)
