"""LeRobot's datasets: rows in parquet files, and frames in videos."""

import contextlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from alfbuf.byte_specs import LONGEST_VIDEO_SIDE
from alfbuf.datasets.importers.columns import (
    ScalarColumn,
    Unreadable,
    field_name_for,
    require_readable,
)
from alfbuf.datasets.importers.episode_ends import (
    ends_from_last_rows,
    make_flags,
    read_terminations,
    require_terminated_field,
)
from alfbuf.datasets.importers.error_context import reporting_damage
from alfbuf.datasets.importers.lerobot_cameras import Camera, CameraOptions, open_camera
from alfbuf.datasets.importers.lerobot_meta import PANDAS_INDEX, Meta
from alfbuf.datasets.importers.lerobot_tables import (
    TableRows,
    column_as_array,
    column_names,
    read_rows,
    read_whole_column,
)
from alfbuf.datasets.importers.source import Piece, Source, rows_per_piece
from alfbuf.datasets.lerobot_format import (
    CAMERA_DTYPES,
    INDEX_COLUMNS,
    IS_TERMINATION,
    TASK,
    info_of,
    is_depth,
)
from alfbuf.datasets.paths import drop_excluded, nest_by_dots
from alfbuf.errors import FormatError, InvalidValueError, OutOfRangeError
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.listing import EpisodeList
from alfbuf.store.inputs import as_integers, as_number
from alfbuf.store.objects import Encoded
from alfbuf.system.memory import Array
from alfbuf.video.depth import DepthScale

_READABLE_DTYPES = ("bool", "int", "uint", "float", "string", "language", *CAMERA_DTYPES)
_ALWAYS_READ = ("episode_index", "timestamp", "task_index")
_LARGEST_NUMBER_BYTES = 8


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
    """Reads a dataset's folder. `from_lerobot` describes the options.

    With `keeps_bytes`, videos and images are handed over still encoded, unless they are resized.
    """
    size = None if resize is None else _as_size(resize)
    camera_options = CameraOptions(
        keeps_bytes=keeps_bytes and size is None,
        size=size,
        tolerance=as_number("tolerance_s", tolerance_s),
    )
    meta = Meta(root)
    chosen = _chosen_episodes(meta, episodes)
    files = meta.data_files()
    all_fields = _features_of_fields(meta, files)
    termination_feature = _termination_feature(meta, all_fields, terminated)
    flags = _read_flags(meta, files, chosen, termination_feature)
    left_out: dict[str, str] = {}
    fields = require_readable(drop_excluded(all_fields, exclude, left_out))
    if termination_feature in _marked_as_termination(meta):
        # `to_lerobot` made this feature of the flag ``terminated``, so it becomes only that again.
        fields = {path: name for path, name in fields.items() if name != termination_feature}
    listings = {name: meta.features[name] for name in fields.values() if name in meta.features}
    cameras = {
        name: open_camera(meta, name, chosen, camera_options, stack)
        for name, listing in listings.items()
        if listing["dtype"] in CAMERA_DTYPES
    }

    def pieces() -> Iterator[Piece]:
        in_tables = {name for name, listing in listings.items() if listing["dtype"] != "video"}
        columns = sorted(in_tables.union(_ALWAYS_READ))
        most_rows = rows_per_piece(sum(_row_bytes(listing) for listing in listings.values()))
        start = 0
        for file in files:
            with reporting_damage(file):
                for rows in read_rows(file, columns, chosen, most_rows):
                    stop = start + len(rows.times)
                    piece = _read_fields(meta, fields, cameras, rows)
                    piece |= {name: values[start:stop] for name, values in flags.items()}
                    start = stop
                    yield Piece(nest_by_dots(piece), str(file))

    source = Source(
        f"LeRobot {meta.version}",
        Episodes("no_final"),
        len(flags["terminated"]),
        pieces,
        left_out,
        fallback_codecs={name: camera.fallback_codec for name, camera in cameras.items()},
    )
    return source.with_metadata(
        fps=meta.fps,
        robot_type=meta.robot_type,
        names=_value_names(meta, fields),
        depth=_depth_metadata(meta, cameras),
    )


def _as_size(resize: Sequence[int]) -> tuple[int, int]:
    sides = as_integers("resize", resize)
    if sides.shape != (2,) or sides.min() < 1 or sides.max() > LONGEST_VIDEO_SIDE:
        raise InvalidValueError(
            f"resize must be (height, width), from 1 to {LONGEST_VIDEO_SIDE:,}, got {resize!r:.80}"
        )
    return int(sides[0]), int(sides[1])


def _chosen_episodes(meta: Meta, episodes: Sequence[int] | None) -> list[int]:
    if episodes is None:
        return list(meta.episodes)
    if isinstance(episodes, EpisodeList):
        raise InvalidValueError(
            "episodes takes the dataset's own episode indices, such as [0, 5]. An EpisodeList "
            "names episodes of a buffer, and not of a dataset"
        )
    chosen: list[int] = np.unique(as_integers("episodes", episodes)).tolist()
    for index in chosen:
        if index not in meta.episodes:
            raise OutOfRangeError(
                f"episodes: none of the {len(meta.episodes):,} in {meta.root} is number {index}"
            )
    return chosen


def _features_of_fields(meta: Meta, files: Sequence[Path]) -> dict[str, str | Unreadable]:
    """Returns for the path of each field the name of the feature that it is read from.

    The field ``task`` is always there, though the dataset has no such feature as a rule.
    """
    fields: dict[str, str | Unreadable] = {TASK: TASK}
    for name, listing in meta.features.items():
        if not listing["dtype"].startswith(_READABLE_DTYPES):
            fields[name] = Unreadable(f"has the dtype {listing['dtype']!r}, which cannot be read")
        elif name == "next.reward" and "reward" not in meta.features:
            fields["reward"] = name
        else:
            fields[field_name_for(name)] = name
    if files:
        known = {*meta.features, *fields, *INDEX_COLUMNS, PANDAS_INDEX}
        for name in sorted(column_names(files[0]) - known):
            fields[name] = Unreadable("is not listed in meta/info.json")
    return fields


def _termination_feature(
    meta: Meta, fields: Mapping[str, str | Unreadable], terminated: str | None
) -> str | None:
    """Returns the feature that is set on the last row of the episodes that terminated, if any.

    That is the feature of the field `terminated`, or else the one that `to_lerobot` has marked.
    """
    if terminated is not None:
        require_terminated_field(terminated, fields)
        feature = fields[terminated]
        if isinstance(feature, Unreadable):
            raise FormatError(f"terminated: {terminated!r} {feature.reason}")
        return feature
    marked = _marked_as_termination(meta)
    return marked[0] if marked else None


def _marked_as_termination(meta: Meta) -> list[str]:
    """Returns the features that `to_lerobot` has marked as holding the flag ``terminated``."""
    return [name for name, listing in meta.features.items() if info_of(listing).get(IS_TERMINATION)]


def _read_flags(
    meta: Meta, files: Sequence[Path], chosen: list[int], termination_feature: str | None
) -> dict[str, Array]:
    """Returns ``terminated`` and ``truncated`` for all rows of the chosen episodes."""
    episode_of_row = read_whole_column(files, "episode_index").reshape(-1)
    ends = _episode_ends(meta, episode_of_row)
    columns = {}
    if termination_feature is not None:
        columns[termination_feature] = read_whole_column(files, termination_feature)
    terminated = read_terminations(columns, termination_feature, ends)
    flags = make_flags(len(episode_of_row), ends - 1, terminated)
    is_chosen = np.isin(episode_of_row, chosen)
    return {name: values[is_chosen] for name, values in flags.items()}


def _episode_ends(meta: Meta, episode_of_row: Array) -> Array:
    """Returns the end of each episode, and checks their lengths against the table of episodes.

    The ends come from the rows themselves, since converters have written wrong row ranges.
    """
    is_last = np.diff(episode_of_row, append=episode_of_row[-1:]) != 0
    ends = ends_from_last_rows(is_last)
    indices = episode_of_row[ends - 1].tolist()
    lengths: dict[int, int] = {}
    for index, length in zip(indices, np.diff(ends, prepend=0).tolist(), strict=True):
        if index in lengths:
            raise FormatError(f"{meta.root}: the rows of episode {index} are out of order")
        lengths[index] = length
    for index in sorted(lengths.keys() | meta.episodes.keys()):
        found = lengths.get(index, 0)
        listed = meta.episodes.get(index, {}).get("length", 0)
        if found != listed:
            raise FormatError(
                f"{meta.root} is truncated or damaged: its data files hold "
                f"{found:,} rows of episode {index}, and it lists {listed:,}"
            )
    return ends


def _row_bytes(listing: Mapping[str, Any]) -> int:
    """Returns about the most bytes that one value of a feature takes in memory."""
    item_bytes = 1 if listing["dtype"] in CAMERA_DTYPES else _LARGEST_NUMBER_BYTES
    return int(math.prod(listing["shape"])) * item_bytes


def _read_fields(
    meta: Meta, fields: Mapping[str, str], cameras: Mapping[str, Camera], rows: TableRows
) -> dict[str, Nest]:
    """Returns the values of every field for some rows, by the fields' paths."""
    values: dict[str, Nest] = {
        path: _read_feature(meta, name, cameras, rows) for path, name in fields.items()
    }
    if "reward" in values:
        values["reward"] = ScalarColumn(values["reward"])[:]
    return values


def _read_feature(
    meta: Meta, name: str, cameras: Mapping[str, Camera], rows: TableRows
) -> Array | Encoded:
    if name in cameras:
        return cameras[name].read(rows)
    if name not in meta.features:
        return _read_task_texts(meta, rows)
    if meta.features[name]["dtype"] == "language":
        cells = rows.columns[name].to_pylist()
        return np.array([json.dumps(cell, ensure_ascii=False) for cell in cells], object)
    return column_as_array(rows.columns, name)


def _read_task_texts(meta: Meta, rows: TableRows) -> Array:
    indices = column_as_array(rows.columns, "task_index").reshape(-1).tolist()
    unknown = set(indices) - meta.tasks.keys()
    if unknown:
        raise FormatError(f"{meta.root} has no text for the task {min(unknown)}")
    return np.array([meta.tasks[index] for index in indices], object)


def _value_names(meta: Meta, fields: Mapping[str, str]) -> dict[str, object]:
    """Returns by field the names of its values, such as joints.

    Cameras are left out, since their ``names`` are only those of their axes.
    """
    names = {}
    for path, feature in fields.items():
        listing = meta.features.get(feature, {})
        if listing.get("names") and listing["dtype"] not in CAMERA_DTYPES:
            names[path] = listing["names"]
    return names


def _depth_metadata(meta: Meta, cameras: Iterable[str]) -> dict[str, object]:
    """Returns for each depth camera its unit, and for a video also the levels that it had."""
    depths: dict[str, object] = {}
    for name in cameras:
        listing = meta.features[name]
        if not is_depth(listing):
            continue
        info = info_of(listing)
        if listing["dtype"] == "video":
            depths[name] = {"unit": "m", "levels": DepthScale.from_info(info).as_info()}
        else:
            depths[name] = {"unit": info.get("depth_unit")}
    return depths
