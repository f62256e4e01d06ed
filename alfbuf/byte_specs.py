"""Specs of fields whose stored size is not fixed: compressed, ragged and text."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch

from alfbuf.errors import DTypeError, InvalidValueError, ShapeError, UnsupportedError
from alfbuf.ragged import Ragged as Ragged  # Pickles of release 0.1.0 look for it here.
from alfbuf.specs import CARRIERS, OuterDims, TensorSpec

LONGEST_BLOCK = 32  # frames of video, from one key frame up to the next

# For each codec, its settings: the default, the least and the most.
CODECS: dict[str, dict[str, tuple[int, int, int]]] = {
    "lz4": {"level": (1, 0, 12)},
    "zstd": {"level": (-1, -100, 22)},
    "jpeg": {"quality": (90, 1, 100)},
    "png": {},
    "h264": {"crf": (23, 1, 51), "block": (4, 1, LONGEST_BLOCK)},
}
LARGEST_VALUE = 2**30  # bytes, of one field of one row
_LONGEST_SIDE = 65_500  # of a JPEG or PNG image
LONGEST_VIDEO_SIDE = 8192
_PNG_CHANNELS = {torch.uint8: (1, 2, 3, 4), torch.uint16: (1,), torch.float32: (1,)}


class ByteSpec(TensorSpec):
    """A field that is kept in a buffer's column of bytes."""


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class CompressedSpec(ByteSpec):
    """A field that is stored compressed, and goes in and comes out as `spec` does.

    Args:
        codec: ``"lz4"`` and ``"zstd"`` take any field, and lose nothing. ``"jpeg"`` takes uint8
            images ``[height, width]``, or with 1 or 3 channels first or last. ``"png"`` loses
            nothing, and takes ``[height, width, channels]``: up to 4 channels of uint8, or one of
            uint16 or float32. ``"h264"`` takes a camera's frames, uint8 ``[height, width, 3]``.
        **settings: lz4's `level`, by default 1, where 0 is its fast mode; zstd's `level`, by
            default -1; jpeg's `quality`, by default 90. h264 has `crf`, by default 23, where a
            lower one keeps more; and `block`, by default 4, the frames that share a key frame.
    """

    spec: TensorSpec
    codec: str
    settings: tuple[tuple[str, int], ...]

    def __init__(self, spec: TensorSpec, codec: str = "lz4", **settings: int) -> None:
        if not isinstance(spec, TensorSpec) or isinstance(spec, ByteSpec):
            raise InvalidValueError(f"expected a plain TensorSpec to compress, got {spec!r:.80}")
        if codec not in [*CODECS]:
            raise InvalidValueError(f"the codec must be one of {[*CODECS]}, got {codec!r:.80}")
        if unknown := sorted(settings.keys() - CODECS[codec].keys()):
            raise InvalidValueError(f"{codec} takes the settings {[*CODECS[codec]]}, got {unknown}")
        for name, (default, least, most) in CODECS[codec].items():
            value = settings.setdefault(name, default)
            if not (type(value) is int and least <= value <= most):
                raise InvalidValueError(f"{name} must be from {least} to {most}, got {value!r:.80}")
        if not 0 < spec.numel * spec.dtype.itemsize <= LARGEST_VALUE:
            raise ShapeError(f"a compressed value has from 1 byte to 1 GiB, and {spec} has not")
        super().__init__(spec.shape, spec.dtype)
        ordered = tuple((name, settings[name]) for name in CODECS[codec])
        for name, given in {"spec": spec, "codec": codec, "settings": ordered}.items():
            object.__setattr__(self, name, given)
        if codec in _IMAGE_CHECKS:
            _IMAGE_CHECKS[codec](self)

    def __repr__(self) -> str:
        settings = "".join(f", {name}={value}" for name, value in self.settings)
        return f"CompressedSpec({self.spec}, {self.codec!r}{settings})"

    def replace(self, **changes: Any) -> Self:
        """A copy in which some of `spec`'s arguments are changed."""
        return type(self)(self.spec.replace(**changes), self.codec, **dict(self.settings))

    @property
    def has_channels_first(self) -> bool:
        return self.ndim == 3 and self.shape[2] not in (1, 3)

    @property
    def is_image(self) -> bool:
        """Whether its codec is one for images. Such values are copied as they are encoded."""
        return self.codec in _IMAGE_CHECKS

    @property
    def block(self) -> int:
        """The most frames that share a key frame; 0 unless it is a video."""
        return dict(self.settings).get("block", 0)


def _require_jpeg(spec: CompressedSpec) -> None:
    if spec.dtype is not torch.uint8:
        raise DTypeError(f"jpeg takes uint8, got {spec.dtype}: use 'zstd', which takes any dtype")
    channels = spec.shape[0 if spec.has_channels_first else 2] if spec.ndim == 3 else 1
    if spec.ndim not in (2, 3) or channels not in (1, 3) or max(spec.shape) > _LONGEST_SIDE:
        raise ShapeError(
            f"jpeg takes [height, width], or 1 or 3 channels first or last, with sides up to "
            f"{_LONGEST_SIDE:,}; got {spec.shape}"
        )


def _require_png(spec: CompressedSpec) -> None:
    if spec.dtype not in _PNG_CHANNELS:
        raise DTypeError(
            f"png takes uint8, uint16 and float32, got {spec.dtype}: use 'zstd', which takes any"
        )
    channels = _PNG_CHANNELS[spec.dtype]
    if spec.ndim != 3 or spec.shape[2] not in channels or max(spec.shape) > _LONGEST_SIDE:
        raise ShapeError(
            f"png takes [height, width, channels], with channels in {channels} for {spec.dtype}, "
            f"and sides up to {_LONGEST_SIDE:,}; got {spec.shape}"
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
    """A field whose values are no tensors. Inside alfbuf, they are arrays of `bytes` objects.

    Its `shape` is empty, until a transform such as `FrameStack` adds axes.
    """

    def replace(self, **changes: Any) -> Self:
        other = object.__new__(type(self))
        changed = TensorSpec(self.shape, self.dtype).replace(**changes)
        vars(other).update(vars(self), **vars(changed))
        return other

    def constant(self, value: complex, outer_dims: OuterDims = None) -> torch.Tensor:
        raise UnsupportedError(f"the values of a {type(self).__name__} are not tensors")


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class RaggedSpec(ObjectSpec):
    """A field in which each row holds ``[n, *item_shape]``, for any n.

    It takes a list of arrays, or a `Ragged`, and is read as a `Ragged`.
    """

    item_shape: tuple[int, ...]

    def __init__(self, item_shape: Sequence[int] = (), dtype: Any = torch.float32) -> None:
        item = TensorSpec(item_shape, dtype)
        if not item.numel:
            raise ShapeError(f"an item needs at least one element, got the shape {item.shape}")
        super().__init__((), dtype)
        object.__setattr__(self, "item_shape", item.shape)

    def __repr__(self) -> str:
        return f"RaggedSpec({self.item_shape}, {self.dtype})" + "".join(
            f"[{n}]" for n in self.shape
        )


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class TextSpec(ObjectSpec):
    """A field in which each row holds a `str`. A batch of it is a list, nested as its axes are."""

    def __init__(self) -> None:
        super().__init__((), torch.uint8)

    def __repr__(self) -> str:
        return "TextSpec()" + "".join(f"[{size}]" for size in self.shape)


def is_object(spec: TensorSpec) -> bool:
    return isinstance(spec, ObjectSpec)


def block_of(spec: TensorSpec) -> int:
    """As `CompressedSpec.block`, for any spec."""
    return spec.block if isinstance(spec, CompressedSpec) else 0


def carrier_of(spec: TensorSpec) -> np.dtype[Any]:
    return np.dtype(object) if is_object(spec) else CARRIERS[spec.dtype]


def uncompressed(spec: TensorSpec) -> TensorSpec:
    return spec.spec if isinstance(spec, CompressedSpec) else spec
