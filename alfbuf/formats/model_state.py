"""What a state_dict needs to pass through the code round a model: ranks, and averaging."""

import re
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from alfbuf.errors import FormatError
from alfbuf.formats.state_dict import (
    VERSION,
    VERSION_KEY,
    checked_state,
    own_entries,
    saved_entries,
)
from alfbuf.store.occupancy import Occupancy, as_contents
from alfbuf.store.schema import CURSORS_KEY, DATA, STATE, Schema
from alfbuf.store.snapshots import sized_like, snapshot
from alfbuf.store.store import ROWS_CHECKSUM, Store
from alfbuf.store.tensors import as_array
from alfbuf.system.ranks import rank_in_group

_GENERATOR_KEY = STATE + "generator"
_RANKED_KEY = re.compile(r"rank([1-9][0-9]*)\|(.*)", re.DOTALL)
_ADVICE = (
    "An average of two agents' buffers would hold steps that never happened: average only their "
    "parameters() and buffers(), or pass persistent=False. To edit rows, use set_field"
)


def saved_keys(schema: Schema) -> list[str]:
    """The keys of a state_dict that is taken in this process.

    torch.distributed.checkpoint keeps one tensor for each key, so ranks above 0 put their number
    in front. No mark on the tensors would survive the copies that its async_save makes.
    """
    rank = rank_in_group()
    prefix = f"rank{rank}|" if rank else ""
    return [prefix + key for key in saved_entries(schema)]


def split_rank(name: str) -> tuple[int, str]:
    """The rank that saved under `name`, and the key without it."""
    match = _RANKED_KEY.fullmatch(name)
    return (int(match[1]), match[2]) if match else (0, name)


def saved_tensors(store: Store) -> dict[str, torch.Tensor]:
    tensors = snapshot(store) | {VERSION_KEY: torch.tensor(VERSION, device="cpu")}
    if store.device.type != "meta":
        as_array(tensors[_GENERATOR_KEY])[ROWS_CHECKSUM] = _checksum(store.schema, tensors)
    keys = zip(saved_keys(store.schema), saved_entries(store.schema), strict=True)
    return {name: tensors[key] for name, key in keys}


def entries_to_load(state_dict: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The entries under `prefix`, by their keys. Of several ranks' buffers, it takes this one's."""
    by_rank: dict[int, dict[str, Any]] = {}
    others = {}
    for name, value in state_dict.items():
        if name.startswith(prefix):
            rank, key = split_rank(name.removeprefix(prefix))
            if key.startswith((DATA, STATE)):
                by_rank.setdefault(rank, {})[key] = value
            else:
                others[name.removeprefix(prefix)] = value
    if len(by_rank) <= 1:
        return others | next(iter(by_rank.values()), {})
    own_rank = rank_in_group()
    if own_rank is None or max(by_rank) >= torch.distributed.get_world_size():
        raise FormatError(
            f"the state_dict holds the buffers of ranks {sorted(by_rank)}, and not all of those "
            "ranks are here to take them. Keep one rank's keys: those of rank 1 begin with "
            f"{prefix + 'rank1|'!r}, and so on, and those of rank 0 with {prefix + DATA!r} or "
            f"{prefix + STATE!r}"
        )
    return others | by_rank.get(own_rank, {})


def check_before_hooks(store: Store, state_dict: Mapping[str, Any], prefix: str) -> None:
    """Refuses changed rows. What does not fit the buffer yet is left for the hooks to convert."""
    try:
        tensors, _ = own_entries(store, entries_to_load(state_dict, prefix))
        checked_state(store.schema, tensors)
    except FormatError:
        return
    refuse_changed_rows(store.schema, tensors)


def refuse_averaged_cursors(tensors: Mapping[str, object]) -> None:
    cursors = tensors.get(CURSORS_KEY)
    if isinstance(cursors, torch.Tensor) and cursors.is_floating_point():
        raise FormatError(f"{CURSORS_KEY!r}: expected torch.int64, got {cursors.dtype}. {_ADVICE}")


def refuse_changed_rows(schema: Schema, tensors: Mapping[str, torch.Tensor]) -> None:
    """For a state_dict that fits `schema`. Older ones have 0 in place of a checksum."""
    saved = int(as_array(tensors[_GENERATOR_KEY])[ROWS_CHECKSUM])
    if saved and saved != _checksum(schema, tensors):
        raise FormatError(
            "the state_dict's rows have changed since it was taken. One from inside `frozen()` "
            f"changes with its buffer, so save it before that block ends. {_ADVICE}"
        )


def _checksum(schema: Schema, tensors: Mapping[str, torch.Tensor]) -> int:
    """One more than the CRC-32 of the stored rows: key by key, env by env, and slot by slot."""
    contents = as_contents(schema, tensors)
    occupancy = Occupancy(sized_like(schema, tensors), contents)
    checksum = 0
    for key in sorted(schema.data_keys):
        for region in occupancy.used(key):
            rows = np.ascontiguousarray(as_array(contents[key][region]))
            checksum = zlib.crc32(rows.reshape(-1).view(np.uint8).data, checksum)
    return checksum + 1
