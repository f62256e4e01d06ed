"""The features of a LeRobot dataset that are pictures: videos, depth videos and single images."""

import abc
import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from alfbuf.byte_specs import CompressedSpec
from alfbuf.datasets.importers import stills, videos
from alfbuf.datasets.importers.lerobot_meta import Meta, info_of, is_depth
from alfbuf.errors import FormatError
from alfbuf.specs import TensorSpec
from alfbuf.store.objects import Encoded, object_array
from alfbuf.system.memory import Array
from alfbuf.video.depth import DepthScale


class Choices(NamedTuple):
    """What the caller asked for.

    Attributes:
        keeps_bytes: whether pictures stay encoded, where they can.
        size: their new height and width, if they get any.
        tolerance: the most seconds between a row's time and its frame's.
    """

    keeps_bytes: bool
    size: tuple[int, int] | None
    tolerance: float


class Rows(NamedTuple):
    """Some rows of a data file: their episodes' indices, their times, and their columns."""

    episodes: Array
    times: Array
    columns: Any


class Camera(abc.ABC):
    """Reads one feature.

    Attributes:
        codec: what its pictures are stored with if they come as pixels, and no codec was named.
    """

    codec: str

    def __init__(self, meta: Meta, key: str, choices: Choices) -> None:
        self._meta = meta
        self._key = key
        self._choices = choices

    @abc.abstractmethod
    def read(self, rows: Rows) -> Array | Encoded: ...

    def _moments(self, rows: Rows) -> Iterator[tuple[Path, float, float]]:
        """For each row: its video, its time in there, and how near to that its frame must be."""
        episodes = rows.episodes.tolist()
        places = {index: self._meta.video(self._key, index) for index in set(episodes)}
        for index, time in zip(episodes, rows.times, strict=True):
            path, start = places[index]
            # Late in a long episode, float32 itself is coarser than the tolerance.
            rounding = float(np.spacing(np.float32(time)))
            yield path, start + float(time), self._choices.tolerance + rounding

    def _resized(self, image: Array) -> Array:
        return stills.resized(image, self._choices.size) if self._choices.size else image


class _Video(Camera):
    codec = "h264"

    def __init__(self, meta: Meta, key: str, choices: Choices, reader: videos.PixelReader) -> None:
        super().__init__(meta, key, choices)
        self._reader = reader

    def read(self, rows: Rows) -> Array:
        size = self._choices.size
        return np.stack([self._reader.image(*moment, size) for moment in self._moments(rows)])


class _DepthVideo(_Video):
    codec = "zstd"

    def read(self, rows: Rows) -> Array:
        scale = DepthScale.from_info(info_of(self._meta.features[self._key]))
        levels = [self._reader.depth_levels(*moment)[..., None] for moment in self._moments(rows)]
        return scale.to_metres(np.stack([*map(self._resized, levels)]))


class _Packets(Camera):
    codec = "h264"

    def __init__(
        self, meta: Meta, key: str, choices: Choices, reader: videos.PacketReader, files: list[Path]
    ) -> None:
        super().__init__(meta, key, choices)
        self._reader = reader
        self._spec = videos.spec_for_packets(files)

    def read(self, rows: Rows) -> Encoded:
        frames = [self._reader.nearest(*moment).as_values() for moment in self._moments(rows)]
        return Encoded(self._spec, object_array(frames, (-1,)))


class _Images(Camera):
    codec = "zstd"
    _is_first = True
    _spec: CompressedSpec | None = None

    def read(self, rows: Rows) -> Array | Encoded:
        cells = rows.columns[self._key].to_pylist()
        images = [cell["bytes"] or self._meta.inside(cell["path"]).read_bytes() for cell in cells]
        if self._is_first and self._choices.keeps_bytes:
            pixels = stills.decoded(images[0])
            self._spec = stills.spec_that_keeps(images[0], TensorSpec(pixels.shape, pixels.dtype))
        self._is_first = False
        if self._spec:
            return stills.kept(images, self._spec, self._key)
        return np.stack([self._resized(stills.decoded(data)) for data in images])


def open_camera(
    meta: Meta, key: str, episodes: Iterable[int], choices: Choices, stack: contextlib.ExitStack
) -> Camera:
    """For a feature of the dtype "video" or "image". `stack` gets what has to be closed."""
    feature = meta.features[key]
    if feature["dtype"] == "image":
        return _Images(meta, key, choices)
    files = {meta.video(key, index)[0]: index for index in episodes}
    for file, index in files.items():
        if not file.is_file():
            raise FormatError(
                f"the video of episode {index} is missing: {str(file)!r}. "
                f"exclude=[{key!r}] leaves that camera out"
            )
    if choices.keeps_bytes and files and not is_depth(feature):
        packets = stack.enter_context(contextlib.closing(videos.PacketReader()))
        return _Packets(meta, key, choices, packets, [*files])
    pixels = stack.enter_context(contextlib.closing(videos.PixelReader()))
    return (_DepthVideo if is_depth(feature) else _Video)(meta, key, choices, pixels)
