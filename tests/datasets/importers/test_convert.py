import json
import signal
import subprocess
import sys

import gymnasium
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

from alfbuf import load
from alfbuf.cli import main
from alfbuf.data import from_lerobot
from tests.datasets.importers import lerobot_files
from tests.datasets.importers.oracle import begins, column, rows_with
from tests.datasets.importers.test_hdf5 import flat, kitchen, marks
from tests.datasets.importers.test_zarr import store

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


@pytest.fixture
def convert(tmp_path, monkeypatch, capsys):
    """Runs the command, and gives what it printed: the report, or else the error's one line."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        before = sorted(tmp_path.iterdir())
        assert main(["convert", *map(str, arguments)]) == status
        out, err = capsys.readouterr()
        if status:
            assert sorted(tmp_path.iterdir()) == before
            return err.splitlines()[-1]
        assert "100%" in err
        return out

    return run


@pytest.mark.parametrize("target", ["folder", "file.safetensors"])
def test_it_says_what_it_took_and_left_out_and_never_replaces(convert, saved, tmp_path, target):
    file = saved(flat(**{"infos/goal": np.zeros(8), "metadata/policy/weight": np.zeros((9, 9))}))
    assert convert(file, target, "--exclude=infos").splitlines()[1:] == [
        "took 8 steps in 3 episodes, of which 1 terminated, in the layout 'no_final'",
        "  'action'       float32 ()",
        "  'observation'  float32 (2,)",
        "  'reward'       float32 ()",
        "  'terminated'   bool ()",
        "  'truncated'    bool ()",
        "left out",
        "  'metadata.policy.weight': not one for each row",
        "  'infos': excluded",
    ]
    assert {path.name for path in tmp_path.iterdir()} == {file.name, target}
    assert "exists already" in convert(file, target, status=1)
    assert (column(load(target), "action"), begins(load(target))) == ([*range(10, 18)], [0, 3, 6])


def test_flags_settle_what_is_ambiguous(convert, saved):
    file = saved(flat(terminals=marks(3, 4), timeouts=None))
    assert "max_episode_steps=" in convert(file, "a", status=1)
    convert(file, "a", "--max_episode_steps=6", "--split_on_terminals=False")
    assert (begins(load("a")), rows_with(load("a"), "terminated")) == ([0, 6], [])
    assert "split= is not for this format" in convert(file, "b", "--split=train", status=1)


def test_a_flag_says_that_kitchens_terminals_are_truncations(convert, saved):
    file = saved(kitchen())
    assert "terminals_are_truncations=True" in convert(file, "a", status=1)
    assert "2 episodes, of which 0 terminated" in convert(file, "a", "--terminals_are_truncations")


def test_a_format_is_known_by_what_it_holds(convert, tmp_path):
    assert convert(store(tmp_path).rename("a"), "a2").startswith("Diffusion Policy to a2")
    (tmp_path / "notes.h5").write_text("observations")
    assert "no known format" in convert("notes.h5", "b", status=1)
    assert "No such file" in convert("absent", "b", status=1)


@pytest.mark.parametrize("target", ["folder", "file.safetensors"])
def test_a_robots_frames_can_be_compressed(convert, tmp_path, target):
    root = lerobot_files.write(tmp_path / "robot", "v3.0")
    report = convert(root, target, "--compress=jpeg")
    assert "uint8 (16, 32, 3), as jpeg" in report and " text\n" in report
    frames = np.array(column(load(target), lerobot_files.CAMERA))
    assert np.abs(frames - column(from_lerobot(root), lerobot_files.CAMERA)).max() <= 3
    assert column(load(target), "task")[3:5] == lerobot_files.TASKS
    min(root.rglob("*.mp4")).write_bytes(b"")
    assert "truncated" in convert(root, "again", status=1)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_ogbench_rows_that_are_terminal_are_final_observations(convert, save, order):
    observations = np.arange(16.0).reshape(8, 2).copy(order)
    save("maze.npz", observations=observations, actions=np.arange(8), terminals=marks(3, 7))
    assert "6 steps in 2 episodes, of which 0 terminated" in convert("maze.npz", "out")
    buffer = load("out")
    assert column(buffer, "observation") == observations.tolist()
    assert (begins(buffer), rows_with(buffer, "truncated")) == ([0, 4], [2, 6])


def test_an_npz_file_that_is_cut_foreign_or_pickled_is_refused(convert, tmp_path):
    arrays = {"observations": np.zeros(8), "actions": np.zeros(8), "terminals": marks(7)}
    for changes, message in [
        ({"observations": np.array([{}] * 8)}, "holds object, and not numbers"),
        ({"rewards": np.zeros(8)}, "from_arrays"),
        ({"actions": np.zeros(7)}, "unequal length"),
    ]:
        np.savez("a.npz", **arrays | changes)
        assert message in convert("a.npz", "out", status=1)
    (tmp_path / "a.npz").write_bytes((tmp_path / "a.npz").read_bytes()[:-30])
    assert "a.npz is truncated" in convert("a.npz", "out", status=1)


def test_minari_is_read_without_making_its_env(convert, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    flags = {"terminations": [False, True], "truncations": [False, False]}
    episode = EpisodeBuffer(observations=[4, 5, 6], actions=[1, 2], rewards=[0.5, 1.0], **flags)
    minari.create_dataset_from_buffers("lake-v0", [episode], env=gymnasium.make("FrozenLake-v1"))
    assert "2 steps in 1 episodes, of which 1 terminated" in convert("lake-v0", "out")
    assert column(load("out"), "observation") == [4, 5, 6]
    file = tmp_path / "lake-v0/data/metadata.json"
    metadata = json.loads(file.read_text())
    del metadata["action_space"]
    file.write_text(json.dumps(metadata))
    assert "would run the code" in convert("lake-v0", "again", status=1)


KILLED = """
import os, signal, sys
from alfbuf.datasets import convert
from alfbuf.datasets.importers import source, writer

add_piece = writer._add_piece

def add_piece_and_die(*arguments):
    add_piece(*arguments)
    os.kill(os.getpid(), signal.SIGKILL)

source.PIECE_BYTES = 128
writer._add_piece = add_piece_and_die
convert.convert(*sys.argv[1:])
"""


def test_a_killed_conversion_leaves_no_target_and_the_next_one_clears_up(convert, saved, tmp_path):
    file = saved(flat())
    killed = subprocess.run([sys.executable, "-c", KILLED, file, "out"], timeout=120)
    assert killed.returncode == -signal.SIGKILL
    assert {path.name for path in tmp_path.iterdir()} == {file.name, "out.alfbuf-partial"}
    convert(file, "out")
    assert {path.name for path in tmp_path.iterdir()} == {file.name, "out"}
    assert len(load("out")) == 8
