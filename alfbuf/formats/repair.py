"""Mending a folder whose rows are damaged, so that it keeps every episode that is whole.

An env's rows lie at unbroken positions. So a broken row between whole ones keeps its position: it
becomes a row of zeros, and its episode is dropped.
"""

import itertools
import logging

import numpy as np

from alfbuf.formats import durability, recovery
from alfbuf.formats.durability import FLUSHED, episodes_of, own_array
from alfbuf.formats.recovery import Run
from alfbuf.store import metadata_slots
from alfbuf.store.index import DROPPED, EPISODE_MASK, NEXT
from alfbuf.store.schema import METADATA_KEY
from alfbuf.store.store import Store

_logger = logging.getLogger("alfbuf")


def is_whole(store: Store) -> bool:
    """Whether every row that the cursors count is whole, and none that was flushed is missing."""
    if (store.next < own_array(store, FLUSHED)).any():
        return False
    for env in range(store.envs):
        stored = Run(int(store.oldest[env]), int(store.next[env]))
        if stored.length and recovery.stored_runs(store, env, stored.stop) != [stored]:
            return False
    return has_whole_metadata(store)


def has_whole_metadata(store: Store) -> bool:
    """A folder of an older version has no array for it."""
    return METADATA_KEY not in store.arrays or metadata_slots.is_whole(store.arrays[METADATA_KEY])


def mend(store: Store, keep_values: bool) -> None:
    """Under the lock, on a copy of the blocks: a kill in here would break more rows.

    Args:
        keep_values: take flushed rows as they are, whatever their checksums say.
    """
    if not has_whole_metadata(store):
        _logger.warning("the folder's metadata is damaged, and was given up")
        store.arrays[METADATA_KEY][...] = 0
    flushed = own_array(store, FLUSHED).copy()
    store.next[:] = np.maximum(store.next, flushed)
    store.oldest[:] = store.oldest.clip(store.next - store.max_length, store.next)
    if keep_values:
        cursors = store.cursors.copy()
        cursors[NEXT] = flushed
        durability.write_checksums(store, cursors)
    kept = [_mend_env(store, env, int(flushed[env])) for env in range(store.envs)]
    recovery.recover(store, kept)
    durability.write_checksums(store, store.cursors)
    durability.sync(store)


def _mend_env(store: Store, env: int, flushed: int) -> Run:
    """Joins as many runs of whole rows as can be joined, and gives the run that they make."""
    end = int(store.next[env])
    chains: list[list[Run]] = []
    for run in recovery.stored_runs(store, env, end):
        if chains and _can_join(store, env, chains[-1], run):
            chains[-1].append(run)
        else:
            chains.append([run])
    if not chains:
        return Run(end, end)
    chain = max(chains, key=lambda chain: sum(run.length for run in chain))
    for before, after in itertools.pairwise(chain):
        _join_episodes(store, env, before, after)
        _blank_rows(store, env, Run(before.stop, after.first))
    last = chain[-1]
    if store.schema.endings and last.stop < flushed and not _ends_episode(store, env, last):
        _drop(store, env, int(episodes_of(store, store.cursors, env, last.stop - 1).number))
    return Run(chain[0].first, last.stop)


def _can_join(store: Store, env: int, chain: list[Run], after: Run) -> bool:
    """Whether rows that are dropped could lie between the end of `chain` and `after`."""
    before = chain[-1]
    if not store.schema.endings or after.first == before.stop:
        return False
    if ring := store.bytes:
        found = [ring.find_starts(env, *run) for run in (chain[0], before, after)]
        lowest = min((int(starts[0]) for starts, end in found if end), default=0)
        if max(end for _, end in found) - lowest > ring.room:
            return False
    earlier = episodes_of(store, store.cursors, env, before.stop - 1)
    later = episodes_of(store, store.cursors, env, after.first)
    if later.number == earlier.number:
        return bool(later.start == earlier.start)
    between = later.number - earlier.number - 1
    return bool(0 <= between <= later.start - before.stop)


def _join_episodes(store: Store, env: int, before: Run, after: Run) -> None:
    """Gives each broken row between two runs an episode, and drops those episodes."""
    index = store.index
    earlier = int(episodes_of(store, store.cursors, env, before.stop - 1).number)
    later = episodes_of(store, store.cursors, env, after.first)
    # Only the later episode's start is known to be right. Those between get the rows before it.
    numbers = np.arange(earlier + 1, int(later.number) + 1, dtype=np.int64)
    starts = later.start - (later.number - numbers)
    if len(numbers) > 1 and _ends_episode(store, env, before):
        starts[0] = before.stop
    elif len(numbers) != 1:
        _drop(store, env, earlier)
    index.starts[env, numbers[:-1] % store.max_length] = starts[:-1]
    broken = np.arange(before.stop, after.first, dtype=np.int64)
    episodes = earlier + np.searchsorted(starts, broken, "right")
    index.tags[env, broken % store.max_length] = (episodes & EPISODE_MASK) << 1
    for number in np.unique(episodes).tolist():
        _drop(store, env, number)


def _ends_episode(store: Store, env: int, run: Run) -> bool:
    """Whether the last row of `run` is the last of its episode, by its flags or by the index."""
    number = episodes_of(store, store.cursors, env, run.stop - 1).number
    next_start = store.index.start_of(np.array(env, np.int64), number + 1)
    return bool(next_start == run.stop) or recovery.has_ended(store, env, run)


def _drop(store: Store, env: int, episode: int) -> None:
    store.index.starts[env, episode % store.max_length] |= DROPPED


def _blank_rows(store: Store, env: int, broken: Run) -> None:
    for column in store.columns:
        column[env, np.arange(*broken, dtype=np.int64) % store.max_length] = 0
