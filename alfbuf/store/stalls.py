"""Noting that a writer waits for room in a ring that is not full.

A ring can lack room without being full, if its bytes have run out or the write is a whole batch. A
reader that waits for more rows than such a ring holds would wait for ever, and so would the writer.
So the writer notes that it has *stalled*, and the reader checks for that.
"""

from alfbuf.store.store import Store
from alfbuf.system.memory import Array


def change_counts(store: Store, env_ids: Array) -> Array:
    """Returns for each env a positive number that changes with every write and every removal."""
    counts: Array = store.oldest[env_ids] + store.next[env_ids] + 1
    return counts


def note(store: Store, env_ids: Array, when: Array) -> None:
    """Notes that a writer found no room in these envs, and wakes the readers. Hold the lock.

    Args:
        when: the envs' `change_counts` at the time of that attempt.
    """
    stalls = store.runtime.arrays["stalls"]
    if (stalls[env_ids] != when).any():
        store.lock.notify()
        stalls[env_ids] = when


def forget(store: Store, env_ids: Array) -> None:
    """Clears the note when a writer gives up. Any writer that still waits will note it again."""
    store.runtime.arrays["stalls"][env_ids] = 0


def are_stalled(store: Store, env_ids: Array) -> Array:
    """Returns a mask of the envs that have not changed since a writer stalled. Hold the lock."""
    is_stalled: Array = store.runtime.arrays["stalls"][env_ids] == change_counts(store, env_ids)
    return is_stalled
