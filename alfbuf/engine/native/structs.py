"""Python's mirrors of the C structs, and the code that packs them into memory.

Each class here has the name and the fields, in order, of a struct in store.h or in rows/, where
the fields are explained. tests/engine/test_structs.py has the compiler check that the two agree.
The named tuples `AnchorRule` and `Instruction` serve as mirrors too.
"""

import dataclasses
import functools
import typing
from collections.abc import Sequence
from typing import Annotated, TypeAlias, TypeVar

import numpy as np

from alfbuf.engine.plan import MOST_SHARES, AnchorRule
from alfbuf.system.memory import Array

# In C, this is the address of the array's first item, or NULL.
Pointer: TypeAlias = Array | None

MOST_LEVELS = 11

# The values of `LeafFormat.storage`.
FIXED, COMPRESSED, RAGGED, TEXT, VIDEO = range(5)

BFLOAT16_KIND = ord("x")  # NumPy has no letter for it.
NO_SETTING = -1

_Class = TypeVar("_Class", bound=type)


@typing.dataclass_transform(kw_only_default=True)
def _struct(cls: _Class) -> _Class:
    """Makes a dataclass with only an ``__init__``, since each other method slows the import."""
    dataclasses.dataclass(cls, kw_only=True, repr=False, eq=False)
    return cls


@_struct
class Column:
    base: Pointer = None
    env_stride: int = 0
    slot_stride: int = 0
    row_bytes: int = 0


@_struct
class UnrolledRange:
    first: int
    low: int
    count: int


@_struct
class Index:
    envs: int
    max_length: int
    cursors: Pointer
    tags: Column
    starts: Column
    final_rows: bool
    may_get_final_row: Pointer


@_struct
class LeafFormat:
    kind: int
    itemsize: int
    ndim: int
    shape: Pointer
    storage: int


@_struct
class ByteRing:
    memory: Pointer
    room: int
    segment_bytes: int
    grows: bool
    leaf_count: int
    leaves: Pointer
    references: Pointer
    stalls: Pointer
    starts: Column
    ends: Pointer
    reserved: Pointer
    unrolled: Pointer


@_struct
class Writers:
    own_id: Pointer
    last: Pointer
    left_open: Pointer


@_struct
class RateLimiter:
    ratio: float = 0
    tolerance: float = 0
    min_size: int = 0
    drawn: Pointer = None
    notes: Pointer = None


@_struct
class Levels:
    count: int
    starts: Annotated[list[int], MOST_LEVELS + 1]


@_struct
class Store:
    index: Index
    bytes: ByteRing
    capacity: Pointer
    grows: bool
    is_shared: bool

    leaf_count: int
    row_bytes: int
    columns: Pointer
    unrolled: Pointer
    formats: Pointer
    selector_ring_count: int
    initial_rows: Pointer
    checksums: Column
    salts: Pointer

    terminated_leaf: int
    truncated_leaf: int
    first_observation_leaf: int
    observation_leaf_count: int
    adds_final_rows: bool

    journal_length: Pointer
    journal_indices: Pointer
    journal_values: Pointer

    lock: Pointer
    signals: Pointer
    furthest_positions: Pointer
    edits: Pointer
    claims: Pointer
    reserved: Pointer
    leases: Pointer
    writers: Writers
    is_clean: Pointer
    rate_limiter: RateLimiter

    generator: Pointer
    priorities: Column
    largest_priority: Pointer
    levels: Levels
    cache_words: int
    weighted_caches: Pointer
    unweighted_caches: Pointer
    weights: Pointer
    weights_state: Pointer
    drop_log: Pointer
    cursors_snapshot: Pointer
    edits_snapshot: Pointer


@_struct
class Window:
    length: int
    burn_in: int
    pads: bool
    final_rows: bool


@_struct
class Relabelling:
    count: int = 0
    strategies: Pointer = None
    thresholds: Pointer = None


@_struct
class CountedLeaf:
    leaf: int
    kind: int
    itemsize: int
    is_compressed: bool
    first_number: int
    number_count: int


@_struct
class Moments:
    size: int
    leaf_count: int
    leaves: Pointer
    min_std: float
    is_range: bool
    current_copy: Pointer
    sums: Pointer
    counted_to: Pointer


@_struct
class PreparedPlan:
    window: Window
    rule: AnchorRule
    groups: int
    beta_setting: int
    shares: int
    share_steps_settings: Annotated[list[int], MOST_SHARES]
    share_ratio_settings: Annotated[list[int], MOST_SHARES]
    relabelling: Relabelling
    fraction_setting: int
    instruction_count: int
    row_bytes: int
    instructions: Pointer
    masses: Pointer
    first_undrawn: Pointer
    moments: Pointer
    clip: float


# Every number takes 8 bytes, so no struct has padding. Only addresses are unsigned.
ADDRESS = np.dtype(np.uint64)
_SCALAR_DTYPES: dict[object, np.dtype[np.generic]] = {
    int: np.dtype(np.int64),
    bool: np.dtype(np.int64),
    float: np.dtype(np.float64),
    Pointer: ADDRESS,
}


@functools.cache
def dtype_of(mirror: type) -> np.dtype[np.void]:
    """Returns the structured dtype that has the same layout as a mirror's C struct."""
    fields: list[tuple[str, np.dtype[np.generic]]] = []
    for name, hint in typing.get_type_hints(mirror, include_extras=True).items():
        if hint in _SCALAR_DTYPES:
            fields.append((name, _SCALAR_DTYPES[hint]))
        elif typing.get_origin(hint) is Annotated:
            _, length = typing.get_args(hint)
            fields.append((name, np.dtype((np.int64, (length,)))))
        else:
            fields.append((name, dtype_of(hint)))
    return np.dtype(fields)


class Packer:
    """Packs structs into arrays, and keeps alive every array that they point to.

    Whoever gives the C a packed struct must keep its packer for as long as the C may use it.
    """

    def __init__(self) -> None:
        self._kept_alive: list[Array] = []

    def pack(self, mirror: type, structs: Sequence[object]) -> Array:
        """Returns a C array of some structs, which are all instances of `mirror`."""
        dtype = dtype_of(mirror)
        return np.array([self._as_numbers(struct, dtype) for struct in structs], dtype)

    def pointers(self, arrays: Sequence[Pointer]) -> Array:
        """Returns a C array that has the address of each array, or NULL for None."""
        return np.array([self._address_of(array) for array in arrays], ADDRESS)

    def _address_of(self, array: object) -> int:
        if array is None:
            return 0
        assert isinstance(array, np.ndarray)
        self._kept_alive.append(array)
        return array.ctypes.data

    def _as_numbers(self, value: object, dtype: np.dtype[np.generic]) -> object:
        """Returns a field's value as NumPy takes it for `dtype`. A struct becomes a tuple."""
        if dtype.fields:
            return tuple(
                self._as_numbers(getattr(value, name), field_dtype)
                for name, (field_dtype, *_) in dtype.fields.items()
            )
        if dtype == ADDRESS:
            return self._address_of(value)
        if isinstance(value, list):  # A C array of a fixed length is filled up with zeros.
            return value + [0] * (dtype.shape[0] - len(value))
        return value
