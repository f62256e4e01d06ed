"""The codecs of compressed fields. Each comes from a library, and works on one value at a time."""

import abc
import io
import threading
from collections.abc import Callable

import numpy as np
import torch

from alfbuf.byte_specs import CompressedSpec
from alfbuf.errors import FormatError
from alfbuf.extras import needs_extra
from alfbuf.specs import TensorSpec, bytes_of


class Codec(abc.ABC):
    """Compresses and decompresses the values of one field. Any thread may call it.

    Attributes:
        name: the codec's name, such as "lz4".
        size: the bytes of one value when it is not compressed.
    """

    def __init__(self, spec: CompressedSpec) -> None:
        self.name = spec.codec
        self.size = bytes_of(spec)
        self._settings = dict(spec.settings)

    @abc.abstractmethod
    def encode(self, value: bytes) -> bytes:
        """Compresses one value of `size` bytes."""

    def decode(self, encoded: bytes) -> bytes | bytearray:
        """Returns the `size` bytes of one value. No damage makes it take memory for more.

        Raises:
            FormatError: if `encoded` is damaged.
        """
        try:
            value = self._decode(encoded)
        except MemoryError:
            raise
        except Exception as error:  # Each library has its own classes of errors.
            raise FormatError(f"a stored {self.name} value is damaged: {error}") from None
        if len(value) != self.size:
            raise FormatError(f"a stored {self.name} value is damaged: its size is wrong")
        return value

    @abc.abstractmethod
    def _decode(self, encoded: bytes) -> bytes | bytearray:
        """Returns at most `size` bytes. Returning any other length, or raising, reports damage."""


class _Lz4(Codec):
    def __init__(self, spec: CompressedSpec) -> None:
        import lz4.block

        super().__init__(spec)
        self._library = lz4.block
        self._level = self._settings["level"]
        self._mode = "high_compression" if self._level else "default"

    def encode(self, value: bytes) -> bytes:
        store_size = False
        acceleration = 1
        encoded: bytes = self._library.compress(
            value, self._mode, store_size, acceleration, self._level
        )
        return encoded

    def _decode(self, encoded: bytes) -> bytes:
        value: bytes = self._library.decompress(encoded, self.size)
        return value


class _Zstd(Codec):
    def __init__(self, spec: CompressedSpec) -> None:
        import zstandard

        super().__init__(spec)
        level = self._settings["level"]

        class Contexts(threading.local):
            """Gives each thread its own contexts, because one serves only one thread at a time."""

            def __init__(self) -> None:
                self.compressor = zstandard.ZstdCompressor(level)
                self.decompressor = zstandard.ZstdDecompressor()

        self._contexts = Contexts()
        self._size_of = zstandard.frame_content_size

    def encode(self, value: bytes) -> bytes:
        return self._contexts.compressor.compress(value)

    def _decode(self, encoded: bytes) -> bytes:
        if self._size_of(encoded) != self.size:
            return b""
        return self._contexts.decompressor.decompress(encoded)


class _Jpeg(Codec):
    def __init__(self, spec: CompressedSpec) -> None:
        import simplejpeg

        super().__init__(spec)
        self._library = simplejpeg
        self._has_channels_first = spec.has_channels_first
        self._shape = spec.shape if len(spec.shape) == 3 else (*spec.shape, 1)
        if spec.has_channels_first:
            channels, height, width = self._shape
        else:
            height, width, channels = self._shape
        self._image_shape = (height, width, channels)
        has_colour = channels == 3
        self._colours = "RGB" if has_colour else "GRAY"
        self._subsampling = "420" if has_colour else "Gray"

    def encode(self, value: bytes) -> bytes:
        image = np.frombuffer(value, np.uint8).reshape(self._shape)
        if self._has_channels_first:
            image = np.stack(list(image), axis=-1)
        encoded: bytes = self._library.encode_jpeg(
            image, self._settings["quality"], self._colours, self._subsampling, fastdct=False
        )
        return encoded

    def _decode(self, encoded: bytes) -> bytes | bytearray:
        value = bytearray(self.size)  # The library refuses an image that does not fit in this.
        image = self._library.decode_jpeg(encoded, self._colours, buffer=value)
        if image.shape != self._image_shape:
            return b""
        return image.transpose(2, 0, 1).tobytes() if self._has_channels_first else value


class _Png(Codec):
    """A float32 is stored as one pixel of four channels, as in TensorFlow's datasets."""

    def __init__(self, spec: CompressedSpec) -> None:
        from PIL import Image

        super().__init__(spec)
        self._library = Image
        height, width, channels = spec.shape
        self._size = (width, height)
        if spec.dtype is torch.uint16:
            self._mode = "I;16"
        else:
            modes_by_pixel_bytes = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
            self._mode = modes_by_pixel_bytes[channels * spec.dtype.itemsize]

    def encode(self, value: bytes) -> bytes:
        stream = io.BytesIO()
        self._library.frombytes(self._mode, self._size, value).save(stream, "PNG", compress_level=3)
        return stream.getvalue()

    def _decode(self, encoded: bytes) -> bytes:
        # A dataset that calls its images PNG may have JPEGs among them.
        with self._library.open(io.BytesIO(encoded), formats=["PNG", "JPEG"]) as image:
            if image.size != self._size:
                return b""
            if image.mode != self._mode:
                return image.convert(self._mode).tobytes()
            return image.tobytes()


_CODECS: dict[str, Callable[[CompressedSpec], Codec]] = {
    "lz4": _Lz4,
    "zstd": _Zstd,
    "jpeg": _Jpeg,
    "png": _Png,
}


def codec_for(spec: TensorSpec) -> Codec | None:
    """Returns a new codec for a field, or None if the field is not compressed or is a video."""
    if not isinstance(spec, CompressedSpec) or spec.block:
        return None
    with needs_extra(spec.codec):
        return _CODECS[spec.codec](spec)
