"""Holding writers and learners to a ratio."""

import dataclasses
import functools
from typing import ClassVar

from alfbuf.buffers.inputs import as_count, as_number
from alfbuf.buffers.layout import Kind, Slot, integers
from alfbuf.errors import FormatError, InvalidValueError
from alfbuf.kernels.protocol import END
from alfbuf.replay.part import Part, State

# The slot "limiter": the sizes that each side last asked for, and a pass for one write.
_WRITE, _DRAW, _PASS = range(3)


@dataclasses.dataclass
class SamplesPerInsert(Part):
    """Counts anchors drawn against rows added, and holds back whichever side is ahead.

    With ``due = ratio * (added - min_size) - drawn``, a call waits if it would take `due` past
    `tolerance` in either direction. Writers go on while a learner finds no valid anchor.

    Args:
        ratio: anchors to draw for each row added.
        min_size: the rows to add before the first draw.
        tolerance: in anchors. Unless ``2 * tolerance`` is at least a batch plus `ratio` times the
            rows of a write, both sides could wait for ever, so such a call raises.
    """

    ratio: float
    min_size: int
    tolerance: float

    _CHECKS: ClassVar = {
        "ratio": as_number,
        "min_size": functools.partial(as_count, minimum=0),
        "tolerance": as_number,
    }

    def __post_init__(self) -> None:
        if not self.ratio:
            raise InvalidValueError("ratio must be more than 0")
        self._require_slack(1, 1)

    def slots(self, envs: int, max_length: int) -> dict[str, Slot]:
        return {"drawn": Slot(integers()), "limiter": Slot(integers(3), Kind.CACHE)}

    def check_state(self, state: State) -> None:
        if not 0 <= state["drawn"] < 2**62:
            raise FormatError(f"the count of anchors drawn makes no sense: {state['drawn']}")

    def admits_write(self, state: State, rows: int) -> bool:
        """Whether `rows` may be added now. If so, they must be."""
        added, notes = int(state["cursors"][END].sum()), state["limiter"]
        if added < self.min_size:
            return True
        self._require_slack(rows, max(int(notes[_DRAW]), 1))
        has_pass, notes[_WRITE], notes[_PASS] = notes[_PASS], rows, False
        return bool(has_pass) or self._due(state, added + rows) <= self.tolerance

    def admits_draw(self, state: State, anchors: int) -> bool:
        """Whether `anchors` may be drawn now."""
        added, notes = int(state["cursors"][END].sum()), state["limiter"]
        self._require_slack(max(int(notes[_WRITE]), 1), anchors)
        notes[_DRAW] = anchors
        return added >= self.min_size and self._due(state, added) - anchors >= -self.tolerance

    def forgive(self, state: State) -> None:
        """Makes nothing due to either side, for rows that were added under another limiter."""
        added = int(state["cursors"][END].sum())
        state["drawn"][...] = self.ratio * max(added - self.min_size, 0)

    def note_draw(self, state: State, anchors: int) -> None:
        state["drawn"] += anchors
        state["limiter"][_PASS] = False

    def note_starving(self, state: State) -> bool:
        """Lets one more write through. Says whether that is news."""
        had_pass, state["limiter"][_PASS] = state["limiter"][_PASS], True
        return not had_pass

    def _due(self, state: State, added: int) -> float:
        return self.ratio * (added - self.min_size) - int(state["drawn"])

    def _require_slack(self, rows: int, anchors: int) -> None:
        needed = (self.ratio * rows + anchors) / 2
        if needed > self.tolerance:
            raise InvalidValueError(
                f"writes of {rows} rows and batches of {anchors} could block each other for ever: "
                f"at ratio {self.ratio} they need a tolerance of {needed}, not {self.tolerance}"
            )
