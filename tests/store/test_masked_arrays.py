"""The value under a mask means nothing, so it must never be stored or used."""

import numpy as np
import pytest
import torch

from alfbuf import DataBuffer, ReplayBuffer, TensorSpec
from alfbuf.errors import InvalidValueError
from alfbuf.replay import Hindsight, Prioritized
from tests.faults import REAL, STEP, WRITES, contents, each, isolated, steps

pytestmark = pytest.mark.usefixtures("engine_name")


def masked(values, dtype=None):
    """`values` with the last one masked."""
    array = np.ma.array(values, dtype)
    array[(-1,) * array.ndim] = np.ma.masked
    return array


REALS = {
    "float32": lambda: masked([2, 3], np.float32),
    "float64": lambda: masked([2, 3], np.float64),
    "an item in a list": lambda: list(masked([2, 3], np.float32)),
    "a scalar in a tuple": lambda: (2.0, np.ma.array(3.0, mask=True)),
}


@each("entry", WRITES)
@each("values", REALS)
def test_masked_values_are_refused(entry, values):
    buffer, write, _ = entry()
    before = contents(buffer)
    with pytest.raises(InvalidValueError, match="mask"):
        write(values())
    assert contents(buffer) == before


@each("entry", WRITES)
def test_an_array_with_nothing_masked_is_stored(entry):
    _, write, read = entry()
    write(np.ma.array([2, 3], np.float32, mask=False))
    assert read().tolist() == [2, 3]


@pytest.mark.filterwarnings("ignore:.*MaskedTensor")
@each("entry", WRITES)
def test_torchs_masked_tensor_is_refused(entry):
    def run():
        buffer, write, _ = entry()
        before = contents(buffer)
        with pytest.raises(InvalidValueError):
            write(torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False])))
        assert contents(buffer) == before

    isolated(run)


@pytest.mark.parametrize("plain", [[1.0, 2.0], np.ones(2), torch.ones(2)], ids=type)
def test_a_masked_row_is_found_deep_inside_lists(plain):
    items = DataBuffer(TensorSpec((2, 2)), 4)
    with pytest.raises(InvalidValueError, match="mask"):
        items.add_batch([[plain, plain], [plain, masked([1.0, 2.0])]])
    assert len(items) == 0


def test_a_masked_row_is_found_in_gymnasiums_array_of_final_observations():
    buffer = ReplayBuffer(STEP | {"observation": TensorSpec((2,))}, 2, episodes="same_step")
    finals = np.array([None, None])
    finals[1] = masked([1.0, 2.0])
    with pytest.raises(InvalidValueError, match="mask"):
        buffer.add_batch(steps(np.ones((2, 2)), terminated=True), final_observation=finals)
    assert len(buffer) == 0


TWO = [5.0, 6.0]
INDEXED = {
    "add_batch": lambda buffer, ids: buffer.add_batch(TWO, ids),
    "enqueue": lambda buffer, ids: buffer.enqueue(TWO, ids),
    "dequeue": lambda buffer, ids: buffer.dequeue(ids),
    "clear": lambda buffer, ids: buffer.clear(ids),
    "has_data": lambda buffer, ids: buffer.has_data(ids),
    "end_episodes": lambda buffer, ids: buffer.end_episodes(ids),
    "get_field ids": lambda buffer, ids: buffer.get_field("", ids, 0),
    "get_field positions": lambda buffer, ids: buffer.get_field("", 0, ids),
    "set_field ids": lambda buffer, ids: buffer.set_field("", ids, 0, TWO),
    "set_field positions": lambda buffer, ids: buffer.set_field("", 0, ids, TWO),
    "update_priority ids": lambda buffer, ids: buffer.update_priority(ids, [0, 0], TWO),
    "update_priority positions": lambda buffer, ids: buffer.update_priority([0, 0], ids, TWO),
}


@each("call", INDEXED)
def test_masked_ids_and_positions_are_refused(call):
    buffer = ReplayBuffer(REAL, 2, 4, selector=Prioritized())
    buffer.extend([[1.0, 2.0], [3.0, 4.0]])
    before = contents(buffer)
    for ids in (masked([0, 1]), [0, np.ma.array(1, mask=True)]):
        with pytest.raises(InvalidValueError, match="mask"):
            call(buffer, ids)
    assert contents(buffer) == before


def test_masked_indices_and_single_numbers_are_refused():
    items = DataBuffer(REAL, 4)
    buffer = ReplayBuffer(REAL, 2, 4)
    items.add_batch(TWO)
    with pytest.raises(InvalidValueError, match="mask"):
        items.get_batch_by_indices(masked([0, 1]))
    with pytest.raises(InvalidValueError, match="mask"):
        buffer.add(np.ma.masked)
    with pytest.raises(InvalidValueError, match="mask"):
        buffer.add(1.0, np.ma.array(1, mask=True))
    assert len(buffer) == 0


def test_masked_rewards_from_a_reward_fn_are_refused():
    goals = {"achieved_goal": REAL, "desired_goal": REAL}
    hindsight = Hindsight(lambda achieved, desired: masked(achieved.numpy().copy()), fraction=1)
    spec = STEP | {"observation": goals}
    buffer = ReplayBuffer(spec, 1, episodes="next_step", transforms=[hindsight])
    buffer.add_episode(steps(TWO) | {"observation": {"achieved_goal": TWO, "desired_goal": TWO}})
    with pytest.raises(InvalidValueError, match="mask"):
        buffer.get_batch(4)
