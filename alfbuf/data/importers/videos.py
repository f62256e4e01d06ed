"""The frames of an mp4 file, by their times."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from alfbuf.data.importers.source import reading
from alfbuf.errors import FormatError
from alfbuf.extras import needs_extra
from alfbuf.system.memory import Array

_SEEK_SECONDS = 2  # to a nearer frame, decoding on is quicker than seeking


class Camera:
    """Reads from one video after another. It is quickest if the times rise."""

    def __init__(self) -> None:
        with needs_extra("lerobot"):
            import av

        self._converter = av.video.reformatter.VideoReformatter()  # each new one is slow at first
        self._path: Path | None = None
        self._container: Any = None
        self._frames: Iterator[Any] = iter(())
        self._current: Any = None
        self._upcoming: Any = None

    def frame(self, path: Path, time: float, tolerance: float) -> Array:
        """The frame that is nearest to `time`, as RGB uint8 ``[height, width, 3]``."""
        import av

        with reading(path):
            try:
                self._move_to(path, time, tolerance)
            except av.FFmpegError as error:
                raise OSError(error.strerror) from error
            if self._current is None or not abs(self._current.time - time) <= tolerance:
                nearest = "none" if self._current is None else f"{self._current.time:.5f} s"
                raise FormatError(
                    f"{path} has no frame at {time:.5f} s; the nearest is {nearest}. It is "
                    "truncated, or out of step with the rows: tolerance_s= says what is near enough"
                )
            pixels = self._current.format
            if len(pixels.components) == 1 and pixels.components[0].bits > 8:
                raise FormatError(
                    f"{path} holds {pixels.name}, as a depth video does, and uint8 would lose "
                    "most of it: exclude= can leave its camera out"
                )
            image: Array = self._converter.reformat(self._current, format="rgb24").to_ndarray()
        return image

    def close(self) -> None:
        if self._container is not None:
            self._container.close()
        self._path = self._container = self._current = self._upcoming = None

    def _move_to(self, path: Path, time: float, tolerance: float) -> None:
        import av

        if path != self._path:
            self.close()
            # Left to guess, FFmpeg would take a playlist too, and open whatever that names.
            self._container, self._path = av.open(f"file:{path}", format="mp4"), path
        if self._current is None or not -tolerance <= time - self._current.time <= _SEEK_SECONDS:
            stream = self._container.streams.video[0]
            self._container.seek(int(max(time - tolerance, 0) / stream.time_base), stream=stream)
            self._frames = self._container.decode(stream)
            self._current, self._upcoming = next(self._frames, None), next(self._frames, None)
        while self._upcoming is not None and self._upcoming.time - time < time - self._current.time:
            self._current, self._upcoming = self._upcoming, next(self._frames, None)
