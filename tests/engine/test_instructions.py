"""Plans give the same batches in C, in torch, and through a built-in transform's own `bind`."""

import dataclasses

import numpy as np
import pytest
import torch

from alfbuf import ReplayBuffer, TensorSpec, nest
from alfbuf.replay import EpisodeReturn, FrameStack, NStep
from tests.conftest import use_engine
from tests.replay.helpers import STEP

OBSERVATION = {
    "image": TensorSpec((3, 101), torch.uint8),
    "joints": TensorSpec((2,), torch.bfloat16),
    "nothing": TensorSpec((0,)),
}
WINDOWS = [
    {},
    {"batch_length": 4},
    {"batch_length": 2, "boundary": "within"},
    {"batch_length": 5, "boundary": "pad", "burn_in": 2},
]
LAYOUTS = ["next_step", "same_step", "transitions"]


def with_own_bind(transform):
    """Returns the transform as an instance of a user's subclass, which may override anything."""

    class Own(type(transform)):
        def bind(self, read, rows, rng):
            return super().bind(read, rows, rng)

    return Own(**dataclasses.asdict(transform))


STACKS = [FrameStack("observation.image", 4), FrameStack("observation.joints", 2)]
REAL = TensorSpec(())
# The transforms, the reward's spec, and whether C does all the work.
CASES = [
    ([NStep(1, 0.9)], REAL, True),
    ([NStep(64, 1.0)], REAL, True),
    ([FrameStack("observation", 1), NStep(2, 0.0)], REAL, True),
    ([*STACKS, FrameStack("action", 3), NStep(3, 0.5)], REAL, True),
    ([NStep(2, 0.9)], TensorSpec((), torch.float64), True),
    ([NStep(2, 0.9)], TensorSpec((2,)), True),
    ([EpisodeReturn(0.9), NStep(2, 0.9)], REAL, True),
    ([NStep(2, 0.9)], TensorSpec((), torch.float16), False),
    ([FrameStack("reward", 2), NStep(2, 0.9)], REAL, False),
    ([EpisodeReturn(0.9), FrameStack("discounted_return", 2), NStep(2, 0.9)], REAL, False),
    ([FrameStack("observation", 2), FrameStack("observation", 3), NStep(2, 0.9)], REAL, False),
]


def batches(layout, transforms, reward):
    """Fills a buffer until it wraps, and changes gamma on the way. Returns some batches, and it."""
    spec = STEP | {"observation": OBSERVATION, "action": TensorSpec((2,)), "reward": reward}
    if layout == "transitions":
        spec["next_observation"] = OBSERVATION
    transforms = [dataclasses.replace(transform) for transform in transforms]
    buffer = ReplayBuffer(spec, 3, 23, episodes=layout, transforms=transforms, seed=0)
    rng = np.random.default_rng(0)
    ended = np.zeros(3, bool)
    found = []

    def random(spec):
        return nest.map_structure(lambda leaf: rng.integers(1, 99, (3, *leaf.shape)), spec)

    for time in range(90):
        step = random(spec) | {flag: rng.random(3) < 0.1 for flag in ("terminated", "truncated")}
        step["reward"] = step["reward"].astype(float)
        if layout == "next_step":
            step["reward"][ended] = np.nan
            ended = ~ended & (step["terminated"] | step["truncated"])
        buffer.add_batch(
            step, final_observation=random(OBSERVATION) if layout == "same_step" else None
        )
        if time in (40, 89):
            found += [next(buffer.batches(69, shuffle=False, **window))[0] for window in WINDOWS]
            buffer.transforms[-1].gamma = 0.25
    return found, buffer


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("transforms", "reward", "is_native"), CASES)
def test_all_three_ways_agree(layout, transforms, reward, is_native):
    with use_engine("plain"):
        expected, _ = batches(layout, transforms, reward)
    with use_engine("c"):
        found, buffer = batches(layout, transforms, reward)
        through_bind, _ = batches(layout, [with_own_bind(each) for each in transforms], reward)
    prepared = buffer.internals.sampler.batch_maker(None, "cross", 0, None).prepared
    assert (len(prepared.filled) == len(prepared.plan.outputs)) == is_native
    torch.testing.assert_close(found, expected, rtol=2e-7, atol=0, equal_nan=True)
    torch.testing.assert_close(through_bind, expected, rtol=0, atol=0, equal_nan=True)
