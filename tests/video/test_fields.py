import io
import itertools
import os
import signal
import threading

import av
import numpy as np
import pytest
import torch

import alfbuf
from alfbuf import CompressedSpec, DataBuffer, Queue, RaggedSpec, ReplayBuffer, TensorSpec, errors
from alfbuf.engine.reading import read_as_written
from alfbuf.files.inspection import describe
from alfbuf.replay import Chunk, FrameStack, NStep
from alfbuf.store.objects import Encoded, object_array
from alfbuf.video import decoding
from alfbuf.video.encoding import Encoder
from alfbuf.video.frames import Frame
from tests.buffers.processes.children import Child, shared_integers, until
from tests.video.pictures import SHAPE, numbers_in, pictures, video

FLAG = TensorSpec((), "bool")
STEP = {
    "observation": video(),
    "reward": TensorSpec(()),
    "terminated": FLAG,
    "truncated": FLAG,
}


def steps(numbers, ends=()):
    numbers = np.asarray(numbers)
    return {
        "observation": pictures(numbers),
        "reward": numbers,
        "terminated": np.zeros(numbers.shape, bool),
        "truncated": np.isin(numbers, ends),
    }


def stored_frames(buffer, leaf=0):
    positions = np.arange(buffer.internals.store.oldest[0], buffer.internals.store.next[0])
    spec = buffer.internals.store.record.specs[leaf]
    rows = read_as_written(buffer.internals.engine, leaf, np.array(0), positions, spec)
    return [Frame.from_values(values) for values in rows]


def distances(buffer):
    return [frame.distance for frame in stored_frames(buffer)]


def test_the_packets_are_a_stream_that_ffmpeg_plays():
    buffer = DataBuffer(video(), None)
    for number in range(10):
        buffer.add_batch(pictures([number]))
    stream = b"".join(frame.packets[-1] for frame in stored_frames(buffer))
    with av.open(io.BytesIO(stream), format="h264") as container:
        played = [frame.to_ndarray(format="rgb24") for frame in container.decode()]
    assert numbers_in(played) == [*range(10)]
    assert np.array_equal(played, buffer.get_all())
    assert buffer.bytes_in_use == len(stream) + 10 * 3  # each packet once, and ten headers


def test_a_frame_reads_the_same_in_any_batch_and_any_number_of_threads():
    noise = np.random.default_rng(0).integers(256, size=(12, 256, 256, 3), dtype=np.uint8)
    buffer = DataBuffer(video(shape=(256, 256, 3), crf=40), None)
    buffer.add_batch(noise)
    alone = torch.stack([buffer.get_field(None, 0, at) for at in range(12)])
    order = np.random.default_rng(1).integers(12, size=40)
    before = torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            assert buffer.get_field(None, 0, order).equal(alone[order])
    finally:
        torch.set_num_threads(before)


def test_a_batch_decodes_each_block_once_and_no_further_than_it_needs():
    buffer = DataBuffer(video(), None)
    buffer.add_batch(pictures(range(8)))
    frames = stored_frames(buffer)
    blocks = decoding._group_into_blocks([frames[at] for at in (1, 6, 0, 1, 4)])
    assert [(len(block.packets), block.outputs) for block in blocks] == [
        (3, {2: [1], 0: [4]}),
        (2, {1: [0, 3], 0: [2]}),
    ]


@pytest.mark.parametrize("size", [(1, 1), (2, 2), (15, 33), (16, 33), (33, 2), (97, 131)])
def test_any_size_works(size):
    ramp = np.linspace(40, 200, size[0] * size[1]).reshape(*size, 1)
    images = np.stack([ramp + np.array([step, 10, -10]) for step in range(6)]).astype(np.uint8)
    buffer = DataBuffer(video(shape=(*size, 3), crf=10), 5)
    buffer.add_batch(images)
    assert np.abs(buffer.get_all().numpy().astype(int) - images[1:]).mean() < 2.5


def test_a_lower_crf_keeps_more_and_a_longer_block_takes_less():
    scene = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    images = np.stack([scene.repeat(8, 0).repeat(8, 1)] * 16)

    def size_and_error(**settings):
        buffer = DataBuffer(video(shape=(64, 64, 3), **settings), None)
        buffer.add_batch(images)
        return buffer.bytes_in_use, np.abs(buffer.get_all().numpy().astype(int) - images).mean()

    assert size_and_error(crf=10)[1] < size_and_error(crf=40)[1]
    assert size_and_error(block=16)[0] < size_and_error(block=1)[0] / 4


@pytest.mark.parametrize(
    ("shape", "dtype", "settings", "message"),
    [
        ((8, 8), "uint8", {}, r"\[height, width, 3\]"),
        ((3, 8, 8), "uint8", {}, r"\[height, width, 3\]"),
        ((8, 9000, 3), "uint8", {}, "sides up to 8,192"),
        ((8, 8, 3), "float32", {}, "takes uint8"),
        ((8, 8, 3), "uint8", {"block": 33}, "block must be from 1 to 32"),
        ((8, 8, 3), "uint8", {"quality": 3}, "takes the settings"),
    ],
)
def test_what_is_no_video_is_refused(shape, dtype, settings, message):
    with pytest.raises(errors.InvalidValueError, match=message):
        CompressedSpec(TensorSpec(shape, dtype), "h264", **settings)


def test_blocks_are_shorter_in_room_that_would_not_hold_several():
    noise = np.random.default_rng(0).integers(256, size=(80, *SHAPE), dtype=np.uint8)
    buffer = DataBuffer(video(block=32), 100, max_bytes=12_000)
    lengths = []
    for image in noise:
        buffer.add_batch(image[None])
        lengths.append(len(buffer))
    assert max(lengths) < 32 and min(lengths[32:]) >= max(lengths) / 2


def test_a_write_that_is_refused_leaves_no_trace():
    buffer = alfbuf.RingBuffer(video(), 1, 3, allow_multiprocess=True)
    for number in range(3):
        buffer.enqueue(pictures([number]))
    assert not buffer.enqueue(pictures([50]), blocking=True, timeout=0)
    with pytest.raises(errors.ShapeError):
        buffer.enqueue(pictures([51])[:, 1:])
    buffer.enqueue(pictures([3]))
    assert numbers_in(buffer.get_field(None, 0, [1, 2, 3])) == [1, 2, 3]
    assert distances(buffer) == [1, 2, 0]


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize(
    ("layout", "wanted"),
    [("no_final", [0, 1, 0, 1, 2, 3, 0, 0]), ("next_step", [0, 1, 2, 0, 1, 2, 3, 0])],
)
def test_an_episode_begins_with_a_key_frame(layout, wanted, at_once):
    buffer = ReplayBuffer(STEP, 1, None, episodes=layout)
    for numbers in [range(7)] if at_once else [[number] for number in range(7)]:
        buffer.extend(steps([numbers], ends=[1]))
    buffer.end_episodes()
    buffer.extend(steps([[7]]))
    assert distances(buffer) == wanted


def test_a_final_observation_is_the_last_frame_of_its_episode():
    spec = STEP | {"other": video()}
    buffer = ReplayBuffer(spec, 2, 50, episodes="same_step", transforms=[NStep(1, 0.9)])
    for number in range(1, 7):
        now = np.array([number, 100 + number])
        step = steps(now, ends=[2, 104]) | {"other": pictures(now + 1000)}
        buffer.add_batch(step, final_observation=pictures(now + 500))
    assert distances(buffer) == [0, 1, 2, 0, 1, 2, 3]
    batch, _ = buffer.get_batch(200)
    keys = ("observation", "next_observation", "other")
    found = zip(*(numbers_in(batch[key]) for key in keys), strict=True)
    following = {2: 502, 104: 604}
    numbers = [*range(1, 6), *range(101, 106)]
    assert {*found} == {(n, following.get(n, n + 1), n + 1000) for n in numbers}


def test_stacks_chunks_and_windows_on_a_ring_that_wraps_inside_a_block():
    def filled(*transforms):
        buffer = ReplayBuffer(STEP, 1, 10, episodes="no_final", transforms=transforms)
        for number in range(1, 14):
            buffer.extend(steps([[number]], ends=[8]))
        assert distances(buffer)[0] == 3
        return buffer

    batch, _ = filled(FrameStack("observation", 3)).read(0, [5, 8, 9])
    assert numbers_in(batch["observation"]) == [[4, 5, 6], [9, 9, 9], [9, 9, 10]]
    batch, _ = filled(Chunk("observation", [0, 1, 2])).read(0, [3, 6])
    assert numbers_in(batch["observation"]) == [[4, 5, 6], [7, 8, 8]]
    batch, _ = filled().read(0, [3, 6], 4, boundary="pad")
    assert numbers_in(batch["observation"]) == [[4, 5, 6, 7], [7, 8, -1, -1]]


def test_no_checkpoint_holds_a_dropped_episodes_packets(tmp_path):
    buffer = ReplayBuffer(STEP, 1, None, episodes="no_final", path=tmp_path / "folder")
    buffer.extend(steps([range(1000, 1015)], ends=[1004, 1009, 1014]))
    packets = [frame.packets[-1] for frame in stored_frames(buffer)]
    buffer.drop_episodes(buffer.list_episodes().select(1))
    buffer.save(tmp_path / "file")
    buffer.compact()
    folder = b"".join(file.read_bytes() for file in sorted(tmp_path.glob("folder/*.bin")))
    for stored in ((tmp_path / "file").read_bytes(), folder):
        assert [at for at in range(15) if packets[at] not in stored] == [5, 6, 7, 8, 9]
    kept = [*range(5), *range(10, 15)]
    assert numbers_in(buffer.get_field("observation", 0, kept)) == [1000 + at for at in kept]
    assert buffer.bytes_in_use == sum(len(packets[at]) + 3 for at in kept)
    assert "as h264" in describe(tmp_path / "folder")


def test_a_copy_keeps_the_packets_and_another_spec_encodes_again(tmp_path):
    buffer = ReplayBuffer(STEP, 1, 10, episodes="no_final")
    buffer.extend(steps([range(1, 14)], ends=[8, 13]))
    other = ReplayBuffer(STEP, 1, None, episodes="no_final", max_bytes=20_000)
    other.copy_from(buffer)
    assert stored_frames(other) == stored_frames(buffer)
    buffer.save(tmp_path / "file")
    for spec in (video(block=2), TensorSpec(SHAPE, "uint8")):
        loaded = alfbuf.load(tmp_path / "file", data_spec=STEP | {"observation": spec})
        frames = loaded.get_field(
            "observation", 0, loaded.get_earliest_position() + torch.arange(10)
        )
        assert numbers_in(frames) == [*range(4, 14)]


def test_a_camera_can_be_added_later():
    buffer = ReplayBuffer(STEP, 1, None, episodes="no_final")
    buffer.extend(steps([range(6)]))
    buffer.add_field("wrist", video(), 0)
    buffer.set_field("wrist", 0, [1, 2], pictures([71, 72]))
    buffer.extend(steps([[6]]) | {"wrist": pictures([[76]])})
    assert numbers_in(buffer.get_field("wrist", 0, [0, 1, 2, 6])) == [-1, 71, 72, 76]
    assert numbers_in(buffer.get_field("observation", 0, range(7))) == [*range(7)]


@pytest.mark.parametrize("max_bytes", [None, 3000])
def test_a_queue_carries_the_frames_of_several_producers(max_bytes):
    items = Queue(video(), 6, max_bytes=max_bytes)

    def produce(first):
        for number in range(first, first + 40):
            items.put(pictures(number))

    thread = threading.Thread(target=produce, args=[200], daemon=True)
    with Child(produce, 0), Child(produce, 100):
        thread.start()
        got = [numbers_in(items.get(timeout=20)) for _ in range(120)]
    for first in (0, 100, 200):
        assert [n for n in got if first <= n < first + 100] == [*range(first, first + 40)]


@pytest.mark.parametrize("max_bytes", [None, 2500])
def test_no_decoder_sees_torn_bytes_beside_a_fast_writer(max_bytes):
    """The decoder raises for damage, and a frame of another row shows another number."""
    spec = {"frame": video(), "number": TensorSpec((), "int64")}
    buffer = DataBuffer(spec, 6, allow_multiprocess=True, max_bytes=max_bytes)

    def write():
        for number in range(10**9):
            buffer.add_batch({"frame": pictures([number % 2**16]), "number": [number % 2**16]})

    with Child(write):
        until(lambda: len(buffer))
        while buffer.get_current_position() < 1500:
            batch = buffer.get_batch(8)
            assert numbers_in(batch["frame"]) == batch["number"].tolist()


def test_a_killed_recorder_loses_no_step_whose_add_returned(tmp_path):
    returned = shared_integers(1)

    def record():
        buffer = ReplayBuffer(STEP, 1, None, episodes="no_final", path=tmp_path)
        for number in range(len(buffer), 2**16):
            buffer.add_batch(steps([number]))
            returned[0] = number + 1

    for more in (1, 6, 17, 150, 3):
        goal = returned[0] + more
        with Child(record) as recorder:
            until(lambda goal=goal: returned[0] >= goal)
            os.kill(recorder.pid, signal.SIGKILL)
            until(recorder.is_done)
        buffer = alfbuf.load(tmp_path)
        assert len(buffer) - returned[0] in (0, 1)
        frames = buffer.get_field("observation", 0, range(len(buffer)))
        assert numbers_in(frames) == [*range(len(buffer))]
        del buffer


@pytest.mark.parametrize("max_bytes", [None, 2500])
def test_kills_of_two_writers_leave_every_row_of_a_ring_whole(max_bytes):
    """A ragged field makes each write long enough to leave the lock."""
    spec = {"frame": video(), "number": TensorSpec((), "int64"), "filler": RaggedSpec((), "uint8")}
    filler = np.zeros(20_000, np.uint8)
    room = max_bytes and max_bytes + 4 * len(filler)
    buffer = DataBuffer(spec, 6, allow_multiprocess=True, max_bytes=room)

    def write(first):
        for start in itertools.cycle(range(first, first + 999, 3)):
            numbers = [*range(start, start + 1 + start % 2)]
            buffer.add_batch(
                {"frame": pictures(numbers), "number": numbers, "filler": [filler] * len(numbers)}
            )

    for more in range(1, 12):
        goal = buffer.get_current_position() + more
        with Child(write, 0), Child(write, 1000):
            until(lambda goal=goal: buffer.get_current_position() >= goal)
        rows = buffer.get_all()
        assert numbers_in(rows["frame"]) == rows["number"].tolist()
        buffer.internals.store.bytes.check()


def test_one_changed_bit_is_an_error_and_spoils_no_other_block():
    buffer = DataBuffer(video(), None)
    buffer.add_batch(pictures(range(8)))
    ring = buffer.internals.store.bytes
    last_byte = 3 + len(stored_frames(buffer)[0].packets[0]) - 1
    ring.write(0, last_byte, ring.read(0, last_byte, last_byte + 1) ^ 1)
    with pytest.raises(errors.FormatError, match="fails its checksum"):
        buffer.get_field(None, 0, [2, 5])
    assert numbers_in(buffer.get_field(None, 0, [5, 4])) == [5, 4]


@pytest.mark.parametrize("fault", ["header", "no key frame", "another size"])
def test_packets_that_make_no_frame_are_an_error_and_spoil_no_later_read(fault):
    buffer = DataBuffer(video(), None)
    buffer.add_batch(pictures(range(2)))
    packets = stored_frames(buffer)[1].packets
    large = Encoder(video(shape=(32, 64, 3))).encode(np.zeros((32, 64, 3), np.uint8))
    values = {
        "header": (b"\0\x09\0", *packets),
        "no key frame": Frame("h264", 0, packets[1:], 0).as_values(),
        "another size": large.as_values(),
    }
    buffer.add_batch(Encoded(video(), object_array([values[fault]], (1,))))
    assert numbers_in(buffer.get_field(None, 0, [0])) == [0]
    with pytest.raises(errors.FormatError, match="damaged"):
        buffer.get_field(None, 0, [2])
    assert numbers_in(buffer.get_field(None, 0, [1, 0])) == [1, 0]


@pytest.mark.parametrize(
    ("dtype", "channels"), [("uint8", 1), ("uint8", 3), ("uint8", 4), ("uint16", 1), ("float32", 1)]
)
def test_png_loses_nothing(dtype, channels):
    raw = np.random.default_rng(0).bytes(3 * 5 * 7 * channels * np.dtype(dtype).itemsize)
    images = np.frombuffer(raw, dtype).reshape(3, 5, 7, channels)
    buffer = DataBuffer(CompressedSpec(TensorSpec((5, 7, channels), dtype), "png"), None)
    buffer.add_batch(images)
    assert buffer.get_all().numpy().tobytes() == raw
