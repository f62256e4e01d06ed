"""Copying all of a store's contents out or in, for state_dicts, copies and moves.

Each function here touches only the slots that are in use.
"""

from collections.abc import Callable, Mapping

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
from alfbuf.store.runtime import LOADS, LONGEST_COPY_SECONDS, REPLACEMENTS
from alfbuf.store.schema import BYTES_KEY, CURSORS_KEY, METADATA_KEY, Schema
from alfbuf.store.store import MAY_WRAP, Store
from alfbuf.store.tensors import as_array, is_host
from alfbuf.system.memory import Array, require_memory


def snapshot(store: Store) -> dict[str, torch.Tensor]:
    """Returns every entry of the schema as it is at one moment, with zeros for all that is removed.

    The tensors are copies. But if the caller holds the lock, as inside `frozen()`, the columns and
    the bytes may be *lent*: the tensors then share the store's memory.

    Raises:
        NoSpaceError: if there is not enough memory for the copies.
    """
    is_frozen = store.lock.held() and not store.runtime.is_read_only
    with store.lock_when_no_write_is_open(), store.copying_all_rows():
        schema = store.schema
        own = contents_of(store)
        dropped = erasing.find_dropped(store)
        occupancy = Occupancy(schema, own, dropped)
        # Lending erases the slots that are not in use, and a write that is under way fills those.
        may_lend = is_frozen and not dropped and store.runtime.cancel_claims(LONGEST_COPY_SECONDS)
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
            # Without this, a power cut could bring back old cursors that count the erased rows.
            store.allocation.sync()
        for key in lent:
            if key == BYTES_KEY:
                _erase_unused_bytes(store)
            else:
                erasing.erase_unused(own[key], occupancy, key)
            contents[key] = own[key]
    erasing.erase_idle_references(schema, contents)
    contents[METADATA_KEY] = metadata_slots.tidied(np.asarray(contents[METADATA_KEY]))
    return as_tensors(schema, contents)


def sized_like(schema: Schema, tensors: Mapping[str, object]) -> Schema:
    """Returns `schema` with the ring length of the snapshot `tensors`, if its rings can grow.

    The snapshot need not have been checked. If it shows no valid length, the length stays.
    """
    first_column = tensors.get(schema.data_keys[0])
    shape = tuple(getattr(first_column, "shape", ()))
    has_valid_length = len(shape) > 1 and 0 < shape[1] <= schema.longest
    return schema.sized(shape[1] if has_valid_length else schema.max_length, schema.room)


def replace_contents(
    store: Store,
    cursors: Array,
    fill: Callable[[], None],
    sizes: Schema,
    when_empty: Callable[[], None] | None = None,
) -> None:
    """Replaces all that a store holds, under its lock.

    The store is first emptied, and gets its new cursors last. So a kill in between leaves it empty.

    Args:
        cursors: the new cursors, ``[CURSORS, envs]``.
        fill: writes all the other arrays.
        sizes: a schema with the sizes that the rings get, if they can grow.
        when_empty: is called once the store is empty, before the rings get those sizes.
    """
    cursors = cursors.copy()  # They may be the store's own.
    with store.lock:
        store.runtime.cancel_claims()
        reserved = growth.reserve(store, sizes, is_whole=True) if store.can_grow else None
        _evict_all_rows(store)
        if when_empty:
            when_empty()
        if reserved:
            growth.resize(store, reserved)
            store.capacity[MAY_WRAP] = cursors[NEXT].max() > store.max_length
        fill()
        if store.bytes:
            store.bytes.ends[:] = STALE
        store.reseed_for_rank()
        store.refresh_has_drops()
        store.runtime.signals[LOADS] += 1  # Any device has been sent only the empty store so far.
        store.commit(np.arange(cursors.size, dtype=np.int64), cursors)


def _evict_all_rows(store: Store) -> None:
    """Empties the store, and tells every cache and reader. Hold the lock."""
    runtime = store.runtime
    all_envs = np.arange(store.envs, dtype=np.int64)
    runtime.signals[LOADS] += 1
    runtime.signals[REPLACEMENTS] += 1
    runtime.note_edits()
    store.expect_final_rows(all_envs)
    np.maximum(runtime.furthest_positions, store.next, out=runtime.furthest_positions)
    store.set_cursor(OLDEST, all_envs, store.next)
    runtime.note_edits()  # A reader may have opened the folder since the first warning.


class Source:
    """Contents to copy into a store: a snapshot that has been checked, or another store's arrays.

    Args:
        schema: that of the store to copy into.
        contents: the values of every entry.
        dropped: the rows to leave out, in the form that `find_dropped` returns.

    Attributes:
        sizes: `schema`, with the sizes that a growing store needs for these contents.
        cursors: the cursors among the contents.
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
        """Makes a source from the tensors of a snapshot."""
        return cls(schema, as_contents(schema, tensors))

    def copy_to(self, store: Store) -> None:
        """Writes everything but the cursors to a store, which must already have the `sizes`."""
        schema = store.schema
        occupancy = Occupancy(schema, self._contents, self._dropped)
        # A plain copy of the metadata would leave it damaged if it were cut off.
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
    """Returns an independent store with the same contents, in which open episodes go on."""
    with store.lock_when_no_write_is_open(), store.copying_all_rows():
        other = Store.new(store.schema, device, shared, is_copy=True)
        if store.device.type == "meta":  # It has no values to copy.
            other.state["generator"][...] = store.state["generator"]
        else:
            source = Source(store.schema, contents_of(store), erasing.find_dropped(store))
            replace_contents(other, store.cursors, lambda: source.copy_to(other), store.schema)
            other.runtime.writers.copy_from(store.runtime.writers)
    return other


def contents_of(store: Store) -> Contents:
    """Returns every entry of the store's schema, as a view of the store's own memory."""
    contents: Contents = {}
    for key in store.schema.entries:
        if key in store.arrays:
            contents[key] = store.arrays[key]
        elif is_host(store.device):
            contents[key] = as_array(store.tensor_view(key))
        else:
            contents[key] = store.tensor_view(key)
    return contents


def _keys_to_lend(store: Store, occupancy: Occupancy) -> set[str]:
    """Returns the keys of the arrays that a snapshot shares with the store.

    Those are the columns and the bytes, with two exceptions. If the bytes have to be packed, they
    and their handles are copied. And a column that is not contiguous is copied, if memory allows.
    """
    schema = store.schema
    lent = set(schema.data_keys)
    scattered = {key for key in lent if not store.tensor_view(key).is_contiguous()}
    if _can_lend_bytes(store):
        lent.add(BYTES_KEY)
    else:
        lent -= {schema.data_keys[leaf] for leaf in schema.byte_leaves}
    try:
        require_memory(sum(occupancy.nbytes(key) for key in scattered))
    except NoSpaceError:
        return lent
    return lent - scattered


def _can_lend_bytes(store: Store) -> bool:
    """Whether each env's bytes are contiguous in memory, and hold no value that was replaced."""
    ring = store.bytes
    if not ring or ring.segment_bytes < ring.room:
        return False
    return ring.in_use() == sum(packing.packed_size(store, env) for env in range(store.envs))


def _erase_unused_bytes(store: Store) -> None:
    assert store.bytes
    for env, (low, high) in enumerate(store.bytes.extents().T.tolist()):
        for part in store.bytes.parts(env, high, low + store.bytes.room):
            if part.any():
                part[...] = 0


def _pack_bytes(store: Store, copies: Contents) -> None:
    """Adds the store's bytes to `copies` in packed form, and points the copied handles at them."""
    assert store.bytes
    schema = store.schema
    require_memory(store.bytes.in_use())
    packed = np.zeros((store.envs, schema.room), np.uint8)
    copies[BYTES_KEY] = packed
    arrays = host_arrays(copies)
    for env in np.flatnonzero(store.sizes()).tolist():
        for positions, handles in packing.packed_handles(store, env):
            for leaf in schema.byte_leaves:
                own = packing.handles_of_leaf(store, leaf, handles)
                arrays[schema.data_keys[leaf]][env, positions % store.max_length] = own
        address = 0
        for values in packing.packed_bytes(store, env):
            packed[env, address : address + len(values)] = values
            address += len(values)


def _copies(schema: Schema, source: Contents, occupancy: Occupancy, keys: set[str]) -> Contents:
    """Returns contiguous copies of some entries. On the host, unused slots take no real memory."""
    keys_on_host = keys & host_arrays(source).keys()
    require_memory(sum(occupancy.nbytes(key) for key in keys_on_host))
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
    """Copies the entry `key`: the kept slots if it is a ring, and else all of it."""
    if not schema.entries[key].is_ring:
        copy_into(target, source)
        return
    for region in occupancy.kept(key):
        copy_into(target[region], source[region])
