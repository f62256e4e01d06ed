"""The frames of mp4 files by their times, as pixels or as the packets that they are stored in."""

import abc
import contextlib
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from alfbuf.byte_specs import LONGEST_BLOCK, CompressedSpec
from alfbuf.datasets.importers.error_context import reporting_damage
from alfbuf.errors import FormatError, InvalidValueError
from alfbuf.specs import TensorSpec
from alfbuf.system.memory import Array
from alfbuf.video.decoding import Decoder
from alfbuf.video.depth import DEPTH_PIXELS
from alfbuf.video.ffmpeg import Converter, Packet, av
from alfbuf.video.frames import CODECS, Frame

FrameT = TypeVar("FrameT")  # a frame in the form that a reader gives it

_READ_ON_SECONDS = 2  # up to a frame this far ahead, reading on is quicker than seeking
# An mp4 file keeps these codecs' parameters in its header. The filters put them into key frames.
# HEVC's units of type 39 are notes, among them 2 kB in which x265 lists its settings.
_BITSTREAM_FILTERS = {
    "h264": "h264_mp4toannexb",
    "hevc": "hevc_mp4toannexb,filter_units=remove_types=39",
}


class FrameRequest(NamedTuple):
    """Asks for the frame of a video that is at most `tolerance` seconds from `time`."""

    path: Path
    time: float
    tolerance: float


class _Timed(NamedTuple, Generic[FrameT]):
    """A frame, and the second of its video at which it is shown."""

    time: float
    frame: FrameT


class _VideoReader(abc.ABC, Generic[FrameT]):
    """Finds frames by their times, with one file open at a time. Rising times are quickest."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._container: av.container.InputContainer | None = None
        self._frames: Iterator[_Timed[FrameT]] = iter(())
        self._current: _Timed[FrameT] | None = None
        self._next: _Timed[FrameT] | None = None

    @abc.abstractmethod
    def _frames_of(self, path: Path, stream: av.VideoStream) -> Iterator[_Timed[FrameT]]:
        """Yields the frames in the order of their times, from the key frame that a seek found."""

    def nearest(self, path: Path, time: float, tolerance: float) -> FrameT:
        """Returns the frame of the video at `path` that is nearest to `time`, in seconds.

        Raises:
            FormatError: if the video is damaged, or has no frame within `tolerance` of `time`.
        """
        with _reporting_video_damage(path):
            self._move_to(path, time, tolerance)
        if self._current is None or not abs(self._current.time - time) <= tolerance:
            nearest = "none" if self._current is None else f"{self._current.time:.5f} s"
            raise FormatError(
                f"{path} has no frame at {time:.5f} s; the nearest is {nearest}. It is "
                "truncated, or out of step with the rows: tolerance_s= says what is near enough"
            )
        return self._current.frame

    def close(self) -> None:
        if self._container is not None:
            self._container.close()
        self._path = None
        self._container = None
        self._current = None
        self._next = None

    def _move_to(self, path: Path, time: float, tolerance: float) -> None:
        """Makes the frame that is nearest to `time` the current one."""
        if path != self._path or self._container is None:
            self.close()
            self._container = _open(path)
            self._path = path
        seconds_ahead = math.inf if self._current is None else time - self._current.time
        if not -tolerance <= seconds_ahead <= _READ_ON_SECONDS:
            stream = self._container.streams.video[0]
            assert stream.time_base
            self._container.seek(int(max(time - tolerance, 0) / stream.time_base), stream=stream)
            self._frames = self._frames_of(path, stream)
            self._current = next(self._frames, None)
            self._next = next(self._frames, None)
        while self._current and self._next:
            is_next_nearer = self._next.time - time < time - self._current.time
            if not is_next_nearer:
                break
            self._current = self._next
            self._next = next(self._frames, None)


class PixelReader(_VideoReader[av.VideoFrame]):
    """Gives the frames of any video as pixels."""

    def __init__(self) -> None:
        super().__init__()
        self._converter = Converter()

    def rgb(self, request: FrameRequest, size: tuple[int, int] | None) -> Array:
        """Returns a frame as uint8 ``[height, width, 3]``, resized to `size` if that is given."""
        frame = self.nearest(*request)
        _refuse_depth(request.path, frame.format)
        with _reporting_video_damage(request.path):
            return self._converter.convert(frame, "rgb24", size).to_ndarray()

    def depth_levels(self, request: FrameRequest) -> Array:
        """Returns a frame of a depth video as uint16 ``[height, width]``."""
        frame = self.nearest(*request)
        with _reporting_video_damage(request.path):
            return self._converter.convert(frame, DEPTH_PIXELS).to_ndarray()

    def _frames_of(self, path: Path, stream: av.VideoStream) -> Iterator[_Timed[av.VideoFrame]]:
        assert self._container
        return (_Timed(frame.time, frame) for frame in self._container.decode(stream))


class PacketReader(_VideoReader[Frame]):
    """Gives frames as a video field stores them, and decodes nothing."""

    def _frames_of(self, path: Path, stream: av.VideoStream) -> Iterator[_Timed[Frame]]:
        assert self._container
        return _encoded_frames(path, self._container, stream)


def spec_for_packets(paths: Iterable[Path]) -> CompressedSpec:
    """Returns the spec of a field that can take the packets of one or more videos as they are.

    Raises:
        InvalidValueError: if no field can.
        FormatError: if a video is damaged, or their frames differ in size.
    """
    sizes = set()
    longest_block = 1
    for path in paths:
        with _reporting_video_damage(path), _open(path) as container:
            stream = container.streams.video[0]
            if stream.format:
                _refuse_depth(path, stream.format)
            sizes.add((stream.height, stream.width))
            if len(sizes) > 1:
                raise FormatError(f"the frames of {path} differ in size from others: {sizes}")
            spec = CompressedSpec(TensorSpec((stream.height, stream.width, 3), "uint8"), "h264")
            frames = (timed.frame for timed in _encoded_frames(path, container, stream))
            first = next(frames, None)
            _require_decodable(path, first, spec)
            for frame in frames:
                longest_block = max(longest_block, len(frame.packets))
    return CompressedSpec(spec.spec, "h264", block=longest_block)


def _require_decodable(path: Path, frame: Frame | None, spec: TensorSpec) -> None:
    """Decodes a frame from its packets alone, as the buffer will.

    Otherwise a packet that needs more of its file's header would fail only once training reads it.
    """
    try:
        Decoder(*spec.shape[:2]).decode([frame], np.empty((1, *spec.shape), np.uint8))
    except FormatError as error:
        raise FormatError(
            f"{path} is truncated or damaged, or its packets cannot be decoded alone: {error}. "
            'Pass compress="h264" to encode its frames again'
        ) from None


def _encoded_frames(
    path: Path, container: av.container.InputContainer, stream: av.VideoStream
) -> Iterator[_Timed[Frame]]:
    """Yields the frames in the order in which they are shown, each with the packets it needs."""
    codec = stream.codec.canonical_name
    if codec not in CODECS:
        raise _cannot_copy(path, f"its codec is {codec!r}, and only {CODECS} can be kept")
    for block in _blocks(path, container, stream):
        times = [float(packet.pts * packet.time_base) for packet in block]  # type: ignore[operator]
        if min(times) < times[0]:
            raise _cannot_copy(path, "some of its frames depend on two key frames")
        packets = tuple(bytes(packet) for packet in block)
        order_shown = np.argsort(times, kind="stable").tolist()
        needed = 0  # a frame needs every packet that is decoded before it can be shown
        for distance, own_packet in enumerate(order_shown):
            needed = max(needed, own_packet + 1)
            yield _Timed(times[own_packet], Frame(codec, distance, packets[:needed], own_packet))


def _blocks(
    path: Path, container: av.container.InputContainer, stream: av.VideoStream
) -> Iterator[list[Packet]]:
    """Yields the packets from each key frame up to the next, in the order of decoding."""
    bitstream_filter = av.bitstream.BitStreamFilterContext(
        _BITSTREAM_FILTERS.get(stream.codec.canonical_name, "null"), stream
    )
    block: list[Packet] = []
    for stored in container.demux(stream):
        if stored.is_corrupt:
            raise FormatError(f"{path} is truncated or damaged: it ends inside a frame")
        if not stored.size:  # PyAV ends each stream with an empty packet
            continue
        for packet in bitstream_filter.filter(stored):
            packet.time_base = stream.time_base  # type: ignore[assignment]
            if packet.is_keyframe and block:
                yield block
                block = []
            block.append(packet)
            if len(block) > LONGEST_BLOCK:
                raise _cannot_copy(path, f"its key frames are over {LONGEST_BLOCK} frames apart")
    if block:
        yield block


def _cannot_copy(path: Path, reason: str) -> InvalidValueError:
    return InvalidValueError(
        f'the packets of {path} cannot be kept, since {reason}. Pass compress="h264" to encode '
        "its frames again"
    )


def _refuse_depth(path: Path, pixels: av.VideoFormat) -> None:
    """Raises if a video that is to be read as colours has one channel of more than 8 bits."""
    if len(pixels.components) == 1 and pixels.components[0].bits > 8:
        raise FormatError(
            f"{path} holds {pixels.name}, as a depth video does, but its dataset does not call it "
            "one, and uint8 would lose most of it: exclude= can leave its camera out"
        )


def _open(path: Path) -> av.container.InputContainer:
    # Left to guess, FFmpeg would take a playlist too, and open whatever that names.
    return av.open(f"file:{path}", format="mp4")


@contextlib.contextmanager
def _reporting_video_damage(path: Path) -> Iterator[None]:
    """Does what `reporting_damage` does, also for FFmpeg's errors."""
    with reporting_damage(path):
        try:
            yield
        except av.FFmpegError as error:
            raise OSError(error.strerror) from error
