"""Episodes as things: passes, drops, copies, and loads into another shape."""

import itertools
import math
import os
import signal
from random import Random

import numpy as np
import pytest
import torch

import alfbuf
from alfbuf import ReplayBuffer, TensorSpec, errors
from alfbuf.replay import Chunk, FrameStack, Map, NStep, Online, Prioritized, Recent
from alfbuf.replay.episodes import LAYOUTS
from alfbuf.store.runtime import LOGGED_DROPS
from tests import faults
from tests.buffers.processes.children import Child
from tests.replay import model_parts
from tests.replay.checks import Pair
from tests.replay.helpers import NUMBER, STEP, assert_frequencies, distinct, episode, numbers
from tests.replay.model_parts import ACHIEVED


def three_episodes(**options):
    buffer = ReplayBuffer(STEP, 2, 8, **{"episodes": "no_final", "seed": 0} | options)
    for env, observations in [(0, [0, 1, 2]), (1, [10, 11]), (0, [20, 21, 22, 23])]:
        buffer.add_episode(episode(observations, [1] * len(observations)), env)
    return buffer


def with_env_axis(steps):
    return {name: [leaf] for name, leaf in steps.items()}


def seen_in_a_pass(buffer, **options):
    return sorted(
        x for batch, _ in buffer.batches(4, **options) for x in batch["observation"].tolist()
    )


def test_a_chunk_equals_slicing_with_edge_padding(engine_name):
    buffer = three_episodes(transforms=[Chunk("observation", range(-1, 3))])
    batch, _ = buffer.read([0, 0, 1], [0, 5, 1])
    assert batch["observation"].tolist() == [[0, 0, 1, 2], [21, 22, 23, 23], [10, 11, 11, 11]]
    assert batch["is_pad"]["observation"].tolist() == [[1, 0, 0, 0], [0, 0, 0, 1], [0, 0, 1, 1]]


def test_a_pass_can_keep_to_some_episodes_and_drop_its_short_batch():
    buffer = three_episodes()
    assert seen_in_a_pass(buffer, episodes=([0, 1, 0], [4, 0, 6])) == [10, 11, 20, 21, 22, 23]
    for wrong in ([*range(7)], [(0, 1), (1, 0)]):
        with pytest.raises(errors.InvalidValueError, match="env_ids, positions"):
            buffer.batches(1, episodes=wrong)
    assert seen_in_a_pass(buffer, episodes=buffer.list_episodes([1])) == [10, 11]
    assert len(seen_in_a_pass(buffer, drop_last=True)) == 8


def order_of_a_pass(buffer):
    return next(buffer.batches(len(buffer)))[1].positions.numpy()


def test_every_order_of_a_pass_is_equally_likely():
    buffer = ReplayBuffer(NUMBER, 1, 70_001, seed=0)
    buffer.extend(np.zeros((1, 4), np.int64))
    orders = [tuple(order_of_a_pass(buffer).tolist()) for _ in range(2000)]
    assert_frequencies(orders, dict.fromkeys(itertools.permutations(range(4)), 1))
    buffer.extend(np.zeros((1, 69_997), np.int64))
    large = order_of_a_pass(buffer)
    assert np.array_equal(np.sort(large), np.arange(70_001))
    assert max(abs(np.corrcoef(large[1:], x)[0, 1]) for x in (large[:-1], range(70_000))) < 0.02


def test_a_pass_beside_a_writer_gives_no_anchor_twice_and_nothing_overwritten(engine_name):
    buffer = ReplayBuffer(TensorSpec((512,), "int64"), 1, 256, allow_multiprocess=True)

    def write():
        for position in itertools.count():
            buffer.add(np.full(512, position))

    with Child(write):
        passes_cut_short = 0
        while passes_cut_short < 5:
            is_full = len(buffer) == 256
            seen = []
            for batch, info in buffer.batches(4):
                assert (batch == info.positions[:, None]).all()
                seen += info.positions.tolist()
            assert len(seen) == len({*seen})
            passes_cut_short += is_full and 0 < len(seen) < 250


def test_episodes_are_drawn_evenly_whatever_their_length_and_by_group():
    buffer = three_episodes()
    assert_frequencies(
        buffer.get_episodes(900)[0]["observation"][:, 0].tolist(), {0: 1, 10: 1, 20: 1}
    )
    batch, info = buffer.get_episodes(20, groups=2, fields=["observation"])
    assert [distinct(group[:, 0]) for group in batch["observation"]] == [{0, 20}, {10}]
    assert [distinct(group) for group in info.probabilities] == [{0.5}, {1}]


def many_episodes(**options):
    """Two rings that have wrapped, with trees of four levels. Also gives the whole episodes."""
    rng = np.random.default_rng(0)
    buffer = ReplayBuffer(STEP, 2, 1500, episodes="no_final", seed=0, **options)
    whole = []
    for env in range(2):
        lengths = rng.choice([1, 2, 3, 12], 1100, p=[0.4, 0.3, 0.28, 0.02])
        stops = lengths.cumsum()
        steps = episode(range(stops[-1]))
        steps["terminated"][stops - 1] = True
        for rows in np.array_split(np.arange(stops[-1]), 2):
            buffer.extend({name: np.array(leaf)[None, rows] for name, leaf in steps.items()}, [env])
        whole += [
            (env, stop - length, stop)
            for length, stop in zip(lengths.tolist(), stops.tolist(), strict=True)
            if stop - length >= stops[-1] - 1500
        ]
    return buffer, whole


def test_online_finds_windows_that_lie_far_apart(engine_name):
    buffer, whole = many_episodes(selector=Online())
    ends = {env: stop for env, _, stop in whole}
    wanted = sorted(
        (first - ends[env], env, first)
        for env, begin, stop in whole
        for first in range(begin, stop - 4, 5)
    )
    infos = [buffer.get_batch(7, 5, boundary="within")[1] for _ in range(len(wanted) // 7 + 2)]
    given = [
        (env, position)
        for info in infos
        for env, position, chance in zip(
            info.env_ids.tolist(), info.positions.tolist(), info.probabilities, strict=True
        )
        if chance == 1
    ]
    assert given == [(env, first) for _, env, first in wanted]


@pytest.mark.parametrize("selector", [None, Prioritized()])
def test_any_number_of_drops_between_two_samples_holds(engine_name, selector):
    buffer, whole = many_episodes(selector=selector)
    kept = [whole[at] for at in np.random.default_rng(1).permutation(len(whole))]
    anchors = round(1 / buffer.get_batch(1)[1].probabilities.item())
    for count in (1, 3, LOGGED_DROPS, LOGGED_DROPS + 1, 2):
        env_ids, begins, stops = np.array(kept[:count]).T
        del kept[:count]
        buffer.drop_episodes(env_ids, stops - 1)
        anchors -= (stops - begins).sum()
        assert buffer.get_batch(1)[1].probabilities.item() == pytest.approx(1 / anchors)
        _, info = buffer.get_episodes(200)
        assert distinct(info.env_ids, info.positions) <= {(env, begin) for env, begin, _ in kept}
        assert info.probabilities[0].item() == pytest.approx(1 / len(kept))


def test_rows_of_an_open_episode_that_lack_their_reach_are_masked():
    buffer = ReplayBuffer(STEP, 1, 8, episodes="next_step", transforms=[NStep(2, 1)])
    buffer.extend(with_env_axis(episode([0, 1, 2, 3], [1] * 4, None)))
    batch, info = buffer.get_episode(0, 2)
    assert info.mask.tolist() == [True, True, False, False]
    assert batch["next_observation"][:2].tolist() == [2, 3]


def test_a_dropped_episode_stays_dropped_after_a_kill_and_in_a_file(engine_name, tmp_path):
    buffer = three_episodes(path=tmp_path / "folder", selector=Prioritized())
    assert 21 in distinct(buffer.get_batch(99)[0]["observation"])

    def drop_and_die():
        buffer.drop_episodes(0, 5)
        os.kill(os.getpid(), signal.SIGKILL)

    with Child(drop_and_die) as child, pytest.raises(EOFError):
        child.result()
    buffer.save(tmp_path / "file")
    others = [alfbuf.load(tmp_path / name) for name in ("file", "folder")]
    for each in (buffer, *others):
        assert distinct(each.get_batch(99)[0]["observation"]) == {0, 1, 2, 10, 11}
        with pytest.raises(errors.OutOfRangeError, match="dropped"):
            each.get_field("reward", 0, 3)


def transitions_of(pair, ends_open_ones):
    """By the model: each stored step that has its next observation, with its priority."""
    found = set()
    for rows in map(pair.model.stored, range(pair.envs)):
        for row, after in itertools.zip_longest(rows, rows[1:]):
            following = after.fields[ACHIEVED] if after and after.episode is row.episode else None
            following = row.fields.get(f"next_{ACHIEVED}", following)
            if not (row.is_final or row.episode.is_dropped):
                is_last = row.episode.is_closed and row is row.episode.steps[-1]
                is_last |= (
                    ends_open_ones
                    and after is rows[-1]
                    and after.episode is row.episode
                    and not after.fields["terminated"]
                )
                ends = row.fields["terminated"]
                found.add((row.fields[ACHIEVED], following, ends, is_last, row.priority))
    return found


@pytest.mark.parametrize("new", LAYOUTS)
@pytest.mark.parametrize("old", LAYOUTS)
def test_a_copy_has_every_transition_in_any_layout_and_number_of_envs(engine_name, old, new):
    for random in map(Random, range(6)):
        selector = model_parts.Prioritized(1, 0, 0.5)
        source = Pair(3, 9, old, selector, [], 0.3)
        if old == "transitions" != new:  # the pair's next observations are not those of next rows
            first = Pair(3, 9, "same_step", selector, [], 0.3)
        filled = first if old == "transitions" != new else source
        for name in random.choices(["add_batch"] * 6 + ["end_episodes", "drop_episodes"], k=16):
            getattr(filled, name)(random)
        if filled is not source:
            source.buffer.copy_from(filled.buffer)
            source.buffer.end_episodes()  # an open one's last observation would have no row
        target = Pair(random.choice([1, 3, 4]), 64, new, selector, [model_parts.NStep(1, 1)]).buffer
        target.copy_from(source.buffer)
        wanted = {
            (seen, None if ends else following, priority)
            for seen, following, ends, is_last, priority in transitions_of(
                filled, filled is not source
            )
            if ends or (following and not (is_last and new == "no_final"))
        }
        is_open = ~target.list_episodes().is_closed
        assert is_open.sum() <= (~filled.buffer.list_episodes().is_closed).sum()
        target.end_episodes()
        priorities = target.state_dict()["state|priorities"]
        found = []
        for batch, info in target.batches(7):
            seen, following = (
                batch[x]["achieved_goal"].tolist() for x in ("observation", "next_observation")
            )
            following = np.where(batch["discount"] == 0, None, following)
            found += zip(
                seen, following, priorities[info.env_ids, info.positions].tolist(), strict=True
            )
        assert len(found) == len({*found})
        assert {*found} == wanted


def test_a_copy_keeps_open_episodes_open_and_cut_ones_cut():
    source = three_episodes(transforms=[FrameStack("observation", 2)])
    source.extend(with_env_axis(episode([30, 31], [0, 0], None)), [0])
    target = ReplayBuffer(STEP, 2, 16, episodes="no_final", transforms=source.transforms)
    target.copy_from(source)
    listed = target.list_episodes()
    assert listed.lengths.tolist() == [2, 4, 2, 2]
    assert (listed.is_whole.tolist(), listed.is_closed.tolist()) == ([0, 1, 1, 1], [1, 1, 0, 1])
    assert seen_in_a_pass(target) == seen_in_a_pass(source)


def test_a_copy_that_cannot_be_right_changes_nothing():
    target = three_episodes()
    jumbled = ReplayBuffer(STEP | {"next_observation": NUMBER}, 1, 4, episodes="transitions")
    jumbled.add_episode(episode([1, 2]) | {"next_observation": [7, 3]})
    wider = ReplayBuffer(STEP | {"more": NUMBER}, 1, 4, episodes="no_final")
    for source, cause in {
        target: "from itself",
        jumbled: "not always that of the following row",
        wider: r"differ in the fields \['more'\]",
        ReplayBuffer(STEP, 1, 4): "both buffers need episodes=",
    }.items():
        with pytest.raises(errors.InvalidValueError, match=cause):
            target.copy_from(source)
    assert len(target) == 9


@pytest.mark.parametrize("name", ["file", "folder"])
@pytest.mark.parametrize("envs", [1, 2, 7])
def test_a_load_into_other_envs_and_fields(tmp_path, name, envs):
    three_episodes(path=tmp_path / "folder").save(tmp_path / "file")
    spec = {k: v for k, v in STEP.items() if k != "reward"} | {"observation": TensorSpec(())}
    spec |= {"new": {"a": TensorSpec((2,)), "b": NUMBER}}
    options = {"data_spec": spec, "fill": {"new": math.nan, "new.b": 7}, "num_environments": envs}
    buffer = alfbuf.load(tmp_path / name, **options, path=tmp_path / "new")
    assert (buffer.num_environments, buffer.data_spec) == (envs, spec)
    assert sorted(buffer.list_episodes().lengths.tolist()) == [2, 3, 4]
    assert seen_in_a_pass(buffer) == [0, 1, 2, 10, 11, 20, 21, 22, 23]
    new = buffer.get_batch(5)[0]["new"]
    assert new["a"].isnan().all() and (new["b"] == 7).all()


def test_rows_without_episodes_go_into_more_envs_but_not_fewer(tmp_path):
    numbers(2, 3).save(tmp_path / "file")
    rows = alfbuf.load(tmp_path / "file", num_environments=3).gather_all()[0]
    assert rows.tolist() == [[0, 1, 0], [100, 101, 102], [0, 0, 0]]
    with pytest.raises(errors.InvalidValueError, match="cannot go into fewer"):
        alfbuf.load(tmp_path / "file", num_environments=1)


def test_fields_keep_their_places_in_a_tuple():
    buffer = alfbuf.DataBuffer((NUMBER, {"a": NUMBER, "b": NUMBER}), 2)
    buffer.add_batch(([1], {"a": [2], "b": [3]}))
    for batch in (buffer.get_batch(1, fields=["1.b"]), next(buffer.batches(1, fields="1.b"))):
        assert batch == (None, {"b": torch.tensor([3])})


def test_a_map_that_is_a_module_is_saved_and_changes_the_output_spec():
    buffer = ReplayBuffer(TensorSpec((2,)), 1, 4, transforms=[Map(torch.nn.Linear(2, 3))])
    buffer.add([1.0, 2.0])
    assert buffer.output_spec == TensorSpec((3,))
    assert buffer.get_batch(1)[0].equal(buffer.transforms[0].fn(torch.tensor([[1.0, 2.0]])))
    assert "transform0.weight" in buffer.state_dict()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Chunk("reward", []), "from 1 to 65,536 integers"),
        (lambda: Chunk("reward", range(10**12)), "from 1 to 65,536 integers"),
        (lambda: FrameStack("reward", 2**24), "at most 65,536"),
        (lambda: Chunk("reward", [0.5]), "expected integers"),
        (lambda: three_episodes(transforms=[Chunk("observation", [0]), NStep(1, 1)]), "FrameStack"),
        (lambda: three_episodes(transforms=[Map(abs), NStep(1, 1)]), "list NStep before Map"),
        (lambda: three_episodes(transforms=[Map(print)]).get_batch(1), "must return the batch"),
        (lambda: Recent(1, 0.5, Online()), "Online must be the outermost"),
        (lambda: three_episodes().batches(2, groups=2), "a pass has no groups"),
        (lambda: three_episodes().get_batch(2, fields=["rewards"]), "there is no field 'rewards'"),
        (lambda: three_episodes().read(0, 1, 3, boundary="within"), "position 1 of env 0 is not a"),
        (lambda: three_episodes().drop_episodes(1, 2), "position 2 of env 1 is not stored"),
        (lambda: numbers(2).list_episodes(), "pass episodes="),
    ],
)
def test_what_cannot_work_is_refused(call, cause):
    with pytest.raises(errors.AlfbufError, match=cause):
        call()


@pytest.mark.parametrize("route", ["in memory", "state_dict", "file"])
def test_an_open_episode_can_be_dropped_after_its_rows_were_cleared(route, tmp_path):
    def add(buffer, *observations, terminated=False):
        rows = faults.steps(observations, terminated)
        buffer.extend({name: [leaf] for name, leaf in rows.items()})

    buffer = ReplayBuffer(faults.STEP, 1, 16, episodes="no_final")
    add(buffer, 1, 2, terminated=True)
    add(buffer, 10, 11)
    buffer.clear()
    buffer.drop_episodes(0, [0, 3])
    if route == "state_dict":
        state = buffer.state_dict()
        buffer = ReplayBuffer(faults.STEP, 1, 16, episodes="no_final")
        buffer.load_state_dict(state)
    elif route == "file":
        buffer.save(tmp_path / "file")
        buffer = alfbuf.load(tmp_path / "file")
    buffer.continue_episodes()
    add(buffer, 12, 13, terminated=True)
    add(buffer, 20, 21)
    assert set(buffer.get_batch(100)[0]["observation"].tolist()) == {20, 21}
