"""A share of each batch from the newest steps."""

import dataclasses
from typing import Any, ClassVar

from alfbuf.engine.plan import MOST_SHARES, DrawRule, Setting, Share
from alfbuf.errors import InvalidValueError
from alfbuf.replay.selectors.selector import Selector
from alfbuf.replay.selectors.uniform import Uniform
from alfbuf.replay.selectors.wrapper import Wrapper, as_base
from alfbuf.store.inputs import as_count, as_fraction


def _as_base(name: str, value: Any) -> Selector:
    base = as_base(name, value)
    if len((base.choice() or DrawRule()).shares) == MOST_SHARES:
        raise InvalidValueError(f"at most {MOST_SHARES} Recents can lie inside one another")
    return base


@dataclasses.dataclass
class Recent(Wrapper):
    """A share of the batch from each env's newest steps, and the rest from another selector.

    Probabilities are those of the mixture, and importance weights follow `base`'s rule. While no
    valid anchor is that new, `base` gives the whole batch.

    Args:
        steps: how many of each env's newest rows count as recent. Among them the draw is uniform,
            whatever their priority.
        ratio: the share, from 0 to 1. A fraction of an anchor is rounded at random.
        base: by default `Uniform`.
    """

    steps: int
    ratio: float
    base: Selector = dataclasses.field(default_factory=Uniform)

    _CHECKS: ClassVar = {"steps": as_count, "ratio": as_fraction, "base": _as_base}
    ADJUSTABLE = ("steps", "ratio", "beta")

    def choice(self) -> DrawRule:
        base = self.base.choice() or DrawRule()
        share = Share(Setting(self, "steps"), Setting(self, "ratio"))
        return base._replace(shares=(share, *base.shares))
