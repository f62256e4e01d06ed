"""What an add does: where its rows go, and how they change their episodes and the cursors."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from alfbuf.engine.device import phases
from alfbuf.engine.device.calls import Call, Fault
from alfbuf.engine.device.constants import Constants
from alfbuf.engine.device.index import BARRED, FINAL, Cursors, EpisodeEntries, Index, RowEntries
from alfbuf.engine.device.moments import Moments
from alfbuf.engine.device.phases import INCREMENTS, Effects, FinalRowRules
from alfbuf.engine.device.priorities import Priorities
from alfbuf.store import tensors
from alfbuf.store.schema import Endings
from alfbuf.store.store import Store


class Write(NamedTuple):
    """New rows for some envs, with the same number for each. All tensors are on the device.

    Attributes:
        leaves: The values, ``[envs * time, ...]``, env by env.
        env_ids: The env ids, ``[envs]``, or None for all envs in order.
        time: The number of rows for each env.
        final_leaves: The observations ``[envs, ...]`` that follow the flagged steps, by the indices
            of their leaves. They need the layout "same_step", and a `time` of 1.
        priorities: The priorities, ``[envs * time]``, or None for the largest so far.
        closes_episodes: Whether the episodes close after the last row, whatever its flags.
    """

    leaves: list[torch.Tensor]
    env_ids: torch.Tensor | None
    time: int
    final_leaves: Mapping[int, torch.Tensor] | None = None
    priorities: torch.Tensor | None = None
    closes_episodes: bool = False


class _NewEntries(NamedTuple):
    """What a write's rows put into the index. The last axes of each tensor are ``[envs, time]``.

    Attributes:
        effects: The effects of the rows.
        row_entries: Their `RowEntries`, stacked.
        final_row_entries: The `RowEntries` of the final rows that they may bring, stacked.
        episode_entries: The `EpisodeEntries` of their episodes, as each row leaves them, stacked.
        open_from: Where the next episode begins, or a negative number if the row closes none.
    """

    effects: Effects[torch.Tensor]
    row_entries: torch.Tensor
    final_row_entries: torch.Tensor
    episode_entries: torch.Tensor
    open_from: torch.Tensor


class Writer:
    """Works out the changes of a write, and stages them in a `Call`. The caller commits them."""

    def __init__(
        self,
        store: Store,
        index: Index,
        constants: Constants,
        priorities: Priorities | None,
        moments: Moments | None,
    ) -> None:
        self._columns = store.flat_columns
        self._endings = store.schema.endings
        self._index = index
        self._constants = constants
        self._priorities = priorities
        self._moments = moments
        # The tables of effects, by whether the write brings final observations.
        self._effect_tables: dict[bool, torch.Tensor] = {}
        if self._endings:
            for brings_final_rows in (False, True):
                by_code = np.array(self.effects_by_code(brings_final_rows), np.int64)
                table = tensors.upload(by_code.T.copy(), torch.int64, index.device)
                self._effect_tables[brings_final_rows] = table

    def effects_by_code(self, brings_final_rows: bool) -> list[Effects[int]]:
        """Returns the effects of a row in this buffer, for each code. It needs episodes."""
        assert self._endings
        rules = FinalRowRules(
            has_final_rows=self._endings.final_rows,
            brings_final_rows=brings_final_rows,
            marks_final_rows=self._index.marks_final_rows,
        )
        return phases.effects_by_code(rules)

    def check_env_ids(self, call: Call, env_ids: torch.Tensor) -> torch.Tensor:
        """Checks ids ``[n]`` that the host has not seen. Returns ids that are safe to look up."""
        safe_ids = env_ids.clamp(0, self._index.envs - 1)
        call.require((safe_ids == env_ids).all(), Fault.UNKNOWN_ENV)
        are_distinct = env_ids.sort().values.diff().all()
        call.require(are_distinct, Fault.ENV_TWICE)
        return safe_ids

    def require_no_endings(self, call: Call, write: Write) -> None:
        """Checks that no step of `write` is flagged, as it lacks the final observations."""
        terminated, truncated = self._flags(write)
        is_flagged = terminated if truncated is None else terminated | truncated
        call.require(~is_flagged.any(), Fault.NO_FINAL_OBSERVATION)

    def append(self, call: Call, write: Write, may_restart: bool, may_be_dropped: bool) -> None:
        """Stages all the changes of a write.

        Args:
            call: The call, which has the checks of the write's inputs already.
            write: The write.
            may_restart: Whether some env may have a `phase_on_restart`.
            may_be_dropped: Whether some env's open episode may be dropped.
        """
        index = self._index
        priorities = None
        if self._priorities and write.priorities is not None:
            priorities, largest = self._priorities.weigh(call, write.priorities)
            self._priorities.raise_largest(call, largest)

        if self._endings and call.may_be_refused:
            self._close_episodes_if_refused(call)

        # The cursors are moved in a copy, unless all envs are sure to get the write as it is.
        env_ids = write.env_ids
        if env_ids is None and (call.may_be_refused or may_restart):
            env_ids = index.env_ids
        if env_ids is None:
            cursor_table = index.cursor_table[:, : index.envs]
            cursors = index.cursors
        else:
            cursor_table = index.cursor_table.index_select(1, env_ids)
            cursors = Cursors(*cursor_table)
        if may_restart:
            self.close_episodes(call, cursors, cursors.phase_on_restart)

        positions = cursors.next
        if write.time > 1:
            positions = positions + self._constants.arange(write.time)
        rows = call.unless_refused(index.rows_in(cursors, positions), index.trash_row)
        if write.time > index.max_length:  # The write would evict its own first rows.
            rows[:, : -index.max_length] = index.trash_row
        self._stage_values(call, rows.view(-1), write.leaves, priorities)

        if self._endings:
            effects = self._look_up_effects(write, cursors)
            entries = self._new_entries(cursors, positions, effects, may_be_dropped)
            self._stage_entries(call, rows, entries)
            if write.final_leaves is not None:
                self._stage_final_rows(call, write.final_leaves, cursors, entries, priorities)
            if self._moments:
                self._stage_statistics(call, write, entries)
            _stage_cursor_moves(call, cursor_table, cursors, effects, entries.open_from)
        else:
            if index.has_row_table:
                _stage_copy(call, index.row_table, rows, positions[None])
            call.stage(cursors.next.add_, write.time)

        if env_ids is not None:
            targets = call.unless_refused(env_ids, index.trash_env)
            call.stage(index.cursor_table.index_copy_, 1, targets, cursor_table)

    def close_episodes(
        self,
        call: Call,
        cursors: Cursors,
        new_phase: torch.Tensor,
        is_whole: torch.Tensor | None = None,
    ) -> None:
        """Closes open episodes before their end. That cuts them, unless they terminated.

        Args:
            call: The call in which to stage the changes to the rows and the episodes.
            cursors: A copy of some envs' cursors, which this changes at once.
            new_phase: The phase that each env gets, ``[envs, 1]``. A negative one skips the env.
            is_whole: ``[envs, 1]``. Where it is true, the episode does not count as cut.
        """
        assert self._endings
        index = self._index
        is_chosen = new_phase >= 0
        closes = is_chosen & (cursors.open_from < cursors.next)
        last = cursors.next - 1
        last_rows = index.rows_in(cursors, last)
        terminated = self._columns[self._endings.terminated][last_rows]

        # The last row has no next observation, so it may become a final row.
        is_final = closes & ~terminated if index.marks_final_rows else torch.zeros_like(closes)
        marked_positions = index.marked_positions[last_rows] | (is_final * FINAL)
        last_rows = call.unless_refused(last_rows, index.trash_row)
        _stage_copy(call, index.marked_positions[None], last_rows, marked_positions[None])

        episodes = EpisodeEntries(
            begin=cursors.open_from,
            last=last,
            steps_stop=torch.where(is_final, last, cursors.next),
            closing=last,
        )
        episode_rows = torch.where(closes, index.rows_in(cursors, cursors.episode), index.trash_row)
        episode_rows = call.unless_refused(episode_rows, index.trash_row)
        _stage_copy(call, index.episode_table, episode_rows, torch.stack(episodes))
        is_whole = terminated if is_whole is None else terminated | is_whole
        cut_stops = cursors.next.masked_fill(is_whole, 0)
        _stage_copy(call, index.cut_stops[None], episode_rows, cut_stops[None])

        cursors.episode.add_(closes)
        cursors.open_from.copy_(torch.where(is_chosen, cursors.next, cursors.open_from))
        cursors.phase.copy_(torch.where(is_chosen, new_phase, cursors.phase))
        cursors.phase_on_restart.masked_fill_(is_chosen, -1)

    def _close_episodes_if_refused(self, call: Call) -> None:
        """Closes every open episode if this deferred call is refused.

        The envs go on stepping after a refused write, and no transition may span the gap. The env
        ids may be what was wrong, so the episodes of all envs are closed.
        """
        assert self._endings
        index = self._index
        gap_phase = phases.phase_after_gap(self._endings.takes_final_rows)
        new_phase = call.unless_refused(
            self._constants.scalar(-1, torch.int64), self._constants.scalar(gap_phase, torch.int64)
        )
        real_envs = index.cursor_table[:, : index.envs]
        changed = real_envs.clone()
        closing_call = call.unconditionally()
        self.close_episodes(closing_call, Cursors(*changed), new_phase)
        closing_call.stage(real_envs.copy_, changed)

    def _flags(self, write: Write) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns `terminated` and `truncated`, ``[envs, time]``. A buffer may lack the second."""
        assert self._endings
        terminated = write.leaves[self._endings.terminated].reshape(-1, write.time)
        if self._endings.truncated < 0:
            return terminated, None
        return terminated, write.leaves[self._endings.truncated].reshape(-1, write.time)

    def _look_up_effects(self, write: Write, cursors: Cursors) -> torch.Tensor:
        """Returns the effects of the write's rows, ``[len(Effects), envs, time]``."""
        table = self._effect_tables[write.final_leaves is not None]
        terminated, truncated = self._flags(write)
        return phases.look_up_effects(
            table, cursors.phase, terminated, truncated, write.closes_episodes
        )

    def _new_entries(
        self,
        cursors: Cursors,
        positions: torch.Tensor,
        stacked_effects: torch.Tensor,
        may_be_dropped: bool,
    ) -> _NewEntries:
        """Returns the entries for new rows at `positions`, ``[envs, time]``, with these effects."""
        effects = Effects(*stacked_effects)
        new_positions = positions + stacked_effects[INCREMENTS:]
        marked_position, final_marked_position, last, steps_stop, closing, open_from = new_positions
        episode_numbers = cursors.episode
        begin = cursors.open_from
        envs, time = positions.shape
        if time > 1:  # The write may hold several episodes of one env.
            closed_so_far = effects.episodes_closed.cumsum(1)
            closed_before = closed_so_far - effects.episodes_closed
            episode_numbers = episode_numbers + closed_before
            # Column n gets the position at which an episode begins after n closings. The rows that
            # close nothing write to column 0, which is then set right.
            begins = positions.new_zeros(envs, time + 1)
            begins.scatter_(1, closed_so_far * effects.episodes_closed, open_from)
            begins[:, :1] = cursors.open_from
            begin = begins.gather(1, closed_before)
        if may_be_dropped:
            is_dropped = begin == cursors.dropped_from
            marked_position.add_(is_dropped, alpha=BARRED)
            final_marked_position.add_(is_dropped, alpha=BARRED)

        episode_rows = self._index.rows_in(cursors, episode_numbers)
        row = RowEntries(marked_position, episode_rows)
        final_row = RowEntries(final_marked_position, episode_rows)
        episode = EpisodeEntries(begin, last, steps_stop, closing)
        # One stack that is split into views takes fewer operations than three stacks.
        stacked = torch.stack([*row, *final_row, *episode])
        row_entries, final_row_entries, episode_entries = torch.split(
            stacked, [len(row), len(final_row), len(episode)]
        )
        return _NewEntries(effects, row_entries, final_row_entries, episode_entries, open_from)

    def _stage_values(
        self,
        call: Call,
        rows: torch.Tensor,
        leaves: Sequence[torch.Tensor | None],
        priorities: torch.Tensor | None,
    ) -> None:
        """Stages the copies of values and priorities to `rows`, ``[n]``.

        A leaf that is None stands for zeros. `priorities` is what `Priorities.weigh` returned, or
        None for the largest so far.
        """
        for column, leaf in zip(self._columns, leaves, strict=True):
            if leaf is None:
                call.stage(column.index_fill_, 0, rows, 0)
            else:
                call.stage(column.index_copy_, 0, rows, tensors.as_signed(leaf))
        if self._priorities:
            if priorities is None:
                priorities = self._priorities.largest.expand(-1, len(rows))
            call.stage(self._priorities.table.index_copy_, 1, rows, priorities)

    def _stage_entries(self, call: Call, rows: torch.Tensor, entries: _NewEntries) -> None:
        """Stages the entries of the new `rows`, ``[envs, time]``, and of their episodes."""
        index = self._index
        _stage_copy(call, index.row_table, rows, entries.row_entries)
        episode_rows = RowEntries(*entries.row_entries).episode_row
        if rows.shape[1] > 1:  # Only the newest row of each episode may write its entry.
            is_newest = entries.effects.episodes_closed.bool()
            is_newest[:, -1] = True
            is_newest[:, : -index.max_length] = False
            episode_rows = torch.where(is_newest, episode_rows, index.trash_row)
        episode_rows = call.unless_refused(episode_rows, index.trash_row)
        _stage_copy(call, index.episode_table, episode_rows, entries.episode_entries)

    def _stage_final_rows(
        self,
        call: Call,
        observation: Mapping[int, torch.Tensor],
        cursors: Cursors,
        entries: _NewEntries,
        priorities: torch.Tensor | None,
    ) -> None:
        """Stages a final row after each flagged step.

        A final row is zero but for its observation, and has the priority of its step.
        """
        index = self._index
        positions = EpisodeEntries(*entries.episode_entries).last
        brings_final_row = entries.effects.last.bool()
        rows = torch.where(brings_final_row, index.rows_in(cursors, positions), index.trash_row)
        rows = call.unless_refused(rows, index.trash_row)
        leaves = [observation.get(leaf) for leaf in range(len(self._columns))]
        self._stage_values(call, rows.view(-1), leaves, priorities)
        _stage_copy(call, index.row_table, rows, entries.final_row_entries)

    def _stage_statistics(self, call: Call, write: Write, entries: _NewEntries) -> None:
        """Stages the update of the running statistics with the write's steps."""
        assert self._endings and self._moments
        marked_positions = RowEntries(*entries.row_entries).marked_position
        is_counted = counts_in_statistics(marked_positions.view(-1), self._endings)
        leaves = [write.leaves[leaf] for leaf in self._moments.statistics.leaves]
        sums = self._moments.sums_with(leaves, is_counted)
        call.stage(self._moments.sums.copy_, call.unless_refused(sums, self._moments.sums))


def counts_in_statistics(marked_positions: torch.Tensor, endings: Endings) -> torch.Tensor:
    """Says which rows count in the running statistics: those that are steps, and not barred.

    If the layout stores no final rows, a row with the bit FINAL holds a whole step, and counts.
    """
    return marked_positions < (FINAL if endings.final_rows else BARRED)


def _stage_cursor_moves(
    call: Call,
    cursor_table: torch.Tensor,
    cursors: Cursors,
    stacked_effects: torch.Tensor,
    open_from: torch.Tensor,
) -> None:
    """Stages the moves of `cursors`, which are views of `cursor_table`, past a write's rows."""
    increments = stacked_effects[:INCREMENTS]
    if open_from.shape[1] > 1:
        increments = increments.sum(2, keepdim=True)
        open_from = open_from.amax(1, keepdim=True)
    call.stage(cursor_table[:INCREMENTS].add_, increments)
    call.stage(cursors.open_from.clamp_, min=open_from)


def _stage_copy(call: Call, table: torch.Tensor, rows: torch.Tensor, entries: torch.Tensor) -> None:
    """Stages ``table[:, rows] = entries``, where `rows` is ``[envs, time]``."""
    call.stage(table.index_copy_, 1, rows.view(-1), entries.flatten(1))
