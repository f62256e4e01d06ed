import os
import shutil
import sys

import matplotlib.image
import pytest
import torch

from alfbuf import DataBuffer, TensorSpec, engine
from alfbuf.experiments import plots
from alfbuf.files.inspection import describe
from tests.experiments.runs import FIXTURE, assert_refused


def test_info_names_the_kernels_and_versions(alfbuf):
    lines = dict(line.split(maxsplit=1) for line in alfbuf("info").out.splitlines())
    assert lines["kernels"] == engine.NAME
    assert lines["torch"].split("+")[0] == torch.__version__.split("+")[0]


def test_configs_lists_those_that_can_be_run(alfbuf):
    lines = dict(line.split(maxsplit=1) for line in alfbuf("configs").out.splitlines())
    assert "Pendulum" in lines["sac_pendulum"]
    assert not any(name.startswith("_") for name in lines)


def test_inspect_describes_a_saved_buffer(alfbuf):
    DataBuffer({"speed": TensorSpec(())}, 4).save("saved")
    assert alfbuf("inspect", "saved").out == f"{describe('saved')}\n"
    assert_refused(alfbuf("inspect", "lost"), "lost")


def test_a_closed_pipe_ends_the_command_quietly(alfbuf, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert alfbuf("configs") == (141, "", "")


@pytest.mark.parametrize("arguments", [[], ["--help"], ["train", "-h"]])
def test_help(alfbuf, arguments):
    assert "--gin_param" in alfbuf(*arguments).out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["trian"], ["'train'"]),
        (["train", "--root-dir=x"], ["'--root_dir'"]),
        (["train", "--root_dir"], ["root_dir"]),
        (["train", "dqn_cartpol"], ["'dqn_cartpole'"]),
        (["train", "--root_dir="], ["root_dir is empty"]),
        (["train", "dqn_cartpole", "train.seed=1"], ["--gin_param=train.seed=1"]),
        (["train", "ppo_cartpole", "--gin_param=PPO.gamma=99"], ["PPO.gamma"]),
        (["info", "--episodes=2"], ["no flag --episodes"]),
        (["eval"], ["one run folder"]),
        (["eval", FIXTURE, "--episodes=0"], ["episodes"]),
        (["eval", FIXTURE.with_name("run_1")], ["not a run folder", "run_v1"]),
        (["plot", FIXTURE, "--output=curves.doc"], [".png"]),
        (["plot", FIXTURE, "--output=lost/curves.png"], ["lost"]),
    ],
)
def test_a_wrong_command_gives_one_line(alfbuf, arguments, words):
    assert_refused(alfbuf(*arguments), *words)


def test_plot_writes_a_png_whatever_the_folders_are_called(alfbuf):
    folders = [shutil.copytree(FIXTURE, name) for name in ("a", r"_$\oops$ é")]
    assert alfbuf("plot", *folders).out == "a/curves.png\n"
    assert matplotlib.image.imread("a/curves.png").std() > 0


def test_each_panel_draws_its_column():
    first = {"env_steps": 10, "eval_return": 1, "buffer_fill": 0.5, "replay_ratio": 4}
    figure = plots._draw({"run": [first, {**first, "env_steps": 20, "train_return": 3}]})
    assert [axes.lines[0].get_xydata().tolist() for axes in figure.axes] == [
        [[10, 1], [20, 1]],
        [[20, 3]],
        [[10, 0.5], [20, 0.5]],
        [[10, 4], [20, 4]],
    ]
