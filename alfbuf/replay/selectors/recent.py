"""A share of each batch from the newest steps."""

import dataclasses
from typing import Any, ClassVar

from alfbuf.engine.plan import MOST_SHARES, Choice, Setting, Share, Weighting
from alfbuf.errors import InvalidValueError, UnsupportedError
from alfbuf.replay.selectors.selector import EngineSelector, Selector
from alfbuf.replay.selectors.uniform import Uniform
from alfbuf.store.inputs import as_count, as_fraction


def _as_base(name: str, value: Any) -> Selector:
    base = Uniform() if value is None else value
    if not isinstance(base, EngineSelector):
        raise InvalidValueError(f"{name} must be a selector of alfbuf's own, got {value!r}")
    if len((base.choice() or Choice()).shares) == MOST_SHARES:
        raise InvalidValueError(f"at most {MOST_SHARES} Recents can lie inside one another")
    return base


@dataclasses.dataclass
class Recent(EngineSelector):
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

    @property
    def beta(self) -> float:
        """That of `base`, which can be assigned if that is `Prioritized`."""
        return self.base.correction

    @beta.setter
    def beta(self, value: float) -> None:
        if not hasattr(self.base, "beta"):
            raise UnsupportedError(f"cannot assign 'beta': the base is {self.base!r}")
        self.base.beta = value

    @property
    def correction(self) -> float:  # type: ignore[override]
        return self.base.correction

    @property
    def takes_priorities(self) -> bool:  # type: ignore[override]
        return self.base.takes_priorities

    def choice(self) -> Choice:
        beta, shares = self.base.choice() or Choice()
        return Choice(beta, (Share(Setting(self, "steps"), Setting(self, "ratio")), *shares))

    def weighting(self) -> Weighting | None:
        return self.base.weighting()
