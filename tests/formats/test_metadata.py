"""Every format keeps metadata, and a change that is cut off leaves the old value or the new."""

import contextlib
import copy
import itertools
import pickle
import random
import struct
import sys
import zlib

import numpy as np
import pytest
import torch

import alfbuf
from alfbuf import DataBuffer, Queue, ReplayBuffer, RingBuffer
from alfbuf.errors import FormatError, StateError
from alfbuf.files.inspection import describe
from alfbuf.store import metadata_slots
from tests.buffers.processes.children import Child, die, in_child
from tests.formats.disks import Disk, PowerCut
from tests.formats.samples import NUMBER, contents, make

KEY = "state|metadata"
MORE = {"more": NUMBER}
OLD, NEW, THIRD = ({name: name * 1500} for name in ("old", "new", "third"))  # each of several pages


def described(value, kind=ReplayBuffer, **options):
    buffer = make(kind, range(3), **options)
    buffer.metadata = value
    return buffer


def slot(serial, text):
    """As docs/formats.md lays one out."""
    crc = zlib.crc32(struct.pack("<I", serial) + text)
    return [*(struct.pack("<III", serial, crc, len(text)) + text).ljust(2**15, b"\0")]


@pytest.mark.parametrize("kind", [RingBuffer, ReplayBuffer, DataBuffer, Queue])
def test_every_format_keeps_it_and_nothing_of_the_value_before(tmp_path, kind):
    buffer = described(OLD, kind, path=tmp_path / "folder")
    buffer.metadata = NEW
    buffer.save(tmp_path / "file")
    restored = described(THIRD, kind)
    restored.load_state_dict(buffer.state_dict())
    copies = [restored, copy.deepcopy(buffer), pickle.loads(pickle.dumps(buffer))]
    copies.append(alfbuf.load(tmp_path / "file").share_memory())
    copies.append(alfbuf.load(tmp_path / "file", path=tmp_path / "other"))
    copies.append(alfbuf.load(tmp_path / "file", data_spec=buffer.data_spec | MORE, fill=0))
    for each in copies:
        assert each.metadata == NEW
        assert torch.equal(each.state_dict()[KEY], buffer.state_dict()[KEY])
        each.metadata.clear()
    del buffer
    assert alfbuf.load(tmp_path / "folder").metadata == NEW
    for file in ("file", "folder/alfbuf.bin"):
        assert b"oldold" not in (tmp_path / file).read_bytes()


@pytest.mark.parametrize("is_folder", [False, True])
def test_it_outlasts_growth_and_other_fields(tmp_path, is_folder):
    buffer = DataBuffer({"x": NUMBER}, None, path=tmp_path if is_folder else None)
    buffer.metadata = OLD
    held = buffer.metadata
    buffer.add_batch({"x": np.arange(10_000)})
    held.update(NEW)
    buffer.add_field("y", NUMBER)
    buffer.metadata.update(THIRD)
    assert buffer.metadata == copy.deepcopy(buffer).metadata == OLD | NEW | THIRD
    with pytest.raises(StateError):
        held.clear()


def test_a_load_replaces_it_and_clear_does_not():
    buffer = described(OLD)
    buffer.clear()
    assert buffer.metadata == OLD
    buffer.load_state_dict(make(ReplayBuffer).state_dict())
    assert buffer.metadata == {}


@pytest.mark.parametrize("serials", [(1, 2), (2**32 - 1, 1)])
@pytest.mark.parametrize("order", [1, -1])
def test_of_two_slots_the_later_one_counts(serials, order):
    buffer = make(ReplayBuffer)
    slots = [slot(serials[0], b'{"a": 1}'), slot(serials[1], b'{"a": 2}')]
    buffer.internals.store.state["metadata"][...] = slots[::order]
    assert buffer.metadata == {"a": 2}
    assert buffer.state_dict()[KEY].tolist() == [slot(1, b'{"a": 2}'), [0] * 2**15]


def test_a_state_dict_with_any_bit_of_it_flipped_is_refused():
    state = described({"a": 1}).state_dict()
    buffer = described(OLD)
    for byte, bit in itertools.product(range(12 + len('{"a":1}')), range(8)):
        damaged = state[KEY].clone()
        damaged[0, byte] ^= 1 << bit
        with pytest.raises(FormatError, match="the state_dict has damaged metadata"):
            buffer.load_state_dict(state | {KEY: damaged})
    assert (buffer.metadata, contents(buffer)) == (OLD, [0, 1, 2])


@pytest.mark.parametrize("text", [b"[]", b"{", b'{"\xff":1}', b'{"a":' * 40 + b"1" + b"}" * 40])
def test_a_file_whose_text_is_no_metadata_is_refused(tmp_path, text):
    described({"a": "x" * 292}).save(tmp_path / "file")
    saved = (tmp_path / "file").read_bytes()
    saved = saved.replace(b'{"a":"' + b"x" * 292 + b'"}', text.ljust(300))
    data = saved[8 + int.from_bytes(saved[:8], "little") : -8]
    (tmp_path / "file").write_bytes(saved[:-4] + struct.pack("<I", zlib.crc32(data)))
    for read in (alfbuf.load, describe):
        with pytest.raises(FormatError, match="damaged metadata"):
            read(tmp_path / "file")


def test_a_folder_with_damaged_metadata_is_refused_until_it_is_repaired(tmp_path, caplog):
    described(OLD, path=tmp_path).flush()
    block = tmp_path / "alfbuf.bin"
    block.write_bytes(block.read_bytes().replace(b"old", b"odd", 1))
    with pytest.raises(FormatError, match="damaged metadata"):
        describe(tmp_path)
    with pytest.raises(FormatError, match=r"damaged metadata.*repair=True"):
        alfbuf.load(tmp_path)
    buffer = alfbuf.load(tmp_path, repair=True)
    assert (buffer.metadata, contents(buffer)) == ({}, [0, 1, 2])
    assert "metadata is damaged" in caplog.text


def assign(buffer, value):
    buffer.metadata = value


def restore(buffer, value):
    buffer.load_state_dict(described(value).state_dict())


@pytest.mark.parametrize("old", [{}, OLD])
def test_a_kill_at_any_line_leaves_the_old_value_or_the_new(old):
    def change(buffer, lines):
        counter = itertools.count()

        def trace(frame, event, argument):
            if frame.f_code.co_name not in ("write", "_fill", "_stamp", "_erase"):
                return None
            return trace if next(counter) < lines else die()

        sys.settrace(trace)
        buffer.metadata = NEW
        return True

    found = []
    has_ended = False
    while not has_ended:
        buffer = described(old, allow_multiprocess=True)
        with contextlib.suppress(EOFError):
            has_ended = in_child(change, buffer, len(found))
        found.append(buffer.metadata)
        assert buffer.state_dict()[KEY].count_nonzero() < 5000  # one value, at most
        buffer.metadata = THIRD
        left = buffer.internals.store.state["metadata"].tobytes()
        assert buffer.metadata == THIRD and b"old" not in left and b"new" not in left
    assert [value for value, _ in itertools.groupby(found)] == [old, NEW]


@pytest.mark.parametrize("change", [assign, restore])
@pytest.mark.parametrize("old", [{}, OLD])
def test_a_power_cut_leaves_the_old_value_or_the_new(tmp_path, monkeypatch, old, change):
    disk = Disk(monkeypatch)
    rng = random.Random(0)
    for syncs, attempt in itertools.product(range(8), range(4)):
        path = tmp_path / f"{syncs}-{attempt}"
        disk.syncs_left = -1
        buffer = described(old, path=path)
        buffer.flush()
        disk.watch(path)
        disk.syncs_left = syncs
        allowed = [old, NEW]
        with contextlib.suppress(PowerCut):
            change(buffer, NEW)
            allowed = [NEW]
        disk.syncs_left = -1
        assert alfbuf.load(disk.cut(tmp_path / f"{path.name}-cut", rng)).metadata in allowed
    assert allowed == [NEW]


def test_a_reader_without_the_lock_sees_only_whole_values():
    buffer = described(OLD, allow_multiprocess=True)
    slots = np.asarray(buffer.internals.store.state["metadata"])

    def change():
        for value in [NEW, OLD] * 2000:
            buffer.metadata = value

    with Child(change) as child:
        while not child.is_done():
            assert metadata_slots.decode(slots, "it") in (OLD, NEW)
        child.result()
