"""One producer process and one consumer, one record a call; and how fast a waiter wakes."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from alfbuf import Queue, spec_like
from benchmarks import system
from benchmarks.timing import OURS, Row, Run, against_fastest, row

CAPACITY = 256
TIMEOUT = 60.0
TARGET = 4
MOST_WAKE_MICROSECONDS = 1000
RECORDS = {
    "f32[17], f32[6], f32": (np.ones(17, np.float32), np.ones(6, np.float32), np.float32(1)),
    "u8[4, 84, 84], i64, f32": (np.ones((4, 84, 84), np.uint8), np.int64(1), np.float32(1)),
}


def queues(record: Any) -> dict[str, Any]:
    """A queue of each kind, with room for about `CAPACITY` of these."""
    import faster_fifo

    pickled = len(faster_fifo.Queue().dumps(record))
    return {
        OURS: Queue(spec_like(record), CAPACITY),
        "multiprocessing.Queue": system.FORK.Queue(CAPACITY),
        "faster-fifo": faster_fifo.Queue(max_size_bytes=CAPACITY * pickled),
    }


def produce(queue: Any, record: Any, count: int) -> None:
    for _ in range(count):
        queue.put(record, timeout=TIMEOUT)


def consume(queue: Any, count: int) -> float:
    began = time.perf_counter()
    for _ in range(count):
        queue.get(timeout=TIMEOUT)
    return count / (time.perf_counter() - began)


def send_times(queue: Any, _: Any, count: int) -> None:
    for _ in range(count):
        time.sleep(0.002)  # The consumer is asleep by then.
        queue.put(np.float64(time.monotonic()), timeout=TIMEOUT)


def receive_times(queue: Any, count: int) -> float:
    def delay() -> float:
        sent = queue.get(timeout=TIMEOUT)
        return time.monotonic() - float(sent)

    return 1e6 * statistics.median(delay() for _ in range(count))


def compare(
    run: Run,
    contenders: dict[str, Any],
    record: Any,
    count: int,
    producer: Callable[..., None],
    consumer: Callable[..., float],
) -> dict[str, list[float]]:
    def measure(queue: Any, pipe: Connection) -> float:
        pipe.send(count)
        result = consumer(queue, count)
        pipe.recv()
        return result

    with contextlib.ExitStack() as stack:
        measures = {}
        for name, queue in contenders.items():
            pipe = stack.enter_context(system.child(functools.partial(producer, queue, record)))
            measures[name] = functools.partial(measure, queue, pipe)
        return run.interleave(measures)


def rows(run: Run) -> Iterator[Row]:
    for fields, record in RECORDS.items():
        if run.wants(name := f"queue of {fields}"):
            count = 1000 if run.quick else 4000
            samples = compare(run, queues(record), record, count, produce, consume)
            yield against_fastest("queues", name, samples, TARGET, "records a second")
    if run.wants(name := "from a put to the sleeping consumer's return"):
        moment = np.float64(0)
        samples = compare(run, queues(moment), moment, 25, send_times, receive_times)
        yield row("queues", name, "µs", samples, at_most=MOST_WAKE_MICROSECONDS)
