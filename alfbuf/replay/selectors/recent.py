"""A share of each batch from the newest steps."""

import dataclasses
from typing import Any, ClassVar

import numpy as np

from alfbuf.buffers.inputs import as_count, as_fraction
from alfbuf.buffers.layout import Slot
from alfbuf.errors import InvalidValueError, UnsupportedError
from alfbuf.kernels.protocol import Array
from alfbuf.replay.anchors import Anchors
from alfbuf.replay.part import State
from alfbuf.replay.selectors.selector import Draw, Selector
from alfbuf.replay.selectors.uniform import Uniform


def _as_selector(name: str, value: Any) -> Selector:
    if not isinstance(value, Selector | None):
        raise InvalidValueError(f"{name} must be a selector, got {value!r}")
    return value or Uniform()


@dataclasses.dataclass
class Recent(Selector):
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

    _CHECKS: ClassVar = {"steps": as_count, "ratio": as_fraction, "base": _as_selector}
    _ADJUSTABLE = ("steps", "ratio", "beta")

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
    def correction(self) -> float:
        return self.base.correction

    @property
    def bars_by_priority(self) -> bool:
        return self.base.bars_by_priority

    def slots(self, envs: int, max_length: int) -> dict[str, Slot]:
        return self.base.slots(envs, max_length)

    def check_state(self, state: State) -> None:
        self.base.check_state(state)

    def mass(self, anchors: Anchors, group: slice) -> float:
        return self.base.mass(anchors, group)

    def draw(
        self, anchors: Anchors, group: slice, size: int, rng: np.random.Generator
    ) -> Draw | None:
        drawn = self.base.draw(anchors, group, size, rng)
        if drawn is None:
            return None
        picks, share = drawn[0], min(int(self.ratio * size + rng.random()), size)
        recent, count = anchors.newest(self.steps).draw(group, share, rng)
        if count:
            picks[:, rng.permutation(size)[:share]] = recent
        return picks, self.chances(anchors, group, picks)

    def chances(self, anchors: Anchors, group: slice, picks: Array) -> Array:
        chances: Array = self.base.chances(anchors, group, picks)
        newest = anchors.newest(self.steps)
        if count := newest.count(group):
            is_recent = picks[1] >= newest.low[picks[0]]
            chances = (1 - self.ratio) * chances + is_recent * (self.ratio / count)
        return chances

    def check_priorities(self, priorities: Array) -> float:
        return self.base.check_priorities(priorities)

    def note_largest(self, state: State, largest: float) -> None:
        self.base.note_largest(state, largest)

    def set_priorities(self, state: State, rows: Array, priorities: Array) -> None:
        self.base.set_priorities(state, rows, priorities)
