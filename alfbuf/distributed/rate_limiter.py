"""One rate limiter for all shards together, which the learner keeps."""

import numpy as np

from alfbuf.replay.limiter import SamplesPerInsert


class ShardedRateLimiter:
    """Applies a `SamplesPerInsert` to the counts of all shards. Without one, it admits everything.

    The shards have no limiters of their own. The caller must hold the `ShardedReplay`'s lock.

    Attributes:
        added: the number of rows added so far. Whoever writes rows adds them to it.
    """

    def __init__(self, limiter: SamplesPerInsert | None, added: int, drawn: int) -> None:
        self.added = added
        self._drawn = np.array(drawn, np.int64)
        self._rule = limiter.rate_limiter(self._drawn, np.zeros(3, np.int64)) if limiter else None

    @property
    def is_enabled(self) -> bool:
        return self._rule is not None

    @property
    def drawn(self) -> int:
        """The number of anchors drawn so far."""
        return int(self._drawn)

    def admits_write(self, rows: int, expected_rows: int = 0) -> bool:
        """Whether `rows` may be added now, given that `expected_rows` are still on their way."""
        return self._rule is None or self._rule.admits_write(self.added + expected_rows, rows)

    def admits_draw(self, anchors: int) -> bool:
        """Whether so many anchors may be drawn now. Writers will leave room for such batches."""
        return self._rule is None or self._rule.admits_draw(self.added, anchors)

    def would_admit_draw(self, anchors: int) -> bool:
        """Answers as `admits_draw` does, but changes nothing and never raises."""
        return self._rule is None or self._rule.would_admit_draw(self.added, anchors)

    def note_draw(self, anchors: int) -> None:
        """Counts anchors that have been drawn."""
        if self._rule is not None:
            self._rule.note_draw(anchors)

    def let_one_write_pass(self) -> None:
        """Admits the next write whatever the counts say, since the learner found no anchor."""
        if self._rule is not None:
            self._rule.let_one_write_pass()
