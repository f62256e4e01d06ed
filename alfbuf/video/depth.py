"""Depth as LeRobot keeps it in a video: each distance is one of 4,096 levels."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

DEPTH_PIXELS = "gray12le"  # FFmpeg's name for the pixel format
_TOP_LEVEL = 4095
_LARGEST_DEPTH = 1e30


class DepthScale(NamedTuple):
    """Which distance each level stands for. The names and defaults are LeRobot's.

    Attributes:
        depth_min: the metres of level 0.
        depth_max: the metres of the top level.
        shift: metres that are added before the logarithm is taken.
        use_log: whether the levels are evenly spaced in that logarithm, and not in metres.
    """

    depth_min: float = 0.01
    depth_max: float = 10.0
    shift: float = 3.5
    use_log: bool = True

    @classmethod
    def from_info(cls, info: Mapping[str, Any]) -> "DepthScale":
        """Reads the scale from the ``info`` of a LeRobot feature.

        Raises:
            ValueError: if its depths make no finite range.
        """
        given = {name: info.get(f"video.{name}") for name in cls._fields}
        scale = cls(**{name: value for name, value in given.items() if value is not None})
        low, high = scale._coded_range()
        if not -math.inf < low < high < _LARGEST_DEPTH:
            raise ValueError(f"its depths make no range: {scale}")
        return scale

    def as_info(self) -> dict[str, float | bool]:
        """Returns the items that the ``info`` of a LeRobot feature has for this scale."""
        return {f"video.{name}": value for name, value in self._asdict().items()}

    def to_metres(self, levels: NDArray[np.uint16]) -> NDArray[np.float32]:
        """Returns the distance that each level stands for."""
        low, high = self._coded_range()
        table = np.linspace(low, high, _TOP_LEVEL + 1)
        if self.use_log:
            table = np.exp(table) - self.shift
        return table.astype(np.float32).take(levels, mode="clip")

    def to_levels(self, metres: NDArray[np.float32]) -> NDArray[np.uint16]:
        """Returns the nearest level to each distance. NaN counts as a distance of 0."""
        values = np.nan_to_num(metres.astype(np.float64)).clip(self.depth_min, self.depth_max)
        if self.use_log:
            values = np.log(values + self.shift)
        low, high = self._coded_range()
        fractions = (values - low) / (high - low)
        levels: NDArray[np.uint16] = np.rint(fractions * _TOP_LEVEL).astype(np.uint16)
        return levels

    def _coded_range(self) -> tuple[float, float]:
        """Returns the two ends between which the levels are evenly spaced."""
        if self.use_log:
            return math.log(self.depth_min + self.shift), math.log(self.depth_max + self.shift)
        return self.depth_min, self.depth_max
