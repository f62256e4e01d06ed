"""The rule of the rate limiter. native/rows/rate_limiter.h states the same rule in C.

Once `min_size` rows have been added, each further row entitles the learners to `ratio` anchors.
The anchors that they are entitled to but have not drawn yet are *due*. A write or a draw is
admitted if it leaves the number of due anchors between ``-tolerance`` and `tolerance`.
"""

import dataclasses

from alfbuf.errors import InvalidValueError
from alfbuf.system.memory import Array

_MOST_DRAWN = 2**61  # This leaves the int64 count of drawn anchors room to grow.


class _Note:
    """Makes one word of `RateLimiter.notes` readable and assignable as an attribute."""

    def __init__(self, index: int) -> None:
        self._index = index

    def __get__(self, rate_limiter: "RateLimiter", owner: type) -> int:
        return int(rate_limiter.notes[self._index])

    def __set__(self, rate_limiter: "RateLimiter", value: int) -> None:
        rate_limiter.notes[self._index] = value


@dataclasses.dataclass(eq=False)
class RateLimiter:
    """A rate limiter's settings and state. The store's lock guards the state.

    In each method, `added` is the number of rows that the buffer has been given so far.

    Attributes:
        ratio: The number of anchors to draw for each added row.
        min_size: The number of rows that must be added before the first draw.
        tolerance: The number of anchors by which either side may be ahead.
        drawn: One int64, which counts the anchors that were drawn so far.
        notes: Three int64s, at first zero, which the C shares. They hold the next three attributes.
        last_write: The number of rows that a writer last asked for.
        last_draw: The number of anchors that a learner last asked for.
        may_pass: Whether the next write is admitted anyway, because a learner found no anchor.
    """

    ratio: float
    min_size: int
    tolerance: float
    drawn: Array
    notes: Array

    last_write = _Note(0)
    last_draw = _Note(1)
    may_pass = _Note(2)

    def admits_write(self, added: int, rows: int) -> bool:
        """Says whether `rows` more rows may be added now. If so, the caller must add them."""
        if added < self.min_size:
            return True
        self.require_enough_tolerance(rows=rows)
        may_pass = bool(self.may_pass)
        self.last_write = rows
        self.may_pass = False
        return may_pass or self._anchors_due(added + rows) <= self.tolerance

    def admits_draw(self, added: int, anchors: int) -> bool:
        """Says whether `anchors` anchors may be drawn now, and notes that size for the writers."""
        self.require_enough_tolerance(anchors=anchors)
        self.last_draw = anchors
        return self.would_admit_draw(added, anchors)

    def would_admit_draw(self, added: int, anchors: int) -> bool:
        """Says whether `anchors` anchors may be drawn now. It changes nothing, and never raises."""
        if added < self.min_size or self._anchors_due(added) - anchors < -self.tolerance:
            return False
        rows, anchors = self._sizes_or_last(0, anchors)
        return self._needed_tolerance(rows, anchors) <= self.tolerance

    def note_draw(self, anchors: int) -> None:
        """Counts the anchors of a draw that was made."""
        self.drawn[...] += anchors
        self.may_pass = False

    def let_one_write_pass(self) -> bool:
        """Admits the next write whatever is due. Returns False if that was the case already.

        A learner that finds no valid anchor calls it, since both sides would otherwise wait.
        """
        could_pass = self.may_pass
        self.may_pass = True
        return not could_pass

    def rebalance(self, added: int) -> None:
        """Puts neither side ahead. It is for rows that were added under another rate limiter."""
        entitled = self.ratio * max(added - self.min_size, 0)
        self.drawn[...] = min(entitled, _MOST_DRAWN)
        self.notes[:] = 0

    def require_enough_tolerance(self, rows: int = 0, anchors: int = 0) -> None:
        """Raises if writes of `rows` and draws of `anchors` could block each other for ever.

        A size of 0 stands for the size that was last asked for.
        """
        rows, anchors = self._sizes_or_last(rows, anchors)
        needed = self._needed_tolerance(rows, anchors)
        if needed > self.tolerance:
            raise InvalidValueError(
                f"writes of {rows} rows and batches of {anchors} could block each other for ever: "
                f"at ratio {self.ratio} they need a tolerance of {needed}, not {self.tolerance}"
            )

    def _sizes_or_last(self, rows: int, anchors: int) -> tuple[int, int]:
        """Returns both sizes, with a 0 replaced by the size that was last asked for, or by 1."""
        return rows or max(self.last_write, 1), anchors or max(self.last_draw, 1)

    def _needed_tolerance(self, rows: int, anchors: int) -> float:
        """Returns the least tolerance at which such a write or such a draw is always admitted."""
        return (self.ratio * rows + anchors) / 2

    def _anchors_due(self, added: int) -> float:
        return self.ratio * (added - self.min_size) - int(self.drawn)
