"""Queue: typed items between processes, first in, first out."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from alfbuf.buffers.eager import eager
from alfbuf.buffers.inputs import as_count, as_length, as_timeout
from alfbuf.buffers.ring_buffer import Device, PathLike, RingBuffer
from alfbuf.buffers.storage import SHUT, STOPPED
from alfbuf.errors import QueueClosedError, QueueEmptyError, QueueFullError
from alfbuf.kernels.protocol import DECLINED, END, KEEP, START, TIMED, WRITTEN, Array
from alfbuf.nest.structure import Nest

# Most calls need not wait for an item or for room, so each first tries once, with this patience.
_BRIEFLY = 0.001


@eager
class Queue(RingBuffer):
    """A bounded queue for many producers and consumers, used like `queue.Queue`.

    It is always shared, pickles nothing, and never overwrites an item. After `stop`, a call that
    would have to wait raises `QueueClosedError`. The options are `RingBuffer`'s.
    """

    _KIND = "Queue"

    def __init__(
        self,
        data_spec: Nest,
        capacity: int,
        *,
        seed: int | None = None,
        output_device: Device | None = None,
        path: PathLike | None = None,
        persistent: bool = True,
    ) -> None:
        super().__init__(
            *(data_spec, 1, as_length("capacity", capacity), "cpu", True, "Queue"),
            seed=seed,
            output_device=output_device,
            path=path,
            persistent=persistent,
        )

    def put(self, item: Nest, block: bool = True, timeout: float | None = None) -> None:
        """Adds one item.

        Raises:
            queue.Full: if there is no room in time, or the queue is closed.
        """
        self._put(item, 0, 0, timeout if block else 0)

    def put_nowait(self, item: Nest) -> None:
        """``put(item, block=False)``."""
        self.put(item, False)

    def put_batch(self, items: Nest, block: bool = True, timeout: float | None = None) -> None:
        """Adds items with leaves ``[n, ...]``: all of them together, or none."""
        self._put(items, 0, TIMED, timeout if block else 0)

    def get(self, block: bool = True, timeout: float | None = None) -> Nest:
        """Removes and returns the oldest item.

        Raises:
            queue.Empty: if none comes in time, or the queue is closed and drained.
        """
        ring, timeout = self._ring, as_timeout(timeout) if block else 0
        arrays = ring.monitor.call(self._take_one, _BRIEFLY) or ring.wait(self._take_one, timeout)
        if arrays is None:
            raise QueueEmptyError("no item came in time: the queue is empty, or frozen")
        return ring.record.pack(self._deliver(ring.blanks.as_tensors(arrays)))

    def get_nowait(self) -> Nest:
        """``get(block=False)``."""
        return self.get(False)

    def get_batch(self, n: int, block: bool = True, timeout: float | None = None) -> Nest:
        """Removes and returns the oldest `n` items, as ``[n, ...]``.

        Only a closed queue gives fewer: those that are left.
        """
        ring, n = self._ring, as_count("n", n)
        self._require_room(n)

        def attempt() -> list[torch.Tensor] | None:
            start, size = int(ring.start[0]), int(ring.sizes(0))
            if size < n and not (size and ring.signals[SHUT]):
                self._require_open(STOPPED, SHUT)
                return None
            leaves = self._read(ring.rows_at(0, np.arange(start, start + min(n, size))))
            ring.monitor.store(START, start + min(n, size))
            return leaves

        leaves = ring.wait(attempt, as_timeout(timeout) if block else 0)
        if leaves is None:
            raise QueueEmptyError(f"the queue has fewer than {n} items")
        return ring.record.pack(leaves)

    def qsize(self) -> int:
        """How many items it holds."""
        return self.total_size

    def empty(self) -> bool:
        """Whether it holds none."""
        return not self.has_data()

    def full(self) -> bool:
        """Whether it has no room."""
        return not self.has_space()

    def close(self) -> None:
        """Refuses new items, in every process. Readers can still drain it. A copy is open."""
        self._ring.signal(SHUT, 1)

    def __iter__(self) -> Iterator[Nest]:
        """Gets items until the queue is closed and drained."""
        while True:
            try:
                item = self.get()
            except QueueClosedError:
                return
            yield item

    def _write(
        self, batch: Nest, env_ids: Any, mode: int, blocking: bool, timeout: float | None
    ) -> bool:
        if not blocking:
            self._put(batch, env_ids, mode, 0)
        elif not super()._write(batch, env_ids, mode, blocking, timeout):
            self._require_open(SHUT)
            return False
        return True

    def _put(self, batch: Nest, env_ids: Any, mode: int, timeout: float | None) -> None:
        ring, timeout = self._ring, as_timeout(timeout)
        checked: list[Any] = []

        def attempt() -> bool | None:
            if ring.signals[SHUT]:
                self._require_open(SHUT)
            if not checked:
                status = ring.offer(batch, env_ids, mode | KEEP)
                if status == WRITTEN:
                    return True
                if status == DECLINED or mode & TIMED:
                    checked[:] = ring.check(batch, env_ids, mode)
                    self._require_room(checked[0][0].shape[1])
            if checked and ring.append(checked[0], checked[1], KEEP) == WRITTEN:
                return True
            self._require_open(STOPPED)
            return None

        if not (ring.monitor.call(attempt, _BRIEFLY) or ring.wait(attempt, timeout)):
            raise QueueFullError("no room came in time: the queue is too full, or frozen")

    def _take_one(self) -> list[Array] | None:
        ring = self._ring
        start = ring.cursors.item(START)
        if start == ring.cursors.item(END):
            self._require_open(STOPPED, SHUT)
            return None
        row = start % ring.max_length, ...
        arrays = [column[row].copy() for column in ring.columns]
        ring.monitor.store(START, start + 1)
        return arrays

    def _require_open(self, *signals: int) -> None:
        for signal in signals:
            if self._ring.signals[signal]:
                raise QueueClosedError(f"the queue is {'closed' if signal == SHUT else 'stopped'}")
