"""A reader: a split, other transforms or another selector over the same rows."""

import copy
import itertools
import pickle
from random import Random

import numpy as np
import pytest
import torch
from hypothesis import settings

import alfbuf
from alfbuf import CompressedSpec, ReplayBuffer, TensorSpec, TextSpec, errors
from alfbuf.data import BatchDataset, prefetch
from alfbuf.replay import (
    Map,
    Normalize,
    NStep,
    Online,
    Prioritized,
    SamplesPerInsert,
    Scaler,
    Selector,
    Slot,
)
from tests.buffers.processes.children import Child
from tests.replay import model_parts
from tests.replay.checks import Pair, anchors_of
from tests.replay.helpers import STEP, assert_frequencies, distinct, episode, numbers
from tests.replay.model import Window
from tests.replay.parts import real_part
from tests.replay.test_combinations import (
    LAYOUTS,
    OPERATIONS,
    some_selector,
    some_transforms,
    some_window,
)
from tests.replay.test_selectors import SELECTORS, uneven_pair


def three_episodes(**options):
    buffer = ReplayBuffer(STEP, 1, **{"episodes": "no_final", "seed": 0} | options)
    for observations in ([0, 1, 2], [10, 11], [20, 21, 22, 23]):
        buffer.add_episode(episode(observations, ending="truncated"))
    return buffer


def split(buffer, which, **options):
    return buffer.reader(buffer.list_episodes().select(which), **options)


def seen_by(reader, *window):
    return distinct(reader.get_batch(200, *window)[0]["observation"])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(settings.default.max_examples // 25))
def test_a_reader_agrees_with_the_model_while_the_buffer_changes(engine_name, layout, seed):
    """With an odd seed the buffer has no transforms, so the reader's are all its own."""
    random = Random(f"{engine_name} {layout} {seed}")
    selector = some_selector(random)
    pair = Pair(2, random.choice([7, 18, 70]), layout, selector, some_transforms(random, layout))
    transforms = pair.buffer.transforms
    if seed % 2:
        parts = pair.model.transforms
        pair.model.transforms = []
        pair.buffer = pair.new_buffer()
        pair.model.transforms = parts
    own_selector = real_part(selector.base if type(selector) is model_parts.Online else selector)
    writes = OPERATIONS | {"check_episodes": 0, "drop_selected": 0}

    def write():
        (name,) = random.choices([*writes], [*writes.values()])
        getattr(pair, name)(random)

    for _ in range(2):
        for _ in range(8):
            write()
        row_indices, episodes = pair.some_split(random)
        reader = pair.buffer.reader(row_indices, selector=own_selector, transforms=transforms)
        window = some_window(random, pair.envs, layout)
        for _ in range(5):
            pair.check_reader(reader, episodes, window)
            write()


@pytest.mark.parametrize("selector", SELECTORS, ids=repr)
@pytest.mark.parametrize(
    ("window", "batch_size"),
    [(Window(), 20_000), (Window(3), 20_000), (Window(3, "within", 1, groups=2), 11)],
)
def test_frequencies_are_those_of_the_model(selector, window, batch_size):
    pair = uneven_pair(selector)
    row_indices, episodes = pair.some_split(Random(3))
    reader = pair.buffer.reader(row_indices, selector=pair.buffer.selector)
    calls = 600 if batch_size < 100 else 1
    infos = [reader.get_batch(batch_size, **window._asdict())[1] for _ in range(calls)]
    drawn = torch.cat([torch.stack([info.env_ids, info.positions], -1) for info in infos], -2)
    groups = pair.anchors_within(episodes, window)
    assert 0 < sum(map(len, groups)) < sum(map(len, pair.model.anchors(window)))
    for anchors, valid in zip(drawn.view(len(groups), -1, 2).tolist(), groups, strict=True):
        assert_frequencies([*map(tuple, anchors)], selector.chances(pair.model, valid))


def test_no_window_leaves_the_episodes(engine_name):
    buffer = three_episodes()
    assert seen_by(split(buffer, [0, 2]), 3) == {(0, 1, 2), (20, 21, 22), (21, 22, 23)}
    assert seen_by(split(buffer, [1, 0]), 4) == {(0, 1, 2, 10), (1, 2, 10, 11)}
    ((batch, _),) = buffer.batches(9, 2, episodes=buffer.list_episodes().select(1))
    assert batch["observation"].tolist() == [[10, 11]]
    ((batch, _),) = split(buffer, [0, 1]).batches(9, episodes=([0, 0], [3, 5]))
    assert distinct(batch["observation"]) == {10, 11}
    with pytest.raises(errors.NotEnoughDataError, match="in the reader's episodes"):
        split(buffer, 1).get_batch(1, 3)


def test_a_validation_set_has_the_buffers_scaling_and_not_its_augmentation(engine_name):
    def shift(batch):
        return batch | {"observation": batch["observation"] + 100}

    buffer = three_episodes(transforms=[Normalize(), Map(shift)])
    plain = split(buffer, 1, transforms=[Normalize()])
    stored = np.array([0, 1, 2, 10, 11, 20, 21, 22, 23])
    wanted = (stored[3:5] - stored.mean()) / stored.std()
    np.testing.assert_allclose(plain.read(0, [3, 4])[0]["observation"], wanted, rtol=1e-6)
    found = split(buffer, 1).read(0, [3, 4])[0]["observation"]
    np.testing.assert_allclose(found, wanted + 100, rtol=1e-6)
    assert Scaler(plain).statistics("observation")[0] == pytest.approx(stored.mean())
    assert split(buffer, 1, transforms=[]).output_spec == STEP


def test_a_uniform_draw_takes_no_new_row_from_online(engine_name):
    buffer = numbers(4, selector=Online())
    reader = buffer.reader()
    assert_frequencies(reader.get_batch(2000)[0].tolist(), dict.fromkeys(range(4), 1))
    buffer.add(4)
    assert distinct(reader.get_batch(200)[0]) == {*range(5)}
    assert buffer.get_batch(5)[0].tolist() == [*range(5)]


def test_the_limiter_neither_holds_a_reader_back_nor_counts_it(engine_name):
    limiter = SamplesPerInsert(1, min_size=1, tolerance=20)
    buffer = three_episodes(limiter=limiter)
    for reader in (buffer.reader(), split(buffer, 0)):
        assert reader.can_sample(500)
        reader.get_batch(500)
    assert buffer.can_sample(9)


def test_a_reader_weighs_the_buffers_priorities_in_its_own_way(engine_name):
    buffer = numbers(3, selector=Prioritized(alpha=1, eps=0))
    buffer.update_priority(0, [0, 1, 2], [1, 4, 0])
    batch, info = buffer.reader(selector=Prioritized(0.5, 1, 0)).get_batch(200)
    assert dict(distinct(batch, info.probabilities)) == pytest.approx({0: 1 / 3, 1: 2 / 3})
    assert dict(distinct(batch, info.importance_weights)) == {0: 1, 1: 0.5}
    assert distinct(buffer.reader(selector=Prioritized(alpha=0, eps=0)).get_batch(99)[0]) == {0, 1}
    batch, info = buffer.reader(selector=buffer.selector).get_batch(200)
    assert dict(distinct(batch, info.probabilities)) == pytest.approx({0: 0.2, 1: 0.8})


class Last(Selector):
    def draw(self, anchors, size, rng):
        assert anchors.all()[1].tolist() == [0, 1, 2, 3, 4]
        return *anchors.at([anchors.count - 1] * size), [1] * size


class Counting(Last):
    def slots(self):
        return {"draws": Slot(TensorSpec(()))}


def test_your_own_selector_sees_only_the_readers_anchors(engine_name):
    assert seen_by(split(three_episodes(), [0, 1], selector=Last())) == {11}


@pytest.mark.parametrize(
    ("own", "parts", "message"),
    [
        ({}, {"selector": Prioritized()}, "Prioritized needs the priorities"),
        ({}, {"selector": Counting()}, "Counting needs the priorities or slots"),
        ({"selector": Online()}, {"selector": Online()}, "draw uniformly through the reader"),
        ({}, {"transforms": [Normalize()]}, "statistics="),
        ({"transforms": [Normalize()]}, {"transforms": [Normalize(min_std=9)]}, "min_std"),
        ({"transforms": [Normalize()]}, {"transforms": [Normalize(mode="range")]}, "mode"),
    ],
)
def test_a_part_whose_state_the_buffer_lacks_is_refused(own, parts, message):
    with pytest.raises(errors.UnsupportedError, match=message):
        three_episodes(**own).reader(**parts)


def test_it_follows_moves_new_fields_growth_and_loads():
    buffer = three_episodes(max_length=None, selector=Prioritized())
    early = copy.deepcopy(buffer.state_dict())
    buffer.add({name: leaf[0] for name, leaf in episode([30], ending=None).items()})
    reader = split(buffer, [1, 3], selector=buffer.selector)
    assert seen_by(reader) == {10, 11, 30}
    buffer.share_memory()
    steps = episode(range(31, 40_000))
    buffer.extend({name: np.array([leaf]) for name, leaf in steps.items()})
    assert max(seen_by(reader)) > 30_000
    buffer.load_state_dict(early)
    assert seen_by(reader) == {10, 11}
    buffer.add_field("label", TensorSpec(()), 7)
    assert reader.get_batch(2)[0]["label"].tolist() == [7, 7]
    assert seen_by(pickle.loads(pickle.dumps(reader))) == {10, 11}


@pytest.mark.parametrize("home", ["file", "folder"])
def test_it_reads_byte_fields_in_place_through_prefetch_and_workers(tmp_path, home):
    spec = STEP | {"text": TextSpec(), "image": CompressedSpec(TensorSpec((4,), "uint8"))}
    written = ReplayBuffer(spec, 1, None, episodes="no_final", path=tmp_path / "folder")
    for first in (0, 10, 20):
        values = first + np.arange(3)
        more = {"text": [*map(str, values)], "image": values[:, None].repeat(4, 1)}
        written.add_episode(episode(values) | more)
    written.save(tmp_path / "file")
    reader = split(alfbuf.load(tmp_path / home, read_only=True), 1, transforms=[NStep(1, 0.5)])
    forking = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 120}
    batches = [*BatchDataset(reader, 50, num_batches=1).loader(**forking), *reader.batches(3)]
    with prefetch(reader, 50) as ahead:
        batches.append(next(ahead))
    assert len(batches) == 3
    for batch, _ in batches:
        assert distinct(batch["observation"]) == {10, 11, 12}
        assert batch["text"] == [*map(str, batch["observation"].tolist())]
        assert torch.equal(batch["image"][:, 3].long(), batch["observation"])
    assert reader.statistics("image")["image"].mean.tolist() == [11] * 4


def test_beside_a_writer_it_gives_nothing_overwritten_and_nothing_of_other_episodes():
    """With a compressed field, a sample can be overrun after the engine has made it."""
    spec = STEP | {"observation": CompressedSpec(TensorSpec((4096,), "int64"))}
    buffer = ReplayBuffer(spec, 1, 64, episodes="no_final", allow_multiprocess=True)

    def write():
        for first in itertools.count(0, 4):
            buffer.add_episode(episode((first + np.arange(4))[:, None].repeat(4096, 1)))

    with Child(write):
        ran_out = 0
        while ran_out < 10:
            chosen = buffer.list_episodes().select(slice(None, None, 2))
            reader = buffer.reader(chosen)
            try:
                while True:
                    batch, info = reader.get_batch(16)
                    assert (batch["observation"] == info.positions[:, None]).all()
                    assert {at // 4 for _, at in anchors_of(info)} <= distinct(chosen.begins // 4)
            except errors.NotEnoughDataError:
                ran_out += len(chosen.begins) > 0


def test_a_selector_cannot_draw_from_outside_the_readers_episodes(engine_name):
    class HeldOut(Selector):
        def draw(self, anchors, size, rng):
            return np.zeros(size, np.int64), np.full(size, 4), np.full(size, 0.5)

    buffer = ReplayBuffer(STEP, 1, 10, episodes="no_final")
    for first in (0, 10):
        buffer.add_episode(episode(first + np.arange(3), ending="truncated"))
    listed = buffer.list_episodes()
    batch, _ = buffer.reader(listed.select(1), selector=HeldOut()).get_batch(1)
    assert batch["observation"].tolist() == [11]
    with pytest.raises(errors.InvalidValueError, match="not a valid anchor of the reader's"):
        buffer.reader(listed.select(0), selector=HeldOut()).get_batch(1)
