"""The modes of `Normalize`, its fixed statistics, and `Scaler.inverse`."""

import dataclasses

import numpy as np
import pytest
import torch

import alfbuf
from alfbuf import CompressedSpec, TensorSpec, errors
from alfbuf.replay import Chunk, FrameStack, Normalize, NStep, Scaler
from tests.replay.test_normalize import SPEC, make, statistics, write

STEPS = np.random.default_rng(0).normal([1e3, -3], [2, 50], (41, 2))
LOW, HIGH = np.quantile(STEPS[:-1], [0.1, 0.8], axis=0)
CENTERS_AND_SPREADS = {
    "standard": (STEPS[:-1].mean(0), STEPS[:-1].std(0)),
    "range": ((STEPS[:-1].max(0) + STEPS[:-1].min(0)) / 2, np.ptp(STEPS[:-1], axis=0) / 2),
    "quantile": ((HIGH + LOW) / 2, (HIGH - LOW) / 2),
}


def measured():
    buffer = make()
    write(buffer, STEPS)
    return buffer.statistics(quantiles=(0.8, 0.5, 0.1))


@pytest.mark.parametrize("mode", CENTERS_AND_SPREADS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("codec", [None, "lz4"])
def test_fixed_statistics_scale_other_data_and_its_next_observations(
    engine_name, mode, dtype, codec
):
    normalize = Normalize(["observation", "reward"], 2, mode=mode, statistics=measured())
    leaf = TensorSpec((2,), dtype)
    spec = SPEC | {"observation": CompressedSpec(leaf, codec) if codec else leaf}
    buffer = make(normalize, FrameStack("observation", 2), NStep(1, 0.9), spec=spec)
    other = STEPS[:9] * [1, 9]
    write(buffer, other)
    center, spread = CENTERS_AND_SPREADS[mode]
    wanted = ((other - center) / spread).clip(-2, 2)
    assert (abs(wanted) == 2).any()
    batch, info = buffer.get_batch(30)
    assert batch["observation"].dtype is dtype
    np.testing.assert_allclose(batch["observation"][:, 1], wanted[info.positions], atol=1e-4)
    np.testing.assert_allclose(
        batch["next_observation"][:, 1], wanted[info.positions + 1], atol=1e-4
    )
    assert not batch["reward"].any()
    np.testing.assert_allclose(statistics(buffer), [center, spread])
    assert statistics(buffer, "reward") == [1, 0.01]


def test_a_running_range_follows_the_steps_and_is_saved(engine_name, tmp_path):
    buffer = make(Normalize(mode="range"), size=4)
    assert statistics(buffer) == [[0, 0], [1, 1]]
    write(buffer, np.array([[3, np.nan], [7, np.inf], [99, 99]]))
    assert statistics(buffer) == [[5, 0], [2, 1]]
    write(buffer, np.array([[-1, -6], [5, -2], [99, 99]]))
    assert buffer.read(0, [3, 4])[0]["observation"].tolist() == [[-1, -1], [0.5, 1]]
    buffer.save(tmp_path / "file")
    assert statistics(alfbuf.load(tmp_path / "file")) == [[3, -4], [4, 2]]
    standard = alfbuf.load(tmp_path / "file", transforms=[Normalize()])
    assert statistics(standard) == [[2, -4], [3, 2]]


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("home", ["file", "folder"])
def test_a_file_and_a_folder_keep_fixed_statistics(tmp_path, home, read_only):
    normalize = Normalize(mode="quantile", statistics=measured())
    buffer = make(normalize, path=tmp_path / "folder")
    write(buffer, STEPS[:5])
    buffer.save(tmp_path / "file")
    loaded = alfbuf.load(tmp_path / home, read_only=read_only)
    assert loaded.transforms == (normalize,)
    assert torch.equal(loaded.read(0, 2)[0]["observation"], buffer.read(0, 2)[0]["observation"])


def test_statistics_can_be_plain_dicts_whose_values_broadcast():
    given = {"observation": {"min": 0, "max": [[10], [20]], "count": 7}, "other": {"min": 0}}
    spec = SPEC | {"observation": TensorSpec((2, 3), "uint8")}
    buffer = make(Normalize(mode="range", statistics=given), spec=spec)
    write(buffer, np.full((2, 2, 3), 10))
    assert buffer.read(0, 0)[0]["observation"].tolist() == [[1] * 3, [0] * 3]


@pytest.mark.parametrize("mode", CENTERS_AND_SPREADS)
def test_inverse_turns_a_chunk_of_outputs_back(engine_name, mode):
    buffer = make(Chunk("observation", range(3)))
    write(buffer, STEPS)
    normalize = Normalize(mode=mode, statistics=measured()["observation"])
    reader = buffer.reader(transforms=[normalize, *buffer.transforms])
    scaled = reader.read(0, [4, 9])[0]["observation"].requires_grad_()
    restored = Scaler(reader).inverse({"observation": scaled, "other": 5})
    np.testing.assert_allclose(restored["observation"].detach(), [STEPS[4:7], STEPS[9:12]])
    assert restored["observation"].requires_grad
    assert restored["other"] == 5


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Normalize("observation", "range"), "goes in mode="),
        (lambda: dataclasses.replace(Normalize(statistics=measured()), mode="range"), "'max'"),
        (lambda: Normalize(mode="minmax"), "mode must be one of"),
        (lambda: Normalize(mode="quantile"), r"statistics=buffer\.statistics"),
        (lambda: Normalize("action", statistics=measured()), r"'std'\] of \['action"),
        (lambda: Normalize(statistics={"observation": {"mean": 0}}), "'mean', 'std'"),
        (lambda: Normalize(statistics={"observation": {"mean": 0, "std": -1}}), "at least 0"),
        (lambda: Normalize(statistics={"observation": {"mean": np.nan, "std": 1}}), "finite"),
        (lambda: Normalize(statistics={"observation": {"mean": "a", "std": 1}}), "cannot be used"),
        (
            lambda: Normalize(mode="quantile", statistics={"observation": {"quantiles": [1]}}),
            "two quantiles",
        ),
        (
            lambda: make(Normalize(statistics={"observation": {"mean": [0] * 3, "std": 1}})),
            r"shape \(3,\), and the field \(2,\)",
        ),
        (
            lambda: make(
                Normalize(["observation", "reward"], statistics={"reward": measured()["reward"]})
            ),
            "none for 'observation'",
        ),
    ],
)
def test_what_cannot_be_used_is_named(build, message):
    with pytest.raises(errors.InvalidValueError, match=message):
        build()


def test_a_number_that_rarely_moves_is_scaled_by_its_range(tmp_path):
    steps = np.stack([np.arange(301.0), np.arange(301) == 7], 1)
    buffer = alfbuf.ReplayBuffer(SPEC, 1, None, episodes=make().episodes)
    write(buffer, steps)
    torch.save(buffer.statistics(), tmp_path / "statistics.pt")
    saved = torch.load(tmp_path / "statistics.pt", weights_only=True)
    reader = buffer.reader(transforms=[Normalize(mode="quantile", statistics=saved)])
    scaled = reader.read(0, [7, 8])[0]["observation"]
    assert scaled[:, 1].tolist() == [1, -1]
    assert scaled[0, 0].item() == pytest.approx((7 - 149.5) / (0.98 * 149.5))
