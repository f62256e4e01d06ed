"""`Scope`: the episodes to which a reader or a pass is restricted."""

from typing import NamedTuple

import numpy as np

from alfbuf.replay.listing import NamedEpisodes, episode_ranges, sort_keys_of
from alfbuf.store.index import NEXT, PHASE
from alfbuf.store.runtime import LOADS
from alfbuf.store.store import Store
from alfbuf.system.memory import Array


class ScopeVersion(NamedTuple):
    """All that the valid anchors of a scope depend on. It is only compared with another.

    Attributes:
        loads: how often the buffer was loaded into.
        drops: how many episodes of the buffer were dropped.
        first_positions: for each env of the scope, the position from which its rows are stored.
        open_ends: the next position of each env in which an episode of the scope was open.
        open_phases: the phase of each of those envs.
    """

    loads: int
    drops: int
    first_positions: bytes
    open_ends: bytes
    open_phases: bytes


class Scope:
    """A fixed set of episodes, including the rows that the open ones get later.

    The caller must hold the store's lock to make it, and to call any of its methods.

    Args:
        episodes: the episodes, as a user names them.
        within: another scope. Episodes that lie outside it are left out.
    """

    def __init__(
        self, store: Store, episodes: NamedEpisodes, within: "Scope | None" = None
    ) -> None:
        env_ids, firsts, _ = episode_ranges(store, episodes)
        if within:
            is_within = are_in_runs(store, within.rows(store), env_ids, firsts)
            env_ids = env_ids[is_within]
            firsts = firsts[is_within]
        # Each episode is remembered by its env and its first stored position, in sorted order.
        self._env_ids = env_ids
        self._firsts = firsts
        self._open_envs = env_ids[~store.index.episode_bounds(env_ids, firsts).is_closed]
        self._envs, first_episode_of_env = np.unique(env_ids, return_index=True)
        self._lowest_positions = firsts[first_episode_of_env]

    def rows(self, store: Store) -> Array:
        """Returns the stored rows of the episodes, as runs of consecutive positions.

        The result is int64 ``[3, n]``: the env, the first position and the position after the last
        of each run, in sorted order. Episodes that follow one another make one run.
        """
        # Loading an earlier checkpoint can take an env back to before an episode began.
        is_written = self._firsts < store.next[self._env_ids]
        episodes = self._env_ids[is_written], self._firsts[is_written]
        env_ids, firsts, stops = episode_ranges(store, episodes)
        begins_run = np.ones(len(env_ids), bool)
        begins_run[1:] = (env_ids[1:] != env_ids[:-1]) | (firsts[1:] != stops[:-1])
        ends_run = np.roll(begins_run, -1)
        return np.stack([env_ids[begins_run], firsts[begins_run], stops[ends_run]])

    def version(self, store: Store) -> ScopeVersion:
        """Returns a value that changes whenever the scope's valid anchors may have changed.

        Most writes to other episodes leave it as it is, so anchors can be cached by it.
        """
        first_positions = np.maximum(store.oldest[self._envs], self._lowest_positions)
        return ScopeVersion(
            loads=store.runtime.signals[LOADS],
            drops=int(store.runtime.arrays["drop_log"][0]),
            first_positions=first_positions.tobytes(),
            open_ends=store.cursors[NEXT, self._open_envs].tobytes(),
            open_phases=store.cursors[PHASE, self._open_envs].tobytes(),
        )


def are_in_runs(store: Store, runs: Array, env_ids: Array, positions: Array) -> Array:
    """Returns bool ``[N]``: which of the rows lie in `runs`, which are as `Scope.rows` gives them.

    The caller must hold the store's lock.
    """
    run_envs, firsts, stops = runs
    first_keys = sort_keys_of(store, run_envs, firsts)
    stop_keys = sort_keys_of(store, run_envs, stops)
    edges = np.stack([first_keys, stop_keys], axis=1).ravel()
    # The edges alternate between firsts and stops, so a row inside a run has passed an odd number.
    edges_passed = edges.searchsorted(sort_keys_of(store, env_ids, positions), "right")
    is_inside: Array = edges_passed % 2 == 1
    return is_inside
