"""Writing a buffer's episodes as a LeRobot dataset, v3.0.

`lerobot_features.py` decides what each field becomes. `lerobot_files.py` writes the tables,
`lerobot_videos.py` the videos, and `lerobot_statistics.py` works out the statistics.
"""

import contextlib
import json
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np
from tqdm import tqdm

from alfbuf.byte_specs import CompressedSpec, TextSpec
from alfbuf.datasets import lerobot_format
from alfbuf.datasets.exporters import lerobot_files as files
from alfbuf.datasets.exporters.episodes import Rows, layout_to_export, list_stored_episodes
from alfbuf.datasets.exporters.lerobot_features import features_of
from alfbuf.datasets.exporters.lerobot_statistics import Samples, Statistics, samples_of
from alfbuf.datasets.exporters.lerobot_videos import VideoFiles, as_json_number
from alfbuf.datasets.lerobot_format import INDEX_COLUMNS, TASK
from alfbuf.datasets.paths import as_path_list
from alfbuf.errors import FieldError, InvalidValueError, NotEnoughDataError
from alfbuf.replay.listing import EpisodeList
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_number
from alfbuf.store.record import Record
from alfbuf.system.memory import Array

_MIN_FPS = 0.001
_MAX_FPS = 100_000
_LARGEST_FPS_DENOMINATOR = 1001  # as in 30000/1001, which is 29.97


def has_our_meta(folder: Path) -> bool:
    """Returns whether `add_lerobot_meta` has written the ``meta`` in a folder."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        info = json.loads((folder / lerobot_format.INFO_FILE).read_bytes())
        return bool(info["storage_format"] == lerobot_format.STORAGE_FORMAT)
    return False


class Exporter:
    """Checks the arguments of `to_lerobot` when it is made. It can then write once."""

    def __init__(
        self,
        buffer: ReplayBuffer,
        fps: float | None,
        exclude: Sequence[str],
        task: str | None,
        task_field: str | None,
        compress: str | None = None,
        **h264_settings: int,
    ) -> None:
        layout = layout_to_export(buffer, "a LeRobot dataset")
        if compress not in (None, "copy", "h264"):
            raise InvalidValueError(f'compress must be None or "h264", got {compress!r:.80}')
        any_image = TensorSpec((2, 2, 3), "uint8")
        CompressedSpec(any_image, "h264", **h264_settings)  # refuses bad settings now
        self._h264_settings = h264_settings
        self._buffer = buffer
        self._terminated_path = layout.terminated
        self._metadata = dict(buffer.metadata)
        self._fps = _as_frame_rate(self._metadata.get("fps") if fps is None else fps)
        record = buffer.internals.store.record
        self._task = task
        self._task_field = _choose_task_field(record, exclude, task, task_field)
        self._features = features_of(
            record, layout, self._metadata, exclude, self._task_field, compress == "h264"
        )
        self._index_listings: dict[str, dict[str, object]] = {
            name: {"dtype": dtype, "shape": [1], "names": None}
            for name, dtype in INDEX_COLUMNS.items()
        }
        # These grow with each episode that is written.
        self._task_indices: dict[str, int] = {}
        self._statistics: dict[str, Statistics] = {}
        self._episode_table: list[dict[str, object]] = []
        self._frame_count = 0

    def write_dataset(self, root: Path, episodes: EpisodeList | None, progress: bool) -> None:
        """Writes a whole dataset into the new folder `root`: its tables, videos and ``meta``."""
        with self._buffer.frozen(), contextlib.ExitStack() as stack:
            chosen = self._prepare(episodes)
            data = stack.enter_context(contextlib.closing(files.DataFiles(root)))
            videos = {}
            for feature in self._features:
                if feature.is_video:
                    video = VideoFiles(root, feature, self._fps, self._h264_settings)
                    videos[feature.name] = stack.enter_context(contextlib.closing(video))
            for steps in tqdm(chosen, "LeRobot", unit="episode", disable=not progress):
                index_columns = self._make_index_columns(steps)
                location: dict[str, object] = dict(data.begin_episode())
                self._write_rows(data, steps, index_columns)
                for video in videos.values():
                    location |= video.add_episode(steps)
                self._add_to_episode_table(steps, index_columns, location)
        for feature in self._features:
            if feature.is_video:
                feature.listing["info"] |= videos[feature.name].info
        paths = {"data_path": files.DATA_PATH, "video_path": files.VIDEO_PATH if videos else None}
        self._write_meta(root / "meta", paths)

    def write_meta_only(self, folder: Path, edits: int, progress: bool) -> None:
        """Writes into `folder` a ``meta`` that says where the frames are in the buffer itself.

        `edits` is the number of edits that the buffer's folder has had.
        """
        for steps in tqdm(self._prepare(None), "LeRobot", unit="episode", disable=not progress):
            location = {
                lerobot_format.ENV_ID_COLUMN: steps.env,
                lerobot_format.POSITION_COLUMN: int(steps.positions[0]),
            }
            self._add_to_episode_table(steps, self._make_index_columns(steps), location)
        for feature in self._features:
            feature.listing[lerobot_format.FIELD_KEY] = feature.path
        self._index_listings["task_index"][lerobot_format.TASK_FIELD_KEY] = self._task_field
        self._index_listings["index"][lerobot_format.EDITS_KEY] = edits
        self._write_meta(folder, {"storage_format": lerobot_format.STORAGE_FORMAT})

    def _prepare(self, episodes: EpisodeList | None) -> list[Rows]:
        """Returns the steps of each episode to write, and sets up what depends on all of them.

        If none of them terminated, that flag says nothing, and so it becomes no feature.
        """
        engine = self._buffer.internals.engine
        all_steps = [episode.steps(engine) for episode in list_stored_episodes(engine, episodes)]
        chosen = [steps for steps in all_steps if steps.length]
        if not chosen:
            raise NotEnoughDataError("there is no episode to write")
        if not any(self._has_terminated(steps) for steps in chosen):
            self._features = [each for each in self._features if each.path != self._terminated_path]
        total_steps = sum(steps.length for steps in chosen)
        names = [feature.name for feature in self._features if not feature.is_text]
        self._statistics = {name: Statistics(total_steps) for name in [*names, *INDEX_COLUMNS]}
        return chosen

    def _has_terminated(self, steps: Rows) -> bool:
        last_step = steps.select(slice(-1, None))
        return bool(last_step.read_leaf(self._terminated_path)[0])

    def _make_index_columns(self, steps: Rows) -> dict[str, Array]:
        """Returns the `INDEX_COLUMNS` of the next episode, and numbers any new task of it."""
        texts: Iterable[str | None] = [self._task] * steps.length
        if self._task_field:
            texts = steps.read_leaf(self._task_field)
        frames = np.arange(steps.length, dtype=np.int64)
        columns = {
            "timestamp": frames / float(self._fps),
            "frame_index": frames,
            "episode_index": np.full_like(frames, len(self._episode_table)),
            "index": self._frame_count + frames,
            "task_index": [self._index_of_task(text) for text in texts],
        }
        return {name: np.asarray(values, INDEX_COLUMNS[name]) for name, values in columns.items()}

    def _index_of_task(self, text: str | None) -> int:
        """Returns the number of a task. One that has not been seen yet gets the next."""
        assert text is not None
        if text not in self._task_indices:
            try:
                text.encode()
            except UnicodeEncodeError:
                raise InvalidValueError(
                    f"the task {text!r:.80} is no valid Unicode: pass task="
                ) from None
            self._task_indices[text] = len(self._task_indices)
        return self._task_indices[text]

    def _write_rows(
        self, data: files.DataFiles, steps: Rows, index_columns: Mapping[str, Array]
    ) -> None:
        """Writes every feature of an episode but its videos."""
        features = [feature for feature in self._features if not feature.is_video]
        row_bytes = sum(feature.row_bytes for feature in features)
        for chunk in steps.in_chunks(row_bytes):
            frames = chunk.positions - steps.positions[0]
            columns = {feature.name: files.column_of(feature, chunk) for feature in features}
            for name, values in index_columns.items():
                columns[name] = files.numbers_column(values[frames])
            data.write(columns)

    def _add_to_episode_table(
        self, steps: Rows, index_columns: Mapping[str, Array], location: Mapping[str, object]
    ) -> None:
        """Lists an episode with its statistics. `location` has the columns that say where it is."""
        all_tasks = list(self._task_indices)
        own_task_indices = dict.fromkeys(index_columns["task_index"].tolist())
        row = {
            "episode_index": len(self._episode_table),
            "tasks": [all_tasks[index] for index in own_task_indices],
            "length": steps.length,
            "dataset_from_index": self._frame_count,
            "dataset_to_index": self._frame_count + steps.length,
            **location,
        }
        samples = {name: Samples(values[:, None]) for name, values in index_columns.items()}
        for feature in self._features:
            if not feature.is_text:
                samples[feature.name] = samples_of(feature, steps)
        for name, values in samples.items():
            statistics = self._statistics[name].add_episode(values, steps.length)
            row |= {f"stats/{name}/{key}": value for key, value in statistics.items()}
        self._episode_table.append(row)
        self._frame_count += steps.length

    def _write_meta(self, folder: Path, storage: Mapping[str, str | None]) -> None:
        """Writes ``meta``. `storage` has the items of its info that say how frames are stored."""
        listings = {feature.name: feature.listing for feature in self._features}
        info = {
            "codebase_version": "v3.0",
            "robot_type": self._metadata.get("robot_type"),
            "fps": as_json_number(self._fps),
            "total_episodes": len(self._episode_table),
            "total_frames": self._frame_count,
            "total_tasks": len(self._task_indices),
            "splits": {"train": f"0:{len(self._episode_table)}"},
            "chunks_size": files.FILES_IN_A_CHUNK,
            "data_files_size_in_mb": files.DATA_MEGABYTES,
            "video_files_size_in_mb": files.VIDEO_MEGABYTES,
            **storage,
            "features": listings | self._index_listings,
        }
        totals = {name: statistics.total() for name, statistics in self._statistics.items()}
        files.write_meta(folder, info, totals, list(self._task_indices), self._episode_table)


def _choose_task_field(
    record: Record, exclude: Sequence[str], task: str | None, task_field: str | None
) -> str | None:
    """Returns the path of the text that gives each frame its task, or None if `task` is for all."""
    texts = [path for path in record.paths if isinstance(record.spec_at(path), TextSpec)]
    if task_field is None and TASK in texts and TASK not in as_path_list(exclude):
        task_field = TASK
    if task_field is None:
        if not isinstance(task, str):
            raise InvalidValueError(
                'every frame of a LeRobot dataset has a task: pass a text, such as task="stack the '
                f'cups", or task_field= with one of the text fields {texts}'
            )
        return None
    if task_field not in texts:
        raise FieldError(f"task_field must be one of the text fields {texts}, got {task_field!r}")
    if task is not None:
        raise InvalidValueError(
            f"task= would replace the texts of the field {task_field!r}: leave it out, or pass "
            f"exclude=[{task_field!r}] with it"
        )
    return task_field


def _as_frame_rate(fps: object) -> Fraction:
    if fps is None:
        raise InvalidValueError(
            'LeRobot needs the steps in a second: pass fps=, or set metadata["fps"]'
        )
    rate = as_number("fps", fps, _MIN_FPS)
    if rate > _MAX_FPS:
        raise InvalidValueError(f"fps must be at most {_MAX_FPS:,}, got {fps!r:.80}")
    return Fraction(rate).limit_denominator(_LARGEST_FPS_DENOMINATOR)
