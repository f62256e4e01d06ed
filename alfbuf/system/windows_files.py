"""Files on Windows. posix_files.py describes each function."""

import contextlib
import mmap
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import numpy.typing as npt

from alfbuf.errors import StateError

assert sys.platform == "win32"  # On other systems, this makes mypy skip the rest.

import _winapi  # noqa: E402
import msvcrt  # noqa: E402

_SHARE_READ_WRITE_AND_DELETE = 7
_OPEN_EXISTING = 3
_OPEN_ALWAYS = 4

# Others cannot read or write a locked byte, so the byte to lock lies beyond the end of any file.
_LOCKED_BYTE = 2**43

_SCAN_SECONDS = 30.0  # how long to wait for a virus scanner or an indexer to close a file


def open_file(path: Path, flags: int) -> int:
    # A file that os.open has opened cannot be renamed.
    access = _winapi.GENERIC_READ
    if flags & os.O_RDWR:
        access |= _winapi.GENERIC_WRITE
    disposition = _OPEN_ALWAYS if flags & os.O_CREAT else _OPEN_EXISTING
    handle = _winapi.CreateFile(
        str(path), access, _SHARE_READ_WRITE_AND_DELETE, 0, disposition, 0, 0
    )
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Locks a file in the folder, because Windows cannot open a folder itself."""
    file = folder / "alfbuf.lock"
    try:
        with file.open("ab") as stream:
            while not try_lock(stream.fileno()):
                time.sleep(0.01)
            yield
    finally:
        with contextlib.suppress(OSError):  # The next process in line may have it open.
            file.unlink()


def try_lock(descriptor: int) -> bool:
    try:
        _lock(descriptor, msvcrt.LK_NBLCK)
    except PermissionError:
        return False
    return True


def is_unused(descriptor: int) -> bool:
    is_locked = try_lock(descriptor)
    if is_locked:
        _lock(descriptor, msvcrt.LK_UNLCK)
    return is_locked


def mark_used(descriptor: int) -> None:
    """Takes an exclusive lock, so a file can have only one mark on Windows."""
    _lock(descriptor, msvcrt.LK_NBLCK)


def is_only_user(descriptor: int) -> bool:
    """Returns True, because the caller's mark is the only one that the file can have."""
    return True


def remove_unused(file: Path) -> None:
    file.unlink()  # This fails while the file is open.


def replace(draft: Path, file: Path) -> None:
    _when_closed(file, lambda: draft.replace(file))


def remove(file: Path) -> None:
    _when_closed(file, lambda: file.unlink(missing_ok=True))


def replace_with_open(file: Path, draft: Path, stream: BinaryIO) -> None:
    stream.close()
    replace(draft, file)


def allocated_bytes(descriptor: int) -> int:
    return os.fstat(descriptor).st_size


def free_bytes(descriptor: int) -> int | None:
    return None


def allocate(descriptor: int, size: int, start: int = 0) -> None:
    if os.fstat(descriptor).st_size < size:
        os.ftruncate(descriptor, size)


def sync(descriptor: int) -> None:
    os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    """Does nothing, because Python offers no way to sync a folder on Windows."""


def boot_id() -> str | None:
    return None


def map_shared(descriptor: int, size: int) -> npt.NDArray[np.uint8]:
    return np.frombuffer(mmap.mmap(descriptor, size), np.uint8)


def map_private(descriptor: int, size: int) -> npt.NDArray[np.uint8]:
    """A file that is too short is copied and padded. Only a power cut leaves such a file."""
    in_file = min(size, os.fstat(descriptor).st_size)
    mapping = mmap.mmap(descriptor, in_file, access=mmap.ACCESS_COPY) if in_file else b""
    array = np.frombuffer(mapping, np.uint8)
    return array if in_file == size else np.pad(array, (0, size - in_file))


def mark_read(descriptor: int) -> None:
    """Does nothing, because Windows itself refuses to shorten a file that is mapped."""


def _when_closed(file: Path, change: Callable[[], object]) -> None:
    """Calls `change`, and tries again for as long as another program has `file` open.

    Windows refuses to rename or remove an open file, and virus scanners open every new one.
    """
    deadline = time.monotonic() + _SCAN_SECONDS
    while True:
        try:
            change()
            return
        except PermissionError as error:
            if time.monotonic() > deadline:
                raise StateError(
                    f"cannot replace or remove {file}: it is read-only, or another program has "
                    f"kept it open for {_SCAN_SECONDS} s. Close that program, or use another name"
                ) from error
        time.sleep(0.02)


def _lock(descriptor: int, action: int) -> None:
    """Locks or unlocks `_LOCKED_BYTE`, by `action`, and keeps the file's position."""
    position = os.lseek(descriptor, 0, os.SEEK_CUR)
    os.lseek(descriptor, _LOCKED_BYTE, os.SEEK_SET)
    try:
        msvcrt.locking(descriptor, action, 1)
    finally:
        os.lseek(descriptor, position, os.SEEK_SET)
