"""Reads what older releases, and ALF, have stored. No other module knows an older layout.

The state_dict, the file and the folder share their version numbers. Each allowance here is made
only for the versions that need it, so a newer format that lacks something counts as damaged.
"""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from alfbuf.byte_specs import is_ragged_or_text
from alfbuf.engine.interface import TIME_AXIS
from alfbuf.formats import durability
from alfbuf.formats.description import ArrayListing, Manifest, bare_schema, check_tensor
from alfbuf.formats.folder_store import (
    APPLIED_KEY,
    FLUSHED_KEY,
    LIMITER_KEY,
    extra_array,
    limiter_settings,
)
from alfbuf.formats.row_checksums import write_checksums
from alfbuf.specs import bytes_of
from alfbuf.store import growth, snapshots
from alfbuf.store import tensors as store_tensors
from alfbuf.store.index import CURSORS, NEXT, OLDEST
from alfbuf.store.record import Record
from alfbuf.store.schema import (
    BYTE_ENDS_KEY,
    BYTE_STARTS_KEY,
    CHANGES_KEY,
    CHECKSUMS_KEY,
    CURSORS_KEY,
    DATA,
    IS_CLEAN_KEY,
    JOURNAL_KEYS,
    STATE,
    Schema,
)
from alfbuf.store.store import Store
from alfbuf.store.tensors import as_array

# The arrays that came after version 1, each with the first version that has it. A buffer that was
# stored before that version gets the array with its initial value. To add an array, raise
# `state_dict.VERSION`, list the array here, and write the new version's fixtures.
_FIRST_VERSIONS = {
    CHECKSUMS_KEY: 2,
    FLUSHED_KEY: 2,
    APPLIED_KEY: 2,
    LIMITER_KEY: 2,
    STATE + "settings": 3,
    STATE + "metadata": 3,
    IS_CLEAN_KEY: 3,
    CHANGES_KEY: 3,
    BYTE_STARTS_KEY: 3,
    BYTE_ENDS_KEY: 3,
}

_VERSION_KEY = STATE + "version"
_ALF_CURSORS = ("_current_size", "_current_pos")

# A folder of version 1 kept these among its arrays, with others whose names begin "state|tree".
_VERSION_1_CACHES = {STATE + name for name in ("version", "signals", "horizon", "limiter")}


def added_after(version: int, keys: Iterable[str]) -> list[str]:
    """Returns the keys among `keys` whose arrays `version` did not have yet."""
    return [key for key in keys if _FIRST_VERSIONS.get(key, 1) > version]


def required_in(version: int) -> list[str]:
    """Returns the keys of the arrays that came after version 1, and that `version` must have.

    Some of these keys look like the state of a part, which a stored buffer is allowed to lack.
    """
    return [key for key, first in _FIRST_VERSIONS.items() if first <= version]


def upgrade_description(version: int, description: dict[str, Any]) -> dict[str, Any]:
    """Returns a description of the given version as the current version would have it.

    Before version 3 the room for bytes could not grow. A buffer that had the default `max_bytes`
    of that time gets today's default, which is room that grows.
    """
    if version < 3 and description.get("max_bytes") and had_default_room(bare_schema(description)):
        return description | {"max_bytes": None}
    return description


def had_default_room(schema: Schema) -> bool:
    """Returns whether the schema's room for bytes equals what version 2 gave it by default.

    Version 2 stored only the number, and not whether the user chose it. This is its formula.
    """
    rows = schema.envs * schema.max_length
    uncompressed_bytes = 0
    ragged_and_text_bytes = 0
    for leaf in schema.byte_leaves:
        spec = schema.record.specs[leaf]
        if is_ragged_or_text(spec):
            ragged_and_text_bytes += max(256 * rows, 2**24)
        else:
            uncompressed_bytes += rows * (bytes_of(spec) + 1024)
    compressed_bytes = min(2 * uncompressed_bytes, max(uncompressed_bytes // 4, 2**26))
    default_max_bytes = compressed_bytes + ragged_and_text_bytes + schema.envs
    return schema.room == default_max_bytes // schema.envs


# The state_dict


def upgrade_state_dict(store: Store, entries: Mapping[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """Picks the buffer's own entries out of a state_dict, and upgrades them to the current version.

    Args:
        entries: the state_dict's entries under the buffer's prefix, without that prefix.

    Returns:
        A pair. The first has the buffer's entries under the current keys, with initial values for
        the arrays that their version lacked. The second has the keys of `entries` that were used.
    """
    if _is_from_alf(entries):
        used_keys = {key for key in entries if "." not in key}  # The others are a submodule's.
        upgraded = _convert_from_alf(store, {key: entries[key] for key in used_keys})
    else:
        upgraded = {key: entries[key] for key in entries if key.startswith((DATA, STATE))}
        used_keys = set(upgraded)
    version = _version_of(upgraded)
    if version is not None:
        for key in added_after(version, store.schema.entries):
            entry = store.schema.entries[key]
            shape = store.schema.shape(entry)
            initial = torch.full(shape, entry.initial, dtype=entry.spec.dtype, device="cpu")
            upgraded.setdefault(key, initial)
    return upgraded, used_keys


def keep_unsaved_transforms(
    buffer: torch.nn.Module, state_dict: dict[str, Any], prefix: str
) -> None:
    """Adds the present parameters of the buffer's transforms to an old state_dict, and warns.

    Version 1 and ALF saved nothing of a transform that is a module, so such a transform keeps the
    values that it has. Call this while `state_dict` still has the buffer's own keys.
    """
    entries = {
        key.removeprefix(prefix): value
        for key, value in state_dict.items()
        if key.startswith(prefix)
    }
    if not (_is_from_alf(entries) or _version_of(entries) == 1):
        return
    for name, child in buffer.named_children():
        is_saved = any(key.startswith(f"{name}.") for key in entries)
        if is_saved or not re.fullmatch(r"transform\d+", name):
            continue
        current = child.state_dict(prefix=f"{prefix}{name}.")
        if current:
            warnings.warn(
                f"the state_dict lacks {list(current)}, which stay as they are", stacklevel=2
            )
            state_dict.update(current)


def _version_of(entries: Mapping[str, Any]) -> int | None:
    if _VERSION_KEY not in entries:
        return None
    check_tensor(_VERSION_KEY, entries[_VERSION_KEY], (), torch.int64)
    return int(entries[_VERSION_KEY])


def _is_from_alf(entries: Mapping[str, Any]) -> bool:
    return any(key in entries for key in _ALF_CURSORS)


def _convert_from_alf(store: Store, entries: Mapping[str, Any]) -> dict[str, Any]:
    """Returns ALF's state_dict as one of version 1. It has no generator, so the store's stays."""
    our_keys = {}
    for path, key in zip(store.record.paths, store.schema.data_keys, strict=True):
        alf_key = path.replace(".", "|") if path else "_buffer0"
        our_keys[alf_key] = key
    own = {our_keys.get(key, key): entries[key] for key in entries if key not in _ALF_CURSORS}
    own[CURSORS_KEY] = _alf_cursors(snapshots.sized_like(store.schema, own), entries)
    own[_VERSION_KEY] = torch.tensor(1, device="cpu")
    own[STATE + "generator"] = torch.tensor(store.state["generator"], device="cpu")
    return own


def _alf_cursors(schema: Schema, entries: Mapping[str, Any]) -> torch.Tensor:
    """Returns our cursors for the size and the position that ALF saves for each env."""
    for key in _ALF_CURSORS:
        check_tensor(key, entries.get(key), (schema.envs,), torch.int64)
    size, end = (as_array(entries[key]) for key in _ALF_CURSORS)
    cursors = np.zeros((CURSORS, schema.envs), np.int64)
    # ALF's DataBuffer keeps its position modulo the capacity, so it can be less than the size.
    cursors[NEXT] = np.where((end >= 0) & (end < size), end + schema.max_length, end)
    cursors[OLDEST] = cursors[NEXT] - size
    return torch.from_numpy(cursors)


# The pickle


class PickledStore(NamedTuple):
    """What a pickle of version 2 has in the place of a store. Only its buffer can rebuild that."""

    schema: Schema
    is_shared: bool
    tensors: dict[str, torch.Tensor]


class _Rebuilt:
    """Stands for an object of such a pickle that its buffer makes again."""


def register_old_pickles() -> None:
    """Such a pickle names the functions and classes that make it, so those have to be there."""
    vars(snapshots)["_unpickle"] = PickledStore
    vars(store_tensors)["Blanks"] = _Rebuilt


def upgrade_pickle(
    attributes: dict[str, Any], schema_for: Callable[[Record, int, int, int | None], Schema]
) -> None:
    """Changes the attributes of a buffer from such a pickle to today's. Others stay as they are.

    `schema_for` takes a record, envs, `max_length` and `max_bytes`, and gives today's schema.
    """
    old = attributes.pop("core_store", None)
    if old is None:
        return
    is_room_given = old.schema.byte_leaves and not had_default_room(old.schema)
    max_bytes = old.schema.max_bytes if is_room_given else None
    schema = schema_for(old.schema.record, old.schema.envs, old.schema.max_length, max_bytes)
    loaded_to = old.tensors[schema.data_keys[0]].device  # so that map_location has its say
    device = torch.device("cpu") if old.is_shared or schema.byte_leaves else loaded_to
    store = Store.new(schema, device, old.is_shared, is_copy=True)
    version = {_VERSION_KEY: torch.tensor(2, device="cpu")}
    tensors, _ = upgrade_state_dict(store, old.tensors | version)
    source = snapshots.Source.of(schema, tensors)
    durability.load(store, source.cursors, lambda: source.copy_to(store), source.sizes)
    attributes.update(internals=store, _extend_mode=TIME_AXIS)


# The file


def fewest_episodes_in_file(version: int) -> int:
    """Returns how many episode starts a file of this version has for an env with no rows."""
    return 1 if version >= 3 else 0


# The folder


def has_checksums(version: int) -> bool:
    """Returns whether a folder of this version has row checksums and a stamp."""
    return version >= _FIRST_VERSIONS[CHECKSUMS_KEY]


def folder_arrays(manifest: Manifest) -> dict[str, ArrayListing]:
    """Returns the arrays of a folder of any version, as a current manifest would list them."""
    arrays = dict(manifest["arrays"])
    if manifest["version"] > 1:
        return arrays
    arrays = {
        key: listing
        for key, listing in arrays.items()
        if key not in _VERSION_1_CACHES and not key.startswith(STATE + "tree")
    }
    # Version 1 did not list its journal, which lay in and after the block's header.
    words = CURSORS * manifest["buffer"]["num_environments"]
    length_key, indices_key, values_key = JOURNAL_KEYS
    arrays[length_key] = ArrayListing(offset=72, dtype="int64", shape=[1])
    arrays[indices_key] = ArrayListing(offset=128 + 8 * words, dtype="int64", shape=[words])
    arrays[values_key] = ArrayListing(offset=128 + 16 * words, dtype="int64", shape=[words])
    return arrays


def folder_salts(manifest: Manifest, leaf_count: int) -> list[int]:
    """Returns the salt of each leaf's checksum term. Before version 3, it was the leaf's index."""
    if manifest["version"] < 3:
        return list(range(leaf_count))
    return list(manifest["salts"])


def folder_schema(manifest: Manifest, schema: Schema) -> Schema:
    """Returns `schema`, but with fixed room for bytes if the folder is older and still has that."""
    max_bytes = manifest["buffer"].get("max_bytes")
    return schema.with_room(max_bytes) if schema.room_grows and max_bytes else schema


def fill_added_arrays(old: Store, store: Store, manifest: Manifest) -> None:
    """Works out the contents of the arrays that `store` has and the older folder lacked.

    The added arrays lie in new files. So the folder stays valid at its old version until a new
    manifest is published, and a kill before that loses nothing. The caller must hold the lock of
    `store`.

    Args:
        old: a store of the arrays that `manifest` lists.
    """
    if old.bytes and store.schema.room_grows and not old.schema.room_grows:
        extents = old.bytes.find_extents()
        sizes = store.schema.sized(store.max_length, growth.room_for(extents))
        growth.resize(store, growth.reserve(store, sizes))
        assert store.bytes
        for env, (low, high) in enumerate(extents.T.tolist()):
            store.bytes.copy_from(old.bytes, env, low, high)
    if not has_checksums(manifest["version"]):
        write_checksums(store, store.cursors)
        extra_array(store, LIMITER_KEY)[:] = limiter_settings(manifest["buffer"])
