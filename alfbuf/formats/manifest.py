"""A folder's manifest: which buffer the folder holds, and where each array lies in its blocks."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from alfbuf.byte_specs import is_object
from alfbuf.errors import FormatError, UnsupportedError
from alfbuf.formats import disk, durability, migrations
from alfbuf.formats.description import MAX_HEADER_BYTES, bare_schema, check_version
from alfbuf.formats.disk import MANIFEST, MANIFEST_DRAFT
from alfbuf.formats.state_dict import VERSION
from alfbuf.specs import TensorSpec, dtype_name
from alfbuf.store.layout import Place
from alfbuf.store.record import Record
from alfbuf.store.schema import STATE, Entry, Kind, Schema
from alfbuf.system import files

_THROUGH_A_FILE = "`save` its buffer to a file, and `load` that with"
_PARTS = ("selector", "transforms", "limiter")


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


def write_draft(
    folder: Path,
    schema: Schema,
    description: dict[str, Any],
    places: Mapping[str, Place],
    salts: Sequence[int],
) -> None:
    arrays = {
        key: _listing(schema, entry, places[key]) for key, entry in entries_of(schema).items()
    }
    manifest = {"version": VERSION, "buffer": description, "arrays": arrays, "salts": [*salts]}
    write_as_draft(folder, manifest)


def write_as_draft(folder: Path, manifest: dict[str, Any]) -> None:
    """Puts a manifest on the disk, under a name that means nothing until `publish_draft`."""
    try:
        text = json.dumps(manifest)
    except RecursionError:
        raise UnsupportedError("the spec is nested too deeply for a folder") from None
    if len(text) > MAX_HEADER_BYTES:
        raise UnsupportedError(f"the spec needs a manifest of over {MAX_HEADER_BYTES:,} bytes")
    with (folder / MANIFEST_DRAFT).open("wb") as file:
        disk.reserve(file.fileno(), len(text), folder)
        file.write(text.encode())
        file.flush()
        files.sync(file.fileno())
    files.sync_folder(folder)


def publish_draft(folder: Path) -> None:
    files.sync_folder(folder)
    files.replace(folder / MANIFEST_DRAFT, folder / MANIFEST)
    files.sync_folder(folder)


def stored_places(
    folder: Path, manifest: dict[str, Any], schema: Schema, may_lack: Collection[str] = ()
) -> dict[str, Place]:
    """Where the folder has the arrays of `schema`. Those of later versions are left out."""
    entries = entries_of(schema)
    listed = migrations.folder_arrays(manifest)
    later = migrations.added_after(manifest["version"], entries)
    for key in {*later, *(key for key in may_lack if key not in listed)}:
        del entries[key]
    places = {}
    for key, entry in entries.items():
        there = listed.get(key)
        if there is None:
            raise _listed_wrongly(folder, key)
        is_time_major = entry.kind is Kind.BY_POSITION and bool(there.get("time_major"))
        is_time_major |= schema.can_grow(entry)
        places[key] = Place(there["offset"], is_time_major, block=there.get("block", 0))
        if there != (here := _listing(schema, entry, places[key])):
            raise _different(folder, f"{key!r} is {there} there, and {here} here")
    ends: dict[int, float] = {}
    for key in sorted(entries, key=lambda key: (places[key].offset, schema.nbytes(entries[key]))):
        offset, _, _, block = places[key]
        alignment = max(entries[key].spec.dtype.itemsize, 8)
        are_counts = type(offset) is int and type(block) is int and 0 <= block < 2**31
        if not are_counts or offset < ends.get(block, 0) or offset % alignment:
            raise FormatError(f"{folder / MANIFEST} is damaged: {key!r} cannot lie at {offset}")
        size = math.inf if schema.can_grow(entries[key]) else schema.nbytes(entries[key])
        ends[block] = offset + size
    return places


def stored_salts(manifest: dict[str, Any], schema: Schema) -> list[int]:
    salts = migrations.folder_salts(manifest, len(schema.data_keys))
    are_counts = all(type(salt) is int and 0 <= salt < 2**31 for salt in salts)
    if not are_counts or len(salts) != len(schema.data_keys):
        raise FormatError(f"the folder's {MANIFEST} is damaged: its salts make no sense")
    return salts


def keys_to_gain(manifest: dict[str, Any], schema: Schema, description: dict[str, Any]) -> set[str]:
    """The arrays that a folder may lack, because it was made with other parts."""
    stored = manifest["buffer"]
    if all(stored.get(part) == description.get(part) for part in _PARTS):
        return set()
    always = {*bare_schema(stored).entries, *migrations.required_in(VERSION)}
    return {key for key in schema.entries.keys() - always if not key.startswith(STATE + "episode_")}


def require_same_buffer(
    folder: Path, manifest: dict[str, Any], schema: Schema, description: dict[str, Any]
) -> None:
    """Raises unless the folder holds the buffer that is described, and says what would work."""
    stored = manifest["buffer"]
    remedies = {
        "class": "",
        "num_environments": "alfbuf.load(folder, num_environments=, path=) copies it to a new one",
        "max_length": f"For another length, {_THROUGH_A_FILE} max_length= and a new path=",
        "episodes": "For other episodes, make a new buffer and `copy_from` this one",
    }
    for name, remedy in remedies.items():
        if stored.get(name) != description.get(name):
            difference = f"{name} is {stored.get(name)} there, and {description.get(name)} here"
            raise _different(folder, difference, remedy)
    _require_same_fields(folder, bare_schema(stored).record, schema.record)
    upgraded = migrations.upgrade_description(manifest["version"], stored)
    if description.get("max_bytes") not in (stored.get("max_bytes"), upgraded.get("max_bytes")):
        raise _different(
            folder,
            f"max_bytes is {stored.get('max_bytes')} there, and {schema.given_sizes[1]} here",
            "alfbuf.load(folder, max_bytes=, path=) copies it to a new one",
        )
    for key in sorted(migrations.folder_arrays(manifest).keys() - entries_of(schema).keys()):
        raise _lost_part(folder, key) if key.startswith(STATE) else _listed_wrongly(folder, key)


def _require_same_fields(folder: Path, stored: Record, wanted: Record) -> None:
    copying = "alfbuf.load(folder, data_spec=, path=) copies it to a new one with"
    for path, here in zip(wanted.paths, wanted.specs, strict=True):
        if path not in stored.indices:
            raise _different(
                folder,
                f"it has no field {path!r}, only {[*stored.paths]}",
                f"{copying} more fields, whose value fill= gives",
            )
        there = stored.specs[stored.indices[path]]
        if _storage_of(there) != _storage_of(here):
            can_convert = _storage_of(there)[0] == _storage_of(here)[0]
            raise _different(
                folder,
                f"field {path!r} is {there} there, and {here} here",
                f"{copying} another dtype or codec" if can_convert else "No load changes a shape",
            )
    if extra := [path for path in stored.paths if path not in wanted.indices]:
        difference = f"it also has the fields {extra}, which data_spec lacks"
        raise _different(folder, difference, f"{copying} fewer fields")
    if stored.paths != wanted.paths:  # a row's checksum depends on the order of its leaves
        difference = f"its fields come in the order {[*stored.paths]}, and not {[*wanted.paths]}"
        raise _different(folder, difference, f"{copying} another order")


def _storage_of(spec: TensorSpec) -> tuple[Any, ...]:
    """The shape, and all else that decides how a field is stored. Its bounds do not."""
    return (
        getattr(spec, "item_shape", spec.shape),
        spec.dtype,
        getattr(spec, "codec", None),
        type(spec) if is_object(spec) else None,
    )


def _listed_wrongly(folder: Path, key: str) -> FormatError:
    return FormatError(f"{folder / MANIFEST} is damaged: it lists {key!r} wrongly")


def _lost_part(folder: Path, key: str) -> FormatError:
    return _different(
        folder,
        f"{key!r} is kept only there",
        "A folder cannot lose a part with state, such as Prioritized, Online, Normalize or a "
        f"limiter: open it with read_only=True, or {_THROUGH_A_FILE} the new parts",
    )


def _different(folder: Path, difference: str, remedy: str = "") -> FormatError:
    sentences = [
        f"{folder} holds a different buffer: {difference}",
        "alfbuf.load(folder) opens it as it is",
        remedy,
    ]
    return FormatError(". ".join(filter(None, sentences)))


def entries_of(schema: Schema) -> dict[str, Entry]:
    return schema.block_entries(has_checksums=True) | durability.own_entries(schema)


def _listing(schema: Schema, entry: Entry, place: Place) -> dict[str, Any]:
    """An array as the manifest lists it."""
    shape: list[int | None] = [*schema.shape(entry)]
    if schema.can_grow(entry):
        shape[1] = None
    listing = {"offset": place.offset, "dtype": dtype_name(entry.spec.dtype), "shape": shape}
    if place.block:
        listing["block"] = place.block
    if place.is_time_major:
        listing["time_major"] = True
    return listing
