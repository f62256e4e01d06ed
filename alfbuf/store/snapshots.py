"""A store's contents, out and in: for state_dicts, copies, and moves to other memory.

Each of these touches only the slots that are in use.
"""

from collections.abc import Callable, Mapping

import numpy as np
import torch

from alfbuf.errors import NoSpaceError
from alfbuf.store import erasing, metadata_slots
from alfbuf.store.index import OLDEST
from alfbuf.store.live import LOADS
from alfbuf.store.occupancy import (
    Contents,
    Occupancy,
    as_contents,
    as_tensors,
    copy_into,
    zeros_like,
)
from alfbuf.store.schema import BYTES_KEY, CURSORS_KEY, METADATA_KEY, Schema
from alfbuf.store.store import LONGEST_COPY, Store
from alfbuf.store.tensors import as_array, is_host
from alfbuf.system.memory import Array, require_memory


def snapshot(store: Store) -> dict[str, torch.Tensor]:
    """Every entry of the schema at one moment, with zeros in place of all that was removed.

    The tensors are copies. But if the caller holds the lock, the data may be the store's own.
    """
    schema = store.schema
    is_frozen = store.lock.held()
    with store.still():
        own = contents_of(store)
        occupancy = Occupancy(schema, own)
        dropped = erasing.find_dropped(store)
        # A write that is under way fills slots that are not in use yet, and so would be erased.
        may_lend = is_frozen and not dropped and store.live.cancel_claims(LONGEST_COPY)
        lent = _keys_to_lend(store, occupancy) if may_lend else set()
        try:
            contents = _copies(schema, own, occupancy, own.keys() - lent)
        except (MemoryError, torch.OutOfMemoryError) as error:
            other_way = "" if is_frozen else ", and nor does state_dict inside `buffer.frozen()`"
            raise NoSpaceError(
                f"cannot copy the buffer: {error}. `buffer.save` needs no copy{other_way}"
            ) from None
        if lent and store.checksums is not None and store.home:
            store.home.block.sync()  # or after a power cut, old cursors could count erased rows
        for key in lent:
            erasing.erase_unused(own[key], occupancy, key)
            contents[key] = own[key]
    for env, is_dropped in dropped.items():
        oldest = int(contents[CURSORS_KEY][OLDEST, env])
        erasing.erase_dropped(schema, contents, env, oldest, is_dropped)
    erasing.erase_idle_references(schema, contents)
    contents[METADATA_KEY] = metadata_slots.tidied(np.asarray(contents[METADATA_KEY]))
    return as_tensors(schema, contents)


def replace_contents(store: Store, cursors: Array, fill: Callable[[], None]) -> None:
    """Empties the store, has `fill` write its arrays, and then publishes `cursors`."""
    cursors = cursors.flatten()  # a copy: they may be the store's own
    with store.lock:
        store.live.cancel_claims()
        store.live.signals[LOADS] += 1
        store.live.note_edits()
        store.doubt_final_rows(np.arange(store.envs, dtype=np.int64))
        np.maximum(store.live.horizon, store.next, out=store.live.horizon)
        store.set_cursor(OLDEST, np.arange(store.envs, dtype=np.int64), store.next)
        fill()
        store.follow_rank()
        store.look_for_drops()
        store.live.signals[LOADS] += 1  # again, since a device has been told of the empty store
        store.commit(np.arange(len(cursors), dtype=np.int64), cursors)


def copy_arrays(store: Store, tensors: Mapping[str, torch.Tensor]) -> None:
    """Writes all of a snapshot that is known to fit, but for its cursors."""
    schema = store.schema
    source = as_contents(schema, tensors)
    occupancy = Occupancy(schema, source)
    for key, target in contents_of(store).items():
        if key == METADATA_KEY:  # A plain copy that was cut off would leave it damaged.
            metadata_slots.take_over(store, as_array(tensors[key]))
        elif key != CURSORS_KEY:
            _copy_used(schema, key, target, source[key], occupancy)
        if schema.entries[key].is_ring and key not in _data_and_bytes(schema):
            erasing.erase_unused(target, occupancy, key)


def copy_of(store: Store, device: torch.device, shared: bool) -> Store:
    """An independent store with the same contents, in which open episodes go on."""
    other = Store.new(store.schema, device, shared, is_copy=True)
    with store.still():
        if store.device.type == "meta":  # which has no rows
            other.state["generator"][...] = store.state["generator"]
        else:
            tensors = {key: store.alias(key) for key in store.schema.entries}
            replace_contents(other, store.cursors, lambda: copy_arrays(other, tensors))
            other.live.writers.copy_from(store.live.writers)
    return other


def contents_of(store: Store) -> Contents:
    def content(key: str) -> Array | torch.Tensor:
        if key in store.arrays:
            return store.arrays[key]
        return as_array(store.alias(key)) if is_host(store.device) else store.alias(key)

    return {key: content(key) for key in store.schema.entries}


def _data_and_bytes(schema: Schema) -> set[str]:
    return {*schema.data_keys, BYTES_KEY} & schema.entries.keys()


def _keys_to_lend(store: Store, occupancy: Occupancy) -> set[str]:
    """The large arrays, but for those that are not contiguous, if a copy of them can be had."""
    large = _data_and_bytes(store.schema)
    scattered = {key for key in large if not store.alias(key).is_contiguous()}
    try:
        require_memory(sum(map(occupancy.nbytes, scattered)))
    except NoSpaceError:
        return large
    return large - scattered


def _copies(schema: Schema, source: Contents, occupancy: Occupancy, keys: set[str]) -> Contents:
    """Contiguous copies. The host takes no memory for their zeros."""
    require_memory(sum(occupancy.nbytes(k) for k in keys if isinstance(source[k], np.ndarray)))
    copies: Contents = {}
    for key in keys:
        copies[key] = zeros_like(source[key], source[key].shape)
        _copy_used(schema, key, copies[key], source[key], occupancy)
    return copies


def _copy_used(
    schema: Schema,
    key: str,
    target: Array | torch.Tensor,
    source: Array | torch.Tensor,
    occupancy: Occupancy,
) -> None:
    if not schema.entries[key].is_ring:
        copy_into(target, source)
        return
    for region in occupancy.used(key):
        copy_into(target[region], source[region])
