"""The steps that make one batch: draw the anchors, find their windows, and read the outputs."""

import numpy as np
import torch

from alfbuf.engine import interface
from alfbuf.engine.device import goals, windows
from alfbuf.engine.device.calls import Call, Fault
from alfbuf.engine.device.inputs import Inputs
from alfbuf.engine.device.reading import Reading
from alfbuf.engine.device.selection import AnchorSampler, GivenAnchors
from alfbuf.engine.device.state import DeviceState
from alfbuf.engine.device.windows import DeviceBatchInfo, LocatedRows
from alfbuf.engine.plan import (
    AfterSteps,
    AtGoal,
    Chunked,
    Computed,
    Frames,
    Node,
    Plan,
    Relabelled,
    Scaled,
    Sum,
)
from alfbuf.store import tensors
from alfbuf.store.store import Store
from alfbuf.system.memory import Array


class DrawnBatch:
    """A batch whose rows are chosen, and whose values can now be read.

    The constructor draws the anchors, finds their windows and chooses their goals.

    Args:
        store: The buffer's store.
        state: The engine's tensors.
        call: The call that the batch is made in.
        plan: The kind of batch.
        sampler: What draws the anchors.
        size: The number of anchors for each group.
        given: Anchors to use in the place of drawn ones, wherever they are valid.
        surely_has_anchors: Whether the host knows that every group has a valid anchor.
    """

    def __init__(
        self,
        store: Store,
        state: DeviceState,
        call: Call,
        plan: Plan,
        sampler: AnchorSampler,
        size: int,
        given: GivenAnchors | None,
        surely_has_anchors: bool,
    ) -> None:
        self._store = store
        self._state = state
        self._call = call
        self._plan = plan

        # Each anchor's first spare number is its SEED. The others choose its goal.
        spare_count = 1 + (goals.NUMBERS_PER_GOAL if plan.relabelling else 0)
        self._drawn = sampler.draw(size, spare_count, given)
        self._anchors = self._locate_anchors(surely_has_anchors)
        self._rows = windows.windows_at(state.index, state.constants, plan.window, self._anchors)
        self._reading = self._reading_of(self._rows)

        self._strategy_indices = None
        if plan.relabelling:
            fractions = state.generator.fractions(self._drawn.spare_numbers[1:])
            fractions = fractions.flatten(1)[..., None]
            self._reading.goals, self._strategy_indices = goals.choose_goals(
                self._reading, state.constants, plan.relabelling, plan.window, fractions
            )

    def require_all_given(self) -> None:
        """Adds the check that all the given anchors were valid."""
        assert self._drawn.were_given is not None
        self._call.require(self._drawn.were_given.all(), Fault.NO_ANCHOR)

    def were_all_given(self) -> bool:
        """Reads back whether all the given anchors were valid."""
        self.require_all_given()
        return not self._call.read_faults()

    def info(self, shape: tuple[int, ...], time: tuple[int, ...]) -> DeviceBatchInfo:
        """Returns the batch's info, for anchors of `shape` and a time axis of the shape `time`."""
        beta: torch.Tensor | float | None = None
        if setting := self._plan.draw_rule.beta:
            # The info may be read after `beta` was assigned again, so it keeps the present number.
            # A graph needs the tensor that tracks assignments, which must exist before the capture.
            tracking = self._state.constants.setting(setting)
            beta = tracking if self._call.is_captured else setting.value
        burn_in = self._plan.window.burn_in
        index = self._state.index
        return DeviceBatchInfo(
            index, self._drawn, self._anchors, self._rows, shape, time, burn_in, beta
        )

    def read(self, info: DeviceBatchInfo, outer: tuple[int, ...]) -> list[torch.Tensor] | None:
        """Returns the leaves, ``[*outer, *shape]``, or None if the call reads back a fault.

        It also tells `info` where a transform ends episodes early.
        """
        plan = self._plan
        reading = self._reading
        call = self._call
        if plan.refuses_terminated:
            is_refused = reading.goals.is_relabelled & goals.has_terminated(reading)
            call.require(~is_refused.any(), Fault.RELABELLED_TERMINATION)
        if not call.is_deferred and plan.sums_whole_episodes:
            # The call's one read-back comes early, so that sums can stop at the longest episode.
            faults, (most_steps,) = call.read_back(reading.steps.max())
            if faults:
                return None
            reading.most_steps = min(most_steps + 1, reading.most_steps)
        try:
            if plan.terminated is not None:
                info.ends_early, info.is_after_early_end = goals.early_ends(
                    reading, self._state.constants, plan.terminated, plan.window
                )
            leaves = [self._read_output(node, info) for node in plan.outputs]
        finally:
            reading.close()
        if call.read_faults():
            return None
        specs = plan.record.specs
        return [leaf.view(outer + spec.shape) for leaf, spec in zip(leaves, specs, strict=True)]

    def copy_to_host(
        self, anchor_infos: Array, row_infos: Array | None, info: DeviceBatchInfo | None = None
    ) -> None:
        """Fills the anchor infos and the row infos that interface.py describes.

        After `read`, pass the `info` that it was given, which knows where episodes end early.
        """
        if info is None:
            info = self.info(tuple(self._drawn.rows.shape), (self._plan.window.width,))
        by_group = anchor_infos.reshape(self._plan.groups, -1, interface.ANCHOR_INFO_WORDS)
        self._fill_anchor_infos(by_group, info)
        if row_infos is not None:
            row_infos = row_infos.reshape(-1, interface.ROW_INFO_WORDS)
            row_infos[:, : interface.EDITS] = tensors.as_array(self._row_infos(info))
            row_infos[:, interface.EDITS] = self._store.runtime.edits[row_infos[:, interface.ENV]]

    def _locate_anchors(self, surely_has_anchors: bool) -> LocatedRows:
        """Looks up the drawn rows. A group that has no valid anchor gets the null row."""
        index = self._state.index
        plan = self._plan
        rows = self._drawn.rows
        positions = self._drawn.positions
        if not surely_has_anchors:
            has_anchors = self._drawn.has_anchors
            all_have_anchors = has_anchors.all() if plan.groups > 1 else has_anchors[0, 0]
            self._call.require(all_have_anchors, Fault.NO_ANCHOR)
            rows = torch.where(has_anchors, rows, index.null_row)
            if positions is not None:
                positions = positions * has_anchors
        if positions is not None:
            positions = positions.view(-1, 1)
        may_be_final = not plan.rule.must_be_step
        return windows.locate(index, plan.window, rows.view(-1, 1), positions, may_be_final)

    def _reading_of(self, rows: LocatedRows) -> Reading:
        state = self._state
        inputs = Inputs(self._call, self._store.device)
        return Reading(self._store, state.index, state.constants, inputs, state.moments, rows)

    def _read_output(self, node: Node, info: DeviceBatchInfo) -> torch.Tensor:
        """Returns one output, ``[N, 1, *shape]``, with zeros on padding."""
        reading = self._reading
        if node is self._plan.terminated:  # It was computed already, and a user's code is slow.
            leaf = reading.kept(node).clone()
        else:
            leaf = reading.value(node, reading.here)
        # A deferred call that finds no anchor returns a batch that is all padding.
        may_have_padding = self._call.is_deferred or self._plan.window.boundary == "pad"
        if may_have_padding and _may_be_nonzero_on_padding(node):
            leaf = tensors.assign(leaf, ~info.is_real, None)
        return leaf.contiguous()

    def _fill_anchor_infos(self, anchor_infos: Array, info: DeviceBatchInfo) -> None:
        """Fills `anchor_infos`, which is ``[groups, size, ANCHOR_INFO_WORDS]``."""
        drawn = self._drawn
        seeds = drawn.spare_numbers[0]
        words = [
            word.view(anchor_infos.shape[:2]) for word in (info.env_ids, info.positions, seeds)
        ]
        on_host = tensors.as_array(torch.stack(words, -1))
        anchor_infos[..., [interface.ENV, interface.POSITION, interface.SEED]] = on_host

        weights = 1 if drawn.weights is None else tensors.as_array(drawn.weights)
        masses = tensors.as_array(drawn.masses).astype(np.float64)
        with np.errstate(invalid="ignore", divide="ignore"):  # There may have been no anchor.
            anchor_infos.view(np.float64)[..., interface.PROBABILITY] = weights / masses
        beta = self._plan.draw_rule.beta
        interface.set_importance_weights(anchor_infos, beta.value if beta else 0)

    def _row_infos(self, info: DeviceBatchInfo) -> torch.Tensor:
        """Returns the row infos without their last word, EDITS, which only the host knows."""
        window = self._plan.window
        located = self._rows
        reading = self._reading
        if window.boundary == "pad":  # In a row info, padding has the position of its anchor.
            is_real = info.is_real.view(-1, window.width)
            rows = torch.where(is_real, located.rows.view(is_real.shape), self._anchors.rows)
            located = windows.locate(self._state.index, window, rows.view(-1, 1), None)
            reading = self._reading_of(located)

        zeros = torch.zeros_like(located.rows)
        words = [zeros] * interface.EDITS
        words[interface.ENV] = reading.env_ids % self._store.envs
        words[interface.POSITION] = located.positions
        flags = {
            interface.IS_REAL: info.is_real,
            interface.IS_LEARNED: info.mask,
            interface.IS_FIRST: info.is_first,
            interface.IS_LAST: info.is_last,
        }
        if located.episode:
            words[interface.TO_FIRST] = reading.first_stored - located.positions
            words[interface.TO_LAST] = located.episode.last - located.positions
            words[interface.STEPS_LEFT] = reading.steps[:, None]
            flags[interface.ENDS_TERMINATED] = goals.has_terminated(reading)
            flags[interface.IS_CLOSED] = located.episode.closing >= 0
        else:
            words[interface.STEPS_LEFT] = torch.ones_like(zeros)
        if self._plan.relabelling:
            is_relabelled, goal_positions = self._reading.goals
            flags[interface.IS_RELABELLED] = is_relabelled
            words[interface.TO_GOAL] = (goal_positions - located.positions) * is_relabelled
        if self._strategy_indices is not None:
            flags[1 << interface.STRATEGY_SHIFT] = self._strategy_indices.expand(-1, window.width)
        for bit, values in flags.items():
            words[interface.ROW_FLAGS] = words[interface.ROW_FLAGS] + bit * values.reshape(-1, 1)
        return torch.cat(words, 1)


def _may_be_nonzero_on_padding(node: Node | None) -> bool:
    """Says whether `node` may be nonzero at the null row, which is all zeros and has no steps."""
    match node:
        case Computed() | Scaled() | Chunked(source=None):
            return True
        case Frames():
            return any(_may_be_nonzero_on_padding(child) for child in (node.source, node.newest))
        case Chunked() | AfterSteps() | AtGoal():
            return _may_be_nonzero_on_padding(node.source)
        case Sum():
            return node.steps.takes_last and _may_be_nonzero_on_padding(node.rewards)
        case Relabelled():
            return _may_be_nonzero_on_padding(node.stored)
    return False
