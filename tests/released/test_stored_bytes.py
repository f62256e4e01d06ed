"""The samples of make_bytes.py open with the values that were written to them, and go on."""

import json
import shutil
import statistics

import numpy as np
import pytest
import torch

from alfbuf import load
from alfbuf.distributed import ShardedReplay
from alfbuf.formats import folder, runtime_file
from tests.experiments.runs import metrics, params
from tests.fixtures import make_bytes

# The env and the step of each row that is stored and not dropped.
KEPT = [(0, 2), (0, 6), (0, 7), (0, 8), (1, 0), (1, 1)]
COUNTED = [*range(9), 0, 1]  # the observations that Normalize has seen


@pytest.fixture(params=make_bytes.VERSIONS, ids="version {}".format)
def home(request, tmp_path):
    """A copy, since opening a folder writes to it."""
    return shutil.copytree(make_bytes.home_of(request.param), tmp_path / "copy")


def assert_steps(rows, steps):
    assert rows["words"] == [f"étape {t}" for t in steps]
    assert rows["terminated"].tolist() == [t % 3 == 2 for t in steps]
    points = [[[t, t]] * (t % 3) + [[-1, -1]] * (2 - t % 3) for t in steps]
    assert rows["points"].padded(-1).tolist() == points
    for field in ("lz4", "zstd", "jpeg"):
        wanted = torch.tensor(np.array([make_bytes.step(t)[field] for t in steps]))
        assert (rows[field].int() - wanted.int()).abs().max() <= 2 * (field == "jpeg")


def assert_draws(buffer, kept):
    """Each of `kept` is drawn by its priority, and nothing else. Returns a batch and its steps."""
    rows, info = buffer.get_batch(1000)
    steps = rows["lz4"][:, 0, 0].tolist()
    assert set(zip(info.env_ids.tolist(), steps, strict=True)) == set(kept)
    total = sum(t + 1 for _, t in kept)
    assert info.probabilities.tolist() == pytest.approx([(t + 1) / total for t in steps])
    assert_steps(rows, steps)
    return rows, steps


@pytest.mark.parametrize("name", ["state_dict.pt", "buffer.safetensors", "folder"])
def test_a_buffer(home, name):
    if name == "state_dict.pt":
        buffer = make_bytes.build()
        buffer.load_state_dict(torch.load(home / name, weights_only=True))
    else:
        buffer = load(home / name)
    assert buffer.state_dict()["state|settings"].tolist() == [-1] * 16
    assert buffer.list_episodes().begins.tolist() == [2, 6, 0]
    rows, steps = assert_draws(buffer, KEPT)
    scaled = [(t - statistics.mean(COUNTED)) / statistics.pstdev(COUNTED) for t in steps]
    assert rows["observation"].tolist() == pytest.approx(scaled, abs=1e-6)
    make_bytes.add(buffer, 0, [9])
    assert_draws(buffer, [*KEPT[1:], (0, 9)])


@pytest.mark.parametrize("has_restarted", [False, True])
def test_a_folder_whose_writer_was_killed(home, has_restarted):
    """The write that was being published counts only if the kernel has lost no page since."""
    path = home / "killed"
    if not has_restarted:
        (path / folder.RUNTIME).touch()
        runtime_file.stamp(path)
    buffer = load(path)
    assert_draws(buffer, [*KEPT, (1, 2)] if has_restarted else [*KEPT, (1, 2), (1, 3)])
    assert buffer.get_field("observation", 0, [6, 7, 8]).tolist() == [6, 70, 8]


def test_a_shard_checkpoint(remotes, home):
    options = {"num_shards": 2, "prefetch": 0, "checkpoint_dir": home / "shards"}
    for _ in range(2):
        with ShardedReplay(**make_bytes.arguments(), **options) as replay:
            assert_draws(replay, [*KEPT, (0, 3), (0, 4), (0, 5)])
            replay.save()


def test_a_run_is_scored_and_resumed_with_its_rows(alfbuf, home):
    def saved(name):
        return torch.load(run / "checkpoint.pt", weights_only=True)[f"experience.buffer.{name}"]

    run = home / "run"
    summary = json.loads((run / "summary.json").read_text())
    rows = metrics(run)
    frames = saved("data|observation")
    scored = json.loads(alfbuf("eval", run).out)
    assert scored["eval_return"] == pytest.approx(summary["eval_return"])
    longer = params(f"train.max_steps={summary['env_steps'] + 20}")
    resumed = json.loads(alfbuf("train", run / "config.gin", f"--root_dir={run}", *longer).out)
    assert resumed["updates"] > summary["updates"]
    assert metrics(run)[:-1] == rows
    # Twenty steps leave some of the old frames in the ring. A handle holds its frame's CRC.
    assert 0.4 < (saved("data|observation") == frames).all(-1).float().mean() < 1
