"""Giving back the room of dropped episodes and replaced values.

Every step leaves each kept row whole, so a kill or a power cut may come at any time. A value is
copied to bytes that nothing uses before its handle is changed.
"""

import contextlib
import mmap
from typing import NamedTuple

import numpy as np

from alfbuf.byte_specs import block_of
from alfbuf.errors import NoSpaceError
from alfbuf.formats import durability
from alfbuf.store import erasing, growth, packing
from alfbuf.store.byte_ring import ADDRESS, STALE, lengths_of
from alfbuf.store.occupancy import slots_between
from alfbuf.store.store import MAY_WRAP, Store
from alfbuf.store.tensors import refuse_capture
from alfbuf.system.memory import Array

_MOST_BYTES_AT_ONCE = 2**25
_FEWEST_BYTES_AT_ONCE = 2**16  # with less room to work in, closing a gap takes too many steps
_SPARE_BYTES = 2**23


class _Values(NamedTuple):
    """Values that are not empty, in the order of their addresses. Each array is ``[n]``.

    The position of a packet of video is that of the first row that has it.
    """

    addresses: Array
    lengths: Array
    leaves: Array
    positions: Array

    def only(self, which: slice | Array) -> "_Values":
        return _Values(*(each[which] for each in self))


def compact(store: Store) -> None:
    refuse_capture()
    store.runtime.require_writable()
    with store.lock_when_no_write_is_open():
        store.runtime.cancel_claims()
        durability.flush(store)  # so that no power cut can bring back what is erased
        store.lock.notify()
        store.runtime.note_edits()
        _blank_rows(store, erasing.find_dropped(store))
        if store.bytes:
            _compact_bytes(store)
        durability.flush(store)


def _blank_rows(store: Store, dropped: dict[int, list[int]]) -> None:
    runs = [
        (env, run) for env, edges in dropped.items() for run in map(range, edges[::2], edges[1::2])
    ]
    if store.checksums is not None:
        for env, run in runs:
            positions = np.arange(run.start, run.stop, dtype=np.int64)
            sums = durability.place_terms(store, store.cursors, np.array(env, np.int64), positions)
            store.checksums[env, positions % store.max_length] = sums
        durability.sync(store)
    for leaf in range(len(store.columns)):
        for env, run in runs:
            for slots in slots_between(run.start, run.stop, store.max_length):
                _blank_slots(store, leaf, env, slots)
    if store.checksums is not None:
        durability.sync(store)  # before the bytes that their handles named are reused


def _blank_slots(store: Store, leaf: int, env: int, slots: slice) -> None:
    """Only slots that nobody will read or write again give their pages back."""
    key = store.schema.data_keys[leaf]
    row_bytes = store.schema.entries[key].row_bytes
    endings = store.schema.endings
    assert endings
    is_scanned = leaf in (*store.schema.byte_leaves, endings.terminated, endings.truncated)
    may_free = store.schema.grows and not (store.capacity[MAY_WRAP] or is_scanned)
    if may_free and store.envs == 1:
        store.allocation.block_of(key).discard(slots.start * row_bytes, slots.stop * row_bytes)
    elif may_free and row_bytes >= mmap.PAGESIZE:
        for slot in range(slots.start, slots.stop):
            start = (slot * store.envs + env) * row_bytes
            store.allocation.block_of(key).discard(start, start + row_bytes)
    else:
        store.columns[leaf][env, slots] = 0


def _compact_bytes(store: Store) -> None:
    assert store.bytes
    old_lows, old_highs = store.bytes.extents()
    if old_highs.max() <= store.bytes.room:
        with contextlib.suppress(NoSpaceError):  # it only makes the work quicker
            spare = min(_SPARE_BYTES, int(old_highs.max()))
            growth.make_room(store, room=int(old_highs.max()) + spare)
    ring = store.bytes
    ring.ends[:] = STALE
    bases = np.where(old_highs <= ring.room, 0, old_lows).tolist()
    touched = [
        _close_gaps(store, env, bases[env], int(old_highs[env])) for env in range(store.envs)
    ]
    durability.flush(store)
    give_back_spare_room(store)
    ring = store.bytes
    lows, highs = ring.extents()
    for env, (low, high) in enumerate(zip(lows.tolist(), highs.tolist(), strict=True)):
        for part in ring.parts(env, high, min(touched[env], low + ring.room)):
            part[...] = 0


def give_back_spare_room(store: Store) -> None:
    """Under the lock, with no claims: room for bytes that grows shrinks to what is in use."""
    if store.bytes and store.schema.room_grows:
        end = int(store.bytes.extents()[1].max())
        if end <= store.bytes.room:
            sizes = store.schema.sized(store.max_length, growth.whole_pieces(end))
            growth.resize(store, growth.reserve(store, sizes))


def _close_gaps(store: Store, env: int, base: int, high: int) -> int:
    """Moves an env's values down, towards `base`. Gives the address after all that it used.

    Args:
        high: the address from which on its bytes are free.
    """
    assert store.bytes
    values = _values_of(store, env)
    spare = base + store.bytes.room - high
    ends = values.lengths.cumsum()
    before = ends - values.lengths
    shifts = values.addresses - before  # which never falls, and is `base` for a value in its place
    used = high
    first = 0
    while (first := max(first, int(np.searchsorted(shifts, base, "right")))) < len(ends):
        gap = int(shifts[first]) - base
        reach = max(gap, spare)
        if reach < max(values.lengths[first], min(ends[-1] - before[first], _FEWEST_BYTES_AT_ONCE)):
            base += gap
            continue
        limit = before[first] + min(reach, _MOST_BYTES_AT_ONCE)
        stop = max(int(np.searchsorted(ends, limit, "right")), first + 1)
        some = values.only(slice(first, stop))
        if (size := int(ends[stop - 1] - before[first])) > gap:  # they would overwrite themselves
            some = _move(store, env, some, high)
            used = max(used, high + size)
        _move(store, env, some, base + int(before[first]))
        first = stop
    return used


def _values_of(store: Store, env: int) -> _Values:
    assert store.bytes
    found = [np.empty((4, 0), np.int64)]
    for positions, handles in packing.kept_handles(store, env):
        lengths = lengths_of(handles)
        rows, slots = lengths.nonzero()
        addresses = handles[rows, slots, ADDRESS]
        leaves = store.bytes.leaf_of_handle[slots]
        found.append(np.stack([addresses, lengths[rows, slots], leaves, positions[rows]]))
    values = _Values(*np.concatenate(found, axis=1))
    return values.only(np.unique(values.addresses, return_index=True)[1])


def _move(store: Store, env: int, values: _Values, address: int) -> _Values:
    """Puts some values side by side in free bytes, and gives them with their new addresses."""
    ring = store.bytes
    assert ring
    moved = values._replace(addresses=address + values.lengths.cumsum() - values.lengths)
    for low, high in packing.runs_of(values.addresses, values.lengths):
        ring.write(env, address, ring.read(env, low, high))
        address += high - low
    for leaf in np.unique(moved.leaves).tolist():
        is_own = moved.leaves == leaf
        _readdress(store, env, leaf, values.only(is_own), moved.addresses[is_own])
    return moved


def _readdress(store: Store, env: int, leaf: int, values: _Values, addresses: Array) -> None:
    """Gives new `addresses` to all handles of some values of one leaf."""
    rows_that_share = np.arange(max(block_of(store.record.specs[leaf]), 1), dtype=np.int64)
    positions = np.unique(values.positions[:, None] + rows_that_share)
    positions = positions[positions < store.next[env]]
    handles = store.columns[leaf][env, positions % store.max_length]
    which = np.searchsorted(values.addresses, handles[..., ADDRESS]).clip(max=len(addresses) - 1)
    is_moved = (values.addresses[which] == handles[..., ADDRESS]) & (lengths_of(handles) > 0)
    handles[is_moved, ADDRESS] = addresses[which[is_moved]]
    has_moved = is_moved.reshape(len(positions), -1).any(1)
    positions = positions[has_moved]
    env_ids = np.full_like(positions, env)
    durability.edit_rows(store, [leaf], env_ids, positions, [handles[has_moved]])
