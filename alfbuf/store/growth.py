"""Giving a store more rows, or more room for bytes, while other processes use it.

The array "capacity" says how large the rings are. A ring grows at its end, so the memory that
others have mapped stays where it is, and each of them maps more when it next takes the lock. The
new size is one word, which is written last, so a kill before that has changed nothing.

A ring wraps only if rows were removed or overwritten. It then grows to a multiple of its length.
Each item keeps its slot or gets one of the new ones, so copying it there destroys nothing.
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
from alfbuf.store.schema import BYTES_KEY, CAPACITY_KEY, PIECE, Entry, Kind, Schema
from alfbuf.store.store import MAY_WRAP, ROOM, ROWS, Store
from alfbuf.system.memory import Array, Memory
from alfbuf.system.signals import run_uninterrupted

# A small ring doubles, until its steps are this large. From then on it grows by a share.
_SMALLEST_STEP_BYTES = 2**23


class Reserved(NamedTuple):
    """Memory for a store to have the sizes of `schema`: what each of some blocks is to become."""

    schema: Schema
    arrays: dict[Memory, Array]


def make_room(store: Store, rows: int = 0, room: int = 0) -> None:
    """Lets each env hold so many rows and bytes, if those grow. Hold the lock, with no claims.

    Raises:
        NoSpaceError: if the memory or the disk is full. The store then holds what it held.
    """
    if store.schema.grows and rows > store.max_length:
        _grow_rows(store, rows)
    if store.schema.room_grows and room > store.schema.room:
        _grow_room(store, room)


def allow_wrapping(store: Store) -> None:
    """Under the lock, before a growing ring first reuses a slot, which `compact` may have freed."""
    resize(store, reserve(store, store.schema, is_whole=True))
    store.capacity[MAY_WRAP] = True
    store.allocation.block_of(CAPACITY_KEY).sync()


def reserve(store: Store, schema: Schema, is_whole: bool = False) -> Reserved:
    """Under the lock: takes the memory for other sizes, and changes nothing that is stored.

    Args:
        is_whole: also take back the pages that were freed.
    """
    allocation = store.allocation
    sizes = _growing_sizes(store, schema)
    starts = _growing_sizes(store, store.schema)
    more = sum(max(sizes[block] - starts[block], 0) for block in sizes)
    allocation.blocks[0].require_room(more)
    arrays = {
        block: block.enlarged(size, 0 if is_whole else starts[block])
        for block, size in sizes.items()
        if is_whole or size > starts[block]
    }
    return Reserved(schema, arrays)


def resize(store: Store, reserved: Reserved) -> None:
    """Under the lock: takes up other sizes, at whose slots the stored items must lie already."""
    old_sizes = _growing_sizes(store, store.schema)
    schema = reserved.schema

    def switch() -> None:
        for block, array in reserved.arrays.items():
            block.array = array
        if schema.max_length != store.max_length:
            store.runtime.signals[LOADS] += 1
            store.runtime.forget_caches(
                schema, store.allocation.runtime.array[store.allocation.runtime_offset :]
            )
        store.capacity[ROWS] = schema.max_length
        store.capacity[ROOM] = schema.room
        store.follow_growth()

    run_uninterrupted(switch)  # Ctrl-C must not leave the store on memory that has moved
    store.allocation.block_of(
        CAPACITY_KEY
    ).sync()  # before any row lies where only this size finds it
    for block, size in _growing_sizes(store, schema).items():
        block.discard(size, max(old_sizes[block], size))


def length_for(extents: Array) -> int:
    """The shortest rings for the numbers from and up to `extents`. They wrap only to save half."""
    low, high = extents
    needed = max(int((high - low).max()), 1)
    return max(int(high.max()), needed) if high.max() <= 2 * needed else needed


def room_for(extents: Array) -> int:
    """As `length_for`, for addresses."""
    return whole_pieces(length_for(extents))


def whole_pieces(size: int) -> int:
    return max(size + -size % PIECE, PIECE)


def _grow_rows(store: Store, rows: int) -> None:
    schema = store.schema
    if rows > schema.longest:
        raise NoSpaceError(f"an env can hold {schema.longest:,} rows, and {rows:,} do not fit")
    rings = {key: entry for key, entry in store.entries.items() if _has_rows(entry)}
    row_bytes = schema.envs * sum(entry.row_bytes for entry in rings.values())
    lengths = _lengths_to_try(store, schema.max_length, rows, int(store.next.max()) + 1, row_bytes)
    lengths = [length for length in lengths if length <= schema.longest] or [schema.longest]
    if lengths[0] <= store.next.max() and lengths[0] % schema.max_length:
        raise NoSpaceError(f"the rings have wrapped, and cannot grow beyond {schema.max_length:,}")
    reserved = _reserve_first(store, [schema.sized(length, schema.room) for length in lengths])
    moved = set()
    for key, entry in rings.items():
        target = _view_in(store, reserved, key)
        if _move_items(target, store.arrays[key], *numbers_in_use(store.cursors, entry.kind)):
            moved.add(entry.kind)
    _finish(store, reserved, moved)
    if store.next.max() < store.max_length:
        store.capacity[MAY_WRAP] = False


def _grow_room(store: Store, room: int) -> None:
    schema = store.schema
    ring = store.bytes
    assert ring
    lows, highs = ring.extents()
    rooms = _lengths_to_try(store, schema.room, room, int(highs.max()), schema.envs)
    reserved = _reserve_first(
        store, [schema.sized(schema.max_length, whole_pieces(each)) for each in rooms]
    )
    larger = ByteRing(schema, store.arrays | {BYTES_KEY: _view_in(store, reserved, BYTES_KEY)})
    wrapped = np.flatnonzero(highs > ring.room).tolist()
    for env in wrapped:
        larger.copy_from(ring, env, max(int(lows[env]), ring.room), int(highs[env]))
    _finish(store, reserved, moved={Kind.BY_ADDRESS} if wrapped else set())


def _finish(store: Store, reserved: Reserved, moved: set[Kind]) -> None:
    # Those who only read have a copy of the episodes' starts, which wrap if each has one row.
    have_rows_moved = bool(moved - {Kind.BY_EPISODE})
    if moved:  # their old slots will be reused under those who still read there
        store.runtime.note_edits(are_of_rows=have_rows_moved)
        for block, array in reserved.arrays.items():
            if block.is_shared:
                block.array = array
                block.sync()
    resize(store, reserved)
    if have_rows_moved:
        store.runtime.note_edits()  # again, for a reader who opened the folder since the first time


def _lengths_to_try(
    store: Store, length: int, needed: int, highest: int, item_bytes: int
) -> list[int]:
    """New lengths for a ring whose items have numbers below `highest`, the most generous first."""
    share = store.allocation.blocks[0].share_to_grow_by
    step = max(int(length * share), min(length, _SMALLEST_STEP_BYTES // max(item_bytes, 1)))
    multiple = needed + -needed % length
    wanted = [max(needed, length + (step >> shift)) for shift in (0, 3, 6, 63)]
    return [min(max(each, highest), multiple) if highest > each else each for each in wanted]


def _reserve_first(store: Store, schemas: list[Schema]) -> Reserved:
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
    """Copies the items whose numbers have wrapped to their slots in a longer ring, if any has."""
    length = source.shape[1]
    wrapped = Runs(np.maximum(lows, length), highs)
    for env_ids, numbers in wrapped.in_chunks(source[:1, :1].nbytes):
        target[env_ids, numbers % target.shape[1]] = source[env_ids, numbers % length]
    return bool(wrapped.size)


def _has_rows(entry: Entry) -> bool:
    return entry.kind in (Kind.BY_POSITION, Kind.BY_EPISODE)


def _view_in(store: Store, reserved: Reserved, key: str) -> Array:
    block = store.allocation.block_of(key)
    memory = reserved.arrays.get(block, block.array)
    return layout.view(reserved.schema, memory, store.entries[key], store.allocation.places[key])


def _growing_sizes(store: Store, schema: Schema) -> dict[Memory, int]:
    """The bytes that each block that can grow needs for the sizes of `schema`."""
    allocation = store.allocation
    growing = {key: entry for key, entry in store.entries.items() if schema.can_grow(entry)}
    numbered = layout.block_sizes(schema, growing, allocation.places)
    sizes = {allocation.blocks[number]: size for number, size in numbered.items()}
    if schema.grows:
        sizes[allocation.runtime] = allocation.runtime_offset + runtime_bytes(schema)
    return sizes
