"""The back end for macOS and other POSIX systems, and for the threads of a process on Windows.

It offers the names of linux.py, which describes them. The work is done in portable.c.
"""

import ctypes
import functools
import os
import sys
import tempfile
from typing import Any

from alfbuf.system.probe import C_CORE

assert C_CORE and C_CORE.origin
_quick, _sleeping = ctypes.PyDLL(C_CORE.origin), ctypes.CDLL(C_CORE.origin)
_quick.portable_start()


def _function(library: ctypes.CDLL, name: str, result: Any, *others: Any) -> Any:
    """A function of portable.c, whose first argument is an address."""
    function = library[f"portable_{name}"]
    function.restype, function.argtypes = result, [ctypes.c_void_p, *others]
    return function


TAKEN, HELD, BUSY = True, (True,), (False,)

try_lock = _function(_quick, "try", ctypes.c_bool)
await_lock = _function(_sleeping, "await", ctypes.c_bool, ctypes.c_double)
unlock = _function(_quick, "release", None, *[ctypes.py_object] * 3)
sleep = _function(_sleeping, "sleep", None, ctypes.c_uint32, ctypes.c_double)
post, take_post = _function(_quick, "post", None), _function(_quick, "take", ctypes.c_bool)
time_limit = float
# A dead holder's mutex needs no mending, sleepers poll, and a semaphore starts as zeros.
mend = wake = reset_semaphore = id

_reset = _function(_quick, "reset", None, ctypes.c_bool)
_holder = _function(_quick, "holder", ctypes.c_int)
_is_mine = _function(_quick, "is_mine", ctypes.c_bool)


def reset_mutex(mutex: Any, is_recursive: bool) -> None:
    _reset(mutex.ctypes.data, is_recursive)


def holder_of(mutex: Any) -> int:
    return int(_holder(mutex.ctypes.data))


def is_mine(mutex: Any) -> bool:
    return bool(_is_mine(mutex.ctypes.data))


def describe_holder(process: int) -> str:
    return f"process {process}"


def await_post(semaphore: Any, seconds: float) -> bool:
    sleep(semaphore, 0, seconds)
    return bool(take_post(semaphore))


def nameless_file() -> int:
    # What multiprocessing uses. ctypes cannot call shm_open, which is variadic on macOS.
    import _posixshmem

    name = f"/alfbuf-{os.urandom(8).hex()}"
    descriptor: int = _posixshmem.shm_open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
    _posixshmem.shm_unlink(name)
    return descriptor


@functools.cache
def prepare_to_share() -> None:
    """Enters this process in the roll, which stays open. Nobody can read it, and so close it."""
    if sys.platform != "win32":
        roll = os.path.join(tempfile.gettempdir(), f"alfbuf-{os.getuid()}.roll")
        flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        _quick.portable_enrol(os.open(roll, flags, 0o200))


def write_back(mapped: Any) -> None:
    address, size = ctypes.c_void_p(mapped.ctypes.data), ctypes.c_size_t(len(mapped))
    if sys.platform == "win32":
        mapped.base.obj.flush()  # the mmap
    elif status := _sleeping.portable_write_back(address, size):
        raise OSError(status, os.strerror(status))
