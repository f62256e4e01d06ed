"""Reading what older releases, and ALF, stored. No other module knows an older layout.

The state_dict, the file and the folder share their version numbers. Each leniency here applies
only to the versions that need it, so that a newer format that lacks something counts as damaged.
"""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from alfbuf.byte_specs import is_object
from alfbuf.engine.interface import TIME_AXIS
from alfbuf.formats import durability
from alfbuf.formats.description import bare_schema, check_tensor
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

# The arrays that came after version 1, each with the first version that has it. What was stored
# before that gets the array with its initial value. To add an array, raise `state_dict.VERSION`,
# list the array here, and write the new version's fixtures.
_FIRST_VERSIONS = {
    CHECKSUMS_KEY: 2,
    durability.FLUSHED: 2,
    durability.APPLIED: 2,
    durability.LIMITER: 2,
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
    """Those of `keys` whose arrays `version` did not have yet."""
    return [key for key in keys if _FIRST_VERSIONS.get(key, 1) > version]


def required_in(version: int) -> list[str]:
    """The later arrays that `version` had. Unlike a part's state, they may not be missing."""
    return [key for key, first in _FIRST_VERSIONS.items() if first <= version]


def upgrade_description(version: int, description: dict[str, Any]) -> dict[str, Any]:
    """A buffer that had the default `max_bytes` of version 2 gets room that grows."""
    if version < 3 and description.get("max_bytes") and had_default_room(bare_schema(description)):
        return description | {"max_bytes": None}
    return description


def had_default_room(schema: Schema) -> bool:
    """Version 2 stored only the number, so its default is known by its value."""
    specs = [schema.record.specs[leaf] for leaf in schema.byte_leaves]
    rows = schema.envs * schema.max_length
    plain = rows * sum(s.numel * s.dtype.itemsize + 1024 for s in specs if not is_object(s))
    for_objects = sum(map(is_object, specs)) * max(256 * rows, 2**24)
    default = min(2 * plain, max(plain // 4, 2**26)) + for_objects + schema.envs
    return schema.room == default // schema.envs


# The state_dict


def upgrade_state_dict(store: Store, entries: Mapping[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """The buffer's part of a state_dict, with today's keys; and the keys that it had.

    Args:
        entries: the state_dict's entries under the buffer's prefix, without that prefix.
    """
    if _is_alfs(entries):
        used = {key for key in entries if "." not in key}  # the others are a submodule's
        own = _from_alf(store, {key: entries[key] for key in used})
    else:
        own = {key: entries[key] for key in entries if key.startswith((DATA, STATE))}
        used = set(own)
    if (version := _version_of(own)) is not None:
        schema = store.schema
        for key in added_after(version, schema.entries):
            entry = schema.entries[key]
            initial = torch.full(
                schema.shape(entry), entry.initial, dtype=entry.spec.dtype, device="cpu"
            )
            own.setdefault(key, initial)
    return own, used


def keep_unsaved_transforms(
    buffer: torch.nn.Module, state_dict: dict[str, Any], prefix: str
) -> None:
    """Version 1 saved nothing of transforms that are modules, so those keep their parameters.

    It adds their present values to `state_dict`. Call it while that still has the buffer's keys.
    """
    entries = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
    if not (_is_alfs(entries) or _version_of(entries) == 1):
        return
    for name, child in buffer.named_children():
        is_saved = any(key.startswith(f"{name}.") for key in entries)
        if is_saved or not re.fullmatch(r"transform\d+", name):
            continue
        if current := child.state_dict(prefix=f"{prefix}{name}."):
            warnings.warn(
                f"the state_dict lacks {[*current]}, which stay as they are", stacklevel=2
            )
            state_dict.update(current)


def _version_of(entries: Mapping[str, Any]) -> int | None:
    if _VERSION_KEY not in entries:
        return None
    check_tensor(_VERSION_KEY, entries[_VERSION_KEY], (), torch.int64)
    return int(entries[_VERSION_KEY])


def _is_alfs(entries: Mapping[str, Any]) -> bool:
    return any(key in entries for key in _ALF_CURSORS)


def _from_alf(store: Store, entries: Mapping[str, Any]) -> dict[str, Any]:
    """ALF's state_dict as one of version 1. It has no generator, so the buffer keeps its own."""
    renamed = {
        path.replace(".", "|") or "_buffer0": key
        for path, key in zip(store.record.paths, store.schema.data_keys, strict=True)
    }
    own = {renamed.get(key, key): entries[key] for key in entries if key not in _ALF_CURSORS}
    own[CURSORS_KEY] = _alf_cursors(snapshots.sized_like(store.schema, own), entries)
    own[_VERSION_KEY] = torch.tensor(1, device="cpu")
    own[STATE + "generator"] = torch.tensor(store.state["generator"], device="cpu")
    return own


def _alf_cursors(schema: Schema, entries: Mapping[str, Any]) -> torch.Tensor:
    for key in _ALF_CURSORS:
        check_tensor(key, entries.get(key), (schema.envs,), torch.int64)
    size, end = (as_array(entries[key]) for key in _ALF_CURSORS)
    cursors = np.zeros((CURSORS, schema.envs), np.int64)
    # ALF's DataBuffer wraps its position.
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
    """How many episode starts a file has for an env without rows. Before version 3 it had none."""
    return 1 if version >= 3 else 0


# The folder


def has_checksums(version: int) -> bool:
    """Whether a folder's rows have checksums, and its live file a stamp."""
    return version >= _FIRST_VERSIONS[CHECKSUMS_KEY]


def folder_arrays(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays that a folder has, listed as a manifest of today lists them."""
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
    offsets = (72, 128 + 8 * words, 128 + 16 * words)
    for key, offset, length in zip(JOURNAL_KEYS, offsets, (1, words, words), strict=True):
        arrays[key] = {"offset": offset, "dtype": "int64", "shape": [length]}
    return arrays


def folder_salts(manifest: Mapping[str, Any], leaves: int) -> list[int]:
    """Before version 3, a leaf's salt was its index."""
    return [*manifest["salts"]] if manifest["version"] >= 3 else [*range(leaves)]


def folder_schema(manifest: Mapping[str, Any], schema: Schema) -> Schema:
    """`schema`, but with the fixed room for bytes that an older folder has."""
    max_bytes = manifest["buffer"].get("max_bytes")
    return schema.with_room(max_bytes) if schema.room_grows and max_bytes else schema


def fill_added_arrays(old: Store, store: Store, manifest: Mapping[str, Any]) -> None:
    """Under the lock: works out those arrays that a folder with this manifest lacked.

    They lie in new files. So the folder stays whole at its old version until a new manifest has its
    name, and a kill before that loses nothing.
    """
    if old.bytes and store.schema.room_grows and not old.schema.room_grows:
        extents = old.bytes.find_extents()
        sizes = store.schema.sized(store.max_length, growth.room_for(extents))
        growth.resize(store, growth.reserve(store, sizes))
        assert store.bytes
        for env, (low, high) in enumerate(extents.T.tolist()):
            store.bytes.copy_from(old.bytes, env, low, high)
    if not has_checksums(manifest["version"]):
        durability.write_checksums(store, store.cursors)
        limiter = durability.limiter_settings(manifest["buffer"])
        durability.own_array(store, durability.LIMITER)[:] = limiter
