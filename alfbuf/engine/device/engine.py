"""The device engine's calls: their lock, their inputs, and when they read back."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, TypeVarTuple

import numpy as np
import torch

from alfbuf.caching import cached_property
from alfbuf.engine import interface as words
from alfbuf.engine.device.calls import Call, Fault, error_for
from alfbuf.engine.device.constants import IN_COMPILED_GRAPH
from alfbuf.engine.device.host_copy import HostCopy
from alfbuf.engine.device.inputs import Inputs
from alfbuf.engine.device.online import sample_online
from alfbuf.engine.device.sampling import Sample
from alfbuf.engine.device.selection import Given, Selection
from alfbuf.engine.device.state import DeviceState
from alfbuf.engine.device.windows import Info
from alfbuf.engine.device.writing import Write
from alfbuf.engine.interface import BUSY, DONE, LOCK_WAIT_SECONDS, REFUSED, Engine, PreparedPlan
from alfbuf.engine.native.host import HostEngine
from alfbuf.engine.plan import DrawRule, EngineOptions, Plan, Setting, Statistics, setting_watchers
from alfbuf.errors import InvalidValueError, ShapeError, UnsupportedError
from alfbuf.nest.structure import describe_path
from alfbuf.store import index as stored
from alfbuf.store import tensors
from alfbuf.store.inputs import as_distinct_env_ids
from alfbuf.store.runtime import HAS_DROPS
from alfbuf.store.store import CALLS, Store
from alfbuf.system.memory import Array
from alfbuf.system.signals import run_uninterrupted

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")
Value = TypeVar("Value")


class _Kept(NamedTuple, Generic[Value]):
    """Something that holds until the index changes, or the stream does."""

    value: Value
    moment: Hashable


class DeviceEngine(Engine):
    """Runs a store whose rows are tensors.

    With `sync`, a call reads back once if it has anything to check. If that finds a fault, the call
    is REFUSED and made again the slow way, so each error is worded in one place, on the host.
    """

    def __init__(self, store: Store, needs: EngineOptions) -> None:
        super().__init__(store, needs.weighting, needs.rate_limiter)
        assert store.link
        self.sync = needs.sync
        self._link = store.link
        with torch.inference_mode(False):
            self.state = DeviceState(store, store.link.streams, needs)
        self.host_copy = HostCopy(store, self.state)
        self._all_clear = self.state.all_clear.unbind()
        self._names = [describe_path(path) for path in store.record.paths]
        self._own_memory = {column.untyped_storage().data_ptr() for column in store.flat_columns}
        self._own_memory.discard(0)  # as on "meta"
        self._last_selection: _Kept[tuple[Plan, Selection]] | None = None
        self._last_info: _Kept[Info] | None = None
        if self.state.priorities:
            for setting in needs.weighting or ():
                self.state.constants.follow(setting, self.state.priorities.weigh_all)
        store.link.attach(self, self.host_copy)
        setting_watchers.add(self)

    @cached_property
    def driver(self) -> HostEngine:
        return HostEngine(self.store, None, None)

    @property
    def own_bytes(self) -> int:
        return self.state.nbytes

    def is_surely_full(self) -> bool:
        return self.host_copy.fewest_rows >= self.store.max_length

    def check(self) -> None:
        with self.store.cursor_lock:
            self.host_copy.raise_faults()

    def before_assignment(self, setting: Setting) -> None:
        if self.state.constants.followers_of(setting):
            with self._link.launch_lock:
                if self._link.streams.take_turn():
                    raise UnsupportedError(
                        f"{setting.name} cannot be assigned while a CUDA graph is captured, since "
                        "each replay would assign it again: assign it between replays"
                    )

    def assigned(self, setting: Setting) -> None:
        """Called after each assignment to any part."""
        for refresh in self.state.constants.followers_of(setting):
            with self._link.launch_lock:
                self._link.streams.take_turn()
                refresh()

    def run(
        self,
        function: Callable[[Call, *Arguments], Result],
        *arguments: *Arguments,
        may_defer: bool = True,
    ) -> Result:
        """Calls `function` in its turn, on the current stream."""
        lock = self._link.launch_lock
        is_held = lock.held()
        with lock:
            return self._run_locked(is_held, may_defer, function, arguments)

    def run_unless_busy(
        self,
        if_busy: Result,
        function: Callable[[Call, *Arguments], Result],
        *arguments: *Arguments,
    ) -> Result:
        """As `run`, for a caller who has a timeout to keep if another thread holds the lock."""
        lock = self._link.launch_lock
        locked = functools.partial(self._run_locked, lock.held(), True, function, arguments)
        return lock.call(locked, LOCK_WAIT_SECONDS, if_busy)

    def _run_locked(
        self,
        was_held: bool,
        may_defer: bool,
        function: Callable[[Call, *Arguments], Result],
        arguments: tuple[*Arguments],
    ) -> Result:
        is_captured = self._link.streams.take_turn()
        self.host_copy.push_if_changed(is_captured, was_held)
        self.host_copy.was_captured |= is_captured
        is_deferred = is_captured or (may_defer and not self.sync)
        call = Call(self._all_clear, is_deferred, is_captured)
        if is_captured:
            with self._link.streams.keeping_memory():
                return function(call, *arguments)
        result = function(call, *arguments)
        if was_held:  # Its holder goes on to use the host's arrays.
            self.host_copy.pull(wants_rows=True, is_outermost=False)
        return result

    def may_have_drops(self, call: Call) -> bool:
        """A graph has to be ready for episodes that are dropped after its capture."""
        has_drops = call.is_captured or bool(self.store.runtime.signals[HAS_DROPS])
        return has_drops and self.state.index.has_episodes

    def append(
        self, record: Any, env_ids: Any, mode: int, final: Any, priorities: Any, extents: Any
    ) -> int:
        self.store.runtime.require_writable()
        if mode & words.CONVERTED:
            write = record, env_ids, mode, final, priorities, extents
            return self.store.cursor_lock.call(
                lambda: self._append_converted(*write), LOCK_WAIT_SECONDS, BUSY
            )
        if self.rate_limiter or not self._is_usual(final, priorities):
            return REFUSED
        return self.run_unless_busy(BUSY, self._append, record, env_ids, mode, final, priorities)

    def update(self, env_ids: Any, positions: Any, priorities: Any, mode: int) -> int:
        self.store.runtime.require_writable()
        if not self.state.priorities:
            return REFUSED
        is_converted = bool(mode & words.CONVERTED)
        return self.run(self._update, env_ids, positions, priorities, is_converted)

    def prepare(self, plan: Plan) -> PreparedPlan:
        on_host = None
        if plan.choice.first_undrawn:
            choice = DrawRule(first_undrawn=plan.choice.first_undrawn)
            on_host = self.driver.prepare(plan._replace(outputs=[], choice=choice))
        return PreparedPlan(plan, [], np.zeros(plan.groups), on_host)

    def mean_and_std(self, statistics: Statistics) -> tuple[torch.Tensor, torch.Tensor]:
        moments = self.state.moments
        assert moments
        return self.run(lambda _: moments.mean_and_std())

    def select(self, call: Call, plan: Plan) -> Selection:
        """The valid anchors now. Those of a buffer that only serves samples are found once."""
        last = self._recall(self._last_selection)
        if last and last[0] is plan:
            return last[1]
        state = self.state
        selection = Selection(state, plan, self.may_have_drops(call))
        self._last_selection = None if plan.choice.beta else self._keep((plan, selection))
        return selection

    def begin_sample(self, call: Call, plan: Plan, size: int, given: Given | None = None) -> Sample:
        """Draws `size` anchors for each group, or takes the given ones that are valid."""
        self.host_copy.note_draw()
        selection = self.select(call, plan)
        is_sure = self.surely_has_anchors(call, plan)
        return Sample(self.store, self.state, call, plan, selection, size, given, is_sure)

    def surely_has_anchors(self, call: Call, plan: Plan) -> bool:
        """Whether the host knows that every group has a valid anchor."""
        rule = plan.rule
        index = self.state.index
        has_enough_rows = self.host_copy.fewest_rows > rule.behind + rule.ahead
        return has_enough_rows and not (index.has_episodes or plan.choice.beta or call.is_captured)

    def remember(self, info: Info) -> None:
        """So that an update of this batch's own anchors need not check them, or look them up."""
        self._last_info = self._keep(info)

    def undo_draw(self) -> None:
        """Takes the generator back, so that a draw that failed has changed nothing."""
        with self.store.cursor_lock:
            self.store.state["generator"][CALLS] -= 1
            self.store.publish()

    def draw(self, prepared: PreparedPlan, anchor_infos: Array, mode: int) -> int:
        return self._draw_for_host(prepared, anchor_infos, None, mode, are_given=False)

    def read(
        self, prepared: PreparedPlan, anchor_infos: Array, row_infos: Array, outputs: Any, mode: int
    ) -> int:
        return self._draw_for_host(prepared, anchor_infos, row_infos, mode, are_given=True)

    def sample(
        self, prepared: PreparedPlan, anchor_infos: Array, row_infos: Array, outputs: Any, mode: int
    ) -> int:
        if prepared.plan.choice.first_undrawn:
            locked = functools.partial(sample_online, self, prepared, anchor_infos, row_infos, mode)
            return self.store.lock.call(locked, LOCK_WAIT_SECONDS, BUSY)
        return self._draw_for_host(prepared, anchor_infos, row_infos, mode, are_given=False)

    def take(self, count: int, outputs: Sequence[Array]) -> int:
        raise AssertionError("a queue is shared, and so lies on the host")

    def gather(
        self, leaves: Sequence[int], env_ids: Array, positions: Array, outputs: Any, edits: Any
    ) -> bool:
        """`read_rows` has copied the rows itself, and asks only if they are intact."""
        if edits is None:
            return True
        store = self.store
        with store.cursor_lock:
            is_stored = store.oldest[env_ids, None] <= positions.reshape(len(env_ids), -1)
            return bool(is_stored.all() and (store.runtime.edits[env_ids] == edits).all())

    def given(self, env_ids: Array, positions: Array, groups: int) -> Given:
        handles = np.stack([env_ids, positions]).reshape(2, groups, -1)
        return Given(*tensors.upload(handles, torch.int64, self.store.device))

    def _moment(self) -> Hashable:
        return self.host_copy.changes, self._link.streams.current, self._link.streams.capture

    def _keep(self, value: Value) -> _Kept[Value] | None:
        return None if IN_COMPILED_GRAPH.get() else _Kept(value, self._moment())

    def _recall(self, kept: _Kept[Value] | None) -> Value | None:
        # A replay can change the index between any two calls that are not in one graph.
        if kept is None or (self.host_copy.was_captured and not self._link.streams.capture):
            return None
        return kept.value if kept.moment == self._moment() else None

    def _is_usual(self, final: Any, priorities: Any) -> bool:
        """False if the host has to refuse these, or to pick final observations out of a list."""
        if priorities is not None and not self.state.priorities:
            return False
        if final is None:
            return True
        endings = self.store.schema.endings
        is_one_each = isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object)
        return bool(endings and endings.adds_final_rows) and not is_one_each

    def _append(
        self, call: Call, record: Any, env_ids: Any, mode: int, final: Any, priorities: Any
    ) -> int:
        try:
            write = self._open(call, record, env_ids, mode, final, priorities)
        except InvalidValueError:
            if call.is_captured:
                raise
            return REFUSED
        if mode & words.MUST_FIT and write.time > self.store.max_length:
            return REFUSED
        if not len(write.leaves[0]):
            return DONE
        endings = self.store.schema.endings
        if endings and endings.adds_final_rows and final is None:
            self.state.writer.require_no_endings(call, write)
        return REFUSED if self.write(call, write) else DONE

    def write(self, call: Call, write: Write) -> list[Fault]:
        """Makes a write, unless the call reads back some faults, which it gives."""
        host_copy = self.host_copy
        self.state.writer.append(call, write, host_copy.may_restart, self.may_have_drops(call))
        if faults := call.faults():
            return faults
        host_copy.note_write()
        call.commit()
        if write.env_ids is None and not (call.may_be_refused or call.is_captured):
            host_copy.fewest_rows += write.time
            host_copy.may_restart = False
        return []

    def _open(
        self, call: Call, record: Any, env_ids: Any, mode: int, final: Any, priorities: Any
    ) -> Write:
        """A caller's arguments as a write."""
        store = self.store
        inputs = Inputs(call, store.device, self._own_memory)
        ids = self._open_env_ids(call, inputs, env_ids)
        envs = store.envs if ids is None else len(ids)
        batch_shape = () if type(env_ids) is int else (envs,)
        outer = (*batch_shape, -1) if mode & words.TIME_AXIS else batch_shape
        leaves = []
        for name, spec, value in zip(
            self._names, store.record.specs, store.record.flatten(record), strict=True
        ):
            leaf = inputs.values(name, value, spec, outer)
            outer = tuple(leaf.shape[: len(outer)])
            leaves.append(_with_one_axis(leaf, len(outer)))
        final_leaves = None
        if final is not None and store.schema.endings:
            observation = store.record.part(store.schema.endings.observation)
            final_leaves = {
                store.record.indices[path]: _with_one_axis(
                    inputs.values("final_observation", value, spec, batch_shape), len(batch_shape)
                )
                for path, spec, value in zip(
                    observation.paths, observation.specs, observation.flatten(final), strict=True
                )
            }
        if priorities is not None:
            priorities = inputs.priorities(priorities, batch_shape).reshape(-1)
        time = outer[-1] if mode & words.TIME_AXIS else 1
        return Write(leaves, ids, time, final_leaves, priorities)

    def _open_env_ids(self, call: Call, inputs: Inputs, env_ids: Any) -> torch.Tensor | None:
        """None stands for all envs, in order."""
        if env_ids is None:
            return None
        if inputs.is_on_device(env_ids):
            ids = inputs.integers("env_ids", env_ids)
            if ids.ndim > 1:
                raise ShapeError(f"env_ids: expected one axis, got shape {tuple(ids.shape)}")
            ids = ids.reshape(-1)
            return self.state.writer.check_env_ids(call, ids)
        return self._known_env_ids(inputs, as_distinct_env_ids(env_ids, self.store.envs))

    def _known_env_ids(self, inputs: Inputs, ids: Array) -> torch.Tensor | None:
        """For distinct ids on the host. A run of envs needs no transfer."""
        if not (len(ids) and (np.diff(ids) == 1).all()):
            return inputs.integers("env_ids", ids)
        return (
            None if len(ids) == self.store.envs else self.state.index.env_ids[ids[0] : ids[-1] + 1]
        )

    def _append_converted(
        self, leaves: Any, env_ids: Array, mode: int, final: Any, priorities: Any, extents: Any
    ) -> int:
        """Under the lock: a write that the host has checked, whose envs may differ in length."""
        store = self.store
        steps = leaves[0].shape[1]
        lengths = np.full(len(env_ids), steps) if extents is None else extents[words.LENGTHS]
        if status := self.admit_write(env_ids, lengths, steps, mode):
            return status
        if extents is not None:
            extents[words.FIRSTS] = store.next[env_ids]

        def write_each_length(call: Call) -> None:
            inputs = Inputs(call, store.device)
            for time in np.unique(lengths[lengths > 0]).tolist():
                some = slice(None) if (lengths == time).all() else np.flatnonzero(lengths == time)
                write = self._uploaded(inputs, leaves, final, priorities, some, time)
                write = write._replace(env_ids=self._known_env_ids(inputs, env_ids[some]))
                if mode & words.WHOLE_EPISODE:
                    self._write_episode(call, write, env_ids)
                elif faults := self.write(call, write):
                    raise error_for(faults)

        run_uninterrupted(lambda: self.run(write_each_length, may_defer=False))
        return DONE

    def _uploaded(
        self, inputs: Inputs, leaves: Any, final: Any, priorities: Any, some: Any, time: int
    ) -> Write:
        """The first `time` steps of some of a converted write's envs."""
        record = self.store.record
        endings = self.store.schema.endings
        rows = [
            inputs.upload(leaf[some, :time], spec.dtype).flatten(0, 1)
            for leaf, spec in zip(leaves, record.specs, strict=True)
        ]
        final_leaves = None
        if final is not None and endings:
            observation = record.part(endings.observation)
            final_leaves = {
                record.indices[path]: inputs.upload(leaf[some], spec.dtype)
                for path, spec, leaf in zip(
                    observation.paths, observation.specs, final, strict=True
                )
            }
        if priorities is not None:
            priorities = inputs.upload(priorities[some, :time], self.state.constants.real).flatten()
        return Write(rows, None, time, final_leaves, priorities)

    def _write_episode(self, call: Call, write: Write, env_ids: Array) -> None:
        """A whole episode begins after a cut. A final row that was awaited may still come."""
        store = self.store
        may_get_final_row = self.store.runtime.writers.may_get_final_row
        if write.priorities is not None and self.state.priorities:
            self.state.priorities.weigh(call, write.priorities)
            if faults := call.faults():
                raise error_for(faults)
        store.expect_final_rows(env_ids)
        remaining_doubts = may_get_final_row[env_ids]
        may_get_final_row[env_ids] = False
        if (store.cursors[stored.PHASE, env_ids] != stored.CLOSED).any():
            with store.lock:
                store.index.mark_cut(env_ids)
        store.set_cursor(stored.PHASE, env_ids, stored.CLOSED)
        self.write(call, _with_final_row(write)._replace(closes_episodes=True))
        self.host_copy.pull(wants_rows=False, is_outermost=False)
        may_get_final_row[env_ids] = remaining_doubts
        self.host_copy.push()

    def _update(
        self, call: Call, env_ids: Any, positions: Any, priorities: Any, is_converted: bool
    ) -> int:
        table = self.state.priorities
        assert table
        inputs = Inputs(call, self.store.device)
        info = self._recall(self._last_info)
        is_stored = None
        if info and info.gave(env_ids, positions):
            values = inputs.priorities(priorities, tuple(env_ids.shape))
            rows = info.anchors.rows.view(-1)
        else:
            ids, places = inputs.handles(env_ids, positions)
            values = inputs.priorities(priorities, tuple(ids.shape))
            rows, is_stored = table.find_rows(call, ids.reshape(-1), places.reshape(-1))
        if not len(rows):
            return DONE
        order = self.state.constants.counting(len(rows), torch.int32)
        table.update(call, rows, values.reshape(-1), is_stored, order)
        faults = call.faults()
        if is_converted and faults == [Fault.BAD_PRIORITY]:  # too large only for this device
            raise error_for(faults)
        if faults:
            return REFUSED
        self.host_copy.note_update()
        call.commit()
        return DONE

    def _draw_for_host(
        self,
        prepared: PreparedPlan,
        anchor_infos: Array,
        row_infos: Array | None,
        mode: int,
        are_given: bool,
    ) -> int:
        """For the parts that need a batch's rows on the host. It fills no output."""
        plan = prepared.plan
        count = anchor_infos.size // words.ANCHOR_INFO_WORDS

        def draw(call: Call) -> int:
            selection = self.select(call, plan)
            prepared.masses[:] = tensors.as_array(selection.candidates.masses)[:, 0]
            lacks_weight = plan.choice.beta and not selection.has_anchors().all()
            if lacks_weight and selection.has_priorities().all():
                return REFUSED
            status = self.admit_draw(count, bool(prepared.masses.all()), mode)
            if status or not count:
                return status
            given = None
            if are_given:
                given = self.given(
                    anchor_infos[..., words.ENV], anchor_infos[..., words.POSITION], plan.groups
                )
            sample = self.begin_sample(call, plan, count // plan.groups, given)
            if are_given and not (mode & words.REDRAW or sample.were_all_given()):
                return REFUSED
            sample.copy_to_host(anchor_infos, row_infos)
            if self.rate_limiter and mode & words.COUNTED:
                self.rate_limiter.note_draw(count)
            return DONE

        return self.store.cursor_lock.call(
            lambda: self.run(draw, may_defer=False), LOCK_WAIT_SECONDS, BUSY
        )


def _with_one_axis(leaf: torch.Tensor, outer_axes: int) -> torch.Tensor:
    """`leaf`, with that many first axes made into one."""
    if outer_axes == 1:
        return leaf
    return leaf.flatten(0, 1) if outer_axes else leaf[None]


def _with_final_row(write: Write) -> Write:
    """One env's write, whose final observation, if it has one, has become one more row."""
    if write.final_leaves is None:
        return write
    leaves = []
    for index, leaf in enumerate(write.leaves):
        steps = tensors.as_signed(leaf)
        row = write.final_leaves.get(index)
        row = torch.zeros_like(steps[:1]) if row is None else tensors.as_signed(row)
        leaves.append(torch.cat([steps, row]).view(leaf.dtype))
    priorities = write.priorities
    if priorities is not None:
        priorities = torch.cat([priorities, priorities[-1:]])
    return Write(leaves, write.env_ids, write.time + 1, None, priorities)
