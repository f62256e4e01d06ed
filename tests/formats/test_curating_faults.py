"""Kills and power cuts while a folder grows, gets other fields or is compacted."""

import contextlib
import random

import pytest

from tests import curating
from tests.curating import Curator
from tests.formats.disks import Disk, PowerCut, killed_at_each_line

PACKAGES = ("store", "formats", "buffers")


def test_kills_at_any_time():
    assert curating.run(kills=20, seed=0) > 20


def with_drops_and_edits(path):
    curator = Curator(path)
    rng = random.Random(0)
    for action in [curator.add] * 6 + [curator.edit] * 3 + [curator.drop]:
        action(rng)
    return curator


def add_until_it_grows(curator):
    store = curator.buffer.internals.store
    rng = random.Random(1)
    length = store.max_length
    room = store.schema.room
    while store.max_length == length or store.schema.room == room:
        curator.add(rng)


CHANGES = {
    "growth": (add_until_it_grows, {"_grow_rows", "_grow_room", "reserve", "resize", "switch"}),
    "add_field": (
        lambda curator: curator.change_fields(random.Random(0)),
        {"change_fields", "reshaped", "switch", "publish", "publish_draft", "_fill"},
    ),
    "compact": (
        lambda curator: curator.compact(None),
        {"compact", "_blank_rows", "_compact_bytes", "_move", "edit_rows", "_apply_edit"},
    ),
}


@pytest.mark.parametrize(("change", "names"), CHANGES.values(), ids=CHANGES)
def test_a_kill_at_each_line(change, names, tmp_path):
    def prepare(number):
        return with_drops_and_edits(tmp_path / str(number))

    for number, curator in enumerate(killed_at_each_line(prepare, change, names, PACKAGES)):
        curator.buffer = None
        if number % 2:
            (curator.path / "alfbuf.live").unlink()
        curator.audit()
        curator.add(random.Random(0))
        curator.compact(None)
        curator.buffer = None
        curator.audit()


@pytest.mark.parametrize("seed", range(6))
def test_power_cuts_in_a_row(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    disk = Disk(monkeypatch)
    curator = with_drops_and_edits(tmp_path / "first")
    for cut in range(8):
        curator.buffer.flush()
        promised = curator.returned()
        disk.watch(curator.path)
        disk.syncs_left = rng.randrange(rng.choice([10, 150]))
        with contextlib.suppress(PowerCut):
            for _ in range(rng.choice([3, 20])):
                if rng.random() < 0.1:
                    curator.buffer.flush()
                    promised = curator.returned()
                else:
                    rng.choice([curator.act, curator.act, curator.compact, curator.change_fields])(
                        rng
                    )
                disk.note()
        curator.path = disk.cut(tmp_path / str(cut), rng)
        disk.syncs_left = -1
        curator.audit(promised)
