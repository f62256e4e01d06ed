"""Where the files of a LeRobot dataset lie, and writing its tables."""

import contextlib
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image

from alfbuf.datasets.exporters.lerobot_features import Feature, Kind, has_image_bytes
from alfbuf.datasets.exporters.lerobot_rows import Steps
from alfbuf.errors import InvalidValueError
from alfbuf.system.memory import Array

FILES_IN_A_CHUNK = 1000
DATA_MEGABYTES = 100
VIDEO_MEGABYTES = 200
_NUMBERED = "chunk-{chunk_index:03d}/file-{file_index:03d}"
DATA_PATH = f"data/{_NUMBERED}.parquet"
VIDEO_PATH = f"videos/{{video_key}}/{_NUMBERED}.mp4"
_EPISODES_PATH = f"episodes/{_NUMBERED}.parquet"

_TEXT = pyarrow.string()
_IMAGE = pyarrow.struct([("bytes", pyarrow.binary()), ("path", _TEXT)])
_SPEAKER = [("role", _TEXT), ("content", _TEXT), ("style", _TEXT)]
_CONTEXT = [("camera", _TEXT), ("tool_calls", pyarrow.list_(_TEXT))]
_MESSAGES = {
    "language_persistent": pyarrow.struct([*_SPEAKER, ("timestamp", pyarrow.float32()), *_CONTEXT]),
    "language_events": pyarrow.struct([*_SPEAKER, *_CONTEXT]),
}


def indices_of(number: int) -> dict[str, int]:
    """Where the file with this number lies."""
    chunk, file = divmod(number, FILES_IN_A_CHUNK)
    return {"chunk_index": chunk, "file_index": file}


def new_file(root: Path, template: str, number: int, **names: str) -> Path:
    file = root / template.format(**indices_of(number), **names)
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


class DataFiles:
    """The parquet files with the frames' rows. An episode lies in one of them."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._number = 0
        self._bytes = 0
        self._writer: pyarrow.parquet.ParquetWriter | None = None

    def begin_episode(self) -> dict[str, int]:
        """Gives the episode's columns that say where its rows lie."""
        if self._bytes >= DATA_MEGABYTES * 2**20:
            self.close()
            self._number += 1
            self._bytes = 0
        return {f"data/{name}": value for name, value in indices_of(self._number).items()}

    def write(self, columns: Mapping[str, pyarrow.Array]) -> None:
        table = pyarrow.table(columns)
        if self._writer is None:
            file = new_file(self._root, DATA_PATH, self._number)
            self._writer = pyarrow.parquet.ParquetWriter(file, table.schema)
        self._writer.write_table(table)
        self._bytes += table.nbytes

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
        self._writer = None


def column_of(feature: Feature, steps: Steps) -> pyarrow.Array:
    """For any feature but a video."""
    if feature.kind is Kind.IMAGE:
        cells = [{"bytes": data, "path": None} for data in _image_files(feature, steps)]
        return pyarrow.array(cells, _IMAGE)
    values = steps.values(feature.path)
    if values.dtype == np.uint64 and values.max() >= 2**63:
        raise InvalidValueError(
            f"{feature.path!r} has {values.max()}, and LeRobot reads integers as int64: "
            f"exclude=[{feature.path!r}] leaves it out"
        )
    if feature.kind is Kind.NUMBERS:
        return numbers_column(values)
    try:
        if feature.kind is Kind.TEXT:
            return pyarrow.array(values, _TEXT)
        messages = [json.loads(text or "[]") for text in values]
        kind = _MESSAGES[feature.name]
        keys = {key for row in messages for message in row or () for key in message}
        if unknown := keys - {field.name for field in kind}:
            raise ValueError(f"a message has no key {min(unknown)!r:.80}")
        return pyarrow.array(messages, pyarrow.list_(kind))
    except (ValueError, TypeError) as error:
        raise InvalidValueError(
            f"a text of {feature.path!r} is not one that LeRobot's column can hold: {error}. "
            f"exclude=[{feature.path!r}] leaves it out"
        ) from None


def numbers_column(values: Array) -> pyarrow.Array:
    """``[rows, ...]`` as nested lists. LeRobot keeps the shape ``[1]`` as a plain number."""
    column = pyarrow.array(values.reshape(-1))
    for size in reversed(values.shape[1:]) if values.shape[1:] != (1,) else ():
        offsets = np.arange(0, len(column) + 1, size, dtype=np.int32)
        column = pyarrow.ListArray.from_arrays(offsets, column)
    return column


def _image_files(feature: Feature, steps: Steps) -> Sequence[bytes]:
    if has_image_bytes(feature.spec) and all(stored := [*steps.encoded(feature.path)]):
        return stored
    return [*map(_as_png, steps.values(feature.path))]


def _as_png(image: Array) -> bytes:
    with contextlib.closing(io.BytesIO()) as stream:
        Image.fromarray(image).save(stream, "PNG", compress_level=3)
        return stream.getvalue()


def write_meta(
    folder: Path,
    info: Mapping[str, Any],
    statistics: Mapping[str, Any],
    tasks: Sequence[str],
    episodes: Sequence[Mapping[str, Any]],
) -> None:
    """Fills a dataset's folder ``meta``."""
    place = {f"meta/episodes/{name}": value for name, value in indices_of(0).items()}
    table = pyarrow.Table.from_pylist([{**episode, **place} for episode in episodes])
    pyarrow.parquet.write_table(table, new_file(folder, _EPISODES_PATH, 0))
    pyarrow.parquet.write_table(_tasks_table(tasks), folder / "tasks.parquet")
    for name, content in {"info.json": info, "stats.json": statistics}.items():
        (folder / name).write_text(json.dumps(content, indent=4), encoding="ascii")


def _tasks_table(tasks: Sequence[str]) -> pyarrow.Table:
    """LeRobot reads it with pandas, and needs the texts to be the index there."""
    columns = [
        {"name": "task_index", "pandas_type": "int64", "numpy_type": "int64"},
        {"name": "task", "pandas_type": "unicode", "numpy_type": "object"},
    ]
    for_pandas = {
        "index_columns": ["task"],
        "column_indexes": [],
        "columns": [each | {"field_name": each["name"], "metadata": None} for each in columns],
    }
    table = pyarrow.table({"task_index": range(len(tasks)), "task": pyarrow.array(tasks, _TEXT)})
    return table.replace_schema_metadata({"pandas": json.dumps(for_pandas)})
