"""The locks of a store whose index lives on a device, and of which the host has only a copy."""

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
    """What brings the store's arrays and the device's tensors into step."""

    def pull(self, wants_rows: bool, is_outermost: bool) -> None: ...

    def push(self) -> None: ...

    def raise_faults(self) -> None: ...


class DeviceLink:
    """One mutex, as three locks that differ in what they fetch from the device when taken.

    Attributes:
        launch_lock: nothing. It never waits for the device.
        cursor_lock: the cursors and the generator. It raises for the faults that were deferred.
        whole_lock: every array. It does not, so that no fault stops a save or a load.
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
        """The engine that keeps the index, if it lives. The link does not keep it alive."""
        return self._engine()

    def attach(self, engine: object, host_copy: HostCopy) -> None:
        self._engine = weakref.ref(engine)
        self._puller.host_copy = weakref.ref(host_copy)

    def push(self) -> None:
        """Under a lock: sends the host's changes now, since a CUDA graph would not ask."""
        if host_copy := self._puller.host_copy():
            host_copy.push()


class _Puller:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self.host_copy: Callable[[], HostCopy | None] = lambda: None

    def pull(self, is_outermost: bool, wants_rows: bool) -> None:
        if self._streams.take_turn():
            raise UnsupportedError(
                "a CUDA graph can capture only add_batch, extend, get_batch and update_priority, "
                "with inputs that are on the GPU, and parts that need nothing of the host"
            )
        if host_copy := self.host_copy():
            host_copy.pull(wants_rows, is_outermost)
            if is_outermost and not wants_rows:
                host_copy.raise_faults()
