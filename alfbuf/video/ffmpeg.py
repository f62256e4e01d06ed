"""The import of PyAV, which is optional, and its conversion of pixels."""

from typing import Any, TypeAlias

from alfbuf.extras import needs_extra

with needs_extra("video"):
    import av

Packet: TypeAlias = "av.Packet[Any]"

# From PyAV 17 on, a converter starts threads unless told not to. A forked child lacks them.
_MAJOR_VERSION = int(av.__version__.partition(".")[0])
_ONE_THREAD: dict[str, Any] = {"threads": 1} if _MAJOR_VERSION >= 17 else {}


class Converter:
    """Gives frames another pixel format or size. Its first call is slow, so reuse it."""

    def __init__(self) -> None:
        self._reformatter = av.video.reformatter.VideoReformatter()

    def convert(
        self, frame: av.VideoFrame, pixel_format: str, size: tuple[int, int] | None = None
    ) -> av.VideoFrame:
        """Returns `frame` in `pixel_format`, and with the height and width `size` if given."""
        height, width = size or (None, None)
        method = "AREA" if size else None
        return self._reformatter.reformat(
            frame, width, height, pixel_format, interpolation=method, **_ONE_THREAD
        )


__all__ = ["Converter", "Packet", "av"]
