"""At a stated limit a buffer works or refuses. It never raises an error that is not ours."""

import contextlib
import copy
import pickle

import numpy as np
import pytest
import torch

import alfbuf
from alfbuf import DataBuffer, ReplayBuffer, RingBuffer, TensorSpec, nest
from alfbuf.errors import AlfbufError, FieldError, InvalidValueError, ShapeError, StructureError
from alfbuf.replay import Episodes, FrameStack, NStep
from tests.faults import REAL, STEP, each, steps

pytestmark = pytest.mark.usefixtures("engine_name")

AXES = 32 if np.__version__.startswith("1.") else 64


def deep(depth, leaf):
    for _ in range(depth):
        leaf = {"a": leaf}
    return leaf


def saved_and_loaded(items, folder):
    items.save(folder / "file")
    return alfbuf.load(folder / "file")


USES = {
    "stored": lambda items, folder: items,
    "a file": saved_and_loaded,
    "deepcopy": lambda items, folder: copy.deepcopy(items),
    "pickle": lambda items, folder: pickle.loads(pickle.dumps(items)),
}


@each("use", USES)
@pytest.mark.parametrize("depth", [100, 400, 500])
def test_a_deep_record_works_or_is_refused(use, depth, tmp_path):
    with contextlib.suppress(*[AlfbufError] * (depth > 100)):
        items = DataBuffer(deep(depth, REAL), 2)
        items.add_batch(deep(depth, np.ones(1)))
        assert nest.flatten(use(items, tmp_path).get_all()) == [1]


def test_a_spec_or_an_input_that_is_too_deep_is_refused():
    with pytest.raises(StructureError, match="deep"):
        DataBuffer(deep(1000, REAL), 2)
    lists = 1.0
    for _ in range(5000):
        lists = [lists]
    for record in (deep(5000, 1.0), {"b": deep(5000, 1.0)}, lists, {"a": lists}):
        with pytest.raises(InvalidValueError):
            DataBuffer({"a": REAL}, 2).add_batch(record)


def test_the_axes_that_a_buffer_adds_count_too():
    ring = RingBuffer(TensorSpec((1,) * (AXES - 2)), 1, 2)
    ring.enqueue(np.ones((1,) * (AXES - 1)))
    assert ring.dequeue().ndim == AXES
    with pytest.raises(ShapeError, match="axes"):
        RingBuffer(TensorSpec((1,) * (AXES - 1)), 1, 2)


@pytest.mark.parametrize("own", range(AXES - 4, AXES - 1))
@pytest.mark.parametrize("stacks", [0, 1])
def test_a_batch_with_too_many_axes_is_refused(own, stacks):
    with contextlib.suppress(*[ShapeError] * (own + 3 + stacks > AXES)):
        spec = STEP | {"observation": TensorSpec((1,) * own)}
        transforms = [FrameStack("observation", 2)] * stacks
        buffer = ReplayBuffer(spec, 1, 4, episodes="next_step", transforms=transforms)
        buffer.add_episode(steps(np.ones((3,) + (1,) * own)))
        assert buffer.get_batch(1, 2, groups=1)[0]["observation"].ndim == own + 3 + stacks


@pytest.mark.parametrize("shape", [(2**40,), (0, 2**60)])
def test_sizes_that_overflow_only_in_a_buffer_are_refused(shape):
    with pytest.raises(AlfbufError, match="bytes"):
        RingBuffer(TensorSpec(shape, torch.uint8), 2**10, 2**30)


@pytest.mark.parametrize("path", [["observation"], [], b"observation", 1.5, {}], ids=repr)
def test_a_path_that_is_no_string_is_refused(path):
    buffer = ReplayBuffer(STEP, 1, episodes="next_step")
    buffer.add_episode(steps([1.0]))
    with pytest.raises(FieldError, match="string"):
        buffer.get_field(path, 0, 0)
    with pytest.raises(FieldError, match="string"):
        buffer.set_field(path, 0, 0, 1.0)
    with pytest.raises(InvalidValueError):
        ReplayBuffer(STEP, 1, episodes="next_step", transforms=[FrameStack(path, 2)])
    with pytest.raises(InvalidValueError):
        ReplayBuffer(STEP, 1, episodes=Episodes("next_step", reward=path), transforms=[NStep(1, 1)])


def test_an_index_is_a_path_and_zero_is_no_exception():
    ring = RingBuffer([REAL, REAL], 1, 2)
    ring.enqueue([[5.0], [6.0]])
    assert [ring.get_field(index, 0, 0) for index in (0, 1)] == [5, 6]
