"""Writing one camera's mp4 files in a LeRobot dataset."""

from collections.abc import Iterator, Mapping
from fractions import Fraction
from pathlib import Path

from alfbuf.byte_specs import CompressedSpec, block_of, uncompressed
from alfbuf.datasets.exporters.episodes import Rows
from alfbuf.datasets.exporters.lerobot_features import Feature, FeatureKind
from alfbuf.datasets.exporters.lerobot_files import (
    VIDEO_MEGABYTES,
    VIDEO_PATH,
    file_indices,
    prepare_path,
)
from alfbuf.system.memory import Array
from alfbuf.video.depth import DepthScale
from alfbuf.video.encoding import Encoder, encode_depth
from alfbuf.video.frames import Frame
from alfbuf.video.muxing import Mp4File, StreamFormat, split_into_blocks, stream_format_of

_REENCODING_CRF = 16  # for frames that have been through a codec once, so they lose little more
_COMPRESSION_RATIO = 6  # a low guess at how much smaller a row's packets are than its pixels


class VideoFiles:
    """Writes one camera's videos. Each episode lies whole in one file.

    An episode keeps its stored packets if they make a video of just its steps. Otherwise its frames
    are encoded.

    Args:
        root: the dataset's folder.
        feature: the camera.
        fps: the frames in a second.
        h264_settings: `crf` and `block`, for the frames that have to be encoded.

    Attributes:
        info: what the feature's listing is to say of its videos, once an episode is written.
    """

    def __init__(
        self, root: Path, feature: Feature, fps: Fraction, h264_settings: Mapping[str, int]
    ) -> None:
        self._root = root
        self._feature = feature
        self._fps = fps
        self._h264_settings = h264_settings
        self._file_number = -1
        self._file: Mp4File | None = None
        self.info: dict[str, object] = {}

    def add_episode(self, steps: Rows) -> dict[str, float]:
        """Writes an episode's frames, and returns the columns that say in ``meta`` where."""
        stream_format, frames = self._frames_of(steps)
        file = self._file_for(stream_format)
        first_frame = file.frames
        for block in split_into_blocks(frames):
            file.write(block)
        if not self.info:
            self.info = self._info_of(file)
        location = {
            **file_indices(self._file_number),
            "from_timestamp": float(first_frame / self._fps),
            "to_timestamp": float(file.frames / self._fps),
        }
        return {f"videos/{self._feature.name}/{name}": value for name, value in location.items()}

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None

    def _frames_of(self, steps: Rows) -> tuple[StreamFormat, Iterator[Frame]]:
        """Returns the format that an episode's file needs, and the episode's encoded frames."""
        feature = self._feature
        if feature.kind is FeatureKind.DEPTH_VIDEO:
            scale = DepthScale.from_info(feature.listing["info"])
            levels = (scale.to_levels(image[..., 0]) for image in self._read_images(steps))
            return StreamFormat("hevc"), encode_depth(levels)

        settings = self._h264_settings
        is_stored_as_video = block_of(feature.spec) > 0
        if is_stored_as_video:
            # The packets are read twice, so that a long episode's are never all in memory.
            stream_format = stream_format_of(self._read_stored_frames(steps))
            if stream_format is not None:  # and then no frame is None
                return stream_format, filter(None, self._read_stored_frames(steps))
            settings = {"crf": _REENCODING_CRF, **settings}
        encoder = Encoder(CompressedSpec(uncompressed(feature.spec), "h264", **settings))
        return StreamFormat("h264"), (encoder.encode(image) for image in self._read_images(steps))

    def _read_images(self, steps: Rows) -> Iterator[Array]:
        for chunk in steps.in_chunks(self._feature.row_bytes):
            yield from chunk.read_leaf(self._feature.path)

    def _read_stored_frames(self, steps: Rows) -> Iterator[Frame | None]:
        for chunk in steps.in_chunks(self._feature.row_bytes // _COMPRESSION_RATIO):
            for values in chunk.read_encoded(self._feature.path):
                yield Frame.from_values(values)

    def _file_for(self, stream_format: StreamFormat) -> Mp4File:
        """Returns the open file, or a new one if that is full or cannot hold this format."""
        if self._file is not None:
            is_full = self._file.size >= VIDEO_MEGABYTES * 2**20
            if is_full or not self._file.format.can_hold(stream_format):
                self.close()
        if self._file is None:
            self._file_number += 1
            path = prepare_path(
                self._root, VIDEO_PATH, self._file_number, video_key=self._feature.name
            )
            self._file = Mp4File(path, stream_format, self._fps)
        return self._file

    def _info_of(self, file: Mp4File) -> dict[str, object]:
        height, width, channels = self._feature.spec.shape
        return {
            "video.height": height,
            "video.width": width,
            "video.channels": channels,
            "video.codec": file.format.codec,
            "video.pix_fmt": file.pixel_format,
            "video.fps": as_json_number(self._fps),
            "has_audio": False,
        }


def as_json_number(fraction: Fraction) -> int | float:
    """Returns an int for a whole number, and otherwise a float."""
    return int(fraction) if fraction.denominator == 1 else float(fraction)
