"""Buffers with `path`."""

import collections
import contextlib
import errno
import gc
import itertools
import json
import multiprocessing
import os
import random
import resource
import shutil
import subprocess
import time
import weakref

import numpy as np
import pytest

import alfbuf
from alfbuf import Queue, ReplayBuffer, RingBuffer, TensorSpec
from alfbuf.errors import FormatError, InvalidValueError, NoSpaceError, StateError, UnsupportedError
from alfbuf.replay import SamplesPerInsert, Uniform
from alfbuf.store.store import Store
from alfbuf.system import files
from tests.buffers.processes.children import Child, die, holder, in_child, shared_integers, until
from tests.formats.samples import NUMBER, SPEC, contents, every_class, make, write
from tests.replay.helpers import STEP, episode
from tests.replay.parts import Neighbours


@every_class
def test_it_reopens_by_the_constructor_and_by_load(kind, tmp_path):
    folder = tmp_path / "new" / "folder"
    make(kind, range(5), path=str(folder))
    make(kind, [5], path=folder)
    buffer = alfbuf.load(folder)
    assert (type(buffer), contents(buffer)) == (kind, [2, 3, 4, 5])
    assert "on disk" in repr(buffer)
    assert sorted(os.listdir(folder)) == [
        "alfbuf.bin",
        "alfbuf.edits",
        "alfbuf.json",
        "alfbuf.live",
    ]
    # Padding and the flush record are the only bytes that the buffer does not count.
    assert 0 <= sum(file.stat().st_size for file in folder.glob("*.[bl]*")) - buffer.nbytes < 2048


def test_processes_that_share_nothing_create_and_fill_it_together(tmp_path):
    go = shared_integers(1)

    def open_and_write(first):
        until(lambda: go[0])
        make(ReplayBuffer, range(first, first + 50), capacity=200, episodes=None, path=tmp_path)

    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(Child(open_and_write, at)) for at in range(0, 200, 50)]
        go[0] = 1
        for child in children:
            child.result()
    assert sorted(contents(alfbuf.load(tmp_path))) == [*range(200)]


def test_a_waiter_is_woken_through_the_folder(tmp_path):
    Queue(NUMBER, 1, path=tmp_path)
    is_open = shared_integers(1)

    def consume():
        items = alfbuf.load(tmp_path)
        is_open[0] = 1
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


@every_class
def test_a_buffer_that_is_dropped_lets_go_of_its_folder_at_once(kind, tmp_path):
    gc.disable()
    try:
        store = weakref.ref(make(kind, [1], path=tmp_path).internals.store)
        assert store() is None
    finally:
        gc.enable()


def test_after_a_kill_every_acknowledged_write_is_there(tmp_path):
    acknowledged = shared_integers(1)
    rng = random.Random(0)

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
    """Pages reach the disk in any order: here the tree's did, and a priority's did not."""
    make(ReplayBuffer, [0, 1], path=tmp_path)
    buffer = alfbuf.load(tmp_path)
    buffer.get_batch(1)
    buffer.internals.store.state["priorities"][0, 0] = 0
    del buffer
    assert alfbuf.load(tmp_path).get_batch(30)[0]["type"].tolist() == [1] * 30


def test_flush_syncs_the_block_while_no_write_is_under_way(tmp_path, monkeypatch):
    buffer = make(RingBuffer, [1], path=tmp_path)
    synced = []
    fsync = os.fsync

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
        Store.initialize = lambda *_: die()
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
        lambda path: make(
            ReplayBuffer, spec=SPEC | {"type": NUMBER.replace(dtype="int32")}, path=path
        ),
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


OTHER_SPECS = {
    "added": (SPEC | {"more": NUMBER}, r"no field 'more'.*data_spec=, path=.*fill="),
    "removed": (SPEC | {"device": {}}, r"fields \['device.a\|b'\], which data_spec lacks"),
    "dtype": (SPEC | {"type": TensorSpec((), "int32")}, r"field 'type' is .*int64.*another dtype"),
    "codec": (SPEC | {"type": alfbuf.CompressedSpec(NUMBER)}, r"field 'type' is .*or codec"),
}


@pytest.mark.parametrize(("spec", "cause"), OTHER_SPECS.values(), ids=OTHER_SPECS)
def test_another_spec_names_the_field_and_a_call_that_works(tmp_path, spec, cause):
    make(RingBuffer, [1, 2], path=tmp_path / "old")
    with pytest.raises(FormatError, match=cause):
        RingBuffer(spec, 1, 4, path=tmp_path / "old")
    alfbuf.load(tmp_path / "old", data_spec=spec, fill=0, path=tmp_path / "new")
    assert RingBuffer(spec, 1, 4, path=tmp_path / "new").dequeue(n=2)["type"].tolist() == [[1, 2]]


def test_fields_in_another_order_are_refused_since_checksums_depend_on_it(tmp_path):
    RingBuffer(collections.namedtuple("Step", "a b")(NUMBER, NUMBER), 1, path=tmp_path)
    with pytest.raises(FormatError, match=r"order \['a', 'b'\]"):
        RingBuffer(collections.namedtuple("Step", "b a")(NUMBER, NUMBER), 1, path=tmp_path)


def test_a_folder_that_is_open_on_another_machine_is_refused(tmp_path, monkeypatch):
    buffer = make(RingBuffer, [1], path=tmp_path)
    monkeypatch.setattr(files, "boot_id", lambda: "the boot of another machine")
    with pytest.raises((StateError, UnsupportedError), match=r"another machine|on Windows"):
        alfbuf.load(tmp_path)
    assert contents(buffer) == [1]


def edit_manifest(folder, edit):
    manifest = json.loads((folder / "alfbuf.json").read_text())
    edit(manifest)
    (folder / "alfbuf.json").write_text(json.dumps(manifest))


def overwrite_start(folder):
    offset = json.loads((folder / "alfbuf.json").read_text())["arrays"]["state|cursors"]["offset"]
    np.memmap(folder / "alfbuf.bin", np.int64, "r+", offset, 1)[0] = 99


DAMAGE = {
    "newer release": lambda folder: edit_manifest(folder, lambda found: found.update(version=99)),
    "no 'arrays'": lambda folder: edit_manifest(folder, lambda found: found.pop("arrays")),
    "json is damaged": lambda folder: os.truncate(folder / "alfbuf.json", 50),
    r"alfbuf\.json": lambda folder: os.remove(folder / "alfbuf.json"),
    "has 100 of": lambda folder: os.truncate(folder / "alfbuf.bin", 100),
    "holds the rows, is missing": lambda folder: os.remove(folder / "alfbuf.bin"),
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


def test_arrays_are_found_where_the_manifest_says(tmp_path):
    def move_to_the_end(manifest):
        listed = manifest["arrays"]["data|type"]
        moved = block[listed["offset"] :][: 4 * 8]
        (tmp_path / "alfbuf.bin").write_bytes(block.replace(moved, bytes(len(moved))) + moved)
        listed["offset"] = len(block)

    make(RingBuffer, range(100, 106), path=tmp_path)
    block = (tmp_path / "alfbuf.bin").read_bytes()
    edit_manifest(tmp_path, move_to_the_end)
    assert contents(alfbuf.load(tmp_path)) == [102, 103, 104, 105]


@pytest.mark.parametrize("offset", [0, -64, 10**6 + 1, 2**70, 1e6, None, "64"])
def test_an_offset_that_makes_no_sense(offset, tmp_path):
    make(RingBuffer, [1], path=tmp_path)
    edit_manifest(tmp_path, lambda found: found["arrays"]["data|type"].update(offset=offset))
    with pytest.raises(FormatError, match="damaged"):
        alfbuf.load(tmp_path)


@pytest.mark.parametrize("setting", [{"alpha": 2**30}, {"alpha": 400, "eps": 10}], ids=str)
def test_settings_beyond_their_range_in_a_manifest(setting, tmp_path):
    make(ReplayBuffer, [1], path=tmp_path)
    edit_manifest(tmp_path, lambda found: found["buffer"]["selector"]["with"].update(setting))
    with pytest.raises(FormatError, match="alpha"):
        alfbuf.load(tmp_path)


def test_a_live_file_that_is_removed_while_in_use_is_named(tmp_path):
    buffer = make(RingBuffer, [1], path=tmp_path)
    os.remove(tmp_path / "alfbuf.live")
    with pytest.raises(StateError, match=r"alfbuf\.live"):
        alfbuf.load(tmp_path)
    del buffer
    assert contents(alfbuf.load(tmp_path)) == [1]


def test_under_another_limiter_neither_side_is_ahead(tmp_path):
    def writes_that_pass(buffer):
        with contextlib.suppress(TimeoutError):
            for count in range(1000):  # noqa: B007
                buffer.add(1, timeout=0)
        return count

    large = SamplesPerInsert(1, 0, tolerance=500)
    small = SamplesPerInsert(2, 0, tolerance=6)
    buffer = ReplayBuffer(NUMBER, 1, 8, limiter=large, path=tmp_path)
    buffer.extend(np.ones((1, 400), int))
    buffer.get_batch(100)
    del buffer
    assert writes_that_pass(alfbuf.load(tmp_path, limiter=small)) == 3
    assert writes_that_pass(alfbuf.load(tmp_path, limiter=small)) == 0  # its count goes on
    assert writes_that_pass(alfbuf.load(tmp_path)) == 500


def edit_and_flush(buffer):
    buffer.set_field("truncated", 0, 0, True)
    buffer.flush()


def test_a_spawned_process_edits_and_flushes(tmp_path):
    buffer = make(RingBuffer, [1], path=tmp_path / "live")
    child = multiprocessing.get_context("spawn").Process(target=edit_and_flush, args=[buffer])
    child.start()
    child.join()
    assert child.exitcode == 0
    copy = alfbuf.load(shutil.copytree(tmp_path / "live", tmp_path / "copy"))
    assert copy.get_field("truncated", 0, 0)


def test_the_holes_of_a_sparse_copy_get_their_space_on_opening(tmp_path):
    def holes():
        found = (tmp_path / "copy" / "alfbuf.bin").stat()
        return found.st_size - 512 * found.st_blocks

    def open_on_a_full_disk():
        def full(*arguments):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        os.posix_fallocate = full
        alfbuf.load(tmp_path / "copy")

    make(RingBuffer, [1], capacity=10**5, path=tmp_path / "live")
    subprocess.run(["cp", "-r", "--sparse=always", "live", "copy"], cwd=tmp_path, check=True)
    assert holes() > 10**6
    with pytest.raises(NoSpaceError, match="No space"):
        in_child(open_on_a_full_disk)
    assert contents(alfbuf.load(tmp_path / "copy")) == [1]
    assert holes() <= 0


def test_a_batch_through_a_users_transform_does_not_keep_the_folder_open(tmp_path):
    spec = STEP | {"action": TensorSpec(())}
    buffer = ReplayBuffer(
        spec, 1, 8, episodes="next_step", transforms=[Neighbours(1)], path=tmp_path
    )
    buffer.add_episode(episode([1, 2, 3]) | {"action": [0, 0, 0]})
    gc.disable()
    try:
        buffer.get_batch(2)
        store = weakref.ref(buffer.internals.store)
        del buffer
        assert store() is None
    finally:
        gc.enable()
