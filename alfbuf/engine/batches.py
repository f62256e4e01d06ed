"""One kind of batch, from its plan to its tensors."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch

from alfbuf.engine import randomness
from alfbuf.engine.interface import (
    BUSY,
    EDITS,
    ENV,
    IS_REAL,
    KEYED,
    PATIENCE,
    PICK_WORDS,
    POSITION,
    REDRAW,
    SEED,
    SPAN_WORDS,
    TO_FIRST,
    Engine,
)
from alfbuf.engine.native import _host
from alfbuf.engine.outputs import Blanks
from alfbuf.engine.plan import Plan
from alfbuf.engine.reading import HERE, OverrunError, Reading, refuse_terminated
from alfbuf.errors import NoSpaceError, ShapeError
from alfbuf.store.inputs import as_count
from alfbuf.store.tensors import as_array, assign, dense_copy, is_host, move_all
from alfbuf.system.forks import call_without_lost_threads
from alfbuf.system.memory import Array, require_memory

# A status; the leaves, if that is DONE; the picks; and the spans.
Outcome: TypeAlias = tuple[int, list[torch.Tensor], Array, Array]

_INT64 = np.dtype(np.int64)
_TRIES_WITHOUT_LOCK = 2
_UNCHECKED_BYTES = 2**26  # a smaller batch is made without asking how much memory is left


def picks_at(env_ids: Array, positions: Array) -> Array:
    """Those of some anchors ``[N]``, whose other words are 0."""
    picks = np.zeros((len(env_ids), PICK_WORDS), _INT64)
    picks[:, ENV] = env_ids
    picks[:, POSITION] = positions
    return picks


def reshaped(outcome: Outcome, shape: tuple[int, ...]) -> Outcome:
    """With its first axis, that of the anchors, made into `shape`."""
    status, leaves, picks, spans = outcome
    picks, spans = (each.reshape(shape + each.shape[1:]) for each in (picks, spans))
    return status, [leaf.reshape(shape + leaf.shape[1:]) for leaf in leaves], picks, spans


class Batches:
    """Has the engine fill the outputs that it can, and works out the others with a `Reading`.

    Args:
        is_grouped: whether batches have a first axis for the plan's groups.
        is_timed: whether they have an axis for the rows of a window.
        pinned: whether outputs on the host lie in pinned memory.
    """

    def __init__(
        self, engine: Engine, plan: Plan, *, is_grouped: bool, is_timed: bool, pinned: bool
    ) -> None:
        engine.store.follow_rank()  # the process group may be younger than the buffer
        self.engine, self.plan, self.program = engine, plan, engine.prepare(plan)
        self.groups = (plan.groups,) if is_grouped else ()
        self.time = (plan.window.burn_in + plan.window.length,) if is_timed else ()
        self._blanks = Blanks([self.program.plan.record.specs[at] for at in self.program.filled])
        self._resolved = Blanks([plan.record.specs[at] for at in self.program.handles])
        self._needs_reading = (
            len(self.program.filled) < len(self.program.plan.outputs)
            or plan.terminated is not None
            or bool(plan.checks)
        )
        has_goals = plan.relabelling is not None
        self._is_filled = not (self._needs_reading or self.program.handles or has_goals)
        self._sample_bytes = self._host_bytes_of_a_sample()
        self._size_that_fits = _UNCHECKED_BYTES // self._sample_bytes
        self._pinned = pinned

    def make(
        self,
        size: int,
        mode: int,
        call: Callable[..., int],
        mend: int = REDRAW,
        given: Array | None = None,
    ) -> Outcome:
        """Tries once to make a batch through `call`, which does what `Engine.sample` does.

        `mend` is the mode in which samples that a writer overran are read again. The picks start
        as a copy of `given`, if there are any.
        """
        if size > self._size_that_fits:
            self.require_memory(size)
        outer = (*self.groups, size, *self.time)
        if given is None:
            picks = _host.new_array((*self.groups, size, PICK_WORDS), _INT64)
        else:
            picks = given.copy()
        spans = _host.new_array((*outer, SPAN_WORDS), _INT64)
        arrays, leaves = self._blanks.make(outer, self._pinned)
        status = call(self.program, picks, spans, arrays, mode)
        if not (status or self._is_filled):
            status, leaves = self._complete(picks, spans, arrays, leaves, mend)
        return status, leaves, picks, spans

    def at(self, env_ids: Array, positions: Array) -> Outcome:
        """The batch at some anchors ``[N]``, or REFUSED or EMPTY if one of them is not valid."""
        return self._read_picks(picks_at(env_ids, positions), 0) if len(env_ids) else self._empty()

    def keyed_at(self, picks: Array) -> Outcome:
        """As `at`, for at least one pick. The first one's SEED stands in for the generator."""
        store = self.engine.store
        if store.on_host:
            return self._read_picks(picks, KEYED)
        is_random = self.plan.relabelling or self.plan.needs_host
        with randomness.keyed(store, picks[0, SEED]) if is_random else contextlib.nullcontext():
            return self.at(picks[:, ENV], picks[:, POSITION])

    def _read_picks(self, picks: Array, mode: int) -> Outcome:
        outcome = self.make(len(picks), mode, self.engine.read, 0, picks)
        if outcome[0] != BUSY:
            return outcome
        outcomes = [outcome]

        def attempt(_: bool) -> int:
            outcomes[0] = self.make(len(picks), mode, self.engine.read, 0, picks)
            return outcomes[0][0]

        self.engine.persist(attempt, None)
        return outcomes[0]

    def _host_bytes_of_a_sample(self) -> int:
        """For one anchor in each group: its picks, its spans and the outputs on the host."""
        specs = [*self.program.plan.record.specs] if is_host(self.engine.store.device) else []
        specs += [self.plan.record.specs[at] for at in self.program.handles]
        row_bytes = 8 * SPAN_WORDS + sum(spec.numel * spec.dtype.itemsize for spec in specs)
        return self.plan.groups * (8 * PICK_WORDS + math.prod(self.time) * row_bytes)

    def require_memory(self, size: int) -> None:
        """Raises unless memory can hold a batch of `size`.

        Reading the system's limits is slow, so `make` does not ask again for a size that fitted.
        """
        try:
            require_memory(as_count("batch_size", size) * self._sample_bytes)
        except NoSpaceError as error:
            raise self._too_large(size, error) from None
        self._size_that_fits = max(self._size_that_fits, size)

    def _too_large(self, size: int, cause: Exception) -> NoSpaceError:
        each = f"windows of {self.time[0]:,} rows" if self.time else "steps"
        less = "batch_size, batch_length or burn_in" if self.time else "batch_size"
        return NoSpaceError(
            f"a batch of {self.plan.groups * size:,} {each} does not fit: {cause}. "
            f"Pass a smaller {less}, or fewer fields"
        )

    def _empty(self) -> Outcome:
        outer = (0, *self.time)
        leaves = Blanks(self.plan.record.specs).make(outer, False)[1]
        leaves = move_all(leaves, self.engine.store.device)
        return 0, leaves, np.empty((0, PICK_WORDS), _INT64), np.empty((*outer, SPAN_WORDS), _INT64)

    def _complete(
        self, picks: Array, spans: Array, arrays: Any, filled: list[torch.Tensor], mend: int
    ) -> tuple[int, list[torch.Tensor]]:
        def mend_and_read() -> tuple[int, list[torch.Tensor]]:
            status = self.engine.read(self.program, picks, spans, arrays, mend)
            return status, [] if status else self._read_the_rest(picks, spans, filled)

        for failures in range(_TRIES_WITHOUT_LOCK):
            try:
                return (
                    mend_and_read() if failures else (0, self._read_the_rest(picks, spans, filled))
                )
            except OverrunError:
                continue
        busy: tuple[int, list[torch.Tensor]] = BUSY, []
        return self.engine.store.lock.call(mend_and_read, PATIENCE, busy)

    def _read_the_rest(
        self, picks: Array, spans: Array, filled: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        leaves = filled
        if self.plan.refuses_terminated:
            refuse_terminated(self.engine, spans)
        if self._needs_reading:
            reading = Reading(self.engine, self.plan.window, picks, spans, self._pinned)
            with contextlib.closing(reading):
                leaves = call_without_lost_threads(
                    self._work_out, reading, spans.shape[:-1], filled
                )
        if rewards := self.program.rewards:
            leaves = rewards.finish(self.engine.driver, leaves, spans)
        return self._resolve_handles(leaves, spans) if self.program.handles else leaves

    def _resolve_handles(self, leaves: list[torch.Tensor], spans: Array) -> list[torch.Tensor]:
        """The leaves, with the values of fields of no fixed size in place of their handles."""
        stored_leaves = self.program.handles
        arrays, values = self._resolved.make(spans.shape[:-1], self._pinned)
        handles = [as_array(leaves[index]) for index in stored_leaves]
        spans = spans.reshape(-1, SPAN_WORDS)
        lowest = spans[:, POSITION] + np.maximum(spans[:, TO_FIRST], -self.plan.rule.before)
        rows = spans[:, ENV], lowest, spans[:, EDITS].copy()
        if not self.engine.read_values([*stored_leaves.values()], handles, arrays, *rows):
            raise OverrunError
        resolved = dict(zip(stored_leaves, values, strict=True))
        return [resolved.get(index, leaf) for index, leaf in enumerate(leaves)]

    def _work_out(
        self,
        reading: Reading,
        outer: tuple[int, ...],
        filled: list[torch.Tensor],
        is_padded: bool = False,
    ) -> list[torch.Tensor]:
        plan = self.program.plan
        for check in plan.checks:
            check(reading)
        if plan.terminated is not None:
            reading.end_episodes_at(plan.terminated)
        leaves = dict(zip(self.program.filled, filled, strict=True))
        for index, spec in enumerate(plan.record.specs):
            if index in leaves:
                continue
            reading.reads_handles = self.program.handles.get(index, -1) >= 0
            node = plan.outputs[index]
            is_known = node is plan.terminated
            leaf = dense_copy(reading.kept(node)) if is_known else reading.value(node, HERE)
            wanted = (len(reading.spans), 1, *spec.shape)
            if leaf.shape != wanted or leaf.dtype is not spec.dtype:
                raise ShapeError(
                    f"field {plan.record.paths[index]!r}: output_spec promises {spec.dtype} of "
                    f"shape {wanted}, and the transforms gave {leaf.dtype} of shape "
                    f"{tuple(leaf.shape)}"
                )
            if is_padded or plan.window.boundary == "pad":
                leaf = assign(leaf, ~reading.marked(IS_REAL), None)
            leaves[index] = leaf.reshape(*outer, *spec.shape)
        return [leaves[index] for index in range(len(leaves))]
