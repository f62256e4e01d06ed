"""What a buffer's state_dict holds, and the checks that it must pass before any of it is loaded.

A state_dict has each of the buffer's arrays in full. The file and the folder use the same keys,
and share some of these checks.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from alfbuf.errors import FormatError
from alfbuf.formats import migrations
from alfbuf.formats.description import check_tensor, check_version
from alfbuf.store import metadata_slots
from alfbuf.store.byte_ring import ByteRing
from alfbuf.store.index import CLOSED, ENDING, OPEN, RESTART
from alfbuf.store.schema import (
    BYTES_KEY,
    CURSORS_KEY,
    METADATA_KEY,
    STATE,
    Entry,
    Kind,
    Schema,
    integers,
)
from alfbuf.store.snapshots import sized_like
from alfbuf.store.store import Store
from alfbuf.store.tensors import as_array
from alfbuf.system.memory import Array

VERSION = 3  # The state_dict, the file and the folder share one version number.
VERSION_KEY = STATE + "version"
PRIORITIES_KEY = STATE + "priorities"

# Every stored position, episode number and address is below this, so sums of two fit an int64.
COUNTER_LIMIT = 2**62

_VALID_PHASES = (CLOSED, OPEN, ENDING, OPEN | RESTART, ENDING | RESTART)


def saved_entries(schema: Schema) -> dict[str, Entry]:
    """Describes the arrays that a state_dict or a file holds, in the order of a state_dict."""
    version = Entry(integers(), Kind.CONSTANT, VERSION)
    return {CURSORS_KEY: schema.entries[CURSORS_KEY], VERSION_KEY: version} | schema.entries


def check_cursors(cursors: Array, max_length: int) -> None:
    """Raises a `FormatError` unless a buffer can have these cursors, ``[CURSORS, envs]``."""
    oldest, end, episode, opened_at, phase = cursors
    is_valid = (oldest >= 0) & (oldest <= end) & (end < COUNTER_LIMIT)
    is_valid &= end - oldest <= max_length
    is_valid &= (episode >= 0) & (episode <= end)
    is_valid &= (opened_at >= 0) & (opened_at <= end)
    is_valid &= np.isin(phase, _VALID_PHASES)
    if not is_valid.all():
        env = int(is_valid.argmin())
        raise FormatError(
            f"the cursors of env {env} make no sense for a max_length of {max_length}: "
            f"start, end, episode, its start and its phase are {cursors[:, env].tolist()}"
        )


def check_constants(schema: Schema, arrays: Mapping[str, Array], what: str) -> None:
    """Raises a `FormatError` about `what` if a constant, such as the layout, has another value."""
    for key, entry in schema.entries.items():
        if entry.kind is Kind.CONSTANT and arrays[key] != entry.initial:
            raise FormatError(f"{what} has another {key.removeprefix(STATE).replace('_', ' ')}")


def upgraded_entries(store: Store, entries: Mapping[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """Returns the buffer's own entries of a state_dict of any version, with the current keys.

    The second result has the keys that those entries had in `entries`.
    """
    return migrations.upgrade_state_dict(store, entries)


def checked_state(schema: Schema, tensors: Mapping[str, Any]) -> dict[str, Array]:
    """Checks that the tensors of a state_dict fit `schema`, and that their values make sense.

    Returns:
        Every array but the data, by its name in `Store.state`.

    Raises:
        FormatError: if a key is missing or extra, or if any tensor fails a check.
    """
    if VERSION_KEY in tensors:
        check_tensor(VERSION_KEY, tensors[VERSION_KEY], (), torch.int64)
        check_version(tensors[VERSION_KEY].item(), VERSION, "the state_dict")
    saved = saved_entries(schema)
    missing = sorted(saved.keys() - tensors.keys())
    extra = sorted(tensors.keys() - saved.keys())
    if missing or extra:
        raise FormatError(
            "the state_dict is of a buffer with another spec or other parts, such as a selector, "
            f"a transform or a limiter: it lacks {missing} and has extra {extra}"
        )
    schema = sized_like(schema, tensors)
    _require_same_size(schema, tensors)
    if schema.byte_leaves:
        schema = _with_room_of(schema, tensors[BYTES_KEY])
    for key, entry in schema.entries.items():
        check_tensor(key, tensors[key], schema.shape(entry), entry.spec.dtype)
    arrays = {key: as_array(tensors[key]) for key in schema.entries if key.startswith(STATE)}
    check_constants(schema, arrays, "the state_dict")
    metadata_slots.decode(arrays[METADATA_KEY], "the state_dict")
    check_cursors(arrays[CURSORS_KEY], schema.max_length)
    if schema.byte_leaves:
        keys = [schema.data_keys[leaf] for leaf in schema.byte_leaves]
        handles = {key: as_array(tensors[key]) for key in keys}
        ByteRing(schema, arrays | handles).check()
    return {key.removeprefix(STATE): array for key, array in arrays.items()}


def _with_room_of(schema: Schema, saved_bytes: object) -> Schema:
    """Returns `schema` with the room that `saved_bytes` has, or raises if it cannot have that."""
    room_shape = list(getattr(saved_bytes, "shape", ())[1:])
    schema = schema.sized(schema.max_length, max([1, *room_shape]))
    if room_shape != [schema.room]:
        raise FormatError(
            f"the state_dict has {room_shape} bytes for each env, and max_bytes gives {schema.room}"
        )
    return schema


def _require_same_size(schema: Schema, tensors: Mapping[str, Any]) -> None:
    """Raises a helpful error if the state_dict is that of a buffer of another size.

    Any other mismatch of shapes is left for `check_tensor` to report.
    """
    leaves = [tensors[key] for key in schema.data_keys]
    if not all(torch.is_tensor(leaf) and not leaf.is_nested for leaf in leaves):
        return
    outer_shapes = {tuple(leaf.shape[:2]) for leaf in leaves}
    match list(outer_shapes):
        case [(schema.envs, length)] if length != schema.max_length:
            raise FormatError(
                f"the state_dict is of a buffer whose max_length or capacity is {length}, and this "
                f"one's is {schema.max_length}. Load it into a buffer of that size. To resize it, "
                "`save` that to a file, and give the new size to `alfbuf.load`"
            )
        case [(envs, _)] if envs != schema.envs:
            raise FormatError(
                f"the state_dict is of a buffer whose num_environments is {envs}, and this one's "
                f"is {schema.envs}"
            )
