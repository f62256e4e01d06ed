"""The two engines against hand-worked values, and against each other."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from alfbuf import ReplayBuffer, RingBuffer, TensorSpec, nest
from alfbuf.engine import randomness
from alfbuf.replay import FrameStack, NStep, Prioritized, Recent, Uniform
from tests.conftest import use_twin


def test_the_generator_is_splitmix64():
    # The first outputs of the reference implementation, from the state 1234567.
    found = randomness.subkey(np.uint64(1234567), np.arange(3)).tolist()
    assert found == [6457827717110365317, 3203168211198807973, 9817491932198370423]


@pytest.mark.parametrize("alpha", [0, 0.01, 0.6, 1, 2.5, 40])
@pytest.mark.parametrize("scale", [1e-5, 1, 1e5])
def test_weights_are_powers(twin, alpha, scale):
    priorities = scale * np.geomspace(0.7, 1.5, 37)
    buffer = ReplayBuffer(TensorSpec(()), 1, 37, selector=Prioritized(alpha, eps=0), seed=0)
    buffer.extend(np.zeros((1, 37)))
    buffer.update_priority(0, np.arange(37), priorities)
    kind = buffer.core_sampler.kind(None, "cross", 0, None)
    wanted = sum(priority**alpha for priority in priorities.tolist())
    assert buffer.core_sampler.masses(kind)[0] == pytest.approx(wanted, rel=1e-12)


@pytest.mark.parametrize("max_length", [1, 2, 8, 9, 64, 70, 600])
def test_a_row_of_no_weight_is_never_drawn_and_each_other_gets_its_share(twin, max_length):
    rng = np.random.default_rng(max_length)
    priorities = rng.choice([0, 0, 0, 1e-300, 1, 3], (3, max_length))
    priorities[1], priorities[2, -1] = 0, 2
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
def test_rows_of_every_width_come_back_and_touch_no_other(twin, width, envs):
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


def run(name, layout, selector, seed):
    flag = TensorSpec((), torch.bool)
    spec = {"observation": TensorSpec((3,)), "reward": TensorSpec(())}
    spec |= {"terminated": flag, "truncated": flag}
    if layout == "transitions":
        spec["next_observation"] = spec["observation"]
    rng, seen = np.random.default_rng(seed), []
    with use_twin(name):
        transforms = [FrameStack("observation", 2), NStep(3, 0.9)]
        parts = {"episodes": layout, "selector": selector, "transforms": transforms}
        buffer = ReplayBuffer(spec, 3, 20, seed=seed, allow_multiprocess=True, **parts)
        for window in itertools.islice(itertools.cycle([None] * 5 + [3]), 60):
            ids = rng.permutation(3)[: rng.integers(1, 4)]
            step = {key: rng.random((len(ids), *leaf.shape)) for key, leaf in spec.items()}
            step |= {key: step[key] < 0.1 for key in ("terminated", "truncated")}
            final = rng.random((len(ids), 3)) if layout == "same_step" else None
            buffer.add_batch(step, ids, final_observation=final)
            if buffer.can_sample(7, window, boundary="within"):
                batch, info = buffer.get_batch(7, window, boundary="within")
                seen += [*nest.flatten(batch), info.positions, info.probabilities, info.mask]
                if selector != Uniform():
                    buffer.update_priority(info.env_ids, info.positions, rng.random(7) * 5)
        return seen + list(buffer.state_dict().values())


@settings(max_examples=4)
@given(seed=st.integers(0, 2**32))
@pytest.mark.parametrize("layout", ["next_step", "same_step", "transitions"])
@pytest.mark.parametrize(
    "selector", [Uniform(), Prioritized(), Recent(5, 0.5, Recent(9, 0.3, Prioritized()))]
)
def test_the_twins_draw_and_store_the_same(layout, selector, seed):
    in_c, in_plain = (run(name, layout, selector, seed) for name in ("c", "plain"))
    assert len(in_c) == len(in_plain) > 100
    torch.testing.assert_close(in_c, in_plain, rtol=2e-7, atol=0)


@pytest.mark.parametrize("width", [2048, 7056, 2111])
def test_large_rows_in_a_ring_that_no_cache_holds(twin, width):
    rows = np.random.default_rng(0).integers(256, size=(2, 5, width), dtype=np.uint8)
    ring = RingBuffer(TensorSpec((width,), "uint8"), 2, 2**15)
    ring.extend(rows)
    assert np.array_equal(ring.dequeue(n=5), rows)
