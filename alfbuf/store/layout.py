"""Where a store's arrays lie: in which block of memory, at which offset, and in what order.

The arrays of a fixed size share block 0. An array that grows has a block of its own, with the envs
as its inner axis, so that it grows at its end. A ring that is added later also gets its own block.
"""

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from alfbuf.specs import NUMPY_DTYPES
from alfbuf.store.schema import SEGMENT_BYTES, Entry, Kind, Schema
from alfbuf.system.memory import Array, Memory

ALIGNMENT = 64

# With this many envs, small rings are time-major, so that one step goes to adjacent memory. But if
# the buffer adds final rows, the envs' positions drift apart. Small rings are then interleaved
# instead, so that the leaves of one row go to adjacent memory.
_MANY_ENVS = 256
_SMALL_ROW_BYTES = 1024


def round_up(size: int, unit: int) -> int:
    """Returns the smallest multiple of `unit` that is at least `size`."""
    return size + -size % unit


class Place(NamedTuple):
    """Where one array lies.

    Attributes:
        offset: the bytes from the start of its block to its first item.
        is_time_major: whether a ring has the envs as its inner axis. In the ring of bytes, the envs
            then take turns segment by segment.
        pitch: the bytes from one row to the next if the ring is interleaved with others, else 0.
        block: the number of its block.
    """

    offset: int
    is_time_major: bool = False
    pitch: int = 0
    block: int = 0


@dataclasses.dataclass
class Allocation:
    """The host memory of a store.

    Attributes:
        blocks: the blocks of memory, by their numbers.
        places: where each array lies, by its key.
        runtime: the block that holds the `RuntimeState`. It may be block 0.
        runtime_offset: where in that block the `RuntimeState` begins.
        salts: in a folder, the number that each leaf's term of a row's checksum begins with.
    """

    blocks: dict[int, Memory]
    places: dict[str, Place]
    runtime: Memory
    runtime_offset: int = 0
    salts: Sequence[int] = ()

    @property
    def runtime_memory(self) -> Array:
        """The bytes of the `RuntimeState`."""
        return self.runtime.array[self.runtime_offset :]

    def block_of(self, key: str) -> Memory:
        return self.blocks[self.places[key].block]

    def array(self, schema: Schema, key: str, entry: Entry) -> Array:
        """Returns the array `key` as a view of its block, with the sizes of `schema`."""
        return view(schema, self.block_of(key).array, entry, self.places[key])

    def sync(self) -> None:
        """Waits until every block that is a file has reached the disk."""
        for block in self.blocks.values():
            block.sync()


def lay_out(
    schema: Schema, entries: Mapping[str, Entry], may_interleave: bool = True
) -> dict[str, Place]:
    """Returns a place for each array of a new store."""
    fixed = {key: entry for key, entry in entries.items() if not schema.can_grow(entry)}
    places = _lay_out_block(schema, fixed, 0, may_interleave)
    growing = {key: entry for key, entry in entries.items() if key not in fixed}
    return places | lay_out_later(schema, growing, taken=[0])


def lay_out_later(
    schema: Schema, entries: Mapping[str, Entry], taken: Collection[int]
) -> dict[str, Place]:
    """Returns places in new blocks, whose numbers are above all that are `taken`.

    Each ring gets its own block, and the other arrays share one.
    """
    numbers = itertools.count(max(taken) + 1)
    places: dict[str, Place] = {}
    plain = {key: entry for key, entry in entries.items() if not entry.is_ring}
    if plain:
        places |= _lay_out_block(schema, plain, next(numbers), may_interleave=False)
    for key, entry in entries.items():
        if schema.can_grow(entry):
            places[key] = Place(0, is_time_major=True, block=next(numbers))
        elif entry.is_ring:
            places |= _lay_out_block(schema, {key: entry}, next(numbers), may_interleave=False)
    return places


def block_sizes(
    schema: Schema, entries: Mapping[str, Entry], places: Mapping[str, Place], unit: int = ALIGNMENT
) -> dict[int, int]:
    """Returns the bytes that each block needs for `entries`, by the block's number.

    Each size is a multiple of `unit`. None is 0, because empty memory cannot be mapped.
    """
    sizes: dict[int, int] = {}
    for key, entry in entries.items():
        place = places[key]
        if place.pitch:
            end = place.offset + place.pitch * schema.envs * schema.max_length
        else:
            end = place.offset + schema.nbytes(entry)
        sizes[place.block] = max(sizes.get(place.block, unit), round_up(end, unit))
    return sizes


def view(schema: Schema, block: Array, entry: Entry, place: Place) -> Array:
    """Returns the array that lies at `place` in the bytes `block`, without a copy.

    A ring is indexed as ``[envs, max_length, ...]``, whatever its order in memory. The ring of
    bytes is ``[envs, room]``, or ``[envs, segments, SEGMENT_BYTES]`` if it is time-major.
    """
    shape = schema.shape(entry)
    if place.pitch:
        row = np.empty(entry.spec.shape, NUMPY_DTYPES[entry.spec.dtype])
        strides = (schema.max_length * place.pitch, place.pitch, *row.strides)
        return np.ndarray(shape, row.dtype, block, place.offset, strides)
    flat = block[place.offset :][: schema.nbytes(entry)].view(NUMPY_DTYPES[entry.spec.dtype])
    if not place.is_time_major or schema.envs == 1:
        return flat.reshape(shape)
    if entry.kind is Kind.BY_ADDRESS:
        shape = (schema.envs, schema.room // SEGMENT_BYTES, SEGMENT_BYTES)
    envs, length, *row_shape = shape
    return np.swapaxes(flat.reshape(length, envs, *row_shape), 0, 1)


def _lay_out_block(
    schema: Schema, entries: Mapping[str, Entry], block: int, may_interleave: bool
) -> dict[str, Place]:
    """Places arrays one after another in one block. Interleaved rings come first."""
    small_rings = {
        key: entry
        for key, entry in entries.items()
        if entry.kind is Kind.BY_POSITION
        and 0 < entry.row_bytes < _SMALL_ROW_BYTES
        and schema.envs >= _MANY_ENVS
    }
    places: dict[str, Place] = {}
    offset = 0
    envs_drift_apart = bool(schema.endings and schema.endings.adds_final_rows)
    if small_rings and envs_drift_apart and may_interleave:
        places, pitch = _interleave(small_rings, block)
        offset = pitch * (schema.envs * schema.max_length + 1)
    for key, entry in entries.items():
        if key not in places:
            offset = round_up(offset, ALIGNMENT)
            is_time_major = key in small_rings and not envs_drift_apart
            places[key] = Place(offset, is_time_major, block=block)
            offset += schema.nbytes(entry)
    return places


def _interleave(rings: dict[str, Entry], block: int) -> tuple[dict[str, Place], int]:
    """Puts one row of each ring side by side, and returns the rings' places and their pitch.

    The widest dtype comes first, so that every value is aligned.
    """
    widths = {key: entry.spec.dtype.itemsize for key, entry in rings.items()}
    pitch = round_up(sum(entry.row_bytes for entry in rings.values()), max(widths.values()))
    places = {}
    offset = 0
    for key in sorted(rings, key=lambda key: widths[key], reverse=True):
        places[key] = Place(offset, pitch=pitch, block=block)
        offset += rings[key].row_bytes
    return places, pitch
