"""Counter-based random numbers, keyed by seed, call and sample. randomness.h says the same."""

from typing import Any

import numpy as np

from alfbuf.store.checksums import GOLDEN, scramble
from alfbuf.store.store import CALLS, KEY, Store
from alfbuf.system.memory import Array

# What each of a sample's numbers decides. From ROUNDING on, they belong to the call's groups.
ANCHOR, GUESS, IS_NEW_GOAL, STRATEGY, GOAL_STEP, ROUNDING = range(6)


def subkey(keys: Any, numbers: Any) -> Array:
    """SplitMix64's outputs with these numbers, from the state `keys`. Arrays of uint64."""
    return scramble(keys + (np.atleast_1d(numbers).astype(np.uint64) + np.uint64(1)) * GOLDEN)


def uniform(keys: Array, number: int) -> Array:
    """A float64 in [0, 1) for each key."""
    return (subkey(keys, number) >> np.uint64(11)) * 2.0**-53


def next_call(store: Store) -> Array:
    """The key of one call, ``[1]``. Its count lies in the store, so processes never repeat one."""
    words = store.state["generator"].view(np.uint64)
    first, second = words[KEY]
    key = scramble(subkey(first, words[CALLS]) ^ second)
    words[CALLS : CALLS + 1] += np.uint64(1)
    return key


def numpy_generator(key: Any) -> np.random.Generator:
    """A new one each time, since a forked child would inherit the lock of one that is kept."""
    return np.random.default_rng(int(key) % 2**64)
