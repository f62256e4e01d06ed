"""The parent's side of the workers: requests, replies, faults and the end."""

import collections
import dataclasses
import math
import multiprocessing
import multiprocessing.util
import os
import pickle
import select
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.context import BaseContext
from typing import Any, NoReturn

from gymnasium.vector.utils import CloudpickleWrapper

from alfbuf.envs.channel import Channel
from alfbuf.envs.worker import GRACE_SECONDS, IDLE, serve
from alfbuf.errors import InvalidValueError, StateError, WaitTimeoutError, WorkerError
from alfbuf.ipc.memory import SharedMemory

_SPIN_SECONDS = 500e-6
# Starting an interpreter takes seconds, however short a step is.
_START_SECONDS = 120.0
# With more requests than its socket holds, parent and worker would each wait for the other to read.
_MAX_QUEUED = 32


@dataclasses.dataclass
class Reply:
    """Filled in when the worker answers. An exception closes the pool only if `is_vital`."""

    is_vital: bool
    arrived: bool = False
    value: Any = None


@dataclasses.dataclass
class _Worker:
    process: Any
    channel: Channel
    status: SharedMemory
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
        self._by_descriptor: dict[int, _Worker] = {}
        self._poller = select.poll()
        self._next_check, self._owner = 0.0, os.getpid()
        # Unlike atexit's handlers, this runs before multiprocessing joins its children.
        self._finalize = multiprocessing.util.Finalize(self, _end, (self._workers,), exitpriority=1)
        context = as_context(context)
        spin = _SPIN_SECONDS if len(env_fns) <= len(os.sched_getaffinity(0)) else 0.0
        try:
            for own in env_fns:
                self._start(context, own, spin)
        except BaseException:
            self.close()
            raise

    def require_open(self) -> None:
        if self._finalize.still_active():  # multiprocessing cancels it in a forked child
            return
        if os.getpid() != self._owner:
            raise StateError("the envs can be used only in the process that made them")
        raise StateError("the envs are closed")

    def close(self, grace: float = GRACE_SECONDS) -> None:
        if os.getpid() == self._owner:  # a forked child's hang-up would end its parent's workers
            _end(self._workers, grace)
        self._finalize.cancel()

    def submit(self, requests: Iterable[tuple[int, bytes]], is_vital: bool = True) -> list[Reply]:
        """Sends each ``(worker, pickled request)``."""
        self.require_open()
        replies = []
        try:
            for index, request in requests:
                worker = self._workers[index]
                while len(worker.awaited) >= _MAX_QUEUED:
                    self.receive()
                if not worker.awaited:
                    worker.busy_since = time.monotonic()
                replies.append(Reply(is_vital))
                worker.awaited.append(replies[-1])
                self._transfer(worker, worker.channel.send, request)
        except BaseException:  # Ctrl-C too: half a message may have gone
            self.close()
            raise
        return replies

    def broadcast(self, dumps: Any, *request: Any, is_vital: bool = True) -> list[Any]:
        """Every worker's answer to one request. The request is pickled anew for each."""
        self.drain()
        messages = [(index, bytes(dumps(request))) for index in range(len(self._workers))]
        return self.wait(self.submit(messages, is_vital))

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

    def receive(self, block: bool = True) -> bool:
        """Takes in the replies that have come, and says whether there were any."""
        self.require_open()
        ready = self._poller.poll(100 if block else 0)  # Ctrl-C here leaves all as it was
        try:
            for descriptor, _ in ready:
                self._read(self._by_descriptor[descriptor])
            if time.monotonic() > self._next_check:
                self._check_health()
        except BaseException:
            self.close()
            raise
        return bool(ready)

    def _start(self, context: Any, env_fns: dict[int, Callable[[], Any]], spin: float) -> None:
        own_end, workers_end = socket.socketpair()
        channel = Channel(own_end)
        channel.set_timeout(self.timeout)  # for a worker that stops in the middle of a message
        status = SharedMemory(8)
        status.array.view("q")[0] = IDLE
        arguments = workers_end, CloudpickleWrapper(env_fns), status, spin  # type: ignore[arg-type]
        # Not a daemon, so that an env can start processes of its own.
        process = context.Process(target=serve, args=arguments, name="alfbuf-env", daemon=False)
        with workers_end:
            process.start()
        self._workers.append(_Worker(process, channel, status))
        self._by_descriptor[channel.fileno()] = self._workers[-1]
        self._poller.register(channel, select.POLLIN)

    def _read(self, worker: _Worker) -> None:
        message = self._transfer(worker, worker.channel.receive)
        succeeded, value = pickle.loads(message) if message else (True, [])
        reply, worker.busy_since = worker.awaited.popleft(), time.monotonic()
        if not succeeded:
            index, trace = value
            value = WorkerError(f"{self._culprit(worker, index)} raised an exception:\n\n{trace}")
            if reply.is_vital:
                raise value
        reply.value, reply.arrived = value, True

    def _transfer(self, worker: _Worker, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return method(*arguments)
        except BlockingIOError:
            self._report_hang(worker, self.timeout)
        except ConnectionError:
            self._report_exit(worker)

    def _check_health(self) -> None:
        now = time.monotonic()
        self._next_check = now + 0.1
        limit = max(self.timeout, _START_SECONDS) if self.is_starting else self.timeout
        for worker in self._workers:
            # A dead worker's own children may hold its socket open.
            if worker.process.exitcode is not None:
                self._report_exit(worker)
            is_late = worker.awaited and now - worker.busy_since > limit
            if is_late and worker.channel.fileno() not in dict(self._poller.poll(0)):
                self._report_hang(worker, limit)

    def _report_exit(self, worker: _Worker) -> NoReturn:
        _join([worker], GRACE_SECONDS)
        code = worker.process.exitcode
        raise WorkerError(f"{self._culprit(worker)}: the process ended with exit code {code}")

    def _report_hang(self, worker: _Worker, limit: float) -> NoReturn:
        error = WaitTimeoutError(f"{self._culprit(worker)}: no answer within {limit:g} s (timeout)")
        worker.process.terminate()
        _join([worker], 1.0)
        worker.process.kill()
        raise error

    def _culprit(self, worker: _Worker, index: int | None = None) -> str:
        index = worker.status.array.view("q")[0] if index is None else index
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
