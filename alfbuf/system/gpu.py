"""All that only a GPU can run: compiling, launching, managed memory and streams."""

import contextlib
import ctypes
import functools
import hashlib
import itertools
import operator
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from alfbuf.errors import NoSpaceError, UnsupportedError
from alfbuf.extras import needs_extra
from alfbuf.system.memory import Array

THREADS = 256  # of a block


class Launch(NamedTuple):
    """`parameters` is the address of an array of pointers, one to each of the kernel's."""

    kernel: str
    blocks: int
    layers: int
    parameters: int


def compile_kernels(source: Path, architecture: str) -> bytes:
    """The cubin of a file and the headers that it includes. This needs no GPU."""
    with needs_extra("cuda"):
        from cuda.bindings import nvrtc
    program = _result(
        nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], [])
    )
    # Without fused multiplication, the GPU rounds as the host does.
    options = [f"--gpu-architecture={architecture}", "--std=c++17", "--fmad=false"]
    options.append(f"--include-path={source.parent}")
    try:
        if int(nvrtc.nvrtcCompileProgram(program, len(options), [*map(os.fsencode, options)])[0]):
            log = b" " * _result(nvrtc.nvrtcGetProgramLogSize(program))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise UnsupportedError(f"NVRTC cannot compile for {architecture}: {log.decode()}")
        cubin: bytes = b" " * _result(nvrtc.nvrtcGetCUBINSize(program))
        _result(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_kernels(source: Path, architecture: str) -> bytes:
    """As `compile_kernels`, kept in the user's cache for as long as the sources stay the same."""
    headers = sorted([*source.parent.glob("*.cuh"), *source.parent.parent.glob("rows/*.h")])
    texts = [f"{architecture} {torch.version.cuda}".encode(), *map(Path.read_bytes, headers)]
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "alfbuf").expanduser()
    file = home / f"{hashlib.sha256(b''.join(texts)).hexdigest()}.cubin"
    with contextlib.suppress(OSError):
        kept = file.read_bytes()
        if hashlib.sha256(kept[32:]).digest() == kept[:32]:  # or its writer was cut off
            return kept[32:]
    cubin = compile_kernels(source, architecture)
    with contextlib.suppress(OSError):
        home.mkdir(parents=True, exist_ok=True)
        file.write_bytes(hashlib.sha256(cubin).digest() + cubin)
    return cubin


class Gpu:
    """One CUDA device, in the context that torch uses."""

    def __init__(self, device: torch.device) -> None:
        with needs_extra("cuda"):
            from cuda.bindings import driver
        self._driver, self._device = driver, device
        torch.zeros(1, device=device)  # which starts the driver
        self._handle = _result(driver.cuDeviceGet(device.index))
        self._context = _result(driver.cuDevicePrimaryCtxRetain(self._handle))
        shares = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS
        if not _result(driver.cuDeviceGetAttribute(shares, self._handle)):
            raise UnsupportedError("the CUDA driver needs Linux's managed memory, which WSL lacks")
        self._kernels: dict[str, Any] = {}
        self._unused: list[int] = []

    def load(self, source: Path, names: Sequence[str]) -> None:
        if not self._kernels:
            architecture = "sm_{}{}".format(*torch.cuda.get_device_capability(self._device))
            [module] = self._call(
                (self._driver.cuModuleLoadData, cached_kernels(source, architecture))
            )
            wanted = [(self._driver.cuModuleGetFunction, module, name.encode()) for name in names]
            self._kernels = dict(zip(names, self._call(*wanted), strict=True))

    def allocate(self, size: int) -> Array:
        """Zeroed bytes that both sides can use. Their pages move to whichever touches them."""
        if self._unused:
            self.synchronize()
            self._call(*((self._driver.cuMemFree, self._unused.pop()) for _ in self._unused[:]))
        everywhere = int(self._driver.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL)
        [pointer] = self._call((self._driver.cuMemAllocManaged, max(size, 1), everywhere))
        memory: Any = (ctypes.c_uint8 * size).from_address(int(pointer))
        # Freeing would break a capture, and a finalizer can run at any moment.
        weakref.finalize(memory, self._unused.append, int(pointer)).atexit = False
        ctypes.memset(memory, 0, size)
        return np.frombuffer(memory, np.uint8)

    def copy_of(self, array: Array) -> Array:
        copy = self.allocate(array.nbytes).view(array.dtype)
        copy[:] = array
        return copy

    def launch(self, launches: Sequence[Launch], stream: int) -> None:
        start, kernels = self._driver.cuLaunchKernel, self._kernels
        self._call(
            *(
                (start, kernels[name], blocks, layers, 1, THREADS, 1, 1, 0, stream, parameters, 0)
                for name, blocks, layers, parameters in launches
            )
        )

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._device)

    def stream(self) -> int:
        """This thread's current one."""
        return torch._C._cuda_getCurrentRawStream(self._device.index)

    def is_capturing(self, stream: int) -> bool:
        return bool(int(self._call((self._driver.cuStreamIsCapturing, stream))[0]))

    def order(self, earlier: int, later: int) -> None:
        """What is queued on the stream `later` from now on waits for what `earlier` has so far."""
        driver = self._driver
        [event] = self._call(
            (driver.cuEventCreate, int(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        )
        record = driver.cuEventRecord, event, earlier
        wait = driver.cuStreamWaitEvent, later, event, 0
        self._call(record, wait, (driver.cuEventDestroy, event))

    def _call(self, *calls: tuple[Any, ...]) -> list[Any]:
        """Makes all the calls from C, so that Ctrl-C cannot come between them."""
        push, pop = (self._driver.cuCtxPushCurrent, self._context), (self._driver.cuCtxPopCurrent,)
        run: Callable[..., Any] = operator.call
        return [*map(_result, [*itertools.starmap(run, (push, *calls, pop))])][1:-1]


@functools.cache
def gpu_of(device: torch.device) -> Gpu | None:
    return Gpu(device) if device.type == "cuda" and torch.version.hip is None else None


def _result(returned: tuple[Any, ...]) -> Any:
    """A call of the bindings gives its status, and then what it has to give."""
    if status := returned[0]:
        kind = NoSpaceError if "OUT_OF_MEMORY" in status.name else UnsupportedError
        raise kind(f"CUDA failed with {status.name}")
    return returned[-1]
