"""Giving stored rows new values."""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from alfbuf.engine.byte_fields import ByteField
from alfbuf.errors import InvalidValueError, NoSpaceError
from alfbuf.formats import durability
from alfbuf.store import growth
from alfbuf.store.byte_ring import ADDRESS, WORD, never_fits
from alfbuf.store.index import OLDEST
from alfbuf.store.inputs import as_row_indices
from alfbuf.store.store import Store
from alfbuf.store.tensors import refuse_capture
from alfbuf.system.memory import Array

# Some paths, each with a nest of values.
NamedValues = Sequence[tuple[str | None, Any]]


def set_fields(store: Store, env_ids: Any, positions: Any, values: NamedValues) -> None:
    """Checks all of `values`, and then makes one edit of them."""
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
        if byte_leaves := sorted(leaves.keys() & store.schema.byte_leaves):
            store.runtime.cancel_claims()
            leaves |= store_values(store, ids, {leaf: leaves[leaf] for leaf in byte_leaves})
        store.lock.notify()
        store.runtime.note_edits(ids)
        durability.edit_rows(store, [*leaves], ids, positions, [*leaves.values()])


def store_values(
    store: Store, env_ids: Array, values: Mapping[int, Array], may_evict: bool = True
) -> dict[int, Array]:
    """Puts values of no fixed size at the ends of their envs' bytes, and gives their handles.

    Hold the lock, with no claims. `values` has ``[len(env_ids), ...]`` for each of some leaves.
    """
    assert store.bytes
    pieces: list[bytes] = []
    words = []
    for leaf, rows in values.items():
        field = ByteField(store.record.specs[leaf], store.bytes.reference(leaf))
        encoded, own_words = field.encode(rows)
        pieces += encoded
        words.append(own_words)
    owners = np.concatenate([np.repeat(env_ids, len(each) // len(env_ids)) for each in words])
    handles = np.empty((len(pieces), 2), np.int64)
    handles[:, ADDRESS] = _append(store, owners, pieces, may_evict)
    handles[:, WORD] = np.concatenate(words)
    by_leaf = np.split(handles, np.cumsum([len(each) for each in words[:-1]], dtype=np.int64))
    return {
        leaf: own.reshape(-1, *store.schema.stored.specs[leaf].shape)
        for leaf, own in zip(values, by_leaf, strict=True)
    }


def _converted(store: Store, values: NamedValues, outer: tuple[int, ...]) -> dict[int, Any]:
    """The rows ``[n, *shape]`` of each leaf that is to be set, by its index."""
    endings = store.schema.endings
    leaves = {}
    for path, nest in values:
        part = store.record.part(path)
        indices = [store.record.indices[each] for each in part.paths]
        for each, leaf in zip(part.paths, indices, strict=True):
            if endings and leaf in (endings.terminated, endings.truncated):
                raise InvalidValueError(f"cannot set {each!r}: it says where episodes end")
            if leaf in leaves:
                raise InvalidValueError(f"values names the field {each!r} twice")
        converted = part.convert(nest, outer, store.device)
        for leaf, spec, rows in zip(indices, part.specs, converted, strict=True):
            leaves[leaf] = rows.reshape(int(np.prod(outer)), *spec.shape)
    return leaves


def _rows_to_edit(store: Store, env_ids: Array, positions: Array) -> Array:
    """The indices of those that are stored and not dropped. Of duplicates, only the last."""
    stored = np.flatnonzero(store.find_stored(env_ids, positions, may_be_gone=True))[::-1]
    if store.on_host:  # which need not ask a device
        stored = stored[~store.are_dropped(env_ids[stored], positions[stored])]
    rows = env_ids[stored] * store.max_length + positions[stored] % store.max_length
    return stored[np.unique(rows, return_index=True)[1]]


def _append(store: Store, env_ids: Array, pieces: Sequence[bytes], may_evict: bool) -> Array:
    """Gives the address of each piece."""
    assert store.bytes
    lengths = np.fromiter(map(len, pieces), np.int64, len(pieces))
    sizes = np.zeros(store.envs, np.int64)
    np.add.at(sizes, env_ids, lengths)
    lows, highs = store.bytes.extents()
    needed = int((highs - lows + sizes).max())
    growth.make_room(store, room=needed)
    ring = store.bytes
    if sizes.max() > ring.room:
        raise never_fits(store.schema, int(sizes.max()), is_whole_write=True)
    if needed > ring.room and not may_evict:
        raise NoSpaceError(
            f"the new values do not fit max_bytes={store.schema.max_bytes:,} beside the old ones"
        )
    if (highs + sizes > ring.room).any():
        _retire_rows_below(store, highs + sizes - ring.room)
    addresses = np.empty(len(pieces), np.int64)
    order = np.argsort(env_ids, kind="stable")
    for own in np.split(order, np.flatnonzero(np.diff(env_ids[order])) + 1):
        env = int(env_ids[own[0]])
        addresses[own] = highs[env] + lengths[own].cumsum() - lengths[own]
        joined = b"".join(pieces[at] for at in own.tolist())
        ring.write(env, int(highs[env]), np.frombuffer(joined, np.uint8))
        ring.ends[env] = highs[env] + sizes[env]
    return addresses


def _retire_rows_below(store: Store, lowest_kept: Array) -> None:
    """Before each env's bytes below an address are overwritten."""
    ring = store.bytes
    assert ring
    for env in np.flatnonzero(ring.extents()[0] < lowest_kept).tolist():
        rows = range(store.oldest[env], store.next[env])
        gone = bisect.bisect_left(rows, lowest_kept[env], key=lambda at: ring.starts_at(env, at))
        store.set_cursor(OLDEST, np.array([env], np.int64), rows.start + gone)
    if durability.is_on_disk(store):
        durability.sync(store)  # or a power cut could bring back rows that had those bytes
