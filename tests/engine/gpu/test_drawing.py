"""The device engine's random numbers and sums, where a GPU's arithmetic differs from the host's."""

import numpy as np
import pytest
import scipy.stats
import torch

from alfbuf import ReplayBuffer, errors
from alfbuf.engine.device import drawing
from alfbuf.replay import Prioritized
from alfbuf.store import tensors
from tests.conftest import use_engine
from tests.replay.helpers import NUMBER, assert_frequencies

REALS = pytest.mark.parametrize("real", [torch.float64, torch.float32])


@pytest.fixture
def numbers(real, monkeypatch):
    """Makes full buffers, on a device whose widest float is `real`."""
    monkeypatch.setattr(tensors, "widest_float", lambda device: real)

    def make(envs, length, **options):
        with use_engine("plain"):
            buffer = ReplayBuffer(NUMBER, envs, length, seed=0, **options)
        buffer.extend(torch.arange(envs * length).view(envs, length))
        return buffer

    return make


@REALS
@pytest.mark.parametrize("selector", [None, Prioritized()], ids=["intervals", "weights"])
def test_draws_are_independent_within_a_batch_and_between_batches(numbers, selector):
    buffer = numbers(2, 32, selector=selector)  # A power of 2 would show weak low bits.
    drawn = np.array([buffer.get_batch(200)[0].numpy() for _ in range(400)])
    for digits in (drawn % 8, drawn // 8):
        neighbours = [
            (digits[:, 0::2], digits[:, 1::2]),
            (digits[0::2], digits[1::2]),
            (digits[0::2, :-1], digits[1::2, 1:]),
            (digits[:144], digits[256:]),
        ]
        for one, other in neighbours:
            assert scipy.stats.chisquare(np.bincount((8 * one + other).ravel())).pvalue > 1e-4


@REALS
def test_running_sums_are_exact_so_no_order_of_adding_gives_an_invalid_row_a_share(real):
    rng = np.random.default_rng(0)
    weights = torch.tensor(rng.lognormal(0, 3, (50, 1000)) * (rng.random((50, 1000)) < 0.5)).to(
        real
    )
    running = drawing._running_sums(weights, weights.sum(1, keepdim=True))
    rounded = running.diff(prepend=torch.zeros(50, 1, dtype=real))
    assert not rounded[weights == 0].any()
    doubled = rounded.clone()  # summed as a GPU does, in a tree
    for step in (2**power for power in range(10)):
        doubled[:, step:] = doubled[:, step:] + doubled[:, :-step]
    assert torch.equal(doubled, running)


@REALS
def test_many_small_priorities_keep_their_share_beside_a_large_one(numbers):
    buffer = numbers(1, 200_003, selector=Prioritized(1, 1, 0))
    count = 200_003
    priorities = torch.full((count,), 1e-3)
    priorities[0] = 1e-3 * (count - 1)
    buffer.update_priority(0, torch.arange(count), priorities)
    drawn = buffer.get_batch(20_000)[0]
    tenths = torch.where(drawn == 0, -1, (drawn - 1) * 10 // (count - 1))
    assert_frequencies(tenths.tolist(), {-1: 10} | dict.fromkeys(range(10), 1))


@REALS
def test_small_priorities_are_whole_once_a_huge_one_is_gone(numbers):
    buffer = numbers(1, 4, selector=Prioritized(1, 1, 0))
    buffer.update_priority(0, [0, 1, 2, 3], [1e20, 1e-9, 2e-9, 3e-9])
    assert not buffer.get_batch(100)[0].any()
    buffer.update_priority(0, 0, 0)
    assert_frequencies(buffer.get_batch(6000)[0].tolist(), {1: 1, 2: 2, 3: 3})


@pytest.mark.parametrize("real", [torch.float32])
def test_weights_that_float32_cannot_sum_are_refused(numbers):
    buffer = numbers(1, 4, selector=Prioritized(1, 1, 0))
    with pytest.raises(errors.InvalidValueError, match="small enough to sum"):
        buffer.update_priority(0, 0, 1e30)
    buffer.update_priority(0, 0, 1e20)
    buffer.selector.alpha = 2
    with pytest.raises(errors.InvalidValueError, match="lower alpha"):
        buffer.get_batch(1)
    buffer.selector.alpha = 1
    assert buffer.get_batch(1)[0] == 0
