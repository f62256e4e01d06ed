"""The back end for macOS and other POSIX systems, and for the threads of a process on Windows.

It offers the names of linux.py, which describes them. portable.c has its mutex and its sleeps.
"""

import functools
import os
import sys
import tempfile
from typing import Any

from alfbuf.system import _native


def describe_holder(process: int) -> str:
    return f"process {process}"


def nameless_file() -> int:
    # What multiprocessing uses.
    import _posixshmem

    name = f"/alfbuf-{os.urandom(8).hex()}"
    descriptor: int = _posixshmem.shm_open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
    _posixshmem.shm_unlink(name)
    return descriptor


def growing_file() -> int:
    """macOS lets shared memory get its length only once, so this is a temporary file."""
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def free_pages(address: int, size: int, is_shared: bool) -> bool:
    return False


@functools.cache
def prepare_to_share() -> None:
    """Enters this process in the roll, which stays open. Nobody can read it, and so close it."""
    if sys.platform != "win32":
        roll = os.path.join(tempfile.gettempdir(), f"alfbuf-{os.getuid()}.roll")
        flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        _native.enrol(os.open(roll, flags, 0o200))


def write_back(mapped: Any) -> None:
    if sys.platform == "win32":
        mapped.base.obj.flush()  # the mmap
    else:
        _native.write_back(mapped)
