"""Making files so that a kill, a power cut or a full disk leaves nothing half done."""

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from alfbuf.errors import NoSpaceError

if sys.platform != "win32":
    import fcntl


@contextlib.contextmanager
def opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[int]:
    """Makes the folder if need be, and lets one process at a time into the block."""
    folder.mkdir(parents=True, exist_ok=True)
    with opened(folder, os.O_RDONLY) as directory:
        fcntl.flock(directory, fcntl.LOCK_EX)
        try:
            yield directory
        finally:
            fcntl.flock(directory, fcntl.LOCK_UN)  # closing would not do if a thread has forked


def is_unused(descriptor: int) -> bool:
    """Whether nobody else has marked this file with `mark_used`."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    return True


def mark_used(descriptor: int) -> None:
    """The mark lasts until the last copy of the descriptor, and of its mapping, has gone."""
    fcntl.flock(descriptor, fcntl.LOCK_SH)


def reserve(descriptor: int, size: int, folder: Path) -> None:
    """Gives a file disk space for `size` bytes. Writing to a hole on a full disk is a SIGBUS."""
    needed, free = size - 512 * os.fstat(descriptor).st_blocks, shutil.disk_usage(folder).free
    if needed > free:
        raise NoSpaceError(f"{needed:,} bytes are needed in {folder}, and {free:,} are available")
    try:
        os.posix_fallocate(descriptor, 0, size)
    except OSError as error:
        raise NoSpaceError(f"cannot reserve {size:,} bytes in {folder}: {error}") from None


def sync_folder(folder: Path) -> None:
    """Without this, a power cut could undo the making or renaming of a file."""
    if sys.platform != "win32":
        with opened(folder, os.O_RDONLY) as directory:
            os.fsync(directory)


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[BinaryIO]:
    """A stream to a draft, which takes the place of `file` once all of it is on the disk."""
    _remove_dead_drafts(file)
    with contextlib.ExitStack() as stack:
        while True:
            draft = file.with_name(f"{file.name}.alfbuf-{os.urandom(4).hex()}.partial")
            stack.callback(draft.unlink, missing_ok=True)
            stream = stack.enter_context(draft.open("xb"))
            if sys.platform != "win32":  # where an open file cannot be removed anyway
                with contextlib.suppress(OSError):  # a file system without locks
                    mark_used(stream.fileno())
            if draft.exists():  # another save may have removed it before it was marked
                break
        if file.exists():
            shutil.copymode(file, draft)
        yield stream
        stream.flush()
        os.fsync(stream.fileno())
        if sys.platform == "win32":
            stream.close()
        draft.replace(file)
    sync_folder(file.parent)


def _remove_dead_drafts(file: Path) -> None:
    """Those of killed saves to any file in the folder, and of release 0.1's to this one."""
    pattern = re.compile(rf"(.*\.alfbuf-|{re.escape(file.name)}\.)[0-9a-f]{{8}}\.partial")
    for draft in file.parent.glob("*.partial"):
        if not pattern.fullmatch(draft.name):
            continue
        with contextlib.suppress(OSError):  # it is in use, gone already, or another user's
            if sys.platform == "win32":
                draft.unlink()
                continue
            with opened(draft, os.O_RDWR) as descriptor:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                draft.unlink()
