"""The tensors that say which rows a buffer holds, and which episode each of them is in.

The rings of all envs lie end to end, so one number names an env and a slot:
``env_id * max_length + position % max_length``. Throughout this package, a tensor that is called
`rows` holds such *row numbers*. Episodes are kept in rings of the same length, by the number of the
episode in its env. That is always enough, because each episode has at least one row.
"""

from typing import NamedTuple

import torch

from alfbuf.store.store import Store
from alfbuf.store.tensors import SPARE_ROWS, zeros_on

# A row's *marked position* is its position with these two bits. Either bit lifts it above every
# real position, so one comparison tests both the bits and the position.
FINAL = 2**61  # The row is a final row.
BARRED = 2**62  # The slot is empty, or its row was removed, or its episode was dropped.
POSITION_BITS = FINAL - 1
LAST_POSITION = 2**60

# This stands for a position that does not exist. It stays negative when a position is added to it.
NOWHERE = -(2**62)


class Cursors(NamedTuple):
    """The state of some envs. Each field is int64 ``[envs, 1]``.

    Attributes:
        next: The position that the env's next row gets.
        episode: The number of the episode that the next row joins.
        phase: The `Phase`, which says what kind of row comes next.
        open_from: The position at which that episode begins. All earlier episodes are closed.
        removed_to: The rows before this position were removed.
        phase_on_restart: It is -1, unless the open episode must be closed before the next row is
            added, as after a load. It is then the phase that the env gets by that *restart*.
        dropped_from: It equals `open_from` while the open episode is dropped.
        furthest_positions: The furthest position that the env reached before a load took it back.
        first_row: The row number of the env's slot 0.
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
    """What is kept for each row.

    Attributes:
        marked_position: The row's position, with the bits FINAL and BARRED.
        episode_row: The index of its episode in `Index.episode_table`.
    """

    marked_position: torch.Tensor
    episode_row: torch.Tensor


class EpisodeEntries(NamedTuple):
    """What is kept for each episode.

    Attributes:
        begin: The position of its first row, which may no longer be stored.
        last: The position of its last row so far.
        steps_stop: The position after its last step. It equals `last` if that is a final row.
        closing: It equals `last` once the episode is closed, and is negative until then.
    """

    begin: torch.Tensor
    last: torch.Tensor
    steps_stop: torch.Tensor
    closing: torch.Tensor


class Index:
    """The tables of cursors, rows and episodes.

    Each table, like each column of data, ends in two spare entries, which take the place of
    branches. Padding is read from `null_row`, and a write that must not happen goes to `trash_row`.

    Attributes:
        marks_final_rows: Whether a closed episode's last row is a final row, unless it terminated.
        size: The number of real rows, ``envs * max_length``.
        env_ids: The numbers from 0 up to `envs`.
        null_row: The number of a row that is all zeros, and whose episode is empty.
        trash_row: The number of a row whose values mean nothing.
        trash_env: The id of an env whose cursors mean nothing.
        cursor_table: int64 ``[len(Cursors), envs + 2, 1]``.
        cursors: Views of that table for the real envs.
        all_cursors: Views of that table that include the spare envs.
        row_table: int64 ``[len(RowEntries), size + 2]``. Without episodes it has only the marked
            positions, and with neither episodes nor priorities it has nothing.
        episode_table: int64 ``[len(EpisodeEntries), size + 2]``. It is empty without episodes.
        cut_stops: int64 ``[size + 2]``. For each entry of `episode_table`, it is the position after
            the last cut episode that had the entry. An episode is cut if it begins before that
            position. Later episodes begin at or after it, so an add need not reset it.
    """

    def __init__(self, store: Store, marks_final_rows: bool) -> None:
        self.envs = store.envs
        self.max_length = store.max_length
        self.device = store.device
        self.has_episodes = store.schema.endings is not None
        self.marks_final_rows = marks_final_rows
        self.size = self.envs * self.max_length
        self.env_ids = torch.arange(self.envs, device=self.device)
        self.null_row = torch.full((), self.size, device=self.device)
        self.trash_row = self.null_row + 1
        self.trash_env = torch.full((), self.envs + 1, device=self.device)

        self.cursor_table = self._zeros(len(Cursors._fields), self.envs + SPARE_ROWS, 1)
        self.cursors = Cursors(*self.cursor_table[:, : self.envs])
        self.all_cursors = Cursors(*self.cursor_table)
        self.cursors.first_row[:, 0] = self.env_ids * self.max_length

        width = self.size + SPARE_ROWS
        if self.has_episodes:
            self.row_table = self._zeros(len(RowEntries._fields), width)
            self.episode_table = self._zeros(len(EpisodeEntries._fields), width)
            self.cut_stops = self._zeros(width)
            # Until it is written, each row belongs to the null row's empty episode.
            RowEntries(*self.row_table).episode_row.fill_(self.size)
            EpisodeEntries(*self.episode_table).closing[self.size] = NOWHERE
        else:
            self.row_table = self._zeros(1 if "priorities" in store.state else 0, width)
            self.episode_table = self._zeros(0, width)
            self.cut_stops = self._zeros(0)

    @property
    def has_row_table(self) -> bool:
        return len(self.row_table) > 0

    @property
    def marked_positions(self) -> torch.Tensor:
        """The marked position of each row, ``[size + 2]``. It needs `has_row_table`."""
        return self.row_table[0]

    @property
    def episode_rows(self) -> torch.Tensor:
        """The index of each row's episode, ``[size + 2]``. It needs `has_episodes`."""
        return self.row_table[1]

    def by_slot(self, table: torch.Tensor) -> torch.Tensor:
        """Returns a view of a table ``[..., size + 2]`` as ``[..., envs, max_length]``."""
        return torch.unflatten(table[..., : self.size], -1, (self.envs, self.max_length))

    def rows_of(self, env_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Returns the row numbers of some env ids and positions."""
        return torch.add(positions % self.max_length, env_ids, alpha=self.max_length)

    def rows_in(self, cursors: Cursors, numbers: torch.Tensor) -> torch.Tensor:
        """Returns the row numbers of positions ``[envs, k]`` in the envs of `cursors`.

        Given episode numbers in the place of positions, it returns indices into `episode_table`.
        """
        return cursors.first_row + numbers % self.max_length

    def oldest(self, cursors: Cursors) -> torch.Tensor:
        """Returns the first position that each env of `cursors` stores, ``[envs, 1]``."""
        return torch.maximum(cursors.next - self.max_length, cursors.removed_to)

    def cursors_of(self, env_ids: torch.Tensor) -> Cursors:
        """Returns a copy of the cursors of the envs ``[n]``."""
        return Cursors(*self.cursor_table.index_select(1, env_ids))

    def positions_at(self, rows: torch.Tensor, known: torch.Tensor | None) -> torch.Tensor:
        """Returns the positions of stored rows. It looks them up only if `known` is None."""
        return self.marked_positions[rows] & POSITION_BITS if known is None else known

    def episodes_at(self, episode_rows: torch.Tensor) -> EpisodeEntries:
        """Returns a copy of these entries of `episode_table`."""
        return EpisodeEntries(*self.episode_table[:, episode_rows])

    def _zeros(self, *shape: int) -> torch.Tensor:
        return zeros_on(self.device, shape, torch.int64)
