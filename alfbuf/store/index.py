"""The index of a ring: its cursors, and which episode each row is in. episodes.h says the same."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from alfbuf.system.memory import Array

# The cursors are int64 [CURSORS, envs]. An env stores the positions from OLDEST up to, but not
# including, NEXT. Its newest row is in episode number EPISODE, which began at the position
# OPENED_AT and is in PHASE.
OLDEST, NEXT, EPISODE, OPENED_AT, PHASE, CURSORS = range(6)

# Phases. ENDING waits for a final row. With the bit RESTART, the next row begins a new episode
# although this one has not closed yet.
CLOSED = 0
OPEN = 1
ENDING = 2
RESTART = 4

# A row's tag is ``(episode & EPISODE_MASK) << 1 | terminated``.
EPISODE_MASK = 2**30 - 1

# This bit of an episode's start says that it is dropped. So one word drops it whole, with any rows
# that are still to come.
DROPPED = 2**62

# This one says that the episode is cut: it was closed before its end came. It is set just before
# the closing, so it means nothing while the episode is open.
CUT = 2**61

START_MASK = CUT - 1

CHUNK_BYTES = 2**22  # Work on all rows goes through about this many bytes at a time.


class EpisodeBounds(NamedTuple):
    """The episodes of some stored rows. Each array has the shape of their positions.

    Attributes:
        begin: the position of the episode's first row, which may be gone.
        stop: the position after its last stored row.
        is_closed: whether no more rows will come.
        has_final_row: whether that last row holds only an observation.
        is_terminated: whether its last step is stored, and terminated.
        number: of the episode, in its env.
        is_dropped: whether `drop_episodes` has named it.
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
    """The arrays that say where episodes lie.

    Attributes:
        tags: int32 ``[envs, max_length]``, by position.
        starts: int64 ``[envs, max_length]``, by episode number: the position of its first row.
        final_rows: whether the observation after an ending has a row of its own.
    """

    cursors: Array
    tags: Array
    starts: Array
    final_rows: bool

    def start_of(self, env_ids: Array, numbers: Array) -> Array:
        """The position at which each of these episodes began."""
        return self.starts[env_ids, numbers % self.starts.shape[1]] & START_MASK  # type: ignore[no-any-return]

    def extent(self, env_ids: Array, positions: Array, final_rows: bool = False) -> EpisodeBounds:
        """With `final_rows`, an episode's last row may count as a final row in any layout."""
        oldest, end, newest, _, phase = self.cursors[:, env_ids]

        def at(ring: Array, numbers: Array) -> Array:
            return ring[env_ids, numbers % ring.shape[1]]  # type: ignore[no-any-return]

        age = (newest - (at(self.tags, positions) >> 1)) & EPISODE_MASK  # episodes begun since
        start = at(self.starts, newest - age)
        begin = start & START_MASK
        stop = np.where(age > 0, self.start_of(env_ids, newest - age + 1), end)
        is_closed = (age > 0) | (phase == CLOSED)
        # A closed episode ends in a final row, unless its last row terminated and so needs none.
        final_rows |= self.final_rows
        has_final_row = final_rows & is_closed & (at(self.tags, stop - 1) & 1 == 0)
        last_step = stop - 1 - has_final_row
        is_stored = last_step >= np.maximum(begin, oldest)
        is_terminated = is_stored & (at(self.tags, last_step) & 1 == 1)
        return EpisodeBounds(
            begin=begin,
            stop=stop,
            is_closed=is_closed,
            has_final_row=has_final_row,
            is_terminated=is_terminated,
            number=newest - age,
            is_dropped=start & DROPPED != 0,
            is_cut=is_closed & (start & CUT != 0),
        )

    def mark_cut(self, env_ids: Array) -> None:
        """Before the envs' open episodes are closed early. One that terminated lacks nothing."""
        last_slots = (self.cursors[NEXT, env_ids] - 1) % self.tags.shape[1]
        has_terminated = self.tags[env_ids, last_slots] & 1 == 1
        is_open = self.cursors[PHASE, env_ids] != CLOSED
        self.starts[self.newest_entries(env_ids[is_open & ~has_terminated])] |= CUT

    def unmark_cut(self, env_ids: Array) -> None:
        """For open episodes that go on after all, although somebody had begun to close them."""
        is_open = self.cursors[PHASE, env_ids] != CLOSED
        self.starts[self.newest_entries(env_ids[is_open])] &= ~CUT

    def newest_entries(self, env_ids: Array) -> tuple[Array, Array]:
        """Where in `starts` the envs' newest episodes are."""
        return env_ids, self.cursors[EPISODE, env_ids] % self.starts.shape[1]


def positions_between(low: Array, high: Array) -> tuple[Array, Array]:
    """Every env id and position with ``low[env] <= position < high[env]``, env by env."""
    sizes = np.maximum(high - low, 0)
    env_ids = np.arange(len(low), dtype=np.int64).repeat(sizes)
    shifts = low + sizes - sizes.cumsum()
    return env_ids, np.arange(len(env_ids), dtype=np.int64) + shifts[env_ids]


class Runs:
    """Numbers the positions of several runs from 0, one run after another.

    Args:
        low: each run's first position.
        high: the position after its last.
    """

    def __init__(self, low: Array, high: Array) -> None:
        self._ends = np.maximum(high - low, 0).cumsum()
        self._shifts = high - self._ends
        self.size = int(self._ends[-1:].sum())

    def at(self, numbers: Array) -> tuple[Array, Array]:
        """The runs and the positions with these numbers."""
        runs = np.searchsorted(self._ends, numbers, "right")
        return runs, numbers + self._shifts[runs]

    def in_chunks(self, row_bytes: int) -> Iterator[tuple[Array, Array]]:
        """All of them in order, for a few megabytes of rows at a time."""
        step = max(CHUNK_BYTES // (64 + row_bytes), 1)
        for first in range(0, self.size, step):
            yield self.at(np.arange(first, min(first + step, self.size), dtype=np.int64))
