"""The back end for Linux with glibc.

`choice.Backend` describes each function. linux.c has the mutex and the sleeps.
"""

import ctypes
import mmap
import os

import numpy as np
import numpy.typing as npt

_libc = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1


def describe_holder(thread: int) -> str:
    status = {}
    try:
        with open(f"/proc/{thread}/status", encoding="utf-8", errors="replace") as file:
            for line in file:
                name, _, value = line.rstrip().partition(":\t")
                status[name] = value
    except OSError:
        return f"thread {thread}"
    process = f"process {status['Tgid']}"
    is_stopped = status["State"][0] in "Tt"  # by a signal or by a debugger
    return f"{process}, which is stopped" if is_stopped else process


def nameless_file() -> int:
    # conda's builds of Python lack os.memfd_create.
    descriptor: int = _libc.memfd_create(b"alfbuf", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def growing_file() -> int:
    return nameless_file()


def free_pages(address: int, size: int, is_shared: bool) -> bool:
    advice = mmap.MADV_REMOVE if is_shared else mmap.MADV_DONTNEED
    status: int = _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), advice)
    return status == 0


def prepare_to_share() -> None:
    """Does nothing, because the kernel itself reports the death of a mutex's holder."""


def write_back(mapped: npt.NDArray[np.uint8]) -> None:
    """Does nothing, because Linux's fsync also writes what went through a mapping."""
