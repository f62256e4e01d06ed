"""DataBuffer: one ring of items."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from alfbuf.buffers.eager import eager
from alfbuf.buffers.inputs import as_count, as_integers, as_length
from alfbuf.buffers.ring_buffer import Device, PathLike, RingBuffer
from alfbuf.errors import NotEnoughDataError, OutOfRangeError
from alfbuf.kernels.protocol import TIMED, Array
from alfbuf.nest.structure import Nest


@eager
class DataBuffer(RingBuffer):
    """The newest `capacity` items, with no env axis. The other arguments are `RingBuffer`'s."""

    _KIND = "DataBuffer"

    def __init__(
        self,
        data_spec: Nest,
        capacity: int,
        device: Device = "cpu",
        name: str = "DataBuffer",
        *,
        allow_multiprocess: bool = False,
        seed: int | None = None,
        output_device: Device | None = None,
        path: PathLike | None = None,
        persistent: bool = True,
    ) -> None:
        super().__init__(
            *(data_spec, 1, as_length("capacity", capacity), device, allow_multiprocess, name),
            seed=seed,
            output_device=output_device,
            path=path,
            persistent=persistent,
        )

    @property
    def current_size(self) -> int:
        """How many items are stored."""
        return self.total_size

    @property
    def current_pos(self) -> int:
        """The position of the next item, which is how many have ever been added."""
        with self._ring.monitor:
            return int(self._ring.end[0])

    def is_full(self) -> bool:
        """Whether the next item will overwrite one."""
        return not self.has_space()

    def add_batch(self, batch: Nest) -> None:
        """Adds items, with leaves ``[n, ...]``. Of more than `capacity` it keeps the last."""
        self._write(batch, 0, TIMED, False, None)

    def get_batch(self, batch_size: int) -> Nest:
        """Items drawn uniformly, with replacement, as ``[batch_size, ...]``."""
        ring, batch_size = self._ring, as_count("batch_size", batch_size)
        with ring.monitor:
            start, end = int(ring.start[0]), int(ring.end[0])
            if start == end:
                raise NotEnoughDataError("cannot draw from an empty buffer")
            positions = ring.generator().integers(start, end, batch_size)
            ring.advance()
            return self._items_at(positions)

    def get_batch_by_indices(self, indices: Any) -> Nest:
        """The items at `indices`, where 0 is the oldest, as ``[*indices.shape, ...]``."""
        wanted = as_integers("indices", indices)
        with self._ring.monitor:
            size = self.total_size
            outside = wanted[(wanted < 0) | (wanted >= size)]
            if outside.size:
                raise OutOfRangeError(f"index {outside[0]} is not one of the {size} stored items")
            return self._items_at(self._ring.start[0] + wanted)

    def get_all(self) -> Nest:
        """The stored items, oldest first, as ``[current_size, ...]``."""
        with self._ring.monitor:
            return self._items_at(np.arange(self._ring.start[0], self._ring.end[0]))

    def batches(self, batch_size: int, shuffle: bool = True) -> Iterator[Nest]:
        """One pass over the items that are stored now, each once. The last batch may be short.

        An item that is overwritten before its turn is left out.
        """
        ring, batch_size = self._ring, as_count("batch_size", batch_size)
        with ring.monitor:
            positions = np.arange(ring.start[0], ring.end[0])
            if shuffle:
                ring.generator().shuffle(positions)
                ring.advance()
        firsts = range(0, len(positions), batch_size)
        batches = (self._remaining(positions[first : first + batch_size]) for first in firsts)
        return (batch for batch in batches if batch is not None)

    def _remaining(self, positions: Array) -> Nest:
        ring = self._ring
        with ring.monitor:
            positions = positions[(ring.start[0] <= positions) & (positions < ring.end[0])]
            return self._items_at(positions) if len(positions) else None

    def _items_at(self, positions: Array) -> Nest:
        leaves: list[torch.Tensor] = self._read(self._ring.rows_at(0, positions))
        return self._ring.record.pack(leaves)
