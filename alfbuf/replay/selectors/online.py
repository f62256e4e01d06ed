"""`Online`, which gives every new row once before any is replayed."""

import dataclasses
from typing import ClassVar

from alfbuf.engine.plan import DrawRule
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.part import built_in
from alfbuf.replay.selectors.selector import Selector
from alfbuf.replay.selectors.uniform import Uniform
from alfbuf.replay.selectors.wrapper import Wrapper, as_base
from alfbuf.store.record import Record
from alfbuf.store.schema import Entry, integers

# The name of the state's array that holds each env's first position that was not given yet.
_FIRST_UNDRAWN = "first_undrawn"


@built_in
@dataclasses.dataclass
class Online(Wrapper):
    """Fills a batch first with the rows that it has not given yet, and then from another selector.

    The new rows come oldest first, in windows that do not overlap. They have a probability and an
    importance weight of 1. How far each env has been given is shared and saved with the buffer.

    Args:
        base: the built-in selector that gives the rest of the batch; by default `Uniform`.

    Raises:
        InvalidValueError: if `base` is another `Online`, or a selector of your own.
    """

    base: Selector = dataclasses.field(default_factory=Uniform)

    can_be_base = False
    _CHECKS: ClassVar = {"base": as_base}
    ADJUSTABLE = ("beta",)

    def draw_rule(self) -> DrawRule:
        base_rule = self.base.draw_rule() or DrawRule()
        return base_rule._replace(first_undrawn=_FIRST_UNDRAWN)

    def entries_for(self, record: Record, episodes: Episodes | None, envs: int) -> dict[str, Entry]:
        return {_FIRST_UNDRAWN: Entry(integers(envs))}
