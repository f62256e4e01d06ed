"""One process's way of drawing batches from a replay buffer."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from alfbuf.buffers.outputs import deliver
from alfbuf.engine import batch_maker_for
from alfbuf.engine import interface as words
from alfbuf.engine.anchors import ValidAnchors
from alfbuf.engine.batch_maker import BatchMaker, RawBatch
from alfbuf.engine.device.batch_maker import DeviceBatchMaker
from alfbuf.engine.interface import (
    BUSY,
    COUNTED,
    DONE,
    EMPTY,
    HELD_BACK,
    LIMITED,
    REDRAW,
    REFUSED,
    Engine,
)
from alfbuf.engine.plan import UNBOUNDED, DrawRule, Plan
from alfbuf.engine.transfers import FrameTransfers, frames_of
from alfbuf.errors import InvalidValueError, NotEnoughDataError, OutOfRangeError, WaitTimeoutError
from alfbuf.nest.structure import Nest
from alfbuf.replay.batch_info import BatchInfo, info_of, info_on_device
from alfbuf.replay.listing import WHAT_CUTS, cut_episodes_in
from alfbuf.replay.pipeline import Pipeline
from alfbuf.replay.scope import Scope
from alfbuf.replay.selectors.online import Online
from alfbuf.replay.selectors.own import OwnDraws
from alfbuf.replay.selectors.scoped import ScopedDraws
from alfbuf.replay.selectors.selector import Selector
from alfbuf.store.runtime import HAS_DROPS, STOPS
from alfbuf.store.selection import as_fields
from alfbuf.store.tensors import is_host, refuse_capture, widest_float
from alfbuf.system.memory import Array

_KEPT_KINDS = 256
_NEARBY = 4096  # how many rows to either side an error looks at for a valid anchor
_NO_ANCHOR_INFOS = np.empty((0, words.ANCHOR_INFO_WORDS), np.int64)


class Sampler:
    """Joins an engine, the transforms and a selector. It keeps nothing that cannot be rebuilt.

    Args:
        scope: the only episodes to read, if any.
        is_limited: whether the engine's limiter, if it has one, holds draws back and counts them.
    """

    def __init__(
        self,
        engine: Engine,
        pipeline: Pipeline,
        selector: Selector,
        output: torch.device,
        scope: Scope | None = None,
        is_limited: bool = True,
    ) -> None:
        self.pipeline = pipeline
        self.output = output
        self.info_device = None if is_host(output) else output
        self._engine = engine
        self._selector = selector
        self._scope = scope
        self._pace = engine.rate_limiter if is_limited else None
        self._own = _draws_for(engine, selector, scope)
        self._sample: Callable[..., int] = self._own.sample if self._own else engine.sample
        self._mode = LIMITED | COUNTED if self._pace else 0
        # The engine would replace an anchor that a writer overran by one from any episode.
        self._mend = 0 if scope else REDRAW
        self._pins = output.type == "cuda"
        self._uses_gpu = self._pins or not engine.store.on_host
        self._draws_on_host = bool(self._own or self._pace) or isinstance(selector, Online)
        self._moves_to = None if output == engine.store.device else output
        self._kinds: dict[Any, BatchMaker] = {}

    def kind(
        self,
        length: Any,
        boundary: Any,
        burn_in: Any,
        groups: Any,
        fields: Any = None,
        is_drawn: bool = True,
    ) -> BatchMaker:
        """The kind of batch that `get_batch` makes with these arguments.

        If it is not drawn, but read at the caller's anchors, the selector has no part in it.
        """
        fields = fields if fields is None else as_fields(fields)
        # With their types, since 1.0 and True are equal to 1.
        types = type(length), type(burn_in), type(groups)
        key = length, boundary, burn_in, groups, fields, is_drawn, types
        try:
            return self._kinds[key]
        except (KeyError, TypeError):
            pass
        store = self._engine.store
        choice = (is_drawn and not self._own and self._selector.choice()) or DrawRule()
        arguments = length, boundary, burn_in, groups, fields
        plan = self.pipeline.plan(store.envs, store.schema.longest, *arguments)
        kind = self.batches(plan._replace(choice=choice), groups is not None, length is not None)
        has_plain_key = all(issubclass(each, int | np.integer | None) for each in types)
        if has_plain_key and len(self._kinds) < _KEPT_KINDS:
            self._kinds[key] = kind
        return kind

    def batches(self, plan: Plan, is_grouped: bool, is_timed: bool) -> BatchMaker:
        shape = {"is_grouped": is_grouped, "is_timed": is_timed, "pinned": self._pins}
        if (
            self._engine.store.on_host
            and self.info_device
            and (frames := frames_of(self._engine, plan))
        ):
            return FrameTransfers(self._engine, plan, frames, self.output, **shape)
        return batch_maker_for(self._engine, plan, **shape)

    def sample(
        self, kind: BatchMaker, size: int, timeout: float | None
    ) -> tuple[list[torch.Tensor], BatchInfo]:
        if self._uses_gpu:
            is_plain = not self._draws_on_host
            if is_plain and isinstance(kind, DeviceBatchMaker) and (drawn := kind.draw(size)):
                return drawn[0], info_on_device(drawn[1], self.output)
            refuse_capture()
        status, leaves, anchor_infos, row_infos = kind.make(
            size, self._mode, self._sample, self._mend
        )
        if status:
            _, leaves, anchor_infos, row_infos = self._retry(kind, size, timeout)
        return leaves, info_of(anchor_infos, row_infos, self.info_device)

    def finish(
        self, kind: BatchMaker, leaves: list[torch.Tensor], pipeline: Pipeline | None = None
    ) -> Nest:
        """A batch as its caller gets it. `pipeline` is that of `kind`, if not this sampler's."""
        batch = deliver(self._engine.store, kind.plan.record, leaves, self._moves_to)
        return (pipeline or self.pipeline).finish(batch)

    def hand_over(
        self, kind: BatchMaker, raw_batch: RawBatch, pipeline: Pipeline | None = None
    ) -> tuple[Nest, BatchInfo]:
        _, leaves, anchor_infos, row_infos = raw_batch
        return self.finish(kind, leaves, pipeline), info_of(
            anchor_infos, row_infos, self.info_device
        )

    def rows(self, episodes: object = None) -> Array | None:
        """The runs of rows that it may read, within `episodes` if they are given. None for all."""
        if episodes is None and self._scope is None:
            return None
        store = self._engine.store
        with store.lock_when_no_write_is_open():
            scope = self._scope if episodes is None else Scope(store, episodes, self._scope)
            assert scope
            return scope.rows(store)

    def read(self, kind: BatchMaker, env_ids: Array, positions: Array) -> RawBatch:
        """The batch at a caller's anchors ``[N]``."""
        refuse_capture()
        store = self._engine.store
        while (raw_batch := kind.at(env_ids, positions))[0]:
            with store.lock:
                store.find_stored(env_ids, positions, may_be_gone=False)
                store.refuse_dropped(env_ids, positions)
                is_valid = ValidAnchors(self._engine, kind.plan.rule).holds(env_ids, positions)
                if not is_valid.all():
                    raise self._no_anchor(kind, env_ids[~is_valid][0], positions[~is_valid][0])
        if isinstance(self._own, ScopedDraws) and self._scope and len(env_ids):
            with store.lock:
                (own,) = self._own.groups(kind.plan)
                if not (is_own := own.holds(env_ids, positions)).all():
                    raise OutOfRangeError(
                        f"a sample at position {positions[~is_own][0]} of env "
                        f"{env_ids[~is_own][0]} does not lie in the reader's episodes"
                    )
            raw_batch[2].view(np.float64)[:, words.PROBABILITY] = 1 / own.count
        return raw_batch

    def masses(self, kind: BatchMaker) -> Array:
        """For each group, the sum of its anchors' weights."""
        store = self._engine.store
        with store.lock if self._own else store.cursor_lock:
            if self._own:
                return self._own.masses(kind.plan)
            if self._engine.draw(kind.prepared, _NO_ANCHOR_INFOS, 0) == REFUSED:
                raise self._refusal(kind, 0)
            return kind.prepared.masses.copy()

    def can_sample(self, kind: BatchMaker, size: int) -> bool:
        store = self._engine.store
        rate_limiter = self._pace
        with store.cursor_lock:
            is_limited = not store.runtime.signals[STOPS] & 1
            count = size * kind.plan.groups
            added = int(store.next.sum())
            if rate_limiter and is_limited and not rate_limiter.would_admit_draw(added, count):
                return False
            return bool(self.masses(kind).all())

    def _retry(self, kind: BatchMaker, size: int, timeout: float | None) -> RawBatch:
        engine = self._engine
        waits = timeout is not None or self._pace is not None
        outcomes: list[RawBatch] = []

        def attempt(is_stopped: bool) -> int:
            mode = self._mode & ~(LIMITED * is_stopped)
            outcomes[:] = [kind.make(size, mode, self._sample, self._mend)]
            was_overrun = self._scope and outcomes[0][0] == REFUSED
            return BUSY if was_overrun else outcomes[0][0]

        can_wait = waits and bool(engine.store.is_shared or timeout == 0)
        waits_for = (EMPTY, HELD_BACK) if can_wait else (HELD_BACK,)
        status, is_stopped = engine.retry(attempt, timeout, waits_for)
        if status == DONE:
            return outcomes[0]
        if status == REFUSED:
            raise self._refusal(kind, size)
        if status == EMPTY and (is_stopped or not can_wait):
            raise self._shortage(kind)
        held = ", or the limiter held it back" if self._pace else ""
        reason = (
            engine.describe_obstacle() if status == BUSY else f"there was too little data{held}"
        )
        raise WaitTimeoutError(f"no batch in {timeout} s: {reason}")

    def _refusal(self, kind: BatchMaker, size: int) -> InvalidValueError:
        engine = self._engine
        if self._pace and size:
            self._pace.require_slack(anchors=size * kind.plan.groups)
        with engine.store.lock:
            self._selector.check_priorities(engine.store.state["largest_priority"])
        has_float64 = widest_float(engine.store.device) is torch.float64
        return InvalidValueError(
            "every (priority + eps) ** alpha is too near 0 to draw by"
            + ("" if has_float64 else ", or one is too large for this device's float32")
            + ": lower alpha, or raise eps"
        )

    def _no_anchor(self, kind: BatchMaker, env: int, position: int) -> OutOfRangeError:
        """Under the lock: why a stored row is not a valid anchor, and which one near it is."""
        store = self._engine.store
        rule = kind.plan.rule
        reason = self.needs(kind)
        if rule.must_be_step:
            episode = store.index.extent(
                np.array([env], np.int64), np.array([position], np.int64), True
            )
            if episode.has_final_row[0] and position == episode.stop[0] - 1:
                reason = (
                    "it is its episode's final row, which holds only an observation. Only a "
                    "'cross' window of more than one row can begin there"
                )
        if rule.bars_cut and (cut := self._cut_row_in_window(kind, env, position)) is not None:
            name = type(self.pipeline.needs_ending).__name__
            where = "its episode" if cut == position else f"the episode at position {cut}"
            reason = f"{name} needs an episode's end, and {where} is cut. {WHAT_CUTS}"
        nearby = position + np.arange(-_NEARBY, _NEARBY, dtype=np.int64)
        valid = nearby[ValidAnchors(self._engine, rule).holds(np.full_like(nearby, env), nearby)]
        if len(valid):
            reason += (
                f". The nearest valid anchor is position {valid[abs(valid - position).argmin()]}"
            )
        return OutOfRangeError(f"position {position} of env {env} is not a valid anchor: {reason}")

    def _cut_row_in_window(self, kind: BatchMaker, env: int, anchor: int) -> int | None:
        """Under the lock: the position nearest to the anchor that is in a cut episode, if any."""
        store = self._engine.store
        rule = kind.plan.rule
        low = max(anchor - rule.behind, store.oldest[env])
        high = min(anchor + rule.ahead + 1, store.next[env])
        positions = np.arange(low, high, dtype=np.int64)
        cut = positions[store.index.extent(np.full_like(positions, env), positions).is_cut]
        return int(cut[abs(cut - anchor).argmin()]) if len(cut) else None

    def _shortage(self, kind: BatchMaker) -> NotEnoughDataError:
        store = self._engine.store
        plan = kind.plan
        group = int(self.masses(kind).argmin())
        size = store.envs // plan.groups
        envs = slice(group * size, (group + 1) * size)
        where = f" in envs {envs.start} to {envs.stop - 1}" if kind.groups else ""
        with store.lock:
            draws = self._own or OwnDraws(self._engine, self._selector)
            has_anchors = draws.groups(plan)[group].count > 0
        if has_anchors:
            is_built_in = self._selector.choice()
            verdict = "a priority of 0" if is_built_in else "a weight of 0 for the selector"
            return NotEnoughDataError(f"every valid anchor{where} has {verdict}")
        drops = ", in no dropped episode" if store.runtime.signals[HAS_DROPS] else ""
        drops += ", in the reader's episodes" if self._scope else ""
        cuts = cut_episodes_in(store, envs) if plan.rule.bars_cut else ""
        return NotEnoughDataError(
            f"no valid anchor{where} among {store.sizes(envs).sum()} stored rows: "
            f"{self.needs(kind)}{drops}{cuts}"
        )

    def needs(self, kind: BatchMaker) -> str:
        """What makes an anchor valid, in words."""
        window = f"a {kind.plan.window.boundary!r} window of {sum(kind.time)} rows"
        needs = f"a sample needs {window if kind.time else 'a step'}"
        reaches = {"behind": self.pipeline.before, "ahead": self.pipeline.after}
        for (side, reach), edge in zip(reaches.items(), ["start", "close"], strict=True):
            if reach:
                rows = "" if reach == UNBOUNDED else f"{reach} rows {side} or "
                needs += f", and {rows}its episode's {edge}"
        return needs


def _draws_for(engine: Engine, selector: Selector, scope: Scope | None) -> OwnDraws | None:
    """None if the engine can draw. Its sum trees cover all episodes, with the buffer's weights."""
    weighting = selector.weighting()
    has_other_weights = weighting and not (
        engine.weighting and weighting.alpha.owner is engine.weighting.alpha.owner
    )
    if scope or has_other_weights:
        return ScopedDraws(engine, selector, scope)
    return None if selector.choice() else OwnDraws(engine, selector)
