"""What the agent and its policies are shown, with demonstrations and with Normalize."""

import json

import gin
import gymnasium
import numpy as np
import pytest
import torch

from alfbuf.experiments import SAC, load_config, train
from alfbuf.experiments.agents.sac import SquashedGaussian
from alfbuf.experiments.experience import SerialExperience
from alfbuf.replay import Normalize, NStep
from tests.experiments.runs import assert_refused, checkpoint, converted, params, shrunk

NORMALIZED = "OffPolicy.transforms=[@Normalize(), @NStep()]"


@gin.configurable
class Seesaw(gymnasium.Env):
    """Observes 90 and then 110, so the mean is 100 and the standard deviation 10."""

    observation_space = gymnasium.spaces.Box(0, 200, (1,), np.float64)
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self._steps = 0
        return np.array([90.0]), {}

    def step(self, action):
        self._steps += 1
        observation = np.array([90.0 + 20 * (self._steps % 2)])
        return observation, float(action[0]), False, self._steps == 4, {}


def run(alfbuf, *bindings):
    usual = "make_env.env=@Seesaw", "train.max_steps=200", "train.single_process=True"
    flags = [*shrunk("sac_pendulum"), *params(*usual, *bindings)]
    return alfbuf("train", "sac_pendulum", "--root_dir=run", *flags)


@pytest.fixture
def updates(monkeypatch):
    seen = []
    update = SAC.update
    monkeypatch.setattr(SAC, "update", lambda *given: seen.append(given[1:]) or update(*given))
    return seen


@pytest.mark.parametrize("form", ["file", "folder"])
def test_half_of_each_batch_is_demonstrations(alfbuf, updates, form):
    converted(1, 1).save("shown") if form == "file" else converted(1, 1, path="shown").flush()
    bindings = "OffPolicy.demonstrations='shown'", "OffPolicy.selector=@Prioritized()"
    result = run(alfbuf, *bindings, "OffPolicy.batch_size=8")
    assert result.status == 0, result.err
    rows = set()
    for batch, weights in updates:
        assert (batch["reward"] >= 1000).tolist() == [False] * 4 + [True] * 4
        row = batch["reward"][4:].double() - 1000
        assert torch.equal(batch["observation"][4:, 0], row)
        assert torch.equal(batch["next_observation"][4:, 0], row + 1)
        assert batch["discount"][4:].tolist() == pytest.approx((0.98 * (row != 29)).tolist())
        assert weights[4:].tolist() == [weights[:4].mean()] * 4  # so half of the loss is theirs
        rows.update(row.tolist())
    assert len(rows) > 20


def test_demonstrations_are_scaled_as_new_steps_are_and_eval_needs_none(alfbuf, updates, tmp_path):
    converted(1, 1).save("shown")
    result = run(alfbuf, "OffPolicy.demonstrations='shown'", NORMALIZED, "Normalize.clip=None")
    batch, _ = updates[-1]
    assert batch["observation"][:2].abs().flatten().tolist() == pytest.approx([1, 1], abs=0.02)
    expected = (batch["reward"][2:] - 1000 - 100) / 10
    assert batch["observation"][2:, 0].tolist() == pytest.approx(expected.tolist(), abs=0.02)
    (tmp_path / "shown").unlink()
    scores = json.loads(alfbuf("eval", "run").out), json.loads(result.out)
    assert scores[0]["eval_return"] == scores[1]["eval_return"]


def test_demonstrations_that_do_not_fit_are_refused(alfbuf):
    assert_refused(run(alfbuf, "OffPolicy.demonstrations='lost'"), "lost", "alfbuf convert")
    converted(3, 1).save("shown")
    shown = "OffPolicy.demonstrations='shown'"
    assert_refused(run(alfbuf, shown), "observation", "(3,)", "(1,)")
    assert_refused(run(alfbuf, shown, "OffPolicy.demonstration_share=1"), "demonstration_share")
    assert_refused(run(alfbuf, NORMALIZED, "Normalize.fields='action'"), "only normalise")


@pytest.mark.parametrize("single_process", [True, False])
def test_actors_and_evaluations_see_scaled_observations(alfbuf, monkeypatch, single_process):
    def tells_what_it_sees(self, observation, is_first, env_ids):
        return observation.abs().float() / 100, {}

    monkeypatch.setattr(SquashedGaussian, "forward", tells_what_it_sees)
    bindings = f"train.single_process={single_process}", "LocalExperience.context='fork'"
    result = run(alfbuf, NORMALIZED, "Normalize.clip=None", "train.max_steps=400", *bindings)
    state = checkpoint("run")
    observations, actions = (
        state[f"experience.buffer.data|{k}"] for k in ("observation", "action")
    )
    assert set(observations[0, :100, 0].tolist()) == {90, 110}
    assert actions[0, 0].item() == pytest.approx(0.9)  # before there were statistics
    assert actions[0, 200].item() == pytest.approx(0.01, abs=1e-3)
    score = json.loads(alfbuf("eval", "run").out)["eval_return"]
    assert score == json.loads(result.out)["eval_return"] == pytest.approx(0.04, abs=1e-3)


@gin.configurable
class WithoutOneBuffer(torch.nn.Module):
    """Like `RayExperience`, it has no attribute ``buffer``."""

    def __init__(self, job):
        super().__init__()
        self.inner = SerialExperience(job)

    def __getattr__(self, name):
        if name in ("inner", "buffer"):
            return super().__getattr__(name)
        return getattr(self.inner, name)


def test_fixed_statistics_need_no_single_buffer(alfbuf, updates):
    bindings = [NORMALIZED, "OffPolicy.experience=@WithoutOneBuffer", "train.single_process=False"]
    running = run(alfbuf, *bindings)
    assert "Normalize needs fixed statistics" in running.err
    fixed = "Normalize.statistics={'observation': {'mean': [100.0], 'std': [5.0]}}"
    result = run(alfbuf, *bindings, fixed)
    assert result.status == 0, result.err
    batch, _ = updates[-1]
    assert batch["observation"].abs().flatten().tolist() == pytest.approx([2] * 4)


def test_eval_refuses_a_run_whose_normalize_was_not_recorded(alfbuf):
    flags = [*shrunk("sac_pendulum"), *params("make_env.env=@Seesaw", "train.max_steps=100")]
    load_config("sac_pendulum", bindings=[flag.partition("=")[2] for flag in flags])
    gin.bind_parameter("OffPolicy.transforms", [Normalize(), NStep(1, 0.9)])
    train("run", single_process=True)
    assert_refused(alfbuf("eval", "run"), "OffPolicy.transforms")
