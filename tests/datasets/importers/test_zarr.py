import shutil

import imagecodecs.numcodecs
import numcodecs
import numpy as np
import pytest
import zarr

from alfbuf import errors
from alfbuf.data import from_zarr
from tests.datasets.importers.oracle import ONE_STEP, column, paths, transitions

IMAGES = np.random.default_rng(0).integers(256, size=(7, 8, 8, 3), dtype=np.uint8)


def store(folder, zarr_format=2, ends=(3, 7), **more):
    group = zarr.open_group(folder / "demos.zarr", mode="w", zarr_format=zarr_format)
    codec = {"compressors": numcodecs.Blosc()} if zarr_format == 2 else {}
    for key, values in ({"state": np.arange(7.0), "action": np.arange(1, 8)} | more).items():
        group.create_array(f"data/{key}", data=values, chunks=(2, *values.shape[1:]), **codec)
    group.create_array("meta/episode_ends", data=np.array(ends))
    return folder / "demos.zarr"


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("is_zip", [False, True])
def test_every_episode_is_truncated_and_lacks_its_last_transition(tmp_path, zarr_format, is_zip):
    path = store(tmp_path, zarr_format, img=IMAGES, img2=IMAGES, reward=np.arange(1.0, 8)[:, None])
    buffer = from_zarr(shutil.make_archive(path, "zip", path) if is_zip else path, **ONE_STEP)
    assert transitions(buffer, "state") == {0: 1, 1: 2, 3: 4, 4: 5, 5: 6}
    assert column(buffer, "action") == column(buffer, "reward") == [*range(1, 8)]
    assert column(buffer, "observation.img") == IMAGES.tolist()


def test_a_field_can_say_which_episodes_terminated(tmp_path):
    path = store(tmp_path, won=np.array([1, 0, 1, 1, 1, 0, 0], bool))
    choices = {"terminated": "observation.won", "exclude": ["observation.won"]}
    with pytest.raises(errors.InvalidValueError, match=r"won/3. is missing.*allow_missing_chunks="):
        from_zarr(path, **choices)
    buffer = from_zarr(path, allow_missing_chunks=True, **choices)
    assert paths(buffer) == {"observation.state", "action", "terminated", "truncated"}
    assert column(buffer, "terminated") == [0, 0, 1, 0, 0, 0, 0]
    assert column(buffer, "truncated") == [0, 0, 0, 0, 0, 0, 1]


def test_an_image_cache_is_decoded(tmp_path):
    path = store(tmp_path)
    codec = imagecodecs.numcodecs.Jpeg2k()
    numcodecs.register_codec(type(codec))
    zarr.open_group(path).create_array(
        "data/img", data=IMAGES, chunks=(1, 8, 8, 3), compressors=codec
    )
    numcodecs.registry.codec_registry.pop(codec.codec_id)
    assert column(from_zarr(path), "observation.img") == IMAGES.tolist()


def test_shards_are_read(tmp_path):
    path = store(tmp_path, 3)
    zarr.open_group(path).create_array("data/x", data=np.arange(7), chunks=(2,), shards=(4,))
    assert column(from_zarr(path), "observation.x") == [*range(7)]


def test_nothing_is_unpickled(tmp_path):
    path = store(tmp_path)
    zarr.open_group(path).create_array("data/x", data=np.ones(7), filters=[numcodecs.Pickle()])
    with pytest.raises(errors.FormatError, match="needs the codec 'pickle'"):
        from_zarr(path)
    assert len(from_zarr(path, exclude=["observation.x"])) == 7


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ends": [5, 3, 7]}, "episode_ends is out of order"),
        ({"ends": [3, 8]}, "ends at row 8, and the arrays have 7"),
        ({"img": IMAGES[1:]}, "unequal length.*'observation.img' has 6"),
    ],
)
def test_bad_input_is_named(tmp_path, changes, message):
    with pytest.raises(errors.InvalidValueError, match=message):
        from_zarr(store(tmp_path, **changes))


@pytest.mark.parametrize("name", ["demos.zarr/data/state/1", "demos.zarr.zip"])
def test_a_truncated_file_is_named(tmp_path, name):
    path = store(tmp_path)
    shutil.make_archive(path, "zip", path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-5])
    with pytest.raises(errors.FormatError, match=f"{name} is truncated"):
        from_zarr(tmp_path / name.partition("/")[0])


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_zip_may_hold_the_folders_round_its_dataset(tmp_path, zarr_format):
    store(tmp_path / "all" / "first", zarr_format, reward=np.ones(7))
    one = shutil.make_archive(tmp_path / "one", "zip", tmp_path / "all")
    assert transitions(from_zarr(one, **ONE_STEP), "state") == {0: 1, 1: 2, 3: 4, 4: 5, 5: 6}
    store(tmp_path / "all" / "second", zarr_format)
    with pytest.raises(errors.FormatError, match=r"several datasets.*first.*second"):
        from_zarr(shutil.make_archive(tmp_path / "two", "zip", tmp_path / "all"))


def test_a_zip_that_is_refused_before_any_array_is_read_says_why(tmp_path):
    path = store(tmp_path)
    with pytest.raises(errors.FieldError, match="no field 'img'"):
        from_zarr(shutil.make_archive(path, "zip", path), exclude=["img"])
    with pytest.raises(errors.FormatError, match="no meta/episode_ends"):
        from_zarr(shutil.make_archive(path, "zip", path / "data"))


def test_an_array_that_is_not_numbers_has_to_be_excluded(tmp_path):
    path = store(tmp_path, note=np.array([*"abcdefg"]))
    with pytest.raises(errors.InvalidValueError, match=r"exclude=\['observation.note'\]"):
        from_zarr(path)
    assert len(from_zarr(path, exclude=["observation.note"])) == 7
