"""The reader that `LeRobotDataset` asks for the frames of a buffer's folder.

LeRobot imports this module by its name, and uses `DATASET_READER` and `localize_root`. Here a
frame is given by two arrays: `episodes` has the index of its episode in the dataset, and `frames`
its index in that episode.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from lerobot.datasets.dataset_reader import BaseDatasetReader
from lerobot.datasets.feature_utils import check_delta_timestamps, get_delta_indices
from lerobot.datasets.utils import resolve_episode_indices

from alfbuf.datasets import lerobot_format
from alfbuf.datasets.lerobot_format import CAMERA_DTYPES, TASK, is_depth
from alfbuf.errors import StateError
from alfbuf.files.loading import load_rows
from alfbuf.files.saved import SavedFolder
from alfbuf.nest.structure import Nest
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.system.memory import Array
from alfbuf.typing import Json

if TYPE_CHECKING:
    from lerobot.datasets.dataset_metadata import LeRobotDatasetMetadata

_MILLIMETRES_IN_A_METRE = 1000


class FolderReader(BaseDatasetReader):  # type: ignore[misc]
    """Gives the items that LeRobot's own reader would give for `to_lerobot` of the folder.

    It reads a whole batch at once, so each block of video is decoded once. LeRobot passes on the
    arguments of its ``LeRobotDataset``.

    Args:
        meta: what LeRobot has read of the ``meta`` that `add_lerobot_meta` wrote.
        episodes: the indices of the only episodes to use, or None for all.
        delta_timestamps: for some features, the seconds from a frame at which an item has values.
        image_transforms: is applied to each item's colour pictures.
        tolerance_s: how near to a whole number of frames each of those times must be.
        return_uint8: whether videos are uint8, and not floats from 0 to 1.
        depth_output_unit: ``"mm"`` or ``"m"``.
        **for_remote_roots: ignored, since the folder is local.

    Raises:
        StateError: if the buffer has changed since its ``meta`` was written.
    """

    def __init__(
        self,
        meta: "LeRobotDatasetMetadata",
        episodes: Sequence[int] | None,
        delta_timestamps: Mapping[str, Sequence[float]] | None,
        image_transforms: Callable[[torch.Tensor], torch.Tensor] | None,
        tolerance_s: float,
        return_uint8: bool,
        depth_output_unit: str,
        **for_remote_roots: object,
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
        self._offsets: dict[str, list[int]] = get_delta_indices(delta_timestamps or {}, meta.fps)

        # Each of these has a value for every episode of the dataset.
        table = meta.episodes.with_format("numpy")[:]
        self._env_ids = table[lerobot_format.ENV_ID_COLUMN]
        self._first_positions = table[lerobot_format.POSITION_COLUMN]
        self._first_indices = table["dataset_from_index"]
        self._lengths = table["length"]

        # Items are numbered through the chosen episodes alone.
        chosen = range(meta.total_episodes) if self.episodes is None else self.episodes
        self._chosen_episodes = np.unique(chosen).astype(int)
        self._item_ends = self._lengths[self._chosen_episodes].cumsum()

        self._buffer: ReplayBuffer | None = self._open_buffer()
        self._require_listed_episodes(self._buffer)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the buffer out, so that a DataLoader's worker opens the folder for itself."""
        return vars(self) | {"_buffer": None}

    @property
    def num_frames(self) -> int:
        return int(self._lengths[self._chosen_episodes].sum())

    @property
    def num_episodes(self) -> int:
        return len(self._chosen_episodes)

    @property
    def absolute_to_relative_idx(self) -> dict[int, int] | None:
        """For each chosen frame's ``index``, the number of its item. None if all are chosen."""
        if self.episodes is None:
            return None
        episodes, frames = self._locate(np.arange(self.num_frames, dtype=np.int64))
        indices = (self._first_indices[episodes] + frames).tolist()
        return {index: item for item, index in enumerate(indices)}

    def get_item(self, idx: int) -> dict[str, Nest]:
        return self.get_items([idx])[0]

    def get_items(self, indices: Sequence[int]) -> list[dict[str, Nest]]:
        """Returns the items with these numbers. Each has every feature, and the task's text."""
        episodes, frames = self._locate(np.array(indices, np.int64))
        columns: dict[str, Nest] = {}
        for name in self._features:
            if name in self._offsets:
                columns |= self._read_windows(name, episodes, frames)
            else:
                columns[name] = self._read_feature(name, episodes, frames)
        columns[TASK] = [self._tasks[index] for index in self._read_task_indices(episodes, frames)]
        items = [
            {name: column[item] for name, column in columns.items()} for item in range(len(frames))
        ]
        if self._image_transforms:
            self._transform_pictures(items)
        return items

    def _locate(self, items: Array) -> tuple[Array, Array]:
        """Returns the `episodes` and `frames` of some items. Negative ones count from the end."""
        count = self.num_frames
        if ((items < -count) | (items >= count)).any():
            raise IndexError(f"the dataset has {count:,} frames, got the indices {items}")
        items = items % max(count, 1)
        among_chosen = np.searchsorted(self._item_ends, items, "right")
        episodes = self._chosen_episodes[among_chosen]
        first_items = self._item_ends[among_chosen] - self._lengths[episodes]
        return episodes, items - first_items

    def _read_windows(self, name: str, episodes: Array, frames: Array) -> dict[str, Nest]:
        """Reads a feature at its offsets from each frame, as ``[items, offsets, ...]``.

        An offset that leaves the episode gives its first or last frame. The column
        ``<name>_is_pad``, which is returned too, says which those are.
        """
        lengths = self._lengths[episodes, None]
        wanted = frames[:, None] + np.array(self._offsets[name], np.int64)
        is_pad = torch.from_numpy((wanted < 0) | (wanted >= lengths))
        values = self._read_feature(name, episodes[:, None], wanted.clip(0, lengths - 1))
        if self._features[name]["dtype"] == "video":  # LeRobot gives a single frame no axis
            values = values.squeeze(1)
        return {f"{name}_is_pad": is_pad, name: values}

    def _read_feature(self, name: str, episodes: Array, frames: Array) -> Nest:
        """Returns a feature at some frames, with the shape and dtype that LeRobot gives it."""
        listing = self._features[name]
        if lerobot_format.FIELD_KEY not in listing:
            return self._make_index_column(name, episodes, frames)
        values = self._read_field(listing[lerobot_format.FIELD_KEY], episodes, frames)
        if listing["dtype"] == "string":
            return values
        if listing["dtype"] == "language":
            return [_parse_messages(text) for text in values]
        if listing["dtype"] in CAMERA_DTYPES:
            return self._as_pictures(listing, values)
        if tuple(listing["shape"]) == (1,):
            values = values.reshape(frames.shape)
        if values.dtype is torch.bool:
            return values
        return values.to(torch.float32 if values.is_floating_point() else torch.int64)

    def _as_pictures(self, listing: Mapping[str, object], stored: torch.Tensor) -> torch.Tensor:
        """Returns stored pictures with their channels first, in the unit that was asked for."""
        pictures = stored.movedim(-1, -3)
        if is_depth(listing):
            if self._gives_millimetres:
                return (pictures * _MILLIMETRES_IN_A_METRE).round()
            return pictures
        if self._gives_uint8 and listing["dtype"] == "video":
            return pictures
        return pictures / 255

    def _transform_pictures(self, items: Sequence[dict[str, Nest]]) -> None:
        """Applies `image_transforms` to each item's colour pictures, in place."""
        for name, listing in self._features.items():
            if listing["dtype"] in CAMERA_DTYPES and not is_depth(listing):
                for item in items:
                    item[name] = self._image_transforms(item[name])

    def _make_index_column(self, name: str, episodes: Array, frames: Array) -> torch.Tensor:
        """Works out one of `lerobot_format.INDEX_COLUMNS`, which the buffer does not store."""
        if name == "timestamp":
            return torch.from_numpy(frames / self._fps).float()
        if name == "task_index":
            return torch.from_numpy(self._read_task_indices(episodes, frames))
        columns = {
            "frame_index": frames,
            "episode_index": episodes + np.zeros_like(frames),  # broadcast to the frames' shape
            "index": self._first_indices[episodes] + frames,
        }
        return torch.from_numpy(columns[name])

    def _read_task_indices(self, episodes: Array, frames: Array) -> Array:
        if len(self._tasks) == 1:
            return np.zeros_like(frames)
        path = self._features["task_index"][lerobot_format.TASK_FIELD_KEY]
        texts = np.array(self._read_field(path, episodes, frames), object)
        return np.array([self._task_indices[text] for text in texts.flat]).reshape(frames.shape)

    def _read_field(self, path: str, episodes: Array, frames: Array) -> Nest:
        """Returns one of the buffer's fields at some frames, as `get_field` gives it."""
        if self._buffer is None:
            self._buffer = self._open_buffer()
        positions = self._first_positions[episodes] + frames
        return self._buffer.get_field(path, self._env_ids[episodes], positions)

    def _open_buffer(self) -> ReplayBuffer:
        """Opens the folder. Raises if rows were edited, since ``meta``'s statistics are wrong."""
        buffer = load_rows(self._root)
        listed_edits = self._features["index"][lerobot_format.EDITS_KEY]
        if SavedFolder(self._root).change_count() != listed_edits:
            raise _outdated_meta_error(self._root)
        return buffer

    def _require_listed_episodes(self, buffer: ReplayBuffer) -> None:
        """Raises unless the buffer has just the episodes that ``meta`` lists."""
        stored = buffer.list_episodes()
        found = [stored.env_ids.numpy(), stored.begins.numpy(), stored.lengths.numpy()]
        if not np.array_equal([self._env_ids, self._first_positions, self._lengths], found):
            raise _outdated_meta_error(self._root)


def _parse_messages(text: str) -> Json:
    """Returns the messages in a row of a language column. Each tool call in it is JSON again."""
    messages: list[dict[str, Any]] | None = json.loads(text or "[]")
    for message in messages or ():
        if message.get("tool_calls"):
            message["tool_calls"] = [json.loads(call) for call in message["tool_calls"]]
    return messages


def _outdated_meta_error(root: object) -> StateError:
    return StateError(
        f"the episodes or values of {root} have changed since its meta was written: "
        "call alfbuf.data.add_lerobot_meta on it again"
    )


def localize_root(
    repo_id: str | None, root: object, *others: object, **options: object
) -> NoReturn:
    """Declines a remote root. LeRobot asks each of its readers whether one is in its format."""
    raise FileNotFoundError(f"alfbuf reads only local folders, and {root} is remote")


DATASET_READER = FolderReader
