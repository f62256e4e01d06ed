"""The twin of monitor.c. It calls the same mutex and futex through ctypes, so the two can mix.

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
from typing import Any, Self, TypeVar

import numpy as np

from alfbuf.kernels.protocol import HEADER_BYTES, PENDING_AT, SEAL_AT, VERSION_AT, Array

T = TypeVar("T")

_FUTEX_SYSCALLS = {"x86_64": 202, "aarch64": 98, "riscv64": 98, "ppc64le": 221, "s390x": 238}
_FUTEX_WAIT, _FUTEX_WAKE, _FUTEX_TID_MASK = 0, 1, 0x3FFFFFFF
_LOCK_SLICE, _WAIT_SLICE = 0.02, 0.2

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
_acquired: list["BaseMonitor"] = []


class _ExitInC:
    """An ``__exit__`` that is the instance's `_exit`, so that no Python code runs before it."""

    def __get__(self, monitor: "BaseMonitor | None", owner: type) -> Callable[..., None]:
        if monitor is None:
            return lambda monitor, *error: monitor._exit(*error)
        return monitor._exit


class BaseMonitor:
    """A recursive lock that guards some int64 words, and changes several of them as one step.

    Args:
        memory: ``monitor_bytes(words)`` bytes, at first zero. Call `reset` once before use.
        on_broken_seal: makes the error to raise when the header's two seals differ.
    """

    _exit: Callable[..., None]
    __enter__: Callable[..., bool]
    __exit__ = _ExitInC()

    def __new__(cls, memory: Array, on_broken_seal: Callable[[], Exception] = RuntimeError) -> Self:
        # Built here and not in __init__, as the C type is, so that one subclass fits both.
        monitor = super().__new__(cls)
        monitor._attach(memory, on_broken_seal)
        return monitor

    def _attach(self, memory: Array, on_broken_seal: Callable[[], Exception]) -> None:
        self.memory = memory
        self._on_broken_seal = on_broken_seal
        self._signal = memory[VERSION_AT:PENDING_AT].view(np.uint32).data
        self._pending = memory[PENDING_AT:SEAL_AT].view(np.int64).data
        self._seals = memory[SEAL_AT : SEAL_AT + 16].view(np.int64).data
        self._words, self._indices, self._values = (
            memory[HEADER_BYTES:].view(np.int64).reshape(3, -1)
        )

    @property
    def version(self) -> int:
        """Counts changes, modulo 2**32."""
        return self._signal[0]

    def notify(self) -> None:
        """Wakes all waiters. Called with the lock held, before the change that they wait for."""
        self._signal[0] = (self._signal[0] + 1) % 2**32

    def store(self, index: int, value: int) -> None:
        """Notifies and sets one word."""
        self.notify()
        self._words[index] = value

    def commit(self, indices: Array, values: Array) -> None:
        """Notifies and sets many words. If the caller dies, all of them are set or none."""
        self.notify()
        self._indices[: indices.size] = indices.ravel()
        self._values[: indices.size] = values.ravel()
        self._pending[0] = indices.size
        self._apply_journal()

    def _apply_journal(self) -> None:
        count = self._pending[0]
        indices, values = self._indices[:count], self._values[:count]
        in_range = (indices >= 0) & (indices < len(self._words))
        self._words[indices[in_range]] = values[in_range]
        self._pending[0] = 0

    def _take_over(self) -> None:
        if self._pending[0]:
            self._apply_journal()
        if self._seals[0] != self._seals[1]:
            raise self._on_broken_seal()


class PrivateMonitor(BaseMonitor):
    """A monitor for the threads of one process, on any platform."""

    def reset(self) -> None:
        self._lock: Any = threading.RLock()
        self._exit = self._lock.__exit__

    def held(self) -> bool:
        return bool(self._lock._is_owned())

    def __enter__(self) -> bool:
        taken: list[bool] = []
        try:
            taken.extend(map(self._lock.acquire, [True]))
            self._take_over()
        except BaseException:
            if taken:
                self._lock.release()
            raise
        return True


class Monitor(BaseMonitor):
    """A monitor for many processes. It passes to the next in line when its holder dies."""

    def _attach(self, memory: Array, on_broken_seal: Callable[[], Exception]) -> None:
        super()._attach(memory, on_broken_seal)
        self._mutex = memory.ctypes.data_as(ctypes.c_void_p)  # keeps the memory alive
        self._futex = ctypes.c_void_p(memory.ctypes.data + VERSION_AT)
        self._exit = functools.partial(_unlock_on_exit, self._mutex)

    def reset(self) -> None:
        """Makes a new, free mutex. Nobody may be using the old one."""
        kind = ctypes.create_string_buffer(64)
        _quick.pthread_mutexattr_init(kind)
        _quick.pthread_mutexattr_settype(kind, 1)  # PTHREAD_MUTEX_RECURSIVE
        _quick.pthread_mutexattr_setpshared(kind, 1)  # PTHREAD_PROCESS_SHARED
        _quick.pthread_mutexattr_setrobust(kind, 1)  # PTHREAD_MUTEX_ROBUST
        if status := _quick.pthread_mutex_init(self._mutex, kind):
            raise OSError(status, os.strerror(status))

    def held(self) -> bool:
        """Whether this thread holds the lock."""
        owner = int(self.memory[:4].view(np.uint32)[0]) & _FUTEX_TID_MASK
        return owner == threading.get_native_id()

    def __enter__(self, timeout: float = math.inf) -> bool:
        statuses: list[int] = []
        try:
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

    def call(self, function: Callable[[], T], timeout: float) -> T | None:
        """Calls `function` with the lock held. None if that does not come in `timeout` seconds."""
        taken: list[bool] = []
        try:
            taken.extend(map(self.__enter__, [timeout]))
            return function() if taken[0] else None
        finally:
            if taken and taken[0]:
                self._exit(None, None, None)

    def acquire(self, block: bool = True, timeout: float | None = None) -> bool:
        """Takes the lock, and says whether it came in time."""
        taken = self.__enter__((math.inf if timeout is None else timeout) if block else 0)
        if taken:
            _acquired.append(self)
        return taken

    def release(self) -> None:
        if _quick.pthread_mutex_unlock(self._mutex):
            raise AssertionError("this thread does not hold the lock")
        if self in _acquired:
            _acquired.remove(self)

    def notify(self) -> None:
        super().notify()
        if self._signal[1]:
            _quick.syscall(_FUTEX, self._futex, _FUTEX_WAKE, 2**31 - 1, None, None, 0)
            self._signal[1] = 0

    def wait(self, seen: int, timeout: float | None) -> None:
        """Sleeps, without the lock, while `version` is `seen`. It may return early."""
        self._signal[1] = 1
        duration = _timespec(_WAIT_SLICE if timeout is None else min(max(timeout, 0), _WAIT_SLICE))
        _sleeping.syscall(_FUTEX, self._futex, _FUTEX_WAIT, ctypes.c_uint(seen), duration, None, 0)

    def _contend(self, statuses: list[int], timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while statuses[-1] in (errno.EBUSY, errno.ETIMEDOUT):
            left = deadline - time.monotonic()
            if not left > 0:
                return False
            until = _timespec(time.time() + min(left, _LOCK_SLICE))
            statuses.clear()
            statuses.extend(map(_sleeping.pthread_mutex_timedlock, [self._mutex], [until]))
        if statuses[-1] == errno.EOWNERDEAD:
            _quick.pthread_mutex_consistent(self._mutex)
        elif statuses[-1]:
            raise OSError(statuses[-1], os.strerror(statuses[-1]))
        return True


def _timespec(seconds: float) -> Any:
    return (ctypes.c_long * 2)(int(seconds), int(seconds % 1 * 999_999_999))
