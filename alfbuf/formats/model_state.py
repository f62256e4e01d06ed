"""Makes a buffer's state_dict safe inside that of a model.

Two things can happen to a model's state_dict that would ruin a buffer's. Distributed checkpoints
assume that every rank has the same tensor under a key, so each rank's buffer gets keys of its own.
And training code may average the state_dicts of several models, so the rows carry a checksum.
"""

import re
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from alfbuf.errors import FormatError
from alfbuf.formats.chunks import as_bytes
from alfbuf.formats.state_dict import (
    VERSION,
    VERSION_KEY,
    checked_state,
    saved_entries,
    upgraded_entries,
)
from alfbuf.store.generator import ROWS_CHECKSUM
from alfbuf.store.occupancy import Occupancy, as_contents
from alfbuf.store.schema import CURSORS_KEY, DATA, STATE, Schema
from alfbuf.store.snapshots import sized_like, snapshot
from alfbuf.store.store import Store
from alfbuf.store.tensors import as_array
from alfbuf.system.ranks import rank_in_group

_GENERATOR_KEY = STATE + "generator"
_RANKED_KEY = re.compile(r"rank([1-9][0-9]*)\|(.*)", re.DOTALL)
_ADVICE = (
    "An average of two agents' buffers would hold steps that never happened: average only their "
    "parameters() and buffers(), or pass persistent=False. To edit rows, use set_field"
)


def saved_keys(schema: Schema) -> list[str]:
    """Returns the keys of a state_dict that is taken in this process.

    torch.distributed.checkpoint keeps only one tensor for each key, so each rank above 0 puts its
    number in front of its keys. Marking the tensors instead would not work, because no mark
    survives the copies that `async_save` makes.
    """
    rank = rank_in_group()
    prefix = f"rank{rank}|" if rank else ""
    return [prefix + key for key in saved_entries(schema)]


def split_rank(name: str) -> tuple[int, str]:
    """Splits a key of `saved_keys` into the rank that saved it and the key without that rank."""
    match = _RANKED_KEY.fullmatch(name)
    return (int(match[1]), match[2]) if match else (0, name)


def saved_tensors(store: Store) -> dict[str, torch.Tensor]:
    """Returns the tensors of the store's state_dict, under the keys of `saved_keys`."""
    tensors = snapshot(store) | {VERSION_KEY: torch.tensor(VERSION, device="cpu")}
    if store.device.type != "meta":
        as_array(tensors[_GENERATOR_KEY])[ROWS_CHECKSUM] = _checksum(store.schema, tensors)
    keys = zip(saved_keys(store.schema), saved_entries(store.schema), strict=True)
    return {ranked_key: tensors[key] for ranked_key, key in keys}


def entries_to_load(state_dict: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Returns the entries of `state_dict` under `prefix`, with that prefix and any rank taken off.

    If there is one rank's buffer, any process may load it. If there are several, each process gets
    that of its own rank. The entries of the buffer's submodules are always included.

    Raises:
        FormatError: if there are several ranks' buffers, and this job lacks any of those ranks.
    """
    by_rank: dict[int, dict[str, Any]] = {}
    others = {}
    for name, value in state_dict.items():
        if not name.startswith(prefix):
            continue
        local_name = name.removeprefix(prefix)
        rank, key = split_rank(local_name)
        if key.startswith((DATA, STATE)):
            by_rank.setdefault(rank, {})[key] = value
        else:
            others[local_name] = value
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
    """Calls `refuse_changed_rows` on a state_dict that the user's load hooks have not seen yet.

    A state_dict that does not fit the buffer passes, because those hooks may still convert it.
    """
    try:
        tensors, _ = upgraded_entries(store, entries_to_load(state_dict, prefix))
        checked_state(store.schema, tensors)
    except FormatError:
        return
    refuse_changed_rows(store.schema, tensors)


def refuse_averaged_cursors(tensors: Mapping[str, object]) -> None:
    """Raises a `FormatError` if the cursors are floats, as averaging state_dicts makes them."""
    cursors = tensors.get(CURSORS_KEY)
    if isinstance(cursors, torch.Tensor) and cursors.is_floating_point():
        raise FormatError(f"{CURSORS_KEY!r}: expected torch.int64, got {cursors.dtype}. {_ADVICE}")


def refuse_changed_rows(schema: Schema, tensors: Mapping[str, torch.Tensor]) -> None:
    """Raises a `FormatError` if the rows of a state_dict fail the checksum that it was taken with.

    The state_dict must fit `schema`. An older one has 0 in place of a checksum, and always passes.
    """
    saved = int(as_array(tensors[_GENERATOR_KEY])[ROWS_CHECKSUM])
    if saved and saved != _checksum(schema, tensors):
        raise FormatError(
            "the state_dict's rows have changed since it was taken. One from inside `frozen()` "
            f"changes with its buffer, so save it before that block ends. {_ADVICE}"
        )


def _checksum(schema: Schema, tensors: Mapping[str, torch.Tensor]) -> int:
    """Returns the CRC-32 of the stored rows plus 1, so that it is never 0.

    The rows are taken key by key in sorted order, then env by env, and then slot by slot.
    """
    contents = as_contents(schema, tensors)
    occupancy = Occupancy(sized_like(schema, tensors), contents)
    checksum = 0
    for key in sorted(schema.data_keys):
        for region in occupancy.used(key):
            rows = as_array(contents[key][region])
            checksum = zlib.crc32(as_bytes(rows).data, checksum)
    return checksum + 1
