"""The base class of the selectors that leave a part of the batch to another selector."""

from alfbuf.engine.plan import DrawRule, Weighting
from alfbuf.errors import InvalidValueError, UnsupportedError
from alfbuf.replay.selectors.selector import EngineSelector, Selector
from alfbuf.replay.selectors.uniform import Uniform


def as_base(name: str, value: object) -> Selector:
    """Checks the `base` of a wrapper, and returns it. None stands for `Uniform`."""
    base = Uniform() if value is None else value
    if not isinstance(base, EngineSelector):
        raise InvalidValueError(f"{name} must be a selector of alfbuf's own, got {value!r}")
    if isinstance(base, Wrapper) and not base.can_be_base:
        raise InvalidValueError(f"{type(base).__name__} must be the outermost selector")
    return base


class Wrapper(EngineSelector):
    """A selector that draws a part of the batch itself, and has `base` draw the rest.

    It takes priorities if `base` does, and gives importance weights by `base`'s rule.

    Attributes:
        can_be_base: whether this selector may itself be the base of another wrapper.
    """

    base: Selector
    can_be_base = True

    @property
    def beta(self) -> float:
        """The `beta` of a `Prioritized` base, which you can assign. With `Uniform` it is 0."""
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

    def draw_rule(self) -> DrawRule | None:
        return self.base.draw_rule()

    def weighting(self) -> Weighting | None:
        return self.base.weighting()
