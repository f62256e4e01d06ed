"""Decides which rows a folder keeps after a power cut, and gives up the others.

After a power cut, each page of the folder may be as it was at any time since the last `flush`. A
row is *intact* if it passes its checksum, and otherwise *broken*. There are three reasons why a row
can be broken:

1. It was never flushed, and did not reach the disk.
2. It was flushed, and a later write had begun to overwrite it.
3. The folder is damaged.

The first two are what a power cut costs, so recovery gives those rows up. The third is an error.

The steps are `replay_log`, `runs_to_keep`, `report_losses` and `recover`. The caller must be the
folder's only user, or work on a private mapping of it.
"""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from alfbuf.errors import FormatError
from alfbuf.formats import durability, edit_log
from alfbuf.formats.folder_store import APPLIED_KEY, FLUSHED_KEY, extra_array
from alfbuf.formats.row_checksums import episodes_of, place_terms, stored_terms
from alfbuf.formats.state_dict import COUNTER_LIMIT
from alfbuf.store.byte_ring import STALE
from alfbuf.store.index import CLOSED, CUT, DROPPED, EPISODE, NEXT, OLDEST, OPENED_AT, PHASE, Runs
from alfbuf.store.schema import BYTE_ENDS_KEY, IS_CLEAN_KEY, JOURNAL_KEYS
from alfbuf.store.store import MAY_WRAP, Store
from alfbuf.system.memory import Array

# A write's rows can reach the disk before the cursors that count them, and then the rows that it
# overwrote look just like damaged ones. So recovery assumes that a writer may have got this many
# rows past the last one that it knows of. If the writer is known to have added more rows than this
# since the flush, it assumes that number instead.
UNSEEN_ROWS = 32

_logger = logging.getLogger("alfbuf")


class Run(NamedTuple):
    """The positions of one env from `first` up to, but not including, `stop`."""

    first: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.first


def replay_log(store: Store) -> None:
    """Applies every logged edit again, since the pages that it changed may have missed the disk."""
    check_counters(store)
    extra_array(store, APPLIED_KEY)[...] = 0
    edit_log.apply_pending(store)


def check_counters(store: Store) -> None:
    """Raises a `FormatError` if a cursor or a flushed position is negative, or could overflow.

    After a power cut the cursors need not agree with one another, so no more than that is checked.
    """
    counters = np.append(store.cursors, extra_array(store, FLUSHED_KEY))
    if not ((counters >= 0) & (counters < COUNTER_LIMIT)).all():
        raise FormatError("the folder is damaged: its cursors make no sense")


def discard_journal(store: Store) -> None:
    """Forgets any unfinished commit of the cursors, so that taking the lock does not finish it.

    After a power cut the journal cannot be trusted, because its pages may be of different times.
    """
    length_key, _, _ = JOURNAL_KEYS
    store.arrays[length_key][0] = 0


def runs_to_keep(store: Store, folder: Path) -> list[Run]:
    """Returns, for each env, the one run of intact rows that it keeps. It changes nothing.

    The edit log must have been replayed first.

    Raises:
        FormatError: if a flushed row is broken, and no later write explains that.
    """
    return [_run_to_keep(store, env, folder) for env in range(store.envs)]


def report_losses(store: Store, kept: list[Run], folder: Path) -> None:
    """Logs a warning with the number of rows that `recover` is about to give up, if any."""
    flushed_lost = 0
    unflushed_lost = 0
    for env, run in enumerate(kept):
        end = int(store.next[env])
        first = min(max(int(store.oldest[env]), end - store.max_length), end)
        flushed = max(int(extra_array(store, FLUSHED_KEY)[env]), first)
        flushed_kept = max(min(run.stop, flushed) - run.first, 0)
        unflushed_kept = run.length - flushed_kept
        flushed_lost += flushed - first - flushed_kept
        unflushed_lost += end - flushed - unflushed_kept
        unflushed_lost += _count_rows_beyond_cursor(store, env)
    if flushed_lost or unflushed_lost:
        _logger.warning(
            "%s: rows were given up after a power cut or a copy in mid-write: %d that were not "
            "flushed, and %d flushed ones that later writes seem to have overwritten",
            folder,
            unflushed_lost,
            flushed_lost,
        )


def recover(store: Store, kept: list[Run]) -> None:
    """Gives up all rows but each env's run in `kept`, and flushes the store.

    The caller must hold the store's lock. A kill or a power cut in here does no harm.
    """
    assert store.checksums is not None
    cursors = prepare_cursors(store, kept)
    if (cursors != store.cursors).any():  # Otherwise read-only buffers on the folder can go on.
        store.runtime.note_edits()
    # In this order, no step leaves on the disk what the next opening would take for damage.
    flushed = extra_array(store, FLUSHED_KEY)
    np.minimum(flushed, cursors[NEXT], out=flushed)
    durability.sync(store)
    store.commit(np.arange(cursors.size, dtype=np.int64), cursors)
    durability.sync(store)
    # Positions may go back, and a row that was given up must never pass for a new one.
    unused = Runs(cursors[NEXT], cursors[OLDEST] + store.max_length)
    for env_ids, positions in unused.in_chunks(0):
        store.checksums[env_ids, positions % store.max_length] = 0
    if store.bytes and BYTE_ENDS_KEY in store.arrays:
        store.bytes.ends[:] = STALE
    if "priorities" in store.state:
        update_largest_priority(store)
    durability.flush(store)


def update_largest_priority(store: Store) -> None:
    """Raises the recorded largest priority to that of any row, in case the record is older."""
    largest = store.state["largest_priority"]
    largest[...] = store.state["priorities"].max(initial=float(largest))


def prepare_cursors(store: Store, kept: list[Run]) -> Array:
    """Returns the cursors that the store has once it has given up all rows but `kept`.

    It does not set them. But it does mark as cut, in the store, each episode that loses its end.
    """
    cursors = store.cursors.copy()
    for env, run in enumerate(kept):
        if store.schema.endings:
            _mark_cut_if_end_is_lost(store, env, run)
            cursors[[EPISODE, OPENED_AT, PHASE], env] = _episode_cursors(store, env, run)
        cursors[OLDEST, env] = run.first
        cursors[NEXT, env] = run.stop
    return cursors


def intact_stored_runs(store: Store, env: int) -> list[Run]:
    """Returns the runs of intact rows among those that an env's cursors count, oldest first."""
    end = int(store.next[env])
    # The oldest position may be stale. The ring holds at most `max_length` rows before `end`.
    first = max(int(store.oldest[env]), end - store.max_length)
    return [_trim_to_room(store, env, run) for run in _intact_runs(store, env, first, end)]


def flags_end_episode(store: Store, env: int, run: Run) -> bool:
    """Returns whether the stored flags say that the last row of `run` ends its episode."""
    endings = store.schema.endings
    assert endings
    start = episodes_of(store, store.cursors, env, run.stop - 1).start
    last_step = run.stop - 2 if endings.final_rows else run.stop - 1
    if last_step < max(run.first, int(start)):
        return False
    flag_leaves = [leaf for leaf in (endings.terminated, endings.truncated) if leaf >= 0]
    return any(store.columns[leaf][env, last_step % store.max_length] for leaf in flag_leaves)


def next_episode_starts_after(store: Store, env: int, run: Run) -> bool:
    """Returns whether the episode index has the next episode begin right after `run`."""
    number = episodes_of(store, store.cursors, env, run.stop - 1).number
    next_start = store.index.start_of(np.array(env, np.int64), number + 1)
    return bool(next_start == run.stop)


def _run_to_keep(store: Store, env: int, folder: Path) -> Run:
    """Returns the intact run that has the env's last flushed row, or else its longest."""
    flushed = int(extra_array(store, FLUSHED_KEY)[env])
    end = int(store.next[env])
    if end < flushed:
        raise _damaged(folder, f"env {env} ends at {end}, and was flushed up to {flushed}")
    runs = intact_stored_runs(store, env)
    flushed_run = next((run for run in runs if run.first < flushed <= run.stop), None)
    if flushed_run is not None:
        kept = flushed_run
        newest_lost = flushed_run.first - 1
    else:  # The last flushed row is gone. Then so are those before it, and any run will do.
        kept = max(runs, key=lambda run: run.length, default=Run(end, end))
        newest_lost = flushed - 1
    if newest_lost >= store.oldest[env] and not _may_be_overwritten(store, env, newest_lost, runs):
        raise _damaged(folder, f"the flushed row {newest_lost} of env {env} fails its checksum")
    return kept


def _damaged(folder: Path, reason: str) -> FormatError:
    return FormatError(
        f"{folder} is damaged: {reason}. No row was given up. alfbuf.load(folder, repair=True) "
        "keeps every episode that is whole. If rows were changed through the buffer's tensors, "
        'and not by set_field, repair="keep_values" takes them as they are'
    )


def _may_be_overwritten(store: Store, env: int, position: int, runs: list[Run]) -> bool:
    """Returns whether the writes since the flush can have come round to the row at `position`.

    Args:
        runs: the env's runs of intact rows.
    """
    if store.is_clean:
        return False
    rows_that_fit = _rows_that_fit(store, env, runs)
    end = int(store.next[env])
    beyond_cursor = _intact_runs(store, env, end, end + store.max_length)
    known_end = beyond_cursor[-1].stop if beyond_cursor else end
    flushed = extra_array(store, FLUSHED_KEY)
    shows_a_write = bool(beyond_cursor) or (store.next > flushed).any()
    # An older folder does not record whether it was written to after its last flush.
    if IS_CLEAN_KEY not in store.allocation.places and not shows_a_write:
        return False
    unseen_rows = max(UNSEEN_ROWS, known_end - int(flushed[env]))
    return position + rows_that_fit < known_end + unseen_rows


def _rows_that_fit(store: Store, env: int, runs: list[Run]) -> int:
    """Estimates how many rows an env holds before a write evicts its oldest one."""
    by_slots = store.max_length if _reuses_slots(store) else COUNTER_LIMIT
    if not (store.bytes and runs) or store.schema.room_grows:
        return by_slots
    # Rows are also evicted to make room for bytes. The intact rows show how large a row is.
    used_bytes = sum(store.bytes.size_between(env, run.first, run.stop) for run in runs)
    row_count = sum(run.length for run in runs)
    return min(by_slots, store.bytes.room * row_count // max(used_bytes, 1))


def _reuses_slots(store: Store) -> bool:
    return not store.schema.grows or bool(store.capacity[MAY_WRAP])


def _count_rows_beyond_cursor(store: Store, env: int) -> int:
    """Counts the env's intact rows that reached the disk although their cursors did not.

    It looks at ever larger stretches of positions, and stops at the first that has no such row.
    """
    first = int(store.next[env])
    limit = first + store.max_length
    count = 0
    while first < limit:
        stop = min(first + max(UNSEEN_ROWS, count), limit)
        found = sum(run.length for run in _intact_runs(store, env, first, stop))
        if not found:
            break
        count += found
        first = stop
    return count


def _intact_runs(store: Store, env: int, first: int, stop: int) -> list[Run]:
    """Returns the runs of intact rows among an env's positions from `first` up to `stop`.

    Two intact neighbours are in one run only if their episodes fit together. They may not, because
    a killed writer can leave an intact row beside one that the next writer added.
    """
    if not _reuses_slots(store):
        stop = min(stop, store.max_length)
    # Both masks have one more element, which stays false, so that `np.roll` joins no two ends.
    is_intact = np.zeros(max(stop - first, 0) + 1, bool)
    follows = np.ones_like(is_intact)
    rows = Runs(np.array([first], np.int64), np.array([stop], np.int64))
    for _, positions in rows.in_chunks(store.row_bytes):
        indices = positions - first
        env_ids = np.full(len(positions), env, np.int64)
        is_intact[indices] = _pass_their_checksums(store, env_ids, positions)
        if store.schema.endings:
            own = episodes_of(store, store.cursors, env, positions)
            previous = episodes_of(store, store.cursors, env, positions - 1)
            is_intact[indices] &= (own.start >= 0) & (own.start <= positions) & (own.number > 0)
            begins_next = (own.number == previous.number + 1) & (own.start == positions)
            goes_on = (own.number == previous.number) & (own.start == previous.start)
            follows[indices] = begins_next | goes_on
    joins_previous = follows & is_intact & np.roll(is_intact, 1)
    joins_next = np.roll(joins_previous, -1)
    firsts: Array = first + np.flatnonzero(is_intact & ~joins_previous)
    stops: Array = first + np.flatnonzero(is_intact & ~joins_next) + 1
    return [Run(*ends) for ends in zip(firsts.tolist(), stops.tolist(), strict=True)]


def _pass_their_checksums(store: Store, env_ids: Array, positions: Array) -> Array:
    """Returns a mask of the rows that pass their checksums, and whose byte values pass their CRCs.

    A dropped row that was erased has only its place term as its checksum. Its values are not read.
    """
    assert store.checksums is not None
    stored = store.checksums[env_ids, positions % store.max_length]
    places = place_terms(store, store.cursors, env_ids, positions)
    passes = np.zeros(len(positions), bool)
    if store.schema.endings:
        numbers = episodes_of(store, store.cursors, env_ids, positions).number
        is_dropped = store.index.starts[env_ids, numbers % store.max_length] >= DROPPED
        passes = is_dropped & (stored == places)
    unerased = np.flatnonzero(~passes)
    all_leaves = range(len(store.columns))
    leaf_terms = stored_terms(store, all_leaves, env_ids[unerased], positions[unerased])
    matching = unerased[stored[unerased] == places[unerased] + leaf_terms]
    if store.bytes:
        passes[matching] = store.bytes.are_sound(env_ids[matching], positions[matching])
    else:
        passes[matching] = True
    return passes


def _trim_to_room(store: Store, env: int, run: Run) -> Run:
    """Returns `run` without its oldest rows, if its byte values do not all fit the env's room.

    The bytes of such rows were overwritten. They can still pass their CRCs, if equal values took
    their place.
    """
    if not store.bytes:
        return run
    starts, end = store.bytes.find_starts(env, run.first, run.stop)
    overwritten_rows = int(np.searchsorted(starts, end - store.bytes.room))
    return Run(run.first + overwritten_rows, run.stop)


def _mark_cut_if_end_is_lost(store: Store, env: int, run: Run) -> None:
    """Marks the last episode of `run` as cut, if it had not ended and later rows are lost."""
    if not run.length or run.stop == store.next[env] or flags_end_episode(store, env, run):
        return
    last = episodes_of(store, store.cursors, env, run.stop - 1)
    has_terminated = last.tag & 1
    if not (next_episode_starts_after(store, env, run) or has_terminated):
        store.index.starts[env, last.number % store.max_length] |= CUT


def _episode_cursors(store: Store, env: int, run: Run) -> tuple[int, int, int]:
    """Returns the cursors EPISODE, OPENED_AT and PHASE of an env that keeps only `run`.

    An episode that may have lost its last rows is closed where it now stops.
    """
    cursors = store.cursors[:, env]
    if not run.length:
        return min(cursors[EPISODE], run.stop), min(cursors[OPENED_AT], run.stop), cursors[PHASE]
    last = episodes_of(store, store.cursors, env, run.stop - 1)
    is_current = run.stop == cursors[NEXT] and last.number == cursors[EPISODE]
    phase = cursors[PHASE] if is_current and not flags_end_episode(store, env, run) else CLOSED
    return int(last.number), int(last.start), phase
