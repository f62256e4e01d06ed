"""Which rows are valid anchors, and drawing among them. anchors.h and trees.h say the same.

An env's valid anchors are an interval of positions, less the rows that a test bars. Both ends of an
interval only move up, and of the rows in it only the last can still change. So a *view*, which
caches a bit for each row and a sum tree for each env, catches up by looking at the ends alone.
"""

import itertools
from typing import Any

import numpy as np

from alfbuf.engine.plan import Rule
from alfbuf.engine.randomness import ANCHOR, GUESS, uniform
from alfbuf.store.index import CLOSED, OPENED_AT, PHASE, positions_between
from alfbuf.store.live import FANOUT, HAS_DROPS, LOADS, VIEW_HEADER, tree_levels, view_words
from alfbuf.store.store import Store
from alfbuf.system.memory import Array, private_memory

# A view's header: whether it is whole, which it is not while it changes; the version of the lock
# that it has caught up with; when it was last used; then its key: the count of loads, and its rule.
IS_SOUND, VERSION, LAST_USED, KEY = range(4)
COUNTING_VIEWS = 8  # how many each process keeps for draws that need no priorities


def interval(store: Store, rule: Rule) -> tuple[Array, Array]:
    """Only an env's oldest episode can lack its start, and only its newest can be open."""
    low, high = store.oldest, store.next
    if rule.before:
        oldest = store.index.extent(np.arange(store.envs, dtype=np.int64), low)
        is_cut = (oldest.begin < low) & (low < high)
        low = np.where(is_cut, np.minimum(low + rule.before, oldest.stop), low)
    if rule.after:
        clear_of_the_end = np.maximum(high - rule.after, store.cursors[OPENED_AT])
        high = np.where(store.cursors[PHASE] == CLOSED, high, np.minimum(clear_of_the_end, high))
    low = low + rule.behind
    if rule.newest:
        low = np.maximum(low, store.next - rule.newest)
    return low, np.maximum(high - rule.ahead, low)


def passes_test(store: Store, rule: Rule, env_ids: Array, positions: Array) -> Array:
    """Which of some positions in the interval are valid."""
    passes = np.ones(len(positions), bool)
    at, last = positions - rule.behind, positions + rule.ahead
    while store.live.signals[HAS_DROPS] and (at <= last).any():
        episode = store.index.extent(env_ids, np.minimum(at, last))
        passes, at = passes & ~episode.is_dropped, np.maximum(episode.stop, at + 1)
    if not (rule.is_within or rule.must_be_step):
        return passes
    episode = store.index.extent(env_ids, positions, rule.must_be_step)
    passes &= ~(rule.must_be_step & episode.has_final_row & (positions == episode.stop - 1))
    if rule.is_within:
        passes &= (episode.begin <= positions - rule.behind) & (
            positions + rule.ahead < episode.stop
        )
    return passes


def are_valid(store: Store, rule: Rule, env_ids: Array, positions: Array) -> Array:
    """Which of any positions ``[N]`` are valid anchors. It needs no view."""
    low, high = interval(store, rule)
    is_valid: Array = (low[env_ids] <= positions) & (positions < high[env_ids])
    is_valid[is_valid] = passes_test(store, rule, env_ids[is_valid], positions[is_valid])
    return is_valid


class View:
    """The valid anchors for one rule, over `view_words` of memory.

    Args:
        weights: ``[envs, slots]``, padded to whole nodes; None if each anchor weighs 1.
    """

    def __init__(self, store: Store, words: Array, weights: Array | None) -> None:
        self._store, self._words, self._weights = store, words, weights
        envs, self._levels = store.envs, tree_levels(store.max_length)
        self.header, rest = words[:VIEW_HEADER], words[VIEW_HEADER:]
        self.low, self.high = rest[: 2 * envs].reshape(2, envs)
        trees, bits = np.split(rest[2 * envs + -2 * envs % FANOUT :], [envs * self._levels[-1]])
        self._trees = trees.view(np.float64).reshape(envs, -1)
        self._bits = bits.view(np.uint8)[: envs * self._levels[1]].reshape(envs, -1)

    @property
    def masses(self) -> Array:
        """For each env, the sum of its anchors' weights."""
        return self._trees[:, -FANOUT] if self._has_tree else (self.high - self.low).astype(float)

    @property
    def _has_tree(self) -> bool:
        rule = Rule(*self.header[KEY + 1 :][: len(Rule._fields)])
        has_test = rule.is_within or rule.must_be_step or self._store.live.signals[HAS_DROPS]
        return bool(self._weights is not None or has_test)

    def has_key(self, rule: Rule) -> bool:
        key = [self._store.live.signals[LOADS], *rule]
        return bool(self.header[IS_SOUND]) and self.header[KEY:][: len(key)].tolist() == key

    def catch_up(self, rule: Rule, weigh: Any) -> None:
        """`weigh(env_ids, slots)` brings the weights of new rows up to date."""
        store = self._store
        if not self.has_key(rule):
            self.header[IS_SOUND] = False
            self._words[KEY:] = 0
            self.header[KEY:][: 1 + len(rule)] = store.live.signals[LOADS], *rule
        elif self.header[VERSION] == store.lock.version:
            return
        self.header[IS_SOUND] = False
        low, high = interval(store, rule)
        if self._has_tree:
            self._mark(*positions_between(self.low, np.minimum(low, self.high)), False)
            new = positions_between(np.maximum(low, self.high - rule.must_be_step), high)
            weigh(new[0], new[1] % store.max_length)
            self._mark(*new, passes_test(store, rule, *new))
        self.low[:], self.high[:] = low, high
        self.header[VERSION], self.header[IS_SOUND] = store.lock.version, True

    def holds(self, env_ids: Array, positions: Array) -> Array:
        """Which of these are valid anchors."""
        inside: Array = (self.low[env_ids] <= positions) & (positions < self.high[env_ids])
        slots = positions % self._store.max_length
        bits = self._bits[env_ids, slots // FANOUT] >> slots % FANOUT & 1
        return inside & (bits == 1) if self._has_tree else inside

    def find(self, group: slice, fractions: Array) -> tuple[Array, Array]:
        """Maps `fractions` in [0, 1) onto the anchors of some envs, in proportion to weight."""
        masses = self.masses[group]
        sums = np.concatenate([[0], masses.cumsum()])
        targets = fractions * sums[-1]
        chosen = np.minimum(np.searchsorted(sums, targets, "right") - 1, masses.nonzero()[0][-1])
        env_ids, targets = chosen + group.start, targets - sums[chosen]
        low = self.low[env_ids]
        if not self._has_tree:
            return env_ids, np.minimum(low + targets.astype(np.int64), self.high[env_ids] - 1)
        nodes, each = np.zeros_like(env_ids), np.arange(len(env_ids), dtype=np.int64)
        for level in reversed(range(len(self._levels) - 1)):
            children = self._children(level, env_ids, nodes)
            running = children.cumsum(axis=1)
            # Rounding can carry a target past them all; it then takes the last that has weight.
            last = FANOUT - 1 - (children[:, ::-1] > 0).argmax(axis=1)
            chosen = np.minimum((running <= targets[:, None]).sum(axis=1), last)
            targets -= np.where(chosen > 0, running[each, chosen - 1], 0)
            nodes = nodes * FANOUT + chosen
        return env_ids, low + (nodes - low) % self._store.max_length

    def draw(self, group: slice, seeds: Array) -> tuple[Array, Array]:
        """Where each anchor weighs 1, a valid guess in the interval is as fair as the tree."""
        env_ids, positions = self.find(group, uniform(seeds, ANCHOR))
        if self._weights is not None:
            return env_ids, positions
        low, high = self.low[env_ids], self.high[env_ids]
        guesses = low + (uniform(seeds, GUESS) * (high - low)).astype(np.int64)
        return env_ids, np.where(self.holds(env_ids, guesses), guesses, positions)

    def add_up(self, env_ids: Array, slots: Array) -> None:
        """Sums the nodes above some slots again, from their children, so no error piles up."""
        nodes = slots
        for level, (offset, _) in enumerate(itertools.pairwise(self._levels)):
            nodes = nodes // FANOUT
            is_new = np.ones(len(nodes), bool)
            is_new[1:] = (env_ids[1:] != env_ids[:-1]) | (nodes[1:] != nodes[:-1])
            env_ids, nodes = env_ids[is_new], nodes[is_new]
            self._trees[env_ids, offset + nodes] = self._children(level, env_ids, nodes).sum(axis=1)

    def _children(self, level: int, env_ids: Array, nodes: Array) -> Array:
        """The weights ``[n, FANOUT]`` below some nodes of a level."""
        if level:
            below = self._trees[:, self._levels[level - 1] : self._levels[level]]
            return below.reshape(len(below), -1, FANOUT)[env_ids, nodes]
        is_valid = np.unpackbits(self._bits[env_ids, nodes, None], axis=1, bitorder="little")
        if self._weights is None:
            return is_valid.astype(float)
        weights = self._weights.reshape(len(self._weights), -1, FANOUT)[env_ids, nodes]
        return np.where(is_valid, weights, 0)

    def _mark(self, env_ids: Array, positions: Array, is_valid: Any) -> None:
        slots = positions % self._store.max_length
        places, bits = (env_ids, slots // FANOUT), (1 << slots % FANOUT).astype(np.uint8)
        np.bitwise_and.at(self._bits, places, ~bits)
        np.bitwise_or.at(self._bits, places, bits * is_valid)
        self.add_up(env_ids, slots)


def counting_views(store: Store) -> list[View]:
    """Views in private memory, in which each anchor weighs 1. Pages are taken at first use."""
    memory = private_memory(8 * COUNTING_VIEWS * view_words(store.schema)).view(np.int64)
    return [View(store, words, None) for words in memory.reshape(COUNTING_VIEWS, -1)]


def view_for(views: list[View], rule: Rule, weigh: Any = lambda env_ids, slots: None) -> View:
    """The view that has this rule, or else the least recently used, brought up to date."""
    oldest = min(views, key=lambda view: view.header[LAST_USED])
    view = next((view for view in views if view.has_key(rule)), oldest)
    view.header[LAST_USED] = max(view.header[LAST_USED] for view in views) + 1
    view.catch_up(rule, weigh)
    return view
