"""What a load or a move does to a pass, or a block, that is under way."""

import numpy as np
import pytest

from alfbuf import DataBuffer, RaggedSpec, ReplayBuffer, TensorSpec
from alfbuf.errors import NotEnoughDataError, ShapeError, StateError
from tests.buffers.processes.children import in_child
from tests.faults import STEP, steps
from tests.fuzz.runner import memory


def counting_from(first):
    buffer = DataBuffer(TensorSpec(()), 16)
    buffer.add_batch(np.arange(first, first + 8.0))
    return buffer


def test_a_load_ends_a_pass(engine_name):
    buffer = counting_from(0)
    batches = buffer.batches(2, shuffle=False)
    assert next(batches).tolist() == [0, 1]
    buffer.load_state_dict(counting_from(500).state_dict())
    with pytest.raises(StateError, match="call batches again"):
        next(batches)
    assert next(buffer.batches(2, shuffle=False)).tolist() == [500, 501]


def test_a_frozen_buffer_keeps_its_lock():
    buffer = counting_from(0)
    with buffer.frozen():
        buffer.to("cpu")
        with pytest.raises(StateError, match="inside frozen"):
            buffer.share_memory()
    assert not buffer.is_shared and buffer.share_memory().is_shared


def test_a_shortage_speaks_of_drops():
    buffer = ReplayBuffer(STEP, 1, episodes="next_step")
    buffer.drop_episodes(0, buffer.add_episode(steps([0.0, 1.0, 2.0])))
    with pytest.raises(NotEnoughDataError, match="dropped"):
        buffer.get_batch(1)


@pytest.mark.parametrize("length", [2**28 + 1, 2**40])
def test_a_huge_ragged_value_is_refused_before_it_is_copied(length):
    def growth_of_peak_memory():
        buffer = DataBuffer({"points": RaggedSpec((), "float32")}, 4)
        before = memory("VmHWM")
        with pytest.raises(ShapeError, match=r"points.*1 GiB"):
            buffer.add_batch({"points": [np.broadcast_to(np.float32(0), length)]})
        return memory("VmHWM") - before

    assert in_child(growth_of_peak_memory) < 2**28
