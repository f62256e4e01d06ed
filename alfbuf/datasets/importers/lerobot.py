"""LeRobot's datasets: rows in parquet files, and frames in videos."""

import contextlib
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.parquet

from alfbuf.byte_specs import LONGEST_VIDEO_SIDE
from alfbuf.datasets.importers.lerobot_cameras import Choices, Rows, open_camera
from alfbuf.datasets.importers.lerobot_meta import IS_TERMINATION, Meta, info_of, is_depth
from alfbuf.datasets.importers.source import (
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
from alfbuf.errors import FieldError, FormatError, InvalidValueError, OutOfRangeError, ShapeError
from alfbuf.replay.episodes import Episodes
from alfbuf.store.inputs import as_integers, as_number
from alfbuf.system.memory import Array
from alfbuf.video.depth import DepthScale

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
    resize: Sequence[int] | None = None,
    episodes: Sequence[int] | None = None,
    keeps_bytes: bool = False,
) -> Source:
    size = None if resize is None else _as_size(resize)
    choices = Choices(keeps_bytes and not size, size, as_number("tolerance_s", tolerance_s))
    meta = Meta(root)
    chosen = _chosen_episodes(meta, episodes)
    files = meta.data_files()
    keys = _keys(meta, files)
    flags = _flags(meta, files, chosen, _termination_key(meta, keys, terminated))
    left_out: dict[str, str] = {}
    keys = require_readable(without(keys, exclude, left_out))
    kinds = {key: meta.features[key]["dtype"] for key in keys.values() if key in meta.features}
    cameras = {
        key: open_camera(meta, key, chosen, choices, stack)
        for key, kind in kinds.items()
        if kind in _PICTURES
    }

    def values(rows: Rows, key: str) -> Any:
        if key in cameras:
            return cameras[key].read(rows)
        if key not in kinds:
            return _tasks(meta, rows.columns)
        if kinds[key] == "language":
            cells = rows.columns[key].to_pylist()
            return np.array([json.dumps(cell, ensure_ascii=False) for cell in cells], object)
        return _array(rows.columns[key], key)

    def pieces() -> Iterator[Piece]:
        stored = sorted({key for key, kind in kinds.items() if kind != "video"} | {*_PLACES})
        step = rows_in_a_piece(sum(_row_bytes(meta.features[key]) for key in kinds))
        done = 0
        for file in files:
            with reading(file):
                for rows in _rows_in(file, stored, step, chosen):
                    piece = {name: values(rows, key) for name, key in keys.items()}
                    stop = done + len(rows.times)
                    piece |= {name: each[done:stop] for name, each in flags.items()}
                    if "reward" in piece:
                        piece["reward"] = Scalars(piece["reward"])[:]
                    done = stop
                    yield Piece(nested(piece), str(file))

    source = Source(
        f"LeRobot {meta.version}",
        Episodes("no_final"),
        len(flags["terminated"]),
        pieces,
        left_out,
        codecs={key: camera.codec for key, camera in cameras.items()},
    )
    return source.with_facts(
        fps=meta.fps,
        robot_type=meta.robot_type,
        names=_names(meta, keys),
        depth=_depth_facts(meta, cameras),
    )


def _as_size(resize: Any) -> tuple[int, int]:
    sides = as_integers("resize", resize)
    if sides.shape != (2,) or sides.min() < 1 or sides.max() > LONGEST_VIDEO_SIDE:
        raise InvalidValueError(
            f"resize must be (height, width), from 1 to {LONGEST_VIDEO_SIDE:,}, got {resize!r:.80}"
        )
    return int(sides[0]), int(sides[1])


def _chosen_episodes(meta: Meta, episodes: Any) -> list[int]:
    if episodes is None:
        return [*meta.episodes]
    chosen: list[int] = np.unique(as_integers("episodes", episodes)).tolist()
    if unknown := [index for index in chosen if index not in meta.episodes]:
        raise OutOfRangeError(
            f"episodes: none of the {len(meta.episodes):,} in {meta.root} is number {unknown[0]}"
        )
    return chosen


def _termination_key(meta: Meta, keys: Columns, terminated: str | None) -> str | None:
    """The feature that is set on the last row of the episodes that terminated, if there is any."""
    if terminated is None:
        marked = (key for key, each in meta.features.items() if info_of(each).get(IS_TERMINATION))
        return next(marked, None)
    if terminated not in keys:
        raise FieldError(f"terminated: there is no field {terminated!r}; there are {sorted(keys)}")
    return str(keys[terminated])


def _flags(meta: Meta, files: Sequence[Path], chosen: list[int], key: str | None) -> Columns:
    """Both flags of the chosen episodes' rows."""
    indices = _whole_column(files, "episode_index").reshape(-1)
    ends = _episode_ends(meta, indices)
    marks = {} if key is None else {key: _whole_column(files, key)}
    flags = flags_at(len(indices), ends - 1, terminations(marks, key, ends))
    is_chosen = np.isin(indices, chosen)
    return {name: each[is_chosen] for name, each in flags.items()}


def _rows_in(file: Path, names: Sequence[str], step: int, chosen: list[int]) -> Iterator[Rows]:
    """Some columns of the chosen episodes' rows, at most `step` rows at a time."""
    wanted = np.array(chosen, np.int64)
    if not np.isin(_whole_column([file], "episode_index"), wanted).any():
        return
    with _open(file, names) as table:
        for batch in table.iter_batches(step, columns=names, use_threads=False):
            episodes = _array(batch["episode_index"], "episode_index").reshape(-1)
            is_chosen = np.isin(episodes, wanted)
            if is_chosen.any():
                columns = batch.filter(pyarrow.array(is_chosen))
                times = _array(columns["timestamp"], "timestamp").reshape(-1)
                yield Rows(episodes[is_chosen], times, columns)


def _depth_facts(meta: Meta, cameras: Iterable[str]) -> dict[str, Any]:
    """By field: the unit of a depth, and for a video the levels that it had."""
    facts: dict[str, Any] = {}
    for key in filter(lambda key: is_depth(meta.features[key]), cameras):
        info = info_of(meta.features[key])
        if meta.features[key]["dtype"] == "video":
            facts[key] = {"unit": "m", "levels": DepthScale.from_info(info).as_info()}
        else:
            facts[key] = {"unit": info.get("depth_unit")}
    return facts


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
        if not feature["dtype"].startswith((*_NUMBERS, *_PICTURES, *_TEXTS)):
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
        shape = [*shape, *lengths]
        column = column.flatten()


def _tasks(meta: Meta, batch: Any) -> Array:
    indices = _array(batch["task_index"], "task_index").reshape(-1).tolist()
    if unknown := set(indices) - meta.tasks.keys():
        raise FormatError(f"{meta.root} has no text for the task {min(unknown)}")
    return np.array([meta.tasks[index] for index in indices], object)
