"""Both ways with the real LeRobot, in its own environment: `make lerobot`."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pyarrow.parquet
import pytest
import torch
from lerobot.configs import RGBEncoderConfig
from lerobot.datasets import LeRobotDataset
from lerobot.datasets.dataset_tools import delete_episodes

import alfbuf
import alfbuf.data.lerobot_plugin
from alfbuf import ReplayBuffer, TensorSpec, TextSpec, errors
from alfbuf.data import add_lerobot_meta, from_lerobot, to_lerobot
from tests.datasets.exporters import recordings
from tests.datasets.importers.test_lerobot import ENCODINGS, with_videos
from tests.video.pictures import numbers_in, pictures, video

TOP = "observation.images.top"
DEPTH = "observation.images.depth"
STILL = "observation.images.still"
AXES = ["height", "width", "channels"]


def opened(root, **options):
    return LeRobotDataset("test/robot", root=root, return_uint8=True, **options)


def channels_last(frame):
    frame = frame if frame.dtype is torch.uint8 else (frame * 255).round().to(torch.uint8)
    return frame.movedim(-3, -1)


def scene(number):
    return pictures(number).repeat(4, 0)


def record_with_lerobot(root, codec):
    features = {
        TOP: {"dtype": "video", "shape": (64, 64, 3), "names": AXES},
        STILL: {"dtype": "image", "shape": (64, 64, 3), "names": AXES},
        DEPTH: {"dtype": "video", "shape": (64, 64, 1), "names": AXES},
        "observation.state": {"dtype": "float32", "shape": (2,), "names": ["x", "y"]},
        "action": {"dtype": "float32", "shape": (2,), "names": ["dx", "dy"]},
    }
    features[DEPTH]["info"] = {"is_depth_map": True}
    encoder = RGBEncoderConfig(vcodec=codec)
    dataset = LeRobotDataset.create("test/robot", 30, features, root, "arm", rgb_encoder=encoder)
    rng = np.random.default_rng(0)
    for number in range(23):
        frame = {
            TOP: scene(number),
            STILL: scene(100 + number),
            DEPTH: rng.uniform(0.1, 9, (64, 64, 1)).astype(np.float32),
            "observation.state": np.array([number, -number], np.float32),
            "action": rng.normal(size=2).astype(np.float32),
            "task": recordings.TASKS[number >= 7],
        }
        dataset.add_frame(frame)
        if number in (6, 10, 22):
            dataset.save_episode(parallel_encoding=False)
    dataset.finalize()
    return root


@pytest.fixture(scope="module", params=["libsvtav1", "h264"])
def theirs(request, tmp_path_factory):
    return record_with_lerobot(tmp_path_factory.mktemp("theirs") / "robot", request.param)


def assert_same_items(found, wanted):
    assert len(found) == len(wanted)
    for one, other in zip(found, wanted, strict=True):
        assert one.keys() == other.keys()
        for key, value in other.items():
            if not isinstance(value, torch.Tensor):
                assert one[key] == value, key
                continue
            # LeRobot works out depths in float32, which can round to the next millimetre.
            tolerance = 1 if key == DEPTH else 0
            torch.testing.assert_close(one[key], value, rtol=0, atol=tolerance, msg=key)


def items_of(dataset):
    return dataset.__getitems__([*range(len(dataset))])


def test_we_read_what_it_writes(theirs):
    buffer = from_lerobot(theirs)
    dataset = opened(theirs, depth_output_unit="m")
    assert buffer.list_episodes().lengths.tolist() == [7, 4, 12]
    for index, item in enumerate(items_of(dataset)):
        for key in (TOP, STILL):
            assert buffer.get_field(key, 0, index).equal(channels_last(item[key]))
        depth = buffer.get_field(DEPTH, 0, index)
        assert depth.allclose(item[DEPTH].movedim(0, -1), rtol=0, atol=1e-5)
        for key in ("observation.state", "action", "timestamp"):
            assert buffer.get_field(key, 0, index).equal(item[key])
        assert buffer.get_field("task", 0, index) == item["task"]


@pytest.mark.parametrize("backend", ["torchcodec", "pyav"])
def test_its_dataset_comes_back_from_us_as_it_was(theirs, tmp_path, backend):
    original = opened(theirs, video_backend=backend)
    back = opened(to_lerobot(from_lerobot(theirs), tmp_path / "back"), video_backend=backend)
    assert_same_items(items_of(back), items_of(original))
    assert back.meta.names == original.meta.names
    assert (back.fps, back.meta.robot_type) == (30, "arm")
    assert back.meta.stats.keys() == original.meta.stats.keys()
    for key, statistics in original.meta.stats.items():
        assert {name: each.shape for name, each in back.meta.stats[key].items()} == {
            name: each.shape for name, each in statistics.items()
        }
        for name in ("mean", "std", "count"):
            is_sampled = key in original.meta.camera_keys
            wanted = pytest.approx(statistics[name], rel=0.03 if is_sampled else 1e-4, abs=1e-6)
            assert back.meta.stats[key][name] == wanted, (key, name)


@pytest.mark.parametrize("backend", ["torchcodec", "pyav"])
@pytest.mark.parametrize("max_length", [None, 16])
def test_it_reads_what_we_record(tmp_path, backend, max_length):
    buffer = recordings.recording(max_length)
    first = int(buffer.get_earliest_position()[0])
    dataset = opened(to_lerobot(buffer, tmp_path / "out"), video_backend=backend)
    assert (len(dataset), dataset.num_episodes) == (18 - first, 3)
    for number, item in enumerate(items_of(dataset), first):
        step = recordings.step(number)
        assert numbers_in(channels_last(item[TOP])) == number
        if number >= 6 or not first:  # an episode that lost its key frame is encoded again
            assert channels_last(item[TOP]).equal(buffer.get_field(TOP, 0, number))
        for key in ("observation.images.wrist", "observation.images.plain"):
            assert channels_last(item[key]).equal(buffer.get_field(key, 0, number))
        assert item["action"].tolist() == step["action"].tolist()
        assert item["observation.state"].tolist() == step["observation"]["state"]
        assert (item["task"], item["note"]) == (step["task"], step["note"])
        assert (item["next.reward"], item["next.done"]) == (step["reward"], step["terminated"])


@pytest.mark.parametrize("backend", ["torchcodec", "pyav"])
@pytest.mark.parametrize("name", ENCODINGS)
def test_it_finds_each_frame_of_packets_that_we_kept(tmp_path, name, backend):
    if (name, backend) == ("hevc", "torchcodec"):
        pytest.skip("torchcodec misses frames of reordered HEVC, in the source's own files too")
    encoder, options = ENCODINGS[name]
    buffer = from_lerobot(with_videos(tmp_path / "in", encoder, **options))
    dataset = opened(to_lerobot(buffer, tmp_path / "out"), video_backend=backend)
    for index in np.random.default_rng(0).permutation(32).tolist():
        assert channels_last(dataset[index][TOP]).equal(buffer.get_field(TOP, 0, index))


@pytest.mark.parametrize("fps", [15, 29.97])
def test_odd_sizes_rates_and_language_columns(tmp_path, fps):
    spec = {"camera": video(shape=(15, 63, 3)), "language_events": TextSpec()}
    spec |= {"grid": TensorSpec((40, 50, 3), "float16"), "terminated": recordings.FLAG}
    buffer = ReplayBuffer(spec | {"truncated": recordings.FLAG}, 1, None, episodes="no_final")
    said = {"role": "user", "content": "öffne", "style": None, "camera": None}
    for number in range(70):
        events = [said | {"tool_calls": ['{"name": "say"}']}] * (number % 3)
        step = {"camera": pictures(number)[:15, :63], "language_events": json.dumps(events)}
        step |= {"grid": np.full((40, 50, 3), number), "terminated": 0, "truncated": number == 30}
        buffer.add(step)
    root = to_lerobot(buffer, tmp_path / "out", fps, task="wave")
    for number, item in enumerate(items_of(opened(root))):
        difference = channels_last(item["camera"]).int() - buffer.get_field("camera", 0, number)
        assert difference.abs().max() <= 2  # the two convert colours with other releases of FFmpeg
        assert item["language_events"] == [said | {"tool_calls": [{"name": "say"}]}] * (number % 3)
        assert item["grid"].unique().tolist() == [number]
    assert pyarrow.parquet.read_table(next(root.glob("data/*/*"))).num_rows == 70

    buffer.save(tmp_path / "file")
    alfbuf.load(tmp_path / "file", path=tmp_path / "folder")
    add_lerobot_meta(tmp_path / "folder", fps, task="wave")
    wanted = [item["language_events"] for item in items_of(opened(root))]
    assert [item["language_events"] for item in items_of(opened(tmp_path / "folder"))] == wanted


def test_its_tools_edit_what_we_write(tmp_path):
    """They fail on an array with two axes, even in a dataset that LeRobot has written itself."""
    dataset = opened(to_lerobot(recordings.recording(), tmp_path / "out", exclude=["action"]))
    rest = delete_episodes(dataset, [1], tmp_path / "rest", "test/rest")
    assert [int(item["observation.state"][0]) for item in items_of(rest)] == [
        *range(6),
        *range(9, 18),
    ]


@pytest.mark.parametrize("episodes", [None, [2, 0]])
@pytest.mark.parametrize("has_windows", [False, True])
def test_our_reader_gives_the_items_of_its_own(theirs, tmp_path, episodes, has_windows):
    from_lerobot(theirs, path=tmp_path)
    add_lerobot_meta(tmp_path)
    steps = {TOP: [-1, 0], STILL: [0], DEPTH: [0], "action": [0, 1, 2, 9], "index": [-2, 2]}
    deltas = {key: [step / 30 for step in each] for key, each in steps.items()}
    options = {"episodes": episodes, "delta_timestamps": deltas if has_windows else None}
    options["image_transforms"] = lambda frames: frames[..., 1:, :]
    ours = opened(tmp_path, **options)
    original = opened(theirs, **options)
    assert type(ours.reader).__name__ == "FolderReader"
    assert_same_items(items_of(ours), items_of(original))
    assert ours.absolute_to_relative_idx == original.absolute_to_relative_idx


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_our_reader_serves_workers_and_notices_a_change(tmp_path, context):
    buffer = recordings.recording(path=tmp_path / "ours")
    add_lerobot_meta(tmp_path / "ours")
    dataset = opened(tmp_path / "ours")
    assert_same_items(items_of(dataset), items_of(opened(to_lerobot(buffer, tmp_path / "out"))))
    loader = torch.utils.data.DataLoader(dataset, 4, num_workers=2, multiprocessing_context=context)
    frames = torch.cat([channels_last(batch[TOP]) for batch in loader])
    assert numbers_in(frames) == [*range(18)]
    sent = pickle.dumps(dataset)
    buffer.add(recordings.step(18))
    assert pickle.loads(sent)[17]["note"] == "step 17"
    with pytest.raises(errors.StateError, match="add_lerobot_meta"):
        opened(tmp_path / "ours")
    add_lerobot_meta(tmp_path / "ours")
    assert len(opened(tmp_path / "ours")) == 19
    buffer.set_field("reward", 0, 3, 1000)
    with pytest.raises(errors.StateError, match="add_lerobot_meta"):
        opened(tmp_path / "ours")


@pytest.mark.timeout(900)
def test_its_trainer_learns_from_a_folder_as_it_is(theirs, tmp_path):
    from_lerobot(theirs, path=tmp_path / "ours", exclude=[DEPTH, STILL])
    add_lerobot_meta(tmp_path / "ours")
    arguments = {
        "dataset.discover_packages_path": "alfbuf.data.lerobot_plugin",
        "dataset.repo_id": "test/robot",
        "dataset.root": tmp_path / "ours",
        "output_dir": tmp_path / "run",
        "policy.type": "act",
        "policy.device": "cpu",
        "policy.push_to_hub": "false",
        "policy.pretrained_backbone_weights": "null",
        "policy.chunk_size": 4,
        "policy.n_action_steps": 4,
        "policy.dim_model": 32,
        "policy.dim_feedforward": 32,
        "batch_size": 4,
        "num_workers": 0,
        "steps": 3,
    }
    flags = [f"--{name}={value}" for name, value in arguments.items()]
    subprocess.run([sys.executable, "-m", "lerobot.scripts.lerobot_train", *flags], check=True)
    assert [*tmp_path.glob("run/checkpoints/*3/pretrained_model/model.safetensors")]
