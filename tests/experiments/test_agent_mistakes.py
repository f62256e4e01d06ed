"""A mistake in a user's agent gives an error that names it."""

import warnings

import gin
import pytest
import torch

from alfbuf.errors import InvalidValueError, StateError
from alfbuf.experiments import DQN, PPO, Agent, load_config, train
from tests.experiments.runs import metrics, shrunk


def train_with(config, agent_class, result, monkeypatch):
    """Trains for a moment with an agent whose ``update`` returns `result`."""
    monkeypatch.setattr(agent_class, "update", lambda *_: result)
    load_config(config, bindings=[flag.removeprefix("--gin_param=") for flag in shrunk(config)])
    gin.bind_parameter("train.single_process", True)
    gin.bind_parameter("train.max_steps", 100)
    train("run")


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"loss": 1.0}, r"DQN\.update must return \(metrics, priorities\).*got dict"),
        ({"loss": 1.0, "value": 2.0}, r"must return \(metrics, priorities\).*got dict"),
        ((torch.ones(4), {}), r"got \(Tensor, dict\)"),
        (({}, None), r"priorities \[B\], which the selector needs"),
        (({}, torch.tensor(1.0)), "one for each sample"),
        (({"error": torch.ones(4)}, torch.ones(4)), r"metric 'error'.*shape \(4,\)"),
        (({"note": None}, torch.ones(4)), "metric 'note' must be one number, got NoneType"),
    ],
)
def test_a_wrong_result_of_an_off_policy_update(result, message, monkeypatch):
    with pytest.raises(InvalidValueError, match=message):
        train_with("dqn_cartpole", DQN, result, monkeypatch)


def test_a_wrong_result_of_an_on_policy_update(monkeypatch):
    with pytest.raises(InvalidValueError, match=r"PPO\.update must return only a dict"):
        train_with("ppo_cartpole", PPO, ({}, None), monkeypatch)


def test_a_metric_may_need_a_gradient(monkeypatch):
    result = {"loss": torch.tensor(2.0, requires_grad=True)}, torch.ones(4)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*requires_grad")
        train_with("dqn_cartpole", DQN, result, monkeypatch)
    assert metrics("run")[-1]["loss"] == 2


def test_descend_says_that_it_needs_an_optimizer():
    class Forgetful(Agent):
        def policy(self, greedy):
            return torch.nn.Identity()

    with pytest.raises(StateError, match=r"self\.optimizer, and Forgetful has none"):
        Forgetful().descend(torch.tensor(1.0, requires_grad=True))
