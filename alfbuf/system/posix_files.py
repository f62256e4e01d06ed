"""Files on Linux, macOS and other POSIX systems.

A process *marks* a file as used by holding a shared `flock` on it. The kernel removes the mark when
the process dies, so others can tell a file that is in use from one that a dead process left.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import numpy.typing as npt

from alfbuf.system.available import MAP_NORESERVE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t

_MAP_FIXED = 0x10
_MAP_FAILED = -1
_STAT_BLOCK_BYTES = 512  # the unit of `st_blocks`


def open_file(path: Path, flags: int) -> int:
    """Opens a file for binary access, and returns its descriptor. It may be renamed while open."""
    return os.open(path, flags, 0o666)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lets one process at a time into the block."""
    directory = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(directory, fcntl.LOCK_EX)
        yield
    finally:
        # No Python function may run before these calls, since a Ctrl-C in it would skip them.
        try:
            # Closing alone would not unlock it, if another thread has forked a child meanwhile.
            fcntl.flock(directory, fcntl.LOCK_UN)
        finally:
            os.close(directory)


def try_lock(descriptor: int) -> bool:
    """Locks a file for this process until it is closed. Returns False if another has the lock.

    Children do not inherit this lock.
    """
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
    """Marks a file as used, until the last copy of `descriptor` is closed."""
    fcntl.flock(descriptor, fcntl.LOCK_SH)


def is_only_user(descriptor: int) -> bool:
    """Whether nobody else has marked a file that the caller has marked. The mark stays."""
    is_alone = is_unused(descriptor)
    mark_used(descriptor)
    return is_alone


def remove_unused(file: Path) -> None:
    """Removes a file, or raises an `OSError` if somebody has marked it as used."""
    with file.open("r+b") as stream:
        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        file.unlink()


def replace(draft: Path, file: Path) -> None:
    """Renames `draft` to `file` in one step, replacing any file of that name."""
    draft.replace(file)


def remove(file: Path) -> None:
    """Removes a file if it exists."""
    file.unlink(missing_ok=True)


def replace_with_open(file: Path, draft: Path, stream: BinaryIO) -> None:
    """Renames `draft`, which is open as `stream`, to `file`.

    The stream stays open, so that the draft stays marked as used until it has its new name. Windows
    cannot rename an open file, so there the stream is closed first.
    """
    draft.replace(file)


def allocated_bytes(descriptor: int) -> int:
    """Returns the space that a file takes on the disk, which leaves out its holes."""
    return _STAT_BLOCK_BYTES * os.fstat(descriptor).st_blocks


def free_bytes(descriptor: int) -> int | None:
    """Returns the free space of a file's file system, or None where `allocate` must find out."""
    status = os.fstatvfs(descriptor)
    return status.f_bavail * status.f_frsize


def allocate(descriptor: int, size: int, start: int = 0) -> None:
    """Makes a file at least `size` long. Where it can, it takes real space from `start` on."""
    if hasattr(os, "posix_fallocate") and start < size:
        os.posix_fallocate(descriptor, start, size - start)
    elif os.fstat(descriptor).st_size < size:
        os.ftruncate(descriptor, size)


def sync(descriptor: int) -> None:
    """Waits until all that was written to a file has reached the disk."""
    os.fsync(descriptor)
    if hasattr(fcntl, "F_FULLFSYNC"):  # macOS's fsync leaves the data in the drive's cache.
        with contextlib.suppress(OSError):  # A network file system may not support this.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def sync_folder(folder: Path) -> None:
    """Syncs a folder, so that no power cut can undo the making or renaming of a file in it."""
    directory = os.open(folder, os.O_RDONLY)
    try:
        sync(directory)
    finally:
        os.close(directory)


def boot_id() -> str | None:
    """Returns an id that changes when the machine restarts, or None if the system has none."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None


def map_shared(descriptor: int, size: int) -> npt.NDArray[np.uint8]:
    """Maps `size` bytes of a file for reading and writing. Views of the array keep it mapped.

    It calls libc, because Python's mmap would keep a second descriptor open for each mapping.
    """
    return _array_at(_map(None, size, mmap.MAP_SHARED, descriptor), size)


def map_private(descriptor: int, size: int) -> npt.NDArray[np.uint8]:
    """Maps `size` bytes of a file so that writes never reach it. Bytes beyond its end are zeros."""
    flags = mmap.MAP_PRIVATE | MAP_NORESERVE
    address = _map(None, size, flags | mmap.MAP_ANON, -1)
    array = _array_at(address, size)
    in_file = min(size, os.fstat(descriptor).st_size)
    if in_file:  # The file is laid over the first of those zeros.
        _map(address, in_file, flags | _MAP_FIXED, descriptor)
    return array


def mark_read(descriptor: int) -> None:
    """Marks a file as used by a reader, unless its file system has no locks."""
    with contextlib.suppress(OSError):
        mark_used(descriptor)


def _map(wanted_address: int | None, size: int, flags: int, descriptor: int) -> int:
    access = mmap.PROT_READ | mmap.PROT_WRITE
    offset = ctypes.c_long(0)
    address: int = _libc.mmap(
        ctypes.c_void_p(wanted_address), ctypes.c_size_t(size), access, flags, descriptor, offset
    )
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


def _array_at(address: int, size: int) -> npt.NDArray[np.uint8]:
    """Returns an array over a mapping, which is unmapped when the last view of it is freed."""
    mapping = _Mapping(address, size)
    unmap = weakref.finalize(mapping, _libc.munmap, ctypes.c_void_p(address), ctypes.c_size_t(size))
    unmap.atexit = False
    return np.asarray(mapping)


class _Mapping:
    """Presents a mapping to NumPy. Every array over the mapping keeps this object alive."""

    def __init__(self, address: int, size: int) -> None:
        is_read_only = False
        data = (address, is_read_only)
        self.__array_interface__ = {"data": data, "shape": (size,), "typestr": "|u1", "version": 3}
