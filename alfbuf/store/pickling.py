"""How a store is pickled, and how multiprocessing sends it to another process.

A pickle holds a copy of the slots in use. multiprocessing sends such a copy of a private store, but
of a shared store it sends only the descriptors of its memory.
"""

import copyreg
import functools
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterator
from multiprocessing import reduction
from typing import Any, NamedTuple, TypeAlias

import torch

from alfbuf.store.byte_ring import ByteRing
from alfbuf.store.generator import SENT_COPY
from alfbuf.store.growth import whole_segments
from alfbuf.store.occupancy import (
    Contents,
    Occupancy,
    as_contents,
    as_tensors,
    copy_into,
    host_arrays,
    zeros_like,
)
from alfbuf.store.read_only import ReadOnlyStore
from alfbuf.store.runtime import IS_INHERITED
from alfbuf.store.schema import BYTES_KEY, CURSORS_KEY, Schema
from alfbuf.store.snapshots import contents_of, replace_contents, sized_like, snapshot
from alfbuf.store.store import Store
from alfbuf.store.tensors import as_array
from alfbuf.system.memory import Array

# What pickle stores for an object: a function that rebuilds it, and that function's arguments.
_Reduced: TypeAlias = tuple[Callable[..., Any], tuple[object, ...]]

_HOST = torch.device("cpu")
_send_numbers = itertools.count()  # They give each copy that this process sends another key.


class _Packed(NamedTuple):
    """What a pickle holds of a store.

    Attributes:
        schema: the store's schema, with the sizes that the copy gets.
        occupancy: says which slots are in use.
        tensors: every entry by its key. A ring holds only ``[slots in use, *shape]``, in the order
            of `Occupancy.used`. The ring of bytes is cut after the last byte that any env uses.
    """

    schema: Schema
    occupancy: Occupancy
    tensors: dict[str, torch.Tensor]


def _pack(store: Store) -> _Packed:
    tensors = snapshot(store)
    schema = sized_like(store.schema, tensors)
    contents = as_contents(schema, tensors)
    occupancy = Occupancy(schema, contents)
    if schema.byte_leaves:
        arrays = host_arrays(contents)
        end = ByteRing(schema, arrays).find_extents().max(initial=1)
        contents[BYTES_KEY] = arrays[BYTES_KEY][:, :end].copy()
        schema = schema.sized(schema.max_length, whole_segments(contents[BYTES_KEY].shape[1]))
    for key in _rings_with_slots(schema):
        ring = contents[key]
        shape = (occupancy.count(key), *schema.entries[key].spec.shape)
        if occupancy.count(key) == ring.shape[0] * ring.shape[1]:
            contents[key] = ring.reshape(shape)
            continue
        contents[key] = zeros_like(ring, shape)
        for slots, rows in _pair_up(ring, contents[key], occupancy, key):
            copy_into(rows, slots)
    return _Packed(schema, occupancy, as_tensors(schema, contents))


def _unpack(packed: _Packed, device: torch.device, shared: bool) -> Store:
    """Makes a new store from `packed`. The next row of each env will begin a new episode."""
    schema, occupancy, tensors = packed
    store = Store.new(schema, device, shared, is_copy=True)
    source = as_contents(schema, tensors)
    rings = _rings_with_slots(schema)

    def fill() -> None:
        """Writes everything but the cursors."""
        for key, target in contents_of(store).items():
            if key in rings:
                for slots, rows in _pair_up(target, source[key], occupancy, key):
                    copy_into(slots, rows)
            elif key not in (CURSORS_KEY, BYTES_KEY):
                copy_into(target, source[key])
        if store.bytes:
            for env, values in enumerate(as_array(source[BYTES_KEY])):
                store.bytes.write(env, 0, values)

    with store.lock:
        replace_contents(store, as_array(tensors[CURSORS_KEY]), fill, schema)
        store.restart_episodes()
    return store


def _rings_with_slots(schema: Schema) -> list[str]:
    """Returns the keys of all rings but the ring of bytes."""
    return [key for key, entry in schema.entries.items() if entry.is_ring and key != BYTES_KEY]


def _pair_up(
    ring: Array | torch.Tensor, packed: Array | torch.Tensor, occupancy: Occupancy, key: str
) -> Iterator[tuple[Array | torch.Tensor, Array | torch.Tensor]]:
    """Yields pairs of views: a chunk of the slots in use of `ring`, and their rows in `packed`."""
    first = 0
    for region in occupancy.used(key):
        slots = ring[region]
        stop = first + slots.shape[0] * slots.shape[1]
        yield slots, packed[first:stop].reshape(slots.shape)
        first = stop


def _pickle(store: Store) -> _Reduced:
    return _unpickle, (_pack(store), store.is_shared)


def _unpickle(packed: _Packed, shared: bool) -> Store:
    schema = packed.schema
    if shared or schema.stays_on_host:
        return _unpack(packed, _HOST, shared)
    # The store goes where its tensors were loaded to, so it obeys `torch.load`'s map_location.
    return _unpack(packed, packed.tensors[schema.data_keys[0]].device, shared)


def _send(store: Store) -> _Reduced:
    if store.is_shared:
        # If the rings grow meanwhile, the receiver catches up when it first takes the lock.
        return Store, (store.schema, store.device, store.allocation)
    schema, occupancy, tensors = _pack(store)
    # Arrays are sent, because multiprocessing would move each tensor to a shared file of its own.
    arrays = {key: as_array(tensor) for key, tensor in tensors.items()}
    return _reduce_copy(_from_arrays, schema, occupancy, arrays, store.device)


def _from_arrays(
    schema: Schema, occupancy: Occupancy, arrays: Contents, device: torch.device
) -> Store:
    return _unpack(_Packed(schema, occupancy, as_tensors(schema, arrays)), device, shared=False)


def _send_read_only(store: ReadOnlyStore) -> _Reduced:
    """Sends a read-only store without its rows. The receiver maps their files again."""
    if store.is_shared:
        return ReadOnlyStore, (store.schema, store.own_allocation, store.rows)
    with store.lock:
        return _reduce_copy(
            ReadOnlyStore.from_state, store.schema, store.rows, store.copy_of_state()
        )


def _reduce_copy(make: Callable[..., Store], *arguments: object) -> _Reduced:
    """Has the receiver make its own copy of a private store, by calling ``make(*arguments)``."""
    parent = multiprocessing.parent_process()
    parent_pid = parent.pid if parent else None
    return _receive_copy, (functools.partial(make, *arguments), parent_pid, next(_send_numbers))


def _receive_copy(make: Callable[[], Store], senders_parent: int | None, send_number: int) -> Store:
    store = make()
    # A store that a child sends to its parent is a result, which the parent may use as its own.
    # In any other case the sender keeps the original, so this copy must differ and refuse changes.
    if senders_parent != os.getpid():
        with store.lock:
            store.reseed(SENT_COPY, send_number)
            store.runtime.signals[IS_INHERITED] = True
    return store


def register() -> None:
    """Tells pickle and multiprocessing how to handle stores."""
    copyreg.pickle(Store, _pickle)
    copyreg.pickle(ReadOnlyStore, _pickle)
    reduction.register(Store, _send)
    reduction.register(ReadOnlyStore, _send_read_only)
