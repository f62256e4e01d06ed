"""One batch, from its draw to its tensors."""

import numpy as np
import torch

from alfbuf.engine import interface as words
from alfbuf.engine import plan as nodes
from alfbuf.engine.device import goals, windows
from alfbuf.engine.device.calls import Call, Fault
from alfbuf.engine.device.inputs import Inputs
from alfbuf.engine.device.reading import Reading
from alfbuf.engine.device.selection import Given, Selection
from alfbuf.engine.device.state import DeviceState
from alfbuf.engine.device.windows import Info, Located
from alfbuf.engine.plan import Plan
from alfbuf.store import tensors
from alfbuf.store.store import Store
from alfbuf.system.memory import Array


class Sample:
    """Making it draws the anchors, finds their windows, and chooses their goals.

    Args:
        is_sure: whether the host knows that every group has a valid anchor.
    """

    def __init__(
        self,
        store: Store,
        state: DeviceState,
        call: Call,
        plan: Plan,
        selection: Selection,
        size: int,
        given: Given | None,
        is_sure: bool,
    ) -> None:
        self._store = store
        self._state = state
        self._call = call
        self._plan = plan
        index = state.index
        constants = state.constants
        window = plan.window

        # The first of the spare numbers seeds users' code on the host.
        spare_numbers = 1 + (goals.NUMBERS_PER_GOAL if plan.relabelling else 0)
        self._anchor_infos, self._were_given = selection.draw(size, spare_numbers, given)
        rows, positions = self._anchor_infos.found
        if not is_sure:
            has_anchors = self._anchor_infos.has_anchors
            call.require(
                has_anchors.all() if plan.groups > 1 else has_anchors[0, 0], Fault.NO_ANCHOR
            )
            rows = torch.where(has_anchors, rows, index.null_row)
            positions = None if positions is None else positions * has_anchors
        positions = None if positions is None else positions.view(-1, 1)
        may_be_final = not plan.rule.must_be_step
        self._anchors = windows.locate(index, window, rows.view(-1, 1), positions, may_be_final)
        self._rows = windows.windows_at(index, constants, window, self._anchors)
        self._reading = self._reading_of(self._rows)

        self._strategies = None
        if plan.relabelling:
            fractions = state.generator.fractions(self._anchor_infos.numbers[1:]).flatten(1)[
                ..., None
            ]
            self._reading.goals, self._strategies = goals.choose_goals(
                self._reading, constants, plan.relabelling, window, fractions
            )

    def require_all_given(self) -> None:
        assert self._were_given is not None
        self._call.require(self._were_given.all(), Fault.NO_ANCHOR)

    def were_all_given(self) -> bool:
        """Reads back whether all the given anchors were valid."""
        self.require_all_given()
        return not self._call.faults()

    def info(self, shape: tuple[int, ...], time: tuple[int, ...]) -> Info:
        beta: torch.Tensor | float | None = None
        if setting := self._plan.choice.beta:
            # The info may be read after the next assignment. Only a graph must see that one.
            following = self._state.constants.setting(setting)
            beta = following if self._call.is_captured else setting.value
        burn_in = self._plan.window.burn_in
        index = self._state.index
        return Info(
            index, self._anchor_infos, self._anchors, self._rows, shape, time, burn_in, beta
        )

    def read(self, info: Info, outer: tuple[int, ...]) -> list[torch.Tensor] | None:
        """The batch's leaves, ``[*outer, *shape]``. None if the call reads back a fault."""
        plan = self._plan
        reading = self._reading
        call = self._call
        if plan.refuses_terminated:
            is_refused = reading.goals.is_relabelled & goals.has_terminated(reading)
            call.require(~is_refused.any(), Fault.RELABELLED_TERMINATION)
        if not call.is_deferred and plan.sums_whole_episodes:
            # The one read-back comes early, so that sums stop at the longest episode.
            faults, (most_steps,) = call.read_back(reading.steps.max())
            if faults:
                return None
            reading.most_steps = min(most_steps + 1, reading.most_steps)
        try:
            if plan.terminated is not None:
                constants = self._state.constants
                ends = goals.early_ends(reading, constants, plan.terminated, plan.window)
                info.early_ends, info.is_over = ends
            leaves = [self._leaf(node, info) for node in plan.outputs]
        finally:
            reading.close()
        if call.faults():
            return None
        specs = plan.record.specs
        return [leaf.view(outer + spec.shape) for leaf, spec in zip(leaves, specs, strict=True)]

    def copy_to_host(
        self, anchor_infos: Array, row_infos: Array | None, info: Info | None = None
    ) -> None:
        """Fills picks and spans, as interface.py lays them out. `info` is given after `read`."""
        info = info or self.info(tuple(self._anchor_infos.found.rows.shape), self._window_shape())
        anchor_infos = anchor_infos.reshape(self._plan.groups, -1, words.ANCHOR_INFO_WORDS)
        handles = [info.env_ids, info.positions, self._anchor_infos.numbers[0]]
        found = tensors.as_array(
            torch.stack([each.view(anchor_infos.shape[:2]) for each in handles], -1)
        )
        anchor_infos[..., [words.ENV, words.POSITION, words.SEED]] = found
        weights = (
            1
            if self._anchor_infos.weights is None
            else tensors.as_array(self._anchor_infos.weights)
        )
        masses = tensors.as_array(self._anchor_infos.masses).astype(np.float64)
        with np.errstate(invalid="ignore", divide="ignore"):  # There may have been no anchor.
            anchor_infos.view(np.float64)[..., words.PROBABILITY] = weights / masses
        beta = self._plan.choice.beta
        words.set_importance_weights(anchor_infos, beta.value if beta else 0)
        if row_infos is not None:
            row_infos = row_infos.reshape(-1, words.ROW_INFO_WORDS)
            row_infos[:, : words.EDITS] = tensors.as_array(self._row_infos(info))
            row_infos[:, words.EDITS] = self._store.runtime.edits[row_infos[:, words.ENV]]

    def _window_shape(self) -> tuple[int]:
        return (self._plan.window.burn_in + self._plan.window.length,)

    def _reading_of(self, rows: Located) -> Reading:
        state = self._state
        inputs = Inputs(self._call, self._store.device)
        return Reading(self._store, state.index, state.constants, inputs, state.moments, rows)

    def _leaf(self, node: nodes.Node, info: Info) -> torch.Tensor:
        reading = self._reading
        is_known = node is self._plan.terminated
        leaf = reading.kept(node).clone() if is_known else reading.value(node, reading.here)
        may_have_padding = self._call.is_deferred or self._plan.window.boundary == "pad"
        if may_have_padding and _may_fill_padding(node):
            leaf = tensors.assign(leaf, ~info.is_real, None)
        return leaf.contiguous()

    def _row_infos(self, info: Info) -> torch.Tensor:
        """``[N, words.EDITS]``. In a span, padding stands at its anchor."""
        located = self._rows
        reading = self._reading
        if self._plan.window.boundary == "pad":
            is_real = info.is_real.view(-1, *self._window_shape())
            rows = torch.where(is_real, located.rows.view(is_real.shape), self._anchors.rows)
            located = windows.locate(self._state.index, self._plan.window, rows.view(-1, 1), None)
            reading = self._reading_of(located)
        zeros = torch.zeros_like(located.rows)
        columns = dict.fromkeys(range(words.EDITS), zeros)
        columns[words.ENV] = reading.env_ids % self._store.envs
        columns[words.POSITION] = located.positions
        columns[words.STEPS_LEFT] = zeros + 1
        marks = {
            words.IS_REAL: info.is_real,
            words.IS_LEARNED: info.mask,
            words.IS_FIRST: info.is_first,
            words.IS_LAST: info.is_last,
        }
        if located.episode:
            columns[words.TO_FIRST] = reading.first_stored - located.positions
            columns[words.TO_LAST] = located.episode.last - located.positions
            columns[words.STEPS_LEFT] = reading.steps[:, None]
            marks[words.ENDS_TERMINATED] = goals.has_terminated(reading)
            marks[words.IS_CLOSED] = located.episode.closing >= 0
        if self._plan.relabelling:
            is_relabelled, goal = self._reading.goals
            marks[words.IS_RELABELLED] = is_relabelled
            columns[words.TO_GOAL] = (goal - located.positions) * is_relabelled
        if self._strategies is not None:
            strategies = self._strategies.expand(-1, *self._window_shape())
            marks[1 << words.STRATEGY_SHIFT] = strategies
        columns[words.ROW_FLAGS] = sum(
            (bit * each.reshape(-1, 1) for bit, each in marks.items()), zeros
        )
        return torch.cat([*columns.values()], 1)


def _may_fill_padding(node: nodes.Node | None) -> bool:
    """Whether `node` may be other than zero at the null row, where no step is taken."""
    match node:
        case nodes.Computed() | nodes.Scaled() | nodes.Chunked(source=None):
            return True
        case nodes.Frames():
            return _may_fill_padding(node.source) or _may_fill_padding(node.newest)
        case nodes.Chunked() | nodes.AfterSteps() | nodes.AtGoal():
            return _may_fill_padding(node.source)
        case nodes.Sum():
            return node.steps.takes_last and _may_fill_padding(node.rewards)
        case nodes.Relabelled():
            return _may_fill_padding(node.stored)
    return False
