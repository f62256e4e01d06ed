"""Paths mean what their users mean, and a save ruins no folder."""

import os
import shutil

import pytest

import alfbuf
from alfbuf import RingBuffer
from alfbuf.errors import FormatError, InvalidValueError, StateError
from alfbuf.files.inspection import describe
from tests.formats.samples import contents, make


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    for name in ("home", "current"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "current")
    make(RingBuffer, [1], path="~/replay").save("~/file")
    alfbuf.load("~/file", path="~/loaded")
    alfbuf.load("~/replay", num_environments=2, path="~/wider")
    for path in ("~/replay", "~/file", "~/loaded"):
        assert contents(alfbuf.load(path)) == [1]
        assert "steps: 1 of" in describe(path)
    assert sorted(os.listdir(tmp_path / "home")) == ["file", "loaded", "replay", "wider"]
    assert os.listdir() == []


@pytest.mark.parametrize("name", ["alfbuf.bin", "alfbuf.json", "alfbuf.edits", "alfbuf.live"])
def test_a_save_onto_a_file_of_a_folder_is_refused(tmp_path, name):
    own = make(RingBuffer, [1], path=tmp_path / "own")
    make(RingBuffer, [2], path=tmp_path / "other")
    (tmp_path / "to a folder").symlink_to("other")
    (tmp_path / "to a file").symlink_to(f"to a folder/{name}")
    before = {file: file.read_bytes() for file in tmp_path.glob("o*/*")}
    for target in (f"own/{name}", f"other/{name}", f"to a folder/{name}", "to a file"):
        with pytest.raises(InvalidValueError, match="a file of a buffer's folder"):
            own.save(tmp_path / target)
    assert {file: file.read_bytes() for file in tmp_path.glob("o*/*")} == before


def test_a_save_onto_a_block_that_lies_elsewhere_is_refused(tmp_path):
    make(RingBuffer, [1], path=tmp_path / "own")
    (tmp_path / "own" / "alfbuf.bin").rename(tmp_path / "block")
    (tmp_path / "own" / "alfbuf.bin").symlink_to(tmp_path / "block")
    with pytest.raises(InvalidValueError, match="a file of a buffer's folder"):
        make(RingBuffer).save(tmp_path / "own" / "alfbuf.bin")
    with pytest.raises(InvalidValueError, match="a file of a buffer's folder"):
        alfbuf.load(tmp_path / "own").save(tmp_path / "block")


def test_other_saves_in_or_like_a_folder_pass(tmp_path):
    buffer = make(RingBuffer, [1], path=tmp_path / "own")
    for target in ("own/backup", "alfbuf.bin", "alfbuf.bin"):
        buffer.save(tmp_path / target)
        assert contents(alfbuf.load(tmp_path / target)) == [1]


def test_an_absolute_path_reaches_a_folder_named_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    make(RingBuffer, [1], path=tmp_path / "~" / "replay")
    assert contents(alfbuf.load(os.path.abspath("~/replay"))) == [1]
    assert os.listdir() == ["~"]


def test_loading_a_folder_with_its_own_seed_continues_its_draws(tmp_path):
    def numbers(**options):
        buffer = alfbuf.DataBuffer(alfbuf.TensorSpec(()), 100, seed=7, **options)
        buffer.add_batch([*range(100)])
        return buffer

    in_memory = numbers()
    on_disk = numbers(path=tmp_path)
    for _ in range(2):
        assert on_disk.get_batch(8).tolist() == in_memory.get_batch(8).tolist()
        loaded = alfbuf.load(tmp_path, seed=7)
        assert loaded.get_batch(8).tolist() == in_memory.get_batch(8).tolist()
    assert alfbuf.load(tmp_path, seed=8).get_batch(8).tolist() != in_memory.get_batch(8).tolist()


@pytest.mark.parametrize("name", ["file", "file/folder"])
def test_a_path_that_names_a_file_is_refused(tmp_path, name):
    make(RingBuffer, [1]).save(tmp_path / "file")
    with pytest.raises(InvalidValueError, match=r"must name a folder.*alfbuf\.load"):
        make(RingBuffer, path=tmp_path / name)
    assert contents(alfbuf.load(tmp_path / "file")) == [1]


def test_a_folder_without_its_block_says_so(tmp_path):
    make(RingBuffer, [1], path=tmp_path)
    (tmp_path / "alfbuf.bin").unlink()
    with pytest.raises(FormatError, match=r"alfbuf\.bin, which holds the rows, is missing"):
        alfbuf.load(tmp_path)


@pytest.mark.skipif(os.name == "nt", reason="Windows keeps a mapped file")
def test_a_flush_raises_once_the_folder_is_deleted_and_the_rows_can_still_be_saved(tmp_path):
    buffer = make(RingBuffer, [1], path=tmp_path / "folder")
    (tmp_path / "folder").rename(tmp_path / "moved")
    buffer.flush()
    shutil.rmtree(tmp_path / "moved")
    with pytest.raises(StateError, match="was deleted"):
        buffer.flush()
    buffer.save(tmp_path / "file")
    assert contents(alfbuf.load(tmp_path / "file")) == [1]
