"""An imported dataset takes more demonstrations, and keeps all."""

import gymnasium
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

from alfbuf import load
from alfbuf.cli import main
from alfbuf.data import from_arrays, from_hdf5, from_minari
from tests.datasets.importers.oracle import begins, column
from tests.datasets.importers.test_hdf5 import flat
from tests.engine.gpu.simulated import accelerator

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")

MORE = 3000  # rows; more than a growing buffer has room for at first


@pytest.mark.parametrize("home", ["memory", "path", "converted", "converted.safetensors"])
def test_one_more_demonstration_overwrites_nothing(saved, tmp_path, home):
    file = saved(flat(task=[*"abcdefgh"]))
    if home.startswith("converted"):
        assert main(["convert", str(file), str(tmp_path / home)]) == 0
        buffer = load(tmp_path / home)
    else:
        buffer = from_hdf5(file, path=tmp_path / home if home == "path" else None)
    assert buffer.max_length is None
    rows = np.arange(MORE)
    tasks = [f"task {row}" for row in range(MORE)]
    steps = {"observation": np.zeros((MORE, 2)), "action": rows, "reward": rows, "task": tasks}
    buffer.add_episode(steps | {"terminated": rows == MORE - 1, "truncated": rows < 0})
    if (tmp_path / home).is_dir():
        del buffer
        buffer = load(tmp_path / home)
    assert column(buffer, "action") == [*range(10, 18), *range(MORE)]
    assert column(buffer, "task") == [*"abcdefgh", *tasks]
    assert (begins(buffer), buffer.metadata["format"]) == ([0, 3, 6, 8], "D4RL")


def test_minari_takes_one_more_too(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    flags = {"terminations": [True], "truncations": [False]}
    episode = EpisodeBuffer(observations=[4, 5], actions=[1], rewards=[0.5], **flags)
    minari.create_dataset_from_buffers("lake-v0", [episode], env=gymnasium.make("FrozenLake-v1"))
    buffer = from_minari("lake-v0")
    steps = {"observation": [6, 7], "action": [1, 0], "reward": [1, 0]}
    buffer.add_episode(steps | {"terminated": [True, False], "truncated": [False, False]})
    assert column(buffer, "observation") == [4, 5, 6, 7]


def test_a_size_or_a_device_gives_a_ring(saved, tmp_path):
    sizes = ["--max_length=9", "--max_bytes=100"]
    assert main(["convert", str(saved(flat(task=["a"] * 8))), str(tmp_path / "out"), *sizes]) == 0
    assert (load(tmp_path / "out").max_length, load(tmp_path / "out").max_bytes) == (9, 100)
    with accelerator() as gpu:
        buffer = from_arrays(
            {"x": [4, 5]}, episodes="no_final", episode_ends=[2], device=gpu.device
        )
        assert (buffer.max_length, buffer.device, len(buffer)) == (2, gpu.device, 2)
