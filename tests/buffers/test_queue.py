import collections
import queue

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from alfbuf import Queue, TensorSpec
from alfbuf.errors import DTypeError, InvalidValueError, QueueClosedError, ShapeError
from tests.buffers.processes.children import Child
from tests.buffers.processes.traffic import move_numbered_items

NUMBER = TensorSpec((), torch.int64)


def queue_of(numbers, capacity):
    items = Queue(NUMBER, capacity)
    items.put_batch(np.array(numbers, np.int64))
    return items


@settings(max_examples=30)
@given(st.lists(st.tuples(st.booleans(), st.none() | st.integers(1, 4)), max_size=30))
def test_it_follows_a_deque(operations):
    items = Queue(NUMBER, 4)
    model = collections.deque()
    numbers = iter(range(1000))
    for is_put, batch in operations:
        count = batch or 1
        new = [next(numbers) for _ in range(count)]
        fits = len(model) + count <= 4 if is_put else len(model) >= count
        try:
            if is_put:
                items.put_batch(new, False) if batch else items.put_nowait(new[0])
                model.extend(new)
            else:
                taken = items.get_batch(batch, False) if batch else items.get_nowait()[None]
                assert taken.tolist() == [model.popleft() for _ in range(count)]
            assert fits
        except TimeoutError as error:
            assert isinstance(error, queue.Full if is_put else queue.Empty)
            assert not fits
        state = items.qsize(), items.empty(), items.full()
        assert state == (len(model), not model, len(model) == 4)


def test_items_are_typed_nests_that_later_puts_do_not_change():
    items = Queue({"image": TensorSpec((2,), torch.uint8), "x": (TensorSpec((), "bfloat16"),)}, 1)
    items.put({"image": [255, 1], "x": (1.5,)})
    first = items.get()
    items.put({"image": [0, 0], "x": (0.0,)})
    assert (first["image"].tolist(), first["image"].dtype) == ([255, 1], torch.uint8)
    assert (first["x"][0].item(), first["x"][0].dtype) == (1.5, torch.bfloat16)


@pytest.mark.parametrize("held", [[], [1]])
def test_a_bad_item_is_refused_at_once_even_when_full(held):
    items = queue_of(held, 1)
    with pytest.raises(ShapeError):
        items.put([1, 2])
    with pytest.raises(DTypeError):
        items.put(0.5)
    assert items.qsize() == len(held)


def test_timeouts_raise_the_standard_errors():
    items = queue_of([1], 2)
    with pytest.raises(queue.Full) as full:
        items.put_batch([2, 3], timeout=0.01)
    with pytest.raises(queue.Empty) as empty:
        items.get_batch(2, timeout=0.01)
    assert isinstance(full.value, TimeoutError)
    assert isinstance(empty.value, TimeoutError)
    assert items.get(timeout=0.01) == 1
    with pytest.raises(queue.Empty):
        items.get(timeout=0.01)


def test_no_method_overwrites():
    items = queue_of([1, 2], 2)
    for write in (lambda: items.enqueue([3]), lambda: items.extend([[3]])):
        with pytest.raises(queue.Full):
            write()
    assert not items.enqueue([3], blocking=True, timeout=0.01)
    assert items.dequeue(n=2).tolist() == [[1, 2]]


def test_a_batch_that_can_never_fit_raises_and_does_not_wait():
    items = Queue(NUMBER, 5)
    eight = torch.arange(8)
    for call in (
        lambda: items.put_batch(eight),
        lambda: items.put_batch(eight, block=False),
        lambda: items.extend(eight[None]),
        lambda: items.get_batch(8),
    ):
        with pytest.raises(InvalidValueError, match="room for 5"):
            call()
    assert items.empty()


def test_a_closed_queue_refuses_items_and_drains():
    items = queue_of([1, 2, 3], 8)
    items.close()
    items.close()
    items.revive()
    for write in (
        lambda: items.put(4),
        lambda: items.put_batch([4]),
        lambda: items.enqueue([4]),
        lambda: items.enqueue([4], blocking=True),
    ):
        with pytest.raises(QueueClosedError, match="closed"):
            write()
    assert items.get() == 1
    assert items.get_batch(5).tolist() == [2, 3]
    with pytest.raises(queue.Empty, match="closed"):
        items.get()
    assert items.dequeue(blocking=True) is None
    assert list(items) == []


@pytest.mark.parametrize("ending", ["close", "stop"])
def test_ending_wakes_both_sides(ending):
    crowded = queue_of([1], 2)
    items = queue_of([1], 2)
    with (
        Child(crowded.put_batch, [2, 3]) as producer,
        Child(lambda: items.get_batch(2).tolist()) as consumer,
    ):
        producer.await_sleep()
        consumer.await_sleep()
        getattr(crowded, ending)()
        getattr(items, ending)()
        with pytest.raises(QueueClosedError):
            producer.result()
        if ending == "close":
            assert consumer.result() == [1]
        else:
            with pytest.raises(QueueClosedError, match="stopped"):
                consumer.result()


def test_iteration_waits_for_items_until_the_close():
    items = Queue(NUMBER, 2)
    with Child(lambda: [*map(int, items)]) as consumer:
        for number in range(10):
            items.put(number)
        consumer.await_sleep()
        items.close()
        assert consumer.result() == [*range(10)]


def test_four_producers_and_four_consumers():
    move_numbered_items(6000)
