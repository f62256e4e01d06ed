"""The features of a LeRobot dataset that are pictures: videos, depth videos and single images."""

import abc
import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from alfbuf.byte_specs import CompressedSpec
from alfbuf.datasets.importers import images, videos
from alfbuf.datasets.importers.lerobot_meta import Meta
from alfbuf.datasets.importers.lerobot_tables import TableRows
from alfbuf.datasets.importers.videos import FrameRequest
from alfbuf.datasets.lerobot_format import info_of, is_depth
from alfbuf.errors import FormatError
from alfbuf.specs import TensorSpec
from alfbuf.store.objects import Encoded, object_array
from alfbuf.system.memory import Array
from alfbuf.video.depth import DepthScale


class CameraOptions(NamedTuple):
    """How the caller wants the pictures.

    Attributes:
        keeps_bytes: whether pictures stay encoded, where they can.
        size: their new height and width, if they get any.
        tolerance: the most seconds between a row's time and its frame's.
    """

    keeps_bytes: bool
    size: tuple[int, int] | None
    tolerance: float


class Camera(abc.ABC):
    """Reads the pictures of one feature.

    Attributes:
        fallback_codec: stores the pictures if they are read as pixels, and the caller's
            ``compress=`` does not apply to them.
    """

    fallback_codec: str

    def __init__(self, meta: Meta, name: str, options: CameraOptions) -> None:
        self._meta = meta
        self._name = name
        self._options = options

    @abc.abstractmethod
    def read(self, rows: TableRows) -> Array | Encoded:
        """Returns the rows' pictures: ``[rows, height, width, channels]``, or still encoded."""

    def _frame_requests(self, rows: TableRows) -> Iterator[FrameRequest]:
        """Yields for each row where its frame is in the videos."""
        episodes = rows.episodes.tolist()
        video_of_episode = {each: self._meta.video_of(self._name, each) for each in set(episodes)}
        for episode, time in zip(episodes, rows.times, strict=True):
            video = video_of_episode[episode]
            # Late in a long episode, float32 itself is coarser than the tolerance.
            rounding = float(np.spacing(np.float32(time)))
            tolerance = self._options.tolerance + rounding
            yield FrameRequest(video.path, video.start_seconds + float(time), tolerance)

    def _resized(self, image: Array) -> Array:
        return images.resize(image, self._options.size) if self._options.size else image


class _DecodedVideo(Camera):
    """Reads a video as RGB pixels."""

    fallback_codec = "h264"

    def __init__(
        self, meta: Meta, name: str, options: CameraOptions, reader: videos.PixelReader
    ) -> None:
        super().__init__(meta, name, options)
        self._reader = reader

    def read(self, rows: TableRows) -> Array:
        size = self._options.size
        return np.stack([self._reader.rgb(request, size) for request in self._frame_requests(rows)])


class _DepthVideo(_DecodedVideo):
    """Reads a depth video as float32 metres, with one channel."""

    fallback_codec = "zstd"

    def read(self, rows: TableRows) -> Array:
        scale = DepthScale.from_info(info_of(self._meta.features[self._name]))
        levels = [
            self._resized(self._reader.depth_levels(request)[..., None])
            for request in self._frame_requests(rows)
        ]
        return scale.to_metres(np.stack(levels))


class _CopiedVideo(Camera):
    """Reads a video as its packets, which the buffer stores as they are."""

    fallback_codec = "h264"

    def __init__(
        self,
        meta: Meta,
        name: str,
        options: CameraOptions,
        reader: videos.PacketReader,
        files: list[Path],
    ) -> None:
        super().__init__(meta, name, options)
        self._reader = reader
        self._spec = videos.spec_for_packets(files)

    def read(self, rows: TableRows) -> Encoded:
        frames = [self._reader.nearest(*request) for request in self._frame_requests(rows)]
        return Encoded(self._spec, object_array([frame.as_values() for frame in frames], (-1,)))


class _SingleImages(Camera):
    """Reads an image file for each row. The first decides whether their bytes can be kept."""

    fallback_codec = "zstd"

    def __init__(self, meta: Meta, name: str, options: CameraOptions) -> None:
        super().__init__(meta, name, options)
        self._has_read = False
        self._spec_for_bytes: CompressedSpec | None = None

    def read(self, rows: TableRows) -> Array | Encoded:
        # A cell has either the bytes of a file, or the path of one.
        files = [
            cell["bytes"] or self._meta.checked_path(cell["path"]).read_bytes()
            for cell in rows.columns[self._name].to_pylist()
        ]
        if self._options.keeps_bytes and not self._has_read:
            first = images.decode(files[0])
            pixels = TensorSpec(first.shape, first.dtype)
            self._spec_for_bytes = images.spec_for_bytes(files[0], pixels)
        self._has_read = True
        if self._spec_for_bytes is not None:
            return images.as_encoded(files, self._spec_for_bytes, self._name)
        return np.stack([self._resized(images.decode(data)) for data in files])


def open_camera(
    meta: Meta,
    name: str,
    episodes: Iterable[int],
    options: CameraOptions,
    stack: contextlib.ExitStack,
) -> Camera:
    """Returns the reader for a feature of the dtype "video" or "image".

    It checks that the videos of `episodes` are there. `stack` gets what has to be closed.
    """
    listing = meta.features[name]
    if listing["dtype"] == "image":
        return _SingleImages(meta, name, options)
    episode_of_file = {meta.video_of(name, episode).path: episode for episode in episodes}
    for file, episode in episode_of_file.items():
        if not file.is_file():
            raise FormatError(
                f"the video of episode {episode} is missing: {str(file)!r}. "
                f"exclude=[{name!r}] leaves that camera out"
            )
    files = list(episode_of_file)
    if options.keeps_bytes and files and not is_depth(listing):
        packet_reader = stack.enter_context(contextlib.closing(videos.PacketReader()))
        return _CopiedVideo(meta, name, options, packet_reader, files)
    pixel_reader = stack.enter_context(contextlib.closing(videos.PixelReader()))
    if is_depth(listing):
        return _DepthVideo(meta, name, options, pixel_reader)
    return _DecodedVideo(meta, name, options, pixel_reader)
