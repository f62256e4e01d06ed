"""How a source's fields are to be stored: their specs."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from alfbuf import nest
from alfbuf.byte_specs import CODECS, ByteSpec, CompressedSpec, TextSpec
from alfbuf.datasets.importers.source import Source, naming
from alfbuf.errors import DTypeError, InvalidValueError, NotEnoughDataError, ShapeError
from alfbuf.nest.structure import Nest, describe_path
from alfbuf.specs import TensorSpec
from alfbuf.store.objects import Encoded

COPY = "copy"  # as a value of compress=, it keeps pictures as their source has encoded them


def spec_of(source: Source) -> Nest:
    if source.spec is not None:
        return source.spec
    if (piece := next(source.pieces(), None)) is None:
        raise NotEnoughDataError(f"{source.kind}: there are no steps")

    def spec_of_leaf(path: str, leaf: Any) -> TensorSpec:
        if isinstance(leaf, Encoded):
            return leaf.spec
        if isinstance(leaf[0], str):
            return TextSpec()
        with naming(f"{piece.origin}: {describe_path(path)}"):
            return TensorSpec(leaf.shape[1:], leaf.dtype)

    return nest.map_structure_with_path(spec_of_leaf, piece.rows)


def with_compressed_images(
    spec: Nest, compress: str, others: Mapping[str, str], for_h264: Mapping[str, int]
) -> Nest:
    """An image has three axes or more, or two of uint8.

    Args:
        compress: a codec; or ``"copy"``, which takes no image.
        others: by path, the codec of an image that `compress` does not take. Any other stays plain.
        for_h264: the settings of those that get that codec.
    """
    is_copy = compress == COPY
    if compress not in [*CODECS] and not is_copy:
        raise InvalidValueError(f"compress must be one of {[COPY, *CODECS]}, got {compress!r:.80}")
    given = []

    def compressed(path: str, leaf: TensorSpec) -> TensorSpec:
        if leaf.ndim < (2 if leaf.dtype is torch.uint8 else 3) or isinstance(leaf, ByteSpec):
            return leaf
        for codec in filter(CODECS.__contains__, [compress, others.get(path, "")]):
            with contextlib.suppress(DTypeError, ShapeError):
                settings = for_h264 if codec == "h264" else {}
                result = CompressedSpec(leaf, codec, **settings)
                given.append(codec)
                return result
        return leaf

    spec = nest.map_structure_with_path(compressed, spec)
    if not (is_copy or any(isinstance(leaf, CompressedSpec) for leaf in nest.flatten(spec))):
        raise InvalidValueError(
            f"compress={compress!r} found no image that it can take. 'jpeg' needs uint8 with 1 or "
            "3 channels, 'h264' with 3, and 'lz4' and 'zstd' take any. "
            f"The fields are {spec!r:.300}"
        )
    if for_h264 and "h264" not in given:
        raise InvalidValueError(
            f'{min(for_h264)}= is for frames that are encoded: pass compress="h264" with it'
        )
    return spec


def take_h264_settings(arguments: dict[str, Any]) -> dict[str, int]:
    """Removes that codec's settings from some keyword arguments. Gives those that are not None."""
    taken = {name: arguments.pop(name, None) for name in CODECS["h264"]}
    return {name: value for name, value in taken.items() if value is not None}
