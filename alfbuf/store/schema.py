"""Which arrays a buffer has, and a way to lay them out in a block of memory."""

import enum
import math
import zlib
from typing import Any, NamedTuple

import numpy as np
import torch

from alfbuf.byte_specs import ByteSpec, CompressedSpec, is_object
from alfbuf.errors import StructureError
from alfbuf.specs import CARRIERS, TensorSpec, as_shape, dtype_name
from alfbuf.store.index import CURSORS
from alfbuf.store.inputs import as_count, as_length
from alfbuf.store.record import Record
from alfbuf.system.memory import Array

DATA, STATE = "data|", "state|"
CURSORS_KEY, CHECKSUMS_KEY = STATE + "cursors", "folder|checksums"
BYTES_KEY, HANDLE = STATE + "bytes", TensorSpec((2,), torch.int64)  # see byte_ring.py
UNTOUCHED_KEY = "folder|untouched"
JOURNAL_KEYS = ("journal|length", "journal|indices", "journal|values")
ALIGNMENT = 64

METADATA_KEY = STATE + "metadata"
METADATA = TensorSpec((2, 2**15), torch.uint8)  # see metadata_slots.py

# With this many envs, a step is quicker to write if its small rows lie side by side. If the buffer
# adds final rows, the envs drift apart, and the next best is that one env's small leaves do.
_MANY_ENVS, _SMALL_ROW = 256, 1024


class Kind(enum.Enum):
    """How an array is indexed and saved."""

    WHOLE = enum.auto()
    CONSTANT = enum.auto()  # a load must bring the same value
    BY_POSITION = enum.auto()  # [envs, max_length, ...], a ring like the data
    BY_EPISODE = enum.auto()  # likewise, with the episode's number in place of a position
    BY_ADDRESS = enum.auto()  # [envs, room], the column of bytes


class Entry(NamedTuple):
    """One array.

    Attributes:
        spec: of the whole array; of one row if it is a ring.
        initial: its value in a new buffer, and that of each new row of a part's ring.
    """

    spec: TensorSpec
    kind: Kind = Kind.WHOLE
    initial: float = 0

    @property
    def row_bytes(self) -> int:
        return self.spec.numel * self.spec.dtype.itemsize

    @property
    def is_ring(self) -> bool:
        return self.kind in (Kind.BY_POSITION, Kind.BY_EPISODE, Kind.BY_ADDRESS)


class Endings(NamedTuple):
    """How rows end episodes.

    Attributes:
        terminated: the index of that leaf in the record.
        truncated: likewise, or -1.
        final_rows: whether a flagged row is followed by one more row of its episode.
        observation: the path of the field that a final observation fills, if the caller may give
            one; else None.
        adds_final_rows: whether the caller must give one with each flagged row.
    """

    terminated: int
    truncated: int
    final_rows: bool
    observation: str | None
    adds_final_rows: bool

    @property
    def takes_final_rows(self) -> bool:
        """Whether the caller's row after a flagged one is a final row."""
        return self.final_rows and not self.adds_final_rows


class Place(NamedTuple):
    """Where an array lies in a block.

    Attributes:
        is_time_major: whether a ring's envs are its inner axis.
        pitch: the bytes from one row to the next, if other rings' rows lie between; else 0.
    """

    offset: int
    is_time_major: bool = False
    pitch: int = 0


def integers(*shape: int) -> TensorSpec:
    return TensorSpec(shape, torch.int64)


def reference_key(leaf: int) -> str:
    return f"{STATE}reference_{leaf}"


class Schema:
    """The arrays of a buffer: its cursors, its generator, its parts' state and its data.

    Args:
        state: the parts' arrays, by name.
        is_weighted: whether draws go by the array "priorities".

    Attributes:
        entries: all that a checkpoint holds, by its key in a state_dict.
        data_keys: the keys of the record's leaves.
        byte_leaves: the indices of those that have no fixed size.
        stored: the record, with a handle in the place of each of those.
        room: the bytes that each env has for them.
        is_room_given: whether the user chose that. Only then may rows go for want of bytes.
    """

    def __init__(
        self,
        record: Record,
        envs: int,
        max_length: int,
        state: dict[str, Entry] | None = None,
        endings: Endings | None = None,
        is_weighted: bool = False,
        max_bytes: int | None = None,
    ) -> None:
        if not record.paths:
            raise StructureError("data_spec has no fields")
        self.record, self.endings, self.is_weighted = record, endings, is_weighted
        self.envs = as_count("num_environments", envs, maximum=2**40)
        self.max_length = as_length("max_length", max_length)
        self.data_keys = [
            DATA + path.replace("%", "%25").replace("|", "%7C").replace(".", "|")
            for path in record.paths
        ]
        own = {
            "cursors": Entry(integers(CURSORS, self.envs)),
            "generator": Entry(integers(6)),
            "metadata": Entry(METADATA),
        }
        self.entries = {STATE + name: entry for name, entry in (own | (state or {})).items()}
        specs = record.specs
        self.byte_leaves = [leaf for leaf, spec in enumerate(specs) if isinstance(spec, ByteSpec)]
        self.stored = record
        self.room = 0
        self.is_room_given = False
        if self.byte_leaves:
            self._add_bytes(max_bytes)
        elif max_bytes is not None:
            as_count("max_bytes", max_bytes, 0)
        self.max_bytes = self.envs * self.room
        for key, spec in zip(self.data_keys, self.stored.specs, strict=True):
            self.entries[key] = Entry(spec, Kind.BY_POSITION)
            as_shape(self.shape(self.entries[key]), spec.dtype)  # refuses what no array can be

    def _add_bytes(self, max_bytes: int | None) -> None:
        specs = {leaf: self.record.specs[leaf] for leaf in self.byte_leaves}
        if any(is_object(spec) and spec.shape for spec in specs.values()):
            raise StructureError("data_spec has a text or ragged field with a transform's axes")
        default = _usual_bytes([*specs.values()], self.envs * self.max_length) + self.envs
        max_bytes = default if max_bytes is None else max_bytes
        self.room = as_count("max_bytes", max_bytes, self.envs, 2**60) // self.envs
        # By its value, since a file does not say whether its max_bytes was the default.
        self.is_room_given = self.room != default // self.envs
        stored = [HANDLE if leaf in specs else spec for leaf, spec in enumerate(self.record.specs)]
        self.stored = Record(self.record.pack(stored))
        kinds = zlib.crc32(ascii([*map(_reading_of, specs.values())]).encode())
        self.entries[STATE + "kind_of_bytes"] = Entry(integers(), Kind.CONSTANT, kinds)
        self.entries[BYTES_KEY] = Entry(TensorSpec((), torch.uint8), Kind.BY_ADDRESS)
        for leaf, spec in specs.items():
            if isinstance(spec, CompressedSpec) and spec.codec != "jpeg":
                size = spec.numel * spec.dtype.itemsize + 1
                self.entries[reference_key(leaf)] = Entry(TensorSpec((size,), torch.uint8))

    def shape(self, entry: Entry) -> tuple[int, ...]:
        length = self.room if entry.kind is Kind.BY_ADDRESS else self.max_length
        return (self.envs, length, *entry.spec.shape) if entry.is_ring else entry.spec.shape

    def nbytes(self, entry: Entry) -> int:
        return math.prod(self.shape(entry)) * entry.spec.dtype.itemsize

    def block_entries(self, has_data: bool = True, has_checksums: bool = False) -> dict[str, Entry]:
        """What a running buffer's block holds: the journal of its cursors, and `entries`."""
        words = Entry(integers(CURSORS * self.envs))
        entries = dict(zip(JOURNAL_KEYS, [Entry(integers(1)), words, words], strict=True))
        entries |= {k: v for k, v in self.entries.items() if has_data or not k.startswith(DATA)}
        if has_checksums:
            entries[CHECKSUMS_KEY] = Entry(TensorSpec((), torch.uint64), Kind.BY_POSITION)
        return entries

    def lay_out(
        self, entries: dict[str, Entry], offset: int = 0, may_interleave: bool = True
    ) -> tuple[dict[str, Place], int]:
        """Places `entries` one after another from `offset` on. Also gives the offset after them."""
        small = {
            key: entry
            for key, entry in entries.items()
            if entry.kind is Kind.BY_POSITION
            and 0 < entry.row_bytes < _SMALL_ROW
            and self.envs >= _MANY_ENVS
        }
        places: dict[str, Place] = {}
        drifts = bool(self.endings and self.endings.adds_final_rows)
        if small and drifts and may_interleave:
            offset += -offset % ALIGNMENT
            places, pitch = _interleave(small, offset)
            offset += pitch * self.envs * self.max_length
        for key, entry in entries.items():
            if key not in places:
                places[key] = Place(offset + -offset % ALIGNMENT, key in small and not drifts)
                offset = places[key].offset + self.nbytes(entry)
        return places, offset + -offset % ALIGNMENT

    def view(self, block: Array, entry: Entry, place: Place) -> Array:
        """An array over the bytes `block`. A ring is ``[envs, max_length, ...]`` in any order."""
        if place.pitch:
            row = np.empty(entry.spec.shape, CARRIERS[entry.spec.dtype])
            strides = (self.max_length * place.pitch, place.pitch, *row.strides)
            return np.ndarray(self.shape(entry), row.dtype, block, place.offset, strides)
        flat = block[place.offset :][: self.nbytes(entry)].view(CARRIERS[entry.spec.dtype])
        if not place.is_time_major:
            return flat.reshape(self.shape(entry))
        return np.swapaxes(flat.reshape(self.max_length, self.envs, *entry.spec.shape), 0, 1)


def _usual_bytes(specs: list[TensorSpec], rows: int) -> int:
    """Room for a small buffer's values whole, and for a quarter of a large one's."""
    whole = rows * sum(s.numel * s.dtype.itemsize + 1024 for s in specs if not is_object(s))
    others = sum(map(is_object, specs)) * max(256 * rows, 2**24)
    return min(2 * whole, max(whole // 4, 2**26)) + others


def _reading_of(spec: TensorSpec) -> list[Any]:
    """All that decides what a field's bytes mean."""
    shape = getattr(spec, "item_shape", spec.shape)
    return [getattr(spec, "codec", type(spec).__name__), [*shape], dtype_name(spec.dtype)]


def _interleave(rings: dict[str, Entry], offset: int) -> tuple[dict[str, Place], int]:
    """Puts one row of each ring side by side, widest dtype first so that all are aligned."""
    widths = {key: entry.spec.dtype.itemsize for key, entry in rings.items()}
    pitch = sum(entry.row_bytes for entry in rings.values())
    pitch += -pitch % max(widths.values())
    places = {}
    for key in sorted(rings, key=widths.__getitem__, reverse=True):
        places[key], offset = Place(offset, pitch=pitch), offset + rings[key].row_bytes
    return places, pitch
