"""A forked child runs torch's operations, although its parent has used torch's threads."""

import numpy as np
import pytest
import torch

from alfbuf import ReplayBuffer
from alfbuf.replay import Hindsight, Map
from tests.conftest import use_engine
from tests.faults import REAL, STEP, each, isolated, steps


def in_parallel():
    return torch.ones(2**20).exp().log().mean()


TRANSFORMS = {
    "reward_fn": Hindsight(lambda achieved, _: achieved * 0 + in_parallel(), "final", 1, "keep"),
    "Map": Map(lambda batch: batch | {"reward": batch["reward"] * 0 + in_parallel()}),
}


@each("transform", TRANSFORMS)
def test_a_parallel_operation_does_not_hang(transform):
    goals = ["achieved_goal", "desired_goal"]
    spec = STEP | {"observation": dict.fromkeys(goals, REAL)}
    buffer = ReplayBuffer(spec, 1, episodes="no_final", transforms=[transform])
    buffer.add_episode(steps([1.0, 2.0]) | {"observation": dict.fromkeys(goals, (1.0, 2.0))})

    def child():
        return buffer.get_batch(1)[0]["reward"].item(), torch.get_num_threads()

    def parent():
        torch.set_num_threads(2)
        in_parallel()
        return isolated(child)

    assert isolated(parent) == (pytest.approx(1), 2)


def test_the_torch_engine_does_not_hang_in_a_buffer_that_the_child_makes():
    def child():
        with use_engine("plain"):
            buffer = ReplayBuffer(REAL, 1, 2**20)
        buffer.extend(torch.from_numpy(np.full((1, 2**20), 3, np.float32)))
        return buffer.get_batch(2**17)[0].numpy().min()

    def parent():
        torch.set_num_threads(2)
        in_parallel()
        return isolated(child)

    assert isolated(parent) == 3
