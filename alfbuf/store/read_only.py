"""A store whose rows stay in the files that hold them. All its other arrays are its own."""

import abc
import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch

from alfbuf.errors import FormatError, StateError
from alfbuf.store.byte_ring import STALE
from alfbuf.store.index import DROPPED, START_MASK, EpisodeIndex
from alfbuf.store.layout import Allocation, Place
from alfbuf.store.occupancy import Occupancy
from alfbuf.store.runtime import HAS_DROPS
from alfbuf.store.schema import BYTES_KEY, CAPACITY_KEY, CURSORS_KEY, STATE, Entry, Schema
from alfbuf.store.store import Store, new_allocation
from alfbuf.system.memory import Array

_NOWHERE = Place(0, block=-1)
STARTS_KEY = STATE + "episode_starts"
TAGS_KEY = STATE + "episode_tags"


def keys_of_rows(schema: Schema) -> list[str]:
    """The arrays that are always read in place."""
    return [*schema.data_keys, BYTES_KEY] if schema.byte_leaves else [*schema.data_keys]


class Rows(abc.ABC):
    """The rows of a file or a folder, as they were when it was opened.

    A pickle holds no rows: whoever takes it maps the same files again.

    Attributes:
        arrays: those of `keys_of_rows`, and a folder's tags. Each is a ring, or an `Unrolled`.
        source: the name of the file or the folder.
    """

    arrays: dict[str, Any]
    source: str
    _has_changed = False

    @abc.abstractmethod
    def differ(self) -> bool:
        """Whether any of them may have changed. It turns true before one does."""

    def verify(self) -> None:
        """Raises a `FormatError` if they fail a checksum that opening had no time for."""
        return

    def require_unchanged(self) -> None:
        """Call it before a read, and again before anybody sees what was read."""
        if self._has_changed or self.differ():
            self._has_changed = True
            raise changed(self.source)


def changed(source: object) -> StateError:
    return StateError(
        f"rows of {source} were overwritten, removed, edited or moved after it was opened with "
        "read_only=True, so they can no longer be read: open it again"
    )


@dataclasses.dataclass
class _AllocationWithRows(Allocation):
    rows: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def array(self, schema: Schema, key: str, entry: Entry) -> Array:
        return self.rows[key] if key in self.rows else super().array(schema, key, entry)


class ReadOnlyStore(Store):
    """Its rings never grow, and its `columns` and its bytes must not be written to.

    Args:
        own_allocation: the memory of all arrays but the rows.
    """

    def __init__(self, schema: Schema, own_allocation: Allocation, rows: Rows) -> None:
        places = own_allocation.places | dict.fromkeys(rows.arrays, _NOWHERE)
        allocation = _AllocationWithRows(
            own_allocation.blocks,
            places,
            own_allocation.runtime,
            own_allocation.runtime_offset,
            rows=rows.arrays,
        )
        super().__init__(schema, torch.device("cpu"), allocation)
        self.own_allocation = own_allocation
        self.rows = rows
        self.runtime.is_read_only = True
        self._is_verified = False

    @classmethod
    def holding(
        cls, schema: Schema, rows: Rows, state: Mapping[str, Any], is_shared: bool = False
    ) -> Self:
        """One with a copy of `state`, whose cursors are sound. What that lacks starts afresh."""
        left_out = {*rows.arrays, CAPACITY_KEY}
        own = {key: entry for key, entry in schema.block_entries().items() if key not in left_out}
        fixed = copy.copy(schema)
        fixed.grows = False  # so that the rings share one block, each env's slots side by side
        store = cls(schema, new_allocation(fixed, own, is_shared), rows)
        store.initialize(seed=0)
        occupancy = Occupancy(schema, {CURSORS_KEY: state[CURSORS_KEY]})
        for key in own.keys() & schema.entries.keys():
            entry = own[key]
            if entry.is_ring:
                for region in occupancy.used(key):
                    store.arrays[key][region] = (
                        state[key][region] if key in state else entry.initial
                    )
            elif key in state:
                store.arrays[key][...] = state[key]
        if store.bytes:
            store.bytes.ends[:] = STALE
        for envs, slots in occupancy.used(STARTS_KEY) if schema.endings else ():
            starts = store.arrays[STARTS_KEY][envs, slots]
            # With these in range, no damaged tag can make an episode longer than its env.
            if (starts & START_MASK > store.next[envs, None]).any():
                rows.require_unchanged()
                raise FormatError(f"the episode index of {rows.source} makes no sense")
            if starts.max() >= DROPPED:  # as `look_for_drops`, which would take every page
                store.runtime.signals[HAS_DROPS] = True
        return store

    @property
    def index(self) -> EpisodeIndex:
        self.rows.require_unchanged()
        return super().index

    @property
    def own_state(self) -> dict[str, Array]:
        """`state`, without the arrays that are read in place."""
        return {k: array for k, array in self.state.items() if STATE + k not in self.rows.arrays}

    def copy_of_state(self) -> dict[str, Array]:
        """Under the lock: what `holding` takes."""
        keys = self.schema.entries.keys() - self.rows.arrays.keys()
        return {key: np.array(self.arrays[key]) for key in keys}

    @contextlib.contextmanager
    def copying_out(self) -> Iterator[None]:
        """The copy gets checksums of its own, so no damage may pass into it."""
        self.rows.require_unchanged()
        try:
            if not self._is_verified:
                self.rows.verify()
                if self.bytes:
                    self.bytes.check()
                self._is_verified = True
            yield
        finally:
            self.rows.require_unchanged()

    def registered_tensors(self) -> dict[str, torch.Tensor]:
        """There are none, since a tensor cannot be kept from being written to."""
        return {}
