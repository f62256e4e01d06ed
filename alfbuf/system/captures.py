"""Living beside captures of CUDA graphs, whichever library or thread began them.

Torch offers neither a capture's id nor a thread's mode. Those come from NVIDIA's driver, which
every machine with such a GPU has, so no extra is needed.
"""

import contextlib
import ctypes
import functools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch

_cuda: Any = torch.cuda
_core: Any = torch._C
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_SHARED_POOL = (0, 0)


@functools.cache
def _driver() -> Any:
    """None for another maker's GPU."""
    if torch.version.hip:
        return None
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def is_blocked_by_capture(error: RuntimeError) -> bool:
    """Whether torch's error says that the default stream waits for a stream that is captured.

    Warp's streams are of that kind, and torch's are not. Asking does not break the capture.
    """
    return "capturing blocking stream" in str(error)


def is_held_by_capture(stream: Any) -> bool:
    """Whether work on `stream` would now become a part of a graph, or break its capture."""
    try:
        with _cuda.stream(stream):
            return bool(_cuda.is_current_stream_capturing())
    except RuntimeError as error:
        if is_blocked_by_capture(error):
            return True
        raise


def id_of_capture(handle: int) -> int:
    """Of the capture that a stream is in. No other has it, but on another maker's GPU all are 0."""
    status = ctypes.c_int()
    found = ctypes.c_uint64()
    if driver := _driver():
        outputs = ctypes.pointer(status), ctypes.pointer(found), None, None, None
        driver.cuStreamGetCaptureInfo_v2(ctypes.c_void_p(handle), *outputs)
    return found.value


@contextlib.contextmanager
def apart_from_captures() -> Iterator[None]:
    """Within it, this thread may allocate, wait and ask about events, and breaks no capture.

    By default, any thread that does so breaks one that `torch.cuda.graph` began.
    """
    driver = _driver()
    mode = ctypes.pointer(ctypes.c_int(_RELAXED))
    if driver:
        driver.cuThreadExchangeStreamCaptureMode(mode)
    try:
        yield
    finally:
        if driver:
            driver.cuThreadExchangeStreamCaptureMode(mode)


class GraphMemory:
    """Keeps the memory of captured calls from being used for anything else.

    Torch does that in its own captures. In another library's, it would hand a call's temporaries to
    the next tensors, which each replay would then overwrite. So there the calls allocate from a
    pool for that capture, which lasts as long as this does.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pools: dict[int, Any] = {}  # by capture; None if torch has one
        self._is_in_use = False

    @contextlib.contextmanager
    def kept(self, capture: int) -> Iterator[None]:
        """For a call on the current stream, which is in that capture."""
        if capture not in self._pools:
            self._pools[capture] = None if self._is_kept_by_torch() else _cuda.graph_pool_handle()
        pool = self._pools[capture]
        index = self._device.index
        if pool is None or self._is_in_use:
            yield
            return
        end = getattr(_core, "_cuda_endAllocateToPool", None)
        end = end or _core._cuda_endAllocateCurrentStreamToPool  # its name in torch 2.7
        with apart_from_captures():  # The allocator may ask about events.
            _core._cuda_beginAllocateCurrentStreamToPool(index, pool)
            try:
                self._is_in_use = True
                weakref.finalize(self, _core._cuda_releasePool, index, pool).atexit = False
                yield
            finally:
                self._is_in_use = False
                end(index, pool)

    def _is_kept_by_torch(self) -> bool:
        """Looks where a new tensor lies. With CUDA's own allocator, a graph owns its memory."""
        if _cuda.get_allocator_backend() != "native":
            return True
        with apart_from_captures():
            probe = torch.empty(1, device=self._device)
            return any(
                0 <= probe.data_ptr() - segment["address"] < segment["total_size"]
                for segment in _cuda.memory_snapshot()
                if tuple(segment["segment_pool_id"]) != _SHARED_POOL
            )
