"""`OffPolicy.batch_length`: an agent that learns from windows."""

import shutil

import gin
import pytest
import torch
from torch import nn

from alfbuf import TensorSpec
from alfbuf.experiments import Agent
from tests.envs.toys import Counter
from tests.experiments.runs import assert_refused, checkpoint, metrics, params, shrunk

gin.external_configurable(Counter, module="tests")


class Remembering(nn.Module):
    """Its state is the number of steps that the episode has had."""

    def __init__(self):
        super().__init__()
        self.ages = torch.zeros(20)

    def forward(self, observation, is_first, env_ids):
        age = torch.where(is_first, 0, self.ages[env_ids])
        self.ages[env_ids] = age + 1
        return torch.ones_like(env_ids), {"age": age}


@gin.configurable
class Recording(Agent):
    batches = None

    def __init__(self, observation_spec, action_spec, extra="age"):
        super().__init__()
        self.extras_spec = {extra: TensorSpec(())}

    def policy(self, greedy):
        return Remembering()

    def update(self, batch, weights):
        self.batches.append((batch, weights))
        return {}, torch.full_like(weights, 7)


def run(alfbuf, *bindings):
    usual = "make_env.env=@Counter", "Counter.length=5", "OffPolicy.agent=@Recording"
    window = "OffPolicy.transforms=[]", "OffPolicy.batch_length=3", "train.max_steps=200"
    flags = [*shrunk("dqn_cartpole"), *params(*usual, *window, *bindings)]
    return alfbuf("train", "--root_dir=run", *flags)


@pytest.mark.parametrize("single_process", [True, False])
def test_an_agent_gets_windows_with_their_flags_and_its_own_state(
    alfbuf, monkeypatch, single_process
):
    monkeypatch.setattr(Recording, "batches", [])
    window = "OffPolicy.burn_in=2", "OffPolicy.boundary='pad'"
    result = run(alfbuf, *window, f"train.single_process={single_process}")
    assert result.status == 0, result.err
    assert len(Recording.batches) > 20
    for batch, weights in Recording.batches:
        assert weights.shape == (4,)
        counts = batch["observation"][:, 2] + torch.arange(-2, 3)  # the anchor is the third row
        is_step = (counts >= 0) & (counts < 5)
        assert torch.equal(batch["mask"], is_step & (torch.arange(5) >= 2))
        assert torch.equal(batch["is_first"], counts == 0)
        assert torch.equal(batch["is_last"], counts == 5)
        assert torch.equal(batch["age"][is_step], counts[is_step].float())
    last = metrics("run")[-1]
    assert last["replay_ratio"] == last["updates"] * 4 * 3 / last["env_steps"]
    priorities = [value for key, value in checkpoint("run").items() if "priorit" in key]
    assert max(value.max() for value in priorities) > 1
    assert alfbuf("eval", "run").status == 0


@pytest.mark.parametrize(
    ("bindings", "words"),
    [
        (["OffPolicy.batch_length=0"], "batch_length must be at least 1"),
        (["OffPolicy.batch_length=501"], "needs 1002"),
        (["OffPolicy.batch_length=None", "OffPolicy.burn_in=2"], "need OffPolicy.batch_length"),
        (["OffPolicy.batch_length=None"], "must end with @NStep()"),
        (["OffPolicy.boundary='padded'"], "boundary"),
        (["OffPolicy.demonstrations='shown'"], "cannot be combined"),
        (["OffPolicy.agent=@DQN"], "DQN learns from single steps"),
        (["Recording.extra='mask'"], "extras_spec"),
    ],
)
def test_what_cannot_work_is_refused(alfbuf, bindings, words):
    assert_refused(run(alfbuf, *bindings), words)


def test_a_run_collects_until_there_is_a_window_and_says_if_none_came(alfbuf, monkeypatch):
    monkeypatch.setattr(Recording, "batches", [])
    early = "train.single_process=True", "SamplesPerInsert.min_size=4", "train.max_steps=600"
    result = run(alfbuf, *early, "OffPolicy.batch_length=200")
    assert result.status == 0, result.err
    assert Recording.batches and "no update" not in result.err
    shutil.rmtree("run")
    result = run(alfbuf, *early, "OffPolicy.batch_length=20", "OffPolicy.boundary='within'")
    assert result.status == 0 and "the run made no update" in result.err
