"""Checks that a folder holds the buffer that a constructor asks for, and says how it differs."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from alfbuf.byte_specs import is_ragged_or_text
from alfbuf.formats import migrations
from alfbuf.formats.description import Manifest, bare_schema
from alfbuf.formats.manifest import different_buffer, folder_entries, wrong_listing
from alfbuf.specs import TensorSpec
from alfbuf.store.record import Record
from alfbuf.store.schema import STATE, Schema

_THROUGH_A_FILE = "`save` its buffer to a file, and `load` that with"
_COPYING = "alfbuf.load(folder, data_spec=, path=) copies it to a new one with"

# The keys of a description that must be equal, each with what the user can do if it is not.
_REMEDIES = {
    "class": "",
    "num_environments": "alfbuf.load(folder, num_environments=, path=) copies it to a new one",
    "max_length": f"For another length, {_THROUGH_A_FILE} max_length= and a new path=",
    "episodes": "For other episodes, make a new buffer and `copy_from` this one",
}


class _Storage(NamedTuple):
    """All that decides how a field is stored. Its bounds and its codec's settings do not."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    codec: str | None
    ragged_or_text: type[TensorSpec] | None


def require_same_buffer(
    folder: Path, manifest: Manifest, schema: Schema, description: Mapping[str, object]
) -> None:
    """Raises a `FormatError` unless the folder holds the buffer of this schema and description.

    The buffer may have parts that the folder lacks. The error says which call would work instead.
    """
    stored = manifest["buffer"]
    for name, remedy in _REMEDIES.items():
        if stored.get(name) != description.get(name):
            difference = f"{name} is {stored.get(name)} there, and {description.get(name)} here"
            raise different_buffer(folder, difference, remedy)
    _require_same_fields(folder, bare_schema(stored).record, schema.record)
    upgraded = migrations.upgrade_description(manifest["version"], stored)
    if description.get("max_bytes") not in (stored.get("max_bytes"), upgraded.get("max_bytes")):
        _, max_bytes = schema.given_sizes
        raise different_buffer(
            folder,
            f"max_bytes is {stored.get('max_bytes')} there, and {max_bytes} here",
            "alfbuf.load(folder, max_bytes=, path=) copies it to a new one",
        )
    _require_no_lost_array(folder, manifest, schema)


def _require_same_fields(folder: Path, stored: Record, wanted: Record) -> None:
    for path, wanted_spec in zip(wanted.paths, wanted.specs, strict=True):
        if path not in stored.indices:
            difference = f"it has no field {path!r}, only {list(stored.paths)}"
            raise different_buffer(
                folder, difference, f"{_COPYING} more fields, whose value fill= gives"
            )
        _require_same_storage(folder, path, stored.specs[stored.indices[path]], wanted_spec)
    extra = [path for path in stored.paths if path not in wanted.indices]
    if extra:
        difference = f"it also has the fields {extra}, which data_spec lacks"
        raise different_buffer(folder, difference, f"{_COPYING} fewer fields")
    if stored.paths != wanted.paths:  # A row's checksum depends on the order of its leaves.
        difference = (
            f"its fields come in the order {list(stored.paths)}, and not {list(wanted.paths)}"
        )
        raise different_buffer(folder, difference, f"{_COPYING} another order")


def _require_same_storage(folder: Path, path: str, stored: TensorSpec, wanted: TensorSpec) -> None:
    if _storage_of(stored) == _storage_of(wanted):
        return
    can_convert = _storage_of(stored).shape == _storage_of(wanted).shape
    remedy = f"{_COPYING} another dtype or codec" if can_convert else "No load changes a shape"
    raise different_buffer(folder, f"field {path!r} is {stored} there, and {wanted} here", remedy)


def _require_no_lost_array(folder: Path, manifest: Manifest, schema: Schema) -> None:
    """Raises if the folder has an array that `schema` lacks, since writes would leave it stale."""
    lost = migrations.folder_arrays(manifest).keys() - folder_entries(schema).keys()
    if not lost:
        return
    key = min(lost)
    if not key.startswith(STATE):
        raise wrong_listing(folder, key)
    raise different_buffer(
        folder,
        f"{key!r} is kept only there",
        "A folder cannot lose a part with state, such as Prioritized, Online, Normalize or a "
        f"limiter: open it with read_only=True, or {_THROUGH_A_FILE} the new parts",
    )


def _storage_of(spec: TensorSpec) -> _Storage:
    return _Storage(
        shape=getattr(spec, "item_shape", spec.shape),
        dtype=spec.dtype,
        codec=getattr(spec, "codec", None),
        ragged_or_text=type(spec) if is_ragged_or_text(spec) else None,
    )
