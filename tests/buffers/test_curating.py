"""add_field, remove_field, set_fields and compact, on hand-worked cases."""

import collections
import copy
import os
import resource
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import alfbuf
from alfbuf import CompressedSpec, DataBuffer, ReplayBuffer, TensorSpec, TextSpec, errors
from alfbuf.files.inspection import describe
from alfbuf.replay import Normalize, NStep
from tests.buffers.processes.children import Child, shared_integers, until
from tests.faults import FLAG, REAL, STEP, each, isolated, steps
from tests.formats.samples import unchanged

IMAGE = TensorSpec((128, 128), "uint8")


def episodes(**options):
    buffer = ReplayBuffer(STEP, 1, 8, episodes="next_step", transforms=[NStep(1, 0.5)], **options)
    buffer.add_episode(steps([0.0, 1.0, 2.0]))
    return buffer


def on_disk(path):
    return sum(512 * file.stat().st_blocks for file in path.iterdir())


def test_a_field_comes_and_goes_on_either_engine(engine_name):
    buffer = episodes()
    buffer.add_field("labels.score", TensorSpec((2,)), [1, 2])
    buffer.add_field("action", {"grip": FLAG, "turn": REAL}, 1)
    buffer.set_fields(0, 1, {"labels.score": [3, 4], "action.turn": 5})
    batch, _ = buffer.read(0, [0, 1])
    assert batch["labels"]["score"].tolist() == [[1, 2], [3, 4]]
    assert (batch["action"]["turn"].tolist(), batch["action"]["grip"].tolist()) == ([1, 5], [1, 1])
    assert batch["next_observation"].tolist() == [1, 2]
    with pytest.raises(errors.StructureError, match="action"):
        buffer.add_episode(steps([0.0, 1.0]))
    buffer.remove_field("labels.score")
    buffer.remove_field("action")
    assert buffer.data_spec == STEP
    assert [name for name, _ in buffer.named_buffers()] == [f"data|{name}" for name in sorted(STEP)]
    buffer.add_episode(steps([0.0, 1.0]))


def test_an_open_episode_goes_on_after_a_new_field():
    buffer = ReplayBuffer(STEP, 1, None, episodes="next_step")
    step = {"observation": 0, "reward": 0, "terminated": False, "truncated": False}
    buffer.add(step)
    buffer.add_field("label", REAL)
    buffer.add(step | {"label": 1})
    assert buffer.list_episodes().lengths.tolist() == [2]


def test_keys_with_dots_get_another():
    items = DataBuffer({"observation.state": REAL}, 2)
    items.add_field("observation.depth", REAL)
    assert [*items.data_spec] == ["observation.state", "observation.depth"]
    items.remove_field("observation.state")
    assert [*items.data_spec] == ["observation.depth"]


def test_normalize_counts_a_new_part_of_the_observation():
    spec = {"observation": {"x": REAL}, "terminated": FLAG, "truncated": FLAG}
    buffer = ReplayBuffer(spec, 1, None, episodes="no_final", transforms=[Normalize()])
    buffer.add_episode({"observation": {"x": [1, 3]}, "terminated": [0, 1], "truncated": [0, 0]})
    buffer.get_batch(1)
    buffer.add_field("observation.a", REAL)
    buffer.set_field("observation.a", 0, [0, 1], [30, 10])
    seen = buffer.read(0, [0, 1])[0]["observation"]
    assert (seen["a"].tolist(), seen["x"].tolist()) == ([1, -1], [-1, 1])


Pair = collections.namedtuple("Pair", "a b")
REFUSED = {
    "already": lambda it: it.add_field("reward", REAL),
    "a field's name": lambda it: it.add_field("", REAL),
    "expected a TensorSpec": lambda it: it.add_field("x", (3,)),
    "has no fields": lambda it: it.add_field("x", {}),
    "fill of 'x'": lambda it: it.add_field("x", TensorSpec((), "uint8"), -1),
    "expected a str": lambda it: it.add_field("x", TextSpec(), 1),
    "no field 'x'": lambda it: it.remove_field("x"),
    "needs the field 'terminated'": lambda it: it.remove_field("terminated"),
    "needs the field 'reward'": lambda it: it.remove_field("reward"),
    "where episodes end": lambda it: it.set_fields(0, 0, {"reward": 9, "truncated": True}),
    "observation.*shape": lambda it: it.set_fields(0, 0, {"reward": 9, "observation": [1, 2]}),
    "a dict of values": lambda it: it.set_fields(0, 0, [1]),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_change_is_named_and_changes_nothing(cause, tmp_path):
    buffer = episodes(path=tmp_path)
    files = sorted(os.listdir(tmp_path))
    with unchanged(buffer), pytest.raises(errors.AlfbufError, match=cause):
        REFUSED[cause](buffer)
    assert sorted(os.listdir(tmp_path)) == files


def test_a_field_cannot_be_set_twice_or_be_added_to_a_tuple():
    items = DataBuffer({"pair": Pair(REAL, REAL)}, 2)
    items.add_batch({"pair": Pair([0], [0])})
    with pytest.raises(errors.InvalidValueError, match=r"'pair\.a' twice"):
        items.set_fields(0, 0, {"pair": Pair(1, 2), "pair.a": 3})
    with pytest.raises(errors.UnsupportedError, match="only a dict"):
        items.add_field("pair.c", REAL)


def test_fields_stay_while_another_buffer_has_the_folder_open(tmp_path):
    buffer = episodes(path=tmp_path)
    other = alfbuf.load(tmp_path)
    with pytest.raises(errors.StateError, match="open in another buffer"):
        buffer.add_field("label", REAL)
    del buffer
    with other.frozen(), pytest.raises(errors.StateError, match="inside frozen"):
        other.add_field("label", REAL)
    other.add_field("label", REAL, 2)
    assert alfbuf.load(tmp_path).get_field("label", 0, 1) == 2


def test_a_child_cannot_write_rows_that_lack_a_new_field():
    buffer = episodes(allow_multiprocess=True)
    has_changed = shared_integers(1)

    def write():
        until(lambda: has_changed[0])
        buffer.add_episode(steps([0.0, 1.0]))

    with Child(write) as child:
        buffer.add_field("label", REAL)
        has_changed[0] = True
        with pytest.raises(errors.StateError, match="got other fields"):
            child.result()
    assert len(buffer) == 3


def test_a_field_that_finds_no_room_leaves_the_folder_as_it_was(tmp_path):
    def run():
        buffer = episodes(path=tmp_path)
        files = sorted(os.listdir(tmp_path))
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, resource.RLIM_INFINITY))
        with unchanged(buffer), pytest.raises(errors.NoSpaceError):
            buffer.add_field("depth", TensorSpec((2**20,)))
        assert sorted(os.listdir(tmp_path)) == files
        buffer.add_field("label", REAL)

    isolated(run)


def test_a_new_field_leaves_the_images_where_they_are(tmp_path):
    items = DataBuffer({"image": IMAGE}, None, path=tmp_path)
    items.add_batch({"image": np.ones((100, *IMAGE.shape), np.uint8)})
    inode = max(map(os.stat, tmp_path.iterdir()), key=lambda status: status.st_size).st_ino
    items.add_field("label", REAL)
    assert inode in [file.stat().st_ino for file in tmp_path.iterdir()]
    before = on_disk(tmp_path)
    items.remove_field("image")
    assert before - on_disk(tmp_path) >= 100 * IMAGE.numel


@each("spec", {"fixed": IMAGE, "lz4": CompressedSpec(IMAGE, "lz4")})
@pytest.mark.parametrize("envs", [1, 2])
def test_compact_gives_the_disk_back_for_good(spec, envs, tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (100, *IMAGE.shape), np.uint8)
    layout = alfbuf.replay.Episodes("no_final", truncated=None)
    buffer = ReplayBuffer(
        {"image": spec, "terminated": FLAG}, envs, None, episodes=layout, path=tmp_path
    )
    buffer.extend(
        {"image": np.stack([images] * envs), "terminated": [np.arange(100) % 10 == 9] * envs}
    )
    before = on_disk(tmp_path)
    buffer.drop_episodes(np.arange(envs)[:, None], np.arange(10, 90))
    buffer.compact()
    del buffer
    os.remove(tmp_path / "alfbuf.live")
    buffer = alfbuf.load(tmp_path)
    assert before - on_disk(tmp_path) > 0.95 * envs * 80 * IMAGE.numel
    kept = np.r_[0:10, 90:100]
    assert np.array_equal(buffer.get_field("image", envs - 1, kept), images[kept])


def test_nothing_that_was_replaced_is_left_in_a_checkpoint_or_after_compact(tmp_path):
    texts = DataBuffer(TextSpec(), None, path=tmp_path / "folder")
    texts.add_batch(["one", "a secret", "three"])
    texts.set_field(None, 0, 1, "two")
    texts.save(tmp_path / "file")
    with texts.frozen():
        torch.save(texts.state_dict(), tmp_path / "state")
    assert texts.bytes_in_use == 19
    texts.compact()
    assert (texts.bytes_in_use, texts.get_all()) == (11, ["one", "two", "three"])
    assert not [it for it in tmp_path.rglob("*") if it.is_file() and b"secret" in it.read_bytes()]


def test_an_edit_takes_from_a_given_room_as_a_write_does():
    texts = DataBuffer(TextSpec(), 8, max_bytes=12)
    texts.add_batch(["aaa", "bbb", "ccc"])
    texts.set_field(None, 0, 1, "BB")
    assert texts.get_all() == ["aaa", "BB", "ccc"]
    texts.set_field(None, 0, 2, "CC")
    assert texts.get_all() == ["BB", "CC"]
    with pytest.raises(errors.InvalidValueError, match="never fit"):
        texts.set_field(None, 0, 2, "C" * 13)
    texts.add_batch(["dd"])
    assert texts.get_all() == ["BB", "CC", "dd"]
    texts.add_batch(["e"])  # the second row starts where it did, at 3
    assert texts.get_all() == ["CC", "dd", "e"]


def test_nothing_takes_back_the_pages_that_compact_freed():
    """On a tmpfs a read would, and if that is full, it would be a bus error."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        path = Path(name)
        spec = {"image": IMAGE, "depth": IMAGE, "task": TextSpec(), "terminated": FLAG}
        layout = alfbuf.replay.Episodes("no_final", truncated=None)
        buffer = ReplayBuffer(spec, 1, None, episodes=layout, path=path)
        images = np.ones((1, 100, *IMAGE.shape), np.uint8)
        ends = [np.arange(100) % 10 == 9]
        buffer.extend({"image": images, "depth": images, "task": [["a"] * 100], "terminated": ends})
        buffer.drop_episodes(0, np.arange(10, 90))
        buffer.compact()
        before = on_disk(path)
        assert buffer.gather_all()[0]["image"].sum() == 20 * IMAGE.numel
        assert buffer.state_dict()["data|image"].sum() == 20 * IMAGE.numel
        assert len(copy.deepcopy(buffer).list_episodes().begins) == 2
        buffer.compact()
        del buffer
        os.remove(path / "alfbuf.live")
        assert "dropped steps: 80" in describe(path)
        alfbuf.load(path)
        assert on_disk(path) < before + IMAGE.numel


def test_the_statistics_of_a_growing_buffer_follow_drops_and_corrections():
    spec = {"observation": REAL, "terminated": FLAG, "truncated": FLAG}
    buffer = ReplayBuffer(spec, 1, None, episodes="no_final", transforms=[Normalize()])
    for values in [1, 3], [1e6, 2e6]:
        buffer.add_episode({"observation": values, "terminated": [0, 1], "truncated": [0, 0]})
    buffer.get_batch(1)
    buffer.drop_episodes(buffer.list_episodes().select(1))
    assert buffer.read(0, [0, 1])[0]["observation"].tolist() == [-1, 1]
    buffer.set_field("observation", 0, [0, 1], [3000, 1000])
    assert buffer.read(0, [0, 1])[0]["observation"].tolist() == [1, -1]


def test_the_episode_of_a_killed_recorder_is_listed_as_cut(tmp_path):
    step = {"observation": 0, "reward": 0, "terminated": False, "truncated": False}
    episodes(path=tmp_path).add(step)
    buffer = alfbuf.load(tmp_path)
    assert buffer.list_episodes().is_cut.tolist() == [False, True]
    buffer.continue_episodes()
    assert buffer.list_episodes().is_cut.tolist() == [False, False]


def test_a_dict_gives_each_new_leaf_its_own_fill():
    items = DataBuffer({"x": REAL}, 2)
    items.add_batch({"x": [0]})
    items.add_field("label", {"score": REAL, "by": TextSpec()}, {"score": 2, "by": "model"})
    label = items.get_all()["label"]
    assert (label["score"].tolist(), label["by"]) == ([2], ["model"])
