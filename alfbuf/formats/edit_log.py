"""The write-ahead log of a folder, through which every edit of stored rows goes.

An edit that stopped halfway would leave rows that fail their checksums. So each edit is written to
the log first, and whoever comes next can finish it. An edit of flushed rows must survive a power
cut, so it stays in the log until the arrays are on the disk. An edit of other rows only has to
survive a kill, so it is dropped from the log as soon as it is applied.

The caller of each function here must hold the store's lock, or be the store's only user.
"""

import os
import struct
from collections.abc import Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from alfbuf.engine.native import _host
from alfbuf.errors import NoSpaceError
from alfbuf.formats.chunks import as_bytes
from alfbuf.formats.folder_store import APPLIED_KEY, FLUSHED_KEY, extra_array, main_block
from alfbuf.formats.row_checksums import checksums_after_edit
from alfbuf.store.store import Store
from alfbuf.system import files
from alfbuf.system.memory import Array

_EDIT_HEADER = struct.Struct("=QI")  # The length and the CRC-32 of the edit's body, which follows.
_END_MARKER = bytes(_EDIT_HEADER.size)  # A length of 0 ends the log.
_MAX_LOG_BYTES = 2**26  # A longer log is emptied before the next edit.


class _Edit(NamedTuple):
    """New values for some leaves of n rows.

    Attributes:
        checksums: ``[n]``, the rows' checksums after the edit.
        values: ``[n, *shape]`` for each of the leaves.
    """

    leaves: Sequence[int]
    env_ids: Array
    positions: Array
    checksums: Array
    values: Sequence[Array]


def log_and_apply(
    store: Store, leaves: Sequence[int], env_ids: Array, positions: Array, values: Sequence[Array]
) -> None:
    """Overwrites some leaves of distinct stored rows, so that a crash cannot leave it half done."""
    applied = extra_array(store, APPLIED_KEY)
    if not _is_blank(store):
        apply_pending(store)  # Another process may have been killed during an edit.
    if applied > _MAX_LOG_BYTES:
        empty(store)
    new_checksums = checksums_after_edit(store, leaves, env_ids, positions, values)
    edit = _Edit(leaves, env_ids, positions, new_checksums, values)
    has_flushed_rows = bool((positions < extra_array(store, FLUSHED_KEY)[env_ids]).any())
    if has_flushed_rows and set(leaves).intersection(store.schema.byte_leaves):
        store.allocation.sync()  # The log gets only the handles of the new values, not their bytes.
    end = _append(store, edit, wait_for_disk=has_flushed_rows)
    _apply(store, edit)
    # An edit also stays if others come before it. Recovery repeats those, which could undo it.
    if has_flushed_rows or applied:
        applied[...] = end
    else:
        _make_blank(store)


def apply_pending(store: Store) -> None:
    """Applies the complete edits that are not applied yet, and cuts off whatever follows them."""
    log = main_block(store).log
    applied = extra_array(store, APPLIED_KEY)
    size = os.fstat(log).st_size
    with open(log, "rb", closefd=False) as stream:
        stream.seek(int(applied))
        apply_from_stream(store, stream, size)
    if size != applied:
        os.ftruncate(log, int(applied))


def apply_from_stream(store: Store, stream: BinaryIO, size: int) -> None:
    """Applies the next edits in a log of `size` bytes, up to the first that is not complete."""
    while True:
        header = stream.read(_EDIT_HEADER.size)
        if len(header) < _EDIT_HEADER.size:
            return
        length, crc = _EDIT_HEADER.unpack(header)
        if not 0 < length <= size - stream.tell():
            return
        body = stream.read(length)
        if _host.crc32(body) != crc:
            return
        _apply(store, _decode(store, body))
        extra_array(store, APPLIED_KEY)[...] = stream.tell()


def empty(store: Store) -> None:
    """Applies every edit, waits until the arrays are on the disk, and then empties the log."""
    log = main_block(store).log
    apply_pending(store)
    store.allocation.sync()
    extra_array(store, APPLIED_KEY)[...] = 0
    os.ftruncate(log, 0)
    files.sync(log)  # Even if the log looked blank, its copy on the disk may have held an edit.


def ensure_empty(store: Store) -> None:
    """Works like `empty`, but does not sync the arrays if the log's file is empty already."""
    log = main_block(store).log
    if os.fstat(log).st_size:
        empty(store)
    files.sync(log)


def _is_blank(store: Store) -> bool:
    """Returns whether the log is as `_make_blank` leaves it."""
    with open(main_block(store).log, "rb", buffering=0, closefd=False) as stream:
        stream.seek(0)
        return stream.read(_EDIT_HEADER.size) == _END_MARKER and not extra_array(store, APPLIED_KEY)


def _make_blank(store: Store) -> None:
    """Drops the log's only edit. The file keeps its pages, because new ones are slow to fill."""
    with open(main_block(store).log, "wb", closefd=False) as stream:
        stream.seek(0)
        stream.write(_END_MARKER)


def _append(store: Store, edit: _Edit, wait_for_disk: bool) -> int:
    """Writes an edit after those that have been applied, and returns the log's new length."""
    parts = _encode(edit)
    length = sum(len(part) for part in parts)
    crc = 0
    for part in parts:
        crc = _host.crc32(part, crc)
    log = main_block(store).log
    start = int(extra_array(store, APPLIED_KEY))
    end = start + _EDIT_HEADER.size + length
    try:
        if os.fstat(log).st_size > end:
            os.ftruncate(log, end)
        with open(log, "wb", closefd=False) as stream:
            stream.seek(start)
            stream.write(_EDIT_HEADER.pack(length, crc))
            stream.writelines(part.data for part in parts)
        if wait_for_disk:
            files.sync(log)
    except OSError as error:
        os.ftruncate(log, start)
        raise NoSpaceError(f"cannot write {length:,} bytes to the folder: {error}") from None
    return end


def _encode(edit: _Edit) -> list[Array]:
    """Returns the body of an edit, as flat uint8 arrays that follow one another."""
    counts = [len(edit.leaves), len(edit.positions)]
    checksums = edit.checksums.view(np.int64)
    words = np.concatenate([counts, edit.leaves, edit.env_ids, edit.positions, checksums])
    return [as_bytes(array) for array in (words.astype(np.int64), *edit.values)]


def _decode(store: Store, body: bytes) -> _Edit:
    """Reads the body of an edit that `_encode` made."""
    leaf_count, row_count = np.frombuffer(body, np.int64, 2).tolist()
    rows_start = 2 + leaf_count
    words = np.frombuffer(body, np.int64, rows_start + 3 * row_count)
    leaves = words[2:rows_start].tolist()
    env_ids, positions, checksums = words[rows_start:].reshape(3, row_count)
    values: list[Array] = []
    offset = words.nbytes
    for leaf in leaves:
        column = store.columns[leaf]
        values.append(np.ndarray((row_count, *column.shape[2:]), column.dtype, body, offset))
        offset += values[-1].nbytes
    return _Edit(leaves, env_ids, positions, checksums.view(np.uint64), values)


def _apply(store: Store, edit: _Edit) -> None:
    """Stores an edit's values and checksums in those of its rows that are still stored."""
    assert store.checksums is not None
    is_stored = store.oldest[edit.env_ids] <= edit.positions
    is_stored &= edit.positions < store.next[edit.env_ids]
    kept = slice(None) if is_stored.all() else is_stored  # Unlike a mask, a slice copies nothing.
    env_ids = edit.env_ids[kept]
    slots = edit.positions[kept] % store.max_length
    store.runtime.note_edits(env_ids)
    for leaf, values in zip(edit.leaves, edit.values, strict=True):
        store.columns[leaf][env_ids, slots] = values[kept]
    store.checksums[env_ids, slots] = edit.checksums[kept]
