"""The reader that `LeRobotDataset` asks for the frames of a buffer's folder."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from lerobot.datasets.dataset_reader import BaseDatasetReader
from lerobot.datasets.feature_utils import check_delta_timestamps, get_delta_indices
from lerobot.datasets.utils import resolve_episode_indices

from alfbuf.datasets.exporters.lerobot import EDITS, ENV_ID, FIELD, POSITION, TASK_FIELD
from alfbuf.datasets.exporters.lerobot_features import TASK
from alfbuf.datasets.importers.lerobot_meta import is_depth
from alfbuf.errors import StateError
from alfbuf.files.loading import load_rows
from alfbuf.files.saved import SavedFolder
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.system.memory import Array


class FolderReader(BaseDatasetReader):  # type: ignore[misc]
    """Gives the items that LeRobot's own reader would give for `to_lerobot` of the folder.

    It reads a whole batch at once, so each block of video is decoded once. The arguments are
    LeRobot's.
    """

    def __init__(
        self,
        meta: Any,
        episodes: Sequence[int] | None,
        delta_timestamps: Mapping[str, Sequence[float]] | None,
        image_transforms: Callable[[torch.Tensor], torch.Tensor] | None,
        tolerance_s: float,
        return_uint8: bool,
        depth_output_unit: str,
        **for_remote_roots: Any,
    ) -> None:
        self.episodes = resolve_episode_indices(episodes, meta.total_episodes)
        self.set_image_transforms(image_transforms)
        self._root = meta.root
        self._fps = meta.fps
        self._features = meta.features
        self._tasks = [str(text) for text in meta.tasks.index]
        self._task_indices = {text: index for index, text in enumerate(self._tasks)}
        self._gives_uint8 = return_uint8
        self._gives_millimetres = depth_output_unit == "mm"
        check_delta_timestamps(delta_timestamps or {}, meta.fps, tolerance_s)
        self._deltas: dict[str, list[int]] = get_delta_indices(delta_timestamps or {}, meta.fps)

        listed = meta.episodes.with_format("numpy")[:]
        self._env_ids = listed[ENV_ID]
        self._first_positions = listed[POSITION]
        self._first_indices = listed["dataset_from_index"]
        self._lengths = listed["length"]
        everything = range(meta.total_episodes)
        self._chosen = np.unique(everything if self.episodes is None else self.episodes).astype(int)
        self._ends = self._lengths[self._chosen].cumsum()
        self._buffer: ReplayBuffer | None = self._open()
        stored = self._buffer.list_episodes()
        found = [each.numpy() for each in (stored.env_ids, stored.begins, stored.lengths)]
        if not np.array_equal([self._env_ids, self._first_positions, self._lengths], found):
            raise _outdated(self._root)

    def __getstate__(self) -> dict[str, Any]:
        """A worker opens the folder for itself."""
        return vars(self) | {"_buffer": None}

    @property
    def num_frames(self) -> int:
        return int(self._lengths[self._chosen].sum())

    @property
    def num_episodes(self) -> int:
        return len(self._chosen)

    @property
    def absolute_to_relative_idx(self) -> dict[int, int] | None:
        if self.episodes is None:
            return None
        episodes, frames = self._locate(np.arange(self.num_frames, dtype=np.int64))
        indices = (self._first_indices[episodes] + frames).tolist()
        return {index: place for place, index in enumerate(indices)}

    def get_item(self, idx: int) -> dict[str, Any]:
        return self.get_items([idx])[0]

    def get_items(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        episodes, frames = self._locate(np.array(indices, np.int64))
        lengths = self._lengths[episodes, None]
        columns: dict[str, Any] = {}
        for name in self._features:
            if name not in self._deltas:
                columns[name] = self._column(name, episodes, frames)
                continue
            wanted = frames[:, None] + np.array(self._deltas[name], np.int64)
            columns[f"{name}_is_pad"] = torch.from_numpy((wanted < 0) | (wanted >= lengths))
            columns[name] = self._column(name, episodes[:, None], wanted.clip(0, lengths - 1))
            if self._features[name]["dtype"] == "video":  # LeRobot gives a single frame no axis
                columns[name] = columns[name].squeeze(1)
        columns[TASK] = [self._tasks[index] for index in self._task_index(episodes, frames)]
        items = [{name: each[at] for name, each in columns.items()} for at in range(len(frames))]
        for name, feature in self._features.items() if self._image_transforms else ():
            if feature["dtype"] in ("video", "image") and not is_depth(feature):
                for item in items:
                    item[name] = self._image_transforms(item[name])
        return items

    def _locate(self, indices: Array) -> tuple[Array, Array]:
        """The episode of each of the chosen frames, and its index in there."""
        count = self.num_frames
        if ((indices < -count) | (indices >= count)).any():
            raise IndexError(f"the dataset has {count:,} frames, got the indices {indices}")
        indices = indices % max(count, 1)
        which = np.searchsorted(self._ends, indices, "right")
        episodes = self._chosen[which]
        return episodes, indices - (self._ends[which] - self._lengths[episodes])

    def _column(self, name: str, episodes: Array, frames: Array) -> Any:
        """A feature at some frames, in the form that LeRobot gives it."""
        feature = self._features[name]
        if FIELD not in feature:
            return self._place(name, episodes, frames)
        values = self._read(feature[FIELD], episodes, frames)
        if feature["dtype"] == "string":
            return values
        if feature["dtype"] == "language":
            return [_messages(text) for text in values]
        if feature["dtype"] in ("video", "image"):
            return self._as_pictures(feature, values.movedim(-1, -3))
        values = values.reshape(frames.shape) if tuple(feature["shape"]) == (1,) else values
        if values.dtype is torch.bool:
            return values
        return values.to(torch.float32 if values.is_floating_point() else torch.int64)

    def _as_pictures(self, feature: Mapping[str, Any], values: torch.Tensor) -> torch.Tensor:
        if is_depth(feature):
            return (values * 1000).round() if self._gives_millimetres else values
        return values if self._gives_uint8 and feature["dtype"] == "video" else values / 255

    def _place(self, name: str, episodes: Array, frames: Array) -> torch.Tensor:
        if name == "timestamp":
            return torch.from_numpy(frames / self._fps).float()
        if name == "task_index":
            return torch.from_numpy(self._task_index(episodes, frames))
        places = {
            "frame_index": frames,
            "episode_index": episodes + np.zeros_like(frames),
            "index": self._first_indices[episodes] + frames,
        }
        return torch.from_numpy(places[name])

    def _task_index(self, episodes: Array, frames: Array) -> Array:
        if len(self._tasks) == 1:
            return np.zeros_like(frames)
        path = self._features["task_index"][TASK_FIELD]
        texts = np.array(self._read(path, episodes, frames), object)
        return np.array([self._task_indices[text] for text in texts.flat]).reshape(frames.shape)

    def _read(self, path: str, episodes: Array, frames: Array) -> Any:
        if self._buffer is None:
            self._buffer = self._open()
        positions = self._first_positions[episodes] + frames
        return self._buffer.get_field(path, self._env_ids[episodes], positions)

    def _open(self) -> ReplayBuffer:
        """Raises if stored rows have changed, since the statistics in `meta` are then wrong."""
        buffer = load_rows(self._root)
        if SavedFolder(self._root).count_of_edits() != self._features["index"][EDITS]:
            raise _outdated(self._root)
        return buffer


def _messages(text: str) -> Any:
    """A language column's row. In there, each tool call is JSON once more."""
    messages = json.loads(text or "[]")
    for message in messages or ():
        if message.get("tool_calls"):
            message["tool_calls"] = [*map(json.loads, message["tool_calls"])]
    return messages


def _outdated(root: object) -> StateError:
    return StateError(
        f"the episodes or values of {root} have changed since its meta was written: "
        "call alfbuf.data.add_lerobot_meta on it again"
    )


def localize_root(repo_id: str | None, root: object, *others: Any, **options: Any) -> NoReturn:
    """LeRobot asks each of its readers whether a remote root is in its format."""
    raise FileNotFoundError(f"alfbuf reads only local folders, and {root} is remote")


DATASET_READER = FolderReader
