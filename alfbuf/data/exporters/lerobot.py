"""A buffer's episodes as a LeRobot dataset, v3.0."""

import contextlib
import json
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from alfbuf.byte_specs import TextSpec
from alfbuf.data.exporters import lerobot_files as files
from alfbuf.data.exporters.lerobot_features import PLACES, TASK, Kind, features_of
from alfbuf.data.exporters.lerobot_rows import Steps
from alfbuf.data.exporters.lerobot_statistics import Samples, Statistics, samples_of
from alfbuf.data.exporters.lerobot_videos import VideoFiles, plain_number
from alfbuf.data.minari_export import episode_runs
from alfbuf.errors import InvalidValueError, NotEnoughDataError
from alfbuf.replay.episodes import needs_episodes
from alfbuf.replay.listing import EpisodeList
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.store.inputs import as_number
from alfbuf.system.memory import Array

# What the `meta` of a buffer's own folder has beyond LeRobot's: the name of its format, for each
# feature its field, and for each episode where it lies.
STORAGE_FORMAT = "alfbuf"
FIELD = "alfbuf_field"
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
        compress: str | None,
    ) -> None:
        layout = getattr(buffer, "episodes", None)
        if layout is None:
            raise needs_episodes("a LeRobot dataset")
        if compress not in (None, "copy", "h264"):
            raise InvalidValueError(f'compress must be None or "h264", got {compress!r:.80}')
        self._buffer = buffer
        self._terminated = layout.terminated
        self._metadata = dict(buffer.metadata)
        self._fps = _frame_rate(self._metadata.get("fps") if fps is None else fps)
        record = buffer.core_store.record
        self._features = features_of(record, layout, self._metadata, exclude, compress == "h264")
        has_tasks = TASK in record.indices and isinstance(record.spec_at(TASK), TextSpec)
        if not (isinstance(task, str) or (task is None and has_tasks)):
            raise InvalidValueError(
                "every frame of a LeRobot dataset has a task, and the buffer has no text field "
                '"task": pass a text, such as task="stack the cups"'
            )
        self._task = task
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
                    contextlib.closing(VideoFiles(root, feature, self._fps))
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

    def write_meta_alone(self, folder: Path, progress: bool) -> None:
        for steps in tqdm(self._choose(None), "LeRobot", unit="episode", disable=not progress):
            location = {ENV_ID: steps.env, POSITION: int(steps.positions[0])}
            self._list_episode(steps, self._places_of(steps), location)
        for feature in self._features:
            feature.listing[FIELD] = feature.path
        self._write_meta(folder, {"storage_format": STORAGE_FORMAT})

    def _choose(self, episodes: EpisodeList | None) -> list[Steps]:
        """The episodes' steps. Unless one of them terminated, that flag says nothing, and goes."""
        engine = self._buffer.core_engine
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
        texts = steps.values(TASK) if self._task is None else [self._task] * len(frames)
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
        for name, dtype in PLACES.items():
            features[name] = {"dtype": dtype, "shape": [1], "names": None}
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
            "features": features,
        }
        totals = {name: statistics.total() for name, statistics in self._statistics.items()}
        files.write_meta(folder, info, totals, [*self._task_indices], self._episodes)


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
