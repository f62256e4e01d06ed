"""Keeping the calls on one buffer in order, whichever CUDA streams they are made on."""

import contextlib
from typing import Any

import torch

from alfbuf.errors import UnsupportedError
from alfbuf.system import captures

_cuda: Any = torch.cuda
_core: Any = torch._C


class Streams:
    """Use it under the buffer's lock. Other devices have one queue, so there it does nothing.

    A graph cannot wait for work outside it, nor that for a graph. So a call goes behind the last
    one in the same capture, or behind the last one that was in none.

    Attributes:
        current: the handle of the stream of the last call.
    """

    def __init__(self, device: torch.device) -> None:
        self.current = 0
        self._device = device
        self._has_streams = device.type == "cuda"
        self._capture: int | None = None
        self._memory = captures.GraphMemory(device)
        # The stream of the last call in each capture, and under None of the last that was in none.
        self._last: dict[int | None, Any] = {}
        if self._has_streams:
            self._last[None] = _cuda.current_stream(device)
            self.current = self._last[None].cuda_stream

    @property
    def capture(self) -> int | None:
        """The id of the capture that the last call was in, if any. It is 0 if that is unknown."""
        return self._capture

    def is_capturing(self) -> bool:
        """Whether a CUDA graph is recording the call that last took its turn."""
        return self._capture is not None

    def keeping_memory(self) -> contextlib.AbstractContextManager[None]:
        """For the call that last took its turn: what it allocates stays its graph's."""
        if self._capture is None:
            return contextlib.nullcontext()
        return self._memory.kept(self._capture)

    def take_turn(self) -> bool:
        """Puts the current stream behind the last call's. Says whether it is being captured."""
        if not self._has_streams:
            return False
        index = self._device.index
        handle = _core._cuda_getCurrentRawStream(index)
        try:
            if _core._cuda_getDevice() == index:
                is_captured = _core._cuda_isCurrentStreamCapturing()
            else:
                with _cuda.device(index):
                    is_captured = _core._cuda_isCurrentStreamCapturing()
        except RuntimeError as error:
            if not captures.is_blocked_by_capture(error):
                raise
            raise UnsupportedError(
                "another library is capturing a CUDA graph on a stream that is not torch's "
                "current one. For Warp, make the call within "
                "`with torch.cuda.stream(wp.stream_to_torch(stream)):`"
            ) from None
        capture = captures.id_of_capture(handle) if is_captured else None
        if handle != self.current or capture != self._capture:
            self._go_behind_last_call(capture)
            self.current = handle
            self._capture = capture
        return capture is not None

    def _go_behind_last_call(self, capture: int | None) -> None:
        stream = _cuda.current_stream(self._device)
        earlier = self._last.get(capture, stream)
        if earlier != stream:
            is_held = captures.is_held_by_capture(earlier)
            if is_held and capture is None:  # To wait for it would join its capture, or break it.
                raise UnsupportedError(
                    "this call has to follow one on a stream that a CUDA graph's capture now "
                    "holds: make it inside the capture, or after it"
                )
            if is_held or capture is None:
                stream.wait_stream(earlier)
        self._last[capture] = stream
