"""The lock: a robust mutex and a futex in memory that processes may share. lock.h is its C side.

Python raises KeyboardInterrupt on entering a Python function and after any call. So the result
of taking the lock is recorded by C code (``list.extend`` over ``map``), and ``__exit__`` is C.
"""

import ctypes
import errno
import functools
import math
import os
import platform
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

# A lock's memory is the mutex, and then these uint32 words: a count of changes; whether anyone
# may be asleep on that count; whether a waiter asks for its turn; whether the holder is in the
# middle of a change. Then comes the seal, a random int64 that stands twice.
MUTEX_BYTES, SEAL_AT, LOCK_BYTES = 64, 80, 128
_VERSION, _SLEEPERS, _WANTED, _UNSETTLED = range(4)

_FUTEX_SYSCALLS = {"x86_64": 202, "aarch64": 98, "riscv64": 98, "ppc64le": 221, "s390x": 238}
_FUTEX_WAIT, _FUTEX_WAKE, _FUTEX_TID_MASK = 0, 1, 0x3FFFFFFF

# Sleeps are cut into slices, because a signal may arrive just before one or at another thread.
_LOCK_SLICE, _WAIT_SLICE = 0.02, 0.2
_SPIN = 50e-6  # a peer at work usually answers sooner than a sleep and a wake-up would take
_TURN = 200e-6  # how long a newcomer leaves the lock to a waiter that asked for it

CAN_SHARE = (
    sys.platform == "linux"
    and platform.libc_ver()[0] == "glibc"
    and platform.machine() in _FUTEX_SYSCALLS
    and hasattr(ctypes.CDLL(None), "memfd_create")
)

if CAN_SHARE:
    _quick, _sleeping = ctypes.PyDLL(None), ctypes.CDLL(None)  # only CDLL gives up the GIL
    _FUTEX = ctypes.c_long(_FUTEX_SYSCALLS[platform.machine()])
    _unlock_on_exit = _quick["pthread_mutex_unlock"]
    # The three arguments of __exit__ are passed on and ignored.
    _unlock_on_exit.argtypes = [ctypes.c_void_p, *[ctypes.py_object] * 3]
    _unlock_on_exit.restype = None

# The kernel's list of held mutexes points into their memory, which must stay mapped.
_acquired: list["Lock"] = []


def reset_mutex(address: int, is_recursive: bool) -> None:
    """Makes a free mutex that passes on when its holder dies. Nobody may be using the old one."""
    kind = ctypes.create_string_buffer(64)
    _quick.pthread_mutexattr_init(kind)
    _quick.pthread_mutexattr_settype(kind, int(is_recursive))  # PTHREAD_MUTEX_RECURSIVE is 1
    _quick.pthread_mutexattr_setpshared(kind, 1)  # PTHREAD_PROCESS_SHARED
    _quick.pthread_mutexattr_setrobust(kind, 1)  # PTHREAD_MUTEX_ROBUST
    if status := _quick.pthread_mutex_init(ctypes.c_void_p(address), kind):
        raise OSError(status, os.strerror(status))


def fence() -> None:
    """Makes other processors see this thread's earlier writes before its later ones."""
    barrier = threading.Lock()
    barrier.acquire()
    barrier.release()  # on Arm, too, nothing passes a release that an acquire follows
    barrier.acquire()


def holder_of(mutex: Any) -> int:
    """The id of the living thread that holds the mutex in these bytes, or 0."""
    return int(mutex[:4].view(np.uint32)[0]) & _FUTEX_TID_MASK


def describe_thread(thread: int) -> str:
    """Names the process of a thread id, and says if it is stopped."""
    try:
        with open(f"/proc/{thread}/status", encoding="utf-8", errors="replace") as file:
            status = dict(line.rstrip().partition(":\t")[::2] for line in file)
    except OSError:
        return f"thread {thread}"
    return f"process {status['Tgid']}" + (", which is stopped" * (status["State"][0] in "Tt"))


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
        self._futex = ctypes.c_void_p(memory.ctypes.data + MUTEX_BYTES)
        if CAN_SHARE:
            self.unlock: Callable[..., None] = functools.partial(_unlock_on_exit, self._mutex)

    @property
    def version(self) -> int:
        """Counts changes, modulo 2**32."""
        return self._words[_VERSION]  # type: ignore[no-any-return]

    def reset(self) -> None:
        reset_mutex(self.memory.ctypes.data, is_recursive=True)

    def held(self) -> bool:
        """Whether this thread holds the lock."""
        return holder_of(self.memory) == threading.get_native_id()

    def __enter__(self, timeout: float = math.inf) -> bool:
        statuses: list[int] = []
        try:
            if self._words[_WANTED] and not self.held():
                self._give_way()
            statuses.extend(map(_quick.pthread_mutex_trylock, [self._mutex]))
            if statuses[-1] and not self._contend(statuses, timeout):
                return False
            self._take_over()
        except BaseException:
            if statuses and statuses[-1] in (0, errno.EOWNERDEAD):
                try:
                    _quick.pthread_mutex_consistent(self._mutex)
                finally:
                    _quick.pthread_mutex_unlock(self._mutex)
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
            _quick.syscall(_FUTEX, self._futex, _FUTEX_WAKE, 2**31 - 1, None, None, 0)
            self._words[_SLEEPERS] = False

    def wait(self, seen: int, timeout: float) -> None:
        """Sleeps, without the lock, while `version` is `seen`. It may return early."""
        words, until = self._words, time.monotonic() + _SPIN
        while words[_VERSION] == seen:
            if time.monotonic() > until:
                words[_SLEEPERS] = True
                seen_word, duration = ctypes.c_uint(seen), _timespec(min(timeout, _WAIT_SLICE))
                _sleeping.syscall(_FUTEX, self._futex, _FUTEX_WAIT, seen_word, duration, None, 0)
                return

    def _take_over(self) -> None:
        if self._words[_UNSETTLED] or self._seals[0] != self._seals[1]:
            self._repair()
            self._words[_UNSETTLED] = False

    def _give_way(self) -> None:
        until = time.monotonic() + _TURN
        while self._words[_WANTED] and time.monotonic() < until:
            os.sched_yield()
        self._words[_WANTED] = False  # the waiter may be dead

    def _contend(self, statuses: list[int], timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while statuses[-1] in (errno.EBUSY, errno.ETIMEDOUT):
            left = deadline - time.monotonic()
            if not left > 0:
                return False
            until, self._words[_WANTED] = _timespec(time.time() + min(left, _LOCK_SLICE)), True
            statuses.clear()
            statuses.extend(map(_sleeping.pthread_mutex_timedlock, [self._mutex], [until]))
        self._words[_WANTED] = False
        if statuses[-1] == errno.EOWNERDEAD:
            _quick.pthread_mutex_consistent(self._mutex)
        elif statuses[-1]:
            raise OSError(statuses[-1], os.strerror(statuses[-1]))
        return True


class ThreadLock(Lock):
    """The lock where nothing can be shared: for the threads of one process, and never waited on."""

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


def _timespec(seconds: float) -> Any:
    return (ctypes.c_long * 2)(int(seconds), int(seconds % 1 * 999_999_999))
