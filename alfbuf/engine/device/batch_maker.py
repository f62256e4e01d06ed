"""Making the batches of one plan entirely on the device."""

from typing import TypeAlias

import numpy as np
import torch

from alfbuf.engine import interface
from alfbuf.engine.batch_maker import BatchMaker, RawBatch
from alfbuf.engine.device.calls import Call
from alfbuf.engine.device.engine import DeviceEngine
from alfbuf.engine.device.windows import INFO_FIELDS, DeviceBatchInfo
from alfbuf.engine.reading import SAY_WHAT_TERMINATES
from alfbuf.errors import InvalidValueError
from alfbuf.system.memory import Array

# The leaves of a batch, and its info.
DeviceBatch: TypeAlias = tuple[list[torch.Tensor], DeviceBatchInfo]


class DeviceBatchMaker(BatchMaker):
    """Makes batches in torch alone.

    The inherited `make` is the slow way, which brings the batch's rows to the host. It serves
    users' own parts, and finds out what went wrong when the fast way fails.
    """

    engine: DeviceEngine

    def draw(self, size: int) -> DeviceBatch | None:
        """Returns a new batch, or None if the lock is busy or the call read back a fault."""
        if size > self._size_that_fits:
            self.require_memory(size)
        try:
            return self.engine.run_unless_busy(None, self._draw, size)
        except torch.OutOfMemoryError as error:
            raise self._too_large_error(size, error) from None

    def warm_up(self) -> None:
        """Makes the constants that a captured call needs, by a draw that changes nothing."""

        def draw(_: Call) -> None:
            state = self.engine.state
            # This call notes its faults in a copy, since the buffer may still be empty.
            call = Call(state.is_fault_free.clone().unbind(), is_deferred=True, is_captured=False)
            saved_generator = state.generator.words.clone()
            batch = self.engine.draw_batch(call, self.plan, 1)
            state.generator.words.copy_(saved_generator)
            batch.read(batch.info((1,), self.time), (1, *self.time))

        self.engine.run(draw)

    def at(self, env_ids: Array, positions: Array) -> RawBatch:
        if not len(env_ids):
            return self._empty_batch()
        if len(env_ids) > self._size_that_fits:
            self.require_memory(len(env_ids))
        raw_batch = self.engine.run(self._read, env_ids, positions, may_defer=False)
        return raw_batch or super().at(env_ids, positions)

    def _draw(self, call: Call, size: int) -> DeviceBatch | None:
        if call.is_deferred and self.plan.refuses_terminated:
            raise InvalidValueError(
                "a call that reads nothing back from the GPU cannot check that Hindsight meets no "
                f"termination. {SAY_WHAT_TERMINATES}"
            )
        batch = self.engine.draw_batch(call, self.plan, size)
        info = batch.info((*self.groups, size), self.time)
        leaves = batch.read(info, (*self.groups, size, *self.time))
        if leaves is None:
            self.engine.undo_draw()
            return None
        if call.is_captured:  # A field that is computed later would be no part of the graph.
            for name in INFO_FIELDS:
                getattr(info, name)
        if self.plan.draw_rule.beta:
            self.engine.remember(info)
        return leaves, info

    def _read(self, call: Call, env_ids: Array, positions: Array) -> RawBatch | None:
        """Returns the batch at the anchors ``[N]``, or None if the call reads back a fault."""
        size = len(env_ids)
        given = self.engine.upload_anchors(env_ids, positions, groups=1)
        batch = self.engine.draw_batch(call, self.plan, size, given)
        batch.require_all_given()
        info = batch.info((size,), self.time)
        leaves = batch.read(info, (size, *self.time))
        if leaves is None:
            return None
        anchor_infos = np.empty((size, interface.ANCHOR_INFO_WORDS), np.int64)
        row_infos = np.empty((size, *self.time, interface.ROW_INFO_WORDS), np.int64)
        batch.copy_to_host(anchor_infos, row_infos, info)
        return RawBatch(interface.DONE, leaves, anchor_infos, row_infos)
