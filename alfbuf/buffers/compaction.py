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
_FEWEST_BYTES_AT_ONCE = 2**16  # With less room to work in, closing a gap takes too many steps.
_SPARE_BYTES = 2**23  # The room grows by this much, if it can, for values to pass through.


class _Values(NamedTuple):
    """One env's byte values that are not empty, in the order of their addresses. Each is ``[n]``.

    The position of a packet of video is that of the first row that has it.
    """

    addresses: Array
    lengths: Array
    leaves: Array
    positions: Array

    def only(self, which: slice | Array) -> "_Values":
        return _Values(*(each[which] for each in self))


def compact(store: Store) -> None:
    """Does the work of `RingBuffer.compact`."""
    refuse_capture()
    store.runtime.require_writable()
    with store.lock_when_no_write_is_open():
        store.runtime.cancel_claims()
        durability.flush(store)  # After it, no power cut can bring back what is erased.
        store.lock.notify()
        store.runtime.note_edits()
        _erase_rows(store, erasing.find_dropped(store))
        if store.bytes:
            _compact_bytes(store)
        durability.flush(store)


def _erase_rows(store: Store, dropped: dict[int, list[int]]) -> None:
    """Makes dropped rows read as zeros. In a folder, they first get the checksums of such rows.

    Args:
        dropped: for some envs, the first position and the stop of each dropped run, in turn.
    """
    runs = [
        (env, range(first, stop))
        for env, edges in dropped.items()
        for first, stop in zip(edges[::2], edges[1::2], strict=True)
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
                _erase_slots(store, leaf, env, slots)
    if store.checksums is not None:
        durability.sync(store)  # This must come before the bytes of their handles are reused.


def _erase_slots(store: Store, leaf: int, env: int, slots: slice) -> None:
    """Zeroes some slots of one leaf, or gives their pages back if nobody will use them again.

    A ring that wraps writes to its slots again, and scans of all rows read the flags and handles.
    """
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
    """Moves each env's byte values together, shrinks the room, and zeroes the bytes set free."""
    assert store.bytes
    old_lows, old_highs = store.bytes.extents()
    if old_highs.max() <= store.bytes.room:
        with contextlib.suppress(NoSpaceError):  # Spare room only makes the work quicker.
            spare = min(_SPARE_BYTES, int(old_highs.max()))
            growth.make_room(store, room=int(old_highs.max()) + spare)
    ring = store.bytes
    ring.ends[:] = STALE
    # An env whose bytes have wrapped round its ring cannot move them below its oldest.
    bases = np.where(old_highs <= ring.room, 0, old_lows).tolist()
    used_up_to = [
        _close_gaps(store, env, bases[env], int(old_highs[env])) for env in range(store.envs)
    ]
    durability.flush(store)
    give_back_spare_room(store)
    ring = store.bytes
    lows, highs = ring.extents()
    for env, (low, high) in enumerate(zip(lows.tolist(), highs.tolist(), strict=True)):
        for part in ring.parts(env, high, min(used_up_to[env], low + ring.room)):
            part[...] = 0


def give_back_spare_room(store: Store) -> None:
    """Shrinks the room for bytes to what is in use, unless the user has fixed its size.

    Hold the lock, and let no write be open.
    """
    if store.bytes and store.schema.room_grows:
        _, highs = store.bytes.extents()
        end = int(highs.max())
        if end <= store.bytes.room:
            sizes = store.schema.sized(store.max_length, growth.whole_segments(end))
            growth.resize(store, growth.reserve(store, sizes))


def _close_gaps(store: Store, env: int, base: int, high: int) -> int:
    """Moves an env's values down towards the address `base`, a group of neighbours at a time.

    A group goes straight into the gap below it if it fits there. Otherwise it would overwrite
    itself, so it goes by way of the free bytes from the address `high` on.

    Returns:
        The address after all the bytes that were used on the way.
    """
    assert store.bytes
    values = _values_of(store, env)
    spare = base + store.bytes.room - high
    # Where each value would end and start if all lay side by side from address 0.
    ends = values.lengths.cumsum()
    starts = ends - values.lengths
    # A value is in its place if its shift is `base`. The shifts never fall from one to the next.
    shifts = values.addresses - starts
    used_up_to = high
    first = 0
    while True:
        first = max(first, int(np.searchsorted(shifts, base, "right")))
        if first >= len(ends):
            return used_up_to
        gap = int(shifts[first]) - base
        working_room = max(gap, spare)
        bytes_left = ends[-1] - starts[first]
        if working_room < max(values.lengths[first], min(bytes_left, _FEWEST_BYTES_AT_ONCE)):
            base += gap  # There is too little room to work in, so this gap stays.
            continue
        limit = starts[first] + min(working_room, _MOST_BYTES_AT_ONCE)
        stop = max(int(np.searchsorted(ends, limit, "right")), first + 1)
        group = values.only(slice(first, stop))
        group_bytes = int(ends[stop - 1] - starts[first])
        if group_bytes > gap:
            group = _move(store, env, group, high)
            used_up_to = max(used_up_to, high + group_bytes)
        _move(store, env, group, base + int(starts[first]))
        first = stop


def _values_of(store: Store, env: int) -> _Values:
    """Lists the values of an env's rows that are not dropped. One that rows share comes once."""
    assert store.bytes
    found = [np.empty((4, 0), np.int64)]
    for positions, handles in packing.kept_handles(store, env):
        lengths = lengths_of(handles)
        rows, slots = lengths.nonzero()
        addresses = handles[rows, slots, ADDRESS]
        leaves = store.bytes.leaf_of_handle[slots]
        found.append(np.stack([addresses, lengths[rows, slots], leaves, positions[rows]]))
    values = _Values(*np.concatenate(found, axis=1))
    _, first_of_each = np.unique(values.addresses, return_index=True)
    return values.only(first_of_each)


def _move(store: Store, env: int, values: _Values, address: int) -> _Values:
    """Copies some values side by side to the free bytes at `address`, and updates their handles.

    Returns:
        The same values, with their new addresses.
    """
    ring = store.bytes
    assert ring
    moved = values._replace(addresses=address + values.lengths.cumsum() - values.lengths)
    for low, high in packing.runs_of(values.addresses, values.lengths):
        ring.write(env, address, ring.read(env, low, high))
        address += high - low
    for leaf in np.unique(moved.leaves).tolist():
        is_of_leaf = moved.leaves == leaf
        _readdress(store, env, leaf, values.only(is_of_leaf), moved.addresses[is_of_leaf])
    return moved


def _readdress(store: Store, env: int, leaf: int, values: _Values, addresses: Array) -> None:
    """Changes every handle of some values of one leaf, so that it has the value's new address."""
    # The rows of one block of video share their packets.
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
