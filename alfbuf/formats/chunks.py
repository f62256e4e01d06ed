"""Going through large arrays as chunks of bytes, without a copy of the whole."""

import concurrent.futures
import math
import zlib
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from alfbuf.store.index import CHUNK_BYTES
from alfbuf.store.occupancy import slots_between
from alfbuf.store.store import Store
from alfbuf.system.memory import Array

# A smaller chunk is not worth handing to another thread.
_MIN_BYTES_FOR_THREAD = CHUNK_BYTES // 16


def as_bytes(array: Array) -> Array:
    """Returns the bytes of `array` as flat uint8. They are a view if the array is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def ring_chunks(
    store: Store, key: str, env: int, low: int, high: int
) -> Iterator[Array | torch.Tensor]:
    """Yields views of one env's ring that cover its items from `low` up to `high`, in order.

    Each view has a few megabytes at most, unless a single row is larger. The views are NumPy arrays
    if the ring is on the host, and tensors if it is on a device.
    """
    ring = store.arrays[key] if key in store.arrays else store.tensor_view(key)
    _, length, *row_shape = ring.shape
    row_bytes = max(math.prod(row_shape) * ring.dtype.itemsize, 1)
    chunk_rows = max(CHUNK_BYTES // row_bytes, 1)
    for slots in slots_between(low, high, length):
        for first in range(slots.start, slots.stop, chunk_rows):
            yield ring[env, first : min(first + chunk_rows, slots.stop)]


def crc32_of(chunks: Iterable[Array]) -> int:
    """Returns the CRC-32 of some flat uint8 arrays, one after another.

    Another thread works on each large chunk while the iterator reads or writes the next one.
    """
    checksum = 0
    pending = None
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for chunk in chunks:
            if pending:
                checksum = pending.result()
                pending = None
            if len(chunk) < _MIN_BYTES_FOR_THREAD:
                checksum = zlib.crc32(chunk.data, checksum)
            else:
                pending = pool.submit(zlib.crc32, chunk.data, checksum)
    return pending.result() if pending else checksum
