"""From anchors to the rows of a batch, their episodes and their goals. spans.h says the same."""

import numpy as np

from alfbuf.engine import interface as words
from alfbuf.engine import randomness
from alfbuf.engine.plan import ANY_STEP, BY_USER, FINAL, Relabelling, Window
from alfbuf.store.store import Store
from alfbuf.system.memory import Array


def spans_of_all_rows(store: Store) -> tuple[Array, Array, Array, Array]:
    """Each env's rows as one padded window: its picks, spans, positions and which are real."""
    env_ids = np.arange(store.envs, dtype=np.int64)
    offsets = np.arange(store.sizes().max(), dtype=np.int64)
    is_real = offsets < store.sizes()[:, None]
    positions = store.oldest[:, None] + offsets * is_real
    is_real &= ~store.are_dropped(env_ids[:, None], positions)
    picks = np.zeros((store.envs, words.PICK_WORDS), np.int64)
    picks[:, words.ENV], picks[:, words.POSITION] = env_ids, store.oldest
    picks.view(np.float64)[:, [words.CHANCE, words.WEIGHT]] = 1
    spans = np.empty((*positions.shape, words.SPAN_WORDS), np.int64)
    describe_rows(store, env_ids[:, None], positions, is_real, is_real, spans)
    return picks, spans, positions, is_real


def describe_rows(
    store: Store,
    env_ids: Array,
    positions: Array,
    is_real: Array,
    may_learn: Array,
    spans: Array,
    final_rows: bool = False,
) -> None:
    """Fills `spans` for stored rows. Without episodes, each row stands alone."""
    spans[...] = 0
    spans[..., words.ENV], spans[..., words.POSITION] = env_ids, positions
    spans[..., words.EDITS], spans[..., words.STEPS_LEFT] = store.live.edits[env_ids], 1
    marks = {}
    if store.schema.endings:
        episode = store.index.extent(env_ids, positions, final_rows)
        spans[..., words.TO_FIRST] = np.maximum(episode.begin, store.oldest[env_ids]) - positions
        spans[..., words.TO_LAST] = episode.stop - 1 - positions
        spans[..., words.STEPS_LEFT] = episode.stop - episode.has_final_row - positions
        marks[words.IS_FIRST] = is_real & (positions == episode.begin)
        marks[words.IS_LAST] = is_real & episode.is_closed & (positions == episode.stop - 1)
        marks |= {words.ENDS_TERMINATED: episode.is_terminated, words.IS_CLOSED: episode.is_closed}
    marks[words.IS_REAL] = is_real
    marks[words.IS_LEARNED] = is_real & may_learn & (spans[..., words.STEPS_LEFT] > 0)
    spans[..., words.MARKS] = sum(bit * where for bit, where in marks.items())


def choose_goals(rule: Relabelling, seeds: Array, spans: Array, window: Window) -> None:
    """Marks the rows of `spans`, ``[B, width, SPAN_WORDS]``, that get a goal, and says which."""
    seeds, anchors = seeds.astype(np.uint64), spans[:, window.burn_in].T
    first, last, steps = anchors[[words.TO_FIRST, words.TO_LAST, words.STEPS_LEFT]]
    is_closed = anchors[words.MARKS] & words.IS_CLOSED != 0
    lacks_final_row = window.final_rows & is_closed & (steps > last)
    is_chosen = randomness.uniform(seeds, randomness.IS_NEW_GOAL) < rule.fraction.value
    is_chosen &= (steps > 0) & ~lacks_final_row
    draws = randomness.uniform(seeds, randomness.STRATEGY)
    which = np.searchsorted(rule.thresholds[:-1], draws, "right")
    strategy = np.array(rule.strategies)[which]
    earliest = np.select([strategy == FINAL, strategy == ANY_STEP], [steps - 1, first], 0)
    later = randomness.uniform(seeds, randomness.GOAL_STEP) * (steps - earliest)
    goals = np.where(strategy == BY_USER, 0, earliest + later.astype(np.int64))

    from_anchor = spans[..., words.POSITION] - anchors[words.POSITION, :, None]
    in_episode = (first[:, None] <= from_anchor) & (from_anchor <= last[:, None])
    is_relabelled = is_chosen[:, None] & in_episode
    spans[..., words.TO_GOAL] = is_relabelled * (goals[:, None] - from_anchor)
    spans[..., words.MARKS] &= words.IS_RELABELLED - 1
    spans[..., words.MARKS] |= is_relabelled * words.IS_RELABELLED
    spans[..., words.MARKS] |= which[:, None] << words.STRATEGY_SHIFT
