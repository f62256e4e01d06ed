"""Reads a folder in place, with no lock and no write to it, while other processes may add rows.

The rows are mapped copy-on-write. So the reader can replay the edit log, and recover from a power
cut, in pages that only its own process sees.

A writer announces each change to stored rows before it makes the change. It either moves an env's
oldest position, or raises the folder's count of changes. So the reader's rows are unchanged as long
as neither has happened since just before it copied the cursors.
"""

import contextlib
import io
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from alfbuf.errors import FormatError, StateError
from alfbuf.formats import blocks, edit_log, mapping, migrations, recovery, runtime_file
from alfbuf.formats.blocks import PrivateBlock
from alfbuf.formats.description import Manifest, reading
from alfbuf.formats.disk import LOG, MANIFEST
from alfbuf.formats.folder_store import APPLIED_KEY, FLUSHED_KEY, extra_array
from alfbuf.formats.manifest import folder_entries, keys_of_new_parts, read_manifest, stored_places
from alfbuf.formats.mapped_file import FileSignature, OpenedInPlace, signature_of
from alfbuf.formats.recovery import UNSEEN_ROWS, Run
from alfbuf.formats.state_dict import check_cursors
from alfbuf.store import growth, layout
from alfbuf.store.index import EPISODE, NEXT, OLDEST, positions_between
from alfbuf.store.read_only import STARTS_KEY, TAGS_KEY, Rows, changed, keys_of_rows
from alfbuf.store.schema import CAPACITY_KEY, CHANGES_KEY, CURSORS_KEY, JOURNAL_KEYS, Schema
from alfbuf.store.store import MAY_WRAP, ROOM, ROWS, Store
from alfbuf.system import lock
from alfbuf.system.memory import Array

_CURSORS_WAIT_SECONDS = 10.0  # How long to look for a moment between two of a writer's commits.
_STATE_COPY_TRIES = 100
_NO_LIMIT = np.iinfo(np.int64).max

# A value that changes whenever stored rows do. See `_Folder.change_marker`.
_ChangeMarker: TypeAlias = int | tuple[FileSignature | None, FileSignature | None]


class _Folder(NamedTuple):
    """A folder, with all that is needed to map it.

    Attributes:
        schema: the reader's schema, but with the room for bytes that the manifest gives.
        may_lack: the keys of those arrays of the reader's parts that the folder need not have.
    """

    path: Path
    manifest: Manifest
    schema: Schema
    may_lack: Collection[str]

    def map_shared_arrays(self) -> dict[str, Array]:
        """Returns read-only views of the arrays that are not rings, which show later writes too."""
        places = stored_places(self.path, self.manifest, self.schema, self.may_lack)
        entries = folder_entries(self.schema)
        small = {key: place for key, place in places.items() if not entries[key].is_ring}
        numbers = {place.block for place in small.values()}
        mapped = {number: blocks.map_read_only(self.path, number) for number in numbers}
        return {
            key: layout.view(self.schema, mapped[place.block], entries[key], place)
            for key, place in small.items()
        }

    def map_private_store(self, may_be_truncated: bool) -> Store:
        """Returns a store over copy-on-write mappings, which keeps the folder's present sizes."""
        store = mapping.map_store(
            self.path, self.manifest, self.schema, self.may_lack, may_be_truncated, PrivateBlock
        )
        # These writes make the page private, so that the store does not see the folder grow.
        store.capacity[ROWS] = store.max_length
        store.capacity[ROOM] = store.schema.room
        return store

    def change_marker(self, shared_arrays: Mapping[str, Array]) -> _ChangeMarker:
        """Returns the folder's count of changes to stored rows, or what stands in for that count.

        Before version 3 a folder has no count. But an upgrade replaces its manifest, and an edit is
        written to its log, so the signatures of those two files serve instead.
        """
        if CHANGES_KEY in shared_arrays:
            count: int = shared_arrays[CHANGES_KEY].item()
            return count
        return _signature(self.path / MANIFEST), _signature(self.path / LOG)


class _CursorsCopy(NamedTuple):
    """A copy of a folder's cursors, and of the commit that a writer had begun on them, if any."""

    cursors: Array
    journal_indices: Array
    journal_values: Array


class _Snapshot(NamedTuple):
    """How a reader found a folder. With it, another process can map the very same rows.

    Attributes:
        schema: has the sizes that the folder had.
        cursors: the cursors of the rows that the reader holds.
        edits: the part of the edit log that had to be replayed.
        inodes: the inode of each block's file, by the block's number.
    """

    change_marker: _ChangeMarker
    schema: Schema
    cursors: Array
    edits: bytes
    inodes: dict[int, int]


class FolderRows(Rows):
    """The rows that a folder had when it was opened.

    Args:
        shared_arrays: the result of `_Folder.map_shared_arrays`.
        store: a private store of the folder, to which the snapshot's edits have been applied.
    """

    def __init__(
        self, folder: _Folder, snapshot: _Snapshot, shared_arrays: dict[str, Array], store: Store
    ) -> None:
        schema = snapshot.schema
        self.source = str(folder.path)
        keys = keys_of_rows(schema)
        # The tags are read in place too. Copying them would make opening take time for each row.
        if TAGS_KEY in schema.entries:
            keys.append(TAGS_KEY)
        self.arrays = {
            key: store.allocation.array(schema, key, schema.entries[key]) for key in keys
        }
        self._folder = folder
        self._snapshot = snapshot
        self._shared_arrays = shared_arrays
        self._blocks = store.allocation.blocks  # This keeps the locks on their files held.
        self._shared_oldest = shared_arrays[CURSORS_KEY][OLDEST]
        self._last_checked_oldest = b""
        # An env in which the reader holds no rows may move its oldest position freely.
        oldest, end = snapshot.cursors[[OLDEST, NEXT]]
        self._oldest_limits = np.where(oldest < end, oldest, _NO_LIMIT)

    def differ(self) -> bool:
        lock.fence()
        if self._folder.change_marker(self._shared_arrays) != self._snapshot.change_marker:
            return True
        # This runs on every read, and bytes are the fastest to compare.
        oldest = self._shared_oldest.tobytes()
        if oldest != self._last_checked_oldest:
            if (np.frombuffer(oldest, np.int64) > self._oldest_limits).any():
                return True
            self._last_checked_oldest = oldest
        return False

    def __reduce__(self) -> tuple[object, ...]:
        self.require_unchanged()
        return _map_again, (self._folder, self._snapshot)


def open_folder(path: Path, wanted: Schema, description: Mapping[str, object]) -> OpenedInPlace:
    """Maps the rows that a folder has now, for a buffer with this schema and description.

    Raises:
        StateError: if a writer changed stored rows while the folder was being opened.
        FormatError: if the folder is damaged, or does not fit the schema.
    """
    manifest_signature = _signature(path / MANIFEST)
    manifest = read_manifest(path)
    stored_schema = migrations.folder_schema(manifest, wanted)
    folder = _Folder(
        path, manifest, stored_schema, keys_of_new_parts(manifest, wanted, description)
    )
    has_checksums = migrations.has_checksums(manifest["version"])
    needs_recovery = has_checksums and not runtime_file.is_stamped(path)
    shared_arrays = folder.map_shared_arrays()
    change_marker = folder.change_marker(shared_arrays)
    copied = _copy_steady_cursors(path, shared_arrays)

    def has_writer_interfered() -> bool:
        return bool(
            (shared_arrays[CURSORS_KEY][OLDEST] != copied.cursors[OLDEST]).any()
            or _signature(path / MANIFEST) != manifest_signature
            or folder.change_marker(shared_arrays) != change_marker
        )

    try:
        with reading(path):
            applied = 0 if needs_recovery else int(shared_arrays.get(APPLIED_KEY, 0))
            edits = _read_log(path, start=applied)
            state = _copy_steady_state(wanted, shared_arrays)
            store = _consistent_private_store(folder, copied, edits, needs_recovery)
    except (FormatError, OSError):
        if has_writer_interfered():  # Then what looked like damage may be the writer's work.
            raise changed(path) from None
        raise
    if _signature(path / MANIFEST) != manifest_signature:
        raise changed(path)

    snapshot = _Snapshot(
        change_marker, store.schema, store.cursors.copy(), edits, _inodes_of(store)
    )
    rows = FolderRows(folder, snapshot, shared_arrays, store)
    state |= {key: store.arrays[key] for key, entry in store.entries.items() if entry.is_ring}
    state[CURSORS_KEY] = snapshot.cursors
    if wanted.grows and wanted.endings and snapshot.cursors[EPISODE].max() >= store.max_length:
        # The ring of episode starts has wrapped, so growth would move them, and that is not
        # announced to readers. Copy them, and then check that the folder has not grown.
        state[STARTS_KEY] = state[STARTS_KEY].copy()
        lock.fence()
        if shared_arrays[CAPACITY_KEY][ROWS] != store.max_length:
            raise changed(path)
    schema = wanted.sized(store.max_length, growth.whole_segments(store.schema.room))
    return OpenedInPlace(schema, rows, state)


def _consistent_private_store(
    folder: _Folder, copied: _CursorsCopy, edits: bytes, needs_recovery: bool
) -> Store:
    """Maps the folder privately, and finishes there what a writer or a power cut left half done."""
    store = folder.map_private_store(may_be_truncated=needs_recovery)
    store.cursors[...] = copied.cursors
    if not needs_recovery:  # After a power cut, the journal's pages may be of different times.
        _finish_commit(store, copied)
    _apply_edits(store, edits)
    if needs_recovery:
        _give_up_broken_rows(store, folder.path)
    check_cursors(store.cursors, store.max_length)
    return store


def _map_again(folder: _Folder, snapshot: _Snapshot) -> FolderRows:
    """Unpickles a `FolderRows`. It raises a `StateError` if the folder's files are not the same."""
    try:
        with reading(folder.path):
            shared_arrays = folder.map_shared_arrays()
            store = folder.map_private_store(may_be_truncated=True)
            store.cursors[...] = snapshot.cursors
            _apply_edits(store, snapshot.edits)
            rows = FolderRows(folder, snapshot, shared_arrays, store)
    except (FormatError, OSError):
        raise changed(folder.path) from None
    if _inodes_of(store) != snapshot.inodes:
        raise changed(folder.path)
    return rows


def _signature(file: Path) -> FileSignature | None:
    """Returns the signature of `file`, or None if there is no such file."""
    try:
        return signature_of(file.stat())
    except FileNotFoundError:
        return None


def _private_blocks(store: Store) -> dict[int, PrivateBlock]:
    all_blocks = store.allocation.blocks.items()
    return {number: block for number, block in all_blocks if isinstance(block, PrivateBlock)}


def _inodes_of(store: Store) -> dict[int, int]:
    return {number: block.status.st_ino for number, block in _private_blocks(store).items()}


def _copy_steady_cursors(path: Path, shared_arrays: Mapping[str, Array]) -> _CursorsCopy:
    """Copies the cursors and their journal until two copies in a row are equal, and so not torn."""
    deadline = time.monotonic() + _CURSORS_WAIT_SECONDS
    earlier = _copy_cursors(shared_arrays)
    while time.monotonic() < deadline:
        later = _copy_cursors(shared_arrays)
        if all(map(np.array_equal, earlier, later)):
            return later
        earlier = later
    raise StateError(f"{path} is written to without a pause, so it cannot be opened now")


def _copy_cursors(shared_arrays: Mapping[str, Array]) -> _CursorsCopy:
    """Copies the cursors, then the journal's length, and then its contents, in that order."""
    length, indices, values = (shared_arrays[key] for key in JOURNAL_KEYS)
    lock.fence()
    cursors = shared_arrays[CURSORS_KEY].copy()
    lock.fence()
    count = max(int(length[0]), 0)
    lock.fence()
    return _CursorsCopy(cursors, indices[:count].copy(), values[:count].copy())


def _copy_steady_state(schema: Schema, shared_arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Copies the parts' arrays that are not rings, such as the statistics of `Normalize`.

    Another process may be updating one. So it is copied again, a limited number of times, until the
    copy equals the original.
    """
    keys = schema.entries.keys() & shared_arrays.keys()
    copies = {key: shared_arrays[key].copy() for key in keys}
    for _ in range(_STATE_COPY_TRIES):
        lock.fence()
        stale = [key for key in keys if copies[key].tobytes() != shared_arrays[key].tobytes()]
        if not stale:
            break
        copies |= {key: shared_arrays[key].copy() for key in stale}
    return copies


def _read_log(path: Path, start: int) -> bytes:
    """Returns the folder's edit log from the offset `start` on, or nothing if there is no log."""
    with contextlib.suppress(FileNotFoundError), (path / LOG).open("rb") as log:
        size = log.seek(0, io.SEEK_END)
        log.seek(min(max(start, 0), size))
        return log.read()
    return b""


def _finish_commit(store: Store, copied: _CursorsCopy) -> None:
    """Applies the copied journal to a private store, in place of the journal that it has mapped."""
    recovery.discard_journal(store)
    store.initialize_runtime()
    with store.lock:
        store.commit(copied.journal_indices, copied.journal_values)


def _apply_edits(store: Store, edits: bytes) -> None:
    if store.checksums is not None:  # A folder of version 1 has neither checksums nor a log.
        edit_log.apply_from_stream(store, io.BytesIO(edits), len(edits))


def _give_up_broken_rows(store: Store, path: Path) -> None:
    """Recovers a private store. It checks only rows that a write since the flush can have hit."""
    recovery.check_counters(store)
    flushed = extra_array(store, FLUSHED_KEY)
    is_truncated = any(
        block.status.st_size < len(block.array) for block in _private_blocks(store).values()
    )
    if store.is_clean and (flushed == store.next).all() and not is_truncated:
        return
    true_oldest = store.oldest.copy()
    if not is_truncated and _has_only_appended(store):
        # Hide the flushed rows from the check, except for the last, which the next row must follow.
        store.oldest[:] = np.maximum(true_oldest, np.minimum(flushed, store.next) - 1)
    kept = recovery.runs_to_keep(store, path)
    recovery.report_losses(store, kept, path)
    for env, run in enumerate(kept):
        # A run that reaches back to the hidden rows includes them.
        if run.first == store.oldest[env]:
            kept[env] = Run(int(true_oldest[env]), run.stop)
    store.cursors[...] = recovery.prepare_cursors(store, kept)


def _has_only_appended(store: Store) -> bool:
    """Returns whether no write reused a slot or a byte, not even one whose cursors were lost."""
    if not store.schema.grows or store.capacity[MAY_WRAP] or store.next.max() > store.max_length:
        return False
    if not store.bytes:
        return True
    if not store.schema.room_grows:
        return False
    # Bytes are reused from the oldest row on. So it is enough to check the oldest flushed rows.
    flushed_end = np.minimum(extra_array(store, FLUSHED_KEY), store.next)
    stop = np.minimum(store.oldest + UNSEEN_ROWS, flushed_end)
    env_ids, positions = positions_between(store.oldest, stop)
    return bool(store.bytes.are_sound(env_ids, positions).all())
