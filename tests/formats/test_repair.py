"""Damage to a folder's flushed rows raises, and `repair` keeps what is whole."""

import json
import os
import random
import shutil

import numpy as np
import pytest

import alfbuf
from alfbuf import CompressedSpec, ReplayBuffer, RingBuffer, TensorSpec, TextSpec
from alfbuf.errors import FormatError, InvalidValueError, StateError
from tests.fixtures import make_bytes
from tests.formats.disks import Disk, killed_at_each_line
from tests.formats.samples import FLAG, NUMBER

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SPEC = {"x": NUMBER, "terminated": FLAG, "truncated": FLAG}
WITH_BYTES = SPEC | {"words": TextSpec(), "frame": CompressedSpec(TensorSpec((9,), "int64"))}
TENS = [[*range(first, first + 10)] for first in range(0, 100, 10)]


def write_folder(path, episodes=TENS, max_length=100, spec=SPEC, layout="no_final"):
    """Each row's "x" is its position. The folder is left as a restart would find it."""
    options = {"max_bytes": 20_000} if "words" in spec else {}
    buffer = ReplayBuffer(spec, 1, max_length, episodes=layout, path=path, **options)
    for episode in episodes:
        last_step = episode[-2 if layout == "next_step" else -1]
        for x in episode:
            step = {"x": x, "terminated": x == last_step, "truncated": False}
            step |= {"words": f"row {x}", "frame": [x] * 9}
            buffer.add({name: step[name] for name in spec})
    buffer.flush()
    del buffer
    (path / "alfbuf.live").unlink()
    return path


def damage(path, key, index):
    """Flips a bit in one item of an array, going by the manifest alone."""
    listed = json.loads((path / "alfbuf.json").read_text())["arrays"][key]
    item_bytes = np.dtype(listed["dtype"]).itemsize * int(np.prod(listed["shape"][2:]))
    np.memmap(path / "alfbuf.bin", np.uint8)[listed["offset"] + index * item_bytes] ^= 1


def episodes_in(buffer):
    found = []
    for begin in buffer.list_episodes().begins.tolist():
        rows = buffer.get_episode(0, begin)[0]
        found.append(rows["x"].tolist())
        if "words" in rows:
            assert rows["words"] == [f"row {x}" for x in found[-1]]
            assert rows["frame"].tolist() == [[x] * 9 for x in found[-1]]
    return found


def files_of(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


@pytest.mark.parametrize(
    ("max_length", "row"),
    [(1024, 0), (1024, 50), (1024, 97), (100, 0), (100, 2), (100, 32), (100, 97), (100, 99)],
)
def test_one_damaged_row_raises_and_a_repair_keeps_the_other_episodes(tmp_path, max_length, row):
    write_folder(tmp_path, max_length=max_length)
    damage(tmp_path, "data|x", row)
    before = files_of(tmp_path)
    with pytest.raises(FormatError, match=f"row {row} of env 0 .* repair=True"):
        alfbuf.load(tmp_path)
    with pytest.raises(FormatError, match="repair=True"):
        ReplayBuffer(SPEC, 1, max_length, episodes="no_final", path=tmp_path)
    assert files_of(tmp_path) == before
    whole = [episode for episode in TENS if row not in episode]
    # An episode that lost only its first rows stays, as if those had been overwritten.
    wanted = [TENS[0][1:], *whole] if row == 0 else whole
    assert episodes_in(alfbuf.load(tmp_path, repair=True)) == wanted
    (tmp_path / "alfbuf.live").unlink()
    assert episodes_in(alfbuf.load(tmp_path)) == wanted


@pytest.mark.parametrize("layout", ["no_final", "next_step"])
@pytest.mark.parametrize("seed", range(15))
def test_after_any_damage_a_repair_keeps_just_the_whole_episodes(tmp_path, layout, seed):
    rng = random.Random(seed)
    stops = np.cumsum([rng.randint(2, 5) for _ in range(30)]).tolist()
    episodes = [[*range(first, stop)] for first, stop in zip([0, *stops], stops, strict=False)]
    max_length = rng.choice([50, 200])
    path = write_folder(tmp_path / "folder", episodes, max_length, WITH_BYTES, layout)
    oldest = max(stops[-1] - max_length, 0)
    broken = set()
    for key in rng.sample(["data|x", "data|words", "state|episode_tags", "folder|checksums"], 3):
        first = rng.randrange(oldest + 1, stops[-1])
        for row in range(first, min(first + rng.choice([1, 1, 8]), stops[-1])):
            damage(path, key, row % max_length)
            broken.add(row)
    number = rng.choice([n for n, episode in enumerate(episodes, 1) if episode[0] > oldest])
    damage(path, "state|episode_starts", number % max_length)
    broken.update(episodes[number - 1])

    wanted = [[x for x in each if x >= oldest] for each in episodes if broken.isdisjoint(each)]
    wanted = [each for each in wanted if len(each) > (layout == "next_step")]
    buffer = alfbuf.load(path, repair=True)
    assert episodes_in(buffer) == wanted
    assert set(buffer.get_batch(200)[0]["x"].tolist()).isdisjoint(broken)
    assert set(buffer.gather_all()[0]["x"].ravel().tolist()).isdisjoint(broken)
    buffer.save(tmp_path / "file")
    assert episodes_in(alfbuf.load(tmp_path / "file")) == wanted
    assert episodes_in(alfbuf.load(shutil.copytree(path, tmp_path / "copy"))) == wanted


def test_a_damaged_value_of_bytes_and_an_edit_in_the_log(tmp_path):
    path = write_folder(tmp_path, max_length=200, spec=WITH_BYTES)
    alfbuf.load(path).set_field("x", 0, 95, 95)
    block = (path / "alfbuf.bin").read_bytes()
    (path / "alfbuf.bin").write_bytes(block.replace(b"row 45", b"cow 45"))
    assert episodes_in(alfbuf.load(path, repair=True)) == TENS[:4] + TENS[5:]


def test_without_episodes_a_repair_keeps_the_longest_run(tmp_path):
    buffer = RingBuffer({"x": NUMBER}, 1, 100, path=tmp_path)
    buffer.extend({"x": [[*range(100)]]})
    buffer.flush()
    del buffer
    damage(tmp_path, "data|x", 97)
    assert alfbuf.load(tmp_path, repair=True).dequeue(n=97)["x"].tolist() == [[*range(97)]]


def test_rows_that_were_changed_through_a_tensor_are_never_lost(tmp_path):
    path = write_folder(tmp_path)
    alfbuf.load(path).internals.store.registered_tensors()["data|x"].mul_(-1)
    (path / "alfbuf.live").unlink()
    with pytest.raises(FormatError, match="keep_values"):
        alfbuf.load(path)
    buffer = alfbuf.load(path, repair="keep_values")
    assert episodes_in(buffer) == [[-x for x in episode] for episode in TENS]


def test_a_damaged_folder_of_version_2_is_not_migrated_until_it_is_repaired(tmp_path):
    path = shutil.copytree(make_bytes.home_of(2) / "folder", tmp_path / "folder")
    listed = json.loads((path / "alfbuf.json").read_text())["arrays"]["state|cursors"]
    np.memmap(path / "alfbuf.bin", np.int64, "r+", listed["offset"], (5, 2))[1, 0] = 4
    before = files_of(path)
    with pytest.raises(FormatError, match="repair=True"):
        alfbuf.load(path)
    assert files_of(path) == before
    assert alfbuf.load(path, repair=True).list_episodes().begins.tolist() == [2, 6, 0]


@pytest.mark.parametrize("seed", range(12))
def test_a_power_cut_while_flushed_rows_are_overwritten_is_no_damage(tmp_path, monkeypatch, seed):
    """The ring is far longer than the rows that recovery allows for unseen."""
    rng = random.Random(seed)
    disk = Disk(monkeypatch)
    buffer = RingBuffer(TensorSpec((75,), "int64"), 1, 200, path=tmp_path / "live")
    rows = np.arange(300)[None, :, None].repeat(75, 2)
    buffer.extend(rows[:, :200])
    buffer.flush()
    buffer.extend(rows[:, 200:240])
    buffer.internals.store.allocation.sync()  # as the kernel does by itself, now and then
    disk.watch(tmp_path / "live")
    for first in range(240, 280, 8):
        buffer.extend(rows[:, first : first + 8])
        disk.note()
    buffer = alfbuf.load(disk.cut(tmp_path / "image", rng))
    kept = buffer.dequeue(n=len(buffer))[0].unique(dim=1).ravel().tolist()
    assert kept == [*range(kept[0], kept[-1] + 1)] and set(range(80, 240)) <= set(kept)


def test_a_killed_repair_can_be_made_again(tmp_path):
    def prepare(number):
        return shutil.copytree(tmp_path / "damaged", tmp_path / str(number))

    def repair(path):
        return alfbuf.load(path, repair=True)

    damage(write_folder(tmp_path / "damaged", spec=WITH_BYTES), "data|x", 45)
    for path in killed_at_each_line(prepare, repair, {"repair_rows", "_empty_block_0"}):
        assert episodes_in(repair(path)) == TENS[:4] + TENS[5:]
        assert "alfbuf.bin.partial" not in os.listdir(path)


def test_a_repair_that_cannot_be_made_changes_nothing(tmp_path):
    path = write_folder(tmp_path / "folder")
    buffer = alfbuf.load(path)
    buffer.save(tmp_path / "file")
    damage(path, "data|x", 45)
    before = files_of(path)
    with pytest.raises(StateError, match="in use"):
        alfbuf.load(path, repair=True)
    del buffer
    with pytest.raises(InvalidValueError, match="capacity"):
        alfbuf.load(path, repair=True, capacity=3)
    with pytest.raises(InvalidValueError, match="repair must be"):
        alfbuf.load(path, repair="no")
    with pytest.raises(InvalidValueError, match="only a folder"):
        alfbuf.load(tmp_path / "file", repair=True)
    assert files_of(path)["alfbuf.bin"] == before["alfbuf.bin"]


def as_version_2(path):
    """Takes from the manifest what version 2 did not have."""
    manifest = json.loads((path / "alfbuf.json").read_text())
    del manifest["arrays"]["state|settings"], manifest["arrays"]["folder|untouched"]
    (path / "alfbuf.json").write_text(json.dumps(manifest | {"version": 2}))


def add_unflushed(path, rows):
    buffer = alfbuf.load(path)
    for x in rows:
        buffer.add({"x": x, "terminated": False, "truncated": False})
    del buffer
    (path / "alfbuf.live").unlink()


def test_damage_to_a_folder_of_version_2_that_was_flushed_last_raises(tmp_path):
    as_version_2(write_folder(tmp_path))
    damage(tmp_path, "data|x", 25)
    with pytest.raises(FormatError, match="row 25 of env 0"):
        alfbuf.load(tmp_path)
    assert episodes_in(alfbuf.load(tmp_path, repair=True)) == TENS[:2] + TENS[3:]


@pytest.mark.parametrize("is_old", [False, True])
def test_rows_that_are_given_up_are_counted_in_a_warning(tmp_path, caplog, is_old):
    add_unflushed(write_folder(tmp_path), range(100, 105))
    assert not caplog.records
    if is_old:
        as_version_2(tmp_path)
    damage(tmp_path, "data|x", 25)  # so rows 5 to 25 go
    damage(tmp_path, "data|x", 3)  # so rows 103 and 104 go
    assert len(alfbuf.load(tmp_path)) == 77
    [record] = caplog.records
    assert (record.name, record.levelname) == ("alfbuf", "WARNING")
    assert "2 that were not flushed, and 21 flushed ones" in record.message


def test_rows_whose_cursors_missed_the_disk_are_counted_too(tmp_path, caplog):
    write_folder(tmp_path, max_length=1000)
    listed = json.loads((tmp_path / "alfbuf.json").read_text())["arrays"]["state|cursors"]
    cursors = np.memmap(tmp_path / "alfbuf.bin", np.int64, "r+", listed["offset"], 5)
    flushed_cursors = cursors.copy()
    add_unflushed(tmp_path, range(100, 190))
    cursors[:] = flushed_cursors
    assert len(alfbuf.load(tmp_path)) == 100
    assert "90 that were not flushed, and 0 flushed ones" in caplog.text
