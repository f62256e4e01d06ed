"""The locks of a store whose index lives on a device, so that the host has only a copy of it."""

import functools
import weakref
from collections.abc import Callable
from typing import Protocol

import torch

from alfbuf.errors import UnsupportedError
from alfbuf.ipc import RLock
from alfbuf.system.memory import Array
from alfbuf.system.streams import Streams


class HostCopy(Protocol):
    """Keeps the store's arrays on the host in step with the engine's tensors on the device."""

    def pull(self, wants_rows: bool, is_outermost: bool) -> None:
        """Fetches the cursors and the generator, and with `wants_rows` the whole index."""

    def push(self) -> None:
        """Sends the host's changes to the device."""

    def raise_faults(self) -> None:
        """Raises for any bad input that the device has found since the last call."""


class DeviceLink:
    """Offers a store's one mutex as three locks, which differ in what taking them fetches.

    Args:
        memory: the bytes of the store's lock.
        repair: the lock's hook that finishes a commit that was cut off.
        device: where the index lives.

    Attributes:
        launch_lock: fetches nothing, and so never waits for the device.
        cursor_lock: fetches the cursors and the generator. It then raises for any bad input that
            the device has found meanwhile.
        whole_lock: fetches every array. It does not raise for bad input, so that such a fault
            cannot stop a save or a load.
        streams: keeps the calls on the store in order.
    """

    def __init__(self, memory: Array, repair: Callable[[], None], device: torch.device) -> None:
        self.streams = Streams(device)
        # The locks know only the puller, so that no cycle keeps a dropped store's memory.
        self._puller = _Puller(self.streams)
        pull = self._puller.pull
        self.launch_lock = RLock.over(memory, repair)
        self.cursor_lock = RLock.over(memory, repair, functools.partial(pull, wants_rows=False))
        self.whole_lock = RLock.over(memory, repair, functools.partial(pull, wants_rows=True))
        self._engine: Callable[[], object] = lambda: None

    @property
    def engine(self) -> object:
        """The engine that keeps the index, or None if there is none or it has been freed."""
        return self._engine()

    def attach(self, engine: object, host_copy: HostCopy) -> None:
        """Connects the locks to an engine. The link keeps neither argument alive."""
        self._engine = weakref.ref(engine)
        self._puller.host_copy = weakref.ref(host_copy)

    def push(self) -> None:
        """Sends the host's changes to the device. Hold one of the locks.

        This cannot wait for the engine's next call, because a CUDA graph's replay runs no Python.
        """
        host_copy = self._puller.host_copy()
        if host_copy:
            host_copy.push()


class _Puller:
    """Holds the locks' `refresh` hook, and a weak reference to the `HostCopy` that it calls."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self.host_copy: Callable[[], HostCopy | None] = lambda: None

    def pull(self, is_outermost: bool, wants_rows: bool) -> None:
        is_capturing = self._streams.follow_last_call()
        if is_capturing:
            raise UnsupportedError(
                "a CUDA graph can capture only add_batch, extend, get_batch and update_priority, "
                "with inputs that are on the GPU, and parts that need nothing of the host"
            )
        host_copy = self.host_copy()
        if host_copy:
            host_copy.pull(wants_rows, is_outermost)
            if is_outermost and not wants_rows:
                host_copy.raise_faults()
