"""The parts of a lock's memory, and calls on a bare mutex. `alfbuf.ipc.RLock` is the lock."""

from alfbuf.system._native import MUTEX_BYTES, SEAL_AT, fence, holder_of, reset_mutex
from alfbuf.system.choice import backend

__all__ = [
    "LOCK_BYTES",
    "MUTEX_BYTES",
    "SEAL_AT",
    "describe_thread",
    "fence",
    "holder_of",
    "reset_mutex",
]

LOCK_BYTES = 128  # whole cache lines for the `Lock` of lock.h


def describe_thread(holder: int) -> str:
    """Names the process of what `holder_of` gave."""
    return str(backend.describe_holder(holder))
