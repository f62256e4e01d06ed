"""What lets a folder outlive a power cut, after which each page may be of any time since `flush`.

Each row has a checksum, so recovery can tell which rows are whole. The flush record says which of
them must be kept. An edit of stored rows would break them, so it is written to a log first.
"""

import os
import struct
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import reduction
from typing import Any

import numpy as np

from alfbuf.engine.writing import scatter
from alfbuf.errors import FormatError, NoSpaceError
from alfbuf.specs import TensorSpec
from alfbuf.store import checksums
from alfbuf.store.index import (
    CLOSED,
    EPISODE,
    EPISODE_MASK,
    NEXT,
    OLDEST,
    OPENED_AT,
    PHASE,
    Runs,
)
from alfbuf.store.schema import Entry, Schema, integers
from alfbuf.store.snapshots import replace_contents
from alfbuf.store.store import Store
from alfbuf.system import files
from alfbuf.system.memory import Array, SharedMemory, sendable

# Each env's next position at the last flush; how many bytes of the log have been applied; and the
# ratio, min_size and tolerance of the limiter that the count of drawn anchors belongs to.
FLUSHED, APPLIED, LIMITER = "folder|flushed", "folder|applied", "folder|limiter"

_EDIT = struct.Struct("=QI")  # an edit in the log starts with the length and CRC-32 of the rest
_LONGEST_LOG = 2**26


class Block(SharedMemory):
    """A folder's arrays, mapped. `log` is the descriptor of its log of edits."""

    log: int

    def with_log(self, log: int) -> "Block":
        self.log = log
        os.set_inheritable(log, False)
        weakref.finalize(self, os.close, log).atexit = False
        return self


def _send(block: Block) -> tuple[Any, ...]:
    return _receive, (sendable(block.descriptor), sendable(block.log))


def _receive(descriptor: Any, log: Any) -> Block:
    return Block.over(descriptor.detach()).with_log(log.detach())


reduction.register(Block, _send)


def own_entries(schema: Schema) -> dict[str, Entry]:
    """The arrays of a folder that its store does not know."""
    limiter = Entry(TensorSpec((3,), "float64"))
    return {FLUSHED: Entry(integers(schema.envs)), APPLIED: Entry(integers()), LIMITER: limiter}


def own_array(store: Store, key: str) -> Array:
    assert store.home
    entry = own_entries(store.schema)[key]
    return store.schema.view(store.home.block.array, entry, store.home.places[key])


def limiter_settings(description: dict[str, Any]) -> list[float]:
    """What the array `LIMITER` holds for the buffer that is described."""
    settings = (description.get("limiter") or {}).get("with", {})
    return [settings.get(name, 0) for name in ("ratio", "min_size", "tolerance")]


def is_on_disk(store: Store) -> bool:
    return store.checksums is not None


def flush(store: Store) -> None:
    """Returns when every write so far is on the disk. Off disk it does nothing."""
    if is_on_disk(store):
        _block(store).sync()  # the bulk, without holding anyone up
        with store.lock:
            _empty_log(store)
            own_array(store, FLUSHED)[:] = store.next  # only now, when it is true
            _block(store).sync()


def load(store: Store, cursors: Array, fill: Callable[[], None]) -> None:
    """Replaces any store's contents, as `replace_contents`, and starts new episodes."""
    cursors = cursors.copy()

    def fill_on_disk() -> None:
        # Positions may go back, so no old row must ever pass for a new one.
        assert store.checksums is not None
        store.checksums[...] = own_array(store, FLUSHED)[...] = 0
        _empty_log(store)
        fill()
        write_checksums(store, cursors)

    with store.lock:
        replace_contents(store, cursors, fill_on_disk if is_on_disk(store) else fill)
        store.restart_episodes()


def edit_rows(
    store: Store, leaves: Sequence[int], env_ids: Array, positions: Array, values: Sequence[Any]
) -> None:
    """Under the lock: overwrites some leaves of distinct stored rows of any store."""
    if not is_on_disk(store):
        rows = env_ids, positions % store.max_length
        scatter(rows, [store.columns[leaf] for leaf in leaves], values, None)
    elif len(positions):
        apply_log(store)  # an editor may have been killed
        if own_array(store, APPLIED) > _LONGEST_LOG:
            _empty_log(store)
        edited = dict(zip(leaves, values, strict=True))
        sums = _checksums(store, store.cursors, env_ids, positions, edited).view(np.int64)
        words = np.concatenate([[len(leaves), len(positions)], leaves, env_ids, positions, sums])
        body = b"".join(array.tobytes() for array in (words.astype(np.int64), *values))
        _append_edit(store, body, bool((positions < own_array(store, FLUSHED)[env_ids]).any()))
        apply_log(store)


def apply_log(store: Store) -> None:
    """Under the lock: carries out the edits that are whole and still due, and drops the rest."""
    log, applied = _block(store).log, own_array(store, APPLIED)
    size = os.fstat(log).st_size
    with open(log, "rb", closefd=False) as stream:
        stream.seek(int(applied))
        while len(start := stream.read(_EDIT.size)) == _EDIT.size:
            length, crc = _EDIT.unpack(start)
            if (
                not 0 < length <= size - stream.tell()
                or zlib.crc32(body := stream.read(length)) != crc
            ):
                break
            _apply_edit(store, body)
            applied[...] = stream.tell()
    if size != applied:
        os.ftruncate(log, int(applied))


def write_checksums(store: Store, cursors: Array) -> None:
    assert store.checksums is not None
    for env_ids, positions in _chunks(store, cursors[OLDEST], cursors[NEXT]):
        sums = _checksums(store, cursors, env_ids, positions, {})
        store.checksums[env_ids, positions % store.max_length] = sums


def recover(store: Store) -> int:
    """For the only user, under the lock: keeps one unbroken run of whole rows in each env.

    Any two cursors may be of different times, but none is from before the last flush. A kill in
    here does no harm. Returns how many rows the cursors had promised that are not kept.
    """
    assert store.checksums is not None
    cursors, flushed = store.cursors.copy(), own_array(store, FLUSHED)
    if not ((cursors >= 0) & (cursors < 2**62)).all():
        raise FormatError("the folder is damaged: its cursors make no sense")
    ends = np.maximum(cursors[NEXT], flushed)  # only damage puts a cursor before the flush
    promised = int((ends - cursors[OLDEST]).clip(0, store.max_length).sum())
    own_array(store, APPLIED)[...] = 0
    apply_log(store)
    for env in range(store.envs):
        low, high = _run_to_keep(store, env, int(flushed[env]))
        if store.schema.endings:
            cursors[EPISODE:, env] = _episode_cursors(store, env, low, high)
        cursors[[OLDEST, NEXT], env] = low, high
    # Positions may go back, so no dropped row must ever pass for a new one.
    for env_ids, positions in _chunks(store, cursors[NEXT], cursors[OLDEST] + store.max_length):
        store.checksums[env_ids, positions % store.max_length] = 0
    store.commit(np.arange(cursors.size), cursors)
    if "priorities" in store.state:
        largest = store.state["largest_priority"]
        largest[...] = store.state["priorities"].max(initial=float(largest))
    flush(store)
    return promised - int(store.sizes().sum())


def _block(store: Store) -> Block:
    assert store.home and isinstance(store.home.block, Block)
    return store.home.block


def _empty_log(store: Store) -> None:
    """Puts the arrays on the disk, after which the log has nothing to add."""
    block = _block(store)
    apply_log(store)
    block.sync()
    if own_array(store, APPLIED):
        own_array(store, APPLIED)[...] = 0
        os.ftruncate(block.log, 0)
        files.sync(block.log)


def _append_edit(store: Store, body: bytes, is_of_flushed_rows: bool) -> None:
    log, end = _block(store).log, int(own_array(store, APPLIED))
    try:
        with open(log, "wb", closefd=False) as stream:
            stream.seek(end)
            stream.writelines([_EDIT.pack(len(body), zlib.crc32(body)), body])
        if is_of_flushed_rows:
            files.sync(log)
    except OSError as error:
        os.ftruncate(log, end)
        raise NoSpaceError(f"cannot write {len(body):,} bytes to the folder: {error}") from None


def _apply_edit(store: Store, body: bytes) -> None:
    assert store.checksums is not None
    leaves, count = np.frombuffer(body, np.int64, 2).tolist()
    words = np.frombuffer(body, np.int64, 2 + leaves + 3 * count)
    env_ids, positions, sums = words[2 + leaves :].reshape(3, count)
    is_kept = (store.oldest[env_ids] <= positions) & (positions < store.next[env_ids])
    rows, offset = (env_ids[is_kept], positions[is_kept] % store.max_length), words.nbytes
    store.live.note_edits(rows[0])
    for leaf in words[2 : 2 + leaves]:
        column = store.columns[leaf]
        values = np.ndarray((count, *column.shape[2:]), column.dtype, body, offset)
        column[rows], offset = values[is_kept], offset + values.nbytes
    store.checksums[rows] = sums[is_kept].view(np.uint64)


def _chunks(store: Store, low: Array, high: Array) -> Iterator[tuple[Array, Array]]:
    return Runs(low, high).in_chunks(store.row_bytes)


def _episodes(store: Store, cursors: Array, env_ids: Any, positions: Any) -> tuple[Any, Any, Any]:
    """Each row's tag, episode and its start. The cursors may be behind the rows, or ahead."""
    tags, near = store.index.tags[env_ids, positions % store.max_length], cursors[EPISODE, env_ids]
    half = EPISODE_MASK // 2
    episodes = near - half + (((tags >> 1) - near + half) & EPISODE_MASK)
    return tags, episodes, store.index.start_of(env_ids, episodes)


def _checksums(
    store: Store, cursors: Array, env_ids: Array, positions: Array, edited: dict[int, Array]
) -> Array:
    place = _episodes(store, cursors, env_ids, positions)[::2] if store.schema.endings else ()
    sums, slots = checksums.place_term(positions, *place), positions % store.max_length
    for leaf, column in enumerate(store.columns):
        sums += checksums.leaf_term(
            leaf, edited[leaf] if leaf in edited else column[env_ids, slots]
        )
    return sums


def _runs(store: Store, env: int, low: int, high: int) -> Array:
    """``[n, 2]``: where each run of whole rows that follow from one another begins and stops."""
    assert store.checksums is not None
    is_whole, joins = np.zeros((2, max(high - low, 0) + 1), bool)
    for _, positions in _chunks(store, np.array([low]), np.array([high])):
        env_ids, slots = np.full(len(positions), env), positions % store.max_length
        sums = _checksums(store, store.cursors, env_ids, positions, {})
        is_sound, follows = sums == store.checksums[env, slots], np.array(True)
        if store.schema.endings:
            # A killed writer can leave a whole row where its successor wrote another.
            _, episodes, starts = _episodes(store, store.cursors, env, positions)
            _, before, start_before = _episodes(store, store.cursors, env, positions - 1)
            is_sound &= (starts >= 0) & (starts <= positions) & (episodes > 0)
            is_next = (episodes == before + 1) & (starts == positions)
            follows = is_next | (episodes == before) & (starts == start_before)
        if store.bytes:
            is_sound[is_sound] = store.bytes.are_sound(env_ids[is_sound], positions[is_sound])
            starts = store.bytes.start_of(env, positions)
            follows = follows & (starts == store.bytes.end_of(env, positions - 1))
        is_whole[positions - low], joins[positions - low] = is_sound, follows
    joins &= is_whole & np.roll(is_whole, 1)
    begins, lasts = is_whole & ~joins, is_whole & ~np.roll(joins, -1)
    return np.column_stack([np.flatnonzero(begins), np.flatnonzero(lasts) + 1]) + low


def _run_to_keep(store: Store, env: int, flushed: int) -> tuple[int, int]:
    """The run that holds the last flushed row, or if that row is gone, the longest."""
    oldest, end = int(store.oldest[env]), int(store.next[env])
    # If a row that far back had not been overwritten, the cursor could not have reached `end`.
    runs = _runs(store, env, max(oldest, end - store.max_length), end)
    if not len(runs):
        return end, end
    is_promised = (runs[:, 0] < flushed) & (flushed <= runs[:, 1])
    low, high = runs[is_promised.argmax() if is_promised.any() else np.diff(runs).argmax()]
    if store.bytes:  # bytes that were overwritten with their like still pass for whole
        starts = store.bytes.start_of(env, np.arange(low, high))
        low += np.searchsorted(starts, store.bytes.end_of(env, high - 1) - store.bytes.room)
    return int(low), int(high)


def _episode_cursors(store: Store, env: int, low: int, high: int) -> tuple[int, int, int]:
    """An episode that may have lost its end is closed, as if it had been truncated there."""
    endings, cursors = store.schema.endings, store.cursors[:, env]
    assert endings
    if low == high:
        return min(cursors[EPISODE], high), min(cursors[OPENED_AT], high), cursors[PHASE]
    _, episode, start = _episodes(store, store.cursors, env, high - 1)
    last_step = high - 1 - endings.final_rows
    flags = [store.columns[leaf] for leaf in (endings.terminated, endings.truncated) if leaf >= 0]
    has_ended = last_step >= max(low, start) and any(
        flag[env, last_step % store.max_length] for flag in flags
    )
    is_current = (high, episode) == (cursors[NEXT], cursors[EPISODE])
    return episode, start, cursors[PHASE] if is_current and not has_ended else CLOSED
