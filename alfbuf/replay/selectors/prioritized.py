"""Draws in proportion to priority."""

import dataclasses
import functools
import math
from typing import Any, ClassVar

from alfbuf.engine.plan import LARGEST_WEIGHT, DrawRule, Setting, Weighting
from alfbuf.errors import InvalidValueError
from alfbuf.replay.selectors.selector import EngineSelector
from alfbuf.store.inputs import as_number


@dataclasses.dataclass
class Prioritized(EngineSelector):
    """Anchors in proportion to ``(priority + eps) ** alpha``.

    A new step gets the writer's priority, or else the largest seen so far, at first 1. Importance
    weights are ``(N * probability) ** -beta``, over the batch's largest. Each argument can be
    assigned at any time, which holds in every process and is saved with the buffer.

    Args:
        alpha: from 0, which draws uniformly, to 1,000.
        beta: at least 0, which corrects nothing; 1 corrects the bias in full.
        eps: with 0, a step of priority 0 is never drawn.
    """

    alpha: float = 0.6
    beta: float = 0.4
    eps: float = 1e-6

    takes_priorities = True
    ADJUSTABLE = ("alpha", "beta", "eps")
    _CHECKS: ClassVar = dict.fromkeys(ADJUSTABLE, as_number) | {
        "alpha": functools.partial(as_number, maximum=1000)
    }

    def __setattr__(self, name: str, value: Any) -> None:
        settings = {"alpha": 0, "eps": 0} | vars(self)
        if name in ("alpha", "eps"):
            settings[name] = self._CHECKS[name](name, value)
        if settings["alpha"] * math.log1p(settings["eps"]) > math.log(LARGEST_WEIGHT):
            raise InvalidValueError(
                f"(1 + eps) ** alpha must be under 1e280, got alpha={settings['alpha']} "
                f"and eps={settings['eps']}"
            )
        super().__setattr__(name, value)

    @property
    def correction(self) -> float:  # type: ignore[override]
        return self.beta

    def choice(self) -> DrawRule:
        return DrawRule(Setting(self, "beta"))

    def weighting(self) -> Weighting:
        return Weighting(Setting(self, "alpha"), Setting(self, "eps"))
