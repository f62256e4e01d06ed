"""Giving stored rows new values."""

import bisect
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from alfbuf.engine.byte_fields import ByteField
from alfbuf.errors import InvalidValueError, NoSpaceError
from alfbuf.formats import durability
from alfbuf.nest.structure import Nest
from alfbuf.store import growth
from alfbuf.store.byte_ring import ADDRESS, WORD, never_fits_error
from alfbuf.store.index import OLDEST
from alfbuf.store.inputs import as_row_indices
from alfbuf.store.store import Store
from alfbuf.store.tensors import refuse_capture
from alfbuf.system.memory import Array
from alfbuf.typing import Integers

# Some paths, each with a nest of values.
NamedValues: TypeAlias = Sequence[tuple[str | None, Nest]]


def set_fields(store: Store, env_ids: Integers, positions: Integers, values: NamedValues) -> None:
    """Does the work of `RingBuffer.set_fields`. It checks all of `values` before it stores any."""
    refuse_capture()
    store.runtime.require_writable()
    ids, positions = as_row_indices(env_ids, positions)
    leaves = _converted(store, values, ids.shape)
    ids = ids.ravel()
    positions = positions.ravel()
    with store.cursor_lock:
        kept = _rows_to_edit(store, ids, positions)
        if not (len(kept) and leaves):
            return
        ids = ids[kept]
        positions = positions[kept]
        leaves = {leaf: rows[kept] for leaf, rows in leaves.items()}
        byte_leaves = sorted(leaves.keys() & store.schema.byte_leaves)
        if byte_leaves:  # Their columns get handles, to values that are stored first.
            store.runtime.cancel_claims()
            leaves |= store_values(store, ids, {leaf: leaves[leaf] for leaf in byte_leaves})
        store.lock.notify()
        store.runtime.note_edits(ids)
        durability.edit_rows(store, list(leaves), ids, positions, list(leaves.values()))


def store_values(
    store: Store, env_ids: Array, values: Mapping[int, Array], may_evict: bool = True
) -> dict[int, Array]:
    """Encodes values of byte fields, and stores them after the last bytes of their envs.

    Hold the lock, and let no write be open.

    Args:
        values: for each of some leaves, by its index, the values ``[len(env_ids), ...]``.
        may_evict: whether an env's oldest rows may go to make room. Otherwise it raises.

    Returns:
        For each of those leaves, the handles that its column needs.
    """
    assert store.bytes
    encoded: list[bytes] = []
    handle_words = []
    for leaf, rows in values.items():
        field = ByteField(store.record.specs[leaf], store.bytes.reference(leaf))
        encoded_of_leaf, words_of_leaf = field.encode(rows)
        encoded += encoded_of_leaf
        handle_words.append(words_of_leaf)
    # A row may hold several values of one leaf.
    counts = [len(words) for words in handle_words]
    owners = np.concatenate([np.repeat(env_ids, count // len(env_ids)) for count in counts])
    handles = np.empty((len(encoded), 2), np.int64)
    handles[:, ADDRESS] = _append_bytes(store, owners, encoded, may_evict)
    handles[:, WORD] = np.concatenate(handle_words)
    handles_by_leaf = np.split(handles, np.cumsum(counts[:-1], dtype=np.int64))
    return {
        leaf: handles_of_leaf.reshape(-1, *store.schema.stored.specs[leaf].shape)
        for leaf, handles_of_leaf in zip(values, handles_by_leaf, strict=True)
    }


def _converted(store: Store, values: NamedValues, shape: tuple[int, ...]) -> dict[int, Nest]:
    """Checks and converts the new values, whose leaves have `shape` before their of_env.

    Returns:
        For each leaf that is to be set, by its index, the rows ``[n, ...]``.
    """
    endings = store.schema.endings
    leaves = {}
    for path, nest in values:
        field = store.record.part(path)
        indices = [store.record.indices[leaf_path] for leaf_path in field.paths]
        for leaf_path, leaf in zip(field.paths, indices, strict=True):
            if endings and leaf in (endings.terminated, endings.truncated):
                raise InvalidValueError(f"cannot set {leaf_path!r}: it says where episodes end")
            if leaf in leaves:
                raise InvalidValueError(f"values names the field {leaf_path!r} twice")
        converted = field.convert(nest, shape, store.device)
        for leaf, spec, rows in zip(indices, field.specs, converted, strict=True):
            leaves[leaf] = rows.reshape(int(np.prod(shape)), *spec.shape)
    return leaves


def _rows_to_edit(store: Store, env_ids: Array, positions: Array) -> Array:
    """Returns the indices of the given rows that are stored and not dropped. Hold the lock.

    Of a row that is named several times, it gives only the last index.
    """
    # The order is reversed, since `unique` finds the first of equal values.
    stored = np.flatnonzero(store.find_stored(env_ids, positions, may_be_gone=True))[::-1]
    if store.on_host:  # On a device, asking for drops would make the call wait for it.
        stored = stored[~store.are_dropped(env_ids[stored], positions[stored])]
    rows = env_ids[stored] * store.max_length + positions[stored] % store.max_length
    _, first_of_each = np.unique(rows, return_index=True)
    return stored[first_of_each]


def _append_bytes(store: Store, env_ids: Array, values: Sequence[bytes], may_evict: bool) -> Array:
    """Stores each of `values` after the last bytes of its env, and returns their addresses."""
    assert store.bytes
    lengths = np.fromiter(map(len, values), np.int64, len(values))
    sizes = np.zeros(store.envs, np.int64)
    np.add.at(sizes, env_ids, lengths)
    lows, highs = store.bytes.extents()
    needed = int((highs - lows + sizes).max())
    growth.make_room(store, room=needed)
    ring = store.bytes
    if sizes.max() > ring.room:
        raise never_fits_error(store.schema, int(sizes.max()), is_whole_write=True)
    if needed > ring.room and not may_evict:
        raise NoSpaceError(
            f"the new values do not fit max_bytes={store.schema.max_bytes:,} beside the old ones"
        )
    if (highs + sizes > ring.room).any():
        _evict_rows_below(store, highs + sizes - ring.room)
    addresses = np.empty(len(values), np.int64)
    order = np.argsort(env_ids, kind="stable")
    env_starts = np.flatnonzero(np.diff(env_ids[order])) + 1
    for of_env in np.split(order, env_starts):
        env = int(env_ids[of_env[0]])
        addresses[of_env] = highs[env] + lengths[of_env].cumsum() - lengths[of_env]
        joined = b"".join(values[at] for at in of_env.tolist())
        ring.write(env, int(highs[env]), np.frombuffer(joined, np.uint8))
        ring.ends[env] = highs[env] + sizes[env]
    return addresses


def _evict_rows_below(store: Store, lowest_kept: Array) -> None:
    """Evicts each env's rows that have bytes below its address in `lowest_kept`, ``[envs]``."""
    ring = store.bytes
    assert ring
    lows, _ = ring.extents()
    for env in np.flatnonzero(lows < lowest_kept).tolist():
        rows = range(store.oldest[env], store.next[env])
        gone = bisect.bisect_left(rows, lowest_kept[env], key=lambda at: ring.starts_at(env, at))
        store.set_cursor(OLDEST, np.array([env], np.int64), rows.start + gone)
    if durability.is_on_disk(store):
        durability.sync(store)  # Or a power cut could bring back rows that had those bytes.
