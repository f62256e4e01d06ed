"""One process's way of drawing batches from a replay buffer."""

from typing import Any

import numpy as np
import torch

from alfbuf.engine import interface as words
from alfbuf.engine.batches import Batches, Outcome
from alfbuf.engine.interface import BUSY, COUNTED, DONE, EMPTY, HELD_BACK, LIMITED, REFUSED, Engine
from alfbuf.engine.plan import UNBOUNDED, Choice
from alfbuf.errors import InvalidValueError, NotEnoughDataError, WaitTimeoutError
from alfbuf.replay.batch_info import BatchInfo, info_of
from alfbuf.replay.pipeline import Pipeline
from alfbuf.replay.selectors.own import OwnDraws
from alfbuf.replay.selectors.selector import Selector
from alfbuf.store.live import STOPS
from alfbuf.store.tensors import is_host, refuse_capture
from alfbuf.system.memory import Array

_KEPT_KINDS = 256
_NO_PICKS = np.empty((0, words.PICK_WORDS), np.int64)


class Sampler:
    """Joins an engine, the transforms and a selector. It keeps nothing that cannot be rebuilt."""

    def __init__(
        self, engine: Engine, pipeline: Pipeline, selector: Selector, output: torch.device
    ) -> None:
        self._engine, self._pipeline, self._selector = engine, pipeline, selector
        self._own = None if selector.choice() else OwnDraws(engine, selector)
        self._sample = self._own.sample if self._own else engine.sample
        self._mode = LIMITED | COUNTED if engine.pace else 0
        self._pins = output.type == "cuda"
        self._uses_gpu = self._pins or not engine.store.on_host
        self.info_device = None if is_host(output) else output
        self._kinds: dict[Any, Batches] = {}

    def kind(self, length: Any, boundary: Any, burn_in: Any, groups: Any) -> Batches:
        """The kind of batch that `get_batch` makes with these arguments."""
        # With their types, since 1.0 and True are equal to 1.
        key = length, boundary, burn_in, groups, type(length), type(burn_in), type(groups)
        try:
            return self._kinds[key]
        except (KeyError, TypeError):
            pass
        store, choice = self._engine.store, self._selector.choice() or Choice()
        plan = self._pipeline.plan(store.envs, store.max_length, length, boundary, burn_in, groups)
        kind = Batches(
            self._engine,
            plan._replace(choice=choice),
            is_grouped=groups is not None,
            is_timed=length is not None,
            pinned=self._pins,
        )
        if {int, type(None)}.issuperset(key[4:]) and len(self._kinds) < _KEPT_KINDS:
            self._kinds[key] = kind
        return kind

    def sample(
        self, kind: Batches, size: int, timeout: float | None, waits: bool
    ) -> tuple[list[torch.Tensor], BatchInfo]:
        if self._uses_gpu:
            refuse_capture()
        status, leaves, picks, spans = kind.make(size, self._mode, self._sample)
        if status:
            _, leaves, picks, spans = self._persist(kind, size, timeout, waits)
        return leaves, info_of(picks, spans, self.info_device)

    def masses(self, kind: Batches) -> Array:
        """For each group, the sum of its anchors' weights."""
        with self._engine.store.lock:
            if self._own:
                return self._own.masses(kind.plan)
            if self._engine.draw(kind.program, _NO_PICKS, 0) == REFUSED:
                raise self._refusal(kind, 0)
            return kind.program.masses.copy()

    def can_sample(self, kind: Batches, size: int) -> bool:
        store, pace = self._engine.store, self._engine.pace
        with store.lock:
            is_limited = not store.live.signals[STOPS] & 1
            count, added = size * kind.plan.groups, int(store.next.sum())
            if pace and is_limited and not pace.would_admit_draw(added, count):
                return False
            return bool(self.masses(kind).all())

    def _persist(self, kind: Batches, size: int, timeout: float | None, waits: bool) -> Outcome:
        engine = self._engine
        outcomes: list[Outcome] = []

        def attempt(is_stopped: bool) -> int:
            outcomes[:] = [kind.make(size, self._mode & ~(LIMITED * is_stopped), self._sample)]
            return outcomes[0][0]

        can_wait = waits and bool(engine.store.home or timeout == 0)
        waits_for = (EMPTY, HELD_BACK) if can_wait else (HELD_BACK,)
        status, is_stopped = engine.persist(attempt, timeout, waits_for)
        if status == DONE:
            return outcomes[0]
        if status == REFUSED:
            raise self._refusal(kind, size)
        if status == EMPTY and (is_stopped or not can_wait):
            raise self._shortage(kind)
        held = ", or the limiter held it back" if engine.pace else ""
        reason = (
            engine.describe_obstacle() if status == BUSY else f"there was too little data{held}"
        )
        raise WaitTimeoutError(f"no batch in {timeout} s: {reason}")

    def _refusal(self, kind: Batches, size: int) -> InvalidValueError:
        engine = self._engine
        if engine.pace and size:
            engine.pace.require_slack(anchors=size * kind.plan.groups)
        self._selector.check_priorities(engine.store.state["largest_priority"])
        return InvalidValueError(
            "every (priority + eps) ** alpha is too near 0 to draw by: lower alpha, or raise eps"
        )

    def _shortage(self, kind: Batches) -> NotEnoughDataError:
        store, plan = self._engine.store, kind.plan
        group, size = int(self.masses(kind).argmin()), store.envs // plan.groups
        envs = slice(group * size, (group + 1) * size)
        where = f" in envs {envs.start} to {envs.stop - 1}" if kind.groups else ""
        counting = self._engine.prepare(plan._replace(choice=Choice()))
        with store.lock:
            self._engine.draw(counting, _NO_PICKS, 0)
        if counting.masses[group]:
            verdict = "a weight of 0 for the selector" if self._own else "a priority of 0"
            return NotEnoughDataError(f"every valid anchor{where} has {verdict}")
        needs = (
            f"a {plan.window.boundary!r} window of {kind.time[0]} rows" if kind.time else "a step"
        )
        reaches = {"behind": self._pipeline.before, "ahead": self._pipeline.after}
        for (side, reach), edge in zip(reaches.items(), ["start", "close"], strict=True):
            if reach:
                rows = "" if reach == UNBOUNDED else f"{reach} rows {side} or "
                needs += f", and {rows}its episode's {edge}"
        return NotEnoughDataError(
            f"no valid anchor{where} among {store.sizes(envs).sum()} stored rows: "
            f"a sample needs {needs}"
        )
