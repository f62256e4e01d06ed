"""Random frames from a converted LeRobot dataset, beside seeking in its video."""

import functools
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
import pyarrow
import pyarrow.parquet
import torch

import alfbuf
from alfbuf.data import from_lerobot
from benchmarks.timing import OURS, Row, Run, row

CAMERA, FPS, EPISODE, BATCH, TARGET = "observation.image", 30, 100, 32, 10
SEEKING = "seeking"
SIZES = {(96, 96): 30, (480, 640): 6}  # and the number of episodes of each


def scene(height: int, width: int, count: int) -> Iterator[np.ndarray]:
    """A patch that moves over a textured background, with a camera's noise."""
    rng, side = np.random.default_rng(0), height // 4
    coarse = torch.from_numpy(rng.uniform(20, 235, (1, 3, 24, 32)))
    smooth = torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear")
    background = smooth[0].permute(1, 2, 0).numpy().astype(np.uint8, order="C")
    for index in range(count):
        image = background + rng.integers(5, size=background.shape, dtype=np.uint8)
        top = int((height - side) * (1 + np.sin(index / 17)) / 2)
        left = int((width - side) * (1 + np.cos(index / 29)) / 2)
        image[top : top + side, left : left + side] = background[:side, :side, ::-1]
        yield image


def write_dataset(root: Path, height: int, width: int, episodes: int) -> Path:
    """Version 3.0, with LeRobot's default settings for videos. Returns its one video."""
    (root / "meta/episodes/0").mkdir(parents=True)
    rows = np.arange(episodes * EPISODE)
    os.environ["SVT_LOG"] = "1"  # or the encoder prints its settings
    with av.open(root / "video.mp4", "w") as video:
        options = {"g": "2", "crf": "30", "preset": "12"}
        stream = video.add_stream("libsvtav1", FPS, options, width=width, height=height)
        for image in scene(height, width, len(rows)):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(image)))
        video.mux(stream.encode())
    first, camera = rows[::EPISODE], f"videos/{CAMERA}"
    tables = {
        "data": {
            "episode_index": rows // EPISODE,
            "timestamp": (rows % EPISODE / FPS).astype(np.float32),
            "task_index": 0 * rows,
        },
        "meta/tasks": {"task_index": [0], "task": ["follow the patch"]},
        "meta/episodes/0/0": {
            "episode_index": first // EPISODE,
            "length": [EPISODE] * episodes,
            f"{camera}/chunk_index": 0 * first,
            f"{camera}/file_index": 0 * first,
            f"{camera}/from_timestamp": first / FPS,
        },
    }
    for name, columns in tables.items():
        pyarrow.parquet.write_table(pyarrow.table(columns), root / f"{name}.parquet")
    info = {
        "codebase_version": "v3.0",
        "total_episodes": episodes,
        "data_path": "data.parquet",
        "video_path": "video.mp4",
        "features": {CAMERA: {"dtype": "video", "shape": [height, width, 3]}},
    }
    (root / "meta/info.json").write_text(json.dumps(info))
    return root / "video.mp4"


def seek(video: av.container.InputContainer, indices: list[int]) -> torch.Tensor:
    """The video stays open, so a frame costs one seek and at most two decodings."""
    stream, images = video.streams.video[0], []
    converter = av.video.reformatter.VideoReformatter()
    for index in indices:
        video.seek(round(index / FPS / stream.time_base), stream=stream)
        frame = next(each for each in video.decode(stream) if round(each.time * FPS) >= index)
        images.append(converter.reformat(frame, format="rgb24").to_ndarray())
    return torch.from_numpy(np.stack(images))


def megabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6


def compare(run: Run, name: str, height: int, width: int, episodes: int) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "source")
        with av.open(write_dataset(source, height, width, episodes)) as video:
            video.streams.video[0].thread_count = 1  # which takes the least CPU time

            def seeking() -> torch.Tensor:
                return seek(video, rng.integers(episodes * EPISODE, size=BATCH).tolist())

            for codec in (None, "jpeg"):
                target, label = Path(folder, str(codec)), f"{name}, {codec or 'as they are'}"
                from_lerobot(source, path=target, compress=codec, progress=False)
                sample = functools.partial(alfbuf.load(target).get_batch, BATCH)
                times = run.time({OURS: sample, SEEKING: seeking})
                least = None if codec else TARGET
                yield row("lerobot", label, "µs a batch", times, (SEEKING, OURS), at_least=least)
                sizes = {OURS: [megabytes(target)], SEEKING: [megabytes(source)]}
                yield row("lerobot", label, "MB on disk", sizes)


def rows(run: Run) -> Iterator[Row]:
    run.versions["av"] = av.__version__
    for (height, width), episodes in SIZES.items():
        episodes = 1 if run.quick else episodes
        name = f"{episodes * EPISODE:,} frames of {height} x {width}"
        if run.wants(name):
            yield from compare(run, name, height, width, episodes)
