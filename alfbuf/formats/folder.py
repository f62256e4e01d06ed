"""Makes, opens and reshapes a store whose memory is the mapped files of a folder.

`open_store` takes one of three routes. It *creates* a folder that has no manifest. It *joins* one
that other buffers have open. Otherwise it *reopens* the folder as its only user, and that is when
the folder is recovered after a power cut, upgraded from an older version, or given new parts.

The manifest says which files count. So every change to the set of arrays first makes new files, and
then replaces the manifest in one step. A kill before that step leaves the folder as it was.
"""

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import torch

from alfbuf.engine.rate_limiter import RateLimiter
from alfbuf.errors import FormatError, InvalidValueError, StateError, UnsupportedError
from alfbuf.formats import (
    blocks,
    disk,
    durability,
    edit_log,
    mapping,
    migrations,
    recovery,
    repair,
    runtime_file,
)
from alfbuf.formats.description import Manifest, reading
from alfbuf.formats.disk import (
    BLOCK,
    BLOCK_DRAFT,
    LOG,
    MANIFEST,
    MANIFEST_DRAFT,
    RUNTIME,
    RUNTIME_DRAFT,
    STAGING_FOLDER,
)
from alfbuf.formats.folder_store import (
    LIMITER_KEY,
    block_descriptors,
    extra_array,
    is_on_disk,
    limiter_settings,
    main_block,
)
from alfbuf.formats.manifest import (
    block_numbers,
    folder_entries,
    keys_of_new_parts,
    new_manifest,
    publish_draft,
    read_manifest,
    write_draft,
)
from alfbuf.formats.same_buffer import require_same_buffer
from alfbuf.formats.state_dict import VERSION, check_constants, check_cursors
from alfbuf.store import layout, reshaping
from alfbuf.store.byte_ring import STALE
from alfbuf.store.layout import Allocation
from alfbuf.store.runtime import runtime_bytes
from alfbuf.store.schema import Schema
from alfbuf.store.store import Store, require_host
from alfbuf.system import choice, files
from alfbuf.system.memory import Memory

__all__ = [
    "BLOCK",
    "MANIFEST",
    "filling",
    "flush",
    "is_on_disk",
    "open_store",
    "read_description",
    "reshaped",
]

_HOST = torch.device("cpu")


def open_store(
    folder: Path, schema: Schema, device: torch.device, description: dict[str, Any], seed: int
) -> Store:
    """Opens the store in `folder`, or makes one there. Other processes may do the same at once.

    Args:
        description: describes the buffer that is wanted. A new folder keeps it in its manifest.
        seed: seeds the generator of a new folder.

    Raises:
        FormatError: if the folder is damaged, or holds a different buffer.
        StateError: if others have the folder open, and this buffer cannot share it with them.
    """
    require_host(schema, device, is_shared=True)
    folder = disk.user_path(folder)
    with disk.locked(folder):
        if not (folder / MANIFEST).exists():
            store = _create(folder, schema, description, seed)
        else:
            manifest = read_manifest(folder)
            with reading(folder / MANIFEST):
                require_same_buffer(folder, manifest, schema, description)
            if blocks.is_folder_unused(folder):
                store = _reopen(folder, schema, manifest, description)
                _adopt_limiter(store, description)
            else:
                store = _join(folder, schema, manifest, description)
        files.mark_used(main_block(store).descriptor)
    return store


@contextlib.contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yields a staging folder inside `folder`, in which the caller makes and fills a buffer.

    If the `with` block ends without an error, the buffer's files move up into `folder`, and the
    buffer stays usable. So `folder` holds either the whole buffer or none.

    Raises:
        InvalidValueError: if `folder` holds a buffer already.
    """
    folder = disk.user_path(folder)
    staging = folder / STAGING_FOLDER
    with disk.locked(folder):
        if (folder / MANIFEST).exists():
            raise InvalidValueError(f"{folder} holds a buffer already: load into a new folder")
        with _creating(folder):
            yield staging
            files.replace(staging / MANIFEST, folder / MANIFEST_DRAFT)
            files.sync_folder(folder)
            numbered = [file.name for file in blocks.numbered_files(staging).values()]
            for name in (BLOCK, LOG, RUNTIME, *numbered):
                files.replace(staging / name, folder / name)
            shutil.rmtree(staging)


def read_description(folder: Path) -> dict[str, Any]:
    """Returns the description of the folder's buffer, upgraded to the current version."""
    manifest = read_manifest(folder)
    with reading(folder / MANIFEST):
        return migrations.upgrade_description(manifest["version"], manifest["buffer"])


def flush(store: Store) -> None:
    """Calls `durability.flush`, and then raises a `StateError` if a block's file was deleted."""
    durability.flush(store)
    if not is_on_disk(store):
        return
    if any(os.fstat(descriptor).st_nlink == 0 for descriptor in block_descriptors(store)):
        raise StateError(
            f"the buffer's folder, its {BLOCK} or another of its files was deleted or replaced, so "
            "the rows will be gone when the buffer is. `save` them to a file"
        )


@contextlib.contextmanager
def reshaped(
    old: Store, schema: Schema, description: dict[str, Any]
) -> Iterator[tuple[Store, Callable[[], None]]]:
    """Yields a store with the fields of `schema`, and a function that makes it the folder's store.

    The new store shares the arrays that stay. Until that function is called, the folder holds
    `old`. When the `with` block ends, the files that the folder's store does not use are removed.
    The caller must hold the lock of `old`.

    Raises:
        StateError: if another buffer has the folder open.
    """
    folder = main_block(old).folder()

    def publish() -> None:
        publish_draft(folder)
        files.replace(folder / RUNTIME_DRAFT, folder / RUNTIME)

    with disk.locked(folder):
        if not files.is_only_user(main_block(old).descriptor):
            raise StateError(
                f"{folder} is open in another buffer, which would go on with the old fields: "
                "change them when every other buffer on it is gone"
            )
        edit_log.ensure_empty(old)  # Its edits name leaves by their indices, which will change.
        try:
            new = _with_all_arrays(folder, old, schema, RUNTIME_DRAFT)
            runtime_file.stamp(folder, RUNTIME_DRAFT)
            write_draft(folder, _manifest_of(new, description))
            yield new, publish
        finally:
            files.remove(folder / RUNTIME_DRAFT)
            files.remove(folder / MANIFEST_DRAFT)
            blocks.remove_all_but(folder, block_numbers(read_manifest(folder)))


@contextlib.contextmanager
def _creating(folder: Path) -> Iterator[None]:
    """Clears away a creation that was killed, and publishes the manifest after the `with` block.

    The caller must write the manifest's draft before it makes any block in `folder`. So blocks
    beside a draft are from a killed creation, while blocks with no draft have lost their manifest.
    """
    has_blocks = (folder / BLOCK).exists() or blocks.numbered_files(folder)
    if has_blocks and not (folder / MANIFEST_DRAFT).exists():
        raise FormatError(f"{folder} has {BLOCK} or other blocks, but its {MANIFEST} is missing")
    _remove_unfinished(folder)
    try:
        yield
    except BaseException:
        _remove_unfinished(folder)
        raise
    publish_draft(folder)
    files.sync_folder(folder.resolve().parent)


def _remove_unfinished(folder: Path) -> None:
    """Removes all that a creation has made. The draft goes last, in case this is killed too."""
    shutil.rmtree(folder / STAGING_FOLDER, ignore_errors=True)
    blocks.remove_all_but(folder, ())
    for name in (BLOCK, LOG, RUNTIME, MANIFEST_DRAFT):
        files.remove(folder / name)


def _create(folder: Path, schema: Schema, description: dict[str, Any], seed: int) -> Store:
    """Makes an empty store in a folder that has no manifest."""
    entries = folder_entries(schema)
    places = layout.lay_out(schema, entries, may_interleave=False)
    sizes = layout.block_sizes(schema, entries, places)
    salts = range(len(schema.data_keys))
    with _creating(folder):
        write_draft(folder, new_manifest(schema, description, places, salts))
        mapped: dict[int, Memory] = {}
        for number in sorted(sizes):
            mapped[number] = blocks.create(folder, number, sizes[number])
        runtime = runtime_file.create(folder / RUNTIME, schema)
        allocation = Allocation(mapped, places, runtime, runtime_file.HEADER_BYTES, salts)
        store = Store(schema, _HOST, allocation)
        store.initialize(seed)
        # This maps the files a second time, which may fail. So it must come before the manifest.
        store.registered_tensors()
        extra_array(store, LIMITER_KEY)[:] = limiter_settings(description)
        flush(store)
        runtime_file.stamp(folder)
    return store


def _join(folder: Path, schema: Schema, manifest: Manifest, description: dict[str, Any]) -> Store:
    """Opens a folder that other buffers have open, and shares their lock. It changes nothing."""
    reason = choice.why_not_shared()
    if reason:
        raise UnsupportedError(f"{folder} is open already, and {reason}")
    runtime_file.require_joinable(folder, is_current_format=manifest["version"] == VERSION)
    with reading(folder):
        missing = keys_of_new_parts(manifest, schema, description) - manifest["arrays"].keys()
        if missing:
            raise StateError(
                f"{folder} is in use, so it cannot gain {sorted(missing)}: open it with these "
                "parts when every other buffer on it is gone, or with read_only=True"
            )
        schema, allocation = mapping.map_allocation(folder, manifest, schema)
    allocation.runtime = runtime_file.map_shared(folder / RUNTIME)
    allocation.runtime_offset = runtime_file.HEADER_BYTES
    if len(allocation.runtime.array) < allocation.runtime_offset + runtime_bytes(schema):
        raise FormatError(f"{folder / RUNTIME} was cut short while in use")
    return Store(schema, _HOST, allocation)


def _reopen(folder: Path, schema: Schema, manifest: Manifest, description: dict[str, Any]) -> Store:
    """Opens a folder that nobody has open, and recovers it or adds arrays to it if that is needed.

    It makes a new runtime file, so no lock or lease of an earlier process is left.
    """
    has_checksums = migrations.has_checksums(manifest["version"])
    is_trusted = has_checksums and runtime_file.is_stamped(folder)
    needs_recovery = has_checksums and not is_trusted

    # Map the arrays that the folder has, and check their rows before anything is given up.
    with reading(folder):
        may_lack = keys_of_new_parts(manifest, schema, description)
        old = _map_as_stored(folder, manifest, schema, may_lack, may_be_truncated=needs_recovery)
        if needs_recovery:
            kept = _check_rows(folder, old)
            recovery.discard_journal(old)

    store = _with_all_arrays(folder, old, schema, RUNTIME)
    if is_trusted:  # The new runtime file has no stamp, and a kill must not lose the old one.
        runtime_file.stamp(folder)
    store.initialize_runtime()
    with store.lock, reading(folder):
        check_constants(schema, store.arrays, str(folder))
        if is_trusted:
            edit_log.apply_pending(store)
        if needs_recovery:
            recovery.recover(store, kept)
        check_cursors(store.cursors, store.max_length)
        if store.allocation.places != old.allocation.places:
            has_new_parts = not may_lack.issubset(old.entries)
            _publish_added_arrays(
                folder, old, store, manifest, description if has_new_parts else None
            )
        if not has_checksums:  # The rows have just got checksums, but their episodes are unchecked.
            recovery.recover(store, _check_rows(folder, store))
        _require_intact_metadata(folder, store)
        mapping.trim_files(folder, store)
        store.refresh_has_drops()
        store.restart_episodes()
    runtime_file.stamp(folder)
    return store


def _map_as_stored(
    folder: Path,
    manifest: Manifest,
    schema: Schema,
    may_lack: Collection[str],
    may_be_truncated: bool,
) -> Store:
    """Returns a store of the arrays that the manifest lists, with their disk space reserved."""
    if 0 not in block_numbers(manifest):  # A repair has moved every array out of block 0.
        # Mapping checks the manifest. A damaged one must not cost block 0 its contents.
        mapping.map_allocation(folder, manifest, schema, may_lack, may_be_truncated)
        _empty_block_0(folder)
    store = mapping.map_store(folder, manifest, schema, may_lack, may_be_truncated)
    mapping.reserve_arrays(folder, store)
    return store


def _check_rows(folder: Path, store: Store) -> list[recovery.Run]:
    """Replays the edit log, returns the rows that each env can keep, and logs what is lost."""
    recovery.replay_log(store)
    kept = recovery.runs_to_keep(store, folder)
    recovery.report_losses(store, kept, folder)
    return kept


def _empty_block_0(folder: Path) -> None:
    """Replaces block 0 with a tiny file. Shortening it would crash a reader that has it mapped."""
    if blocks.size_of(folder, 0) > layout.ALIGNMENT:
        disk.reserve_file(folder / BLOCK_DRAFT, layout.ALIGNMENT)
        shutil.copymode(folder / BLOCK, folder / BLOCK_DRAFT)
        disk.sync_file(folder / BLOCK_DRAFT)
        files.replace(folder / BLOCK_DRAFT, folder / BLOCK)


def _with_all_arrays(folder: Path, old: Store, schema: Schema, runtime_name: str) -> Store:
    """Returns a store with every array of `schema`, and a new runtime file called `runtime_name`.

    It shares the arrays that `old` has, and makes new blocks for the others. The manifest is not
    changed, so those blocks do not count yet.
    """
    schema = reshaping.with_sizes_of(old, schema)
    runtime = runtime_file.create(folder / runtime_name, schema)
    create_block = functools.partial(blocks.create, folder)
    allocation = reshaping.reshaped_allocation(
        old, schema, folder_entries(schema), create_block, runtime, runtime_file.HEADER_BYTES
    )
    store = Store(schema, _HOST, allocation)
    reshaping.fill_new_arrays(old, store)
    return store


def _publish_added_arrays(
    folder: Path,
    old: Store,
    store: Store,
    manifest: Manifest,
    new_description: dict[str, Any] | None,
) -> None:
    """Fills the arrays that were added for a newer version or new parts, and lists them.

    The caller must hold the lock of `store`, which has those arrays beside the ones of `old`.

    Args:
        new_description: the description to store from now on, or None to keep the manifest's.
    """
    migrations.fill_added_arrays(old, store, manifest)
    if store.bytes:
        store.bytes.ends[:] = STALE
    flush(store)
    description = new_description or manifest["buffer"]
    if not new_description and store.schema.room_grows:
        description = description | {"max_bytes": None}
    write_draft(folder, _manifest_of(store, description))
    publish_draft(folder)
    reshaping.free_old_arrays(old, store)


def _manifest_of(store: Store, description: dict[str, Any]) -> Manifest:
    return new_manifest(store.schema, description, store.allocation.places, store.allocation.salts)


def _require_intact_metadata(folder: Path, store: Store) -> None:
    if not repair.has_intact_metadata(store):
        raise FormatError(
            f"{folder} has damaged metadata. alfbuf.load(folder, repair=True) gives that up, "
            "and keeps the rows"
        )


def _adopt_limiter(store: Store, description: dict[str, Any]) -> None:
    """Records the limiter's settings. If they are new, neither writers nor learners start ahead."""
    stored_settings = extra_array(store, LIMITER_KEY)
    settings = limiter_settings(description)
    has_limiter = any(settings)
    if has_limiter and (stored_settings != settings).any():
        rate_limiter = RateLimiter(
            settings.ratio,
            int(settings.min_size),
            settings.tolerance,
            store.state["drawn"],
            store.runtime.arrays["limiter"],
        )
        rate_limiter.rebalance(int(store.next.sum()))
    stored_settings[:] = settings
