"""One limiter for all shards, kept by the learner."""

import numpy as np

from alfbuf.kernels.protocol import CURSORS, END
from alfbuf.replay.limiter import SamplesPerInsert


class Pace:
    """Counts rows added and anchors drawn, and asks the limiter, if there is one."""

    def __init__(self, limiter: SamplesPerInsert | None, added: int, drawn: int) -> None:
        self.limiter, self.added = limiter, added
        slots = limiter.slots(1, 1) if limiter else {}
        self._state = {name: np.zeros(slot.spec.shape, np.int64) for name, slot in slots.items()}
        self._state |= {"cursors": np.zeros((CURSORS, 1), np.int64), "drawn": np.array(drawn)}

    @property
    def drawn(self) -> int:
        return int(self._state["drawn"])

    def admits_write(self, rows: int, promised: int = 0) -> bool:
        """Whether `rows` may follow those added, and those `promised` but not yet there."""
        self._state["cursors"][END] = self.added + promised
        return not self.limiter or self.limiter.admits_write(self._state, rows)

    def admits_draw(self, anchors: int) -> bool:
        self._state["cursors"][END] = self.added
        return not self.limiter or self.limiter.admits_draw(self._state, anchors)

    def note_draw(self, anchors: int) -> None:
        if self.limiter:
            self.limiter.note_draw(self._state, anchors)

    def note_starving(self) -> None:
        if self.limiter:
            self.limiter.note_starving(self._state)
