"""What one row of a video field holds.

A *block* is a key frame and the frames that are coded against it. A row names every packet of its
block that its frame needs, so it can be decoded whatever became of the rows before it. Each packet
is still stored once, since the rows share its bytes.
"""

from collections.abc import Sequence
from typing import NamedTuple

from alfbuf.errors import FormatError

# The place of a codec in this list is stored, so new ones go at its end.
CODECS = ("h264", "av1", "hevc")

# A frame as the engine takes it: a header, and then the packets. A frame of zeros has neither.
Values = tuple[bytes, ...]


class Frame(NamedTuple):
    """One frame, still encoded.

    Attributes:
        codec: one of `CODECS`. H.264 and HEVC are in the form of their Annex B.
        distance: how many frames come before it in its block.
        packets: those of its block, in the order of decoding, up to the last that it needs.
        own_packet: the index of the packet that gives this frame. It is the last, unless the
            block's frames are shown in another order than they are decoded in.
    """

    codec: str
    distance: int
    packets: tuple[bytes, ...]
    own_packet: int

    def as_values(self) -> Values:
        header = bytes([self.distance, CODECS.index(self.codec), self.own_packet])
        return header, *self.packets

    @classmethod
    def from_values(cls, values: Sequence[bytes]) -> "Frame | None":
        """None for a frame of zeros. Empty values at the end are left out.

        Raises:
            FormatError: if the values make no frame.
        """
        if not any(values):
            return None
        header = values[0]
        packets = tuple(filter(None, values[1:]))
        if len(header) != 3 or header[1] >= len(CODECS) or header[2] >= len(packets):
            raise FormatError("a stored video frame is damaged: its header makes no sense")
        return cls(CODECS[header[1]], distance=header[0], packets=packets, own_packet=header[2])
