"""Random numbers for Python code, from the store's generator. See native/rows/randomness.h."""

import contextlib
from collections.abc import Iterator
from typing import SupportsInt

import numpy as np

from alfbuf.engine.interface import Engine
from alfbuf.store.generator import CALLS, KEY
from alfbuf.store.store import Store
from alfbuf.system.memory import Array

_FLOAT64_BITS = 53  # The precision of a float64.


def next_key(engine: Engine) -> int:
    """Advances the generator, and returns a seed. The caller must hold the store's lock.

    No process that shares the store gets the same seed again.
    """
    key = np.empty(1, np.int64)
    engine.native_engine.take_key(key)
    return int(key[0])


def next_fractions(engine: Engine, count: int) -> Array:
    """Advances the generator, and returns `count` floats that are at least 0 and less than 1.

    The caller must hold the store's lock.
    """
    numbers = np.empty(count, np.uint64)
    engine.native_engine.take_key(numbers)
    return (numbers >> (64 - _FLOAT64_BITS)) * 2.0**-_FLOAT64_BITS


@contextlib.contextmanager
def keyed(store: Store, key: SupportsInt) -> Iterator[None]:
    """Holds the lock, and meanwhile replaces the store's generator with one seeded by `key`."""
    with store.cursor_lock:
        generator = store.state["generator"]
        saved = generator.copy()
        try:
            generator[KEY] = numpy_generator(key).integers(2**63, size=2)
            generator[CALLS] = 0
            store.publish()
            yield
        finally:
            generator[:] = saved
            store.publish()


def numpy_generator(key: SupportsInt) -> np.random.Generator:
    """Returns a new generator. None is kept for reuse, as a forked child would inherit its lock."""
    return np.random.default_rng(int(key) % 2**64)
