"""Every new row once, before any is replayed."""

import dataclasses
from typing import Any, ClassVar

from alfbuf.engine.plan import DrawRule
from alfbuf.replay.selectors.selector import Selector
from alfbuf.replay.selectors.uniform import Uniform
from alfbuf.replay.selectors.wrapper import Wrapper, as_base
from alfbuf.store.record import Record
from alfbuf.store.schema import Entry, integers

_UNDRAWN = "first_undrawn"


@dataclasses.dataclass
class Online(Wrapper):
    """Rows that it has not given yet come first, oldest first, in windows that do not overlap.

    Those have a probability and an importance weight of 1. The rest of the batch comes from `base`,
    by default `Uniform`. How far each env has been given is shared and saved with the buffer.
    """

    base: Selector = dataclasses.field(default_factory=Uniform)

    can_be_base = False
    _CHECKS: ClassVar = {"base": as_base}
    ADJUSTABLE = ("beta",)

    def choice(self) -> DrawRule:
        return (self.base.choice() or DrawRule())._replace(first_undrawn=_UNDRAWN)

    def entries_for(self, record: Record, episodes: Any, envs: int) -> dict[str, Entry]:
        return {_UNDRAWN: Entry(integers(envs))}
