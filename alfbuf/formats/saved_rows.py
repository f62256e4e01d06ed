"""What a file gets of a store's arrays: the stored rows, with nothing of what was removed.

A dropped row keeps its position, so it is saved as a row of zeros whose values of bytes are empty.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from alfbuf.store import metadata_slots, packing
from alfbuf.store.byte_ring import are_relative
from alfbuf.store.erasing import find_dropped
from alfbuf.store.index import CHUNK_BYTES
from alfbuf.store.occupancy import slots_between
from alfbuf.store.schema import METADATA_KEY, reference_key
from alfbuf.store.store import Store
from alfbuf.store.tensors import as_array
from alfbuf.system.memory import Array


class SavedRows:
    """Hold the store still for as long as this is in use.

    Attributes:
        addresses: ``[2, envs]``, from and up to which the file holds each env's bytes.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._envs = np.flatnonzero(store.sizes()).tolist()
        self._dropped = find_dropped(store)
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
        edges = [int(store.oldest[env]), *self._dropped.get(env, ()), int(store.next[env])]
        for is_dropped, run in zip(itertools.cycle([False, True]), itertools.pairwise(edges)):
            for rows in map(as_array, slices(whole, env, *run)):
                yield np.zeros(rows.shape, rows.dtype) if is_dropped else np.ascontiguousarray(rows)

    def _handles(self, leaf: int, env: int) -> Iterator[Array]:
        for _, handles in packing.packed_handles(self._store, env):
            yield packing.handles_of(self._store, leaf, handles)


def slices(ring: Any, env: int, low: int, high: int) -> Iterator[Any]:
    """Slices of one env's ring that cover the numbers from `low` to `high`, in order."""
    _, length, *row_shape = ring.shape
    longest = max(CHUNK_BYTES // max(math.prod(row_shape) * ring.dtype.itemsize, 1), 1)
    for slots in slots_between(low, high, length):
        for first in range(slots.start, slots.stop, longest):
            yield ring[env, first : min(first + longest, slots.stop)]
