"""Which rows a sample may start at.

*Picks* are ``[3, n]``: env ids, positions and rows. A *group* is a range of env ids.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from alfbuf import kernels
from alfbuf.buffers.ring import Ring, spans
from alfbuf.buffers.storage import GENERATION
from alfbuf.kernels.protocol import BEGIN, CLOSED, OPENED, PHASE, STEPS_STOP, STOP, Array
from alfbuf.replay.episodes import Episodes

BOUNDARIES = ("cross", "within", "pad")
UNBOUNDED = 2**40  # a reach that only an episode's edge stops
KEY = struct.Struct("6q")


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
    """The valid anchors for one window: an interval in each env, less the rows that `test` bars.

    Both ends of an interval only ever move up, and of the rows in it, only the last can still
    change. So a cache of validity catches up by looking at what `changes` gives. Used under the
    lock, after `refresh`.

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
        self._must_fit = boundary == "within" and length + burn_in > 1
        self._must_be_step = bool(episodes and episodes.has_final_rows) and (
            length == 1 or boundary == "pad"
        )
        self.has_test = self._must_fit or self._must_be_step
        self._census: _Census | None = None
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

    def test(self, picks: Array) -> Array:
        """Which of `picks`, all from the intervals, are valid."""
        assert self._episodes
        positions = picks[1]
        bounds = self._episodes.bounds(self.state, picks[0], positions)
        valid: Array = positions < bounds[STEPS_STOP] if self._must_be_step else np.True_  # type: ignore[assignment]
        if self._must_fit:
            valid = valid & (bounds[BEGIN] <= positions - self.window.burn_in)
            valid &= positions + self.window.length <= bounds[STOP]
        return valid

    def changes(self, seen: Array) -> Iterator[tuple[Array, Array | bool]]:
        """Picks that may have changed since the intervals were `seen`, with their validity now.

        `seen` is ``[2, envs]``, at first zero, and is brought up to date at the end.
        """
        seen_low, seen_high = seen
        for picks in spans(seen_low, np.minimum(self.low, seen_high), self.max_length):
            yield picks, False
        first = np.maximum(self.low, seen_high - 1 if self.has_test else seen_high)
        for picks in spans(first, self.high, self.max_length):
            yield picks, self.test(picks) if self.has_test else True
        seen_low[:], seen_high[:] = self.low, self.high

    def count(self, group: slice) -> int:
        """How many valid anchors `group` has."""
        if not self.has_test:
            return int((self.high[group] - self.low[group]).sum())
        return int(self._counted().counts[group].sum())

    def draw(self, group: slice, size: int, rng: np.random.Generator) -> tuple[Array, int]:
        """`size` picks, each valid anchor equally likely, and `count`. No picks if that is 0."""
        low, high = self.low[group], self.high[group]
        if not self.has_test:
            picks = np.empty((3, size), np.int64)
            total = kernels.locate(low, high, group.start, self.max_length, rng.random(size), picks)
            return picks, total
        valid, count = self._counted().valid, self.count(group)
        picks, total = np.empty((3, 0), np.int64), int((high - low).sum())
        while count and picks.shape[1] < size:
            tries = int((size - picks.shape[1] + 4 + size // 8) * total / count)
            if tries > total:  # listing them all is less work
                chunks = spans(low, high, self.max_length, group.start)
                every = np.hstack([chunk.compress(valid[chunk[2]], 1) for chunk in chunks])
                return every.take(rng.integers(count, size=size), 1), count
            more = np.empty((3, tries), np.int64)
            kernels.locate(low, high, group.start, self.max_length, rng.random(tries), more)
            more = more.take(valid[more[2]].nonzero()[0][: size - picks.shape[1]], 1)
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

    def _counted(self) -> "_Census":
        census = self._census or _Census(self._ring.envs, self.max_length)
        if census.version != self.version:
            self._census = None  # so that Ctrl-C leaves no half-updated one behind
            for (env_ids, _, rows), valid in self.changes(census.seen):
                gained = np.subtract(valid, census.valid[rows], dtype=np.int64)
                np.add.at(census.counts, env_ids, gained)
                census.valid[rows] = valid
            census.version, self._census = self.version, census
        return census


class _Census:
    """This process's record of which rows pass the test."""

    def __init__(self, envs: int, max_length: int) -> None:
        self.valid = np.zeros(envs * max_length, bool)
        self.counts, self.seen = np.zeros(envs, np.int64), np.zeros((2, envs), np.int64)
        self.version = -1
