"""Making files so that a kill, a power cut or a full disk leaves nothing half done."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from alfbuf.errors import InvalidValueError, NoSpaceError
from alfbuf.system import files

# The files of a buffer's folder, and those that it has only while it is made or repaired.
MANIFEST = "alfbuf.json"
BLOCK = "alfbuf.bin"
LOG = "alfbuf.edits"
RUNTIME = "alfbuf.live"
MANIFEST_DRAFT = "alfbuf.json.partial"
BLOCK_DRAFT = "alfbuf.bin.partial"
FILLING = "alfbuf.partial"
NUMBERED_BLOCK = r"alfbuf\.([1-9][0-9]*)\.bin"
RUNTIME_DRAFT = "alfbuf.live.partial"
_FOLDER_FILES = (MANIFEST, BLOCK, LOG, RUNTIME, MANIFEST_DRAFT, BLOCK_DRAFT, RUNTIME_DRAFT, FILLING)


def user_path(path: str | os.PathLike[str]) -> Path:
    """The path that a user means: a leading ``~`` is their home folder."""
    return Path(os.path.expanduser(path))


def is_of_a_folder(file: Path) -> bool:
    """Whether `file` is one of a buffer's folder, or leads to or through one by symbolic links."""
    seen = set()
    while file not in seen:
        seen.add(file)
        folder = file.parent.resolve()
        # Some file systems ignore case. One such name alone makes no buffer's folder.
        name = file.name.casefold()
        has_the_name = name in _FOLDER_FILES or re.fullmatch(NUMBERED_BLOCK, name)
        if has_the_name and sum((folder / each).exists() for each in _FOLDER_FILES) > 1:
            return True
        if file.is_symlink():
            file = folder / file.readlink()
    return False


@contextlib.contextmanager
def opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = files.open_file(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder if need be, and lets one process at a time into the block."""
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
    with opened(file, os.O_RDWR) as descriptor:
        files.sync(descriptor)


def reserve_file(file: Path, size: int, start: int = 0) -> None:
    """As `reserve`. It makes the file if need be."""
    with opened(file, os.O_RDWR | os.O_CREAT) as descriptor:
        reserve(descriptor, size, file.parent, start)


def reserve(descriptor: int, size: int, folder: Path, start: int = 0) -> None:
    """Gives a file space from `start` to `size`. Writing to a hole on a full disk is a SIGBUS."""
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
    """A stream to a draft, which takes the place of `file` once all of it is on the disk."""
    _remove_dead_drafts(file.parent)
    with contextlib.ExitStack() as stack:
        while True:
            draft = file.with_name(f"{file.name}.alfbuf-{os.urandom(4).hex()}.partial")
            stack.callback(draft.unlink, missing_ok=True)
            stream = stack.enter_context(draft.open("xb"))
            with contextlib.suppress(OSError):  # a file system without locks
                files.mark_used(stream.fileno())
            if draft.exists():  # another save may have removed it before it was marked
                break
        if file.exists():
            shutil.copymode(file, draft)
        yield stream
        stream.flush()
        files.sync(stream.fileno())
        files.replace_with_open(file, draft, stream)
    files.sync_folder(file.parent)


def _remove_dead_drafts(folder: Path) -> None:
    """Those of killed saves to any file in the folder."""
    for draft in folder.glob("*.partial"):
        if not re.fullmatch(r".*\.alfbuf-[0-9a-f]{8}\.partial", draft.name):
            continue
        with contextlib.suppress(OSError):  # it is in use, gone already, or another user's
            files.remove_unused(draft)
