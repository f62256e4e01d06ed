"""A ring's whole contents, out and in: for state_dicts, pickles, and moves to other memory."""

import copyreg
import threading
from collections.abc import Callable, Mapping
from multiprocessing import reduction
from typing import Any

import numpy as np
import torch

from alfbuf.buffers.layout import STATE, Layout
from alfbuf.buffers.ring import Ring
from alfbuf.buffers.storage import GENERATION, require_host
from alfbuf.errors import NoSpaceError
from alfbuf.ipc.memory import SharedMemory, require_memory
from alfbuf.kernels.protocol import START, Array
from alfbuf.kernels.tensors import as_array, as_tensor

CURSORS_KEY = STATE + "cursors"


def new_ring(layout: Layout, device: torch.device, shared: bool, seed: int = 0) -> Ring:
    if shared:
        require_host(device)
    ring = Ring(layout, device, SharedMemory(layout.total_bytes) if shared else None)
    ring.initialize(seed)
    return ring


def snapshot(ring: Ring) -> dict[str, torch.Tensor]:
    """All that is saved, at one moment. It is copied only if someone else could change it."""
    is_still = ring.monitor.held() or not (ring.shared or threading.active_count() > 1)
    saved = ring.layout.saved
    if not is_still:
        try:
            require_memory(sum(saved[key].nbytes for key in saved if key in ring.arrays))
        except NoSpaceError as error:
            raise NoSpaceError(
                f"cannot copy the buffer: {error}. Inside `with buffer.frozen():` no copy is made"
            ) from None
    with ring.monitor:
        tensors = {key: ring.alias(key) for key in saved}
        return tensors if is_still else {key: _copy(tensor) for key, tensor in tensors.items()}


def replace_contents(ring: Ring, cursors: Array, fill: Callable[[], None]) -> None:
    """Empties the ring, has `fill` write its arrays, and then publishes `cursors`."""
    cursors = cursors.flatten()  # a copy: they may be the ring's own
    with ring.monitor:
        ring.signal(GENERATION, ring.signals[GENERATION] + 1)
        np.maximum(ring.state["horizon"], ring.end, out=ring.state["horizon"])
        ring.set_cursor(START, np.arange(ring.envs), ring.end)
        fill()
        ring.monitor.commit(np.arange(len(cursors)), cursors)


def restore(ring: Ring, tensors: Mapping[str, torch.Tensor]) -> None:
    """Takes over a snapshot that is known to fit."""

    def fill() -> None:
        for key in tensors.keys() - {CURSORS_KEY}:
            if key in ring.arrays:
                ring.arrays[key][...] = as_array(tensors[key])
            else:
                ring.alias(key).copy_(tensors[key].detach())

    replace_contents(ring, as_array(tensors[CURSORS_KEY]), fill)


def copy_of(ring: Ring, device: torch.device, shared: bool) -> Ring:
    """An independent ring with the same contents."""
    other = new_ring(ring.layout, device, shared)
    if ring.device.type != "meta":  # which has no contents
        with ring.monitor:
            restore(other, snapshot(ring))
    return other


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return as_tensor(as_array(tensor).copy(), tensor.dtype) if tensor.is_cpu else tensor.clone()


def _pickle(ring: Ring) -> tuple[Any, ...]:
    return _unpickle, (ring.layout, bool(ring.shared), snapshot(ring))


def _send(ring: Ring) -> tuple[Any, ...]:
    if ring.shared:
        return Ring, (ring.layout, ring.device, ring.shared)
    # As arrays, since multiprocessing would move each tensor to a shared file of its own.
    arrays = {key: as_array(tensor) for key, tensor in snapshot(ring).items()}
    return _receive_copy, (ring.layout, ring.device, arrays)


def _receive_copy(layout: Layout, device: torch.device, arrays: dict[str, Array]) -> Ring:
    tensors = {key: as_tensor(arrays[key], layout.places[key].spec.dtype) for key in arrays}
    return _unpickle(layout, False, tensors, device)


def _unpickle(
    layout: Layout, shared: bool, tensors: dict[str, torch.Tensor], device: Any = None
) -> Ring:
    loaded_to = tensors[layout.data_keys[0]].device  # so that map_location has its say
    ring = new_ring(layout, torch.device("cpu") if shared else device or loaded_to, shared)
    restore(ring, tensors)
    with ring.monitor:
        ring.restart_episodes()
    return ring


copyreg.pickle(Ring, _pickle)
reduction.register(Ring, _send)
