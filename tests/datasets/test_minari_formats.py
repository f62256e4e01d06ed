"""Minari's formats, against the arrays that each dataset was made from."""

import json

import gymnasium
import minari
import numpy as np
import pyarrow
import pyarrow.dataset
import pytest
import torch
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from alfbuf import errors, nest
from alfbuf.data import from_minari

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


def counting(lengths, data_format):
    """Each observation is the number of its row in a "next_step" buffer."""
    episodes = []
    first = 0
    for length in lengths:
        rows = np.arange(first, first + length + 1)
        episode = EpisodeBuffer(
            observations=rows,
            actions=rows[:-1, None].astype(np.float32),
            rewards=rows[:-1] / 2,
            terminations=rows[1:] == rows[-1],
            truncations=np.zeros(length, bool),
        )
        episodes.append(episode)
        first += length + 1
    return minari.create_dataset_from_buffers(
        "counting-v0",
        episodes,
        observation_space=spaces.Discrete(10**6),
        action_space=spaces.Box(0, 10**6, (1,)),
        data_format=data_format,
    )


def from_before_0_6(dataset):
    """Minari 0.5 wrote the same files as 0.6, but did not keep an episode's pieces in order."""
    file = dataset.storage.data_path / "metadata.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"minari_version": "0.5.4"}))
    return minari.load_dataset(dataset.id)


def assert_counts(buffer, lengths):
    finals = np.cumsum(np.add(lengths, 1)) - 1
    rows = np.arange(finals[-1] + 1)
    steps = np.setdiff1d(rows, finals)
    assert len(buffer) == len(rows)
    np.testing.assert_equal(buffer.get_field("observation", 0, rows).numpy(), rows)
    stored = buffer.get_field(None, 0, steps)
    np.testing.assert_equal(stored["action"].numpy()[:, 0], steps)
    np.testing.assert_equal(stored["reward"].numpy(), steps / 2)
    np.testing.assert_equal(steps[stored["terminated"].numpy()], finals - 1)
    assert not stored["truncated"].any()


@pytest.mark.parametrize("data_format", ["arrow", "parquet", "hdf5"])
def test_long_episodes_are_read_whole(data_format):
    lengths = [3, 40_000, 32_767, 32_768, 65_534, 65_535, 140_000, 5]
    assert_counts(from_minari(counting(lengths, data_format), progress=False), lengths)


def test_an_episode_whose_end_was_stored_first_is_put_in_order():
    dataset = from_before_0_6(counting([40_000], "arrow"))
    [file] = dataset.storage.data_path.glob("0/*.arrow")
    pieces = sorted(pyarrow.ipc.open_stream(file.read_bytes()[8:]), key=len)
    assert [*map(len, pieces)] == [7233, 32_768]
    with pyarrow.ipc.new_file(file, pieces[0].schema) as writer:
        for piece in pieces:
            writer.write(piece)
    assert_counts(from_minari(dataset, progress=False), [40_000])


@pytest.mark.parametrize("data_format", ["arrow", "parquet"])
@pytest.mark.parametrize("length", [65_535, 140_000])
def test_an_episode_whose_order_cannot_be_told_is_refused(data_format, length):
    with pytest.raises(errors.FormatError, match=r"episode 1 of counting-v0 .*order.*hdf5"):
        from_minari(from_before_0_6(counting([3, length], data_format)), progress=False)


@pytest.mark.parametrize("data_format", ["arrow", "hdf5"])
def test_a_dataset_with_more_steps_than_it_says_is_refused(data_format):
    counting([3, 4], data_format).storage.update_metadata({"total_steps": 5})
    with pytest.raises(errors.FormatError, match="hold 7 steps, and its total_steps is 5"):
        from_minari("counting-v0", progress=False)


@pytest.mark.parametrize("data_format", ["arrow", "parquet"])
def test_a_cut_or_missing_file_is_refused(data_format):
    dataset = counting([3, 4], data_format)
    [file] = dataset.storage.data_path.glob(f"1/*.{data_format}")
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(errors.FormatError, match="episode 1 of counting-v0 cannot be read"):
        from_minari(dataset, progress=False)
    file.unlink()
    with pytest.raises(errors.FormatError, match="episode 1 of counting-v0 has no rows"):
        from_minari(dataset, progress=False)


@pytest.mark.parametrize("data_format", ["arrow", "parquet"])
@pytest.mark.parametrize("jpeg", [False, True])
def test_short_episodes_of_any_space_are_read_as_minari_reads_them(data_format, jpeg):
    pair = spaces.Tuple([spaces.Discrete(5), spaces.Box(-1, 1, (2, 3), np.float64)])
    seen = spaces.Dict(image=spaces.Box(0, 255, (32, 32, 3), np.uint8), pair=pair)
    done = spaces.Dict(keys=spaces.MultiDiscrete([2, 3]), on=spaces.MultiBinary(2))
    episodes = [
        EpisodeBuffer(
            observations=gymnasium.vector.utils.batch_space(seen, 3).sample(),
            actions=gymnasium.vector.utils.batch_space(done, 2).sample(),
            rewards=[1.0, 2.0],
            terminations=[False, False],
            truncations=[False, True],
        )
        for _ in range(2)
    ]
    dataset = minari.create_dataset_from_buffers(
        "nested-v0",
        episodes,
        observation_space=seen,
        action_space=done,
        data_format=data_format,
        jpeg_encoding=jpeg,
    ).filter_episodes(lambda episode: episode.id == 1)
    buffer = from_minari(dataset, progress=False)
    for field, rows, wanted in [
        ("observation", range(3), dataset[0].observations),
        ("action", range(2), dataset[0].actions),
    ]:
        found = nest.map_structure(lambda leaf: leaf.numpy(), buffer.get_field(field, 0, rows))
        np.testing.assert_equal(found, wanted)


formats = pytest.mark.parametrize("data_format", ["arrow", "parquet", "hdf5"])


def two_steps_each(data_format, *changes, space=None):
    """A dataset with an episode for each dict of changes to a plain one."""
    plain = {"observations": np.arange(3), "actions": np.arange(2), "rewards": [0.0, 1.0]}
    plain |= {"terminations": [False, True], "truncations": [False, False]}
    return minari.create_dataset_from_buffers(
        "short-v0",
        [EpisodeBuffer(**plain | each) for each in changes],
        observation_space=space or spaces.Discrete(9),
        action_space=spaces.Discrete(9),
        data_format=data_format,
    )


def stored(buffer, path):
    values = buffer.get_field(path, 0, range(len(buffer)))
    return values if isinstance(values, list) else values.tolist()


@formats
def test_infos_lie_beside_their_observations(data_format):
    infos = {"cost": [0.1, 0.2, 0.3], "note": ["a", "é", ""], "arm": {"pose": np.eye(3)[:, None]}}
    dataset = two_steps_each(data_format, {"infos": infos}, {"infos": infos})
    buffer = from_minari(dataset, progress=False)
    assert stored(buffer, "infos.cost") == [0.1, 0.2, 0.3] * 2
    assert stored(buffer, "infos.note") == ["a", "é", ""] * 2
    assert stored(buffer, "infos.arm.pose") == np.eye(3)[:, None].tolist() * 2
    plain = from_minari(dataset, progress=False, exclude=["infos"]).data_spec
    assert sorted(plain) == ["action", "observation", "reward", "terminated", "truncated"]
    assert from_minari(dataset, progress=False, data_spec=plain).data_spec == plain


def test_infos_of_steps_alone_get_a_blank_final_row():
    dataset = two_steps_each("hdf5", {"infos": {"cost": [3, 4], "note": ["a", "b"]}})
    buffer = from_minari(dataset, progress=False)
    assert stored(buffer, "infos.cost") == [3, 4, 0]
    assert stored(buffer, "infos.note") == ["a", "b", ""]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"odd": [1, 2, 3]}, "episode 1 .*in the first episode missing"),
        ({"odd": [1, 2, 3]}, {}, "episode 1 .*'infos.odd' is missing"),
        ({"odd": [1, 2, 3]}, {"odd": [1, 2, 3.5]}, "episode 1 .*float64.*int64"),
        ({"odd": [1] * 7}, {}, r"shape \(7,\), in an episode of 2 steps"),
    ],
)
def test_an_info_that_cannot_be_a_field_has_to_be_excluded(first, second, message):
    infos = [{"infos": each | {"cost": [5, 6, 7]}} for each in (first, second)]
    dataset = two_steps_each("hdf5", *infos)
    with pytest.raises(errors.InvalidValueError, match=message + r".*exclude=\['infos.odd'\]"):
        from_minari(dataset, progress=False)
    buffer = from_minari(dataset, progress=False, exclude=["infos.odd"])
    assert stored(buffer, "infos.cost") == [5, 6, 7] * 2


@formats
def test_rewards_are_rounded_only_on_request(data_format):
    dataset = two_steps_each(data_format, {}, {"rewards": [0.1, 1e300]})
    assert stored(from_minari(dataset, progress=False), "reward") == [0, 1, 0, 0.1, 1e300, 0]
    whole_numbers = from_minari(dataset.filter_episodes(lambda x: x.id == 0), progress=False)
    assert whole_numbers.data_spec["reward"].dtype is torch.float32


def test_reward_dtype_rounds():
    dataset = two_steps_each("hdf5", {"rewards": [0.1, 0.2]})
    buffer = from_minari(dataset, progress=False, reward_dtype="float32")
    assert stored(buffer, "reward") == np.float32([0.1, 0.2, 0]).tolist()


def test_observations_that_are_wider_than_their_space_are_kept():
    observations = np.array([[0.1], [0.2], [0.3]])
    dataset = two_steps_each("hdf5", {"observations": observations}, space=spaces.Box(0, 1, (1,)))
    assert stored(from_minari(dataset, progress=False), "observation") == observations.tolist()
