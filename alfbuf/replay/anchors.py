"""Which rows a sample may start at.

*Picks* are ``[3, n]``: env ids, positions and rows. A *group* is a range of env ids.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from alfbuf import kernels
from alfbuf.buffers.ring import Ring, count_between, spans
from alfbuf.buffers.storage import GENERATION
from alfbuf.kernels.protocol import BEGIN, CENSUS, CLOSED, OPENED, PHASE, STOP, VALID_COUNT, Array
from alfbuf.replay.episodes import Episodes

BOUNDARIES = ("cross", "within", "pad")
UNBOUNDED = 2**40  # a reach that only an episode's edge stops
KEY = struct.Struct("6q")
_CHUNK = 2**14
_NO_PICKS = np.empty((3, 0), np.int64)


class Window(NamedTuple):
    """The rows of one sample: `burn_in` before its anchor, and `length` from it on.

    Each of them may read `before` rows behind it and `after` rows ahead, within its episode.
    """

    length: int
    burn_in: int
    boundary: str
    before: int
    after: int


class Anchors:
    """The valid anchors for one window: an interval in each env, less the rows that a test bars.

    Both ends of an interval only ever move up, and of the rows in it, only the last can still
    change. So a cache of validity catches up by looking only at the ends. Used under the lock,
    after `refresh`.

    Attributes:
        low: for each env, the first position of its interval.
        high: the position after its last.
        key: bytes that tell these anchors from others, also those before a load.
        version: of the ring, when it was last refreshed.
    """

    def __init__(
        self, ring: Ring, episodes: Episodes | None, window: Window, newest: int | None = None
    ) -> None:
        self.state, self.max_length = ring.state, ring.max_length
        self.window, self.generation, self.version = window, ring.signals[GENERATION], -1
        length, burn_in, boundary, before, after = window
        self.key = KEY.pack(
            self.generation, length, burn_in, BOUNDARIES.index(boundary), before, after
        )
        self.low, self.high = ring.start, ring.end
        self._ring, self._episodes, self._newest = ring, episodes, newest
        self._all_envs = np.arange(ring.envs)
        self._is_whole_ring = not (length > 1 or burn_in or before or after or newest)
        has_final_rows = bool(episodes and episodes.has_final_rows)
        must_be_step = has_final_rows and (length == 1 or boundary == "pad")
        behind, ahead = (burn_in, length - 1) if boundary == "within" else (0, 0)
        self._rule, self._has_test = (behind, ahead, must_be_step), behind or ahead or must_be_step
        self._tags = ring.state.get("episode_tags", np.empty(0, np.int32))
        # Each env's last row may be listed again, so there must be room for more than those.
        self._changed = np.empty(_CHUNK + ring.envs, np.int64)
        self._tally: _Tally | None = None
        self._recent: dict[int, Anchors] = {}

    def refresh(self) -> None:
        version = self._ring.monitor.version
        if version != self.version and not self._is_whole_ring:
            self.low, self.high = self._interval()
        self.version = version

    def newest(self, steps: int) -> "Anchors":
        """Those of the anchors that are among each env's newest `steps` rows."""
        if steps not in self._recent:
            self._recent = {steps: Anchors(self._ring, self._episodes, self.window, steps)}
        self._recent[steps].refresh()
        return self._recent[steps]

    def catch_up(self, census: Array, valid: Array) -> Iterator[Array]:
        """Updates a cache of validity, at first zero, and gives the rows that may have changed."""
        cursors, rows = self._ring.cursors, self._changed
        count = len(rows)
        while count == len(rows):
            rule = self._tags, self._rule, self.low, self.high
            count = kernels.survey(cursors, *rule, census, valid, rows)
            yield rows[:count]

    def count(self, group: slice) -> int:
        """How many valid anchors `group` has."""
        if not self._has_test:
            return count_between(self.low[group], self.high[group])
        return int(np.add.reduce(self._counted().census[VALID_COUNT, group]))

    def draw(self, group: slice, size: int, rng: np.random.Generator) -> tuple[Array, int]:
        """`size` picks, each valid anchor equally likely, and `count`. No picks if that is 0."""
        intervals = self.low[group], self.high[group], group.start, self.max_length
        if not self._has_test:
            picks = np.empty((3, size), np.int64)
            return picks, kernels.locate(*intervals, rng.random(size), picks)
        count, valid = self.count(group), self._counted().valid
        picks, total = _NO_PICKS, count_between(*intervals[:2])
        while count and (lacking := size - picks.shape[1]):
            tries = (lacking + 4 + size // 8) * total // count
            if tries > total:  # listing them all is less work
                chunks = spans(*intervals)
                every = np.hstack([chunk.compress(valid[chunk[2]], 1) for chunk in chunks])
                return every.take(rng.integers(count, size=size), 1), count
            more = np.empty((3, tries), np.int64)
            kernels.locate(*intervals, rng.random(tries), more)
            more = more.take(valid[more[2]].nonzero()[0][:lacking], 1)
            picks = np.hstack([picks, more]) if picks.size else more
        return picks, count

    def _interval(self) -> tuple[Array, Array]:
        """Only an env's oldest episode can lack its start, and only its newest can be open."""
        ring = self._ring
        length, burn_in, boundary, before, after = self.window
        if boundary == "pad":  # the window, too, stops at the episode's edges
            before, after, burn_in, length = before + burn_in, after + length - 1, 0, 1
        low, high = ring.start, ring.end
        if before and self._episodes:
            oldest = self._episodes.bounds(self.state, self._all_envs, ring.start)
            clear_of_the_cut = np.minimum(low + before, oldest[STOP])
            low = np.where((oldest[BEGIN] < low) & (low < high), clear_of_the_cut, low)
        if after:
            clear_of_the_end = np.maximum(high - after, ring.cursors[OPENED])
            high = np.where(ring.cursors[PHASE] == CLOSED, high, clear_of_the_end)
        low = low + burn_in
        if self._newest:
            low = np.maximum(low, ring.end - self._newest)
        return low, np.maximum(high - (length - 1) if length > 1 else high, low)

    def _counted(self) -> "_Tally":
        tally = self._tally or _Tally(self._ring.envs, self.max_length)
        if tally.version != self.version:
            self._tally = None  # so that Ctrl-C leaves no half-updated one behind
            for _ in self.catch_up(tally.census, tally.valid):
                pass
            tally.version, self._tally = self.version, tally
        return tally


class _Tally:
    """This process's cache of which rows are valid."""

    def __init__(self, envs: int, max_length: int) -> None:
        self.valid = np.zeros(envs * max_length, bool)
        self.census, self.version = np.zeros((CENSUS, envs), np.int64), -1
