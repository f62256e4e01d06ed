"""Python's part in reading and writing byte fields. native/bytes.h describes the C's part."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from alfbuf.byte_specs import RaggedSpec, TextSpec, block_of, is_ragged_or_text
from alfbuf.engine.interface import NEEDS_NO_DECODING
from alfbuf.engine.native import _host
from alfbuf.engine.plan import Computed, Node, Plan, leaves_copied_by
from alfbuf.errors import FormatError
from alfbuf.ragged import Ragged
from alfbuf.specs import NUMPY_DTYPES, TensorSpec
from alfbuf.store.byte_ring import are_relative, handle_words_for
from alfbuf.store.codecs import codec_for
from alfbuf.store.objects import Encoded, as_texts, object_array
from alfbuf.store.schema import HANDLE, Schema
from alfbuf.store.tensors import to_device
from alfbuf.system import lock
from alfbuf.system.memory import Array
from alfbuf.video.codec import VideoCodec

if TYPE_CHECKING:
    from alfbuf.engine.reading import Reading


def with_handles(schema: Schema, plan: Plan) -> tuple[Plan, dict[int, int]]:
    """Rewrites a plan so that an output that only copies one byte field gives its handles.

    The C can copy handles like any other leaf, and each distinct value is then decoded once.

    Returns:
        The new plan, and the value for `PreparedPlan.handles`.
    """
    specs = list(plan.record.specs)
    nodes = list(plan.outputs)
    handles = {}
    for index, node in enumerate(plan.outputs):
        spec = specs[index]
        leaves = leaves_copied_by(node)
        if is_ragged_or_text(spec):  # Text and ragged values need no decoding.
            handles[index] = NEEDS_NO_DECODING
            specs[index] = TensorSpec(spec.shape + HANDLE.shape, HANDLE.dtype)
        elif leaves.isdisjoint(schema.byte_leaves):
            continue
        elif len(leaves) == 1:
            (leaf,) = leaves
            handles[index] = leaf
            added_axes = spec.ndim - schema.record.specs[leaf].ndim
            shape = spec.shape[:added_axes] + schema.stored.specs[leaf].shape
            specs[index] = TensorSpec(shape, HANDLE.dtype)
        else:  # The output mixes fields, and only a `Reading` decodes each by itself.
            nodes[index] = Computed(functools.partial(_read_in_python, node))
    return plan._replace(record=plan.record._replace(specs=specs), outputs=nodes), handles


def _read_in_python(node: Node, reading: "Reading", offsets: Array) -> torch.Tensor:
    return reading.value(node, offsets)


def present(
    spec: TensorSpec, leaf: torch.Tensor | Array, device: torch.device | None = None
) -> Any:
    """Returns a leaf that was read in the form in which users get it.

    `spec` decides the type of the result. A ragged field becomes a `Ragged`, on `device` if that
    is given. A text field becomes strings. Any other leaf is returned as it is.
    """
    if not isinstance(spec, RaggedSpec):
        return as_texts(np.asarray(leaf)) if isinstance(spec, TextSpec) else leaf
    rows = np.asarray(leaf, order="C")
    is_bfloat16 = spec.dtype is torch.bfloat16
    parts = _host.join_ragged(rows, spec.item_shape, NUMPY_DTYPES[spec.dtype], is_bfloat16)
    if parts is None:
        raise FormatError("a stored ragged value is damaged: it holds a part of an item")
    if device is None:
        return Ragged(*parts)
    return Ragged(*(to_device(part, device) for part in parts))


def decoded(images: Encoded) -> Array:
    """Returns the pixels ``[n, *shape]`` of n encoded images, which are not frames of a video."""
    return ByteField(images.spec, None).decode(list(images.values), handles=np.empty(0))


class ByteField:
    """Measures, encodes and decodes the values of one byte field, without an engine.

    Args:
        spec: The field's spec.
        reference: The field's array from `ByteRing.reference`, or None. It holds the bytes of one
            value, and then a flag that says whether they are set. A value is *relative* if it was
            XORed with those bytes before it was compressed.
    """

    def __init__(self, spec: TensorSpec, reference: Array | None) -> None:
        self._spec = spec
        self._reference = reference
        self._codec = codec_for(spec)
        self._video = VideoCodec(spec) if block_of(spec) else None

    def sizes(self, values: Array) -> list[int]:
        """Returns the bytes that each value would take. `values` is what `encode` takes."""
        if self._video:
            return self._video.sizes(values)
        encoded, _ = self._encode_values(values)
        return [len(value) for value in encoded]

    def encode(self, values: Array) -> tuple[list[bytes], Array]:
        """Encodes converted values ``[n, ...]``. The caller must hold the store's lock.

        As in a write, the first value becomes the reference if that is not set yet.

        Returns:
            The bytes for each handle, and the second word of each handle. A frame of video becomes
            a key frame, and has several handles.
        """
        encoded, is_relative = self._encode_values(values)
        return encoded, handle_words_for(encoded, np.array(is_relative, bool), self._reference)

    def decode(self, pieces: Sequence[bytes], handles: Array) -> Array:
        """Returns the values ``[n, *shape]`` of n rows, given their bytes and their handles."""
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
        return rows.view(NUMPY_DTYPES[self._spec.dtype]).reshape(-1, *self._spec.shape)

    def _encode_values(self, values: Array) -> tuple[list[bytes], list[bool]]:
        """Returns the bytes for each handle, and whether each is relative to the reference."""
        if self._video:
            packets = self._video.encode_as_key_frames(values)
            return packets, [False] * len(packets)
        none_relative = [False] * len(values)
        if self._codec is None or values.dtype.hasobject:  # The values are bytes already.
            return [value or b"" for value in values], none_relative  # A final row may hold 0.
        rows = np.ascontiguousarray(values).reshape(-1).view(np.uint8).reshape(-1, self._codec.size)
        reference = self._reference
        if reference is None:
            return [self._codec.encode(row.tobytes()) for row in rows], none_relative

        is_reference_set = reference[-1]
        if len(rows) and not is_reference_set:
            reference[:-1] = rows[0]
            lock.fence()  # Nobody may see the flag before the bytes.
            reference[-1] = True
        encoded = []
        is_relative = []
        for row in rows:
            to_compress = _host.xor_if_simpler(row, reference)  # It is the row, or their XOR.
            encoded.append(self._codec.encode(to_compress))
            is_relative.append(to_compress != row.tobytes())
        return encoded, is_relative
