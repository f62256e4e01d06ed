"""The limiter's rule. rate_limiter.h says the same."""

from typing import NamedTuple

from alfbuf.errors import InvalidValueError
from alfbuf.system.memory import Array

# The notes: the size that each side last asked for, and whether one more write may pass because a
# learner found no valid anchor.
_LAST_WRITE, _LAST_DRAW, _MAY_PASS = range(3)


class RateLimiter(NamedTuple):
    """A limiter's settings and its state. `added` is always the number of rows added so far.

    Attributes:
        drawn: one int64, the number of anchors drawn so far.
        notes: three int64s, at first zero.
    """

    ratio: float
    min_size: int
    tolerance: float
    drawn: Array
    notes: Array

    def admits_write(self, added: int, rows: int) -> bool:
        """Whether `rows` may be added now. If so, they must be."""
        if added < self.min_size:
            return True
        self.require_slack(rows=rows)
        may_pass = bool(self.notes[_MAY_PASS])
        self.notes[_LAST_WRITE] = rows
        self.notes[_MAY_PASS] = False
        return may_pass or self._due(added + rows) <= self.tolerance

    def admits_draw(self, added: int, anchors: int) -> bool:
        """Whether `anchors` may be drawn now. Writers will leave room for batches of that size."""
        self.require_slack(anchors=anchors)
        self.notes[_LAST_DRAW] = anchors
        return self.would_admit_draw(added, anchors)

    def would_admit_draw(self, added: int, anchors: int) -> bool:
        """As `admits_draw`, but it changes nothing, and never raises."""
        is_due = added >= self.min_size and self._due(added) - anchors >= -self.tolerance
        return is_due and self._slack(0, anchors)[0] <= self.tolerance

    def note_draw(self, anchors: int) -> None:
        self.drawn[...] += anchors
        self.notes[_MAY_PASS] = False

    def let_one_write_pass(self) -> bool:
        """For a learner that finds no valid anchor. False if one could pass already."""
        could_pass, self.notes[_MAY_PASS] = self.notes[_MAY_PASS], True
        return not could_pass

    def rebalance(self, added: int) -> None:
        """Makes neither side ahead, for rows that were added under another limiter."""
        self.drawn[...], self.notes[:] = min(self.ratio * max(added - self.min_size, 0), 2**61), 0

    def require_slack(self, rows: int = 0, anchors: int = 0) -> None:
        """Raises if calls of these sizes could block each other. 0 is the size last asked for."""
        needed, rows, anchors = self._slack(rows, anchors)
        if needed > self.tolerance:
            raise InvalidValueError(
                f"writes of {rows} rows and batches of {anchors} could block each other for ever: "
                f"at ratio {self.ratio} they need a tolerance of {needed}, not {self.tolerance}"
            )

    def _slack(self, rows: int, anchors: int) -> tuple[float, int, int]:
        rows = rows or max(int(self.notes[_LAST_WRITE]), 1)
        anchors = anchors or max(int(self.notes[_LAST_DRAW]), 1)
        return (self.ratio * rows + anchors) / 2, rows, anchors

    def _due(self, added: int) -> float:
        return self.ratio * (added - self.min_size) - int(self.drawn)
