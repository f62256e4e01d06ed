"""A store that reads its rows in place, from the files that hold them.

It keeps its own copy of all its other arrays, such as the cursors and the generator.
"""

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

_NOWHERE = Place(0, block=-1)  # the place of an array that lies in none of the store's own blocks
STARTS_KEY = STATE + "episode_starts"
TAGS_KEY = STATE + "episode_tags"


def keys_of_rows(schema: Schema) -> list[str]:
    """Returns the keys of the arrays that are always read in place: the columns and the bytes."""
    keys = list(schema.data_keys)
    if schema.byte_leaves:
        keys.append(BYTES_KEY)
    return keys


class Rows(abc.ABC):
    """The rows of a file or a folder, as they were when it was opened.

    A pickle of this holds no rows. Whoever loads the pickle maps the same files again.

    Attributes:
        arrays: the arrays of `keys_of_rows`, and in a folder also the episode tags. Each is a NumPy
            ring or an `Unrolled`.
        source: the name of the file or the folder.
    """

    arrays: dict[str, Any]
    source: str
    _has_changed = False

    @abc.abstractmethod
    def differ(self) -> bool:
        """Whether any row may have changed since opening. It turns true before a row changes."""

    def verify(self) -> None:
        """Raises a `FormatError` if the rows fail a checksum that opening skipped to save time."""
        return

    def require_unchanged(self) -> None:
        """Raises a `StateError` if the rows may have changed, now or at any earlier call.

        Call it before a read, and again before anybody sees what was read.
        """
        if self._has_changed or self.differ():
            self._has_changed = True
            raise changed(self.source)


def changed(source: object) -> StateError:
    """Returns the error for rows of the file or folder `source` that changed after opening."""
    return StateError(
        f"rows of {source} were overwritten, removed, edited or moved after it was opened with "
        "read_only=True, so they can no longer be read: open it again"
    )


@dataclasses.dataclass
class _AllocationWithRows(Allocation):
    """An allocation that takes the arrays in `rows` from there, and not from its blocks."""

    rows: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def array(self, schema: Schema, key: str, entry: Entry) -> Array:
        return self.rows[key] if key in self.rows else super().array(schema, key, entry)


class ReadOnlyStore(Store):
    """A store whose rings never grow, and whose columns and bytes must not be written to.

    Args:
        own_allocation: the memory of all arrays but those in `rows`.
        rows: the arrays that are read in place.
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
    def from_state(
        cls, schema: Schema, rows: Rows, state: Mapping[str, Any], is_shared: bool = False
    ) -> Self:
        """Makes a store over `rows`, with its own copy of the other arrays.

        Args:
            state: those other arrays by their keys, each a NumPy array or an `Unrolled`. The
                cursors must be there, and valid. Any other array that is missing starts afresh.
            is_shared: whether the copy goes into shared memory.

        Raises:
            FormatError: if an episode starts after its env's last row.
        """
        left_out = {*rows.arrays, CAPACITY_KEY}
        own = {key: entry for key, entry in schema.block_entries().items() if key not in left_out}
        fixed = copy.copy(schema)
        fixed.grows = False  # The rings then share one block, with each env's slots side by side.
        store = cls(schema, new_allocation(fixed, own, is_shared), rows)
        store.initialize(seed=0)
        occupancy = Occupancy(schema, {CURSORS_KEY: state[CURSORS_KEY]})
        for key in own.keys() & schema.entries.keys():
            entry = own[key]
            if entry.is_ring:
                for region in occupancy.used(key):
                    values = state[key][region] if key in state else entry.initial
                    store.arrays[key][region] = values
            elif key in state:
                store.arrays[key][...] = state[key]
        if store.bytes:
            store.bytes.ends[:] = STALE
        if schema.endings:
            _check_episode_starts(store, occupancy)
        return store

    @property
    def index(self) -> EpisodeIndex:
        self.rows.require_unchanged()
        return super().index

    @property
    def own_state(self) -> dict[str, Array]:
        """The arrays of `state` that are the store's own copies, and not read in place."""
        in_place = self.rows.arrays
        return {name: array for name, array in self.state.items() if STATE + name not in in_place}

    def copy_of_state(self) -> dict[str, Array]:
        """Returns copies of the store's own arrays by their keys. Hold the lock."""
        keys = self.schema.entries.keys() - self.rows.arrays.keys()
        return {key: np.array(self.arrays[key]) for key in keys}

    @contextlib.contextmanager
    def copying_all_rows(self) -> Iterator[None]:
        """Verifies the rows before they are copied, and raises if they change during the copy.

        The copy gets new checksums, so any damage that passed into it would never be found.
        """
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
        """Returns no tensors, because nothing could keep a user from writing to one."""
        return {}


def _check_episode_starts(store: ReadOnlyStore, occupancy: Occupancy) -> None:
    """Checks that the starts are in range, and sets `HAS_DROPS` if any episode is dropped.

    With the starts in range, no damaged tag can make an episode longer than its env's rows. This
    reads only the slots in use, where `Store.refresh_has_drops` would touch every page.
    """
    for envs, slots in occupancy.used(STARTS_KEY):
        starts = store.arrays[STARTS_KEY][envs, slots]
        if ((starts & START_MASK) > store.next[envs, None]).any():
            store.rows.require_unchanged()
            raise FormatError(f"the episode index of {store.rows.source} makes no sense")
        if starts.max() >= DROPPED:
            store.runtime.signals[HAS_DROPS] = True
