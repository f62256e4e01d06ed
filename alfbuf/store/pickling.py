"""How a store is pickled, and how multiprocessing sends it. Only the slots in use travel."""

import copyreg
import functools
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterator
from multiprocessing import reduction
from typing import Any, NamedTuple

import torch

from alfbuf.store.byte_ring import ByteRing
from alfbuf.store.growth import whole_pieces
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
from alfbuf.store.store import SENT_COPY, Store
from alfbuf.store.tensors import as_array
from alfbuf.system.memory import Array

_HOST = torch.device("cpu")
_sends = itertools.count()


class _Packed(NamedTuple):
    """What a pickle holds of a store.

    Attributes:
        tensors: each entry. A ring is ``[slots in use, *shape]``, in the order of `occupancy`.
            The bytes end with the last that any env uses.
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
        schema = schema.sized(schema.max_length, whole_pieces(contents[BYTES_KEY].shape[1]))
    for key in _rings_of_rows(schema):
        ring = contents[key]
        shape = (occupancy.count(key), *schema.entries[key].spec.shape)
        if occupancy.count(key) == ring.shape[0] * ring.shape[1]:
            contents[key] = ring.reshape(shape)
            continue
        contents[key] = zeros_like(ring, shape)
        for piece, rows in _pair_up(ring, contents[key], occupancy, key):
            copy_into(rows, piece)
    return _Packed(schema, occupancy, as_tensors(schema, contents))


def _unpack(packed: _Packed, device: torch.device, shared: bool) -> Store:
    schema, occupancy, tensors = packed
    store = Store.new(schema, device, shared, is_copy=True)
    source = as_contents(schema, tensors)
    rings = _rings_of_rows(schema)

    def fill() -> None:
        for key, target in contents_of(store).items():
            if key in rings:
                for piece, rows in _pair_up(target, source[key], occupancy, key):
                    copy_into(piece, rows)
            elif key not in (CURSORS_KEY, BYTES_KEY):
                copy_into(target, source[key])
        if store.bytes:
            for env, values in enumerate(as_array(source[BYTES_KEY])):
                store.bytes.write(env, 0, values)

    with store.lock:
        replace_contents(store, as_array(tensors[CURSORS_KEY]), fill, schema)
        store.restart_episodes()
    return store


def _rings_of_rows(schema: Schema) -> list[str]:
    return [key for key, entry in schema.entries.items() if entry.is_ring and key != BYTES_KEY]


def _pair_up(
    ring: Array | torch.Tensor, packed: Array | torch.Tensor, occupancy: Occupancy, key: str
) -> Iterator[tuple[Array | torch.Tensor, Array | torch.Tensor]]:
    """Each piece in use of a ring, with its rows in the packed form."""
    first = 0
    for region in occupancy.used(key):
        piece = ring[region]
        stop = first + piece.shape[0] * piece.shape[1]
        yield piece, packed[first:stop].reshape(piece.shape)
        first = stop


def _pickle(store: Store) -> tuple[Any, ...]:
    return _unpickle, (_pack(store), store.is_shared)


def _unpickle(packed: _Packed, shared: bool) -> Store:
    schema = packed.schema
    loaded_to = packed.tensors[schema.data_keys[0]].device  # so that map_location has its say
    return _unpack(packed, _HOST if shared or schema.stays_on_host else loaded_to, shared)


def _send(store: Store) -> tuple[Any, ...]:
    if store.is_shared:
        # The receiver takes up the sizes of its own time when it first takes the lock.
        return Store, (store.schema, store.device, store.allocation)
    schema, occupancy, tensors = _pack(store)
    # As arrays, since multiprocessing would move each tensor to a shared file of its own.
    arrays = {key: as_array(tensor) for key, tensor in tensors.items()}
    return _sent_copy(_from_arrays, schema, occupancy, arrays, store.device)


def _from_arrays(
    schema: Schema, occupancy: Occupancy, arrays: Contents, device: torch.device
) -> Store:
    return _unpack(_Packed(schema, occupancy, as_tensors(schema, arrays)), device, False)


def _send_read_only(store: ReadOnlyStore) -> tuple[Any, ...]:
    """The rows do not travel: the receiver maps them again."""
    if store.is_shared:
        return ReadOnlyStore, (store.schema, store.own_allocation, store.rows)
    with store.lock:
        return _sent_copy(ReadOnlyStore.holding, store.schema, store.rows, store.copy_of_state())


def _sent_copy(make: Callable[..., Store], *arguments: Any) -> tuple[Any, ...]:
    """What has the receiver make its copy by that call."""
    parent = multiprocessing.parent_process()
    copy = functools.partial(make, *arguments)
    return _receive_copy, (copy, parent.pid if parent else None, next(_sends))


def _receive_copy(make: Callable[[], Store], senders_parent: int | None, send_number: int) -> Store:
    store = make()
    # A worker's result is handed over. In any other case the sender keeps the original.
    if senders_parent != os.getpid():
        with store.lock:
            store.reseed(SENT_COPY, send_number)
            store.runtime.signals[IS_INHERITED] = True
    return store


def register() -> None:
    copyreg.pickle(Store, _pickle)
    copyreg.pickle(ReadOnlyStore, _pickle)
    reduction.register(Store, _send)
    reduction.register(ReadOnlyStore, _send_read_only)
