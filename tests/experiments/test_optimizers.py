"""A checkpoint keeps every optimizer and scheduler of an agent."""

import collections
import copy
import io
from types import SimpleNamespace

import gin
import gymnasium
import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

from alfbuf.experiments import DQN, Agent, OffPolicy
from alfbuf.replay import NStep
from tests.experiments.runs import checkpoint, params, shrunk


class Cosine(lr_scheduler.LRScheduler):
    """As users write one: it holds a function, and gives NumPy's numbers."""

    def __init__(self, optimizer):
        self.shape = lambda step: 1 + np.cos(step)
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * self.shape(self.last_epoch) for rate in self.base_lrs]


class Many(Agent):
    """Has optimizers in each kind of place, and none that is called `optimizer`."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(2) for _ in range(5))
        made = [optim.Adam([weight], 0.1) for weight in self.weights]
        self.first = made[0]
        self.listed = [{"deep": (made[1],)}]
        self.part = nn.Module()
        self.part.optimizer = made[2]
        self.helper = SimpleNamespace(optimizer=made[3], agent=self)
        stages = [lr_scheduler.LinearLR(made[4]), lr_scheduler.MultiStepLR(made[4], [2, 4])]
        self.schedulers = [
            Cosine(made[0]),
            lr_scheduler.LambdaLR(made[1], lambda step: 0.9**step),
            lr_scheduler.OneCycleLR(made[2], 0.1, 10),
            lr_scheduler.StepLR(made[3], 2),
            lr_scheduler.SequentialLR(made[4], stages, [2]),
        ]

    def policy(self, greedy):
        return self

    def train_for(self, steps):
        for _ in range(steps):
            self.zero_grad()
            sum(weight.square().sum() for weight in self.weights).backward()
            for scheduler in self.schedulers:
                scheduler.optimizer.step()
                scheduler.step()
        return self


def test_an_agent_that_was_saved_goes_on_as_one_that_was_not(caplog):
    file = io.BytesIO()
    torch.save(Many().train_for(3).state_dict(), file)
    resumed = Many()
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    torch.testing.assert_close([*resumed.train_for(4).weights], [*Many().train_for(7).weights])
    assert not caplog.records


def test_what_cannot_be_restored_is_named(caplog):
    old = Many().train_for(3)
    new = Many()
    new.optimizer = new.first
    new.load_state_dict(old.state_dict() | {"_extra_state": {"optimizer": old.first.state_dict()}})
    assert new.first.state_dict()["state"][0]["step"] == 3  # format 1 held only this one
    assert "no state for the agent's part.optimizer" in caplog.text

    old.late = optim.SGD(old.parameters())
    new.load_state_dict(old.state_dict())
    assert "the agent has no late to restore" in caplog.text


@gin.configurable
class TwoOptimizers(DQN):
    at_first_update = None

    def __init__(self, observation_spec, action_spec):
        super().__init__(observation_spec, action_spec)
        self.extra = nn.Parameter(torch.ones(3))
        self.second = optim.RMSprop([self.extra])
        self.scheduler = lr_scheduler.ExponentialLR(self.second, 0.99)

    def update(self, batch, weights):
        if TwoOptimizers.at_first_update is None:
            states = {"optimizer": self.optimizer, "second": self.second}
            TwoOptimizers.at_first_update = copy.deepcopy(
                {name: each.state_dict()["state"] for name, each in states.items()}
            )
        self.extra.grad = torch.rand(3)
        self.second.step()
        self.scheduler.step()
        return super().update(batch, weights)


def test_a_run_with_two_optimizers_resumes_with_both_as_they_were(alfbuf, monkeypatch):
    flags = ["--root_dir=run", *shrunk("dqn_cartpole")]
    flags += params("OffPolicy.agent=@TwoOptimizers", "train.single_process=True")
    assert alfbuf("train", *flags, *params("train.max_steps=100")).status == 0
    saved = checkpoint("run")["agent._extra_state"]["optimizers_and_schedulers"]
    monkeypatch.setattr(TwoOptimizers, "at_first_update", None)
    assert alfbuf("train", *flags, *params("train.max_steps=200")).status == 0
    wanted = {name: saved[name]["state"] for name in ("optimizer", "second")}
    torch.testing.assert_close(TwoOptimizers.at_first_update, wanted, rtol=0, atol=0)

    state = checkpoint("run")
    updates = state["_extra_state"]["updates"]
    second = state["agent._extra_state"]["optimizers_and_schedulers"]["second"]
    assert second["state"][0]["step"] == updates > saved["second"]["state"][0]["step"] > 0
    assert second["param_groups"][0]["lr"] == pytest.approx(0.01 * 0.99**updates)


class Slotted:
    __slots__ = ("optimizers",)


class Counting(DQN):
    """Has an extra state of its own, and trains a plain tensor with a hidden optimizer."""

    def __init__(self, observation_spec, action_spec):
        super().__init__(observation_spec, action_spec)
        self.log_alpha = torch.zeros(1, requires_grad=True)
        self.holder = Slotted()
        self.holder.optimizers = collections.deque([optim.SGD([self.log_alpha], 1, momentum=0.5)])

    def step(self):
        self.log_alpha.grad = torch.ones(1)
        self.holder.optimizers[0].step()

    def get_extra_state(self):
        return {"mine": 1}

    def set_extra_state(self, state):
        assert state == {"mine": 1}


def test_an_own_extra_state_and_a_plain_tensor_lose_nothing(tmp_path):
    def learner():
        return OffPolicy(gymnasium.make("CartPole-v1"), Counting, transforms=[NStep(1, 0.9)])

    old = learner()
    old.prepare(tmp_path, single_process=False)
    old.agent.step()
    torch.save(old.state_dict(), tmp_path / "state.pt")
    new = learner()
    new.prepare(tmp_path, single_process=False)
    new.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    new.agent.step()
    assert new.agent.log_alpha.tolist() == [-1 - 1.5]
