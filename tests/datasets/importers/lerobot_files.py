"""Writes small datasets as LeRobot lays them out. LeRobot itself pins another torch."""

import io
import json
import os
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet
from PIL import Image

FPS = 10
LENGTHS = [4, 25, 3]
CAMERA = "observation.images.top"
TASKS = ["push the T", 'öffne die "Tür"\n']
EPISODE_OF = np.repeat(range(3), LENGTHS)
STARTS = np.cumsum([0, *LENGTHS]).tolist()
STILLS = np.random.default_rng(0).integers(256, size=(32, 4, 6, 3), dtype=np.uint8)


def colour(row):
    return [8 * row, 250 - 7 * row, 128]


def write_video(file, rows):
    images = [np.full((16, 32, 3), colour(row), np.uint8) for row in rows]
    write_frames(file, images, "libx264", {"g": "5", "crf": "10"})


def write_frames(*arguments):
    """In a thread of its own: under root, SVT-AV1 leaves its caller a real-time priority."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(_write_frames, *arguments).result()


def _write_frames(file, images, encoder, options, given="rgb24", stored="yuv420p"):
    os.environ["SVT_LOG"] = "1"  # or that encoder prints its settings
    file.parent.mkdir(parents=True, exist_ok=True)
    height, width = images[0].shape[:2]
    with av.open(str(file), "w", options={"movflags": "faststart"}) as video:
        stream = video.add_stream(encoder, FPS, options, width=width, height=height, pix_fmt=stored)
        for image in images:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(image, given)))
        video.mux(stream.encode())


def played(file, pixels="rgb24"):
    with av.open(str(file)) as video:
        return np.stack([frame.to_ndarray(format=pixels) for frame in video.decode()])


def depth_levels(row):
    """Each of the 4,096 once."""
    return np.roll(np.arange(4096, dtype=np.uint16), row).reshape(64, 64)


def write_with_depth(root):
    """Its camera gives depths."""
    scale = {"video.depth_min": 0.0, "video.depth_max": 3.0, "video.shift": 1.0}
    features = {key: {"dtype": dtype, "shape": shape} for key, (dtype, shape) in FEATURES.items()}
    features[CAMERA] |= {"shape": [64, 64, 1], "info": {"is_depth_map": True, **scale}}
    write(root, "v2.1", features=features)
    lossless = {"preset": "ultrafast", "x265-params": "lossless=1:log-level=none"}
    for index, file in enumerate(sorted(root.rglob("*.mp4"), key=lambda file: file.name)):
        images = [*map(depth_levels, range(*STARTS[index : index + 2]))]
        write_frames(file, images, "libx265", lossless, "gray12le", "gray12le")
    return root


def write_table(file, table):
    file.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, file)


def png(image):
    stream = io.BytesIO()
    Image.fromarray(image).save(stream, "PNG")
    return {"bytes": stream.getvalue(), "path": "frame.png"}


def rows_table():
    rows = np.arange(32)
    frame_index = rows - np.array(STARTS)[EPISODE_OF]
    columns = {
        "observation.state": pa.array([[row, -row] for row in rows], pa.list_(pa.float32(), 2)),
        "observation.still": [png(image) for image in STILLS],
        "action": pa.array([[[row], [1]] for row in rows], pa.list_(pa.list_(pa.float32()))),
        "next.reward": rows.astype(np.float32) / 2,
        "next.done": np.isin(rows, [2, 3, 27]),
        "timestamp": (frame_index / FPS).astype(np.float32),
        "episode_index": EPISODE_OF,
        "task_index": EPISODE_OF % 2,
    }
    return pa.table(columns)


FEATURES = {
    CAMERA: ("video", [16, 32, 3]),
    "observation.state": ("float32", [2]),
    "observation.still": ("image", [4, 6, 3]),
    "action": ("float32", [2, 1]),
    "next.reward": ("float32", [1]),
    "next.done": ("bool", [1]),
    "timestamp": ("float32", [1]),
    "episode_index": ("int64", [1]),
    "task_index": ("int64", [1]),
}


def write(root, version, table=None, **changes):
    """`changes` replace entries of info.json."""
    (root / "meta").mkdir(parents=True)
    episodes = [{"episode_index": i, "length": length} for i, length in enumerate(LENGTHS)]
    lay_out = _version_3 if version == "v3.0" else _version_2
    info = lay_out(root, rows_table() if table is None else table, episodes)
    info |= {"codebase_version": version, "fps": FPS, "total_episodes": 3, "chunks_size": 2}
    info["features"] = {key: {"dtype": d, "shape": shape} for key, (d, shape) in FEATURES.items()}
    (root / "meta/info.json").write_text(json.dumps(info | changes, indent=1))
    return root


def _version_2(root, table, episodes):
    name = "episode_{episode_index:06d}"
    data = f"data/chunk-{{episode_chunk:03d}}/{name}.parquet"
    videos = f"videos/chunk-{{episode_chunk:03d}}/{{video_key}}/{name}.mp4"
    for index, length in enumerate(LENGTHS):
        place = {"episode_chunk": index // 2, "episode_index": index, "video_key": CAMERA}
        write_table(root / data.format(**place), table.slice(STARTS[index], length))
        write_video(root / videos.format(**place), range(*STARTS[index : index + 2]))
    tasks = [{"task_index": index, "task": task} for index, task in enumerate(TASKS)]
    for name, lines in {"episodes": episodes, "tasks": tasks}.items():
        (root / f"meta/{name}.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in lines))
    return {"data_path": data, "video_path": videos}


def _version_3(root, table, episodes):
    """The first video has episode 1 before episode 0, so a reader has to seek both ways."""
    name = "chunk-{chunk_index:03d}/file-{file_index:03d}"
    for index, part in enumerate([table.slice(0, 4), table.slice(4)]):
        write_table(root / f"data/chunk-000/file-00{index}.parquet", part)
    for index, rows in enumerate([[*range(4, 29), *range(4)], range(29, 32)]):
        write_video(root / f"videos/{CAMERA}/chunk-000/file-00{index}.mp4", rows)
    for episode, file, start in zip(episodes, [0, 0, 1], [2.5, 0.0, 0.0], strict=True):
        place = {"chunk_index": 0, "file_index": file, "from_timestamp": start}
        episode |= {f"videos/{CAMERA}/{key}": value for key, value in place.items()}
    write_table(root / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(episodes))
    tasks = pa.table({"task_index": [1, 0], "__index_level_0__": TASKS[::-1]})
    write_table(root / "meta/tasks.parquet", tasks)
    return {"data_path": f"data/{name}.parquet", "video_path": f"videos/{{video_key}}/{name}.mp4"}
