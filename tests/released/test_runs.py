"""The run folders of make_runs.py are scored and resumed, whatever has been retired since."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from alfbuf.experiments import SAC, score
from tests.experiments.runs import assert_refused, checkpoint, metrics, params

FOLDERS = Path(__file__).parent / "run_folders"
SAC_RUNS = [FOLDERS / "sac_2d45546", FOLDERS.parent / "version_1" / "experiments" / "sac_pendulum"]
TRAINED = ("agent.log_temperature", "agent.actor", "agent.critic")
LONGER = ["--root_dir=run", *params("train.max_steps=300")]


@pytest.mark.parametrize("name", ["sac_2d45546", "ppo_format_2"])
def test_a_run_is_scored_and_resumed_twice(alfbuf, name):
    shutil.copytree(FOLDERS / name, "run")
    summary = json.loads(Path("run/summary.json").read_text())
    assert score("run")["eval_return"] == pytest.approx(summary["eval_return"], rel=1e-3)
    assert alfbuf("train", "run/config.gin", "--root_dir=run").status == 0  # it saves nothing
    resumed = alfbuf("train", "run/config.gin", *LONGER)
    assert "afresh" not in resumed.err
    assert json.loads(resumed.out)["updates"] > summary["updates"]
    assert metrics("run")[:-1] == metrics(FOLDERS / name)
    assert json.loads(Path("run/run.json").read_text())["format"] == 2


def test_the_best_checkpoint_of_format_2():
    best = score(FOLDERS / "ppo_format_2", 1, best=True)
    assert best["env_steps"] == 100  # its evaluation beat that at 200


@pytest.mark.parametrize("folder", SAC_RUNS, ids=["2d45546", "d01336d"])
def test_each_weight_of_sac_gets_its_own_optimizer_state_back(alfbuf, monkeypatch, folder):
    def compare(agent, batch, weights):
        restored = agent.optimizer.state_dict()["state"]
        torch.testing.assert_close(restored, stored["state"], rtol=0, atol=0)
        trained = [name for name, weight in agent.named_parameters() if weight.requires_grad]
        assert trained == [key.removeprefix("agent.") for key in state if key.startswith(TRAINED)]
        return {}, weights

    state = checkpoint(shutil.copytree(folder, "run"))
    stored = state["agent._extra_state"]["optimizer"]
    monkeypatch.setattr(SAC, "update", compare)
    resumed = json.loads(alfbuf("train", "run/config.gin", *LONGER).out)
    assert resumed["updates"] > state["_extra_state"]["updates"]


def test_a_stored_operative_config_that_binds_autograd_starts_a_run(alfbuf):
    operative = FOLDERS / "sac_2d45546" / "operative_config.gin"
    assert "SAC.autograd" in operative.read_text()
    assert alfbuf("train", operative, "--root_dir=run").status == 0
    assert "autograd" not in Path("run/config.gin").read_text()


def test_your_own_config_that_binds_autograd_gets_its_upgrade_step(alfbuf):
    shutil.copytree(FOLDERS / "sac_2d45546", "run")
    mine = Path(shutil.copy("run/config.gin", "config.gin"))
    assert_refused(alfbuf("train", mine, *LONGER), "config.gin, line", "delete this binding")
    flag = params("scope/alfbuf.SAC.autograd=True")
    assert_refused(alfbuf("train", "run/config.gin", *LONGER, *flag), "SAC.autograd is gone")
    mine.write_text(mine.read_text().replace("SAC.autograd = False", ""))
    assert json.loads(alfbuf("train", mine, *LONGER).out)["env_steps"] == 300
