"""What a source says of its whole dataset becomes the buffer's metadata."""

import json
import shutil

import gymnasium
import h5py
import minari
import numpy as np
import pytest
import zarr
from minari.data_collector import EpisodeBuffer

from alfbuf import load
from alfbuf.data import from_arrays, from_hdf5, from_lerobot, from_minari, from_zarr
from alfbuf.datasets.convert import convert
from tests.datasets.importers import lerobot_files
from tests.datasets.importers.test_hdf5 import d3rlpy_flat, flat, marks
from tests.datasets.importers.test_zarr import store

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


def test_d4rl_gives_its_single_values_and_not_its_policys_weights(saved):
    more = {"metadata/algorithm": "SAC", "metadata/iteration": 7, "metadata/goal": [0.5, 1]}
    file = saved(flat(**more | {"metadata/policy/weight": np.zeros((9, 9)), "note": "é"}))
    with h5py.File(file, "a") as opened:
        opened.attrs["joints"] = np.array([b"hip", b"knee"])
    assert from_hdf5(file).metadata == {
        "format": "D4RL",
        "dataset": "data.h5",
        "attributes": {
            "joints": ["hip", "knee"],
            "metadata.algorithm": "SAC",
            "metadata.iteration": 7,
            "metadata.goal": [0.5, 1],
            "note": "é",
        },
    }


def test_d3rlpy_ogbench_and_arrays(saved, tmp_path):
    found = from_hdf5(saved(d3rlpy_flat(version="1.0"))).metadata
    assert found["format"] == "d3rlpy"
    assert found["attributes"] == {"discrete_action": False, "version": "1.0"}
    np.savez(tmp_path / "a.npz", observations=marks(), actions=marks(), terminals=marks(7))
    convert(tmp_path / "a.npz", tmp_path / "out")
    assert load(tmp_path / "out").metadata == {"format": "OGBench", "dataset": "a.npz"}
    assert from_arrays({"x": [1]}, episodes="no_final", episode_ends=[1]).metadata == {}


def robomimic(saved, **attributes):
    file = saved({"data/demo_0/actions": np.arange(3), "mask/train": ["demo_0"]})
    with h5py.File(file, "a") as opened:
        opened["data"].attrs.update(attributes)
    return file


def test_robomimic_gives_its_env(saved):
    env_args = {"env_name": "Lift", "env_kwargs": {"control_freq": 20, "robots": ["Panda"]}}
    file = robomimic(saved, env_args=json.dumps(env_args), total=3, tag="ph")
    assert from_hdf5(file, split="train").metadata == {
        "format": "robomimic",
        "dataset": "data.h5",
        "split": "train",
        "env_id": "Lift",
        "fps": 20,
        "robot_type": "Panda",
        "env_args": env_args,
        "attributes": {"tag": "ph"},
    }


def test_metadata_that_is_odd_or_too_large_is_left_out_and_named(saved, tmp_path, caplog):
    large = {"a": "a" * 15_000, "b": "b" * 14_000, "c": "c" * 99_000}
    file = robomimic(saved, env_args="{cut", phase=1j, **large)
    report = convert(file, tmp_path / "out", split="all")
    buffer = load(tmp_path / "out")
    assert (len(buffer), buffer.metadata["env_args"]) == (3, "{cut")
    assert buffer.metadata["attributes"] == {"b": large["b"]}
    for name in ("a", "c", "phase"):
        assert f"'attributes.{name}': too large for metadata" in report
        assert f"'attributes.{name}'" in caplog.text
    buffer.metadata["notes"] = "n" * 8000


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("is_zip", [False, True])
def test_zarr_gives_its_groups_attributes(tmp_path, zarr_format, is_zip):
    path = store(tmp_path, zarr_format)
    zarr.open_group(path).attrs["rate"] = 10
    zarr.open_group(path / "meta").attrs["robot"] = "UR5"
    found = from_zarr(shutil.make_archive(path, "zip", path) if is_zip else path).metadata
    assert found == {
        "format": "Diffusion Policy",
        "dataset": "demos.zarr" + ".zip" * is_zip,
        "attributes": {"rate": 10, "robot": "UR5"},
    }


@pytest.mark.parametrize(
    ("place", "name"), [("pusht", "pusht"), ("datasets--lab--pusht/snapshots/0a1b", "lab/pusht")]
)
def test_lerobot_gives_its_rate_robot_and_joints(tmp_path, monkeypatch, place, name):
    features = {key: {"dtype": d, "shape": s} for key, (d, s) in lerobot_files.FEATURES.items()}
    features["observation.state"]["names"] = ["hip", "knee"]
    features["action"]["names"] = ["left", "out"]
    features["next.reward"]["names"] = ["score"]
    features[lerobot_files.CAMERA]["names"] = ["channel", "height", "width"]
    root = lerobot_files.write(tmp_path / place, "v3.0", robot_type="so100", features=features)
    monkeypatch.chdir(root)
    assert from_lerobot(".", exclude=["action"]).metadata == {
        "format": "LeRobot v3.0",
        "dataset": name,
        "fps": 10,
        "robot_type": "so100",
        "names": {"observation.state": ["hip", "knee"], "reward": ["score"]},
    }


def test_minari_gives_its_env_and_its_scores(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    flags = {"terminations": [True], "truncations": [False]}
    episode = EpisodeBuffer(observations=[4, 5], actions=[1], rewards=[0.5], **flags)
    facts = {"algorithm_name": "random", "ref_min_score": 0.0, "ref_max_score": 1.0}
    env = gymnasium.make("FrozenLake-v1")
    minari.create_dataset_from_buffers("toy/lake-v0", [episode], env=env, **facts)
    found = from_minari("toy/lake-v0").metadata
    assert [found[key] for key in ("format", "dataset")] == ["Minari", "toy/lake-v0"]
    assert (found["env_id"], found["env_spec"]["max_episode_steps"]) == ("FrozenLake-v1", 100)
    assert facts.items() <= found["attributes"].items()
    assert str(tmp_path) not in json.dumps(found)
    convert(tmp_path / "toy/lake-v0/data", tmp_path / "out.safetensors")
    assert load(tmp_path / "out.safetensors").metadata == found
