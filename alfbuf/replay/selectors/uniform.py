"""Uniform draws."""

import dataclasses

import numpy as np

from alfbuf.kernels.protocol import Array
from alfbuf.replay.anchors import Anchors
from alfbuf.replay.selectors.selector import Draw, Selector


@dataclasses.dataclass(frozen=True)
class Uniform(Selector):
    """Every valid anchor is equally likely, however unevenly the envs are filled."""

    def mass(self, anchors: Anchors, group: slice) -> float:
        return anchors.count(group)

    def draw(
        self, anchors: Anchors, group: slice, size: int, rng: np.random.Generator
    ) -> Draw | None:
        picks, count = anchors.draw(group, size, rng)
        return (picks, 1 / count) if count else None

    def chances(self, anchors: Anchors, group: slice, picks: Array) -> float:
        return 1 / anchors.count(group)
