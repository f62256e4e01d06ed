"""Between a video field's images and the values that its rows hold."""

import functools

import numpy as np
from numpy.typing import NDArray

from alfbuf.byte_specs import CompressedSpec
from alfbuf.specs import TensorSpec
from alfbuf.video.frames import Frame, Values

Images = NDArray[np.uint8]
Objects = NDArray[np.object_]


class VideoCodec:
    """For one field. PyAV is imported only when the first of these is made."""

    def __init__(self, spec: TensorSpec) -> None:
        from alfbuf.video.decoding import Decoder
        from alfbuf.video.encoding import Encoder

        assert isinstance(spec, CompressedSpec)
        self._spec = spec
        self._values_in_row = 1 + spec.block
        self._decoder = Decoder(height=spec.shape[0], width=spec.shape[1])
        self.new_encoder = functools.partial(Encoder, spec)

    def key_frames(self, images: Images) -> list[bytes]:
        """The values of one row after another, in which each image stands alone."""
        encoder = self.new_encoder()
        pieces: list[bytes] = []
        for image in images:
            encoder.end_block()
            values = encoder.encode(image).as_values()
            pieces += [*values, *[b""] * (self._values_in_row - len(values))]
        return pieces

    def sizes(self, rows: Images | Objects) -> list[int]:
        """About the bytes that each of some rows takes, if they are written one after another."""
        frames: list[Values]
        if rows.dtype.hasobject:
            frames = [values or () for values in rows]
        else:
            encoder = self.new_encoder()
            frames = [encoder.encode(image).as_values() for image in rows]
        return [
            sum(len(value) for value in values if value not in earlier[1:])
            for earlier, values in zip([(), *frames], frames, strict=False)
        ]

    def blank_for(self, output: Images | Objects) -> Objects:
        """An array ``[frames, values]`` for the stored values of the frames of `output`."""
        frames = output.size if output.dtype.hasobject else output.size // self._spec.numel
        return np.empty((frames, self._values_in_row), object)

    def deliver(self, values: Objects, output: Images | Objects) -> None:
        """Fills a contiguous `output` with images; or with tuples, if it holds objects."""
        rows = values.tolist()
        if output.dtype.hasobject:
            output.reshape(-1)[:] = np.fromiter(map(tuple, rows), object, len(rows))
            return
        images = output.view(np.uint8).reshape(-1, *self._spec.shape)
        self._decoder.decode([Frame.from_values(row) for row in rows], images)
