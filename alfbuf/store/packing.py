"""The values of a store's byte fields as a checkpoint holds them: row after row, from address 0.

That leaves out the values that edits have replaced. The values of a dropped row become empty. The
caller of each function here must hold the store's lock.
"""

from collections.abc import Iterator

import numpy as np

from alfbuf.store.byte_ring import ADDRESS, ByteRing, Packer, lengths_of
from alfbuf.store.store import Store
from alfbuf.system.memory import Array


def kept_handles(store: Store, env: int) -> Iterator[tuple[Array, Array]]:
    """Yields the positions of an env's rows and their handles, one chunk at a time.

    The handles are a copy ``[rows, handles, 2]``, in which those of dropped rows are zero.
    """
    first = int(store.oldest[env])
    for positions, handles in _ring(store).handles_between(env, first, int(store.next[env])):
        handles[store.are_dropped(np.array(env, np.int64), positions)] = 0
        yield positions, handles


def packed_handles(store: Store, env: int) -> Iterator[tuple[Array, Array]]:
    """Yields the chunks of `kept_handles`, with addresses that point into `packed_bytes`."""
    packer = Packer(store.schema)
    for positions, handles in kept_handles(store, env):
        handles[..., ADDRESS] = packer.pack(handles).addresses
        yield positions, handles


def handles_of_leaf(store: Store, leaf: int, handles: Array) -> Array:
    """Picks one leaf's handles out of ``[rows, handles, 2]``, in the shape that its column has."""
    own = handles[:, _ring(store).leaf_of_handle == leaf]
    return np.ascontiguousarray(own).reshape(-1, *store.schema.stored.specs[leaf].shape)


def packed_size(store: Store, env: int) -> int:
    """Returns the total length of an env's `packed_bytes`."""
    packer = Packer(store.schema)
    for _, handles in kept_handles(store, env):
        packer.pack(handles)
    return packer.size


def packed_bytes(store: Store, env: int) -> Iterator[Array]:
    """Yields an env's values in their packed order, as flat arrays of bytes."""
    packer = Packer(store.schema)
    for _, handles in kept_handles(store, env):
        handles = handles[packer.pack(handles).is_new]
        for low, high in runs_of(handles[:, ADDRESS], lengths_of(handles)):
            for part in _ring(store).parts(env, low, high):
                yield part.reshape(-1)


def runs_of(addresses: Array, lengths: Array) -> Iterator[tuple[int, int]]:
    """Returns the ranges of addresses that some values take, each as ``(low, high)``.

    A value that begins where the one before it ends joins that one's range.
    """
    lows = addresses[lengths > 0]
    highs = lows + lengths[lengths > 0]
    begins_run = np.ones(len(lows), bool)
    begins_run[1:] = lows[1:] != highs[:-1]
    ends_run = np.roll(begins_run, -1)
    return zip(lows[begins_run].tolist(), highs[ends_run].tolist(), strict=True)


def _ring(store: Store) -> ByteRing:
    assert store.bytes
    return store.bytes
