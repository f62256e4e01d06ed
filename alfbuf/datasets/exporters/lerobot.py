"""A buffer's episodes as a LeRobot dataset, v3.0."""

import contextlib
import json
from collections.abc import Iterable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from alfbuf.byte_specs import CompressedSpec, TextSpec
from alfbuf.datasets.exporters import lerobot_files as files
from alfbuf.datasets.exporters.lerobot_features import PLACES, TASK, Kind, features_of
from alfbuf.datasets.exporters.lerobot_rows import Steps
from alfbuf.datasets.exporters.lerobot_statistics import Samples, Statistics, samples_of
from alfbuf.datasets.exporters.lerobot_videos import VideoFiles, plain_number
from alfbuf.datasets.exporters.minari import episode_runs
from alfbuf.datasets.importers.lerobot_meta import STORAGE_FORMAT
from alfbuf.errors import FieldError, InvalidValueError, NotEnoughDataError
from alfbuf.replay.episodes import needs_episodes
from alfbuf.replay.listing import EpisodeList
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_number
from alfbuf.store.record import Record
from alfbuf.system.memory import Array

# What the `meta` of a buffer's own folder has beyond LeRobot's: for each feature its field, for
# "task_index" that of the tasks, for "index" the folder's count of edits, and each episode's place.
FIELD = "alfbuf_field"
TASK_FIELD = "alfbuf_task_field"
EDITS = "alfbuf_edits"
ENV_ID = "alfbuf/env_id"
POSITION = "alfbuf/position"


def is_our_meta(folder: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        info = json.loads((folder / "meta/info.json").read_bytes())
        return bool(info["storage_format"] == STORAGE_FORMAT)
    return False


class Export:
    """Checks the arguments of `to_lerobot`, and then writes once."""

    def __init__(
        self,
        buffer: ReplayBuffer,
        fps: float | None,
        exclude: Sequence[str],
        task: str | None,
        task_field: str | None,
        compress: str | None = None,
        **for_h264: int,
    ) -> None:
        layout = getattr(buffer, "episodes", None)
        if layout is None:
            raise needs_episodes("a LeRobot dataset")
        if compress not in (None, "copy", "h264"):
            raise InvalidValueError(f'compress must be None or "h264", got {compress!r:.80}')
        self._for_h264 = dict(for_h264)
        CompressedSpec(TensorSpec((2, 2, 3), "uint8"), "h264", **for_h264)  # refuses bad ones
        self._buffer = buffer
        self._terminated = layout.terminated
        self._metadata = dict(buffer.metadata)
        self._fps = _frame_rate(self._metadata.get("fps") if fps is None else fps)
        record = buffer.internals.store.record
        self._task = task
        self._task_field = _field_of_tasks(record, exclude, task, task_field)
        self._features = features_of(
            record, layout, self._metadata, exclude, self._task_field, compress == "h264"
        )
        self._place_listings: dict[str, dict[str, Any]] = {
            name: {"dtype": dtype, "shape": [1], "names": None} for name, dtype in PLACES.items()
        }
        self._task_indices: dict[str, int] = {}
        self._statistics: dict[str, Statistics] = {}
        self._episodes: list[dict[str, Any]] = []
        self._frames = 0

    def write_dataset(self, root: Path, episodes: EpisodeList | None, progress: bool) -> None:
        with self._buffer.frozen(), contextlib.ExitStack() as stack:
            chosen = self._choose(episodes)
            data = stack.enter_context(contextlib.closing(files.DataFiles(root)))
            videos = {
                feature.name: stack.enter_context(
                    contextlib.closing(VideoFiles(root, feature, self._fps, self._for_h264))
                )
                for feature in self._features
                if feature.is_video
            }
            for steps in tqdm(chosen, "LeRobot", unit="episode", disable=not progress):
                places = self._places_of(steps)
                location: dict[str, Any] = data.begin_episode()
                self._write_rows(data, steps, places)
                for video in videos.values():
                    location |= video.add_episode(steps)
                self._list_episode(steps, places, location)
        for feature in self._features:
            if feature.is_video:
                feature.listing["info"] |= videos[feature.name].info
        paths = {"data_path": files.DATA_PATH, "video_path": files.VIDEO_PATH if videos else None}
        self._write_meta(root / "meta", paths)

    def write_meta_alone(self, folder: Path, edits: int, progress: bool) -> None:
        for steps in tqdm(self._choose(None), "LeRobot", unit="episode", disable=not progress):
            location = {ENV_ID: steps.env, POSITION: int(steps.positions[0])}
            self._list_episode(steps, self._places_of(steps), location)
        for feature in self._features:
            feature.listing[FIELD] = feature.path
        self._place_listings["task_index"][TASK_FIELD] = self._task_field
        self._place_listings["index"][EDITS] = edits
        self._write_meta(folder, {"storage_format": STORAGE_FORMAT})

    def _choose(self, episodes: EpisodeList | None) -> list[Steps]:
        """The episodes' steps. Unless one of them terminated, that flag says nothing, and goes."""
        engine = self._buffer.internals.engine
        chosen = [
            Steps(
                engine, run.env, np.arange(run.first, run.stop - run.has_final_row, dtype=np.int64)
            )
            for run in episode_runs(engine.store, episodes)
            if run.stop - run.has_final_row > run.first
        ]
        if not chosen:
            raise NotEnoughDataError("there is no episode to write")
        last_steps = (steps._replace(positions=steps.positions[-1:]) for steps in chosen)
        if not any(last.values(self._terminated)[0] for last in last_steps):
            self._features = [each for each in self._features if each.path != self._terminated]
        total = sum(len(steps.positions) for steps in chosen)
        texts = (Kind.TEXT, Kind.LANGUAGE)
        names = [feature.name for feature in self._features if feature.kind not in texts]
        self._statistics = {name: Statistics(total) for name in [*names, *PLACES]}
        return chosen

    def _places_of(self, steps: Steps) -> dict[str, Array]:
        """The columns that LeRobot keeps for itself, for the next episode."""
        frames = np.arange(len(steps.positions), dtype=np.int64)
        texts: Iterable[Any] = [self._task] * len(frames)
        if self._task_field:
            texts = steps.values(self._task_field)
        known = self._task_indices
        columns = {
            "timestamp": frames / float(self._fps),
            "frame_index": frames,
            "episode_index": np.full_like(frames, len(self._episodes)),
            "index": self._frames + frames,
            "task_index": [known.setdefault(_as_task(text), len(known)) for text in texts],
        }
        return {name: np.asarray(values, PLACES[name]) for name, values in columns.items()}

    def _write_rows(self, data: files.DataFiles, steps: Steps, places: dict[str, Array]) -> None:
        features = [feature for feature in self._features if not feature.is_video]
        row_bytes = sum(each.spec.numel * each.spec.dtype.itemsize for each in features)
        for chunk in steps.in_chunks(row_bytes // 8):
            rows = chunk.positions - steps.positions[0]
            columns = {feature.name: files.column_of(feature, chunk) for feature in features}
            columns |= {name: files.numbers_column(each[rows]) for name, each in places.items()}
            data.write(columns)

    def _list_episode(
        self, steps: Steps, places: dict[str, Array], location: dict[str, Any]
    ) -> None:
        length = len(steps.positions)
        tasks = [*self._task_indices]
        episode = {
            "episode_index": len(self._episodes),
            "tasks": [tasks[index] for index in dict.fromkeys(places["task_index"].tolist())],
            "length": length,
            "dataset_from_index": self._frames,
            "dataset_to_index": self._frames + length,
            **location,
        }
        samples = {name: Samples(values[:, None]) for name, values in places.items()}
        for feature in self._features:
            if feature.name in self._statistics:
                samples[feature.name] = samples_of(feature, steps)
        for name, values in samples.items():
            statistics = self._statistics[name].add(values, length)
            episode |= {f"stats/{name}/{key}": value for key, value in statistics.items()}
        self._episodes.append(episode)
        self._frames += length

    def _write_meta(self, folder: Path, storage: dict[str, Any]) -> None:
        features = {feature.name: feature.listing for feature in self._features}
        info = {
            "codebase_version": "v3.0",
            "robot_type": self._metadata.get("robot_type"),
            "fps": plain_number(self._fps),
            "total_episodes": len(self._episodes),
            "total_frames": self._frames,
            "total_tasks": len(self._task_indices),
            "splits": {"train": f"0:{len(self._episodes)}"},
            "chunks_size": files.FILES_IN_A_CHUNK,
            "data_files_size_in_mb": files.DATA_MEGABYTES,
            "video_files_size_in_mb": files.VIDEO_MEGABYTES,
            **storage,
            "features": features | self._place_listings,
        }
        totals = {name: statistics.total() for name, statistics in self._statistics.items()}
        files.write_meta(folder, info, totals, [*self._task_indices], self._episodes)


def _field_of_tasks(
    record: Record, exclude: Sequence[str], task: str | None, task_field: str | None
) -> str | None:
    """The path of the text that gives each frame its task. None if `task` is that of all."""
    texts = [path for path in record.paths if isinstance(record.spec_at(path), TextSpec)]
    excluded = [exclude] if isinstance(exclude, str) else exclude
    if task_field is None and TASK in texts and TASK not in excluded:
        task_field = TASK
    if task_field is not None and task_field not in texts:
        raise FieldError(f"task_field must be one of the text fields {texts}, got {task_field!r}")
    if task_field is not None and task is not None:
        raise InvalidValueError(
            f"task= would replace the texts of the field {task_field!r}: leave it out, or pass "
            f"exclude=[{task_field!r}] with it"
        )
    if task_field is None and not isinstance(task, str):
        raise InvalidValueError(
            'every frame of a LeRobot dataset has a task: pass a text, such as task="stack the '
            f'cups", or task_field= with one of the text fields {texts}'
        )
    return task_field


def _frame_rate(fps: Any) -> Fraction:
    if fps is None:
        raise InvalidValueError(
            'LeRobot needs the steps in a second: pass fps=, or set metadata["fps"]'
        )
    rate = as_number("fps", fps, 1e-3)
    if rate > 1e5:
        raise InvalidValueError(f"fps must be at most 100,000, got {fps!r:.80}")
    return Fraction(rate).limit_denominator(1001)


def _as_task(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidValueError(f"the task {text!r:.80} is no valid Unicode: pass task=") from None
    return text
