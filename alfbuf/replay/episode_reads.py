"""Listing a replay buffer's episodes, and reading whole ones.

`ReplayBuffer`'s methods of the same names describe the arguments. The buffer must have episodes.
"""

from collections.abc import Callable

import numpy as np
import torch

from alfbuf.buffers.outputs import as_output
from alfbuf.engine import randomness
from alfbuf.engine.anchors import ValidAnchors
from alfbuf.engine.batch_maker import BatchMaker, RawBatch, reshaped
from alfbuf.engine.interface import ENV, IS_LEARNED, POSITION, PROBABILITY, ROW_FLAGS
from alfbuf.engine.plan import UNBOUNDED, AnchorRule
from alfbuf.errors import InvalidValueError, NotEnoughDataError, OutOfRangeError
from alfbuf.replay.batch_calls import Batch
from alfbuf.replay.internals import ReplayInternals
from alfbuf.replay.listing import (
    HOW_TO_SELECT,
    EpisodeList,
    StoredEpisodes,
    are_interrupted,
    as_episode_rows,
    find_stored_rows,
    note_on_cut_episodes,
    require_listed_here,
    returns_of,
    stored_episodes,
)
from alfbuf.replay.pipeline import Pipeline
from alfbuf.store.index import EpisodeBounds
from alfbuf.store.inputs import as_count, as_distinct_env_ids
from alfbuf.store.selection import Fields
from alfbuf.store.store import Store
from alfbuf.store.tensors import refuse_backward_pass, refuse_capture
from alfbuf.system.memory import Array
from alfbuf.typing import Integers


def list_episodes(
    internals: ReplayInternals,
    env_ids: Integers | None,
    read: Callable[[list[int], Array, Array], list[torch.Tensor]],
) -> EpisodeList:
    """Lists the episodes of some envs. ``read(leaves, env_ids, positions)`` gives stored rows."""
    store = internals.store
    assert internals.parts.episodes
    ids = as_distinct_env_ids(env_ids, store.envs)

    def read_leaf(leaf: int, env_ids: Array, positions: Array) -> torch.Tensor:
        (rows,) = read([leaf], env_ids, positions)
        return rows

    with store.lock_when_no_write_is_open():
        found = stored_episodes(store, ids)
        is_cut = found.bounds.is_cut | are_interrupted(store, found)
        returns = returns_of(store.record, internals.parts.episodes.reward, found, read_leaf)

    device = internals.sampler.output
    listed = EpisodeList(
        env_ids=as_output(found.env_ids, device),
        begins=as_output(found.firsts, device),
        lengths=as_output(found.lengths, device),
        returns=as_output(returns, device),
        terminated=as_output(found.bounds.is_terminated, device),
        is_whole=as_output(found.is_whole, device),
        is_closed=as_output(found.bounds.is_closed, device),
    )
    listed.is_cut = as_output(is_cut, device)
    return listed


def get_episode(
    internals: ReplayInternals,
    env_id: int | EpisodeList,
    position: int | None,
    fields: Fields,
    transformed: bool,
) -> Batch:
    """Reads the stored rows of one episode."""
    store = internals.store
    if position is not None and not isinstance(env_id, EpisodeList):
        env_id = as_count("env_id", env_id, 0)
        position = as_count("position", position, 0)
    ids, positions = as_episode_rows("get_episode", env_id, position)
    if len(ids) != 1:
        raise InvalidValueError(
            f"get_episode takes one episode, and the list has {len(ids):,}. {HOW_TO_SELECT}"
        )
    pipeline = internals.pipeline
    if not transformed:
        pipeline = Pipeline(store.record, internals.parts.episodes, ())

    with store.lock_when_no_write_is_open():
        require_listed_here(store, env_id)
        rows, is_stored = find_stored_rows(store, ids, positions)
        if not is_stored.all():
            raise OutOfRangeError(f"the episode at position {positions[0]} of env {ids[0]} is gone")
        store.refuse_dropped(ids, rows)
        found = StoredEpisodes.holding(store, ids, rows)
        maker, raw_batch = _read_episodes(internals, pipeline, found, fields, probabilities=1.0)
    return internals.sampler.hand_over(maker, reshaped(raw_batch, ()), pipeline)


def get_episodes(
    internals: ReplayInternals, batch_size: int, groups: int | None, fields: Fields
) -> Batch:
    """Draws whole episodes uniformly, and reads them."""
    refuse_backward_pass("get_episodes")
    store = internals.store
    size = as_count("batch_size", batch_size)
    # A batch of single steps checks `groups` and `fields`, and is the least that has to fit.
    single_steps = internals.sampler.batch_maker(None, "cross", 0, groups, fields, is_drawn=False)
    single_steps.require_memory(size)
    group_count = single_steps.plan.groups
    # This admits the first step of each episode that is closed, not cut, and stored from its start.
    rule = AnchorRule(
        reach_behind=UNBOUNDED,
        reach_ahead=UNBOUNDED,
        must_be_step=store.index.final_rows,
        must_be_first=True,
        bars_cut=True,
    )

    with store.lock_when_no_write_is_open():
        first_steps = ValidAnchors(internals.engine, rule)
        counts = first_steps.counts().reshape(group_count, -1).sum(1, keepdims=True)
        if not counts.all():
            raise _no_whole_episode(store, int(counts.argmin()), group_count, groups is not None)
        # The first steps are numbered through all envs, so each group has a range of numbers.
        first_numbers = counts.cumsum(0) - counts
        rng = randomness.numpy_generator(randomness.next_key(internals.engine))
        numbers = first_numbers + rng.integers(counts, size=(group_count, size))
        found = StoredEpisodes.holding(store, *first_steps.at(numbers.ravel()))
        probabilities = 1 / counts.repeat(size)
        maker, raw_batch = _read_episodes(
            internals, internals.pipeline, found, fields, probabilities
        )
    shape = (size,) if groups is None else numbers.shape
    return internals.sampler.hand_over(maker, reshaped(raw_batch, shape))


def bounds_of(store: Store, env_ids: Array, positions: Array) -> EpisodeBounds:
    """Finds the episodes of some rows. Raises an `OutOfRangeError` if one is not stored."""
    with store.lock:
        store.find_stored(env_ids, positions, may_be_gone=False)
        return store.index.episode_bounds(env_ids, positions)


def _no_whole_episode(
    store: Store, group: int, group_count: int, names_group: bool
) -> NotEnoughDataError:
    where = f" in group {group}" if names_group else ""
    envs = slice(group * store.envs // group_count, (group + 1) * store.envs // group_count)
    return NotEnoughDataError(
        f"no episode{where} is both closed and stored whole{note_on_cut_episodes(store, envs)}"
    )


def _read_episodes(
    internals: ReplayInternals,
    pipeline: Pipeline,
    found: StoredEpisodes,
    fields: Fields,
    probabilities: Array | float,
) -> tuple[BatchMaker, RawBatch]:
    """Reads each episode as one padded window, from its first stored row on. Hold the lock.

    That row need not be a valid anchor. Instead, the mask is false on each row that is none.
    """
    refuse_capture()
    internals.settings.refresh()
    store = internals.store
    longest = int((found.bounds.stop - found.firsts).max())
    plan = pipeline.plan(store.envs, store.schema.longest, longest, "pad", fields=fields)
    plan_for_any_row = plan._replace(rule=AnchorRule())
    maker = internals.sampler.batch_maker_for_plan(
        plan_for_any_row, is_grouped=False, has_time_axis=True
    )
    raw_batch = maker.at(found.env_ids, found.firsts)
    _, _, anchor_infos, row_infos = raw_batch
    anchor_infos.view(np.float64)[:, PROBABILITY] = probabilities

    rule_of_one_step = pipeline.plan(store.envs, store.schema.longest).rule
    first_valid, valid_stop = ValidAnchors(internals.engine, rule_of_one_step).intervals()
    env_ids = row_infos[..., ENV]
    positions = row_infos[..., POSITION]
    is_invalid = (positions < first_valid[env_ids]) | (positions >= valid_stop[env_ids])
    if rule_of_one_step.bars_cut:
        is_invalid |= found.bounds.is_cut[:, None]
    row_infos[is_invalid, ROW_FLAGS] &= ~IS_LEARNED
    return maker, raw_batch
