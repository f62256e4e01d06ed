"""Files on Linux, macOS and their like."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t


def open_file(path: Path, flags: int) -> int:
    """A descriptor for bytes. The file may be renamed while it is open."""
    return os.open(path, flags, 0o666)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lets one process at a time into the block."""
    with contextlib.ExitStack() as stack:
        directory = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, directory)
        fcntl.flock(directory, fcntl.LOCK_EX)
        # Closing would not do if a thread has forked.
        stack.callback(fcntl.flock, directory, fcntl.LOCK_UN)
        yield


def claim(descriptor: int) -> bool:
    """Takes a file for this process, and not its children, until it is closed. False if taken."""
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def is_unused(descriptor: int) -> bool:
    """Whether nobody else has marked this file with `mark_used`."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    return True


def mark_used(descriptor: int) -> None:
    """The mark lasts until the last copy of the descriptor has gone."""
    fcntl.flock(descriptor, fcntl.LOCK_SH)


def is_only_user(descriptor: int) -> bool:
    """As `is_unused`, for one who has marked the file and keeps the mark."""
    is_alone = is_unused(descriptor)
    mark_used(descriptor)
    return is_alone


def remove_unused(file: Path) -> None:
    """Raises `OSError` if it has been marked with `mark_used`."""
    with file.open("r+b") as stream:
        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        file.unlink()


def replace(draft: Path, file: Path) -> None:
    """Gives `draft` the name of `file`, in one step."""
    draft.replace(file)


def remove(file: Path) -> None:
    """It need not be there."""
    file.unlink(missing_ok=True)


def replace_with_open(file: Path, draft: Path, stream: BinaryIO) -> None:
    """Renames `draft`, which is open as `stream`. That keeps its mark until it has the new name."""
    draft.replace(file)


def allocated_bytes(descriptor: int) -> int:
    return 512 * os.fstat(descriptor).st_blocks


def free_bytes(descriptor: int) -> int | None:
    """Of the file system that holds a file. None where `allocate` is enough to find out."""
    status = os.fstatvfs(descriptor)
    return status.f_bavail * status.f_frsize


def allocate(descriptor: int, size: int, start: int = 0) -> None:
    """Makes a file at least so long. Where the system can, it takes the space from `start` on."""
    if hasattr(os, "posix_fallocate") and start < size:
        os.posix_fallocate(descriptor, start, size - start)
    elif os.fstat(descriptor).st_size < size:
        os.ftruncate(descriptor, size)


def sync(descriptor: int) -> None:
    """Returns when what was written to a file is on the disk."""
    os.fsync(descriptor)
    if hasattr(fcntl, "F_FULLFSYNC"):  # macOS's fsync leaves it in the drive's cache
        with contextlib.suppress(OSError):  # a network's file system may not have it
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def sync_folder(folder: Path) -> None:
    """Without this, a power cut could undo the making or renaming of a file."""
    directory = os.open(folder, os.O_RDONLY)
    try:
        sync(directory)
    finally:
        os.close(directory)


def boot_id() -> str | None:
    """Stays the same until the machine restarts. None where the system does not tell."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None


def map_shared(descriptor: int, size: int) -> Any:
    """A uint8 array, whose views keep it mapped. Python's mmap would take one more descriptor."""
    access, length = mmap.PROT_READ | mmap.PROT_WRITE, ctypes.c_size_t(size)
    address = _libc.mmap(None, length, access, mmap.MAP_SHARED, descriptor, ctypes.c_long())
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    mapping = _Mapping(address, size)
    weakref.finalize(mapping, _libc.munmap, ctypes.c_void_p(address), length).atexit = False
    return np.asarray(mapping)


class _Mapping:
    """What the arrays over a mapping keep alive."""

    def __init__(self, address: int, size: int) -> None:
        data = (address, False)
        self.__array_interface__ = {"data": data, "shape": (size,), "typestr": "|u1", "version": 3}
