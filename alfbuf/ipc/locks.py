"""A lock and an event with the interface of multiprocessing's, which a death cannot jam."""

import math
import time
from collections.abc import Callable
from typing import Any, Self, TypeVar

from alfbuf.errors import BlockingError
from alfbuf.ipc.memory import SharedMemory
from alfbuf.kernels import Monitor
from alfbuf.kernels.protocol import monitor_bytes, monitor_words

T = TypeVar("T")

# Even a call that may not wait for data waits this long for the lock, which is held briefly.
GRACE = 0.5


def retry(monitor: Monitor, attempt: Callable[[], T | None], timeout: float | None) -> T | None:
    """Calls `attempt` under the lock, and again after each change, until it gives a result.

    Returns None if it has given none after `timeout` seconds.
    """
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while True:
        seen = monitor.version
        result = monitor.call(attempt, max(GRACE, deadline - time.monotonic()))
        if result is not None:
            return result
        while True:
            left = deadline - time.monotonic()
            if not left > 0:
                return None
            monitor.wait(seen, left)
            if monitor.version != seen:
                break
            if monitor.held():
                raise BlockingError(
                    "cannot wait inside frozen(): nobody else can change the buffer"
                )


class RLock(Monitor):
    """A recursive lock for processes and threads, used like `multiprocessing.RLock`.

    When its holder dies, it passes to the next in line. Ctrl-C ends a wait for it, and never
    leaves it held after a ``with`` block.
    """

    _shared: SharedMemory

    def __new__(cls) -> Self:
        lock = cls._over(SharedMemory(monitor_bytes(1)))
        lock.reset()
        return lock

    def __reduce__(self) -> tuple[Any, ...]:
        return self._over, (self._shared,)

    @classmethod
    def _over(cls, shared: SharedMemory) -> Self:
        lock = Monitor.__new__(cls, shared.array)
        lock._shared = shared
        return lock


class Event:
    """A flag that processes and threads can wait for, used like `multiprocessing.Event`.

    Any of them may be killed at any moment without holding up the others.
    """

    # The lock's one word counts sets and clears, so it is odd while the flag is set.
    def __init__(self) -> None:
        self._lock = RLock()

    def is_set(self) -> bool:
        """Whether the flag is set."""
        return self._count() % 2 == 1

    def set(self) -> None:
        """Sets the flag and wakes all waiters."""
        with self._lock:
            self._lock.store(0, self._count() | 1)

    def clear(self) -> None:
        """Clears the flag."""
        with self._lock:
            self._lock.store(0, self._count() + self.is_set())

    def wait(self, timeout: float | None = None) -> bool:
        """Waits until the flag is set, however briefly. False after `timeout` seconds."""
        wanted = self._count() | 1
        return bool(retry(self._lock, lambda: self._count() >= wanted or None, timeout))

    def _count(self) -> int:
        return int(monitor_words(self._lock.memory)[0])
