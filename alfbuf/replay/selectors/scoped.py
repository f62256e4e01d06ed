"""A reader's draws among some episodes. They need no sum tree, so a buffer can have any number."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from alfbuf.buffers.numbering import NumberedAnchors
from alfbuf.caching import cached_property
from alfbuf.engine import interface as words
from alfbuf.engine import randomness
from alfbuf.engine.anchors import ValidAnchors
from alfbuf.engine.interface import Engine, PreparedPlan
from alfbuf.engine.plan import AnchorRule, DrawRule, Plan, Weighting
from alfbuf.errors import InvalidValueError
from alfbuf.replay.scope import Scope, lie_in
from alfbuf.replay.selectors.own import OwnDraws
from alfbuf.replay.selectors.selector import Anchors, Selector
from alfbuf.system.memory import Array

_KEPT_RULES = 8


class AnchorsInRuns(Anchors):
    """Those of `runs` that lie in a group of envs, numbered by position."""

    def __init__(self, engine: Engine, runs: Array, envs: range) -> None:
        self._engine = engine
        self._runs = runs[:, slice(*runs[0].searchsorted([envs.start, envs.stop]))]
        self._numbered = NumberedAnchors(self._runs.copy())
        super().__init__(engine.store, envs, self._numbered.count)

    def all(self) -> tuple[Array, Array]:
        return self._all

    def _at(self, ranks: Array) -> tuple[Array, Array]:
        return self._numbered.at(self._engine, ranks)

    def draw_uniformly(self, size: int) -> tuple[Array, Array]:
        """Under the lock."""
        return self._at(randomness.next_fractions(self._engine, size) * self.count)

    def holds(self, env_ids: Array, positions: Array) -> Array:
        """Under the lock: which of some stored rows are among them."""
        return lie_in(self._engine.store, self._runs, env_ids, positions)

    def newer_than(self, lows: Array) -> "AnchorsInRuns":
        """Those from each env's position in `lows` on."""
        env_ids, firsts, stops = self._runs
        runs = np.stack([env_ids, np.maximum(firsts, lows[env_ids]), stops])
        return AnchorsInRuns(self._engine, runs, self.envs)

    @cached_property
    def _all(self) -> tuple[Array, Array]:
        return self._at(np.arange(self.count, dtype=np.int64))


class ScopedDraws(OwnDraws):
    """Draws as draws.c does, in NumPy, or has a user's selector draw. It has no limiter.

    Args:
        scope: None for all episodes.
    """

    def __init__(self, engine: Engine, selector: Selector, scope: Scope | None) -> None:
        super().__init__(engine, selector)
        self._scope = scope
        self._choice = selector.choice()
        self._weighting = selector.weighting()
        self._stamp: object = None
        self._kept: dict[tuple[AnchorRule, int, int], list[AnchorsInRuns]] = {}

    def sample(
        self, prepared: PreparedPlan, anchor_infos: Array, row_infos: Array, outputs: Any, mode: int
    ) -> int:
        """Copies with no lock, unless a writer takes a pick away."""
        lock = self._engine.store.lock
        busy: tuple[int, Array | None] = words.BUSY, None
        status, probabilities = lock.call(
            lambda: self._pick(prepared, anchor_infos, mode), words.LOCK_WAIT_SECONDS, busy
        )
        if probabilities is None:
            return status
        if self._engine.read(prepared, anchor_infos, row_infos, outputs, mode) != words.DONE:
            return super().sample(prepared, anchor_infos, row_infos, outputs, mode)
        self._set_probabilities(anchor_infos, probabilities)
        return words.DONE

    def groups(self, plan: Plan) -> Sequence[AnchorsInRuns]:
        store = self._engine.store
        scope = self._scope
        stamp = scope.stamp(store) if scope else object()
        if stamp != self._stamp or len(self._kept) > _KEPT_RULES:
            self._kept.clear()
            self._stamp = stamp
        key = plan.rule, plan.groups, store.max_length  # A ring that grows has new arrays.
        if key not in self._kept:
            runs = ValidAnchors(self._engine, plan.rule).runs(scope.rows(store) if scope else None)
            groups = self._envs_of_groups(plan)
            self._kept[key] = [AnchorsInRuns(self._engine, runs, envs) for envs in groups]
        return self._kept[key]

    def _mass(self, group: Anchors) -> float:
        if not self._choice:
            return super()._mass(group)
        if self._weighting:
            return float(_weights(self._weighting, group, *group.all()).sum())
        return group.count

    def _draw(self, group: Anchors, size: int) -> list[Array]:
        assert isinstance(group, AnchorsInRuns)
        if not self._choice:
            env_ids, positions, probabilities = super()._draw(group, size)
            if not group.holds(env_ids, positions).all():
                raise InvalidValueError(
                    f"{self._selector!r} drew what is not a valid anchor of the reader's episodes"
                )
            return [env_ids, positions, probabilities]
        if self._weighting:
            sums = _weights(self._weighting, group, *group.all()).cumsum()
            targets = (1 - randomness.next_fractions(self._engine, size)) * sums[-1]
            env_ids, positions = group.at(sums.searchsorted(targets))
        else:
            env_ids, positions = group.draw_uniformly(size)
        shares = self._mix_in_recent(self._choice, group, env_ids, positions)

        probabilities = np.full(size, 1 / group.count)
        if self._weighting:
            probabilities = _weights(self._weighting, group, env_ids, positions) / sums[-1]
        for ratio, lows, count in reversed(shares):
            probabilities = (1 - ratio) * probabilities + (positions >= lows[env_ids]) * (
                ratio / count
            )
        return [env_ids, positions, probabilities]

    def _mix_in_recent(
        self,
        choice: DrawRule,
        group: AnchorsInRuns,
        env_ids: Array,
        positions: Array,
    ) -> list[tuple[float, Array, int]]:
        """Puts each share's draws among the picks, spread evenly from a random start.

        Gives, for each share that has anchors, its ratio, its envs' first positions and its count.
        """
        shares = []
        free = np.arange(len(env_ids), dtype=np.int64)
        for share in choice.shares:
            ratio = share.ratio.value
            lows = self._engine.store.next - int(share.steps.value)
            recent = group.newer_than(lows)
            if not recent.count:
                continue
            start = randomness.next_fractions(self._engine, 1)
            edges = np.arange(len(free) + 1, dtype=np.int64)
            is_taken = np.diff(np.floor(edges * ratio + start)) > 0
            taken = free[is_taken]
            free = free[~is_taken]
            if len(taken):
                env_ids[taken], positions[taken] = recent.draw_uniformly(len(taken))
            shares.append((ratio, lows, recent.count))
        return shares


def _weights(weighting: Weighting, group: Anchors, env_ids: Array, positions: Array) -> Array:
    priorities = group.state["priorities"][env_ids, positions % group.max_length]
    bases = priorities + weighting.eps.value
    return np.where(bases > 0, bases**weighting.alpha.value, 0)
