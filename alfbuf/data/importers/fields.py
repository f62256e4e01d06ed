"""How a source's fields are to be stored: their specs."""

import contextlib
from typing import Any

import torch

from alfbuf import nest
from alfbuf.byte_specs import CODECS, ByteSpec, CompressedSpec, TextSpec
from alfbuf.data.importers.source import Source, naming
from alfbuf.errors import DTypeError, InvalidValueError, NotEnoughDataError, ShapeError
from alfbuf.nest.structure import Nest, describe_path
from alfbuf.specs import TensorSpec


def spec_of(source: Source) -> Nest:
    if source.spec is not None:
        return source.spec
    if (piece := next(source.pieces(), None)) is None:
        raise NotEnoughDataError(f"{source.kind}: there are no steps")

    def spec_of_leaf(path: str, leaf: Any) -> TensorSpec:
        if isinstance(leaf[0], str):
            return TextSpec()
        with naming(f"{piece.origin}: {describe_path(path)}"):
            return TensorSpec(leaf.shape[1:], leaf.dtype)

    return nest.map_structure_with_path(spec_of_leaf, piece.rows)


def with_compressed_images(spec: Nest, codec: str) -> Nest:
    """An image has three axes or more, or two of uint8. One that `codec` refuses stays plain."""
    if codec not in [*CODECS]:
        raise InvalidValueError(f"compress must be one of {[*CODECS]}, got {codec!r:.80}")

    def compressed(leaf: TensorSpec) -> TensorSpec:
        if leaf.ndim >= (2 if leaf.dtype is torch.uint8 else 3) and not isinstance(leaf, ByteSpec):
            with contextlib.suppress(DTypeError, ShapeError):
                return CompressedSpec(leaf, codec)
        return leaf

    spec = nest.map_structure(compressed, spec)
    if not any(isinstance(leaf, CompressedSpec) for leaf in nest.flatten(spec)):
        raise InvalidValueError(
            f"compress={codec!r} found no image that it can take. 'jpeg' needs uint8 with 1 or 3 "
            f"channels, and the others take any. The fields are {spec!r:.300}"
        )
    return spec
