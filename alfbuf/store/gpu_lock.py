"""The lock of a store whose index is in a GPU's managed memory, where kernels change it."""

from collections.abc import Callable
from typing import Any

from alfbuf.errors import UnsupportedError
from alfbuf.system.gpu import Gpu
from alfbuf.system.lock import ThreadLock


class GpuLock(ThreadLock):
    """Taking it waits for the GPU, so that its holder can use the index as on the host.

    Attributes:
        raise_fault: raises for the first bad call that nobody has read back yet.
    """

    def __init__(self, memory: Any, repair: Callable[[], None], gpu: Gpu) -> None:
        super().__init__(memory, repair)
        self.gpu, self._stream = gpu, gpu.stream()
        self.raise_fault: Callable[[], None] = lambda: None

    @property
    def for_launches(self) -> Any:
        """The same lock, without the wait. Call `take_turn` under it."""
        return self._lock

    def take_turn(self) -> tuple[int, bool]:
        """Puts the current stream behind the last call's. Gives it, and whether it is captured."""
        gpu, stream = self.gpu, self.gpu.stream()
        is_captured = gpu.is_capturing(stream)
        # A graph cannot wait for work outside it. That is done when torch begins a capture.
        if stream != self._stream and is_captured == gpu.is_capturing(self._stream):
            gpu.order(self._stream, stream)
        self._stream = stream
        return stream, is_captured

    def _take_over(self) -> None:
        if self.take_turn()[1]:
            raise UnsupportedError(
                "a CUDA graph can capture only add_batch, get_batch and update_priority, with "
                "inputs that are on the GPU, and after one such call outside the graph"
            )
        self.gpu.synchronize()
        self.raise_fault()
        super()._take_over()
