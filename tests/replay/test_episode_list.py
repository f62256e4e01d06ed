"""Choosing among listed episodes, and naming episodes by such a list."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map

from alfbuf import ReplayBuffer, nest
from alfbuf.data import from_arrays
from alfbuf.errors import DTypeError, InvalidValueError, OutOfRangeError, ShapeError
from alfbuf.replay import EpisodeList
from tests.replay.helpers import STEP, episode


def four_episodes():
    """Env 0 holds three, at positions 0, 4 and 6. Env 1 holds one, which is cut."""
    buffer = ReplayBuffer(STEP, 2, 8, episodes="no_final")
    for observations in ([0, 1, 2, 3], [10, 11], [20]):
        buffer.add_episode(episode(observations))
    buffer.add({"observation": 30, "reward": 0, "terminated": False, "truncated": False}, 1)
    buffer.end_episodes()
    return buffer


@pytest.mark.parametrize(
    ("which", "indices"),
    [
        (1, [1]),
        (-1, [3]),
        (np.uint8(2), [2]),
        (torch.tensor(-4), [0]),
        ([3, 0, 0], [3, 0, 0]),
        ([], []),
        (range(1, 3), [1, 2]),
        (slice(2, None), [2, 3]),
        (slice(None, None, -2), [3, 1]),
        (np.array([1, -1], np.int8), [1, 3]),
        (torch.tensor([2, 1]), [2, 1]),
        ([True, False, False, True], [0, 3]),
        (np.zeros(4, bool), []),
        (torch.tensor([False, True, True, False]), [1, 2]),
    ],
)
def test_select(engine_name, which, indices):
    chosen = four_episodes().list_episodes().select(which)
    rows = [(0, 0, 4, False), (0, 4, 2, False), (0, 6, 1, False), (1, 0, 1, True)]
    columns = chosen.env_ids, chosen.begins, chosen.lengths, chosen.is_cut
    assert isinstance(chosen, EpisodeList)
    assert [*zip(*(each.tolist() for each in columns), strict=True)] == [rows[i] for i in indices]


@pytest.mark.parametrize(
    ("which", "error", "cause"),
    [
        (4, OutOfRangeError, "no index 4 among 4"),
        ([0, -5], OutOfRangeError, "no index -5"),
        ([True, False], ShapeError, "each of the 4 episodes"),
        (True, ShapeError, "each of the 4 episodes"),
        ([[0, 1]], ShapeError, "one axis"),
        (np.array([0, 0, 1, 1]), DTypeError, "must hold bools"),
        (torch.zeros(4, dtype=torch.uint8), DTypeError, "must hold bools"),
        (1.0, DTypeError, "expected integers"),
        (torch.ones(4), DTypeError, "expected integers"),
        (slice(0.5), DTypeError, "select"),
        ([[0], [1, 2]], DTypeError, "select"),
        (None, DTypeError, "select"),
        ("first", DTypeError, "select"),
        (2**70, InvalidValueError, "select"),
        (np.uint64(2**64 - 1), InvalidValueError, "select"),
    ],
)
def test_select_refuses(which, error, cause):
    with pytest.raises(error, match=cause):
        four_episodes().list_episodes().select(which)


def test_it_counts_its_episodes_and_travels_whole():
    listed = four_episodes().list_episodes()
    assert (len(listed), len([*listed]), bool(listed.select([]))) == (4, 7, False)
    assert listed._replace(begins=listed.lengths).begins.tolist() == [4, 2, 1, 1]
    assert EpisodeList(*listed).select(1).begins.tolist() == [4]
    assert pickle.loads(pickle.dumps(listed)).is_cut.tolist() == [False, False, False, True]
    assert "is_cut=" in repr(listed)


def test_a_list_names_episodes(engine_name):
    buffer = four_episodes()
    listed = buffer.list_episodes()
    assert buffer.get_episode(listed.select(1))[0]["observation"].tolist() == [10, 11]
    ((batch, _),) = buffer.batches(9, shuffle=False, episodes=listed.select([3, 1]))
    assert batch["observation"].tolist() == [10, 11, 30]
    assert not [*buffer.batches(9, episodes=listed.select([]))]
    buffer.drop_episodes(listed.select([]))
    buffer.drop_episodes(listed.select([3, 2]))
    assert buffer.list_episodes().lengths.tolist() == [4, 2]


@pytest.mark.parametrize("ends", [[3, 7], [4, 7]], ids=["begins elsewhere", "ends elsewhere"])
@pytest.mark.parametrize(
    "call",
    [
        ReplayBuffer.drop_episodes,
        ReplayBuffer.get_episode,
        ReplayBuffer.reader,
        lambda buffer, listed: buffer.batches(1, episodes=listed),
    ],
)
def test_another_buffers_list_is_refused(call, ends):
    other = from_arrays({"observation": np.arange(7.0)}, episodes="no_final", episode_ends=ends)
    from_4_to_6 = four_episodes().list_episodes().select(1)
    with pytest.raises(InvalidValueError, match="position 4 of env 0 is not one of this buffer's"):
        call(other, from_4_to_6)
    assert len(other.list_episodes()) == 2


def test_a_list_holds_for_a_copy_and_for_an_episode_that_has_grown(engine_name):
    buffer = four_episodes()
    step = {"observation": 31, "reward": 0, "terminated": False, "truncated": False}
    buffer.add(step, 1)
    listed = buffer.list_episodes()
    buffer.add(step, 1)
    copied = pickle.loads(pickle.dumps(buffer))
    copied.drop_episodes(listed.select([1, 4]))
    assert copied.list_episodes().lengths.tolist() == [4, 1, 1]


def test_a_list_outlives_the_first_rows_of_its_episodes(engine_name):
    buffer = four_episodes()
    first = buffer.list_episodes().select(0)
    buffer.add_episode(episode([40, 41, 42]))
    assert buffer.get_episode(first)[0]["observation"].tolist() == [2, 3]
    buffer.add_episode(episode([50, 51]))
    with pytest.raises(OutOfRangeError, match="gone"):
        buffer.get_episode(first)
    buffer.drop_episodes(first)
    assert buffer.list_episodes([0]).lengths.tolist() == [2, 1, 3, 2]


@pytest.mark.parametrize(
    "call",
    [
        lambda buffer: buffer.drop_episodes(3),
        lambda buffer: buffer.drop_episodes([0, 3]),
        lambda buffer: buffer.drop_episodes(1, 3),
        lambda buffer: buffer.drop_episodes(buffer.list_episodes(), 3),
        lambda buffer: buffer.get_episode(3),
        lambda buffer: buffer.get_episode(buffer.list_episodes()),
        lambda buffer: buffer.get_episode(buffer.list_episodes().select([])),
        lambda buffer: buffer.batches(1, episodes=[0, 3]),
    ],
)
def test_errors_show_select(call):
    buffer = four_episodes()
    with pytest.raises((InvalidValueError, OutOfRangeError), match=r"select\(3\)"):
        call(buffer)
    assert len(buffer.list_episodes().begins) == 4


@pytest.mark.parametrize("index", [0, -1, slice(2), slice(2, None), [0, 1]])
def test_indexing_raises_since_two_columns_would_name_every_episode(index):
    values = np.arange(12.0)
    buffer = from_arrays({"observation": values}, episodes="no_final", episode_ends=[3, 6, 9, 12])
    listed = buffer.list_episodes()
    with pytest.raises(TypeError, match="call select"):
        listed[index]
    assert buffer.reader(listed.select(slice(2))).statistics()["observation"].count == 6
    assert pickle.loads(pickle.dumps(listed)).begins.tolist() == [0, 3, 6, 9]
    assert nest.map_structure(torch.clone, listed).lengths.tolist() == [3] * 4
    assert tree_map(torch.clone, listed).lengths.tolist() == [3] * 4
