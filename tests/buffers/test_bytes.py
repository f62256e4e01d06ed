"""Compressed, ragged and text fields, through every kind of buffer and transform."""

import concurrent.futures
import copy
import pickle
import queue
import sys

import cv2
import gymnasium
import numpy as np
import pytest
import safetensors.numpy
import torch
from gymnasium import spaces

import alfbuf
from alfbuf import (
    CompressedSpec,
    DataBuffer,
    Queue,
    RaggedSpec,
    ReplayBuffer,
    TensorSpec,
    TextSpec,
    errors,
)
from alfbuf.data import compilable, mix, prefetch
from alfbuf.envs import step_spec
from alfbuf.replay import Chunk, FrameStack, Map, NStep, Prioritized
from alfbuf.store.codecs import Codec, codec_for
from alfbuf.store.runtime import LOADS
from tests.buffers.processes.children import until
from tests.overrun import Unchanged
from tests.replay.helpers import STEP

IMAGE = TensorSpec((24, 32, 3), torch.uint8)


def images(count, shape=IMAGE.shape):
    """A patch that moves over a background of noise."""
    frames = np.random.default_rng(0).integers(0, 256, shape, np.uint8)[None].repeat(count, 0)
    for at, frame in enumerate(frames):
        frame.reshape(-1)[at * 5 :][:20] = at
    return frames


def story(**options):
    """Words 0 to 2 make an episode that is truncated, with word 3 after it; 4 and 5 are open."""
    seen = {"word": TextSpec(), "items": RaggedSpec((), "int64")}
    buffer = ReplayBuffer(STEP | {"observation": seen}, 1, 16, episodes="same_step", **options)
    for t in (0, 1, 2, 4, 5):
        step = {"observation": {"word": [f"w{t}"], "items": [[t] * t]}, "reward": [t]}
        final = [{"word": "w3", "items": [3] * 3}] if t == 2 else None
        flags = {"terminated": [False], "truncated": [t == 2]}
        buffer.add_batch(step | flags, final_observation=final)
    return buffer


def test_lz4_packs_more_tightly_by_default_than_in_its_fast_mode():
    words = np.random.default_rng(0).integers(256, size=(8, 5), dtype=np.uint8)
    rows = words[np.random.default_rng(1).integers(8, size=(4, 500))]
    sizes = []
    for settings in ({"level": 0}, {}, {"level": 12}):
        buffer = DataBuffer(CompressedSpec(TensorSpec((500, 5), "uint8"), "lz4", **settings), 4)
        buffer.add_batch(rows)
        assert np.array_equal(buffer.get_all(), rows)
        sizes.append(buffer.bytes_in_use)
    assert sizes[0] > sizes[1] > sizes[2]


@pytest.mark.parametrize("codec", ["lz4", "zstd"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool, torch.bfloat16, torch.complex64])
def test_lossless_codecs_give_every_bit_back(codec, dtype):
    values = torch.from_numpy(images(9)).to(dtype)
    buffer = DataBuffer(CompressedSpec(IMAGE.replace(dtype=dtype), codec), 8)
    buffer.add_batch(values)
    assert buffer.get_all().equal(values[1:])
    assert all(any(map(row.equal, values[1:])) for row in buffer.get_batch(20))


def test_frames_that_share_a_background_take_little_room_and_a_file_holds_only_that(tmp_path):
    buffer = DataBuffer(CompressedSpec(IMAGE), 100, max_bytes=10**6)
    buffer.add_batch(images(50))
    assert buffer.compression_ratio == 50 * IMAGE.numel / buffer.bytes_in_use > 20
    buffer.save(tmp_path / "file")
    assert safetensors.numpy.load_file(tmp_path / "file")["state|bytes"].size == buffer.bytes_in_use
    smaller = alfbuf.load(tmp_path / "file", max_bytes=buffer.bytes_in_use // 2)
    assert 20 < len(smaller) < 30
    assert np.array_equal(smaller.get_all(), images(50)[-len(smaller) :])
    assert np.array_equal(alfbuf.load(tmp_path / "file", data_spec=IMAGE).get_all(), images(50))


@pytest.mark.parametrize("shape", [(24, 32, 3), (3, 24, 32), (24, 32), (24, 32, 1)])
def test_jpeg_gives_what_opencv_gives_and_is_not_encoded_twice(shape):
    """Encoders round differently, so OpenCV's own file only has to be as near to the frame."""
    frame = images(1, shape)[0]
    last = frame.transpose(1, 2, 0) if shape[0] == 3 else frame.squeeze()
    order = np.s_[..., :: -1 if last.ndim == 3 else 1]  # OpenCV has blue first

    def decoded(file):
        image = cv2.imdecode(file, cv2.IMREAD_UNCHANGED)[order]
        return (image.transpose(2, 0, 1) if shape[0] == 3 else image).reshape(shape)

    spec = CompressedSpec(TensorSpec(shape, "uint8"), "jpeg", quality=80)
    one, other = (ReplayBuffer(spec, 1, 2) for _ in range(2))
    one.add(frame)
    other.copy_from(one)
    ours = one.state_dict()["state|bytes"].numpy()[0, : one.bytes_in_use]
    assert all(np.array_equal(each.get_batch(1)[0][0], decoded(ours)) for each in (one, other))
    theirs = cv2.imencode(".jpg", last[order], [cv2.IMWRITE_JPEG_QUALITY, 80])[1]
    our_error, their_error = (np.abs(decoded(f) - frame.astype(int)).mean() for f in (ours, theirs))
    assert our_error == pytest.approx(their_error, rel=0.02)
    assert len(ours) == pytest.approx(len(theirs), rel=0.02)


@pytest.mark.parametrize("codec", ["lz4", "zstd", "jpeg"])
@pytest.mark.parametrize("damage", ["cut short", "smaller", "larger"])
def test_a_value_that_does_not_decode_to_its_field_is_refused(codec, damage):
    height = {"cut short": 24, "smaller": 8, "larger": 200}[damage]
    written = CompressedSpec(IMAGE.replace(shape=(height, 32, 3)), codec)
    piece = codec_for(written).encode(images(1, written.shape).tobytes())
    with pytest.raises(errors.FormatError, match=f"a stored {codec} value is damaged"):
        codec_for(CompressedSpec(IMAGE, codec)).decode(piece[: -9 if height == 24 else None])


def test_a_frame_is_decoded_once_a_batch(monkeypatch):
    counts = []
    decode = Codec.decode
    monkeypatch.setattr(Codec, "decode", lambda *given: counts.append(1) or decode(*given))
    parts = {"episodes": "next_step", "transforms": [FrameStack("observation", 4), NStep(3, 1)]}
    buffer = ReplayBuffer(STEP | {"observation": CompressedSpec(IMAGE)}, 1, 32, **parts)
    buffer.add_episode({k: np.zeros(20, int) for k in STEP} | {"observation": images(20)})
    batch, _ = buffer.read(0, [5, 6, 5])
    assert np.array_equal(batch["next_observation"][1], images(20)[6:10])
    assert len(counts) == 8


@pytest.mark.parametrize("through_python", [False, True])
def test_text_and_ragged_fields_are_stacked_and_followed(through_python):
    transforms = [*[Unchanged()] * through_python, FrameStack("observation", 2), NStep(2, 1)]
    buffer = story(transforms=transforms, selector=Prioritized(), output_device="cpu")
    batch, _ = buffer.read(0, [0, 2])
    assert batch["observation"]["word"] == [["w0", "w0"], ["w1", "w2"]]
    assert batch["next_observation"]["word"] == [["w1", "w2"], ["w2", "w3"]]
    items = batch["next_observation"]["items"]
    assert items.padded(9).tolist() == [[[1, 9, 9], [2, 2, 9]], [[2, 2, 9], [3, 3, 3]]]
    assert buffer.output_spec["observation"]["word"] == TextSpec().replace(shape=(2,))


def test_padding_is_empty_and_chunks_stop_at_the_last_step():
    buffer = story(transforms=[Chunk("observation.word", [0, 1])])
    batch, _ = buffer.read(0, 1, 4, boundary="pad")
    assert batch["observation"]["word"] == [["w1", "w2"], ["w2", "w2"], ["w2", "w2"], ["", ""]]
    assert batch["observation"]["items"].lengths.tolist() == [1, 2, 3, 0]
    buffer.drop_episodes(0, 0)
    assert buffer.gather_all()[0]["observation"]["word"] == [["", "", "", "", "w4", "w5"]]


@pytest.mark.parametrize("groups", [None, 1])
def test_they_are_mixed_mapped_and_prefetched(groups):
    def with_length(batch):
        return batch | {"count": batch["observation"]["items"].lengths}

    buffers = [story(transforms=[Map(with_length)], seed=seed) for seed in (1, 2)]
    assert buffers[0].output_spec["count"] == TensorSpec((), "int64")
    with prefetch(mix(buffers), 6, groups=groups) as batches:
        batch, info = next(batches)
    positions = info.positions.ravel().tolist()
    assert np.ravel(batch["observation"]["word"]).tolist() == [f"w{t}" for t in positions]
    assert batch["observation"]["items"].values.tolist() == [t for t in positions for _ in range(t)]
    assert batch["count"].equal(info.positions)


def test_a_queue_is_full_when_its_bytes_are():
    line = Queue(TextSpec(), 100, max_bytes=10)
    line.put_batch(["four", "", "five!"])
    with pytest.raises(queue.Full):
        line.put("no", timeout=0.01)
    assert line.get() == "four"
    line.put("wraps")
    assert line.get_batch(3) == ["", "five!", "wraps"]


@pytest.mark.parametrize("how", ["one by one", "at once", "after a load"])
def test_the_default_room_never_costs_rows(how, tmp_path):
    buffer = DataBuffer(TextSpec(), 100)
    texts = [letter * 6_000_000 for letter in "abc"]
    count = 0 if how == "at once" else 2
    buffer.add_batch(texts[:count])
    if how == "after a load":
        buffer.save(tmp_path / "saved")
        buffer = alfbuf.load(tmp_path / "saved")
    buffer.add_batch(texts[count:])
    assert buffer.get_all() == texts


def test_a_ring_that_wraps_within_the_default_room_goes_on():
    buffer = DataBuffer(TextSpec(), 2)
    texts = [letter * 8_000_000 for letter in "abcdefg"]
    for text in texts[:4]:
        buffer.add_batch([text])
    buffer.add_batch(texts[4:])
    assert buffer.get_all() == texts[-2:]


@pytest.mark.parametrize("codec", ["lz4", "zstd"])
def test_a_frame_that_is_added_during_a_load_is_right_or_absent(codec):
    """The load replaces the reference that frames are XORed with."""
    size = 2**12
    backgrounds = np.random.default_rng(0).integers(0, 256, (2, size), np.uint8)
    spec = {"frame": CompressedSpec(TensorSpec((size,), "uint8"), codec), "kind": TensorSpec(())}
    spec["ballast"] = [TensorSpec((2**21,), "uint8")] * 12  # so that a load takes a while
    ballast = [np.zeros((1, 2**21), np.uint8)] * 12
    items = [{"frame": backgrounds[k, None], "kind": [k], "ballast": ballast} for k in range(2)]
    states = []
    for item in items:
        buffer = DataBuffer(spec, 2, max_bytes=2**20)
        buffer.add_batch(item)
        states.append(copy.deepcopy(buffer.state_dict()))
    signals = buffer.internals.store.runtime.signals

    def add_once_it_loads(item, loads):
        until(lambda: signals[LOADS] != loads)
        buffer.add_batch(item)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for kind in [0, 1] * 10:
            adding = pool.submit(add_once_it_loads, items[1 - kind], signals[LOADS])
            buffer.load_state_dict(states[kind])
            adding.result()
            stored = buffer.get_all(fields=["frame", "kind"])
            assert stored["kind"].tolist() == [kind, 1 - kind]
            assert np.array_equal(stored["frame"], backgrounds[[kind, 1 - kind]])


def test_step_spec_takes_text_and_sequence_spaces():
    env = gymnasium.Env()
    env.observation_space = spaces.Dict(
        mission=spaces.Text(9, min_length=0, seed=0),
        seen=spaces.Sequence(spaces.Box(0, 1, (2,)), seed=0),
        stacked=spaces.Sequence(spaces.Discrete(5), stack=True, seed=0),
    )
    env.action_space = spaces.Discrete(2)
    buffer = ReplayBuffer(step_spec(env), 1, 4)
    seen = env.observation_space.sample()
    buffer.add(dict.fromkeys(buffer.data_spec, 0) | {"observation": seen})
    found = buffer.get_field("observation", 0, 0)
    assert found["mission"] == seen["mission"]
    assert np.array_equal(found["seen"].values, seen["seen"])
    assert np.array_equal(found["stacked"].values, seen["stacked"])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: CompressedSpec(IMAGE, "zip"), "codec must be one of"),
        (lambda: CompressedSpec(IMAGE, "lz4", quality=3), "takes the settings"),
        (lambda: CompressedSpec(IMAGE, "lz4", level=13), "from 0 to 12"),
        (lambda: CompressedSpec(IMAGE, "jpeg", quality=0), "from 1 to 100"),
        (lambda: CompressedSpec(TensorSpec((8, 8)), "jpeg"), "takes uint8"),
        (lambda: CompressedSpec(TensorSpec((4, 8, 8), "uint8"), "jpeg"), "1 or 3 channels"),
        (lambda: CompressedSpec(TextSpec()), "plain TensorSpec"),
        (lambda: DataBuffer(TextSpec(), 4, "meta"), "stored in host memory"),
        (lambda: DataBuffer(TextSpec(), 4).add_batch("word"), "a list with an item for each row"),
        (lambda: DataBuffer(TextSpec(), 4).add_batch([b"word"]), "expected a str"),
        (lambda: DataBuffer(RaggedSpec((2,)), 4).add_batch([np.ones(2)]), "expected shape"),
        (lambda: DataBuffer(RaggedSpec(), 4).add_batch(alfbuf.Ragged([1], [2])), "do not add up"),
        (lambda: compilable(story()), "leave them out with fields="),
    ],
)
def test_what_cannot_work_is_refused(call, cause):
    with pytest.raises(errors.AlfbufError, match=cause):
        call()


def test_a_missing_codec_is_named_with_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "zstandard", None)
    with pytest.raises(errors.MissingExtraError, match=r'pip install "\.\[zstd\]"'):
        DataBuffer(CompressedSpec(IMAGE, "zstd"), 4)


def test_a_state_dict_of_damaged_or_other_bytes_changes_nothing():
    buffer, other = (
        DataBuffer(CompressedSpec(IMAGE, c), 4, max_bytes=9999) for c in ("lz4", "zstd")
    )
    buffer.add_batch(images(2))
    with pytest.raises(errors.FormatError, match="another kind of bytes"):
        buffer.load_state_dict(other.state_dict())
    for key in ("state|bytes", "state|reference_0"):
        state = pickle.loads(pickle.dumps(buffer.state_dict()))
        state[key].view(-1)[3] += 1
        with pytest.raises(errors.FormatError, match="damaged at position 0"):
            buffer.load_state_dict(state)
    assert np.array_equal(buffer.get_all(), images(2))


@pytest.mark.parametrize("episodes", [None, "no_final"])
def test_a_copy_with_a_row_that_can_never_fit_changes_nothing(episodes):
    spec = STEP | {"task": TextSpec()}
    flags = {"terminated": False, "truncated": False}
    source = ReplayBuffer(spec, 2, 4, episodes=episodes)
    for env, task in enumerate(["short", "long" * 50]):
        source.add({"observation": 0, "reward": 0, "task": task, **flags}, env)
    target = ReplayBuffer(spec, 2, 4, episodes=episodes, max_bytes=398)
    with pytest.raises(errors.InvalidValueError, match="can never fit"):
        target.copy_from(source)
    assert len(target) == 0
    target = ReplayBuffer(spec, 2, 4, episodes=episodes, max_bytes=400)
    target.copy_from(source)
    assert target.gather_all()[0]["task"] == [["short"], ["long" * 50]]


def test_a_load_into_more_envs_raises_if_the_saved_room_would_cost_rows(tmp_path):
    buffer = ReplayBuffer(TextSpec(), 1, 8, max_bytes=40)
    buffer.extend([["ten bytes."] * 4])
    buffer.save(file := tmp_path / "saved")
    with pytest.raises(errors.InvalidValueError, match="max_bytes of at least 80"):
        alfbuf.load(file, num_environments=2)
    assert len(alfbuf.load(file, num_environments=2, max_bytes=80)) == 4
    assert len(alfbuf.load(file, num_environments=2, max_length=2)) == 2


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_cleared_first_frame_is_in_no_later_checkpoint(on_disk, tmp_path):
    secret = np.random.default_rng(0).integers(1, 256, 64, np.uint8)
    similar = np.concatenate([np.zeros(8, np.uint8), secret[8:]])
    spec = CompressedSpec(TensorSpec((64,), "uint8"), "lz4")
    buffer = DataBuffer(spec, 4, max_bytes=1000, path=tmp_path / "folder" if on_disk else None)
    buffer.add_batch(secret[None])
    buffer.clear()
    buffer.add_batch(similar[None])
    buffer.save(tmp_path / "file")
    assert buffer.get_all().tolist() == [similar.tolist()]
    for checkpoint in ((tmp_path / "file").read_bytes(), pickle.dumps(buffer.state_dict())):
        assert secret[:8].tobytes() not in checkpoint
