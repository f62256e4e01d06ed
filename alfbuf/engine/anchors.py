"""Asking the C which rows are valid anchors, for all but a draw. rows/anchors.h has the rule."""

import numpy as np

from alfbuf.engine import interface as words
from alfbuf.engine.interface import Engine
from alfbuf.engine.plan import AnchorRule
from alfbuf.system.memory import Array


class ValidAnchors:
    """The valid anchors for one rule, as they are at each call. Call it under the store's lock.

    Attributes:
        rule_words: the rule, as the C takes it.
    """

    def __init__(self, engine: Engine, rule: AnchorRule) -> None:
        self._driver = engine.driver
        self._envs = engine.store.envs
        self._rule = rule
        self.rule_words = np.array(rule, np.int64)

    def intervals(self) -> tuple[Array, Array]:
        """For each env, its anchors lie from `low` up to, but not including, `high`."""
        low, high = np.empty((2, self._envs), np.int64)
        self._driver.find_intervals(self.rule_words, low, high)
        return low, high

    def counts(self) -> Array:
        """How many each env has."""
        counts = np.empty(self._envs, np.int64)
        self._driver.count_anchors(self.rule_words, counts)
        return counts

    def holds(self, env_ids: Array, positions: Array) -> Array:
        """Which of any env ids and positions ``[N]`` are valid anchors."""
        are_valid = np.empty(len(positions), bool)
        self._driver.test_anchors(self.rule_words, _dense(env_ids), _dense(positions), are_valid)
        return are_valid

    def at(self, ranks: Array) -> tuple[Array, Array]:
        """The env ids and positions of the anchors with these numbers ``[N]``.

        They are numbered from 0, env by env. Each number must be below the count of all.
        """
        counts = self.counts()
        ends = counts.cumsum()
        env_ids = _dense(np.searchsorted(ends, ranks, "right"))
        ranks_in_env = _dense(ranks - (ends - counts)[env_ids])
        positions = np.empty(len(ranks), np.int64)
        self._driver.find_ranks(self.rule_words, env_ids, ranks_in_env, positions)
        return env_ids, positions

    def runs(
        self, rows: Array | None = None, stops: Array | None = None, by_episode: bool = False
    ) -> Array:
        """int64 ``[3, n]``: the env, the first position and the end of each unbroken run of them.

        Args:
            rows: runs of rows, in that form, in which their windows must lie.
            stops: for each env, the position before which they must lie.
            by_episode: whether a run also ends where its episode does.
        """
        if rows is None:
            rows = np.stack([np.arange(self._envs, dtype=np.int64), *self.intervals()])
        else:
            rows = rows + np.array([[0], [self._rule.behind], [-self._rule.ahead]])
        if stops is not None:
            rows[2] = np.minimum(rows[2], stops[rows[0]])
        arguments = self.rule_words, _dense(rows), by_episode
        found = np.empty((3, self._driver.find_runs(*arguments, rows[:, :0].copy())), np.int64)
        self._driver.find_runs(*arguments, found)
        return found


def infos_of_all_rows(engine: Engine) -> tuple[Array, Array, Array, Array]:
    """Under the lock: each env's rows as one padded window.

    Gives its picks, its spans, its positions, and which of them are real.
    """
    store = engine.store
    env_ids = np.arange(store.envs, dtype=np.int64)
    offsets = np.arange(store.sizes().max(), dtype=np.int64)
    is_real = offsets < store.sizes()[:, None]
    positions = store.oldest[:, None] + offsets * is_real
    is_real &= ~store.are_dropped(env_ids[:, None], positions)
    anchor_infos = np.zeros((store.envs, words.ANCHOR_INFO_WORDS), np.int64)
    anchor_infos[:, words.ENV] = env_ids
    anchor_infos[:, words.POSITION] = store.oldest
    anchor_infos.view(np.float64)[:, [words.PROBABILITY, words.WEIGHT]] = 1
    row_infos = np.empty((*positions.shape, words.ROW_INFO_WORDS), np.int64)
    engine.driver.locate_rows(env_ids.repeat(len(offsets)), positions, row_infos)
    row_infos[..., words.ROW_FLAGS] *= is_real
    return anchor_infos, row_infos, positions, is_real


def _dense(numbers: Array) -> Array:
    return np.ascontiguousarray(numbers, np.int64)
