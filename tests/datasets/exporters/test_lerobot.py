"""What `to_lerobot` writes, read with pyarrow and FFmpeg. `make lerobot` asks LeRobot itself."""

import json

import numpy as np
import pyarrow.parquet
import pytest

import alfbuf
from alfbuf import RaggedSpec, ReplayBuffer, TensorSpec, TextSpec, errors, nest
from alfbuf.cli import main
from alfbuf.data import add_lerobot_meta, from_lerobot, to_lerobot
from alfbuf.datasets.exporters import lerobot_files as layout
from alfbuf.datasets.exporters import lerobot_videos
from alfbuf.datasets.lerobot_format import INDEX_COLUMNS
from alfbuf.replay import Map
from tests.datasets.exporters.recordings import FLAG, TASKS, recording, step
from tests.datasets.importers import lerobot_files as files
from tests.datasets.importers.oracle import begins, column, paths, rows_with
from tests.datasets.importers.test_lerobot import ENCODINGS, with_videos
from tests.video.pictures import numbers_in, pictures, video

TOP = "observation.images.top"


def table_in(root, pattern):
    tables = map(pyarrow.parquet.read_table, sorted(root.glob(pattern)))
    return pyarrow.concat_tables(tables).to_pydict()


def json_in(root, name):
    return json.loads((root / "meta" / name).read_text())


def played(root, camera=TOP, pixels="rgb24"):
    videos = sorted(root.glob(f"videos/{camera}/*/*.mp4"))
    return np.concatenate([files.played(file, pixels) for file in videos])


def test_rows_tasks_names_and_statistics(tmp_path):
    root = to_lerobot(recording(), tmp_path / "out")
    rows = table_in(root, "data/*/*.parquet")
    frames = [*range(6), *range(3), *range(9)]
    assert rows["observation.state"] == [[n, -n] for n in range(18)]
    assert rows["action"][4] == [[4, 5, 6], [7, 8, 9]]
    assert rows["gripper"] == [n % 2 for n in range(18)]
    assert rows["next.reward"] == [n / 2 for n in range(18)]
    assert rows["next.done"] == [n == 8 for n in range(18)]
    assert (rows["index"], rows["frame_index"]) == ([*range(18)], frames)
    assert rows["timestamp"] == pytest.approx([frame / 30 for frame in frames])
    assert rows["task_index"] == [0] * 7 + [1] * 11
    assert table_in(root, "meta/tasks.parquet")["task"] == TASKS

    episodes = table_in(root, "meta/episodes/*/*.parquet")
    assert episodes["tasks"] == [TASKS[:1], TASKS, TASKS[1:]]
    assert episodes["dataset_to_index"] == [6, 9, 18]
    assert episodes[f"videos/{TOP}/from_timestamp"] == pytest.approx([0, 0.2, 0.3])
    assert episodes["stats/observation.state/mean"] == [[2.5, -2.5], [7, -7], [13, -13]]

    info = json_in(root, "info.json")
    assert (info["fps"], info["robot_type"], info["total_frames"]) == (30, "arm", 18)
    assert info["features"]["observation.state"]["names"] == ["x", "y"]
    statistics = json_in(root, "stats.json")
    state = statistics["observation.state"]
    assert state["std"] == pytest.approx([np.arange(18).std()] * 2)
    assert (state["min"], state["count"], state["q50"]) == ([0, -17], [18], [8.5, -8.5])
    wanted = pictures(range(200, 218)).mean() / 255
    assert statistics["observation.images.plain"]["mean"] == [[[pytest.approx(wanted)]]] * 3


def test_it_comes_back_as_it_was(tmp_path):
    buffer = recording()
    back = from_lerobot(to_lerobot(buffer, tmp_path / "out"))
    for path in paths(buffer) - {"truncated", "gripper"}:
        assert column(back, path) == column(buffer, path), path
    assert (begins(back), rows_with(back, "truncated")) == ([0, 6, 9], [5, 17])
    assert np.array_equal(played(tmp_path / "out"), column(buffer, TOP))


@pytest.mark.parametrize("name", ENCODINGS)
def test_imported_packets_go_out_unchanged(tmp_path, name):
    encoder, options = ENCODINGS[name]
    buffer = from_lerobot(with_videos(tmp_path / "in", encoder, **options))
    root = to_lerobot(buffer, tmp_path / "out")
    assert np.array_equal(played(root), column(buffer, TOP))
    features = json_in(root, "info.json")["features"]
    assert features[TOP]["info"]["video.codec"] == name.partition(",")[0]
    assert features.keys() - files.FEATURES.keys() == {"frame_index", "index"}
    assert column(from_lerobot(root), TOP) == column(buffer, TOP)


def test_only_an_episode_that_lacks_packets_is_encoded_again(tmp_path):
    buffer = recording(max_length=16)  # the first episode has lost its key frame
    buffer.set_field(TOP, 0, 10, pictures(99))
    frames = played(to_lerobot(buffer, tmp_path / "out"))
    assert numbers_in(frames) == [*range(2, 10), 99, *range(11, 18)]
    assert np.array_equal(frames[4:7], buffer.get_field(TOP, 0, range(6, 9)))


def test_a_demonstration_in_another_codec_gets_a_file_of_its_own(tmp_path):
    encoder, options = ENCODINGS["av1"]
    buffer = from_lerobot(with_videos(tmp_path / "in", encoder, **options), exclude=["task"])
    steps = buffer.get_field(None, 0, [0, 1])
    steps["observation"]["images"]["top"] = pictures([77, 78])
    buffer.extend(nest.map_structure(lambda leaf: leaf[None], steps))
    root = to_lerobot(buffer, tmp_path / "out", task="push")
    assert numbers_in(played(root)) == [*range(32), 77, 78]
    assert column(from_lerobot(root), TOP) == column(buffer, TOP)


def test_depth_goes_out_with_the_levels_that_came_in(tmp_path):
    root = to_lerobot(from_lerobot(files.write_with_depth(tmp_path / "in")), tmp_path / "out")
    assert np.array_equal(played(root, TOP, "gray12le"), [*map(files.depth_levels, range(32))])
    assert json_in(root, "info.json")["features"][TOP]["info"]["video.depth_max"] == 3


def test_large_datasets_go_into_several_files_and_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "DATA_MEGABYTES", 1e-6)
    monkeypatch.setattr(layout, "FILES_IN_A_CHUNK", 2)
    monkeypatch.setattr(lerobot_videos, "VIDEO_MEGABYTES", 1e-6)
    root = to_lerobot(recording(), tmp_path / "out", compress="h264")
    names = [file.relative_to(root / "data").as_posix() for file in sorted(root.glob("data/*/*"))]
    assert names == [f"chunk-00{c}/file-00{f}.parquet" for c, f in [(0, 0), (0, 1), (1, 0)]]
    back = from_lerobot(root)
    assert numbers_in(column(back, "observation.images.plain")) == [*range(200, 218)]
    assert len([*root.glob("videos/*/*/*.mp4")]) == 9


def test_final_rows_and_dropped_or_unchosen_episodes_are_left_out(tmp_path):
    spec = {"observation": video(), "terminated": FLAG, "truncated": FLAG}
    buffer = ReplayBuffer(spec, 2, None, episodes="same_step")
    for time in range(6):
        numbers = np.array([time, 100 + time])
        flags = {"terminated": [False, False], "truncated": [time % 2 == 1, time == 5]}
        buffer.add_batch(
            {"observation": pictures(numbers)} | flags, final_observation=pictures([9, 9])
        )
    buffer.drop_episodes(buffer.list_episodes().select(1))
    root = to_lerobot(buffer, tmp_path / "all", 29.97, task="wave")
    assert numbers_in(played(root, "observation")) == [0, 1, 4, 5, *range(100, 106)]
    assert "next.done" not in json_in(root, "info.json")["features"]
    assert len(from_lerobot(root)) == 10
    chosen = buffer.list_episodes().select(1)
    root = to_lerobot(buffer, tmp_path / "one", 10, task="wave", episodes=chosen)
    assert numbers_in(played(root, "observation")) == [4, 5]


@pytest.mark.parametrize(
    ("more", "arguments", "message"),
    [
        ({}, {"fps": None}, "pass fps="),
        ({}, {"fps": 0}, "fps"),
        ({}, {"task": None}, "pass a text, such as task="),
        ({}, {"compress": "jpeg"}, "compress must be"),
        ({}, {"exclude": ["absent"]}, "no field 'absent'"),
        ({"points": RaggedSpec((3,))}, {}, r"no ragged.*exclude=\['points'\]"),
        ({"timestamp": TensorSpec(())}, {}, r"keeps that name.*exclude=\['timestamp'\]"),
        ({"../up": video()}, {}, "one that a folder can have"),
        ({"task": TextSpec()}, {}, r"would replace the texts.*exclude=\['task'\]"),
        ({"task": TextSpec()}, {"task": None, "exclude": ["task"]}, "pass a text"),
        ({}, {"task": None, "task_field": "absent"}, "task_field must be one of"),
        ({}, {"crf": 99}, "crf must be from"),
        ({}, {}, "no episode to write"),
    ],
)
def test_what_cannot_be_written_is_named_and_leaves_nothing(tmp_path, more, arguments, message):
    buffer = ReplayBuffer({"terminated": FLAG, "truncated": FLAG} | more, 1, episodes="no_final")
    with pytest.raises(errors.AlfbufError, match=message):
        to_lerobot(buffer, tmp_path / "out", **{"fps": 10, "task": "wave"} | arguments)
    assert not [*tmp_path.iterdir()]


def test_nothing_is_replaced_but_our_own_meta(tmp_path):
    buffer = recording(path=tmp_path / "ours")
    with pytest.raises(errors.InvalidValueError, match="exists already"):
        to_lerobot(buffer, tmp_path / "ours")
    add_lerobot_meta(tmp_path / "ours")
    buffer.add(step(18))
    (tmp_path / "ours/meta/modality.json").write_text("mine")
    add_lerobot_meta(tmp_path / "ours")
    assert (tmp_path / "ours/meta/modality.json").read_text() == "mine"
    with pytest.raises(errors.FormatError, match=r"open it with alfbuf\.load"):
        from_lerobot(tmp_path / "ours")
    info = json_in(tmp_path / "ours", "info.json")
    assert (info["storage_format"], info["total_frames"]) == ("alfbuf", 19)
    del buffer
    assert len(alfbuf.load(tmp_path / "ours")) == 19
    (tmp_path / "ours/meta/info.json").write_text("my notes")
    with pytest.raises(errors.InvalidValueError, match="exists already"):
        add_lerobot_meta(tmp_path / "ours")


@pytest.mark.parametrize("source", ["folder", "file"])
def test_the_command_takes_our_own_formats(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    buffer = recording(path="folder")
    buffer.save("file")
    assert main(["convert", source, "out", "--format=lerobot", "--exclude=note"]) == 0
    assert np.array_equal(played(tmp_path / "out"), column(buffer, TOP))
    assert "note" not in json_in(tmp_path / "out", "info.json")["features"]

    flags = ["--compress=h264", "--exclude=note,gripper"]
    assert main(["convert", source, "small.safetensors", *flags]) == 0
    small = alfbuf.load("small.safetensors")
    assert paths(buffer) - paths(small) == {"note", "gripper"}
    assert column(small, TOP) == column(buffer, TOP)
    assert nest.get_field(small.data_spec, "observation.images.plain").codec == "h264"
    assert (begins(small), small.metadata["fps"]) == ([0, 6, 9], 30)

    flags = ["--format=lerobot", "--episodes=0,2", "--resize=8,32"]
    assert main(["convert", "out", "some", *flags]) == 0
    assert played(tmp_path / "some").shape == (15, 8, 32, 3)
    for flag in ("--split=train", "--max_length=17", "--exclude=terminated", "--fps=3"):
        assert main(["convert", source, "never", flag]) == 1
    names = {"folder", "file", "out", "small.safetensors", "some"}
    assert {path.name for path in tmp_path.iterdir()} == names


def test_an_export_needs_none_of_the_users_code(tmp_path):
    recording(transforms=[Map(lambda batch: batch)]).save(tmp_path / "file")
    assert main(["convert", f"{tmp_path}/file", f"{tmp_path}/out", "--format=lerobot"]) == 0
    assert len(played(tmp_path / "out")) == 18


def test_the_command_takes_episodes_a_field_of_tasks_and_a_quality(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    recording().save("file")
    flags = ["--format=lerobot", "--episodes=1", "--task_field=note", "--exclude=task"]
    sizes = []
    for crf in (5, 45):
        assert main(["convert", "file", f"{crf}", *flags, "--compress=h264", f"--crf={crf}"]) == 0
        sizes.append(next(tmp_path.glob(f"{crf}/videos/*.plain/*/*")).stat().st_size)
    assert sizes[0] > sizes[1]
    assert table_in(tmp_path / "5", "meta/tasks.parquet")["task"] == ["step 6", "step 7", "step 8"]
    report = capsys.readouterr().out
    assert "took 3 steps in 1 episodes" in report and "'next.reward'" in report


@pytest.mark.parametrize(
    ("path", "spec", "value", "message"),
    [
        ("language_events", TextSpec(), '[{"role": "user", "contnet": "hi"}]', "no key 'contnet'"),
        ("language_events", TextSpec(), "no JSON", "not one that LeRobot's column can hold"),
        ("id", TensorSpec((), "uint64"), np.uint64(2**63), "reads integers as int64"),
        ("joints", TensorSpec((2,)), 0, "3 names for the 2 values of 'joints'"),
    ],
)
def test_values_that_would_be_lost_or_misread_are_refused(tmp_path, path, spec, value, message):
    buffer = recording()
    buffer.add_field(path, spec, value)
    buffer.metadata["names"] = {"joints": ["a", "b", "c"]}
    with pytest.raises(errors.InvalidValueError, match=message):
        to_lerobot(buffer, tmp_path / "out")
    assert not [*tmp_path.iterdir()]


def test_round_trips_add_no_field(tmp_path):
    buffer = recording()
    first = to_lerobot(buffer, tmp_path / "first")
    back = from_lerobot(first)
    assert paths(back) == paths(buffer) | INDEX_COLUMNS.keys()
    assert paths(from_lerobot(first, terminated="next.done")) == paths(back)
    assert paths(from_lerobot(first, exclude=["next.done"])) == paths(back)
    assert "next.done" in paths(from_lerobot(first, terminated="gripper"))
    second = to_lerobot(back, tmp_path / "second")
    features = [json_in(root, "info.json")["features"].keys() for root in (first, second)]
    assert features[0] == features[1]
    assert rows_with(from_lerobot(second), "terminated") == [8]


def test_a_foreign_column_of_terminations_stays_a_field(tmp_path):
    buffer = from_lerobot(files.write(tmp_path / "in", "v3.0"), terminated="next.done")
    back = from_lerobot(to_lerobot(buffer, tmp_path / "out"))
    assert paths(back) - INDEX_COLUMNS.keys() == paths(buffer) - INDEX_COLUMNS.keys()
    for path in ("next.done", "terminated"):
        assert column(back, path) == column(buffer, path)


def test_the_wrong_object_is_told_what_to_pass(tmp_path):
    buffer = recording()
    episodes = buffer.list_episodes().select([0])
    with pytest.raises(errors.InvalidValueError, match=r"ReplayBuffer.*pass reader\.buffer"):
        to_lerobot(buffer.reader(episodes), tmp_path / "out", episodes=episodes)
    with pytest.raises(errors.InvalidValueError, match=r"needs a ReplayBuffer.*got str"):
        to_lerobot("recording", tmp_path / "out")
    root = to_lerobot(buffer, tmp_path / "out")
    with pytest.raises(errors.InvalidValueError, match=r"episode indices, such as \[0, 5\]"):
        from_lerobot(root, episodes=episodes)
    for read_only in (False, True):
        with pytest.raises(errors.FormatError, match="from_lerobot"):
            alfbuf.load(root, read_only=read_only)
