"""Queue: typed items between processes, first in, first out."""

from collections.abc import Iterator
from typing import Any

from alfbuf.buffers import writes
from alfbuf.buffers.eager import eager
from alfbuf.buffers.ring_buffer import Device, PathLike, RingBuffer
from alfbuf.engine.interface import BUSY, DONE, EMPTY, ENDED, FULL, NO_OVERWRITE, TIME_AXIS
from alfbuf.errors import QueueClosedError, QueueEmptyError, QueueFullError
from alfbuf.nest.structure import Nest
from alfbuf.store.inputs import as_count, as_length, as_timeout
from alfbuf.store.live import SHUT
from alfbuf.store.store import Store
from alfbuf.store.tensors import Blanks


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
        max_bytes: int | None = None,
    ) -> None:
        super().__init__(
            data_spec,
            num_environments=1,
            max_length=as_length("capacity", capacity),
            allow_multiprocess=True,
            name="Queue",
            seed=seed,
            output_device=output_device,
            path=path,
            persistent=persistent,
            max_bytes=max_bytes,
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
        self._put(items, 0, TIME_AXIS, timeout if block else 0)

    def get(self, block: bool = True, timeout: float | None = None) -> Nest:
        """Removes and returns the oldest item.

        Raises:
            queue.Empty: if none comes in time, or the queue is closed and drained.
        """
        return self._get((), 1, timeout if block else 0)

    def get_nowait(self) -> Nest:
        """``get(block=False)``."""
        return self.get(False)

    def get_batch(self, n: int, block: bool = True, timeout: float | None = None) -> Nest:
        """Removes and returns the oldest `n` items, as ``[n, ...]``.

        Only a closed queue gives fewer: those that are left.
        """
        n = as_count("n", n)
        writes.require_room(self.core_store, n)
        return self._get((n,), n, timeout if block else 0)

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
        with self.core_store.lock:
            self.core_store.lock.notify()
            self.core_store.live.signals[SHUT] = True

    def __iter__(self) -> Iterator[Nest]:
        """Gets items until the queue is closed and drained."""
        while True:
            try:
                item = self.get()
            except QueueClosedError:
                return
            yield item

    def _attach(self, store: Store) -> None:
        super()._attach(store)
        self._blanks = Blanks(store.record.specs)

    def _write(
        self, batch: Nest, env_ids: Any, mode: int, blocking: bool, timeout: float | None
    ) -> bool:
        if not blocking:
            writes.check_waiting(blocking, timeout)
            self._put(batch, env_ids, mode, 0)
        elif not super()._write(batch, env_ids, mode, blocking, timeout):
            self._require_open(is_stopped=False)
            return False
        return True

    def _put(self, batch: Nest, env_ids: Any, mode: int, timeout: float | None) -> None:
        engine, mode, timeout = self.core_engine, mode | NO_OVERWRITE, as_timeout(timeout)
        if engine.append(batch, env_ids, mode, None, None, None) == DONE:
            return
        attempt = writes.attempts(engine, writes.Write(batch, env_ids, mode), self._convert)
        status, is_stopped = engine.persist(attempt, timeout, (FULL,))
        if status != DONE:
            self._require_open(is_stopped)
            reason = engine.describe_obstacle() if status == BUSY else "the queue is too full"
            raise QueueFullError(f"no room came in time: {reason}")

    def _get(self, outer: tuple[int, ...], count: int, timeout: float | None) -> Nest:
        engine, store, timeout = self.core_engine, self.core_store, as_timeout(timeout)
        arrays, leaves = self._blanks.make(outer, self._pins)
        if engine.take(count, arrays) == DONE:
            return self._deliver(store.record, leaves)

        def attempt(_: bool) -> int:
            is_shut = store.live.signals[SHUT]  # read first, since no item can come after it
            status = engine.take(count, arrays)
            return ENDED if is_shut and status == EMPTY else status

        status, is_stopped = engine.persist(attempt, timeout, (EMPTY,))
        while status == ENDED and outer and (count := min(int(store.sizes(0)), outer[0])) > 0:
            arrays, leaves = self._blanks.make((count,), self._pins)
            status, is_stopped = engine.persist(attempt, timeout)
        if status != DONE:
            if status != BUSY:
                self._require_open(is_stopped)
            shortage = f"the queue has fewer than {count} items" if outer else "the queue is empty"
            reason = engine.describe_obstacle() if status == BUSY else shortage
            raise QueueEmptyError(f"no item came in time: {reason}")
        return self._deliver(store.record, leaves)

    def _require_open(self, is_stopped: bool) -> None:
        if (is_shut := self.core_store.live.signals[SHUT]) or is_stopped:
            raise QueueClosedError(f"the queue is {'closed' if is_shut else 'stopped'}")
