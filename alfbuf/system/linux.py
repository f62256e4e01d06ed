"""The back end for Linux with glibc: robust mutexes, the futex and memfd. It needs no C core.

What lock.py calls while it takes or holds a mutex must be C functions; it says why.
"""

import ctypes
import errno
import os
import platform
import threading
import time
from typing import Any

import numpy as np

from alfbuf.system.probe import FUTEX_SYSCALLS

# Only CDLL gives up the GIL, which another thread could then hold for milliseconds.
_quick, _sleeping = ctypes.PyDLL(None), ctypes.CDLL(None)
_FUTEX = ctypes.c_long(FUTEX_SYSCALLS[platform.machine()])
_FUTEX_WAIT, _FUTEX_WAKE, _FUTEX_TID_MASK = 0, 1, 0x3FFFFFFF
_memfd_create, _CLOSE_ON_EXEC = ctypes.CDLL(None, use_errno=True).memfd_create, 1

# What `try_lock` and `await_lock` give. One that is HELD but not TAKEN calls for `mend`.
TAKEN, HELD, BUSY = 0, (0, errno.EOWNERDEAD), (errno.EBUSY, errno.ETIMEDOUT)

try_lock, await_lock = _quick.pthread_mutex_trylock, _sleeping.pthread_mutex_timedlock
mend, unlock = _quick.pthread_mutex_consistent, _quick["pthread_mutex_unlock"]
# The three arguments of __exit__ are passed on and ignored.
unlock.argtypes, unlock.restype = [ctypes.c_void_p, *[ctypes.py_object] * 3], None

# `take_post` gives TAKEN if there was a post.
post, take_post = _quick.sem_post, _quick.sem_trywait
_clock_wait = getattr(_sleeping, "sem_clockwait", None)  # since glibc 2.30


def reset_mutex(mutex: Any, is_recursive: bool) -> None:
    kind = ctypes.create_string_buffer(64)
    _quick.pthread_mutexattr_init(kind)
    _quick.pthread_mutexattr_settype(kind, int(is_recursive))  # PTHREAD_MUTEX_RECURSIVE is 1
    _quick.pthread_mutexattr_setpshared(kind, 1)  # PTHREAD_PROCESS_SHARED
    _quick.pthread_mutexattr_setrobust(kind, 1)  # PTHREAD_MUTEX_ROBUST
    if status := _quick.pthread_mutex_init(ctypes.c_void_p(mutex.ctypes.data), kind):
        raise OSError(status, os.strerror(status))


def time_limit(seconds: float) -> Any:
    """The second argument of `await_lock`."""
    return _timespec(time.time() + seconds)


def holder_of(mutex: Any) -> int:
    return int(mutex[:4].view(np.uint32)[0]) & _FUTEX_TID_MASK


def is_mine(mutex: Any) -> bool:
    return holder_of(mutex) == threading.get_native_id()


def describe_holder(thread: int) -> str:
    try:
        with open(f"/proc/{thread}/status", encoding="utf-8", errors="replace") as file:
            status = dict(line.rstrip().partition(":\t")[::2] for line in file)
    except OSError:
        return f"thread {thread}"
    return f"process {status['Tgid']}" + (", which is stopped" * (status["State"][0] in "Tt"))


def wake(word: Any) -> None:
    _quick.syscall(_FUTEX, word, _FUTEX_WAKE, 2**31 - 1, None, None, 0)


def sleep(word: Any, seen: int, seconds: float) -> None:
    """Sleeps while the uint32 at the address `word` is `seen`. A signal ends it."""
    _sleeping.syscall(_FUTEX, word, _FUTEX_WAIT, ctypes.c_uint(seen), _timespec(seconds), None, 0)


def reset_semaphore(semaphore: Any) -> None:
    if _quick.sem_init(semaphore, 1, 0):
        raise OSError("this system has no semaphores that processes can share")


def await_post(semaphore: Any, seconds: float) -> bool:
    if _clock_wait is None:
        return not _sleeping.sem_timedwait(semaphore, time_limit(seconds))
    until = _timespec(time.clock_gettime(time.CLOCK_MONOTONIC) + seconds)
    return not _clock_wait(semaphore, time.CLOCK_MONOTONIC, until)


def nameless_file() -> int:
    """The descriptor of an empty file in memory."""
    # Through the C library, since conda's Pythons are built without os.memfd_create.
    descriptor: int = _memfd_create(b"alfbuf", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def prepare_to_share() -> None:
    """The kernel needs no help to see a holder's death."""


def write_back(mapped: Any) -> None:
    """Linux's fsync also writes what went through a mapping."""


def _timespec(seconds: float) -> Any:
    return (ctypes.c_long * 2)(int(seconds), int(seconds % 1 * 999_999_999))
