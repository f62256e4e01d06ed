"""Frames as a video file."""

import itertools
import os
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from alfbuf.errors import InvalidValueError, ShapeError
from alfbuf.extras import needs_extra
from alfbuf.store.inputs import as_number
from alfbuf.system import files
from alfbuf.system.memory import Array

# The container, codec and pixel format for each suffix.
_FORMATS = {".mp4": ("mp4", "libx264", "yuv420p"), ".webm": ("webm", "libvpx-vp9", "yuv420p")}


def write_video(path: str | Path, frames: Iterable[Any], fps: float) -> None:
    """Writes an ``.mp4`` or ``.webm`` file, whole or not at all.

    Args:
        frames: uint8 ``[height, width, 3]`` in RGB, or ``[height, width]``. They are taken one at
            a time. The codecs need even sides, so an odd one gets its last row or column twice.
    """
    file = Path(path).expanduser()
    if file.suffix.lower() not in _FORMATS:
        raise InvalidValueError(f"a video's name ends in {' or '.join(_FORMATS)}, got {path!r}")
    if not file.parent.is_dir():
        raise InvalidValueError(f"cannot write {file}: there is no folder {file.parent}")
    rate = Fraction(as_number("fps", fps, 1e-3)).limit_denominator(1001)
    with needs_extra("video"):
        import av
    images = map(_as_image, frames)
    if (first := next(images, None)) is None:
        raise InvalidValueError("a video needs at least one frame")
    container, codec, pixels = _FORMATS[file.suffix.lower()]
    draft = file.with_name(f".{file.name}.{os.getpid()}.partial")
    try:
        # An open file, since FFmpeg would take a name with a colon for a URL.
        with open(draft, "wb") as output, av.open(output, "w", container) as video:
            stream: Any = video.add_stream(codec, rate)
            stream.height, stream.width, stream.pix_fmt = *first.shape[:2], pixels
            for image in itertools.chain([first], images):
                if image.shape != first.shape:
                    raise ShapeError(f"frames differ in size: {first.shape} and {image.shape}")
                video.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
            video.mux(stream.encode())
        files.replace(draft, file)
    finally:
        draft.unlink(missing_ok=True)


def _as_image(frame: Any) -> Array:
    image = np.asarray(frame)
    if image.ndim == 2:
        image = np.stack([image] * 3, -1)
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise ShapeError(
            "a frame is uint8 [height, width, 3] or [height, width], "
            f"got {image.dtype} {np.shape(frame)}"
        )
    return np.pad(image, [(0, image.shape[0] % 2), (0, image.shape[1] % 2), (0, 0)], "edge")
