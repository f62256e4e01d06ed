"""The back end for Linux with glibc. linux.c has its mutex and its sleeps."""

import ctypes
import mmap
import os
from typing import Any

_libc = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1


def describe_holder(thread: int) -> str:
    try:
        with open(f"/proc/{thread}/status", encoding="utf-8", errors="replace") as file:
            status = dict(line.rstrip().partition(":\t")[::2] for line in file)
    except OSError:
        return f"thread {thread}"
    return f"process {status['Tgid']}" + (", which is stopped" * (status["State"][0] in "Tt"))


def nameless_file() -> int:
    """The descriptor of an empty file in memory. conda's Pythons lack os.memfd_create."""
    descriptor: int = _libc.memfd_create(b"alfbuf", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def growing_file() -> int:
    """As `nameless_file`, for one whose length changes."""
    return nameless_file()


def free_pages(address: int, size: int, is_shared: bool) -> bool:
    """Gives whole pages back to the system, after which they read as zeros. False if it cannot."""
    advice = mmap.MADV_REMOVE if is_shared else mmap.MADV_DONTNEED
    return not _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), advice)


def prepare_to_share() -> None:
    """The kernel needs no help to see a holder's death."""


def write_back(mapped: Any) -> None:
    """Linux's fsync also writes what went through a mapping."""
