"""Adds and updates by the kernels. What they do not cover goes on to the torch engine."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import torch

from alfbuf.engine import interface as words
from alfbuf.engine.cuda import structs
from alfbuf.engine.cuda.inputs import QuickMatcher, addresses_of, dense_copy
from alfbuf.engine.cuda.structs import BYTES_FOR_A_WARP, MOST_TENSORS, WARPS
from alfbuf.engine.device import phases
from alfbuf.engine.device.calls import Call, Fault, error_for
from alfbuf.engine.device.engine import DeviceEngine
from alfbuf.engine.device.inputs import Inputs
from alfbuf.engine.device.writing import Write
from alfbuf.engine.interface import BUSY, DONE, LOCK_WAIT_SECONDS, REFUSED
from alfbuf.engine.native.words import row_bytes
from alfbuf.engine.plan import EngineOptions
from alfbuf.specs import TensorSpec
from alfbuf.store.store import Store
from alfbuf.store.tensors import zeros_on
from alfbuf.system.gpu import THREADS, Gpu, Parameters

_MOST_STEPS = 64  # A warp takes an env's steps one after another.
_MOST_UPDATES = 2**31 - 1
_TALLY_WORDS = 3

_INTEGER = TensorSpec((), torch.int64)
_REALS = {dtype: TensorSpec((), dtype) for dtype in (torch.float32, torch.float64)}


class CudaEngine(DeviceEngine):
    """With `sync`, a call reads its verdict after its last launch, which a fault makes do nothing.

    Attributes:
        parameters: use them under the lock.
    """

    def __init__(self, store: Store, needs: EngineOptions, gpu: Gpu) -> None:
        super().__init__(store, needs)
        self.gpu = gpu
        self.streams = self._link.streams
        endings = store.schema.endings
        record = store.record
        self._takes_finals = bool(endings and endings.adds_final_rows)
        self._observation = record.part(endings.observation if endings else None)
        self._matcher = QuickMatcher(record)
        self._final_matcher = QuickMatcher(self._observation)
        self._final_leaves = []
        if self._takes_finals:
            self._final_leaves = [record.indices[path] for path in self._observation.paths]
        self._most_steps = min(_MOST_STEPS, BYTES_FOR_A_WARP // max(store.row_bytes, 1))
        has_many_leaves = len(record.specs) + len(self._final_leaves) > MOST_TENSORS
        if has_many_leaves or self.state.moments:
            self._most_steps = 0

        self._scratch = zeros_on(store.device, (_TALLY_WORDS + store.envs,), torch.int32)
        self._verdict = self._scratch[_TALLY_WORDS - 1]
        self._effects = {brings: self._table_of_effects(brings) for brings in (False, True)}
        self.parameters = Parameters(self._describe())

    def table_of(self, rows: Iterable[Iterable[int]]) -> int:
        """The address of a lasting array of structs on the device."""
        values = tuple(map(int, itertools.chain.from_iterable(rows)))
        return self.state.constants.uploaded(values, torch.int64).data_ptr() if values else 0

    def read_faults(self) -> list[Fault]:
        """Waits for the last call that was checked."""
        verdict = int(self._verdict)
        return [fault for fault in Fault if verdict >> fault & 1] if verdict else []

    def append(
        self, record: Any, env_ids: Any, mode: int, final: Any, priorities: Any, extents: Any
    ) -> int:
        """Inputs that need no converting go straight to the launch."""
        lock = self._link.launch_lock
        plain = None
        if not (mode & words.CONVERTED or self.rate_limiter or lock.held()):
            plain = self._plain_write(record, env_ids, mode, final, priorities)
        if plain is None:
            return super().append(record, env_ids, mode, final, priorities, extents)
        self.store.runtime.require_writable()
        return lock.call(functools.partial(self._append_plain, *plain), LOCK_WAIT_SECONDS, BUSY)

    def write(self, call: Call, write: Write) -> list[Fault]:
        """For inputs that the torch engine has converted. It keeps those that it is checking."""
        if call.has_checks or not 0 < write.time <= self._most_steps:
            return super().write(call, write)
        steps = len(write.leaves[0])
        finals = write.final_leaves or {}
        values = [*write.leaves, *(finals[leaf] for leaf in self._final_leaves if finals)]
        values = [value.contiguous() for value in values]
        specs = [*self.store.record.specs, *(self._observation.specs if finals else ())]
        sources = addresses_of(values, specs, (steps,), self.store.device)
        if sources is None:
            return super().write(call, write)
        env_ids = None if write.env_ids is None else dense_copy(write.env_ids, torch.int64)
        priorities = None
        if self.state.priorities and write.priorities is not None:
            priorities = dense_copy(write.priorities, torch.float64)
        struct = structs.Write(
            envs=steps // write.time,
            time=write.time,
            env_ids=0 if env_ids is None else env_ids.data_ptr(),
            priorities=0 if priorities is None else priorities.data_ptr(),
            are_doubles=True,
            effects=self._effects[bool(finals)],
            closes_episodes=write.closes_episodes,
            refuses_endings=False,
            is_checked=priorities is not None,
            is_deferred=call.is_deferred,
        )
        return self._launch_write(struct, sources, call.is_captured)

    def _plain_write(
        self, record: Any, env_ids: Any, mode: int, final: Any, priorities: Any
    ) -> tuple[structs.Write, list[int]] | None:
        """A write and its sources, if the kernels can take a caller's arguments as they are."""
        store = self.store
        device = self.store.device
        own_memory = self._own_memory
        if final is not None and not self._takes_finals:
            return None
        values = self._matcher.leaves_of(record)

        envs = store.envs
        ids = 0
        batch_shape: tuple[int, ...] = (envs,)
        has_unseen_ids = False
        if type(env_ids) is int and 0 <= env_ids < envs:
            envs = 1
            batch_shape = ()
            ids = self.state.index.env_ids.data_ptr() + 8 * env_ids
        elif env_ids is not None:
            envs = env_ids.numel() if type(env_ids) is torch.Tensor else 0
            batch_shape = (envs,)
            found = addresses_of([env_ids], [_INTEGER], batch_shape, device, own_memory)
            if not (envs and found):
                return None
            ids = found[0]
            has_unseen_ids = True

        time = 1
        outer = batch_shape
        if mode & words.TIME_AXIS:
            if type(values[0]) is not torch.Tensor or values[0].ndim <= len(batch_shape):
                return None
            time = values[0].size(len(batch_shape))
            outer = (*batch_shape, time)
        if not 0 < time <= min(self._most_steps, store.max_length):
            return None

        specs = store.record.specs
        if final is not None:
            values = values + self._final_matcher.leaves_of(final)
            specs = specs + self._observation.specs
        if priorities is not None:
            is_real = type(priorities) is torch.Tensor and priorities.dtype in _REALS
            if not (is_real and self.state.priorities):
                return None
            values = [*values, priorities]
            specs = [*specs, _REALS[priorities.dtype]]
        if not (sources := addresses_of(values, specs, outer, device, own_memory)):
            return None
        given = 0 if priorities is None else sources.pop()
        refuses_endings = self._takes_finals and final is None
        write = structs.Write(
            envs=envs,
            time=time,
            env_ids=ids,
            priorities=given,
            are_doubles=bool(given) and priorities.dtype is torch.float64,
            effects=self._effects[final is not None],
            closes_episodes=False,
            refuses_endings=refuses_endings,
            is_checked=bool(given) or has_unseen_ids or refuses_endings,
            is_deferred=not self.sync,
        )
        return write, sources

    def _append_plain(self, write: structs.Write, sources: list[int]) -> int:
        """What `run` does under the lock, for a call that allocates nothing and needs no `Call`."""
        is_captured = self.streams.take_turn()
        self.host_copy.push_if_changed(is_captured, is_held=False)
        if is_captured:
            self.host_copy.was_captured = True
            write = write._replace(is_deferred=True)
        return REFUSED if self._launch_write(write, sources, is_captured) else DONE

    def _launch_write(
        self, write: structs.Write, sources: list[int], is_captured: bool
    ) -> list[Fault]:
        host_copy = self.host_copy
        launches = [("make_write", -(-write.envs // WARPS))]
        if write.is_checked:
            launches.insert(0, ("check_write", -(-write.envs * write.time // THREADS)))
        host_copy.note_write()
        self.gpu.launch(launches, self.streams.current, self.parameters, (*write, *sources))
        if write.is_checked:
            if write.is_deferred:
                return []
            if faults := self.read_faults():
                return faults
        if not (write.env_ids or is_captured):
            host_copy.fewest_rows += write.time
            host_copy.may_restart = False
        return []

    def _update(
        self, call: Call, env_ids: Any, positions: Any, priorities: Any, is_converted: bool
    ) -> int:
        found = None
        if type(priorities) is torch.Tensor and priorities.dtype in _REALS:
            specs = _INTEGER, _INTEGER, _REALS[priorities.dtype]
            found = addresses_of((env_ids, positions, priorities), specs, None, self.store.device)
        if found is None:
            inputs = Inputs(call, self.store.device)
            env_ids, positions = inputs.handles(env_ids, positions)
            priorities = inputs.priorities(priorities, tuple(env_ids.shape))
            env_ids = dense_copy(env_ids, torch.int64)
            positions = dense_copy(positions, torch.int64)
            priorities = dense_copy(priorities, torch.float64)
            found = [env_ids.data_ptr(), positions.data_ptr(), priorities.data_ptr()]
        total = priorities.numel()
        if not 0 < total <= _MOST_UPDATES:
            return super()._update(call, env_ids, positions, priorities, is_converted)

        are_doubles = priorities.dtype is torch.float64
        update = structs.Update(total, call.is_deferred, found[0], found[1], found[2], are_doubles)
        blocks = -(-total // THREADS)
        launches = [("check_update", blocks), ("make_update", blocks)]
        self.host_copy.note_update()
        self.gpu.launch(launches, self.streams.current, self.parameters, update)
        faults = [] if call.is_deferred else self.read_faults()
        if is_converted and faults == [Fault.BAD_PRIORITY]:
            raise error_for(faults)
        return REFUSED if faults else DONE

    def _table_of_effects(self, brings_final_rows: bool) -> int:
        endings = self.store.schema.endings
        if not endings:
            return 0
        marks_final_rows = self.state.index.marks_final_rows
        layout = phases.Layout(endings.final_rows, brings_final_rows, marks_final_rows)
        return self.table_of(zip(*phases.effects_table(layout), strict=True))

    def _describe(self) -> structs.Buffer:
        store = self.store
        state = self.state
        index = self.state.index
        endings = store.schema.endings
        specs = store.record.specs
        finals = {leaf: len(specs) + at for at, leaf in enumerate(self._final_leaves)}
        leaves = [
            structs.Leaf(column.data_ptr(), row_bytes(spec), finals.get(leaf, -1))
            for leaf, (column, spec) in enumerate(zip(store.flat_columns, specs, strict=True))
        ]
        buffer = structs.Buffer(
            envs=store.envs,
            max_length=store.max_length,
            marks_final_rows=index.marks_final_rows,
            phase_after_gap=phases.phase_after_gap(bool(endings and endings.takes_final_rows)),
            leaves=self.table_of(leaves),
            leaf_count=len(leaves),
            terminated=endings.terminated if endings else -1,
            truncated=endings.truncated if endings else -1,
            cursor_table=index.cursor_table.data_ptr(),
            marked_positions=index.row_table[0].data_ptr() if len(index.row_table) else 0,
            episode_rows=index.row_table[1].data_ptr() if endings else 0,
            episode_table=index.episode_table.data_ptr() if endings else 0,
            cut_stops=index.cut_stops.data_ptr() if endings else 0,
            generator=state.generator.words.data_ptr(),
            all_clear=state.all_clear.data_ptr(),
            tally=self._scratch.data_ptr(),
            is_named=self._scratch[_TALLY_WORDS:].data_ptr(),
        )
        if not (priorities := state.priorities):
            return buffer
        return buffer._replace(
            priorities=priorities.table[0].data_ptr(),
            weights=priorities.weights.data_ptr(),
            largest=priorities.largest.data_ptr(),
            eps=priorities.shifts[1].data_ptr(),
            alpha=priorities.exponents[1].data_ptr(),
            largest_root=priorities.largest_root.data_ptr(),
            smallest_mass=priorities.smallest_mass.data_ptr(),
            last_writers=priorities.last_writers.data_ptr(),
        )
