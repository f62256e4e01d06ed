"""Frames that lie in host memory reach a device once a batch."""

import numpy as np
import pytest
import torch

from alfbuf import ReplayBuffer, TensorSpec
from alfbuf.data import prefetch
from alfbuf.engine import transfers
from alfbuf.replay import Chunk, FrameStack, NStep, sampler
from tests.replay.helpers import STEP


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


def filled(transforms, **options):
    spec = STEP | {"observation": TensorSpec((64, 32), torch.uint16)}
    buffer = ReplayBuffer(
        spec, 2, 9, episodes="next_step", transforms=transforms, seed=0, **options
    )
    rng = np.random.default_rng(0)
    steps = {"observation": rng.integers(2**16, size=(2, 14, 64, 32)), "reward": np.ones((2, 14))}
    buffer.extend(steps | {flag: rng.random((2, 14)) < 0.1 for flag in ("terminated", "truncated")})
    return buffer


@pytest.mark.parametrize("window", [{}, {"batch_length": 4, "boundary": "pad", "groups": 2}])
@pytest.mark.parametrize(
    "transforms",
    [[FrameStack("observation", 3), NStep(2, 0.5)], [Chunk("observation", [-2, 0, 1])]],
)
def test_batches_are_the_hosts_and_each_frame_is_sent_once(device, transforms, window, monkeypatch):
    wanted = filled(transforms).get_batch(40, **window)[0]
    sent = []
    move = transfers.move_all
    monkeypatch.setattr(sampler, "is_host", lambda _: False)
    monkeypatch.setattr(transfers, "move_all", lambda *given: sent.append(given[0]) or move(*given))
    with prefetch(filled(transforms, output_device=device), 40, depth=1, **window) as batches:
        torch.testing.assert_close(next(batches)[0], wanted, check_device=False)
    [frames] = sent[0]
    assert 9 < len(frames) == len(np.unique(frames.numpy(), axis=0)) <= 18
