"""Streams and captures. Without a GPU, a model of what CUDA's documents say stands in for it."""

import contextlib
import gc
import threading
import time

import pytest
import torch

from alfbuf import ReplayBuffer, errors
from alfbuf.data import prefetch
from alfbuf.feeding import prefetching
from alfbuf.replay import Map, Prioritized
from alfbuf.system import captures, streams
from tests.engine.gpu.places import use_place
from tests.replay.helpers import NUMBER


class Stream:
    def __init__(self, cuda, handle):
        self.cuda_stream = handle
        self.capture = None
        self._cuda = cuda

    def wait_stream(self, other):
        assert self.capture == other.capture, "this would break a capture"
        self._cuda.waits.append((self.cuda_stream, other.cuda_stream))


class Cuda:
    """As much of ``torch.cuda``, ``torch._C`` and NVIDIA's driver as those modules use."""

    def __init__(self):
        self.streams = [Stream(self, handle) for handle in range(3)]
        self.current = self.streams[0]
        self.current_device = 0
        self.blocks_default_stream = False
        self.torch_pool = (0, 0)
        self.waits = []
        self.pool_calls = []
        self.modes = {}
        self._pools = iter(range(1, 99))

    @contextlib.contextmanager
    def stream(self, stream):
        earlier = self.current
        self.current = stream
        try:
            with self.device(0):  # as torch goes to the stream's device
                yield
        finally:
            self.current = earlier

    @contextlib.contextmanager
    def device(self, index):
        earlier = self.current_device
        self.current_device = index
        try:
            yield
        finally:
            self.current_device = earlier

    def current_stream(self, device):
        return self.current

    def is_current_stream_capturing(self):
        if self.blocks_default_stream and self.current is self.streams[0]:
            raise RuntimeError(
                "CUDA error: operation would make the legacy stream depend on a capturing "
                "blocking stream"
            )
        return self.current_device == 0 and self.current.capture is not None

    _cuda_isCurrentStreamCapturing = is_current_stream_capturing

    def _cuda_getDevice(self):
        return self.current_device

    def _cuda_getCurrentRawStream(self, index):
        return self.current.cuda_stream

    def get_allocator_backend(self):
        return "native"

    def memory_snapshot(self):
        return [{"address": 0, "total_size": 2**64, "segment_pool_id": self.torch_pool}]

    def graph_pool_handle(self):
        return 0, next(self._pools)

    def _cuda_beginAllocateCurrentStreamToPool(self, index, pool):
        self.pool_calls.append(("begin", pool[1]))

    def _cuda_endAllocateToPool(self, index, pool):
        self.pool_calls.append(("end", pool[1]))

    def _cuda_releasePool(self, index, pool):
        self.pool_calls.append(("release", pool[1]))

    def cuStreamGetCaptureInfo_v2(self, handle, status, found, *_):
        found[0] = self.streams[handle.value].capture

    def cuThreadExchangeStreamCaptureMode(self, mode):
        thread = threading.current_thread()
        earlier = self.modes.get(thread, 0)
        self.modes[thread] = mode[0]
        mode[0] = earlier


@pytest.fixture
def cuda(monkeypatch):
    model = Cuda()
    for module in (streams, captures):
        monkeypatch.setattr(module, "_cuda", model)
        monkeypatch.setattr(module, "_core", model)
    monkeypatch.setattr(captures, "_driver", lambda: model)
    return model


def turn(cuda, order, handle):
    cuda.current = cuda.streams[handle]
    return order.follow_last_call()


@pytest.mark.parametrize("current_device", [0, 1])
def test_a_call_waits_only_for_the_last_one_in_its_own_capture_or_in_none(cuda, current_device):
    cuda.current_device = current_device
    order = streams.Streams(torch.device("cuda", 0))
    assert not any(turn(cuda, order, handle) for handle in (0, 1, 1, 0))
    assert cuda.waits == [(1, 0), (0, 1)]
    cuda.streams[1].capture = cuda.streams[2].capture = 7
    assert [turn(cuda, order, handle) for handle in (1, 0, 2)] == [True, False, True]
    cuda.streams[1].capture = 8
    assert turn(cuda, order, 1) and order.is_capturing()
    cuda.streams[1].capture = cuda.streams[2].capture = None
    assert not turn(cuda, order, 2) and not order.is_capturing()
    assert cuda.waits[2:] == [(2, 1), (2, 0)]


def test_a_capture_as_warp_makes_it_is_recorded_and_never_broken(cuda):
    order = streams.Streams(torch.device("cuda", 0))
    cuda.streams[1].capture = 7
    cuda.blocks_default_stream = True
    assert turn(cuda, order, 1)
    with pytest.raises(errors.UnsupportedError, match="stream_to_torch"):
        turn(cuda, order, 0)
    with pytest.raises(errors.UnsupportedError, match="capture now holds"):
        turn(cuda, order, 2)
    assert turn(cuda, order, 1) and not cuda.waits


def test_each_capture_that_is_not_torchs_gets_a_pool_that_lasts_as_the_buffer_does(cuda):
    memory = captures.GraphMemory(torch.device("cpu"))
    for capture, cuda.torch_pool in [(5, (1, 0)), (6, (0, 0)), (6, (0, 0)), (7, (0, 0))]:
        with pytest.raises(KeyError), memory.kept(capture), memory.kept(capture):
            raise KeyError
    assert cuda.pool_calls == [(call, pool) for pool in (1, 1, 2) for call in ("begin", "end")]
    assert cuda.modes == {threading.current_thread(): 0}
    del memory
    gc.collect()
    assert sorted(cuda.pool_calls[6:]) == [("release", 1), ("release", 1), ("release", 2)]


@pytest.fixture
def outputs_seem_on_a_gpu(cuda, monkeypatch):
    """Makes `prefetch`, and nothing else, believe that a buffer delivers to a GPU."""

    class SeemsOnGpu:
        output_device = torch.device("cuda", 0)

        def __init__(self, buffer):
            self.internals = buffer.internals
            self.transforms = buffer.transforms

    monkeypatch.setattr(prefetching, "buffers_and_readers_of", lambda buffer: [SeemsOnGpu(buffer)])
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: cuda.streams[1])
    monkeypatch.setattr(torch.cuda, "set_stream", lambda _: None)


def test_prefetchs_thread_keeps_apart_from_captures(cuda, outputs_seem_on_a_gpu):
    modes = []

    def note_mode(batch):
        modes.append(cuda.modes[threading.current_thread()])
        return batch

    buffer = ReplayBuffer(NUMBER, 1, 4, transforms=[Map(note_mode)])
    buffer.add(3)
    cuda.streams[1].capture = 7
    with prefetch(buffer, 1) as batches:
        time.sleep(0.05)
        with pytest.raises(errors.BlockingError, match="capture"):
            next(batches)
        assert not modes
        cuda.streams[1].capture = None
        assert next(batches)[0].tolist() == [3]
    assert {*modes} == {captures._RELAXED}


def test_prefetch_draws_a_gpus_own_steps_in_the_callers_thread(cuda, outputs_seem_on_a_gpu):
    threads = []
    noting = Map(lambda batch: threads.append(threading.current_thread()) or batch)
    with use_place("emulated"):
        buffer = ReplayBuffer(NUMBER, 1, 4, transforms=[noting])
        buffer.add(3)
        with prefetch(buffer, 1) as batches:
            assert [next(batches)[0].item() for _ in range(3)] == [3] * 3
            buffer.clear()
            with pytest.raises(errors.NotEnoughDataError):
                next(batches)
            assert [*batches] == []
    assert threads == [threading.current_thread()] * 3


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["cuda", "cuda kernels"])
def test_a_capture_that_torch_did_not_begin_keeps_its_memory(kind):
    driver = pytest.importorskip("cuda.bindings.driver")
    with use_place(kind):
        buffer = ReplayBuffer(NUMBER, 1, 1, selector=Prioritized(), device="cuda", sync=False)
    value = torch.zeros(1, dtype=torch.int64, device="cuda")
    _, handle = driver.cuStreamCreate(0)  # which blocks the default stream, as Warp's does
    with torch.cuda.stream(torch.cuda.ExternalStream(int(handle))):
        buffer.add_batch(value), buffer.get_batch(4)
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        assert not driver.cuStreamBeginCapture(handle, mode)[0]
        buffer.add_batch(value)
        batch = buffer.get_batch(4)[0]
        status, graph = driver.cuStreamEndCapture(handle)
        assert not status
        _, replay = driver.cuGraphInstantiate(graph, 0)
        later = [torch.full((4,), -1, device="cuda") for _ in range(200)]
        value.fill_(5)
        assert not driver.cuGraphLaunch(replay, handle)[0]
        assert batch.tolist() == [5] * 4 and torch.stack(later).unique().tolist() == [-1]


@pytest.mark.cuda
@pytest.mark.parametrize("option", ["device", "output_device"])
def test_prefetch_does_not_break_a_capture(option):
    buffer = ReplayBuffer(NUMBER, 1, 4, **{option: "cuda"})
    total = torch.zeros(1, device="cuda")
    buffer.add(3)
    with prefetch(buffer, 2**16, depth=200) as batches:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            total += 1
            time.sleep(0.2)
        graph.replay()
        assert total.item() == 1 and next(batches)[0].unique().tolist() == [3]
