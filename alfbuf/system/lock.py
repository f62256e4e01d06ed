"""The parts of a lock's memory, and calls on a bare mutex. `alfbuf.ipc.RLock` is the lock."""

from alfbuf.system import _native
from alfbuf.system.choice import backend

LOCK_BYTES = 128  # whole cache lines for the `Lock` of lock.h
MUTEX_BYTES = _native.MUTEX_BYTES
STORE_ID_AT = _native.STORE_ID_AT

fence = _native.fence
holder_of = _native.holder_of
reset_mutex = _native.reset_mutex


def describe_thread(holder: int) -> str:
    """Names the process of what `holder_of` gave."""
    return str(backend.describe_holder(holder))
