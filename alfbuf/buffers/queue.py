"""Queue: typed items between processes, first in, first out."""

import collections
import contextlib
import os
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from alfbuf.buffers import writes
from alfbuf.buffers.eager import eager
from alfbuf.buffers.ring_buffer import Device, PathLike, RingBuffer
from alfbuf.engine.interface import (
    BUSY,
    DONE,
    EMPTY,
    ENDED,
    FULL,
    LOCK_WAIT_SECONDS,
    NO_OVERWRITE,
    REFUSED,
    TIME_AXIS,
)
from alfbuf.engine.outputs import OutputAllocator
from alfbuf.errors import (
    QueueClosedError,
    QueueEmptyError,
    QueueFullError,
    StateError,
    UnsupportedError,
)
from alfbuf.nest.structure import Nest
from alfbuf.store import stalls
from alfbuf.store.inputs import as_count, as_distinct_env_ids, as_length, as_timeout
from alfbuf.store.runtime import QUEUE_CLOSED
from alfbuf.store.selection import Fields
from alfbuf.store.store import Store
from alfbuf.system.memory import Array

_THE_ENV = np.zeros(1, np.int64)

# One item, as a leaf ``[1, ...]`` for each field.
Item = list[Array]


@eager
class Queue(RingBuffer):
    """A bounded queue for many producers and consumers, used like `queue.Queue`.

    It is always shared, pickles nothing, and never overwrites an item. After `stop`, a call that
    would have to wait raises `QueueClosedError`. The options are `RingBuffer`'s.
    """

    _KIND = "Queue"
    _REBUILT = ("_allocator", "_set_aside")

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
        if capacity is None:
            raise UnsupportedError(
                "a Queue needs a capacity, which holds its producers back. For a buffer that "
                "grows, use DataBuffer(data_spec, capacity=None)"
            )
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

        Only a closed queue gives fewer: those that are left. If a producer finds no room before
        there are `n`, the call takes them in parts. Should it then time out, those that it took
        stay with this object, whose next gets give them first.

        Raises:
            NoSpaceError: if `n` items do not fit a `max_bytes` that you gave.
        """
        n = as_count("n", n)
        writes.require_room(self.internals.store, n)
        return self._get((n,), n, timeout if block else 0)

    def dequeue(
        self,
        env_ids: Any = None,
        n: int = 1,
        blocking: bool = False,
        timeout: float | None = None,
        *,
        fields: Fields = None,
    ) -> Nest:
        """As in `RingBuffer`."""
        self._require_none_set_aside()
        return super().dequeue(env_ids, n, blocking, timeout, fields=fields)

    def remove_up_to(self, n: int, env_ids: Any = None) -> None:
        """As in `RingBuffer`."""
        removed: list[Item] = []
        if as_distinct_env_ids(env_ids, 1).size:
            self._take_set_aside(removed, as_count("n", n, 0))
        super().remove_up_to(n - len(removed), env_ids)

    def clear(self, env_ids: Any = None) -> None:
        """Removes every item."""
        self.remove_up_to(len(self._set_aside), env_ids)
        super().clear(env_ids)

    @property
    def total_size(self) -> int:
        """How many items it holds. The same as `len`."""
        return super().total_size + len(self._set_aside)

    def qsize(self) -> int:
        """How many items it holds."""
        return self.total_size

    def empty(self) -> bool:
        """Whether it holds none."""
        return not self.qsize()

    def full(self) -> bool:
        """Whether it has no room."""
        return not self.has_space()

    def close(self) -> None:
        """Refuses new items, in every process. Readers can still drain it. A copy is open."""
        self.internals.store.closed.set()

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
        self._allocator = OutputAllocator(store.record.specs)
        self._set_aside: collections.deque[Item] = collections.deque()
        _in_this_process.add(self)

    def _load(self, tensors: dict[str, torch.Tensor]) -> None:
        super()._load(tensors)
        self._set_aside.clear()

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
        engine = self.internals.engine
        mode = mode | NO_OVERWRITE
        timeout = as_timeout(timeout)
        status = engine.append(batch, env_ids, mode, None, None, None)
        if status == DONE:
            return
        write = writes.Write(batch, env_ids, mode)
        attempt = writes.attempts(engine, write, self._convert, is_refused=status == REFUSED)
        is_waiting_batch = bool(mode & TIME_AXIS) and timeout != 0

        def attempt_batch(is_stopped: bool) -> int:
            store = self.internals.store
            before = stalls.stamps(store, _THE_ENV)
            status = attempt(is_stopped)
            if status == FULL and store.sizes(0) < store.max_length:
                store.lock.call(
                    lambda: stalls.note(store, _THE_ENV, before), LOCK_WAIT_SECONDS, None
                )
            return status

        status, is_stopped = engine.retry(
            attempt_batch if is_waiting_batch else attempt, timeout, (FULL,)
        )
        if status != DONE:
            if is_waiting_batch:
                stalls.forget(self.internals.store, _THE_ENV)
            self._require_open(is_stopped)
            reason = engine.describe_obstacle() if status == BUSY else "the queue is too full"
            raise QueueFullError(f"no room came in time: {reason}")

    def _get(self, outer: tuple[int, ...], count: int, timeout: float | None) -> Nest:
        engine = self.internals.engine
        store = self.internals.store
        timeout = as_timeout(timeout)
        arrays, leaves = self._allocator.make(outer, self._pins)
        if not self._set_aside and engine.take(count, arrays) == DONE:
            return self._deliver(store.record, leaves)
        taken: list[Item] = []

        def attempt(_: bool) -> int:
            is_closed = store.runtime.signals[
                QUEUE_CLOSED
            ]  # read first, since no item can come after it
            self._take_set_aside(taken, count)
            if taken:
                status = self._take_into(taken, count - len(taken))
            else:
                status = engine.take(count, arrays)
            if status != EMPTY:
                return status
            if outer and (is_closed or store.runtime.arrays["stalls"][0]):
                status = store.lock.call(
                    lambda: self._take_part(taken, count), LOCK_WAIT_SECONDS, BUSY
                )
            if status == EMPTY and is_closed:
                return DONE if taken else ENDED
            return status

        try:
            status, is_stopped = engine.retry(attempt, timeout, (EMPTY,))
            if status != DONE:
                if status != BUSY:
                    self._require_open(is_stopped)
                shortage = f"has fewer than {count} items" if outer else "is empty"
                reason = engine.describe_obstacle() if status == BUSY else f"the queue {shortage}"
                raise QueueEmptyError(f"no item came in time: {reason}")
            if taken:
                arrays, leaves = self._allocator.make((len(taken),) if outer else (), self._pins)
                for array, parts in zip(arrays, zip(*taken, strict=True), strict=True):
                    array[...] = np.concatenate(parts).reshape(array.shape)
        except BaseException:
            self._set_aside.extendleft(reversed(taken))
            raise
        return self._deliver(store.record, leaves)

    def _change_fields(self, data_spec: Nest, fills: Mapping[str, Any]) -> None:
        self._require_none_set_aside()
        super()._change_fields(data_spec, fills)

    def _require_none_set_aside(self) -> None:
        if self._set_aside:
            raise StateError(
                f"a get_batch that timed out has taken the oldest {len(self._set_aside)} items: "
                "use get or get_batch, which give those first"
            )

    def _take_set_aside(self, taken: list[Item], count: int) -> None:
        with contextlib.suppress(IndexError):  # another thread may take the last one
            while self._set_aside and len(taken) < count:
                taken.append(self._set_aside.popleft())

    def _take_into(self, taken: list[Item], count: int) -> int:
        """Moves that many items from the ring to `taken`, or none."""
        if not count:
            return DONE
        arrays, _ = self._allocator.make((count,), False)
        status = self.internals.engine.take(count, arrays)
        if status == DONE:
            taken.extend([array[at : at + 1] for array in arrays] for at in range(count))
        return status

    def _take_part(self, taken: list[Item], count: int) -> int:
        """Under the lock: takes what the ring holds, if it will get no more before that."""
        store = self.internals.store
        there = min(int(store.sizes(0)), count - len(taken))
        if not store.runtime.signals[QUEUE_CLOSED]:
            if not stalls.are_stalled(store, _THE_ENV).any():
                return EMPTY
            if store.schema.given_sizes[1] and len(taken) + there < count:
                raise writes.too_few_bytes(store, count)
        status = self._take_into(taken, there)
        return EMPTY if status == DONE and len(taken) < count else status

    def _require_open(self, is_stopped: bool) -> None:
        if (is_closed := self.internals.store.runtime.signals[QUEUE_CLOSED]) or is_stopped:
            raise QueueClosedError(f"the queue is {'closed' if is_closed else 'stopped'}")


_in_this_process: weakref.WeakSet[Queue] = weakref.WeakSet()


def _leave_items_to_parent() -> None:
    for queue in _in_this_process:
        queue._set_aside.clear()  # noqa: SLF001


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_items_to_parent)
