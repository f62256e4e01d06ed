"""Writes frames as a video file that a player can open."""

import itertools
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from alfbuf.errors import InvalidValueError, ShapeError
from alfbuf.extras import needs_extra
from alfbuf.formats import disk
from alfbuf.store.inputs import as_number
from alfbuf.system.memory import Array


class _VideoFormat(NamedTuple):
    """FFmpeg's names for a container and for the codec that is used in it."""

    container: str
    codec: str


_FORMATS_BY_SUFFIX = {
    ".mp4": _VideoFormat(container="mp4", codec="libx264"),
    ".webm": _VideoFormat(container="webm", codec="libvpx-vp9"),
}
_PIXEL_FORMAT = "yuv420p"
_MIN_FPS = 1e-3
_MAX_RATE_DENOMINATOR = 1001  # This allows for NTSC's rate of 30000/1001.


def write_video(path: str | Path, frames: Iterable[npt.ArrayLike], fps: float) -> None:
    """Writes a video file. It appears only once it is complete, and replaces any old one.

    Args:
        path: ends in ``.mp4`` or ``.webm``, and lies in a folder that exists.
        frames: uint8 images of one size, ``[height, width, 3]`` in RGB or ``[height, width]``.
            They are taken one at a time. The codecs need even sides, so a frame with an odd side
            gets its last row or column twice.
        fps: the frames a second.

    Raises:
        InvalidValueError: if `path` or `fps` cannot be used, or there are no frames.
        ShapeError: if a frame is not such an image.
        MissingExtraError: if the extra "video" is not installed.
    """
    file = Path(path).expanduser()
    video_format = _FORMATS_BY_SUFFIX.get(file.suffix.lower())
    if video_format is None:
        suffixes = " or ".join(_FORMATS_BY_SUFFIX)
        raise InvalidValueError(f"a video's name ends in {suffixes}, got {path!r}")
    if not file.parent.is_dir():
        raise InvalidValueError(f"cannot write {file}: there is no folder {file.parent}")
    rate = Fraction(as_number("fps", fps, _MIN_FPS)).limit_denominator(_MAX_RATE_DENOMINATOR)
    with needs_extra("video"):
        import av
    images = map(_as_rgb_with_even_sides, frames)
    first = next(images, None)
    if first is None:
        raise InvalidValueError("a video needs at least one frame")
    # FFmpeg must get an open file, because it would take a name with a colon for a URL.
    with disk.replacing(file) as output, av.open(output, "w", video_format.container) as video:
        stream = video.add_stream(video_format.codec, rate)
        assert isinstance(stream, av.video.stream.VideoStream)
        stream.height, stream.width, _ = first.shape
        stream.pix_fmt = _PIXEL_FORMAT
        for image in itertools.chain([first], images):
            if image.shape != first.shape:
                raise ShapeError(f"frames differ in size: {first.shape} and {image.shape}")
            video.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        video.mux(stream.encode())  # This flushes the encoder.


def _as_rgb_with_even_sides(frame: npt.ArrayLike) -> Array:
    image = np.asarray(frame)
    if image.ndim == 2:
        image = np.stack([image] * 3, -1)
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise ShapeError(
            "a frame is uint8 [height, width, 3] or [height, width], "
            f"got {image.dtype} {np.shape(frame)}"
        )
    height, width, _ = image.shape
    return np.pad(image, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
