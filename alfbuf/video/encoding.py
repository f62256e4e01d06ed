"""Encoding one camera's frames as H.264, with no delay."""

from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from alfbuf.byte_specs import CompressedSpec
from alfbuf.video.ffmpeg import Converter, av
from alfbuf.video.frames import Frame

# x264 weighs quality by the frame rate. With this one fixed, a crf means the same in any buffer.
_FRAME_RATE = 30


class Encoder:
    """Each image gives its packet at once. It starts no thread, and serves one at a time."""

    def __init__(self, spec: CompressedSpec) -> None:
        height, width, _ = spec.shape
        self._block = spec.block
        self._packets: tuple[bytes, ...] = ()
        self._count = 0
        self._converter = Converter()
        # Colour at half the resolution needs even sides.
        self._pixel_format = "yuv444p" if height % 2 or width % 2 else "yuv420p"
        context = av.CodecContext.create("libx264", "w")
        context.height = height
        context.width = width
        context.pix_fmt = self._pixel_format
        context.framerate = Fraction(_FRAME_RATE)
        context.time_base = Fraction(1, _FRAME_RATE)
        context.thread_count = 1
        context.options = {
            "crf": str(dict(spec.settings)["crf"]),
            "preset": "veryfast",
            "tune": "psnr,fastdecode,zerolatency",
            "forced-idr": "1",
            "x264-params": "keyint=infinite:scenecut=0",
        }
        self._context = context

    def end_block(self) -> None:
        """Makes the next frame a key frame."""
        self._packets = ()

    def encode(self, image: NDArray[np.uint8]) -> Frame:
        """`image` is RGB, ``[height, width, 3]``."""
        if len(self._packets) == self._block:
            self.end_block()
        pixels = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(image), "rgb24")
        frame = self._converter.convert(pixels, self._pixel_format)
        frame.pts = self._count
        types = av.video.frame.PictureType
        frame.pict_type = types.P if self._packets else types.I
        (packet,) = self._context.encode(frame)
        self._count += 1
        distance = len(self._packets)
        self._packets = (*self._packets, bytes(packet))
        return Frame("h264", distance, self._packets, own_packet=distance)
