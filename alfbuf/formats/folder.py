"""A store whose memory is a file in a folder, mapped by every process that opens it."""

import contextlib
import json
import os
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from alfbuf.engine.pace import Pace
from alfbuf.errors import FormatError, InvalidValueError, StateError, UnsupportedError
from alfbuf.formats import disk, durability
from alfbuf.formats.description import MAX_HEADER_BYTES, check_version, reading
from alfbuf.formats.durability import Block, edit_rows, flush, is_on_disk
from alfbuf.formats.state_dict import check_constants, check_cursors
from alfbuf.specs import dtype_name
from alfbuf.store.index import CURSORS
from alfbuf.store.live import LIVE_VERSION, live_bytes
from alfbuf.store.schema import CHECKSUMS_KEY, JOURNAL_KEYS, STATE, Entry, Kind, Place, Schema
from alfbuf.store.store import Home, Store, require_host
from alfbuf.system import choice, files
from alfbuf.system.memory import SharedMemory

__all__ = ["edit_rows", "filling", "flush", "is_on_disk", "open_store", "read_manifest"]

VERSION = 2
MANIFEST, BLOCK, LOG, LIVE = "alfbuf.json", "alfbuf.bin", "alfbuf.edits", "alfbuf.live"
_DRAFT, _FILLING = "alfbuf.json.partial", "alfbuf.partial"

# The live file starts with its version and then the stamp, each padded with zeros.
_STAMP_AT, _LIVE_AT = 32, 256

# Version 1 kept these among its arrays, with others whose names begin with "state|tree".
_OLD_CACHES = {STATE + name for name in ("version", "signals", "horizon", "limiter")}


def read_manifest(folder: Path) -> dict[str, Any]:
    file = folder / MANIFEST
    if not file.is_file():
        raise FormatError(f"{folder} is not a buffer's folder: it has no {MANIFEST}")
    if file.stat().st_size > MAX_HEADER_BYTES:
        raise FormatError(f"{file} is damaged: it has over {MAX_HEADER_BYTES:,} bytes")
    try:
        manifest = json.loads(file.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{file} is damaged: {error}") from None
    version = manifest.get("version") if isinstance(manifest, dict) else None
    check_version(version, VERSION, str(file))
    for key in ("buffer", "arrays"):
        if not isinstance(manifest.get(key), dict):
            raise FormatError(f"{file} is damaged: it has no {key!r}")
    return dict(manifest)


def open_store(
    folder: Path, schema: Schema, device: torch.device, description: dict[str, Any], seed: int
) -> Store:
    """Opens the store in `folder`, or makes one there. Other processes may be doing the same."""
    choice.require_folders()
    require_host(device)
    with disk.locked(folder):
        if not (folder / MANIFEST).exists():
            store = _create(folder, schema, description, seed)
        else:
            manifest = read_manifest(folder)
            with reading(folder / MANIFEST):
                places, size = _checked_places(folder, manifest, schema, description)
            with disk.opened(folder / BLOCK, os.O_RDWR) as block:
                is_alone = files.is_unused(block)
            if is_alone:
                store = _reopen(folder, schema, manifest, places, size)
                _take_up_limiter(store, description)
            else:
                store = _join(folder, schema, manifest, places)
        assert store.home
        files.mark_used(store.home.block.descriptor)
    return store


@contextlib.contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """A place to make a buffer in. Only if the block ends well does it become that of `folder`."""
    choice.require_folders()
    with disk.locked(folder):
        if (folder / MANIFEST).exists():
            raise InvalidValueError(f"{folder} holds a buffer already: load into a new folder")
        with _creating(folder):
            yield folder / _FILLING
            (folder / _FILLING / MANIFEST).rename(folder / _DRAFT)
            files.sync_folder(folder)
            for name in (BLOCK, LOG, LIVE):
                (folder / _FILLING / name).rename(folder / name)
            shutil.rmtree(folder / _FILLING)


@contextlib.contextmanager
def _creating(folder: Path) -> Iterator[None]:
    """The manifest is drafted first and named last, so a killed creation is known by the draft."""

    def clear() -> None:
        shutil.rmtree(folder / _FILLING, ignore_errors=True)
        for name in (BLOCK, LOG, LIVE, _DRAFT):
            (folder / name).unlink(missing_ok=True)

    if (folder / BLOCK).exists() and not (folder / _DRAFT).exists():
        raise FormatError(f"{folder} has {BLOCK}, but its {MANIFEST} is missing")
    clear()
    try:
        yield
    except BaseException:
        clear()
        raise
    _publish(folder)
    files.sync_folder(folder.resolve().parent)


def _create(folder: Path, schema: Schema, description: dict[str, Any], seed: int) -> Store:
    places, size = schema.lay_out(_entries(schema), may_interleave=False)
    with _creating(folder):
        _draft(folder, schema, description, places)
        store = _map_alone(folder, schema, places, size)
        store.initialize(seed)
        store.registered_tensors()  # maps the files again, which may be what fails
        durability.own_array(store, durability.LIMITER)[:] = _limiter(description)
        flush(store)
        _set_stamp(folder, _stamp(folder))
    return store


def _reopen(
    folder: Path, schema: Schema, manifest: dict[str, Any], places: dict[str, Place], size: int
) -> Store:
    """For the only user of a folder: nothing that earlier processes left in it is still live."""
    is_old, stamp = manifest["version"] < VERSION, _stamp(folder)
    is_trusted = not is_old and _live_header(folder)[_STAMP_AT:] == stamp
    store = _map_alone(folder, schema, places, size)
    if is_trusted:
        _set_stamp(folder, stamp)
    elif not is_old:
        store.arrays[JOURNAL_KEYS[0]][0] = 0  # its pages may be of different times
    store.initialize_live()
    with store.lock, reading(folder):
        check_constants(schema, store.arrays, str(folder))
        if is_old:
            _migrate(folder, store, manifest["buffer"], places)
        if is_trusted:
            durability.apply_log(store)
        elif lost := durability.recover(store):
            message = f"{folder}: dropped {lost:,} rows, since not all were whole on the disk"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        check_cursors(store.cursors, store.max_length)
        store.look_for_drops()
        store.restart_episodes()
    _set_stamp(folder, stamp)
    return store


def _join(
    folder: Path, schema: Schema, manifest: dict[str, Any], places: dict[str, Place]
) -> Store:
    if reason := choice.why_not_shared():
        raise UnsupportedError(f"{folder} is open already, and {reason}")
    if manifest["version"] < VERSION or _live_header(folder)[:_STAMP_AT] != _live_version():
        raise StateError(
            f"{folder} is open in another release of alfbuf or under another ALFBUF_SYSTEM, or its "
            f"{LIVE} was removed while in use: it can be opened when those processes have closed it"
        )
    return _map(folder, schema, places)


def _migrate(
    folder: Path, store: Store, description: dict[str, Any], places: dict[str, Place]
) -> None:
    """Only adds arrays after those of version 1, which hold until the new manifest has its name."""
    check_cursors(store.cursors, store.max_length)
    durability.write_checksums(store, store.cursors)
    durability.own_array(store, durability.LIMITER)[:] = _limiter(description)
    flush(store)
    _draft(folder, store.schema, description, places)
    _publish(folder)


def _entries(schema: Schema) -> dict[str, Entry]:
    return schema.block_entries(has_checksums=True) | durability.own_entries(schema)


def _listing(schema: Schema, entry: Entry, place: Place) -> dict[str, Any]:
    """An array as the manifest lists it."""
    listing = {"dtype": dtype_name(entry.spec.dtype), "shape": list(schema.shape(entry))}
    return {"offset": place.offset, **listing} | (
        {"time_major": True} if place.is_time_major else {}
    )


def _draft(
    folder: Path, schema: Schema, description: dict[str, Any], places: dict[str, Place]
) -> None:
    arrays = {key: _listing(schema, entry, places[key]) for key, entry in _entries(schema).items()}
    try:
        text = json.dumps({"version": VERSION, "buffer": description, "arrays": arrays})
    except RecursionError:
        raise UnsupportedError("the spec is nested too deeply for a folder") from None
    if len(text) > MAX_HEADER_BYTES:
        raise UnsupportedError(f"the spec needs a manifest of over {MAX_HEADER_BYTES:,} bytes")
    with (folder / _DRAFT).open("wb") as file:
        disk.reserve(file.fileno(), len(text), folder)
        file.write(text.encode())
        file.flush()
        files.sync(file.fileno())
    files.sync_folder(folder)


def _publish(folder: Path) -> None:
    files.sync_folder(folder)
    (folder / _DRAFT).replace(folder / MANIFEST)
    files.sync_folder(folder)


def _checked_places(
    folder: Path, manifest: dict[str, Any], schema: Schema, description: dict[str, Any]
) -> tuple[dict[str, Place], int]:
    """Where the manifest has each array, and the size of the block, once it is of this version."""
    entries, found, is_old = _entries(schema), manifest["arrays"], manifest["version"] < VERSION
    places, added = {}, {}
    if is_old:
        found = {
            k: v
            for k, v in found.items()
            if k not in _OLD_CACHES and not k.startswith(STATE + "tree")
        }
        words = 8 * CURSORS * schema.envs
        places = dict(
            zip(JOURNAL_KEYS, map(Place, (72, 128 + words, 128 + 2 * words)), strict=True)
        )
        added = {k: entries.pop(k) for k in (CHECKSUMS_KEY, *durability.own_entries(schema))}
    pairs = [
        (key, manifest["buffer"].get(key), description.get(key))
        for key in ("class", "num_environments", "max_length", "max_bytes", "episodes")
    ]
    for key in sorted((found.keys() | entries.keys()) - places.keys()):
        there, here = found.get(key), None
        if key in entries:
            may_swap = there and entries[key].kind is Kind.BY_POSITION
            places[key] = Place(
                there["offset"] if there else 0, bool(may_swap and there.get("time_major"))
            )
            here = _listing(schema, entries[key], places[key])
        pairs.append((key, there, here))
    for key, there, here in pairs:
        if there != here:
            raise FormatError(f"{folder} holds a different buffer: {_difference(key, there, here)}")
    size = 0
    for offset, length, key in sorted(
        (places[k].offset, schema.nbytes(entries[k]), k) for k in entries
    ):
        if (
            type(offset) is not int
            or offset < size
            or offset % max(entries[key].spec.dtype.itemsize, 8)
        ):
            raise FormatError(f"{folder / MANIFEST} is damaged: {key!r} cannot lie at {offset}")
        size = offset + length
    actual = (folder / BLOCK).stat().st_size if (folder / BLOCK).is_file() else 0
    if actual < size:
        raise FormatError(f"{folder / BLOCK} is damaged: it has {actual:,} of {size:,} bytes")
    more, size = schema.lay_out(added, size, may_interleave=False)
    return places | more, size


def _difference(key: str, there: Any, here: Any) -> str:
    if key.startswith(STATE) and None in (there, here):
        return (
            f"{key!r} is kept only {'here' if there is None else 'there'}. A folder cannot gain or "
            "lose a part with state, such as Prioritized, Online, Normalize or a limiter: `save` "
            "its buffer to a file, and `load` that with the new parts"
        )
    return f"{key!r} is {there} there, and {here} here"


def _map_alone(folder: Path, schema: Schema, places: dict[str, Place], size: int) -> Store:
    """Maps the block with a new live file. A copy of a folder may have holes, which get space."""
    (folder / LIVE).unlink(missing_ok=True)
    for name, length in {BLOCK: size, LIVE: _LIVE_AT + live_bytes(schema)}.items():
        with disk.opened(folder / name, os.O_RDWR | os.O_CREAT) as descriptor:
            disk.reserve(descriptor, length, folder)
    if not (folder / LOG).exists():
        (folder / LOG).touch()
        files.sync_folder(folder)
    return _map(folder, schema, places)


def _map(folder: Path, schema: Schema, places: dict[str, Place]) -> Store:
    block = Block.over(files.open_file(folder / BLOCK, os.O_RDWR))
    block.with_log(files.open_file(folder / LOG, os.O_RDWR))
    live = SharedMemory.over(files.open_file(folder / LIVE, os.O_RDWR))
    return Store(schema, torch.device("cpu"), Home(block, places, live, _LIVE_AT))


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


def _limiter(description: dict[str, Any]) -> list[Any]:
    settings = (description.get("limiter") or {}).get("with", {})
    return [settings.get(name, 0) for name in ("ratio", "min_size", "tolerance")]


def _take_up_limiter(store: Store, description: dict[str, Any]) -> None:
    """Under a limiter other than the last one, neither side starts ahead."""
    last, settings = durability.own_array(store, durability.LIMITER), _limiter(description)
    if any(settings) and (last != settings).any():
        ratio, min_size, tolerance = settings
        pace = Pace(ratio, min_size, tolerance, store.state["drawn"], store.live.arrays["limiter"])
        pace.forgive(int(store.next.sum()))
    last[:] = settings
