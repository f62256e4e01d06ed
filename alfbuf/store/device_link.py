"""The locks of a store whose index lives on a device, and of which the host has only a copy."""

import math
import threading
import weakref
from collections.abc import Callable
from typing import Protocol

import torch

from alfbuf.errors import UnsupportedError
from alfbuf.system.lock import ThreadLock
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
        self._shared = _Shared(self.streams)
        self.launch_lock = _Lock(memory, repair, self._shared)
        self.cursor_lock = _PullingLock(memory, repair, self._shared, wants_rows=False)
        self.whole_lock = _PullingLock(memory, repair, self._shared, wants_rows=True)
        self._engine: Callable[[], object] = lambda: None

    @property
    def engine(self) -> object:
        """The engine that keeps the index, if it lives. The link does not keep it alive."""
        return self._engine()

    def attach(self, engine: object, host_copy: HostCopy) -> None:
        self._engine = weakref.ref(engine)
        self._shared.host_copy = weakref.ref(host_copy)

    def reset(self) -> None:
        """Makes a free mutex. Nobody may be using the old one."""
        self._shared.mutex = threading.RLock()
        for lock in (self.launch_lock, self.cursor_lock, self.whole_lock):
            lock.reset()

    def push(self) -> None:
        """Under a lock: sends the host's changes now, since a CUDA graph would not ask."""
        if host_copy := self._shared.host_copy():
            host_copy.push()


class _Shared:
    def __init__(self, streams: Streams) -> None:
        self.streams = streams
        self.mutex = threading.RLock()
        self.host_copy: Callable[[], HostCopy | None] = lambda: None


class _Lock(ThreadLock):
    def __init__(self, memory: Array, repair: Callable[[], None], shared: _Shared) -> None:
        super().__init__(memory, repair)
        self._shared = shared

    def reset(self) -> None:
        self._lock = self._shared.mutex
        self.unlock = self._lock.__exit__


class _PullingLock(_Lock):
    def __init__(
        self, memory: Array, repair: Callable[[], None], shared: _Shared, wants_rows: bool
    ) -> None:
        super().__init__(memory, repair, shared)
        self._wants_rows = wants_rows

    def __enter__(self, timeout: float = math.inf) -> bool:
        is_outermost = not self.held()
        taken: list[bool] = []
        try:
            taken.extend(map(super().__enter__, [timeout]))
            if taken[0]:
                self._pull(is_outermost)
        except BaseException:
            if taken and taken[0]:
                self.unlock(None, None, None)
            raise
        return taken[0]

    def _pull(self, is_outermost: bool) -> None:
        if self._shared.streams.take_turn():
            raise UnsupportedError(
                "a CUDA graph can capture only add_batch, extend, get_batch and update_priority, "
                "with inputs that are on the GPU, and parts that need nothing of the host"
            )
        if host_copy := self._shared.host_copy():
            host_copy.pull(self._wants_rows, is_outermost)
            if is_outermost and not self._wants_rows:
                host_copy.raise_faults()
