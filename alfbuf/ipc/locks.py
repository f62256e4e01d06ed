"""A lock and an event with the interface of multiprocessing's, which a death cannot jam."""

import math
import time
from typing import Any

import numpy as np

from alfbuf.system.lock import LOCK_BYTES, Lock
from alfbuf.system.memory import SharedMemory


class RLock(Lock):
    """A recursive lock for processes and threads, used like `multiprocessing.RLock`.

    When its holder dies, it passes to the next in line. Ctrl-C ends a wait for it, and never
    leaves it held after a ``with`` block.
    """

    def __init__(self) -> None:
        self.__setstate__(SharedMemory(LOCK_BYTES + 8))  # with room for an Event's count
        self.reset()

    def __getstate__(self) -> SharedMemory:
        return self._shared

    def __setstate__(self, shared: Any) -> None:
        super().__init__(shared.array)
        self._shared: SharedMemory = shared


class Event:
    """A flag that processes and threads can wait for, used like `multiprocessing.Event`.

    Any of them may be killed at any moment without holding up the others.
    """

    def __init__(self) -> None:
        self._lock = RLock()

    def is_set(self) -> bool:
        """Whether the flag is set."""
        return self._changes() % 2 == 1

    def set(self) -> None:
        """Sets the flag and wakes all waiters."""
        with self._lock:
            self._lock.notify()
            self._counter()[0] |= 1

    def clear(self) -> None:
        """Clears the flag."""
        with self._lock:
            self._counter()[0] += self.is_set()

    def wait(self, timeout: float | None = None) -> bool:
        """Waits until the flag is set, however briefly. False after `timeout` seconds."""
        wanted = self._changes() | 1
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            seen = self._lock.version
            self._lock.call(self._changes, 0.02, 0)  # lets a `set` that has notified finish
            left = deadline - time.monotonic()
            if self._changes() >= wanted or not left > 0:
                return self._changes() >= wanted
            self._lock.wait(seen, left)

    def _counter(self) -> Any:
        """Counts sets and clears, so it is odd while the flag is set."""
        return self._lock.memory[LOCK_BYTES:].view(np.int64)

    def _changes(self) -> int:
        return int(self._counter()[0])
