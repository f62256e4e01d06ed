"""Places where the device engine runs: a real GPU, or the host with stand-ins for graphs."""

import contextlib
import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from alfbuf.system import choice, gpu
from alfbuf.system.streams import Streams
from tests.conftest import use_tensor_storage
from tests.engine.gpu import emulator


class Graph(TorchDispatchMode):
    """Records torch's operations. As on a GPU, capturing changes nothing, and a replay runs no
    other Python.
    """

    def __init__(self):
        super().__init__()
        self.steps = []
        self._earlier_values = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "a value was read back"
        call = functools.partial(function, *args, **(kwargs or {}))
        if function.is_view:
            return call()
        if function._schema.is_mutable:
            target = (kwargs or {}).get("out", args[0])
            self._earlier_values.append((target, target.clone()))
            self.steps.append(call)
            return call()
        results = call()
        if "empty" in function.__name__:
            self.steps.append(lambda: results)  # keeps its memory
        else:
            self.steps.append(functools.partial(_fill_again, results, call))
        return results

    def undo(self):
        for target, values in reversed(self._earlier_values):
            target.copy_(values)

    def replay(self):
        with torch.no_grad():
            for step in self.steps:
                step()


def _fill_again(results, call):
    for result, values in zip(tree_leaves(results), tree_leaves(call()), strict=True):
        result.copy_(values)


class Emulated:
    """The host, treated as a GPU.

    Attributes:
        graph: the one that is being captured, if any.
    """

    device = "cpu"

    def __init__(self):
        self.graph = None

    @contextlib.contextmanager
    def capture(self):
        graph = self.graph = Graph()
        try:
            with graph, self.reading_nothing_back():
                yield graph
        finally:
            self.graph = None
            graph.undo()

    @contextlib.contextmanager
    def reading_nothing_back(self):
        with pytest.MonkeyPatch.context() as patch:
            for name in ("numpy", "tolist", "item", "__bool__", "__int__", "__float__"):
                patch.setattr(torch.Tensor, name, lambda *_, **__: pytest.fail("it read back"))
            yield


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
def use_place(kind):
    """Gives a place, on whose `device` buffers are to be made."""
    with pytest.MonkeyPatch.context() as patch:
        if kind.endswith("kernels"):
            patch.setattr(choice, "KERNELS", "cuda")
        elif choice.KERNELS == "cuda":
            patch.setattr(choice, "KERNELS", None)
        if kind.startswith("cuda"):
            yield Real()
            return
        place = Emulated()
        patch.setattr(Streams, "follow_last_call", lambda _: place.graph is not None)
        patch.setattr(Streams, "is_capturing", lambda _: place.graph is not None)
        patch.setattr(Streams, "capture", property(lambda _: place.graph and id(place.graph)))
        if kind.endswith("kernels"):
            kernels = emulator.gpu_in(place)
            patch.setattr(gpu, "load", lambda device, source: kernels)
        with use_tensor_storage():
            yield place


KERNEL_KINDS = ["emulated kernels", pytest.param("cuda kernels", marks=pytest.mark.cuda)]
KINDS = ["emulated", pytest.param("cuda", marks=pytest.mark.cuda), *KERNEL_KINDS]
