"""Inputs whose values do not lie side by side. The C engine takes them with no help from Python."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from alfbuf import Queue, ReplayBuffer, RingBuffer, TensorSpec
from alfbuf.engine.interface import DONE, REFUSED, TIME_AXIS
from alfbuf.engine.native.host import HostEngine
from alfbuf.errors import DTypeError
from alfbuf.replay import Prioritized
from tests.conftest import use_engine


@pytest.fixture(autouse=True, scope="module")
def native_engine():
    with use_engine("c"):
        yield


def stored(values, dtype):
    """Returns what a ring holds after one call into C with `values`, ``[envs, time, ...]``."""
    envs, steps, *shape = values.shape
    ring = RingBuffer(TensorSpec(shape, dtype), envs, steps)
    assert ring.internals.engine.append(values, None, TIME_AXIS, None, None, None) == DONE
    return ring.dequeue(n=steps)


@st.composite
def views(draw):
    shape = draw(st.lists(st.integers(1, 9), min_size=2, max_size=4))
    dtype = draw(st.sampled_from(["uint8", "int16", "float32", "float64", "complex128"]))
    array = np.random.default_rng(0).integers(200, size=shape).astype(dtype)
    for axis in range(array.ndim):
        start = draw(st.integers(0, array.shape[axis] - 1))
        step = draw(st.sampled_from([1, 1, 2, -1, 0]))
        array = np.moveaxis(array, axis, 0)
        array = array[start::step] if step else np.broadcast_to(array[start], array.shape)
        array = np.moveaxis(array, 0, axis)
    return array.transpose(draw(st.permutations(range(array.ndim))))


@settings(max_examples=150)
@given(views())
def test_an_array_is_stored_by_value_at_any_strides(view):
    assert stored(view, view.dtype.name).tolist() == view.tolist()


TENSOR_VIEWS = {
    "columns": lambda whole: whole[..., 1:7],
    "every other": lambda whole: whole[:, ::2, 1::3],
    "transposed": lambda whole: whole.permute(2, 0, 1),
    "expanded": lambda whole: whole[:1, :, 3:4].expand(5, -1, 2),
}


@pytest.mark.parametrize("view", TENSOR_VIEWS)
@pytest.mark.parametrize(
    ("given_dtype", "dtype", "width"),
    [
        (torch.uint8, torch.uint8, 9),
        (torch.bfloat16, torch.bfloat16, 9),
        (torch.float64, torch.float32, 9),
        (torch.float32, torch.float32, 2**17),  # which is copied without the GIL, in threads
    ],
)
def test_a_tensor_is_stored_by_value_at_any_strides(view, given_dtype, dtype, width):
    values = TENSOR_VIEWS[view](torch.randint(200, (3, 4, width)).to(given_dtype))
    if view == "transposed" and width > 9:
        values = values.transpose(0, 2)
    assert torch.equal(stored(values, dtype), values.to(dtype))


def test_ids_flags_final_observations_and_priorities_may_be_strided():
    spec = {"observation": TensorSpec((2,)), "terminated": TensorSpec((), "bool")}
    spec["truncated"] = spec["terminated"]
    buffer = ReplayBuffer(spec, 2, 4, episodes="same_step", selector=Prioritized(1, 1, eps=0))
    wide = np.arange(8.0).reshape(2, 4)
    flags = np.array([[False, True], [False, False]])
    step = {"observation": wide[:, :2], "terminated": flags[:, 0], "truncated": flags[:, 1]}
    ids = np.arange(2)[::-1]
    assert buffer.internals.engine.append(step, ids, 0, wide[:, 2:], wide[:, 1], None) == DONE
    assert buffer.get_field("observation", [0, 1, 1], [0, 0, 1]).tolist() == [
        [4, 5],
        [0, 1],
        [2, 3],
    ]
    _, info = buffer.get_batch(64)
    assert info.probabilities.tolist() == pytest.approx(np.array([5, 1])[info.env_ids] / 6)


@pytest.mark.parametrize(("size", "status"), [(4 * 10, DONE), (4 * 10 - 1, REFUSED), (0, REFUSED)])
def test_a_strided_tensor_must_end_inside_its_storage(size, status):
    whole = torch.arange(16.0)
    view = whole.view(2, 8)[:, :2]
    whole.untyped_storage().resize_(size)
    ring = RingBuffer(TensorSpec((2,)), 2, 4)
    assert ring.internals.engine.append(view, None, 0, None, None, None) == status
    if status == REFUSED:
        with pytest.raises(DTypeError, match="no values in memory"):
            ring.enqueue(view)


@pytest.mark.parametrize(
    ("make", "write"),
    [
        (lambda spec: ReplayBuffer(spec, 1, 4), ReplayBuffer.add_batch),
        (lambda spec: ReplayBuffer(spec, 1, 4), lambda buffer, ones: buffer.add(ones[0])),
        (lambda spec: RingBuffer(spec, 1, 4), RingBuffer.enqueue),
        (
            lambda spec: RingBuffer(spec, 1, 4, allow_multiprocess=True),
            lambda ring, ones: ring.enqueue(ones, blocking=True),
        ),
        (lambda spec: Queue(spec, 4), Queue.put_batch),
    ],
)
def test_an_input_that_needs_converting_crosses_into_c_once_more(make, write, monkeypatch):
    statuses = []
    append = HostEngine.append

    def counted(engine, *arguments):
        statuses.append(append(engine, *arguments))
        return statuses[-1]

    buffer = make(TensorSpec(()))
    monkeypatch.setattr(HostEngine, "append", counted)
    write(buffer, np.ones(1, np.int32))
    assert statuses == [REFUSED, DONE]
