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
    """Zeroes the slots that are not in use. Host memory that is zero already stays untouched."""
    for region in occupancy.unused(key):
        if isinstance(ring, torch.Tensor) or ring[region].any():
            ring[region] = 0


def find_dropped(store: Store) -> dict[int, list[int]]:
    """Under the lock: for each env that stores dropped rows, the edges of their runs.

    Those are the first position of a run and the one after its last, and so on for each run.
    """
    edges = {}
    for env in np.flatnonzero(store.sizes()).tolist() if store.runtime.signals[HAS_DROPS] else ():
        chunks = Runs(store.oldest[[env]], store.next[[env]]).in_chunks(0)
        env_id = np.array(env, np.int64)
        is_dropped = np.concatenate([store.are_dropped(env_id, chunk) for _, chunk in chunks])
        if is_dropped.any():
            is_edge = np.diff(is_dropped, prepend=False, append=False)
            edges[env] = (store.oldest[env] + np.flatnonzero(is_edge)).tolist()
    return edges


def erase_idle_references(schema: Schema, copy: Contents) -> None:
    """A leaf's reference is its first value, which may be gone. It stays only if it is needed."""
    arrays = host_arrays(copy)
    for leaf in schema.byte_leaves:
        if reference_key(leaf) in arrays and not are_relative(arrays[schema.data_keys[leaf]]).any():
            arrays[reference_key(leaf)][...] = 0
