"""Compiling CUDA kernels with NVRTC, and launching them. It needs the extra "cuda"."""

import contextlib
import ctypes
import functools
import hashlib
import itertools
import logging
import operator
import os
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from alfbuf.errors import NoSpaceError, UnsupportedError
from alfbuf.extras import needs_extra

THREADS = 256  # of a block

_PARAMETER_BYTES = 4096  # CUDA's limit for all of a kernel's
_DIGEST_BYTES = 32
_call: Callable[..., Any] = operator.call
_logger = logging.getLogger("alfbuf")


class Source(NamedTuple):
    """A file that includes only the headers beside it, the macros it needs, and its kernels."""

    file: Path
    constants: tuple[tuple[str, int], ...]
    kernels: tuple[str, ...]

    def definitions(self) -> list[str]:
        return [f"-D{name}=({value})" for name, value in self.constants]


class Parameters:
    """A kernel's two parameters, which are structs of 64-bit words. The first never changes.

    Attributes:
        second: a launch copies it, so it may be filled again at once.
        address: of the pointers to both, as CUDA takes them.
    """

    def __init__(self, first: Sequence[int]) -> None:
        self.first = (ctypes.c_int64 * len(first))(*first)
        self.second = ctypes.create_string_buffer(_PARAMETER_BYTES)
        addresses = ctypes.addressof(self.first), ctypes.addressof(self.second)
        self._pointers = (ctypes.c_void_p * 2)(*addresses)
        self.address = ctypes.addressof(self._pointers)


def nvrtc_version() -> tuple[int, int]:
    status, major, minor = _nvrtc().nvrtcVersion()
    _result((status,))
    return major, minor


def compile_kernels(source: Source, architecture: str) -> bytes:
    """A cubin. This needs no GPU."""
    nvrtc = _nvrtc()
    text = source.file.read_bytes()
    name = source.file.name.encode()
    program = _result(nvrtc.nvrtcCreateProgram(text, name, 0, [], []))
    # Without fused multiplication, the GPU rounds as the host does.
    options = [f"--gpu-architecture={architecture}", "--std=c++17", "--fmad=false"]
    options += [f"--include-path={source.file.parent}", *source.definitions()]
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), [*map(os.fsencode, options)])[0]:
            log = bytearray(_result(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            reason = log.decode(errors="replace").strip("\0\n")
            raise UnsupportedError(f"NVRTC cannot compile for {architecture}: {reason}")
        cubin = bytearray(_result(nvrtc.nvrtcGetCUBINSize(program)))
        _result(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_kernels(source: Source, architecture: str) -> bytes:
    """As `compile_kernels`, kept in the user's cache for these very sources and this NVRTC."""
    texts = [path.read_bytes() for path in sorted(source.file.parent.glob("*.cuh"))]
    key = repr((architecture, nvrtc_version(), source.constants, texts))
    home = Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "alfbuf")
    file = home / f"{hashlib.sha256(key.encode()).hexdigest()}.cubin"
    with contextlib.suppress(OSError):
        kept = file.read_bytes()
        digest = kept[:_DIGEST_BYTES]
        cubin = kept[_DIGEST_BYTES:]
        if hashlib.sha256(cubin).digest() == digest:  # or its writer was cut off
            return cubin
    cubin = compile_kernels(source, architecture)
    with contextlib.suppress(OSError):
        home.mkdir(parents=True, exist_ok=True)
        file.write_bytes(hashlib.sha256(cubin).digest() + cubin)
    return cubin


class Gpu:
    """Some kernels, loaded on one CUDA device in the context that torch uses."""

    def __init__(self, driver: Any, ordinal: int, cubin: bytes, names: Sequence[str]) -> None:
        _result(driver.cuInit(0))
        context = _result(driver.cuDevicePrimaryCtxRetain(_result(driver.cuDeviceGet(ordinal))))
        self._push = driver.cuCtxPushCurrent, context
        self._pop = (driver.cuCtxPopCurrent,)
        self._start = driver.cuLaunchKernel
        _result(_call(*self._push))
        try:
            module = _result(driver.cuModuleLoadData(cubin))
            self._kernels = {
                name: _result(driver.cuModuleGetFunction(module, name.encode())) for name in names
            }
        finally:
            _call(*self._pop)

    def launch(
        self,
        launches: Sequence[tuple[str, int]],
        stream: int,
        parameters: Parameters,
        words: Sequence[int],
    ) -> None:
        """Queues kernels, each with its number of blocks. `words` are their second parameter.

        No Python runs between the launches, so Ctrl-C cannot leave half of them.
        """
        struct.pack_into(f"{len(words)}q", parameters.second, 0, *words)
        calls: list[tuple[Any, ...]] = [self._push]
        for name, blocks in launches:
            shape = blocks, 1, 1, THREADS, 1, 1
            calls.append(
                (self._start, self._kernels[name], *shape, 0, stream, parameters.address, 0)
            )
        calls.append(self._pop)
        for returned in [*itertools.starmap(_call, calls)]:
            if returned[0]:
                _result(returned)


def load(device: torch.device, source: Source) -> Gpu | None:
    """The kernels on `device`. None if it is no NVIDIA GPU, or cannot run them."""
    if device.type != "cuda" or torch.version.hip:
        return None
    return _load(device, source)


@functools.cache
def _load(device: torch.device, source: Source) -> Gpu | None:
    with needs_extra("cuda"):
        from cuda.bindings import driver
    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    try:
        return Gpu(driver, device.index, cached_kernels(source, architecture), source.kernels)
    except (UnsupportedError, RuntimeError, OSError) as error:  # The last two: a missing library.
        _logger.warning("%s gets the torch engine, and not the CUDA kernels: %s", device, error)
        return None


def _nvrtc() -> Any:
    with needs_extra("cuda"):
        from cuda.bindings import nvrtc
    return nvrtc


def _result(returned: tuple[Any, ...]) -> Any:
    """A call of the bindings gives its status, and then what it has to give."""
    if status := returned[0]:
        kind = NoSpaceError if "OUT_OF_MEMORY" in status.name else UnsupportedError
        raise kind(f"CUDA failed with {status.name}")
    return returned[-1]
