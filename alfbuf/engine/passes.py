"""One pass over the valid anchors, in an order that takes no memory to remember."""

from collections.abc import Iterator

import numpy as np

from alfbuf.engine import anchors, randomness
from alfbuf.engine.batches import Batches, Outcome
from alfbuf.engine.plan import Rule
from alfbuf.store.checksums import scramble
from alfbuf.store.index import Runs
from alfbuf.store.store import Store
from alfbuf.system.memory import Array

_BLOCK = 2**14
_ROUNDS, _FEWEST_BITS = 4, 10


def shuffled(count: int, key: Array) -> Iterator[Array]:
    """The numbers below `count`, each once, a block at a time.

    A Feistel network permutes all numbers of so many bits, and those that are too large are
    left out.
    """
    bits = max((count - 1).bit_length(), _FEWEST_BITS)
    for first in range(0, 2**bits, _BLOCK):
        numbers = np.arange(first, min(first + _BLOCK, 2**bits), dtype=np.uint64)
        for turn, salt in enumerate(randomness.subkey(key, np.arange(_ROUNDS, dtype=np.int64))):
            width = (bits + turn % 2) // 2
            low, high = numbers & np.uint64(2**width - 1), numbers >> np.uint64(width)
            high ^= scramble(low + salt) >> np.uint64(64 - bits + width)
            numbers = low << np.uint64(bits - width) | high
        yield numbers[numbers < count].view(np.int64)


class Pass:
    """The anchors that are valid when it is made, less those that stop being so before their turn.

    Make it under the lock.

    Args:
        runs: the env ids, first positions and ends of the rows to look at; by default all.
    """

    def __init__(
        self, store: Store, rule: Rule, shuffle: bool, runs: tuple[Array, ...] | None = None
    ) -> None:
        self._store, self._rule = store, rule
        runs = runs or (np.arange(store.envs, dtype=np.int64), store.oldest, store.next)
        self._env_ids: Array = runs[0]
        low, high = (bound[self._env_ids] for bound in anchors.interval(store, rule))
        self._runs = Runs(np.maximum(low, runs[1]), np.minimum(high, runs[2]))
        size = self._runs.size
        self._blocks = (
            np.arange(at, min(at + _BLOCK, size), dtype=np.int64) for at in range(0, size, _BLOCK)
        )
        if shuffle:
            self._blocks = shuffled(size, randomness.next_call(store))  # type: ignore[assignment]
        self._waiting = np.empty((2, 0), np.int64)

    def batches(self, kind: Batches, size: int, drop_last: bool = False) -> Iterator[Outcome]:
        """Only the last batch can be short."""
        while (handles := self._coming(size)).shape[1] >= (size if drop_last else 1):
            outcome = kind.at(handles[0], handles[1])
            if outcome[0]:
                self._waiting = self._valid(self._waiting)
                continue
            self._waiting = self._waiting[:, size:]
            yield outcome

    def _coming(self, count: int) -> Array:
        """The env ids and positions of the next anchors, ``[2, at most count]``."""
        while self._waiting.shape[1] < count and (numbers := next(self._blocks, None)) is not None:
            runs, positions = self._runs.at(numbers)
            block = self._valid(np.stack([self._env_ids[runs], positions]))
            self._waiting = np.concatenate([self._waiting, block], 1)
        return self._waiting[:, :count]

    def _valid(self, handles: Array) -> Array:
        with self._store.lock:
            return handles[:, anchors.are_valid(self._store, self._rule, handles[0], handles[1])]
