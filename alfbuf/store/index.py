"""The index of a store: its cursors, and which episode each row is in.

engine/native/rows/episodes.h states the same rules for the C engine.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from alfbuf.system.memory import Array

# The cursors are an int64 array [CURSORS, envs]. These are the indices of its first axis.
OLDEST = 0  # the first position that the env stores
NEXT = 1  # the position that its next row gets
EPISODE = 2  # the number of the episode that its newest row is in
OPENED_AT = 3  # the position at which that episode began
PHASE = 4  # the phase of that episode
CURSORS = 5  # the number of cursors

# The phases of an env's newest episode.
CLOSED = 0  # It gets no more rows.
OPEN = 1  # It gets more steps.
ENDING = 2  # Its flagged row has come, and it waits for its final row.
RESTART = 4  # With this extra bit, the next row begins a new episode although this one is open.

# Each row has a tag, which is ``(episode number & EPISODE_MASK) << 1 | terminated``.
EPISODE_MASK = 2**30 - 1

# Each episode has a start: the position of its first row, under two flags.
#
# DROPPED says that the episode is dropped. So writing one word drops all of it, even the rows that
# are still to come.
#
# CUT says that the episode was closed before its end came. It is set just before the closing, so it
# means nothing while the episode is open.
DROPPED = 2**62
CUT = 2**61
START_MASK = CUT - 1

CHUNK_BYTES = 2**22  # Work on all rows goes through about this many bytes at a time.
_WORK_BYTES_PER_ROW = 64  # about what the indices and masks of such work take for each row


class EpisodeBounds(NamedTuple):
    """Describes the episode of each of some stored rows. Each array has the positions' shape.

    Attributes:
        begin: the position of the episode's first row, which may have been evicted.
        stop: the position after its last stored row.
        is_closed: whether it gets no more rows.
        has_final_row: whether its last stored row is a final row.
        is_terminated: whether its last step is stored, and has the flag `terminated`.
        number: its number among the episodes of its env.
        is_dropped: whether it was passed to `drop_episodes`.
        is_cut: whether it was closed before its end came.
    """

    begin: Array
    stop: Array
    is_closed: Array
    has_final_row: Array
    is_terminated: Array
    number: Array
    is_dropped: Array
    is_cut: Array


class EpisodeIndex(NamedTuple):
    """The arrays that say where a store's episodes lie.

    Attributes:
        cursors: int64 ``[CURSORS, envs]``.
        tags: int32 ``[envs, max_length]``: each row's tag, at its position's slot.
        starts: int64 ``[envs, max_length]``: each episode's start, at its number's slot.
        final_rows: whether an episode's final observation has a row of its own.
    """

    cursors: Array
    tags: Array
    starts: Array
    final_rows: bool

    def start_of(self, env_ids: Array, numbers: Array) -> Array:
        """Returns the position at which each of the episodes with these numbers began."""
        return _read_ring(self.starts, env_ids, numbers) & START_MASK

    def episode_bounds(
        self, env_ids: Array, positions: Array, final_rows: bool = False
    ) -> EpisodeBounds:
        """Looks up the episode of each of some stored rows.

        Args:
            final_rows: whether a closed episode's last row may count as a final row, even if the
                layout has none.
        """
        oldest, end, newest_episode, _, phase = self.cursors[:, env_ids]

        # A tag holds only the low bits of its episode's number, so count back from the newest.
        tagged_episode = _read_ring(self.tags, env_ids, positions) >> 1
        episodes_since = (newest_episode - tagged_episode) & EPISODE_MASK
        number = newest_episode - episodes_since
        has_successor = episodes_since > 0

        start = _read_ring(self.starts, env_ids, number)
        begin = start & START_MASK
        stop = np.where(has_successor, self.start_of(env_ids, number + 1), end)
        is_closed = has_successor | (phase == CLOSED)

        # A closed episode ends in a final row, unless its last row terminated and so needs none.
        may_have_final_row = is_closed & (final_rows or self.final_rows)
        has_final_row = may_have_final_row & ~self._are_terminated(env_ids, stop - 1)
        last_step = np.where(has_final_row, stop - 2, stop - 1)
        is_last_step_stored = last_step >= np.maximum(begin, oldest)
        return EpisodeBounds(
            begin=begin,
            stop=stop,
            is_closed=is_closed,
            has_final_row=has_final_row,
            is_terminated=is_last_step_stored & self._are_terminated(env_ids, last_step),
            number=number,
            is_dropped=(start & DROPPED) != 0,
            is_cut=is_closed & ((start & CUT) != 0),
        )

    def mark_cut(self, env_ids: Array) -> None:
        """Sets `CUT` on these envs' open episodes. Call it just before closing them early.

        An episode whose last row terminated lacks no step, so it is not marked.
        """
        has_terminated = self._are_terminated(env_ids, self.cursors[NEXT, env_ids] - 1)
        is_open = self.cursors[PHASE, env_ids] != CLOSED
        self.starts[self.newest_entries(env_ids[is_open & ~has_terminated])] |= CUT

    def unmark_cut(self, env_ids: Array) -> None:
        """Clears `CUT` on these envs' open episodes, which go on although a closing had begun."""
        is_open = self.cursors[PHASE, env_ids] != CLOSED
        self.starts[self.newest_entries(env_ids[is_open])] &= ~CUT

    def newest_entries(self, env_ids: Array) -> tuple[Array, Array]:
        """Returns the index into `starts` of each env's newest episode."""
        return env_ids, self.cursors[EPISODE, env_ids] % self.starts.shape[1]

    def _are_terminated(self, env_ids: Array, positions: Array) -> Array:
        is_terminated: Array = (_read_ring(self.tags, env_ids, positions) & 1) == 1
        return is_terminated


def _read_ring(ring: Array, env_ids: Array, numbers: Array) -> Array:
    """Returns a ring's values at some positions or episode numbers."""
    values: Array = ring[env_ids, numbers % ring.shape[1]]
    return values


def positions_between(low: Array, high: Array) -> tuple[Array, Array]:
    """Returns every env id and position with ``low[env] <= position < high[env]``, env by env."""
    sizes = np.maximum(high - low, 0)
    env_ids = np.arange(len(low), dtype=np.int64).repeat(sizes)
    rows_before = sizes.cumsum() - sizes
    shifts = low - rows_before
    return env_ids, np.arange(len(env_ids), dtype=np.int64) + shifts[env_ids]


class Runs:
    """Several runs of consecutive positions, whose rows are numbered from 0, run after run.

    Often each env has one run, and the index of a run is then its env id.

    Args:
        low: each run's first position.
        high: the position after each run's last.

    Attributes:
        size: the number of rows in all runs.
    """

    def __init__(self, low: Array, high: Array) -> None:
        self._ends = np.maximum(high - low, 0).cumsum()
        self._shifts = high - self._ends
        self.size = int(self._ends[-1]) if len(self._ends) else 0

    def at(self, numbers: Array) -> tuple[Array, Array]:
        """Returns the index of the run, and the position, of the rows with these numbers."""
        runs = np.searchsorted(self._ends, numbers, "right")
        return runs, numbers + self._shifts[runs]

    def in_chunks(self, row_bytes: int) -> Iterator[tuple[Array, Array]]:
        """Yields the run indices and the positions of all rows in order, one chunk at a time.

        Args:
            row_bytes: what the caller will copy for each row. A chunk takes about `CHUNK_BYTES`.
        """
        step = max(CHUNK_BYTES // (_WORK_BYTES_PER_ROW + row_bytes), 1)
        for first in range(0, self.size, step):
            yield self.at(np.arange(first, min(first + step, self.size), dtype=np.int64))
