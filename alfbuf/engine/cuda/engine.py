"""Adds and updates by the kernels. A call that they cannot make goes to the device engine.

The time of such a call is mostly Python's. So an add whose inputs need no converting takes a
*direct* path, which makes few Python calls and no `Call`.
"""

import functools
import itertools
import math
from collections.abc import Iterable

import torch

from alfbuf.engine import interface
from alfbuf.engine.cuda import structs
from alfbuf.engine.cuda.inputs import QuickMatcher, addresses_of, dense_copy
from alfbuf.engine.cuda.structs import MOST_BYTES_FOR_A_WARP, MOST_TENSORS, WARPS
from alfbuf.engine.device import phases
from alfbuf.engine.device.calls import Call, Fault
from alfbuf.engine.device.engine import DeviceEngine
from alfbuf.engine.device.inputs import Inputs
from alfbuf.engine.device.writing import Write
from alfbuf.engine.interface import BUSY, DONE, LOCK_WAIT_SECONDS, REFUSED
from alfbuf.engine.plan import EngineOptions
from alfbuf.nest.structure import Nest
from alfbuf.specs import TensorSpec, bytes_of
from alfbuf.store.store import Store
from alfbuf.store.tensors import zeros_on
from alfbuf.system.gpu import THREADS, Gpu, Parameters
from alfbuf.system.memory import Array
from alfbuf.typing import Integers, Numbers

_MOST_STEPS = 64  # A warp takes an env's steps one after another, so torch is faster for more.
_MOST_UPDATES = 2**31 - 1  # The kernels number the priorities of an update with an int32.
_TALLY_WORDS = 3  # The int32s of a `FaultTally` in buffer.cuh.
_LAST_FAULTS = 2  # The index of its field `last_faults`.

_INTEGER = TensorSpec((), torch.int64)
_PRIORITY_SPECS = {dtype: TensorSpec((), dtype) for dtype in (torch.float32, torch.float64)}


class CudaEngine(DeviceEngine):
    """A device engine that uses the kernels where it can.

    A call launches all its kernels without waiting. If the first one finds a fault, the next one
    stores nothing. With `sync`, the call then reads back the faults.

    Attributes:
        gpu: What launches the kernels.
        streams: The order of the buffer's calls on CUDA's streams.
        parameters: The memory for the kernels' parameters. Hold the lock to use it.
    """

    def __init__(self, store: Store, options: EngineOptions, gpu: Gpu) -> None:
        super().__init__(store, options)
        self.gpu = gpu
        self.streams = self._link.streams
        endings = store.schema.endings
        self._takes_finals = bool(endings and endings.adds_final_rows)
        self._observation = self._write_builder.observation
        self._final_leaves = self._write_builder.final_leaves if self._takes_finals else []
        self._matcher = QuickMatcher(store.record)
        self._final_matcher = QuickMatcher(self._observation)

        # The kernels take writes of up to this many steps for each env. With 0, they take none.
        self._most_steps = min(_MOST_STEPS, MOST_BYTES_FOR_A_WARP // max(store.row_bytes, 1))
        has_too_many_leaves = len(store.record.specs) + len(self._final_leaves) > MOST_TENSORS
        if has_too_many_leaves or self.state.moments:
            self._most_steps = 0

        self._tally = zeros_on(store.device, (_TALLY_WORDS,), torch.int32)
        self._last_faults = self._tally[_LAST_FAULTS]
        self._is_env_seen = zeros_on(store.device, (store.envs,), torch.int32)
        # The addresses of the tables of effects, by whether the write brings final observations.
        self._effect_tables = {False: 0, True: 0}
        if endings:
            for brings_final_rows in (False, True):
                effects = self.state.writer.effects_by_code(brings_final_rows)
                self._effect_tables[brings_final_rows] = self.upload_structs(effects)
        self.parameters = Parameters(self._describe_buffer())

    def upload_structs(self, items: Iterable[Iterable[int]]) -> int:
        """Puts an array of structs on the device for good. Returns its address, or 0 if empty."""
        words = tuple(int(word) for word in itertools.chain.from_iterable(items))
        return self.state.constants.uploaded(words, torch.int64).data_ptr() if words else 0

    def read_faults(self) -> list[Fault]:
        """Waits for the last launch that checked something, and returns the faults it found."""
        bits = int(self._last_faults)
        if not bits:
            return []
        return [fault for fault in Fault if bits & (1 << fault)]

    # Adding

    def append(
        self,
        record: Nest,
        env_ids: Integers | None,
        mode: int,
        final: Nest,
        priorities: Numbers | None,
        extents: Array | None,
    ) -> int:
        lock = self._link.launch_lock
        direct = None
        if not (mode & interface.CONVERTED or self.rate_limiter or lock.held()):
            direct = self._direct_write(record, env_ids, mode, final, priorities)
        if direct is None:
            return super().append(record, env_ids, mode, final, priorities, extents)
        self.store.runtime.require_writable()
        write, sources = direct
        append = functools.partial(self._append_direct, write, sources)
        return lock.call(append, LOCK_WAIT_SECONDS, BUSY)

    def write(self, call: Call, write: Write) -> list[Fault]:
        """Launches a write that the device engine has converted, if the kernels can take it.

        They cannot if the conversion added checks to `call`, as they would not see the results.
        """
        if call.has_checks or not 0 < write.time <= self._most_steps:
            return super().write(call, write)
        steps = len(write.leaves[0])
        values = list(write.leaves)
        specs = list(self.store.record.specs)
        if write.final_leaves:
            values += [write.final_leaves[leaf] for leaf in self._final_leaves]
            specs += self._observation.specs
        values = [value.contiguous() for value in values]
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
            effects=self._effect_tables[bool(write.final_leaves)],
            closes_episodes=write.closes_episodes,
            refuses_endings=False,
            is_checked=priorities is not None,
            is_deferred=call.is_deferred,
        )
        return self._launch_write(struct, sources, call.is_captured)

    def _direct_write(
        self,
        record: Nest,
        env_ids: Integers | None,
        mode: int,
        final: Nest,
        priorities: Numbers | None,
    ) -> tuple[structs.Write, list[int]] | None:
        """Returns a write and its sources, if the kernels can read a user's arguments in place."""
        store = self.store
        own_memory = self._write_builder.own_memory
        if final is not None and not self._takes_finals:
            return None
        values = self._matcher.leaves_of(record)

        # The env ids must be all envs, one int, or a tensor on the device.
        envs = store.envs
        outer: tuple[int, ...] = (envs,)
        env_ids_address = 0
        has_unchecked_ids = False
        if type(env_ids) is int and 0 <= env_ids < envs:
            envs = 1
            outer = ()
            all_ids = self.state.index.env_ids
            env_ids_address = all_ids.data_ptr() + all_ids.itemsize * env_ids
        elif env_ids is not None:
            envs = env_ids.numel() if type(env_ids) is torch.Tensor else 0
            outer = (envs,)
            addresses = addresses_of([env_ids], [_INTEGER], outer, store.device, own_memory)
            if not (envs and addresses):
                return None
            env_ids_address = addresses[0]
            has_unchecked_ids = True

        # The first leaf gives the length of the time axis.
        time = 1
        if mode & interface.TIME_AXIS:
            first_leaf = values[0]
            if type(first_leaf) is not torch.Tensor or first_leaf.ndim <= len(outer):
                return None
            time = first_leaf.size(len(outer))
            outer = (*outer, time)
        if not 0 < time <= min(self._most_steps, store.max_length):
            return None

        # One call finds the addresses of the leaves, the final observation and the priorities.
        specs = store.record.specs
        if final is not None:
            values = values + self._final_matcher.leaves_of(final)
            specs = specs + self._observation.specs
        are_doubles = False
        if priorities is not None:
            if type(priorities) is not torch.Tensor or priorities.dtype not in _PRIORITY_SPECS:
                return None
            if not self.state.priorities:
                return None
            are_doubles = priorities.dtype is torch.float64
            values = [*values, priorities]
            specs = [*specs, _PRIORITY_SPECS[priorities.dtype]]
        sources = addresses_of(values, specs, outer, store.device, own_memory)
        if not sources:
            return None
        priorities_address = 0 if priorities is None else sources.pop()

        refuses_endings = self._takes_finals and final is None
        write = structs.Write(
            envs=envs,
            time=time,
            env_ids=env_ids_address,
            priorities=priorities_address,
            are_doubles=are_doubles,
            effects=self._effect_tables[final is not None],
            closes_episodes=False,
            refuses_endings=refuses_endings,
            is_checked=priorities is not None or has_unchecked_ids or refuses_endings,
            is_deferred=not self.sync,
        )
        return write, sources

    def _append_direct(self, write: structs.Write, sources: list[int]) -> int:
        """Launches a direct write, and returns its status. The caller must hold the lock.

        It does the part of `run` that a call needs if it allocates nothing and has no `Call`.
        """
        is_captured = self.streams.follow_last_call()
        self.host_copy.push_if_changed(is_captured, is_held=False)
        if is_captured:
            self.host_copy.was_captured = True
            write = write._replace(is_deferred=True)
        faults = self._launch_write(write, sources, is_captured)
        return REFUSED if faults else DONE

    def _launch_write(
        self, write: structs.Write, sources: list[int], is_captured: bool
    ) -> list[Fault]:
        """Launches the kernels of a write. Returns the faults, if it reads any back."""
        host_copy = self.host_copy
        launches = []
        if write.is_checked:
            launches.append(("check_write", math.ceil(write.envs * write.time / THREADS)))
        launches.append(("make_write", math.ceil(write.envs / WARPS)))
        host_copy.note_write()
        self.gpu.launch(launches, self.streams.current, self.parameters, (*write, *sources))
        if write.is_checked:
            if write.is_deferred:  # The host cannot know whether the rows were stored.
                return []
            if faults := self.read_faults():
                return faults
        all_envs_got_rows = not (write.env_ids or is_captured)
        if all_envs_got_rows:
            host_copy.note_rows_for_all_envs(write.time)
        return []

    # Updating priorities

    def _update(
        self,
        call: Call,
        env_ids: Integers,
        positions: Integers,
        priorities: Numbers,
        is_converted: bool,
    ) -> int:
        update = self._direct_update(call, env_ids, positions, priorities)
        if update is None:
            inputs = Inputs(call, self.store.device)
            env_ids, positions = inputs.row_indices(env_ids, positions)
            priorities = inputs.priorities(priorities, tuple(env_ids.shape))
            env_ids = dense_copy(env_ids, torch.int64)
            positions = dense_copy(positions, torch.int64)
            priorities = dense_copy(priorities, torch.float64)
            update = structs.Update(
                total=priorities.numel(),
                is_deferred=call.is_deferred,
                env_ids=env_ids.data_ptr(),
                positions=positions.data_ptr(),
                priorities=priorities.data_ptr(),
                are_doubles=True,
            )
        if not 0 < update.total <= _MOST_UPDATES:
            return super()._update(call, env_ids, positions, priorities, is_converted)

        blocks = math.ceil(update.total / THREADS)
        launches = [("check_update", blocks), ("make_update", blocks)]
        self.host_copy.note_update()
        self.gpu.launch(launches, self.streams.current, self.parameters, update)
        faults = [] if call.is_deferred else self.read_faults()
        return self._refuse_update(faults, is_converted) if faults else DONE

    def _direct_update(
        self, call: Call, env_ids: Integers, positions: Integers, priorities: Numbers
    ) -> structs.Update | None:
        """Returns an update, if the kernels can read a user's arguments in place."""
        if type(priorities) is not torch.Tensor or priorities.dtype not in _PRIORITY_SPECS:
            return None
        if priorities.is_nested:  # It has no shape.
            return None
        values = (env_ids, positions, priorities)
        specs = (_INTEGER, _INTEGER, _PRIORITY_SPECS[priorities.dtype])
        addresses = addresses_of(values, specs, tuple(priorities.shape), self.store.device)
        if addresses is None:
            return None
        env_ids_address, positions_address, priorities_address = addresses
        return structs.Update(
            total=priorities.numel(),
            is_deferred=call.is_deferred,
            env_ids=env_ids_address,
            positions=positions_address,
            priorities=priorities_address,
            are_doubles=priorities.dtype is torch.float64,
        )

    # Describing the buffer to the kernels

    def _describe_buffer(self) -> structs.Buffer:
        store = self.store
        state = self.state
        index = state.index
        endings = store.schema.endings
        specs = store.record.specs
        final_sources = {leaf: len(specs) + rank for rank, leaf in enumerate(self._final_leaves)}
        leaves = [
            structs.Leaf(column.data_ptr(), bytes_of(spec), final_sources.get(leaf, -1))
            for leaf, (column, spec) in enumerate(zip(store.flat_columns, specs, strict=True))
        ]
        buffer = structs.Buffer(
            envs=store.envs,
            max_length=store.max_length,
            marks_final_rows=index.marks_final_rows,
            phase_after_gap=phases.phase_after_gap(bool(endings and endings.takes_final_rows)),
            leaves=self.upload_structs(leaves),
            leaf_count=len(leaves),
            terminated=endings.terminated if endings else -1,
            truncated=endings.truncated if endings else -1,
            cursor_table=index.cursor_table.data_ptr(),
            marked_positions=index.marked_positions.data_ptr() if index.has_row_table else 0,
            episode_rows=index.episode_rows.data_ptr() if endings else 0,
            episode_table=index.episode_table.data_ptr() if endings else 0,
            cut_stops=index.cut_stops.data_ptr() if endings else 0,
            generator=state.generator.words.data_ptr(),
            is_fault_free=state.is_fault_free.data_ptr(),
            tally=self._tally.data_ptr(),
            is_env_seen=self._is_env_seen.data_ptr(),
        )
        priorities = state.priorities
        if not priorities:
            return buffer
        return buffer._replace(
            priorities=priorities.priorities.data_ptr(),
            weights=priorities.weights.data_ptr(),
            largest=priorities.largest.data_ptr(),
            eps=priorities.eps.data_ptr(),
            alpha=priorities.alpha.data_ptr(),
            largest_root=priorities.largest_root.data_ptr(),
            smallest_mass=priorities.smallest_mass.data_ptr(),
            last_writers=priorities.last_writers.data_ptr(),
        )
