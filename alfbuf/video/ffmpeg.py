"""PyAV, and its conversion of pixels."""

from typing import Any, TypeAlias

from alfbuf.extras import needs_extra

with needs_extra("video"):
    import av

Packet: TypeAlias = "av.Packet[Any]"

# From this release on, a converter starts threads unless told not to. A forked child lacks them.
_ONE_THREAD: dict[str, Any] = {"threads": 1} if int(av.__version__.split(".")[0]) >= 17 else {}


class Converter:
    """Gives frames another pixel format or size. It is slow at first, so keep it."""

    def __init__(self) -> None:
        self._reformatter = av.video.reformatter.VideoReformatter()

    def convert(
        self, frame: av.VideoFrame, pixel_format: str, size: tuple[int, int] | None = None
    ) -> av.VideoFrame:
        """`size` is the new height and width."""
        height, width = size or (None, None)
        method = "AREA" if size else None
        return self._reformatter.reformat(
            frame, width, height, pixel_format, interpolation=method, **_ONE_THREAD
        )


__all__ = ["Converter", "Packet", "av"]
