"""A folder's runtime file, ``alfbuf.live``, which holds the lock and the caches of its users.

Nothing in it is needed once no process has the folder open, except for its header. The header has
the version of what follows it, and then a *stamp*, which names the machine's current boot and the
device and inode of block 0. If the stamp still matches, the machine has not restarted and the
folder is not a copy. So no write to it can have been lost, and its rows need no check.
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

_VERSION_BYTES = 32
_STAMP_BYTES = 224
HEADER_BYTES = _VERSION_BYTES + _STAMP_BYTES


def create(file: Path, schema: Schema) -> FileBlock:
    """Makes and maps a runtime file of zeros, in place of any old one. It has no stamp yet."""
    files.remove(file)
    disk.reserve_file(file, HEADER_BYTES + runtime_bytes(schema))
    return map_shared(file)


def map_shared(file: Path) -> FileBlock:
    """Maps a whole runtime file, with its header."""
    return FileBlock.over(files.open_file(file, os.O_RDWR))


def is_stamped(folder: Path) -> bool:
    """Returns whether the folder's stamp still matches, so that its rows need no check."""
    return _read_header(folder)[_VERSION_BYTES:] == _current_stamp(folder)


def stamp(folder: Path, name: str = RUNTIME) -> None:
    """Writes the header of the runtime file `name`. Call it only when the rows are known intact."""
    with (folder / name).open("r+b") as file:
        file.write(_current_version() + _current_stamp(folder))


def require_joinable(folder: Path, is_current_format: bool) -> None:
    """Raises a `StateError` unless this process can share the folder with those that have it open.

    Args:
        is_current_format: whether the folder's manifest is of this release's version.
    """
    header = _read_header(folder)
    if not is_current_format or header[:_VERSION_BYTES] != _current_version():
        raise StateError(
            f"{folder} is open in another release of alfbuf or under another ALFBUF_SYSTEM, or its "
            f"{RUNTIME} was removed while in use: it can be opened when those processes have "
            "closed it"
        )
    boot = files.boot_id()
    if boot and not header[_VERSION_BYTES:].startswith(boot.encode()):
        raise StateError(
            f"{folder} is open on another machine, whose memory this one cannot share. Use a "
            "folder for each machine, or alfbuf.distributed.ShardedReplay"
        )


def _read_header(folder: Path) -> bytes:
    with contextlib.suppress(FileNotFoundError), (folder / RUNTIME).open("rb") as file:
        return file.read(HEADER_BYTES)
    return b""


def _current_version() -> bytes:
    return f"alfbuf live {RUNTIME_VERSION} {choice.NAME}".encode().ljust(_VERSION_BYTES, b"\0")


def _current_stamp(folder: Path) -> bytes:
    # If the system has no boot id, the stamp is random. It never matches, so the rows are checked.
    boot = files.boot_id() or os.urandom(16).hex()
    block = (folder / BLOCK).stat()
    return f"{boot} {block.st_dev} {block.st_ino}".encode().ljust(_STAMP_BYTES, b"\0")
