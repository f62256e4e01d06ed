"""Keeping the calls on one buffer in order, whichever CUDA streams they are made on."""

from typing import Any

import torch

_cuda: Any = torch.cuda


class Streams:
    """Use it under the buffer's lock. Other devices have one queue, so there it does nothing.

    Attributes:
        current: the handle of the stream of the last call.
    """

    def __init__(self, device: torch.device) -> None:
        self.current = 0
        self._device = device
        self._has_streams = device.type == "cuda"
        self._is_captured = False
        # The stream of the last call that was captured, and of the last that was not.
        self._last: dict[bool, Any] = {}
        if self._has_streams:
            self._last[False] = _cuda.current_stream(device)
            self.current = self._last[False].cuda_stream

    def is_capturing(self) -> bool:
        """Whether a CUDA graph is recording the call that last took its turn."""
        return self._is_captured

    def take_turn(self) -> bool:
        """Puts the current stream behind the last call's. Says whether it is being captured."""
        if not self._has_streams:
            return False
        handle = torch._C._cuda_getCurrentRawStream(self._device.index)
        is_captured = bool(_cuda.is_current_stream_capturing())
        if (handle, is_captured) != (self.current, self._is_captured):
            stream = _cuda.current_stream(self._device)
            # A graph cannot wait for work outside it, nor that for a graph. And asking about the
            # default stream would break a capture, so only a stream that was captured is asked.
            earlier = self._last.get(is_captured, stream)
            if earlier != stream and (not is_captured or _is_capturing(earlier)):
                stream.wait_stream(earlier)
            self._last[is_captured] = stream
            self.current = handle
            self._is_captured = is_captured
        return is_captured


def _is_capturing(stream: Any) -> bool:
    with _cuda.stream(stream):
        return bool(_cuda.is_current_stream_capturing())
