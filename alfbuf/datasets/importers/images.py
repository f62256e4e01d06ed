"""Single images that a dataset holds as the bytes of a PNG or JPEG file, or the like."""

import contextlib
import io
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from PIL import Image

from alfbuf.byte_specs import CompressedSpec
from alfbuf.errors import DTypeError, FormatError, ShapeError
from alfbuf.specs import TensorSpec
from alfbuf.store.objects import Encoded, object_array
from alfbuf.system.memory import Array

# Pillow hands some other formats to programs that run what is in them.
_SAFE_FORMATS = ["PNG", "JPEG", "TIFF", "WEBP", "BMP"]
# For each of our codecs, the formats of the files that it can decode.
_FORMATS_OF_CODEC = {"png": ("PNG", "JPEG"), "jpeg": ("JPEG",)}


def decode(data: bytes) -> Array:
    """Returns the pixels of an image file, ``[height, width, channels]``."""
    with _open(data) as image:
        has_palette = image.mode == "P"
        return np.atleast_3d(np.asarray(image.convert() if has_palette else image))


def size_of(data: bytes) -> tuple[int, int]:
    """Returns the height and width of an image file."""
    with _open(data) as image:
        return image.height, image.width


def spec_for_bytes(data: bytes, pixels: TensorSpec) -> CompressedSpec | None:
    """Returns the spec of a field that can store this file as it is, and decodes it to `pixels`.

    Returns None if the file is no PNG or JPEG, or its codec cannot give such pixels.
    """
    with _open(data) as image, contextlib.suppress(DTypeError, ShapeError):
        if image.format in ("PNG", "JPEG"):
            return CompressedSpec(pixels, image.format.lower())
    return None


def as_encoded(files: Sequence[bytes], spec: CompressedSpec, name: str) -> Encoded:
    """Returns image files as a leaf that a field with `spec` stores without decoding them.

    Raises:
        FormatError: if the header of one does not fit `spec`. The error calls the field `name`.
    """
    for data in files:
        with _open(data) as image:
            if image.format not in _FORMATS_OF_CODEC[spec.codec]:
                raise FormatError(
                    f"{name!r} has both {spec.codec} and {image.format} images, so their bytes "
                    'cannot be kept: pass another codec, such as compress="png"'
                )
            if not _has_pixels_of(image, spec):
                raise FormatError(
                    f"{name!r} is {spec.spec}, and has an image of {image.height} x {image.width} "
                    f"in the mode {image.mode!r}: exclude= can leave it out"
                )
    return Encoded(spec, object_array(files, (-1,)))


def resize(image: Array, size: tuple[int, int]) -> Array:
    """Returns an image ``[height, width, channels]`` with the height and width `size`.

    Colours are averaged. For any other values, such as depths, the pixel at the centre is taken,
    so that no value is made up.
    """
    height, width = size
    if image.dtype == np.uint8 and image.shape[2] == 3:
        return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BOX))
    rows = _centres(image.shape[0], height)
    columns = _centres(image.shape[1], width)
    resized: Array = image[rows[:, None], columns]
    return resized


def _centres(old_side: int, new_side: int) -> Array:
    """Returns for each new pixel along a side the index of the old one under its centre."""
    return (2 * np.arange(new_side, dtype=np.int64) + 1) * old_side // (2 * new_side)


def _has_pixels_of(image: Image.Image, spec: CompressedSpec) -> bool:
    """Returns whether an image has the size and the bits for each pixel that `spec` needs."""
    if (image.height, image.width) != spec.shape[:2]:
        return False
    if spec.dtype is torch.float32:  # the four bytes of each number lie in four channels
        return image.mode == "RGBA"
    has_16_bits = image.mode.startswith("I")
    return has_16_bits == (spec.dtype is torch.uint16)


@contextlib.contextmanager
def _open(data: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(data), formats=_SAFE_FORMATS) as image:
            yield image
    except (Image.DecompressionBombError, SyntaxError) as error:
        # Pillow raises a SyntaxError for some damaged files.
        raise ValueError(error) from None
