"""What lets a folder outlive a power cut, after which each page may be of any time since `flush`.

Each row has a checksum, so recovery can tell which rows are whole. The flush record says which of
them must be kept; recovery.py goes by both. An edit of stored rows would break them, so it is
written to a log first. The log keeps an edit of flushed rows until the arrays are on the disk. One
of other rows only has to outlive its editor, so the next may take its place.
"""

import os
import struct
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from alfbuf.engine.native import _host
from alfbuf.engine.writing import scatter
from alfbuf.errors import NoSpaceError
from alfbuf.formats.blocks import MainBlock
from alfbuf.specs import TensorSpec
from alfbuf.store import checksums
from alfbuf.store.index import (
    EPISODE,
    EPISODE_MASK,
    NEXT,
    OLDEST,
    Runs,
)
from alfbuf.store.runtime import LEASES_IN_USE, LOADS
from alfbuf.store.schema import CHANGES_KEY, IS_CLEAN_KEY, Entry, Schema, integers
from alfbuf.store.snapshots import replace_contents
from alfbuf.store.store import Store
from alfbuf.system import files
from alfbuf.system.memory import Array

# Each env's next position at the last flush; how many bytes of the log have been applied; and the
# ratio, min_size and tolerance of the limiter that the count of drawn anchors belongs to.
FLUSHED = "folder|flushed"
APPLIED = "folder|applied"
LIMITER = "folder|limiter"

_EDIT = struct.Struct("=QI")  # an edit in the log starts with the length and CRC-32 of the rest
_NO_EDIT = bytes(_EDIT.size)
_LONGEST_LOG = 2**26


class RowEpisodes(NamedTuple):
    """For each of some rows: its tag, its episode's number, and where that episode began."""

    tag: Array
    number: Array
    start: Array


class _Edit(NamedTuple):
    """New values ``[n, *shape]`` for some leaves of n rows, and those rows' checksums after it."""

    leaves: Sequence[int]
    env_ids: Array
    positions: Array
    checksums: Array
    values: Sequence[Array]


def own_entries(schema: Schema) -> dict[str, Entry]:
    """The arrays of a folder that its store does not know."""
    limiter = Entry(TensorSpec((3,), "float64"))
    return {
        FLUSHED: Entry(integers(schema.envs)),
        APPLIED: Entry(integers()),
        LIMITER: limiter,
        IS_CLEAN_KEY: Entry(integers()),
        CHANGES_KEY: Entry(integers()),
    }


def own_array(store: Store, key: str) -> Array:
    return store.allocation.array(store.schema, key, own_entries(store.schema)[key])


def limiter_settings(description: dict[str, Any]) -> list[float]:
    """What the array `LIMITER` holds for the buffer that is described."""
    settings = (description.get("limiter") or {}).get("with", {})
    return [settings.get(name, 0) for name in ("ratio", "min_size", "tolerance")]


def is_on_disk(store: Store) -> bool:
    return store.checksums is not None


def is_own_file(store: Store, file: Path) -> bool:
    """Whether the store has `file` open, under whatever name."""
    if not (is_on_disk(store) and file.exists()):
        return False
    mapped: list[Any] = [*store.allocation.blocks.values(), store.allocation.runtime]
    descriptors = [main_block(store).log, *(block.descriptor for block in mapped)]
    return any(os.path.samestat(file.stat(), os.fstat(each)) for each in descriptors)


def flush(store: Store) -> None:
    """Returns when every write so far is on the disk. Off disk it does nothing."""
    if is_on_disk(store):
        sync(store)  # the bulk, without holding anyone up
        with store.lock:
            empty_log(store)
            own_array(store, FLUSHED)[:] = store.next  # only now, when it is true
            store.is_clean[...] = not store.runtime.signals[LEASES_IN_USE]
            for key in store.allocation.places.keys() & {FLUSHED, APPLIED, IS_CLEAN_KEY}:
                store.allocation.block_of(key).sync()


def sync(store: Store) -> None:
    """Puts a folder's arrays on the disk, and promises nothing of them."""
    store.allocation.sync()


def forget_references(store: Store) -> None:
    """Under the lock: once no row is stored, erases the first values of lossless fields."""
    references = [store.bytes.reference(leaf) for leaf in store.schema.byte_leaves if store.bytes]
    kept = [reference for reference in references if reference is not None and reference[-1]]
    if not kept or store.sizes().any():
        return
    store.runtime.cancel_claims()  # rows that are being copied in may need them too
    flush(store)  # or a power cut could bring back rows that need them
    store.runtime.signals[LOADS] += 1  # a writer that has encoded against one begins again
    for reference in kept:
        reference[-1] = False
        reference[:-1] = 0


def load(store: Store, cursors: Array, fill: Callable[[], None], sizes: Schema) -> None:
    """Replaces any store's contents, as `replace_contents`, and starts new episodes."""
    cursors = cursors.copy()

    def forget_rows() -> None:
        assert store.checksums is not None
        # First, or after a power cut the old rows would count as flushed and damaged.
        own_array(store, FLUSHED)[...] = 0
        store.is_clean[...] = False
        empty_log(store)
        # Positions may go back, so no old row must ever pass for a new one.
        store.checksums[...] = 0
        sync(store)

    def fill_and_sum() -> None:
        fill()
        write_checksums(store, cursors)

    with store.lock:
        if is_on_disk(store):
            replace_contents(store, cursors, fill_and_sum, sizes, forget_rows)
        else:
            replace_contents(store, cursors, fill, sizes)
        store.restart_episodes()


def edit_rows(
    store: Store, leaves: Sequence[int], env_ids: Array, positions: Array, values: Sequence[Any]
) -> None:
    """Under the lock: overwrites some leaves of distinct stored rows of any store."""
    if not is_on_disk(store):
        rows = env_ids, positions % store.max_length
        scatter(rows, [store.columns[leaf] for leaf in leaves], values)
        return
    if not len(positions):
        return
    applied = own_array(store, APPLIED)
    if not _is_log_blank(store):
        apply_log(store)  # an editor may have been killed
    if applied > _LONGEST_LOG:
        empty_log(store)
    sums = _checksums_without(store, leaves, env_ids, positions)
    for leaf, rows in zip(leaves, values, strict=True):
        add_leaf_terms(store, sums, leaf, rows)
    edit = _Edit(leaves, env_ids, positions, sums, values)
    is_of_flushed_rows = bool((positions < own_array(store, FLUSHED)[env_ids]).any())
    if is_of_flushed_rows and set(leaves).intersection(store.schema.byte_leaves):
        sync(store)  # the log has only the handles of the new values
    end = _append_edit(store, edit, is_of_flushed_rows)
    _apply_edit(store, edit)
    if (
        is_of_flushed_rows or applied
    ):  # recovery repeats earlier edits, which must not undo this one
        applied[...] = end
    else:
        _blank_log(store)


def apply_log(store: Store) -> None:
    """Under the lock: carries out the edits that are whole and still due, and drops the rest."""
    log = main_block(store).log
    applied = own_array(store, APPLIED)
    size = os.fstat(log).st_size
    with open(log, "rb", closefd=False) as stream:
        stream.seek(int(applied))
        apply_edits(store, stream, size)
    if size != applied:
        os.ftruncate(log, int(applied))


def apply_edits(store: Store, stream: BinaryIO, size: int) -> None:
    """Carries out the whole edits that come next in a log of `size` bytes."""
    while len(start := stream.read(_EDIT.size)) == _EDIT.size:
        length, crc = _EDIT.unpack(start)
        if (
            not 0 < length <= size - stream.tell()
            or _host.crc32(body := stream.read(length)) != crc
        ):
            break
        _apply_edit(store, _parse_edit(store, body))
        own_array(store, APPLIED)[...] = stream.tell()


def write_checksums(store: Store, cursors: Array) -> None:
    assert store.checksums is not None
    for env_ids, positions in Runs(cursors[OLDEST], cursors[NEXT]).in_chunks(store.row_bytes):
        sums = checksums_of(store, cursors, env_ids, positions)
        store.checksums[env_ids, positions % store.max_length] = sums


def main_block(store: Store) -> MainBlock:
    block = store.allocation.blocks[0]
    assert isinstance(block, MainBlock)
    return block


def empty_log(store: Store) -> None:
    """Puts the arrays on the disk, after which the log has nothing to add."""
    block = main_block(store)
    apply_log(store)
    sync(store)
    own_array(store, APPLIED)[...] = 0
    os.ftruncate(block.log, 0)
    files.sync(block.log)  # even of a blank log, the disk may still have an edit


def forget_edits(store: Store) -> None:
    """As `empty_log`, but it leaves the arrays alone if the log has nothing."""
    log = main_block(store).log
    if os.fstat(log).st_size:
        empty_log(store)
    files.sync(log)


def _is_log_blank(store: Store) -> bool:
    with open(main_block(store).log, "rb", buffering=0, closefd=False) as stream:
        stream.seek(0)
        return stream.read(_EDIT.size) == _NO_EDIT and not own_array(store, APPLIED)


def _blank_log(store: Store) -> None:
    """Drops the only edit. The file keeps its pages, since writing to new ones is much slower."""
    with open(main_block(store).log, "wb", closefd=False) as stream:
        stream.seek(0)
        stream.write(_NO_EDIT)


def _append_edit(store: Store, edit: _Edit, must_last: bool) -> int:
    """Writes an edit after those that have been applied, and gives the log's new length."""
    counts = [len(edit.leaves), len(edit.positions)]
    sums = edit.checksums.view(np.int64)
    words = np.concatenate([counts, edit.leaves, edit.env_ids, edit.positions, sums])
    parts = [_bytes_of(array) for array in (words.astype(np.int64), *edit.values)]
    length = sum(map(len, parts))
    crc = 0
    for part in parts:
        crc = _host.crc32(part, crc)
    log = main_block(store).log
    start = int(own_array(store, APPLIED))
    end = start + _EDIT.size + length
    try:
        if os.fstat(log).st_size > end:
            os.ftruncate(log, end)
        with open(log, "wb", closefd=False) as stream:
            stream.seek(start)
            stream.write(_EDIT.pack(length, crc))
            stream.writelines(part.data for part in parts)
        if must_last:
            files.sync(log)
    except OSError as error:
        os.ftruncate(log, start)
        raise NoSpaceError(f"cannot write {length:,} bytes to the folder: {error}") from None
    return end


def _bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _parse_edit(store: Store, body: bytes) -> _Edit:
    leaf_count, rows = np.frombuffer(body, np.int64, 2).tolist()
    words = np.frombuffer(body, np.int64, 2 + leaf_count + 3 * rows)
    leaves = words[2 : 2 + leaf_count].tolist()
    env_ids, positions, sums = words[2 + leaf_count :].reshape(3, rows)
    values: list[Array] = []
    offset = words.nbytes
    for leaf in leaves:
        column = store.columns[leaf]
        values.append(np.ndarray((rows, *column.shape[2:]), column.dtype, body, offset))
        offset += values[-1].nbytes
    return _Edit(leaves, env_ids, positions, sums.view(np.uint64), values)


def _apply_edit(store: Store, edit: _Edit) -> None:
    assert store.checksums is not None
    env_ids = edit.env_ids
    positions = edit.positions
    is_kept = (store.oldest[env_ids] <= positions) & (positions < store.next[env_ids])
    kept = slice(None) if is_kept.all() else is_kept  # a slice copies nothing
    rows = env_ids[kept], positions[kept] % store.max_length
    store.runtime.note_edits(rows[0])
    for leaf, values in zip(edit.leaves, edit.values, strict=True):
        store.columns[leaf][rows] = values[kept]
    store.checksums[rows] = edit.checksums[kept]


def episodes_of(store: Store, cursors: Array, env_ids: Any, positions: Any) -> RowEpisodes:
    """The episodes of some rows. The cursors may be behind the rows, or ahead."""
    tags = store.index.tags[env_ids, positions % store.max_length]
    near = cursors[EPISODE, env_ids]
    half = EPISODE_MASK // 2
    numbers = near - half + (((tags >> 1) - near + half) & EPISODE_MASK)
    return RowEpisodes(tags, numbers, store.index.start_of(env_ids, numbers))


def place_terms(store: Store, cursors: Array, env_ids: Array, positions: Array) -> Array:
    """The rows' checksums without their leaves' terms, which is all that a blank row's has."""
    if not store.schema.endings:
        return checksums.place_term(positions)
    episodes = episodes_of(store, cursors, env_ids, positions)
    return checksums.place_term(positions, episodes.tag, episodes.start)


def add_leaf_terms(store: Store, sums: Array, leaf: int, values: Array) -> None:
    _host.add_leaf_terms(sums, store.allocation.salts[leaf], _bytes_of(values))


def checksums_of(store: Store, cursors: Array, env_ids: Array, positions: Array) -> Array:
    """What these rows' checksums should be."""
    sums = place_terms(store, cursors, env_ids, positions)
    return sums + stored_terms(store, range(len(store.columns)), env_ids, positions)


def stored_terms(store: Store, leaves: Iterable[int], env_ids: Array, positions: Array) -> Array:
    """For each of some rows, the sum of these leaves' terms."""
    sums = np.zeros(len(positions), np.uint64)
    for leaf in leaves:
        add_leaf_terms(
            store, sums, leaf, store.columns[leaf][env_ids, positions % store.max_length]
        )
    return sums


def _checksums_without(
    store: Store, leaves: Sequence[int], env_ids: Array, positions: Array
) -> Array:
    """It reads these leaves or all the others, whichever are smaller. So a label reads no image."""
    assert store.checksums is not None
    sizes = [column[:1, :1].nbytes for column in store.columns]
    others = [leaf for leaf in range(len(sizes)) if leaf not in leaves]
    if sum(sizes[leaf] for leaf in others) < sum(sizes[leaf] for leaf in leaves):
        sums = place_terms(store, store.cursors, env_ids, positions)
        return sums + stored_terms(store, others, env_ids, positions)
    whole: Array = store.checksums[env_ids, positions % store.max_length]
    return whole - stored_terms(store, leaves, env_ids, positions)
