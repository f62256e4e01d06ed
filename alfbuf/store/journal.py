"""Changing several cursors as one step, even if the process is killed part-way.

A commit first writes the new values to the journal. Setting the journal's length is the point of no
return. If the writer dies after that, the next holder of the lock finishes the commit.
"""

from typing import NamedTuple

from alfbuf.errors import StateError
from alfbuf.ipc import RLock
from alfbuf.system.memory import Array


class Journal(NamedTuple):
    """The changes that a commit is about to make to the cursors. All arrays are int64.

    Attributes:
        length: ``[1]``, the number of changes. It is 0 between commits.
        indices: for each change, the flat index of a cursor.
        values: for each change, the cursor's new value.
    """

    length: Array
    indices: Array
    values: Array


def commit(lock: RLock, cursors: Array, journal: Journal, indices: Array, values: Array) -> None:
    """Sets the cursors at the flat `indices` to `values`. The caller must hold `lock`."""
    lock.notify()
    journal.indices[: indices.size] = indices.ravel()
    journal.values[: indices.size] = values.ravel()
    lock.set_mid_change(True)
    journal.length[0] = indices.size
    _apply_journal(cursors, journal)
    lock.set_mid_change(False)


def repair(store_ids: Array, cursors: Array, journal: Journal) -> None:
    """Finishes a commit that was cut off. The store's lock calls this for its next holder.

    Raises:
        StateError: if the two `store_ids` differ, because another store has replaced this one.
    """
    _apply_journal(cursors, journal)
    store_id, store_id_copy = store_ids
    if store_id != store_id_copy:
        raise StateError(
            "the buffer was moved or shared, or got other fields, while this call, iterator or "
            "process was using it, and the call changed nothing. Make it again, or call to(), "
            "share_memory(), add_field() and BatchDataset before other threads and processes start"
        )


def _apply_journal(cursors: Array, journal: Journal) -> None:
    """Copies the changes to the cursors, and empties the journal. Repeating it does no harm."""
    # A folder's journal may be damaged, so neither its length nor its indices are trusted.
    count = max(journal.length[0], 0)
    indices = journal.indices[:count]
    values = journal.values[:count]
    in_range = (indices >= 0) & (indices < cursors.size)
    cursors.reshape(-1)[indices[in_range]] = values[in_range]
    journal.length[0] = 0
