"""A folder, mapped by one who writes nothing and takes no lock, while others may write to it.

The mapping is private, so the log of edits is replayed, and a power cut is recovered from, in
pages that only this process sees. A writer announces each change to stored rows before it makes
it: it moves an oldest position, or raises the count of changes. So rows are intact if neither has
happened since before the cursors were read.
"""

import contextlib
import io
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from alfbuf.errors import FormatError, StateError
from alfbuf.formats import blocks, durability, mapping, migrations, recovery, runtime_file
from alfbuf.formats.blocks import PrivateBlock
from alfbuf.formats.description import reading
from alfbuf.formats.disk import LOG, MANIFEST
from alfbuf.formats.durability import APPLIED, FLUSHED, own_array
from alfbuf.formats.manifest import entries_of, keys_to_gain, read_manifest, stored_places
from alfbuf.formats.mapped_file import Signature, signature_of
from alfbuf.formats.recovery import UNSEEN_ROWS, Run
from alfbuf.formats.state_dict import check_cursors
from alfbuf.store import growth, layout
from alfbuf.store.index import EPISODE, NEXT, OLDEST, positions_between
from alfbuf.store.read_only import STARTS_KEY, TAGS_KEY, Rows, changed, keys_of_rows
from alfbuf.store.schema import CAPACITY_KEY, CHANGES_KEY, CURSORS_KEY, JOURNAL_KEYS, Schema
from alfbuf.store.store import MAY_WRAP, ROOM, ROWS, Store
from alfbuf.system import lock
from alfbuf.system.memory import Array

_PATIENCE = 10.0  # seconds, to find a moment between two of a writer's commits
_TRIES_FOR_STEADY_STATE = 100
_NO_LIMIT = np.iinfo(np.int64).max


class _Folder(NamedTuple):
    """A folder, and how it is read.

    Attributes:
        schema: as its manifest has it, with the arrays of the reader's parts.
        may_lack: those of them that it need not have.
    """

    path: Path
    manifest: dict[str, Any]
    schema: Schema
    may_lack: Collection[str]

    def runtime_arrays(self) -> dict[str, Array]:
        """Those that are no rings, as every process sees them. They cannot be written to."""
        places = stored_places(self.path, self.manifest, self.schema, self.may_lack)
        entries = entries_of(self.schema)
        small = {key: place for key, place in places.items() if not entries[key].is_ring}
        numbers = {place.block for place in small.values()}
        mapped = {number: blocks.viewed(self.path, number) for number in numbers}
        return {
            key: layout.view(self.schema, mapped[place.block], entries[key], place)
            for key, place in small.items()
        }

    def private_store(self, may_be_cut: bool) -> Store:
        """Over private mappings. It keeps the sizes that the folder has now."""
        store = mapping.map_store(
            self.path, self.manifest, self.schema, self.may_lack, may_be_cut, PrivateBlock
        )
        store.capacity[[ROWS, ROOM]] = store.max_length, store.schema.room
        return store

    def signatures(self) -> list[Signature | None]:
        return _signatures(self.path, MANIFEST, LOG)


class _Moment(NamedTuple):
    """A folder as a reader found it.

    Attributes:
        changes: its count of them. Before version 3, `_Folder.signatures` stand in for that.
        schema: with its sizes.
        cursors: of the rows that the reader holds.
        edits: the part of its log that had to be replayed.
        inodes: of its blocks, by their numbers.
    """

    changes: int | list[Signature | None]
    schema: Schema
    cursors: Array
    edits: bytes
    inodes: dict[int, int]


class FolderRows(Rows):
    """The rows that a folder had at a moment.

    Args:
        live: as `_Folder.runtime_arrays` gives them.
        store: a private store, to which the moment's edits have been applied.
    """

    def __init__(
        self, folder: _Folder, moment: _Moment, runtime: dict[str, Array], store: Store
    ) -> None:
        schema = moment.schema
        self.source = str(folder.path)
        # With the tags in place too, opening takes no time for each row.
        keys = [*keys_of_rows(schema), *schema.entries.keys() & {TAGS_KEY}]
        self.arrays = {
            key: store.allocation.array(schema, key, schema.entries[key]) for key in keys
        }
        self._folder = folder
        self._moment = moment
        self._runtime = runtime
        self._blocks = store.allocation.blocks  # whose marks last as long as they do
        self._live_oldest = runtime[CURSORS_KEY][OLDEST]
        self._harmless_oldest = b""
        oldest, end = moment.cursors[[OLDEST, NEXT]]
        self._limits = np.where(oldest < end, oldest, _NO_LIMIT)

    def differ(self) -> bool:
        lock.fence()
        if _changes_of(self._folder, self._runtime) != self._moment.changes:
            return True
        oldest = self._live_oldest.tobytes()  # which is the quickest to compare
        if oldest != self._harmless_oldest:
            if (np.frombuffer(oldest, np.int64) > self._limits).any():
                return True
            self._harmless_oldest = oldest
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        self.require_unchanged()
        return _map_again, (self._folder, self._moment)


def open_folder(
    path: Path, wanted: Schema, description: dict[str, Any]
) -> tuple[Schema, Rows, dict[str, Any]]:
    """The schema with the folder's sizes, its rows, and those other arrays that it has.

    Raises:
        StateError: if a writer changed stored rows meanwhile.
    """
    before = _signatures(path, MANIFEST)
    manifest = read_manifest(path)
    stored_schema = migrations.folder_schema(manifest, wanted)
    folder = _Folder(path, manifest, stored_schema, keys_to_gain(manifest, wanted, description))
    needs_check = migrations.has_checksums(manifest["version"]) and not runtime_file.is_stamped(
        path
    )
    runtime = folder.runtime_arrays()
    changes = _changes_of(folder, runtime)
    cursors, journal = _steady_cursors(path, runtime)

    def has_changed() -> bool:
        has_moved_on = (runtime[CURSORS_KEY][OLDEST] != cursors[OLDEST]).any()
        is_another = _signatures(path, MANIFEST) != before
        return bool(has_moved_on or is_another or _changes_of(folder, runtime) != changes)

    try:
        with reading(path):
            edits = _edits_from(path, 0 if needs_check else int(runtime.get(APPLIED, 0)))
            state = _steady_state(wanted, runtime)
            store = folder.private_store(may_be_cut=needs_check)
            store.cursors[...] = cursors
            if not needs_check:  # else the journal's pages may be of different times
                _finish_commit(store, journal)
            _replay(store, edits)
            if needs_check:
                _give_up_broken_rows(store, path)
            check_cursors(store.cursors, store.max_length)
    except (FormatError, OSError):
        if has_changed():
            raise changed(path) from None
        raise
    if _signatures(path, MANIFEST) != before:
        raise changed(path)
    moment = _Moment(changes, store.schema, store.cursors.copy(), edits, _inodes_of(store))
    rows = FolderRows(folder, moment, runtime, store)
    rings = {key: store.arrays[key] for key, entry in store.entries.items() if entry.is_ring}
    if wanted.grows and wanted.endings and moment.cursors[EPISODE].max() >= store.max_length:
        # The episodes' starts have wrapped, and growth moves those with no word to readers.
        rings[STARTS_KEY] = rings[STARTS_KEY].copy()
        lock.fence()
        if runtime[CAPACITY_KEY][ROWS] != store.max_length:
            raise changed(path)
    schema = wanted.sized(store.max_length, growth.whole_pieces(store.schema.room))
    return schema, rows, state | rings | {CURSORS_KEY: moment.cursors}


def _map_again(folder: _Folder, moment: _Moment) -> FolderRows:
    try:
        with reading(folder.path):
            runtime = folder.runtime_arrays()
            store = folder.private_store(may_be_cut=True)
            store.cursors[...] = moment.cursors
            _replay(store, moment.edits)
            rows = FolderRows(folder, moment, runtime, store)
    except (FormatError, OSError):
        raise changed(folder.path) from None
    if _inodes_of(store) != moment.inodes:
        raise changed(folder.path)
    return rows


def _signatures(path: Path, *names: str) -> list[Signature | None]:
    def signature(file: Path) -> Signature | None:
        with contextlib.suppress(FileNotFoundError):
            return signature_of(file.stat())
        return None

    return [signature(path / name) for name in names]


def _changes_of(folder: _Folder, runtime: dict[str, Array]) -> int | list[Signature | None]:
    """An older folder has no count. But an upgrade replaces its manifest, and an edit is logged."""
    return runtime[CHANGES_KEY].item() if CHANGES_KEY in runtime else folder.signatures()


def _blocks_of(store: Store) -> dict[int, PrivateBlock]:
    return store.allocation.blocks  # type: ignore[return-value]


def _inodes_of(store: Store) -> dict[int, int]:
    return {number: block.status.st_ino for number, block in _blocks_of(store).items()}


def _steady_cursors(path: Path, runtime: dict[str, Array]) -> tuple[Array, list[Array]]:
    """Copies of the cursors, and of the indices and values of a commit that is not finished."""
    length, *staged = (runtime[key] for key in JOURNAL_KEYS)

    def copies() -> list[Array]:
        lock.fence()
        cursors = runtime[CURSORS_KEY].copy()
        lock.fence()
        count = max(int(length[0]), 0)
        lock.fence()
        return [cursors, *(each[:count].copy() for each in staged)]

    deadline = time.monotonic() + _PATIENCE
    earlier = copies()
    while time.monotonic() < deadline:
        later = copies()
        if all(map(np.array_equal, earlier, later)):
            return later[0], later[1:]
        earlier = later
    raise StateError(f"{path} is written to without a pause, so it cannot be opened now")


def _steady_state(schema: Schema, runtime: dict[str, Array]) -> dict[str, Array]:
    """Copies of the parts' small arrays. A learner may be counting statistics in them."""
    keys = schema.entries.keys() & runtime.keys()
    copies = {key: runtime[key].copy() for key in keys}
    for _ in range(_TRIES_FOR_STEADY_STATE):
        lock.fence()
        busy = [key for key in keys if copies[key].tobytes() != runtime[key].tobytes()]
        if not busy:
            break
        copies |= {key: runtime[key].copy() for key in busy}
    return copies


def _edits_from(path: Path, start: int) -> bytes:
    with contextlib.suppress(FileNotFoundError), (path / LOG).open("rb") as log:
        log.seek(min(max(start, 0), log.seek(0, io.SEEK_END)))
        return log.read()
    return b""


def _finish_commit(store: Store, journal: list[Array]) -> None:
    store.arrays[JOURNAL_KEYS[0]][0] = 0
    store.initialize_runtime()
    with store.lock:
        store.commit(*journal)


def _replay(store: Store, edits: bytes) -> None:
    if store.checksums is not None:
        durability.apply_edits(store, io.BytesIO(edits), len(edits))


def _give_up_broken_rows(store: Store, path: Path) -> None:
    """As recovery does, but it checks only the rows that a write since the flush can have hit."""
    recovery.check_counters(store)
    flushed = own_array(store, FLUSHED)
    is_cut = any(block.status.st_size < len(block.array) for block in _blocks_of(store).values())
    if store.is_clean and (flushed == store.next).all() and not is_cut:
        return
    oldest = store.oldest.copy()
    if not is_cut and _has_only_appended(store):
        # The last flushed row is checked too, since the next one has to follow from it.
        store.oldest[:] = np.maximum(oldest, np.minimum(flushed, store.next) - 1)
    kept = recovery.whole_runs_of_envs(store, path)
    recovery.report_losses(store, kept, path)
    kept = [
        Run(first, run.stop) if run.first == first_checked else run
        for run, first, first_checked in zip(kept, oldest.tolist(), store.oldest, strict=True)
    ]
    store.cursors[...] = recovery.cursors_for(store, kept)


def _has_only_appended(store: Store) -> bool:
    """Whether no write has reused a slot or a byte, even one whose cursors missed the disk."""
    if not store.schema.grows or store.capacity[MAY_WRAP] or store.next.max() > store.max_length:
        return False
    if not store.bytes:
        return True
    # Bytes are reused from the oldest on.
    stop = np.minimum(store.oldest + UNSEEN_ROWS, np.minimum(own_array(store, FLUSHED), store.next))
    oldest_rows = positions_between(store.oldest, stop)
    return store.schema.room_grows and bool(store.bytes.are_sound(*oldest_rows).all())
