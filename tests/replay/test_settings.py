"""Assigning to a part either takes effect or raises."""

import threading

import pytest
import torch

from alfbuf import ReplayBuffer, TensorSpec
from alfbuf.errors import InvalidValueError, UnsupportedError
from alfbuf.replay import (
    Episodes,
    FrameStack,
    Hindsight,
    NStep,
    Prioritized,
    Recent,
    SamplesPerInsert,
)

NUMBER, FLAG = TensorSpec(()), TensorSpec((), torch.bool)
SPEC = {"observation": NUMBER, "reward": NUMBER, "terminated": FLAG, "truncated": FLAG}


@pytest.mark.parametrize(
    ("part", "name", "value", "error"),
    [
        (NStep(1, 0.5), "n", 3, UnsupportedError),
        (NStep(1, 0.5), "gamma", 5, InvalidValueError),
        (FrameStack("observation", 2), "size", 3, UnsupportedError),
        (Hindsight(torch.eq), "strategy", "episode", UnsupportedError),
        (Hindsight(torch.eq), "fraction", 2, InvalidValueError),
        (Prioritized(), "bta", 1, UnsupportedError),
        (Recent(5, 0.5), "ratio", -0.5, InvalidValueError),
        (Recent(5, 0.5), "steps", 0, InvalidValueError),
        (Recent(5, 0.5), "base", Prioritized(), UnsupportedError),
        (Recent(5, 0.5), "beta", 1, UnsupportedError),
        (SamplesPerInsert(1, 1, 10), "ratio", 100, UnsupportedError),
    ],
)
def test_what_cannot_take_effect_is_refused(part, name, value, error):
    before = repr(part)
    with pytest.raises(error, match=name):
        setattr(part, name, value)
    assert repr(part) == before


def test_numbers_can_be_annealed():
    n_step, selector = NStep(1, 0.5), Recent(1, 0, Prioritized(alpha=1, beta=0, eps=0))
    buffer = ReplayBuffer(
        SPEC, 1, episodes="next_step", selector=selector, transforms=[n_step], seed=0
    )
    for priority in (1, 4, 1):
        buffer.add(dict.fromkeys(SPEC, False), priorities=priority)
    n_step.gamma, buffer.selector.beta = 0.25, 1
    batch, info = buffer.get_batch(100)
    assert set(batch["discount"].tolist()) == {0.25}
    assert set(info.importance_weights.tolist()) == {1, 0.25}


@pytest.mark.parametrize(
    "paths",
    [
        {"next_observation": "discount"},
        {"next_observation": "observation.next"},
        {"reward": "truncated"},
    ],
)
def test_field_names_that_would_collide_are_refused(paths):
    with pytest.raises(InvalidValueError, match=next(iter(paths.values()))):
        ReplayBuffer(SPEC, 1, episodes=Episodes("same_step", **paths), transforms=[NStep(1, 1)])


def test_a_list_of_tensors_is_detached():
    buffer = ReplayBuffer(NUMBER, 2)
    buffer.add_batch([torch.tensor(1.5, requires_grad=True), torch.tensor(2).bfloat16()])
    assert buffer.gather_all()[0].tolist() == [[1.5], [2]]


def test_raising_alpha_past_what_the_priorities_allow_is_an_error():
    buffer = ReplayBuffer(NUMBER, 1, selector=Prioritized(alpha=1))
    buffer.add(0, priorities=1e200)
    buffer.selector.alpha = 2
    with pytest.raises(InvalidValueError, match="1e280"):
        buffer.get_batch(1)
    buffer.selector.alpha = 1
    assert buffer.get_batch(1)[1].importance_weights.tolist() == [1]


@pytest.mark.parametrize("selector", [Prioritized(eps=0), Recent(1, 0.5, Prioritized(eps=0))])
def test_a_priority_above_zero_ends_a_wait(selector):
    buffer = ReplayBuffer(NUMBER, 1, selector=selector, allow_multiprocess=True)
    buffer.add(7, priorities=0)
    update = threading.Timer(0.2, buffer.update_priority, (0, 0, 1))
    update.start()
    assert buffer.get_batch(1, timeout=20)[0].tolist() == [7]
    update.join()
