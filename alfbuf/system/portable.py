"""The back end for macOS and other POSIX systems, and for the threads of a process on Windows.

`choice.Backend` describes each function. portable.c has the mutex and the sleeps.
"""

import functools
import os
import sys
import tempfile

import numpy as np
import numpy.typing as npt

from alfbuf.system import _native


def describe_holder(process: int) -> str:
    return f"process {process}"


def nameless_file() -> int:
    # This is the module that multiprocessing.shared_memory uses.
    import _posixshmem

    name = f"/alfbuf-{os.urandom(8).hex()}"
    descriptor: int = _posixshmem.shm_open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
    _posixshmem.shm_unlink(name)
    return descriptor


def growing_file() -> int:
    """Uses a temporary file, because macOS lets shared memory get its length only once."""
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def free_pages(address: int, size: int, is_shared: bool) -> bool:
    return False


@functools.cache
def prepare_to_share() -> None:
    """Enters this process in the process registry, which portable.c describes.

    Closing any descriptor of that file would drop this process's entry. So it stays open, and it is
    write-only, so that no code that reads the temporary folder opens and closes it.
    """
    if sys.platform != "win32":
        registry = os.path.join(tempfile.gettempdir(), f"alfbuf-{os.getuid()}.roll")
        flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        _native.register_process(os.open(registry, flags, 0o200))


def write_back(mapped: npt.NDArray[np.uint8]) -> None:
    if sys.platform == "win32":
        mapped.base.obj.flush()  # The array's base is a memoryview of an mmap object.
    else:
        _native.write_back(mapped)
