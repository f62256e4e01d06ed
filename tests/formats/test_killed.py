"""A migration, a load into a folder or a save may be killed at any point."""

import fcntl
import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import alfbuf
from alfbuf import ReplayBuffer, RingBuffer
from alfbuf.errors import FormatError, StateError
from tests.fixtures import make_bytes
from tests.formats.disks import killed_at_each_line
from tests.formats.samples import contents, make
from tests.released import stories

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

RELEASED = Path(stories.__file__).parent / "version_1"
# Each has a journal that is pending.
every_old_folder = pytest.mark.parametrize(
    "old", [RELEASED / "killed", make_bytes.home_of(2) / "killed"], ids=["version 1", "version 2"]
)
FILES = ["alfbuf.bin", "alfbuf.edits", "alfbuf.json", "alfbuf.live"]


@every_old_folder
def test_a_killed_migration_loses_nothing(tmp_path, old):
    def prepare(name):
        return shutil.copytree(old, tmp_path / str(name))

    whole = alfbuf.load(prepare("whole")).state_dict()
    names = {"_reopen", "_migrate", "fill_added_arrays", "publish_draft", "recover"}
    for folder in killed_at_each_line(prepare, alfbuf.load, names):
        found = alfbuf.load(folder).state_dict()
        assert found["state|settings"].tolist() == [-1] * 16
        torch.testing.assert_close(found, whole, rtol=0, atol=0)
        manifest = json.loads((folder / "alfbuf.json").read_text())
        added = {f"alfbuf.{it['block']}.bin" for it in manifest["arrays"].values() if "block" in it}
        assert manifest["version"] == 3
        assert set(os.listdir(folder)) == {*FILES, *added}


@every_old_folder
def test_a_folder_that_an_older_release_has_open_is_not_migrated(tmp_path, old):
    folder = shutil.copytree(old, tmp_path / "folder")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    with (folder / "alfbuf.bin").open("rb") as block:
        fcntl.flock(block, fcntl.LOCK_SH)
        with pytest.raises(StateError, match="another release"):
            alfbuf.load(folder)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_a_killed_load_leaves_no_buffer_or_a_whole_one(tmp_path):
    def load(folder):
        return alfbuf.load(tmp_path / "file", path=folder)

    make(ReplayBuffer, range(6)).save(tmp_path / "file")
    names = {"filling", "_create", "fill", "fill_on_disk", "publish_draft"}
    for folder in killed_at_each_line(lambda number: tmp_path / str(number), load, names):
        try:
            buffer = alfbuf.load(folder)
        except (FormatError, FileNotFoundError):
            buffer = load(folder)
        assert contents(buffer) == contents(alfbuf.load(folder)) == [2, 3, 4, 5]
        assert sorted(os.listdir(folder)) == FILES


def test_the_next_save_removes_what_killed_ones_left(tmp_path):
    def prepare(number):
        (tmp_path / str(number)).mkdir()
        (tmp_path / str(number) / "notes.0123abcd.partial").touch()  # the user's own
        return tmp_path / str(number)

    buffer = make(RingBuffer, [1])
    for home in killed_at_each_line(prepare, lambda at: buffer.save(at / "file"), {"replacing"}):
        buffer.save(home / "next")
        assert set(os.listdir(home)) - {"file"} == {"next", "notes.0123abcd.partial"}


def test_a_save_leaves_one_that_is_under_way_alone(tmp_path, monkeypatch):
    def save_meanwhile(descriptor):
        monkeypatch.undo()
        make(RingBuffer, [2]).save(tmp_path / "file")

    monkeypatch.setattr(os, "fsync", save_meanwhile)
    make(RingBuffer, [1]).save(tmp_path / "file")
    assert (os.listdir(tmp_path), contents(alfbuf.load(tmp_path / "file"))) == (["file"], [1])
