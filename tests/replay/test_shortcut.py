"""The shortcut for frame stacks and `NStep` gives what the transforms themselves give."""

import numpy as np
import pytest
import torch

from alfbuf import ReplayBuffer, TensorSpec, nest
from alfbuf.replay import EpisodeReturn, FrameStack, NStep
from alfbuf.replay.shortcut import Shortcut
from tests.replay.helpers import STEP

SEEN = {
    "image": TensorSpec((3, 101), torch.uint8),
    "joints": TensorSpec((2,), torch.bfloat16),
    "nothing": TensorSpec((0,)),
}
WINDOWS = [
    {},
    {"groups": 3},
    {"batch_length": 4},
    {"batch_length": 2, "boundary": "within"},
    {"batch_length": 5, "boundary": "pad", "burn_in": 2, "groups": 3},
]
LAYOUTS = ["next_step", "same_step", "transitions"]


class OwnNStep(NStep):
    """A user's subclass, which may override anything."""


def usual(layout):
    if layout == "transitions":
        return [[NStep(1, 0.9)], [NStep(3, 0.5)], [NStep(64, 1.0)]]
    stacks = [FrameStack("observation.image", 4), FrameStack("observation.joints", 2)]
    return [
        [NStep(1, 0.9)],
        [NStep(64, 1.0)],
        [FrameStack("observation", 1), NStep(2, 0.0)],
        [*stacks, FrameStack("action", 3), NStep(3, 0.5)],
    ]


def batches(layout, transforms, reward=STEP["reward"]):
    """From a buffer that has wrapped, with gamma changed on the way."""
    spec = STEP | {"observation": SEEN, "action": TensorSpec((2,)), "reward": reward}
    spec |= {"next_observation": SEEN} if layout == "transitions" else {}
    buffer = ReplayBuffer(spec, 3, 23, episodes=layout, transforms=transforms, seed=0)
    rng, ended, found = np.random.default_rng(0), np.zeros(3, bool), []

    def random(spec):
        return nest.map_structure(lambda leaf: rng.integers(1, 99, (3, *leaf.shape)), spec)

    for time in range(90):
        step = random(spec) | {flag: rng.random(3) < 0.1 for flag in ("terminated", "truncated")}
        step["reward"] = step["reward"].astype(float)
        if layout == "next_step":
            step["reward"][ended] = np.nan
            ended = ~ended & (step["terminated"] | step["truncated"])
        buffer.add_batch(step, final_observation=random(SEEN) if layout == "same_step" else None)
        if time in (40, 89):
            found += [buffer.get_batch(64, **window)[0] for window in WINDOWS]
            buffer.transforms[-1].gamma = 0.25
    return found


@pytest.fixture
def shortcut_reads(monkeypatch):
    read, calls = Shortcut.read, []
    monkeypatch.setattr(Shortcut, "read", lambda *args: calls.append(1) or read(*args))
    return calls


@pytest.mark.parametrize(
    ("layout", "index"),
    [(layout, index) for layout in LAYOUTS for index in range(len(usual(layout)))],
)
def test_it_gives_the_batches_of_the_long_way(twin, layout, index, shortcut_reads, monkeypatch):
    found = batches(layout, usual(layout)[index])
    monkeypatch.setattr(Shortcut, "find", lambda ring, plan: None)
    expected = batches(layout, usual(layout)[index])
    assert len(shortcut_reads) == len(found)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("layout", "transforms", "reward"),
    [
        ("next_step", [NStep(65, 0.9)], TensorSpec(())),
        ("next_step", [OwnNStep(2, 0.9)], TensorSpec(())),
        ("next_step", [NStep(2, 0.9)], TensorSpec((), torch.float64)),
        ("next_step", [NStep(2, 0.9)], TensorSpec((2,))),
        ("next_step", [FrameStack("reward", 2), NStep(2, 0.9)], TensorSpec(())),
        ("next_step", [EpisodeReturn(0.9), NStep(2, 0.9)], TensorSpec(())),
        (
            "next_step",
            [FrameStack("action", 2), FrameStack("action", 3), NStep(2, 0.9)],
            TensorSpec(()),
        ),
        ("transitions", [FrameStack("observation", 2), NStep(2, 0.9)], TensorSpec(())),
    ],
)
def test_anything_unusual_goes_the_long_way(layout, transforms, reward, shortcut_reads):
    assert batches(layout, transforms, reward)
    assert not shortcut_reads
