"""LeRobot's datasets: rows in parquet files, and frames in videos."""

import contextlib
import io
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.parquet
from PIL import Image

from alfbuf import nest
from alfbuf.data.importers.lerobot_meta import Meta
from alfbuf.data.importers.source import (
    Columns,
    Piece,
    Scalars,
    Source,
    Unreadable,
    ends_at,
    flags_at,
    nested,
    reading,
    require_readable,
    rows_in_a_piece,
    terminations,
    without,
)
from alfbuf.data.importers.videos import Camera
from alfbuf.errors import FieldError, FormatError, ShapeError
from alfbuf.replay.episodes import Episodes
from alfbuf.store.inputs import as_number
from alfbuf.system.memory import Array

_NUMBERS = ("bool", "int", "uint", "float")
_PICTURES = ("image", "video")
_TEXTS = ("string", "language")
_PLACES = ("episode_index", "timestamp", "task_index")
# Columns that say only where a row lies. The last is the index that pandas writes.
_BOOKKEEPING = (*_PLACES, "frame_index", "index", "__index_level_0__")


def read(
    root: Path,
    stack: contextlib.ExitStack,
    *,
    exclude: Sequence[str] = (),
    terminated: str | None = None,
    tolerance_s: float = 1e-4,
) -> Source:
    tolerance, meta, left_out = as_number("tolerance_s", tolerance_s), Meta(root), dict[str, str]()
    files = meta.data_files()
    keys = _keys(meta, files)
    if terminated is not None and terminated not in keys:
        raise FieldError(f"terminated: there is no field {terminated!r}; there are {sorted(keys)}")
    ends = _episode_ends(meta, _whole_column(files, "episode_index"))
    marks = {} if terminated is None else {terminated: _whole_column(files, keys[terminated])}
    rows = int(ends[-1]) if ends.size else 0
    flags = flags_at(rows, ends - 1, terminations(marks, terminated, ends))
    keys = require_readable(without(keys, exclude, left_out))
    kinds = {key: meta.features[key]["dtype"] for key in keys.values() if key in meta.features}
    cameras = {key: Camera() for key, kind in kinds.items() if kind == "video"}
    for key, camera in cameras.items():
        stack.callback(camera.close)
        for index in meta.episodes:
            if not (video := meta.video(key, index)[0]).is_file():
                raise FormatError(
                    f"the video of episode {index} is missing: {str(video)!r}. "
                    f"exclude=[{key!r}] leaves that camera out"
                )

    def values(batch: Any, key: str) -> Any:
        if key in cameras:
            return _frames(meta, key, cameras[key], batch, tolerance)
        if key not in kinds:
            return _tasks(meta, batch)
        if kinds[key] == "image":
            return np.stack([_image(meta, image) for image in batch[key].to_pylist()])
        if kinds[key] == "language":
            cells = batch[key].to_pylist()
            return np.array([json.dumps(cell, ensure_ascii=False) for cell in cells], object)
        return _array(batch[key], key)

    def pieces(keys: Columns = keys) -> Iterator[Piece]:
        features = kinds.keys() & keys.values()
        stored, done = sorted({*features, *_PLACES} - {*cameras}), 0
        step = rows_in_a_piece(sum(_row_bytes(meta.features[key]) for key in features))
        for file in files:
            with reading(file), _open(file, stored) as table:
                for batch in table.iter_batches(step, columns=stored, use_threads=False):
                    piece = {name: values(batch, key) for name, key in keys.items()}
                    piece |= {name: each[done : done + len(batch)] for name, each in flags.items()}
                    if "reward" in piece:
                        piece["reward"] = Scalars(piece["reward"])[:]
                    done += len(batch)
                    yield Piece(nested(piece), str(file))

    texts = {name: key for name, key in keys.items() if kinds.get(key, "string") in _TEXTS}
    leaves = (nest.get_field(piece.rows, name) for piece in pieces(texts) for name in texts)
    text_bytes = sum(len("".join(leaf.flat).encode(errors="surrogatepass")) for leaf in leaves)
    kind = f"LeRobot {meta.version}"
    source = Source(kind, Episodes("no_final"), rows, pieces, left_out, text_bytes=text_bytes)
    return source.with_facts(fps=meta.fps, robot_type=meta.robot_type, names=_names(meta, keys))


def _names(meta: Meta, keys: Columns) -> dict[str, Any]:
    """By field, the names of its values, such as joints. A picture has names only for axes."""
    features = {name: meta.features[key] for name, key in keys.items() if key in meta.features}
    return {
        name: feature["names"]
        for name, feature in features.items()
        if feature.get("names") and feature["dtype"] not in _PICTURES
    }


def _keys(meta: Meta, files: Sequence[Path]) -> Columns:
    """For each of our fields, the feature that it is read from."""
    keys: Columns = {"task": "task"}
    for key, feature in meta.features.items():
        info = feature.get("info") or feature.get("video_info") or {}
        is_depth = info.get("is_depth_map") or info.get("video.is_depth_map")
        if feature["dtype"] == "video" and is_depth:
            keys[key] = Unreadable("is a depth video, which cannot be read")
        elif not feature["dtype"].startswith((*_NUMBERS, *_PICTURES, *_TEXTS)):
            keys[key] = Unreadable(f"has the dtype {feature['dtype']!r}, which cannot be read")
        elif key in ("terminated", "truncated"):
            keys[f"source_{key}"] = key
        else:
            is_reward = key == "next.reward" and "reward" not in meta.features
            keys["reward" if is_reward else key] = key
    for file in files[:1]:
        with reading(file), _open(file, []) as table:
            unlisted = set(table.schema_arrow.names) - {*meta.features, *keys, *_BOOKKEEPING}
        keys |= dict.fromkeys(sorted(unlisted), Unreadable("is not listed in meta/info.json"))
    return keys


def _row_bytes(feature: dict[str, Any]) -> int:
    return int(math.prod(feature["shape"])) * (1 if feature["dtype"] in _PICTURES else 8)


def _open(file: Path, names: Sequence[str]) -> Any:
    # With a buffer, pyarrow does not read a row group, which may be the whole file, at once.
    table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    if missing := sorted({*names} - {*table.schema_arrow.names}):
        table.close()
        raise FormatError(f"{file} has no column {missing[0]!r}")
    return table


def _whole_column(files: Sequence[Path], key: str) -> Array:
    parts = []
    for file in files:
        with reading(file), _open(file, [key]) as table:
            parts += [_array(batch[key], key) for batch in table.iter_batches(columns=[key])]
    return np.concatenate(parts) if parts else np.zeros(0, np.int64)


def _episode_ends(meta: Meta, indices: Array) -> Array:
    """From the rows themselves, since converters have written wrong row ranges."""
    indices = indices.reshape(-1)
    ends = ends_at(np.diff(indices, append=indices[-1:]) != 0)
    lengths: dict[int, int] = {}
    for index, length in zip(indices[ends - 1].tolist(), np.diff(ends, prepend=0), strict=True):
        if index in lengths:
            raise FormatError(f"{meta.root}: the rows of episode {index} are out of order")
        lengths[index] = int(length)
    for index in sorted(lengths.keys() | meta.episodes.keys()):
        listed = meta.episodes.get(index, {}).get("length", 0)
        if lengths.get(index, 0) != listed:
            raise FormatError(
                f"{meta.root} is truncated or damaged: its data files hold "
                f"{lengths.get(index, 0):,} rows of episode {index}, and it lists {listed:,}"
            )
    return ends


def _array(column: Any, key: str) -> Array:
    """A pyarrow array, of lists or not, as ``[rows, ...]``."""
    shape = [len(column)]
    while True:
        column = getattr(column, "storage", column)
        if column.null_count:
            raise FormatError(f"the column {key!r} has empty cells: exclude= can leave it out")
        if not hasattr(column, "flatten"):
            values: Array = column.to_numpy(zero_copy_only=False)
            return values.reshape(shape)
        lengths = pyarrow.compute.list_value_length(column).unique().to_pylist()
        if len(lengths) > 1:
            raise ShapeError(f"the column {key!r} has rows of unequal length: {lengths[:5]}")
        shape, column = [*shape, *lengths], column.flatten()


def _tasks(meta: Meta, batch: Any) -> Array:
    indices = _array(batch["task_index"], "task_index").reshape(-1).tolist()
    if unknown := set(indices) - meta.tasks.keys():
        raise FormatError(f"{meta.root} has no text for the task {min(unknown)}")
    return np.array([meta.tasks[index] for index in indices], object)


def _image(meta: Meta, image: dict[str, Any]) -> Array:
    stream = io.BytesIO(image["bytes"] or meta.inside(image["path"]).read_bytes())
    # Pillow hands some other formats to programs that run what is in them.
    with Image.open(stream, formats=["PNG", "JPEG", "TIFF", "WEBP", "BMP"]) as picture:
        return np.atleast_3d(np.asarray(picture.convert() if picture.mode == "P" else picture))


def _frames(meta: Meta, key: str, camera: Camera, batch: Any, tolerance: float) -> Array:
    indices, times = (_array(batch[name], name).reshape(-1) for name in _PLACES[:2])
    videos = {index: meta.video(key, index) for index in set(indices.tolist())}
    frames = []
    for index, time in zip(indices.tolist(), times, strict=True):
        # Late in a long episode, float32 itself is coarser than the tolerance.
        (path, start), rounding = videos[index], float(np.spacing(np.float32(time)))
        frames.append(camera.frame(path, start + float(time), tolerance + rounding))
    return np.stack(frames)
