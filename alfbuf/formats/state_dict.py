"""The state_dict: every array whole. It is checked before any of it is taken over."""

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

VERSION = 3  # of the state_dict, the file and the folder
VERSION_KEY = STATE + "version"

_PHASES = (CLOSED, OPEN, ENDING, OPEN | RESTART, ENDING | RESTART)


def saved_entries(schema: Schema) -> dict[str, Entry]:
    """What a state_dict or a file holds, in its order."""
    version = Entry(integers(), Kind.CONSTANT, VERSION)
    return {CURSORS_KEY: schema.entries[CURSORS_KEY], VERSION_KEY: version} | schema.entries


def check_cursors(cursors: Array, max_length: int) -> None:
    start, end, episode, opened, phase = cursors
    sound = (start >= 0) & (start <= end) & (end < 2**62) & (end - start <= max_length)
    sound &= (episode >= 0) & (episode <= end) & (opened >= 0) & (opened <= end)
    sound &= np.isin(phase, _PHASES)
    if not sound.all():
        env = int(sound.argmin())
        raise FormatError(
            f"the cursors of env {env} make no sense for a max_length of {max_length}: "
            f"start, end, episode, its start and its phase are {cursors[:, env].tolist()}"
        )


def check_constants(schema: Schema, arrays: Mapping[str, Array], what: str) -> None:
    for key, entry in schema.entries.items():
        if entry.kind is Kind.CONSTANT and arrays[key] != entry.initial:
            raise FormatError(f"{what} has another {key.removeprefix(STATE).replace('_', ' ')}")


def own_entries(store: Store, entries: Mapping[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """The buffer's part of a state_dict of any version, under today's keys; and the keys it had."""
    return migrations.upgrade_state_dict(store, entries)


def checked_state(schema: Schema, tensors: Mapping[str, Any]) -> dict[str, Array]:
    """Checks that `tensors` fit `schema`, and gives all but the data as `Store.state` has it."""
    if VERSION_KEY in tensors:
        check_tensor(VERSION_KEY, tensors[VERSION_KEY], (), torch.int64)
        check_version(tensors[VERSION_KEY].item(), VERSION, "the state_dict")
    saved = saved_entries(schema)
    missing = sorted(saved.keys() - tensors.keys())
    extra = sorted(tensors.keys() - saved.keys())
    if missing or extra:
        raise FormatError(
            "the state_dict is of a buffer with another spec or other parts: "
            f"it lacks {missing} and has extra {extra}"
        )
    schema = sized_like(schema, tensors)
    _require_same_length(schema, tensors)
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


def _with_room_of(schema: Schema, saved_bytes: Any) -> Schema:
    room = [*getattr(saved_bytes, "shape", ())[1:]]
    schema = schema.sized(schema.max_length, max([1, *room]))
    if room != [schema.room]:
        raise FormatError(
            f"the state_dict has {room} bytes for each env, and max_bytes gives {schema.room}"
        )
    return schema


def _require_same_length(schema: Schema, tensors: Mapping[str, Any]) -> None:
    """Raises if every leaf has one `max_length`, and it is not the buffer's."""
    leaves = [tensors[key] for key in schema.data_keys]
    if not all(torch.is_tensor(leaf) and not leaf.is_nested for leaf in leaves):
        return
    sizes = {tuple(leaf.shape[:2]) for leaf in leaves}
    match [*sizes]:
        case [(schema.envs, length)] if length != schema.max_length:
            raise FormatError(
                f"the state_dict is of a buffer whose max_length or capacity is {length}, and this "
                f"one's is {schema.max_length}. Load it into a buffer of that size. To resize it, "
                "`save` that to a file, and give the new size to `alfbuf.load`"
            )
