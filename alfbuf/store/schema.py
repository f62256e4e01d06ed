"""Which arrays a buffer has, and how large they are.

Each array has a key. The keys are part of the stored formats, so their text must not change.
"""

import copy
import enum
import math
import zlib
from typing import NamedTuple

import torch

from alfbuf.byte_specs import ByteSpec, CompressedSpec, block_of, is_ragged_or_text
from alfbuf.errors import StructureError
from alfbuf.specs import TensorSpec, as_shape, bytes_of, dtype_name
from alfbuf.store.index import CURSORS, EPISODE_MASK
from alfbuf.store.inputs import as_count, as_length
from alfbuf.store.record import Record

# The prefixes of the keys that a checkpoint holds: the leaves' columns, and everything else.
DATA = "data|"
STATE = "state|"

CURSORS_KEY = STATE + "cursors"  # See index.py.
JOURNAL_KEYS = ("journal|length", "journal|indices", "journal|values")  # See journal.py.
_GENERATOR_WORDS = 6  # See generator.py.

# See byte_ring.py.
BYTES_KEY = STATE + "bytes"
BYTE_STARTS_KEY = "bytes|starts"
BYTE_ENDS_KEY = "bytes|ends"
HANDLE = TensorSpec((2,), torch.int64)

# See metadata_slots.py.
METADATA_KEY = STATE + "metadata"
METADATA = TensorSpec((2, 2**15), torch.uint8)

# See growth.py.
CAPACITY_KEY = "growth|capacity"
CAPACITY_WORDS = 3
SEGMENT_BYTES = 4096  # An env's room for bytes grows in segments of this size.
_FIRST_BYTES = 2**16  # about what the rings of a growing buffer take at first
_INDEX_BYTES_PER_ROW = 32  # an estimate for that, of what a row takes beside its leaves

# Only a folder has these. See `Store.checksums`, `Store.is_clean` and `RuntimeState.changes`.
CHECKSUMS_KEY = "folder|checksums"
IS_CLEAN_KEY = "folder|untouched"
CHANGES_KEY = "folder|changes"


class Kind(enum.Enum):
    """How an array is indexed and saved. The last three kinds are rings, with a row for each env.

    Attributes:
        WHOLE: a plain array, which is saved as it is.
        CONSTANT: a plain array to which a load must bring the same value.
        BY_POSITION: ``[envs, max_length, ...]``, with a slot for each stored row.
        BY_EPISODE: ``[envs, max_length, ...]``, indexed by episode number instead of position.
        BY_ADDRESS: ``[envs, room]``, the ring of bytes.
    """

    WHOLE = enum.auto()
    CONSTANT = enum.auto()
    BY_POSITION = enum.auto()
    BY_EPISODE = enum.auto()
    BY_ADDRESS = enum.auto()


class Entry(NamedTuple):
    """The description of one array.

    Attributes:
        spec: the spec of one slot if the array is a ring, and else of the whole array.
        kind: how the array is indexed and saved.
        initial: the array's value in a new buffer. In a part's ring, it is each new row's value.
    """

    spec: TensorSpec
    kind: Kind = Kind.WHOLE
    initial: float = 0

    @property
    def row_bytes(self) -> int:
        """The size of one slot of a ring, or of the whole of any other array."""
        return bytes_of(self.spec)

    @property
    def is_ring(self) -> bool:
        return self.kind in (Kind.BY_POSITION, Kind.BY_EPISODE, Kind.BY_ADDRESS)


class Endings(NamedTuple):
    """How the rows of a buffer end its episodes.

    Attributes:
        terminated: the index of the leaf that holds this flag.
        truncated: the index of the leaf that holds this flag, or -1 if there is none.
        final_rows: whether a flagged row is followed by a final row.
        observation: the path of the field that a final observation fills. It is None if the caller
            may not give final observations.
        adds_final_rows: whether the buffer makes the final rows itself, from a final observation
            that the caller must give with each flagged row.
    """

    terminated: int
    truncated: int
    final_rows: bool
    observation: str | None
    adds_final_rows: bool

    @property
    def takes_final_rows(self) -> bool:
        """Whether the caller adds the final rows, each as the row after a flagged one."""
        return self.final_rows and not self.adds_final_rows


class GivenSizes(NamedTuple):
    """The arguments that give a schema its sizes. Each is None if that size grows.

    `max_bytes` is also None if the schema has no byte fields.
    """

    max_length: int | None
    max_bytes: int | None


def integers(*shape: int) -> TensorSpec:
    """Returns the spec of an int64 array."""
    return TensorSpec(shape, torch.int64)


def handle_spec_for(spec: TensorSpec) -> TensorSpec:
    """Returns the spec of what a byte field stores in its column, in place of each value.

    That is one handle. A video has one for its header, and one for each packet of a block.
    """
    block = block_of(spec)
    return integers(1 + block, *HANDLE.shape) if block else HANDLE


def reference_key(leaf: int) -> str:
    """Returns the key of a compressed leaf's reference value, which byte_ring.py describes."""
    return f"{STATE}reference_{leaf}"


class Schema:
    """Describes the arrays of a buffer: its cursors, its generator, its parts' state and its rows.

    Args:
        record: the fields of one row.
        envs: the number of envs.
        max_length: the slots of each env. With None, the rings grow and never overwrite a row.
        state: the parts' arrays, by name.
        endings: how rows end episodes, or None if the buffer knows no episodes.
        is_weighted: whether draws are weighted by the array "priorities".
        max_bytes: the room for the byte fields of all envs together. With None, the room grows, so
            no row is evicted for lack of it.

    Attributes:
        entries: every array that a checkpoint holds, by its key in a state_dict.
        data_keys: the key of each leaf of `record`.
        byte_leaves: the indices of the leaves that have no fixed size.
        stored: `record` as the columns hold it, with handles in place of each byte leaf.
        max_length: the slots that each env has now.
        longest: the most slots that an env can ever have.
        room: the bytes that each env has now for its byte leaves.
        max_bytes: `room` times `envs`.
        grows: whether `max_length` grows.
        room_grows: whether `room` grows.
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
        self.data_keys = [_data_key(path) for path in record.paths]
        self.entries = {
            CURSORS_KEY: Entry(integers(CURSORS, self.envs)),
            STATE + "generator": Entry(integers(_GENERATOR_WORDS)),
            METADATA_KEY: Entry(METADATA),
        }
        for name, entry in (state or {}).items():
            self.entries[STATE + name] = entry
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
            row_bytes = self.stored.row_bytes + _INDEX_BYTES_PER_ROW
            self.max_length = max(_FIRST_BYTES // (self.envs * row_bytes), 1)
        for key, spec in zip(self.data_keys, self.stored.specs, strict=True):
            self.entries[key] = Entry(spec, Kind.BY_POSITION)
            as_shape(self.shape(self.entries[key]), spec.dtype)  # It raises if that is too large.

    def _add_bytes(self, max_bytes: int | None) -> None:
        """Sets `room` and `stored`, and adds the entries that byte fields need."""
        byte_specs = {leaf: self.record.specs[leaf] for leaf in self.byte_leaves}
        if any(is_ragged_or_text(spec) and spec.shape for spec in byte_specs.values()):
            raise StructureError("data_spec has a text or ragged field with a transform's axes")
        self.room_grows = max_bytes is None
        self.room = SEGMENT_BYTES if max_bytes is None else self._room_per_env(max_bytes)

        stored_specs = list(self.record.specs)
        for leaf, spec in byte_specs.items():
            stored_specs[leaf] = handle_spec_for(spec)
        self.stored = Record(self.record.pack(stored_specs))

        # All handles look alike, so this constant is what refuses a load of other encodings.
        encodings = [_encoding_of(spec) for spec in byte_specs.values()]
        fingerprint = zlib.crc32(ascii(encodings).encode())
        self.entries[STATE + "kind_of_bytes"] = Entry(integers(), Kind.CONSTANT, fingerprint)
        self.entries[BYTES_KEY] = Entry(TensorSpec((), torch.uint8), Kind.BY_ADDRESS)
        for leaf, spec in byte_specs.items():
            if isinstance(spec, CompressedSpec) and not spec.is_image:
                size = bytes_of(spec) + 1  # The last byte says whether it is set.
                self.entries[reference_key(leaf)] = Entry(TensorSpec((size,), torch.uint8))

    def _room_per_env(self, max_bytes: int) -> int:
        return as_count("max_bytes", max_bytes, minimum=self.envs, maximum=2**60) // self.envs

    @property
    def longest_block(self) -> int:
        """The most rows that can share a packet of video, or 0 if no field is a video."""
        return max(block_of(spec) for spec in self.record.specs)

    def shape(self, entry: Entry) -> tuple[int, ...]:
        """Returns the shape of the whole array that `entry` describes."""
        if not entry.is_ring:
            return entry.spec.shape
        length = self.room if entry.kind is Kind.BY_ADDRESS else self.max_length
        return (self.envs, length, *entry.spec.shape)

    def nbytes(self, entry: Entry) -> int:
        return math.prod(self.shape(entry)) * entry.spec.dtype.itemsize

    @property
    def stays_on_host(self) -> bool:
        """Whether the buffer has a feature that only host memory offers: growth or byte fields."""
        return self.grows or bool(self.byte_leaves)

    def can_grow(self, entry: Entry) -> bool:
        """Whether the array that `entry` describes is a ring that grows."""
        if entry.kind is Kind.BY_ADDRESS:
            return self.room_grows
        return self.grows and entry.is_ring

    def sized(self, max_length: int, room: int) -> "Schema":
        """Returns a copy with these sizes. A size that cannot grow stays as it is."""
        other = copy.copy(self)
        if self.grows:
            other.max_length = max_length
        if self.room_grows:
            other.room = room
            other.max_bytes = self.envs * room
        return other

    def with_room(self, max_bytes: int) -> "Schema":
        """Returns a copy whose room for bytes is fixed at `max_bytes`, for all envs together."""
        other = copy.copy(self)
        other.room_grows = False
        other.room = self._room_per_env(max_bytes)
        other.max_bytes = self.envs * other.room
        return other

    @property
    def given_sizes(self) -> GivenSizes:
        """The arguments `max_length` and `max_bytes` that would make this schema."""
        has_fixed_room = self.byte_leaves and not self.room_grows
        return GivenSizes(
            max_length=None if self.grows else self.max_length,
            max_bytes=self.max_bytes if has_fixed_room else None,
        )

    def block_entries(self, has_data: bool = True, has_checksums: bool = False) -> dict[str, Entry]:
        """Returns the arrays in a running buffer's blocks of memory, in the order of their layout.

        Those are `entries`, and the journal and other bookkeeping that no checkpoint holds.

        Args:
            has_data: False leaves out the leaves' columns, for a store that has them as tensors.
            has_checksums: whether to include the rows' checksums, which a folder has.
        """
        length_key, indices_key, values_key = JOURNAL_KEYS
        word_per_cursor = Entry(integers(CURSORS * self.envs))
        entries = {
            length_key: Entry(integers(1)),
            indices_key: word_per_cursor,
            values_key: word_per_cursor,
        }
        if self.grows or self.room_grows:
            entries[CAPACITY_KEY] = Entry(integers(CAPACITY_WORDS))
        for key, entry in self.entries.items():
            if has_data or not key.startswith(DATA):
                entries[key] = entry
        if self.byte_leaves:
            entries[BYTE_STARTS_KEY] = Entry(integers(), Kind.BY_POSITION)
            entries[BYTE_ENDS_KEY] = Entry(integers(self.envs))
        if has_checksums:
            entries[CHECKSUMS_KEY] = Entry(TensorSpec((), torch.uint64), Kind.BY_POSITION)
        return entries


def _data_key(path: str) -> str:
    """Returns the key of a leaf's column. Dots become bars, as a module's names can have no dot."""
    return DATA + path.replace("%", "%25").replace("|", "%7C").replace(".", "|")


def _encoding_of(spec: TensorSpec) -> list[object]:
    """Returns all that decides what a field's bytes mean: its codec or type, shape and dtype."""
    codec = getattr(spec, "codec", type(spec).__name__)
    shape = getattr(spec, "item_shape", spec.shape)
    return [codec, list(shape), dtype_name(spec.dtype)]
