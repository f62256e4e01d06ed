"""The file of a folder that holds what only running processes need, after a header.

The header has the version of what follows, and a *stamp*. While the stamp stays the same, the
kernel has lost none of the folder's pages, so its rows need no check.
"""

import contextlib
import os
from pathlib import Path

from alfbuf.errors import StateError
from alfbuf.formats import disk
from alfbuf.formats.blocks import FileBlock
from alfbuf.formats.disk import BLOCK, RUNTIME
from alfbuf.store.runtime import RUNTIME_VERSION, runtime_bytes
from alfbuf.store.schema import Schema
from alfbuf.system import choice, files

_STAMP_AT = 32
HEADER_BYTES = 256


def created(file: Path, schema: Schema) -> FileBlock:
    """A new one, with no stamp."""
    files.remove(file)
    disk.reserve_file(file, HEADER_BYTES + runtime_bytes(schema))
    return mapped(file)


def mapped(file: Path) -> FileBlock:
    return FileBlock.over(files.open_file(file, os.O_RDWR))


def is_stamped(folder: Path) -> bool:
    return _header(folder)[_STAMP_AT:] == _stamp(folder)


def stamp(folder: Path, name: str = RUNTIME) -> None:
    with (folder / name).open("r+b") as file:
        file.write(_version() + _stamp(folder))


def require_joinable(folder: Path, is_current: bool) -> None:
    """Raises unless this process can share the folder with those that have it open."""
    if not is_current or _header(folder)[:_STAMP_AT] != _version():
        raise StateError(
            f"{folder} is open in another release of alfbuf or under another ALFBUF_SYSTEM, or its "
            f"{RUNTIME} was removed while in use: it can be opened when those processes have closed it"
        )
    boot = files.boot_id()
    if boot and not _header(folder)[_STAMP_AT:].startswith(boot.encode()):
        raise StateError(
            f"{folder} is open on another machine, whose memory this one cannot share. Use a "
            "folder for each machine, or alfbuf.distributed.ShardedReplay"
        )


def _version() -> bytes:
    return f"alfbuf live {RUNTIME_VERSION} {choice.NAME}".encode().ljust(_STAMP_AT, b"\0")


def _header(folder: Path) -> bytes:
    with contextlib.suppress(FileNotFoundError), (folder / RUNTIME).open("rb") as file:
        return file.read(HEADER_BYTES)
    return b""


def _stamp(folder: Path) -> bytes:
    boot = files.boot_id() or os.urandom(16).hex()
    block = (folder / BLOCK).stat()
    return f"{boot} {block.st_dev} {block.st_ino}".encode().ljust(HEADER_BYTES - _STAMP_AT, b"\0")
