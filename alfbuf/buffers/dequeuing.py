"""Reading and removing the oldest rows of some envs."""

from collections.abc import Callable

import numpy as np
import torch

from alfbuf.buffers import writes
from alfbuf.engine.interface import BUSY, DONE, EMPTY, ENDED, LOCK_WAIT_SECONDS, Engine
from alfbuf.errors import NotEnoughDataError
from alfbuf.store import stalls
from alfbuf.store.index import OLDEST
from alfbuf.store.runtime import QUEUE_CLOSED
from alfbuf.system.memory import Array


class Dequeue:
    """One call of `RingBuffer.dequeue`. It removes rows from all of its envs, or from none.

    Args:
        env_ids: distinct ids ``[envs]``.
        count: how many rows to remove from each.
        read: gives the leaves at positions ``[envs, count]`` of those envs.
    """

    def __init__(
        self,
        engine: Engine,
        env_ids: Array,
        count: int,
        read: Callable[[Array], list[torch.Tensor]],
    ) -> None:
        self._engine = engine
        self._store = engine.store
        self._env_ids = env_ids
        self._count = count
        self._read = read
        self._leaves: list[torch.Tensor] = []

    def at_once(self) -> list[torch.Tensor]:
        """Removes the rows and returns their leaves. Raises if an env has too few."""
        with self._store.cursor_lock:
            if self._attempt(will_wait=False) == DONE:
                return self._leaves
            env = self._env_ids[self._store.sizes(self._env_ids).argmin()]
            raise NotEnoughDataError(
                f"{self._count} steps are needed, and env {env} has {self._store.sizes(env)}"
            )

    def when_ready(self, timeout: float | None) -> list[torch.Tensor] | None:
        """Waits for the rows, removes them, and returns their leaves.

        Returns None after the timeout, after `stop`, or if a closed queue has too few rows.
        """
        writes.require_room(self._store, self._count)

        def attempt_under_lock(is_stopped: bool) -> int:
            lock = self._store.lock
            return lock.call(lambda: self._attempt(will_wait=True), LOCK_WAIT_SECONDS, BUSY)

        if writes.wait_until_done(self._engine, attempt_under_lock, timeout, waits_for=EMPTY):
            return self._leaves
        return None

    def _attempt(self, will_wait: bool) -> int:
        """Removes the rows if they are all there, and returns a status. Hold the lock."""
        store = self._store
        env_ids = self._env_ids
        short_envs = env_ids[store.sizes(env_ids) < self._count]
        if len(short_envs):
            if store.runtime.signals[QUEUE_CLOSED]:
                return ENDED
            if will_wait and store.bytes and stalls.are_stalled(store, short_envs).any():
                raise writes.too_few_bytes(store, self._count)
            return EMPTY
        oldest = store.oldest[env_ids]
        positions = oldest[:, None] + np.arange(self._count, dtype=np.int64)
        store.refuse_dropped(env_ids[:, None], positions)
        self._leaves = self._read(positions)
        store.set_cursor(OLDEST, env_ids, oldest + self._count)
        return DONE
