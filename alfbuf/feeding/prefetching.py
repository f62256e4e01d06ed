"""Drawing batches ahead of the learner, in a thread."""

import contextlib
import os
import queue
import threading
import time
import weakref
from typing import Any, Self

import torch

from alfbuf import nest
from alfbuf.buffers.passes import Pass, Progress
from alfbuf.engine.interface import interruptible
from alfbuf.errors import BlockingError, StateError, UnsupportedError
from alfbuf.feeding.sources import Source, checked_batch_size, parts_of
from alfbuf.ragged import Ragged
from alfbuf.replay.batch_info import INFO_FIELDS, BatchInfo
from alfbuf.replay.transforms.map import Map
from alfbuf.store.inputs import as_count, as_timeout
from alfbuf.store.tensors import refuse_capture
from alfbuf.system import captures

_CAPTURE_POLL = 0.001  # seconds


def prefetch(
    source: Source, batch_size: int | None = None, *, depth: int = 2, **options: Any
) -> "Prefetcher":
    """An endless iterator over ``source.get_batch(batch_size, **options)``, drawn in a thread.

    Given a `Pass`, it goes through the batches that are left, and advances the pass only as it
    hands each over. So load a state into the pass before this call.

    An error in a draw is raised by `next` in that batch's turn, and ends the iterator. Use it in
    a ``with`` block, or call its `close`; it also stops when it is dropped. Steps that lie on a GPU
    need no thread, since a draw only queues work there: `next` draws them itself.

    Args:
        source: a `ReplayBuffer`, a `Reader`, a `DataBuffer`, a `mix` or a `Pass`.
        batch_size: of each batch. A pass has its own, and takes no options either.
        depth: how many batches are kept ready, and so how far they lag behind the buffer.
    """
    size = checked_batch_size(source, batch_size, options)
    if isinstance(source, Pass):
        iter(source)  # which raises if it has ended
    return Prefetcher(_Drawer(source, size, depth, options))


class Prefetcher:
    """What `prefetch` gives. The thread holds no reference to it, so that it can be dropped."""

    def __init__(self, drawer: "_Drawer") -> None:
        self._drawer = drawer
        self._pid = os.getpid()
        if drawer.needs_thread:
            drawer.start()
        self._close = weakref.finalize(self, drawer.stop)

    def __iter__(self) -> Self:
        if isinstance(self._drawer.source, Pass):
            iter(self._drawer.source)
        return self

    def __next__(self) -> Any:
        if os.getpid() != self._pid:
            raise StateError(
                "this prefetch was made in another process, and its thread stayed there: "
                "call prefetch in the process that takes the batches"
            )
        drawer = self._drawer
        if drawer.stream is not None and not drawer.is_stopped:
            refuse_capture()
            if not drawer.needs_thread:
                drawer.draw_next()
            elif drawer.ready.empty() and captures.is_held_by_capture(drawer.stream):
                raise BlockingError("no batch is ready, and none can be drawn during a capture")
        if drawer.is_stopped or (not drawer.is_alive() and drawer.ready.empty()):
            raise StopIteration
        if drawer.ready.empty() and drawer.is_held_up_by_caller():
            raise BlockingError("no batch is ready, and none can be drawn inside frozen()")
        result = drawer.ready.get()
        if drawer.is_stopped:
            drawer.ready.put(None)  # for the next thread that waits
            raise StopIteration
        if isinstance(result, StopIteration) and isinstance(drawer.source, Pass):
            drawer.source.has_ended = True
        if isinstance(result, BaseException):
            self.close()
            raise result
        if drawer.needs_thread:
            drawer.permits.put(None)
        batch, step = result
        if step:
            self._pass().advance(*step)
        return batch.claim() if isinstance(batch, _Pending) else batch

    def __len__(self) -> int:
        """That of its pass."""
        if not isinstance(self._drawer.source, Pass):
            raise TypeError("a prefetch has no length, unless it is of a Pass")
        return len(self._pass())

    def __bool__(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        """That of its pass, after the batches that were handed over."""
        return self._pass().state_dict()

    def _pass(self) -> Pass[Any]:
        if not isinstance(self._drawer.source, Pass):
            raise UnsupportedError("only the prefetch of a Pass has a state")
        return self._drawer.source

    def close(self) -> None:
        """Ends the thread, even if it is waiting for data, and drops the batches that are ready."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Pending:
    """A batch whose copies are queued on `stream`."""

    def __init__(self, result: Any, stream: Any) -> None:
        self._result = result
        self._device = stream.device
        leaves = nest.flatten(result)
        for info in [leaf for leaf in leaves if isinstance(leaf, BatchInfo)]:
            leaves += [getattr(info, name) for name in INFO_FIELDS]
        for ragged in [leaf for leaf in leaves if isinstance(leaf, Ragged)]:
            leaves += [ragged.values, ragged.lengths]
        self._tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        self._done = stream.record_event()

    def claim(self) -> Any:
        """Makes it safe to use on the caller's stream."""
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(self._done)
        for tensor in self._tensors:
            tensor.record_stream(stream)
        return self._result


def _only_copies(buffer: Any) -> bool:
    has_map = any(isinstance(each, Map) for each in getattr(buffer, "transforms", ()))
    return buffer.internals.store.on_host and not has_map


class _Drawer(threading.Thread):
    """Draws one batch for each permit. Both queues are of the kind that a finalizer may use."""

    def __init__(
        self, source: Source, batch_size: int, depth: int, options: dict[str, Any]
    ) -> None:
        super().__init__(name="alfbuf-prefetch", daemon=True)
        self.source = source
        self._buffers = parts_of(source)
        self._progress = source.progress if isinstance(source, Pass) else Progress()
        self._batch_size = batch_size
        self._options = options
        as_timeout(options.get("timeout"))
        device = self._buffers[0].output_device
        self.stream = None
        self._has_own_stream = False
        if device.type == "cuda":
            # Copies from the host overlap the learner on a stream of their own. Work that reads
            # GPU memory stays on the caller's, which a new thread would not start on.
            self._has_own_stream = all(map(_only_copies, self._buffers))
            new_stream: Any = (
                torch.cuda.Stream if self._has_own_stream else torch.cuda.current_stream
            )
            self.stream = new_stream(device)
        # A thread could not use the GPU's buffers safely while the caller begins a capture.
        is_on_host = any(buffer.internals.store.on_host for buffer in self._buffers)
        self.needs_thread = is_on_host or self.stream is None
        self.is_stopped = False
        self.ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.permits: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(as_count("depth", depth, maximum=1024)):
            self.permits.put(None)

    def run(self) -> None:
        try:
            if self.stream is None:
                self._serve()
                return
            torch.cuda.set_stream(self.stream)
            with captures.apart_from_captures():
                self._serve()
        except BaseException as error:
            self.ready.put(error)

    def draw_next(self) -> None:
        """Does the thread's work for one batch, in the caller's."""
        try:
            self.ready.put(self._batch())
        except Exception as error:
            self.ready.put(error)

    def stop(self) -> None:
        self.is_stopped = True
        self.permits.put(None)
        is_another_thread = self.needs_thread and threading.current_thread() is not self
        if is_another_thread and not self.is_held_up_by_caller():
            self.join()
        with contextlib.suppress(queue.Empty):
            while True:
                self.ready.get_nowait()
        self.ready.put(None)  # wakes a thread that waits in `next`

    def is_held_up_by_caller(self) -> bool:
        return any(buffer.internals.store.lock.held() for buffer in self._buffers)

    def _serve(self) -> None:
        while True:
            self.permits.get()
            while self._is_held_by_capture() and not self.is_stopped:
                time.sleep(_CAPTURE_POLL)
            if self.is_stopped:
                return
            batch, step = self._batch()
            self.ready.put((_Pending(batch, self.stream) if self._has_own_stream else batch, step))

    def _is_held_by_capture(self) -> bool:
        return self.stream is not None and captures.is_held_by_capture(self.stream)

    def _batch(self) -> tuple[Any, tuple[Progress, Progress] | None]:
        """A batch, and for a pass its progress before and after. `stop` can end any wait in it."""
        with interruptible(lambda: self.is_stopped):
            if not isinstance(self.source, Pass):
                return self.source.get_batch(self._batch_size, **self._options), None
            before = self._progress
            if (found := self.source.batch_after(before)) is None:
                raise StopIteration  # which `next` raises in its turn, as it does an error
            batch, self._progress = found
            return batch, (before, self._progress)
