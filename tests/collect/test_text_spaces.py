"""An env that observes text, which a buffer can store but a policy cannot take."""

import gymnasium
import pytest
import torch

from alfbuf.collect.acting import Actor
from alfbuf.errors import InvalidValueError


def test_an_actor_refuses_text_with_the_reason():
    def make_env():
        env = gymnasium.make("CartPole-v1")
        space = gymnasium.spaces.Text(4)
        return gymnasium.wrappers.TransformObservation(env, lambda _: "task", space)

    with pytest.raises(InvalidValueError, match="Text space"):
        Actor(make_env, torch.nn.Identity(), [0], 0).step(None)
