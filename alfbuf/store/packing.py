"""A store's values of no fixed size as a checkpoint holds them: row after row, from address 0.

So it has none that was replaced. Those of a dropped row are empty. Hold the lock throughout.
"""

from collections.abc import Iterator

import numpy as np

from alfbuf.store.byte_ring import ADDRESS, ByteRing, Packer, lengths_of
from alfbuf.store.store import Store
from alfbuf.system.memory import Array


def kept_handles(store: Store, env: int) -> Iterator[tuple[Array, Array]]:
    """The positions of an env's rows and their handles ``[rows, handles, 2]``, chunk by chunk."""
    first = int(store.oldest[env])
    for positions, handles in _ring(store).handles_between(env, first, int(store.next[env])):
        handles[store.are_dropped(np.array(env, np.int64), positions)] = 0
        yield positions, handles


def packed_handles(store: Store, env: int) -> Iterator[tuple[Array, Array]]:
    """As `kept_handles`, with the addresses of `packed_bytes`."""
    packer = Packer(store.schema)
    for positions, handles in kept_handles(store, env):
        handles[..., ADDRESS] = packer.pack(handles)[0]
        yield positions, handles


def handles_of(store: Store, leaf: int, handles: Array) -> Array:
    """One leaf's part of the handles ``[rows, handles, 2]``, as its column has them."""
    own = handles[:, _ring(store).leaf_of_handle == leaf]
    return np.ascontiguousarray(own).reshape(-1, *store.schema.stored.specs[leaf].shape)


def packed_size(store: Store, env: int) -> int:
    packer = Packer(store.schema)
    for _, handles in kept_handles(store, env):
        packer.pack(handles)
    return packer.size


def packed_bytes(store: Store, env: int) -> Iterator[Array]:
    """An env's values, in contiguous pieces."""
    packer = Packer(store.schema)
    for _, handles in kept_handles(store, env):
        handles = handles[packer.pack(handles)[1]]
        for low, high in runs_of(handles[:, ADDRESS], lengths_of(handles)):
            yield from (part.reshape(-1) for part in _ring(store).parts(env, low, high))


def runs_of(addresses: Array, lengths: Array) -> Iterator[tuple[int, int]]:
    """The addresses from and up to which some values lie, with those that follow on as one."""
    lows = addresses[lengths > 0]
    highs = lows + lengths[lengths > 0]
    is_first = np.append(True, lows[1:] != highs[:-1])[: len(lows)]
    return zip(lows[is_first].tolist(), highs[np.roll(is_first, -1)].tolist(), strict=True)


def _ring(store: Store) -> ByteRing:
    assert store.bytes
    return store.bytes
