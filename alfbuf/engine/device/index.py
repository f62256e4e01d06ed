"""The tensors that say which rows a buffer holds, and which episode each of them is in."""

from typing import NamedTuple

import torch

from alfbuf.store.store import Store
from alfbuf.store.tensors import SPARE_ROWS, zeros_on

# Two bits above a row's position. Either one lifts it past every position that can be drawn.
FINAL = 2**61  # the row holds only the observation after an ending
BARRED = 2**62  # the slot is empty, or its row was removed, or its episode was dropped
POSITION_BITS = FINAL - 1
LAST_POSITION = 2**60

# Stands for a position that does not exist, and stays negative when one is added to it.
NOWHERE = -(2**62)


class Cursors(NamedTuple):
    """Where some envs stand. Each is int64 ``[envs, 1]``.

    Attributes:
        next: the position that the env's next row gets.
        episode: the number of the episode that this row joins.
        phase: a `Phase`.
        open_from: the position at which that episode begins. All rows before it are closed.
        removed_to: the rows before this position were removed.
        phase_on_restart: -1, or the phase that the env gets when its next row closes its episode.
        dropped_from: equals `open_from` while the open episode is dropped.
        horizon: the furthest position that the env reached before a load took it back.
        first_row: the row of the env's slot 0.
    """

    next: torch.Tensor
    episode: torch.Tensor
    phase: torch.Tensor
    open_from: torch.Tensor
    removed_to: torch.Tensor
    phase_on_restart: torch.Tensor
    dropped_from: torch.Tensor
    furthest_positions: torch.Tensor
    first_row: torch.Tensor


class RowEntries(NamedTuple):
    """What is kept for each row. Without episodes, `episode_row` is not.

    Attributes:
        marked_position: its position, with the bits FINAL and BARRED.
        episode_row: where its episode's entry is.
    """

    marked_position: torch.Tensor
    episode_row: torch.Tensor


class EpisodeEntries(NamedTuple):
    """What is kept for each episode, as positions.

    Attributes:
        begin: of its first row, which may be gone.
        last: of its last row so far.
        steps_stop: the position after its last step. That is `last`, if this is a final row.
        closing: equals `last` once the episode is closed, and is negative until then.
    """

    begin: torch.Tensor
    last: torch.Tensor
    steps_stop: torch.Tensor
    closing: torch.Tensor


class Index:
    """All envs' rings lie end to end, so one number, a *row*, names an env and a slot.

    Episodes lie in rings of the same size, by their numbers, since each has at least one row.

    Two spare rows take the place of branches. A write that must not happen goes to `trash_row`.
    Padding is read from `null_row`, which is all zeros and is its own empty episode. The cursors
    have two spare envs to match.

    Attributes:
        marks_final_rows: whether a closed episode's last row is no step, unless it terminated.
        cursor_table: int64 ``[len(Cursors), envs + 2, 1]``.
        cursors: views of it for the real envs.
        row_table: int64 ``[len(RowEntries), rows + 2]``. A buffer that has neither episodes nor
            priorities needs none.
        episode_table: int64 ``[len(EpisodeEntries), rows + 2]``, if there are episodes.
        cut_stops: int64 ``[rows + 2]``, beside that table: the position after the last cut episode
            that had the entry. Later episodes lie beyond it, so an add need not reset it.
    """

    def __init__(self, store: Store, marks_final_rows: bool) -> None:
        self.envs = store.envs
        self.max_length = store.max_length
        self.device = store.device
        self.has_episodes = store.schema.endings is not None
        self.marks_final_rows = marks_final_rows
        self.size = self.envs * self.max_length

        self.cursor_table = self._table(len(Cursors._fields), self.envs + SPARE_ROWS)[..., None]
        self.cursors = Cursors(*self.cursor_table[:, : self.envs])
        self.all_cursors = Cursors(*self.cursor_table)
        self.env_ids = torch.arange(self.envs, device=self.device)
        self.cursors.first_row[:, 0] = self.env_ids * self.max_length
        self.null_row = torch.full((), self.size, device=self.device)
        self.trash_row = self.null_row + 1
        self.trash_env = torch.full((), self.envs + 1, device=self.device)

        row_entries = 2 if self.has_episodes else int("priorities" in store.state)
        self.row_table = self._table(row_entries, self.size + SPARE_ROWS)
        episode_entries = len(EpisodeEntries._fields) if self.has_episodes else 0
        self.episode_table = self._table(episode_entries, self.size + SPARE_ROWS)
        self.cut_stops = self._table(int(self.has_episodes), self.size + SPARE_ROWS).view(-1)
        self.row_table[1:] = self.size
        self.episode_table[-1:, self.size] = NOWHERE

    def by_slot(self, table: torch.Tensor) -> torch.Tensor:
        """A table ``[..., rows + 2]`` as ``[..., envs, max_length]``."""
        return torch.unflatten(table[..., : self.size], -1, (self.envs, self.max_length))

    def rows_of(self, env_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return torch.add(positions % self.max_length, env_ids, alpha=self.max_length)

    def rows_in(self, cursors: Cursors, numbers: torch.Tensor) -> torch.Tensor:
        """The rows of positions or episode numbers ``[envs, k]``, in the envs of `cursors`."""
        return cursors.first_row + numbers % self.max_length

    def oldest(self, cursors: Cursors) -> torch.Tensor:
        """The first position that each env stores."""
        return torch.maximum(cursors.next - self.max_length, cursors.removed_to)

    def cursors_of(self, env_ids: torch.Tensor) -> Cursors:
        """A copy of the cursors of the envs ``[n]``."""
        return Cursors(*self.cursor_table.index_select(1, env_ids))

    def positions_at(self, rows: torch.Tensor, known: torch.Tensor | None) -> torch.Tensor:
        """The positions of stored rows, unless they are `known` already."""
        return self.row_table[0][rows] & POSITION_BITS if known is None else known

    def episodes_at(self, episode_rows: torch.Tensor) -> EpisodeEntries:
        return EpisodeEntries(*self.episode_table[:, episode_rows])

    def _table(self, entries: int, width: int) -> torch.Tensor:
        return zeros_on(self.device, (entries, width), torch.int64)
