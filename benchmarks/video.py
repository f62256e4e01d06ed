"""Video fields beside `LeRobotDataset` itself, on one core: `make lerobot-bench`.

LeRobot records a clip as several episodes, with its default encoder. Everything else is made from
that dataset, or from the same frames.
"""

import argparse
import importlib.metadata
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
import torch
from lerobot.datasets import LeRobotDataset
from torchvision.transforms import v2

import alfbuf
import alfbuf.data.lerobot_plugin
from alfbuf import CompressedSpec, ReplayBuffer, TensorSpec
from alfbuf.data import add_lerobot_meta, from_lerobot
from benchmarks.__main__ import RESULTS, record
from benchmarks.timing import OURS, Call, Row, Run, row, timer

CAMERA = "observation.images.head"
PEER = "LeRobot"
FPS = 30
EPISODES = 6
BATCH = 32
SMALL = (224, 224)
MOST_DECIBELS_LOST = 0.5
FLAG = TensorSpec((), "bool")


def synthetic_clip() -> np.ndarray:
    """A patch that moves over a textured background, with a camera's noise."""
    rng = np.random.default_rng(0)
    coarse = torch.from_numpy(rng.uniform(20, 235, (1, 3, 24, 32)))
    smooth = torch.nn.functional.interpolate(coarse, (480, 640), mode="bilinear")
    background = smooth[0].permute(1, 2, 0).numpy().astype(np.uint8, order="C")
    frames = background + rng.integers(5, size=(300, *background.shape), dtype=np.uint8)
    for index, frame in enumerate(frames):
        top = int(180 * (1 + np.sin(index / 17)))
        left = int(260 * (1 + np.cos(index / 29)))
        frame[top : top + 120, left : left + 120] = background[:120, :120, ::-1]
    return frames


def read_clip(file: Path) -> np.ndarray:
    with av.open(file) as video:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])


def record_with_lerobot(root: Path, clip: np.ndarray) -> None:
    features = {
        CAMERA: {
            "dtype": "video",
            "shape": clip.shape[1:],
            "names": ["height", "width", "channels"],
        },
        "action": {"dtype": "float32", "shape": (7,), "names": None},
    }
    dataset = LeRobotDataset.create("bench/robot", FPS, features, root)
    for _ in range(EPISODES):
        for frame in clip:
            dataset.add_frame({CAMERA: frame, "action": np.zeros(7, np.float32), "task": "look"})
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()


def record_with_us(
    clip: np.ndarray, episodes: int, path: Path | None = None, **settings: int
) -> ReplayBuffer:
    camera = CompressedSpec(TensorSpec(clip.shape[1:], "uint8"), "h264", **settings)
    spec = {CAMERA: camera, "action": TensorSpec((7,)), "task": alfbuf.TextSpec()}
    spec |= {"terminated": FLAG, "truncated": FLAG}
    buffer = ReplayBuffer(spec, 1, None, episodes="no_final", path=path)
    for _ in range(episodes):
        for index, frame in enumerate(clip, 1):
            ends = {"terminated": False, "truncated": index == len(clip)}
            buffer.add({CAMERA: frame, "action": np.zeros(7, np.float32), "task": "look"} | ends)
    buffer.compact()  # which gives back the room that it has kept for more
    return buffer


def decibels(buffer: ReplayBuffer, clip: np.ndarray) -> float:
    """The PSNR of a buffer's first episode, over all values of RGB."""
    errors = [
        (buffer.get_field(CAMERA, 0, index).float() - torch.from_numpy(frame)).square().mean()
        for index, frame in enumerate(clip)
    ]
    return float(10 * torch.log10(255**2 / torch.stack(errors).mean()))


def quality_row(name: str, buffer: ReplayBuffer, clip: np.ndarray, theirs: float) -> Row:
    return row("quality", name, "PSNR in dB", {OURS: [decibels(buffer, clip)], PEER: [theirs]})


def crf_that_keeps(clip: np.ndarray, wanted: float, block: int) -> int:
    """The highest whose PSNR is no lower."""
    low = 1
    high = 40
    while low < high:
        crf = (low + high + 1) // 2
        if decibels(record_with_us(clip, 1, crf=crf, block=block), clip) >= wanted:
            low = crf
        else:
            high = crf - 1
    return low


def megabytes(folder: Path) -> float:
    """As `du` counts them: room that was given back is a hole in its file."""
    return sum(512 * file.stat().st_blocks for file in folder.rglob("*") if file.is_file()) / 1e6


def batches_of(root: Path, **options: object) -> Call:
    """A shuffled batch, as a DataLoader makes it."""
    dataset = LeRobotDataset("bench/robot", root=root, return_uint8=True, **options)
    rng = np.random.default_rng(0)

    def batch() -> object:
        indices = rng.choice(len(dataset), BATCH, replace=False).tolist()
        return torch.utils.data.default_collate(dataset.__getitems__(indices))

    return batch


def speed_row(
    run: Run, name: str, ours: Call, theirs: Path, target: float | None, **options: object
) -> Row:
    calls = {OURS: ours}
    for decoder in ("torchcodec", "pyav"):
        calls[f"{PEER}, {decoder}"] = batches_of(theirs, video_backend=decoder, **options)
    times = run.time(calls)
    rates = {column: [BATCH * 1e6 / each for each in values] for column, values in times.items()}
    fastest = max(rates.keys() - {OURS}, key=lambda column: np.median(rates[column]))
    return row("speed", name, "samples a second", rates, (OURS, fastest), at_least=target)


def rows_for(
    run: Run,
    name: str,
    ours: Path,
    theirs: Path,
    size: float | None,
    speed: float | None,
    **options: object,
) -> Iterator[Row]:
    sizes = {OURS: [megabytes(ours)], PEER: [megabytes(theirs)]}
    yield row("size", name, "MB on disk", sizes, (OURS, PEER), at_most=size)
    buffer = alfbuf.load(ours, read_only=True)
    yield speed_row(run, name, lambda: buffer.get_batch(BATCH), theirs, speed, **options)


def recording_row(run: Run, clip: np.ndarray, path: Path) -> Row:
    camera = CompressedSpec(TensorSpec(clip.shape[1:], "uint8"), "h264")
    spec = {"left": camera, "right": camera, "terminated": FLAG, "truncated": FLAG}
    buffer = ReplayBuffer(spec, 1, None, episodes="no_final", path=path)

    def one_second() -> None:
        for _ in range(FPS):
            frames = {
                "left": clip[len(buffer) % len(clip)],
                "right": clip[-len(buffer) % len(clip)],
            }
            buffer.add(frames | {"terminated": False, "truncated": False})

    times = run.interleave({OURS: timer(one_second, run.seconds)})
    cores = {OURS: [each / 1e6 for each in times[OURS]]}
    return row("recording", "two cameras at 30 frames a second", "cores", cores, at_most=1)


def rows(run: Run, clip: np.ndarray, folder: Path) -> Iterator[Row]:
    theirs = folder / "lerobot"
    record_with_lerobot(theirs, clip)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])

    their_decibels = decibels(from_lerobot(theirs, path=folder / "copy", progress=False), clip)
    yield from rows_for(run, '"copy"', folder / "copy", theirs, size=1.05, speed=1.2)
    add_lerobot_meta(folder / "copy", progress=False)
    name = "`LeRobotDataset` through our reader"
    yield speed_row(run, name, batches_of(folder / "copy"), theirs, None)

    yield quality_row("the default settings", record_with_us(clip, 1), clip, their_decibels)
    for block, targets in [(4, (0.85, 2)), (8, (None, None))]:
        crf = crf_that_keeps(clip, their_decibels - MOST_DECIBELS_LOST, block)
        name = f'"h264", crf {crf}, blocks of {block}'
        ours = folder / f"blocks of {block}"
        buffer = record_with_us(clip, EPISODES, ours, crf=crf, block=block)
        yield quality_row(name, buffer, clip, their_decibels)
        yield from rows_for(run, name, ours, theirs, *targets)

    from_lerobot(theirs, "h264", SMALL, path=folder / "small", progress=False)
    name = '"h264" at 224 x 224'
    resize = v2.Resize(SMALL)
    yield from rows_for(run, name, folder / "small", theirs, 0.25, 5, image_transforms=resize)
    yield recording_row(run, clip, folder / "recording")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.video", description=__doc__)
    parser.add_argument("--clip", type=Path, help="a video to use in place of a synthetic scene")
    arguments = parser.parse_args()
    clip = read_clip(arguments.clip) if arguments.clip else synthetic_clip()
    os.environ["SVT_LOG"] = "1"  # or LeRobot's encoder prints its settings
    torch.set_num_threads(1)
    run = Run()
    run.versions |= {
        name: importlib.metadata.version(name) for name in ("lerobot", "torchcodec", "av")
    }
    source = arguments.clip.name if arguments.clip else "a synthetic scene"
    frames, height, width, _ = clip.shape
    run.notes.append(
        f"{EPISODES} episodes of {frames} frames of {height} x {width}, from {source}."
    )
    with tempfile.TemporaryDirectory() as folder:
        record("video", rows(run, clip, Path(folder)), run, RESULTS)


if __name__ == "__main__":
    main()
