"""One limiter for all shards, kept by the learner."""

import numpy as np

from alfbuf.replay.limiter import SamplesPerInsert


class Pace:
    """Counts rows added and anchors drawn, and asks the limiter, if there is one."""

    def __init__(self, limiter: SamplesPerInsert | None, added: int, drawn: int) -> None:
        self.limiter = limiter
        self.added = added
        self._drawn = np.array(drawn, np.int64)
        self._rule = limiter.rate_limiter(self._drawn, np.zeros(3, np.int64)) if limiter else None

    @property
    def drawn(self) -> int:
        return int(self._drawn)

    def admits_write(self, rows: int, promised: int = 0) -> bool:
        """Whether `rows` may follow those added, and those `promised` but not yet there."""
        return not self._rule or self._rule.admits_write(self.added + promised, rows)

    def admits_draw(self, anchors: int) -> bool:
        return not self._rule or self._rule.admits_draw(self.added, anchors)

    def would_admit_draw(self, anchors: int) -> bool:
        return not self._rule or self._rule.would_admit_draw(self.added, anchors)

    def note_draw(self, anchors: int) -> None:
        if self._rule:
            self._rule.note_draw(anchors)

    def note_starving(self) -> None:
        if self._rule:
            self._rule.let_one_write_pass()
