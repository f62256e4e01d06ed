"""The codecs of compressed fields. Each comes from a library, and works on one row at a time."""

import importlib
import io
import itertools
from collections.abc import Sequence
from typing import Any

from alfbuf.byte_specs import CompressedSpec
from alfbuf.errors import FormatError
from alfbuf.extras import needs_extra
from alfbuf.system.memory import Array

_MODULES = {"lz4": "lz4.block", "zstd": "zstandard", "jpeg": "PIL.Image"}


class Codec:
    """Rows are uint8 ``[n, size]``: the bytes of a field's values."""

    def __init__(self, spec: CompressedSpec) -> None:
        self._spec, self._settings = spec, dict(spec.settings)
        self.size = spec.numel * spec.dtype.itemsize
        with needs_extra(spec.codec):
            self._library: Any = importlib.import_module(_MODULES[spec.codec])

    def encode(self, rows: Array) -> list[bytes]:
        library = self._library
        if self._spec.codec == "lz4":
            level = self._settings["level"]
            mode = "high_compression" if level else "default"
            return [library.compress(r, mode, compression=level, store_size=False) for r in rows]
        if self._spec.codec == "zstd":
            # A compressor serves one thread, so each call makes its own.
            return [*map(library.ZstdCompressor(**self._settings).compress, rows)]
        return [*map(self._to_jpeg, rows)]

    def decode(self, pieces: Sequence[Any]) -> list[bytes]:
        """Their rows. No damage makes a piece give more than one row."""
        try:
            rows = self._decode(pieces)
        except MemoryError:
            raise
        except Exception as error:  # each library has its own
            raise FormatError(f"a stored {self._spec.codec} value is damaged: {error}") from None
        if {*map(len, rows)} - {self.size}:
            raise FormatError(f"a stored {self._spec.codec} value is damaged: its size is wrong")
        return rows

    def _decode(self, pieces: Sequence[Any]) -> list[bytes]:
        library, size = self._library, self.size
        if self._spec.codec == "lz4":
            return [*map(library.decompress, pieces, itertools.repeat(size))]
        if self._spec.codec == "zstd":
            decompress, size_of = library.ZstdDecompressor().decompress, library.frame_content_size
            return [decompress(piece) if size_of(piece) == size else b"" for piece in pieces]
        return [*map(self._from_jpeg, pieces)]

    def _to_jpeg(self, row: Array) -> bytes:
        image, stream = row.reshape((*self._spec.shape, 1)[:3]), io.BytesIO()
        image = image.transpose(1, 2, 0) if self._spec.has_channels_first else image
        pixels = image if image.shape[2] == 3 else image[..., 0]
        self._library.fromarray(pixels).save(stream, "JPEG", **self._settings)
        return stream.getvalue()

    def _from_jpeg(self, piece: bytes) -> bytes:
        image = self._library.open(io.BytesIO(piece), formats=["JPEG"])
        if image.width * image.height * len(image.mode) != self.size:
            return b""
        planes = image.split() if self._spec.has_channels_first else [image]
        return b"".join(plane.tobytes() for plane in planes)
