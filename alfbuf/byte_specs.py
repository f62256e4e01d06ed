"""The specs of byte fields, whose stored size is not fixed: compressed, ragged and text fields."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from alfbuf.errors import DTypeError, InvalidValueError, ShapeError, UnsupportedError
from alfbuf.ragged import Ragged as Ragged  # Pickles of release 0.1.0 look for it here.
from alfbuf.specs import NUMPY_DTYPES, DTypeLike, OuterDims, TensorSpec, bytes_of

LONGEST_BLOCK = 32  # The most frames of video from one key frame up to the next.
LARGEST_VALUE = 2**30  # The most bytes of one field of one row.
LONGEST_VIDEO_SIDE = 8192  # In pixels.
_LONGEST_IMAGE_SIDE = 65_500  # In pixels, for JPEG and PNG.
_PNG_CHANNELS = {torch.uint8: (1, 2, 3, 4), torch.uint16: (1,), torch.float32: (1,)}


class CodecSetting(NamedTuple):
    """The default and the inclusive range of one integer setting of a codec."""

    default: int
    minimum: int
    maximum: int


# Each codec's settings, by name.
CODECS: dict[str, dict[str, CodecSetting]] = {
    "lz4": {"level": CodecSetting(default=1, minimum=0, maximum=12)},
    "zstd": {"level": CodecSetting(default=-1, minimum=-100, maximum=22)},
    "jpeg": {"quality": CodecSetting(default=90, minimum=1, maximum=100)},
    "png": {},
    "h264": {
        "crf": CodecSetting(default=23, minimum=1, maximum=51),
        "block": CodecSetting(default=4, minimum=1, maximum=LONGEST_BLOCK),
    },
}


class ByteSpec(TensorSpec):
    """The base of the specs of byte fields, whose values lie in each env's ring of bytes."""


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class CompressedSpec(ByteSpec):
    """A field that is stored compressed. You write and read it as you would the plain `spec`.

    Args:
        spec: the `TensorSpec` of the field's uncompressed values.
        codec: ``"lz4"`` and ``"zstd"`` are lossless, and take any field. ``"jpeg"`` takes uint8
            images, either ``[height, width]`` or with 1 or 3 channels first or last. ``"png"`` is
            lossless, and takes ``[height, width, channels]`` with up to 4 channels of uint8, or
            one of uint16 or float32. ``"h264"`` takes a camera's frames, which are uint8
            ``[height, width, 3]``.
        **settings: lz4 has `level`, by default 1, where 0 is its fast mode. zstd has `level`, by
            default -1. jpeg has `quality`, by default 90. h264 has `crf`, by default 23, where a
            lower number keeps more detail. It also has `block`, by default 4, which is the number
            of frames that share a key frame.

    Raises:
        InvalidValueError: if `spec` is not a plain `TensorSpec`, or if the codec or a setting is
            unknown or out of range.
        ShapeError: if the codec does not take this shape, or a value is empty or over 1 GiB.
        DTypeError: if the codec does not take this dtype.
    """

    spec: TensorSpec
    codec: str
    settings: tuple[tuple[str, int], ...]

    def __init__(self, spec: TensorSpec, codec: str = "lz4", **settings: int) -> None:
        if not isinstance(spec, TensorSpec) or isinstance(spec, ByteSpec):
            raise InvalidValueError(f"expected a plain TensorSpec to compress, got {spec!r:.80}")
        all_settings = _complete_settings(codec, settings)
        if not 0 < bytes_of(spec) <= LARGEST_VALUE:
            raise ShapeError(f"a compressed value has from 1 byte to 1 GiB, and {spec} has not")
        super().__init__(spec.shape, spec.dtype)
        object.__setattr__(self, "spec", spec)
        object.__setattr__(self, "codec", codec)
        object.__setattr__(self, "settings", all_settings)
        if codec in _IMAGE_CHECKS:
            _IMAGE_CHECKS[codec](self)

    def __repr__(self) -> str:
        settings = "".join(f", {name}={value}" for name, value in self.settings)
        return f"CompressedSpec({self.spec}, {self.codec!r}{settings})"

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with the same codec, in which some arguments of `spec` are changed."""
        return type(self)(self.spec.replace(**changes), self.codec, **dict(self.settings))

    @property
    def has_channels_first(self) -> bool:
        """Whether JPEG takes the shape for ``[channels, height, width]``.

        It does so if there are three axes, and the size of the last is neither 1 nor 3.
        """
        return self.ndim == 3 and self.shape[2] not in (1, 3)

    @property
    def is_image(self) -> bool:
        """Whether the codec is JPEG, PNG or video.

        A copy between buffers takes the encoded bytes of such a field, and does not encode again.
        """
        return self.codec in _IMAGE_CHECKS

    @property
    def block(self) -> int:
        """The most frames that share a key frame, or 0 if the field is not a video."""
        return dict(self.settings).get("block", 0)


def _complete_settings(codec: str, given: Mapping[str, int]) -> tuple[tuple[str, int], ...]:
    """Checks a codec and its given settings, and returns all its settings as ``(name, value)``."""
    codecs = list(CODECS)  # A list can be searched for a value that is not hashable.
    if codec not in codecs:
        raise InvalidValueError(f"the codec must be one of {codecs}, got {codec!r:.80}")
    unknown = sorted(given.keys() - CODECS[codec].keys())
    if unknown:
        raise InvalidValueError(f"{codec} takes the settings {list(CODECS[codec])}, got {unknown}")
    settings = []
    for name, setting in CODECS[codec].items():
        value = given.get(name, setting.default)
        if not (type(value) is int and setting.minimum <= value <= setting.maximum):
            raise InvalidValueError(
                f"{name} must be from {setting.minimum} to {setting.maximum}, got {value!r:.80}"
            )
        settings.append((name, value))
    return tuple(settings)


def _require_jpeg(spec: CompressedSpec) -> None:
    if spec.dtype is not torch.uint8:
        raise DTypeError(f"jpeg takes uint8, got {spec.dtype}: use 'zstd', which takes any dtype")
    channels = 1
    if spec.ndim == 3:
        channels = spec.shape[0] if spec.has_channels_first else spec.shape[2]
    if spec.ndim not in (2, 3) or channels not in (1, 3) or max(spec.shape) > _LONGEST_IMAGE_SIDE:
        raise ShapeError(
            f"jpeg takes [height, width], or 1 or 3 channels first or last, with sides up to "
            f"{_LONGEST_IMAGE_SIDE:,}; got {spec.shape}"
        )


def _require_png(spec: CompressedSpec) -> None:
    if spec.dtype not in _PNG_CHANNELS:
        raise DTypeError(
            f"png takes uint8, uint16 and float32, got {spec.dtype}: use 'zstd', which takes any"
        )
    channels = _PNG_CHANNELS[spec.dtype]
    if spec.ndim != 3 or spec.shape[2] not in channels or max(spec.shape) > _LONGEST_IMAGE_SIDE:
        raise ShapeError(
            f"png takes [height, width, channels], with channels in {channels} for {spec.dtype}, "
            f"and sides up to {_LONGEST_IMAGE_SIDE:,}; got {spec.shape}"
        )


def _require_h264(spec: CompressedSpec) -> None:
    if spec.dtype is not torch.uint8:
        raise DTypeError(f"h264 takes uint8, got {spec.dtype}: use 'zstd', which takes any dtype")
    if spec.ndim != 3 or spec.shape[2] != 3 or max(spec.shape) > LONGEST_VIDEO_SIDE:
        raise ShapeError(
            f"h264 takes [height, width, 3], with sides up to {LONGEST_VIDEO_SIDE:,}; "
            f"got {spec.shape}"
        )


_IMAGE_CHECKS = {"jpeg": _require_jpeg, "png": _require_png, "h264": _require_h264}


class ObjectSpec(ByteSpec):
    """The base of the specs of ragged and text fields, whose values are not tensors.

    Inside alfbuf, the rows of such a field are a NumPy array of `bytes` objects. The spec's `shape`
    is empty, unless a transform such as `FrameStack` has added axes.
    """

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with another `shape` or `dtype`."""
        # The constructors of the subclasses take no `shape`, so the copy is made without them.
        other = object.__new__(type(self))
        changed = TensorSpec(self.shape, self.dtype).replace(**changes)
        vars(other).update(vars(self), **vars(changed))
        return other

    def constant(self, value: complex, outer_dims: OuterDims = None) -> torch.Tensor:
        raise UnsupportedError(f"the values of a {type(self).__name__} are not tensors")

    def _describe_added_axes(self) -> str:
        return "".join(f"[{size}]" for size in self.shape)


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class RaggedSpec(ObjectSpec):
    """A field in which each row holds ``[n, *item_shape]``, where n may differ from row to row.

    You write it as a list of arrays or as a `Ragged`, and a batch gives it as a `Ragged`.

    Args:
        item_shape: the shape of one of a row's n items.
        dtype: a torch dtype, a NumPy dtype or the name of one.

    Raises:
        ShapeError: if an item has no elements.
        DTypeError: if a buffer cannot store this dtype.
    """

    item_shape: tuple[int, ...]

    def __init__(self, item_shape: Sequence[int] = (), dtype: DTypeLike = torch.float32) -> None:
        item = TensorSpec(item_shape, dtype)
        if not item.numel:
            raise ShapeError(f"an item needs at least one element, got the shape {item.shape}")
        super().__init__((), dtype)
        object.__setattr__(self, "item_shape", item.shape)

    def __repr__(self) -> str:
        return f"RaggedSpec({self.item_shape}, {self.dtype}){self._describe_added_axes()}"


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class TextSpec(ObjectSpec):
    """A field in which each row holds a `str`.

    A batch gives it as a list of strings, with one level of lists for each of the batch's axes.
    """

    def __init__(self) -> None:
        super().__init__((), torch.uint8)

    def __repr__(self) -> str:
        return f"TextSpec(){self._describe_added_axes()}"


def is_ragged_or_text(spec: TensorSpec) -> bool:
    """Returns whether `spec` is that of a ragged or a text field."""
    return isinstance(spec, ObjectSpec)


def block_of(spec: TensorSpec) -> int:
    """Returns the most frames that share a key frame, or 0 if `spec` is not that of a video."""
    return spec.block if isinstance(spec, CompressedSpec) else 0


def numpy_dtype_of(spec: TensorSpec) -> np.dtype[Any]:
    """Returns the NumPy dtype of the arrays that hold this field's decoded rows."""
    return np.dtype(object) if is_ragged_or_text(spec) else NUMPY_DTYPES[spec.dtype]


def uncompressed(spec: TensorSpec) -> TensorSpec:
    """Returns the plain spec inside a `CompressedSpec`, and any other spec as it is."""
    return spec.spec if isinstance(spec, CompressedSpec) else spec
