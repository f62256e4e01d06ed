"""Questions about the valid anchors, for code that does not draw through an engine.

The C answers them. device/anchors.py and native/rows/anchors.h state the rule.
"""

from typing import NamedTuple

import numpy as np

from alfbuf.engine import interface
from alfbuf.engine.interface import Engine
from alfbuf.engine.plan import AnchorRule
from alfbuf.system.memory import Array


class ValidAnchors:
    """The valid anchors for one rule, as they are at each call. Hold the store's lock to use it."""

    def __init__(self, engine: Engine, rule: AnchorRule) -> None:
        self._native = engine.native_engine
        self._envs = engine.store.envs
        self._rule = rule
        self._rule_words = np.array(rule, np.int64)

    def intervals(self) -> tuple[Array, Array]:
        """Returns `low` and `high`, each ``[envs]``.

        An env's valid anchors lie from `low` up to, but not including, `high`. Some rows between
        them may be invalid.
        """
        low, high = np.empty((2, self._envs), np.int64)
        self._native.find_intervals(self._rule_words, low, high)
        return low, high

    def counts(self) -> Array:
        """Returns the number of valid anchors in each env, ``[envs]``."""
        counts = np.empty(self._envs, np.int64)
        self._native.count_anchors(self._rule_words, counts)
        return counts

    def holds(self, env_ids: Array, positions: Array) -> Array:
        """Says which of some rows ``[N]`` are valid anchors. They need not be stored."""
        are_valid = np.empty(len(positions), bool)
        self._native.test_anchors(self._rule_words, _dense(env_ids), _dense(positions), are_valid)
        return are_valid

    def at(self, ranks: Array) -> tuple[Array, Array]:
        """Returns the env ids and the positions of the anchors with these numbers ``[N]``.

        The valid anchors are numbered from 0, env by env. Each number must be below their count.
        """
        counts = self.counts()
        ends = counts.cumsum()
        env_ids = _dense(np.searchsorted(ends, ranks, "right"))
        ranks_in_env = _dense(ranks - (ends - counts)[env_ids])
        positions = np.empty(len(ranks), np.int64)
        self._native.find_ranks(self._rule_words, env_ids, ranks_in_env, positions)
        return env_ids, positions

    def runs(
        self, rows: Array | None = None, stops: Array | None = None, by_episode: bool = False
    ) -> Array:
        """Finds the runs of valid anchors at consecutive positions.

        Args:
            rows: If it is given, each anchor's whole window must lie in one of these runs of rows.
                They have the form of the result.
            stops: If it is given, the anchors must lie before these positions, ``[envs]``.
            by_episode: Whether a run also ends where its episode does.

        Returns:
            int64 ``[3, runs]``: each run's env id, its first position, and the one after its last.
        """
        if rows is None:
            env_ids = np.arange(self._envs, dtype=np.int64)
            low, high = self.intervals()
        else:
            env_ids, first_rows, row_stops = rows
            low = first_rows + self._rule.window_behind
            high = row_stops - self._rule.window_ahead
        if stops is not None:
            high = np.minimum(high, stops[env_ids])
        searched = _dense(np.stack([env_ids, low, high]))

        no_room = np.empty((3, 0), np.int64)
        count = self._native.find_runs(self._rule_words, searched, by_episode, no_room)
        runs = np.empty((3, count), np.int64)
        self._native.find_runs(self._rule_words, searched, by_episode, runs)
        return runs


class AllRows(NamedTuple):
    """All stored rows as a batch with one window for each env, padded to the longest.

    Attributes:
        anchor_infos: ``[envs, ANCHOR_INFO_WORDS]``. Each anchor is its env's oldest row.
        row_infos: ``[envs, time, ROW_INFO_WORDS]``.
        positions: ``[envs, time]``. Padding has the position of its anchor.
        is_real: ``[envs, time]``, which is false on padding and on dropped rows.
    """

    anchor_infos: Array
    row_infos: Array
    positions: Array
    is_real: Array


def infos_of_all_rows(engine: Engine) -> AllRows:
    """Describes every stored row. The caller must hold the store's lock."""
    store = engine.store
    env_ids = np.arange(store.envs, dtype=np.int64)
    offsets = np.arange(store.sizes().max(), dtype=np.int64)
    is_real = offsets < store.sizes()[:, None]
    positions = store.oldest[:, None] + np.where(is_real, offsets, 0)
    is_real &= ~store.are_dropped(env_ids[:, None], positions)

    anchor_infos = np.zeros((store.envs, interface.ANCHOR_INFO_WORDS), np.int64)
    anchor_infos[:, interface.ENV] = env_ids
    anchor_infos[:, interface.POSITION] = store.oldest
    anchor_infos.view(np.float64)[:, [interface.PROBABILITY, interface.WEIGHT]] = 1

    row_infos = np.empty((*positions.shape, interface.ROW_INFO_WORDS), np.int64)
    engine.native_engine.locate_rows(env_ids.repeat(len(offsets)), positions, row_infos)
    row_infos[..., interface.ROW_FLAGS][~is_real] = 0
    return AllRows(anchor_infos, row_infos, positions, is_real)


def _dense(numbers: Array) -> Array:
    """Returns `numbers` as the C takes them: contiguous, and as int64."""
    return np.ascontiguousarray(numbers, np.int64)
