"""A stand-in for CUDA's driver that runs the kernels on the host, or records them in a graph.

It shows that the kernels and their parameters are right in shuffled orders of threads. It cannot
show that CUDA takes the calls in system/gpu.py, nor anything about speed or a GPU's caches.
"""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from alfbuf.engine.cuda.structs import SOURCE
from alfbuf.system import gpu


@functools.cache
def library():
    if not shutil.which("g++"):
        pytest.skip("there is no C++ compiler")
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "kernels.so")
        source = Path(__file__).with_suffix(".cpp")
        flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-ffp-contract=off", "-U_FORTIFY_SOURCE"]
        flags += ["-fno-strict-aliasing", f"-I{SOURCE.file.parent}", *SOURCE.definitions()]
        # A GPU faults where the host would let a misaligned word pass.
        flags += ["-fsanitize=alignment,bounds,null", "-fsanitize-undefined-trap-on-error"]
        subprocess.run(["g++", *flags, source, "-o", built], check=True)
        return ctypes.PyDLL(built)


class Driver:
    """What `Gpu` calls of ``cuda.bindings.driver``. Each gives a status first."""

    def __init__(self, place):
        self._place = place
        self._contexts = []

    def cuInit(self, flags):
        return (0,)

    def cuDeviceGet(self, ordinal):
        return 0, ordinal

    def cuDevicePrimaryCtxRetain(self, device):
        return 0, "context"

    def cuCtxPushCurrent(self, context):
        self._contexts.append(context)
        return (0,)

    def cuCtxPopCurrent(self):
        return 0, self._contexts.pop()

    def cuModuleLoadData(self, cubin):
        return 0, library()

    def cuModuleGetFunction(self, module, name):
        return 0, getattr(module, f"launch_{name.decode()}")

    def cuLaunchKernel(self, kernel, blocks, *rest):
        *shape, shared_bytes, _stream, parameters, extra = rest
        assert blocks > 0 and shape == [1, 1, gpu.THREADS, 1, 1]
        assert self._contexts and not shared_bytes and not extra
        sizes = (ctypes.c_int64 * 2).in_dll(library(), kernel.__name__.replace("launch", "sizes"))
        copies = map(ctypes.string_at, (ctypes.c_void_p * 2).from_address(parameters), sizes)
        run = functools.partial(kernel, blocks, *copies)
        if self._place.graph is None:
            run()
        else:
            self._place.graph.steps.append(run)
        return (0,)


def gpu_in(place):
    return gpu.Gpu(Driver(place), 0, b"", SOURCE.kernels)
