"""Depth as LeRobot keeps it in a video: each distance is one of 4,096 levels."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

DEPTH_PIXELS = "gray12le"
_TOP_LEVEL = 4095


class DepthScale(NamedTuple):
    """Which distance each level stands for. The names and defaults are LeRobot's.

    Attributes:
        depth_min: the metres of level 0.
        depth_max: those of the top level.
        shift: metres that are added before the logarithm is taken.
        use_log: whether the levels are evenly spaced in that logarithm, and not in metres.
    """

    depth_min: float = 0.01
    depth_max: float = 10.0
    shift: float = 3.5
    use_log: bool = True

    @classmethod
    def from_info(cls, info: Mapping[str, Any]) -> "DepthScale":
        """From a feature's `info`. Raises a `ValueError` for a scale that has no levels."""
        given = {name: info.get(f"video.{name}") for name in cls._fields}
        scale = cls(**{name: value for name, value in given.items() if value is not None})
        if not -math.inf < scale._stretch(scale.depth_min) < scale._stretch(scale.depth_max) < 1e30:
            raise ValueError(f"its depths make no range: {scale}")
        return scale

    def as_info(self) -> dict[str, float | bool]:
        return {f"video.{name}": value for name, value in self._asdict().items()}

    def to_metres(self, levels: NDArray[np.uint16]) -> NDArray[np.float32]:
        low = self._stretch(self.depth_min)
        table = np.linspace(low, self._stretch(self.depth_max), _TOP_LEVEL + 1)
        if self.use_log:
            table = np.exp(table) - self.shift
        return table.astype(np.float32).take(levels, mode="clip")

    def to_levels(self, metres: NDArray[np.float32]) -> NDArray[np.uint16]:
        """The nearest levels. NaN gets level 0."""
        values = np.nan_to_num(metres.astype(np.float64)).clip(self.depth_min, self.depth_max)
        if self.use_log:
            values = np.log(values + self.shift)
        low = self._stretch(self.depth_min)
        shares = (values - low) / (self._stretch(self.depth_max) - low)
        levels: NDArray[np.uint16] = np.rint(shares * _TOP_LEVEL).astype(np.uint16)
        return levels

    def _stretch(self, metres: float) -> float:
        return math.log(metres + self.shift) if self.use_log else metres
