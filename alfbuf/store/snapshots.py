"""A store's contents, out and in: for state_dicts, copies, and moves to other memory.

Each of these touches only the slots that are in use.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from alfbuf.errors import NoSpaceError
from alfbuf.store import erasing, growth, metadata_slots, packing
from alfbuf.store.byte_ring import STALE, ByteRing
from alfbuf.store.index import NEXT, OLDEST
from alfbuf.store.occupancy import (
    Contents,
    Occupancy,
    as_contents,
    as_tensors,
    copy_into,
    host_arrays,
    zeros_like,
)
from alfbuf.store.runtime import CONTENTS, LOADS
from alfbuf.store.schema import BYTES_KEY, CURSORS_KEY, METADATA_KEY, Schema
from alfbuf.store.store import LONGEST_COPY, MAY_WRAP, Store
from alfbuf.store.tensors import as_array, is_host
from alfbuf.system.memory import Array, require_memory


def snapshot(store: Store) -> dict[str, torch.Tensor]:
    """Every entry of the schema at one moment, with zeros in place of all that was removed.

    The tensors are copies. But if the caller holds the lock, the data may be the store's own.
    """
    is_frozen = store.lock.held() and not store.runtime.is_read_only
    with store.lock_when_no_write_is_open(), store.copying_out():
        schema = store.schema
        own = contents_of(store)
        dropped = erasing.find_dropped(store)
        occupancy = Occupancy(schema, own, dropped)
        # A write that is under way fills slots that are not in use yet, and so would be erased.
        may_lend = is_frozen and not dropped and store.runtime.cancel_claims(LONGEST_COPY)
        lent = _keys_to_lend(store, occupancy) if may_lend else set()
        try:
            contents = _copies(schema, own, occupancy, own.keys() - lent - {BYTES_KEY})
            if store.bytes and BYTES_KEY not in lent:
                _pack_bytes(store, contents)
        except (MemoryError, torch.OutOfMemoryError) as error:
            other_way = "" if is_frozen else ", and nor does state_dict inside `buffer.frozen()`"
            raise NoSpaceError(
                f"cannot copy the buffer: {error}. `buffer.save` needs no copy{other_way}"
            ) from None
        if lent and store.checksums is not None:
            store.allocation.sync()  # or after a power cut, old cursors could count erased rows
        for key in lent:
            if key == BYTES_KEY:
                _erase_unused_bytes(store)
            else:
                erasing.erase_unused(own[key], occupancy, key)
            contents[key] = own[key]
    erasing.erase_idle_references(schema, contents)
    contents[METADATA_KEY] = metadata_slots.tidied(np.asarray(contents[METADATA_KEY]))
    return as_tensors(schema, contents)


def sized_like(schema: Schema, tensors: Mapping[str, Any]) -> Schema:
    """`schema`, with the length of a snapshot's rings if its own grow."""
    shape = [*getattr(tensors.get(schema.data_keys[0]), "shape", ())]
    length = shape[1] if len(shape) > 1 and 0 < shape[1] <= schema.longest else schema.max_length
    return schema.sized(length, schema.room)


def replace_contents(
    store: Store,
    cursors: Array,
    fill: Callable[[], None],
    sizes: Schema,
    when_empty: Callable[[], None] | None = None,
) -> None:
    """Empties the store, has `fill` write its arrays, and then publishes `cursors`.

    Args:
        sizes: a schema with the sizes that the rings get, if they can grow.
        when_empty: is called before they get them.
    """
    cursors = cursors.copy()  # they may be the store's own
    with store.lock:
        store.runtime.cancel_claims()
        reserved = growth.reserve(store, sizes, is_whole=True) if store.can_grow else None
        store.runtime.signals[LOADS] += 1
        store.runtime.signals[CONTENTS] += 1
        store.runtime.note_edits()
        store.expect_final_rows(np.arange(store.envs, dtype=np.int64))
        np.maximum(
            store.runtime.furthest_positions, store.next, out=store.runtime.furthest_positions
        )
        store.set_cursor(OLDEST, np.arange(store.envs, dtype=np.int64), store.next)
        store.runtime.note_edits()  # again, for a reader who opened the folder since the first time
        if when_empty:
            when_empty()
        if reserved:
            growth.resize(store, reserved)
            store.capacity[MAY_WRAP] = cursors[NEXT].max() > store.max_length
        fill()
        if store.bytes:
            store.bytes.ends[:] = STALE
        store.follow_rank()
        store.look_for_drops()
        store.runtime.signals[LOADS] += 1  # again, since a device has been told of the empty store
        store.commit(np.arange(cursors.size, dtype=np.int64), cursors)


class Source:
    """A snapshot, or another store's arrays, that is known to fit a store.

    Args:
        dropped: as for `Occupancy`. Those rows are not copied.

    Attributes:
        sizes: the store's schema, with the sizes that hold it.
    """

    def __init__(
        self, schema: Schema, contents: Contents, dropped: Mapping[int, list[int]] | None = None
    ) -> None:
        self._dropped = dropped
        self.sizes = sized_like(schema, contents)
        self.cursors = as_array(contents[CURSORS_KEY])
        self._contents = contents
        self._ring = ByteRing(self.sizes, host_arrays(contents)) if schema.byte_leaves else None
        if self._ring:
            self._extents = self._ring.find_extents()
            self.sizes = self.sizes.sized(self.sizes.max_length, growth.room_for(self._extents))

    @classmethod
    def of(cls, schema: Schema, tensors: Mapping[str, torch.Tensor]) -> "Source":
        return cls(schema, as_contents(schema, tensors))

    def copy_to(self, store: Store) -> None:
        """Writes all of it but the cursors, to a store that has those sizes."""
        schema = store.schema
        occupancy = Occupancy(schema, self._contents, self._dropped)
        # A plain copy that was cut off would leave it damaged.
        metadata_slots.write(store, metadata_slots.text_in(as_array(self._contents[METADATA_KEY])))
        for key, target in contents_of(store).items():
            if key in (CURSORS_KEY, BYTES_KEY, METADATA_KEY):
                continue
            _copy_used(schema, key, target, self._contents[key], occupancy)
            if schema.entries[key].is_ring and key not in schema.data_keys:
                erasing.erase_unused(target, occupancy, key)
        if store.bytes and self._ring:
            for env, (low, high) in enumerate(self._extents.T.tolist()):
                store.bytes.copy_from(self._ring, env, low, high)


def copy_of(store: Store, device: torch.device, shared: bool) -> Store:
    """An independent store with the same contents, in which open episodes go on."""
    with store.lock_when_no_write_is_open(), store.copying_out():
        other = Store.new(store.schema, device, shared, is_copy=True)
        if store.device.type == "meta":  # which has no rows
            other.state["generator"][...] = store.state["generator"]
        else:
            source = Source(store.schema, contents_of(store), erasing.find_dropped(store))
            replace_contents(other, store.cursors, lambda: source.copy_to(other), store.schema)
            other.runtime.writers.copy_from(store.runtime.writers)
    return other


def contents_of(store: Store) -> Contents:
    def content(key: str) -> Array | torch.Tensor:
        if key in store.arrays:
            return store.arrays[key]
        return as_array(store.alias(key)) if is_host(store.device) else store.alias(key)

    return {key: content(key) for key in store.schema.entries}


def _keys_to_lend(store: Store, occupancy: Occupancy) -> set[str]:
    """The large arrays, but for those that are not contiguous, if a copy of them can be had."""
    schema = store.schema
    large = set(schema.data_keys)
    scattered = {key for key in large if not store.alias(key).is_contiguous()}
    if _can_lend_bytes(store):
        large.add(BYTES_KEY)
    else:
        large -= {schema.data_keys[leaf] for leaf in schema.byte_leaves}
    try:
        require_memory(sum(map(occupancy.nbytes, scattered)))
    except NoSpaceError:
        return large
    return large - scattered


def _can_lend_bytes(store: Store) -> bool:
    """Whether they lie as in a snapshot, with no replaced value among them."""
    ring = store.bytes
    if not ring or ring.piece < ring.room:
        return False
    return ring.in_use() == sum(packing.packed_size(store, env) for env in range(store.envs))


def _erase_unused_bytes(store: Store) -> None:
    assert store.bytes
    for env, (low, high) in enumerate(store.bytes.extents().T.tolist()):
        for part in store.bytes.parts(env, high, low + store.bytes.room):
            if part.any():
                part[...] = 0


def _pack_bytes(store: Store, copies: Contents) -> None:
    """Adds the bytes to the copies of a store's other arrays, and gives those the new handles."""
    assert store.bytes
    schema = store.schema
    require_memory(store.bytes.in_use())
    copies[BYTES_KEY] = packed = np.zeros((store.envs, schema.room), np.uint8)
    arrays = host_arrays(copies)
    for env in np.flatnonzero(store.sizes()).tolist():
        for positions, handles in packing.packed_handles(store, env):
            for leaf in schema.byte_leaves:
                own = packing.handles_of(store, leaf, handles)
                arrays[schema.data_keys[leaf]][env, positions % store.max_length] = own
        address = 0
        for values in packing.packed_bytes(store, env):
            packed[env, address : address + len(values)] = values
            address += len(values)


def _copies(schema: Schema, source: Contents, occupancy: Occupancy, keys: set[str]) -> Contents:
    """Contiguous copies. The host takes no memory for their zeros."""
    require_memory(sum(map(occupancy.nbytes, keys & host_arrays(source).keys())))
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
    for region in occupancy.kept(key):
        copy_into(target[region], source[region])
