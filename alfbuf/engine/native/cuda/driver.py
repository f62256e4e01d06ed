"""The engine on a GPU. It lays a store and its calls out as the structs of buffer.cuh.

The index lies in managed memory, so whatever is not a write, a batch or an update runs as it does
for any accelerator, under a lock that waits for the GPU.
"""

import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from alfbuf.engine import interface as words
from alfbuf.engine.array import ArrayEngine
from alfbuf.engine.interface import DONE, REFUSED, Program
from alfbuf.engine.native.cuda.control import Control
from alfbuf.engine.native.cuda.inputs import Inputs, broadcast
from alfbuf.engine.native.words import (
    Words,
    column_words,
    ending_words,
    index_words,
    level_words,
    padded,
    program_words,
    row_bytes,
)
from alfbuf.engine.pace import Pace
from alfbuf.engine.plan import MOST_SHARES, Plan, Rule, Weighting
from alfbuf.errors import AlfbufError
from alfbuf.nest.structure import describe_path
from alfbuf.specs import TensorSpec
from alfbuf.store.gpu_lock import GpuLock
from alfbuf.store.inputs import as_distinct_env_ids
from alfbuf.store.live import FANOUT, tree_levels
from alfbuf.store.store import Store
from alfbuf.system.gpu import THREADS, Launch
from alfbuf.system.memory import Array

SOURCE = Path(__file__).with_name("kernels.cuh")
KERNELS = (
    *("check_write", "copy_write", "commit_write"),
    *("survey", "draw", "fill"),
    *("check_update", "set_priorities", "add_up_level"),
)
MOST_POINTERS = 256
_MOST_BLOCKS, _UNIT = 1024, 16  # A large GPU runs about so many at once. A thread copies so much.
_INTEGER, _DOUBLE = TensorSpec((), torch.int64), TensorSpec((), torch.float64)


class Turn(NamedTuple):
    """A call's place on the GPU. If it `is_deferred`, it reads nothing back."""

    stream: int
    is_deferred: bool
    is_captured: bool


class _Kind(NamedTuple):
    """A plan on the GPU. `units` is the most that one piece copies for a row."""

    address: int
    pieces: int
    units: int
    roots: Array
    words: Words


class CudaEngine(ArrayEngine):
    """If `reads_back` is set to False, every fault is deferred."""

    def __init__(self, store: Store, weighting: Weighting | None, pace: Pace | None) -> None:
        super().__init__(store, weighting, pace)
        assert isinstance(store.lock, GpuLock)
        self.lock, self.reads_back, self._gpu = store.lock, True, store.lock.gpu
        self._gpu.load(SOURCE, KERNELS)
        lock = weakref.proxy(self.lock)
        self.control = control = Control(store.device, lambda: lock.take_turn())
        self.lock.raise_fault = control.read_back  # type: ignore[assignment]
        for setting in weighting or ():
            control.index_of(setting)
        self._words, self._caches = Words(self._gpu.copy_of), dict[Any, Array]()
        self._weighted: Array | None = None
        self._names = [*map(describe_path, store.record.paths)]
        self._units = max(-(-row_bytes(spec) // _UNIT) for spec in store.record.specs)
        self._levels = len(tree_levels(store.max_length)) - 1
        columns = [
            (rows.data_ptr(), rows[:1].nbytes, rows[:1, :1].nbytes, rows[:1, :1].nbytes)
            for rows in store.columns
        ]
        state, live = store.state, store.live.arrays
        self._struct = self._words.pack(
            *(*index_words(store), len(columns), self._words.pack_each(columns)),
            *(*ending_words(store), *column_words(state.get("priorities"))),
            *(state.get("largest_priority"), state["generator"]),
            *(live["signals"], live["horizon"], live["edits"], *level_words(store.max_length)),
            *(control.words.data_ptr(), self._gpu.allocate(8 * store.envs)),
            self._gpu.allocate(4 * store.envs * store.max_length) if weighting else None,
        )
        self._buffer = self._struct.ctypes.data
        # Every kernel takes the call's struct, and a level of the trees.
        self._call_words = np.zeros(16 + MOST_POINTERS, np.int64)
        self._each_level = np.arange(16, dtype=np.int64)
        levels = self._each_level.ctypes.data + 8 * self._each_level
        self._parameters = np.column_stack(
            np.broadcast_arrays(self._call_words.ctypes.data, levels)
        )
        self._first_parameters = self._parameters.ctypes.data

    def take_turn(self, is_nested: bool) -> Turn:
        """Under `lock.for_launches`. For a holder of the whole lock, no call is deferred."""
        stream, is_captured = self.lock.take_turn()
        return Turn(stream, is_captured or not (self.reads_back or is_nested), is_captured)

    def prepare(self, plan: Plan) -> Program:
        store, gpu, packer = self.store, self._gpu, Words(self._gpu.copy_of)
        with self.lock:
            specs, index_of = store.record.specs, self.control.index_of
            program, filled, pieces = program_words(packer, plan, specs, index_of, None)
            caches = [self._cache(plan.rule, bool(plan.choice.beta), -1)]
            caches += [self._cache(plan.rule, False, index_of(s.steps)) for s in plan.choice.shares]
            size, trees = store.envs // plan.groups, len(caches) * plan.groups
            levels = tree_levels(size)
            sums = gpu.allocate(8 * trees * levels[-1]).view(np.float64)
            struct = packer.pack(
                *(program, *padded(caches, 1 + MOST_SHARES), *level_words(size), sums),  # type: ignore[arg-type]
                gpu.allocate(8 * trees * (size + -size % FANOUT)),
                gpu.copy_of(np.full(trees * levels[1], 0xFF, np.uint8)),
                *(gpu.allocate(4 * len(sums)), gpu.allocate(8 * plan.groups)),
            )
        units = max((p.taken * -(-row_bytes(specs[p.leaf]) // _UNIT) for p in pieces), default=1)
        roots = sums.reshape(trees, -1)[: plan.groups, levels[-2]]
        kind = _Kind(struct.ctypes.data, len(pieces), max(units, 1), roots, packer)
        return Program(plan, filled, np.zeros(plan.groups), (kind, struct))

    def draw(self, program: Program, picks: Array, mode: int) -> int:
        """Only finds the masses: `make_batch` draws."""
        kind: _Kind = program.code[0]
        with self.lock:
            survey = "survey", self.store.envs, 1 + len(program.plan.choice.shares)
            self._launch(self.take_turn(True), [kind.address, 0, 0], [survey])
            self._gpu.synchronize()
            program.masses[:] = kind.roots
        return DONE

    def make_batch(
        self, turn: Turn, program: Program, size: int, given: Any, tensors: Sequence[torch.Tensor]
    ) -> AlfbufError | None:
        """Fills `tensors`: the picks, the spans, the fields of `BatchInfo`, and the outputs."""
        kind, plan = program.code[0], program.plan
        rows = plan.groups * size * (plan.window.burn_in + plan.window.length)
        fields = [kind.address, turn.is_deferred, size, *_addresses([given, *tensors])]
        survey = "survey", self.store.envs, 1 + len(plan.choice.shares)
        fill = "fill", rows * kind.units, kind.pieces + 1
        self._launch(turn, fields, [survey, ("draw", plan.groups * size, 1), fill])
        return None if turn.is_deferred else self.control.read_back()

    def append(
        self, record: Any, env_ids: Any, mode: int, final: Any, priorities: Any, extents: Any
    ) -> int:
        store, endings = self.store, self.store.schema.endings
        is_converted, is_whole = mode & words.CONVERTED, bool(mode & words.WHOLE_EPISODE)
        may_end = bool(endings and endings.adds_final_rows and not is_converted)
        is_unusual = final is not None and not (may_end and _is_a_batch(final))
        if not is_converted and (is_unusual or (priorities is not None and not self.weighting)):
            return REFUSED
        if extents is not None:
            with self.lock:
                extents[words.FIRSTS] = store.next[env_ids]
                return self.append(record, env_ids, mode, final, priorities, None)
        is_nested = self.lock.held()
        with self.lock.for_launches:
            turn = self.take_turn(is_nested)
            inputs = Inputs(store.device, turn.is_deferred, turn.is_captured)
            opened = self._open_converted if is_converted else self._open
            ids, count, steps, leaves, values = opened(
                inputs, record, env_ids, mode, final, priorities
            )
            if mode & words.MUST_FIT and steps > store.max_length:
                return REFUSED
            if not count * steps:
                return DONE
            has_finals, needs_finals = final is not None, may_end and final is None
            is_checked = needs_finals or inputs.is_lossy is not None
            is_checked |= not is_converted and (inputs.is_there(env_ids) or values is not None)
            fields = [
                turn.is_deferred,
                is_checked,
                needs_finals,
                count,
                steps,
                is_whole,
                has_finals,
            ]
            fields += _addresses([ids, values, inputs.is_lossy, *leaves])
            copy = "copy_write", count * (steps + has_finals) * self._units, len(store.columns)
            launches = [("check_write", count * steps, 1), copy, ("commit_write", count, 1)]
            self._launch(turn, fields, launches[not is_checked :])
            return self._finish(turn, is_checked or is_nested)

    def update(self, env_ids: Any, positions: Any, priorities: Any, mode: int) -> int:
        if not self.weighting:
            return REFUSED
        is_nested = self.lock.held()
        with self.lock.for_launches:
            turn = self.take_turn(is_nested)
            inputs = Inputs(self.store.device, turn.is_deferred, turn.is_captured)
            handles = [
                inputs.handle(*pair) for pair in (("env_ids", env_ids), ("positions", positions))
            ]
            if handles[0].shape != handles[1].shape:
                handles = broadcast(*handles)
            values = inputs.open("priorities", priorities, _DOUBLE, tuple(handles[0].shape))
            if not (count := values.numel()):
                return DONE
            launches = [(name, count, 1) for name in ("check_update", "set_priorities")]
            launches += [("add_up_level", count, 1)] * self._levels
            fields = [turn.is_deferred, count, *_addresses([*handles, values])]
            self._launch(turn, fields, launches, first_level=-2)
            return self._finish(turn, True)

    def _open(
        self, inputs: Inputs, record: Any, env_ids: Any, mode: int, final: Any, priorities: Any
    ) -> tuple[Any, int, int, list[torch.Tensor], Any]:
        """A write's ids, the counts of its envs and steps, its leaves, and its priorities."""
        store, ids, count = self.store, None, self.store.envs
        if inputs.is_there(env_ids):
            ids = inputs.handle("env_ids", env_ids)
            ids = inputs.open("env_ids", ids if ids.ndim else ids[None], _INTEGER, (-1,))
        elif env_ids is not None:
            ids = inputs.upload("env_ids", as_distinct_env_ids(env_ids, count), torch.int64)
        count = count if ids is None else len(ids)
        step = () if type(env_ids) is int else (count,)
        outer, leaves = (*step, -1) if mode & words.TIME_AXIS else step, []
        for name, spec, leaf in zip(
            self._names, store.record.specs, store.record.flatten(record), strict=True
        ):
            leaves.append(inputs.open(name, leaf, spec, outer))
            outer = leaves[0].shape[: len(outer)] if mode & words.TIME_AXIS else outer
        if final is not None and store.schema.endings:
            seen = store.record.part(store.schema.endings.observation)
            for spec, leaf in zip(seen.specs, seen.flatten(final), strict=True):
                leaves.append(inputs.open("final_observation", leaf, spec, step))
        if priorities is not None:
            priorities = inputs.open("priorities", priorities, _DOUBLE, step)
        return ids, count, outer[-1] if mode & words.TIME_AXIS else 1, leaves, priorities

    def _open_converted(
        self, inputs: Inputs, record: Any, env_ids: Any, mode: int, final: Any, priorities: Any
    ) -> tuple[Any, int, int, list[torch.Tensor], Any]:
        # Only their bytes matter, so no array needs its dtype put right.
        ids, values, *leaves = (
            None if each is None else inputs.upload("a write", each, torch.uint8)
            for each in (env_ids, priorities, *record, *(final or ()))
        )
        return ids, len(env_ids), record[0].shape[1], leaves, values  # type: ignore[return-value]

    def _launch(
        self,
        turn: Turn,
        fields: list[Any],
        launches: list[tuple[str, int, int]],
        first_level: int = 0,
    ) -> None:
        """Each launch is a kernel, how many threads have work, and in how many layers."""
        self._call_words[: 1 + len(fields)] = self._buffer, *fields
        first = self._first_parameters
        self._gpu.launch(
            [
                Launch(
                    name,
                    min(threads // THREADS + 1, _MOST_BLOCKS),
                    layers,
                    first + 16 * max(level, 0),
                )
                for level, (name, threads, layers) in enumerate(launches, first_level)
            ],
            turn.stream,
        )

    def _finish(self, turn: Turn, must_wait: bool) -> int:
        if must_wait and not turn.is_deferred and (error := self.control.read_back()):
            raise error
        return DONE

    def _cache(self, rule: Rule, is_weighted: bool, newest: int) -> Array:
        """The view for a rule. For a share, `newest` is the index of the setting of its steps."""
        if (key := (rule, is_weighted, newest)) not in self._caches:
            envs, length = self.store.envs, self.store.max_length
            levels, slots = tree_levels(length), length + -length % FANOUT
            sizes = [32, 8, 8, 8 * levels[-1], levels[1], 8 * slots * is_weighted]
            arrays = [self._gpu.allocate(envs * size) if size else None for size in sizes]
            self._caches[key] = self._words.pack(*arrays, self._weighted if is_weighted else None)
            if is_weighted:
                self._weighted = self._caches[key]
                self.control.set_weighted(self._weighted.ctypes.data)
        return self._caches[key]


def _addresses(tensors: Sequence[Any]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def _is_a_batch(final: Any) -> bool:
    """False for a sequence with an observation or None for each env."""
    return not (
        isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object)
    )
