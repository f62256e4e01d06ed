"""Settings whose weights do not fit a float give the right probabilities, or are refused."""

import numpy as np
import pytest

from alfbuf import ReplayBuffer
from alfbuf.errors import InvalidValueError
from alfbuf.replay import Prioritized, Recent
from tests.faults import REAL, isolated

pytestmark = pytest.mark.usefixtures("engine_name")

OVERFLOWING = [{"alpha": 400, "eps": 10}, {"alpha": 2**30}, {"alpha": 2, "eps": 1e300}]


def filled(selector, priorities=None):
    buffer = ReplayBuffer(REAL, 2, 4, selector=selector, seed=0)
    buffer.add_batch([0.0, 1.0], priorities=priorities)
    return buffer


def check_draws(buffer, priorities, alpha, eps, beta=0.4):
    logs = alpha * np.log(np.add(priorities, eps))
    _, info = buffer.get_batch(64)
    logs = (logs - np.logaddexp.reduce(logs))[info.env_ids.numpy()]
    np.testing.assert_allclose(info.probabilities, np.exp(logs), rtol=1e-4)
    weights = np.exp(beta * (logs.min() - logs))
    np.testing.assert_allclose(info.importance_weights, weights, rtol=1e-3, atol=1e-30)


@pytest.mark.parametrize("settings", OVERFLOWING, ids=str)
@pytest.mark.parametrize("wrap", [lambda base: base, lambda base: Recent(2, 0.5, base)])
def test_settings_that_overflow_at_the_first_priority_are_refused(settings, wrap):
    with pytest.raises(InvalidValueError, match="alpha"):
        isolated(lambda: filled(wrap(Prioritized(**settings))).get_batch(4)[0].tolist())


@pytest.mark.parametrize("settings", OVERFLOWING, ids=str)
@pytest.mark.parametrize("order", [list, reversed])
def test_assigning_such_settings_is_refused_and_costs_no_priority(settings, order):
    def run():
        buffer = filled(Prioritized(), [0.5, 1])
        buffer.get_batch(4)
        with pytest.raises(InvalidValueError, match="alpha"):
            for name in order(settings):
                setattr(buffer.selector, name, settings[name])
            buffer.get_batch(4)
        buffer.selector.eps = 0
        buffer.selector.alpha = 1
        check_draws(buffer, [0.5, 1], alpha=1, eps=0)

    isolated(run)


UNDERFLOWING = [
    (400, 1e-6, [0.01, 0.01002]),
    (400, 1e-6, [0, 0]),
    (2, 0, [1e-200, 2e-200]),
    (2, 0, [3e-162, 4e-162]),  # the weights are not yet 0, but have only a bit or two
]


@pytest.mark.parametrize(("alpha", "eps", "priorities"), UNDERFLOWING)
@pytest.mark.parametrize("route", ["add", "update", "assign"])
def test_weights_that_all_underflow_are_right_or_refused(alpha, eps, priorities, route):
    def run():
        try:
            selector = Prioritized(1 if route == "assign" else alpha, eps=eps)
            buffer = filled(selector, None if route == "update" else priorities)
            if route == "update":
                buffer.update_priority([0, 1], [0, 0], priorities)
            buffer.selector.alpha = alpha
            check_draws(buffer, priorities, alpha, eps)
        except InvalidValueError as error:
            assert "alpha" in str(error)

    isolated(run)


def test_one_weight_that_underflows_beside_a_sound_one_is_no_error():
    check_draws(filled(Prioritized(2, eps=0), [1e-200, 1]), [1e-200, 1], alpha=2, eps=0)


def test_a_huge_beta_gives_importance_weights_of_at_most_one():
    check_draws(filled(Prioritized(1, 5000, 0), [1, 2]), [1, 2], alpha=1, eps=0, beta=5000)
