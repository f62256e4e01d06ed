"""What one row of a video field holds.

A *block* is a key frame and the frames that are coded against it. A row names every packet of its
block that its frame needs, so it can be decoded whatever became of the rows before it. Each packet
is still stored once, since the rows share its bytes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from alfbuf.errors import FormatError

# The index of a codec in this list is stored, so new ones go at its end.
CODECS = ("h264", "av1", "hevc")

# The byte strings of one row: a header, and then the packets. A frame of zeros has neither.
Values = tuple[bytes, ...]

# Decoded frames, as RGB ``[..., height, width, 3]``.
Images = NDArray[np.uint8]

_HEADER_BYTES = 3  # the distance, the index of the codec, and the index of the frame's own packet


class Frame(NamedTuple):
    """One frame, still encoded.

    Attributes:
        codec: one of `CODECS`. H.264 and HEVC are in the form of their Annex B.
        distance: how many frames come before it in its block.
        packets: the packets of its block, in the order of decoding, up to the last that it needs.
        own_packet: the index of the packet that gives this frame. It is the last, unless the
            block's frames are shown in another order than they are decoded in.
    """

    codec: str
    distance: int
    packets: tuple[bytes, ...]
    own_packet: int

    def as_values(self) -> Values:
        """Returns the byte strings that a row stores for this frame."""
        header = bytes([self.distance, CODECS.index(self.codec), self.own_packet])
        return header, *self.packets

    @classmethod
    def from_values(cls, values: Sequence[bytes]) -> "Frame | None":
        """Returns the frame that a row's values stand for, or None for a frame of zeros.

        The empty values that pad a row are left out.

        Raises:
            FormatError: if the values make no frame.
        """
        if not any(values):
            return None
        header = values[0]
        packets = tuple(filter(None, values[1:]))
        if len(header) == _HEADER_BYTES:
            distance, codec_index, own_packet = header
            if codec_index < len(CODECS) and own_packet < len(packets):
                return cls(CODECS[codec_index], distance, packets, own_packet)
        raise FormatError("a stored video frame is damaged: its header makes no sense")
