"""What Python does for fields of no fixed size. native/bytes.h says what the C does."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from alfbuf.byte_specs import RaggedSpec, TextSpec, block_of, is_object
from alfbuf.engine import plan
from alfbuf.engine.native import _host
from alfbuf.errors import FormatError
from alfbuf.ragged import Ragged
from alfbuf.specs import CARRIERS, TensorSpec
from alfbuf.store.byte_ring import are_relative, words_for
from alfbuf.store.codecs import codec_for
from alfbuf.store.objects import Encoded, as_texts, object_array
from alfbuf.store.schema import HANDLE, Schema
from alfbuf.store.tensors import to_device
from alfbuf.system import lock
from alfbuf.system.memory import Array
from alfbuf.video.codec import VideoCodec


def with_handles(schema: Schema, whole: plan.Plan) -> tuple[plan.Plan, dict[int, int]]:
    """A plan in which the outputs that only copy one field of bytes give its handles.

    Also gives the stored leaf for each such output, or -1 if its values need no decoding.
    """
    specs = [*whole.record.specs]
    nodes = [*whole.outputs]
    handles = {}
    for index, node in enumerate(nodes):
        leaves = plan.leaves_copied_by(node)
        if is_object(specs[index]):
            handles[index] = -1
            shape = specs[index].shape + HANDLE.shape
        elif leaves.isdisjoint(schema.byte_leaves):
            continue
        elif len(leaves) == 1:
            (handles[index],) = leaves
            added = specs[index].ndim - schema.record.specs[handles[index]].ndim
            shape = specs[index].shape[:added] + schema.stored.specs[handles[index]].shape
        else:  # each field has to be decoded by itself
            nodes[index] = plan.Computed(functools.partial(_value, node))
            continue
        specs[index] = TensorSpec(shape, HANDLE.dtype)
    return whole._replace(record=whole.record._replace(specs=specs), outputs=nodes), handles


def _value(node: plan.Node, reading: Any, offsets: Array) -> Any:
    return reading.value(node, offsets)


def present(spec: TensorSpec, leaf: Any, device: torch.device | None = None) -> Any:
    """What a user gets for a leaf that was read: a `Ragged` on `device`, text, or itself."""
    if not isinstance(spec, RaggedSpec):
        return as_texts(leaf) if isinstance(spec, TextSpec) else leaf
    rows = np.asarray(leaf, order="C")
    is_bfloat16 = spec.dtype is torch.bfloat16
    parts = _host.join_ragged(rows, spec.item_shape, CARRIERS[spec.dtype], is_bfloat16)
    if parts is None:
        raise FormatError("a stored ragged value is damaged: it holds a part of an item")
    if device is None:
        return Ragged(*parts)
    return Ragged(*(to_device(part, device) for part in parts))


def decoded(images: Encoded) -> Array:
    """The pixels ``[n, *shape]`` of some single images."""
    return ByteField(images.spec, None).decode([*images.values], np.empty(0))


class ByteField:
    """One field, for those who measure, encode or decode its values with no engine.

    Args:
        reference: as `ByteRing.reference` gives it.
    """

    def __init__(self, spec: TensorSpec, reference: Array | None) -> None:
        self._spec = spec
        self._reference = reference
        self._codec = codec_for(spec)
        self._video = VideoCodec(spec) if block_of(spec) else None

    def sizes(self, values: Array) -> list[int]:
        """The bytes that each of some values would take, as `encode` takes them."""
        if self._video:
            return self._video.sizes(values)
        return [*map(len, self._encoded(values)[0])]

    def encode(self, values: Array) -> tuple[list[bytes], Array]:
        """The bytes of some converted values ``[n, ...]``, and the second words of their handles.

        A frame of video becomes a key frame, and gives as many pieces as it has handles.
        As in a write, the first becomes the reference if there is none. So hold the lock.
        """
        pieces, is_relative = self._encoded(values)
        return pieces, words_for(pieces, np.array(is_relative, bool), self._reference)

    def _encoded(self, values: Array) -> tuple[list[bytes], list[bool]]:
        if self._video:
            pieces = self._video.key_frames(values)
            return pieces, [False] * len(pieces)
        none_relative = [False] * len(values)
        if self._codec is None or values.dtype.hasobject:
            return [value or b"" for value in values], none_relative  # a final row's may be 0
        rows = np.ascontiguousarray(values).reshape(-1).view(np.uint8).reshape(-1, self._codec.size)
        reference = self._reference
        if reference is None:
            return [self._codec.encode(row.tobytes()) for row in rows], none_relative
        if len(rows) and not reference[-1]:
            reference[:-1] = rows[0]
            lock.fence()
            reference[-1] = True
        pieces = []
        is_relative = []
        for row in rows:
            plain = _host.plainer(row, reference)
            pieces.append(self._codec.encode(plain))
            is_relative.append(plain != row.tobytes())
        return pieces, is_relative

    def decode(self, pieces: Sequence[bytes], handles: Array) -> Array:
        """The values ``[n, *shape]`` of the handles of n rows, from their bytes."""
        if self._video:
            images = np.empty((len(handles), *self._spec.shape), np.uint8)
            self._video.deliver(object_array(pieces, handles.shape[:2]), images)
            return images
        if self._codec is None:
            return object_array(pieces, (-1,))
        rows = np.zeros((len(pieces), self._codec.size), np.uint8)
        for row, piece in zip(rows, pieces, strict=True):
            if piece:
                row[:] = np.frombuffer(self._codec.decode(piece), np.uint8)
        if self._reference is not None:
            rows[are_relative(handles)] ^= self._reference[:-1]
        return rows.view(CARRIERS[self._spec.dtype]).reshape(-1, *self._spec.shape)
