"""A folder's manifest, which says what buffer the folder holds and where each array lies.

A new manifest is written with `write_draft`, and takes effect with `publish_draft`. That is not
done with `disk.replacing`, because the draft is part of the folder's crash protocol, and needs a
fixed name. It is written before the blocks are made, and it survives a kill. That is how the next
user tells a creation that was killed, which it may clear away, from a folder that has lost its
manifest, which it must not touch.
"""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from alfbuf.errors import FormatError, UnsupportedError
from alfbuf.formats import disk, migrations
from alfbuf.formats.description import (
    MAX_HEADER_BYTES,
    PART_NAMES,
    ArrayListing,
    Manifest,
    bare_schema,
    check_version,
)
from alfbuf.formats.disk import MANIFEST, MANIFEST_DRAFT
from alfbuf.formats.folder_store import extra_entries
from alfbuf.formats.state_dict import VERSION
from alfbuf.specs import dtype_name
from alfbuf.store.layout import Place
from alfbuf.store.schema import STATE, Entry, Kind, Schema
from alfbuf.system import files

_MIN_ALIGNMENT = 8  # Every array begins at a multiple of this many bytes.
_INT32_LIMIT = 2**31


def read_manifest(folder: Path) -> Manifest:
    """Reads a folder's manifest. It checks the version and the outermost keys, and nothing deeper.

    So use what is inside under `description.reading`.

    Raises:
        FormatError: if the manifest is missing, damaged or of a newer version.
    """
    file = folder / MANIFEST
    if not file.is_file():
        message = f"{folder} is not a buffer's folder: it has no {MANIFEST}"
        if (folder / "meta/info.json").is_file() and (folder / "data").is_dir():
            message += (
                ". It looks like a LeRobot dataset: import it with alfbuf.data.from_lerobot, or "
                "with `alfbuf convert`"
            )
        raise FormatError(message)
    if file.stat().st_size > MAX_HEADER_BYTES:
        raise FormatError(f"{file} is damaged: it has over {MAX_HEADER_BYTES:,} bytes")
    try:
        manifest: Manifest = json.loads(file.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{file} is damaged: {error}") from None
    version = manifest.get("version") if isinstance(manifest, dict) else None
    check_version(version, VERSION, str(file))
    for key in ("buffer", "arrays"):
        if not isinstance(manifest.get(key), dict):
            raise FormatError(f"{file} is damaged: it has no {key!r}")
    return manifest


def new_manifest(
    schema: Schema, description: dict[str, Any], places: Mapping[str, Place], salts: Sequence[int]
) -> Manifest:
    """Returns a manifest of the current version for a buffer whose arrays lie at `places`."""
    entries = folder_entries(schema)
    arrays = {key: _listing(schema, entry, places[key]) for key, entry in entries.items()}
    return Manifest(version=VERSION, buffer=description, arrays=arrays, salts=list(salts))


def write_draft(folder: Path, manifest: Manifest) -> None:
    """Puts a manifest on the disk as the folder's draft. It has no effect until `publish_draft`."""
    try:
        text = json.dumps(manifest)
    except RecursionError:
        raise UnsupportedError("the spec is nested too deeply for a folder") from None
    if len(text) > MAX_HEADER_BYTES:
        raise UnsupportedError(f"the spec needs a manifest of over {MAX_HEADER_BYTES:,} bytes")
    with (folder / MANIFEST_DRAFT).open("wb") as stream:
        disk.reserve(stream.fileno(), len(text), folder)
        stream.write(text.encode())
        disk.sync_stream(stream)
    files.sync_folder(folder)


def publish_draft(folder: Path) -> None:
    """Makes the draft the folder's manifest, in one step."""
    files.sync_folder(folder)  # The names of new blocks must reach the disk before the manifest.
    files.replace(folder / MANIFEST_DRAFT, folder / MANIFEST)
    files.sync_folder(folder)


def folder_entries(schema: Schema) -> dict[str, Entry]:
    """Describes every array that a folder of the current version has for `schema`."""
    return schema.block_entries(has_checksums=True) | extra_entries(schema)


def block_numbers(manifest: Manifest) -> set[int]:
    """Returns the numbers of the blocks in which the manifest has any array."""
    return {listing.get("block", 0) for listing in manifest["arrays"].values()}


def stored_places(
    folder: Path, manifest: Manifest, schema: Schema, may_lack: Collection[str] = ()
) -> dict[str, Place]:
    """Returns where the folder has each array of `schema`, by key.

    The result leaves out the arrays that the manifest's version did not have yet, and those in
    `may_lack` that the manifest does not list.

    Raises:
        FormatError: if any other array is missing or has another shape or dtype, or if two overlap.
    """
    entries = folder_entries(schema)
    listings = migrations.folder_arrays(manifest)
    absent = set(migrations.added_after(manifest["version"], entries))
    absent.update(key for key in may_lack if key not in listings)
    entries = {key: entry for key, entry in entries.items() if key not in absent}
    places = {}
    for key, entry in entries.items():
        found = listings.get(key)
        if found is None:
            raise wrong_listing(folder, key)
        is_listed_time_major = entry.kind is Kind.BY_POSITION and bool(found.get("time_major"))
        is_time_major = is_listed_time_major or schema.can_grow(entry)
        places[key] = Place(found["offset"], is_time_major, block=found.get("block", 0))
        expected = _listing(schema, entry, places[key])
        if found != expected:
            raise different_buffer(folder, f"{key!r} is {found} there, and {expected} here")
    _check_places(folder, schema, entries, places)
    return places


def stored_salts(manifest: Manifest, schema: Schema) -> list[int]:
    """Returns each leaf's *salt*, the number with which its term of a row's checksum begins."""
    salts = migrations.folder_salts(manifest, len(schema.data_keys))
    if len(salts) != len(schema.data_keys) or not all(_is_index(salt) for salt in salts):
        raise FormatError(f"the folder's {MANIFEST} is damaged: its salts make no sense")
    return salts


def keys_of_new_parts(
    manifest: Manifest, schema: Schema, description: Mapping[str, object]
) -> set[str]:
    """Returns the arrays of `schema` that the folder may lack, since it was made with other parts.

    If the described buffer has the parts that the folder was made with, there are none. Otherwise
    they are all the arrays of its selector, its transforms and its limiter.
    """
    stored = manifest["buffer"]
    if all(stored.get(part) == description.get(part) for part in PART_NAMES):
        return set()
    required = {*bare_schema(stored).entries, *migrations.required_in(VERSION)}
    return {
        key for key in schema.entries.keys() - required if not key.startswith(STATE + "episode_")
    }


def wrong_listing(folder: Path, key: str) -> FormatError:
    """Returns the error for a manifest that lacks the array `key`, or should not have it."""
    return FormatError(f"{folder / MANIFEST} is damaged: it lists {key!r} wrongly")


def different_buffer(folder: Path, difference: str, remedy: str = "") -> FormatError:
    """Returns the error for a folder that holds another buffer than the one that was asked for."""
    message = (
        f"{folder} holds a different buffer: {difference}. alfbuf.load(folder) opens it as it is"
    )
    return FormatError(f"{message}. {remedy}" if remedy else message)


def _check_places(
    folder: Path, schema: Schema, entries: Mapping[str, Entry], places: Mapping[str, Place]
) -> None:
    """Raises a `FormatError` unless every array is aligned, and overlaps no other."""
    block_ends: dict[int, float] = {}
    for key in sorted(entries, key=lambda key: (places[key].offset, schema.nbytes(entries[key]))):
        entry = entries[key]
        place = places[key]
        is_valid = (
            type(place.offset) is int
            and _is_index(place.block)
            and place.offset >= block_ends.get(place.block, 0)
            and place.offset % max(entry.spec.dtype.itemsize, _MIN_ALIGNMENT) == 0
        )
        if not is_valid:
            raise FormatError(
                f"{folder / MANIFEST} is damaged: {key!r} cannot lie at {place.offset}"
            )
        size = math.inf if schema.can_grow(entry) else schema.nbytes(entry)
        block_ends[place.block] = place.offset + size


def _is_index(value: object) -> bool:
    return type(value) is int and 0 <= value < _INT32_LIMIT


def _listing(schema: Schema, entry: Entry, place: Place) -> ArrayListing:
    """Returns what a manifest says of one array."""
    shape: list[int | None] = list(schema.shape(entry))
    if schema.can_grow(entry):
        shape[1] = None
    listing = ArrayListing(offset=place.offset, dtype=dtype_name(entry.spec.dtype), shape=shape)
    if place.block:
        listing["block"] = place.block
    if place.is_time_major:
        listing["time_major"] = True
    return listing
