"""Holding writers and learners to a ratio."""

import dataclasses
import functools
from typing import ClassVar

import numpy as np

from alfbuf.engine.rate_limiter import RateLimiter
from alfbuf.errors import FormatError, InvalidValueError
from alfbuf.replay.part import Part, State
from alfbuf.store.inputs import as_count, as_number
from alfbuf.store.schema import Entry, integers
from alfbuf.system.memory import Array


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
        self.rate_limiter(np.zeros((), np.int64), np.zeros(3, np.int64)).require_slack()

    def entries(self) -> dict[str, Entry]:
        return {"drawn": Entry(integers())}

    def check_state(self, state: State) -> None:
        if not 0 <= state["drawn"] < 2**62:
            raise FormatError(f"the count of anchors drawn makes no sense: {state['drawn']}")

    def rate_limiter(self, drawn: Array, notes: Array) -> RateLimiter:
        return RateLimiter(self.ratio, self.min_size, self.tolerance, drawn, notes)
