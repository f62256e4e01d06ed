"""What was stored with the default `max_bytes` opens whole, and then has room that grows."""

import json
import shutil

import numpy as np
import pytest
import torch

import alfbuf
from alfbuf import TextSpec
from tests.fixtures.make_grown import build, episode, home_of
from tests.formats.disks import killed_at_each_line


def assert_holds(buffer, env, first, numbers):
    rows = buffer.get_field(None, env, first + np.arange(2 * len(numbers)))
    noise = np.concatenate([episode(number)["observation"] for number in numbers])
    assert rows["reward"].tolist()[::2] == numbers
    assert np.array_equal(rows["observation"], noise)


def from_state_dict(home, buffer):
    buffer.load_state_dict(torch.load(home / "state_dict.pt", weights_only=True))
    return buffer


OLD_ROUTES = {
    "file": lambda home: alfbuf.load(home / "buffer.safetensors"),
    "folder": lambda home: alfbuf.load(home / "folder"),
    "constructor": lambda home: build(4, path=home / "folder"),
    "state_dict": lambda home: from_state_dict(home, build(4)),
}


@pytest.mark.parametrize("route", OLD_ROUTES)
def test_version_2(route, tmp_path):
    buffer = OLD_ROUTES[route](shutil.copytree(home_of(2), tmp_path / "copy"))
    assert_holds(buffer, 0, 2, [2, 4])
    assert_holds(buffer, 1, 0, [1, 3])
    buffer.add_field("note", TextSpec(), "more than the old default could hold" * 10_000)
    assert len(buffer) == 8
    assert_holds(buffer, 0, 2, [2, 4])


def test_a_room_that_was_given_stays_even_if_it_equals_the_old_default(tmp_path):
    folder = shutil.copytree(home_of(2) / "folder", tmp_path / "folder")
    room = json.loads((folder / "alfbuf.json").read_text())["buffer"]["max_bytes"]
    build(4, path=folder, max_bytes=room)
    assert alfbuf.load(folder).max_bytes == room


def test_a_killed_migration_of_the_room_loses_nothing(tmp_path):
    def prepare(number):
        return shutil.copytree(home_of(2) / "folder", tmp_path / str(number))

    names = {"_migrate", "fill_added_arrays", "publish_draft"}
    for folder in killed_at_each_line(prepare, alfbuf.load, names):
        buffer = alfbuf.load(folder)
        assert_holds(buffer, 0, 2, [2, 4])
        assert_holds(buffer, 1, 0, [1, 3])
        assert json.loads((folder / "alfbuf.json").read_text())["buffer"]["max_bytes"] is None


NEW_ROUTES = {
    "file": OLD_ROUTES["file"],
    "folder": OLD_ROUTES["folder"],
    "state_dict": lambda home: from_state_dict(home, build(None, {"note": TextSpec()})),
}


@pytest.mark.parametrize("route", NEW_ROUTES)
def test_version_3(route, tmp_path):
    buffer = NEW_ROUTES[route](shutil.copytree(home_of(3), tmp_path / "copy"))
    assert (buffer.max_length, buffer.metadata) == (None, {"fps": 30})
    assert buffer.list_episodes().begins.tolist() == [2, 4, 0, 2]
    assert_holds(buffer, 0, 2, [2, 4])
    assert_holds(buffer, 1, 0, [1, 3])
    assert buffer.get_field("note", 1, [0, 1]) == ["edited", "new"]
