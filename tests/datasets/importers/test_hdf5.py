import sys

import h5py
import numpy as np
import pytest

from alfbuf import errors
from alfbuf.data import from_hdf5
from tests.datasets.importers.oracle import ONE_STEP, begins, column, paths, rows_with, transitions

FLAGS = {"terminated", "truncated"}


def marks(*rows):
    return np.isin(np.arange(8), rows).astype(np.float32)


def flat(**more):
    rows = np.arange(8, dtype=np.float32)
    steps = {"observations": np.stack([rows, -rows], 1), "actions": rows + 10, "rewards": rows + 20}
    return steps | {"terminals": marks(2), "timeouts": marks(5)} | more


def test_d4rl_never_pairs_a_row_with_the_next_episode(saved):
    extras = {"infos/qpos": np.arange(8), "metadata/policy/bias": np.zeros(8), "note": "text"}
    arrays = flat(rewards=np.arange(8.0)[:, None], terminals=marks(2)[:, None], **extras)
    buffer = from_hdf5(saved(arrays), **ONE_STEP)
    assert paths(buffer) == {"observation", "action", "reward", "infos.qpos", *FLAGS}
    assert column(buffer, "reward") == column(buffer, "infos.qpos") == [*range(8)]
    assert column(buffer, "action") == [*range(10, 18)]
    assert transitions(buffer) == {0: 1, 1: 2, 2: None, 3: 4, 4: 5, 6: 7}


def test_d4rl_with_next_observations_keeps_every_transition(saved):
    buffer = from_hdf5(saved(flat(next_observations=flat()["observations"] + 0.5)), **ONE_STEP)
    assert transitions(buffer) == {row: row + 0.5 for row in range(8)} | {2: None}
    assert begins(buffer) == [0, 3, 6]


def test_d4rl_without_timeouts_needs_the_limit_which_is_no_termination(saved):
    file = saved(flat(terminals=marks(1, 4), timeouts=None))
    with pytest.raises(errors.InvalidValueError, match="max_episode_steps="):
        from_hdf5(file)
    buffer = from_hdf5(file, max_episode_steps=3)
    assert (rows_with(buffer, "terminated"), rows_with(buffer, "truncated")) == ([1], [4, 7])


def test_antmaze_must_be_told_what_its_terminals_mean(saved):
    file = saved(flat(terminals=marks(3, 4, 5)))
    with pytest.raises(errors.InvalidValueError, match=r"rows 3 and 4.*split_on_terminals="):
        from_hdf5(file)
    split = from_hdf5(file, split_on_terminals=True)
    assert (begins(split), rows_with(split, "terminated")) == ([0, 4, 5, 6], [3, 4, 5])
    whole = from_hdf5(file, split_on_terminals=False)
    assert (begins(whole), rows_with(whole, "terminated")) == ([0, 6], [])
    assert rows_with(whole, "terminals") == [3, 4, 5]


def test_a_terminal_beside_a_stored_timeout_is_a_termination(saved):
    buffer = from_hdf5(saved(flat(terminals=marks(2), timeouts=marks(2, 5))), max_episode_steps=3)
    assert rows_with(buffer, "terminated") == [2]
    assert rows_with(buffer, "truncated") == [5, 7]


def kitchen(**more):
    observations = np.arange(8.0)[:, None].repeat(60, 1)
    steps = {"observations": observations, "actions": np.zeros((8, 9)), "terminals": marks(4, 7)}
    return flat(**steps | {"timeouts": None} | more)


@pytest.mark.parametrize("timeouts", [None, marks()])
def test_kitchens_terminals_end_demonstrations_and_terminate_nothing(saved, timeouts):
    file = saved(kitchen(timeouts=timeouts))
    for choices in ({}, {"max_episode_steps": 3}):
        with pytest.raises(errors.InvalidValueError, match="terminals_are_truncations=True"):
            from_hdf5(file, **choices)
    with pytest.raises(errors.InvalidValueError, match="leave out max_episode_steps="):
        from_hdf5(file, terminals_are_truncations=True, max_episode_steps=3)
    buffer = from_hdf5(file, terminals_are_truncations=True, **ONE_STEP)
    assert transitions(buffer) == {0: 1, 1: 2, 2: 3, 3: 4, 5: 6, 6: 7}
    assert rows_with(buffer, "truncated") == [4, 7]
    buffer = from_hdf5(file, terminals_are_truncations=False, max_episode_steps=9)
    assert rows_with(buffer, "terminated") == [4, 7]


def test_text_and_a_files_own_flags_are_kept(saved):
    more = {"task": [*"abcdefgé"], "code": np.array([b"x"] * 8), "truncated": marks(1)}
    buffer = from_hdf5(saved(flat(**more)))
    assert column(buffer, "task") == [*"abcdefgé"]
    assert column(buffer, "code") == ["x"] * 8
    assert rows_with(buffer, "source_truncated") == [1]


def d3rlpy_flat(**more):
    ends = {"terminals": marks(1, 2), "episode_terminals": marks(2, 5, 7), "timeouts": None}
    return flat(discrete_action=False, **ends, **more)


def test_d3rlpy_splits_on_episode_terminals_alone(saved):
    buffer = from_hdf5(saved(d3rlpy_flat(version="1.0")), **ONE_STEP)
    assert transitions(buffer) == {0: 1, 1: 2, 2: None, 3: 4, 4: 5, 6: 7}
    assert column(buffer, "reward") == [*range(20, 28)]


def test_d3rlpy_without_a_version_has_final_rows_and_late_rewards(saved):
    buffer = from_hdf5(saved(d3rlpy_flat()), **ONE_STEP)
    assert transitions(buffer) == {0: 1, 1: None, 3: 4, 4: 5, 6: 7}
    assert column(buffer, "reward") == [21, 22, 0, 24, 25, 0, 27, 0]


def test_d3rlpy_by_episode_with_tuple_observations(saved):
    arrays = {"columns": ["observations", "actions", "rewards", "terminated"], "version": "2.1"}
    for index in range(2):
        rows = 10.0 * index + np.arange(3)
        arrays |= {f"observations_{index}_{part}": rows + part for part in range(12)}
        arrays |= {f"actions_{index}": rows[:, None], f"rewards_{index}": rows[:, None]}
        arrays[f"terminated_{index}"] = index == 1
    buffer = from_hdf5(saved(arrays | {"num_episodes": 2}), **ONE_STEP)
    assert transitions(buffer, 11) == {11: 12, 12: 13, 21: 22, 22: 23, 23: None}
    assert column(buffer, "reward") == [0, 1, 2, 10, 11, 12]
    with pytest.raises(errors.FormatError, match="episode 2 has no 'observations'"):
        from_hdf5(saved(arrays | {"num_episodes": 3}))


def demos(has_next=True):
    arrays = {}
    for index in (10, 2):
        rows = 10.0 * index + np.arange(3)
        demo = {"actions": rows, "rewards": rows, "dones": [0, 1, index == 2], "states": rows}
        demo |= {"obs/arm": rows, "obs/camera": np.zeros((3, 4, 4, 3), np.uint8)}
        if has_next:
            demo |= {"next_obs/arm": rows + 1, "next_obs/camera": demo["obs/camera"]}
        arrays |= {f"data/demo_{index}/{key}": value for key, value in demo.items()}
    return arrays


def test_robomimic_sorts_by_number_and_dones_is_no_boundary(saved):
    buffer = from_hdf5(saved(demos()), exclude=["observation.camera"], **ONE_STEP)
    fields = {"observation.arm", "next_observation.arm", "action", "reward", "dones", "states"}
    assert paths(buffer) == fields | FLAGS
    assert (column(buffer, "action"), begins(buffer)) == ([20, 21, 22, 100, 101, 102], [0, 3])
    assert transitions(buffer, "arm") == {x: x + 1 for x in (20, 21, 22, 100, 101, 102)}
    buffer = from_hdf5(saved(demos(has_next=False)), terminated="dones", **ONE_STEP)
    assert transitions(buffer, "arm") == {20: 21, 21: 22, 22: None, 100: 101, 101: 102}


def test_robomimic_never_mixes_its_splits_unasked(saved):
    file = saved(demos() | {"mask/train": np.array([b"demo_10"]), "mask/valid": [b"demo_2"]})
    with pytest.raises(errors.InvalidValueError, match=r"split=.*'train', 'valid', 'all'"):
        from_hdf5(file)
    assert column(from_hdf5(file, split="train"), "action") == [100, 101, 102]
    assert len(from_hdf5(file, split="all")) == 6


@pytest.mark.parametrize(
    ("arrays", "choices", "message"),
    [
        (flat(actions=np.zeros(7)), {}, "unequal length.*'actions' has 7"),
        (flat(timeouts=np.zeros(9)), {}, "unequal length.*'timeouts' has 9"),
        (flat(actions=None), {}, "has no 'actions'"),
        (flat(actions=["a"] * 8), {}, "not numbers"),
        (flat(), {"split": "train"}, "split= is not for this format"),
        (flat(), {"exclude": ["image"]}, "no field 'image'"),
        (flat(more=h5py.ExternalLink("other.h5", "/")), {}, "points to another file"),
        ({"x": [1]}, {}, "not in the layout of D4RL, d3rlpy or robomimic"),
        (demos() | {"data/demo_2/obs/arm": [0.0]}, {}, "demo_2: .*unequal length"),
        (demos() | {"data/demo_2/states": None}, {}, "only one of .* has the field 'states'"),
        (demos() | {"mask/a": [b"demo_3"]}, {"split": "a"}, "lacks 'demo_3'"),
    ],
)
def test_bad_input_is_named(saved, arrays, choices, message):
    with pytest.raises(errors.InvalidValueError, match=message):
        from_hdf5(saved(arrays), **choices)


@pytest.mark.parametrize(
    "arrays",
    [
        flat(odd=np.zeros(9)),
        flat(odd=np.zeros(8, "i4,f4")),
        d3rlpy_flat(odd=np.zeros(3)),
        demos() | {"data/demo_10/odd": np.zeros(4)},
    ],
)
def test_an_array_that_cannot_be_a_field_has_to_be_excluded(saved, arrays):
    with pytest.raises(errors.InvalidValueError, match=r"exclude=\['odd'\]"):
        from_hdf5(saved(arrays))
    assert "odd" not in paths(from_hdf5(saved(arrays), exclude=["odd"]))


def test_an_array_that_is_stored_in_another_file_is_not_read(saved, tmp_path):
    (tmp_path / "other").write_bytes(bytes(8))
    with h5py.File(saved(flat()), "a") as file:
        file.create_dataset("more", (8,), np.uint8, external=[(tmp_path / "other", 0, 8)])
    with pytest.raises(errors.FormatError, match="'more' points to another file"):
        from_hdf5(tmp_path / "data.h5")


@pytest.mark.parametrize("share", [0, 0.5, 0.99])
def test_a_truncated_file_is_named(saved, share):
    file = saved(flat())
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    with pytest.raises(errors.FormatError, match=r"data\.h5 is truncated or damaged"):
        from_hdf5(file)


def test_a_missing_file_or_extra_is_named(saved, tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="absent"):
        from_hdf5(tmp_path / "absent")
    file = saved(flat())
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(errors.MissingExtraError, match=r"\[hdf5\]"):
        from_hdf5(file)
