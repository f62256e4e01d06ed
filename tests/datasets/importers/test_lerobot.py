import codecs
import json

import av
import numpy as np
import pyarrow as pa
import pytest

from alfbuf import errors, nest
from alfbuf.data import from_lerobot
from tests.datasets.importers import lerobot_files as files
from tests.datasets.importers.lerobot_files import CAMERA
from tests.datasets.importers.oracle import ONE_STEP, begins, column, paths, rows_with, transitions
from tests.video.pictures import numbers_in, pictures

versions = pytest.mark.parametrize("version", ["v2.1", "v3.0"])


def replaced(key, values):
    table = files.rows_table()
    return table.set_column(table.schema.get_field_index(key), key, pa.array(values))


@versions
@pytest.mark.parametrize("compress", ["copy", None])
def test_each_row_has_its_own_numbers_frame_and_task(tmp_path, version, compress):
    buffer = from_lerobot(files.write(tmp_path, version), compress, **ONE_STEP)
    rows = range(32)
    assert column(buffer, "observation.state") == [[row, -row] for row in rows]
    assert column(buffer, "action") == [[[row], [1]] for row in rows]
    assert column(buffer, "reward") == [row / 2 for row in rows]
    assert column(buffer, "observation.still") == files.STILLS.tolist()
    assert column(buffer, "task") == [files.TASKS[episode % 2] for episode in files.EPISODE_OF]
    frames = np.array(column(buffer, CAMERA))
    assert frames.shape == (32, 16, 32, 3)
    # Neighbours differ by 8, so a frame that is one off would show.
    assert np.abs(frames[:, 8, 8] - [files.colour(row) for row in rows]).max() <= 3
    assert begins(buffer) == [0, 4, 29]
    assert transitions(buffer, "state") == {x: x + 1 for x in rows if x not in (3, 28, 31)}


def test_only_a_named_field_on_the_last_row_terminates(tmp_path):
    buffer = from_lerobot(files.write(tmp_path, "v3.0"), terminated="next.done", exclude=["next"])
    assert (rows_with(buffer, "terminated"), rows_with(buffer, "truncated")) == ([3], [28, 31])
    assert "next.done" not in paths(buffer)


def test_metadata_that_an_editor_saved_reads_the_same(tmp_path):
    for file in files.write(tmp_path, "v2.1").glob("meta/*"):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    buffer = from_lerobot(tmp_path)
    assert (begins(buffer), column(buffer, "task")[3:5]) == ([0, 4, 29], files.TASKS)


@versions
def test_a_missing_video_is_named_and_its_camera_can_be_left_out(tmp_path, version):
    video = max(files.write(tmp_path, version).rglob("*.mp4"))
    video.unlink()
    with pytest.raises(errors.FormatError, match=f"video of episode 2 is missing.*{video.name}"):
        from_lerobot(tmp_path)
    assert len(from_lerobot(tmp_path, exclude=[CAMERA])) == 32


@pytest.mark.parametrize(
    ("version", "pattern"),
    [
        ("v2.1", "data/*/*1.parquet"),
        ("v2.1", "meta/episodes.jsonl"),
        ("v3.0", "meta/info.json"),
        ("v3.0", "meta/tasks.parquet"),
        ("v3.0", "videos/*/*/*0.mp4"),
    ],
)
@pytest.mark.parametrize("share", [0.2, 0.9])
def test_a_truncated_file_is_named(tmp_path, version, pattern, share):
    (file,) = files.write(tmp_path, version).glob(pattern)
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    with pytest.raises(errors.FormatError, match=f"{file.name} .*truncated"):
        from_lerobot(tmp_path)


def test_frames_out_of_step_with_the_rows_need_a_tolerance(tmp_path):
    late = files.rows_table()["timestamp"].to_numpy() + np.float32(0.01)
    files.write(tmp_path, "v3.0", replaced("timestamp", late))
    with pytest.raises(errors.FormatError, match=r"no frame at 2\.51.*tolerance_s="):
        from_lerobot(tmp_path)
    assert abs(column(from_lerobot(tmp_path, tolerance_s=0.2), CAMERA)[9][0][0][0] - 72) <= 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"table": files.rows_table().slice(0, 31)}, "hold 2 rows of episode 2, and it lists 3"),
        ({"table": files.rows_table().take([1, 9, *range(2, 32)])}, "episode 0 are out of order"),
        ({"table": replaced("action", [[0.0]] * 31 + [[]])}, "'action'"),
        ({"table": replaced("next.reward", [None] + [0.0] * 31)}, "empty cells"),
        ({"table": replaced("task_index", [7] * 32)}, "no text for the task 7"),
        ({"table": files.rows_table().drop_columns("action")}, "no column 'action'"),
        ({"total_episodes": 4}, "lists 3 episodes"),
        ({"codebase_version": "v1.6"}, "format 'v1.6'"),
        ({"storage_format": "lance"}, "stored as 'lance'"),
        ({"video_path": "../{video_key}.mp4"}, "outside its folder"),
        ({"data_path": "../*.parquet"}, "outside its folder"),
        (
            {"table": replaced("observation.still", [{"bytes": None, "path": "../a"}] * 32)},
            "outside",
        ),
    ],
)
def test_bad_input_is_named(tmp_path, changes, message):
    with pytest.raises(errors.InvalidValueError, match=message):
        from_lerobot(files.write(tmp_path / "dataset", "v3.0", **changes))


@pytest.mark.parametrize("pattern", ["data/*/*0.parquet", "videos/*/*/*0.mp4"])
def test_a_link_is_followed_only_within_the_hubs_cache(tmp_path, pattern):
    root = files.write(tmp_path / "datasets--a--b/snapshots/main", "v3.0")
    (file,) = root.glob(pattern)
    blob = tmp_path / "datasets--a--b/blob"
    file.symlink_to(file.rename(blob))
    assert len(from_lerobot(root)) == 32
    with pytest.raises(errors.FormatError, match="outside its folder"):
        from_lerobot(root.rename(tmp_path / "plain"))


def features_with(more):
    usual = {
        key: {"dtype": dtype, "shape": shape} for key, (dtype, shape) in files.FEATURES.items()
    }
    return usual | more


def test_language_columns_become_json_text(tmp_path):
    said = [[{"role": "user", "content": f"öffne {row}", "camera": None}] for row in range(32)]
    said[1:3] = [], None
    table = files.rows_table().append_column("language_events", pa.array(said))
    features = features_with({"language_events": {"dtype": "language", "shape": [1]}})
    buffer = from_lerobot(files.write(tmp_path, "v3.0", table, features=features))
    assert [json.loads(text) for text in column(buffer, "language_events")] == said


@pytest.mark.parametrize(
    ("feature", "reason"),
    [
        ({"dtype": "audio", "shape": [1]}, "the dtype 'audio'"),
        (None, "not listed"),
    ],
)
def test_what_cannot_be_read_has_to_be_excluded(tmp_path, feature, reason):
    table = None if feature else files.rows_table().append_column("odd", pa.array(range(32)))
    files.write(
        tmp_path, "v3.0", table, features=features_with({"odd": feature} if feature else {})
    )
    with pytest.raises(errors.InvalidValueError, match=rf"{reason}.*exclude=\['odd'\]"):
        from_lerobot(tmp_path)
    assert len(from_lerobot(tmp_path, exclude=["odd"])) == 32


def test_a_depth_video_that_is_not_marked_is_not_cut_to_8_bits(tmp_path):
    file = min(files.write(tmp_path, "v2.1").rglob("*.mp4"))
    with av.open(str(file), "w") as video:
        stream = video.add_stream("libx265", files.FPS, width=32, height=16, pix_fmt="gray12le")
        for _ in range(4):
            depths = np.full((16, 32), 1000, np.uint16)
            video.mux(stream.encode(av.VideoFrame.from_ndarray(depths, "gray12le")))
        video.mux(stream.encode())
    with pytest.raises(errors.FormatError, match=r"gray12le.*exclude="):
        from_lerobot(tmp_path)


def with_videos(root, encoder, **options):
    """A dataset whose frames show their rows' numbers."""
    files.write(root, "v2.1")
    for index, file in enumerate(sorted(root.rglob("*.mp4"), key=lambda file: file.name)):
        files.write_frames(
            file, pictures(range(*files.STARTS[index : index + 2])), encoder, options
        )
    return root


ENCODINGS = {
    "av1": ("libsvtav1", {"g": "2", "crf": "30", "preset": "12"}),
    "h264": ("libx264", {"g": "2"}),
    "h264, reordered": ("libx264", {"g": "8", "x264-params": "b-adapt=0:scenecut=0"}),
    "hevc": ("libx265", {"x265-params": "keyint=4:open-gop=0:log-level=none"}),
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_kept_packets_give_the_pixels_that_ffmpeg_decodes_from_the_files(tmp_path, name):
    encoder, options = ENCODINGS[name]
    root = with_videos(tmp_path / "robot", encoder, **options)
    videos = sorted(root.rglob("*.mp4"), key=lambda file: file.name)
    buffer = from_lerobot(root, exclude=["observation.still", "task"], path=tmp_path / "ours")
    order = np.random.default_rng(0).permutation(32)
    played = np.concatenate([files.played(file) for file in videos])
    assert np.array_equal(buffer.get_field(CAMERA, 0, order), played[order])
    assert numbers_in(played) == [*range(32)]
    assert buffer.bytes_in_use < sum(file.stat().st_size for file in videos)

    step = buffer.get_field(None, 0, [0, 1])
    step["observation"]["images"]["top"] = pictures([77, 78])
    buffer.extend(nest.map_structure(lambda leaf: leaf[None], step))
    assert numbers_in(buffer.get_field(CAMERA, 0, [31, 32, 33])) == [31, 77, 78]


@pytest.mark.parametrize(
    ("encoder", "options", "reason"),
    [
        ("mpeg4", {}, "its codec is 'mpeg4'"),
        (
            "libx264",
            {"x264-params": "keyint=8:open-gop=1:b-adapt=0:bframes=4:scenecut=0"},
            "two key",
        ),
    ],
)
def test_packets_that_cannot_be_kept_name_the_argument(tmp_path, encoder, options, reason):
    root = with_videos(tmp_path, encoder, **options)
    with pytest.raises(errors.InvalidValueError, match=f'{reason}.*compress="h264"'):
        from_lerobot(root)
    assert numbers_in(column(from_lerobot(root, "h264"), CAMERA)) == [*range(32)]


def test_key_frames_that_are_far_apart_name_the_argument(tmp_path):
    root = with_videos(tmp_path, "libx264", g="2")
    file = next(root.rglob("*000001.mp4"))
    files.write_frames(file, pictures(range(4, 44)), "libx264", {"x264-params": "scenecut=0"})
    with pytest.raises(errors.InvalidValueError, match=r'over 32 frames apart.*compress="h264"'):
        from_lerobot(root)
    assert len(from_lerobot(root, episodes=[0, 2])) == 7


@versions
def test_some_episodes_can_be_taken_and_need_only_their_videos(tmp_path, version):
    max(files.write(tmp_path, version).rglob("*.mp4")).unlink()
    buffer = from_lerobot(tmp_path, episodes=[1], terminated="next.done")
    assert column(buffer, "observation.state") == [[row, -row] for row in range(4, 29)]
    assert np.abs(np.array(column(buffer, CAMERA))[0, 8, 8] - files.colour(4)).max() <= 3
    assert (begins(buffer), rows_with(buffer, "truncated")) == ([0], [24])
    with pytest.raises(errors.OutOfRangeError, match=r"none of the 3 .* is number 3"):
        from_lerobot(tmp_path, episodes=[0, 3])


def test_resize_gives_every_picture_the_size(tmp_path):
    buffer = from_lerobot(files.write(tmp_path, "v3.0"), resize=(2, 3), crf=5)
    assert nest.get_field(buffer.data_spec, CAMERA).codec == "h264"
    frames = np.array(column(buffer, CAMERA))
    assert frames.shape == (32, 2, 3, 3)
    assert np.abs(frames[:, 1, 1] - [files.colour(row) for row in range(32)]).max() <= 5
    means = files.STILLS.reshape(32, 2, 2, 3, 2, 3).mean((2, 4))
    assert np.abs(column(buffer, "observation.still") - means).max() <= 1
    for bad in (224, (0, 4), (4, 4, 3), (4, 10**6)):
        with pytest.raises(errors.InvalidValueError, match=r"resize must be \(height, width\)"):
            from_lerobot(tmp_path, resize=bad)
    with pytest.raises(errors.InvalidValueError, match="crf= is for frames that are encoded"):
        from_lerobot(tmp_path, crf=5)


def test_depth_comes_in_metres_and_keeps_every_level(tmp_path):
    buffer = from_lerobot(files.write_with_depth(tmp_path))
    metres = buffer.get_field(CAMERA, 0, range(32)).numpy()
    assert metres.shape == (32, 64, 64, 1)
    # With a shift of 1, the levels run evenly from log(1 + 0) to log(1 + 3).
    assert np.allclose(metres[0, ..., 0], 4 ** (files.depth_levels(0) / 4095) - 1, atol=1e-6)
    assert len(np.unique(metres[5])) == 4096
    assert buffer.metadata["depth"][CAMERA]["unit"] == "m"
