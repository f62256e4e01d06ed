"""Making the batches of one plan: allocating outputs, calling the engine, and finishing them."""

import contextlib
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import torch

from alfbuf.engine import randomness
from alfbuf.engine.interface import (
    ANCHOR_INFO_WORDS,
    BUSY,
    BUSY_BUT_COUNTED,
    COUNTED,
    DONE,
    EDITS,
    ENV,
    IS_REAL,
    KEYED,
    LOCK_WAIT_SECONDS,
    NEEDS_NO_DECODING,
    POSITION,
    REDRAW,
    ROW_INFO_WORDS,
    SEED,
    TO_FIRST,
    Engine,
    PreparedPlan,
)
from alfbuf.engine.native import _host
from alfbuf.engine.outputs import OutputAllocator
from alfbuf.engine.plan import Plan
from alfbuf.engine.reading import HERE, OverrunError, Reading, refuse_terminated
from alfbuf.errors import NoSpaceError, ShapeError
from alfbuf.specs import bytes_of
from alfbuf.store.inputs import as_count
from alfbuf.store.tensors import as_array, assign, dense_copy, is_host, move_all
from alfbuf.system.forks import call_with_one_thread_if_forked
from alfbuf.system.memory import Array, require_memory

if TYPE_CHECKING:
    from alfbuf.engine.device.batch_maker import DeviceBatch
# A function with the signature of `Engine.sample` and `Engine.read`.
EngineCall: TypeAlias = Callable[[PreparedPlan, Array, Array, list[Array], int], int]

_INT64 = np.dtype(np.int64)
_RETRIES_WITHOUT_LOCK = 1  # How often an overrun batch is read again before the lock is taken.
_UNCHECKED_BYTES = 2**26  # A smaller batch is made without asking how much memory is left.
_new_tuple = tuple.__new__  # It makes a named tuple without running its constructor's Python.


class RawBatch(NamedTuple):
    """The result of one attempt at a batch, before its leaves are packed into a nest.

    Attributes:
        status: The engine's status. The other fields mean something only if it is DONE.
        leaves: One tensor ``[*groups, B, *time, ...]`` for each output of the plan.
        anchor_infos: int64 ``[*groups, B, ANCHOR_INFO_WORDS]``.
        row_infos: int64 ``[*groups, B, *time, ROW_INFO_WORDS]``.
    """

    status: int
    leaves: list[torch.Tensor]
    anchor_infos: Array
    row_infos: Array


def anchor_infos_at(env_ids: Array, positions: Array) -> Array:
    """Returns the infos of the anchors ``[N]``, with 0 in every word but ENV and POSITION."""
    anchor_infos = np.zeros((len(env_ids), ANCHOR_INFO_WORDS), _INT64)
    anchor_infos[:, ENV] = env_ids
    anchor_infos[:, POSITION] = positions
    return anchor_infos


def reshaped(raw_batch: RawBatch, shape: tuple[int, ...]) -> RawBatch:
    """Returns the batch with its first axis, that of the anchors, reshaped to `shape`."""
    status, leaves, anchor_infos, row_infos = raw_batch
    return RawBatch(
        status,
        [leaf.reshape(shape + leaf.shape[1:]) for leaf in leaves],
        anchor_infos.reshape(shape + anchor_infos.shape[1:]),
        row_infos.reshape(shape + row_infos.shape[1:]),
    )


class BatchMaker:
    """Makes the batches of one plan.

    The engine fills the outputs that it can. Python then *finishes* the batch, if that is needed:
    it computes the outputs that pass through users' code, and decodes byte fields.

    Args:
        engine: The buffer's engine.
        plan: The kind of batch.
        is_grouped: Whether batches have a first axis for the plan's groups.
        has_time_axis: Whether batches have an axis for the rows of a window.
        pinned: Whether outputs on the host lie in pinned memory.

    Attributes:
        prepared: The plan as the engine runs it.
        groups: The shape of the group axis, which is ``()`` if there is none.
        time: The shape of the time axis, which is ``()`` if there is none.
    """

    def __init__(
        self, engine: Engine, plan: Plan, *, is_grouped: bool, has_time_axis: bool, pinned: bool
    ) -> None:
        engine.store.reseed_for_rank()  # The process group may be younger than the buffer.
        prepared = engine.prepare(plan)
        self.engine = engine
        self.plan = plan
        self.prepared = prepared
        self.groups = (plan.groups,) if is_grouped else ()
        self.time = (plan.window.width,) if has_time_axis else ()
        self._pinned = pinned

        filled_specs = [prepared.plan.record.specs[index] for index in prepared.filled]
        decoded_specs = [plan.record.specs[index] for index in prepared.handles]
        self._filled_allocator = OutputAllocator(filled_specs)
        self._decoded_allocator = OutputAllocator(decoded_specs)

        has_unfilled_outputs = len(prepared.filled) < len(prepared.plan.outputs)
        self._needs_reading = bool(has_unfilled_outputs or plan.terminated or plan.checks)
        self._needs_finishing = bool(self._needs_reading or prepared.handles or plan.relabelling)
        self._sample_bytes = self._host_bytes_per_sample()
        self._size_that_fits = _UNCHECKED_BYTES // self._sample_bytes

    def make(
        self,
        size: int,
        mode: int,
        call: EngineCall,
        reread_mode: int = REDRAW,
        given: Array | None = None,
    ) -> RawBatch:
        """Tries once to make a batch.

        Args:
            size: The number of samples in each group.
            mode: The mode for `call`.
            call: `Engine.sample`, `Engine.read`, or a function that does what they do.
            reread_mode: The mode of the `Engine.read` that follows if a writer overruns the batch
                while it is being finished.
            given: If it is not None, `call` gets a copy of these anchor infos.
        """
        if size > self._size_that_fits:
            self.require_memory(size)
        outer = (*self.groups, size, *self.time)
        if given is None:
            anchor_infos = _host.new_array((*self.groups, size, ANCHOR_INFO_WORDS), _INT64)
        else:
            anchor_infos = given.copy()
        row_infos = _host.new_array((*outer, ROW_INFO_WORDS), _INT64)
        arrays, leaves = self._filled_allocator.make(outer, self._pinned)
        status = call(self.prepared, anchor_infos, row_infos, arrays, mode)
        if self._needs_finishing and status == DONE:
            status, leaves = self._finish_or_reread(
                anchor_infos, row_infos, arrays, leaves, reread_mode
            )
            if status == BUSY and mode & COUNTED:
                status = BUSY_BUT_COUNTED
        return _new_tuple(RawBatch, (status, leaves, anchor_infos, row_infos))

    def draw(self, size: int) -> "DeviceBatch | None":
        """Returns a batch that was made on the device alone, or None if `make` has to make it."""
        return None

    def at(self, env_ids: Array, positions: Array) -> RawBatch:
        """Reads the batch at the anchors ``[N]``. It is REFUSED or EMPTY if one is not valid."""
        if not len(env_ids):
            return self._empty_batch()
        return self._read_given(anchor_infos_at(env_ids, positions), 0)

    def keyed_at(self, anchor_infos: Array) -> RawBatch:
        """Reads the batch at one or more anchors, as `at` does, but reproducibly.

        Its random numbers follow from the first anchor's SEED, and not from the store's generator.
        """
        store = self.engine.store
        if store.on_host:
            return self._read_given(anchor_infos, KEYED)
        env_ids = anchor_infos[:, ENV]
        positions = anchor_infos[:, POSITION]
        uses_random_numbers = self.plan.relabelling or self.plan.needs_host
        if not uses_random_numbers:
            return self.at(env_ids, positions)
        with randomness.keyed(store, anchor_infos[0, SEED]):
            return self.at(env_ids, positions)

    def require_memory(self, size: int) -> None:
        """Raises `NoSpaceError` unless the host's memory can hold a batch of `size` samples.

        Reading the system's limits is slow, so `make` does not ask again for a size that fitted.
        """
        try:
            require_memory(as_count("batch_size", size) * self._sample_bytes)
        except NoSpaceError as error:
            raise self._too_large_error(size, error) from None
        self._size_that_fits = max(self._size_that_fits, size)

    def _host_bytes_per_sample(self) -> int:
        """Returns the host memory that the infos and outputs of one sample in each group take."""
        specs = [self.plan.record.specs[index] for index in self.prepared.handles]
        if is_host(self.engine.store.device):
            specs += self.prepared.plan.record.specs
        value_bytes = sum(bytes_of(spec) for spec in specs)
        row_bytes = _INT64.itemsize * ROW_INFO_WORDS + value_bytes
        anchor_bytes = _INT64.itemsize * ANCHOR_INFO_WORDS
        return self.plan.groups * (anchor_bytes + math.prod(self.time) * row_bytes)

    def _too_large_error(self, size: int, cause: Exception) -> NoSpaceError:
        samples = f"windows of {self.time[0]:,} rows" if self.time else "steps"
        arguments = "batch_size, batch_length or burn_in" if self.time else "batch_size"
        return NoSpaceError(
            f"a batch of {self.plan.groups * size:,} {samples} does not fit: {cause}. "
            f"Pass a smaller {arguments}, or fewer fields"
        )

    def _empty_batch(self) -> RawBatch:
        outer = (0, *self.time)
        _, leaves = OutputAllocator(self.plan.record.specs).make(outer, pinned=False)
        return RawBatch(
            DONE,
            move_all(leaves, self.engine.store.device),
            np.empty((0, ANCHOR_INFO_WORDS), _INT64),
            np.empty((*outer, ROW_INFO_WORDS), _INT64),
        )

    def _read_given(self, anchor_infos: Array, mode: int) -> RawBatch:
        """Reads exactly these anchors, and tries again for as long as the buffer is BUSY."""
        size = len(anchor_infos)
        raw_batch = self.make(size, mode, self.engine.read, reread_mode=0, given=anchor_infos)
        if raw_batch.status != BUSY:
            return raw_batch

        def attempt(is_stopped: bool) -> int:
            nonlocal raw_batch
            raw_batch = self.make(size, mode, self.engine.read, reread_mode=0, given=anchor_infos)
            return raw_batch.status

        self.engine.retry(attempt, None)
        return raw_batch

    def _finish_or_reread(
        self,
        anchor_infos: Array,
        row_infos: Array,
        arrays: list[Array],
        filled: list[torch.Tensor],
        reread_mode: int,
    ) -> tuple[int, list[torch.Tensor]]:
        """Finishes a batch, and reads it again if a writer overruns it meanwhile.

        The last attempt holds the lock, so that no writer can overrun it. `arrays` and `filled`
        are the outputs that the engine fills, and share their memory.

        Returns:
            A status, and the batch's leaves if that is DONE.
        """
        try:
            return DONE, self._finish(anchor_infos, row_infos, filled)
        except OverrunError:
            pass

        def reread() -> tuple[int, list[torch.Tensor]]:
            status = self.engine.read(self.prepared, anchor_infos, row_infos, arrays, reread_mode)
            if status != DONE:
                return status, []
            return DONE, self._finish(anchor_infos, row_infos, filled)

        for _ in range(_RETRIES_WITHOUT_LOCK):
            with contextlib.suppress(OverrunError):
                return reread()
        if_busy: tuple[int, list[torch.Tensor]] = (BUSY, [])
        return self.engine.store.lock.call(reread, LOCK_WAIT_SECONDS, if_busy)

    def _finish(
        self, anchor_infos: Array, row_infos: Array, filled: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        """Returns all the leaves, given those that the engine filled. May raise `OverrunError`."""
        leaves = filled
        if self.plan.refuses_terminated:
            refuse_terminated(self.engine, row_infos)
        if self._needs_reading:
            reading = Reading(self.engine, self.plan.window, anchor_infos, row_infos, self._pinned)
            with contextlib.closing(reading):
                leaves = call_with_one_thread_if_forked(
                    self._compute_unfilled, reading, row_infos.shape[:-1], filled
                )
        if self.prepared.rewards:
            leaves = self.prepared.rewards.finish(self.engine.native_engine, leaves, row_infos)
        if self.prepared.handles:
            leaves = self._resolve_handles(leaves, row_infos)
        return leaves

    def _compute_unfilled(
        self, reading: Reading, outer: tuple[int, ...], filled: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        """Returns every output ``[*outer, ...]``, computing those that the engine did not fill."""
        plan = self.prepared.plan
        for check in plan.checks:
            check(reading)
        if plan.terminated is not None:
            reading.end_episodes_at(plan.terminated)
        leaves = dict(zip(self.prepared.filled, filled, strict=True))
        for index, spec in enumerate(plan.record.specs):
            if index in leaves:
                continue
            stored_leaf = self.prepared.handles.get(index)
            reading.reads_handles = stored_leaf not in (None, NEEDS_NO_DECODING)
            node = plan.outputs[index]
            if node is plan.terminated:  # It was computed above, and a user's code is slow.
                leaf = dense_copy(reading.kept(node))
            else:
                leaf = reading.value(node, HERE)
            promised_shape = (len(reading.row_infos), 1, *spec.shape)
            if leaf.shape != promised_shape or leaf.dtype is not spec.dtype:
                raise ShapeError(
                    f"field {plan.record.paths[index]!r}: output_spec promises {spec.dtype} of "
                    f"shape {promised_shape}, and the transforms gave {leaf.dtype} of shape "
                    f"{tuple(leaf.shape)}"
                )
            if plan.window.boundary == "pad":
                leaf = assign(leaf, ~reading.has_flag(IS_REAL), None)
            leaves[index] = leaf.reshape(*outer, *spec.shape)
        return [leaves[index] for index in range(len(leaves))]

    def _resolve_handles(self, leaves: list[torch.Tensor], row_infos: Array) -> list[torch.Tensor]:
        """Returns the leaves with the values of byte fields in the place of their handles."""
        outputs = self.prepared.handles.keys()
        stored_leaves = list(self.prepared.handles.values())
        arrays, values = self._decoded_allocator.make(row_infos.shape[:-1], self._pinned)
        handles = [as_array(leaves[index]) for index in outputs]
        row_infos = row_infos.reshape(-1, ROW_INFO_WORDS)
        # Rows are evicted oldest first, so the lowest row that a sample may have read is checked.
        lowest = row_infos[:, POSITION] + np.maximum(
            row_infos[:, TO_FIRST], -self.plan.rule.reach_behind
        )
        env_ids = row_infos[:, ENV]
        edits = row_infos[:, EDITS].copy()
        if not self.engine.read_values(stored_leaves, handles, arrays, env_ids, lowest, edits):
            raise OverrunError
        resolved = dict(zip(outputs, values, strict=True))
        return [resolved.get(index, leaf) for index, leaf in enumerate(leaves)]
