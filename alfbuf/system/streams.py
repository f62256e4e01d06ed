"""Keeping the calls on one buffer in order, whichever CUDA streams they are made on."""

import contextlib
from typing import Any

import torch

from alfbuf.errors import UnsupportedError
from alfbuf.system import captures

# torch gives no types for several of the functions that are used here.
_cuda: Any = torch.cuda
_core: Any = torch._C


class Streams:
    """Makes each call on a buffer wait on the device for the call before it.

    Use it under the buffer's lock. It does nothing on other devices, which have one queue.

    A CUDA graph cannot wait for work outside it, and such work cannot wait for a graph. So a
    captured call waits for the last call in the same capture, and any other call waits for the last
    call that was not captured.

    Attributes:
        current: the handle of the stream of the last call.
    """

    def __init__(self, device: torch.device) -> None:
        self.current = 0
        self._device = device
        self._has_streams = device.type == "cuda"
        self._capture: int | None = None
        self._memory = captures.GraphMemory(device)
        # The stream of the last call in each capture. The key None is for calls outside captures.
        self._last_streams: dict[int | None, torch.cuda.Stream] = {}
        if self._has_streams:
            self._last_streams[None] = _cuda.current_stream(device)
            self.current = self._last_streams[None].cuda_stream

    @property
    def capture(self) -> int | None:
        """The id of the capture that the last call was in: None if none, and 0 if it is unknown."""
        return self._capture

    def is_capturing(self) -> bool:
        """Whether a CUDA graph was being captured at the last call of `follow_last_call`."""
        return self._capture is not None

    def keeping_memory(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which a captured call's allocations stay with its graph."""
        if self._capture is None:
            return contextlib.nullcontext()
        return self._memory.kept(self._capture)

    def follow_last_call(self) -> bool:
        """Begins a call, by making the current stream wait for the last call's stream.

        Returns whether the current stream is being captured.
        """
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
            self._wait_for_last_call(capture)
            self.current = handle
            self._capture = capture
        return capture is not None

    def _wait_for_last_call(self, capture: int | None) -> None:
        """Makes the current stream wait for the last call in `capture`. None means no capture."""
        stream = _cuda.current_stream(self._device)
        earlier = self._last_streams.get(capture, stream)
        if earlier != stream:
            is_held = captures.is_held_by_capture(earlier)
            if is_held and capture is None:  # To wait for it would join its capture, or break it.
                raise UnsupportedError(
                    "this call has to follow one on a stream that a CUDA graph's capture now "
                    "holds: make it inside the capture, or after it"
                )
            if is_held or capture is None:
                stream.wait_stream(earlier)
        self._last_streams[capture] = stream
