"""The names of a folder's files, and writing files so that a crash leaves nothing half done.

A *draft* is a file that is written under a temporary name, and renamed once it is on the disk.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from alfbuf.errors import InvalidValueError, NoSpaceError
from alfbuf.system import files

# The files of a buffer's folder.
MANIFEST = "alfbuf.json"
BLOCK = "alfbuf.bin"
NUMBERED_BLOCK = r"alfbuf\.([1-9][0-9]*)\.bin"  # A regular expression.
LOG = "alfbuf.edits"
RUNTIME = "alfbuf.live"

# A folder has these only while it is being made, changed or repaired.
MANIFEST_DRAFT = "alfbuf.json.partial"
BLOCK_DRAFT = "alfbuf.bin.partial"
RUNTIME_DRAFT = "alfbuf.live.partial"
STAGING_FOLDER = "alfbuf.partial"

_FOLDER_FILES = (
    MANIFEST,
    BLOCK,
    LOG,
    RUNTIME,
    MANIFEST_DRAFT,
    BLOCK_DRAFT,
    RUNTIME_DRAFT,
    STAGING_FOLDER,
)


def user_path(path: str | os.PathLike[str]) -> Path:
    """Returns a path that a user gave, with a leading ``~`` replaced by their home folder."""
    return Path(os.path.expanduser(path))


def belongs_to_a_buffer_folder(file: Path) -> bool:
    """Returns whether `file` is one of a buffer's folder, or a symbolic link leads it to one."""
    seen = set()
    while file not in seen:
        seen.add(file)
        folder = file.parent.resolve()
        name = file.name.casefold()  # Some file systems ignore case.
        has_reserved_name = name in _FOLDER_FILES or re.fullmatch(NUMBERED_BLOCK, name)
        # A single file with such a name does not make its folder a buffer's.
        if has_reserved_name and sum((folder / other).exists() for other in _FOLDER_FILES) > 1:
            return True
        if file.is_symlink():
            file = folder / file.readlink()
    return False


@contextlib.contextmanager
def opened(path: Path, flags: int) -> Iterator[int]:
    """Opens a file with the flags of `os.open`, and yields its descriptor."""
    descriptor = files.open_file(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes `folder` if it does not exist, and holds an exclusive lock on it across processes."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise InvalidValueError(
            f"path must name a folder, and {folder} is a file or lies under one. To read a file "
            "that `save` wrote, use alfbuf.load(file)"
        ) from None
    with files.locked(folder):
        yield


def sync_file(file: Path) -> None:
    """Waits until the contents of `file` are on the disk."""
    with opened(file, os.O_RDWR) as descriptor:
        files.sync(descriptor)


def sync_stream(stream: BinaryIO) -> None:
    """Waits until all that was written to an open file is on the disk."""
    stream.flush()
    files.sync(stream.fileno())


def reserve_file(file: Path, size: int, start: int = 0) -> None:
    """Calls `reserve` on a file by its path, and makes the file if it does not exist."""
    with opened(file, os.O_RDWR | os.O_CREAT) as descriptor:
        reserve(descriptor, size, file.parent, start)


def reserve(descriptor: int, size: int, folder: Path, start: int = 0) -> None:
    """Allocates disk space for the bytes from `start` up to `size` of an open file in `folder`.

    A file that is mapped must have no holes where it is written to. If the disk is full, a write to
    a hole kills the process with SIGBUS.

    Raises:
        NoSpaceError: if the disk does not have that space.
    """
    needed = size - start - files.allocated_bytes(descriptor)
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise NoSpaceError(f"{needed:,} bytes are needed in {folder}, and {free:,} are available")
    try:
        files.allocate(descriptor, size, start)
    except OSError as error:
        raise NoSpaceError(f"cannot reserve {size:,} bytes in {folder}: {error}") from None


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[BinaryIO]:
    """Yields a stream whose contents become `file`, in one step, when the `with` block ends.

    The stream writes to a draft beside `file`, which is renamed once all of it is on the disk. So
    after an error, a kill or a power cut, `file` is either as it was or complete. It keeps its
    permissions. Several processes may replace one file at once, and the last to finish wins.

    A killed process leaves its draft behind. The next call for any file in that folder removes it.
    """
    _remove_abandoned_drafts(file.parent)
    with contextlib.ExitStack() as stack:
        while True:
            draft = file.with_name(f"{file.name}.alfbuf-{os.urandom(4).hex()}.partial")
            stack.callback(draft.unlink, missing_ok=True)
            stream = stack.enter_context(draft.open("xb"))
            with contextlib.suppress(OSError):  # Some file systems have no locks.
                files.mark_used(stream.fileno())
            # Until the draft was locked, another process could take it for abandoned and remove it.
            if draft.exists():
                break
        if file.exists():
            shutil.copymode(file, draft)
        yield stream
        sync_stream(stream)
        files.replace_with_open(file, draft, stream)
    files.sync_folder(file.parent)


def _remove_abandoned_drafts(folder: Path) -> None:
    """Removes those drafts of `replacing` in `folder` on which no process holds a lock."""
    for draft in folder.glob("*.partial"):
        if not re.fullmatch(r".*\.alfbuf-[0-9a-f]{8}\.partial", draft.name):
            continue
        with contextlib.suppress(OSError):  # It is in use, is gone already, or is another user's.
            files.remove_unused(draft)
