"""One camera's mp4 files in a LeRobot dataset."""

from collections.abc import Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

from alfbuf.byte_specs import CompressedSpec, block_of, uncompressed
from alfbuf.datasets.exporters.lerobot_features import Feature, Kind
from alfbuf.datasets.exporters.lerobot_files import (
    VIDEO_MEGABYTES,
    VIDEO_PATH,
    indices_of,
    new_file,
)
from alfbuf.datasets.exporters.lerobot_rows import Steps
from alfbuf.system.memory import Array
from alfbuf.video.depth import DepthScale
from alfbuf.video.encoding import Encoder, depth_frames
from alfbuf.video.frames import Frame
from alfbuf.video.muxing import Mp4File, StreamKind, blocks_in, kind_of_stream

_SECOND_CRF = 16  # for frames that have been through a codec once, so that they lose little more


class VideoFiles:
    """An episode lies in one file. It keeps its packets if they make a video of just its steps.

    Args:
        settings: of the codec, for frames that have to be encoded.
    """

    def __init__(
        self, root: Path, feature: Feature, fps: Fraction, settings: Mapping[str, int]
    ) -> None:
        self._settings = settings
        self._root = root
        self._feature = feature
        self._fps = fps
        self._number = -1
        self._file: Mp4File | None = None
        self.info: dict[str, Any] = {}

    def add_episode(self, steps: Steps) -> dict[str, Any]:
        """Gives the episode's columns that say where its frames lie."""
        kind, frames = self._frames_of(steps)
        file = self._file_for(kind)
        first = file.frames
        for block in blocks_in(frames):
            file.write(block)
        self.info = self.info or self._info_of(file)
        times = {"from_timestamp": first / self._fps, "to_timestamp": file.frames / self._fps}
        place = indices_of(self._number) | {name: float(time) for name, time in times.items()}
        return {f"videos/{self._feature.name}/{name}": value for name, value in place.items()}

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None

    def _frames_of(self, steps: Steps) -> tuple[StreamKind, Iterator[Frame]]:
        feature = self._feature
        if feature.kind is Kind.DEPTH_VIDEO:
            scale = DepthScale.from_info(feature.listing["info"])
            levels = (scale.to_levels(image[..., 0]) for image in self._images(steps))
            return StreamKind("hevc"), depth_frames(levels)
        is_encoded = block_of(feature.spec) > 0
        if is_encoded and (kind := kind_of_stream(self._stored_frames(steps))):
            return kind, filter(None, self._stored_frames(steps))
        settings = {"crf": _SECOND_CRF, **self._settings} if is_encoded else self._settings
        encoder = Encoder(CompressedSpec(uncompressed(feature.spec), "h264", **settings))
        return StreamKind("h264"), map(encoder.encode, self._images(steps))

    def _images(self, steps: Steps) -> Iterator[Array]:
        spec = self._feature.spec
        for chunk in steps.in_chunks(spec.numel * spec.dtype.itemsize // 8):
            yield from chunk.values(self._feature.path)

    def _stored_frames(self, steps: Steps) -> Iterator[Frame | None]:
        for chunk in steps.in_chunks(self._feature.spec.numel // 50):
            yield from map(Frame.from_values, chunk.encoded(self._feature.path))

    def _file_for(self, kind: StreamKind) -> Mp4File:
        is_full = self._file and self._file.size >= VIDEO_MEGABYTES * 2**20
        if self._file and (is_full or not self._file.kind.takes(kind)):
            self.close()
        if self._file is None:
            self._number += 1
            path = new_file(self._root, VIDEO_PATH, self._number, video_key=self._feature.name)
            self._file = Mp4File(path, kind, self._fps)
        return self._file

    def _info_of(self, file: Mp4File) -> dict[str, Any]:
        height, width, channels = self._feature.spec.shape
        return {
            "video.height": height,
            "video.width": width,
            "video.channels": channels,
            "video.codec": file.kind.codec,
            "video.pix_fmt": file.pixel_format,
            "video.fps": plain_number(self._fps),
            "has_audio": False,
        }


def plain_number(fraction: Fraction) -> int | float:
    return int(fraction) if fraction.denominator == 1 else float(fraction)
