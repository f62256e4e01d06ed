"""Giving a store more slots, or more room for bytes, while other processes use it.

The array "capacity" says how large the rings are. A ring grows at its end, so the memory that
others have mapped stays where it is, and each of them maps more when it next takes the lock. The
new size is one word, which is written last, so a kill before that has changed nothing.

A growing ring wraps only if rows were removed or overwritten. It then grows to a multiple of its
length. That way, each item either keeps its slot or moves to a new one, so no move overwrites
another item.
"""

import contextlib
from typing import NamedTuple

import numpy as np

from alfbuf.errors import NoSpaceError
from alfbuf.store import layout
from alfbuf.store.byte_ring import ByteRing
from alfbuf.store.index import Runs
from alfbuf.store.occupancy import numbers_in_use
from alfbuf.store.runtime import LOADS, runtime_bytes
from alfbuf.store.schema import BYTES_KEY, CAPACITY_KEY, SEGMENT_BYTES, Entry, Kind, Schema
from alfbuf.store.store import MAY_WRAP, ROOM, ROWS, Store
from alfbuf.system.memory import Array, Memory
from alfbuf.system.signals import run_uninterrupted

# A ring doubles until one such step takes this many bytes. From then on, it grows by this much or
# by `Memory.share_to_grow_by`, whichever is more.
_LARGEST_DOUBLING_BYTES = 2**23

# If memory is short, the step is divided by each of these in turn.
_STEP_DIVISORS = (1, 8, 64)


class Reserved(NamedTuple):
    """Memory that has been set aside for new sizes, but that the store does not use yet.

    Attributes:
        schema: the store's schema with the new sizes.
        arrays: for each block that has been enlarged, the bytes that will become its `array`.
    """

    schema: Schema
    arrays: dict[Memory, Array]


def make_room(store: Store, rows: int = 0, room: int = 0) -> None:
    """Grows the store until each env has at least `rows` slots and `room` bytes.

    A size that cannot grow is left as it is. Hold the lock, with no writer copying outside it.

    Raises:
        NoSpaceError: if the memory or the disk is full. The store then holds what it held.
    """
    if store.schema.grows and rows > store.max_length:
        _grow_rows(store, rows)
    if store.schema.room_grows and room > store.schema.room:
        _grow_room(store, room)


def allow_wrapping(store: Store) -> None:
    """Lets a growing ring reuse its slots from now on. Hold the lock.

    `compact` may have freed the pages of those slots, so this first reserves them again.
    """
    resize(store, reserve(store, store.schema, is_whole=True))
    store.capacity[MAY_WRAP] = True
    store.allocation.block_of(CAPACITY_KEY).sync()


def reserve(store: Store, schema: Schema, is_whole: bool = False) -> Reserved:
    """Sets aside the memory for the sizes of `schema`, and changes nothing stored. Hold the lock.

    Args:
        is_whole: whether to reserve each block from its start, and so take back any pages that were
            freed. Otherwise, only the added bytes are reserved.
    """
    allocation = store.allocation
    sizes = _growing_sizes(store, schema)
    old_sizes = _growing_sizes(store, store.schema)
    added_bytes = sum(max(sizes[block] - old_sizes[block], 0) for block in sizes)
    allocation.blocks[0].require_room(added_bytes)
    arrays = {}
    for block, size in sizes.items():
        if is_whole:
            arrays[block] = block.enlarged(size, start=0)
        elif size > old_sizes[block]:
            arrays[block] = block.enlarged(size, start=old_sizes[block])
    return Reserved(schema, arrays)


def resize(store: Store, reserved: Reserved) -> None:
    """Switches the store to the reserved sizes, which may be smaller. Hold the lock.

    Every stored item must already lie in the slot that it has under the new sizes.
    """
    old_sizes = _growing_sizes(store, store.schema)
    schema = reserved.schema

    def switch() -> None:
        for block, array in reserved.arrays.items():
            block.array = array
        if schema.max_length != store.max_length:
            store.runtime.signals[LOADS] += 1
            store.runtime.forget_caches(schema, store.allocation.runtime_memory)
        store.capacity[ROWS] = schema.max_length
        store.capacity[ROOM] = schema.room
        store.follow_growth()

    run_uninterrupted(switch)  # Ctrl-C must not leave the store on memory that has moved.
    # The new size must be on the disk before any row is written where only that size finds it.
    store.allocation.block_of(CAPACITY_KEY).sync()
    for block, size in _growing_sizes(store, schema).items():
        block.discard(size, max(old_sizes[block], size))


def length_for(extents: Array) -> int:
    """Returns a ring length that holds each env's items.

    `extents` is ``[2, envs]``: the number of each env's first item, and the number after its last.
    The length is one at which no ring wraps, unless wrapping saves more than half of it.
    """
    low, high = extents
    needed = max(int((high - low).max()), 1)
    highest = int(high.max())
    if highest > 2 * needed:
        return needed
    return max(highest, needed)


def room_for(extents: Array) -> int:
    """Returns the room that holds each env's range of addresses, by the rule of `length_for`."""
    return whole_segments(length_for(extents))


def whole_segments(size: int) -> int:
    """Rounds a room for bytes up to whole segments, and to at least one."""
    return max(layout.round_up(size, SEGMENT_BYTES), SEGMENT_BYTES)


def _grow_rows(store: Store, rows: int) -> None:
    """Gives each env at least `rows` slots."""
    schema = store.schema
    if rows > schema.longest:
        raise NoSpaceError(f"an env can hold {schema.longest:,} rows, and {rows:,} do not fit")
    rings = {key: entry for key, entry in store.entries.items() if _has_slots(entry)}
    slot_bytes = schema.envs * sum(entry.row_bytes for entry in rings.values())
    furthest = int(store.next.max())
    lengths = _lengths_to_try(store, schema.max_length, rows, furthest + 1, slot_bytes)
    lengths = [length for length in lengths if length <= schema.longest] or [schema.longest]
    if lengths[0] <= furthest and lengths[0] % schema.max_length:
        raise NoSpaceError(f"the rings have wrapped, and cannot grow beyond {schema.max_length:,}")
    reserved = _reserve_first(store, [schema.sized(length, schema.room) for length in lengths])
    moved = set()
    for key, entry in rings.items():
        lows, highs = numbers_in_use(store.cursors, entry.kind)
        has_moved = _move_items(_view_in(store, reserved, key), store.arrays[key], lows, highs)
        if has_moved:
            moved.add(entry.kind)
    _finish_growing(store, reserved, moved)
    if store.next.max() < store.max_length:
        store.capacity[MAY_WRAP] = False


def _grow_room(store: Store, room: int) -> None:
    """Gives each env at least `room` bytes."""
    schema = store.schema
    ring = store.bytes
    assert ring
    lows, highs = ring.extents()
    rooms = _lengths_to_try(store, schema.room, room, int(highs.max()), schema.envs)
    schemas = [schema.sized(schema.max_length, whole_segments(size)) for size in rooms]
    reserved = _reserve_first(store, schemas)
    larger = ByteRing(schema, store.arrays | {BYTES_KEY: _view_in(store, reserved, BYTES_KEY)})
    wrapped = np.flatnonzero(highs > ring.room).tolist()
    for env in wrapped:
        larger.copy_from(ring, env, max(int(lows[env]), ring.room), int(highs[env]))
    _finish_growing(store, reserved, moved={Kind.BY_ADDRESS} if wrapped else set())


def _finish_growing(store: Store, reserved: Reserved, moved: set[Kind]) -> None:
    """Switches to the reserved sizes. `moved` has the kinds of rings in which items have moved."""
    # Read-only users have their own copy of the episode starts, so a move of those alone does not
    # concern them. The starts wrap before the rows do if each episode has only one row.
    have_rows_moved = bool(moved - {Kind.BY_EPISODE})
    if moved:
        # The old slots will be reused, so those who still read there must be warned.
        store.runtime.note_edits(are_of_rows=have_rows_moved)
        for block, array in reserved.arrays.items():
            if block.is_shared:
                block.array = array
                block.sync()
    resize(store, reserved)
    if have_rows_moved:
        store.runtime.note_edits()  # A reader may have opened the folder since the first warning.


def _lengths_to_try(
    store: Store, length: int, needed: int, highest: int, item_bytes: int
) -> list[int]:
    """Returns new lengths for a ring, the most generous first.

    Args:
        length: the ring's present length.
        needed: the least that will do.
        highest: a number above that of every item in the ring.
        item_bytes: the memory that it takes to make the ring one longer.
    """
    share = store.allocation.blocks[0].share_to_grow_by
    doubling = min(length, _LARGEST_DOUBLING_BYTES // max(item_bytes, 1))
    step = max(int(length * share), doubling)
    wanted = [max(needed, length + step // divisor) for divisor in _STEP_DIVISORS]
    wanted.append(max(needed, length))
    # A length is safe if no item wraps in it, or if it is a multiple of the present one.
    shortest_safe = min(highest, layout.round_up(needed, length))
    return [size if size >= highest else shortest_safe for size in wanted]


def _reserve_first(store: Store, schemas: list[Schema]) -> Reserved:
    """Reserves the memory for the first of `schemas` for which there is enough."""
    for schema in schemas[:-1]:
        with contextlib.suppress(NoSpaceError):
            return reserve(store, schema)
    try:
        return reserve(store, schemas[-1])
    except NoSpaceError as error:
        raise NoSpaceError(
            f"the buffer cannot grow: {error}. It keeps what it holds, and goes on "
            "once there is room"
        ) from None


def _move_items(target: Array, source: Array, lows: Array, highs: Array) -> bool:
    """Copies each item that has wrapped in `source` to its slot in the longer ring `target`.

    Each env has the items numbered from `lows` up to `highs`. Returns whether any had wrapped.
    """
    length = source.shape[1]
    wrapped = Runs(np.maximum(lows, length), highs)
    for env_ids, numbers in wrapped.in_chunks(source[:1, :1].nbytes):
        target[env_ids, numbers % target.shape[1]] = source[env_ids, numbers % length]
    return bool(wrapped.size)


def _has_slots(entry: Entry) -> bool:
    """Whether the array is a ring whose length is `max_length`."""
    return entry.kind in (Kind.BY_POSITION, Kind.BY_EPISODE)


def _view_in(store: Store, reserved: Reserved, key: str) -> Array:
    """Returns the array `key` as it will be once the store has the reserved sizes."""
    block = store.allocation.block_of(key)
    memory = reserved.arrays.get(block, block.array)
    return layout.view(reserved.schema, memory, store.entries[key], store.allocation.places[key])


def _growing_sizes(store: Store, schema: Schema) -> dict[Memory, int]:
    """Returns the bytes that each growing block needs for the sizes of `schema`."""
    allocation = store.allocation
    growing = {key: entry for key, entry in store.entries.items() if schema.can_grow(entry)}
    numbered = layout.block_sizes(schema, growing, allocation.places)
    sizes = {allocation.blocks[number]: size for number, size in numbered.items()}
    if schema.grows:
        sizes[allocation.runtime] = allocation.runtime_offset + runtime_bytes(schema)
    return sizes
