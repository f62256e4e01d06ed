"""A user's transform of the observation gives the same transitions in every layout."""

import pytest
import torch

from alfbuf import ReplayBuffer, TensorSpec
from alfbuf.replay import FrameStack, NStep, Transform
from tests.faults import REAL, STEP, each, steps

pytestmark = pytest.mark.usefixtures("engine_name")

SEEN = [1.0, 3.0, 7.0, 15.0, 31.0]  # four steps, and the observation after them


class Doubled(Transform):
    def __init__(self, *paths):
        self.paths = paths

    def bind(self, read, rows, rng):
        return lambda path, offsets: (
            read(path, offsets) * 2 if path in self.paths else read(path, offsets)
        )


class Widened(Transform):
    def output_spec(self, spec, episodes):
        return spec | {"observation": {"x": TensorSpec((2,))}}

    def bind(self, read, rows, rng):
        def read_widened(path, offsets):
            values = read(path, offsets)
            return torch.stack([values, -values], -1) if path == "observation.x" else values

        return read_widened


class Change(Transform):
    def reach(self, episodes):
        return 1, 0

    def bind(self, read, rows, rng):
        def read_change(path, offsets):
            if path != "observation.x":
                return read(path, offsets)
            offsets = rows.clip(offsets)
            return read(path, offsets) - read(path, offsets - 1)

        return read_change


# The transforms, and what they make of each of SEEN.
CASES = {
    "values": ([Doubled("observation.x")], [2, 6, 14, 30, 62]),
    "one that knows both fields": (
        [Doubled("observation.x", "next_observation.x")],
        [2, 6, 14, 30, 62],
    ),
    "the spec": ([Widened()], [[value, -value] for value in SEEN]),
    "earlier rows": ([Change()], [0, 2, 4, 8, 16]),
    "before a stack": (
        [Doubled("observation.x"), FrameStack("observation.x", 2)],
        [[2, 2], [2, 6], [6, 14], [14, 30], [30, 62]],
    ),
    "after a stack": (
        [FrameStack("observation.x", 2), Doubled("observation.x")],
        [[2, 2], [2, 6], [6, 14], [14, 30], [30, 62]],
    ),
}
# With n of None there is no NStep, and the next observation is the row's own.
READINGS = [("same_step", 1), ("next_step", 2), *[("transitions", n) for n in (None, 1, 2)]]


@each("case", CASES)
@pytest.mark.parametrize(("layout", "n"), READINGS)
def test_the_next_observation_is_transformed_as_the_observation_is(case, layout, n):
    transforms, expected = case
    spec = STEP | {"observation": {"x": REAL}}
    episode = steps(SEEN[:-1], terminated=True) | {"observation": {"x": SEEN[:-1]}}
    final = {"x": SEEN[-1]}
    if layout == "transitions":
        spec = spec | {"next_observation": {"x": REAL}}
        final = None
        episode["next_observation"] = {"x": SEEN[1:]}
    transforms = [*transforms, NStep(n, 0.5)] if n else transforms
    buffer = ReplayBuffer(spec, 1, episodes=layout, transforms=transforms, seed=0)
    buffer.add_episode(episode, final_observation=final)

    batch, info = buffer.get_batch(64)
    positions = info.positions.tolist()
    assert set(positions) == {0, 1, 2, 3}
    assert batch["observation"]["x"].tolist() == [expected[at] for at in positions]
    following = [expected[min(at + (n or 1), 4)] for at in positions]
    assert batch["next_observation"]["x"].tolist() == following
    assert buffer.output_spec["next_observation"] == buffer.output_spec["observation"]
