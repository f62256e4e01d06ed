"""Working safely while a CUDA graph is being captured, by any library and in any thread.

torch offers neither the id of a capture nor a thread's capture mode. This module gets those from
NVIDIA's driver, which every machine with such a GPU has, so it needs no extra.
"""

import contextlib
import ctypes
import functools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch

# torch gives no types for several of the functions that are used here.
_cuda: Any = torch.cuda
_core: Any = torch._C
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_DEFAULT_POOL = (0, 0)  # the id of the pool that torch allocates from outside its own captures


@functools.cache
def _driver() -> ctypes.CDLL | None:
    """Returns NVIDIA's driver library, or None if torch is built for AMD's GPUs."""
    if torch.version.hip:
        return None
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def is_blocked_by_capture(error: RuntimeError) -> bool:
    """Whether torch's error says that the default stream must wait for a stream being captured.

    That happens with Warp's streams, which block the default stream, and not with torch's own. The
    query that raised the error has not broken the capture.
    """
    return "capturing blocking stream" in str(error)


def is_held_by_capture(stream: torch.cuda.Stream) -> bool:
    """Whether work on `stream` would now become a part of a graph, or break its capture."""
    try:
        with _cuda.stream(stream):
            return bool(_cuda.is_current_stream_capturing())
    except RuntimeError as error:
        if is_blocked_by_capture(error):
            return True
        raise


def id_of_capture(handle: int) -> int:
    """Returns the unique id of the capture that the stream `handle` is in. On AMD, it is 0."""
    driver = _driver()
    if not driver:
        return 0
    status = ctypes.c_int()
    capture_id = ctypes.c_uint64()
    driver.cuStreamGetCaptureInfo_v2(
        ctypes.c_void_p(handle),
        ctypes.pointer(status),
        ctypes.pointer(capture_id),
        None,
        None,
        None,
    )
    return capture_id.value


@contextlib.contextmanager
def apart_from_captures() -> Iterator[None]:
    """Lets this thread allocate, wait and query events in the block, without breaking a capture.

    By default, any thread that does so breaks a capture that `torch.cuda.graph` began.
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
    """Keeps the memory that captured calls allocate from being used for anything else.

    torch does that in its own captures. In another library's capture, it would hand a call's
    temporaries to later tensors, which each replay would then overwrite. So there, the calls
    allocate from a separate pool for that capture, which lasts as long as this object does.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # The handle of each capture's pool, or None if torch keeps that capture's memory itself.
        self._pools: dict[int, tuple[int, int] | None] = {}
        self._is_in_use = False

    @contextlib.contextmanager
    def kept(self, capture: int) -> Iterator[None]:
        """Keeps what the block allocates on the current stream, which must be in `capture`."""
        if capture not in self._pools:
            self._pools[capture] = None if self._is_kept_by_torch() else _cuda.graph_pool_handle()
        pool = self._pools[capture]
        index = self._device.index
        if pool is None or self._is_in_use:
            yield
            return
        stop_using_pool = getattr(_core, "_cuda_endAllocateToPool", None)
        if stop_using_pool is None:  # torch 2.7 has another name for it.
            stop_using_pool = _core._cuda_endAllocateCurrentStreamToPool
        with apart_from_captures():  # The allocator may ask about events.
            _core._cuda_beginAllocateCurrentStreamToPool(index, pool)
            try:
                self._is_in_use = True
                weakref.finalize(self, _core._cuda_releasePool, index, pool).atexit = False
                yield
            finally:
                self._is_in_use = False
                stop_using_pool(index, pool)

    def _is_kept_by_torch(self) -> bool:
        """Whether the current capture already has its own memory.

        It has if a new tensor lies outside the default pool, or if torch uses CUDA's own allocator.
        """
        if _cuda.get_allocator_backend() != "native":
            return True
        with apart_from_captures():
            probe = torch.empty(1, device=self._device)
            return any(
                0 <= probe.data_ptr() - segment["address"] < segment["total_size"]
                for segment in _cuda.memory_snapshot()
                if tuple(segment["segment_pool_id"]) != _DEFAULT_POOL
            )
