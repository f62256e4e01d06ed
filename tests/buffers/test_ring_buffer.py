import numpy as np
import pytest
import torch

from alfbuf import RingBuffer, TensorSpec
from alfbuf.errors import BlockingError, InvalidValueError, OutOfRangeError, StructureError

pytestmark = pytest.mark.usefixtures("engine_name")

NUMBER = TensorSpec((), torch.int64)


def sizes(buffer):
    return (buffer.get_current_position() - buffer.get_earliest_position()).tolist()


def test_an_oversized_write_keeps_its_last_steps():
    buffer = RingBuffer(NUMBER, 1, 5)
    buffer.extend([[*range(8)]])
    assert buffer.get_earliest_position().tolist() == [3]
    assert buffer.dequeue(n=5).tolist() == [[3, 4, 5, 6, 7]]


def test_a_wait_that_could_never_end_is_refused():
    buffer = RingBuffer(NUMBER, 1, 5, allow_multiprocess=True)
    with pytest.raises(InvalidValueError, match=r"8 steps.*room for 5"):
        buffer.extend([[*range(8)]], blocking=True)
    with pytest.raises(InvalidValueError, match=r"6 steps.*room for 5"):
        buffer.dequeue(n=6, blocking=True)
    assert len(buffer) == 0


def test_only_a_shared_buffer_blocks():
    buffer = RingBuffer(NUMBER, 1)
    with pytest.raises(BlockingError, match="allow_multiprocess"):
        buffer.enqueue([1], blocking=True)
    with pytest.raises(AssertionError, match="allow_multiprocess"):
        buffer.dequeue(blocking=True)


def test_removing_from_a_subset_of_envs():
    buffer = RingBuffer(NUMBER, 3)
    for env, size in enumerate([4, 1, 3]):
        buffer.extend([[*range(size)]], [env])
    buffer.remove_up_to(2, [2, 1])
    assert sizes(buffer) == [4, 0, 1]
    with pytest.raises(AssertionError, match="env 1 has 0"):
        buffer.dequeue()
    assert sizes(buffer) == [4, 0, 1]


def test_a_handle_from_before_clear_never_reaches_a_new_step():
    buffer = RingBuffer(NUMBER, 1, 2)
    buffer.extend([[10, 11]])
    buffer.clear()
    buffer.extend([[12, 13]])
    buffer.set_field(None, 0, [0, 1], [-1, -1])
    with pytest.raises(OutOfRangeError, match="position 1 of env 0"):
        buffer.get_field(None, 0, 1)
    assert buffer.get_field(None, 0, [2, 3]).tolist() == [12, 13]


def test_ids_broadcast_against_positions():
    buffer = RingBuffer({"state": {"h": TensorSpec((2,))}, "id": NUMBER}, 2, 4)
    buffer.extend({"state": {"h": np.zeros((2, 3, 2))}, "id": [[0, 1, 2], [10, 11, 12]]})
    assert buffer.get_field("id", [[1], [0]], [2, 0]).tolist() == [[12, 10], [2, 0]]
    buffer.set_field("state", [[1], [0]], [2, 0], {"h": torch.arange(1, 9).view(2, 2, 2)})
    assert buffer.dequeue(n=3)["state"]["h"].tolist() == [
        [[7, 8], [0, 0], [5, 6]],
        [[3, 4], [0, 0], [1, 2]],
    ]


def test_no_envs_and_empty_leaves_are_fine():
    buffer = RingBuffer({"nothing": TensorSpec((0, 3)), "id": NUMBER}, 2)
    buffer.enqueue({"nothing": np.zeros((0, 0, 3)), "id": []}, [])
    buffer.enqueue({"nothing": np.zeros((1, 0, 3)), "id": [5]}, 1)
    assert sizes(buffer) == [0, 1]
    assert buffer.dequeue([1])["nothing"].shape == (1, 1, 0, 3)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((NUMBER, 0), InvalidValueError, "num_environments"),
        ((NUMBER, 1, 0), InvalidValueError, "max_length"),
        ((NUMBER, 1, 1e3), InvalidValueError, "max_length"),
        ((NUMBER, 1, 2**31), InvalidValueError, "max_length"),
        (({}, 1), StructureError, "no fields"),
        (({"reward": 0.0}, 1), StructureError, "reward.*TensorSpec"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        RingBuffer(*arguments)
