"""The benchmarks' workloads do what their rows say. Nothing here depends on a time."""

import numpy as np
import pytest
import torch

from alfbuf import nest
from benchmarks import contenders, features, frames, growth, report, timing, vectors
from benchmarks.records import Setting

STEPS = 2048
RECORD = [(256,), (256,), (256, 6), (256, 17), (256, 17)]


def shapes(batch):
    leaves = [leaf for leaf in nest.flatten(batch) if leaf is not None]
    assert all(isinstance(leaf, torch.Tensor) for leaf in leaves)
    return sorted(tuple(leaf.squeeze().shape) for leaf in leaves)


@pytest.mark.parametrize("workload", vectors.WORKLOADS, ids=lambda workload: workload.name)
def test_vector_rows_add_to_a_full_buffer_and_sample_whole_records(workload):
    setting = Setting(STEPS, workload.envs, workload.prioritized, workload.shared)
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


def test_both_hindsight_buffers_relabel_four_rewards_in_five():
    ours, theirs = features.alfbuf_hindsight(1000)(), features.sb3_hindsight(1000)()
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
