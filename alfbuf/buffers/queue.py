"""Queue: typed items between processes, first in, first out."""

from collections.abc import Iterator, Mapping

import torch

from alfbuf.buffers import writes
from alfbuf.buffers.eager import eager
from alfbuf.buffers.partial_takes import QUEUE_ENV_IDS, Item, SetAside, Take
from alfbuf.buffers.ring_buffer import RingBuffer
from alfbuf.engine.interface import (
    BUSY,
    DONE,
    EMPTY,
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
from alfbuf.typing import Device, Integers, PathLike

_THE_ENV = 0


@eager
class Queue(RingBuffer):
    """A bounded queue for many producers and consumers, which is used like `queue.Queue`.

    It is always shared, pickles nothing, and never overwrites an item. After `stop`, a call that
    would have to wait raises a `QueueClosedError`. It is a `RingBuffer` with one env, and `seed`,
    `output_device`, `path`, `persistent` and `max_bytes` are as in that class.

    Args:
        data_spec: a nest of `TensorSpec` for one item.
        capacity: how many items it holds before producers have to wait.
    """

    _SAVED_CLASS = "Queue"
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

        Args:
            item: a nest that fits the spec, with no batch axis.
            block: whether to wait for room.
            timeout: the most seconds to wait. By default there is no limit.

        Raises:
            queue.Full: if there is no room in time, or the queue is closed.
        """
        self._put(item, _THE_ENV, 0, timeout if block else 0)

    def put_nowait(self, item: Nest) -> None:
        """Adds `item` if there is room now, as ``put(item, block=False)`` does."""
        self.put(item, False)

    def put_batch(self, items: Nest, block: bool = True, timeout: float | None = None) -> None:
        """Adds `items`, whose leaves are ``[n, ...]``: either all of them together, or none.

        `block`, `timeout` and the errors are as in `put`.
        """
        self._put(items, _THE_ENV, TIME_AXIS, timeout if block else 0)

    def get(self, block: bool = True, timeout: float | None = None) -> Nest:
        """Removes and returns the oldest item, whose leaves have no batch axis.

        Args:
            block: whether to wait for an item.
            timeout: the most seconds to wait. By default there is no limit.

        Raises:
            queue.Empty: if no item comes in time, or the queue is closed and drained.
        """
        return self._get((), 1, timeout if block else 0)

    def get_nowait(self) -> Nest:
        """Removes and returns the oldest item if there is one, as ``get(block=False)`` does."""
        return self.get(False)

    def get_batch(self, n: int, block: bool = True, timeout: float | None = None) -> Nest:
        """Removes and returns the oldest `n` items, with leaves ``[n, ...]``.

        Only a closed queue gives fewer, namely those that are left. If a producer finds no room
        before there are `n`, the call takes them in parts. Should it then time out, those that it
        took stay with this object, whose next gets give them first. `block` and `timeout` are as in
        `get`.

        Raises:
            queue.Empty: if the items do not come in time, or the queue is closed and drained.
            InvalidValueError: if `n` is more than the capacity.
            NoSpaceError: if `n` items do not fit a `max_bytes` that you gave.
        """
        n = as_count("n", n)
        writes.require_room(self.internals.store, n)
        return self._get((n,), n, timeout if block else 0)

    def qsize(self) -> int:
        """Returns how many items the queue holds."""
        return self.total_size

    def empty(self) -> bool:
        """Whether the queue holds no item."""
        return not self.qsize()

    def full(self) -> bool:
        """Whether the queue has no room for another item."""
        return not self.has_space()

    def close(self) -> None:
        """Makes the queue refuse new items, in every process.

        Consumers can still get those that it holds. A copy of a closed queue is open.
        """
        self.internals.store.closed.set()

    def __iter__(self) -> Iterator[Nest]:
        """Gets items until the queue is closed and drained."""
        while True:
            try:
                item = self.get()
            except QueueClosedError:
                return
            yield item

    # RingBuffer's methods, which have to count the items that are set aside

    @property
    def total_size(self) -> int:
        return super().total_size + len(self._set_aside)

    def dequeue(
        self,
        env_ids: Integers | None = None,
        n: int = 1,
        blocking: bool = False,
        timeout: float | None = None,
        *,
        fields: Fields = None,
    ) -> Nest:
        self._require_none_set_aside()
        return super().dequeue(env_ids, n, blocking, timeout, fields=fields)

    def remove_up_to(self, n: int, env_ids: Integers | None = None) -> None:
        removed: list[Item] = []
        if as_distinct_env_ids(env_ids, 1).size:
            self._set_aside.move_to(removed, as_count("n", n, 0))
        super().remove_up_to(n - len(removed), env_ids)

    def clear(self, env_ids: Integers | None = None) -> None:
        self.remove_up_to(len(self._set_aside), env_ids)
        super().clear(env_ids)

    def _attach(self, store: Store) -> None:
        super()._attach(store)
        self._allocator = OutputAllocator(store.record.specs)
        self._set_aside = SetAside()

    def _load(self, tensors: dict[str, torch.Tensor]) -> None:
        super()._load(tensors)
        self._set_aside.clear()

    def _change_fields(self, data_spec: Nest, fills: Mapping[str, Nest]) -> None:
        self._require_none_set_aside()
        super()._change_fields(data_spec, fills)

    def _write(
        self,
        batch: Nest,
        env_ids: Integers | None,
        mode: int,
        blocking: bool,
        timeout: float | None,
    ) -> bool:
        """Makes `enqueue` and `extend` raise where a ring would overwrite, or if it is closed."""
        if not blocking:
            writes.check_waiting(blocking, timeout)
            self._put(batch, env_ids, mode, timeout=0)
            return True
        is_written = super()._write(batch, env_ids, mode, blocking, timeout)
        if not is_written:
            self._require_open(is_stopped=False)
        return is_written

    # The work of put and get

    def _put(self, batch: Nest, env_ids: Integers | None, mode: int, timeout: float | None) -> None:
        engine = self.internals.engine
        mode |= NO_OVERWRITE
        timeout = as_timeout(timeout)
        status = engine.append(batch, env_ids, mode, None, None, None)
        if status != DONE:
            self._put_slowly(writes.Write(batch, env_ids, mode), timeout, status == REFUSED)

    def _put_slowly(self, write: writes.Write, timeout: float | None, is_refused: bool) -> None:
        """Makes a write that has to be converted first, or has to wait."""
        store = self.internals.store
        engine = self.internals.engine
        attempt = writes.make_attempt(engine, write, self._convert, is_refused)

        def attempt_and_note_stall(is_stopped: bool) -> int:
            """Tells consumers if a batch finds no room in a ring that is not full."""
            before = stalls.change_counts(store, QUEUE_ENV_IDS)
            status = attempt(is_stopped)
            if status == FULL and store.sizes(_THE_ENV) < store.max_length:
                store.lock.call(
                    lambda: stalls.note(store, QUEUE_ENV_IDS, before), LOCK_WAIT_SECONDS, None
                )
            return status

        is_waiting_batch = bool(write.mode & TIME_AXIS) and timeout != 0
        each_try = attempt_and_note_stall if is_waiting_batch else attempt
        status, is_stopped = engine.retry(each_try, timeout, (FULL,))
        if status == DONE:
            return
        if is_waiting_batch:
            stalls.forget(store, QUEUE_ENV_IDS)
        self._require_open(is_stopped)
        reason = engine.describe_obstacle() if status == BUSY else "the queue is too full"
        raise QueueFullError(f"no room came in time: {reason}")

    def _get(self, batch_shape: tuple[int, ...], count: int, timeout: float | None) -> Nest:
        """Takes `count` items. `batch_shape` is ``(count,)``, or ``()`` for a single item."""
        engine = self.internals.engine
        record = engine.store.record
        timeout = as_timeout(timeout)
        arrays, leaves = self._allocator.make(batch_shape, self._pins)
        if not self._set_aside and engine.take(count, arrays) == DONE:
            return self._deliver(record, leaves)

        is_batch = bool(batch_shape)
        take = Take(engine, self._allocator, self._set_aside, arrays, count, is_batch)
        try:
            status, is_stopped = engine.retry(take.attempt, timeout, (EMPTY,))
            if status == BUSY:
                raise QueueEmptyError(f"no item came in time: {engine.describe_obstacle()}")
            if status != DONE:
                self._require_open(is_stopped)
                shortage = f"has fewer than {count} items" if is_batch else "is empty"
                raise QueueEmptyError(f"no item came in time: the queue {shortage}")
            if take.items:
                shape = (len(take.items),) if is_batch else ()
                arrays, leaves = self._allocator.make(shape, self._pins)
                take.join_items(arrays)
        except BaseException:
            take.give_up()
            raise
        return self._deliver(record, leaves)

    def _require_none_set_aside(self) -> None:
        if self._set_aside:
            raise StateError(
                f"a get_batch that timed out has taken the oldest {len(self._set_aside)} items: "
                "use get or get_batch, which give those first"
            )

    def _require_open(self, is_stopped: bool) -> None:
        if self.internals.store.runtime.signals[QUEUE_CLOSED]:
            raise QueueClosedError("the queue is closed")
        if is_stopped:
            raise QueueClosedError("the queue is stopped")
