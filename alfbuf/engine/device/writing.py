"""An add: where its rows go, and what they do to their episodes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from alfbuf.engine.device import phases
from alfbuf.engine.device.calls import Call, Fault
from alfbuf.engine.device.constants import Constants
from alfbuf.engine.device.index import BARRED, FINAL, Cursors, EpisodeEntries, Index, RowEntries
from alfbuf.engine.device.moments import Moments
from alfbuf.engine.device.phases import INCREMENTS, Effects, Layout
from alfbuf.engine.device.priorities import Priorities
from alfbuf.store import tensors
from alfbuf.store.schema import Endings
from alfbuf.store.store import Store


class Write(NamedTuple):
    """The same number of rows for each of some envs.

    Attributes:
        leaves: ``[envs * time, ...]``, env by env.
        env_ids: ``[envs]``, or None for all.
        final_leaves: for "same_step" and one row each: the observations ``[envs, ...]`` that
            follow the flagged steps, by the indices of their leaves.
        priorities: ``[envs * time]``, or None for the largest so far.
        closes_episodes: whether the episodes close after the last row, whatever its flags.
    """

    leaves: list[torch.Tensor]
    env_ids: torch.Tensor | None
    time: int
    final_leaves: Mapping[int, torch.Tensor] | None = None
    priorities: torch.Tensor | None = None
    closes_episodes: bool = False


class _Placed(NamedTuple):
    """New rows in their episodes. The last axes of each are ``[envs, time]``.

    Attributes:
        row_entries: their `RowEntries`.
        final_entries: those of the final rows that may follow them.
        episode_entries: their episodes' `EpisodeEntries`, as each row leaves them.
        open_from: negative, unless the row closes its episode.
    """

    effects: Effects[torch.Tensor]
    row_entries: torch.Tensor
    final_entries: torch.Tensor
    episode_entries: torch.Tensor
    open_from: torch.Tensor


class Writer:
    """Its methods change nothing themselves: they hand the changes to the `Call`."""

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
        # The table of effects, without and with final observations.
        self._tables: dict[bool, torch.Tensor] = {}
        if self._endings:
            for brings_final_rows in (False, True):
                layout = Layout(self._endings.final_rows, brings_final_rows, index.marks_final_rows)
                table = np.array(phases.effects_table(layout), np.int64)
                self._tables[brings_final_rows] = tensors.upload(table, torch.int64, index.device)

    def check_env_ids(self, call: Call, env_ids: torch.Tensor) -> torch.Tensor:
        """For ids ``[n]`` that the host has not seen. Gives ids that are safe to look up."""
        known_ids = env_ids.clamp(0, self._index.envs - 1)
        call.require((known_ids == env_ids).all(), Fault.UNKNOWN_ENV)
        call.require(env_ids.sort().values.diff().all(), Fault.ENV_TWICE)
        return known_ids

    def require_no_endings(self, call: Call, write: Write) -> None:
        terminated, truncated = self._flags(write)
        is_flagged = terminated if truncated is None else terminated | truncated
        call.require(~is_flagged.any(), Fault.NO_FINAL_OBSERVATION)

    def append(self, call: Call, write: Write, may_restart: bool, may_be_dropped: bool) -> None:
        """Prepares a write.

        Args:
            may_restart: whether some env's next row may have to close its episode, as after a load.
            may_be_dropped: whether some env's open episode may be dropped.
        """
        index = self._index
        priorities = None
        if self._priorities and write.priorities is not None:
            priorities, largest = self._priorities.weigh(call, write.priorities)
            self._priorities.note_largest(call, largest)

        if self._endings and call.may_be_refused:
            self._close_episodes_if_refused(call)

        # The cursors are moved in a copy, unless nothing can keep them from moving.
        env_ids = write.env_ids
        if env_ids is None and (call.may_be_refused or may_restart):
            env_ids = index.env_ids
        if env_ids is None:
            table = index.cursor_table[:, : index.envs]
            cursors = index.cursors
        else:
            table = index.cursor_table.index_select(1, env_ids)
            cursors = Cursors(*table)
        if may_restart:
            self.close_episodes(call, cursors, cursors.phase_on_restart)

        positions = cursors.next
        if write.time > 1:
            positions = positions + self._constants.counting(write.time)
        rows = call.unless_refused(index.rows_in(cursors, positions), index.trash_row)
        if write.time > index.max_length:
            rows[:, : -index.max_length] = index.trash_row
        self._put_rows(call, rows.view(-1), write.leaves, priorities)

        if self._endings:
            effects = phases.look_up_effects(
                self._tables[write.final_leaves is not None],
                cursors.phase,
                *self._flags(write),
                write.closes_episodes,
            )
            placed = self._place(cursors, positions, effects, may_be_dropped)
            self._put_entries(call, rows, placed)
            if write.final_leaves is not None:
                self._put_final_rows(call, write.final_leaves, cursors, placed, priorities)
            if self._moments:
                self._count_steps(call, write, placed)
            increments = effects[:INCREMENTS]
            open_from = placed.open_from
            if write.time > 1:
                increments = increments.sum(2, keepdim=True)
                open_from = open_from.amax(1, keepdim=True)
            call.change(table[:INCREMENTS].add_, increments)
            call.change(cursors.open_from.clamp_, min=open_from)
        else:
            if self._priorities:
                _put(call, index.row_table, rows, positions[None])
            call.change(cursors.next.add_, write.time)
        if env_ids is not None:
            targets = call.unless_refused(env_ids, index.trash_env)
            call.change(index.cursor_table.index_copy_, 1, targets, table)

    def close_episodes(
        self,
        call: Call,
        cursors: Cursors,
        new_phase: torch.Tensor,
        is_whole: torch.Tensor | None = None,
    ) -> None:
        """Closes open episodes early, in the envs where `new_phase` is not negative.

        It changes `cursors` at once, so they must be a copy. The episodes are cut, but for
        those that terminated, and those for which `is_whole`, ``[envs, 1]``, is true.
        """
        assert self._endings
        index = self._index
        is_named = new_phase >= 0
        closes = is_named & (cursors.open_from < cursors.next)
        last = cursors.next - 1
        last_rows = index.rows_in(cursors, last)
        terminated = self._columns[self._endings.terminated][last_rows]
        is_final = closes & ~terminated if index.marks_final_rows else torch.zeros_like(closes)

        marked = index.row_table[:1, last_rows] | is_final * FINAL
        _put(call, index.row_table[:1], call.unless_refused(last_rows, index.trash_row), marked)

        entries = EpisodeEntries(
            begin=cursors.open_from,
            last=last,
            steps_stop=torch.where(is_final, last, cursors.next),
            closing=last,
        )
        episode_rows = torch.where(closes, index.rows_in(cursors, cursors.episode), index.trash_row)
        episode_rows = call.unless_refused(episode_rows, index.trash_row)
        _put(call, index.episode_table, episode_rows, torch.stack(entries))
        is_whole = terminated if is_whole is None else terminated | is_whole
        _put(call, index.cut_stops[None], episode_rows, cursors.next.masked_fill(is_whole, 0)[None])

        cursors.episode.add_(closes)
        cursors.open_from.copy_(torch.where(is_named, cursors.next, cursors.open_from))
        cursors.phase.copy_(torch.where(is_named, new_phase, cursors.phase))
        cursors.phase_on_restart.masked_fill_(is_named, -1)

    def _close_episodes_if_refused(self, call: Call) -> None:
        """The envs go on after a write that was skipped, and no transition may span the gap.

        The env ids may be what was wrong, so this holds for all envs.
        """
        assert self._endings
        index = self._index
        phase = phases.phase_after_gap(self._endings.takes_final_rows)
        new_phase = call.unless_refused(
            self._constants.scalar(-1, torch.int64), self._constants.scalar(phase, torch.int64)
        )
        table = index.cursor_table[:, : index.envs].clone()
        closing = call.unconditionally()
        self.close_episodes(closing, Cursors(*table), new_phase)
        closing.change(index.cursor_table[:, : index.envs].copy_, table)

    def _flags(self, write: Write) -> tuple[torch.Tensor, torch.Tensor | None]:
        """`terminated` and `truncated`, ``[envs, time]``."""
        assert self._endings
        terminated = write.leaves[self._endings.terminated].reshape(-1, write.time)
        if self._endings.truncated < 0:
            return terminated, None
        return terminated, write.leaves[self._endings.truncated].reshape(-1, write.time)

    def _put_rows(
        self,
        call: Call,
        rows: torch.Tensor,
        leaves: Sequence[torch.Tensor | None],
        priorities: torch.Tensor | None,
    ) -> None:
        """Copies `leaves` to `rows`, ``[n]``. None stands for zeros, or the largest priority."""
        for column, leaf in zip(self._columns, leaves, strict=True):
            if leaf is None:
                call.change(column.index_fill_, 0, rows, 0)
            else:
                call.change(column.index_copy_, 0, rows, tensors.as_signed(leaf))
        if self._priorities:
            if priorities is None:
                priorities = self._priorities.largest.expand(-1, len(rows))
            call.change(self._priorities.table.index_copy_, 1, rows, priorities)

    def _place(
        self, cursors: Cursors, positions: torch.Tensor, table: torch.Tensor, may_be_dropped: bool
    ) -> _Placed:
        """`table` has the rows' `Effects`."""
        effects = Effects(*table)
        marked, final_marked, last, steps_stop, closing, open_from = positions + table[INCREMENTS:]
        numbers = cursors.episode
        begin = cursors.open_from
        if positions.shape[1] > 1:
            closed_so_far = effects.episodes_closed.cumsum(1)
            closed_before = closed_so_far - effects.episodes_closed
            numbers = numbers + closed_before
            # Where each of the write's episodes begins. Rows that close none write to column 0.
            begins = positions.new_zeros(len(positions), positions.shape[1] + 1)
            begins.scatter_(1, closed_so_far * effects.episodes_closed, open_from)
            begins[:, :1] = cursors.open_from
            begin = begins.gather(1, closed_before)
        if may_be_dropped:
            is_dropped = begin == cursors.dropped_from
            marked.add_(is_dropped, alpha=BARRED)
            final_marked.add_(is_dropped, alpha=BARRED)
        episode_rows = self._index.rows_in(cursors, numbers)
        row = RowEntries(marked, episode_rows)
        final_row = RowEntries(final_marked, episode_rows)
        episode = EpisodeEntries(begin, last, steps_stop, closing)
        entries = torch.stack([*row, *final_row, *episode])
        row_entries, final_entries, episode_entries = torch.split(entries, [2, 2, len(episode)])
        return _Placed(effects, row_entries, final_entries, episode_entries, open_from)

    def _put_entries(self, call: Call, rows: torch.Tensor, placed: _Placed) -> None:
        index = self._index
        _put(call, index.row_table, rows, placed.row_entries)
        episode_rows = RowEntries(*placed.row_entries).episode_row
        if rows.shape[1] > 1:  # Of an episode's rows, only the newest speaks for it.
            is_newest = placed.effects.episodes_closed.bool()
            is_newest[:, -1] = True
            is_newest[:, : -index.max_length] = False
            episode_rows = torch.where(is_newest, episode_rows, index.trash_row)
        episode_rows = call.unless_refused(episode_rows, index.trash_row)
        _put(call, index.episode_table, episode_rows, placed.episode_entries)

    def _put_final_rows(
        self,
        call: Call,
        observation: Mapping[int, torch.Tensor],
        cursors: Cursors,
        placed: _Placed,
        priorities: torch.Tensor | None,
    ) -> None:
        """A final row is zero but for its observation, and has the priority of its step."""
        index = self._index
        positions = EpisodeEntries(*placed.episode_entries).last
        is_wanted = placed.effects.last.bool()
        rows = torch.where(is_wanted, index.rows_in(cursors, positions), index.trash_row)
        rows = call.unless_refused(rows, index.trash_row)
        leaves = [observation.get(leaf) for leaf in range(len(self._columns))]
        self._put_rows(call, rows.view(-1), leaves, priorities)
        _put(call, index.row_table, rows, placed.final_entries)

    def _count_steps(self, call: Call, write: Write, placed: _Placed) -> None:
        assert self._endings and self._moments
        marked = RowEntries(*placed.row_entries).marked_position
        is_step = marked.view(-1) < uncounted_from(self._endings)
        leaves = [write.leaves[leaf] for leaf in self._moments.statistics.leaves]
        sums = self._moments.with_more(leaves, is_step)
        call.change(self._moments.sums.copy_, call.unless_refused(sums, self._moments.sums))


def uncounted_from(endings: Endings) -> int:
    """The least marked position that statistics leave out. In "no_final", every row is a step."""
    return FINAL if endings.final_rows else BARRED


def _put(call: Call, table: torch.Tensor, rows: torch.Tensor, entries: torch.Tensor) -> None:
    """Sets `table` at the rows ``[envs, time]`` to `entries`, ``[len(table), envs, time]``."""
    call.change(table.index_copy_, 1, rows.view(-1), entries.flatten(1))
