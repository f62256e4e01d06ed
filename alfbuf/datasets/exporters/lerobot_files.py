"""Where the files of a LeRobot dataset lie, and writing its tables."""

import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image

from alfbuf.byte_specs import CompressedSpec
from alfbuf.datasets.exporters.episodes import Rows
from alfbuf.datasets.exporters.lerobot_features import Feature, FeatureKind
from alfbuf.errors import InvalidValueError
from alfbuf.system.memory import Array

# LeRobot numbers its files, and calls a folder of them a chunk. A new file is begun, between two
# episodes, once the last has reached its size.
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
# The type of one message, for each language column.
_MESSAGE_TYPES = {
    "language_persistent": pyarrow.struct([*_SPEAKER, ("timestamp", pyarrow.float32()), *_CONTEXT]),
    "language_events": pyarrow.struct([*_SPEAKER, *_CONTEXT]),
}


def file_indices(number: int) -> dict[str, int]:
    """Returns the indices that go into the path of the file with this number."""
    chunk, file = divmod(number, FILES_IN_A_CHUNK)
    return {"chunk_index": chunk, "file_index": file}


def prepare_path(root: Path, template: str, number: int, **names: str) -> Path:
    """Returns the path of the file with this number, and makes its folder."""
    file = root / template.format(**file_indices(number), **names)
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


class DataFiles:
    """Writes the parquet files with the frames' rows. Each episode lies whole in one of them."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._file_number = 0
        self._file_bytes = 0
        self._writer: pyarrow.parquet.ParquetWriter | None = None

    def begin_episode(self) -> dict[str, int]:
        """Chooses the next episode's file, and returns the columns that name it in ``meta``."""
        if self._file_bytes >= DATA_MEGABYTES * 2**20:
            self.close()
            self._file_number += 1
            self._file_bytes = 0
        return {f"data/{name}": value for name, value in file_indices(self._file_number).items()}

    def write(self, columns: Mapping[str, pyarrow.Array]) -> None:
        table = pyarrow.table(columns)
        if self._writer is None:
            file = prepare_path(self._root, DATA_PATH, self._file_number)
            self._writer = pyarrow.parquet.ParquetWriter(file, table.schema)
        self._writer.write_table(table)
        self._file_bytes += table.nbytes

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
        self._writer = None


def column_of(feature: Feature, steps: Rows) -> pyarrow.Array:
    """Reads some steps of a feature that is no video, and returns them as a table's column."""
    if feature.kind is FeatureKind.IMAGE:
        cells = [{"bytes": data, "path": None} for data in _image_files(feature, steps)]
        return pyarrow.array(cells, _IMAGE)
    values = steps.read_leaf(feature.path)
    if feature.kind is FeatureKind.NUMBERS:
        if values.dtype == np.uint64 and int(values.max()) > np.iinfo(np.int64).max:
            raise InvalidValueError(
                f"{feature.path!r} has {values.max()}, and LeRobot reads integers as int64: "
                f"exclude=[{feature.path!r}] leaves it out"
            )
        return numbers_column(values)
    try:
        if feature.kind is FeatureKind.TEXT:
            return pyarrow.array(values, _TEXT)
        return _language_column(feature.name, values)
    except (ValueError, TypeError) as error:
        raise InvalidValueError(
            f"a text of {feature.path!r} is not one that LeRobot's column can hold: {error}. "
            f"exclude=[{feature.path!r}] leaves it out"
        ) from None


def numbers_column(values: Array) -> pyarrow.Array:
    """Returns values ``[rows, ...]`` as a column of nested lists."""
    column = pyarrow.array(values.reshape(-1))
    if values.shape[1:] == (1,):  # LeRobot stores that as a plain number
        return column
    for size in reversed(values.shape[1:]):
        offsets = np.arange(0, len(column) + 1, size, dtype=np.int32)
        column = pyarrow.ListArray.from_arrays(offsets, column)
    return column


def _language_column(name: str, texts: Array) -> pyarrow.Array:
    """Returns a column with a list of messages for each row, from the JSON of those lists."""
    message_type = _MESSAGE_TYPES[name]
    rows = [json.loads(text or "[]") for text in texts]
    keys = set()
    for messages in rows:
        for message in messages or ():
            keys.update(message)
    unknown = keys - {field.name for field in message_type}
    if unknown:  # pyarrow would drop it without a word
        raise ValueError(f"a message has no key {min(unknown)!r:.80}")
    return pyarrow.array(rows, pyarrow.list_(message_type))


def _image_files(feature: Feature, steps: Rows) -> Sequence[bytes]:
    """Returns the bytes of an image file for each step: the stored ones, or else a new PNG."""
    if isinstance(feature.spec, CompressedSpec) and feature.spec.codec in ("jpeg", "png"):
        stored = list(steps.read_encoded(feature.path))
        if all(stored):  # an image of zeros may be stored as no bytes
            return stored
    return [_as_png(image) for image in steps.read_leaf(feature.path)]


def _as_png(image: Array) -> bytes:
    with io.BytesIO() as stream:
        Image.fromarray(image).save(stream, "PNG", compress_level=3)
        return stream.getvalue()


def write_meta(
    folder: Path,
    info: Mapping[str, object],
    statistics: Mapping[str, object],
    tasks: Sequence[str],
    episodes: Sequence[Mapping[str, object]],
) -> None:
    """Fills a dataset's folder ``meta``. `episodes` has the rows of its table of episodes."""
    location = {f"meta/episodes/{name}": value for name, value in file_indices(0).items()}
    table = pyarrow.Table.from_pylist([{**episode, **location} for episode in episodes])
    pyarrow.parquet.write_table(table, prepare_path(folder, _EPISODES_PATH, 0))
    pyarrow.parquet.write_table(_tasks_table(tasks), folder / "tasks.parquet")
    for name, content in {"info.json": info, "stats.json": statistics}.items():
        (folder / name).write_text(json.dumps(content, indent=4), encoding="ascii")


def _tasks_table(tasks: Sequence[str]) -> pyarrow.Table:
    """Returns the table of tasks. LeRobot reads it with pandas, and needs the texts as index."""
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
