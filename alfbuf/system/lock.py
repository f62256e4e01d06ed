"""The layout of a lock's memory, and calls on a bare mutex. `alfbuf.ipc.RLock` is the lock."""

from alfbuf.system import _native
from alfbuf.system.choice import backend

LOCK_BYTES = 128  # the size of the `Lock` of lock.h, rounded up to whole cache lines
MUTEX_BYTES = _native.MUTEX_BYTES
STORE_ID_AT = _native.STORE_ID_AT

fence = _native.fence
holder_of = _native.holder_of
reset_mutex = _native.reset_mutex


def describe_thread(holder: int) -> str:
    """Names the process of a mutex's holder for a message, given what `holder_of` returned."""
    return backend.describe_holder(holder)
