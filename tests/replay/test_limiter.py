"""The limiter's arithmetic, with calls that try once and never wait."""

import contextlib
from random import Random

import pytest

from alfbuf import ReplayBuffer
from alfbuf.errors import BlockingError, InvalidValueError
from alfbuf.replay import NStep, SamplesPerInsert
from tests.replay.helpers import NUMBER, STEP, episode

pytestmark = pytest.mark.usefixtures("engine_name")


def limited(ratio, min_size, tolerance, envs=1, max_length=64):
    limiter = SamplesPerInsert(ratio, min_size, tolerance)
    return ReplayBuffer(NUMBER, envs, max_length, limiter=limiter)


def admitted(call, *arguments, most=100, **options):
    """How many times in a row the call gets through."""
    count = 0
    with contextlib.suppress(TimeoutError):
        while count < most:
            call(*arguments, **options, timeout=0)
            count += 1
    return count


def test_each_side_is_held_at_the_tolerance():
    buffer = limited(ratio=2, min_size=4, tolerance=6)
    assert admitted(buffer.add, 0, most=3) == 3
    assert not buffer.can_sample() and admitted(buffer.get_batch, 1) == 0
    assert admitted(buffer.add, 0) == 4  # 7 rows: 6 anchors are due
    assert len(buffer) == 7
    assert admitted(buffer.get_batch, 4) == 3  # 12 drawn: 6 too many
    assert admitted(buffer.add, 0) == 6


def test_anchors_count_in_every_group_and_windows_count_once():
    buffer = limited(ratio=1, min_size=0, tolerance=12, envs=2)
    assert admitted(buffer.add_batch, [0, 0]) == 6
    assert admitted(buffer.get_batch, 3, 5, groups=2) == 4


@pytest.mark.parametrize(("ratio", "tolerance"), [(0.25, 3), (1, 4), (3.5, 6)])
def test_any_order_of_calls_follows_the_formula_and_one_side_can_always_move(ratio, tolerance):
    buffer = limited(ratio, 6, tolerance, envs=2, max_length=4)
    random = Random(0)
    buffer.add_batch([0, 0])
    added = 2
    drawn = 0
    for _ in range(300):
        due = ratio * (added - 6) - drawn
        may_add = added < 6 or due + 2 * ratio <= tolerance
        may_draw = added >= 6 and due - 5 >= -tolerance
        assert may_add or may_draw
        assert buffer.can_sample(5) is may_draw
        if random.random() < 0.5:
            assert admitted(buffer.add_batch, [0, 0], most=1) == may_add
            added += 2 * may_add
        else:
            assert admitted(buffer.get_batch, 5, most=1) == may_draw
            drawn += 5 * may_draw
    assert drawn > 0 and buffer.get_current_position().sum() == added


def test_writers_go_on_while_the_learner_finds_no_anchor():
    limiter = SamplesPerInsert(1, 1, 1)
    buffer = ReplayBuffer(STEP, 1, episodes="next_step", transforms=[NStep(5, 1)], limiter=limiter)
    step = {key: leaf[0] for key, leaf in episode([0], ending=None).items()}
    assert admitted(buffer.add, step) == 2
    for _ in range(4):
        assert admitted(buffer.get_batch, 1) == 0
        assert admitted(buffer.add, step) == 1
    assert admitted(buffer.add, step) == 0
    assert admitted(buffer.get_batch, 1) == 6


def test_stop_releases_both_sides():
    buffer = limited(1, 1, 1)
    assert admitted(buffer.add, 0) == 2
    buffer.stop()
    assert admitted(buffer.add, 0, most=5) == 5
    assert admitted(buffer.get_batch, 1, most=20) == 20
    buffer.revive()
    assert admitted(buffer.get_batch, 1) == 0


def test_the_counts_survive_a_checkpoint():
    saved = limited(1, 1, 3)
    loaded = limited(1, 1, 3)
    assert (admitted(saved.add, 0), admitted(saved.get_batch, 1, most=4)) == (4, 4)
    loaded.load_state_dict(saved.state_dict())
    assert admitted(loaded.get_batch, 1) == 2


def test_an_unshared_buffer_raises_where_it_would_wait():
    buffer = limited(1, 1, 1)
    assert admitted(buffer.add, 0) == 2
    with pytest.raises(BlockingError, match="allow_multiprocess"):
        buffer.add(0)
    assert len(buffer) == 2


def test_sizes_that_could_block_both_sides_are_refused():
    with pytest.raises(InvalidValueError, match=r"tolerance of 4\.5, not 4"):
        SamplesPerInsert(8, 1, 4)
    with pytest.raises(InvalidValueError, match="ratio"):
        SamplesPerInsert(0, 1, 4)
    buffer = limited(2, 1, 4)
    buffer.add(0)
    with pytest.raises(InvalidValueError, match=r"batches of 7.*for ever"):
        buffer.get_batch(7)
    assert admitted(buffer.add, 0) == 2
