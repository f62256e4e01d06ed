"""The checksum that each row of a folder carries. checksums.h says the same.

A row's checksum is a sum, modulo 2**64, of one term for each of its leaves and one for its place.
So a change to one leaf changes one term.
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


def leaf_term(leaf: int, rows: Array) -> Array:
    """uint64 ``[n]``, for the values ``[n, *shape]`` of the leaf with that index in the record."""
    width = rows[:1].nbytes
    padded = np.zeros((len(rows), width + -width % 8), np.uint8)
    padded[:, :width] = (
        np.ascontiguousarray(rows).reshape(-1).view(np.uint8).reshape(len(rows), width)
    )
    words = padded.view(np.uint64)
    words += np.arange(1, words.shape[1] + 1, dtype=np.uint64) * GOLDEN
    return scramble(scramble(words).sum(axis=1, dtype=np.uint64) + np.uint64(leaf))


def place_term(positions: Array, tags: Any = 0, episode_starts: Any = 0) -> Array:
    """uint64 ``[n]``: with episodes, it covers each row's tag and where its episode began."""
    term = scramble(positions.astype(np.uint64) + GOLDEN)
    for part in (tags, episode_starts):
        term = scramble(term + np.asarray(part).astype(np.uint64))
    return term
