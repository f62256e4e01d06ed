"""Dropping, ending and continuing a replay buffer's episodes.

`ReplayBuffer`'s methods of the same names describe the arguments.
"""

from collections.abc import Sequence

import numpy as np

from alfbuf.errors import DTypeError
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.internals import ReplayInternals
from alfbuf.replay.listing import (
    EpisodeList,
    as_episode_rows,
    find_stored_rows,
    require_listed_here,
)
from alfbuf.replay.transforms.normalize import Normalize
from alfbuf.store.index import CLOSED, PHASE, RESTART
from alfbuf.store.inputs import as_distinct_env_ids
from alfbuf.store.store import Store
from alfbuf.system.memory import Array
from alfbuf.typing import Integers


def drop_episodes(
    internals: ReplayInternals, env_ids: EpisodeList | Integers, positions: Integers | None
) -> None:
    store = internals.store
    store.runtime.refuse_change_to_inherited_copy()
    ids, positions = as_episode_rows("drop_episodes", env_ids, positions)
    with store.lock_when_no_write_is_open():
        require_listed_here(store, env_ids)
        rows, is_stored = find_stored_rows(store, ids, positions)
        if is_stored.any():
            store.drop_episodes(ids[is_stored], rows[is_stored])
        store.drop_emptied_episodes(ids, positions)
        if is_stored.any():
            reset_statistics(internals, store.record.paths)


def end_episodes(internals: ReplayInternals, env_ids: Integers | None, cut: bool | None) -> None:
    store = internals.store
    episodes = internals.parts.episodes
    ids = as_distinct_env_ids(env_ids, store.envs)
    if not isinstance(cut, bool | np.bool_ | None):
        raise DTypeError(f"cut must be True, False or None, got {cut!r:.80}")
    store.runtime.require_writable()
    with store.cursor_lock:
        if episodes is not None:
            _mark_cut(store, episodes, ids, cut)
        store.set_cursor(PHASE, ids, CLOSED)
        store.runtime.writers.release(ids)
        store.publish()


def continue_episodes(internals: ReplayInternals, env_ids: Integers | None) -> None:
    store = internals.store
    ids = as_distinct_env_ids(env_ids, store.envs)
    with store.lock:
        if internals.parts.episodes is not None:
            store.index.unmark_cut(ids)
        store.runtime.writers.release(ids)
        store.set_cursor(PHASE, ids, store.cursors[PHASE, ids] & ~RESTART)


def reset_statistics(internals: ReplayInternals, changed_paths: Sequence[str]) -> None:
    """Has `Normalize` count the stored steps again, if any of the fields that it scales changed.

    It does so only in a growing buffer. That is a dataset, whose statistics should follow its
    corrections. A ring's statistics also count steps that are gone, so it keeps them.
    """
    store = internals.store
    episodes = internals.parts.episodes
    if episodes is None or not store.schema.grows:
        return
    for transform in internals.parts.transforms:
        if isinstance(transform, Normalize):
            moments = transform.moments(store.record, episodes)
            if moments.is_running and moments.places.keys() & changed_paths:
                with store.lock:
                    moments.reset(store.state)


def _mark_cut(store: Store, episodes: Episodes, env_ids: Array, cut: bool | None) -> None:
    """Marks those open episodes of some envs that `end_episodes` cuts. Hold the cursor lock."""
    phases = store.cursors[PHASE, env_ids]
    is_interrupted = phases & RESTART != 0
    if cut is None:
        is_interrupted |= store.runtime.writers.were_written_by_others(env_ids)
        # In a layout with no flag for truncation, the call stands for that flag.
        cut = episodes.truncated is not None
    cut_ids = env_ids[(phases != CLOSED) & (is_interrupted | cut)]
    if cut_ids.size:
        with store.lock:
            store.index.mark_cut(cut_ids)
