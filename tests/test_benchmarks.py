"""The benchmarks' workloads do what their rows say. Nothing here depends on a time."""

import functools
import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import alfbuf
from alfbuf import nest
from alfbuf.replay import Online
from benchmarks import (
    cliffs,
    contenders,
    costs,
    features,
    frames,
    growth,
    launches,
    report,
    scaling,
    scaling_chart,
    system,
    timing,
    vectors,
    workers,
)
from benchmarks.records import Setting, random_endings, single_endings

STEPS = 2048
RECORD = [(256,), (256,), (256, 6), (256, 17), (256, 17)]


def shapes(batch):
    leaves = [leaf for leaf in nest.flatten(batch) if leaf is not None]
    assert all(isinstance(leaf, torch.Tensor) for leaf in leaves)
    return sorted(tuple(leaf.squeeze().shape) for leaf in leaves)


@pytest.mark.parametrize(
    "workload", [w for w in vectors.WORKLOADS if not w.is_same_step], ids=lambda w: w.name
)
def test_vector_rows_add_to_a_full_buffer_and_sample_whole_records(workload):
    setting = workload.setting(STEPS)
    contender = workload.ours(setting)
    buffer = contender.buffer
    assert (buffer.total_size, buffer.is_shared) == (STEPS, workload.shared)
    batch = contender.round()
    assert buffer.get_current_position().tolist() == [STEPS // workload.envs + 1] * workload.envs
    if workload.prioritized:
        assert batch.pop("weights").unique().numel() > 1
    if workload.ours is contenders.AlfbufThreeStep:
        assert batch["discount"].median() == pytest.approx(0.99**3)
        del batch["discount"], batch["truncated"]
    assert shapes(batch) == RECORD


@pytest.mark.parametrize(
    "workload", [w for w in vectors.WORKLOADS if w.is_same_step], ids=lambda w: w.name
)
def test_same_step_rows_store_the_final_observation_of_each_ending(workload):
    setting = workload.setting(16 * workload.envs)
    contender = workload.ours(setting)
    buffer = contender.buffer
    assert (buffer.total_size, buffer.is_shared) == (setting.steps, workload.shared)
    contender.steps, steps = itertools.tee(contender.steps)
    contender.ends, ends = itertools.tee(contender.ends)
    before = buffer.get_current_position().clone()
    batch = contender.round()
    step = next(steps)
    ended = next(ends)
    assert ended.any()
    assert (buffer.get_current_position() - before).tolist() == (1 + ended).tolist()
    finals = buffer.get_field("observation", np.flatnonzero(ended), before[ended] + 1)
    assert finals.tolist() == step.next_observation[ended].tolist()
    assert batch["next_observation"].shape == (workload.batch, 17)
    assert batch["discount"].median() == pytest.approx(0.99**3)
    assert contenders.Sb3(setting).round().observations.shape == (workload.batch, 17)


def test_the_real_run_gives_priorities_and_asks_its_limiter():
    setting = Setting(STEPS, prioritized=True, shared=True)
    contender = contenders.AlfbufRealRun(setting, tolerance=2 * STEPS)
    assert contender.buffer.get_batch(64)[1].probabilities.unique().numel() > 32
    step = nest.map_structure(lambda spec: spec.zeros((16,)), contender.buffer.data_spec)
    with pytest.raises(TimeoutError):
        for _ in range(STEPS // 16 + 4):
            contender.buffer.add_batch(step, timeout=0)


@pytest.mark.parametrize(
    ("endings", "envs", "chance"), [(random_endings, 256, 1 / 200), (single_endings, 16, 1 / 16)]
)
def test_endings_fall_on_all_envs_alike_whatever_came_before(endings, envs, chance):
    flags = np.array([*itertools.islice(endings(envs), 2**16)])
    assert flags.mean(axis=0) == pytest.approx(chance, rel=0.3)
    assert (flags.sum(axis=1) == 1).all() == (endings is single_endings)
    for lag in (1, 16, 200):
        assert flags[lag:][flags[:-lag]].mean() == pytest.approx(chance, rel=0.3)


def test_sb3_is_full_and_gives_the_same_shapes():
    contender = contenders.Sb3(Setting(STEPS))
    assert shapes(contender.round()) == RECORD
    assert contender.buffer.size() * 16 == STEPS


def test_the_hand_written_buffer_draws_by_priority():
    assert shapes(contenders.ByHand(Setting(STEPS)).round()) == RECORD
    contender = contenders.ByHand(Setting(STEPS, prioritized=True))
    contender.set_priorities(np.arange(STEPS), 1.0 * (np.arange(STEPS) == 77))
    assert (contender.sample()[0].numpy() == contender.arrays.observation[77]).all()


def test_the_bare_copy_moves_as_many_bytes():
    batch = contenders.Alfbuf(Setting(STEPS)).sample()
    moved = contenders.BareCopy(Setting(STEPS)).round().nbytes
    assert moved == sum(leaf.nbytes for leaf in batch.values())


@pytest.mark.parametrize("build", [frames.alfbuf, frames.sb3])
def test_frames_are_two_stacks_of_four(build):
    assert shapes(build(frames.EPISODE)()).count((32, 4, 84, 84)) == 2


def test_a_fresh_process_inherits_nothing_from_this_one(monkeypatch):
    monkeypatch.setattr(sys, "is_inherited", True, raising=False)
    code = "__import__('os').getpid(), hasattr(__import__('sys'), 'is_inherited')"
    with system.fresh(functools.partial, eval, code) as call:
        process, is_inherited = call()
        assert call()[0] == process != os.getpid()
    assert not is_inherited


def test_the_steps_that_follow_a_full_buffer_keep_its_episodes_at_50_steps():
    buffer = costs.filled(costs.random_steps(500))
    for step in 3 * costs.following_steps(500):
        buffer.add_batch(step)
    assert buffer.get_episodes(256)[1].mask.sum(1).unique().tolist() == [50]


def test_online_gives_only_the_added_rows_as_new():
    call = costs.adding_and_sampling(500, Online())
    assert [int((call()[1].probabilities == 1).sum()) for _ in range(3)] == [16] * 3


def test_the_latents_on_disk_are_written(tmp_path, monkeypatch):
    monkeypatch.setattr(costs, "LATENT", 4)
    call = costs.setting_latents(tmp_path / "buffer")
    call()
    latents = alfbuf.load(tmp_path / "buffer").gather_all()[0]["latent"]
    assert (latents != 1).all(2).sum(1).tolist() == [65] * 16


def test_a_rationed_call_is_made_no_more_often_than_allowed():
    run = timing.Run()
    calls = []
    run.interleave({"only": costs.rationed(run, lambda: calls.append(1), 40)})
    assert run.rounds < len(calls) <= 40


def test_both_hindsight_buffers_relabel_four_rewards_in_five():
    ours = features.alfbuf_hindsight(1000)()
    theirs = features.sb3_hindsight(1000)()
    assert shapes(ours["next_observation"]) == shapes(theirs.next_observations)
    for reward in (ours["reward"], theirs.rewards):  # Stored rewards are positive.
        assert (reward <= 0).float().mean() == pytest.approx(0.8, abs=0.1)


@pytest.mark.parametrize("boundary", ["cross", "within", "pad"])
def test_windows_are_16_by_64(boundary):
    batch, mask, _ = features.alfbuf_windows(STEPS)(boundary)
    assert (batch["observation"].shape, mask.shape) == ((16, 64, 17), (16, 64))


@pytest.mark.parametrize("case", growth.CASES)
def test_growth_rows_sample_batches_of_256(case):
    batch = growth.slim_round(case, 10_000, 32)()
    assert batch["action"].shape == ((256, 16, 2) if "windows" in case else (256, 2))


@pytest.mark.parametrize(
    ("unit", "peer", "ratio"),
    [("µs a call", "b / alfbuf", 2), ("steps a second", "alfbuf / a", 0.25)],
)
def test_a_ratio_is_to_the_fastest_library(unit, peer, ratio):
    samples = {"alfbuf": [2, 2, 2], "a": [8, 8, 8], "b": [3, 4, 9], timing.COPY: [1, 1, 1]}
    row = timing.against_fastest("table", "name", samples, 3, unit)
    assert (row["ratio_of"], row["ratio"]["median"]) == (peer, ratio)
    assert report.table([row]).endswith("| ≥ 3 | **no** |\n")
    assert report.table([row | {"at_least": ratio}]).endswith("| yes |\n")


@pytest.mark.parametrize("one_in", [2, 100, 10_000])
def test_windows_are_as_rare_as_the_cliff_says_while_rows_are_added(one_in):
    learner = cliffs.Learner(160_000, cliffs.rare_windows(one_in), adds=True)
    for _ in range(100):
        batch, _ = learner.sample(16, "within")
    assert batch["done"].shape == (256, 16)
    assert learner.buffer.get_current_position().tolist() == [10_100] * 16
    done = learner.buffer.gather_all()[0]["done"].numpy()
    is_valid = ~np.lib.stride_tricks.sliding_window_view(done[:, :-1], 15, axis=1).any(axis=2)
    assert is_valid.mean() == pytest.approx(1 / one_in, rel=0.1)


def test_the_alpha_cliff_draws_with_each_new_alpha():
    call = cliffs.assigning_alpha(cliffs.prioritized_learner(STEPS, adds=False), [0.0, 1.0])
    assert [call()[1].probabilities.unique().numel() > 1 for _ in range(3)] == [False, True, False]


@pytest.mark.parametrize(("has_frames", "shape"), [(False, (256, 17)), (True, (256, 4, 84, 84))])
def test_a_writer_process_adds_to_its_own_envs_of_the_learners_buffer(has_frames, shape):
    replay = workers.SharedReplay(has_frames, prioritized=True, writers=2, steps=4096)
    assert replay.buffer.total_size == 8192
    with workers.processes([replay.writer(0), replay.writer(1)]) as pipes:
        (rate,) = workers.rates(pipes[1:], 0.02)
    first, second = (replay.buffer.get_current_position() - 256).view(2, 16).tolist()
    assert (set(first), len(set(second))) == ({0}, 1)
    assert 0 < rate <= second[0] / 0.02
    batch = replay.learner()()
    assert batch["observation"].shape == batch["next_observation"].shape == shape
    assert batch["discount"].median() == pytest.approx(0.99**3)
    assert batch["weights"].unique().numel() > 1


def test_learner_processes_draw_different_batches_on_one_thread():
    learn = workers.SharedReplay(frames=False, prioritized=False, writers=1, steps=4096).learner()

    def work(_):
        return learn()["reward"].tolist(), torch.get_num_threads()

    with workers.children([work, work]) as pipes:
        rewards, threads = zip(*workers.ask(pipes, None), strict=True)
    assert rewards[0] != rewards[1]
    assert threads == (1, 1)


def test_bare_copies_move_both_stacks_of_a_batch():
    assert workers.frame_copiers(64)(0)().shape == (256, 8, 84, 84)


@pytest.mark.parametrize(
    ("cores", "columns", "ratio", "target"),
    [
        (1, "1", None, None),
        (2, "1 2", "2 / 1", None),
        (14, "1 2 4 8 14", "14 / 1", None),
        (16, "1 2 4 8 16", "8 / 1", 3),
    ],
)
def test_scaling_targets_apply_only_with_enough_cores(cores, columns, ratio, target, tmp_path):
    samples = {str(count): [count] for count in scaling.counts(cores)}
    row = scaling.scaling_row(scaling.FRAME_LEARNERS, samples, cores, 3)
    assert " ".join(row["values"]) == columns
    assert (row.get("ratio_of"), row.get("at_least")) == (ratio, target)
    scaling_chart.draw([row, row | {"name": scaling.BARE_COPIES}], "", tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_the_slower_of_a_pair_is_found_in_each_round():
    samples = {"learner": [[10], [10]], "writer": [[100], [200]], "both": [[9, 20], [4, 200]]}
    row = scaling.shares_row("name", samples)
    assert row["values"]["the slower"] == {"median": 0.3, "min": 0.2, "max": 0.4}
    assert timing.is_met(row) is False


@pytest.mark.parametrize(
    ("call", "operations", "read_backs"),
    [
        (lambda x: x[1:].view(3, 1).T, 0, 0),
        (lambda x: (x + 1).mul_(2)[x.long()], 4, 0),
        (lambda x: bool(x.any()), 2, 1),
        (lambda x: x[x > 1], 2, 1),
        (lambda x: x.nonzero(), 1, 1),
        (lambda x: (x.tolist(), x.numpy()), 0, 2),
    ],
)
def test_launches_and_read_backs_are_counted(call, operations, read_backs):
    values = torch.arange(4.0)
    assert launches.count(lambda: call(values)) == (operations, read_backs)


@pytest.mark.parametrize("workload", launches.WORKLOADS, ids=lambda w: w.name)
def test_counted_calls_run_in_torch_and_do_the_same_each_time(workload):
    for build in filter(None, [workload.ours, workload.theirs]):
        case = workload.case(build("meta"))
        assert case.counts().operations == case.counts().operations > 0


def test_a_call_that_reads_back_is_counted_too():
    def reading_back(loop):
        return launches.Case(lambda: loop.errors.sum().item())

    workload = launches.Workload("name", reading_back, launches.Peer)
    assert launches.counts_of(workload, launches.Peer) == (2, 1)


def test_named_rows_run_on_another_checkout_and_spare_the_stored_results(tmp_path):
    ours = tmp_path / "ours"
    other = tmp_path / "other"
    shutil.copytree(report.RESULTS.parent, ours / "benchmarks", ignore=lambda *_: ["results"])
    for tree in (ours, other):
        shutil.copytree(Path(alfbuf.__file__).parent, tree / "alfbuf")
    options = ["--quick", "--cores", "1", "--only", "vector writers", "--only", "uniform"]
    output = subprocess.check_output(
        [sys.executable, "-m", "benchmarks", "scaling", *options],
        cwd=ours,
        env=os.environ | {"PYTHONPATH": str(other)},
        text=True,
    )
    assert f"the alfbuf in {other.resolve()}." in output
    (file,) = (ours / "benchmarks" / "results").rglob("*.json")
    assert file.parent.name == "quick"
    rows = json.loads(file.read_text(encoding="utf-8"))["rows"]
    assert {row["name"]: [*row["values"]] for row in rows} == {
        "vector writers": ["1"],
        "vector learners, uniform": ["1"],
    }
