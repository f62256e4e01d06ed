"""DataBuffer: one ring of items."""

import functools
from typing import Any

import numpy as np

from alfbuf.buffers.eager import eager
from alfbuf.buffers.passes import HandOver, Order, Pass
from alfbuf.buffers.ring_buffer import Device, PathLike, RingBuffer
from alfbuf.engine import batch_maker_for
from alfbuf.engine.batch_maker import BatchMaker, RawBatch
from alfbuf.engine.device.batch_maker import DeviceBatchMaker
from alfbuf.engine.interface import BUSY, TIME_AXIS
from alfbuf.engine.plan import Column, Plan
from alfbuf.errors import InvalidValueError, NotEnoughDataError, OutOfRangeError
from alfbuf.nest.structure import Nest
from alfbuf.store.inputs import as_count, as_integers, as_length
from alfbuf.store.selection import Fields, as_fields, select
from alfbuf.store.store import Store
from alfbuf.store.tensors import refuse_backward_pass, refuse_capture
from alfbuf.system.memory import Array


@eager
class DataBuffer(RingBuffer):
    """The newest `capacity` items, or with None all of them, with no env axis.

    The other arguments are `RingBuffer`'s.
    """

    _KIND = "DataBuffer"
    _REBUILT = ("_batches",)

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
        with self.internals.store.cursor_lock:
            return int(self.internals.store.next[0])

    def is_full(self) -> bool:
        """Whether the next item will overwrite one."""
        return not self.has_space()

    def add_batch(self, batch: Nest) -> None:
        """Adds items, with leaves ``[n, ...]``. Of more than `capacity` it keeps the last."""
        self._write(batch, 0, TIME_AXIS, False, None)

    def get_batch(self, batch_size: int, *, fields: Fields = None) -> Nest:
        """Items drawn uniformly, with replacement, as ``[batch_size, ...]``."""
        refuse_backward_pass("get_batch")
        batch_size = as_count("batch_size", batch_size)
        kind = self._kind(as_fields(fields))
        if isinstance(kind, DeviceBatchMaker) and (drawn := kind.draw(batch_size)):
            return self._deliver(kind.plan.record, drawn[0])
        refuse_capture()
        status, leaves, _, _ = kind.make(batch_size, 0, self.internals.engine.sample)
        while status == BUSY:
            with (
                self.internals.store.lock_when_no_write_is_open()
            ):  # waits for it, and repairs what a killed holder left
                self.internals.store.runtime.cancel_claims()
                status, leaves, _, _ = kind.make(batch_size, 0, self.internals.engine.sample)
        if status:
            raise NotEnoughDataError("cannot draw from an empty buffer")
        return self._deliver(kind.plan.record, leaves)

    def get_batch_by_indices(self, indices: Any, *, fields: Fields = None) -> Nest:
        """The items at `indices`, where 0 is the oldest, as ``[*indices.shape, ...]``."""
        wanted = as_integers("indices", indices)
        with self.internals.store.lock_when_no_write_is_open():
            size = self.total_size
            outside = wanted[(wanted < 0) | (wanted >= size)]
            if outside.size:
                raise OutOfRangeError(f"index {outside[0]} is not one of the {size} stored items")
            return self._items_at(self.internals.store.oldest[0] + wanted, fields)

    def get_all(self, *, fields: Fields = None) -> Nest:
        """The stored items, oldest first, as ``[current_size, ...]``."""
        with self.internals.store.lock_when_no_write_is_open():
            return self._items_at(
                np.arange(
                    self.internals.store.oldest[0], self.internals.store.next[0], dtype=np.int64
                ),
                fields,
            )

    def batches(
        self,
        batch_size: int,
        shuffle: bool = True,
        *,
        seed: int | None = None,
        epoch: int = 0,
        rank: int = 0,
        world_size: int = 1,
        stride: int = 1,
        drop_last: bool = False,
        fields: Fields = None,
    ) -> Pass[Nest]:
        """One pass over the items that are stored now, each once. The last batch may be short.

        The arguments are those of `ReplayBuffer.batches`. Several ranks need `drop_last`, because
        these batches have no mask to mark repeats with.
        """
        order = Order(batch_size, shuffle, seed, epoch, rank, world_size, stride, drop_last)
        if order.world_size > 1 and not drop_last:
            raise InvalidValueError(
                "a DataBuffer's batches have no mask for the repeats that fill the ranks' last "
                "ones: pass drop_last=True, or use a ReplayBuffer"
            )
        return Pass(self, functools.partial(self._bind, as_fields(fields)), order, has_mask=False)

    def _bind(self, fields: tuple[str, ...] | None) -> tuple[BatchMaker, HandOver[Nest]]:
        return self._kind(fields), self._hand_over

    def _hand_over(self, kind: BatchMaker, raw_batch: RawBatch) -> Nest:
        return self._deliver(kind.plan.record, raw_batch[1])

    def _items_at(self, positions: Array, fields: Fields) -> Nest:
        chosen = self._kind(as_fields(fields)).plan.record
        leaves = self._read(np.zeros((), np.int64), np.asarray(positions), chosen.leaves)
        return self._deliver(chosen, leaves)

    def _kind(self, fields: tuple[str, ...] | None) -> BatchMaker:
        if fields not in self._batches:
            chosen = select(self.internals.store.record, fields)
            plan = Plan(chosen, [*map(Column, chosen.leaves)])
            self._batches[fields] = batch_maker_for(
                self.internals.engine, plan, is_grouped=False, is_timed=False, pinned=self._pins
            )
        return self._batches[fields]

    def _attach(self, store: Store) -> None:
        super()._attach(store)
        self._batches: dict[tuple[str, ...] | None, BatchMaker] = {}
