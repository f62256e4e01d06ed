"""A store whose memory is the files of a folder, mapped by every process that opens it.

The manifest says which files count. So a change of the arrays makes new files, and then replaces
the manifest in one step.
"""

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from alfbuf.engine.rate_limiter import RateLimiter
from alfbuf.errors import FormatError, InvalidValueError, StateError, UnsupportedError
from alfbuf.formats import (
    blocks,
    disk,
    durability,
    mapping,
    migrations,
    recovery,
    repair,
    runtime_file,
)
from alfbuf.formats.description import reading
from alfbuf.formats.disk import (
    BLOCK,
    BLOCK_DRAFT,
    FILLING,
    LOG,
    MANIFEST,
    MANIFEST_DRAFT,
    RUNTIME,
    RUNTIME_DRAFT,
)
from alfbuf.formats.durability import is_on_disk, main_block
from alfbuf.formats.manifest import (
    entries_of,
    keys_to_gain,
    publish_draft,
    read_manifest,
    require_same_buffer,
    write_as_draft,
    write_draft,
)
from alfbuf.formats.state_dict import VERSION, check_constants, check_cursors
from alfbuf.store import layout, reshaping
from alfbuf.store.byte_ring import STALE
from alfbuf.store.layout import Allocation
from alfbuf.store.runtime import runtime_bytes
from alfbuf.store.schema import JOURNAL_KEYS, Schema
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
    "read_manifest",
    "repair_rows",
    "reshaped",
]

_HOST = torch.device("cpu")


def open_store(
    folder: Path, schema: Schema, device: torch.device, description: dict[str, Any], seed: int
) -> Store:
    """Opens the store in `folder`, or makes one there. Other processes may be doing the same."""
    require_host(schema, device, is_shared=True)
    folder = disk.user_path(folder)
    with disk.locked(folder):
        if not (folder / MANIFEST).exists():
            store = _create(folder, schema, description, seed)
        else:
            manifest = read_manifest(folder)
            with reading(folder / MANIFEST):
                require_same_buffer(folder, manifest, schema, description)
            if _is_unused(folder):
                store = _reopen(folder, schema, manifest, description)
                _take_up_limiter(store, description)
            else:
                store = _join(folder, schema, manifest, description)
        files.mark_used(main_block(store).descriptor)
    return store


@contextlib.contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """A place to make a buffer in. Only if the block ends well does it become that of `folder`."""
    folder = disk.user_path(folder)
    with disk.locked(folder):
        if (folder / MANIFEST).exists():
            raise InvalidValueError(f"{folder} holds a buffer already: load into a new folder")
        with _creating(folder):
            yield folder / FILLING
            files.replace(folder / FILLING / MANIFEST, folder / MANIFEST_DRAFT)
            files.sync_folder(folder)
            numbered = [file.name for file in blocks.numbered_files(folder / FILLING).values()]
            for name in (BLOCK, LOG, RUNTIME, *numbered):
                files.replace(folder / FILLING / name, folder / name)
            shutil.rmtree(folder / FILLING)


def read_description(folder: Path) -> dict[str, Any]:
    """Of the buffer that opening the folder gives."""
    manifest = read_manifest(folder)
    with reading(folder / MANIFEST):
        return migrations.upgrade_description(manifest["version"], manifest["buffer"])


def flush(store: Store) -> None:
    """As `durability.flush`, and it raises if the rows lie in a file that has no name left."""
    durability.flush(store)
    mapped: list[Any] = [*store.allocation.blocks.values()] if is_on_disk(store) else []
    if not all(os.fstat(block.descriptor).st_nlink for block in mapped):
        raise StateError(
            f"the buffer's folder, its {BLOCK} or another of its files was deleted or replaced, so "
            "the rows will be gone when the buffer is. `save` them to a file"
        )


@contextlib.contextmanager
def reshaped(
    old: Store, schema: Schema, description: dict[str, Any]
) -> Iterator[tuple[Store, Callable[[], None]]]:
    """Under the lock: a store with other fields, and the call that makes it the folder's.

    Until that call, the folder holds `old`. The end of the block removes the files that lost.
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
        durability.forget_edits(old)  # since they name leaves by their indices
        try:
            new = _with_new_arrays(folder, old, schema, RUNTIME_DRAFT)
            runtime_file.stamp(folder, RUNTIME_DRAFT)
            write_draft(
                folder, new.schema, description, new.allocation.places, new.allocation.salts
            )
            yield new, publish
        finally:
            files.remove(folder / RUNTIME_DRAFT)
            files.remove(folder / MANIFEST_DRAFT)
            blocks.remove_others(folder, _numbers_in(read_manifest(folder)))


def repair_rows(folder: Path, schema: Schema, keep_values: bool) -> None:
    """Checks every row, and mends the folder if any is broken. A kill leaves it as it was.

    Args:
        schema: it needs the data and the episodes' arrays, and not those of other parts.
        keep_values: take flushed rows as they are, whatever their checksums say.
    """
    with disk.locked(folder), reading(folder):
        manifest = read_manifest(folder)
        if not _is_unused(folder):
            raise StateError(f"{folder} is in use: repair it when every buffer on it is gone")
        if not migrations.has_checksums(manifest["version"]) or _is_whole(folder, schema, manifest):
            return
        try:
            mended = _mend_a_copy(folder, schema, manifest, keep_values)
            files.remove(folder / RUNTIME)
            write_as_draft(folder, mended)
            publish_draft(folder)
        finally:
            blocks.remove_others(folder, _numbers_in(read_manifest(folder)))


def _is_whole(folder: Path, schema: Schema, manifest: dict[str, Any]) -> bool:
    """It also empties the log, whose edits would not fit the rows once those are mended."""
    store = mapping.map_store(folder, manifest, schema, may_be_cut=True)
    mapping.reserve_arrays(folder, store)
    recovery.replay_log(store)
    durability.empty_log(store)
    return repair.is_whole(store)


def _mend_a_copy(
    folder: Path, schema: Schema, manifest: dict[str, Any], keep_values: bool
) -> dict[str, Any]:
    """Gives the manifest of the mended blocks, which have new numbers."""
    numbers = _numbers_in(manifest)
    shift = max(numbers) + 1
    for number in numbers:
        copy = blocks.created(folder, number + shift, blocks.size_of(folder, number))
        copy.array[:] = blocks.mapped(folder, number).array
    arrays = {
        key: listing | {"block": listing.get("block", 0) + shift}
        for key, listing in manifest["arrays"].items()
    }
    mended = manifest | {"arrays": arrays}
    store = mapping.map_store(folder, mended, schema)
    store.arrays[JOURNAL_KEYS[0]][0] = 0
    store.initialize_runtime()
    with store.lock:
        repair.mend(store, keep_values)
    for number in numbers:  # The store lacks the blocks of the other parts.
        disk.sync_file(blocks.file_of(folder, number + shift))
    return mended


def _empty_block_0(folder: Path) -> None:
    """After a repair has moved its arrays. It is replaced, since a reader may have it mapped."""
    if blocks.size_of(folder, 0) > layout.ALIGNMENT:
        disk.reserve_file(folder / BLOCK_DRAFT, layout.ALIGNMENT)
        shutil.copymode(folder / BLOCK, folder / BLOCK_DRAFT)
        disk.sync_file(folder / BLOCK_DRAFT)
        files.replace(folder / BLOCK_DRAFT, folder / BLOCK)


def _numbers_in(manifest: dict[str, Any]) -> set[int]:
    return {listing.get("block", 0) for listing in manifest["arrays"].values()}


def _is_unused(folder: Path) -> bool:
    blocks.size_of(folder, 0)  # which says if it is missing
    with disk.opened(folder / BLOCK, os.O_RDWR) as block:
        return files.is_unused(block)


@contextlib.contextmanager
def _creating(folder: Path) -> Iterator[None]:
    """The manifest is drafted first and named last, so a killed creation is known by the draft."""

    def clear() -> None:
        shutil.rmtree(folder / FILLING, ignore_errors=True)
        blocks.remove_others(folder, ())
        for name in (BLOCK, LOG, RUNTIME, MANIFEST_DRAFT):
            files.remove(folder / name)

    has_blocks = (folder / BLOCK).exists() or blocks.numbered_files(folder)
    if has_blocks and not (folder / MANIFEST_DRAFT).exists():
        raise FormatError(f"{folder} has {BLOCK} or other blocks, but its {MANIFEST} is missing")
    clear()
    try:
        yield
    except BaseException:
        clear()
        raise
    publish_draft(folder)
    files.sync_folder(folder.resolve().parent)


def _create(folder: Path, schema: Schema, description: dict[str, Any], seed: int) -> Store:
    entries = entries_of(schema)
    places = layout.lay_out(schema, entries, may_interleave=False)
    sizes = layout.block_sizes(schema, entries, places)
    salts = range(len(schema.data_keys))
    with _creating(folder):
        write_draft(folder, schema, description, places, salts)
        mapped: dict[int, Memory] = {n: blocks.created(folder, n, sizes[n]) for n in sorted(sizes)}
        runtime = runtime_file.created(folder / RUNTIME, schema)
        store = Store(
            schema, _HOST, Allocation(mapped, places, runtime, runtime_file.HEADER_BYTES, salts)
        )
        store.initialize(seed)
        store.registered_tensors()  # maps the files again, which may be what fails
        limiter = durability.limiter_settings(description)
        durability.own_array(store, durability.LIMITER)[:] = limiter
        flush(store)
        runtime_file.stamp(folder)
    return store


def _reopen(
    folder: Path, schema: Schema, manifest: dict[str, Any], description: dict[str, Any]
) -> Store:
    """For the only user of a folder: nothing that earlier processes left in it is still live."""
    has_checksums = migrations.has_checksums(manifest["version"])
    is_trusted = has_checksums and runtime_file.is_stamped(folder)
    needs_recovery = has_checksums and not is_trusted
    with reading(folder):
        may_lack = keys_to_gain(manifest, schema, description)
        if 0 not in _numbers_in(manifest):
            mapping.map_allocation(
                folder, manifest, schema, may_lack, needs_recovery
            )  # which checks it
            _empty_block_0(folder)
        old = mapping.map_store(folder, manifest, schema, may_lack, needs_recovery)
        mapping.reserve_arrays(folder, old)
        if needs_recovery:
            kept = _check_rows(old, folder)
            old.arrays[JOURNAL_KEYS[0]][0] = 0  # its pages may be of different times
    store = _with_new_arrays(folder, old, schema, RUNTIME)
    if is_trusted:
        runtime_file.stamp(folder)
    store.initialize_runtime()
    with store.lock, reading(folder):
        check_constants(schema, store.arrays, str(folder))
        if is_trusted:
            durability.apply_log(store)
        if needs_recovery:
            recovery.recover(store, kept)
        check_cursors(store.cursors, store.max_length)
        if store.allocation.places != old.allocation.places:
            has_gained = not may_lack.issubset(old.entries)
            _migrate(folder, old, store, manifest, description if has_gained else None)
        if not has_checksums:  # it has them now, and its index is still to be checked
            recovery.recover(store, _check_rows(store, folder))
        if not repair.has_whole_metadata(store):
            raise FormatError(
                f"{folder} has damaged metadata. alfbuf.load(folder, repair=True) gives that up, "
                "and keeps the rows"
            )
        mapping.trim_files(folder, store)
        store.look_for_drops()
        store.restart_episodes()
    runtime_file.stamp(folder)
    return store


def _check_rows(store: Store, folder: Path) -> list[recovery.Run]:
    kept = recovery.runs_to_keep(store, folder)
    recovery.report_losses(store, kept, folder)
    return kept


def _join(
    folder: Path, schema: Schema, manifest: dict[str, Any], description: dict[str, Any]
) -> Store:
    if reason := choice.why_not_shared():
        raise UnsupportedError(f"{folder} is open already, and {reason}")
    runtime_file.require_joinable(folder, is_current=manifest["version"] == VERSION)
    with reading(folder):
        gained = keys_to_gain(manifest, schema, description) - manifest["arrays"].keys()
        if gained:
            raise StateError(
                f"{folder} is in use, so it cannot gain {sorted(gained)}: open it with these parts "
                "when every other buffer on it is gone, or with read_only=True"
            )
        schema, allocation = mapping.map_allocation(folder, manifest, schema)
    allocation.runtime = runtime_file.mapped(folder / RUNTIME)
    allocation.runtime_offset = runtime_file.HEADER_BYTES
    if len(allocation.runtime.array) < allocation.runtime_offset + runtime_bytes(schema):
        raise FormatError(f"{folder / RUNTIME} was cut short while in use")
    return Store(schema, _HOST, allocation)


def _with_new_arrays(folder: Path, old: Store, schema: Schema, runtime_name: str) -> Store:
    """A store with all the arrays of `schema`, and a new live file. The manifest is not changed."""
    schema = reshaping.with_sizes_of(old, schema)
    runtime = runtime_file.created(folder / runtime_name, schema)
    new_block = functools.partial(blocks.created, folder)
    entries = entries_of(schema)
    allocation = reshaping.reshaped_allocation(
        old, schema, entries, new_block, runtime, runtime_file.HEADER_BYTES
    )
    store = Store(schema, _HOST, allocation)
    reshaping.fill_new_arrays(old, store)
    return store


def _migrate(
    folder: Path,
    old: Store,
    store: Store,
    manifest: dict[str, Any],
    description: dict[str, Any] | None,
) -> None:
    """Makes the arrays that were added to an older folder, or for new parts, count."""
    migrations.fill_added_arrays(old, store, manifest)
    if store.bytes:
        store.bytes.ends[:] = STALE
    flush(store)
    room = {"max_bytes": None} if store.schema.room_grows else {}
    description = description or manifest["buffer"] | room
    write_draft(folder, store.schema, description, store.allocation.places, store.allocation.salts)
    publish_draft(folder)
    reshaping.free_old_arrays(old, store)


def _take_up_limiter(store: Store, description: dict[str, Any]) -> None:
    """Under a limiter other than the last one, neither side starts ahead."""
    last = durability.own_array(store, durability.LIMITER)
    settings = durability.limiter_settings(description)
    if any(settings) and (last != settings).any():
        ratio, min_size, tolerance = settings
        rate_limiter = RateLimiter(
            ratio, int(min_size), tolerance, store.state["drawn"], store.runtime.arrays["limiter"]
        )
        rate_limiter.rebalance(int(store.next.sum()))
    last[:] = settings
