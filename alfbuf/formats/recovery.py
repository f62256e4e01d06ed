"""Opening a folder after a power cut, when each page may be of any time since the last `flush`.

A row that fails its checksum is one of three things. It was never flushed, and missed the disk. It
was flushed, and a later write was overwriting it. Or it is damaged. The first two are what a power
cut costs, and recovery gives them up. Damage raises.
"""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from alfbuf.errors import FormatError
from alfbuf.formats import durability
from alfbuf.formats.durability import APPLIED, FLUSHED, episodes_of, own_array
from alfbuf.store.byte_ring import STALE
from alfbuf.store.index import CLOSED, CUT, DROPPED, EPISODE, NEXT, OLDEST, OPENED_AT, PHASE, Runs
from alfbuf.store.schema import BYTE_ENDS_KEY, IS_CLEAN_KEY
from alfbuf.store.store import MAY_WRAP, Store
from alfbuf.system.memory import Array

# A write's pages can reach the disk before the cursors that tell of it, and then the rows that it
# overwrote look just like damaged ones. So a writer may have been this many rows beyond the last
# that is known, or as many as it is known to have written since the flush, if those are more.
UNSEEN_ROWS = 32

_logger = logging.getLogger("alfbuf")


class Run(NamedTuple):
    """The positions of one env from `first` up to, but not including, `stop`."""

    first: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.first


def runs_to_keep(store: Store, folder: Path) -> list[Run]:
    """For the only user: one unbroken run of whole rows for each env.

    It changes nothing, except that it finishes the edits in the log.

    Raises:
        FormatError: if a flushed row is broken, and no later write explains that.
    """
    replay_log(store)
    return whole_runs_of_envs(store, folder)


def whole_runs_of_envs(store: Store, folder: Path) -> list[Run]:
    """As `runs_to_keep`, once the log has been replayed."""
    kept = []
    for env in range(store.envs):
        flushed = int(own_array(store, FLUSHED)[env])
        end = int(store.next[env])
        if end < flushed:
            raise _damaged(folder, f"env {env} ends at {end}, and was flushed up to {flushed}")
        runs = stored_runs(store, env, end)
        # If the last flushed row is gone, so are those before it, and any run will do.
        promised = [run for run in runs if run.first < flushed <= run.stop]
        run = max(promised or runs, key=lambda run: run.length, default=Run(end, end))
        last_lost = run.first - 1 if promised else flushed - 1
        if last_lost >= store.oldest[env] and not _may_be_overwritten(store, env, last_lost, runs):
            raise _damaged(folder, f"the flushed row {last_lost} of env {env} fails its checksum")
        kept.append(run)
    return kept


def report_losses(store: Store, kept: list[Run], folder: Path) -> None:
    """Before `recover`: logs how many rows it will give up, if any."""
    flushed_lost = 0
    unflushed_lost = 0
    for env, run in enumerate(kept):
        end = int(store.next[env])
        first = min(max(int(store.oldest[env]), end - store.max_length), end)
        flushed = max(int(own_array(store, FLUSHED)[env]), first)
        flushed_kept = max(min(run.stop, flushed) - run.first, 0)
        flushed_lost += flushed - first - flushed_kept
        unflushed_lost += end - flushed - (run.length - flushed_kept)
        unflushed_lost += _rows_beyond_cursor(store, env)
    if flushed_lost or unflushed_lost:
        _logger.warning(
            "%s: rows were given up after a power cut or a copy in mid-write: %d that were not "
            "flushed, and %d flushed ones that later writes seem to have overwritten",
            folder,
            unflushed_lost,
            flushed_lost,
        )


def cursors_for(store: Store, kept: list[Run]) -> Array:
    """The cursors of a store that has given up all rows but `kept`."""
    cursors = store.cursors.copy()
    for env, run in enumerate(kept):
        if store.schema.endings:
            _mark_lost_end(store, env, run)
            cursors[EPISODE:, env] = _episode_cursors(store, env, run)
        cursors[[OLDEST, NEXT], env] = run
    return cursors


def recover(store: Store, kept: list[Run]) -> None:
    """For the only user, under the lock: gives up all rows but `kept`. A kill does no harm."""
    assert store.checksums is not None
    cursors = cursors_for(store, kept)
    if (cursors != store.cursors).any():  # else those who only read can go on
        store.runtime.note_edits()
    # In this order, no step leaves on the disk what the next opening would take for damage.
    flushed = own_array(store, FLUSHED)
    np.minimum(flushed, cursors[NEXT], out=flushed)
    durability.sync(store)
    store.commit(np.arange(cursors.size, dtype=np.int64), cursors)
    durability.sync(store)
    # Positions may go back, so no row that was given up must ever pass for a new one.
    unused = Runs(cursors[NEXT], cursors[OLDEST] + store.max_length)
    for env_ids, positions in unused.in_chunks(0):
        store.checksums[env_ids, positions % store.max_length] = 0
    if store.bytes and BYTE_ENDS_KEY in store.arrays:
        store.bytes.ends[:] = STALE
    if "priorities" in store.state:
        largest = store.state["largest_priority"]
        largest[...] = store.state["priorities"].max(initial=float(largest))
    durability.flush(store)


def replay_log(store: Store) -> None:
    """Makes every logged edit again, since the pages that it changed may have missed the disk."""
    check_counters(store)
    own_array(store, APPLIED)[...] = 0
    durability.apply_log(store)


def check_counters(store: Store) -> None:
    counters = np.append(store.cursors, own_array(store, FLUSHED))
    if not ((counters >= 0) & (counters < 2**62)).all():
        raise FormatError("the folder is damaged: its cursors make no sense")


def stored_runs(store: Store, env: int, end: int) -> list[Run]:
    """The runs of whole rows among those that an env holds, if its next position is `end`."""
    # If a row further back had not been overwritten, the cursor could not have reached `end`.
    first = max(int(store.oldest[env]), end - store.max_length)
    return [_within_room(store, env, run) for run in _whole_runs(store, env, first, end)]


def has_ended(store: Store, env: int, run: Run) -> bool:
    """Whether the flags say that the last row of `run` is the last of its episode."""
    endings = store.schema.endings
    assert endings
    start = episodes_of(store, store.cursors, env, run.stop - 1).start
    last_step = run.stop - 1 - endings.final_rows
    flags = [store.columns[leaf] for leaf in (endings.terminated, endings.truncated) if leaf >= 0]
    is_stored = last_step >= max(run.first, int(start))
    return is_stored and any(flag[env, last_step % store.max_length] for flag in flags)


def _damaged(folder: Path, reason: str) -> FormatError:
    return FormatError(
        f"{folder} is damaged: {reason}. No row was given up. alfbuf.load(folder, repair=True) "
        "keeps every episode that is whole. If rows were changed through the buffer's tensors, "
        'and not by set_field, repair="keep_values" takes them as they are'
    )


def _may_be_overwritten(store: Store, env: int, position: int, runs: list[Run]) -> bool:
    """Whether the writes since the flush can have come round to the row at `position`."""
    if store.is_clean:
        return False
    capacity = store.max_length if _reuses_slots(store) else 2**62
    if store.bytes and runs and not store.schema.room_grows:  # rows also go for their bytes
        ring = store.bytes
        used = sum(ring.size_between(env, *run) for run in runs)
        capacity = min(capacity, ring.room * sum(run.length for run in runs) // max(used, 1))
    end = int(store.next[env])
    unpublished = _whole_runs(store, env, end, end + store.max_length)
    known = unpublished[-1].stop if unpublished else end
    flushed = own_array(store, FLUSHED)
    shows_a_write = bool(unpublished) or (store.next > flushed).any()
    if IS_CLEAN_KEY not in store.allocation.places and not shows_a_write:
        return False  # the folder is too old to say whether it was flushed last
    unseen = max(UNSEEN_ROWS, known - int(flushed[env]))
    return position + capacity < known + unseen


def _reuses_slots(store: Store) -> bool:
    return not store.schema.grows or bool(store.capacity[MAY_WRAP])


def _rows_beyond_cursor(store: Store, env: int) -> int:
    """The whole rows whose cursors missed the disk. It looks only as far as it finds some."""
    end = int(store.next[env])
    count = 0
    first = end
    while first < end + store.max_length:
        stop = min(first + max(UNSEEN_ROWS, count), end + store.max_length)
        found = sum(run.length for run in _whole_runs(store, env, first, stop))
        if not found:
            break
        count += found
        first = stop
    return count


def _whole_runs(store: Store, env: int, first: int, stop: int) -> list[Run]:
    """Each run of whole rows that follow from one another, among some positions of an env."""
    assert store.checksums is not None
    if not _reuses_slots(store):
        stop = min(stop, store.max_length)
    is_whole = np.zeros(max(stop - first, 0) + 1, bool)  # one more, so that no run wraps round
    joins = np.zeros_like(is_whole)
    runs = Runs(np.array([first], np.int64), np.array([stop], np.int64))
    for _, positions in runs.in_chunks(store.row_bytes):
        is_sound = _have_their_checksums(store, np.full(len(positions), env, np.int64), positions)
        follows = np.ones(len(positions), bool)
        if store.schema.endings:
            # A killed writer can leave a whole row where its successor wrote another.
            own = episodes_of(store, store.cursors, env, positions)
            before = episodes_of(store, store.cursors, env, positions - 1)
            is_sound &= (own.start >= 0) & (own.start <= positions) & (own.number > 0)
            begins_next = (own.number == before.number + 1) & (own.start == positions)
            goes_on = (own.number == before.number) & (own.start == before.start)
            follows &= begins_next | goes_on
        is_whole[positions - first] = is_sound
        joins[positions - first] = follows
    joins &= is_whole & np.roll(is_whole, 1)
    firsts: Array = first + np.flatnonzero(is_whole & ~joins)
    lasts: Array = first + np.flatnonzero(is_whole & ~np.roll(joins, -1))
    return [*map(Run, firsts.tolist(), (lasts + 1).tolist())]


def _have_their_checksums(store: Store, env_ids: Array, positions: Array) -> Array:
    """A blank row is not read. It is dropped, and has a checksum of its place alone."""
    assert store.checksums is not None
    stored = store.checksums[env_ids, positions % store.max_length]
    places = durability.place_terms(store, store.cursors, env_ids, positions)
    is_sound = np.zeros(len(positions), bool)
    if store.schema.endings:
        numbers = episodes_of(store, store.cursors, env_ids, positions).number
        is_dropped = store.index.starts[env_ids, numbers % store.max_length] >= DROPPED
        is_sound = is_dropped & (stored == places)
    rest = np.flatnonzero(~is_sound)
    terms = durability.stored_terms(
        store, range(len(store.columns)), env_ids[rest], positions[rest]
    )
    rest = rest[stored[rest] == places[rest] + terms]
    is_sound[rest] = store.bytes.are_sound(env_ids[rest], positions[rest]) if store.bytes else True
    return is_sound


def _within_room(store: Store, env: int, run: Run) -> Run:
    """Without the rows whose bytes were overwritten with their like, and so pass for whole."""
    if not store.bytes:
        return run
    starts, end = store.bytes.find_starts(env, *run)
    return Run(run.first + int(np.searchsorted(starts, end - store.bytes.room)), run.stop)


def _mark_lost_end(store: Store, env: int, run: Run) -> None:
    """The last episode of `run` is cut if rows after it are given up, and it had not ended."""
    if not run.length or run.stop == store.next[env] or has_ended(store, env, run):
        return
    last = episodes_of(store, store.cursors, env, run.stop - 1)
    next_start = store.index.start_of(np.array(env, np.int64), last.number + 1)
    if next_start != run.stop and not last.tag & 1:
        store.index.starts[env, last.number % store.max_length] |= CUT


def _episode_cursors(store: Store, env: int, run: Run) -> tuple[int, int, int]:
    """An episode that may have lost its end is closed there."""
    cursors = store.cursors[:, env]
    if not run.length:
        return min(cursors[EPISODE], run.stop), min(cursors[OPENED_AT], run.stop), cursors[PHASE]
    last = episodes_of(store, store.cursors, env, run.stop - 1)
    is_current = run.stop == cursors[NEXT] and last.number == cursors[EPISODE]
    phase = cursors[PHASE] if is_current and not has_ended(store, env, run) else CLOSED
    return int(last.number), int(last.start), phase
