"""Drawing batches ahead of the learner, in a thread."""

import contextlib
import os
import queue
import threading
import time
import weakref
from typing import Any, NamedTuple, Self

import torch

from alfbuf import nest
from alfbuf.buffers.passes import Pass, Progress
from alfbuf.engine.interface import interruptible
from alfbuf.errors import BlockingError, StateError, UnsupportedError
from alfbuf.feeding.sources import (
    BufferOrReader,
    Source,
    buffers_and_readers_of,
    checked_batch_size,
)
from alfbuf.nest.structure import Nest
from alfbuf.ragged import Ragged
from alfbuf.replay.batch_info import INFO_FIELDS, BatchInfo
from alfbuf.replay.transforms.map import Map
from alfbuf.store.inputs import as_count, as_timeout
from alfbuf.store.tensors import refuse_capture
from alfbuf.system import captures

_CAPTURE_POLL_SECONDS = 0.001
_MAX_DEPTH = 1024


def prefetch(
    source: Source, batch_size: int | None = None, *, depth: int = 2, **options: Any
) -> "Prefetcher":
    """Returns an endless iterator of ``source.get_batch(batch_size, **options)``, drawn ahead.

    A thread draws the batches. Steps that lie on a GPU need no thread, since a draw only queues
    work there, so `next` draws them itself. An error in a draw is raised by `next` in that batch's
    turn, and ends the iterator. Use the iterator in a ``with`` block, or call its `close`. It also
    stops when it is dropped.

    Given a `Pass`, it goes through the batches that are left, and advances the pass only as it
    hands each over. So load a state into the pass before this call.

    Args:
        source: a `ReplayBuffer`, a `Reader`, a `DataBuffer`, a `mix` or a `Pass`.
        batch_size: the samples in each batch. Leave it out for a pass, which has its own.
        depth: how many batches are kept ready, and so how far they lag behind the buffer. It is
            from 1 to 1,024.
        **options: the other arguments of `get_batch`. A pass takes none.

    Raises:
        InvalidValueError: if `source` is none of those, or a pass gets a size or options.
        StateError: if the pass has been read to its end.
    """
    size = checked_batch_size(source, batch_size, options)
    if isinstance(source, Pass):
        iter(source)  # raises if the pass has ended
    return Prefetcher(_Producer(source, size, depth, options))


class Prefetcher:
    """The iterator that `prefetch` returns.

    The thread holds no reference to it, so it can be garbage collected, which stops the thread.
    """

    def __init__(self, producer: "_Producer") -> None:
        self._producer = producer
        self._pid = os.getpid()
        if producer.needs_thread:
            producer.start()
        self._close = weakref.finalize(self, producer.stop)

    def __iter__(self) -> Self:
        if isinstance(self._producer.source, Pass):
            iter(self._producer.source)  # raises if the pass has ended
        return self

    def __next__(self) -> Nest:
        if os.getpid() != self._pid:
            raise StateError(
                "this prefetch was made in another process, and its thread stayed there: "
                "call prefetch in the process that takes the batches"
            )
        producer = self._producer
        drawn = producer.take()
        if isinstance(drawn, StopIteration) and isinstance(producer.source, Pass):
            producer.source.has_ended = True
        if isinstance(drawn, BaseException):
            self.close()
            raise drawn
        if producer.needs_thread:
            producer.permits.put(None)
        if drawn.pass_step is not None:
            before, after = drawn.pass_step
            self._pass().advance(before, after)
        if drawn.copies is not None:
            drawn.copies.hand_to_current_stream()
        return drawn.batch

    def __len__(self) -> int:
        """Returns the length of its pass."""
        if not isinstance(self._producer.source, Pass):
            raise TypeError("a prefetch has no length, unless it is of a Pass")
        return len(self._pass())

    def __bool__(self) -> bool:
        return True  # or Python would ask for the length, which may raise

    def state_dict(self) -> dict[str, Any]:
        """Returns the state of its pass, after the batches that were handed over.

        Raises:
            UnsupportedError: if its source is no pass.
        """
        return self._pass().state_dict()

    def close(self) -> None:
        """Ends the thread, even if it is waiting for data, and drops the batches that are ready."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _pass(self) -> Pass[Nest]:
        if not isinstance(self._producer.source, Pass):
            raise UnsupportedError("only the prefetch of a Pass has a state")
        return self._producer.source


class _QueuedCopies:
    """The copies of one batch to a GPU, which are queued on the producer's own stream."""

    def __init__(self, batch: Nest, stream: torch.cuda.Stream) -> None:
        self._device = stream.device
        self._tensors: list[torch.Tensor] = []
        for leaf in nest.flatten(batch):
            if isinstance(leaf, BatchInfo):
                self._tensors += [getattr(leaf, name) for name in INFO_FIELDS]
            elif isinstance(leaf, Ragged):
                self._tensors += [leaf.values, leaf.lengths]
            elif isinstance(leaf, torch.Tensor):
                self._tensors.append(leaf)
        self._done = stream.record_event()

    def hand_to_current_stream(self) -> None:
        """Makes the caller's stream wait for the copies, and tells the allocator of its use."""
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(self._done)
        for tensor in self._tensors:
            tensor.record_stream(stream)


class _Drawn(NamedTuple):
    """A batch that waits to be handed over.

    Attributes:
        batch: what the source gave.
        pass_step: if the source is a pass, its progress before and after this batch.
        copies: if the batch is on its way to a GPU on another stream, those copies.
    """

    batch: Nest
    pass_step: tuple[Progress, Progress] | None
    copies: _QueuedCopies | None


class _Producer(threading.Thread):
    """Draws one batch for each permit, and puts it into `ready`.

    Both queues are a `SimpleQueue`, the only kind that a finalizer may use.

    Attributes:
        stream: the CUDA stream that draws use, or None if the batches do not go to a GPU.
        needs_thread: whether the thread is to be started. If not, `take` draws each batch.
        ready: the batches in their order, or the error of a draw. None wakes a waiting `take`.
        permits: an item for each batch that the thread may draw ahead.
    """

    def __init__(
        self, source: Source, batch_size: int, depth: int, options: dict[str, Any]
    ) -> None:
        super().__init__(name="alfbuf-prefetch", daemon=True)
        self.source = source
        self._buffers = buffers_and_readers_of(source)
        self._progress = source.progress if isinstance(source, Pass) else Progress()
        self._batch_size = batch_size
        self._options = options
        as_timeout(options.get("timeout"))  # refuses a bad one now, and not at the first batch

        device = self._buffers[0].output_device
        self.stream: torch.cuda.Stream | None = None
        self._has_own_stream = False
        if device.type == "cuda":
            # Copies from the host overlap the learner on a stream of their own. Work that reads
            # GPU memory stays on the caller's stream, which a new thread would not start on.
            self._has_own_stream = all(_only_copies_to_gpu(each) for each in self._buffers)
            if self._has_own_stream:
                self.stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
            else:
                self.stream = torch.cuda.current_stream(device)
        # A thread could not use the GPU's buffers safely while the caller begins a capture.
        is_on_host = any(buffer.internals.store.on_host for buffer in self._buffers)
        self.needs_thread = is_on_host or self.stream is None

        self._should_stop = False
        self.ready: queue.SimpleQueue[_Drawn | BaseException | None] = queue.SimpleQueue()
        self.permits: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(as_count("depth", depth, maximum=_MAX_DEPTH)):
            self.permits.put(None)

    def run(self) -> None:
        try:
            if self.stream is None:
                self._draw_until_stopped()
                return
            torch.cuda.set_stream(self.stream)
            with captures.apart_from_captures():
                self._draw_until_stopped()
        except BaseException as error:
            self.ready.put(error)

    def take(self) -> _Drawn | BaseException:
        """Waits for the next batch, or for the error that its draw raised. The consumer calls it.

        Raises:
            StopIteration: if no more will come.
            BlockingError: if the consumer itself keeps the thread from drawing.
        """
        if self.stream is not None and not self._should_stop:
            refuse_capture()
            if not self.needs_thread:
                self._draw_in_this_thread()
            elif self.ready.empty() and self._is_held_by_capture():
                raise BlockingError("no batch is ready, and none can be drawn during a capture")
        if self._should_stop or (not self.is_alive() and self.ready.empty()):
            raise StopIteration
        if self.ready.empty() and self._caller_holds_a_lock():
            raise BlockingError("no batch is ready, and none can be drawn inside frozen()")
        drawn = self.ready.get()
        if drawn is None or self._should_stop:
            self.ready.put(None)  # for the next thread that waits
            raise StopIteration
        return drawn

    def stop(self) -> None:
        """Ends the thread, and drops the batches that are ready. Any thread may call it."""
        self._should_stop = True
        self.permits.put(None)
        is_another_thread = self.needs_thread and threading.current_thread() is not self
        if is_another_thread and not self._caller_holds_a_lock():
            self.join()
        with contextlib.suppress(queue.Empty):
            while True:
                self.ready.get_nowait()
        self.ready.put(None)  # wakes a thread that waits in `take`

    def _caller_holds_a_lock(self) -> bool:
        """Returns whether the calling thread holds a buffer's lock, which a draw would wait for."""
        return any(buffer.internals.store.lock.held() for buffer in self._buffers)

    def _is_held_by_capture(self) -> bool:
        """Returns whether the capture of a CUDA graph keeps work off the stream just now."""
        return self.stream is not None and captures.is_held_by_capture(self.stream)

    def _draw_until_stopped(self) -> None:
        while True:
            self.permits.get()
            while self._is_held_by_capture() and not self._should_stop:
                time.sleep(_CAPTURE_POLL_SECONDS)
            if self._should_stop:
                return
            self.ready.put(self._draw())

    def _draw_in_this_thread(self) -> None:
        try:
            self.ready.put(self._draw())
        except Exception as error:
            self.ready.put(error)

    def _draw(self) -> _Drawn:
        """Draws one batch. `stop` can end any wait in it.

        Raises:
            StopIteration: at the end of a pass. `next` raises it in its turn, as it does an error.
        """
        pass_step = None
        with interruptible(lambda: self._should_stop):
            if isinstance(self.source, Pass):
                before = self._progress
                found = self.source.batch_after(before)
                if found is None:
                    raise StopIteration
                batch, self._progress = found
                pass_step = (before, self._progress)
            else:
                batch = self.source.get_batch(self._batch_size, **self._options)
        copies = None
        if self.stream is not None and self._has_own_stream:
            copies = _QueuedCopies(batch, self.stream)
        return _Drawn(batch, pass_step, copies)


def _only_copies_to_gpu(buffer: BufferOrReader) -> bool:
    """Returns whether a draw's only work on the GPU is to copy the batch there."""
    has_map = any(isinstance(each, Map) for each in getattr(buffer, "transforms", ()))
    return buffer.internals.store.on_host and not has_map
