"""One pass over the valid anchors. passes.c says in which order they come."""

from collections.abc import Iterator

import numpy as np

from alfbuf.engine import randomness
from alfbuf.engine.anchors import ValidAnchors
from alfbuf.engine.batches import Batches, Outcome
from alfbuf.engine.native.words import Words
from alfbuf.store.live import CONTENTS
from alfbuf.system.memory import Array


class Pass:
    """The anchors that are valid when it is made, less those that stop being so before their turn.

    Make it under the lock.

    Args:
        runs: the env ids, first positions and ends of the rows to look at; by default all.
    """

    def __init__(
        self, kind: Batches, shuffle: bool, runs: tuple[Array, Array, Array] | None = None
    ) -> None:
        store = kind.engine.store
        self._kind = kind
        self._lock = store.lock
        self._signals = store.live.signals
        self._contents = self._signals[CONTENTS]
        self._driver = kind.engine.driver
        self._anchors = ValidAnchors(kind.engine, kind.plan.rule)

        all_envs = np.arange(store.envs, dtype=np.int64)
        env_ids, firsts, stops = runs or (all_envs, store.oldest, store.next)
        low, high = self._anchors.intervals()
        firsts = np.maximum(low[env_ids], firsts)
        lengths = np.maximum(np.minimum(high[env_ids], stops) - firsts, 0)
        self._rows = int(lengths.sum())
        key = randomness.next_key(kind.engine) if shuffle else 0
        first_numbers = np.append(0, lengths.cumsum())
        arrays = [np.array(each, np.int64) for each in (env_ids, firsts, first_numbers)]
        self._words = Words()
        self._state = self._words.pack(bool(shuffle), key, len(env_ids), *arrays, 0)

    def batches(self, size: int, drop_last: bool = False) -> Iterator[Outcome]:
        """Only the last batch can be short."""
        env_ids, positions = self._next(size)
        while len(env_ids) >= (size if drop_last else 1):
            outcome = self._kind.at(env_ids, positions)
            if self._signals[CONTENTS] != self._contents:  # a load has overwritten every row
                return
            if outcome[0]:
                env_ids, positions = self._replace_invalid(env_ids, positions)
                continue
            yield outcome
            env_ids, positions = self._next(size)

    def _next(self, wanted: int) -> tuple[Array, Array]:
        """The env ids and positions of the next anchors. There are fewer only at the end."""
        room = min(wanted, self._rows)
        env_ids = np.empty(room, np.int64)
        positions = np.empty(room, np.int64)
        with self._lock:
            count = self._driver.continue_pass(
                self._anchors.rule_words, self._state, env_ids, positions
            )
        return env_ids[:count], positions[:count]

    def _replace_invalid(self, env_ids: Array, positions: Array) -> tuple[Array, Array]:
        with self._lock:
            is_valid = self._anchors.holds(env_ids, positions)
        more_ids, more_positions = self._next(int((~is_valid).sum()))
        env_ids = np.concatenate([env_ids[is_valid], more_ids])
        return env_ids, np.concatenate([positions[is_valid], more_positions])
