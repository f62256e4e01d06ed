"""Batches whose picks and spans lie on the GPU."""

import contextlib
from typing import Any

import numpy as np
import torch

from alfbuf.engine import interface as words
from alfbuf.engine.batches import Batches, Outcome
from alfbuf.engine.native.cuda.driver import CudaEngine, Turn
from alfbuf.engine.plan import Plan, Setting
from alfbuf.engine.reading import HERE, SAY_WHAT_TERMINATES, Reading
from alfbuf.errors import AlfbufError, InvalidValueError
from alfbuf.store.inputs import as_count
from alfbuf.store.tensors import as_array, to_device
from alfbuf.system.memory import Array

_INFO_DTYPES = [torch.int64] * 2 + [torch.float32] * 2 + [torch.bool] * 3


class GpuBatches(Batches):
    """If `needs_host`, outputs pass through code that takes its offsets as NumPy arrays."""

    engine: CudaEngine

    def __init__(self, engine: CudaEngine, plan: Plan, needs_host: bool, **shape: bool) -> None:
        super().__init__(engine, plan, pinned=False, **shape)
        self._needs_host = needs_host and not self._is_filled
        self._specs = [plan.record.specs[index] for index in self.program.filled]

    def draw(self, size: int) -> tuple[AlfbufError | None, list[torch.Tensor], list[torch.Tensor]]:
        """The fault if there was one, the leaves, and the fields of `BatchInfo`."""
        lock, is_nested = self.engine.lock, self.engine.lock.held()
        with lock if self._needs_host else lock.for_launches:
            turn = self.engine.take_turn(is_nested or self._needs_host)
            fault, leaves, (_, _, *info) = self._make(turn, size, None)
        return fault, leaves, info

    def at(self, env_ids: Array, positions: Array) -> Outcome:
        if not len(env_ids):
            return self._empty()
        with self.engine.lock:
            given = to_device(np.stack([env_ids, positions]), self.engine.store.device)
            fault, leaves, (picks, spans, *_) = self._make(
                self.engine.take_turn(True), len(env_ids), given
            )
            return words.REFUSED if fault else words.DONE, leaves, as_array(picks), as_array(spans)

    def _make(
        self, turn: Turn, size: int, given: torch.Tensor | None
    ) -> tuple[AlfbufError | None, list[torch.Tensor], list[torch.Tensor]]:
        if turn.is_deferred and self.plan.refuses_terminated:
            raise InvalidValueError(
                "a call that reads nothing back from the GPU cannot check that Hindsight meets no "
                f"termination. {SAY_WHAT_TERMINATES}"
            )
        device = self.engine.store.device
        anchors = (*self.groups, as_count("batch_size", size))
        rows = anchors + self.time
        shapes = [
            (*anchors, words.PICK_WORDS),
            (*rows, words.SPAN_WORDS),
            *[anchors] * 4,
            *[rows] * 3,
        ]
        dtypes = [torch.int64, torch.int64, *_INFO_DTYPES]
        try:
            own = [
                torch.empty(shape, dtype=dtype, device=device)
                for shape, dtype in zip(shapes, dtypes, strict=True)
            ]
            leaves = [
                torch.empty(rows + spec.shape, dtype=spec.dtype, device=device)
                for spec in self._specs
            ]
        except RuntimeError as error:
            raise self._too_large(size, error) from None
        fault = self.engine.make_batch(turn, self.program, size, given, own + leaves)
        if not (fault or self._is_filled):
            kind = Reading if self._needs_host else GpuReading
            found: list[Any] = [*map(as_array, own[:2])] if self._needs_host else own[:2]
            with contextlib.closing(
                kind(self.engine, self.plan.window, found[0], found[1], False)
            ) as reading:
                leaves = self._work_out(reading, rows, leaves, is_padded=turn.is_deferred)
                if self.plan.terminated is not None:
                    _set_marks(own, to_device(reading.spans[:, words.MARKS], device).view(rows))
        return fault, leaves, own


def _set_marks(own: list[torch.Tensor], marks: torch.Tensor) -> None:
    """Replaces the marks in the spans, and what the kernel made of them."""
    _, spans, *_, mask, _, is_last = own
    spans[..., words.MARKS] = marks
    mask.copy_(marks & words.IS_LEARNED != 0)
    is_last.copy_(marks & words.IS_LAST != 0)


class GpuReading(Reading):
    """A `Reading` whose offsets are tensors, so that it reads nothing back."""

    engine: CudaEngine

    @staticmethod
    def _columns(spans: Any) -> Any:
        return spans.T

    def on_device(self, offsets: Any) -> Any:
        return torch.zeros_like(self._here[:1]) if offsets is HERE else offsets

    def clip(self, offsets: Any) -> Any:
        return self.on_device(offsets).clamp(self._first, self._last)

    def numbers(self, values: Any) -> Any:
        if isinstance(values, range):
            return torch.arange(values.start, values.stop, values.step, device=self._here.device)
        return torch.stack([self._here.new_full((), value) for value in values])

    def _rows(self, leaf: int, positions: Any) -> torch.Tensor:
        store = self.engine.store
        values = store.columns[leaf][self.env_ids[:, None], positions % store.max_length]
        return values.view(store.record.specs[leaf].dtype)  # type: ignore[no-any-return]

    def _setting(self, setting: Setting) -> Any:
        return self.engine.control.value_of(setting)

    def _longest(self, counts: Any, limit: int) -> int:
        return min(limit, self.engine.store.max_length)

    def _as_index(self, values: torch.Tensor) -> Any:
        return values

    _least, _where = staticmethod(torch.clamp_max), staticmethod(torch.where)
