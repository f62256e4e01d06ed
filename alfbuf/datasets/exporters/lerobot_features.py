"""Which of LeRobot's features each field of a buffer becomes."""

import enum
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from alfbuf.byte_specs import RaggedSpec, TextSpec, block_of
from alfbuf.datasets.lerobot_format import INDEX_COLUMNS, IS_TERMINATION, TASK
from alfbuf.datasets.paths import drop_excluded, lookup
from alfbuf.errors import InvalidValueError
from alfbuf.replay.episodes import Episodes
from alfbuf.specs import TensorSpec, bytes_of, dtype_name
from alfbuf.store.record import Record

_LANGUAGE_COLUMNS = ("language_persistent", "language_events")
_MOST_AXES = 5
_BAD_FOLDER_NAME = re.compile(r'[\\/:*?"<>|\x00-\x1f]|^[. ]*$')


class FeatureKind(enum.Enum):
    """How LeRobot stores a feature. Videos have their own files, and the rest are in tables."""

    NUMBERS = enum.auto()
    TEXT = enum.auto()
    LANGUAGE = enum.auto()  # a list of messages for each frame, which a buffer holds as JSON text
    IMAGE = enum.auto()
    VIDEO = enum.auto()
    DEPTH_VIDEO = enum.auto()


class Feature(NamedTuple):
    """One feature of the dataset that is written.

    Attributes:
        name: its name in the dataset.
        path: the path of the buffer's leaf that it is made of.
        spec: the spec of that leaf.
        kind: how it is stored.
        listing: what ``meta/info.json`` says of it.
    """

    name: str
    path: str
    spec: TensorSpec
    kind: FeatureKind
    listing: dict[str, Any]

    @property
    def is_video(self) -> bool:
        return self.kind in (FeatureKind.VIDEO, FeatureKind.DEPTH_VIDEO)

    @property
    def is_text(self) -> bool:
        return self.kind in (FeatureKind.TEXT, FeatureKind.LANGUAGE)

    @property
    def row_bytes(self) -> int:
        """The size of one value when it is decoded."""
        return bytes_of(self.spec)


def features_of(
    record: Record,
    layout: Episodes,
    metadata: Mapping[str, object],
    exclude: Sequence[str],
    task_field: str | None,
    makes_videos: bool,
) -> list[Feature]:
    """Returns a feature for each leaf of a buffer that is not excluded.

    The task's text gets none, since LeRobot keeps that apart. Nor does the flag ``truncated``,
    which an episode's end implies.

    Args:
        record: the buffer's leaves.
        layout: the buffer's `episodes`.
        metadata: the buffer's. It may have the ``names`` of a field's values, and ``depth``.
        exclude: the paths of fields to leave out.
        task_field: the path of the task's text, if there is one.
        makes_videos: whether single images become videos too.

    Raises:
        InvalidValueError: if LeRobot has no place for a field that is not excluded.
    """
    specs = drop_excluded(dict(zip(record.paths, record.specs, strict=True)), exclude)
    unwritten = {layout.truncated, task_field}
    if str(metadata.get("format")).startswith("LeRobot"):
        unwritten.update(INDEX_COLUMNS)  # which came from the import, and may be out of date
    specs = {path: spec for path, spec in specs.items() if path not in unwritten}
    lerobot_names = {
        layout.reward: "next.reward",
        layout.terminated: "next.terminated" if "next.done" in specs else "next.done",
    }

    features = []
    for path, spec in specs.items():
        name = lerobot_names.get(path, path)
        if name in specs:  # a field that has the name already keeps it
            name = path
        _require_writable(name, path, spec)
        depth_levels = lookup(metadata, "depth", path, "levels")
        kind = _kind_of(name, spec, bool(depth_levels), makes_videos)
        listing = _listing_of(kind, spec, _value_names(metadata, path, spec), depth_levels)
        if path == layout.terminated:
            listing["info"] = {IS_TERMINATION: True}
        features.append(Feature(name, path, spec, kind, listing))
    return features


def _require_writable(name: str, path: str, spec: TensorSpec) -> None:
    """Raises unless LeRobot can hold the leaf at `path` as a feature with this name."""
    if name in (*INDEX_COLUMNS, TASK):
        reason = "LeRobot keeps that name for a column of its own"
    elif _BAD_FOLDER_NAME.search(name):
        reason = "a feature's name must be one that a folder can have"
    elif isinstance(spec, RaggedSpec) or spec.dtype.is_complex:
        reason = "LeRobot has no ragged or complex features"
    elif spec.ndim > _MOST_AXES or not spec.numel:
        reason = f"a feature has at least one value, and at most {_MOST_AXES} axes"
    else:
        return
    raise InvalidValueError(f"cannot write {path!r}: {reason}. exclude=[{path!r}] leaves it out")


def _value_names(metadata: Mapping[str, object], path: str, spec: TensorSpec) -> object:
    """Returns what the metadata calls the values of a leaf, such as a robot's joints, or None."""
    names = lookup(metadata, "names", path)
    if isinstance(names, list) and spec.ndim == 1 and len(names) not in (1, spec.numel):
        raise InvalidValueError(
            f'metadata["names"] has {len(names)} names for the {spec.numel} values of {path!r}'
        )
    return names


def _kind_of(
    name: str, spec: TensorSpec, has_depth_levels: bool, makes_videos: bool
) -> FeatureKind:
    if isinstance(spec, TextSpec):
        return FeatureKind.LANGUAGE if name in _LANGUAGE_COLUMNS else FeatureKind.TEXT
    channels = spec.shape[2] if spec.ndim == 3 else None
    if has_depth_levels and spec.dtype is torch.float32 and channels == 1:
        return FeatureKind.DEPTH_VIDEO
    if spec.dtype is torch.uint8 and channels == 3:
        is_video_already = block_of(spec) > 0
        return FeatureKind.VIDEO if makes_videos or is_video_already else FeatureKind.IMAGE
    return FeatureKind.NUMBERS


def _listing_of(
    kind: FeatureKind, spec: TensorSpec, names: object, depth_levels: Mapping[str, object]
) -> dict[str, Any]:
    """Returns a feature's listing. `names` is only for numbers, and `depth_levels` for depth."""
    if kind is FeatureKind.TEXT:
        return {"dtype": "string", "shape": [1], "names": None}
    if kind is FeatureKind.LANGUAGE:
        return {"dtype": "language", "shape": [1], "names": None}
    if kind is FeatureKind.NUMBERS:
        dtype = "float32" if spec.dtype is torch.bfloat16 else dtype_name(spec.dtype)
        return {"dtype": dtype, "shape": list(spec.shape) or [1], "names": names}
    info: dict[str, object] = {"is_depth_map": False}
    if kind is FeatureKind.DEPTH_VIDEO:
        info = {"is_depth_map": True, "depth_unit": "m", **depth_levels}
    return {
        "dtype": "image" if kind is FeatureKind.IMAGE else "video",
        "shape": list(spec.shape),
        "names": ["height", "width", "channels"],
        "info": info,
    }
