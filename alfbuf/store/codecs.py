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
from alfbuf.specs import TensorSpec


class Codec(abc.ABC):
    """Turns the `size` bytes of a field's value into fewer, and back. Any thread may call it."""

    def __init__(self, spec: CompressedSpec) -> None:
        self.name = spec.codec
        self.size = spec.numel * spec.dtype.itemsize
        self._settings = dict(spec.settings)

    @abc.abstractmethod
    def encode(self, value: bytes) -> bytes: ...

    def decode(self, piece: bytes) -> bytes | bytearray:
        """Exactly `size` bytes. No damage makes it take memory for more."""
        try:
            value = self._decode(piece)
        except MemoryError:
            raise
        except Exception as error:  # each library has its own
            raise FormatError(f"a stored {self.name} value is damaged: {error}") from None
        if len(value) != self.size:
            raise FormatError(f"a stored {self.name} value is damaged: its size is wrong")
        return value

    @abc.abstractmethod
    def _decode(self, piece: bytes) -> bytes | bytearray:
        """At most `size` bytes."""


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
        piece: bytes = self._library.compress(
            value, self._mode, store_size, acceleration, self._level
        )
        return piece

    def _decode(self, piece: bytes) -> bytes:
        value: bytes = self._library.decompress(piece, self.size)
        return value


class _Zstd(Codec):
    def __init__(self, spec: CompressedSpec) -> None:
        import zstandard

        super().__init__(spec)
        level = self._settings["level"]

        class Contexts(threading.local):
            """Each serves one thread at a time."""

            def __init__(self) -> None:
                self.compressor = zstandard.ZstdCompressor(level)
                self.decompressor = zstandard.ZstdDecompressor()

        self._contexts = Contexts()
        self._size_of = zstandard.frame_content_size

    def encode(self, value: bytes) -> bytes:
        return self._contexts.compressor.compress(value)

    def _decode(self, piece: bytes) -> bytes:
        if self._size_of(piece) != self.size:
            return b""
        return self._contexts.decompressor.decompress(piece)


class _Jpeg(Codec):
    def __init__(self, spec: CompressedSpec) -> None:
        import simplejpeg

        super().__init__(spec)
        self._library = simplejpeg
        self._has_channels_first = spec.has_channels_first
        self._shape = (*spec.shape, 1)[:3]
        self._image_shape = (
            (*spec.shape[1:], spec.shape[0]) if spec.has_channels_first else self._shape
        )
        has_colour = self._image_shape[2] == 3
        self._colours = "RGB" if has_colour else "GRAY"
        self._subsampling = "420" if has_colour else "Gray"

    def encode(self, value: bytes) -> bytes:
        image = np.frombuffer(value, np.uint8).reshape(self._shape)
        if self._has_channels_first:
            image = np.stack([*image], axis=-1)
        piece: bytes = self._library.encode_jpeg(
            image, self._settings["quality"], self._colours, self._subsampling, fastdct=False
        )
        return piece

    def _decode(self, piece: bytes) -> bytes | bytearray:
        value = bytearray(self.size)  # the library refuses an image that does not fit it
        image = self._library.decode_jpeg(piece, self._colours, buffer=value)
        if image.shape != self._image_shape:
            return b""
        return image.transpose(2, 0, 1).tobytes() if self._has_channels_first else value


class _Png(Codec):
    """As in TensorFlow's datasets, the four bytes of a float32 are a pixel's four channels."""

    def __init__(self, spec: CompressedSpec) -> None:
        from PIL import Image

        super().__init__(spec)
        self._library = Image
        height, width, channels = spec.shape
        self._size = (width, height)
        modes = ("L", "LA", "RGB", "RGBA")
        is_uint16 = spec.dtype is torch.uint16
        self._mode = "I;16" if is_uint16 else modes[channels * spec.dtype.itemsize - 1]

    def encode(self, value: bytes) -> bytes:
        stream = io.BytesIO()
        self._library.frombytes(self._mode, self._size, value).save(stream, "PNG", compress_level=3)
        return stream.getvalue()

    def _decode(self, piece: bytes) -> bytes:
        # A dataset that calls its images PNG may have JPEGs among them.
        with self._library.open(io.BytesIO(piece), formats=["PNG", "JPEG"]) as image:
            if image.size != self._size:
                return b""
            return (image if image.mode == self._mode else image.convert(self._mode)).tobytes()


_CODECS: dict[str, Callable[[CompressedSpec], Codec]] = {
    "lz4": _Lz4,
    "zstd": _Zstd,
    "jpeg": _Jpeg,
    "png": _Png,
}


def codec_for(spec: TensorSpec) -> Codec | None:
    """None unless the field is compressed one value at a time."""
    if not isinstance(spec, CompressedSpec) or spec.block:
        return None
    with needs_extra(spec.codec):
        return _CODECS[spec.codec](spec)
