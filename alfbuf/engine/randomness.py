"""Random numbers for Python, from the keys of rows/randomness.h."""

import contextlib
from collections.abc import Iterator
from typing import SupportsInt

import numpy as np

from alfbuf.engine.interface import Engine
from alfbuf.store.store import CALLS, KEY, Store
from alfbuf.system.memory import Array


def next_key(engine: Engine) -> int:
    """Under the lock: the key of one call, which no process that shares the store gets again."""
    key = np.empty(1, np.int64)
    engine.driver.take_key(key)
    return int(key[0])


def next_fractions(engine: Engine, count: int) -> Array:
    """Under the lock: the numbers of one call, from 0 up to 1."""
    numbers = np.empty(count, np.uint64)
    engine.driver.take_key(numbers)
    return (numbers >> 11) * 2.0**-53


@contextlib.contextmanager
def keyed(store: Store, key: SupportsInt) -> Iterator[None]:
    """Holds the lock, and puts a generator that only `key` decides in the place of the store's."""
    with store.cursor_lock:
        words = store.state["generator"]
        own = words.copy()
        try:
            words[KEY] = numpy_generator(key).integers(2**63, size=2)
            words[CALLS] = 0
            store.publish()
            yield
        finally:
            words[:] = own
            store.publish()


def numpy_generator(key: SupportsInt) -> np.random.Generator:
    """A new one each time, since a forked child would inherit the lock of one that is kept."""
    return np.random.default_rng(int(key) % 2**64)
