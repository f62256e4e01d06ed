"""The specs of an imported buffer's fields, which say how each is stored."""

from collections.abc import Mapping
from typing import Any

import torch

from alfbuf import nest
from alfbuf.byte_specs import CODECS, ByteSpec, CompressedSpec, TextSpec
from alfbuf.datasets.importers.error_context import prefixing_errors
from alfbuf.datasets.importers.source import Source
from alfbuf.errors import DTypeError, InvalidValueError, NotEnoughDataError, ShapeError
from alfbuf.nest.structure import Nest, describe_path
from alfbuf.specs import TensorSpec
from alfbuf.store.objects import Encoded
from alfbuf.system.memory import Array

COPY = "copy"  # the value of compress= that keeps pictures as their source has encoded them


def spec_of_source(source: Source) -> Nest:
    """Returns the spec of a source's rows. Unless the source states one, it reads a first piece."""
    if source.spec is not None:
        return source.spec
    piece = next(source.pieces(), None)
    if piece is None:
        raise NotEnoughDataError(f"{source.format_name}: there are no steps")

    def spec_of_leaf(path: str, leaf: Array | torch.Tensor | Encoded) -> TensorSpec:
        if isinstance(leaf, Encoded):
            return leaf.spec
        if isinstance(leaf[0], str):
            return TextSpec()
        with prefixing_errors(f"{piece.origin}: {describe_path(path)}"):
            return TensorSpec(leaf.shape[1:], leaf.dtype)

    return nest.map_structure_with_path(spec_of_leaf, piece.rows)


def with_compressed_images(
    spec: Nest, compress: str, fallback_codecs: Mapping[str, str], h264_settings: Mapping[str, int]
) -> Nest:
    """Returns `spec` with a `CompressedSpec` for each plain image that a codec can take.

    Args:
        spec: a nest of specs. A leaf is an image if it has three axes or more, or two of uint8.
        compress: the codec to try first. With ``"copy"``, only the fallbacks are tried.
        fallback_codecs: by path, the codec to try next. An image that no codec takes stays plain.
        h264_settings: `crf` and `block`, for the images that get that codec.

    Raises:
        InvalidValueError: if `compress` is no codec, or it or `h264_settings` has no effect.
    """
    offered = [COPY, *CODECS]
    if compress not in offered:
        raise InvalidValueError(f"compress must be one of {offered}, got {compress!r:.80}")
    used_codecs = set()

    def compress_leaf(path: str, leaf: TensorSpec) -> TensorSpec:
        if not _is_plain_image(leaf):
            return leaf
        for codec in (compress, fallback_codecs.get(path, "")):
            if codec not in CODECS:
                continue
            settings = h264_settings if codec == "h264" else {}
            try:
                compressed = CompressedSpec(leaf, codec, **settings)
            except (DTypeError, ShapeError):
                continue
            used_codecs.add(codec)
            return compressed
        return leaf

    spec = nest.map_structure_with_path(compress_leaf, spec)
    has_compressed_leaf = any(isinstance(leaf, CompressedSpec) for leaf in nest.flatten(spec))
    if compress != COPY and not has_compressed_leaf:
        raise InvalidValueError(
            f"compress={compress!r} found no image that it can take. 'jpeg' needs uint8 with 1 or "
            "3 channels, 'h264' with 3, and 'lz4' and 'zstd' take any. "
            f"The fields are {spec!r:.300}"
        )
    if h264_settings and "h264" not in used_codecs:
        raise InvalidValueError(
            f'{min(h264_settings)}= is for frames that are encoded: pass compress="h264" with it'
        )
    return spec


def pop_h264_settings(arguments: dict[str, Any]) -> dict[str, int]:
    """Removes `crf` and `block` from keyword arguments, and returns those that are not None."""
    popped = {name: arguments.pop(name, None) for name in CODECS["h264"]}
    return {name: value for name, value in popped.items() if value is not None}


def _is_plain_image(spec: TensorSpec) -> bool:
    fewest_axes = 2 if spec.dtype is torch.uint8 else 3
    return spec.ndim >= fewest_axes and not isinstance(spec, ByteSpec)
