"""A store's whole contents, out and in: for state_dicts, pickles, and moves to other memory."""

import copyreg
import threading
from collections.abc import Callable, Mapping
from multiprocessing import reduction
from typing import Any

import numpy as np
import torch

from alfbuf.errors import NoSpaceError
from alfbuf.store.index import OLDEST
from alfbuf.store.live import LOADS
from alfbuf.store.schema import CURSORS_KEY, Schema
from alfbuf.store.store import Store
from alfbuf.store.tensors import as_array, as_tensor, dense_copy
from alfbuf.system.memory import Array, require_memory


def snapshot(store: Store) -> dict[str, torch.Tensor]:
    """Every entry of the schema, at one moment.

    An array is copied if someone else could change it, or to make it contiguous.
    """
    is_still = store.lock.held() or not (store.home or threading.active_count() > 1)
    tensors = {key: store.alias(key) for key in store.schema.entries}
    copied = [key for key, tensor in tensors.items() if not (is_still and tensor.is_contiguous())]
    try:
        require_memory(sum(tensors[key].nbytes for key in copied if key in store.arrays))
    except NoSpaceError as error:
        if not is_still:
            raise NoSpaceError(
                f"cannot copy the buffer: {error}. Inside `with buffer.frozen():` no copy is needed"
            ) from None
        copied = []
    with store.still():
        return tensors | {key: dense_copy(tensors[key]) for key in copied}


def replace_contents(store: Store, cursors: Array, fill: Callable[[], None]) -> None:
    """Empties the store, has `fill` write its arrays, and then publishes `cursors`."""
    cursors = cursors.flatten()  # a copy: they may be the store's own
    with store.lock:
        store.live.cancel_claims()
        store.live.signals[LOADS] += 1
        store.live.note_edits()
        store.doubt_final_rows(np.arange(store.envs))
        np.maximum(store.live.horizon, store.next, out=store.live.horizon)
        store.set_cursor(OLDEST, np.arange(store.envs), store.next)
        fill()
        store.look_for_drops()
        store.commit(np.arange(len(cursors)), cursors)


def copy_arrays(store: Store, tensors: Mapping[str, torch.Tensor]) -> None:
    """Writes all of a snapshot that is known to fit, but for its cursors."""
    for key in store.schema.entries.keys() - {CURSORS_KEY}:
        if key in store.arrays:
            store.arrays[key][...] = as_array(tensors[key])
        else:
            store.alias(key).copy_(tensors[key].detach())


def restore(store: Store, tensors: Mapping[str, torch.Tensor]) -> None:
    """Takes over a snapshot that is known to fit."""
    replace_contents(store, as_array(tensors[CURSORS_KEY]), lambda: copy_arrays(store, tensors))


def copy_of(store: Store, device: torch.device, shared: bool) -> Store:
    """An independent store with the same contents."""
    other = Store.new(store.schema, device, shared)
    with store.still():
        if store.device.type == "meta":  # which has no rows
            other.state["generator"][...] = store.state["generator"]
        else:
            restore(other, {key: store.alias(key) for key in store.schema.entries})
            other.live.writers.copy_from(store.live.writers)
    return other


def _pickle(store: Store) -> tuple[Any, ...]:
    return _unpickle, (store.schema, bool(store.home), snapshot(store))


def _send(store: Store) -> tuple[Any, ...]:
    if store.home:
        return Store, (store.schema, store.device, store.home)
    # As arrays, since multiprocessing would move each tensor to a shared file of its own.
    arrays = {key: as_array(tensor) for key, tensor in snapshot(store).items()}
    return _receive_copy, (store.schema, store.device, arrays)


def _receive_copy(schema: Schema, device: torch.device, arrays: dict[str, Array]) -> Store:
    tensors = {key: as_tensor(arrays[key], schema.entries[key].spec.dtype) for key in arrays}
    return _unpickle(schema, False, tensors, device)


def _unpickle(
    schema: Schema, shared: bool, tensors: dict[str, torch.Tensor], device: Any = None
) -> Store:
    loaded_to = tensors[schema.data_keys[0]].device  # so that map_location has its say
    store = Store.new(schema, torch.device("cpu") if shared else device or loaded_to, shared)
    with store.lock:
        restore(store, tensors)
        store.restart_episodes()
    return store


copyreg.pickle(Store, _pickle)
reduction.register(Store, _send)
