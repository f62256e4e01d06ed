"""The episodes that a reader, or a pass, keeps to."""

import numpy as np

from alfbuf.errors import InvalidValueError
from alfbuf.replay.episodes import needs_episodes
from alfbuf.replay.listing import HOW_TO_SELECT, EpisodeList, Stored, rows_naming
from alfbuf.store.index import NEXT, PHASE
from alfbuf.store.inputs import as_handles
from alfbuf.store.live import LOADS
from alfbuf.store.store import Store
from alfbuf.system.memory import Array

_FAR = 2**31  # more rows than an env can hold


class Scope:
    """Some episodes, with the rows that open ones get later. Use it under the store's lock.

    Args:
        episodes: as a caller names them.
        within: another scope, outside which they do not count.
    """

    def __init__(self, store: Store, episodes: object, within: "Scope | None" = None) -> None:
        if not store.schema.endings:
            raise needs_episodes("episodes=")
        # A list is refused, since one of two (env, position) pairs would name other episodes.
        if not (
            isinstance(episodes, tuple) and (len(episodes) == 2 or type(episodes) is EpisodeList)
        ):
            raise InvalidValueError(
                "episodes: expected an EpisodeList or the tuple (env_ids, positions), "
                f"got {episodes!r:.80}. {HOW_TO_SELECT}"
            )
        found = _stored(store, *(each.ravel() for each in as_handles(episodes[0], episodes[1])))
        if within:
            found = found.only(lie_in(store, within.rows(store), found.env_ids, found.firsts))
        self._env_ids = found.env_ids
        self._firsts = found.firsts
        self._open_envs = found.env_ids[~found.extent.is_closed]
        self._envs, first_in_env = np.unique(found.env_ids, return_index=True)
        self._lowest = found.firsts[first_in_env]

    def rows(self, store: Store) -> Array:
        """int64 ``[3, n]``: the env, first position and end of each unbroken run of its rows."""
        is_written = self._firsts < store.next[self._env_ids]  # A load may have gone back.
        found = _stored(store, self._env_ids[is_written], self._firsts[is_written])
        env_ids, firsts, stops = found.env_ids, found.firsts, found.extent.stop
        begins_run = np.ones(len(env_ids), bool)
        begins_run[1:] = (env_ids[1:] != env_ids[:-1]) | (firsts[1:] != stops[:-1])
        return np.stack([env_ids[begins_run], firsts[begins_run], stops[np.roll(begins_run, -1)]])

    def stamp(self, store: Store) -> tuple[object, ...]:
        """It differs whenever the valid anchors may. Writes to other episodes leave it as it is."""
        evicted_to = np.maximum(store.oldest[self._envs], self._lowest)
        open_ends = [store.cursors[which, self._open_envs].tobytes() for which in (NEXT, PHASE)]
        drops = int(store.live.arrays["drop_log"][0])
        return store.live.signals[LOADS], drops, evicted_to.tobytes(), *open_ends


def _stored(store: Store, env_ids: Array, positions: Array) -> Stored:
    """The episodes of those positions that still have a row: each once, and in order."""
    rows, is_there = rows_naming(store, env_ids, positions)
    found = Stored.holding(store, env_ids[is_there], rows[is_there])
    return found.only(np.unique(_keys(store, found.env_ids, found.firsts), return_index=True)[1])


def _keys(store: Store, env_ids: Array, positions: Array) -> Array:
    """One number for each row, which sorts stored rows env by env."""
    offsets = np.clip(positions - store.oldest[env_ids], -1, _FAR)
    return env_ids * 2 * _FAR + offsets  # type: ignore[no-any-return]


def lie_in(store: Store, runs: Array, env_ids: Array, positions: Array) -> Array:
    """Which of some rows lie in `runs`, which are as `Scope.rows` gives them."""
    run_envs, firsts, stops = runs
    edges = np.stack([_keys(store, run_envs, firsts), _keys(store, run_envs, stops)], axis=1)
    return edges.ravel().searchsorted(_keys(store, env_ids, positions), "right") % 2 == 1
