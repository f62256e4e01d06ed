"""What a file gets of a store's arrays: the stored rows, with nothing of what was removed.

A dropped row keeps its position, so it is saved as a row of zeros whose values of bytes are empty.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from alfbuf.store import metadata_slots, packing
from alfbuf.store.byte_ring import are_relative
from alfbuf.store.index import Runs
from alfbuf.store.live import HAS_DROPS
from alfbuf.store.schema import METADATA_KEY, reference_key
from alfbuf.store.store import Store
from alfbuf.store.tensors import as_array
from alfbuf.system.memory import Array

CHUNK_BYTES = 2**22


class SavedRows:
    """Hold the store still for as long as this is in use.

    Attributes:
        addresses: ``[2, envs]``, from and up to which the file holds each env's bytes.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._envs = np.flatnonzero(store.sizes()).tolist()
        self._stretches = {env: [*_kept_and_dropped(store, env)] for env in self._envs}
        self.addresses = np.zeros((2, store.envs), np.int64)
        for env in self._envs if store.bytes else ():
            self.addresses[1, env] = packing.packed_size(store, env)

    def data(self, leaf: int) -> Iterator[Array]:
        """A leaf's stored rows, env after env, in contiguous pieces."""
        is_handle = leaf in self._store.schema.byte_leaves
        for env in self._envs:
            yield from self._handles(leaf, env) if is_handle else self._values(leaf, env)

    def bytes(self) -> Iterator[Array]:
        """The values of no fixed size, env after env."""
        for env in self._envs:
            yield from packing.packed_bytes(self._store, env)

    def whole(self, key: str) -> Array:
        """An array that is no ring.

        A leaf's reference is its first value, which may be gone. So it is saved only if needed.
        """
        array = self._store.arrays[key]
        if key == METADATA_KEY:
            return np.frombuffer(metadata_slots.text_in(array), np.uint8)
        for leaf in self._store.schema.byte_leaves:
            if key == reference_key(leaf):
                is_needed = any(are_relative(handles).any() for handles in self.data(leaf))
                return array if is_needed else np.zeros_like(array)
        return array

    def _values(self, leaf: int, env: int) -> Iterator[Array]:
        store = self._store
        key = store.schema.data_keys[leaf]
        whole: Any = store.arrays[key] if key in store.arrays else store.alias(key)
        for first, stop, is_dropped in self._stretches[env]:
            for piece in slices(whole[env], first, stop):
                rows = piece if isinstance(piece, np.ndarray) else as_array(piece)
                yield np.zeros(rows.shape, rows.dtype) if is_dropped else np.ascontiguousarray(rows)

    def _handles(self, leaf: int, env: int) -> Iterator[Array]:
        for _, handles in packing.packed_handles(self._store, env):
            yield packing.handles_of(self._store, leaf, handles)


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
