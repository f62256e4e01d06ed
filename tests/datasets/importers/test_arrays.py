from collections import namedtuple
from dataclasses import make_dataclass

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from alfbuf import TensorSpec, errors, load
from alfbuf.data import from_arrays
from alfbuf.replay import Episodes
from tests.datasets.importers.oracle import ONE_STEP, begins, column, paths, rows_with, transitions


@given(
    st.lists(st.tuples(st.integers(2, 5), st.booleans()), min_size=1, max_size=4),
    st.sampled_from(["next_step", "transitions", "no_final"]),
    st.sampled_from(["flags", "ends", "both"]),
)
def test_transitions_are_those_of_the_episodes(episodes, layout, marked_by):
    rows = []
    ends = []
    expected = {}
    for index, (length, terminates) in enumerate(episodes):
        for step in range(length):
            value = 100 * index + step
            is_last = step == length - 1
            flags = {"terminated": is_last and terminates, "truncated": is_last and not terminates}
            rows.append(
                {"observation": value, "next_observation": value + 1, "reward": 1.0} | flags
            )
            if flags["terminated"]:
                expected[value] = None
            elif not is_last or layout != "no_final":
                expected[value] = value + 1
        if layout == "next_step":
            rows.append(rows[-1] | {"observation": value + 1})
        ends.append(len(rows))
    arrays = {key: [row[key] for row in rows] for key in rows[0]}
    if layout != "transitions":
        del arrays["next_observation"]
    if marked_by == "ends":
        del arrays["truncated"]
    episode_ends = None if marked_by == "flags" else ends
    buffer = from_arrays(arrays, episodes=layout, episode_ends=episode_ends, **ONE_STEP)
    assert column(buffer, "observation") == arrays["observation"]
    assert begins(buffer) == [0, *ends[:-1]]
    assert transitions(buffer) == expected


def test_arrays_of_any_kind_keep_their_dtypes_and_are_not_changed(tmp_path):
    flags = np.array([[0], [1], [0], [0]], np.float32)
    with h5py.File(tmp_path / "file.h5", "w") as file:
        file["big_endian"] = np.arange(4, dtype=">i2")
        arrays = {
            "observation.arm": torch.arange(4, dtype=torch.bfloat16),
            "observation.pair": (np.arange(8)[::-2], file["big_endian"]),
            "terminated": flags,
        }
        buffer = from_arrays(arrays, episodes="no_final", episode_ends=torch.tensor([2, 4]))
    assert buffer.data_spec["observation"] == {
        "arm": TensorSpec((), torch.bfloat16),
        "pair": (TensorSpec((), torch.int64), TensorSpec((), torch.int16)),
    }
    assert column(buffer, "observation.pair.0") == [7, 5, 3, 1]
    assert column(buffer, "observation.pair.1") == column(buffer, "observation.arm") == [0, 1, 2, 3]
    assert (rows_with(buffer, "terminated"), rows_with(buffer, "truncated")) == ([1], [3])
    assert len(arrays) == 3 and flags.tolist() == [[0], [1], [0], [0]]


def test_ends_need_no_flag_for_truncation_and_the_last_episode_is_closed():
    episodes = Episodes("no_final", terminated="done", truncated=None)
    buffer = from_arrays({"x": np.arange(5)}, episodes=episodes, episode_ends=[2, 5])
    assert (paths(buffer), begins(buffer), rows_with(buffer, "done")) == ({"x", "done"}, [0, 2], [])
    buffer = from_arrays({"x": [0, 1], "done": [0, 0]}, episodes=episodes, max_length=3)
    buffer.add({"x": 2, "done": False})
    assert begins(buffer) == [0, 2]


@pytest.mark.parametrize("kind", [namedtuple("Steps", "x"), make_dataclass("Steps", "x")])
def test_any_record_with_names_gets_its_flags(kind):
    buffer = from_arrays(kind([4, 5, 6]), episodes="no_final", episode_ends=[1, 3])
    assert (column(buffer, "x"), rows_with(buffer, "truncated")) == ([4, 5, 6], [0, 2])


@pytest.mark.parametrize("codec", ["lz4", "zstd", "jpeg"])
def test_compressed_images_and_text_get_the_room_that_they_need(codec):
    """The later images are noisier, so the first ones say nothing of the size of the whole."""
    rng = np.random.default_rng(0)
    images = np.stack([rng.integers(1 + 3 * row, size=(8, 8), dtype=np.uint8) for row in range(7)])
    images[1] = images[0] = images[2]
    notes = ["é" * 1000 * row for row in range(7)]
    arrays = {"image": images, "depth": np.ones((7, 4, 4, 1)), "note": notes}
    buffer = from_arrays(arrays, episodes="no_final", episode_ends=[7], compress=codec)
    assert column(buffer, "note") == notes
    assert buffer.bytes_in_use <= buffer.max_bytes < 2 * buffer.bytes_in_use
    assert np.abs(np.array(column(buffer, "image")) - images).max() <= 10 * (codec == "jpeg")
    codecs = [getattr(buffer.data_spec[key], "codec", None) for key in ("image", "depth")]
    assert codecs == [codec, None if codec == "jpeg" else codec]


@pytest.mark.parametrize(("name", "size"), [("max_length", 8), ("max_bytes", 5000)])
def test_a_buffer_that_is_too_small_is_refused(name, size, tmp_path):
    arrays = {"note": ["a" * 1000] * 9}
    settings = {"episodes": "no_final", "episode_ends": [9], "path": tmp_path, name: size}
    with pytest.raises(errors.InvalidValueError, match=f"{name}={size:,} cannot hold"):
        from_arrays(arrays, **settings)
    assert not list(tmp_path.iterdir())


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    from_arrays({"x": [4, 5]}, episodes="no_final", episode_ends=[2], path="~/steps")
    assert column(load(tmp_path / "steps"), "x") == [4, 5]


@pytest.mark.parametrize(
    ("arrays", "settings", "message"),
    [
        ({"y": [0, 1, 2]}, {}, "unequal length: 'x' has 4 rows, and 'y' has 3"),
        ({"y": 1.0}, {}, "'y' is a single value"),
        ({"y": [[0], [0, 1], [], []]}, {}, "one regular array"),
        ({"y": [None] * 4}, {}, "'y'"),
        ({"terminated": [0, 2, 0, 0]}, {}, "only 0 and 1, and row 1 is 2"),
        ({"terminated": [0, 1, 0, 0]}, {}, "row 1 has a flag set"),
        ({"terminated": [0, 0, 0, 1]}, {"episodes": "next_step"}, "do you mean 'no_final'"),
        ({}, {"episode_ends": [3, 2, 4]}, "out of order: episode 1 ends at row 2"),
        ({}, {"episode_ends": [2, 2, 4]}, "out of order"),
        ({}, {"episode_ends": [1, 3]}, "ends at row 3, and the arrays have 4"),
        ({}, {"episode_ends": [1.5, 4]}, "whole numbers"),
        ({}, {"episode_ends": None}, "pass episode_ends="),
        ({}, {"episodes": "same_step"}, "pass episodes='next_step'"),
        ({}, {"compress": "gif"}, "compress must be one of"),
        ({"y": np.zeros((4, 8, 8, 3))}, {"compress": "jpeg"}, "no image that it can take"),
        ({}, {"num_environments": 2}, "num_environments= cannot be chosen"),
    ],
)
def test_bad_input_is_named(arrays, settings, message):
    settings = {"episodes": "no_final", "episode_ends": [4]} | settings
    with pytest.raises(errors.InvalidValueError, match=message):
        from_arrays({"x": np.arange(4)} | arrays, **settings)


def test_a_folder_gets_all_of_the_rows_or_none_and_only_once(tmp_path):
    settings = {"episodes": "no_final", "episode_ends": [5], "path": tmp_path / "folder"}
    flag = TensorSpec((), torch.bool)
    spec = {"x": TensorSpec((), torch.uint8), "terminated": flag, "truncated": flag}
    with pytest.raises(errors.DTypeError, match="'x'"):
        from_arrays({"x": [0, 1, 2, 3, 300]}, data_spec=spec, **settings)
    assert not [*(tmp_path / "folder").iterdir()]
    buffer = from_arrays({"x": [0, 1, 2, 3, 4]}, **settings)
    with pytest.raises(errors.InvalidValueError, match="holds steps already"):
        from_arrays({"x": [5] * 5}, **settings)
    buffer.set_field("x", 0, 0, 9)
    assert column(load(tmp_path / "folder"), "x") == [9, 1, 2, 3, 4]
