"""Activation checkpointing runs its function again, which must not draw another batch."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from alfbuf import DataBuffer, ReplayBuffer
from alfbuf.data import mix
from alfbuf.errors import UnsupportedError
from tests.faults import STEP, each, steps

DRAWS = {
    "get_batch": lambda replay, data: replay.get_batch(4)[0],
    "get_episodes": lambda replay, data: replay.get_episodes(4)[0],
    "mix": lambda replay, data: mix([replay, replay]).get_batch(4)[0],
    "DataBuffer": lambda replay, data: data.get_batch(4),
}


@each("draw", DRAWS)
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_draw_in_a_checkpointed_function_raises(draw, use_reentrant):
    replay = ReplayBuffer(STEP, 1, episodes="no_final")
    replay.add_episode(steps([1, 2, 3]))
    data = DataBuffer(STEP, 8)
    data.add_batch(steps([1, 2, 3]))

    def loss_of(weight):
        return (draw(replay, data)["observation"] * weight).sum()

    loss = checkpoint(loss_of, torch.ones((), requires_grad=True), use_reentrant=use_reentrant)
    with pytest.raises(UnsupportedError, match="outside the checkpointed function"):
        loss.backward()
