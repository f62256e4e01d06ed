"""Which of LeRobot's features each field of a buffer becomes."""

import enum
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from alfbuf.byte_specs import CompressedSpec, RaggedSpec, TextSpec, block_of
from alfbuf.datasets.importers.facts import at
from alfbuf.datasets.importers.lerobot_meta import IS_TERMINATION
from alfbuf.datasets.importers.source import without
from alfbuf.errors import InvalidValueError
from alfbuf.replay.episodes import Episodes
from alfbuf.specs import TensorSpec, dtype_name
from alfbuf.store.record import Record

TASK = "task"
# The columns that say where a frame lies, with their dtypes. The export works them out.
PLACES = {
    "timestamp": "float32",
    "frame_index": "int64",
    "episode_index": "int64",
    "index": "int64",
    "task_index": "int64",
}
LANGUAGE_COLUMNS = ("language_persistent", "language_events")

_MOST_AXES = 5
_NO_FOLDER_NAME = re.compile(r'[\\/:*?"<>|\x00-\x1f]|^[. ]*$')


class Kind(enum.Enum):
    NUMBERS = enum.auto()
    TEXT = enum.auto()
    LANGUAGE = enum.auto()
    IMAGE = enum.auto()
    VIDEO = enum.auto()
    DEPTH_VIDEO = enum.auto()


class Feature(NamedTuple):
    """One of a dataset's.

    Attributes:
        name: LeRobot's.
        path: that of the field that it is made of.
        listing: what ``meta/info.json`` says of it.
    """

    name: str
    path: str
    spec: TensorSpec
    kind: Kind
    listing: dict[str, Any]

    @property
    def is_video(self) -> bool:
        return self.kind in (Kind.VIDEO, Kind.DEPTH_VIDEO)


def features_of(
    record: Record,
    episodes: Episodes,
    metadata: Mapping[str, Any],
    exclude: Sequence[str],
    task_field: str | None,
    makes_videos: bool,
) -> list[Feature]:
    """All but the task's text, and the `truncated` flag, which an episode's end implies.

    Raises:
        InvalidValueError: if LeRobot has no place for a field that is not excluded.
    """
    kept = without(dict(zip(record.paths, record.specs, strict=True)), exclude, {})
    kept.pop(episodes.truncated or "", None)
    kept.pop(task_field or "", None)
    if str(metadata.get("format")).startswith("LeRobot"):  # so these are its own, and out of date
        kept = {path: spec for path, spec in kept.items() if path not in PLACES}
    renamed = {
        episodes.reward: "next.reward",
        episodes.terminated: "next.terminated" if "next.done" in kept else "next.done",
    }
    features = []
    for path, spec in kept.items():
        name = path if renamed.get(path, path) in kept else renamed[path]
        _require_place(name, path, spec)
        kind = _kind_of(name, spec, at(metadata, "depth", path, "levels"), makes_videos)
        names = at(metadata, "names", path)
        if isinstance(names, list) and spec.ndim == 1 and len(names) not in (1, spec.numel):
            raise InvalidValueError(
                f'metadata["names"] has {len(names)} names for the {spec.numel} values of {path!r}'
            )
        listing = _listing(kind, spec, names, at(metadata, "depth", path))
        if path == episodes.terminated:
            listing["info"] = {IS_TERMINATION: True}
        features.append(Feature(name, path, spec, kind, listing))
    return features


def _require_place(name: str, path: str, spec: TensorSpec) -> None:
    if name in (*PLACES, TASK):
        reason = "LeRobot keeps that name for a column of its own"
    elif _NO_FOLDER_NAME.search(name):
        reason = "a feature's name must be one that a folder can have"
    elif isinstance(spec, RaggedSpec) or spec.dtype.is_complex:
        reason = "LeRobot has no ragged or complex features"
    elif spec.ndim > _MOST_AXES or not spec.numel:
        reason = f"a feature has at least one value, and at most {_MOST_AXES} axes"
    else:
        return
    raise InvalidValueError(f"cannot write {path!r}: {reason}. exclude=[{path!r}] leaves it out")


def _kind_of(name: str, spec: TensorSpec, depth_levels: Any, makes_videos: bool) -> Kind:
    if isinstance(spec, TextSpec):
        return Kind.LANGUAGE if name in LANGUAGE_COLUMNS else Kind.TEXT
    if depth_levels and spec.dtype is torch.float32 and spec.shape[2:] == (1,):
        return Kind.DEPTH_VIDEO
    if spec.dtype is not torch.uint8 or spec.shape[2:] != (3,):
        return Kind.NUMBERS
    return Kind.VIDEO if makes_videos or block_of(spec) else Kind.IMAGE


def _listing(kind: Kind, spec: TensorSpec, names: Any, depth: Any) -> dict[str, Any]:
    shape = [*spec.shape] or [1]
    if kind is Kind.NUMBERS:
        dtype = "float32" if spec.dtype is torch.bfloat16 else dtype_name(spec.dtype)
        return {"dtype": dtype, "shape": shape, "names": names}
    if kind in (Kind.TEXT, Kind.LANGUAGE):
        return {"dtype": "string" if kind is Kind.TEXT else "language", "shape": [1], "names": None}
    listing = {
        "dtype": "image" if kind is Kind.IMAGE else "video",
        "shape": shape,
        "names": ["height", "width", "channels"],
    }
    if kind is Kind.DEPTH_VIDEO:
        return listing | {"info": {"is_depth_map": True, "depth_unit": "m", **depth["levels"]}}
    return listing | {"info": {"is_depth_map": False}}


def has_image_bytes(spec: TensorSpec) -> bool:
    """Whether each stored value is the file of an image."""
    return isinstance(spec, CompressedSpec) and spec.codec in ("jpeg", "png")
