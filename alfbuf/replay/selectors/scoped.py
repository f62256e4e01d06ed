"""Draws for a reader that keeps to some episodes, or that weighs priorities in its own way.

These draws are made in NumPy and need no sum tree, so a buffer can have any number of such readers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from alfbuf.buffers.numbering import NumberedAnchors
from alfbuf.caching import cached_property
from alfbuf.engine import randomness
from alfbuf.engine.anchors import ValidAnchors
from alfbuf.engine.interface import BUSY, DONE, LOCK_WAIT_SECONDS, Engine, PreparedPlan
from alfbuf.engine.plan import AnchorRule, DrawRule, Plan, Weighting
from alfbuf.errors import InvalidValueError
from alfbuf.replay.scope import Scope, ScopeVersion, are_in_runs
from alfbuf.replay.selectors.python_draws import DrawnAnchors, PythonDraws
from alfbuf.replay.selectors.selector import Anchors, Selector
from alfbuf.system.memory import Array

_MAX_CACHED_RULES = 8


class AnchorsInRuns(Anchors):
    """The valid anchors of one group of envs, given as runs. They are numbered by position.

    The caller must hold the store's lock for all its methods.

    Args:
        runs: the valid anchors of all envs, in the form that `Scope.rows` gives.
        envs: the group.
    """

    def __init__(self, engine: Engine, runs: Array, envs: range) -> None:
        run_envs, _, _ = runs
        first, stop = run_envs.searchsorted([envs.start, envs.stop])
        self._engine = engine
        self._runs = runs[:, first:stop]
        self._numbered = NumberedAnchors(self._runs.copy())
        super().__init__(engine.store, envs, self._numbered.count)

    def all(self) -> tuple[Array, Array]:
        return self._all

    def draw_uniformly(self, size: int) -> tuple[Array, Array]:
        """Returns the env ids and positions of `size` anchors, drawn with replacement."""
        return self._at(randomness.next_fractions(self._engine, size) * self.count)

    def holds(self, env_ids: Array, positions: Array) -> Array:
        """Returns bool ``[N]``: which of some stored rows are among these anchors."""
        return are_in_runs(self._engine.store, self._runs, env_ids, positions)

    def since(self, first_positions: Array) -> "AnchorsInRuns":
        """Returns the anchors that lie at or after their env's entry in `first_positions`."""
        env_ids, firsts, stops = self._runs
        runs = np.stack([env_ids, np.maximum(firsts, first_positions[env_ids]), stops])
        return AnchorsInRuns(self._engine, runs, self.envs)

    def _at(self, ranks: Array) -> tuple[Array, Array]:
        return self._numbered.at(self._engine, ranks)

    @cached_property
    def _all(self) -> tuple[Array, Array]:
        return self._at(np.arange(self.count, dtype=np.int64))


class _RecentShare(NamedTuple):
    """What one `Recent` drew from.

    Attributes:
        ratio: its share of the anchors that the `Recent`s outside it left over.
        first_positions: for each env, the position from which rows count as recent.
        anchor_count: how many valid anchors are recent.
    """

    ratio: float
    first_positions: Array
    anchor_count: int


class ScopedDraws(PythonDraws):
    """Draws among the episodes of a scope, with any selector but `Online`, and with no limiter.

    For a built-in selector, it does in NumPy what the engine's draws.c does.

    Args:
        scope: the episodes to draw from, or None for all.
    """

    def __init__(self, engine: Engine, selector: Selector, scope: Scope | None) -> None:
        super().__init__(engine, selector)
        self._scope = scope
        self._draw_rule = selector.draw_rule()
        self._weighting = selector.weighting()
        # The valid anchors of each group, by rule, number of groups and `max_length`.
        self._cache: dict[tuple[AnchorRule, int, int], list[AnchorsInRuns]] = {}
        self._cached_version: ScopeVersion | None = None

    def sample(
        self,
        prepared: PreparedPlan,
        anchor_infos: Array,
        row_infos: Array,
        outputs: Sequence[Array],
        mode: int,
    ) -> int:
        """Draws under the lock, and reads without it.

        If a writer evicts one of the anchors meanwhile, it draws and reads again under the lock.
        """

        def draw() -> tuple[int, Array | None]:
            return self._draw_into(prepared, anchor_infos, mode)

        if_busy: tuple[int, Array | None] = BUSY, None
        status, probabilities = self._engine.store.lock.call(draw, LOCK_WAIT_SECONDS, if_busy)
        if probabilities is None:
            return status
        if self._engine.read(prepared, anchor_infos, row_infos, outputs, mode) != DONE:
            return super().sample(prepared, anchor_infos, row_infos, outputs, mode)
        self._set_probabilities(anchor_infos, probabilities)
        return DONE

    def anchors_by_group(self, plan: Plan) -> Sequence[AnchorsInRuns]:
        """Returns each group's valid anchors in the scope. They are cached until that changes."""
        store = self._engine.store
        # Without a scope, any write changes the valid anchors, so they are found anew each time.
        version = self._scope.version(store) if self._scope else None
        is_stale = version is None or version != self._cached_version
        if is_stale or len(self._cache) > _MAX_CACHED_RULES:
            self._cache.clear()
            self._cached_version = version
        # `Anchors` hold views of the state's arrays, which a ring replaces when it grows.
        key = plan.rule, plan.groups, store.max_length
        if key not in self._cache:
            rows = self._scope.rows(store) if self._scope else None
            runs = ValidAnchors(self._engine, plan.rule).runs(rows)
            groups = self._envs_by_group(plan)
            self._cache[key] = [AnchorsInRuns(self._engine, runs, envs) for envs in groups]
        return self._cache[key]

    def _mass(self, anchors: Anchors) -> float:
        if not self._draw_rule:
            return super()._mass(anchors)
        if self._weighting:
            return float(_weights(self._weighting, anchors, *anchors.all()).sum())
        return anchors.count

    def _draw(self, anchors: Anchors, size: int) -> DrawnAnchors:
        assert isinstance(anchors, AnchorsInRuns)
        if self._draw_rule:
            return self._draw_by_rule(self._draw_rule, anchors, size)
        drawn = super()._draw(anchors, size)
        if not anchors.holds(drawn.env_ids, drawn.positions).all():
            raise InvalidValueError(
                f"{self._selector!r} drew what is not a valid anchor of the reader's episodes"
            )
        return drawn

    def _draw_by_rule(self, rule: DrawRule, anchors: AnchorsInRuns, size: int) -> DrawnAnchors:
        """Draws a whole batch by the innermost selector. Each `Recent` then replaces its share."""
        weighting = self._weighting
        if weighting:
            running_sums = _weights(weighting, anchors, *anchors.all()).cumsum()
            mass = running_sums[-1]
            # These lie in (0, mass], so none falls on an anchor whose weight is 0.
            targets = (1 - randomness.next_fractions(self._engine, size)) * mass
            env_ids, positions = anchors.at(running_sums.searchsorted(targets))
        else:
            env_ids, positions = anchors.draw_uniformly(size)

        shares = self._mix_in_recent(rule, anchors, env_ids, positions)

        if weighting:
            probabilities = _weights(weighting, anchors, env_ids, positions) / mass
        else:
            probabilities = np.full(size, 1 / anchors.count)
        for share in reversed(shares):
            probabilities *= 1 - share.ratio
            is_recent = positions >= share.first_positions[env_ids]
            probabilities[is_recent] += share.ratio / share.anchor_count
        return DrawnAnchors(env_ids, positions, probabilities)

    def _mix_in_recent(
        self, rule: DrawRule, anchors: AnchorsInRuns, env_ids: Array, positions: Array
    ) -> list[_RecentShare]:
        """Overwrites each `Recent`'s share of `env_ids` and `positions` with recent anchors.

        A share is spread evenly, from a random start, over the samples that the shares before it
        have left. Returns the shares that had any valid anchor, outermost first.
        """
        shares = []
        remaining = np.arange(len(env_ids), dtype=np.int64)
        for share in rule.shares:
            ratio = share.ratio.value
            first_positions = self._engine.store.next - int(share.steps.value)
            recent = anchors.since(first_positions)
            if not recent.count:
                continue
            # A sample is taken wherever the running total of `ratio` passes a whole number.
            start = randomness.next_fractions(self._engine, 1)
            totals = start + ratio * np.arange(len(remaining) + 1, dtype=np.int64)
            is_taken = np.diff(np.floor(totals)) > 0
            taken = remaining[is_taken]
            remaining = remaining[~is_taken]
            if len(taken):
                env_ids[taken], positions[taken] = recent.draw_uniformly(len(taken))
            shares.append(_RecentShare(ratio, first_positions, recent.count))
        return shares


def _weights(weighting: Weighting, anchors: Anchors, env_ids: Array, positions: Array) -> Array:
    """Returns ``(priority + eps) ** alpha`` for some rows, in which ``0 ** 0`` counts as 0."""
    priorities = anchors.state["priorities"][env_ids, positions % anchors.max_length]
    bases = priorities + weighting.eps.value
    return np.where(bases > 0, bases**weighting.alpha.value, 0)
