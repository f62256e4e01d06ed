"""One kind of batch, from its plan to its tensors."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch

from alfbuf.engine import randomness
from alfbuf.engine.interface import (
    ANCHOR_INFO_WORDS,
    BUSY,
    EDITS,
    ENV,
    IS_REAL,
    KEYED,
    LOCK_WAIT_SECONDS,
    POSITION,
    REDRAW,
    ROW_INFO_WORDS,
    SEED,
    TO_FIRST,
    Engine,
)
from alfbuf.engine.native import _host
from alfbuf.engine.outputs import OutputAllocator
from alfbuf.engine.plan import Plan
from alfbuf.engine.reading import HERE, OverrunError, Reading, refuse_terminated
from alfbuf.errors import NoSpaceError, ShapeError
from alfbuf.store.inputs import as_count
from alfbuf.store.tensors import as_array, assign, dense_copy, is_host, move_all
from alfbuf.system.forks import call_without_lost_threads
from alfbuf.system.memory import Array, require_memory

# A status; the leaves, if that is DONE; the picks; and the spans.
RawBatch: TypeAlias = tuple[int, list[torch.Tensor], Array, Array]

_INT64 = np.dtype(np.int64)
_TRIES_WITHOUT_LOCK = 2
_UNCHECKED_BYTES = 2**26  # a smaller batch is made without asking how much memory is left


def anchor_infos_at(env_ids: Array, positions: Array) -> Array:
    """Those of some anchors ``[N]``, whose other words are 0."""
    anchor_infos = np.zeros((len(env_ids), ANCHOR_INFO_WORDS), _INT64)
    anchor_infos[:, ENV] = env_ids
    anchor_infos[:, POSITION] = positions
    return anchor_infos


def reshaped(raw_batch: RawBatch, shape: tuple[int, ...]) -> RawBatch:
    """With its first axis, that of the anchors, made into `shape`."""
    status, leaves, anchor_infos, row_infos = raw_batch
    anchor_infos, row_infos = (
        each.reshape(shape + each.shape[1:]) for each in (anchor_infos, row_infos)
    )
    return (
        status,
        [leaf.reshape(shape + leaf.shape[1:]) for leaf in leaves],
        anchor_infos,
        row_infos,
    )


class BatchMaker:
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
        self.engine = engine
        self.plan = plan
        self.prepared = engine.prepare(plan)
        self.groups = (plan.groups,) if is_grouped else ()
        self.time = (plan.window.burn_in + plan.window.length,) if is_timed else ()
        self._allocator = OutputAllocator(
            [self.prepared.plan.record.specs[at] for at in self.prepared.filled]
        )
        self._resolved = OutputAllocator([plan.record.specs[at] for at in self.prepared.handles])
        self._needs_reading = (
            len(self.prepared.filled) < len(self.prepared.plan.outputs)
            or plan.terminated is not None
            or bool(plan.checks)
        )
        has_goals = plan.relabelling is not None
        self._is_filled = not (self._needs_reading or self.prepared.handles or has_goals)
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
    ) -> RawBatch:
        """Tries once to make a batch through `call`, which does what `Engine.sample` does.

        `mend` is the mode in which samples that a writer overran are read again. The picks start
        as a copy of `given`, if there are any.
        """
        if size > self._size_that_fits:
            self.require_memory(size)
        outer = (*self.groups, size, *self.time)
        if given is None:
            anchor_infos = _host.new_array((*self.groups, size, ANCHOR_INFO_WORDS), _INT64)
        else:
            anchor_infos = given.copy()
        row_infos = _host.new_array((*outer, ROW_INFO_WORDS), _INT64)
        arrays, leaves = self._allocator.make(outer, self._pinned)
        status = call(self.prepared, anchor_infos, row_infos, arrays, mode)
        if not (status or self._is_filled):
            status, leaves = self._complete(anchor_infos, row_infos, arrays, leaves, mend)
        return status, leaves, anchor_infos, row_infos

    def at(self, env_ids: Array, positions: Array) -> RawBatch:
        """The batch at some anchors ``[N]``, or REFUSED or EMPTY if one of them is not valid."""
        return (
            self._read_anchor_infos(anchor_infos_at(env_ids, positions), 0)
            if len(env_ids)
            else self._empty()
        )

    def keyed_at(self, anchor_infos: Array) -> RawBatch:
        """As `at`, for at least one pick. The first one's SEED stands in for the generator."""
        store = self.engine.store
        if store.on_host:
            return self._read_anchor_infos(anchor_infos, KEYED)
        is_random = self.plan.relabelling or self.plan.needs_host
        with (
            randomness.keyed(store, anchor_infos[0, SEED])
            if is_random
            else contextlib.nullcontext()
        ):
            return self.at(anchor_infos[:, ENV], anchor_infos[:, POSITION])

    def _read_anchor_infos(self, anchor_infos: Array, mode: int) -> RawBatch:
        raw_batch = self.make(len(anchor_infos), mode, self.engine.read, 0, anchor_infos)
        if raw_batch[0] != BUSY:
            return raw_batch
        outcomes = [raw_batch]

        def attempt(_: bool) -> int:
            outcomes[0] = self.make(len(anchor_infos), mode, self.engine.read, 0, anchor_infos)
            return outcomes[0][0]

        self.engine.retry(attempt, None)
        return outcomes[0]

    def _host_bytes_of_a_sample(self) -> int:
        """For one anchor in each group: its picks, its spans and the outputs on the host."""
        specs = [*self.prepared.plan.record.specs] if is_host(self.engine.store.device) else []
        specs += [self.plan.record.specs[at] for at in self.prepared.handles]
        row_bytes = 8 * ROW_INFO_WORDS + sum(spec.numel * spec.dtype.itemsize for spec in specs)
        return self.plan.groups * (8 * ANCHOR_INFO_WORDS + math.prod(self.time) * row_bytes)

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

    def _empty(self) -> RawBatch:
        outer = (0, *self.time)
        leaves = OutputAllocator(self.plan.record.specs).make(outer, False)[1]
        leaves = move_all(leaves, self.engine.store.device)
        return (
            0,
            leaves,
            np.empty((0, ANCHOR_INFO_WORDS), _INT64),
            np.empty((*outer, ROW_INFO_WORDS), _INT64),
        )

    def _complete(
        self,
        anchor_infos: Array,
        row_infos: Array,
        arrays: Any,
        filled: list[torch.Tensor],
        mend: int,
    ) -> tuple[int, list[torch.Tensor]]:
        def mend_and_read() -> tuple[int, list[torch.Tensor]]:
            status = self.engine.read(self.prepared, anchor_infos, row_infos, arrays, mend)
            return status, [] if status else self._read_the_rest(anchor_infos, row_infos, filled)

        for failures in range(_TRIES_WITHOUT_LOCK):
            try:
                return (
                    mend_and_read()
                    if failures
                    else (0, self._read_the_rest(anchor_infos, row_infos, filled))
                )
            except OverrunError:
                continue
        busy: tuple[int, list[torch.Tensor]] = BUSY, []
        return self.engine.store.lock.call(mend_and_read, LOCK_WAIT_SECONDS, busy)

    def _read_the_rest(
        self, anchor_infos: Array, row_infos: Array, filled: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        leaves = filled
        if self.plan.refuses_terminated:
            refuse_terminated(self.engine, row_infos)
        if self._needs_reading:
            reading = Reading(self.engine, self.plan.window, anchor_infos, row_infos, self._pinned)
            with contextlib.closing(reading):
                leaves = call_without_lost_threads(
                    self._work_out, reading, row_infos.shape[:-1], filled
                )
        if rewards := self.prepared.rewards:
            leaves = rewards.finish(self.engine.driver, leaves, row_infos)
        return self._resolve_handles(leaves, row_infos) if self.prepared.handles else leaves

    def _resolve_handles(self, leaves: list[torch.Tensor], row_infos: Array) -> list[torch.Tensor]:
        """The leaves, with the values of fields of no fixed size in place of their handles."""
        stored_leaves = self.prepared.handles
        arrays, values = self._resolved.make(row_infos.shape[:-1], self._pinned)
        handles = [as_array(leaves[index]) for index in stored_leaves]
        row_infos = row_infos.reshape(-1, ROW_INFO_WORDS)
        lowest = row_infos[:, POSITION] + np.maximum(row_infos[:, TO_FIRST], -self.plan.rule.before)
        rows = row_infos[:, ENV], lowest, row_infos[:, EDITS].copy()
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
        plan = self.prepared.plan
        for check in plan.checks:
            check(reading)
        if plan.terminated is not None:
            reading.end_episodes_at(plan.terminated)
        leaves = dict(zip(self.prepared.filled, filled, strict=True))
        for index, spec in enumerate(plan.record.specs):
            if index in leaves:
                continue
            reading.reads_handles = self.prepared.handles.get(index, -1) >= 0
            node = plan.outputs[index]
            is_known = node is plan.terminated
            leaf = dense_copy(reading.kept(node)) if is_known else reading.value(node, HERE)
            wanted = (len(reading.row_infos), 1, *spec.shape)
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
