"""A file holds nothing that was cleared, dequeued or dropped, and forgets no drop."""

import shutil

import numpy as np
import pytest
import torch

import alfbuf
from alfbuf import CompressedSpec, ReplayBuffer, TensorSpec, TextSpec
from tests.formats.samples import FLAG, NUMBER

SPEC = {
    "number": NUMBER,
    "words": TextSpec(),
    "frame": CompressedSpec(TensorSpec((24,), "uint8")),
    "terminated": FLAG,
    "truncated": FLAG,
}


def values(t):
    """Each is easy to find in a file. The frame is noise, which no codec changes."""
    frame = np.random.default_rng(t).integers(256, size=24, dtype=np.uint8)
    return {"number": 0x5EC2E7_0000 + t, "words": f"<step {t}>", "frame": frame}


def add(buffer, steps, env=0):
    for t in steps:
        buffer.add(values(t) | {"terminated": t % 3 == 2, "truncated": False}, env)


def build(**options):
    return ReplayBuffer(SPEC, 2, 10, episodes="no_final", max_bytes=1000, **options)


def steps_in(raw):
    """The steps of which the bytes `raw` hold any field."""

    def is_there(number, words, frame):
        return any(
            x in raw for x in (number.to_bytes(8, "little"), words.encode(), frame.tobytes())
        )

    return [t for t in range(30) if is_there(**values(t))]


REMOVALS = {
    "clear": (lambda buffer: buffer.clear([0]), []),
    "dequeue": (lambda buffer: buffer.dequeue([0], 4), [9, 10, 11, 12, 13, 14]),
    "drop the first": (lambda buffer: buffer.drop_episodes(0, 5), [*range(6, 15)]),
    "drop two": (lambda buffer: buffer.drop_episodes(0, [7, 13]), [5, 9, 10, 11]),
    "drop all": (lambda buffer: buffer.drop_episodes(0, [5, 6, 9, 12]), []),
}


@pytest.mark.parametrize(("remove", "kept"), REMOVALS.values(), ids=REMOVALS)
def test_a_file_holds_the_rows_that_can_be_read_and_no_others(tmp_path, remove, kept):
    buffer = build()
    add(buffer, range(15))  # so that the rows and their bytes have wrapped
    add(buffer, [21, 22], env=1)
    remove(buffer)
    buffer.save(tmp_path / "file")
    assert steps_in((tmp_path / "file").read_bytes()) == [*kept, 21, 22]

    loaded = alfbuf.load(tmp_path / "file", path=tmp_path / "folder")
    assert steps_in((tmp_path / "folder" / "alfbuf.bin").read_bytes()) == [*kept, 21, 22]
    assert loaded.gather_all()[1].mask.sum() == len(kept) + 2
    add(loaded, [15])
    rows, _ = next(loaded.batches(99, shuffle=False))
    wanted = [values(t) for t in [*(t for t in kept if t > 5), 15, 21, 22]]
    assert rows["words"] == [row["words"] for row in wanted]
    assert rows["frame"].tolist() == [row["frame"].tolist() for row in wanted]


def through_a_file(buffer, home):
    buffer.save(home / "file")
    return alfbuf.load(home / "file")


def through_a_folder(buffer, home):
    buffer.flush()
    return alfbuf.load(shutil.copytree(home / "folder", home / "copy"))


def through_a_state_dict(buffer, home):
    torch.save(buffer.state_dict(), home / "state")
    other = build()
    other.load_state_dict(torch.load(home / "state", weights_only=True))
    return other


@pytest.mark.parametrize("restore", [through_a_file, through_a_folder, through_a_state_dict])
def test_an_open_episode_stays_dropped_though_its_rows_were_cleared(tmp_path, restore):
    buffer = build(path=tmp_path / "folder")
    add(buffer, range(4))
    buffer.drop_episodes(0, 3)
    buffer.clear()
    restored = restore(buffer, tmp_path)
    restored.continue_episodes()
    add(restored, range(4, 9))
    assert restored.list_episodes().begins.tolist() == [6]
