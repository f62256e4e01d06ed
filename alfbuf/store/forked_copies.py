"""Making a private store usable in a forked child, which gets a copy of its memory.

The copy needs a free lock, because a thread that held it does not exist in the child. It needs its
own random draws. And it must refuse changes, because the parent would never see them.
"""

import os
import weakref
from typing import TYPE_CHECKING

from alfbuf.ipc import RLock
from alfbuf.store.generator import FORKED_COPY
from alfbuf.store.runtime import IS_INHERITED, LONGEST_COPY_SECONDS
from alfbuf.system import forks

if TYPE_CHECKING:
    from alfbuf.store.store import Store

_private_stores: "weakref.WeakSet[Store]" = weakref.WeakSet()
_locks_held_for_fork: list[RLock] = []
_fork_count = 0  # It gives each child of this process another key.


def track(store: "Store") -> None:
    """Has every later fork prepare the child's copy of this private store."""
    _private_stores.add(store)
    if store.device_link:
        forks.limit_threads_if_forked()


def _before_fork() -> None:
    """Takes the lock of each store whose engine works with torch's operations.

    Those let other threads run, so without the lock, the child could copy a half-done write.
    """
    global _fork_count
    _fork_count += 1
    for store in list(_private_stores):
        if not store.device_link:
            continue
        is_taken = store.device_link.launch_lock.__enter__(LONGEST_COPY_SECONDS)
        if is_taken:
            _locks_held_for_fork.append(store.device_link.launch_lock)


def _after_fork_in_parent() -> None:
    """Releases the locks that this thread took. Another thread may be forking too."""
    own_locks = [lock for lock in _locks_held_for_fork if lock.held()]
    for lock in own_locks:
        _locks_held_for_fork.remove(lock)
        lock.__exit__()


def _after_fork_in_child() -> None:
    _locks_held_for_fork.clear()
    for store in _private_stores:
        if store.device_link:
            forks.limit_threads_if_forked()
        store_ids = store.runtime.store_ids.copy()
        store.initialize_runtime()
        store.runtime.store_ids[:] = store_ids  # A store that was replaced must stay unusable.
        store.reseed(FORKED_COPY, _fork_count)
        store.runtime.signals[IS_INHERITED] = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
