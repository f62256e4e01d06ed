"""Converting between a video field's images and the byte strings that its rows hold.

`frames.py` says what those byte strings, a row's *values*, are. The engine passes frames around in
two forms: as images, uint8 ``[..., height, width, 3]``, or still encoded, as an array of objects in
which each is the tuple of one row's values.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from alfbuf.byte_specs import CompressedSpec
from alfbuf.specs import TensorSpec
from alfbuf.video.frames import Frame, Images, Values

Objects = NDArray[np.object_]


class VideoCodec:
    """Encodes and decodes one video field. PyAV is imported only when the first of these is made.

    Attributes:
        new_encoder: makes an `Encoder` for the field.
    """

    def __init__(self, spec: TensorSpec) -> None:
        from alfbuf.video.decoding import Decoder
        from alfbuf.video.encoding import Encoder

        assert isinstance(spec, CompressedSpec)
        self._spec = spec
        self._values_in_row = 1 + spec.block  # a header, and at most a block of packets
        self._decoder = Decoder(height=spec.shape[0], width=spec.shape[1])
        self.new_encoder = functools.partial(Encoder, spec)

    def encode_as_key_frames(self, images: Images) -> list[bytes]:
        """Encodes each image as a key frame, which needs no other row's packets.

        Returns one flat list with the values of all rows. Each row is padded with empty values to
        the full number that a row has.
        """
        encoder = self.new_encoder()
        all_values: list[bytes] = []
        for image in images:
            encoder.end_block()
            values = encoder.encode(image).as_values()
            all_values += values
            all_values += [b""] * (self._values_in_row - len(values))
        return all_values

    def sizes(self, rows: Images | Objects) -> list[int]:
        """Estimates the bytes that each row would take, if they were written one after another.

        A packet that the row before has too is stored only once, and so does not count.
        """
        frames: list[Values]
        if rows.dtype.hasobject:
            frames = [values or () for values in rows]
        else:
            encoder = self.new_encoder()
            frames = [encoder.encode(image).as_values() for image in rows]
        sizes = []
        earlier_packets: Values = ()
        for values in frames:
            sizes.append(sum(len(value) for value in values if value not in earlier_packets))
            earlier_packets = values[1:]
        return sizes

    def empty_values_for(self, output: Images | Objects) -> Objects:
        """Returns an empty array ``[frames, values]``, to read the values for `output` into."""
        frames = output.size if output.dtype.hasobject else output.size // self._spec.numel
        return np.empty((frames, self._values_in_row), object)

    def deliver(self, values: Objects, output: Images | Objects) -> None:
        """Fills the contiguous `output` from the stored `values`, ``[frames, values]``.

        An output of uint8 gets the decoded images. One of objects gets each row's values.
        """
        rows = values.tolist()
        if output.dtype.hasobject:
            output.reshape(-1)[:] = np.fromiter(map(tuple, rows), object, len(rows))
            return
        images = output.view(np.uint8).reshape(-1, *self._spec.shape)
        self._decoder.decode([Frame.from_values(row) for row in rows], images)
