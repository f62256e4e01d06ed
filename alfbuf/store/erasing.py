"""Erasing what was cleared, dequeued, overwritten or dropped, so that no checkpoint holds it."""

import numpy as np
import torch

from alfbuf.store.byte_ring import are_relative
from alfbuf.store.index import Runs
from alfbuf.store.occupancy import Contents, Occupancy, host_arrays
from alfbuf.store.runtime import HAS_DROPS
from alfbuf.store.schema import Schema, reference_key
from alfbuf.store.store import Store
from alfbuf.system.memory import Array


def erase_unused(ring: Array | torch.Tensor, occupancy: Occupancy, key: str) -> None:
    """Zeroes the slots of the ring `key` that are not in use.

    Host memory that is already zero is not written to, since that would make it take real pages.
    """
    for region in occupancy.unused(key):
        if isinstance(ring, torch.Tensor) or ring[region].any():
            ring[region] = 0


def find_dropped(store: Store) -> dict[int, list[int]]:
    """Returns the runs of dropped rows of each env that stores any. Hold the lock.

    An env's list is ``[first, stop, first, stop, ...]``: for each run, its first position and the
    position after its last.
    """
    if not store.runtime.signals[HAS_DROPS]:
        return {}
    edges = {}
    for env in np.flatnonzero(store.sizes()).tolist():
        chunks = Runs(store.oldest[[env]], store.next[[env]]).in_chunks(0)
        env_id = np.array(env, np.int64)
        masks = [store.are_dropped(env_id, positions) for _, positions in chunks]
        is_dropped = np.concatenate(masks)
        if is_dropped.any():
            is_edge = np.diff(is_dropped, prepend=False, append=False)
            edges[env] = (store.oldest[env] + np.flatnonzero(is_edge)).tolist()
    return edges


def erase_idle_references(schema: Schema, copy: Contents) -> None:
    """Zeroes each leaf's reference in a copy of a store, if no value is relative to it.

    A reference is the leaf's first value, whose row may have been removed since.
    """
    arrays = host_arrays(copy)
    for leaf in schema.byte_leaves:
        reference = arrays.get(reference_key(leaf))
        if reference is not None and not are_relative(arrays[schema.data_keys[leaf]]).any():
            reference[...] = 0
