"""Every shipped config, shrunk to seconds. dqn_cartpole_ray has its turn in tests/distributed."""

import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

from alfbuf.cli import main
from alfbuf.experiments import training
from alfbuf.experiments.config import shipped_configs
from tests.experiments.runs import assert_refused, checkpoint, metrics, params, shrunk

NAMES = [name for name in shipped_configs() if not name.endswith("_ray")]


def kill_once_it_has_learned(arguments):
    """Forked, since a new interpreter takes longer to start than the run does."""
    method = "spawn" if torch.cuda.is_available() else "fork"  # autograd's GPU threads do not fork
    process = multiprocessing.get_context(method).Process(target=main, args=(arguments,))
    process.start()
    try:
        while not (Path("run/checkpoint.pt").exists() and has_learned(checkpoint("run"))):
            assert process.is_alive()
            time.sleep(0.05)
    finally:
        os.kill(process.pid, signal.SIGKILL)
        process.join()
    assert process.exitcode == -signal.SIGKILL


def has_learned(state):
    return any(row["updates"] for row in state["progress._extra_state"]["rows"])


@pytest.mark.parametrize("name", NAMES)
def test_a_config_runs_is_killed_resumes_and_eval_repeats_its_score(alfbuf, monkeypatch, name):
    monkeypatch.setattr(training, "SCORE_EPISODES", 1)  # a simulator takes long to start
    command = ["train", name, "--root_dir=run", *shrunk(name)]
    kill_once_it_has_learned(
        command + params("train.max_steps=1e9", "train.checkpoint_seconds=0.1")
    )
    saved = checkpoint("run")
    counts = saved["_extra_state"]
    progress = saved["progress._extra_state"]

    result = alfbuf(*command, *params(f"train.max_steps={counts['steps'] + 200}"))
    assert result.status == 0, result.err
    assert f"from {counts['steps']} env steps" in result.err
    assert "nothing has used" not in result.err
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary == json.loads(result.out)
    assert summary["updates"] > counts["updates"]
    assert summary["time"]["envs"] >= round(progress["time"]["envs"], 2)
    rows = metrics("run")
    assert rows[: len(progress["rows"])] == progress["rows"]
    assert 0 <= next(row["loss"] for row in reversed(rows) if "loss" in row) < float("inf")
    if not name.startswith("ppo"):
        key = "experience.buffer.state|cursors"
        assert checkpoint("run")[key][1].sum() >= saved[key][1].sum() + 200
    assert "train.threads = 1" in Path("run/operative_config.gin").read_text()
    score = json.loads(alfbuf("eval", "run").out)
    assert all(score[key] == summary[key] for key in score.keys() - {"episodes"})
    assert ("eval_success" in score) == (name == "her_fetch_reach")


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [
        ("sac_halfcheetah", "mujoco", "mujoco"),
        ("her_fetch_reach", "gymnasium_robotics", "mujoco"),
        ("dqn_pong", "ale_py", "atari"),
    ],
)
def test_a_missing_extra_is_named_with_its_command(alfbuf, monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert_refused(alfbuf("train", name), module, f'pip install ".[{extra}]"')
    assert not Path("runs").exists()
