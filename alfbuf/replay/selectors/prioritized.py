"""`Prioritized`, which draws anchors in proportion to their priority."""

import dataclasses
import functools
import math
from typing import ClassVar

from alfbuf.engine.plan import LARGEST_WEIGHT, DrawRule, Setting, Weighting
from alfbuf.errors import InvalidValueError
from alfbuf.replay.part import built_in
from alfbuf.replay.selectors.selector import EngineSelector
from alfbuf.store.inputs import as_number

_as_alpha = functools.partial(as_number, maximum=1000)


@built_in
@dataclasses.dataclass
class Prioritized(EngineSelector):
    """Draws anchors in proportion to ``(priority + eps) ** alpha``.

    A new step gets the priority that its writer passes, or else the largest seen so far, which is
    at first 1. Importance weights are ``(N * probability) ** -beta``, divided by the batch's
    largest. Each argument can be assigned at any time, as in ``buffer.selector.beta = 1``. The new
    value holds in every process, and is saved with the buffer.

    Args:
        alpha: how much priorities count, from 0, which draws uniformly, to 1,000.
        beta: how much of the bias the importance weights correct: 0 for none, and 1 for all.
        eps: what is added to each priority. With 0, a step of priority 0 is never drawn.

    Raises:
        InvalidValueError: if an argument is negative or not finite, if `alpha` is too large, or if
            ``(1 + eps) ** alpha`` exceeds 1e280.
    """

    alpha: float = 0.6
    beta: float = 0.4
    eps: float = 1e-6

    takes_priorities = True
    _CHECKS: ClassVar = {"alpha": _as_alpha, "beta": as_number, "eps": as_number}
    ADJUSTABLE = ("alpha", "beta", "eps")

    def __setattr__(self, name: str, value: object) -> None:
        # The constructor sets one field after another, so the other may not be there yet.
        alpha = _as_alpha(name, value) if name == "alpha" else vars(self).get("alpha", 0)
        eps = as_number(name, value) if name == "eps" else vars(self).get("eps", 0)
        # A new step can get the priority 1 at any time, so that priority's weight must be usable.
        if alpha * math.log1p(eps) > math.log(LARGEST_WEIGHT):
            raise InvalidValueError(
                f"(1 + eps) ** alpha must be under 1e280, got alpha={alpha} and eps={eps}"
            )
        super().__setattr__(name, value)

    @property
    def correction(self) -> float:  # type: ignore[override]
        return self.beta

    def draw_rule(self) -> DrawRule:
        return DrawRule(Setting(self, "beta"))

    def weighting(self) -> Weighting:
        return Weighting(Setting(self, "alpha"), Setting(self, "eps"))
