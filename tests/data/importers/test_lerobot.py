import codecs
import json

import av
import numpy as np
import pyarrow as pa
import pytest

from alfbuf import errors
from alfbuf.data import from_lerobot
from benchmarks import lerobot as benchmark
from tests.data.importers import lerobot_files as files
from tests.data.importers.lerobot_files import CAMERA
from tests.data.importers.oracle import ONE_STEP, begins, column, paths, rows_with, transitions

versions = pytest.mark.parametrize("version", ["v2.1", "v3.0"])


def replaced(key, values):
    table = files.rows_table()
    return table.set_column(table.schema.get_field_index(key), key, pa.array(values))


@versions
def test_each_row_has_its_own_numbers_frame_and_task(tmp_path, version):
    buffer, rows = from_lerobot(files.write(tmp_path, version), **ONE_STEP), range(32)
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
    (file,), blob = root.glob(pattern), tmp_path / "datasets--a--b/blob"
    file.symlink_to(file.rename(blob))
    assert len(from_lerobot(root)) == 32
    with pytest.raises(errors.FormatError, match="outside its folder"):
        from_lerobot(root.rename(tmp_path / "plain"))


def test_the_benchmark_seeks_the_frames_that_were_converted(tmp_path):
    with av.open(benchmark.write_dataset(tmp_path, 64, 64, 2)) as video:
        frames = benchmark.seek(video, [150, 3, 199, 0])
    converted = from_lerobot(tmp_path).get_field(benchmark.CAMERA, 0, [150, 3, 199, 0])
    assert frames.equal(converted) and len(frames.unique(dim=0)) == 4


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
        ({"dtype": "video", "shape": [4, 4, 1], "info": {"is_depth_map": True}}, "a depth video"),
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
