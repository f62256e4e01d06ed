"""How often each anchor comes, and the arithmetic of priorities."""

from random import Random

import numpy as np
import pytest
import torch

from alfbuf.errors import InvalidValueError, NotEnoughDataError
from alfbuf.replay import Prioritized, Recent
from tests.replay import model_parts
from tests.replay.checks import Pair
from tests.replay.helpers import assert_frequencies, distinct, numbers
from tests.replay.model import Window

SELECTORS = [
    model_parts.Uniform(),
    model_parts.Prioritized(0.7, 0.4, 0.1),
    model_parts.Recent(8, 0.3, model_parts.Uniform()),
    model_parts.Recent(8, 0.6, model_parts.Prioritized(1, 0.4, 0)),
]


def uneven_pair(selector):
    random = Random(1)
    pair = Pair(4, 40, "next_step", selector, [model_parts.NStep(2, 0.5)], end_rate=0.15)
    for _ in range(70):
        pair.add_batch(random)
        pair.update_priority(random)
    pair.buffer.remove_up_to(30, [1])
    pair.model.remove(1, 30)
    assert len(pair.model.history[0]) > 40
    return pair


@pytest.mark.parametrize("selector", SELECTORS, ids=repr)
@pytest.mark.parametrize(
    ("window", "batch_size"),
    [(Window(), 20_000), (Window(3), 20_000), (Window(3, "within", 1, groups=2), 11)],
)
def test_frequencies_are_those_of_the_model(selector, window, batch_size):
    """Small batches take another path: they redraw barred rows, and round `Recent`'s share."""
    pair = uneven_pair(selector)
    calls = 600 if batch_size < 100 else 1
    infos = [pair.buffer.get_batch(batch_size, **window._asdict())[1] for _ in range(calls)]
    drawn = torch.cat([torch.stack([info.env_ids, info.positions], -1) for info in infos], -2)
    groups = pair.model.chances(window)
    for anchors, chances in zip(drawn.view(len(groups), -1, 2).tolist(), groups, strict=True):
        assert_frequencies([*map(tuple, anchors)], chances)


def chances_in(buffer, field="probabilities", **options):
    batch, info = buffer.get_batch(2000, **options)
    return pytest.approx(dict(distinct(batch, getattr(info, field))))


def proportional(*counts, max_length=16):
    return numbers(*counts, max_length=max_length, selector=Prioritized(alpha=1, beta=1, eps=0))


@pytest.mark.usefixtures("engine_name")
class TestPrioritized:
    def test_probabilities_and_weights(self):
        buffer = numbers(3, selector=Prioritized(alpha=0.5, beta=0.5, eps=1))
        buffer.update_priority(0, [0, 1, 2], [0, 15, 80])
        assert chances_in(buffer) == {0: 1 / 14, 1: 4 / 14, 2: 9 / 14}
        assert chances_in(buffer, "importance_weights") == {0: 1, 1: 1 / 2, 2: 1 / 3}
        _, earlier = buffer.get_batch(2000)
        buffer.selector.beta = 1
        assert chances_in(buffer, "importance_weights") == {0: 1, 1: 1 / 4, 2: 1 / 9}
        assert earlier.importance_weights.min() == pytest.approx(1 / 3)

    def test_a_new_step_gets_the_writers_priority_or_the_largest_so_far(self):
        buffer = proportional(1)
        buffer.add(1, priorities=4)
        buffer.update_priority(0, 1, 2)
        buffer.add(2)
        buffer.add_batch([3], priorities=[3])
        assert chances_in(buffer) == {0: 0.1, 1: 0.2, 2: 0.4, 3: 0.3}

    def test_a_late_update_never_reaches_the_step_that_took_the_slot(self):
        buffer = proportional(3, max_length=2)
        buffer.update_priority(0, [0, 1, 1], [50, 2, 3])
        assert chances_in(buffer) == {1: 0.75, 2: 0.25}

    def test_priority_zero_is_never_drawn(self):
        buffer = proportional(2)
        buffer.update_priority(0, 0, 0)
        assert chances_in(buffer) == {1: 1}
        buffer.update_priority(0, 1, 0)
        assert not buffer.can_sample()
        with pytest.raises(NotEnoughDataError, match="priority of 0"):
            buffer.get_batch(1)

    def test_cleared_steps_are_not_drawn(self):
        buffer = proportional(8)
        buffer.update_priority(0, np.arange(8), np.arange(8) + 1)
        buffer.get_batch(1)
        buffer.clear()
        buffer.extend([[50, 51]])
        assert chances_in(buffer) == {50: 0.5, 51: 0.5}

    def test_many_updates_leave_no_drift(self):
        buffer = proportional(10, max_length=1000)
        rng = np.random.default_rng(0)
        buffer.get_batch(1)
        for _ in range(1000):
            buffer.update_priority(0, rng.integers(10, size=100), 10 ** rng.uniform(-6, 6, 100))
        buffer.update_priority(0, np.arange(10), np.ones(10))
        batch, info = buffer.get_batch(20_000)
        assert_frequencies(batch.tolist(), dict.fromkeys(range(10), 1))
        assert (info.probabilities == 0.1).all()

    def test_a_deep_tree_that_has_wrapped(self):
        buffer = proportional(100_000, 30, max_length=70_001)
        buffer.get_batch(1)
        buffer.update_priority(0, np.arange(100_000), np.zeros(100_000))
        buffer.update_priority(1, np.arange(30), np.arange(30) == 29)
        wanted = {29_999: 1, 65_536: 2, 70_000: 3, 70_001: 4, 99_999: 5}
        buffer.update_priority(0, [*wanted], [*wanted.values()])
        assert_frequencies(buffer.get_batch(20_000)[0].tolist(), wanted | {129: 1})

    def test_a_load_brings_back_priorities_generator_and_cursor(self):
        saved = proportional(6, max_length=4)
        loaded = proportional(1, max_length=4)
        saved.update_priority(0, [2, 3, 4, 5], [1, 2, 3, 4])
        saved.get_batch(1), loaded.get_batch(3)
        loaded.load_state_dict(saved.state_dict())
        assert loaded.get_batch(50)[0].tolist() == saved.get_batch(50)[0].tolist()
        assert chances_in(loaded) == {2: 0.1, 3: 0.2, 4: 0.3, 5: 0.4}
        loaded.add(6)
        assert chances_in(loaded) == {3: 2 / 13, 4: 3 / 13, 5: 4 / 13, 6: 4 / 13}


@pytest.mark.usefixtures("engine_name")
class TestRecent:
    def test_probabilities_are_those_of_the_mixture(self):
        buffer = numbers(3, 1, selector=Recent(1, 0.5))
        assert chances_in(buffer) == {0: 1 / 8, 1: 1 / 8, 2: 3 / 8, 100: 3 / 8}

    def test_the_share_is_exact_and_spread_over_the_batch(self):
        buffer = numbers(4, selector=Recent(1, 0.25, Prioritized(eps=0)))
        buffer.update_priority(0, 3, 0)
        is_recent = torch.stack([buffer.get_batch(8)[0] for _ in range(100)]) == 3
        assert (is_recent.sum(1) == 2).all() and is_recent.any(0).all()

    def test_base_gives_all_while_no_anchor_is_that_new(self):
        batch, info = numbers(5, selector=Recent(2, 1)).get_batch(100, 4)
        assert distinct(batch[:, 0], info.probabilities) == {(0, 0.5), (1, 0.5)}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Prioritized(alpha=-1), "alpha"),
        (lambda: Prioritized(eps=float("nan")), "eps"),
        (lambda: setattr(Prioritized(), "beta", "0.5"), "beta"),
        (lambda: Recent(0, 0.5), "steps"),
        (lambda: Recent(1, 1.5), "ratio"),
        (lambda: Recent(1, 0.5, Prioritized), "base"),
        (lambda: numbers(1, selector="prioritized"), "selector"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises(InvalidValueError, match=message):
        build()
