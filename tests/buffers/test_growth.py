"""Buffers with no max_length, and room for bytes that grows."""

import gc
import os

import numpy as np
import pytest
import torch

import alfbuf
from alfbuf import DataBuffer, Queue, RaggedSpec, ReplayBuffer, RingBuffer, TensorSpec, TextSpec
from alfbuf.errors import FormatError, StateError, UnsupportedError
from alfbuf.replay import (
    Chunk,
    EpisodeReturn,
    FrameStack,
    Hindsight,
    Normalize,
    NStep,
    Online,
    Prioritized,
    Recent,
    Selector,
    Slot,
    Uniform,
)
from tests.faults import FLAG, REAL, each

WIDE = TensorSpec((1000,), "int64")
HOMES = {
    "private": lambda path: {},
    "shared": lambda path: {"allow_multiprocess": True},
    "disk": lambda path: {"path": path},
}


def wide(numbers):
    return np.asarray(numbers)[..., None].repeat(WIDE.numel, -1)


class Rarest(Selector):
    """Draws the anchors that it has drawn least often, which it counts in a ring of its own."""

    def slots(self):
        return {"draws": Slot(TensorSpec((), "int64"), per_row=True, initial=1)}

    def draw(self, anchors, size, rng):
        env_ids, positions = anchors.all()
        draws = anchors.state["draws"]
        chosen = np.resize(
            draws[env_ids, positions % anchors.max_length].argsort(stable=True), size
        )
        draws[env_ids[chosen], positions[chosen] % anchors.max_length] += 1
        return env_ids[chosen], positions[chosen], np.ones(size)


def distance(achieved, desired):
    return (achieved - desired).abs()


GOALS = {"achieved_goal": REAL, "desired_goal": REAL}
STEP = {
    "observation": GOALS,
    "reward": REAL,
    "terminated": FLAG,
    "truncated": FLAG,
    "ballast": WIDE,
}
PARTS = {
    "Uniform": lambda: {"transforms": [FrameStack("observation", 3), NStep(2, 0.5)]},
    "Prioritized": lambda: {"selector": Prioritized(), "transforms": [EpisodeReturn(0.5)]},
    "Recent": lambda: {"selector": Recent(5, 0.5), "transforms": [Normalize()]},
    "Online": lambda: {"selector": Online(Uniform()), "transforms": [Chunk("reward", [0, 2])]},
    "your own": lambda: {
        "selector": Rarest(),
        "transforms": [Hindsight(distance, terminated_fn="keep")],
    },
}


@each("parts", PARTS)
@each("home", HOMES)
def test_it_draws_what_a_ring_with_ample_room_draws(parts, home, tmp_path):
    def make(length, **options):
        return ReplayBuffer(STEP, 2, length, episodes="next_step", seed=3, **parts(), **options)

    growing = make(None, **home(tmp_path))
    ring = make(128)
    lengths = set()
    for time in range(100):
        step = {
            "observation": {"achieved_goal": [time, -time], "desired_goal": [0, 0]},
            "reward": [time, 1],
            "terminated": [time % 5 == 3, False],
            "truncated": [False, time % 4 == 2],
            "ballast": wide([time, time]),
        }
        for buffer in growing, ring:
            buffer.add_batch(step)
        if time > 8:
            (ours, our_info), (theirs, their_info) = (it.get_batch(6, 2) for it in (growing, ring))
            torch.testing.assert_close(ours, theirs)
            assert torch.equal(our_info.positions, their_info.positions)
        lengths.add(growing.nbytes)
    assert len(growing) == 200 and len(lengths) > 4


@each("home", HOMES)
def test_point_clouds_are_all_kept(home, tmp_path):
    clouds = DataBuffer(RaggedSpec((3,)), 2000, **home(tmp_path))
    for first in range(0, 2000, 100):
        clouds.add_batch([np.full((1024, 3), first + at, np.float32) for at in range(100)])
    assert clouds.get_all().padded()[:, -1, -1].tolist() == [*range(2000)]


def test_a_load_into_more_envs_keeps_every_row_of_bytes(tmp_path):
    spec = {"task": TextSpec(), "terminated": FLAG, "truncated": FLAG}
    buffer = ReplayBuffer(spec, 1, 2000, episodes="no_final")
    for number in range(20):
        ends = np.arange(100) == 99
        buffer.add_episode(
            {"task": [str(number) * 5000] * 100, "terminated": ends, "truncated": ends}
        )
    buffer.save(tmp_path / "file")
    assert len(alfbuf.load(tmp_path / "file", num_environments=8)) == 2000


def test_a_pass_goes_on_over_growth():
    items = DataBuffer(WIDE, None)
    items.add_batch(wide(range(6)))
    seen = []
    for batch in items.batches(2, shuffle=False):
        seen += batch[:, 0].tolist()
        items.add_batch(wide([-1] * 50))
    assert seen == [*range(6)]


def test_removed_rows_make_room_so_that_it_does_not_grow_for_ever():
    ring = RingBuffer(WIDE, 1, None)
    sizes = set()
    for first in range(0, 1000, 10):
        ring.extend(wide([range(first, first + 10)]))
        assert ring.has_space() and ring.dequeue(n=10)[0, :, 0].tolist() == [
            *range(first, first + 10)
        ]
        sizes.add(ring.nbytes)
    assert len(sizes) == 1


def test_a_max_bytes_that_is_given_still_costs_rows():
    texts = DataBuffer(TextSpec(), None, max_bytes=10)
    texts.add_batch([*"abcdefghijkl"])
    assert texts.get_all() == [*"cdefghijkl"] and not texts.is_full()


def test_a_wrapped_ring_can_be_loaded_to_grow_and_back(tmp_path):
    ring = DataBuffer(WIDE, 7)
    ring.add_batch(wide(range(100)))
    ring.save(tmp_path / "ring")
    from_state = DataBuffer(WIDE, None)
    from_state.load_state_dict(ring.state_dict())
    for growing in from_state, alfbuf.load(tmp_path / "ring", capacity=None):
        for number in range(100, 140):
            growing.add_batch(wide([number]))
        assert growing.get_all()[:, 0].tolist() == [*range(93, 140)]
        growing.save(tmp_path / "grown")
        assert alfbuf.load(tmp_path / "grown", capacity=2).get_all()[:, 0].tolist() == [138, 139]


def test_its_tensors_follow_it():
    items = DataBuffer({"x": WIDE}, None, allow_multiprocess=True)
    items.add_batch({"x": wide(range(100))})
    storage = items.get_buffer("data|x")
    assert storage.is_shared() and storage[0, :100, 0].tolist() == [*range(100)]


def test_a_device_and_a_queue_refuse_to_grow():
    with pytest.raises(UnsupportedError, match=r"grows in host memory.*output_device"):
        DataBuffer(REAL, None, device="meta")
    with pytest.raises(UnsupportedError, match="needs a capacity"):
        Queue(REAL, None)
    items = DataBuffer(REAL, None).to("meta")
    items.add_batch([1.0])
    assert (items.device.type, items.get_batch(1).device.type) == ("cpu", "meta")


def test_a_folder_takes_little_more_than_its_rows(tmp_path):
    items = DataBuffer(TensorSpec((2**17,), "uint8"), None, path=tmp_path)
    for count in range(1, 1000):
        items.add_batch(np.zeros((1, 2**17), np.uint8))
        size = sum(file.stat().st_size for file in tmp_path.iterdir())
        assert size <= 1.1 * max(count * 2**17, 10**8)


def test_a_folder_gains_priorities_and_statistics(tmp_path):
    spec = {"observation": REAL, "terminated": FLAG, "truncated": FLAG}
    parts = {"selector": Prioritized(1, eps=0), "transforms": [Normalize()]}
    buffer = ReplayBuffer(spec, 1, None, episodes="no_final", path=tmp_path)
    buffer.add_episode({"observation": [1, 3], "terminated": [0, 1], "truncated": [0, 0]})
    with pytest.raises(StateError, match="in use, so it cannot gain"):
        alfbuf.load(tmp_path, **parts)
    del buffer
    gc.collect()
    buffer = alfbuf.load(tmp_path, **parts)
    assert buffer.get_batch(4)[1].probabilities.tolist() == [0.5] * 4
    buffer.update_priority(0, [0, 1], [0, 5])
    del buffer
    assert alfbuf.load(tmp_path).get_batch(4)[0]["observation"].tolist() == [1] * 4
    with pytest.raises(FormatError, match="cannot lose a part"):
        alfbuf.load(tmp_path, selector=Uniform())


@pytest.mark.parametrize("damage", ["cut", "missing"])
def test_a_block_that_is_cut_short_or_missing_is_damage(damage, tmp_path):
    items = DataBuffer(WIDE, None, path=tmp_path)
    items.add_batch(wide(range(100)))
    items.flush()
    del items
    largest = max(tmp_path.iterdir(), key=lambda file: file.stat().st_size)
    os.truncate(largest, 4096) if damage == "cut" else largest.unlink()
    for _ in range(2):  # the second time as after a restart
        with pytest.raises(FormatError, match="damaged"):
            alfbuf.load(tmp_path)
        (tmp_path / "alfbuf.live").unlink(missing_ok=True)
