"""A folder's manifest: which buffer the folder holds, and where each array lies in its block."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from alfbuf.byte_specs import is_object
from alfbuf.errors import FormatError, UnsupportedError
from alfbuf.formats import disk, durability, migrations
from alfbuf.formats.description import MAX_HEADER_BYTES, bare_schema, check_version
from alfbuf.formats.disk import BLOCK, MANIFEST, MANIFEST_DRAFT
from alfbuf.formats.state_dict import VERSION
from alfbuf.specs import TensorSpec, dtype_name
from alfbuf.store.record import Record
from alfbuf.store.schema import STATE, Entry, Kind, Place, Schema
from alfbuf.system import files

_THROUGH_A_FILE = "`save` its buffer to a file, and `load` that with"


class Layout(NamedTuple):
    """Where the arrays lie in a block, and the bytes that the block needs for them."""

    places: dict[str, Place]
    size: int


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


def write_draft(folder: Path, schema: Schema, description: dict[str, Any], layout: Layout) -> None:
    """Puts a manifest on the disk, under a name that means nothing until `publish_draft`."""
    arrays = {
        key: _listing(schema, entry, layout.places[key]) for key, entry in _entries(schema).items()
    }
    try:
        text = json.dumps({"version": VERSION, "buffer": description, "arrays": arrays})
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


def complete_layout(schema: Schema, stored: Layout) -> Layout:
    """`stored`, followed by the arrays of `schema` that it lacks."""
    lacking = {key: entry for key, entry in _entries(schema).items() if key not in stored.places}
    places, size = schema.lay_out(lacking, stored.size, may_interleave=False)
    return Layout(stored.places | places, size)


def stored_layout(folder: Path, manifest: dict[str, Any], schema: Schema) -> Layout:
    """Where the folder has the arrays of `schema`. Those of later versions are left out."""
    entries = _entries(schema)
    for key in migrations.added_after(manifest["version"], [*entries]):
        del entries[key]
    listed = migrations.folder_arrays(manifest)
    places = {}
    for key, entry in entries.items():
        there = listed.get(key)
        if there is None:
            raise _other_parts(folder, key, "here")
        is_time_major = entry.kind is Kind.BY_POSITION and bool(there.get("time_major"))
        places[key] = Place(there["offset"], is_time_major)
        if there != (here := _listing(schema, entry, places[key])):
            raise _different(folder, f"{key!r} is {there} there, and {here} here")
    size = 0
    for key in sorted(entries, key=lambda key: (places[key].offset, schema.nbytes(entries[key]))):
        offset = places[key].offset
        alignment = max(entries[key].spec.dtype.itemsize, 8)
        if type(offset) is not int or offset < size or offset % alignment:
            raise FormatError(f"{folder / MANIFEST} is damaged: {key!r} cannot lie at {offset}")
        size = offset + schema.nbytes(entries[key])
    if not (folder / BLOCK).is_file():
        raise FormatError(f"{folder} is damaged: its {BLOCK}, which holds the rows, is missing")
    actual = (folder / BLOCK).stat().st_size
    if actual < size:
        raise FormatError(f"{folder / BLOCK} is damaged: it has {actual:,} of {size:,} bytes")
    return Layout(places, size)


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
    if stored.get("max_bytes") != description.get("max_bytes"):
        raise _different(
            folder,
            f"max_bytes is {stored.get('max_bytes')} there, and {schema.max_bytes} here",
            "alfbuf.load(folder, max_bytes=, path=) copies it to a new one",
        )
    for key in sorted(migrations.folder_arrays(manifest).keys() - _entries(schema).keys()):
        raise _other_parts(folder, key, "there")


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


def _other_parts(folder: Path, key: str, side: str) -> FormatError:
    if not key.startswith(STATE):
        return FormatError(f"{folder / MANIFEST} is damaged: it lists {key!r} wrongly")
    return _different(
        folder,
        f"{key!r} is kept only {side}",
        "A folder cannot gain or lose a part with state, such as Prioritized, Online, Normalize or "
        f"a limiter: {_THROUGH_A_FILE} the new parts",
    )


def _different(folder: Path, difference: str, remedy: str = "") -> FormatError:
    sentences = [
        f"{folder} holds a different buffer: {difference}",
        "alfbuf.load(folder) opens it as it is",
        remedy,
    ]
    return FormatError(". ".join(filter(None, sentences)))


def _entries(schema: Schema) -> dict[str, Entry]:
    return schema.block_entries(has_checksums=True) | durability.own_entries(schema)


def _listing(schema: Schema, entry: Entry, place: Place) -> dict[str, Any]:
    """An array as the manifest lists it."""
    listing = {
        "offset": place.offset,
        "dtype": dtype_name(entry.spec.dtype),
        "shape": list(schema.shape(entry)),
    }
    if place.is_time_major:
        listing["time_major"] = True
    return listing
