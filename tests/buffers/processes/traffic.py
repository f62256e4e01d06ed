"""Runs of a queue that both the tests and the long crash command use."""

import contextlib
import itertools
import queue
import time

import numpy as np
import torch

from alfbuf import Queue, TensorSpec
from tests.buffers.processes.children import PATIENCE, Child

SIDES = 4


def move_numbered_items(count, timeout=PATIENCE):
    """4 producers and 4 consumers, half of them in batches. Checks what arrives, and its order."""
    items = Queue(TensorSpec((), torch.int64), 256)

    def produce(index):
        numbers = np.arange(index, count, SIDES)
        if index % 2:
            for first in range(0, len(numbers), 7):
                items.put_batch(numbers[first : first + 7])
        else:
            for number in numbers.tolist():
                items.put(number)

    def consume(index):
        if not index % 2:
            return [*map(int, items)]
        taken = []
        with contextlib.suppress(queue.Empty):
            while True:
                taken += items.get_batch(5).tolist()
        return taken

    with contextlib.ExitStack() as stack:
        consumers = [stack.enter_context(Child(consume, index)) for index in range(SIDES)]
        for producer in [stack.enter_context(Child(produce, index)) for index in range(SIDES)]:
            producer.result(timeout)
        items.close()
        shares = [np.array(consumer.result(timeout), np.int64) for consumer in consumers]
    assert np.array_equal(np.sort(np.concatenate(shares)), np.arange(count))
    for share, producer in itertools.product(shares, range(SIDES)):
        assert (np.diff(share[share % SIDES == producer]) > 0).all()


def wake_latencies(count):
    """Seconds from the start of a put to the end of the get that was asleep in another process."""
    times = Queue(TensorSpec((), torch.float64), 4)
    with Child(lambda: [time.monotonic() - float(sent) for sent in times]) as waiter:
        for _ in range(count):
            time.sleep(0.004)
            times.put(time.monotonic())
        times.close()
        return waiter.result()
