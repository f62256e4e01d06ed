"""The ``meta`` folder of a LeRobot dataset, in versions 2.1 and 3.0."""

import json
import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

import pyarrow.parquet

from alfbuf.datasets.importers.source import reading
from alfbuf.errors import FormatError

_VERSIONS = ("v2.0", "v2.1", "v3.0")  # the first two differ only in their statistics
_PLACEHOLDER = re.compile(r"\{(\w+)(?::(0?\d?d))?\}")


# In a feature's info, `to_lerobot` marks the flag that says which episodes terminated.
IS_TERMINATION = "is_termination"
STORAGE_FORMAT = "alfbuf"  # of a buffer's own folder that has had `add_lerobot_meta`


def info_of(feature: Mapping[str, Any]) -> dict[str, Any]:
    return {**(feature.get("video_info") or {}), **(feature.get("info") or {})}


def is_depth(feature: Mapping[str, Any]) -> bool:
    info = info_of(feature)
    return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))


class Meta:
    """What a dataset says of itself.

    Attributes:
        features: by name, each one's `dtype`, `shape` and more.
        episodes: by index, each one's `length` and more.
        tasks: by index, their text.
        fps: its frame rate, or None.
        robot_type: its robot's name, or None.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._bounds = root.resolve()
        if self._bounds.match("datasets--*/snapshots/*"):  # whose files are links into the cache
            self._bounds = self._bounds.parents[2]
        if not (root / "meta/info.json").is_file():
            raise FormatError(f"{root} is not a LeRobot dataset: it has no meta/info.json")
        with reading(root / "meta/info.json"):
            self._info = json.loads((root / "meta/info.json").read_bytes())
            self.version = self._info["codebase_version"]
            self.features = self._info["features"]
        if self._info.get("storage_format") == STORAGE_FORMAT:
            raise FormatError(f"{root} is a buffer's own folder: open it with alfbuf.load")
        if self.version not in _VERSIONS or self._info.get("storage_format") not in (
            None,
            "lerobot",
        ):
            stored = self._info.get("storage_format", "parquet")
            raise FormatError(
                f"{root} is in LeRobot's format {self.version!r}, stored as {stored!r}: "
                f"only {_VERSIONS} in parquet can be read"
            )
        self.fps = self._info.get("fps")
        self.robot_type = self._info.get("robot_type")
        self._is_v3 = self.version == "v3.0"
        episodes = self._episodes_v3() if self._is_v3 else self._lines("episodes")
        self.episodes = {episode["episode_index"]: episode for episode in episodes}
        tasks = self._tasks_v3() if self._is_v3 else self._lines("tasks")
        self.tasks = {task["task_index"]: task["task"] for task in tasks}
        if len(self.episodes) != self._info["total_episodes"]:
            raise FormatError(
                f"{root} is truncated or damaged: it lists {len(self.episodes):,} episodes, "
                f"and its total_episodes is {self._info['total_episodes']!r}"
            )

    def data_files(self) -> list[Path]:
        """All that fit the template, since converters have written wrong file indices."""
        pattern = _PLACEHOLDER.sub("*", self._info["data_path"])
        self.inside(pattern)
        found = (file for file in self.root.glob(pattern) if not file.name.startswith("."))
        files = (self.inside(str(file.relative_to(self.root))) for file in found)
        return sorted(files, key=lambda file: [*map(int, re.findall(r"\d+", str(file)))])

    def video(self, key: str, index: int) -> tuple[Path, float]:
        """The file with an episode's frames, and the time in it at which they begin."""
        values = {"video_key": key, "episode_index": index}
        start = 0.0
        if self._is_v3:
            episode = self.episodes[index]
            values |= {x: int(episode[f"videos/{key}/{x}"]) for x in ("chunk_index", "file_index")}
            start = float(episode[f"videos/{key}/from_timestamp"])
        else:
            values["episode_chunk"] = index // self._info["chunks_size"]
        # Not str.format, with which a template could reach any attribute.
        name = _PLACEHOLDER.sub(
            lambda x: format(values[x[1]], x[2] or ""), self._info["video_path"]
        )
        return self.inside(name), start

    def inside(self, name: str) -> Path:
        """The path that the dataset calls `name`, if neither the name nor a link leads outside."""
        parsed = PureWindowsPath(name)  # which knows both separators, and drives
        is_outside = parsed.anchor or ".." in parsed.parts
        if is_outside or not (self.root / name).resolve().is_relative_to(self._bounds):
            raise FormatError(f"{self.root} names {name!r}, which lies outside its folder")
        return self.root / name

    def _lines(self, name: str) -> list[Any]:
        file = self.root / f"meta/{name}.jsonl"
        with reading(file):
            return [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()]

    def _episodes_v3(self) -> list[Any]:
        episodes = []
        for file in self.root.glob("meta/episodes/*/[!.]*.parquet"):
            with reading(file), pyarrow.parquet.ParquetFile(file) as table:
                names = [name for name in table.schema_arrow.names if not name.startswith("stats/")]
                episodes += table.read(names).to_pylist()
        return episodes

    def _tasks_v3(self) -> list[Any]:
        file = self.root / "meta/tasks.parquet"
        with reading(file), pyarrow.parquet.ParquetFile(file) as table:
            text = "task" if "task" in table.schema_arrow.names else "__index_level_0__"
            return [row | {"task": row[text]} for row in table.read().to_pylist()]
