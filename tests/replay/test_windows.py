"""Windows, worked by hand."""

import psutil
import pytest

from alfbuf import ReplayBuffer, TensorSpec
from alfbuf.errors import InvalidValueError, NoSpaceError, NotEnoughDataError, OutOfRangeError
from alfbuf.replay import Prioritized, Recent, Uniform
from tests.replay.helpers import NUMBER, STEP, distinct, episode, numbers

pytestmark = pytest.mark.usefixtures("engine_name")

SELECTORS = [Uniform(), Prioritized(), Recent(4, 0.5), Recent(4, 0.5, Prioritized())]


@pytest.mark.parametrize("selector", SELECTORS, ids=repr)
def test_no_window_runs_over_the_write_cursor(selector):
    batch, _ = numbers(11, max_length=8, selector=selector).get_batch(500, 3)
    assert distinct(batch) == {(k, k + 1, k + 2) for k in range(3, 9)}


def test_a_window_stays_in_its_env():
    buffer = ReplayBuffer(NUMBER, 3, 8, seed=0)
    for t in range(6):
        buffer.add_batch([t, 100 + t, 200 + t])
    firsts = [100 * env + t for env in range(3) for t in range(3)]
    assert distinct(buffer.get_batch(500, 4)[0]) == {(*range(k, k + 4),) for k in firsts}


@pytest.mark.parametrize("selector", SELECTORS, ids=repr)
def test_a_half_evicted_episode_gives_only_whole_windows(selector):
    buffer = ReplayBuffer(STEP, 1, 10, episodes="transitions", selector=selector, seed=0)
    for first in (10, 20, 30):
        buffer.add_episode(episode(range(first, first + 4)))
    batch, _ = buffer.get_batch(500, 3, boundary="within")
    assert distinct(batch["observation"]) == {(k, k + 1, k + 2) for k in (20, 21, 30, 31)}


def marked_windows(*arguments, **options):
    """Rows 1 2 3 with 3 a final row, then 4 5 6 still open. A mark is a string of bits."""
    buffer = ReplayBuffer(STEP, 1, episodes="next_step", seed=0)
    buffer.add_episode(episode([1, 2]), final_observation=3)
    buffer.extend({key: [leaf] for key, leaf in episode([4, 5, 6], ending=None).items()})
    batch, info = buffer.get_batch(200, *arguments, **options)
    found = distinct(batch["observation"], info.mask, info.is_first, info.is_last)
    return {
        rows: " ".join("".join(f"{bit:d}" for bit in m) for m in flags) for rows, *flags in found
    }


def test_cross():
    assert marked_windows(3) == {
        (1, 2, 3): "110 100 001",
        (2, 3, 4): "101 001 010",
        (3, 4, 5): "011 010 100",
        (4, 5, 6): "111 100 000",
    }


def test_within_counts_the_burn_in_rows_and_the_final_row():
    assert marked_windows(2, boundary="within", burn_in=1) == {
        (1, 2, 3): "010 100 001",
        (4, 5, 6): "011 100 000",
    }


def test_pad_fills_both_sides_but_never_the_end_of_an_open_episode():
    assert marked_windows(3, boundary="pad", burn_in=1) == {
        (0, 1, 2, 3): "0110 0100 0001",
        (1, 2, 3, 0): "0100 1000 0010",
        (0, 4, 5, 6): "0111 0100 0000",
    }


def test_each_group_draws_from_its_own_envs():
    batch, info = numbers(1, 2, 4, 0).get_batch(200, groups=2)
    assert [*map(distinct, batch)] == [{0, 100, 101}, {200, 201, 202, 203}]
    assert info.probabilities[:, 0].tolist() == pytest.approx([1 / 3, 1 / 4])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size": 0}, InvalidValueError, "batch_size"),
        ({"batch_length": 0}, InvalidValueError, "batch_length"),
        ({"batch_length": 2.0}, InvalidValueError, "batch_length"),
        ({"batch_length": 2, "burn_in": -1}, InvalidValueError, "burn_in"),
        ({"burn_in": 1}, InvalidValueError, "burn_in needs a batch_length"),
        ({"boundary": "inside"}, InvalidValueError, "boundary.*within.*inside"),
        ({"batch_length": 2, "boundary": "pad"}, InvalidValueError, "pad.*episodes="),
        ({"batch_length": 2, "boundary": "within"}, InvalidValueError, "within.*episodes="),
        ({"groups": 3}, InvalidValueError, "groups=3.*4 envs"),
        ({"groups": 8}, InvalidValueError, "groups=8.*4 envs"),
        ({"groups": 4}, NotEnoughDataError, "envs 3 to 3"),
        ({"batch_length": 5}, NotEnoughDataError, "7 stored rows.*5 rows"),
        ({"batch_length": 15, "burn_in": 2}, NotEnoughDataError, "17 rows can never fit"),
    ],
)
def test_a_refused_request_says_why(options, error, message):
    buffer = numbers(1, 2, 4, 0)
    buffer.get_batch(1, 2)  # so that a request that is merely equal to this one is not let through
    with pytest.raises(error, match=message):
        buffer.get_batch(**{"batch_size": 1} | options)


def one_episode(**options):
    buffer = ReplayBuffer(STEP, 1, episodes="next_step", **options)
    buffer.add_episode(episode([1, 2]), final_observation=3)
    return buffer


@pytest.mark.parametrize("window", [{}, {"batch_length": 4, "boundary": "pad"}])
def test_a_read_at_a_final_row_says_so_and_names_an_anchor_that_works(window):
    message = r"position 2 of env 0.*final row.*'cross' window.*nearest valid anchor is position 1"
    with pytest.raises(OutOfRangeError, match=message):
        one_episode().read(0, [0, 2], **window)


def test_a_window_that_does_not_fit_names_an_anchor_that_works():
    with pytest.raises(OutOfRangeError, match=r"of 3 rows.*nearest valid anchor is position 0"):
        one_episode().read(0, 1, 3, boundary="within")


PADDED = {"boundary": "pad", "batch_size": 2**10}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size": 2**70}, InvalidValueError, "batch_size must be at most"),
        ({"batch_size": 2**62}, NoSpaceError, "smaller batch_size"),
        ({"batch_size": 2**40, "groups": 1}, NoSpaceError, "smaller batch_size"),
        (PADDED | {"batch_length": 2**30}, NoSpaceError, "1,073,741,824 rows.*batch_length"),
        (PADDED | {"batch_length": 1, "burn_in": 2**30}, NoSpaceError, "burn_in"),
        (PADDED | {"batch_length": 2**70}, InvalidValueError, "batch_length must be at most"),
        (PADDED | {"batch_length": 1, "burn_in": 2**70}, InvalidValueError, "burn_in must be at"),
        ({"batch_size": 1, "groups": 2**70}, InvalidValueError, "groups must be at most"),
    ],
)
def test_a_huge_request_is_refused_and_draws_nothing(options, error, message):
    buffer = one_episode(seed=0)
    untouched = one_episode(seed=0)
    with pytest.raises(error, match=message):
        buffer.get_batch(**options)
    assert buffer.get_batch(50)[1].positions.equal(untouched.get_batch(50)[1].positions)


def test_a_pass_takes_any_size_but_no_batch_that_memory_cannot_hold():
    buffer = one_episode()
    assert [len(info.mask) for _, info in buffer.batches(2**62)] == [2]
    with pytest.raises(NoSpaceError, match="batch_length"):
        buffer.read(0, [0] * 2**10, 2**30, boundary="pad")


def test_outputs_that_fit_one_by_one_but_not_together_are_refused():
    wide = TensorSpec((2**20,), "uint8")
    buffer = ReplayBuffer([wide] * 8, 1, 1)
    with pytest.raises(NoSpaceError, match="fewer fields"):
        buffer.get_batch(psutil.virtual_memory().total // 2**22)


@pytest.mark.parametrize("size", [2**40, 2**62])
def test_more_episodes_than_memory_can_hold_are_refused(size):
    with pytest.raises(NoSpaceError, match="smaller batch_size"):
        one_episode().get_episodes(size)
