"""Tensors whose values are not where their pointer says, or do not stay there."""

import contextlib
import threading
import time

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from alfbuf import DataBuffer, Queue, ReplayBuffer, RingBuffer, TensorSpec
from alfbuf.errors import AlfbufError
from tests.faults import REAL, WRITES, contents, each, isolated

pytestmark = pytest.mark.usefixtures("engine_name")


def memoryless_zeros(*shape):
    inputs = torch.ones(shape, requires_grad=True)
    return torch.autograd.grad(inputs.sgn().sum(), inputs)[0]


def cut_short(view, size):
    """A view whose storage has only `size` bytes left, as a sharded model's parameters have."""
    whole = torch.ones(2**16)
    part = whole[view]
    whole.untyped_storage().resize_(size)
    return part


@each("entry", WRITES)
def test_a_slice_of_memoryless_zeros_is_stored_as_zeros(entry):
    def run():
        for view in (slice(0, 2), slice(2, 4), slice(1, 5, 2)):
            _, write, read = entry()
            write(memoryless_zeros(8)[view])
            assert read().tolist() == [0, 0]

    isolated(run)


def test_a_slice_of_memoryless_zeros_loads_as_zeros():
    def run():
        ring = RingBuffer({"x": REAL}, 1, 2)
        ring.extend({"x": [[1.0, 2.0]]})
        zeros = RingBuffer({"x": REAL}, 1, 2)
        zeros.extend({"x": [[0.0, 0.0]]})
        ring.load_state_dict(zeros.state_dict() | {"data|x": memoryless_zeros(3, 2)[1:2]})
        assert ring.dequeue(n=2)["x"].tolist() == [[0, 0]]

    isolated(run)


@each("entry", WRITES)
def test_a_tensor_whose_storage_was_taken_away_is_refused(entry):
    def run():
        buffer, write, _ = entry()
        before = contents(buffer)
        for view, size in [(slice(0, 2), 0), (slice(2, 4), 0), (slice(0, 2), 4), (slice(8, 10), 8)]:
            with pytest.raises(AlfbufError):
                write(cut_short(view, size))
        assert contents(buffer) == before

    isolated(run)


def functionalized(write):
    def step(values):
        write(values + 1)
        return values

    torch.func.functionalize(step)(torch.tensor([1.0, 2.0]))


def functionalized_view(write):
    def step(values):
        whole = values.repeat(2)
        view = whole[2:]
        whole.add_(1)  # which reaches the view only when torch next reads that
        write(view)
        return values

    torch.func.functionalize(step)(torch.tensor([1.0, 2.0]))


def differentiated(write):
    def loss(values):
        write(values + 1)
        return values.sum()

    torch.func.grad(loss)(torch.tensor([1.0, 2.0]))


def mapped(write):
    def step(values):
        write(values + 1)
        return values

    torch.func.vmap(step, in_dims=1)(torch.tensor([[1.0], [2.0]]))


@each("entry", WRITES)
@pytest.mark.parametrize("wrap", [functionalized, functionalized_view, differentiated, mapped])
def test_a_write_under_a_function_transform_stores_the_values_or_is_refused(entry, wrap):
    def run():
        buffer, write, read = entry()
        before = contents(buffer)
        try:
            wrap(write)
        except AlfbufError:
            assert contents(buffer) == before
        else:
            assert read().tolist() == [2, 3]

    isolated(run)


@each("entry", WRITES)
def test_a_tensor_without_values_is_refused(entry):
    fake = FakeTensorMode().from_tensor(torch.ones(4))

    def run():
        buffer, write, _ = entry()
        before = contents(buffer)
        for values in (fake[:2], fake[2:], torch.ones(4, device="meta")[2:]):
            with pytest.raises(AlfbufError):
                write(values)
        assert contents(buffer) == before

    isolated(run)


# So large that the C library gives it back to the system when it is freed, and a late read crashes.
LARGE = 9 * 2**20
SPEC = {"x": TensorSpec((LARGE,))}
LARGE_WRITES = {
    "add_batch": (lambda: ReplayBuffer(SPEC, 1, 1), ReplayBuffer.add_batch),
    "shared": (lambda: RingBuffer(SPEC, 1, 1, allow_multiprocess=True), RingBuffer.enqueue),
    "DataBuffer": (lambda: DataBuffer(SPEC, 1), DataBuffer.add_batch),
    "put_batch": (lambda: Queue(SPEC, 1), Queue.put_batch),
}


def grow(batch, new):
    with contextlib.suppress(RuntimeError):  # torch does not resize what NumPy has a view of
        batch["x"].resize_(3, LARGE).resize_(1, LARGE).copy_(new)
    batch["x"].resize_(1, LARGE)  # a refused resize leaves the new shape behind


CHANGES = {
    "data": lambda batch, new: setattr(batch["x"], "data", new),
    "set_": lambda batch, new: batch["x"].set_(new),
    "resize_": grow,
    "dropped": lambda batch, new: batch.update(x=new),
}


@each("case", LARGE_WRITES)
@each("change", CHANGES)
def test_an_input_that_changes_while_its_writer_waits_gives_the_old_or_new_values(case, change):
    def run():
        make, write = case
        buffer = make()
        batch = {"x": torch.full((1, LARGE), 1.0)}
        writer = threading.Thread(target=write, args=(buffer, batch))
        new = torch.full((1, LARGE), 2.0)
        with buffer.frozen():
            writer.start()
            time.sleep(0.05)
            change(batch, new)
        writer.join()
        stored = buffer.get_field("x", 0, 0).numpy()
        assert (stored.min(), stored.max()) in [(1, 1), (2, 2)]

    isolated(run)
