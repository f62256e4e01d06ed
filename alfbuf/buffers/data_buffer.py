"""DataBuffer: one ring of items."""

import functools

import numpy as np

from alfbuf.buffers.eager import eager
from alfbuf.buffers.passes import HandOver, Order, Pass
from alfbuf.buffers.ring_buffer import RingBuffer
from alfbuf.engine import batch_maker_for
from alfbuf.engine.batch_maker import BatchMaker, RawBatch
from alfbuf.engine.interface import BUSY, DONE, TIME_AXIS
from alfbuf.engine.plan import Column, Plan
from alfbuf.errors import InvalidValueError, NotEnoughDataError, OutOfRangeError
from alfbuf.nest.structure import Nest
from alfbuf.store.inputs import as_count, as_integers, as_length
from alfbuf.store.selection import Fields, as_fields, select
from alfbuf.store.store import Store
from alfbuf.store.tensors import refuse_backward_pass, refuse_capture
from alfbuf.system.memory import Array
from alfbuf.typing import Device, Integers, PathLike

_THE_ENV = 0


@eager
class DataBuffer(RingBuffer):
    """A buffer of the newest items, whose inputs and outputs have no env axis.

    It is a `RingBuffer` with one env. `device`, `name`, `allow_multiprocess`, `seed`,
    `output_device`, `path`, `persistent` and `max_bytes` are as in that class, as are the errors.

    Args:
        data_spec: a nest of `TensorSpec` for one item.
        capacity: how many items it holds. With None it grows, and keeps them all.
    """

    _SAVED_CLASS = "DataBuffer"
    _REBUILT = ("_makers",)

    def __init__(
        self,
        data_spec: Nest,
        capacity: int | None,
        device: Device = "cpu",
        name: str = "DataBuffer",
        *,
        allow_multiprocess: bool = False,
        seed: int | None = None,
        output_device: Device | None = None,
        path: PathLike | None = None,
        persistent: bool = True,
        max_bytes: int | None = None,
    ) -> None:
        super().__init__(
            data_spec,
            num_environments=1,
            max_length=None if capacity is None else as_length("capacity", capacity),
            device=device,
            allow_multiprocess=allow_multiprocess,
            name=name,
            seed=seed,
            output_device=output_device,
            path=path,
            persistent=persistent,
            max_bytes=max_bytes,
        )

    @property
    def current_size(self) -> int:
        """How many items are stored."""
        return self.total_size

    @property
    def current_pos(self) -> int:
        """The position of the next item, which is how many have ever been added."""
        store = self.internals.store
        with store.cursor_lock:
            return int(store.next[_THE_ENV])

    def is_full(self) -> bool:
        """Whether the next item will overwrite one."""
        return not self.has_space()

    def add_batch(self, batch: Nest) -> None:
        """Adds the items in `batch`, whose leaves are ``[n, ...]``.

        A full buffer overwrites its oldest items. Of more than `capacity`, it keeps the last ones.
        """
        self._write(batch, _THE_ENV, TIME_AXIS, False, None)

    def get_batch(self, batch_size: int, *, fields: Fields = None) -> Nest:
        """Draws items uniformly, with replacement.

        Args:
            batch_size: how many items to draw.
            fields: the paths of the only fields to read.

        Returns:
            The items, with leaves ``[batch_size, ...]``.

        Raises:
            NotEnoughDataError: if the buffer is empty.
        """
        refuse_backward_pass("get_batch")
        batch_size = as_count("batch_size", batch_size)
        maker = self._maker_for(as_fields(fields))
        drawn = maker.draw(batch_size)
        if drawn:
            leaves, _ = drawn
            return self._deliver(maker.plan.record, leaves)

        refuse_capture()
        store = self.internals.store
        engine = self.internals.engine
        status, leaves, _, _ = maker.make(batch_size, 0, engine.sample)
        while status == BUSY:
            # Taking the lock waits for its holder, and repairs what a killed one has left.
            with store.lock_when_no_write_is_open():
                store.runtime.cancel_claims()
                status, leaves, _, _ = maker.make(batch_size, 0, engine.sample)
        if status != DONE:
            raise NotEnoughDataError("cannot draw from an empty buffer")
        return self._deliver(maker.plan.record, leaves)

    def get_batch_by_indices(self, indices: Integers, *, fields: Fields = None) -> Nest:
        """Reads the items at some indices.

        Args:
            indices: of any shape. The oldest stored item has the index 0.
            fields: the paths of the only fields to read.

        Returns:
            The items, with leaves ``[*indices.shape, ...]``.

        Raises:
            OutOfRangeError: if an index is negative, or not below `current_size`.
        """
        wanted = as_integers("indices", indices)
        store = self.internals.store
        with store.lock_when_no_write_is_open():
            size = self.total_size
            outside = wanted[(wanted < 0) | (wanted >= size)]
            if outside.size:
                raise OutOfRangeError(f"index {outside[0]} is not one of the {size} stored items")
            return self._items_at(store.oldest[_THE_ENV] + wanted, fields)

    def get_all(self, *, fields: Fields = None) -> Nest:
        """Reads all stored items, oldest first, as ``[current_size, ...]``.

        If `fields` gives some paths, only those are read.
        """
        store = self.internals.store
        with store.lock_when_no_write_is_open():
            positions = np.arange(store.oldest[_THE_ENV], store.next[_THE_ENV], dtype=np.int64)
            return self._items_at(positions, fields)

    def batches(
        self,
        batch_size: int,
        shuffle: bool = True,
        *,
        seed: int | None = None,
        epoch: int = 0,
        rank: int | None = None,
        world_size: int = 1,
        stride: int = 1,
        drop_last: bool = False,
        fields: Fields = None,
    ) -> Pass[Nest]:
        """Begins one pass, which reads each item that is stored now exactly once.

        `batch_size`, `shuffle`, `seed`, `epoch`, `rank`, `world_size`, `stride`, `drop_last` and
        `fields` are as in `ReplayBuffer.batches`.

        Returns:
            A `Pass`, which yields batches with leaves ``[batch_size, ...]``. The last may be short.

        Raises:
            InvalidValueError: if there are several ranks and `drop_last` is false. These batches
                have no mask with which to mark the repeats that would fill the last ones.
        """
        order = Order(batch_size, shuffle, seed, epoch, rank, world_size, stride, drop_last)
        if order.world_size > 1 and not drop_last:
            raise InvalidValueError(
                "a DataBuffer's batches have no mask for the repeats that fill the ranks' last "
                "ones: pass drop_last=True, or use a ReplayBuffer"
            )
        bind = functools.partial(self._bind_pass, as_fields(fields))
        return Pass(self, bind, order, has_mask=False)

    def _attach(self, store: Store) -> None:
        super()._attach(store)
        self._makers: dict[tuple[str, ...] | None, BatchMaker] = {}

    def _maker_for(self, fields: tuple[str, ...] | None) -> BatchMaker:
        """Returns the batch maker that reads these fields, which is kept for later calls."""
        if fields not in self._makers:
            chosen = select(self.internals.store.record, fields)
            plan = Plan(chosen, [Column(leaf) for leaf in chosen.leaves])
            self._makers[fields] = batch_maker_for(
                self.internals.engine,
                plan,
                is_grouped=False,
                has_time_axis=False,
                pinned=self._pins,
            )
        return self._makers[fields]

    def _bind_pass(self, fields: tuple[str, ...] | None) -> tuple[BatchMaker, HandOver[Nest]]:
        return self._maker_for(fields), self._hand_over

    def _hand_over(self, maker: BatchMaker, raw_batch: RawBatch) -> Nest:
        _, leaves, _, _ = raw_batch
        return self._deliver(maker.plan.record, leaves)

    def _items_at(self, positions: Array, fields: Fields) -> Nest:
        """Reads the items at stored positions. Hold the lock."""
        chosen = self._maker_for(as_fields(fields)).plan.record
        env_id = np.array(_THE_ENV, np.int64)
        return self._deliver(chosen, self._read(chosen.leaves, env_id, np.asarray(positions)))
