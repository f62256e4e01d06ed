"""Reading the ``meta`` folder of a LeRobot dataset, in versions 2.1 and 3.0."""

import json
import re
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import pyarrow.parquet

from alfbuf.datasets.importers.error_context import reporting_damage
from alfbuf.datasets.importers.metadata import HUB_SNAPSHOT
from alfbuf.datasets.lerobot_format import INFO_FILE, STORAGE_FORMAT
from alfbuf.errors import FormatError

PANDAS_INDEX = "__index_level_0__"  # the column in which pandas writes an index without a name

_VERSIONS = ("v2.0", "v2.1", "v3.0")  # the first two differ only in their statistics
# A part of the template of a path, such as {file_index:03d}.
_PLACEHOLDER = re.compile(r"\{(?P<name>\w+)(?::(?P<format>0?\d?d))?\}")


class EpisodeVideo(NamedTuple):
    """The file with one camera's frames of an episode, and the time in it at which they begin."""

    path: Path
    start_seconds: float


class Meta:
    """What a dataset says of itself.

    Attributes:
        root: the dataset's folder.
        version: such as ``"v3.0"``.
        features: by name, each one's listing, with its ``dtype`` and ``shape``.
        episodes: by index, each one's row in the table of episodes, with its ``length``.
        tasks: by index, each one's text.
        fps: its frame rate, or None.
        robot_type: its robot's name, or None.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._allowed_folder = root.resolve()  # no file of the dataset may lie outside this
        if self._allowed_folder.match(HUB_SNAPSHOT):
            self._allowed_folder = self._allowed_folder.parents[2]
        if not (root / INFO_FILE).is_file():
            raise FormatError(f"{root} is not a LeRobot dataset: it has no {INFO_FILE}")
        with reporting_damage(root / INFO_FILE):
            self._info = json.loads((root / INFO_FILE).read_bytes())
            self.version: str = self._info["codebase_version"]
            self.features: dict[str, dict[str, Any]] = self._info["features"]
        self._require_known_format()
        self.fps = self._info.get("fps")
        self.robot_type = self._info.get("robot_type")

        self._is_v3 = self.version == "v3.0"
        episodes = self._read_episodes_v3() if self._is_v3 else self._read_jsonl("episodes")
        self.episodes = {episode["episode_index"]: episode for episode in episodes}
        tasks = self._read_tasks_v3() if self._is_v3 else self._read_jsonl("tasks")
        self.tasks = {task["task_index"]: task["task"] for task in tasks}
        if len(self.episodes) != self._info["total_episodes"]:
            raise FormatError(
                f"{root} is truncated or damaged: it lists {len(self.episodes):,} episodes, "
                f"and its total_episodes is {self._info['total_episodes']!r}"
            )

    def data_files(self) -> list[Path]:
        """Returns the parquet files with the rows, in the order of their numbers.

        These are all files that fit the template, since converters have written wrong file indices
        into the table of episodes.
        """
        pattern = _PLACEHOLDER.sub("*", self._info["data_path"])
        self.checked_path(pattern)
        files = [
            self.checked_path(str(file.relative_to(self.root)))
            for file in self.root.glob(pattern)
            if not file.name.startswith(".")
        ]
        return sorted(files, key=_numbers_in)

    def video_of(self, camera: str, episode_index: int) -> EpisodeVideo:
        values = {"video_key": camera, "episode_index": episode_index}
        start_seconds = 0.0
        if self._is_v3:
            episode = self.episodes[episode_index]
            values["chunk_index"] = int(episode[f"videos/{camera}/chunk_index"])
            values["file_index"] = int(episode[f"videos/{camera}/file_index"])
            start_seconds = float(episode[f"videos/{camera}/from_timestamp"])
        else:
            values["episode_chunk"] = episode_index // self._info["chunks_size"]

        def fill(placeholder: re.Match[str]) -> str:
            return format(values[placeholder["name"]], placeholder["format"] or "")

        # Not str.format, with which a template could reach any attribute.
        name = _PLACEHOLDER.sub(fill, self._info["video_path"])
        return EpisodeVideo(self.checked_path(name), start_seconds)

    def checked_path(self, name: str) -> Path:
        """Returns the path of the file that the dataset calls `name`.

        Raises:
            FormatError: if the name, or a link on the way, leads out of the dataset.
        """
        parsed = PureWindowsPath(name)  # which knows both separators, and drives
        is_outside = parsed.anchor or ".." in parsed.parts
        if is_outside or not (self.root / name).resolve().is_relative_to(self._allowed_folder):
            raise FormatError(f"{self.root} names {name!r}, which lies outside its folder")
        return self.root / name

    def _require_known_format(self) -> None:
        storage_format = self._info.get("storage_format")
        if storage_format == STORAGE_FORMAT:
            raise FormatError(f"{self.root} is a buffer's own folder: open it with alfbuf.load")
        if self.version not in _VERSIONS or storage_format not in (None, "lerobot"):
            stored_as = self._info.get("storage_format", "parquet")
            raise FormatError(
                f"{self.root} is in LeRobot's format {self.version!r}, stored as {stored_as!r}: "
                f"only {_VERSIONS} in parquet can be read"
            )

    def _read_jsonl(self, name: str) -> list[dict[str, Any]]:
        file = self.root / f"meta/{name}.jsonl"
        with reporting_damage(file):
            return [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()]

    def _read_episodes_v3(self) -> list[dict[str, Any]]:
        """Returns the rows of the table of episodes, without their statistics."""
        episodes = []
        for file in self.root.glob("meta/episodes/*/[!.]*.parquet"):
            with reporting_damage(file), pyarrow.parquet.ParquetFile(file) as table:
                names = [name for name in table.schema_arrow.names if not name.startswith("stats/")]
                episodes += table.read(names).to_pylist()
        return episodes

    def _read_tasks_v3(self) -> list[dict[str, Any]]:
        file = self.root / "meta/tasks.parquet"
        with reporting_damage(file), pyarrow.parquet.ParquetFile(file) as table:
            text_column = "task" if "task" in table.schema_arrow.names else PANDAS_INDEX
            return [row | {"task": row[text_column]} for row in table.read().to_pylist()]


def _numbers_in(path: Path) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", str(path))]
