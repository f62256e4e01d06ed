"""What a file gets of a store's arrays: the stored rows, with nothing of what was removed.

A dropped row keeps its position, so it is saved as a row of zeros whose values of bytes are empty.
The bytes of the rows after it move up, since each row's must follow those of the row before.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from alfbuf.store import metadata_slots
from alfbuf.store.byte_ring import ADDRESS, WORD, are_relative
from alfbuf.store.index import Runs
from alfbuf.store.live import HAS_DROPS
from alfbuf.store.schema import BYTES_KEY, METADATA_KEY, reference_key
from alfbuf.store.store import Store
from alfbuf.store.tensors import as_array
from alfbuf.system.memory import Array

CHUNK_BYTES = 2**22


class Stretch(NamedTuple):
    """Adjacent rows of one env, from the position `first` up to `stop`.

    Attributes:
        low: the address of their first byte in the store.
        high: the address after their last.
        saved_low: the address of their first byte in the file.
    """

    env: int
    first: int
    stop: int
    is_dropped: bool
    low: int
    high: int
    saved_low: int


class SavedRows:
    """Hold the store still for as long as this is in use.

    Attributes:
        addresses: ``[2, envs]``, from and up to which the file holds each env's bytes.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._stretches: list[Stretch] = []
        self.addresses = np.zeros((2, store.envs), np.int64)
        if store.bytes:
            self.addresses[:] = store.bytes.extent(np.arange(store.envs, dtype=np.int64))[0]
        for env in np.flatnonzero(store.sizes()).tolist():
            self._add_stretches(env)

    def data(self, leaf: int) -> Iterator[Array]:
        """A leaf's stored rows, env after env, in contiguous pieces."""
        store = self._store
        key = store.schema.data_keys[leaf]
        whole: Any = store.arrays[key] if key in store.arrays else store.alias(key)
        for stretch in self._stretches:
            for piece in slices(whole[stretch.env], stretch.first, stretch.stop):
                rows = piece if isinstance(piece, np.ndarray) else as_array(piece)
                if leaf in store.schema.byte_leaves:
                    yield _saved_handles(rows, stretch)
                elif stretch.is_dropped:
                    yield np.zeros(rows.shape, rows.dtype)
                else:
                    yield np.ascontiguousarray(rows)

    def bytes(self) -> Iterator[Array]:
        """The values of no fixed size, env after env."""
        for stretch in self._stretches:
            if not stretch.is_dropped:
                ring = self._store.arrays[BYTES_KEY][stretch.env]
                yield from slices(ring, stretch.low, stretch.high)

    def whole(self, key: str) -> Array:
        """An array that is no ring.

        A leaf's reference is its first value, which may be gone. So it is saved only if needed.
        """
        array = self._store.arrays[key]
        if key == METADATA_KEY:
            return metadata_slots.tidied(array)
        for leaf in self._store.schema.byte_leaves:
            if key == reference_key(leaf):
                is_needed = any(are_relative(handles).any() for handles in self.data(leaf))
                return array if is_needed else np.zeros_like(array)
        return array

    def _add_stretches(self, env: int) -> None:
        ring = self._store.bytes
        for first, stop, is_dropped in _kept_and_dropped(self._store, env):
            low = int(ring.start_of(env, first)) if ring else 0
            high = int(ring.end_of(env, stop - 1)) if ring else 0
            saved_low = int(self.addresses[1, env])
            self._stretches.append(Stretch(env, first, stop, is_dropped, low, high, saved_low))
            if not is_dropped:
                self.addresses[1, env] += high - low


def slices(rows: Any, low: int, high: int) -> Iterator[Any]:
    """Slices of one env's ring `rows` that cover the numbers from `low` to `high`, in order."""
    longest = max(CHUNK_BYTES // max(rows[:1].nbytes, 1), 1)
    while low < high:
        slot = low % len(rows)
        length = min(high - low, len(rows) - slot, longest)
        yield rows[slot : slot + length]
        low += length


def _kept_and_dropped(store: Store, env: int) -> Iterator[tuple[int, int, bool]]:
    """Cuts an env's rows where drops begin and end: each part's first position, stop and state."""
    oldest = int(store.oldest[env])
    end = int(store.next[env])
    if not store.live.signals[HAS_DROPS]:
        yield oldest, end, False
        return
    for _, positions in Runs(np.array([oldest], np.int64), np.array([end], np.int64)).in_chunks(0):
        is_dropped = store.are_dropped(np.full(len(positions), env, np.int64), positions)
        cuts = [0, *(np.flatnonzero(np.diff(is_dropped)) + 1).tolist(), len(positions)]
        for first, stop in itertools.pairwise(cuts):
            yield int(positions[first]), int(positions[stop - 1]) + 1, bool(is_dropped[first])


def _saved_handles(handles: Array, stretch: Stretch) -> Array:
    handles = handles.copy()
    if stretch.is_dropped:
        handles[:, ADDRESS] = stretch.saved_low
        handles[:, WORD] = 0
    else:
        handles[:, ADDRESS] += stretch.saved_low - stretch.low
    return handles
