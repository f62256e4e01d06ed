"""The episodes that a reader, or a pass, keeps to."""

import numpy as np

from alfbuf.replay.listing import keys_of, runs_of
from alfbuf.store.index import NEXT, PHASE
from alfbuf.store.runtime import LOADS
from alfbuf.store.store import Store
from alfbuf.system.memory import Array


class Scope:
    """Some episodes, with the rows that open ones get later. Use it under the store's lock.

    Args:
        episodes: as a caller names them.
        within: another scope, outside which they do not count.
    """

    def __init__(self, store: Store, episodes: object, within: "Scope | None" = None) -> None:
        env_ids, firsts, _ = runs_of(store, episodes)
        if within:
            is_within = lie_in(store, within.rows(store), env_ids, firsts)
            env_ids = env_ids[is_within]
            firsts = firsts[is_within]
        self._env_ids = env_ids
        self._firsts = firsts
        self._open_envs = env_ids[~store.index.extent(env_ids, firsts).is_closed]
        self._envs, first_in_env = np.unique(env_ids, return_index=True)
        self._lowest = firsts[first_in_env]

    def rows(self, store: Store) -> Array:
        """int64 ``[3, n]``: the env, first position and end of each unbroken run of its rows."""
        is_written = self._firsts < store.next[self._env_ids]  # A load may have gone back.
        named = self._env_ids[is_written], self._firsts[is_written]
        env_ids, firsts, stops = runs_of(store, named)
        begins_run = np.ones(len(env_ids), bool)
        begins_run[1:] = (env_ids[1:] != env_ids[:-1]) | (firsts[1:] != stops[:-1])
        return np.stack([env_ids[begins_run], firsts[begins_run], stops[np.roll(begins_run, -1)]])

    def stamp(self, store: Store) -> tuple[object, ...]:
        """It differs whenever the valid anchors may. Writes to other episodes leave it as it is."""
        evicted_to = np.maximum(store.oldest[self._envs], self._lowest)
        open_ends = [store.cursors[which, self._open_envs].tobytes() for which in (NEXT, PHASE)]
        drops = int(store.runtime.arrays["drop_log"][0])
        return store.runtime.signals[LOADS], drops, evicted_to.tobytes(), *open_ends


def lie_in(store: Store, runs: Array, env_ids: Array, positions: Array) -> Array:
    """Which of some rows lie in `runs`, which are as `Scope.rows` gives them."""
    run_envs, firsts, stops = runs
    edges = np.stack([keys_of(store, run_envs, firsts), keys_of(store, run_envs, stops)], axis=1)
    return edges.ravel().searchsorted(keys_of(store, env_ids, positions), "right") % 2 == 1  # type: ignore[no-any-return]
