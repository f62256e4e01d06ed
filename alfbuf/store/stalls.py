"""Writers that wait for room in a ring that is not full.

A reader that waits for more rows than such a ring holds would wait for ever, and so would the
writer. A ring is not full, and yet has no room, if its bytes have run out or the write is a batch.
"""

from alfbuf.store.store import Store
from alfbuf.system.memory import Array


def stamps(store: Store, env_ids: Array) -> Array:
    """For each env, a positive number that changes with every write and removal."""
    return store.oldest[env_ids] + store.next[env_ids] + 1  # type: ignore[no-any-return]


def note(store: Store, env_ids: Array, when: Array) -> None:
    """Under the lock: a writer found no room in the envs, whose `stamps` were `when`."""
    stalls = store.runtime.arrays["stalls"]
    if (stalls[env_ids] != when).any():
        store.lock.notify()
        stalls[env_ids] = when


def forget(store: Store, env_ids: Array) -> None:
    """For a writer that has given up. One that still waits notes its stall again."""
    store.runtime.arrays["stalls"][env_ids] = 0


def are_stalled(store: Store, env_ids: Array) -> Array:
    """Under the lock: which envs have not changed since a writer found no room in them."""
    return store.runtime.arrays["stalls"][env_ids] == stamps(store, env_ids)  # type: ignore[no-any-return]
