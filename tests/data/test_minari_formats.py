"""Minari's formats, against the arrays that each dataset was made from."""

import gymnasium
import minari
import numpy as np
import pyarrow
import pyarrow.dataset
import pytest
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
    episodes, first = [], 0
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
    lengths = [3, 40_000, 32_767, 32_768, 65_534, 5]
    assert_counts(from_minari(counting(lengths, data_format), progress=False), lengths)


def test_an_episode_whose_end_was_stored_first_is_put_in_order():
    dataset = counting([40_000], "arrow")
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
        from_minari(counting([3, length], data_format), progress=False)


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
