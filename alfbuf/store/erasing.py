"""Erasing what was cleared, dequeued, overwritten or dropped, so that no checkpoint holds it."""

import numpy as np
import torch

from alfbuf.store.byte_ring import are_relative
from alfbuf.store.live import HAS_DROPS
from alfbuf.store.occupancy import Contents, Occupancy, host_arrays
from alfbuf.store.schema import Schema, reference_key
from alfbuf.store.store import Store
from alfbuf.system.memory import Array


def erase_unused(ring: Array | torch.Tensor, occupancy: Occupancy, key: str) -> None:
    """Zeroes the slots that are not in use. Host memory that is zero already stays untouched."""
    for region in occupancy.unused(key):
        if isinstance(ring, torch.Tensor) or ring[region].any():
            ring[region] = 0


def find_dropped(store: Store) -> dict[int, list[range]]:
    """Under the lock: for each env that stores dropped rows, the runs of their positions."""
    runs = {}
    for env in range(store.envs if store.live.signals[HAS_DROPS] else 0):
        positions = np.arange(store.oldest[env], store.next[env], dtype=np.int64)
        is_dropped = store.are_dropped(np.array(env, np.int64), positions)
        edges = store.oldest[env] + np.flatnonzero(np.diff(is_dropped, prepend=False, append=False))
        if len(edges):
            runs[env] = [range(*pair) for pair in edges.reshape(-1, 2).tolist()]
    return runs


def erase_idle_references(schema: Schema, copy: Contents) -> None:
    """A leaf's reference is its first value, which may be gone. It stays only if it is needed."""
    arrays = host_arrays(copy)
    for leaf in schema.byte_leaves:
        if reference_key(leaf) in arrays and not are_relative(arrays[schema.data_keys[leaf]]).any():
            arrays[reference_key(leaf)][...] = 0
