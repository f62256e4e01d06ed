"""One kind of batch, on the device."""

import numpy as np
import torch

from alfbuf.engine import interface as words
from alfbuf.engine.batch_maker import BatchMaker, RawBatch
from alfbuf.engine.device.calls import Call
from alfbuf.engine.device.engine import DeviceEngine
from alfbuf.engine.device.windows import INFO_FIELDS, Info
from alfbuf.engine.reading import SAY_WHAT_TERMINATES
from alfbuf.errors import InvalidValueError
from alfbuf.system.memory import Array

Drawn = tuple[list[torch.Tensor], Info]


class DeviceBatchMaker(BatchMaker):
    """Makes batches in torch alone. What it inherits serves users' parts, and words the errors."""

    engine: DeviceEngine

    def draw(self, size: int) -> Drawn | None:
        """The leaves and the info of a new batch. None if it has to be made the slow way."""
        if size > self._size_that_fits:
            self.require_memory(size)
        try:
            return self.engine.run_unless_busy(None, self._draw, size)
        except torch.OutOfMemoryError as error:
            raise self._too_large(size, error) from None

    def rehearse(self) -> None:
        """Makes the constants that follow settings, by a draw that changes nothing."""

        def draw(_: Call) -> None:
            state = self.engine.state
            unheard = Call(state.all_clear.clone().unbind(), is_deferred=True, is_captured=False)
            generator = state.generator.words.clone()
            sample = self.engine.begin_sample(unheard, self.plan, 1)
            state.generator.words.copy_(generator)
            sample.read(sample.info((1,), self.time), (1, *self.time))

        self.engine.run(draw)

    def at(self, env_ids: Array, positions: Array) -> RawBatch:
        if not len(env_ids):
            return self._empty()
        if len(env_ids) > self._size_that_fits:
            self.require_memory(len(env_ids))
        raw_batch = self.engine.run(self._read, env_ids, positions, may_defer=False)
        return raw_batch or super().at(env_ids, positions)

    def _draw(self, call: Call, size: int) -> Drawn | None:
        self._refuse_unchecked_goals(call)
        sample = self.engine.begin_sample(call, self.plan, size)
        info = sample.info((*self.groups, size), self.time)
        leaves = sample.read(info, (*self.groups, size, *self.time))
        if leaves is None:
            self.engine.undo_draw()
            return None
        if call.is_captured:  # What is made later would be no part of the graph.
            for name in INFO_FIELDS:
                getattr(info, name)
        if self.plan.choice.beta:
            self.engine.remember(info)
        return leaves, info

    def _read(self, call: Call, env_ids: Array, positions: Array) -> RawBatch | None:
        size = len(env_ids)
        sample = self.engine.begin_sample(
            call, self.plan, size, self.engine.given(env_ids, positions, 1)
        )
        sample.require_all_given()
        info = sample.info((size,), self.time)
        leaves = sample.read(info, (size, *self.time))
        if leaves is None:
            return None
        anchor_infos = np.empty((size, words.ANCHOR_INFO_WORDS), np.int64)
        row_infos = np.empty((size, *self.time, words.ROW_INFO_WORDS), np.int64)
        sample.copy_to_host(anchor_infos, row_infos, info)
        return words.DONE, leaves, anchor_infos, row_infos

    def _refuse_unchecked_goals(self, call: Call) -> None:
        if call.is_deferred and self.plan.refuses_terminated:
            raise InvalidValueError(
                "a call that reads nothing back from the GPU cannot check that Hindsight meets no "
                f"termination. {SAY_WHAT_TERMINATES}"
            )
