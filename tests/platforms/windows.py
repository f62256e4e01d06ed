"""For simulation.py: what only Windows has, and how its files behave."""

import contextlib
import errno
import fcntl
import os
import struct
import sys
from pathlib import Path
from types import SimpleNamespace

from tests.platforms.simulation import is_called_by_alfbuf

_UNLOCK = 0
_LOCK = 2
_READ = 0x80000000
_WRITE = 0x40000000
_SHARE_DELETE = 4
_OPEN_ALWAYS = 4

_renamable = set()  # the inodes of the files that were opened with _SHARE_DELETE


def _create_file(path, access, sharing, security, making, attributes, template):
    flags = (os.O_RDWR if access & _WRITE else os.O_RDONLY) | os.O_CREAT * (making == _OPEN_ALWAYS)
    if os.path.isdir(path):
        raise PermissionError(errno.EACCES, "Access is denied", path)
    descriptor = os.open(path, flags, 0o666)
    if sharing & _SHARE_DELETE:
        _renamable.add(os.fstat(descriptor).st_ino)
    return descriptor


def _locking(descriptor, action, count):
    """As on Windows, a lock belongs to one opening of the file."""
    kind = {_UNLOCK: fcntl.F_UNLCK, _LOCK: fcntl.F_WRLCK}[action]
    try:
        fcntl.fcntl(
            descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqq", kind, os.SEEK_CUR, 0, count, 0)
        )
    except BlockingIOError:
        raise PermissionError(errno.EACCES, "Permission denied") from None


OS = {"name": "nt", "O_NOINHERIT": 0x80}
MODULES = {
    "_winapi": SimpleNamespace(CreateFile=_create_file, GENERIC_READ=_READ, GENERIC_WRITE=_WRITE),
    "msvcrt": SimpleNamespace(
        open_osfhandle=lambda handle, flags: handle,
        locking=_locking,
        LK_UNLCK=_UNLOCK,
        LK_NBLCK=_LOCK,
    ),
}


def refuse_what_windows_does(event, arguments):
    """A folder cannot be opened. A file that is open or mapped cannot be renamed or removed."""
    if event not in ("open", "os.rename", "os.remove") or not is_called_by_alfbuf():
        return
    if event == "open":
        is_rmtree = sys._getframe(1).f_globals["__name__"] == "shutil"  # which would not, there
        if not (is_rmtree or isinstance(arguments[0], int)) and os.path.isdir(arguments[0]):
            raise PermissionError(errno.EACCES, "Permission denied", arguments[0])
        return
    for path in arguments[: 2 if event == "os.rename" else 1]:
        if os.path.isfile(path) and os.stat(path).st_ino not in _renamable and _is_open(path):
            raise PermissionError(errno.EACCES, "The file is being used by another process", path)


def _is_open(path):
    held = [line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()]
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # the listing's own
            held.append(os.readlink(link))
    return os.path.realpath(path) in held
