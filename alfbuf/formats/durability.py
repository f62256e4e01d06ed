"""The changes to a store that need extra steps if it lives in a folder: flushes, loads and edits.

After a power cut, each page of a folder's files may be as it was at any time since the last
`flush`. Three things let the folder survive that:

- Each row has a checksum (row_checksums.py), so recovery can tell which rows are intact.
- `flush` records each env's next position, so recovery knows which rows it must not give up.
- An edit of stored rows is written to a log first (edit_log.py), so recovery can finish it.

recovery.py is what uses them when the folder is opened again.
"""

from collections.abc import Callable, Sequence
from typing import Any

from alfbuf.engine.writing import scatter
from alfbuf.formats import edit_log
from alfbuf.formats.folder_store import APPLIED_KEY, FLUSHED_KEY, extra_array, is_on_disk
from alfbuf.formats.row_checksums import place_terms, stored_terms, write_checksums
from alfbuf.store.runtime import LEASES_IN_USE, LOADS
from alfbuf.store.schema import IS_CLEAN_KEY, Schema
from alfbuf.store.snapshots import replace_contents
from alfbuf.store.store import Store
from alfbuf.system.memory import Array

__all__ = [
    "edit_rows",
    "flush",
    "forget_references",
    "is_on_disk",
    "load",
    "place_terms",
    "stored_terms",
    "sync",
]


def flush(store: Store) -> None:
    """Waits until every write so far is on the disk, and records that for recovery.

    It does nothing for a store in memory.
    """
    if not is_on_disk(store):
        return
    sync(store)  # Most pages are written here, where no other user has to wait for the lock.
    with store.lock:
        edit_log.empty(store)
        # That has synced the arrays again, so only now is it true that these rows are on the disk.
        extra_array(store, FLUSHED_KEY)[:] = store.next
        store.is_clean[...] = not store.runtime.signals[LEASES_IN_USE]
        for key in store.allocation.places.keys() & {FLUSHED_KEY, APPLIED_KEY, IS_CLEAN_KEY}:
            store.allocation.block_of(key).sync()


def sync(store: Store) -> None:
    """Waits until a folder's arrays are on the disk. Unlike `flush`, it records nothing."""
    store.allocation.sync()


def forget_references(store: Store) -> None:
    """Erases the references of the lz4 and zstd fields, if the store has no rows left.

    A reference is the first value that such a field got, against which later values are encoded.
    Its last byte says whether it is set. The caller must hold the store's lock.
    """
    if not store.bytes:
        return
    references = [store.bytes.reference(leaf) for leaf in store.schema.byte_leaves]
    in_use = [reference for reference in references if reference is not None and reference[-1]]
    if not in_use or store.sizes().any():
        return
    store.runtime.cancel_claims()  # Rows that are being copied in may need the references too.
    flush(store)  # Otherwise a power cut could bring back rows that need them.
    store.runtime.signals[LOADS] += 1  # This makes a writer that has used one encode again.
    for reference in in_use:
        reference[-1] = False
        reference[:-1] = 0


def load(store: Store, cursors: Array, fill: Callable[[], None], sizes: Schema) -> None:
    """Replaces the contents of a store, in memory or in a folder, and starts new episodes.

    Args:
        cursors: the new cursors, which are published last.
        fill: writes all the other arrays. It is called under the lock, while the store is empty.
        sizes: a schema with the sizes that the rings get, if they can grow.
    """
    cursors = cursors.copy()

    def forget_old_rows() -> None:
        assert store.checksums is not None
        # This comes first. Otherwise, after a power cut, the old rows would count as damaged.
        extra_array(store, FLUSHED_KEY)[...] = 0
        store.is_clean[...] = False
        edit_log.empty(store)
        # Positions may go back, and an old row must never pass for a new one at its position.
        store.checksums[...] = 0
        sync(store)

    def fill_with_checksums() -> None:
        fill()
        write_checksums(store, cursors)

    with store.lock:
        if is_on_disk(store):
            replace_contents(store, cursors, fill_with_checksums, sizes, forget_old_rows)
        else:
            replace_contents(store, cursors, fill, sizes)
        store.restart_episodes()


def edit_rows(
    store: Store, leaves: Sequence[int], env_ids: Array, positions: Array, values: Sequence[Any]
) -> None:
    """Overwrites some leaves of n distinct stored rows. The caller must hold the store's lock.

    Args:
        values: ``[n, *shape]`` for each of the leaves. They are NumPy arrays, or may be tensors if
            the store is on a device.
    """
    if not is_on_disk(store):
        columns = [store.columns[leaf] for leaf in leaves]
        scatter((env_ids, positions % store.max_length), columns, values)
    elif len(positions):
        edit_log.log_and_apply(store, leaves, env_ids, positions, values)
