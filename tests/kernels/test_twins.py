"""Each kernel against a hand-written loop, and the twins against each other, bit for bit."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from alfbuf import ReplayBuffer, TensorSpec, kernels, nest
from alfbuf.kernels.protocol import tree_levels
from alfbuf.replay import FrameStack, NStep, Prioritized, Recent, Uniform
from tests.conftest import use_twin


@given(
    intervals=st.lists(st.tuples(st.integers(0, 30), st.integers(-2, 7)), min_size=1, max_size=6)
)
@pytest.mark.parametrize("name", ["c", "plain"])
def test_locate_lists_every_position_once(name, intervals):
    low, sizes = np.array(intervals).T.copy()
    expected = [
        [env + 2, position, (env + 2) * 7 + position % 7]
        for env, (first, size) in enumerate(intervals)
        for position in range(first, first + size)
    ]
    out = np.zeros((3, len(expected)), np.int64)
    fractions = (np.arange(len(expected)) + 0.5) / max(len(expected), 1)
    with use_twin(name):
        assert kernels.locate(low, low + sizes, 2, 7, fractions, out) == len(expected)
    assert out.T.tolist() == expected


@given(max_length=st.sampled_from([1, 2, 8, 9, 64, 70]), data=st.data())
@pytest.mark.parametrize("name", ["c", "plain"])
def test_the_tree_gives_each_leaf_its_share_of_the_line(name, max_length, data):
    rows = st.integers(0, 3 * max_length - 1)
    updates = data.draw(st.lists(st.tuples(rows, st.integers(0, 4)), min_size=1, max_size=20))
    trees = np.zeros((3, tree_levels(max_length)[-1]))
    weights = dict(updates)
    expected = [row for row in sorted(weights) for _ in range(weights[row])]
    out, shares = np.zeros((3, len(expected)), np.int64), np.zeros(len(expected))
    fractions = (np.arange(len(expected)) + 0.5) / max(len(expected), 1)
    low = np.array([0, 5, 1000])
    with use_twin(name):
        indices, values = np.array(updates).T.copy()
        kernels.tree_set(trees, max_length, indices, values.astype(float))
        assert kernels.tree_find(trees, low, 0, max_length, fractions, out, shares) == len(expected)
    assert out[2].tolist() == expected
    assert shares.tolist() == [weights[row] / len(expected) for row in expected]
    for env, position, row in out.T.tolist():
        assert low[env] <= position < low[env] + max_length
        assert divmod(row, max_length) == (env, position % max_length)


def test_the_ends_of_the_line_never_find_an_empty_leaf(twin):
    trees = np.zeros((2, tree_levels(100)[-1]))
    kernels.tree_set(trees, 100, np.array([17, 18, 40]), np.array([1e-300, 0.1, 0.2]))
    out, shares = np.zeros((3, 2), np.int64), np.zeros(2)
    kernels.tree_find(trees, np.zeros(2, np.int64), 0, 100, np.array([0.0, 1.0]), out, shares)
    assert out[2].tolist() == [17, 40]


def run(name, layout, selector, seed):
    flag = TensorSpec((), torch.bool)
    spec = {"observation": TensorSpec((3,)), "reward": TensorSpec(())}
    spec |= {"terminated": flag, "truncated": flag}
    if layout == "transitions":
        spec["next_observation"] = spec["observation"]
    rng, seen = np.random.default_rng(seed), []
    with use_twin(name):
        transforms = [FrameStack("observation", 2), NStep(3, 0.9)]
        buffer = ReplayBuffer(
            spec, 3, 20, episodes=layout, selector=selector, transforms=transforms, seed=seed
        )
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
@pytest.mark.parametrize("selector", [Uniform(), Prioritized(), Recent(5, 0.5, Prioritized())])
def test_the_twins_draw_and_store_the_same_bits(layout, selector, seed):
    in_c, in_plain = (run(name, layout, selector, seed) for name in ("c", "plain"))
    assert len(in_c) == len(in_plain) > 100
    assert all(map(torch.equal, in_c, in_plain))


@pytest.mark.parametrize("width", [0, 1, 4, 8, 67, 256, 257, 320, 7056, 40_001])
def test_gather_copies_rows_of_every_width(twin, width):
    column = np.random.default_rng(0).integers(256, size=(50, width), dtype=np.uint8)
    rows = np.array([49, 0, 7, 7, *range(20, 45)])
    output = np.zeros((len(rows), width), np.uint8)
    kernels.gather(rows, (column,), (output,))
    assert [bytes(row) for row in output] == [bytes(column[row]) for row in rows]


@pytest.mark.parametrize("width", [1, 67, 257, 320, 7056])
@pytest.mark.parametrize("offset", [0, 1, 63])
def test_gather_fills_two_outputs_at_any_address_and_nothing_beside_them(twin, width, offset):
    column = np.random.default_rng(0).integers(1, 256, size=(9, width), dtype=np.uint8)
    rows = np.array([[8, 0, 3], [3, 3, 1]])
    blocks = np.zeros((2, 3 * width + 128), np.uint8)
    outputs = tuple(block[offset : offset + 3 * width].reshape(3, width) for block in blocks)
    kernels.gather(rows, (column,), outputs)
    for block, way in zip(blocks, rows, strict=True):
        copied = b"".join(bytes(column[row]) for row in way)
        assert bytes(block) == bytes(offset) + copied + bytes(128 - offset)
