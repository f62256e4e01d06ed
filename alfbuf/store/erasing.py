"""Erasing what was cleared, dequeued, overwritten or dropped, so that no checkpoint holds it."""

import numpy as np
import torch

from alfbuf.store.byte_ring import ADDRESS, WORD, are_relative, lengths_of
from alfbuf.store.live import HAS_DROPS
from alfbuf.store.occupancy import Contents, Occupancy, host_arrays, slots_between
from alfbuf.store.schema import BYTES_KEY, Schema, reference_key
from alfbuf.store.store import Store
from alfbuf.system.memory import Array


def erase_unused(ring: Array | torch.Tensor, occupancy: Occupancy, key: str) -> None:
    """Zeroes the slots that are not in use. Host memory that is zero already stays untouched."""
    for region in occupancy.unused(key):
        if isinstance(ring, torch.Tensor) or ring[region].any():
            ring[region] = 0


def find_dropped(store: Store) -> dict[int, Array]:
    """Under the lock: for each env that stores dropped rows, a mask over its rows, oldest first."""
    masks = {}
    for env in range(store.envs if store.live.signals[HAS_DROPS] else 0):
        positions = np.arange(store.oldest[env], store.next[env], dtype=np.int64)
        is_dropped = store.are_dropped(np.array(env, np.int64), positions)
        if is_dropped.any():
            masks[env] = is_dropped
    return masks


def erase_dropped(schema: Schema, copy: Contents, env: int, oldest: int, is_dropped: Array) -> None:
    """Zeroes an env's dropped rows in a copy of a store. Their values of bytes become empty."""
    handle_keys = [schema.data_keys[leaf] for leaf in schema.byte_leaves]
    for first, stop in _runs_of(is_dropped):
        for slots in slots_between(oldest + first, oldest + stop, schema.max_length):
            for key in set(schema.data_keys).difference(handle_keys):
                copy[key][env, slots] = 0
    if handle_keys:
        arrays = host_arrays(copy)
        stored = (oldest + np.arange(len(is_dropped), dtype=np.int64)) % schema.max_length
        handles = np.stack([arrays[key][env, stored] for key in handle_keys], axis=1)
        _close_gaps(arrays[BYTES_KEY][env], handles, is_dropped)
        for index, key in enumerate(handle_keys):
            arrays[key][env, stored] = handles[:, index]


def erase_idle_references(schema: Schema, copy: Contents) -> None:
    """A leaf's reference is its first value, which may be gone. It stays only if it is needed."""
    arrays = host_arrays(copy)
    for leaf in schema.byte_leaves:
        if reference_key(leaf) in arrays and not are_relative(arrays[schema.data_keys[leaf]]).any():
            arrays[reference_key(leaf)][...] = 0


def _close_gaps(ring: Array, handles: Array, is_dropped: Array) -> None:
    """Moves the kept rows' bytes over the dropped ones', since a row must follow the one before.

    Args:
        ring: one env's bytes.
        handles: ``[rows, leaves, 2]``, oldest first. They are changed to match.
    """
    low = int(handles[0, 0, ADDRESS])
    old_bounds = low + np.append(0, lengths_of(handles).sum(axis=1).cumsum())
    handles[is_dropped, :, WORD] = 0
    lengths = lengths_of(handles)
    handles[..., ADDRESS] = low + lengths.cumsum().reshape(lengths.shape) - lengths

    address = low
    for first, stop in _runs_of(~is_dropped):
        for source in slots_between(old_bounds[first], old_bounds[stop], len(ring)):
            values = ring[source].copy()
            for target in slots_between(address, address + len(values), len(ring)):
                ring[target], values = np.split(values, [target.stop - target.start])
            address += source.stop - source.start
    for freed in slots_between(address, old_bounds[-1], len(ring)):
        ring[freed] = 0


def _runs_of(mask: Array) -> list[list[int]]:
    """Where each run of true values begins and stops."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    runs: list[list[int]] = edges.reshape(-1, 2).tolist()
    return runs
