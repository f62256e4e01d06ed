"""The values that a file gets from a store: the stored rows, with nothing of what was removed.

A dropped row has to keep its position. So it is saved as a row of zeros, with empty byte fields.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from alfbuf.formats.chunks import ring_chunks
from alfbuf.store import metadata_slots, packing
from alfbuf.store.byte_ring import are_relative
from alfbuf.store.erasing import find_dropped
from alfbuf.store.schema import METADATA_KEY, reference_key
from alfbuf.store.store import Store
from alfbuf.store.tensors import as_array
from alfbuf.system.memory import Array


class SavedRows:
    """Gives a store's arrays as a file holds them.

    The caller must be inside `Store.lock_when_no_write_is_open` for as long as it uses this.

    Attributes:
        addresses: ``[2, envs]``, the first address of each env's bytes in the file, and the one
            after its last. The values are packed with no gaps, so the first is always 0.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._envs_with_rows = np.flatnonzero(store.sizes()).tolist()
        self._dropped_edges = find_dropped(store)
        self.addresses = np.zeros((2, store.envs), np.int64)
        if store.bytes:
            for env in self._envs_with_rows:
                self.addresses[1, env] = packing.packed_size(store, env)

    def leaf_chunks(self, leaf: int) -> Iterator[Array]:
        """Yields a leaf's stored rows in chunks, env after env. A byte field gives its handles."""
        for env in self._envs_with_rows:
            if leaf in self._store.schema.byte_leaves:
                yield from self._handles(leaf, env)
            else:
                yield from self._values(leaf, env)

    def byte_chunks(self) -> Iterator[Array]:
        """Yields the values of all byte fields in chunks, env after env."""
        for env in self._envs_with_rows:
            yield from packing.packed_bytes(self._store, env)

    def whole_array(self, key: str) -> Array:
        """Returns an array that is not a ring.

        A leaf's reference is the first value that the leaf ever got, and that row may be gone. So a
        reference is saved as zeros unless some saved value was encoded against it.
        """
        array = self._store.arrays[key]
        if key == METADATA_KEY:
            return np.frombuffer(metadata_slots.text_in(array), np.uint8)
        for leaf in self._store.schema.byte_leaves:
            if key == reference_key(leaf):
                is_needed = any(are_relative(handles).any() for handles in self.leaf_chunks(leaf))
                return array if is_needed else np.zeros_like(array)
        return array

    def _values(self, leaf: int, env: int) -> Iterator[Array]:
        store = self._store
        key = store.schema.data_keys[leaf]
        # These edges divide the env's rows into runs that are kept and dropped in turn.
        edges = [int(store.oldest[env]), *self._dropped_edges.get(env, ()), int(store.next[env])]
        is_dropped = False
        for first, stop in itertools.pairwise(edges):
            for rows in map(as_array, ring_chunks(store, key, env, first, stop)):
                yield np.zeros(rows.shape, rows.dtype) if is_dropped else rows
            is_dropped = not is_dropped

    def _handles(self, leaf: int, env: int) -> Iterator[Array]:
        for _, handles in packing.packed_handles(self._store, env):
            yield packing.handles_of_leaf(self._store, leaf, handles)
