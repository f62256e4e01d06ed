"""Dropping episodes, and finding out which rows are in dropped ones.

To drop an episode is to set the bit `DROPPED` in its entry of the episode starts. Its rows stay
where they are. The signal `HAS_DROPS` lets readers skip the check while nothing is dropped.
"""

from typing import TYPE_CHECKING

import numpy as np

from alfbuf.errors import OutOfRangeError
from alfbuf.store.index import CLOSED, DROPPED, OPENED_AT, PHASE
from alfbuf.store.runtime import HAS_DROPS, LOADS
from alfbuf.system.memory import Array

if TYPE_CHECKING:
    from alfbuf.store.store import Store


def drop_episodes(store: "Store", env_ids: Array, positions: Array) -> None:
    """Drops the episodes that these rows are in. The rows must be stored. Hold the lock."""
    _announce_drops(store, env_ids)
    episodes = store.index.episode_bounds(env_ids, positions)
    store.runtime.log_drops(env_ids, episodes.begin, episodes.stop)
    store.index.starts[env_ids, episodes.number % store.max_length] |= DROPPED
    store.publish()


def drop_emptied_episodes(store: "Store", env_ids: Array, positions: Array) -> None:
    """Drops the open episodes that these positions were in, in envs that now store no row.

    The rows that such an episode gets later are then dropped too. Hold the lock.
    """
    began = store.cursors[OPENED_AT, env_ids]
    is_empty_and_open = (store.sizes(env_ids) == 0) & (store.cursors[PHASE, env_ids] != CLOSED)
    is_named = is_empty_and_open & (began <= positions) & (positions < store.next[env_ids])
    if not is_named.any():
        return
    named_envs = env_ids[is_named]
    _announce_drops(store, named_envs)
    index = store.index
    index.starts[index.newest_entries(named_envs)] = began[is_named] | DROPPED
    store.publish()


def are_dropped(store: "Store", env_ids: Array, positions: Array) -> Array:
    """Returns a mask of the rows that are in dropped episodes. The rows must be stored."""
    if not store.runtime.signals[HAS_DROPS]:
        return np.zeros(np.broadcast_shapes(env_ids.shape, positions.shape), bool)
    with store.lock:  # The caller may hold only `cursor_lock`.
        return store.index.episode_bounds(env_ids, positions).is_dropped


def refuse_dropped(store: "Store", env_ids: Array, positions: Array) -> None:
    """Raises an `OutOfRangeError` if any of these stored rows is in a dropped episode."""
    is_dropped = are_dropped(store, env_ids, positions)
    if is_dropped.any():
        env_ids, positions = np.broadcast_arrays(env_ids, positions)
        env = env_ids[is_dropped][0]
        position = positions[is_dropped][0]
        raise OutOfRangeError(f"position {position} of env {env} is in a dropped episode")


def refresh_has_drops(store: "Store") -> None:
    """Sets the signal `HAS_DROPS` from the episode index, after that was loaded or recovered."""
    has_drops = store.schema.endings and store.index.starts.max() >= DROPPED
    store.runtime.signals[HAS_DROPS] = bool(has_drops)


def _announce_drops(store: "Store", env_ids: Array) -> None:
    """Tells every cache and reader of a drop. This must come before the drop's bit is set."""
    store.lock.notify()
    store.runtime.signals[HAS_DROPS] = True
    if store.device_link:
        store.runtime.signals[LOADS] += 1  # The link then sends the whole index to the device.
    store.runtime.note_edits(env_ids)
