"""Files of each stored format, as earlier releases wrote them."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import alfbuf
from alfbuf.errors import FormatError
from alfbuf.files.inspection import describe
from alfbuf.formats import migrations
from alfbuf.replay import Map, Prioritized
from tests.fixtures import make_bytes, make_formats
from tests.formats.test_damage import rewrite

VERSION_1 = Path(make_formats.__file__).parent / "version_1"


@pytest.fixture
def home(tmp_path):
    """A copy, since opening a folder writes to it."""
    shutil.copytree(VERSION_1.with_name("version_2") / "folder", tmp_path / "copy" / "folder 2")
    return shutil.copytree(VERSION_1, tmp_path / "copy", dirs_exist_ok=True)


@pytest.mark.parametrize("name", ["state_dict.pt", "buffer.safetensors", "folder", "folder 2"])
def test_it_opens(engine_name, home, name):
    if name == "state_dict.pt":
        buffer = make_formats.build()
        buffer.load_state_dict(torch.load(home / name, weights_only=True))
    else:
        buffer = alfbuf.load(home / name)
    assert buffer.data_spec == make_formats.SPEC
    assert buffer.state_dict()["state|drawn"] == 3
    rows, info = buffer.gather_all()
    assert info.positions.tolist() == [2, 0]
    assert rows["action"].tolist() == [[2, 3, 4, 5, 6], [0, 1, 2, 0, 0]]
    assert rows["reward"].tolist() == [[2.5, 3.5, 4.5, 5.5, 6.5], [0.5, 1.5, 2.5, 0, 0]]
    assert buffer.get_episode_begin_position([2, 4, 5, 6], 0).tolist() == [0, 0, 5, 5]

    # The anchors have priorities 3, 4 and 6 in env 0, and 1 and 2 in env 1.
    batch, info = buffer.get_batch(60)
    columns = [batch["observation"]["pixels"], batch["next_observation"]["pixels"]]
    seen = torch.column_stack([*columns, batch["discount"], info.probabilities * 16])
    assert seen.unique(dim=0).tolist() == [
        [0, 2, 0, 3, 0.5, 3],
        [0, 3, 0, 4, 0, 4],
        [0, 5, 0, 6, 0.5, 6],
        [1, 0, 1, 1, 0.5, 1],
        [1, 1, 1, 2, 0.5, 2],
    ]
    # The limiter allows 2 * (10 - 2) + 50 anchors, and 63 are drawn.
    assert (buffer.can_sample(3), buffer.can_sample(4)) == (True, False)


@pytest.mark.parametrize("name", ["buffer.safetensors", "folder", "folder 2"])
def test_it_is_described(home, name):
    report = describe(home / name)
    assert "steps: 8 of 2 x 5 (80.0%); from 3 to 5 an env" in report
    assert "episodes: 3 stored" in report


def test_a_file_is_written_byte_for_byte_as_its_sample(tmp_path):
    sample = make_bytes.home_of(make_bytes.VERSIONS[-1]) / "buffer.safetensors"
    buffer = alfbuf.load(sample)
    buffer.continue_episodes()
    buffer.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == sample.read_bytes()


def test_each_format_keeps_the_settings(tmp_path):
    buffer = make_formats.build(path=tmp_path / "folder")
    buffer.internals.store.state["settings"][15] = 0.75
    buffer.save(tmp_path / "file")
    restored = make_formats.build()
    restored.load_state_dict(buffer.state_dict())
    del buffer
    reshaped = alfbuf.load(tmp_path / "file", num_environments=1)
    for found in (restored, reshaped, *map(alfbuf.load, [tmp_path / "file", tmp_path / "folder"])):
        assert found.state_dict()["state|settings"].tolist() == [-1] * 15 + [0.75]


def test_only_older_versions_may_lack_the_settings(tmp_path):
    home = shutil.copytree(make_bytes.home_of(2), tmp_path / "copy")
    state = torch.load(home / "state_dict.pt", weights_only=True)
    with pytest.raises(FormatError, match="settings"):
        make_bytes.build().load_state_dict(state | {"state|version": torch.tensor(3)})

    file = home / "buffer.safetensors"
    rewrite(file, lambda entries, *_: entries["__metadata__"].update(version="3"))
    manifest = home / "folder" / "alfbuf.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 3}))
    for path in (file, manifest.parent):
        with pytest.raises(FormatError, match="metadata"):  # the first that they lack
            alfbuf.load(path)

    folder = shutil.copytree(make_bytes.home_of(3) / "folder", tmp_path / "newer")
    listed = json.loads((folder / "alfbuf.json").read_text())
    del listed["arrays"]["state|settings"]
    (folder / "alfbuf.json").write_text(json.dumps(listed))
    with pytest.raises(FormatError, match="settings"):
        alfbuf.load(folder, selector=Prioritized(alpha=0.1))


@pytest.mark.filterwarnings("ignore:the state_dict lacks")
@pytest.mark.parametrize("version", [1, 2, 3])
def test_only_version_1_may_lack_the_parameters_of_a_transform(version):
    spec = alfbuf.TensorSpec((2,))
    buffer = alfbuf.ReplayBuffer(spec, 1, transforms=[Map(torch.nn.Linear(2, 2))])
    state = {"replay.state|version": torch.tensor(version)}
    migrations.keep_unsaved_transforms(buffer, state, "replay.")
    assert ("replay.transform0.weight" in state) == (version == 1)


def test_rings_that_are_time_major_in_memory_are_stored_as_any_other(engine_name, tmp_path):
    def build(**options):
        return alfbuf.RingBuffer(alfbuf.TensorSpec((2,)), 256, 3, **options)

    buffer = build(path=tmp_path / "folder")
    steps = torch.rand(256, 4, 2)
    assert not buffer.get_buffer("data|").is_contiguous()
    buffer.extend(steps)
    buffer.save(tmp_path / "file")
    assert safetensors.torch.load_file(tmp_path / "file")["data|"].equal(steps[:, 1:].flatten(0, 1))
    assert describe(tmp_path / "folder").split()[-3:] == describe(tmp_path / "file").split()[-3:]
    with buffer.frozen():
        safetensors.torch.save_model(buffer, tmp_path / "model")
    other = build()
    safetensors.torch.load_model(other, tmp_path / "model")
    for found in (other, alfbuf.load(tmp_path / "file"), alfbuf.load(tmp_path / "folder")):
        assert found.dequeue(n=3).equal(steps[:, 1:])
