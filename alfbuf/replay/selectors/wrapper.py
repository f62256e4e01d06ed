"""What the selectors that leave a part of the batch to another have in common."""

from typing import Any

from alfbuf.engine.plan import DrawRule, Weighting
from alfbuf.errors import InvalidValueError, UnsupportedError
from alfbuf.replay.selectors.selector import EngineSelector, Selector
from alfbuf.replay.selectors.uniform import Uniform


def as_base(name: str, value: Any) -> Selector:
    base = Uniform() if value is None else value
    if not isinstance(base, EngineSelector):
        raise InvalidValueError(f"{name} must be a selector of alfbuf's own, got {value!r}")
    if isinstance(base, Wrapper) and not base.can_be_base:
        raise InvalidValueError(f"{type(base).__name__} must be the outermost selector")
    return base


class Wrapper(EngineSelector):
    """Priorities and importance weights are those of `base`."""

    base: Selector
    can_be_base = True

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

    def choice(self) -> DrawRule | None:
        return self.base.choice()

    def weighting(self) -> Weighting | None:
        return self.base.weighting()
