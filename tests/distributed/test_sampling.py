"""A ShardedReplay against one ReplayBuffer that got the same calls."""

import multiprocessing
import pickle
import subprocess
import sys
import threading

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from alfbuf import CompressedSpec, RaggedSpec, ReplayBuffer, TensorSpec, TextSpec, errors
from alfbuf.distributed import ShardedReplay
from alfbuf.replay import (
    Chunk,
    Episodes,
    FrameStack,
    Map,
    Normalize,
    NStep,
    Prioritized,
    Recent,
    SamplesPerInsert,
    Transform,
    Uniform,
)
from tests.distributed import data
from tests.distributed.data import SPEC, fill, observations, step
from tests.video.pictures import numbers_in, pictures, video

ENVS = 5
SUBSETS = st.lists(st.integers(0, ENVS - 1), min_size=1, unique=True)
FLAGS = st.lists(st.sampled_from([0, 0, 0, 1, 2]), min_size=ENVS, max_size=ENVS)
CALLS = st.tuples(
    st.sampled_from(["add"] * 5 + ["add priorities", "end", "update"]), SUBSETS, FLAGS
)


@hypothesis.settings(max_examples=40)
@hypothesis.given(
    calls=st.lists(CALLS, min_size=5, max_size=40),
    layout=st.sampled_from(["same_step", "next_step"]),
    shards=st.integers(1, ENVS),
    write_steps=st.sampled_from([1, 3, 32]),
    window=st.sampled_from([(None, "cross", 0), (2, "cross", 1), (2, "within", 0), (3, "pad", 1)]),
)
def test_any_calls_give_what_one_buffer_gives(remotes, calls, layout, shards, write_steps, window):
    transforms = [FrameStack("observation", 2), NStep(2, 0.5)]
    parts = {"episodes": layout, "selector": Prioritized(), "transforms": transforms, "seed": 0}
    single = ReplayBuffer(SPEC, ENVS, 8, **parts)
    sharded = ShardedReplay(
        SPEC, ENVS, 8, **parts, num_shards=shards, write_steps=write_steps, prefetch=0
    )
    for time, (kind, ids, flags) in enumerate(calls):
        flags = np.array(flags)[ids]
        ids = np.array(ids)
        newest = single.get_current_position().numpy()[ids] - 1
        batch = step(ids, time, flags == 1, flags == 2)
        final = batch["observation"] + data.FINAL if layout == "same_step" else None
        priorities = 1.0 + (ids + time) % 4
        for buffer in (single, sharded):
            if kind == "end":
                buffer.end_episodes(ids)
            elif kind == "update":
                buffer.update_priority(*(each[newest >= 0] for each in (ids, newest, priorities)))
            else:
                given = None if kind == "add" else priorities
                buffer.add_batch(batch, ids, final_observation=final, priorities=given)
    length = window[0]
    options = {"boundary": window[1], "burn_in": window[2]}
    assert len(sharded) == len(single)
    assert sharded.can_sample(1, length, **options) == single.can_sample(1, length, **options)
    if single.can_sample(1, length, **options):
        data.assert_same_anchors(sharded, single, 2000, length, **options)
    else:
        with pytest.raises(errors.NotEnoughDataError):
            sharded.get_batch(1, length, **options)


@pytest.mark.parametrize("selector", [Uniform(), Prioritized(alpha=1, beta=0.7)])
def test_uneven_shards_are_drawn_as_one_buffer_is(remotes, selector):
    parts = {"episodes": "same_step", "selector": selector, "transforms": [NStep(3, 0.9)]}
    single = ReplayBuffer(SPEC, 6, 32, **parts, seed=0)
    sharded = ShardedReplay(SPEC, 6, 32, **parts, num_shards=3, seed=0)
    for buffer in (single, sharded):
        data.fill_unevenly(buffer, [40, 25, 6, 2, 0, 0], isinstance(selector, Prioritized))
    data.assert_frequencies(sharded, data.assert_same_anchors(sharded, single, 10_000))


def test_weights_are_over_the_batch_and_follow_beta_at_once(remotes):
    replay = ShardedReplay(SPEC, 2, selector=Prioritized(1, 1, eps=0), num_shards=2, seed=0)
    replay.add_batch(step([0, 1], 0), priorities=[1, 4])
    for beta, weight in [(1, 0.25), (0.5, 0.5)]:
        replay.selector.beta = beta
        info = replay.get_batch(100)[1]
        assert torch.equal(info.importance_weights, torch.tensor([1, weight])[info.env_ids])
        assert torch.equal(info.probabilities, torch.tensor([0.2, 0.8])[info.env_ids])
    assert {replay.get_batch(1)[1].importance_weights.item() for _ in range(30)} == {1}


def test_a_batch_is_at_most_twice_prefetch_batches_old(remotes):
    replay = ShardedReplay(SPEC, 2, 1, num_shards=2, prefetch=3)
    ages = []
    for time in range(20):
        fill(replay, [time])
        ages.append(time - min(each % 1000 for each in observations(replay, 10)))
    assert max(ages) == 5
    replay.flush()
    assert observations(replay, 10) <= {19, 1019}


def test_dtypes_and_nests_come_back_exactly(remotes):
    values = {
        "a": (torch.tensor([[1.5], [1.5]], dtype=torch.bfloat16), torch.tensor([2**53 + 1] * 2)),
        "b": torch.full((2, 2, 3), 255, dtype=torch.uint8),
    }
    spec = {"a": (TensorSpec((1,), torch.bfloat16), TensorSpec((), torch.int64))}
    replay = ShardedReplay(spec | {"b": TensorSpec((2, 3), torch.uint8)}, 2, num_shards=2)
    replay.add_batch(values)
    torch.testing.assert_close(replay.get_batch(2)[0], values, rtol=0, atol=0)


def test_a_seed_fixes_the_draws(remotes):
    def draws(seed):
        replay = ShardedReplay(SPEC, 4, num_shards=2, seed=seed)
        fill(replay, range(50))
        return replay.get_batch(20)[0]["observation"].tolist()

    assert draws(1) == draws(1) != draws(2)


def test_the_limiter_counts_over_all_shards(remotes):
    def goes(call, *arguments):
        try:
            call(*arguments, timeout=0)
        except TimeoutError:
            return False
        return True

    limiter = SamplesPerInsert(ratio=2, min_size=10, tolerance=8)
    rng = np.random.default_rng(0)
    single = ReplayBuffer(SPEC, 4, limiter=limiter, allow_multiprocess=True)
    sharded = ShardedReplay(SPEC, 4, limiter=limiter, num_shards=3)
    outcomes = set()
    for time in range(300):
        ids = rng.permutation(4)[: rng.integers(1, 4)]
        name, *arguments = (
            ("get_batch", 4) if rng.integers(2) else ("add_batch", step(ids, time), ids)
        )
        went = goes(getattr(single, name), *arguments)
        assert goes(getattr(sharded, name), *arguments) == went
        outcomes.add((name, went))
    assert len(outcomes) == 4


def test_a_writer_thread_and_a_learner_pace_each_other(remotes):
    replay = ShardedReplay(SPEC, 2, limiter=SamplesPerInsert(1, 2, 4), num_shards=2)

    def write():
        with pytest.raises(errors.StateError, match="closed"):
            fill(replay, range(1000))

    writer = threading.Thread(target=write, daemon=True)
    writer.start()
    for _ in range(50):
        replay.get_batch(2)
    assert 98 <= len(replay) <= 106
    replay.close()
    writer.join(60)
    assert not writer.is_alive()


def test_bad_input_is_refused_at_once_and_changes_nothing(remotes):
    replay = ShardedReplay(SPEC, 2, 8, episodes="same_step", selector=Prioritized(), num_shards=2)
    fill(replay, [0])
    for message, call, *arguments in [
        ("reward", replay.add_batch, step([0, 1], 1) | {"reward": [1.0]}),
        ("env_ids", replay.add_batch, step([2], 1), [2]),
        (r"ends in envs \[1\]", replay.add_batch, step([0, 1], 1, [False, True])),
        ("finite", replay.update_priority, [0, 1], 0, [5, np.nan]),
        ("position 1 of env 1", replay.update_priority, [0, 1], [0, 1], [5, 5]),
        ("env_ids", replay.update_priority, [0, 2], 0, [5, 5]),
        ("never fit", replay.get_batch, 1, 9),
        ("batch_size", replay.get_batch, 0),
    ]:
        with pytest.raises(errors.AlfbufError, match=message):
            call(*arguments)
    assert len(replay) == 2
    assert replay.get_batch(50)[1].probabilities.unique().tolist() == [0.5]


@pytest.mark.parametrize(("name", "value"), [("alpha", 1), ("eps", 5), ("beta", 1), ("gamma", 0.5)])
def test_an_assigned_number_holds_from_the_next_batch(remotes, name, value):
    selector = Prioritized()
    n_step = NStep(3, 0.9)
    parts = {"episodes": "same_step", "selector": selector, "transforms": [n_step], "seed": 0}
    single = ReplayBuffer(SPEC, 2, **parts)
    sharded = ShardedReplay(SPEC, 2, **parts, num_shards=2)
    for buffer in (single, sharded):
        data.fill_unevenly(buffer, [12, 7], with_priorities=True)
    sharded.get_batch(2000)
    ahead = sharded._round_sampler._next_round
    setattr(n_step if name == "gamma" else selector, name, value)
    data.assert_same_anchors(sharded, single, 2000)
    assert (sharded._round_sampler._next_round is ahead) == (name == "beta")


def test_a_window_that_can_never_fit_cannot_be_sampled(remotes):
    replay = ShardedReplay(SPEC, 2, 4, num_shards=2)
    fill(replay, range(9))
    assert [replay.can_sample(1, length) for length in (4, 5)] == [True, False]


def test_what_cannot_be_right_across_shards_is_refused(remotes):
    with pytest.raises(errors.UnsupportedError, match=r"Recent.*cannot be sharded"):
        ShardedReplay(SPEC, 2, selector=Recent(2, 0.5), num_shards=2)
    with pytest.raises(errors.UnsupportedError, match="Normalize cannot be sharded"):
        ShardedReplay(SPEC, 2, episodes="same_step", transforms=[Normalize()], num_shards=2)
    with pytest.raises(errors.InvalidValueError, match="num_shards must be at most 2"):
        ShardedReplay(SPEC, 2, num_shards=3)
    with pytest.raises(errors.InvalidValueError, match="NStep needs"):
        ShardedReplay(SPEC, 2, transforms=[NStep(1, 0.9)], num_shards=2)
    assert not remotes
    replay = ShardedReplay(SPEC, 2, num_shards=2)
    with pytest.raises(errors.UnsupportedError, match="groups cannot be sharded"):
        replay.get_batch(1, groups=2)
    with pytest.raises(errors.UnsupportedError, match="stays in its process"):
        pickle.dumps(replay)


def test_importing_does_not_load_ray():
    code = "import sys, alfbuf.distributed; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_ray_is_never_started_unasked(monkeypatch):
    ray = pytest.importorskip("ray")
    for name in ("init", "nodes", "put", "remote"):  # so that a fault here cannot start it either
        monkeypatch.delattr(ray, name)
    with pytest.raises(errors.StateError, match=r"ray\.init"):
        ShardedReplay(SPEC, 2, num_shards=2)
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(errors.MissingExtraError, match=r'pip install "\.\[ray\]"'):
        ShardedReplay(SPEC, 2, num_shards=2)


def test_fields_of_no_fixed_size_chunks_and_maps_are_sharded(remotes, tmp_path):
    image = TensorSpec((8, 8), torch.uint8)
    spec = {"lz4": CompressedSpec(image), "jpeg": CompressedSpec(image, "jpeg", quality=100)}
    spec |= {"text": TextSpec(), "items": RaggedSpec(), "terminated": SPEC["terminated"]}
    transforms = [Chunk("lz4", [0, 1]), Map(lambda batch: batch | {"mapped": batch["jpeg"] + 1})]
    options = {"episodes": Episodes("no_final", truncated=None), "transforms": transforms}
    options |= {"num_shards": 2, "write_steps": 2, "max_bytes": 9000, "checkpoint_dir": tmp_path}
    with ShardedReplay(spec, 2, 8, **options) as first:
        for t in range(5):
            frames = np.full((2, 8, 8), t)
            rows = {"lz4": frames, "jpeg": frames, "text": [f"a{t}", f"b{t}"]}
            first.add_batch(rows | {"items": [[t] * t, []], "terminated": [t == 4] * 2})
        first.save()
    with ShardedReplay(spec, 2, 8, **options) as sharded:
        batch, info = sharded.get_batch(50)
        assert sharded.get_batch(1, fields=["jpeg"])[0].keys() == {"jpeg", "mapped"}
    ids = info.env_ids
    times = info.positions
    assert batch["text"] == [f"{'ab'[env]}{t}" for env, t in zip(ids, times, strict=True)]
    assert batch["items"].lengths.equal(times * (ids == 0))
    assert batch["lz4"][:, 1, 0, 0].tolist() == (times + 1).clamp(max=4).tolist()
    assert batch["mapped"][:, 0, 0].tolist() == (times + 1).tolist()


def test_a_wait_for_the_limiter_that_no_thread_could_end_raises(remotes):
    child = multiprocessing.get_context("fork").Process(target=data.assert_no_endless_wait)
    child.start()  # it has only one thread, whatever other tests have left running here
    child.join(30)
    child.kill()
    assert child.exitcode == 0


class Shifted(Transform):
    def __init__(self):
        self.shift = 0
        self.more = torch.zeros((), dtype=torch.int64)

    def bind(self, read, rows, rng):
        def shifted(path, offsets):
            values = read(path, offsets)
            return values + self.shift + self.more if path == "observation" else values

        return shifted


def test_a_change_to_an_own_transform_holds_from_the_next_batch(remotes):
    transform = Shifted()
    replay = ShardedReplay(SPEC, 2, episodes="next_step", transforms=[transform], num_shards=2)
    fill(replay, [0])
    assert data.observations(replay) == {0, 1000}
    transform.shift = 5
    assert data.observations(replay) == {5, 1005}
    transform.more.add_(20)
    assert data.observations(replay) == {25, 1025}
    transform.shift = 0
    assert data.observations(replay) == {20, 1020}
    ahead = replay._round_sampler._next_round
    replay.get_batch(2000)
    assert replay._round_sampler._next_round is ahead


def test_video_reaches_the_shards_as_its_packets(remotes):
    spec = {"observation": video(), "terminated": SPEC["terminated"]}
    options = {"episodes": Episodes("no_final", truncated=None), "num_shards": 2, "write_steps": 3}
    with ShardedReplay(spec, 2, 5, **options, seed=0) as sharded:
        for time in range(8):
            sharded.add_batch({"observation": pictures([time, 100 + time]), "terminated": [0, 0]})
        sharded.add_batch({"observation": pictures([8]), "terminated": [0]}, [0])
        batch, info = sharded.get_batch(60)
    assert numbers_in(batch["observation"]) == (100 * info.env_ids + info.positions).tolist()
    assert len({*numbers_in(batch["observation"])}) == 10


def test_fixed_statistics_scale_the_samples_of_all_shards_alike(remotes):
    spec = {"observation": TensorSpec(()), "terminated": SPEC["terminated"]}
    normalize = Normalize(statistics={"observation": {"mean": 10, "std": 4}})
    options = {"episodes": Episodes("no_final", truncated=None), "transforms": [normalize]}
    with ShardedReplay(spec, 2, 5, num_shards=2, write_steps=1, **options) as sharded:
        sharded.add_batch({"observation": [2, 14], "terminated": [1, 1]})
        batch, info = sharded.get_batch(40)
    assert batch["observation"].tolist() == [[-2, 1][env] for env in info.env_ids]
    assert len(info.env_ids.unique()) == 2
