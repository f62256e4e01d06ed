"""Random numbers for Python, from the keys of rows/randomness.h."""

from typing import SupportsInt

import numpy as np

from alfbuf.engine.interface import Engine


def next_key(engine: Engine) -> int:
    """Under the lock: the key of one call, which no process that shares the store gets again."""
    key = np.empty(1, np.int64)
    engine.driver.take_key(key)
    return int(key[0])


def numpy_generator(key: SupportsInt) -> np.random.Generator:
    """A new one each time, since a forked child would inherit the lock of one that is kept."""
    return np.random.default_rng(int(key) % 2**64)
