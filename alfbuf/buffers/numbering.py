"""Numbering anchors from 0, for passes, readers and statistics, which choose them by number."""

import zlib

import numpy as np

from alfbuf.engine.interface import Engine
from alfbuf.system.memory import Array


class NumberedAnchors:
    """Gives the anchors of some runs the numbers from 0 on, run after run.

    A *run* is a range of consecutive positions in one env. Each takes 24 bytes here, however long
    it is. The numbering does not follow later changes to the buffer.

    Args:
        runs: int64 ``[3, n]``: the env ids, first positions and stops, as `ValidAnchors.runs` gives
            them. The array is taken over and changed.
        stride: only every so many of a run's anchors count, from its first on.

    Attributes:
        count: how many anchors have a number.
    """

    def __init__(self, runs: Array, stride: int = 1) -> None:
        _, firsts, stops = runs
        is_empty = firsts >= stops
        if is_empty.any():
            runs = runs[:, ~is_empty]
        self._runs = np.ascontiguousarray(runs)
        # In place, since there may be millions: each stop becomes the count of the run's anchors,
        # and then the number that follows its last anchor's.
        _, firsts, ends = self._runs
        ends -= firsts
        ends += stride - 1
        ends //= stride
        ends.cumsum(out=ends)
        self._stride = stride
        self.count = int(ends[-1]) if len(ends) else 0

    def at(self, engine: Engine, numbers: Array) -> tuple[Array, Array]:
        """Returns the env ids and the positions of the anchors with these numbers ``[N]``.

        The numbers must be below `count`. Fractions are rounded down.
        """
        env_ids = np.empty(len(numbers), np.int64)
        positions = np.array(numbers, np.int64)
        engine.native_engine.locate_numbers(self._runs, self._stride, positions, env_ids)
        return env_ids, positions

    def checksum(self) -> int:
        """Returns a number that is the same for the same anchors, on any machine."""
        return zlib.crc32(self._runs.astype("<i8", copy=False).ravel().data, self._stride % 2**32)
