"""The checksum that each row of a folder carries.

A row's checksum is a sum, modulo 2**64, of one term for each of its leaves and one for its place.
So a change to one leaf changes only one term. This file has the term for the place, and
engine/native/checksums.h has both kinds.
"""

import numpy as np

from alfbuf.system.memory import Array

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # SplitMix64's increment


def place_term(positions: Array, tags: Array | int = 0, episode_starts: Array | int = 0) -> Array:
    """Returns the term for the place of each row, as uint64 ``[n]``.

    In a buffer with episodes, it also covers each row's tag and where the row's episode began.
    """
    term = _scramble(positions.astype(np.uint64) + _GOLDEN_RATIO)
    for values in (tags, episode_starts):
        term = _scramble(term + np.asarray(values).astype(np.uint64))
    return term


def _scramble(words: Array) -> Array:
    """Applies SplitMix64's output function to an array of uint64."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    scrambled: Array = words ^ (words >> np.uint64(31))
    return scrambled
