"""Encoding one camera's frames: colours as H.264 with no delay, and depths without loss."""

import itertools
from collections.abc import Iterable, Iterator
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from alfbuf.byte_specs import CompressedSpec
from alfbuf.video.depth import DEPTH_PIXELS
from alfbuf.video.ffmpeg import Converter, Packet, av
from alfbuf.video.frames import Frame

# x264 weighs quality by the frame rate. With this one fixed, a crf means the same in any buffer.
_FRAME_RATE = 30


class Encoder:
    """Encodes one camera's images as H.264. Each image gives its packet at once.

    It starts no thread, and only one thread at a time may use it.
    """

    def __init__(self, spec: CompressedSpec) -> None:
        height, width, _ = spec.shape
        self._block_length = spec.block
        self._packets: tuple[bytes, ...] = ()  # those of the current block
        self._frames_encoded = 0
        self._converter = Converter()
        # Colour at half the resolution needs even sides.
        self._pixel_format = "yuv444p" if height % 2 or width % 2 else "yuv420p"
        self._context = _new_context("libx264", height, width, self._pixel_format)
        self._context.options = {
            "crf": str(dict(spec.settings)["crf"]),
            "preset": "veryfast",
            # A network gains nothing from what flatters the eye, and it needs the colours too.
            "tune": "psnr,fastdecode,zerolatency",
            "forced-idr": "1",
            "x264-params": "keyint=infinite:scenecut=0:chroma-qp-offset=-2:log=-1",
        }

    def end_block(self) -> None:
        """Makes the next frame a key frame."""
        self._packets = ()

    def encode(self, image: NDArray[np.uint8]) -> Frame:
        """Encodes the next RGB image ``[height, width, 3]``. A full block is ended first."""
        if len(self._packets) == self._block_length:
            self.end_block()
        pixels = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(image), "rgb24")
        frame = self._converter.convert(pixels, self._pixel_format)
        frame.pts = self._frames_encoded
        types = av.video.frame.PictureType
        frame.pict_type = types.P if self._packets else types.I
        (packet,) = self._context.encode(frame)
        self._frames_encoded += 1
        distance = len(self._packets)
        self._packets = (*self._packets, bytes(packet))
        return Frame("h264", distance, self._packets, own_packet=distance)


def encode_depth(images: Iterable[NDArray[np.uint16]]) -> Iterator[Frame]:
    """Encodes one or more images ``[height, width]`` of 12-bit levels as lossless HEVC."""
    packets: tuple[bytes, ...] = ()
    for packet in _depth_packets(iter(images)):
        if packet.is_keyframe:
            packets = ()
        distance = len(packets)
        packets = (*packets, bytes(packet))
        yield Frame("hevc", distance, packets, own_packet=distance)


def _depth_packets(images: Iterator[NDArray[np.uint16]]) -> Iterator[Packet]:
    """Yields a packet for each image. Every second one is a key frame."""
    first = next(images)
    height, width = first.shape
    context = _new_context("libx265", height, width, DEPTH_PIXELS)
    context.options = {
        "preset": "ultrafast",
        "x265-params": "lossless=1:keyint=2:bframes=0:open-gop=0:info=0:log-level=none",
    }
    for count, image in enumerate(itertools.chain([first], images)):
        frame = av.VideoFrame(width, height, DEPTH_PIXELS)
        plane = frame.planes[0]
        padded = np.zeros((height, plane.line_size // 2), "<u2")  # FFmpeg pads each line
        padded[:, :width] = image
        plane.update(padded.tobytes())
        frame.pts = count
        yield from context.encode(frame)
    yield from context.encode(None)


def _new_context(encoder: str, height: int, width: int, pixel_format: str) -> av.VideoCodecContext:
    """Returns one of FFmpeg's encoders, which uses no thread of its own and is not yet open."""
    context = av.CodecContext.create(encoder, "w")
    assert isinstance(context, av.VideoCodecContext)
    context.height = height
    context.width = width
    context.pix_fmt = pixel_format
    context.framerate = Fraction(_FRAME_RATE)
    context.time_base = Fraction(1, _FRAME_RATE)
    context.thread_count = 1
    return context
