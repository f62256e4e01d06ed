"""Every new row once, before any is replayed."""

import dataclasses
from typing import Any, ClassVar

import numpy as np

from alfbuf.engine import anchors
from alfbuf.engine import interface as words
from alfbuf.engine.interface import Engine, Program, set_importance_weights
from alfbuf.engine.plan import Plan
from alfbuf.replay.selectors.selector import Selector
from alfbuf.replay.selectors.uniform import Uniform
from alfbuf.replay.selectors.wrapper import Wrapper, as_base
from alfbuf.store.index import positions_between
from alfbuf.store.record import Record
from alfbuf.store.schema import Entry, integers
from alfbuf.store.store import Store
from alfbuf.system.memory import Array

_UNDRAWN = "first_undrawn"


@dataclasses.dataclass
class Online(Wrapper):
    """Rows that it has not given yet come first, oldest first, in windows that do not overlap.

    Those have a probability and an importance weight of 1. The rest of the batch comes from `base`,
    by default `Uniform`. How far each env has been given is shared and saved with the buffer.
    """

    base: Selector = dataclasses.field(default_factory=Uniform)

    can_be_base = False
    _CHECKS: ClassVar = {"base": as_base}
    ADJUSTABLE = ("beta",)

    def entries_for(self, record: Record, episodes: Any, envs: int) -> dict[str, Entry]:
        return {_UNDRAWN: Entry(integers(envs))}


def sample_online(
    engine: Engine, program: Program, picks: Array, spans: Array, outputs: Any, mode: int
) -> int:
    """As `Engine.sample`. It holds the lock throughout, so that no new row is lost to a writer."""
    store, plan = engine.store, program.plan
    groups = picks.reshape(plan.groups, -1, words.PICK_WORDS)

    def locked() -> int:
        new = [_new_windows(store, plan, at, groups.shape[1]) for at in range(plan.groups)]
        groups[..., words.ENV], groups[..., words.POSITION] = 0, -1  # which the base draws anew
        for own, (env_ids, positions, _) in zip(groups, new, strict=True):
            own[: len(env_ids), [words.ENV, words.POSITION]] = np.column_stack([env_ids, positions])
        if status := engine.read(program, picks, spans, outputs, mode | words.REDRAW):
            return status
        for own, (env_ids, _, stops) in zip(groups, new, strict=True):
            own.view(np.float64)[: len(env_ids), [words.CHANCE, words.WEIGHT]] = 1
            if plan.choice.beta and len(env_ids) < len(own):
                set_importance_weights(own[len(env_ids) :], plan.choice.beta.value)
            np.maximum.at(store.state[_UNDRAWN], env_ids, stops)
        return words.DONE

    return store.lock.call(locked, words.PATIENCE, words.BUSY)


def _new_windows(store: Store, plan: Plan, group: int, size: int) -> Array:
    """The env ids, anchors and ends of a group's oldest `size` windows that were not given yet."""
    low, high = anchors.interval(store, plan.rule)
    low, envs = np.maximum(low, store.state[_UNDRAWN]), store.envs // plan.groups
    is_waiting = (low < high) & (np.arange(store.envs, dtype=np.int64) // envs == group)
    found, length = [np.empty((3, 0), np.int64)], plan.window.length
    while is_waiting.any():
        # Each turn looks at the rows whose age lies in one stretch, beginning with the oldest.
        youngest = (store.next - low)[is_waiting].max() - size * length
        stop = np.where(is_waiting, np.clip(store.next - youngest, low, high), low)
        env_ids, positions = positions_between(low, stop)
        is_valid = anchors.passes_test(store, plan.rule, env_ids, positions)
        found.append(_apart(store, plan, env_ids[is_valid], positions[is_valid]))
        low = stop
        np.maximum.at(low, found[-1][0], found[-1][2])
        is_waiting &= (low < high) & (sum(each.shape[1] for each in found) < size)
    windows = np.concatenate(found, 1)
    return windows[:, np.argsort(windows[1] - store.next[windows[0]], kind="stable")[:size]]


def _apart(store: Store, plan: Plan, env_ids: Array, positions: Array) -> Array:
    """Of valid anchors in order, those that begin where the window before them has ended."""
    stops = positions + plan.window.length
    if plan.window.boundary == "pad":
        stops = np.minimum(stops, store.index.extent(env_ids, positions).stop)
    kept, reached = [], (-1, 0)
    for env, position, stop in np.column_stack([env_ids, positions, stops]).tolist():
        if (env, position) >= reached:
            kept.append((env, position, stop))
            reached = env, stop
    return np.array(kept, np.int64).reshape(-1, 3).T
