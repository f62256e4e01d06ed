"""Where a store's arrays lie: in which block of memory, at which offset, and in what order.

The arrays that keep their size share block 0. One that grows has a block of its own, with the envs
as its inner axis, so that it grows at its end. So has a ring that is added later.
"""

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from alfbuf.specs import CARRIERS
from alfbuf.store.schema import PIECE, Entry, Kind, Schema
from alfbuf.system.memory import Array, Memory

ALIGNMENT = 64

# With this many envs, a step is quicker to write if its small rows lie side by side. If the buffer
# adds final rows, the envs drift apart, and the next best is that one env's small leaves do.
_MANY_ENVS = 256
_SMALL_ROW = 1024


class Place(NamedTuple):
    """Where an array lies.

    Attributes:
        is_time_major: whether a ring's envs are its inner axis. Bytes then go piece by piece.
        pitch: the bytes from one row to the next, if other rings' rows lie between; else 0.
    """

    offset: int
    is_time_major: bool = False
    pitch: int = 0
    block: int = 0


@dataclasses.dataclass
class Allocation:
    """The memory of a store.

    Attributes:
        blocks: by their numbers.
        places: of the arrays, by their keys.
        live: holds what `RuntimeState` needs, from `runtime_offset` on. It may be block 0 again.
        salts: in a folder, the number that each leaf's term of a row's checksum begins with.
    """

    blocks: dict[int, Memory]
    places: dict[str, Place]
    runtime: Memory
    runtime_offset: int = 0
    salts: Sequence[int] = ()

    def block_of(self, key: str) -> Memory:
        return self.blocks[self.places[key].block]

    def array(self, schema: Schema, key: str, entry: Entry) -> Array:
        return view(schema, self.block_of(key).array, entry, self.places[key])

    def sync(self) -> None:
        """Returns when every array is on the disk, if that is where they are."""
        for block in self.blocks.values():
            block.sync()


def lay_out(
    schema: Schema, entries: Mapping[str, Entry], may_interleave: bool = True
) -> dict[str, Place]:
    """Places for all the arrays of a new store."""
    fixed = {key: entry for key, entry in entries.items() if not schema.can_grow(entry)}
    places = _side_by_side(schema, fixed, 0, may_interleave)
    growing = {key: entry for key, entry in entries.items() if key not in fixed}
    return places | lay_out_later(schema, growing, taken=[0])


def lay_out_later(
    schema: Schema, entries: Mapping[str, Entry], taken: Collection[int]
) -> dict[str, Place]:
    """Places in new blocks, whose numbers are above those that are `taken`."""
    numbers = itertools.count(max(taken) + 1)
    small = {key: entry for key, entry in entries.items() if not entry.is_ring}
    places = _side_by_side(schema, small, next(numbers), may_interleave=False) if small else {}
    for key, entry in entries.items():
        if schema.can_grow(entry):
            places[key] = Place(0, is_time_major=True, block=next(numbers))
        elif entry.is_ring:
            places |= _side_by_side(schema, {key: entry}, next(numbers), may_interleave=False)
    return places


def block_sizes(
    schema: Schema, entries: Mapping[str, Entry], places: Mapping[str, Place], unit: int = ALIGNMENT
) -> dict[int, int]:
    """Each block's bytes for these arrays, in whole units. None is empty, so each can be mapped."""
    sizes: dict[int, int] = {}
    for key, entry in entries.items():
        place = places[key]
        end = place.offset + (place.pitch * schema.envs * schema.max_length or schema.nbytes(entry))
        sizes[place.block] = max(sizes.get(place.block, unit), end + -end % unit)
    return sizes


def view(schema: Schema, block: Array, entry: Entry, place: Place) -> Array:
    """An array over the bytes `block`. A ring is ``[envs, max_length, ...]`` in any order.

    Bytes are ``[envs, room]``, or ``[envs, pieces, PIECE]`` if the envs' pieces take turns.
    """
    shape = schema.shape(entry)
    if place.pitch:
        row = np.empty(entry.spec.shape, CARRIERS[entry.spec.dtype])
        strides = (schema.max_length * place.pitch, place.pitch, *row.strides)
        return np.ndarray(shape, row.dtype, block, place.offset, strides)
    flat = block[place.offset :][: schema.nbytes(entry)].view(CARRIERS[entry.spec.dtype])
    if not place.is_time_major or schema.envs == 1:
        return flat.reshape(shape)
    if entry.kind is Kind.BY_ADDRESS:
        shape = (schema.envs, schema.room // PIECE, PIECE)
    return np.swapaxes(flat.reshape(shape[1], shape[0], *shape[2:]), 0, 1)


def _side_by_side(
    schema: Schema, entries: Mapping[str, Entry], block: int, may_interleave: bool
) -> dict[str, Place]:
    small = {
        key: entry
        for key, entry in entries.items()
        if entry.kind is Kind.BY_POSITION
        and 0 < entry.row_bytes < _SMALL_ROW
        and schema.envs >= _MANY_ENVS
    }
    places: dict[str, Place] = {}
    offset = 0
    drifts = bool(schema.endings and schema.endings.adds_final_rows)
    if small and drifts and may_interleave:
        places, pitch = _interleave(small, block)
        offset = pitch * (schema.envs * schema.max_length + 1)
    for key, entry in entries.items():
        if key not in places:
            offset += -offset % ALIGNMENT
            places[key] = Place(offset, key in small and not drifts, block=block)
            offset += schema.nbytes(entry)
    return places


def _interleave(rings: dict[str, Entry], block: int) -> tuple[dict[str, Place], int]:
    """Puts one row of each ring side by side, widest dtype first so that all are aligned."""
    widths = {key: entry.spec.dtype.itemsize for key, entry in rings.items()}
    pitch = sum(entry.row_bytes for entry in rings.values())
    pitch += -pitch % max(widths.values())
    places = {}
    offset = 0
    for key in sorted(rings, key=widths.__getitem__, reverse=True):
        places[key] = Place(offset, pitch=pitch, block=block)
        offset += rings[key].row_bytes
    return places, pitch
