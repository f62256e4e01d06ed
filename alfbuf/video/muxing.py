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


class StreamFormat(NamedTuple):
    """What the frames of one file have in common.

    Attributes:
        codec: one of `frames.CODECS`.
        delay: how many frames ahead a player must decode, if they are shown in another order.
    """

    codec: str
    delay: int = 0

    def can_hold(self, other: "StreamFormat") -> bool:
        """Returns whether a file of this format can also take frames that need `other`."""
        return other.codec == self.codec and other.delay <= self.delay


def split_into_blocks(frames: Iterable[Frame]) -> Iterator[list[Frame]]:
    """Yields the runs of frames in which each continues the block of the one before it."""
    block: list[Frame] = []
    for frame in frames:
        if block and not _follows(frame, block[-1]):
            yield block
            block = []
        block.append(frame)
    if block:
        yield block


def _follows(frame: Frame, earlier: Frame) -> bool:
    """Returns whether `frame` is the next after `earlier` in the same block."""
    shared = frame.packets[: len(earlier.packets)]
    return frame.distance == earlier.distance + 1 and shared == earlier.packets


def stream_format_of(frames: Iterable[Frame | None]) -> StreamFormat | None:
    """Returns the format of a file that takes the frames' packets as they are.

    Returns None if the packets make no video that shows just these frames. That is so if a block
    is not whole, if the codecs differ, or if a frame is one of zeros, which has no packet.
    """
    no_packet = Frame("", distance=0, packets=(), own_packet=0)
    codecs = set()
    delay = 0
    for block in split_into_blocks(frame or no_packet for frame in frames):
        shown_packets = [frame.own_packet for frame in block]
        if sorted(shown_packets) != list(range(len(block[-1].packets))):
            return None
        codecs.add(block[0].codec)
        for shown_at, decoded_at in enumerate(shown_packets):
            delay = max(delay, decoded_at - shown_at)
    return StreamFormat(codecs.pop(), delay) if len(codecs) == 1 else None


class Mp4File:
    """A new file with one video.

    Attributes:
        format: what all of its frames have in common.
        frames: the number of frames that have been written.
        size: the bytes of their packets.
        pixel_format: FFmpeg's name for the format of the pixels, once there is a frame.
    """

    def __init__(self, path: Path, stream_format: StreamFormat, fps: Fraction) -> None:
        self.format = stream_format
        self.frames = 0
        self.size = 0
        self.pixel_format: str | None = None
        self._time_base = 1 / fps
        self._container = av.open(f"file:{path}", "w", "mp4", options={"movflags": "faststart"})
        self._stream: av.VideoStream | None = None

    def write(self, block: list[Frame]) -> None:
        """Appends the frames of a whole block, which are in the order in which they are shown.

        Raises:
            FormatError: if a packet is damaged.
        """
        try:
            self._mux_packets(block)
        except OSError:  # such as a full disk, which PyAV raises as an FFmpegError too
            raise
        except av.FFmpegError as error:
            raise FormatError(f"a stored packet is damaged: {error.strerror}") from None

    def close(self) -> None:
        self._container.close()

    def _mux_packets(self, block: list[Frame]) -> None:
        packets = block[-1].packets
        if self._stream is None:
            self._stream = self._new_stream(packets[0])
        shown_at = {frame.own_packet: distance for distance, frame in enumerate(block)}
        for index, data in enumerate(packets):
            packet = av.Packet(data)
            packet.stream = self._stream
            packet.time_base = self._time_base
            packet.pts = self.frames + shown_at[index]
            packet.dts = self.frames + index - self.format.delay
            packet.duration = 1
            packet.is_keyframe = index == 0
            self._container.mux(packet)
            self.size += len(data)
        self.frames += len(block)

    def _new_stream(self, key_frame: bytes) -> av.VideoStream:
        """Adds the video's stream. FFmpeg reads the codec's parameters from the first key frame."""
        bare_format, prefix = _BARE_STREAMS[self.format.codec]
        with av.open(io.BytesIO(prefix + key_frame), "r", bare_format) as bare:
            template = bare.streams.video[0]
            self.pixel_format = template.pix_fmt
            stream = self._container.add_stream_from_template(template, opaque=True)
        stream.time_base = self._time_base
        return stream
