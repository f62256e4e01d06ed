"""Buffers with `path`."""

import contextlib
import itertools
import json
import os
import random
import resource
import shutil
import time

import numpy as np
import pytest

import alfbuf
from alfbuf import Queue, ReplayBuffer, RingBuffer
from alfbuf.buffers.storage import Storage
from alfbuf.errors import FormatError, InvalidValueError, NoSpaceError, UnsupportedError
from alfbuf.replay import Uniform
from tests.checkpoints.samples import NUMBER, SPEC, contents, every_class, make, write
from tests.conftest import use_twin
from tests.processes.children import Child, die, holder, in_child, shared_integers, until

pytestmark = pytest.mark.usefixtures("twin")


@every_class
def test_it_reopens_by_the_constructor_and_by_load(kind, tmp_path):
    folder = tmp_path / "new" / "folder"
    make(kind, range(5), path=str(folder))
    make(kind, [5], path=folder)
    buffer = alfbuf.load(folder)
    assert (type(buffer), contents(buffer)) == (kind, [2, 3, 4, 5])
    assert "on disk" in repr(buffer)
    assert sorted(os.listdir(folder)) == ["alfbuf.bin", "alfbuf.json"]
    assert (folder / "alfbuf.bin").stat().st_size == buffer.nbytes


def test_processes_that_share_nothing_create_and_fill_it_together(tmp_path):
    go = shared_integers(1)

    def open_and_write(first, twin):
        until(lambda: go[0])
        with use_twin(twin):
            make(ReplayBuffer, range(first, first + 50), capacity=200, path=tmp_path)

    with contextlib.ExitStack() as stack:
        jobs = zip(range(0, 200, 50), ["plain", os.environ["ALFBUF_KERNELS"]] * 2, strict=True)
        children = [stack.enter_context(Child(open_and_write, *job)) for job in jobs]
        go[0] = 1
        for child in children:
            child.result()
    assert sorted(contents(alfbuf.load(tmp_path))) == [*range(200)]


def test_a_waiter_is_woken_through_the_folder(tmp_path):
    Queue(NUMBER, 1, path=tmp_path)
    is_open = shared_integers(1)

    def consume():
        items, is_open[0] = alfbuf.load(tmp_path), 1
        return [*map(int, items)]

    with Child(consume) as consumer:
        until(lambda: is_open[0])
        items = alfbuf.load(tmp_path)
        for number in range(3):
            items.put(number)
        items.close()
        assert consumer.result() == [0, 1, 2]


def test_a_newcomer_disturbs_neither_the_lock_nor_the_episodes(tmp_path):
    buffer = make(ReplayBuffer, [0], path=tmp_path)
    with holder(buffer.frozen()):
        assert not in_child(lambda: alfbuf.load(tmp_path).frozen().acquire(False))
    write(buffer, 1)
    assert buffer.get_episode_begin_position(1, 0) == 0


def test_stop_and_close_last_only_while_someone_has_it_open(tmp_path):
    items = Queue(NUMBER, 1, path=tmp_path)
    items.close()
    items.stop()
    del items
    assert alfbuf.load(tmp_path).enqueue([1], blocking=True)


def test_after_a_kill_every_acknowledged_write_is_there(tmp_path):
    acknowledged, rng = shared_integers(1), random.Random(0)

    def keep_writing():
        buffer = make(ReplayBuffer, capacity=16, path=tmp_path)
        for number in itertools.count(int(buffer.get_current_position())):
            write(buffer, number)
            acknowledged[0] = number + 1
            _, info = buffer.get_batch(2)
            buffer.update_priority(0, info.positions, 1 + info.positions % 2)

    for _ in range(10):
        wanted = acknowledged[0] + 16
        with Child(keep_writing):
            until(lambda wanted=wanted: acknowledged[0] > wanted)
            time.sleep(rng.uniform(0, 0.002))
        numbers = contents(alfbuf.load(tmp_path))
        assert numbers[-1] + 1 - acknowledged[0] in (0, 1)
        assert numbers[-15:] == [*range(numbers[-1] - 14, numbers[-1] + 1)]


def test_a_lock_that_was_held_when_the_machine_stopped_is_free(tmp_path):
    buffer = make(ReplayBuffer, range(6), path=tmp_path / "live")
    buffer.flush()
    with buffer.frozen():
        shutil.copytree(tmp_path / "live", tmp_path / "image")
    assert in_child(lambda: contents(alfbuf.load(tmp_path / "image"))) == [2, 3, 4, 5]


def test_a_sum_tree_from_before_a_power_cut_is_not_trusted(tmp_path):
    """Pages reach the disk in any order: here the tree's did, and the counter of opens did not."""
    make(ReplayBuffer, [0, 1], path=tmp_path)
    buffer = alfbuf.load(tmp_path)
    buffer.get_batch(1)
    buffer._ring.state["priorities"][0] = 0
    buffer._ring.state["signals"][-1] -= 1
    del buffer
    assert alfbuf.load(tmp_path).get_batch(30)[0]["type"].tolist() == [1] * 30


def test_flush_syncs_the_block_while_no_write_is_under_way(tmp_path, monkeypatch):
    buffer, synced, fsync = make(RingBuffer, [1], path=tmp_path), [], os.fsync

    def record(descriptor):
        fsync(descriptor)
        synced.append((os.readlink(f"/proc/self/fd/{descriptor}"), buffer.frozen().held()))

    monkeypatch.setattr(os, "fsync", record)
    make(RingBuffer, allow_multiprocess=True).flush()
    assert not synced
    buffer.flush()
    assert synced[-1] == (str(tmp_path / "alfbuf.bin"), True)


def test_a_creation_that_was_killed_is_begun_again(tmp_path):
    def create():
        Storage.initialize = lambda *_: die()
        make(RingBuffer, path=tmp_path)

    with pytest.raises(EOFError):
        in_child(create)
    assert contents(make(RingBuffer, [1], path=tmp_path)) == [1]


def test_a_disk_that_fills_during_creation_leaves_nothing(tmp_path):
    def create():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        make(RingBuffer, capacity=1000, path=tmp_path)

    with pytest.raises(NoSpaceError, match="cannot reserve"):
        in_child(create)
    assert not os.listdir(tmp_path)


OTHERS = {
    "class": (lambda path: make(RingBuffer, path=path), FormatError),
    "max_length": (lambda path: alfbuf.load(path, max_length=5), FormatError),
    "episodes": (lambda path: make(ReplayBuffer, episodes="next_step", path=path), FormatError),
    "priorit": (lambda path: alfbuf.load(path, selector=Uniform()), FormatError),
    "int32": (
        lambda path: alfbuf.load(path, data_spec=SPEC | {"type": NUMBER.replace(dtype="int32")}),
        FormatError,
    ),
    "host memory": (lambda path: alfbuf.load(path, device="meta"), UnsupportedError),
    "where it is": (lambda path: alfbuf.load(path, path=path / "other"), InvalidValueError),
}


@pytest.mark.parametrize("cause", OTHERS)
def test_another_buffer_is_refused_and_changes_nothing(cause, tmp_path):
    make(ReplayBuffer, range(6), path=tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(OTHERS[cause][1], match=cause):
        OTHERS[cause][0](tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def edit_manifest(folder, edit):
    manifest = json.loads((folder / "alfbuf.json").read_text())
    edit(manifest)
    (folder / "alfbuf.json").write_text(json.dumps(manifest))


def overwrite_start(folder):
    offset = json.loads((folder / "alfbuf.json").read_text())["arrays"]["state|cursors"]["offset"]
    np.memmap(folder / "alfbuf.bin", np.int64, "r+", offset, 1)[0] = 99


DAMAGE = {
    "newer release": lambda folder: edit_manifest(folder, lambda found: found.update(version=2)),
    "no 'arrays'": lambda folder: edit_manifest(folder, lambda found: found.pop("arrays")),
    "json is damaged": lambda folder: os.truncate(folder / "alfbuf.json", 50),
    r"alfbuf\.json": lambda folder: os.remove(folder / "alfbuf.json"),
    "has 100 of": lambda folder: os.truncate(folder / "alfbuf.bin", 100),
    "has 0 of": lambda folder: os.remove(folder / "alfbuf.bin"),
    "cursors of env 0": overwrite_start,
}


@pytest.mark.timeout(30)
@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named_each_time(cause, tmp_path):
    make(ReplayBuffer, range(6), path=tmp_path)
    DAMAGE[cause](tmp_path)
    with pytest.raises(FormatError, match=cause) as kept:  # its traceback holds the mapping
        alfbuf.load(tmp_path)
    with pytest.raises(kept.type, match=cause):
        make(ReplayBuffer, path=tmp_path)


def test_a_manifest_that_an_editor_saved(tmp_path):
    make(RingBuffer, [1], path=tmp_path)
    text = json.dumps(json.loads((tmp_path / "alfbuf.json").read_text()), indent=2)
    (tmp_path / "alfbuf.json").write_text(text, "utf-8-sig", newline="\r\n")
    assert contents(alfbuf.load(tmp_path)) == [1]
