import os
import shutil
import sys

import matplotlib.image
import pytest
import torch
from absl import flags

from alfbuf import DataBuffer, TensorSpec, cli, engine
from alfbuf.experiments import plots
from alfbuf.experiments.config import shipped_configs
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
    assert lines == shipped_configs()


@pytest.mark.parametrize("command", ["train", "eval"])
def test_the_help_says_that_gin_param_may_be_repeated(alfbuf, command):
    text = " ".join(alfbuf("help", command).out.split())
    assert "may be given several times" in text
    assert "list of values" not in text


def test_eval_suggests_only_a_run_that_may_be_meant(alfbuf, tmp_path):
    shutil.copytree(FIXTURE, "runs/pendulum")
    (tmp_path / "runs/mine.gin").touch()
    assert_refused(alfbuf("eval", "runs/mine.gin"), "is a file", "--root_dir")
    assert_refused(alfbuf("eval", "runs/pendlum"), "nearest", "pendulum")
    assert_refused(alfbuf("eval", "runs"), "nearest", "pendulum")
    assert "nearest" not in alfbuf("eval", "runs/maze").err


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


@pytest.mark.parametrize("arguments", [["help"], ["help", "trian"], ["trian", "-h"]])
def test_the_main_help_lists_every_command(alfbuf, arguments):
    status, out, _ = alfbuf(*arguments)
    assert status == 0
    for name in ("train", "configs", "eval", "plot", "inspect", "convert", "info"):
        assert f"\n  {name} " in out


@pytest.mark.parametrize("arguments", [["help", "eval"], ["eval", "run", "--wrong", "--help"]])
def test_a_commands_help_explains_its_own_flags(alfbuf, arguments):
    status, out, _ = alfbuf(*arguments)
    assert status == 0
    assert "how many episodes" in out
    assert "--root_dir" not in out


@pytest.fixture
def converted(alfbuf, monkeypatch):
    """Runs ``alfbuf convert``, and returns the operands and options that it would have used."""
    calls = []

    def record(source, target, **options):
        given = {name: value for name, value in options.items() if value is not None}
        calls.append((source, target, given))

    def run(*arguments):
        assert alfbuf("convert", *arguments).status == 0
        return calls.pop()

    monkeypatch.setattr(cli, "convert", record)
    return run


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        (["--split_on_terminals"], {"split_on_terminals": True}),
        (["--nosplit_on_terminals"], {"split_on_terminals": False}),
        (["--split_on_terminals=false"], {"split_on_terminals": False}),
        (["--split_on_terminals=1"], {"split_on_terminals": True}),
        (["--crf", "3", "-block=4"], {"crf": 3, "block": 4}),
        (["--crf=3", "--crf=5"], {"crf": 5}),
        (["--task", "--pick up"], {"task": "--pick up"}),
        (["--episodes=0,5", "--exclude=x,y"], {"episodes": [0, 5], "exclude": ["x", "y"]}),
        (["--undefok=colour", "--colour=red"], {}),
    ],
)
def test_each_of_absls_forms_works_anywhere_among_the_operands(converted, arguments, options):
    assert converted(*arguments, "a", "b") == ("a", "b", options)
    assert converted("a", *arguments, "b") == ("a", "b", options)
    assert converted("a", "b", *arguments) == ("a", "b", options)


def test_flags_may_come_from_a_file_and_operands_may_look_like_flags(converted, tmp_path):
    (tmp_path / "flags").write_text("--fps=2.5\n")
    assert converted("--flagfile=flags", "--", "--a", "-") == ("--a", "-", {"fps": 2.5})


def test_configs_and_bindings_may_alternate(alfbuf, monkeypatch):
    loaded = []
    monkeypatch.setattr(
        cli, "load_config", lambda *names, bindings: loaded.append((names, bindings))
    )
    monkeypatch.setattr(cli.training, "train", str)
    assert alfbuf("train", "a", "--gin_param=x", "b", "--gin_param", "y").out == '"runs/b"\n'
    assert alfbuf("train").out == '"runs/dqn_cartpole"\n'
    assert loaded == [(("a", "b"), ["x", "y"]), (("dqn_cartpole",), [])]


def test_a_users_global_flags_are_neither_used_nor_changed(alfbuf, converted):
    flags.DEFINE_string("crf", None, "a user's own", required=True)
    flags.DEFINE_string("colour", None, "a user's own")
    try:
        assert converted("a", "b", "--crf=3") == ("a", "b", {"crf": 3})
        assert flags.FLAGS["crf"].value is None
        assert_refused(alfbuf("info", "--colour=red"), "no flag --colour")
    finally:
        del flags.FLAGS.crf
        del flags.FLAGS.colour


@pytest.mark.parametrize(
    "arguments",
    [
        ["--root_dir=run", "train"],
        ["train", "--root=run"],
        ["eval", "a", "b"],
        ["eval", "a", "--nobest=true"],
        ["eval", "a", "--best=perhaps"],
        ["plot"],
        ["convert", "a"],
        ["convert", "a", "b", "--resize=big"],
        ["info", "a"],
    ],
)
def test_wrong_usage_has_the_status_2(alfbuf, arguments):
    result = alfbuf(*arguments)
    assert_refused(result)
    assert result.status == 2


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
