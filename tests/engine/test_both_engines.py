"""Both engines give values that are worked out here. test_instructions.py compares the two."""

import numpy as np
import pytest
import torch

from alfbuf import ReplayBuffer, RingBuffer, TensorSpec
from alfbuf.engine import randomness
from alfbuf.replay import Prioritized
from alfbuf.store.generator import KEY


def splitmix64(state, number):
    word = (state + (number + 1) * 0x9E3779B97F4A7C15) % 2**64
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


def test_the_generator_is_splitmix64():
    # The first outputs of the reference implementation, from the state 1234567.
    outputs = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    buffer = ReplayBuffer(TensorSpec(()), 1, 1)
    buffer.internals.store.state["generator"][KEY] = 1234567, 0
    keys = [randomness.next_key(buffer.internals.engine) % 2**64 for _ in outputs]
    assert keys == [splitmix64(output, -1) for output in outputs]


@pytest.mark.parametrize("alpha", [0, 0.01, 0.6, 1, 2.5, 40])
@pytest.mark.parametrize("scale", [1e-5, 1, 1e5])
def test_weights_are_powers(engine_name, alpha, scale):
    priorities = scale * np.geomspace(0.7, 1.5, 37)
    buffer = ReplayBuffer(TensorSpec(()), 1, 37, selector=Prioritized(alpha, eps=0), seed=0)
    buffer.extend(np.zeros((1, 37)))
    buffer.update_priority(0, np.arange(37), priorities)
    maker = buffer.internals.sampler.batch_maker(None, "cross", 0, None)
    wanted = sum(priority**alpha for priority in priorities.tolist())
    assert buffer.internals.sampler.masses(maker)[0] == pytest.approx(wanted, rel=1e-12)


@pytest.mark.parametrize("max_length", [1, 2, 8, 9, 64, 70, 600])
def test_a_row_of_no_weight_is_never_drawn_and_each_other_gets_its_share(engine_name, max_length):
    rng = np.random.default_rng(max_length)
    priorities = rng.choice([0, 0, 0, 1e-300, 1, 3], (3, max_length))
    priorities[1] = 0
    priorities[2, -1] = 2
    buffer = ReplayBuffer(TensorSpec(()), 3, max_length, selector=Prioritized(1, eps=0), seed=0)
    buffer.extend(np.zeros((3, max_length + 5)))
    buffer.update_priority(np.arange(3)[:, None], 5 + np.arange(max_length), priorities)
    _, info = buffer.get_batch(100_000)
    counts = np.zeros(priorities.shape)
    np.add.at(counts, (info.env_ids.numpy(), info.positions.numpy() - 5), 1)
    wanted = 100_000 * priorities / priorities.sum()
    assert (abs(counts - wanted) <= 5 * np.sqrt(wanted)).all()


@pytest.mark.parametrize("envs", [3, 300])
@pytest.mark.parametrize(
    "width", [0, 1, 2, 3, 4, 8, 9, 17, 33, 64, 65, 129, 256, 257, 7056, 40_001]
)
def test_rows_of_every_width_come_back_and_touch_no_other(engine_name, width, envs):
    rows = np.random.default_rng(0).integers(256, size=(envs, 4, width), dtype=np.uint8)
    ring = RingBuffer(TensorSpec((width,), torch.uint8), envs, 4)
    for step in range(4):
        for ids in (np.arange(1, envs, 2), np.arange(0, envs, 2)):
            ring.enqueue(rows[ids, step], ids)
    assert np.array_equal(
        ring.get_field("", np.arange(envs)[::-1, None], [3, 0]), rows[::-1, [3, 0]]
    )
    assert np.array_equal(ring.dequeue(n=4), rows)


def test_a_step_of_many_envs_lies_side_by_side():
    ring = RingBuffer({"reward": TensorSpec(())}, 4096, 8)
    tensor = ring.get_buffer("data|reward")
    assert tensor.shape == (4096, 8) and tensor[:, 3].is_contiguous()


@pytest.mark.parametrize("width", [2048, 7056, 2111])
def test_large_rows_in_a_ring_that_no_cache_holds(engine_name, width):
    rows = np.random.default_rng(0).integers(256, size=(2, 5, width), dtype=np.uint8)
    ring = RingBuffer(TensorSpec((width,), "uint8"), 2, 2**15)
    ring.extend(rows)
    assert np.array_equal(ring.dequeue(n=5), rows)
