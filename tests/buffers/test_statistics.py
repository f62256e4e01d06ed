"""`statistics` beside NumPy."""

import tracemalloc

import numpy as np
import pytest
import torch

from alfbuf import (
    CompressedSpec,
    DataBuffer,
    RaggedSpec,
    ReplayBuffer,
    TensorSpec,
    TextSpec,
    errors,
)
from alfbuf.buffers import statistics
from tests.replay.helpers import STEP, episode


def holding(values, dtype=None):
    items = DataBuffer(TensorSpec(values.shape[1:], dtype or values.dtype), len(values))
    items.add_batch(values)
    return items


def assert_agrees(found, values, quantiles=(0.01, 0.99)):
    values = np.asarray(values, np.float64)
    assert found.count == len(values)
    wanted = [figure(values, 0) for figure in (np.nanmean, np.nanstd, np.nanmin, np.nanmax)]
    for one, other in zip(found[1:], [*wanted, np.nanquantile(values, quantiles, 0)], strict=True):
        assert (one.shape, one.dtype) == (other.shape, torch.float64)
        np.testing.assert_allclose(one, other, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "bfloat16", "float32"])
@pytest.mark.parametrize("shape", [(1,), (700,), (300, 2, 3), (9, 40, 5)])
def test_it_agrees_with_numpy(engine_name, monkeypatch, dtype, shape):
    monkeypatch.setattr(statistics, "_NUMBERS_AT_ONCE", 128)
    values = np.random.default_rng(0).integers(2 if dtype == "bool" else 200, size=shape)
    quantiles = (0.5, 0, 0.013, 1)
    assert_agrees(holding(values, dtype).statistics(quantiles=quantiles), values, quantiles)


def test_a_small_spread_about_a_large_mean_is_not_lost():
    values = np.random.default_rng(0).normal([1e9, -3], [1e-2, 50], (200_000, 2))
    found = holding(values).statistics()
    np.testing.assert_allclose(found.std, values.std(0), rtol=1e-6)


@pytest.mark.filterwarnings("ignore:.*(empty slice|All-NaN|Degrees of freedom)")
def test_what_is_not_finite_is_left_out(monkeypatch):
    monkeypatch.setattr(statistics, "_NUMBERS_AT_ONCE", 12)
    values = np.random.default_rng(0).normal(size=(20, 3))
    values[:6, 0] = values[:, 2] = np.nan
    values[9, 1] = np.inf
    values[10, 1] = -np.inf
    assert_agrees(holding(values).statistics(), np.where(np.isfinite(values), values, np.nan))


def test_final_rows_and_dropped_episodes_do_not_count_and_a_reader_keeps_to_its_own(engine_name):
    buffer = ReplayBuffer(STEP, 2, 8, episodes="same_step")
    for env, observations in [(0, [5, 5, 5]), (0, [1, 2, 3]), (1, [70]), (0, [4, 6]), (1, [8, 9])]:
        buffer.add_episode(episode(observations), env, final_observation=1000)
    buffer.drop_episodes(1, 0)
    assert_agrees(buffer.statistics()["observation"], [1, 2, 3, 4, 6, 8, 9])
    reader = buffer.reader(buffer.list_episodes().select([0, 2]))
    found = reader.statistics("observation")
    assert found.keys() == {"observation"}
    assert_agrees(found["observation"], [1, 2, 3, 8, 9])


def test_only_the_fields_asked_for_are_decoded():
    image = CompressedSpec(TensorSpec((2,), "uint8"), "zstd")
    spec = {"image": image, "x": TensorSpec(()), "task": TextSpec(), "points": RaggedSpec()}
    items = DataBuffer(spec, None)
    items.add_batch(
        {"image": [[1, 2], [3, 8]], "x": [0, 1], "task": ["a", "b"], "points": [[], []]}
    )
    found = items.statistics()
    assert found.keys() == {"image", "x"}
    assert_agrees(found["image"], [[1, 2], [3, 8]])
    items.internals.store.bytes.write(0, 0, np.zeros(items.bytes_in_use, np.uint8))
    assert_agrees(items.statistics("x")["x"], [0, 1])
    with pytest.raises(errors.FormatError):
        items.statistics("image")
    with pytest.raises(errors.DTypeError, match="task"):
        items.statistics(["x", "task"])


def test_quantiles_of_many_steps_are_within_the_stated_error_in_bounded_memory(monkeypatch):
    kept = 2**12
    monkeypatch.setattr(statistics, "_MOST_SAMPLED_ROWS", kept)
    count = 2 * 10**6
    in_order = np.arange(count)
    # A trend, a short period that an even stride would miss, and no order at all.
    periodic = in_order % 4 * (count // 4) + in_order // 4
    ranks = np.stack([in_order, periodic, np.random.default_rng(0).permutation(count)], 1)
    items = holding(ranks)
    quantiles = np.linspace(0, 1, 101)
    tracemalloc.start()
    found = items.statistics(quantiles=quantiles)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < ranks.nbytes / 5
    assert abs(found.quantiles.numpy() / count - quantiles[:, None]).max() < 2 / kept**0.5
    assert found.max.tolist() == [count - 1] * 3


def test_bad_arguments_are_named():
    with pytest.raises(errors.NotEnoughDataError, match="stored step"):
        DataBuffer(TensorSpec(()), 4).statistics()
    items = holding(np.zeros(3))
    for wrong in (0.5, [1, 99], [float("nan")]):
        with pytest.raises(errors.InvalidValueError, match="quantile"):
            items.statistics(quantiles=wrong)
    assert items.statistics(quantiles=()).quantiles.shape == (0,)
