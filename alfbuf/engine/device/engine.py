"""The device engine's calls: how each takes the lock, and when it waits for the device."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar, TypeVarTuple

import numpy as np
import torch

from alfbuf.caching import cached_property
from alfbuf.engine import interface
from alfbuf.engine.device.calls import Call, Fault, error_for
from alfbuf.engine.device.constants import IN_COMPILED_GRAPH
from alfbuf.engine.device.host_copy import HostCopy
from alfbuf.engine.device.inputs import Inputs
from alfbuf.engine.device.online import sample_online
from alfbuf.engine.device.sampling import DrawnBatch
from alfbuf.engine.device.selection import AnchorSampler, GivenAnchors
from alfbuf.engine.device.state import DeviceState
from alfbuf.engine.device.windows import DeviceBatchInfo
from alfbuf.engine.device.write_arguments import ConvertedWrite, WriteBuilder, with_final_row
from alfbuf.engine.device.writing import Write
from alfbuf.engine.interface import BUSY, DONE, LOCK_WAIT_SECONDS, REFUSED, Engine, PreparedPlan
from alfbuf.engine.native.host import HostEngine
from alfbuf.engine.plan import DrawRule, EngineOptions, Plan, Setting, Statistics, setting_watchers
from alfbuf.errors import InvalidValueError, UnsupportedError
from alfbuf.nest.structure import Nest
from alfbuf.store import index as stored
from alfbuf.store import tensors
from alfbuf.store.generator import CALLS
from alfbuf.store.runtime import HAS_DROPS
from alfbuf.store.store import Store
from alfbuf.system.memory import Array
from alfbuf.system.signals import run_uninterrupted
from alfbuf.typing import Integers, Numbers

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")
Value = TypeVar("Value")


class _Cached(NamedTuple, Generic[Value]):
    """A value that is good only while `DeviceEngine._version` is still `version`."""

    value: Value
    version: Hashable


class DeviceEngine(Engine):
    """The engine for a store whose rows are tensors on a device.

    With `sync`, a call that has anything to check reads back once. If that finds a fault, the call
    is REFUSED. The buffer then checks the inputs on the host, so each error is worded in one place.
    Without `sync`, calls are deferred, as `Call` describes.

    Attributes:
        sync: Whether calls wait for the results of their checks.
        state: The engine's tensors.
        host_copy: What keeps the store's arrays on the host in step with those tensors.
    """

    def __init__(self, store: Store, options: EngineOptions) -> None:
        super().__init__(store, options.weighting, options.rate_limiter)
        assert store.device_link
        self.sync = options.sync
        self._link = store.device_link
        with torch.inference_mode(False):
            self.state = DeviceState(store, store.device_link.streams, options)
        self.host_copy = HostCopy(store, self.state)
        self._write_builder = WriteBuilder(store, self.state)
        self._is_fault_free = self.state.is_fault_free.unbind()
        self._last_sampler: _Cached[AnchorSampler] | None = None
        self._last_info: _Cached[DeviceBatchInfo] | None = None
        if self.state.priorities and options.weighting:
            for setting in options.weighting:
                self.state.constants.on_assignment(setting, self.state.priorities.weigh_all)
        store.device_link.attach(self, self.host_copy)
        setting_watchers.add(self)

    @cached_property
    def native_engine(self) -> HostEngine:
        return HostEngine(self.store, None, None)

    @property
    def own_bytes(self) -> int:
        return self.state.nbytes

    def is_surely_full(self) -> bool:
        return self.host_copy.fewest_rows >= self.store.max_length

    def check(self) -> None:
        with self.store.cursor_lock:
            self.host_copy.raise_faults()

    def mean_and_std(self, statistics: Statistics) -> tuple[torch.Tensor, torch.Tensor]:
        moments = self.state.moments
        assert moments
        return self.run(lambda _: moments.mean_and_std())

    # Settings

    def before_assignment(self, setting: Setting) -> None:
        """Raises if the device has a copy of `setting`, and a CUDA graph is being captured."""
        if not self.state.constants.callbacks_for(setting):
            return
        with self._link.launch_lock:
            is_captured = self._link.streams.follow_last_call()
            if is_captured:
                raise UnsupportedError(
                    f"{setting.name} cannot be assigned while a CUDA graph is captured, since "
                    "each replay would assign it again: assign it between replays"
                )

    def assigned(self, setting: Setting) -> None:
        """Updates the tensors that depend on `setting`, which has just been assigned."""
        for callback in self.state.constants.callbacks_for(setting):
            with self._link.launch_lock:
                self._link.streams.follow_last_call()
                callback()

    # Running a call

    def run(
        self,
        function: Callable[[Call, *Arguments], Result],
        *arguments: *Arguments,
        may_defer: bool = True,
    ) -> Result:
        """Returns ``function(call, *arguments)`` for a new `Call`, under the lock.

        The function's operations go to the current stream, after those of all earlier calls. With
        `may_defer` false, the call reads back its checks even without `sync`.
        """
        lock = self._link.launch_lock
        was_held = lock.held()
        with lock:
            return self._run_locked(was_held, may_defer, function, arguments)

    def run_unless_busy(
        self,
        if_busy: Result,
        function: Callable[[Call, *Arguments], Result],
        *arguments: *Arguments,
    ) -> Result:
        """Does `run`, but returns `if_busy` if another thread keeps the lock for too long."""
        lock = self._link.launch_lock
        run_locked = functools.partial(self._run_locked, lock.held(), True, function, arguments)
        return lock.call(run_locked, LOCK_WAIT_SECONDS, if_busy)

    def may_have_drops(self, call: Call) -> bool:
        """Says whether `call` has to allow for dropped episodes.

        A captured call always has to, since episodes may be dropped before the graph is replayed.
        """
        has_drops = call.is_captured or bool(self.store.runtime.signals[HAS_DROPS])
        return has_drops and self.state.index.has_episodes

    def _run_locked(
        self,
        was_held: bool,
        may_defer: bool,
        function: Callable[[Call, *Arguments], Result],
        arguments: tuple[*Arguments],
    ) -> Result:
        """Does the work of `run`. `was_held` says whether its caller held the lock already."""
        is_captured = self._link.streams.follow_last_call()
        self.host_copy.push_if_changed(is_captured, was_held)
        is_deferred = is_captured or (may_defer and not self.sync)
        call = Call(self._is_fault_free, is_deferred, is_captured)
        if is_captured:
            self.host_copy.was_captured = True
            with self._link.streams.keeping_memory():
                return function(call, *arguments)
        result = function(call, *arguments)
        if was_held:  # The caller goes on to use the host's arrays.
            self.host_copy.pull(wants_rows=True, is_outermost=False)
        return result

    def _version(self) -> Hashable:
        """Returns a value that changes whenever the index, the stream or the capture does."""
        return self.host_copy.changes, self._link.streams.current, self._link.streams.capture

    def _cache(self, value: Value) -> _Cached[Value] | None:
        return None if IN_COMPILED_GRAPH.get() else _Cached(value, self._version())

    def _if_current(self, cached: _Cached[Value] | None) -> Value | None:
        """Returns the cached value if it is still good, or else None."""
        # Once there is a graph, a replay can change the index between any two calls outside it.
        may_have_replayed = self.host_copy.was_captured and not self._link.streams.capture
        if cached is None or may_have_replayed or cached.version != self._version():
            return None
        return cached.value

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
        self.store.runtime.require_writable()
        if mode & interface.CONVERTED:
            assert isinstance(env_ids, np.ndarray)
            assert priorities is None or isinstance(priorities, np.ndarray | torch.Tensor)
            converted = ConvertedWrite(record, env_ids, final, priorities)
            append = functools.partial(self._append_converted, converted, mode, extents)
            return self.store.cursor_lock.call(append, LOCK_WAIT_SECONDS, BUSY)
        # The rate limiter works on the host's cursors, which only a converted write fetches.
        if self.rate_limiter or not self._write_builder.can_take(final, priorities):
            return REFUSED
        return self.run_unless_busy(
            BUSY, self._append_unconverted, record, env_ids, mode, final, priorities
        )

    def write(self, call: Call, write: Write) -> list[Fault]:
        """Stages a write in `call`, and commits it if its checks pass.

        Returns:
            The checks that failed, in which case nothing has changed. A deferred call cannot know
            them, and so returns none. Its commit then does nothing on the device if one failed.
        """
        host_copy = self.host_copy
        self.state.writer.append(call, write, host_copy.may_restart, self.may_have_drops(call))
        if faults := call.read_faults():
            return faults
        host_copy.note_write()
        call.commit()
        all_envs_got_rows = write.env_ids is None and not (call.may_be_refused or call.is_captured)
        if all_envs_got_rows:
            host_copy.note_rows_for_all_envs(write.time)
        return []

    def _append_unconverted(
        self,
        call: Call,
        record: Nest,
        env_ids: Integers | None,
        mode: int,
        final: Nest,
        priorities: Numbers | None,
    ) -> int:
        """Makes a write from a user's own arguments, and returns its status."""
        try:
            write = self._write_builder.from_arguments(
                call, record, env_ids, mode, final, priorities
            )
        except InvalidValueError:
            if call.is_captured:  # The host cannot look at the inputs during a capture.
                raise
            return REFUSED
        if mode & interface.MUST_FIT and write.time > self.store.max_length:
            return REFUSED
        if len(write.leaves[0]) == 0:
            return DONE
        endings = self.store.schema.endings
        if endings and endings.adds_final_rows and final is None:
            self.state.writer.require_no_endings(call, write)
        faults = self.write(call, write)
        return REFUSED if faults else DONE

    def _append_converted(self, converted: ConvertedWrite, mode: int, extents: Array | None) -> int:
        """Makes a write that the host has checked. The caller must hold the cursor lock."""
        env_ids = converted.env_ids
        steps = converted.leaves[0].shape[1]
        lengths = np.full(len(env_ids), steps) if extents is None else extents[interface.LENGTHS]
        status = self.admit_write(env_ids, lengths, steps, mode)
        if status != DONE:
            return status
        if extents is not None:
            extents[interface.FIRSTS] = self.store.next[env_ids]

        def write_each_length(call: Call) -> None:
            # A `Write` gives all its envs the same number of rows.
            for time in np.unique(lengths[lengths > 0]).tolist():
                has_length = lengths == time
                envs = slice(None) if has_length.all() else np.flatnonzero(has_length)
                write = self._write_builder.from_converted(call, converted, envs, time)
                if mode & interface.WHOLE_EPISODE:
                    self._write_whole_episode(call, write, env_ids)
                elif faults := self.write(call, write):
                    raise error_for(faults)

        run_uninterrupted(lambda: self.run(write_each_length, may_defer=False))
        return DONE

    def _write_whole_episode(self, call: Call, write: Write, env_ids: Array) -> None:
        """Cuts the env's open episode, and then writes a whole episode after it.

        If the episode that was cut still awaited its final row, that row may come afterwards.
        """
        store = self.store
        if write.priorities is not None and self.state.priorities:
            # Bad priorities must raise before the open episode is cut.
            self.state.priorities.weigh(call, write.priorities)
            if faults := call.read_faults():
                raise error_for(faults)

        # The new episode's first row must not be taken for the awaited final row.
        store.expect_final_rows(env_ids)
        may_get_final_row = store.runtime.writers.may_get_final_row
        awaited_final_row = may_get_final_row[env_ids]
        may_get_final_row[env_ids] = False
        if (store.cursors[stored.PHASE, env_ids] != stored.CLOSED).any():
            with store.lock:
                store.index.mark_cut(env_ids)
        store.set_cursor(stored.PHASE, env_ids, stored.CLOSED)

        self.write(call, with_final_row(write)._replace(closes_episodes=True))
        self.host_copy.pull(wants_rows=False, is_outermost=False)
        may_get_final_row[env_ids] = awaited_final_row
        self.host_copy.push()

    # Updating priorities

    def update(self, env_ids: Integers, positions: Integers, priorities: Numbers, mode: int) -> int:
        self.store.runtime.require_writable()
        if not self.state.priorities:
            return REFUSED
        is_converted = bool(mode & interface.CONVERTED)
        return self.run(self._update, env_ids, positions, priorities, is_converted)

    def remember(self, info: DeviceBatchInfo) -> None:
        """Keeps a batch's info, so that an update at its own anchors need not look them up."""
        self._last_info = self._cache(info)

    def _update(
        self,
        call: Call,
        env_ids: Integers,
        positions: Integers,
        priorities: Numbers,
        is_converted: bool,
    ) -> int:
        table = self.state.priorities
        assert table
        inputs = Inputs(call, self.store.device)
        info = self._if_current(self._last_info)
        if info and info.has_unchanged_anchors(env_ids, positions):
            values = inputs.priorities(priorities, tuple(info.env_ids.shape))
            rows = info.anchors.rows.view(-1)
            is_stored = None
        else:
            env_ids, positions = inputs.row_indices(env_ids, positions)
            values = inputs.priorities(priorities, tuple(env_ids.shape))
            rows, is_stored = table.find_rows(call, env_ids.reshape(-1), positions.reshape(-1))
        if len(rows) == 0:
            return DONE
        order = self.state.constants.arange(len(rows), torch.int32)
        table.update(call, rows, values.reshape(-1), is_stored, order)
        if faults := call.read_faults():
            return self._refuse_update(faults, is_converted)
        self.host_copy.note_update()
        call.commit()
        return DONE

    @staticmethod
    def _refuse_update(faults: list[Fault], is_converted: bool) -> int:
        """Returns REFUSED, so that the host words the error, or raises if the host sees none."""
        if is_converted and faults == [Fault.BAD_PRIORITY]:  # It is too large only for this device.
            raise error_for(faults)
        return REFUSED

    # Drawing. `DeviceBatchMaker` uses these methods to make a batch that stays on the device.

    def prepare(self, plan: Plan) -> PreparedPlan:
        prepared_for_host = None
        if plan.draw_rule.first_undrawn:  # `sample_online` needs this.
            only_new_rows = DrawRule(first_undrawn=plan.draw_rule.first_undrawn)
            prepared_for_host = self.native_engine.prepare(
                plan._replace(outputs=[], draw_rule=only_new_rows)
            )
        return PreparedPlan(plan, [], np.zeros(plan.groups), prepared_for_host)

    def draw_batch(
        self, call: Call, plan: Plan, size: int, given: GivenAnchors | None = None
    ) -> DrawnBatch:
        """Draws `size` anchors for each group. Any valid `given` anchors replace drawn ones."""
        self.host_copy.note_draw()
        sampler = self._sampler_for(call, plan)
        is_sure = self.surely_has_anchors(call, plan)
        return DrawnBatch(self.store, self.state, call, plan, sampler, size, given, is_sure)

    def upload_anchors(self, env_ids: Array, positions: Array, groups: int) -> GivenAnchors:
        """Moves a caller's anchors to the device in one transfer, as ``[groups, size]``."""
        stacked = np.stack([env_ids, positions]).reshape(2, groups, -1)
        return GivenAnchors(*tensors.upload(stacked, torch.int64, self.store.device))

    def surely_has_anchors(self, call: Call, plan: Plan) -> bool:
        """Says whether the host knows, without reading back, that every group has an anchor."""
        if self.state.index.has_episodes or plan.draw_rule.beta or call.is_captured:
            return False
        return self.host_copy.fewest_rows > plan.rule.window_behind + plan.rule.window_ahead

    def undo_draw(self) -> None:
        """Takes the generator back by one call, so that a draw that failed has changed nothing."""
        with self.store.cursor_lock:
            self.store.state["generator"][CALLS] -= 1
            self.store.publish()

    def _sampler_for(self, call: Call, plan: Plan) -> AnchorSampler:
        """Returns a sampler for the present index. One that needs no priorities is reused."""
        last = self._if_current(self._last_sampler)
        if last and last.plan is plan:
            return last
        sampler = AnchorSampler(self.state, plan, self.may_have_drops(call))
        self._last_sampler = None if plan.draw_rule.beta else self._cache(sampler)
        return sampler

    # Drawing for code that needs a batch's rows on the host. These calls fill no outputs.

    def draw(self, prepared: PreparedPlan, anchor_infos: Array, mode: int) -> int:
        return self._draw_to_host(prepared, anchor_infos, None, mode, are_given=False)

    def read(
        self,
        prepared: PreparedPlan,
        anchor_infos: Array,
        row_infos: Array,
        outputs: Sequence[Array],
        mode: int,
    ) -> int:
        return self._draw_to_host(prepared, anchor_infos, row_infos, mode, are_given=True)

    def sample(
        self,
        prepared: PreparedPlan,
        anchor_infos: Array,
        row_infos: Array,
        outputs: Sequence[Array],
        mode: int,
    ) -> int:
        if prepared.plan.draw_rule.first_undrawn:
            sample = functools.partial(sample_online, self, prepared, anchor_infos, row_infos, mode)
            return self.store.lock.call(sample, LOCK_WAIT_SECONDS, BUSY)
        return self._draw_to_host(prepared, anchor_infos, row_infos, mode, are_given=False)

    def gather(
        self,
        leaves: Sequence[int],
        env_ids: Array,
        positions: Array,
        outputs: Sequence[Array],
        edits: Array | None,
    ) -> bool:
        """Only says whether the rows are intact. `read_columns` has copied them itself."""
        if edits is None:
            return True
        store = self.store
        with store.cursor_lock:
            is_stored = store.oldest[env_ids, None] <= positions.reshape(len(env_ids), -1)
            return bool(is_stored.all() and (store.runtime.edits[env_ids] == edits).all())

    def _draw_to_host(
        self,
        prepared: PreparedPlan,
        anchor_infos: Array,
        row_infos: Array | None,
        mode: int,
        are_given: bool,
    ) -> int:
        """Fills the infos of a batch, and returns a status.

        `are_given` says whether `anchor_infos` names the anchors already.
        """
        plan = prepared.plan
        count = anchor_infos.size // interface.ANCHOR_INFO_WORDS

        def draw(call: Call) -> int:
            sampler = self._sampler_for(call, plan)
            prepared.masses[:] = tensors.as_array(sampler.candidates.masses)[:, 0]
            lacks_mass = plan.draw_rule.beta and not sampler.has_anchors().all()
            if lacks_mass and sampler.has_positive_priorities().all():
                return REFUSED  # The weights are too small or too large to sum.
            status = self.admit_draw(count, bool(prepared.masses.all()), mode)
            if status != DONE or count == 0:
                return status

            given = None
            if are_given:
                env_ids = anchor_infos[..., interface.ENV]
                positions = anchor_infos[..., interface.POSITION]
                given = self.upload_anchors(env_ids, positions, plan.groups)
            batch = self.draw_batch(call, plan, count // plan.groups, given)
            if are_given and not (mode & interface.REDRAW or batch.were_all_given()):
                return REFUSED
            batch.copy_to_host(anchor_infos, row_infos)
            if self.rate_limiter and mode & interface.COUNTED:
                self.rate_limiter.note_draw(count)
            return DONE

        return self.store.cursor_lock.call(
            lambda: self.run(draw, may_defer=False), LOCK_WAIT_SECONDS, BUSY
        )

    # A buffer on a device never makes these calls.

    def take(self, count: int, outputs: Sequence[Array]) -> int:
        raise AssertionError("a queue is shared, and so lies on the host")

    def read_values(
        self,
        leaves: list[int],
        handles: list[Array],
        outputs: list[Array],
        env_ids: Array,
        positions: Array,
        edits: Array | None,
    ) -> bool:
        raise AssertionError("a buffer with byte fields lies on the host")
