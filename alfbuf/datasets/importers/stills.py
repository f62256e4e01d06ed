"""Single images that a dataset holds as PNG, JPEG or the like."""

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
_FORMATS = ["PNG", "JPEG", "TIFF", "WEBP", "BMP"]
_READ_BY = {"png": ("PNG", "JPEG"), "jpeg": ("JPEG",)}


def decoded(data: bytes) -> Array:
    """``[height, width, channels]``."""
    with _opened(data) as image:
        return np.atleast_3d(np.asarray(image.convert() if image.mode == "P" else image))


def size_of(data: bytes) -> tuple[int, int]:
    """Its height and width."""
    with _opened(data) as image:
        return image.height, image.width


def spec_that_keeps(data: bytes, pixels: TensorSpec) -> CompressedSpec | None:
    """That of a field which can hold an image's own bytes, if there is any."""
    with _opened(data) as image, contextlib.suppress(DTypeError, ShapeError):
        if image.format in _READ_BY["png"]:
            return CompressedSpec(pixels, image.format.lower())
    return None


def kept(images: Sequence[bytes], spec: CompressedSpec, name: str) -> Encoded:
    """The images as they are, if each one's header fits `spec`."""
    for data in images:
        with _opened(data) as image:
            has_16_bits = image.mode.startswith("I")
            is_float = spec.dtype is torch.float32
            if image.format not in _READ_BY[spec.codec]:
                raise FormatError(
                    f"{name!r} has both {spec.codec} and {image.format} images, so their bytes "
                    'cannot be kept: pass another codec, such as compress="png"'
                )
            if (
                (image.height, image.width) != spec.shape[:2]
                or has_16_bits != (spec.dtype is torch.uint16)
                or (is_float and image.mode != "RGBA")
            ):
                raise FormatError(
                    f"{name!r} is {spec.spec}, and has an image of {image.height} x {image.width} "
                    f"in the mode {image.mode!r}: exclude= can leave it out"
                )
    return Encoded(spec, object_array(images, (-1,)))


def resized(image: Array, size: tuple[int, int]) -> Array:
    """Colours are averaged. Any other values, such as depths, are picked, so none is made up."""
    height, width = size
    if image.dtype == np.uint8 and image.shape[2] == 3:
        return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BOX))
    rows = (2 * np.arange(height, dtype=np.int64) + 1) * image.shape[0] // (2 * height)
    columns = (2 * np.arange(width, dtype=np.int64) + 1) * image.shape[1] // (2 * width)
    picked: Array = image[rows[:, None], columns]
    return picked


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            yield image
    except (Image.DecompressionBombError, SyntaxError) as error:  # the second is damage, to Pillow
        raise ValueError(error) from None
