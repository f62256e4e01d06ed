"""Some anchors, numbered from 0, for those who pick among them by number."""

import zlib

import numpy as np

from alfbuf.engine.interface import Engine
from alfbuf.system.memory import Array


class NumberedAnchors:
    """Takes 24 bytes for each run, however long that is. It does not follow the buffer's changes.

    Args:
        runs: int64 ``[3, n]``, as `ValidAnchors.runs` gives them. They are taken over.
        stride: only every so many of a run's anchors count, from its first on.

    Attributes:
        count: how many there are.
    """

    def __init__(self, runs: Array, stride: int = 1) -> None:
        _, firsts, ends = runs
        if not (is_kept := firsts < ends).all():
            runs = runs[:, is_kept]
        # The last row becomes the number after each run's last anchor.
        self._runs = np.ascontiguousarray(runs)
        _, firsts, ends = self._runs
        ends -= firsts
        ends += stride - 1
        ends //= stride
        ends.cumsum(out=ends)
        self._stride = stride
        self.count = int(ends[-1]) if len(ends) else 0

    def at(self, engine: Engine, numbers: Array) -> tuple[Array, Array]:
        """The env ids and positions for numbers ``[N]`` below `count`, which are rounded down."""
        env_ids = np.empty(len(numbers), np.int64)
        positions = np.array(numbers, np.int64)
        engine.driver.locate_numbers(self._runs, self._stride, positions, env_ids)
        return env_ids, positions

    def checksum(self) -> int:
        """The same for the same anchors, on any machine."""
        return zlib.crc32(self._runs.astype("<i8", copy=False).ravel().data, self._stride % 2**32)
