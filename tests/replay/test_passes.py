"""A pass: its order, its ranks, its stride and its state."""

import collections
import itertools
import json
import os
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import alfbuf
from alfbuf import DataBuffer, ReplayBuffer, TensorSpec, errors
from alfbuf.data import BatchDataset, prefetch
from alfbuf.replay import Hindsight, NStep, Transform
from tests.buffers.processes.children import Child
from tests.buffers.processes.ranks import on_ranks
from tests.replay.helpers import NUMBER, STEP, episode, numbers

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

FORKING = {"multiprocessing_context": "fork", "timeout": 120}
LENGTHS = [7, 2, 13, 5, 21, 9, 3, 17, 11, 25]
# Each step's observation is 100 times its episode's number, and its index in that.
STEPS = [100 * number + at for number, length in enumerate(LENGTHS) for at in range(length - 1)]


def demonstrations(**options):
    """Episodes that end in a final row, which is no anchor."""
    buffer = ReplayBuffer(
        STEP, 2, **{"episodes": "no_final", "transforms": [NStep(1, 0.9)]} | options
    )
    for number, length in enumerate(LENGTHS):
        steps = episode(100 * number + np.arange(length), ending="truncated")
        buffer.add_episode(steps, number % 2)
    return buffer


def values_of(batches):
    return [batch["observation"].tolist() for batch, _ in batches]


def counted_in(batches):
    return [x for batch, info in batches for x in batch["observation"][info.mask].tolist()]


def test_seed_and_epoch_fix_the_order_whatever_else_was_drawn(engine_name):
    buffer = demonstrations(seed=1)
    other = demonstrations(seed=2)
    other.get_batch(5)
    order = values_of(buffer.batches(8, seed=5, epoch=3))
    assert values_of(other.batches(8, seed=5, epoch=3)) == order
    assert values_of(buffer.batches(8, seed=5, epoch=4)) != order
    assert values_of(buffer.batches(8, seed=3, epoch=5)) != order
    assert values_of(buffer.batches(8)) != values_of(buffer.batches(8))
    assert sorted(itertools.chain(*order)) == STEPS


class Noise(Transform):
    def bind(self, read, rows, rng):
        def noisy(path, offsets):
            values = read(path, offsets)
            return values + rng.random() if path == "reward" else values

        return noisy


@pytest.mark.parametrize(
    "transform", [Hindsight(lambda one, other: one - other, terminated_fn="keep"), Noise()]
)
def test_a_resumed_pass_also_has_the_random_choices_of_the_transforms(engine_name, transform):
    def rewards(batches):
        return [batch["reward"].tolist() for batch, _ in batches]

    def make(seed):
        goals = dict.fromkeys(("achieved_goal", "desired_goal"), TensorSpec(()))
        spec = STEP | {"observation": goals}
        buffer = ReplayBuffer(spec, 1, episodes="no_final", transforms=[transform], seed=seed)
        steps = episode(range(40), ending="truncated")
        buffer.add_episode(steps | {"observation": dict.fromkeys(goals, np.arange(40))})
        return buffer

    whole = rewards(make(0).batches(8, seed=1))
    assert len({*itertools.chain(*whole)}) >= len(whole)
    first = make(1).batches(8, seed=1)
    buffer = make(2)
    twin_buffer = make(2)
    resumed = buffer.batches(8, seed=1)
    before = rewards(itertools.islice(first, 2))
    resumed.load_state_dict(first.state_dict())
    assert before + rewards(resumed) == whole
    assert rewards([buffer.get_batch(8)]) == rewards([twin_buffer.get_batch(8)])


@settings(max_examples=60)
@given(
    count=st.integers(0, 40),
    phases=st.lists(st.tuples(st.integers(1, 7), st.integers(1, 5), st.integers(0, 3)), max_size=3),
    last=st.tuples(st.integers(1, 7), st.integers(1, 5)),
    shuffle=st.booleans(),
)
def test_each_anchor_counts_once_however_ranks_and_sizes_change(count, phases, last, shuffle):
    buffer = numbers(count, max_length=64)
    counted = []
    state = None
    for ranks, size, steps in [*phases, (*last, None)]:
        passes = [
            buffer.batches(size, rank=rank, world_size=ranks, shuffle=shuffle)
            for rank in range(ranks)
        ]
        for each in passes if state else ():
            each.load_state_dict(state)
        length = len(passes[0])
        taken = [[*itertools.islice(each, steps)] for each in passes]
        assert len({tuple(len(batch) for batch, _ in batches) for batches in taken}) == 1
        masks = [info.mask for batches in taken for _, info in batches]
        assert sum(int((~mask).sum()) for mask in masks) < ranks
        counted += [x for own in taken for batch, info in own for x in batch[info.mask].tolist()]
        assert all(each.state_dict() == passes[0].state_dict() for each in passes)
        state = json.loads(json.dumps(passes[-1].state_dict()))
    assert sorted(counted) == [*range(count)]
    assert state["steps"] == length == len(passes[0])


@pytest.mark.parametrize("ranks", [2, 3, 7])
def test_real_ranks_count_each_anchor_once_and_keep_in_step(tmp_path, ranks):
    demonstrations().save(tmp_path / "file")

    def train(rank):
        buffer = alfbuf.load(tmp_path / "file", read_only=True)
        counts = torch.zeros(1000)
        batches = buffer.batches(4, rank=rank, world_size=ranks)
        for batch, info in batches:
            step = torch.bincount(batch["observation"][info.mask], minlength=1000)
            dist.all_reduce(step)  # A rank with more steps than the others would fail here.
            counts += step
        return len(batches), counts.tolist()

    for steps, counts in on_ranks(ranks, train, tmp_path):
        assert steps == -(-len(STEPS) // (4 * ranks))
        assert counts == np.bincount(STEPS, minlength=1000).tolist()


def through_prefetch(one_pass):
    batches = prefetch(one_pass, depth=3)
    return batches, batches.state_dict


def through_workers(one_pass):
    dataset = BatchDataset(one_pass)
    return dataset.loader(num_workers=2, **FORKING), dataset.state_dict


FEEDS = [lambda one_pass: (one_pass, one_pass.state_dict), through_prefetch, through_workers]


@pytest.mark.parametrize("feed", FEEDS, ids=["plain", "prefetch", "workers"])
def test_a_killed_and_resumed_run_sees_the_batches_of_an_unbroken_one(tmp_path, feed):
    checkpoint = tmp_path / "checkpoint.pt"

    def train(dies_after):
        os.setsid()
        buffer = demonstrations()
        saved = torch.load(checkpoint) if checkpoint.exists() else {"seen": [], "pass": None}
        for epoch in range(saved["pass"]["epoch"] if saved["pass"] else 0, 2):
            one_pass = buffer.batches(10, seed=7, epoch=epoch, rank=1, world_size=2)
            if state := saved.pop("pass", None):
                one_pass.load_state_dict(state)
            batches, state_dict = feed(one_pass)
            assert len(batches) == 6
            for batch, _ in batches:
                saved["seen"].append(batch["observation"].tolist())
                torch.save(saved | {"pass": state_dict()}, checkpoint)
                if len(saved["seen"]) == dies_after:
                    os.killpg(0, 9)  # with its workers
        return saved["seen"]

    for dies_after in (3, 6, 7):
        with Child(train, dies_after) as child, pytest.raises(EOFError):
            child.result()
        assert len(torch.load(checkpoint)["seen"]) == dies_after
    with Child(train, None) as child:
        resumed = child.result()
    passes = [demonstrations().batches(10, seed=7, epoch=e, rank=1, world_size=2) for e in (0, 1)]
    assert resumed == values_of(itertools.chain(*passes))


def test_drop_last_leaves_out_less_than_one_step(engine_name):
    passes = [demonstrations().batches(8, rank=r, world_size=3, drop_last=True) for r in range(3)]
    assert [len(each) for each in passes] == [4] * 3
    counted = counted_in(itertools.chain(*passes))
    assert len(counted) == len({*counted}) == 96


def test_a_stride_counts_from_each_episodes_first_anchor(engine_name):
    buffer = demonstrations(transforms=[])
    tiles = buffer.batches(5, 4, boundary="pad", stride=4)
    assert len(tiles) == 7
    rows = [100 * number + at for number, length in enumerate(LENGTHS) for at in range(length)]
    assert sorted(counted_in(tiles)) == rows
    found = counted_in(buffer.batches(9, stride=5))
    assert sorted(found) == [x for x in rows if x % 5 == 0]
    ((batch, _),) = buffer.batches(99, 3, boundary="within", burn_in=2, stride=9)
    assert sorted(batch["observation"][:, 0].tolist())[:5] == [0, 200, 300, 400, 409]


def test_windows_that_cross_episodes_tile_each_env(engine_name):
    ((_, info),) = demonstrations().batches(99, 10, stride=10, shuffle=False)
    assert info.positions.tolist() == [0, 10, 20, 30, 40] * 2


def test_a_ring_that_has_wrapped_gives_its_anchors_oldest_first():
    buffer = ReplayBuffer(STEP, 1, 203, episodes="no_final", transforms=[NStep(1, 0.9)])
    ends = np.cumsum([1, 90, 2, 150, 64, 65, 1, 3])
    for first, end in itertools.pairwise([0, *ends]):
        buffer.add_episode(episode(range(first, end), ending="truncated"))
    wanted = [at for at in range(ends[-1] - 203, ends[-1]) if at + 1 not in ends]
    assert counted_in(buffer.batches(50, shuffle=False)) == wanted


def test_ranks_stay_in_step_when_episodes_are_dropped_at_different_steps(engine_name):
    buffer = demonstrations()
    first, second = (buffer.batches(4, rank=rank, world_size=2) for rank in range(2))
    early = [*itertools.islice(first, 5)]
    buffer.drop_episodes(buffer.list_episodes().select(slice(1, None)))
    batches = [*early, *first], [*second]
    assert [len(batch["observation"]) for batch, _ in batches[0]] == [4] * 13
    assert [len(batch["observation"]) for batch, _ in batches[1]] == [4] * 13
    assert max(itertools.chain(*values_of(batches[1]))) < 100
    counts = collections.Counter(counted_in(itertools.chain(*batches)))
    assert counts == dict.fromkeys([*range(6), *counted_in(early)], 1)


def test_several_ranks_must_say_which_they_are():
    with pytest.raises(errors.InvalidValueError, match="world_size=2 needs rank="):
        demonstrations().batches(4, world_size=2)


def test_a_whole_checkpoint_is_not_taken_for_the_state_of_a_pass():
    batches = demonstrations().batches(4)
    with pytest.raises(errors.FormatError, match=r"keys \['model', 'pass'\]"):
        batches.load_state_dict({"model": {}, "pass": batches.state_dict()})


def test_ranks_raise_if_nothing_is_left_to_repeat():
    buffer = demonstrations()
    batches = buffer.batches(4, rank=0, world_size=2)
    buffer.clear()
    with pytest.raises(errors.StateError, match="in step"):
        next(batches)


def test_a_state_resumes_on_a_buffer_that_has_grown_or_was_labelled(tmp_path):
    buffer = demonstrations(max_length=None, path=tmp_path)
    first = buffer.batches(10)
    before = counted_in(itertools.islice(first, 4))
    state = first.state_dict()
    buffer.add_episode(episode(5000 + np.arange(5000)))
    buffer.add_field("label", TensorSpec(()))
    buffer.set_field("reward", 0, np.arange(50), np.arange(50.0))
    resumed = alfbuf.load(tmp_path, read_only=True).batches(10)
    resumed.load_state_dict(state)
    assert sorted(before + counted_in(resumed)) == STEPS


def other_values():
    buffer = demonstrations()
    for env, count in enumerate(buffer.get_current_position().tolist()):
        buffer.set_field("observation", env, np.arange(count), -np.arange(count))
    return buffer.batches(10)


def without_an_episode():
    buffer = demonstrations()
    buffer.drop_episodes(0, 0)
    return buffer.batches(10)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (without_an_episode, "its 103 anchors are not the 97 here"),
        (lambda: demonstrations(max_length=50).batches(10), "anchors are not"),
        (lambda: demonstrations().batches(10, 2), "anchors are not"),
        (lambda: demonstrations().batches(10, stride=2), "anchors are not"),
        (lambda: demonstrations().batches(10, episodes=(0, 0)), "anchors are not"),
        (lambda: numbers(5).batches(10), "had 2 envs"),
        (other_values, "other values"),
        (lambda: demonstrations().batches(10, epoch=2), "state is of epoch 1"),
    ],
)
def test_the_state_of_another_pass_is_refused(make, message):
    first = demonstrations().batches(10, epoch=1)
    next(first)
    other = make()
    length = len(other)
    with pytest.raises(errors.StateError, match=message):
        other.load_state_dict(first.state_dict())
    assert len([*other]) == length


@pytest.mark.parametrize("change", [{"turns": 999}, {"turns": -1}, {"version": 2}, {"stops": None}])
def test_a_damaged_state_is_refused(change):
    batches = demonstrations().batches(10)
    with pytest.raises(errors.FormatError):
        batches.load_state_dict(batches.state_dict() | change)


def test_a_state_of_version_1_goes_on_in_the_same_order():
    """Another permutation would repeat anchors in a resumed epoch, so it needs a new version."""
    batches = numbers(12).batches(4)
    state = {
        "version": 1,
        "epoch": 0,
        "key": 3820160329515922016,
        "shuffle": True,
        "turns": 4,
        "steps": 1,
        "anchors": 12,
        "stops": [12],
        "checksum": 1967897160,
        "probes": {"": 101528730},
    }
    batches.load_state_dict(state)
    assert [batch.tolist() for batch, _ in batches] == [[6, 8, 4, 2], [5, 1, 9, 11]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 2, "world_size": 2}, "below world_size=2"),
        ({"rank": 1}, "below world_size=1"),
        ({"world_size": 0}, "world_size"),
        ({"stride": 0}, "stride"),
        ({"epoch": -1}, "epoch"),
        ({"seed": 0.5}, "seed"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(errors.InvalidValueError, match=message):
        numbers(5).batches(2, **options)


def test_a_data_buffers_ranks_need_drop_last(engine_name):
    items = DataBuffer(NUMBER, 20)
    items.add_batch(np.arange(11))
    with pytest.raises(errors.InvalidValueError, match="drop_last=True"):
        items.batches(2, rank=0, world_size=2)
    passes = [items.batches(2, rank=rank, world_size=2, drop_last=True) for rank in range(2)]
    assert torch.cat([*itertools.chain(*passes)]).unique().numel() == 8


def test_a_pass_over_10_to_the_8_anchors_takes_no_memory_to_start():
    buffer = ReplayBuffer(TensorSpec((), "uint8"), 1, 10**8)
    for _ in range(10):
        buffer.extend(np.zeros((1, 10**7), np.uint8))
    tracemalloc.start()
    batches = buffer.batches(250, rank=3, world_size=8)
    batches.load_state_dict(batches.state_dict() | {"turns": 10**8 - 4000, "steps": 49_998})
    positions = torch.cat([info.positions for _, info in batches])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6
    assert len(batches) == 50_000
    assert positions.unique().numel() == 500
    assert (positions // 10**7).unique().numel() == 10


def test_prefetch_advances_a_pass_only_as_it_hands_batches_over(engine_name):
    wanted = values_of(demonstrations().batches(10, seed=0))
    one_pass = demonstrations().batches(10, seed=0)
    with prefetch(one_pass, depth=4) as batches:
        taken = values_of(itertools.islice(batches, 3))
    with prefetch(one_pass) as batches:
        assert taken + values_of(batches) == wanted
        assert next(batches, None) is None


def test_a_pass_that_is_loaded_or_read_beside_its_prefetch_is_an_error():
    one_pass = demonstrations().batches(10)
    with prefetch(one_pass) as batches:
        next(one_pass)
        with pytest.raises(errors.StateError, match="advanced or loaded"):
            next(batches)
    with pytest.raises(errors.InvalidValueError, match="batch_size"):
        prefetch(one_pass, 10)


def test_a_plain_dataloader_gives_the_pass_in_order_and_no_wrong_state():
    wanted = values_of(demonstrations().batches(10, seed=0))
    dataset = BatchDataset(demonstrations().batches(10, seed=0))
    assert values_of(DataLoader(dataset, batch_size=None, num_workers=3, **FORKING)) == wanted
    with pytest.raises(errors.StateError, match=r"dataset\.loader"):
        dataset.state_dict()


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, **FORKING}])
def test_a_second_epoch_over_one_pass_is_an_error_and_not_empty(options):
    loader = BatchDataset(demonstrations().batches(50)).loader(**options)
    assert sorted(counted_in(loader)) == STEPS
    with pytest.raises(errors.StateError, match="for each epoch"):
        list(loader)


def test_a_pass_can_be_pickled():
    buffer = demonstrations()
    one_pass = buffer.reader(buffer.list_episodes().select([2, 4])).batches(10)
    next(one_pass)
    assert values_of(pickle.loads(pickle.dumps(one_pass))) == values_of(one_pass) != []


@pytest.mark.parametrize(
    "wrap",
    [
        lambda one_pass: one_pass,
        prefetch,
        lambda one_pass: BatchDataset(one_pass).loader(num_workers=1, **FORKING),
        lambda one_pass: DataLoader(BatchDataset(one_pass), None, num_workers=2, **FORKING),
    ],
)
def test_a_second_epoch_over_one_pass_is_an_error(wrap):
    one_pass = demonstrations().batches(50, seed=0)
    assert sorted(counted_in(wrap(one_pass))) == STEPS
    with pytest.raises(errors.StateError, match="make a new one for each epoch"):
        [*wrap(one_pass)]


def test_a_pass_goes_on_when_a_dataset_shares_its_buffer(engine_name):
    buffer = demonstrations()
    one_pass = buffer.batches(10, seed=0)
    first = counted_in([next(one_pass)])
    BatchDataset(buffer.batches(10))
    assert buffer.share_memory().is_shared  # which skips the test where nothing can be shared
    assert one_pass.state_dict()["steps"] == 1
    assert sorted(first + counted_in(one_pass)) == STEPS


def test_a_state_is_refused_on_other_data_with_the_same_endings():
    def of_episodes(first):
        buffer = ReplayBuffer(STEP, 1, None, episodes="no_final")
        for number in range(10):
            buffer.add_episode(episode(first + 20 * number + np.arange(20), ending="truncated"))
        return buffer.batches(8, seed=0)

    with pytest.raises(errors.StateError, match="held other values"):
        of_episodes(1000).load_state_dict(of_episodes(0).state_dict())
