"""The lock: a mutex and a count of changes, in memory that processes may share. lock.h is its C.

Python raises KeyboardInterrupt on entering a Python function and after any call. So the result
of taking the lock is recorded by C code (``list.extend`` over ``map``), and ``__exit__`` is C.
"""

import ctypes
import functools
import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from alfbuf.system.choice import backend
from alfbuf.system.processes import yield_core

T = TypeVar("T")

# A lock's memory is the mutex, and then these uint32 words: a count of changes; whether anyone
# may be asleep on that count; whether a waiter asks for its turn; whether the holder is in the
# middle of a change. Then comes the seal, a random int64 that stands twice.
MUTEX_BYTES, SEAL_AT, LOCK_BYTES = 64, 80, 128
_VERSION, _SLEEPERS, _WANTED, _UNSETTLED = range(4)

# Sleeps are cut into slices, because a signal may arrive just before one or at another thread.
_LOCK_SLICE, _WAIT_SLICE = 0.02, 0.2
_SPIN = 50e-6  # a peer at work usually answers sooner than a sleep and a wake-up would take
_TURN = 200e-6  # how long a newcomer leaves the lock to a waiter that asked for it

# The kernel's list of held mutexes points into their memory, which must stay mapped.
_acquired: list["Lock"] = []


def fence() -> None:
    """Makes other processors see this thread's earlier writes before its later ones."""
    barrier = threading.Lock()
    barrier.acquire()
    barrier.release()  # on Arm, too, nothing passes a release that an acquire follows
    barrier.acquire()


def reset_mutex(mutex: Any, is_recursive: bool) -> None:
    """Makes a free mutex that passes on when its holder dies. Nobody may be using the old one."""
    if backend:
        backend.reset_mutex(mutex, is_recursive)


def holder_of(mutex: Any) -> int:
    """The id of the living thread or process that holds the mutex in these bytes, or 0."""
    return int(backend.holder_of(mutex)) if backend else 0


def describe_thread(holder: int) -> str:
    """Names the process of what `holder_of` gave."""
    return str(backend.describe_holder(holder))


def make_lock(memory: Any, repair: Callable[[], None]) -> "Lock":
    return (Lock if backend else ThreadLock)(memory, repair)


class _ExitInC:
    """An ``__exit__`` that is the instance's `unlock`, so that no Python code runs before it."""

    def __get__(self, lock: Any, owner: type) -> Callable[..., None]:
        exit: Callable[..., None] = lock.unlock if lock else lambda it, *error: it.unlock(*error)
        return exit


class Lock:
    """A recursive lock that passes to the next in line when its holder dies.

    Args:
        memory: LOCK_BYTES as a uint8 array. Call `reset` once before its first use.
        repair: called by whoever takes the lock and finds it `unsettled`, or its seal broken.
    """

    __exit__ = _ExitInC()

    def __init__(self, memory: Any, repair: Callable[[], None] = lambda: None) -> None:
        self.memory, self._repair = memory, repair
        self._words = memory[MUTEX_BYTES:SEAL_AT].view(np.uint32).data
        self._seals = memory[SEAL_AT : SEAL_AT + 16].view(np.int64).data
        self._mutex = memory.ctypes.data_as(ctypes.c_void_p)  # keeps the memory alive
        self._version = ctypes.c_void_p(memory.ctypes.data + MUTEX_BYTES)
        if backend:
            self.unlock: Callable[..., None] = functools.partial(backend.unlock, self._mutex)

    @property
    def version(self) -> int:
        """Counts changes, modulo 2**32."""
        return self._words[_VERSION]  # type: ignore[no-any-return]

    def reset(self) -> None:
        reset_mutex(self.memory, is_recursive=True)

    def held(self) -> bool:
        """Whether this thread holds the lock."""
        return bool(backend.is_mine(self.memory))

    def __enter__(self, timeout: float = math.inf) -> bool:
        statuses: list[int] = []
        try:
            if self._words[_WANTED] and not self.held():
                self._give_way()
            statuses.extend(map(backend.try_lock, [self._mutex]))
            if statuses[-1] != backend.TAKEN and not self._contend(statuses, timeout):
                return False
            self._take_over()
        except BaseException:
            if statuses and statuses[-1] in backend.HELD:
                try:
                    backend.mend(self._mutex)
                finally:
                    self.unlock(None, None, None)
            raise
        return True

    def call(self, function: Callable[[], T], timeout: float, otherwise: T) -> T:
        """Calls `function` with the lock held, if that comes in `timeout` seconds."""
        taken: list[bool] = []
        try:
            taken.extend(map(self.__enter__, [timeout]))
            return function() if taken[0] else otherwise
        finally:
            if taken and taken[0]:
                self.unlock(None, None, None)

    def acquire(self, block: bool = True, timeout: float | None = None) -> bool:
        """Takes the lock, and says whether it came in time."""
        taken = self.__enter__((math.inf if timeout is None else timeout) if block else 0)
        if taken:
            _acquired.append(self)
        return taken

    def release(self) -> None:
        """Lets go of the lock, which this thread must hold."""
        if not self.held():
            raise AssertionError("this thread does not hold the lock")
        self.unlock(None, None, None)
        if self in _acquired:
            _acquired.remove(self)

    def set_unsettled(self, value: bool) -> None:
        self._words[_UNSETTLED] = value

    def notify(self) -> None:
        """Wakes all waiters. Call it under the lock, before the change, so a death loses nobody."""
        self._words[_VERSION] = (self._words[_VERSION] + 1) % 2**32
        if self._words[_SLEEPERS]:
            backend.wake(self._version)
            self._words[_SLEEPERS] = False

    def wait(self, seen: int, timeout: float) -> None:
        """Sleeps, without the lock, while `version` is `seen`. It may return early."""
        words, until = self._words, time.monotonic() + _SPIN
        while words[_VERSION] == seen:
            if time.monotonic() > until:
                words[_SLEEPERS] = True
                backend.sleep(self._version, seen, min(timeout, _WAIT_SLICE))
                return

    def _take_over(self) -> None:
        if self._words[_UNSETTLED] or self._seals[0] != self._seals[1]:
            self._repair()
            self._words[_UNSETTLED] = False

    def _give_way(self) -> None:
        until = time.monotonic() + _TURN
        while self._words[_WANTED] and time.monotonic() < until:
            yield_core()
        self._words[_WANTED] = False  # the waiter may be dead

    def _contend(self, statuses: list[int], timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while statuses[-1] in backend.BUSY:
            left = deadline - time.monotonic()
            if not left > 0:
                return False
            until, self._words[_WANTED] = backend.time_limit(min(left, _LOCK_SLICE)), True
            statuses.clear()
            statuses.extend(map(backend.await_lock, [self._mutex], [until]))
        self._words[_WANTED] = False
        if statuses[-1] not in backend.HELD:
            raise OSError(statuses[-1], os.strerror(statuses[-1]))
        if statuses[-1] != backend.TAKEN:
            backend.mend(self._mutex)
        return True


class ThreadLock(Lock):
    """The lock where there is no back end: for the threads of one process, and never waited on."""

    def reset(self) -> None:
        self._lock: Any = threading.RLock()
        self.unlock = self._lock.__exit__

    def held(self) -> bool:
        return bool(self._lock._is_owned())

    def __enter__(self, timeout: float = math.inf) -> bool:
        taken: list[bool] = []
        try:
            taken.extend(map(self._lock.acquire, [True], [-1 if timeout == math.inf else timeout]))
            if taken[0]:
                self._take_over()
        except BaseException:
            if taken and taken[0]:
                self._lock.release()
            raise
        return taken[0]


class WhenReady:
    """For a ``with`` block: takes `lock` at a moment when `is_ready`, called under it, is true.

    After `patience` seconds, or if this thread holds the lock already, any moment will do.
    """

    __exit__ = _ExitInC()

    def __init__(self, lock: Lock, is_ready: Callable[[], bool], patience: float) -> None:
        self._lock, self._is_ready, self._patience = lock, is_ready, patience
        self.unlock = lock.unlock

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lock, name)

    def __enter__(self) -> bool:
        deadline = time.monotonic() + (0 if self._lock.held() else self._patience)
        while True:
            taken: list[bool] = []
            is_kept = False
            try:
                taken.extend(map(self._lock.__enter__, [math.inf]))
                is_kept = time.monotonic() >= deadline or self._is_ready()
                if is_kept:
                    return True
            finally:
                if taken and not is_kept:
                    self.unlock(None, None, None)
            time.sleep(1e-4)
