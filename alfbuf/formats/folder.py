"""A store whose memory is a file in a folder, mapped by every process that opens it."""

import contextlib
import copy
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from alfbuf.engine.pace import Pace
from alfbuf.errors import FormatError, InvalidValueError, StateError, UnsupportedError
from alfbuf.formats import disk, durability, migrations, recovery, repair
from alfbuf.formats.description import reading
from alfbuf.formats.disk import BLOCK, BLOCK_DRAFT, FILLING, LIVE, LOG, MANIFEST, MANIFEST_DRAFT
from alfbuf.formats.durability import Block, edit_rows, is_on_disk
from alfbuf.formats.manifest import (
    Layout,
    complete_layout,
    publish_draft,
    read_manifest,
    require_same_buffer,
    stored_layout,
    write_draft,
)
from alfbuf.formats.state_dict import VERSION, check_constants, check_cursors
from alfbuf.store.live import LIVE_VERSION, live_bytes
from alfbuf.store.schema import JOURNAL_KEYS, Schema
from alfbuf.store.store import Home, Store, require_host
from alfbuf.system import choice, files
from alfbuf.system.memory import SharedMemory, private_memory

__all__ = [
    "BLOCK",
    "MANIFEST",
    "edit_rows",
    "filling",
    "flush",
    "is_on_disk",
    "open_store",
    "read_manifest",
    "repair_rows",
]

# The live file starts with its version and then the stamp, each padded with zeros.
_STAMP_AT = 32
_LIVE_AT = 256


def open_store(
    folder: Path, schema: Schema, device: torch.device, description: dict[str, Any], seed: int
) -> Store:
    """Opens the store in `folder`, or makes one there. Other processes may be doing the same."""
    require_host(device)
    folder = disk.user_path(folder)
    with disk.locked(folder):
        if not (folder / MANIFEST).exists():
            store = _create(folder, schema, description, seed)
        else:
            manifest = read_manifest(folder)
            with reading(folder / MANIFEST):
                require_same_buffer(folder, manifest, schema, description)
                layout = stored_layout(folder, manifest, schema)
            if _is_unused(folder):
                store = _reopen(folder, schema, manifest, layout)
                _take_up_limiter(store, description)
            else:
                store = _join(folder, schema, manifest, layout)
        assert store.home
        files.mark_used(store.home.block.descriptor)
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
            for name in (BLOCK, LOG, LIVE):
                files.replace(folder / FILLING / name, folder / name)
            shutil.rmtree(folder / FILLING)


def flush(store: Store) -> None:
    """As `durability.flush`, and it raises if the rows lie in a file that has no name left."""
    durability.flush(store)
    if store.home and is_on_disk(store) and not os.fstat(store.home.block.descriptor).st_nlink:
        raise StateError(
            f"the buffer's folder or its {BLOCK} was deleted or replaced, so the rows will be gone "
            "when the buffer is. `save` them to a file"
        )


def repair_rows(folder: Path, schema: Schema, keep_values: bool) -> None:
    """Checks every row, and mends the folder if any is broken. A kill leaves it as it was.

    Args:
        schema: it needs the data and the episodes' arrays, and not those of other parts.
        keep_values: take flushed rows as they are, whatever their checksums say.
    """
    with disk.locked(folder), reading(folder):
        manifest = read_manifest(folder)
        layout = stored_layout(folder, manifest, schema)
        if not _is_unused(folder):
            raise StateError(f"{folder} is in use: repair it when every buffer on it is gone")
        if not migrations.has_checksums(manifest["version"]) or _is_whole(folder, schema, layout):
            return
        try:
            _mend_a_copy(folder, schema, layout, keep_values)
            files.remove(folder / LIVE)
            files.replace(folder / BLOCK_DRAFT, folder / BLOCK)
        finally:
            with contextlib.suppress(OSError):
                (folder / BLOCK_DRAFT).unlink()
        files.sync_folder(folder)


def _is_whole(folder: Path, schema: Schema, layout: Layout) -> bool:
    """It also empties the log, whose edits would not fit the rows once those are mended."""
    store = _map_to_check(folder, BLOCK, schema, layout)
    recovery.replay_log(store)
    durability.empty_log(store)
    return repair.is_whole(store)


def _mend_a_copy(folder: Path, schema: Schema, layout: Layout, keep_values: bool) -> None:
    with (folder / BLOCK).open("rb") as block, (folder / BLOCK_DRAFT).open("wb") as draft:
        disk.reserve(draft.fileno(), os.fstat(block.fileno()).st_size, folder)
        shutil.copyfileobj(block, draft)
    shutil.copymode(folder / BLOCK, folder / BLOCK_DRAFT)
    store = _map_to_check(folder, BLOCK_DRAFT, schema, layout)
    store.arrays[JOURNAL_KEYS[0]][0] = 0
    store.initialize_live()
    with store.lock:
        repair.mend(store, keep_values)


def _is_unused(folder: Path) -> bool:
    with disk.opened(folder / BLOCK, os.O_RDWR) as block:
        return files.is_unused(block)


@contextlib.contextmanager
def _creating(folder: Path) -> Iterator[None]:
    """The manifest is drafted first and named last, so a killed creation is known by the draft."""

    def clear() -> None:
        shutil.rmtree(folder / FILLING, ignore_errors=True)
        for name in (BLOCK, LOG, LIVE, MANIFEST_DRAFT):
            files.remove(folder / name)

    if (folder / BLOCK).exists() and not (folder / MANIFEST_DRAFT).exists():
        raise FormatError(f"{folder} has {BLOCK}, but its {MANIFEST} is missing")
    clear()
    try:
        yield
    except BaseException:
        clear()
        raise
    publish_draft(folder)
    files.sync_folder(folder.resolve().parent)


def _create(folder: Path, schema: Schema, description: dict[str, Any], seed: int) -> Store:
    layout = complete_layout(schema, Layout({}, 0))
    with _creating(folder):
        write_draft(folder, schema, description, layout)
        store = _map_alone(folder, schema, layout)
        store.initialize(seed)
        store.registered_tensors()  # maps the files again, which may be what fails
        limiter = durability.limiter_settings(description)
        durability.own_array(store, durability.LIMITER)[:] = limiter
        flush(store)
        _set_stamp(folder, _stamp(folder))
    return store


def _reopen(folder: Path, schema: Schema, manifest: dict[str, Any], stored: Layout) -> Store:
    """For the only user of a folder: nothing that earlier processes left in it is still live."""
    has_checksums = migrations.has_checksums(manifest["version"])
    stamp = _stamp(folder)
    is_trusted = has_checksums and _live_header(folder)[_STAMP_AT:] == stamp
    needs_recovery = has_checksums and not is_trusted
    if needs_recovery:
        with reading(folder):
            kept = _check_rows(_map_to_check(folder, BLOCK, schema, stored), folder)
    layout = complete_layout(schema, stored)
    store = _map_alone(folder, schema, layout)
    if is_trusted:
        _set_stamp(folder, stamp)
    if needs_recovery:
        store.arrays[JOURNAL_KEYS[0]][0] = 0  # its pages may be of different times
    store.initialize_live()
    with store.lock, reading(folder):
        check_constants(schema, store.arrays, str(folder))
        if is_trusted:
            durability.apply_log(store)
        if needs_recovery:
            recovery.recover(store, kept)
        check_cursors(store.cursors, store.max_length)
        if manifest["version"] < VERSION:
            _migrate(folder, store, manifest, layout)
        if not has_checksums:  # it has them now, and its index is still to be checked
            recovery.recover(store, _check_rows(store, folder))
        if not repair.has_whole_metadata(store):
            raise FormatError(
                f"{folder} has damaged metadata. alfbuf.load(folder, repair=True) gives that up, "
                "and keeps the rows"
            )
        store.look_for_drops()
        store.restart_episodes()
    _set_stamp(folder, stamp)
    return store


def _check_rows(store: Store, folder: Path) -> list[recovery.Run]:
    kept = recovery.runs_to_keep(store, folder)
    recovery.report_losses(store, kept, folder)
    return kept


def _join(folder: Path, schema: Schema, manifest: dict[str, Any], layout: Layout) -> Store:
    if reason := choice.why_not_shared():
        raise UnsupportedError(f"{folder} is open already, and {reason}")
    if manifest["version"] < VERSION or _live_header(folder)[:_STAMP_AT] != _live_version():
        raise StateError(
            f"{folder} is open in another release of alfbuf or under another ALFBUF_SYSTEM, or its "
            f"{LIVE} was removed while in use: it can be opened when those processes have closed it"
        )
    boot = files.boot_id()
    if boot and not _live_header(folder)[_STAMP_AT:].startswith(boot.encode()):
        raise StateError(
            f"{folder} is open on another machine, whose memory this one cannot share. Use a "
            "folder for each machine, or alfbuf.distributed.ShardedReplay"
        )
    return _map(folder, schema, layout)


def _migrate(folder: Path, store: Store, manifest: dict[str, Any], layout: Layout) -> None:
    migrations.fill_added_arrays(store, manifest)
    flush(store)
    write_draft(folder, store.schema, manifest["buffer"], layout)
    publish_draft(folder)


def _map_alone(folder: Path, schema: Schema, layout: Layout) -> Store:
    """Maps the block with a new live file."""
    files.remove(folder / LIVE)
    _reserve(folder / BLOCK, layout.size)
    _reserve(folder / LIVE, _LIVE_AT + live_bytes(schema))
    return _map(folder, schema, layout)


def _map(folder: Path, schema: Schema, layout: Layout) -> Store:
    block = _map_block(folder, BLOCK)
    live = SharedMemory.over(files.open_file(folder / LIVE, os.O_RDWR))
    return Store(schema, torch.device("cpu"), Home(block, layout.places, live, _LIVE_AT))


class _UnsharedLive(SharedMemory):
    """Stands in for the live file, in a store that no other process will see."""

    def __init__(self, schema: Schema) -> None:
        self.array = private_memory(live_bytes(schema))


def _map_to_check(folder: Path, block_name: str, schema: Schema, stored: Layout) -> Store:
    """A store of only the arrays that the folder has now, which leaves the live file alone."""
    schema = copy.copy(schema)
    schema.entries = {key: entry for key, entry in schema.entries.items() if key in stored.places}
    _reserve(folder / block_name, stored.size)
    home = Home(_map_block(folder, block_name), stored.places, _UnsharedLive(schema), 0)
    return Store(schema, torch.device("cpu"), home)


def _map_block(folder: Path, name: str) -> Block:
    if not (folder / LOG).exists():
        (folder / LOG).touch()
        files.sync_folder(folder)
    block = Block.over(files.open_file(folder / name, os.O_RDWR))
    return block.with_log(files.open_file(folder / LOG, os.O_RDWR))


def _reserve(file: Path, size: int) -> None:
    """A copy of a folder may have holes, which get their space here."""
    with disk.opened(file, os.O_RDWR | os.O_CREAT) as descriptor:
        disk.reserve(descriptor, size, file.parent)


def _live_version() -> bytes:
    return f"alfbuf live {LIVE_VERSION} {choice.NAME}".encode().ljust(_STAMP_AT, b"\0")


def _live_header(folder: Path) -> bytes:
    with contextlib.suppress(FileNotFoundError), (folder / LIVE).open("rb") as file:
        return file.read(_LIVE_AT)
    return b""


def _stamp(folder: Path) -> bytes:
    """While this stays the same, the kernel has lost none of the block's pages."""
    boot = files.boot_id() or os.urandom(16).hex()
    block = (folder / BLOCK).stat()
    return f"{boot} {block.st_dev} {block.st_ino}".encode().ljust(_LIVE_AT - _STAMP_AT, b"\0")


def _set_stamp(folder: Path, stamp: bytes) -> None:
    with (folder / LIVE).open("r+b") as file:
        file.write(_live_version() + stamp)


def _take_up_limiter(store: Store, description: dict[str, Any]) -> None:
    """Under a limiter other than the last one, neither side starts ahead."""
    last = durability.own_array(store, durability.LIMITER)
    settings = durability.limiter_settings(description)
    if any(settings) and (last != settings).any():
        ratio, min_size, tolerance = settings
        pace = Pace(
            ratio, int(min_size), tolerance, store.state["drawn"], store.live.arrays["limiter"]
        )
        pace.forgive(int(store.next.sum()))
    last[:] = settings
