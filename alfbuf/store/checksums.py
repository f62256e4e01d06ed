"""The checksum that each row of a folder carries.

A row's checksum is a sum, modulo 2**64, of one term for each of its leaves and one for its place.
So a change to one leaf changes one term. checksums.h has both kinds of term.
"""

from typing import Any

import numpy as np

from alfbuf.system.memory import Array

GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def scramble(words: Any) -> Array:
    """SplitMix64's output function, on an array of uint64."""
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> np.uint64(31)  # type: ignore[no-any-return]


def place_term(positions: Array, tags: Any = 0, episode_starts: Any = 0) -> Array:
    """uint64 ``[n]``: with episodes, it covers each row's tag and where its episode began."""
    term = scramble(positions.astype(np.uint64) + GOLDEN)
    for part in (tags, episode_starts):
        term = scramble(term + np.asarray(part).astype(np.uint64))
    return term
