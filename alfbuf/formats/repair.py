"""Repairs a folder whose rows are damaged, so that it keeps every episode that has no broken row.

The rows of an env must lie at consecutive positions. So a broken row between intact ones cannot be
taken out. It becomes a row of zeros instead, and its episode is dropped. recovery.py says what
intact and broken mean.
"""

import itertools
import logging
from pathlib import Path

import numpy as np

from alfbuf.errors import StateError
from alfbuf.formats import blocks, disk, durability, edit_log, mapping, migrations, recovery
from alfbuf.formats.description import Manifest, reading
from alfbuf.formats.folder_store import FLUSHED_KEY, extra_array
from alfbuf.formats.manifest import block_numbers, publish_draft, read_manifest, write_draft
from alfbuf.formats.recovery import Run
from alfbuf.formats.row_checksums import episodes_of, write_checksums
from alfbuf.store import metadata_slots
from alfbuf.store.byte_ring import ByteRing
from alfbuf.store.index import DROPPED, EPISODE_MASK, NEXT
from alfbuf.store.schema import METADATA_KEY, Schema
from alfbuf.store.store import Store
from alfbuf.system import files

_logger = logging.getLogger("alfbuf")


def repair_folder(folder: Path, schema: Schema, keep_values: bool) -> None:
    """Checks every row of a folder, and repairs the folder if any is broken.

    The repair is made on copies of the blocks, so a kill leaves the folder as it was.

    Args:
        schema: has the arrays of the data and of the episodes. Those of other parts are not needed.
        keep_values: whether to accept flushed rows as they are, whatever their checksums say.

    Raises:
        StateError: if any buffer has the folder open for writing.
    """
    with disk.locked(folder), reading(folder):
        manifest = read_manifest(folder)
        if not blocks.is_folder_unused(folder):
            raise StateError(f"{folder} is in use: repair it when every buffer on it is gone")
        if not migrations.has_checksums(manifest["version"]):
            return
        if _is_intact(_map_with_empty_log(folder, manifest, schema)):
            return
        try:
            repaired = _repair_a_copy(folder, manifest, schema, keep_values)
            files.remove(folder / disk.RUNTIME)
            write_draft(folder, repaired)
            publish_draft(folder)
        finally:
            blocks.remove_all_but(folder, block_numbers(read_manifest(folder)))


def has_intact_metadata(store: Store) -> bool:
    """Returns whether the metadata can be read. That holds for an older folder, which has none."""
    return METADATA_KEY not in store.arrays or metadata_slots.is_whole(store.arrays[METADATA_KEY])


def _map_with_empty_log(folder: Path, manifest: Manifest, schema: Schema) -> Store:
    """Maps the folder, and applies and empties its log, whose edits would not fit repaired rows."""
    store = mapping.map_store(folder, manifest, schema, may_be_truncated=True)
    mapping.reserve_arrays(folder, store)
    recovery.replay_log(store)
    edit_log.empty(store)
    return store


def _is_intact(store: Store) -> bool:
    """Returns whether the metadata and all stored rows are intact, and no flushed row is gone."""
    if (store.next < extra_array(store, FLUSHED_KEY)).any():
        return False
    for env in range(store.envs):
        stored = Run(int(store.oldest[env]), int(store.next[env]))
        if stored.length and recovery.intact_stored_runs(store, env) != [stored]:
            return False
    return has_intact_metadata(store)


def _repair_a_copy(folder: Path, manifest: Manifest, schema: Schema, keep_values: bool) -> Manifest:
    """Repairs copies of the blocks, and returns a manifest that names the copies."""
    repaired = _copy_blocks(folder, manifest)
    store = mapping.map_store(folder, repaired, schema)
    recovery.discard_journal(store)
    store.initialize_runtime()
    with store.lock:
        _repair_store(store, keep_values)
    for number in block_numbers(repaired):  # The store has not mapped the other parts' blocks.
        disk.sync_file(blocks.file_of(folder, number))
    return repaired


def _copy_blocks(folder: Path, manifest: Manifest) -> Manifest:
    """Copies each block to one with a new number, and returns a manifest that names the copies."""
    numbers = block_numbers(manifest)
    shift = max(numbers) + 1
    for number in numbers:
        copy = blocks.create(folder, number + shift, blocks.size_of(folder, number))
        copy.array[:] = blocks.map_shared(folder, number).array
    arrays = {}
    for key, listing in manifest["arrays"].items():
        arrays[key] = listing | {"block": listing.get("block", 0) + shift}
    return manifest | {"arrays": arrays}


def _repair_store(store: Store, keep_values: bool) -> None:
    """Repairs a store in place, so a kill in here would break more rows. Hold the store's lock."""
    if not has_intact_metadata(store):
        _logger.warning("the folder's metadata is damaged, and was given up")
        store.arrays[METADATA_KEY][...] = 0
    flushed = extra_array(store, FLUSHED_KEY).copy()
    store.next[:] = np.maximum(store.next, flushed)
    store.oldest[:] = store.oldest.clip(store.next - store.max_length, store.next)
    if keep_values:
        flushed_cursors = store.cursors.copy()
        flushed_cursors[NEXT] = flushed
        write_checksums(store, flushed_cursors)
    kept = [_repair_env(store, env, int(flushed[env])) for env in range(store.envs)]
    recovery.recover(store, kept)
    write_checksums(store, store.cursors)
    durability.sync(store)


def _repair_env(store: Store, env: int, flushed: int) -> Run:
    """Joins as many of an env's intact runs as can be joined, and returns the run that they make.

    Args:
        flushed: the env's next position at the last flush.
    """
    runs = _best_runs_to_join(store, env)
    if not runs:
        end = int(store.next[env])
        return Run(end, end)
    for before, after in itertools.pairwise(runs):
        _drop_episodes_between(store, env, before, after)
        _zero_rows(store, env, Run(before.stop, after.first))
    last = runs[-1]
    if store.schema.endings and last.stop < flushed and not _ends_episode(store, env, last):
        # The last episode has lost flushed rows, which is damage and not the cost of a power cut.
        _drop(store, env, int(episodes_of(store, store.cursors, env, last.stop - 1).number))
    return Run(runs[0].first, last.stop)


def _best_runs_to_join(store: Store, env: int) -> list[Run]:
    """Groups the env's intact runs into those that can be joined, and returns the largest group."""
    groups: list[list[Run]] = []
    for run in recovery.intact_stored_runs(store, env):
        if groups and _can_join(store, env, groups[-1], run):
            groups[-1].append(run)
        else:
            groups.append([run])
    return max(groups, key=lambda group: sum(run.length for run in group), default=[])


def _can_join(store: Store, env: int, group: list[Run], after: Run) -> bool:
    """Returns whether dropped rows can fill the gap between the last run of `group` and `after`."""
    before = group[-1]
    if not store.schema.endings or after.first == before.stop:
        return False
    if store.bytes and not _fit_in_room(store.bytes, env, [group[0], before, after]):
        return False
    earlier = episodes_of(store, store.cursors, env, before.stop - 1)
    later = episodes_of(store, store.cursors, env, after.first)
    if later.number == earlier.number:
        return bool(later.start == earlier.start)
    # Each episode that lies wholly in the gap needs at least one row there.
    episodes_between = later.number - earlier.number - 1
    return bool(0 <= episodes_between <= later.start - before.stop)


def _fit_in_room(ring: ByteRing, env: int, runs: list[Run]) -> bool:
    """Returns whether the byte values of all these runs can be in the env's ring at one time."""
    found = [ring.find_starts(env, run.first, run.stop) for run in runs]
    lowest = min((int(starts[0]) for starts, end in found if end), default=0)
    highest = max(end for _, end in found)
    return highest - lowest <= ring.room


def _drop_episodes_between(store: Store, env: int, before: Run, after: Run) -> None:
    """Assigns each broken row between two runs to an episode, and drops those episodes.

    The episode of the last row of `before` is dropped too, unless it is known to have lost no row.
    """
    index = store.index
    earlier_number = int(episodes_of(store, store.cursors, env, before.stop - 1).number)
    later = episodes_of(store, store.cursors, env, after.first)
    # Of the episodes that begin after the earlier one, only the last has a start that can be
    # trusted. Each of the others is given one row, just before that start.
    new_numbers = np.arange(earlier_number + 1, int(later.number) + 1, dtype=np.int64)
    new_starts = later.start - (later.number - new_numbers)
    if len(new_numbers) > 1 and _ends_episode(store, env, before):
        new_starts[0] = before.stop
    elif len(new_numbers) != 1:
        _drop(store, env, earlier_number)
    index.starts[env, new_numbers[:-1] % store.max_length] = new_starts[:-1]
    broken_positions = np.arange(before.stop, after.first, dtype=np.int64)
    broken_episodes = earlier_number + np.searchsorted(new_starts, broken_positions, "right")
    index.tags[env, broken_positions % store.max_length] = (broken_episodes & EPISODE_MASK) << 1
    for number in np.unique(broken_episodes).tolist():
        _drop(store, env, number)


def _ends_episode(store: Store, env: int, run: Run) -> bool:
    """Returns whether the last row of `run` ends its episode, by the index or by its flags."""
    return recovery.next_episode_starts_after(store, env, run) or recovery.flags_end_episode(
        store, env, run
    )


def _drop(store: Store, env: int, episode: int) -> None:
    store.index.starts[env, episode % store.max_length] |= DROPPED


def _zero_rows(store: Store, env: int, run: Run) -> None:
    slots = np.arange(run.first, run.stop, dtype=np.int64) % store.max_length
    for column in store.columns:
        column[env, slots] = 0
