"""`SamplesPerInsert`, the part that holds writers and learners to a ratio."""

import dataclasses
import functools
from typing import ClassVar

import numpy as np

from alfbuf.engine.rate_limiter import RateLimiter
from alfbuf.errors import FormatError, InvalidValueError
from alfbuf.replay.part import Part, State, built_in
from alfbuf.store.inputs import as_count, as_number
from alfbuf.store.schema import Entry, integers
from alfbuf.system.memory import Array

_NOTE_WORDS = 3  # the length of a `RateLimiter`'s notes
_DRAWN_LIMIT = 2**62  # A stored count this large can only come from damage, and might overflow.


@built_in
@dataclasses.dataclass
class SamplesPerInsert(Part):
    """Counts anchors drawn against rows added, and holds back whichever side is ahead.

    With ``due = ratio * (added - min_size) - drawn``, a call waits if it would take `due` past
    `tolerance` in either direction. Writers go on while a learner finds no valid anchor.

    Args:
        ratio: how many anchors to draw for each row that is added. It must be more than 0.
        min_size: how many rows to add before the first draw.
        tolerance: by how many anchors either side may be ahead. Unless ``2 * tolerance`` is at
            least a batch plus `ratio` times the rows of a write, both sides could wait for ever, so
            such a write or draw raises.

    Raises:
        InvalidValueError: if an argument is out of range, or if `tolerance` is too small even for
            writes of one row and batches of one anchor.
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
        drawn = np.zeros((), np.int64)
        notes = np.zeros(_NOTE_WORDS, np.int64)
        self.rate_limiter(drawn, notes).require_enough_tolerance()

    def entries(self) -> dict[str, Entry]:
        return {"drawn": Entry(integers())}

    def check_state(self, state: State) -> None:
        if not 0 <= state["drawn"] < _DRAWN_LIMIT:
            raise FormatError(f"the count of anchors drawn makes no sense: {state['drawn']}")

    def rate_limiter(self, drawn: Array, notes: Array) -> RateLimiter:
        """Returns the engine's limiter for these settings.

        Args:
            drawn: the int64 scalar in which it counts the anchors that were drawn.
            notes: the int64 array in which it notes the sizes of the last write and draw.
        """
        return RateLimiter(self.ratio, self.min_size, self.tolerance, drawn, notes)
