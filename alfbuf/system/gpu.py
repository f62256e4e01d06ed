"""Compiling CUDA kernels with NVRTC, and launching them. It needs the extra "cuda"."""

import contextlib
import ctypes
import enum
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

THREADS = 256  # in each block of a kernel

_PARAMETER_BYTES = 4096  # CUDA's limit for all the parameters of a kernel
_DIGEST_BYTES = 32  # A cached file is the SHA-256 of a cubin, and then the cubin.
_call: Callable[..., Any] = operator.call
_logger = logging.getLogger("alfbuf")


class Source(NamedTuple):
    """What to compile.

    Attributes:
        file: the CUDA source. It may include only the headers in its own folder.
        constants: the name and the value of each macro that it needs.
        kernels: the names of the kernels to load from it.
    """

    file: Path
    constants: tuple[tuple[str, int], ...]
    kernels: tuple[str, ...]

    def definitions(self) -> list[str]:
        """Returns the compiler's options that define the `constants`."""
        return [f"-D{name}=({value})" for name, value in self.constants]


class Parameters:
    """The memory for a kernel's two parameters, each of which is a struct of 64-bit words.

    Attributes:
        first: the parameter that is the same in every launch.
        second: the parameter that each launch fills. CUDA copies it, so it may be reused at once.
        address: the address of an array of pointers to both, which is what CUDA takes.
    """

    def __init__(self, first: Sequence[int]) -> None:
        self.first = (ctypes.c_int64 * len(first))(*first)
        self.second = ctypes.create_string_buffer(_PARAMETER_BYTES)
        addresses = ctypes.addressof(self.first), ctypes.addressof(self.second)
        self._pointers = (ctypes.c_void_p * 2)(*addresses)
        self.address = ctypes.addressof(self._pointers)


def nvrtc_version() -> tuple[int, int]:
    status, major, minor = _nvrtc().nvrtcVersion()
    _check(status)
    return major, minor


def compile_kernels(source: Source, architecture: str) -> bytes:
    """Compiles `source` for an architecture such as "sm_90", and returns the cubin.

    This needs no GPU.
    """
    nvrtc = _nvrtc()
    text = source.file.read_bytes()
    name = source.file.name.encode()
    program = _result(nvrtc.nvrtcCreateProgram(text, name, 0, [], []))
    # Without fused multiplication, the GPU rounds as the host does.
    options = [f"--gpu-architecture={architecture}", "--std=c++17", "--fmad=false"]
    options += [f"--include-path={source.file.parent}", *source.definitions()]
    try:
        encoded_options = [os.fsencode(option) for option in options]
        status, *_ = nvrtc.nvrtcCompileProgram(program, len(options), encoded_options)
        if status:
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
    """Returns the cubin from the user's cache folder, and compiles it only if it is not there.

    The cache's key covers the sources, their constants, the architecture and NVRTC's version.
    """
    texts = [path.read_bytes() for path in sorted(source.file.parent.glob("*.cuh"))]
    key = repr((architecture, nvrtc_version(), source.constants, texts))
    cache_folder = Path(
        os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "alfbuf"
    )
    file = cache_folder / f"{hashlib.sha256(key.encode()).hexdigest()}.cubin"
    with contextlib.suppress(OSError):
        cached = file.read_bytes()
        digest = cached[:_DIGEST_BYTES]
        cubin = cached[_DIGEST_BYTES:]
        if hashlib.sha256(cubin).digest() == digest:  # It differs if the writer was cut off.
            return cubin
    cubin = compile_kernels(source, architecture)
    with contextlib.suppress(OSError):
        cache_folder.mkdir(parents=True, exist_ok=True)
        file.write_bytes(hashlib.sha256(cubin).digest() + cubin)
    return cubin


class Gpu:
    """Some kernels, loaded on one CUDA device in the context that torch uses.

    Args:
        driver: the module ``cuda.bindings.driver``.
        ordinal: the index of the device.
        cubin: the compiled kernels.
        names: the kernels to load.
    """

    def __init__(self, driver: Any, ordinal: int, cubin: bytes, names: Sequence[str]) -> None:
        _result(driver.cuInit(0))
        device = _result(driver.cuDeviceGet(ordinal))
        context = _result(driver.cuDevicePrimaryCtxRetain(device))
        # These two are calls in the form that `launch` lists: a function, and then its arguments.
        self._push_context = driver.cuCtxPushCurrent, context
        self._pop_context = (driver.cuCtxPopCurrent,)
        self._launch_kernel = driver.cuLaunchKernel
        _result(_call(*self._push_context))
        try:
            module = _result(driver.cuModuleLoadData(cubin))
            self._kernels = {
                name: _result(driver.cuModuleGetFunction(module, name.encode())) for name in names
            }
        finally:
            _call(*self._pop_context)

    def launch(
        self,
        launches: Sequence[tuple[str, int]],
        stream: int,
        parameters: Parameters,
        words: Sequence[int],
    ) -> None:
        """Queues some kernels in order, all with the same parameters.

        Args:
            launches: the name of each kernel, and its number of blocks.
            stream: the handle of the stream to queue them on.
            parameters: the memory for their parameters.
            words: the value of their second parameter.
        """
        struct.pack_into(f"{len(words)}q", parameters.second, 0, *words)
        block = (THREADS, 1, 1)
        shared_memory_bytes = 0
        extra_options = 0
        rest = (shared_memory_bytes, stream, parameters.address, extra_options)
        calls: list[tuple[object, ...]] = [self._push_context]
        for name, blocks in launches:
            grid = (blocks, 1, 1)
            calls.append((self._launch_kernel, self._kernels[name], *grid, *block, *rest))
        calls.append(self._pop_context)
        # starmap makes all the calls with no Python between them, so Ctrl-C cannot stop it halfway.
        results = list(itertools.starmap(_call, calls))
        for result in results:
            status = result[0]
            if status:  # Testing it here saves a call for each launch.
                _check(status)


def load(device: torch.device, source: Source) -> Gpu | None:
    """Returns the kernels on `device`, or None if that is no NVIDIA GPU or cannot run them."""
    if device.type != "cuda" or torch.version.hip:
        return None
    return _load(device, source)


@functools.cache
def _load(device: torch.device, source: Source) -> Gpu | None:
    with needs_extra("cuda"):
        from cuda.bindings import driver
    major, minor = torch.cuda.get_device_capability(device)
    architecture = f"sm_{major}{minor}"
    try:
        return Gpu(driver, device.index, cached_kernels(source, architecture), source.kernels)
    except (UnsupportedError, RuntimeError, OSError) as error:  # The last two mean no library.
        _logger.warning("%s gets the torch engine, and not the CUDA kernels: %s", device, error)
        return None


def _nvrtc() -> Any:
    with needs_extra("cuda"):
        from cuda.bindings import nvrtc
    return nvrtc


def _result(returned: tuple[Any, ...]) -> Any:
    """Checks what a call of the bindings returned, which is a status and then any value."""
    _check(returned[0])
    return returned[-1]


def _check(status: enum.IntEnum) -> None:
    """Raises unless `status` says that a call of the bindings succeeded."""
    if status:
        error_type = NoSpaceError if "OUT_OF_MEMORY" in status.name else UnsupportedError
        raise error_type(f"CUDA failed with {status.name}")
