"""The errors that tell a user why a row is not a valid anchor, or why none can be drawn.

Each public function returns its error, for `Sampler` to raise.
"""

import numpy as np

from alfbuf.engine.anchors import ValidAnchors
from alfbuf.engine.batch_maker import BatchMaker
from alfbuf.engine.plan import UNBOUNDED
from alfbuf.errors import NotEnoughDataError, OutOfRangeError
from alfbuf.replay.listing import WHAT_CUTS, note_on_cut_episodes
from alfbuf.replay.pipeline import Pipeline
from alfbuf.replay.selectors.selector import Selector
from alfbuf.store.runtime import HAS_DROPS
from alfbuf.store.store import Store
from alfbuf.system.memory import Array

_SEARCHED_ROWS = 4096  # how far to either side of a row an error looks for a valid anchor


def invalid_anchor(
    maker: BatchMaker, pipeline: Pipeline, env: int, position: int
) -> OutOfRangeError:
    """Says why a stored row is not a valid anchor, and names the nearest one that is.

    The caller must hold the store's lock.
    """
    reason = _why_invalid(maker, pipeline, env, position)
    nearby = position + np.arange(-_SEARCHED_ROWS, _SEARCHED_ROWS, dtype=np.int64)
    is_valid = ValidAnchors(maker.engine, maker.plan.rule).holds(np.full_like(nearby, env), nearby)
    if is_valid.any():
        reason += f". The nearest valid anchor is position {_nearest(nearby[is_valid], position)}"
    return OutOfRangeError(f"position {position} of env {env} is not a valid anchor: {reason}")


def no_valid_anchor(
    maker: BatchMaker, pipeline: Pipeline, envs: range, has_scope: bool
) -> NotEnoughDataError:
    """Says that the group `envs` has no valid anchor, and what a row needs in order to be one."""
    store = maker.engine.store
    env_slice = slice(envs.start, envs.stop)
    reason = _what_a_sample_needs(maker, pipeline)
    if store.runtime.signals[HAS_DROPS]:
        reason += ", in no dropped episode"
    if has_scope:
        reason += ", in the reader's episodes"
    if maker.plan.rule.bars_cut:
        reason += note_on_cut_episodes(store, env_slice)
    rows = store.sizes(env_slice).sum()
    return NotEnoughDataError(
        f"no valid anchor{_in_group(maker, envs)} among {rows} stored rows: {reason}"
    )


def all_weights_are_zero(maker: BatchMaker, selector: Selector, envs: range) -> NotEnoughDataError:
    """Says that the group `envs` has valid anchors, but that the selector can draw none of them."""
    weight = "a priority of 0" if selector.draw_rule() else "a weight of 0 for the selector"
    return NotEnoughDataError(f"every valid anchor{_in_group(maker, envs)} has {weight}")


def _why_invalid(maker: BatchMaker, pipeline: Pipeline, env: int, position: int) -> str:
    store = maker.engine.store
    rule = maker.plan.rule
    cut_position = _nearest_cut_row(maker, env, position) if rule.bars_cut else None
    if cut_position is not None:
        name = type(pipeline.transform_barring_cuts).__name__
        episode = "its episode"
        if cut_position != position:
            episode = f"the episode at position {cut_position}"
        return f"{name} needs an episode's end, and {episode} is cut. {WHAT_CUTS}"
    if rule.must_be_step and _is_final_row(store, env, position):
        return (
            "it is its episode's final row, which holds only an observation. Only a "
            "'cross' window of more than one row can begin there"
        )
    return _what_a_sample_needs(maker, pipeline)


def _is_final_row(store: Store, env: int, position: int) -> bool:
    env_ids = np.array([env], np.int64)
    positions = np.array([position], np.int64)
    episode = store.index.episode_bounds(env_ids, positions, final_rows=True)
    return bool(episode.has_final_row[0] and position == episode.stop[0] - 1)


def _nearest_cut_row(maker: BatchMaker, env: int, anchor: int) -> int | None:
    """Returns the window's position that is nearest to its anchor and in a cut episode, if any."""
    store = maker.engine.store
    rule = maker.plan.rule
    first = max(anchor - rule.window_behind, store.oldest[env])
    stop = min(anchor + rule.window_ahead + 1, store.next[env])
    positions = np.arange(first, stop, dtype=np.int64)
    is_cut = store.index.episode_bounds(np.full_like(positions, env), positions).is_cut
    return _nearest(positions[is_cut], anchor) if is_cut.any() else None


def _what_a_sample_needs(maker: BatchMaker, pipeline: Pipeline) -> str:
    """Puts the rule for a valid anchor in words."""
    if maker.time:
        (rows,) = maker.time
        needs = [f"a {maker.plan.window.boundary!r} window of {rows} rows"]
    else:
        needs = ["a step"]
    if pipeline.reach_behind:
        needs.append(_reach_in_words(pipeline.reach_behind, "behind", "its episode's start"))
    if pipeline.reach_ahead:
        needs.append(_reach_in_words(pipeline.reach_ahead, "ahead", "its episode's close"))
    return "a sample needs " + ", and ".join(needs)


def _reach_in_words(rows: int, side: str, edge: str) -> str:
    return edge if rows == UNBOUNDED else f"{rows} rows {side} or {edge}"


def _in_group(maker: BatchMaker, envs: range) -> str:
    return f" in envs {envs.start} to {envs.stop - 1}" if maker.groups else ""


def _nearest(positions: Array, target: int) -> int:
    return int(positions[abs(positions - target).argmin()])
