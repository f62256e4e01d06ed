"""Which arrays a buffer has, and how large they are."""

import copy
import enum
import math
import zlib
from typing import Any, NamedTuple

import torch

from alfbuf.byte_specs import ByteSpec, CompressedSpec, block_of, is_object
from alfbuf.errors import StructureError
from alfbuf.specs import TensorSpec, as_shape, dtype_name
from alfbuf.store.index import CURSORS, EPISODE_MASK
from alfbuf.store.inputs import as_count, as_length
from alfbuf.store.record import Record

DATA = "data|"
STATE = "state|"
CURSORS_KEY = STATE + "cursors"
CHECKSUMS_KEY = "folder|checksums"
BYTES_KEY, HANDLE = STATE + "bytes", TensorSpec((2,), torch.int64)  # see byte_ring.py
BYTE_STARTS_KEY = "bytes|starts"
BYTE_ENDS_KEY = "bytes|ends"
CAPACITY_KEY = "growth|capacity"  # see growth.py
IS_CLEAN_KEY = "folder|untouched"
CHANGES_KEY = "folder|changes"
JOURNAL_KEYS = ("journal|length", "journal|indices", "journal|values")

PIECE = 4096  # room for bytes that grows comes in pieces of this size
_FIRST_BYTES = 2**16  # about what the rows of a growing buffer take at first

METADATA_KEY = STATE + "metadata"
METADATA = TensorSpec((2, 2**15), torch.uint8)  # see metadata_slots.py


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


def integers(*shape: int) -> TensorSpec:
    return TensorSpec(shape, torch.int64)


def handles_for(spec: TensorSpec) -> TensorSpec:
    """What a field of no fixed size has in its column. A video has a header and its packets."""
    return integers(1 + block_of(spec), *HANDLE.shape) if block_of(spec) else HANDLE


def reference_key(leaf: int) -> str:
    return f"{STATE}reference_{leaf}"


class Schema:
    """The arrays of a buffer: its cursors, its generator, its parts' state and its data.

    Args:
        max_length: None for rings that grow, and so never overwrite a row.
        max_bytes: None for room that grows, and so never costs a row.
        state: the parts' arrays, by name.
        is_weighted: whether draws go by the array "priorities".

    Attributes:
        entries: all that a checkpoint holds, by its key in a state_dict.
        data_keys: the keys of the record's leaves.
        byte_leaves: the indices of those that have no fixed size.
        stored: the record, with handles in the place of each of those.
        max_length: the rows that each env has room for now.
        longest: the most that it can ever hold.
        room: the bytes that each env has now for the leaves of no fixed size.
        grows: whether `max_length` grows.
        room_grows: whether `room` does.
    """

    def __init__(
        self,
        record: Record,
        envs: int,
        max_length: int | None,
        state: dict[str, Entry] | None = None,
        endings: Endings | None = None,
        is_weighted: bool = False,
        max_bytes: int | None = None,
    ) -> None:
        if not record.paths:
            raise StructureError("data_spec has no fields")
        self.record = record
        self.endings = endings
        self.is_weighted = is_weighted
        self.envs = as_count("num_environments", envs, maximum=2**40)
        self.grows = max_length is None
        self.longest = EPISODE_MASK + 1 if self.grows else as_length("max_length", max_length)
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
        self.room_grows = False
        if self.byte_leaves:
            self._add_bytes(max_bytes)
        elif max_bytes is not None:
            as_count("max_bytes", max_bytes, 0)
        self.max_bytes = self.envs * self.room
        self.max_length = self.longest
        if self.grows:
            row_bytes = sum(spec.numel * spec.dtype.itemsize for spec in self.stored.specs)
            self.max_length = max(_FIRST_BYTES // (self.envs * (row_bytes + 32)), 1)
        for key, spec in zip(self.data_keys, self.stored.specs, strict=True):
            self.entries[key] = Entry(spec, Kind.BY_POSITION)
            as_shape(self.shape(self.entries[key]), spec.dtype)  # refuses what no array can be

    def _add_bytes(self, max_bytes: int | None) -> None:
        specs = {leaf: self.record.specs[leaf] for leaf in self.byte_leaves}
        if any(is_object(spec) and spec.shape for spec in specs.values()):
            raise StructureError("data_spec has a text or ragged field with a transform's axes")
        self.room_grows = max_bytes is None
        self.room = PIECE
        if not self.room_grows:
            self.room = as_count("max_bytes", max_bytes, self.envs, 2**60) // self.envs
        stored = [*self.record.specs]
        for leaf, spec in specs.items():
            stored[leaf] = handles_for(spec)
        self.stored = Record(self.record.pack(stored))
        kinds = zlib.crc32(ascii([*map(_reading_of, specs.values())]).encode())
        self.entries[STATE + "kind_of_bytes"] = Entry(integers(), Kind.CONSTANT, kinds)
        self.entries[BYTES_KEY] = Entry(TensorSpec((), torch.uint8), Kind.BY_ADDRESS)
        for leaf, spec in specs.items():
            if isinstance(spec, CompressedSpec) and not spec.is_image:
                size = spec.numel * spec.dtype.itemsize + 1
                self.entries[reference_key(leaf)] = Entry(TensorSpec((size,), torch.uint8))

    @property
    def longest_block(self) -> int:
        """The most rows that can share a packet of video; 0 if no field is a video."""
        return max(map(block_of, self.record.specs))

    def shape(self, entry: Entry) -> tuple[int, ...]:
        length = self.room if entry.kind is Kind.BY_ADDRESS else self.max_length
        return (self.envs, length, *entry.spec.shape) if entry.is_ring else entry.spec.shape

    def nbytes(self, entry: Entry) -> int:
        return math.prod(self.shape(entry)) * entry.spec.dtype.itemsize

    @property
    def stays_on_host(self) -> bool:
        return self.grows or bool(self.byte_leaves)

    def can_grow(self, entry: Entry) -> bool:
        return self.room_grows if entry.kind is Kind.BY_ADDRESS else self.grows and entry.is_ring

    def sized(self, max_length: int, room: int) -> "Schema":
        """A copy with these sizes. One that cannot grow stays as it is."""
        other = copy.copy(self)
        if self.grows:
            other.max_length = max_length
        if self.room_grows:
            other.room = room
            other.max_bytes = self.envs * room
        return other

    def with_room(self, max_bytes: int) -> "Schema":
        """A copy whose room for bytes is this, and does not grow."""
        other = copy.copy(self)
        other.room_grows = False
        other.room = as_count("max_bytes", max_bytes, self.envs, 2**60) // self.envs
        other.max_bytes = self.envs * other.room
        return other

    @property
    def given_sizes(self) -> tuple[int | None, int | None]:
        """The `max_length` and `max_bytes` that make this schema."""
        has_room = self.byte_leaves and not self.room_grows
        return None if self.grows else self.max_length, self.max_bytes if has_room else None

    def block_entries(self, has_data: bool = True, has_checksums: bool = False) -> dict[str, Entry]:
        """What a running buffer holds: the journal of its cursors, `entries`, and their upkeep."""
        words = Entry(integers(CURSORS * self.envs))
        entries = dict(zip(JOURNAL_KEYS, [Entry(integers(1)), words, words], strict=True))
        if self.grows or self.room_grows:
            entries[CAPACITY_KEY] = Entry(integers(3))
        entries |= {k: v for k, v in self.entries.items() if has_data or not k.startswith(DATA)}
        if self.byte_leaves:
            entries[BYTE_STARTS_KEY] = Entry(integers(), Kind.BY_POSITION)
            entries[BYTE_ENDS_KEY] = Entry(integers(self.envs))
        if has_checksums:
            entries[CHECKSUMS_KEY] = Entry(TensorSpec((), torch.uint64), Kind.BY_POSITION)
        return entries


def _reading_of(spec: TensorSpec) -> list[Any]:
    """All that decides what a field's bytes mean."""
    shape = getattr(spec, "item_shape", spec.shape)
    return [getattr(spec, "codec", type(spec).__name__), [*shape], dtype_name(spec.dtype)]
