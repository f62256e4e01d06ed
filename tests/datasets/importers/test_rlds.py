import codecs
import io
import json

import numpy as np
import pytest
from PIL import Image

import alfbuf
from alfbuf import errors
from alfbuf.data import from_rlds
from alfbuf.datasets.convert import convert
from tests.datasets.importers import rlds_files as files
from tests.datasets.importers.oracle import ONE_STEP, begins, column, rows_with, transitions

NUMBERS = [0, 1, 2, 20, 21, 22, 23, 30, 31]  # episode 1 has no step


@pytest.mark.parametrize("compress", ["copy", None, "png"])
def test_each_step_is_a_row_and_the_last_is_a_final_row(tmp_path, compress):
    buffer = from_rlds(files.write(tmp_path), compress=compress, **ONE_STEP)
    assert column(buffer, "observation.state") == [[n, -n] for n in NUMBERS]
    assert column(buffer, "observation.fine") == [n + 1e-12 for n in NUMBERS]
    assert column(buffer, "action") == [n / 2 for n in NUMBERS]
    assert column(buffer, "observation.wrist") == [files.colours(n).tolist() for n in NUMBERS]
    assert column(buffer, "observation.depth") == [files.depths(n).tolist() for n in NUMBERS]
    jpegs = [Image.open(io.BytesIO(files.image_file(files.colours(n), "JPEG"))) for n in NUMBERS]
    assert np.abs(np.array(column(buffer, "observation.image")) - np.stack(jpegs)).max() <= 1
    assert column(buffer, "language_instruction") == ["öffne"] * 9
    assert column(buffer, "episode_metadata.file_path") == [f"run {n // 10}" for n in NUMBERS]
    assert begins(buffer) == [0, 3, 7]
    assert (rows_with(buffer, "terminated"), rows_with(buffer, "truncated")) == ([5], [1, 7])
    assert transitions(buffer, "state") == {0: 1, 1: 2, 20: 21, 21: 22, 22: None, 30: 31}
    assert dict(buffer.metadata) == {"format": "RLDS", "dataset": "arm", "split": "train"}


def test_images_keep_their_bytes(tmp_path):
    report = convert(files.write(tmp_path / "arm"), tmp_path / "out.safetensors")
    assert "as jpeg" in report and "as png" in report and "'1 episodes': one observation" in report
    stored = (tmp_path / "out.safetensors").read_bytes()
    for key in ("image", "wrist", "depth"):
        assert all(each in stored for each in files.episode(2)[f"steps/observation/{key}"])
    assert len(alfbuf.load(tmp_path / "out.safetensors")) == 9


def test_a_ring_is_sized_by_counting_the_rows(tmp_path):
    assert from_rlds(files.write(tmp_path), max_length=9).max_length == 9
    with pytest.raises(errors.InvalidValueError, match="cannot hold the dataset's 9 rows"):
        from_rlds(tmp_path, max_length=8)


def test_listings_that_an_editor_saved_read_the_same(tmp_path):
    for file in files.write(tmp_path).glob("*.json"):
        text = json.dumps(json.loads(file.read_text()), indent=1).replace("\n", "\r\n")
        file.write_bytes(codecs.BOM_UTF8 + text.encode())
    assert len(from_rlds(tmp_path)) == 9


def test_a_split_is_named_if_there_are_several(tmp_path):
    file = files.write(tmp_path) / "dataset_info.json"
    info = json.loads(file.read_text())
    info["splits"].append({"name": "val", "shardLengths": ["1"]})
    file.write_text(json.dumps(info))
    with pytest.raises(errors.InvalidValueError, match=r"split= with one of \['train', 'val'\]"):
        from_rlds(tmp_path)
    with pytest.raises(errors.FormatError, match="lacks 1 of the 1 shards of 'val'"):
        from_rlds(tmp_path, "val")
    assert len(from_rlds(tmp_path, "train")) == 9


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-5], "is truncated"),
        (lambda data: data[:100] + b"x" + data[101:], "fail their checksum"),
        (lambda data: b"\xff" + data[1:], "fail their checksum"),
        (lambda data: b"", "holds 0 episodes, and dataset_info.json lists 1"),
        (lambda data: files.framed(b"\xff\xff"), "no tf.train.Example"),
    ],
)
def test_a_damaged_shard_is_named_and_leaves_no_buffer(tmp_path, damage, message):
    shard = files.shard(files.write(tmp_path / "arm"), 1)
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(errors.FormatError, match=f"{shard.name} .*{message}"):
        from_rlds(tmp_path / "arm", path=tmp_path / "out")
    assert not (tmp_path / "out" / "alfbuf.json").exists()


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("action", lambda values: values[1:], "has 2 values, and needs 3"),
        ("observation/fine", lambda values: [b"x\x9c\x03\0\0\0\0\x01"] * 3, "not have 8 bytes"),
        ("observation/image", lambda values: [*values[:-1], b"no image"], "truncated or damaged"),
        (
            "observation/image",
            lambda values: [*values[:-1], files.image_file(files.colours(0), "PNG")],
            'both jpeg and PNG.*compress="png"',
        ),
        (
            "observation/wrist",
            lambda values: [*values[:-1], files.image_file(files.colours(0)[:3], "PNG")],
            "an image of 3 x 6",
        ),
    ],
)
def test_values_that_do_not_fit_their_feature_are_named(tmp_path, key, change, message):
    key = f"steps/{key}"
    files.write(tmp_path, lambda features: features | {key: change(features[key])})
    with pytest.raises(errors.FormatError, match=message):
        from_rlds(tmp_path)


def test_a_field_of_both_jpeg_and_png_can_be_encoded_again(tmp_path):
    key = "steps/observation/image"
    last = files.image_file(files.colours(0), "PNG")
    files.write(tmp_path, lambda features: features | {key: [*features[key][:-1], last]})
    images = column(from_rlds(tmp_path, compress="png"), "observation.image")
    assert images[2] == files.colours(0).tolist()


def test_what_cannot_be_read_has_to_be_excluded(tmp_path):
    listing = files.listing(points=files.tensor("float32", -1, 3))
    (files.write(tmp_path) / "features.json").write_text(json.dumps(listing))
    with pytest.raises(errors.InvalidValueError, match=r"no fixed shape.*exclude=\['points'\]"):
        from_rlds(tmp_path)
    assert len(from_rlds(tmp_path, exclude=["points"])) == 9
