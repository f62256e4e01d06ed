"""The engine in NumPy: the fallback, and the readable statement of the C.

It does everything under the lock, and leaves every output to a `Reading`. Its caches are those of
the native engine, so processes of both kinds can share a buffer.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from alfbuf.engine import anchors, randomness, writing
from alfbuf.engine import interface as words
from alfbuf.engine.interface import BUSY, DONE, EMPTY, REFUSED, Engine, Program
from alfbuf.engine.plan import SMALLEST_MASS, Plan
from alfbuf.engine.spans import choose_goals, locate
from alfbuf.store import live
from alfbuf.store.index import OLDEST
from alfbuf.system.memory import Array


class ArrayEngine(Engine):
    def prepare(self, plan: Plan) -> Program:
        return Program(plan, [], np.zeros(plan.groups), None)

    def append(
        self, record: Any, env_ids: Any, mode: int, final: Any, priorities: Any, extents: Any
    ) -> int:
        if not mode & words.CONVERTED:
            return REFUSED
        store, steps, is_whole = self.store, record[0].shape[1], bool(mode & words.WHOLE_EPISODE)
        extents = words.extents_of(store, [steps] * len(env_ids)) if extents is None else extents
        record, priorities, lengths = writing.with_final_rows(
            store, record, final, priorities, extents[words.LENGTHS], is_whole
        )

        def locked() -> int:
            if status := self.admit_write(env_ids, lengths, steps, mode):
                return status
            if priorities is not None:
                self._note_largest(priorities)
            extents[words.FIRSTS], kept = store.next[env_ids], extents[words.MOST_KEPT]
            writing.write(store, record, env_ids, lengths, kept, priorities, is_whole)
            return DONE

        return self._call(locked)

    def draw(self, program: Program, picks: Array, mode: int) -> int:
        return self._call(lambda: self._draw(program, picks, mode, are_given=False))

    def read(self, program: Program, picks: Array, spans: Array, outputs: Any, mode: int) -> int:
        return self._call(
            lambda: (
                self._draw(program, picks, mode, True) or self._locate(program.plan, picks, spans)
            )
        )

    def sample(self, program: Program, picks: Array, spans: Array, outputs: Any, mode: int) -> int:
        return self._call(
            lambda: (
                self._draw(program, picks, mode, False) or self._locate(program.plan, picks, spans)
            )
        )

    def update(self, env_ids: Any, positions: Any, priorities: Any, mode: int) -> int:
        if not mode & words.CONVERTED:
            return REFUSED
        store = self.store
        store.live.refuse_if_inherited()

        def locked() -> int:
            is_stored = store.find_stored(env_ids, positions, may_be_gone=True)
            rows = env_ids[is_stored], positions[is_stored] % store.max_length
            store.lock.notify()  # an anchor that weighed nothing may end a wait now
            self._note_largest(priorities[is_stored])
            if not self.weighting:
                store.state["priorities"][rows] = priorities[is_stored]
                return DONE
            was_current, self._weighing[0] = self._is_weighed(), False
            store.state["priorities"][rows] = priorities[is_stored]
            if was_current:
                self._reweigh(*rows)
            return DONE

        return self._call(locked)

    def take(self, count: int, outputs: Sequence[Array]) -> int:
        store, env = self.store, np.zeros(1, np.int64)

        def locked() -> int:
            if store.sizes(0) < count:
                return EMPTY
            positions = store.oldest[0] + np.arange(count, dtype=np.int64)[None]
            self.gather(range(len(outputs)), env, positions, outputs, None)
            store.set_cursor(OLDEST, env, store.oldest + count)
            return DONE

        return self._call(locked)

    def gather(
        self, leaves: Sequence[int], env_ids: Array, positions: Array, outputs: Any, edits: Any
    ) -> bool:
        store, env_ids = self.store, env_ids.reshape(-1, 1)
        positions = positions.reshape(len(env_ids), positions.size // max(len(env_ids), 1))
        with store.lock:
            for leaf, output in zip(leaves, outputs, strict=True):
                values = store.columns[leaf][env_ids, positions % store.max_length]
                output[...] = values.reshape(output.shape)
            return edits is None or bool(
                (store.oldest[env_ids] <= positions).all()
                and (store.live.edits[env_ids[:, 0]] == edits).all()
            )

    def _call(self, locked: Callable[[], int]) -> int:
        return self.store.lock.call(locked, words.PATIENCE, BUSY)

    def _draw(self, program: Program, picks: Array, mode: int, are_given: bool) -> int:
        store, plan, count = self.store, program.plan, picks.size // words.PICK_WORDS
        views = self._views(plan)
        if views is None:
            return REFUSED
        masses = np.array([view.masses.reshape(plan.groups, -1).sum(axis=1) for view in views])
        program.masses[:] = masses[0]
        if 0 < masses[0].min() < SMALLEST_MASS:
            return REFUSED
        if (status := self.admit_draw(count, masses[0].all(), mode)) or not count:
            return status
        picks = picks.reshape(plan.groups, -1, words.PICK_WORDS)
        is_wanted = np.ones(picks.shape[:2], bool)
        if are_given:
            is_wanted = ~views[0].holds(picks[..., words.ENV], picks[..., words.POSITION])
            if is_wanted.any() and not mode & words.REDRAW:
                return REFUSED
        key = randomness.next_call(store)
        seeds = randomness.subkey(key, np.arange(count, dtype=np.int64)).reshape(is_wanted.shape)
        picks[..., words.SEED] = seeds.view(np.int64)
        for group, own in enumerate(picks):
            self._draw_group(plan, views, masses[:, group], group, key, own, is_wanted[group])
        words.set_importance_weights(picks, plan.choice.beta.value if plan.choice.beta else 0)
        if self.pace and mode & words.COUNTED:
            store.lock.notify()
            self.pace.note_draw(count)
        return DONE

    def _draw_group(
        self,
        plan: Plan,
        views: list[anchors.View],
        masses: Array,
        group: int,
        key: Array,
        picks: Array,
        is_wanted: Array,
    ) -> None:
        """Fills the wanted ones of one group's picks, and the chances of all."""
        size = self.store.envs // plan.groups
        seeds = picks[:, words.SEED].astype(np.uint64)
        shares = [(at, share.ratio.value) for at, share in enumerate(plan.choice.shares, 1)]
        shares = [(at, ratio) for at, ratio in shares if masses[at]]
        source = np.zeros(len(picks), np.int64)
        for at, ratio in shares:
            # Evenly spread from a random start, so the share is exact but for its rounding.
            start = randomness.uniform(randomness.subkey(~key, group), randomness.ROUNDING + at)
            left = np.flatnonzero(source == 0)
            counts = np.floor(np.arange(len(left) + 1, dtype=np.int64) * ratio + start)
            source[left[np.diff(counts) > 0]] = at
        for at in {0, *dict(shares)}:
            where = is_wanted & (source == at)
            found = views[at].draw(slice(group * size, (group + 1) * size), seeds[where])
            picks[where, words.ENV], picks[where, words.POSITION] = found
        env_ids, positions = picks[:, words.ENV], picks[:, words.POSITION]
        weights = (
            self._weights[env_ids, positions % self.store.max_length] if plan.choice.beta else 1
        )
        chances = weights / masses[0]
        for at, ratio in reversed(shares):
            is_recent = positions >= views[at].low[env_ids]
            chances = (1 - ratio) * chances + is_recent * (ratio / masses[at])
        picks.view(np.float64)[:, words.CHANCE] = chances

    def _locate(self, plan: Plan, picks: Array, spans: Array) -> int:
        picks = picks.reshape(-1, words.PICK_WORDS)
        spans = spans.reshape(len(picks), -1, words.SPAN_WORDS)
        locate(self.store, plan.window, picks[:, words.ENV], picks[:, words.POSITION], spans)
        if plan.relabelling:
            choose_goals(plan.relabelling, picks[:, words.SEED], spans, plan.window)
        return DONE

    def _views(self, plan: Plan) -> list[anchors.View] | None:
        """That of all valid anchors, and then one for each share. None if a weight is too large."""
        if plan.choice.beta and not self._is_weighed():
            assert self.weighting
            if not self.weighting.admits(float(self.store.state["largest_priority"])):
                return None
            for view in self._weighted_views:
                view.header[anchors.IS_SOUND] = False
            self._weighing[:] = [True, *(each.value for each in self.weighting)]
        if plan.choice.beta:
            views = [anchors.view_for(self._weighted_views, plan.rule, self._weigh)]
        else:
            views = [anchors.view_for(self._counting_views, plan.rule)]
        rules = [plan.rule._replace(newest=int(share.steps.value)) for share in plan.choice.shares]
        return views + [anchors.view_for(self._counting_views, rule) for rule in rules]

    @functools.cached_property
    def _counting_views(self) -> list[anchors.View]:
        return anchors.counting_views(self.store)

    @functools.cached_property
    def _weighted_views(self) -> list[anchors.View]:
        each = self.store.live.arrays["views"].reshape(live.WEIGHTED_VIEWS, -1)
        return [anchors.View(self.store, memory, self._weights) for memory in each]

    @functools.cached_property
    def _weights(self) -> Array:
        return self.store.live.arrays["weights"].view(np.float64).reshape(self.store.envs, -1)

    @functools.cached_property
    def _weighing(self) -> Array:
        """Whether the weights and their sums are whole, and the alpha and eps that made them."""
        return self.store.live.arrays["weighting"][:3].view(np.float64)

    def _is_weighed(self) -> bool:
        assert self.weighting
        return bool(self._weighing.tolist() == [1, *(each.value for each in self.weighting)])

    def _weigh(self, env_ids: Array, slots: Array) -> None:
        assert self.weighting
        alpha, eps = (each.value for each in self.weighting)
        bases = self.store.state["priorities"][env_ids, slots] + eps
        with np.errstate(over="ignore"):
            weights = np.clip(bases**alpha, 2.0**-960, 2.0**960)
        self._weights[env_ids, slots] = np.where(bases > 0, weights, 0)

    def _reweigh(self, env_ids: Array, slots: Array) -> None:
        self._weigh(env_ids, slots)
        for view in self._weighted_views:
            if view.header[anchors.IS_SOUND]:
                view.add_up(env_ids, slots)
        self._weighing[0] = True

    def _note_largest(self, priorities: Array) -> None:
        largest = self.store.state["largest_priority"]
        largest[...] = priorities.max(initial=float(largest))
