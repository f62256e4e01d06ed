"""Putting stored frames into an mp4 file, without encoding them again."""

import io
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from alfbuf.errors import FormatError
from alfbuf.video.ffmpeg import av
from alfbuf.video.frames import Frame

# For each codec: FFmpeg's name for a bare stream of it, and what that has before its first packet.
_BARE_STREAMS = {"h264": ("h264", b""), "hevc": ("hevc", b""), "av1": ("obu", b"\x12\x00")}


class StreamKind(NamedTuple):
    """What the frames of one file have in common.

    Attributes:
        delay: how many frames ahead a player must decode, as they are shown in another order.
    """

    codec: str
    delay: int = 0

    def takes(self, other: "StreamKind") -> bool:
        return other.codec == self.codec and other.delay <= self.delay


def blocks_in(frames: Iterable[Frame]) -> Iterator[list[Frame]]:
    """The runs of frames in which each goes on from the one before it."""
    block: list[Frame] = []
    for frame in frames:
        if block and not _follows(frame, block[-1]):
            yield block
            block = []
        block.append(frame)
    if block:
        yield block


def _follows(frame: Frame, earlier: Frame) -> bool:
    shared = frame.packets[: len(earlier.packets)]
    return frame.distance == earlier.distance + 1 and shared == earlier.packets


def kind_of_stream(frames: Iterable[Frame | None]) -> StreamKind | None:
    """None unless the frames' packets make one video that shows just these frames."""
    blank = Frame("", distance=0, packets=(), own_packet=0)
    codecs = set()
    delay = 0
    for block in blocks_in(frame or blank for frame in frames):
        shown = [frame.own_packet for frame in block]
        if sorted(shown) != [*range(len(block[-1].packets))]:
            return None
        codecs.add(block[0].codec)
        delay = max(delay, *(packet - distance for distance, packet in enumerate(shown)))
    return StreamKind(codecs.pop(), delay) if len(codecs) == 1 else None


class Mp4File:
    """A new file with one video.

    Attributes:
        frames: how many it has so far.
        size: the bytes of their packets.
        pixel_format: FFmpeg's name for it, once there is a frame.
    """

    def __init__(self, path: Path, kind: StreamKind, fps: Fraction) -> None:
        self.kind = kind
        self.frames = 0
        self.size = 0
        self.pixel_format: str | None = None
        self._time_base = 1 / fps
        self._container = av.open(f"file:{path}", "w", "mp4", options={"movflags": "faststart"})
        self._stream: av.VideoStream | None = None

    def write(self, block: list[Frame]) -> None:
        """Takes the frames of a whole block, in the order in which they are shown."""
        try:
            self._write(block)
        except OSError:
            raise
        except av.FFmpegError as error:
            raise FormatError(f"a stored packet is damaged: {error.strerror}") from None

    def close(self) -> None:
        self._container.close()

    def _write(self, block: list[Frame]) -> None:
        packets = block[-1].packets
        self._stream = self._stream or self._new_stream(packets[0])
        shown_at = {frame.own_packet: distance for distance, frame in enumerate(block)}
        for index, data in enumerate(packets):
            packet = av.Packet(data)
            packet.stream = self._stream
            packet.time_base = self._time_base
            packet.pts = self.frames + shown_at[index]
            packet.dts = self.frames + index - self.kind.delay
            packet.duration = 1
            packet.is_keyframe = index == 0
            self._container.mux(packet)
            self.size += len(data)
        self.frames += len(block)

    def _new_stream(self, key_frame: bytes) -> av.VideoStream:
        """FFmpeg reads from the key frame what the file's header has to say of the codec."""
        bare_format, prefix = _BARE_STREAMS[self.kind.codec]
        with av.open(io.BytesIO(prefix + key_frame), "r", bare_format) as bare:
            template = bare.streams.video[0]
            self.pixel_format = template.pix_fmt
            stream = self._container.add_stream_from_template(template, opaque=True)
        stream.time_base = self._time_base
        return stream
