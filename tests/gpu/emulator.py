"""A stand-in for `Gpu` that runs the driver's own launches on the host, and replays captured ones.

It shows that the kernels and their arguments are right in any order of threads. It cannot show that
CUDA takes the calls in system/gpu.py, nor anything about speed.
"""

import contextlib
import ctypes
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from alfbuf import engine
from alfbuf.engine.native.cuda.driver import MOST_POINTERS, SOURCE
from alfbuf.system import gpu
from tests.conftest import use_tensor_storage


@functools.cache
def kernels():
    if not shutil.which("g++"):
        pytest.skip("there is no C++ compiler")
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "kernels.so"), Path(__file__).with_suffix(".cpp")
        flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-ffp-contract=off", f"-I{SOURCE.parent}"]
        # A GPU faults where the host would let a misaligned word pass.
        flags += ["-fsanitize=alignment,bounds,null", "-fsanitize-undefined-trap-on-error"]
        subprocess.run(["g++", *flags, source, "-o", library], check=True)
        return ctypes.PyDLL(library)


class EmulatedGpu(gpu.Gpu):
    def __init__(self):
        self.current, self.graph, self.waits, self.orderings = 0, None, 0, []

    def load(self, source, names):
        self.launchers = {name: getattr(kernels(), f"launch_{name}") for name in names}

    def allocate(self, size):
        assert self.graph is None
        return np.zeros(size, np.uint8)

    def launch(self, launches, stream):
        for name, blocks, layers, parameters in launches:
            call, level = (ctypes.c_void_p * 2).from_address(parameters)
            copies = ctypes.string_at(call, 8 * (16 + MOST_POINTERS)), ctypes.string_at(level, 8)
            pointers = (ctypes.c_char_p * 2)(*copies)
            run = functools.partial(self.launchers[name], blocks, layers, gpu.THREADS, pointers)
            run() if self.graph is None else self.graph.steps.append(run)

    def synchronize(self):
        assert self.graph is None
        self.waits += 1

    def stream(self):
        return self.current

    def is_capturing(self, stream):
        return self.graph is not None and stream == self.current

    def order(self, earlier, later):
        self.orderings.append((earlier, later))


class Graph(TorchDispatchMode):
    """Records launches and torch's operations. A replay runs no other Python, as on a GPU."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        call = functools.partial(function, *args, **(kwargs or {}))
        assert function is not torch.ops.aten._local_scalar_dense.default, "a value was read back"
        if function._schema.is_mutable:
            self.steps.append(call)
            return args[0]
        result = call()
        if "empty" in function.__name__:
            self.steps.append(lambda: result.untyped_storage())  # keeps its memory
            result.view(-1).view(torch.uint8).zero_()
        elif not function.is_view and isinstance(result, torch.Tensor):
            self.steps.append(lambda: result.copy_(call()))
        return result

    def replay(self):
        with torch.no_grad():
            for step in self.steps:
                step()


class Emulated:
    """What the tests need of a device."""

    device = "cpu"

    def __init__(self):
        self.gpu = EmulatedGpu()

    @contextlib.contextmanager
    def capture(self):
        graph = self.gpu.graph = Graph()
        try:
            with graph, self.reading_nothing_back():
                yield graph
        finally:
            self.gpu.graph = None

    @contextlib.contextmanager
    def reading_nothing_back(self):
        waits = self.gpu.waits
        with pytest.MonkeyPatch.context() as patch:
            for name in ("numpy", "tolist", "item", "__bool__", "__int__", "__float__"):
                patch.setattr(torch.Tensor, name, lambda *_, **__: pytest.fail("it read back"))
            yield
        assert self.gpu.waits == waits


class Real:
    device = "cuda"

    @contextlib.contextmanager
    def capture(self):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            yield graph

    @contextlib.contextmanager
    def reading_nothing_back(self):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def use_driver(kind):
    """Gives a place whose replay buffers the CUDA driver serves, where it can."""
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setattr(engine, "PREFERS_DRIVER", True)
        place = Real() if kind == "cuda" else Emulated()
        if kind != "cuda":
            stack.enter_context(use_tensor_storage())
            patch.setattr(gpu, "gpu_of", lambda device: place.gpu)
        yield place


KINDS = ["emulated", pytest.param("cuda", marks=pytest.mark.cuda)]
