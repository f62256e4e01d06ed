"""`load(read_only=True)`, against the writable load of a copy and against hand-made rows."""

import contextlib
import copy
import json
import pickle
import random
import shutil
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import alfbuf
from alfbuf import (
    CompressedSpec,
    DataBuffer,
    Queue,
    RaggedSpec,
    ReplayBuffer,
    RingBuffer,
    TensorSpec,
    TextSpec,
)
from alfbuf.byte_specs import Ragged
from alfbuf.data import BatchDataset
from alfbuf.errors import (
    AlfbufError,
    FormatError,
    InvalidValueError,
    StateError,
    UnsupportedError,
)
from alfbuf.replay import (
    FrameStack,
    Map,
    Normalize,
    NStep,
    Online,
    Prioritized,
    SamplesPerInsert,
    Uniform,
)
from tests.buffers.processes.children import Child, in_child, shared_integers, until
from tests.fixtures import make_bytes
from tests.formats import samples
from tests.formats.disks import Disk
from tests.formats.test_damage import overwrite, rewrite

FIXTURES = Path(make_bytes.__file__).parent
FLAG = TensorSpec((), torch.bool)
PLAIN = {
    "observation": TensorSpec((3,)),
    "number": TensorSpec((), torch.int64),
    "reward": TensorSpec(()),
    "terminated": FLAG,
    "truncated": FLAG,
}
WITH_BYTES = PLAIN | {
    "image": CompressedSpec(TensorSpec((20, 20), torch.uint8), "lz4"),
    "words": TextSpec(),
    "points": RaggedSpec((2,), torch.int16),
}
FILLS = (47, 0, 9, 23)  # the steps that each env gets

both_formats = pytest.mark.parametrize("form", ["file", "folder"])


def step(env, position):
    number = 1000 * env + position
    return {
        "observation": [number, -number, position % 7],
        "number": number,
        "reward": position / 4,
        "terminated": position % 5 == 4,
        "truncated": False,
        "image": np.random.default_rng(number).integers(256, size=(20, 20), dtype=np.uint8),
        "words": f"step {number}" * (position % 3),
        "points": np.full((position % 4, 2), number % 9973),
    }


def add(buffer, env, count):
    first = int(buffer.get_current_position()[env])
    for position in range(first, first + count):
        values = step(env, position)
        buffer.add({name: values[name] for name in buffer.data_spec}, env)


def build(spec=WITH_BYTES, max_length=None, fills=FILLS, **options):
    buffer = ReplayBuffer(spec, len(fills), max_length, episodes="no_final", seed=1, **options)
    for env, count in enumerate(fills):
        add(buffer, env, count)
    return buffer


def stored(home, form, change=bool, **options):
    """The path of a buffer that nobody has open."""
    buffer = build(path=home / "folder" if form == "folder" else None, **options)
    change(buffer)
    buffer.flush()
    if form == "file":
        buffer.save(home / "file")
    return home / form


def writable_twin(path, **options):
    """What a writable load gives for a copy."""
    if path.is_dir():
        path = shutil.copytree(path, path.with_name(f"twin {random.random()}"))
    return alfbuf.load(path, **options)


def plain(value):
    if isinstance(value, Ragged):
        return plain([value.values, value.lengths])
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(plain, value)]
    if hasattr(value, "probabilities"):
        return plain([value.env_ids, value.positions, value.mask, value.probabilities])
    return value.tolist() if hasattr(value, "tolist") else value


def require_right(rows, env_ids, positions):
    """Rows ``[N, ...]`` against those that `add` made."""
    wanted = [step(*handle) for handle in zip(plain(env_ids), plain(positions), strict=True)]
    for name in rows.keys() - {"points"}:
        assert plain(rows[name]) == [plain(each[name]) for each in wanted]


def require_right_batch(buffer, size=32):
    batch, info = buffer.get_batch(size)
    require_right(batch, info.env_ids, info.positions)


def bounds(buffer):
    return plain([buffer.get_earliest_position(), buffer.get_current_position()])


def require_all_right(buffer):
    for env, (first, stop) in enumerate(zip(*bounds(buffer), strict=True)):
        positions = np.arange(first, stop)
        require_right(buffer.get_field(None, env, positions), positions * 0 + env, positions)


def on_disk(path):
    files = [path, *path.rglob("*")]
    return {file: (file.stat().st_mtime_ns, file.is_file() and file.read_bytes()) for file in files}


def every_read(buffer, file):
    listed = buffer.list_episodes()
    handles = listed.env_ids, listed.begins
    found = [
        len(buffer),
        bounds(buffer),
        buffer.metadata.copy(),
        listed,
        buffer.get_batch(40),
        buffer.get_batch(9, 4),
        buffer.get_batch(9, 7, boundary="pad", burn_in=1),
        buffer.get_batch(5, fields=["number"]),
        [*buffer.batches(16)],
        buffer.get_field(None, *handles),
        buffer.get_episodes(6),
        buffer.get_episode(3, 17),
        buffer.read(3, [16, 19]),
        buffer.gather_all(),
        buffer.compression_ratio,
        buffer.state_dict(),
        copy.deepcopy(buffer).gather_all(),
        pickle.loads(pickle.dumps(buffer)).gather_all(),
    ]
    with buffer.frozen():
        found.append(plain(buffer.state_dict()))
    target = ReplayBuffer(buffer.data_spec, 2, None, episodes="no_final")
    target.copy_from(buffer)
    buffer.save(file)
    return plain([*found, target.gather_all(), file.read_bytes()])


def curate(buffer):
    buffer.metadata["fps"] = 30
    buffer.drop_episodes(0, 41)
    buffer.remove_up_to(3, [3])
    buffer.set_field("reward", 0, 45, -1.0)
    if "words" in buffer.data_spec:
        buffer.set_field("words", 3, [15], ["another value"])


def same(batch):
    return batch


PARTS = {
    "none": dict,
    "prioritized": lambda: {"selector": Prioritized(), "transforms": [NStep(3, 0.5)]},
    "online": lambda: {
        "selector": Online(),
        "transforms": [Normalize(), FrameStack("observation", 2)],
    },
    "own code": lambda: {"transforms": [Normalize("reward"), NStep(2, 0.5), Map(same)]},
}
SIZES = {
    "growing": {},
    "wrapped": {"max_length": 20},
    "no bytes": {"max_length": 16, "spec": PLAIN},
    "wrapped bytes": {"max_length": 40, "max_bytes": 4 * 9000},
    "growing with fixed bytes": {"max_bytes": 4 * 9000},
}


@both_formats
@pytest.mark.parametrize("parts", PARTS)
@pytest.mark.parametrize("sizes", SIZES)
def test_every_read_gives_what_a_writable_load_gives_and_nothing_is_written(
    tmp_path, form, parts, sizes
):
    path = stored(tmp_path, form, curate, **SIZES[sizes])
    wanted = every_read(writable_twin(path, **PARTS[parts]()), tmp_path / "wanted")
    before = on_disk(path)
    buffer = alfbuf.load(path, read_only=True, **PARTS[parts]())
    assert every_read(buffer, tmp_path / "found") == wanted
    assert "read-only" in repr(buffer)
    del buffer
    assert on_disk(path) == before


@both_formats
@pytest.mark.parametrize("fills", [[0], [0, 0], [30], [env % 13 for env in range(300)]], ids=len)
@pytest.mark.parametrize("max_length", [None, 8])
def test_any_number_of_envs(tmp_path, form, fills, max_length):
    path = stored(tmp_path, form, fills=fills, max_length=max_length)
    buffer = alfbuf.load(path, read_only=True)
    assert bounds(buffer)[1] == fills
    require_all_right(buffer)
    assert plain(buffer.gather_all()) == plain(writable_twin(path).gather_all())
    assert plain(buffer.state_dict()) == plain(writable_twin(path).state_dict())


@both_formats
def test_many_envs_that_drift_apart(tmp_path, form):
    options = {"episodes": "same_step", "selector": Prioritized(), "path": tmp_path / "folder"}
    writer = ReplayBuffer(PLAIN, 256, None, transforms=[NStep(2, 0.5)], **options)
    for position in range(9):
        steps = [step(env, position + env) for env in range(256)]
        batch = {name: [each[name] for each in steps] for name in PLAIN}
        writer.add_batch(batch, final_observation=np.full((256, 3), position))
    writer.save(tmp_path / "file")
    wanted = writable_twin(tmp_path / form)
    buffer = alfbuf.load(tmp_path / form, read_only=True)
    assert plain([*buffer.batches(999, shuffle=False)]) == plain(
        [*wanted.batches(999, shuffle=False)]
    )
    assert plain(buffer.get_batch(500)) == plain(wanted.get_batch(500))


@both_formats
@pytest.mark.parametrize("kind", [RingBuffer, DataBuffer])
def test_the_plain_classes(engine_name, tmp_path, form, kind):
    samples.make(kind, range(7), path=tmp_path / "folder").save(tmp_path / "file")
    buffer = alfbuf.load(tmp_path / form, read_only=True)
    assert type(buffer) is kind
    assert samples.contents(buffer) == [3, 4, 5, 6]
    if kind is DataBuffer:
        assert set(buffer.get_batch(200)["type"].tolist()) == {3, 4, 5, 6}
        assert buffer.get_all()["type"].tolist() == [3, 4, 5, 6]
        assert [batch["type"].tolist() for batch in buffer.batches(3, False)] == [[3, 4, 5], [6]]
    with pytest.raises(UnsupportedError, match="read_only=True"):
        samples.write(buffer, 7)
    own = copy.deepcopy(buffer)
    samples.write(own, 7)
    assert samples.contents(own) == [4, 5, 6, 7]


@both_formats
def test_priorities_settings_drops_and_draws_are_each_readers_own(tmp_path, form):
    def weigh(buffer):
        buffer.update_priority(0, [0, 1], [3.0, 1.0])
        buffer.selector.beta = 0.25

    selector = Prioritized(1, eps=0)
    path = stored(tmp_path, form, weigh, fills=[3], selector=selector, transforms=[Normalize()])
    before = on_disk(path)
    one, other = (alfbuf.load(path, read_only=True, seed=seed) for seed in (1, 2))

    def chances(buffer):
        info = buffer.get_batch(200)[1]
        return dict(zip(plain(info.positions), plain(info.probabilities), strict=True))

    assert one.selector.beta == 0.25
    assert plain(one.get_batch(50)) != plain(other.get_batch(50))
    one.update_priority(0, [0, 1, 2], [1.0, 3.0, 0.0])
    one.selector.beta = 1.0
    assert chances(one) == pytest.approx({0: 0.25, 1: 0.75})
    assert chances(other) == pytest.approx({0: 0.6, 1: 0.2, 2: 0.2})
    with pytest.raises(IndexError):
        one.update_priority(0, 3, 1.0)
    one.drop_episodes(0, 0)
    assert not one.can_sample()
    assert other.can_sample()
    assert other.selector.beta == 0.25
    uniform = alfbuf.load(path, read_only=True, selector=Uniform(), transforms=())
    assert chances(uniform) == pytest.approx(dict.fromkeys(range(3), 1 / 3))
    require_right_batch(uniform)
    again = [alfbuf.load(path, read_only=True, seed=5).get_batch(50) for _ in range(2)]
    assert plain(again[0]) == plain(again[1])
    assert on_disk(path) == before


@both_formats
def test_a_stored_limiter_holds_nothing_back(tmp_path, form):
    limiter = SamplesPerInsert(1, min_size=1, tolerance=100)
    buffer = alfbuf.load(stored(tmp_path, form, limiter=limiter), read_only=True)
    assert buffer.limiter is None
    require_right_batch(buffer, 500)


def one_step(*axes):
    return {name: np.broadcast_to(step(0, 0)[name], (*axes, *PLAIN[name].shape)) for name in PLAIN}


WRITES = {
    "add": lambda buffer: buffer.add(one_step()),
    "add_batch": lambda buffer: buffer.add_batch(one_step(4)),
    "add_episode": lambda buffer: buffer.add_episode(one_step(2)),
    "enqueue": lambda buffer: buffer.enqueue(one_step(4), blocking=True),
    "extend": lambda buffer: buffer.extend(one_step(4, 2)),
    "set_field": lambda buffer: buffer.set_field("reward", 0, 40, 1.0),
    "set_fields": lambda buffer: buffer.set_fields(0, 40, {"reward": 1.0}),
    "add_field": lambda buffer: buffer.add_field("label", FLAG),
    "remove_field": lambda buffer: buffer.remove_field("number"),
    "compact": lambda buffer: buffer.compact(),
    "clear": lambda buffer: buffer.clear(),
    "dequeue": lambda buffer: buffer.dequeue([0]),
    "remove_up_to": lambda buffer: buffer.remove_up_to(1),
    "end_episodes": lambda buffer: buffer.end_episodes(),
    "copy_from": lambda buffer: buffer.copy_from(build(PLAIN)),
    "load_state_dict": lambda buffer: buffer.load_state_dict(buffer.state_dict()),
    "metadata": lambda buffer: setattr(buffer, "metadata", {"a": 1}),
    "metadata item": lambda buffer: buffer.metadata.update(a=1),
}


@both_formats
@pytest.mark.parametrize("is_shared", [False, True])
def test_every_write_is_refused(tmp_path, form, is_shared):
    path = stored(tmp_path, form, spec=PLAIN)
    before = on_disk(path)
    buffer = alfbuf.load(path, read_only=True, allow_multiprocess=is_shared)
    for write in WRITES.values():
        with samples.unchanged(buffer), pytest.raises(UnsupportedError, match="read_only=True"):
            write(buffer)
    buffer.flush()
    assert [*buffer.buffers()] == []
    assert on_disk(path) == before


@both_formats
def test_arguments_that_need_a_copy_are_refused(tmp_path, form):
    path = stored(tmp_path, form, max_length=20)
    refused = {
        "max_length": 10,
        "num_environments": 2,
        "data_spec": PLAIN,
        "fill": 1,
        "max_bytes": 10**6,
        "path": tmp_path / "new",
        "device": "meta",
        "repair": True,
        "limiter": SamplesPerInsert(1, min_size=1, tolerance=100),
    }
    for name, value in refused.items():
        with pytest.raises(InvalidValueError, match=name):
            alfbuf.load(path, read_only=True, **{name: value})
    assert not (tmp_path / "new").exists()
    alike = {"max_length": 20, "num_environments": 4, "data_spec": WITH_BYTES, "path": None}
    require_right_batch(alfbuf.load(path, read_only=True, **alike))


def test_a_queue_and_a_missing_path_are_refused(tmp_path):
    samples.make(Queue, range(2)).save(tmp_path / "queue")
    with pytest.raises(InvalidValueError, match="Queue"):
        alfbuf.load(tmp_path / "queue", read_only=True)
    with pytest.raises(FileNotFoundError):
        alfbuf.load(tmp_path / "missing", read_only=True)
    assert not (tmp_path / "missing").exists()


@both_formats
def test_only_the_outputs_move_to_a_device(tmp_path, form):
    path = stored(tmp_path, form, spec=PLAIN, max_length=20)
    moved = alfbuf.load(path, read_only=True).to("meta")
    for buffer in moved, alfbuf.load(path, read_only=True, output_device="meta"):
        assert buffer.device.type == "cpu"
        assert buffer.get_batch(2)[0]["number"].is_meta


OLD = [
    "version_1/buffer.safetensors",
    "version_1/folder",
    "version_2/folder",
    "version_2/bytes/buffer.safetensors",
    "version_2/bytes/folder",
    "version_2/bytes/killed",
    *(f"version_{version}/default_room/folder" for version in (2, 3)),
    "version_2/default_room/buffer.safetensors",
    "version_3/bytes/killed",
    *(f"../released/version_1/{name}" for name in ("killed", "same_step/folder")),
    *(f"../released/version_1/{name}/buffer.safetensors" for name in ("next_step", "same_step")),
]


@pytest.mark.parametrize("name", OLD)
def test_older_versions_open_with_no_migration(tmp_path, name):
    path = tmp_path / "old"
    (shutil.copytree if (FIXTURES / name).is_dir() else shutil.copy)(FIXTURES / name, path)
    before = on_disk(path)
    buffer = alfbuf.load(path, read_only=True)
    wanted = writable_twin(path)
    assert plain(buffer.gather_all()) == plain(wanted.gather_all())
    assert plain(buffer.get_batch(3)) == plain(wanted.get_batch(3))
    assert plain(copy.deepcopy(buffer).gather_all()) == plain(wanted.gather_all())
    buffer.save(tmp_path / "saved")
    assert plain(alfbuf.load(tmp_path / "saved").gather_all()) == plain(wanted.gather_all())
    assert on_disk(path) == before


def test_an_upgrade_of_the_folder_is_noticed(tmp_path):
    path = shutil.copytree(FIXTURES / "version_2/bytes/folder", tmp_path / "old")
    buffer = alfbuf.load(path, read_only=True)
    alfbuf.load(path)
    with pytest.raises(StateError, match="open it again"):
        buffer.get_batch(1)


READ_ON_A_MOUNT = """
import os, sys, alfbuf
assert not os.access(sys.argv[1], os.W_OK)
for name in "file", "folder", "copy":
    print(len(alfbuf.load(f"{sys.argv[1]}/{name}", read_only=True).get_batch(5)[0]["words"]))
"""


def test_it_opens_on_a_read_only_mount(tmp_path):
    mount = 'mount --bind "$0" "$0" && mount -o remount,ro,bind "$0" && exec "$@"'
    command = ["unshare", "-m", "sh", "-c", mount, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*command, "true"], check=False).returncode:
        pytest.skip("this user cannot mount")
    buffer = build(path=tmp_path / "folder")
    buffer.save(tmp_path / "file")
    buffer.flush()
    buffer.set_field("reward", 0, 0, 1.0)
    add(buffer, 1, 3)
    shutil.copytree(tmp_path / "folder", tmp_path / "copy")
    command += [sys.executable, "-c", READ_ON_A_MOUNT, tmp_path]
    assert subprocess.check_output(command, text=True).split() == ["5"] * 3


# Other processes


@both_formats
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_loader_workers(tmp_path, form, start):
    path = stored(tmp_path, form, selector=Prioritized(eps=0))
    buffer = alfbuf.load(path, read_only=True)
    datasets = [BatchDataset(buffer, 16, num_batches=4)]
    datasets.append(BatchDataset(alfbuf.load(path, read_only=True), 16, num_batches=4, static=True))
    buffer.update_priority(0, np.arange(47), np.zeros(47))
    for dataset, envs in zip(datasets, [{2, 3}, {0, 2, 3}], strict=True):
        loader = DataLoader(dataset, None, num_workers=2, multiprocessing_context=start)
        batches = [*loader]
        for batch, info in batches:
            require_right(batch, info.env_ids, info.positions)
        assert {env for _, info in batches for env in plain(info.env_ids)} == envs
        assert len({tuple(plain(batch["number"])) for batch, _ in batches}) == 4


def private_bytes():
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * sum(int(it.split()[1]) for it in lines if it.startswith(("RssAnon", "RssShmem")))


@both_formats
@pytest.mark.parametrize("is_shared", [False, True])
def test_no_row_is_copied_by_opening_sharing_or_sending(tmp_path, form, is_shared):
    source = DataBuffer(TensorSpec((2**20,), torch.uint8), None, path=tmp_path / "folder")
    source.add_batch(np.ones((64, 2**20), np.uint8))
    source.save(tmp_path / "file")

    def growth_of_memory():
        before = private_bytes()
        buffer = alfbuf.load(tmp_path / form, read_only=True)
        message = ForkingPickler.dumps(buffer.share_memory() if is_shared else buffer)
        received = pickle.loads(message)
        assert len(message) < 2**20
        assert all(received.get_batch_by_indices(at).numpy().all() for at in range(64))
        return private_bytes() - before

    assert in_child(growth_of_memory) < 2**25


def test_a_receiver_gets_the_senders_rows_or_an_error(tmp_path):
    writer = build(path=tmp_path / "folder")
    writer.flush()
    writer.set_field("reward", 0, 0, 9.0)
    writer.save(tmp_path / "file")
    paths = tmp_path / "folder", tmp_path / "file"
    messages = [ForkingPickler.dumps(alfbuf.load(path, read_only=True)) for path in paths]
    add(writer, 1, 300)
    for message in messages:
        assert plain(pickle.loads(message).get_field("reward", 0, [0, 1])) == [9, 0.25]
        assert bounds(pickle.loads(message))[1] == [*FILLS]
    writer.set_field("reward", 0, 0, 8.0)
    writer.save(tmp_path / "file")
    for message in messages:
        with pytest.raises(StateError, match="open it again"):
            pickle.loads(message).get_batch(1)


# Beside a writer


def test_appends_do_not_disturb_a_reader(tmp_path):
    first_writer = build(path=tmp_path / "first")
    first_writer.flush()
    path = shutil.copytree(tmp_path / "first", tmp_path / "copy")
    buffer = alfbuf.load(path, read_only=True)
    writer = alfbuf.load(path, selector=Prioritized())
    add(writer, 0, 400)
    add(writer, 1, 5)
    writer.remove_up_to(2, [1])
    writer.metadata["more"] = True
    writer.flush()
    assert bounds(buffer) == [[0] * 4, [*FILLS]]
    require_all_right(buffer)
    assert len(alfbuf.load(path, read_only=True)) == sum(FILLS) + 403


def test_nor_do_appends_of_episodes_with_one_row(tmp_path):
    writer = build(PLAIN, fills=[0], path=tmp_path)
    rows = one_step(1, writer.internals.store.max_length)
    rows["terminated"] = ~rows["terminated"]
    writer.extend(rows)
    buffer = alfbuf.load(tmp_path, read_only=True)
    for _ in range(4):
        writer.extend(rows)
    assert plain(buffer.list_episodes().begins) == [*range(len(writer) // 5)]


CHANGES = {
    "overwrite": lambda writer: add(writer, 0, 10),
    "remove": lambda writer: writer.remove_up_to(1, [2]),
    "clear": lambda writer: writer.clear(),
    "edit": lambda writer: writer.set_field("words", 0, [3], ["new"]),
    "drop": lambda writer: writer.drop_episodes(0, 3),
    "compact": lambda writer: writer.compact(),
    "load": lambda writer: writer.load_state_dict(writer.state_dict()),
    "remove_field": lambda writer: writer.remove_field("image"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_after_a_change_of_stored_rows_every_read_raises(tmp_path, change):
    writer = build(max_length=50, path=tmp_path / "folder")
    buffer = alfbuf.load(tmp_path / "folder", read_only=True)
    one_pass = buffer.batches(4)
    next(one_pass)
    CHANGES[change](writer)
    reads = [
        lambda: next(one_pass),
        lambda: buffer.get_batch(1),
        lambda: buffer.read(0, 20),
        lambda: buffer.get_field("number", 0, 20),
        lambda: buffer.get_episode(0, 20),
        lambda: buffer.save(tmp_path / "file"),
        lambda: copy.deepcopy(buffer),
        lambda: build().copy_from(buffer),
        buffer.list_episodes,
        buffer.gather_all,
        buffer.state_dict,
    ]
    for read in reads:
        with pytest.raises(StateError, match="open it again"):
            read()
    assert not (tmp_path / "file").exists()
    assert bounds(alfbuf.load(tmp_path / "folder", read_only=True)) == bounds(writer)


def test_no_file_is_shortened_under_a_reader(tmp_path):
    def size():
        return sum(file.stat().st_size for file in tmp_path.glob("*.bin"))

    writer = build(path=tmp_path, fills=[300])
    buffer = alfbuf.load(tmp_path, read_only=True)
    writer.drop_episodes(0, np.arange(290))
    writer.compact()
    del writer
    before = size()
    in_child(lambda: len(alfbuf.load(tmp_path)))
    assert size() == before
    del buffer
    in_child(lambda: len(alfbuf.load(tmp_path)))
    assert size() < before


def test_a_file_that_is_replaced_goes_on_and_one_that_is_written_to_raises(tmp_path):
    path = stored(tmp_path, "file")
    buffer = alfbuf.load(path, read_only=True)
    build(fills=[2]).save(path)
    require_all_right(buffer)
    buffer = alfbuf.load(path, read_only=True)
    path.write_bytes(b"")
    with pytest.raises(StateError, match="open it again"):
        buffer.get_batch(1)


@pytest.mark.parametrize("work", ["appends", "overwrites", "curates"])
def test_a_busy_writer_never_causes_a_wrong_row(tmp_path, work):
    writer = build(path=tmp_path, max_length=50 if work == "overwrites" else None)
    rounds = shared_integers(1)

    def write():
        writer.continue_episodes()
        while True:
            add(writer, int(rounds[0]) % 4, 1)
            if work == "curates" and rounds[0] % 20 == 19:
                newest = int(writer.get_current_position()[3]) - 1
                writer.set_field("image", 3, newest, step(3, newest)["image"])
                writer.remove_up_to(4)
                writer.compact()
            rounds[0] += 1

    with Child(write) as child:
        until(lambda: rounds[0])
        for _ in range(60):
            with contextlib.suppress(*([] if work == "appends" else [StateError])):
                buffer = alfbuf.load(tmp_path, read_only=True)
                for _ in range(3):
                    require_right_batch(buffer)
        assert not child.is_done()
    require_all_right(alfbuf.load(tmp_path, read_only=True))


def test_what_a_killed_writer_left_half_done_is_finished_in_private(tmp_path):
    with pytest.raises(EOFError):
        in_child(make_bytes.die_in_a_commit, tmp_path)
    before = on_disk(tmp_path)
    found = plain(alfbuf.load(tmp_path, read_only=True).gather_all())
    assert on_disk(tmp_path) == before
    assert found == plain(alfbuf.load(tmp_path).gather_all())


# Power cuts and damage


@pytest.mark.parametrize("sizes", SIZES)
def test_after_a_power_cut_it_holds_what_recovery_keeps(tmp_path, monkeypatch, sizes):
    disk = Disk(monkeypatch)
    for seed in range(12):
        rng = random.Random(seed)
        writer = build(path=tmp_path / f"folder {seed}", **SIZES[sizes])
        writer.flush()
        disk.watch(tmp_path / f"folder {seed}")
        if seed % 2:
            writer.set_field("reward", 0, 44, -1.0)
        for _ in range(seed // 2 * 3):
            add(writer, rng.randrange(4), 1 if "max_length" in SIZES[sizes] else 3)
            disk.note()
        image = disk.cut(tmp_path / f"image {seed}", rng)
        before = on_disk(image)
        buffer = alfbuf.load(image, read_only=True)
        wanted = writable_twin(image)
        for each in buffer, pickle.loads(ForkingPickler.dumps(buffer)):
            assert plain(each.gather_all()) == plain(wanted.gather_all())
            assert plain(each.list_episodes()) == plain(wanted.list_episodes())
        assert on_disk(image) == before


def file_and_offset(folder, key):
    listing = json.loads((folder / "alfbuf.json").read_text())["arrays"][key]
    name = f"alfbuf.{listing['block']}.bin" if "block" in listing else "alfbuf.bin"
    return folder / name, listing["offset"]


def test_only_rows_that_were_not_flushed_are_checked(tmp_path):
    writer = build(PLAIN, fills=[20], path=tmp_path / "folder")
    writer.flush()
    add(writer, 0, 10)
    path = shutil.copytree(tmp_path / "folder", tmp_path / "copy")
    file, _ = file_and_offset(path, "data|number")
    np.memmap(file, np.int64)[[5, 25]] = -1
    assert bounds(alfbuf.load(path, read_only=True)) == [[0], [25]]


def test_a_copy_that_lacks_flushed_rows_is_refused(tmp_path):
    path = shutil.copytree(stored(tmp_path, "folder"), tmp_path / "copy")
    file, _ = file_and_offset(path, "data|number")
    file.write_bytes(file.read_bytes()[:640])
    with pytest.raises(FormatError, match="damaged"):
        alfbuf.load(path, read_only=True)


def test_damage_to_a_files_rows_passes_into_no_copy(tmp_path):
    path = stored(tmp_path, "file")
    raw = bytearray(path.read_bytes())
    raw[raw.index(np.int64([3020, 3021]).tobytes())] ^= 1
    path.write_bytes(raw)
    buffer = alfbuf.load(path, read_only=True)
    for copy_out in copy.deepcopy, build().copy_from, lambda it: it.save(tmp_path / "new"):
        with pytest.raises(FormatError, match="checksum"):
            copy_out(buffer)


@pytest.mark.parametrize("handle", [(-5, 20), (2**63 - 1, 20), (0, 2**32 - 2), (10**6, 2)])
def test_a_handle_outside_the_files_bytes_is_refused(tmp_path, handle):
    path = stored(tmp_path, "file")
    rewrite(path, overwrite("data|words", [handle] * sum(FILLS)))
    with pytest.raises(FormatError, match="outside"):
        alfbuf.load(path, read_only=True).get_batch(1)


@pytest.mark.parametrize("position", [0, 2, 4, 46])
def test_a_damaged_index_is_refused(tmp_path, position):
    def edit(entries, description, data):
        data[entries["state|episode_tags"]["data_offsets"][0] + 4 * position] ^= 8

    path = stored(tmp_path, "file")
    rewrite(path, edit)
    with pytest.raises(FormatError, match="episode index"):
        alfbuf.load(path, read_only=True)


@pytest.mark.parametrize("form", ["file", "folder", "copy in mid-write"])
@pytest.mark.parametrize("max_length", [None, 20])
def test_any_damage_gives_an_error_or_harmless_values(tmp_path, form, max_length):
    options = {"max_length": max_length, "selector": Prioritized()}
    path = stored(tmp_path, "file" if form == "file" else "folder", curate, **options)
    if form == "copy in mid-write":
        add(alfbuf.load(path), 2, 3)
        path = shutil.copytree(path, tmp_path / "copy")
    files = [path] if form == "file" else [*path.glob("*.bin"), path / "alfbuf.json"]

    def damage_and_read(seed):
        rng = random.Random(seed)
        file = rng.choice(sorted(files))
        whole = file.read_bytes()
        raw = bytearray(whole)
        in_use = np.flatnonzero(np.frombuffer(whole, np.uint8)[:12000]).tolist() or [0]
        for at in rng.choices(in_use, k=rng.choice([1, 3, 30])):
            raw[min(at + rng.randrange(8), len(raw) - 1)] = rng.choice([0, 1, 49, 127, 128, 255])
        file.write_bytes(raw if seed % 10 else raw[: rng.randrange(len(raw))])
        with contextlib.suppress(AlfbufError):
            buffer = alfbuf.load(path, read_only=True, transforms=[NStep(3, 0.5)])
            for read in buffer.list_episodes, buffer.gather_all, buffer.state_dict:
                with contextlib.suppress(AlfbufError):
                    read()
            buffer.get_batch(16, 3)
            buffer.get_episodes(4)
        file.write_bytes(whole)

    in_child(lambda: [*map(damage_and_read, range(150))])
