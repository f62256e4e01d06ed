"""`can_sample` only asks: it changes nothing that a later call could notice."""

import contextlib

import pytest

from alfbuf import ReplayBuffer
from alfbuf.replay import Prioritized, SamplesPerInsert, Uniform
from tests.faults import REAL, contents, each

QUESTIONS = {
    "a window that is not stored yet": lambda buffer: buffer.can_sample(1, 500),
    "a group that has no rows": lambda buffer: buffer.can_sample(1, groups=4),
    "the largest batch that the limiter allows": lambda buffer: buffer.can_sample(9),
    "a batch that it never would": lambda buffer: buffer.can_sample(10**6),
}


def limited(selector=Uniform):
    limiter = SamplesPerInsert(ratio=1, min_size=0, tolerance=5)
    return ReplayBuffer(REAL, 4, limiter=limiter, selector=selector(), allow_multiprocess=True)


@each("ask", QUESTIONS)
@pytest.mark.parametrize("selector", [Uniform, Prioritized])
@pytest.mark.parametrize(("rows", "admitted"), [(1, 5), (2, 4)])
def test_polling_lets_no_more_writes_through_and_no_fewer(ask, selector, rows, admitted):
    buffer = limited(selector)
    for _ in range(200):
        ask(buffer)
        with contextlib.suppress(TimeoutError):
            buffer.add_batch([0.0] * rows, list(range(rows)), timeout=0)
    assert len(buffer) == admitted
    before = contents(buffer)
    ask(buffer)
    assert contents(buffer) == before
    assert buffer.get_batch(4, timeout=0)[0].shape == (4,)


def test_the_answer_for_a_size_that_would_be_refused_is_no():
    buffer = limited()
    buffer.add(0.0)
    assert [buffer.can_sample(size) for size in (6, 7, 10, 10**6)] == [True, False, False, False]
    assert not buffer.can_sample(10**6, groups=2)
