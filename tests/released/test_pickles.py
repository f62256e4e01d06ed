"""The samples of make_pickles.py open with the values that were written to them, and go on."""

import copy

import torch

from tests.fixtures import make_bytes, make_pickles
from tests.released.test_stored_bytes import KEPT, assert_draws


def test_a_whole_model(engine_name):
    agent = torch.load(make_pickles.HOME / "agent.pt", weights_only=False)
    assert_draws(agent.replay, KEPT)
    make_bytes.add(agent.replay, 0, [9])
    agent.replay.selector.beta = 1.0
    assert_draws(agent.replay, [*KEPT[1:], (0, 9)])
    assert not [name for name, _ in agent.named_buffers() if "data|" in name]

    other = copy.deepcopy(agent)
    other.load_state_dict(agent.state_dict())
    assert other.ring.is_shared
    other.ring.extend([[5.0]])
    assert other.ring.dequeue(n=3).tolist() == [[1, 2, 5]]
    assert other.data.get_batch(2).tolist() == [3, 3]
    assert other.queue.get() == 4
    assert other.half().scaler({"x": torch.tensor([6.0])})["x"].round().tolist() == [2]


def test_the_replay_buffer_of_stable_baselines3():
    model = make_pickles.sb3_model()
    model.load_replay_buffer(make_pickles.HOME / "sb3.pkl")
    samples = model.replay_buffer.sample(200)
    assert set(samples.rewards.flatten().tolist()) == {0, 1, 2, 3, 4}
    assert torch.equal(samples.next_observations[:, :1], samples.rewards + 1)
    model.learn(4)
    assert model.replay_buffer.size() == 9
