"""`Recent`, which draws a share of each batch from the newest steps."""

import dataclasses
from typing import ClassVar

from alfbuf.engine.plan import MOST_SHARES, DrawRule, Setting, Share
from alfbuf.errors import InvalidValueError
from alfbuf.replay.part import built_in
from alfbuf.replay.selectors.selector import Selector
from alfbuf.replay.selectors.uniform import Uniform
from alfbuf.replay.selectors.wrapper import Wrapper, as_base
from alfbuf.store.inputs import as_count, as_fraction


def _as_base_of_recent(name: str, value: object) -> Selector:
    base = as_base(name, value)
    base_rule = base.draw_rule() or DrawRule()
    if len(base_rule.shares) == MOST_SHARES:
        raise InvalidValueError(f"at most {MOST_SHARES} Recents can lie inside one another")
    return base


@built_in
@dataclasses.dataclass
class Recent(Wrapper):
    """Draws a share of the batch from each env's newest steps, and the rest by another selector.

    Probabilities are those of the mixture, and importance weights follow `base`'s rule. While no
    valid anchor is recent, `base` gives the whole batch. You can assign `steps` and `ratio` later.

    Args:
        steps: how many of each env's newest rows count as recent. Among them the draw is uniform,
            whatever their priority.
        ratio: the share of the batch, from 0 to 1. A fraction of an anchor is rounded at random.
        base: the built-in selector that gives the rest of the batch; by default `Uniform`.

    Raises:
        InvalidValueError: if a number is out of range, if `base` is `Online` or a selector of your
            own, or if more than four `Recent` selectors lie inside one another.
    """

    steps: int
    ratio: float
    base: Selector = dataclasses.field(default_factory=Uniform)

    _CHECKS: ClassVar = {"steps": as_count, "ratio": as_fraction, "base": _as_base_of_recent}
    ADJUSTABLE = ("steps", "ratio", "beta")

    def draw_rule(self) -> DrawRule:
        base_rule = self.base.draw_rule() or DrawRule()
        share = Share(Setting(self, "steps"), Setting(self, "ratio"))
        return base_rule._replace(shares=(share, *base_rule.shares))
