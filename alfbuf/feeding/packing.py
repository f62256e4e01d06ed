"""Sequences of different lengths, laid whole into rows of one length."""

import bisect
from typing import NamedTuple

import numpy as np
import torch

from alfbuf import nest
from alfbuf.engine.outputs import OutputAllocator
from alfbuf.errors import InvalidValueError, ShapeError
from alfbuf.nest.structure import Nest, describe_path
from alfbuf.ragged import Ragged
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_count, as_integers
from alfbuf.store.tensors import as_array, as_signed, is_host, to_device
from alfbuf.system.memory import Array

_INDEX = TensorSpec((), torch.int64)
_PADDING = -1
_MOST_TOKENS = 2**31 - 1  # since the kernels' boundaries are int32


class Packed(NamedTuple):
    """What `pack` gives. A *segment* is one sequence, or the padding at the end of a row.

    Attributes:
        batch: the batch, with ``[rows, max_tokens, *item_shape]`` for each `Ragged`, and zeros as
            padding. Its other fields stay as they are, so `sequence_ids` indexes them.
        positions: int64 ``[rows, max_tokens]``, from 0 in each segment.
        sequence_ids: int32 ``[rows, max_tokens]``: each token's index in the batch, or -1 for
            padding. Tokens of one row may attend to each other where these are equal.
        boundaries: int32 ``[segments + 1]``: where each segment begins once the rows lie end to
            end, and then the end. Kernels for variable lengths call it ``cu_seqlens``.
        longest: the length of the longest segment, which they call ``max_seqlen``.
    """

    batch: Nest
    positions: torch.Tensor
    sequence_ids: torch.Tensor
    boundaries: torch.Tensor
    longest: int

    @property
    def mask(self) -> torch.Tensor:
        """bool ``[rows, max_tokens]``, false on padding."""
        return self.sequence_ids != _PADDING


def pack(batch: Nest, max_tokens: int) -> Packed:
    """Lays whole sequences into rows: the longest first, each in the first row that has room.

    Args:
        batch: a `Ragged`, or a nest with some that all have the same lengths. If those have several
            axes, the sequences are numbered as if they were flat. An empty one takes no room.
        max_tokens: the length of a row.

    Raises:
        InvalidValueError: if a sequence is longer than that, or there is no `Ragged`.
        ShapeError: if two differ in their lengths.
    """
    max_tokens = as_count("max_tokens", max_tokens, maximum=_MOST_TOKENS)
    leaves = dict(nest.flatten_with_path(batch))
    ragged = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, Ragged)}
    lengths = _common_lengths(ragged)
    if lengths.max(initial=0) > max_tokens:
        raise InvalidValueError(
            f"sequence {lengths.argmax()} has {lengths.max():,} tokens, and pack never cuts one: "
            f"pass a larger max_tokens than {max_tokens:,}"
        )
    segments = _Segments(lengths, max_tokens)
    for path, leaf in ragged.items():
        leaves[path] = segments.lay_out(leaf.values)
    device = next(iter(ragged.values())).values.device
    indices = [to_device(each, device) for each in segments.indices()]
    packed = nest.pack_sequence_as(batch, [*leaves.values()])
    return Packed(packed, indices[0], indices[1], indices[2], segments.longest)


def _common_lengths(ragged: dict[str, Ragged]) -> Array:
    if not ragged:
        raise InvalidValueError("pack needs a Ragged, or a batch that has one")
    first_path = next(iter(ragged))
    lengths = as_integers("lengths", ragged[first_path].lengths).ravel()
    for path, leaf in ragged.items():
        if not np.array_equal(as_integers("lengths", leaf.lengths).ravel(), lengths):
            raise ShapeError(
                f"fields {first_path!r} and {path!r} differ in their lengths, so they cannot share "
                "rows: pack them in separate calls"
            )
        if lengths.min(initial=0) < 0 or lengths.sum() != len(leaf.values):
            raise ShapeError(
                f"{describe_path(path)}: its lengths do not add up to its {len(leaf.values)} values"
            )
    return lengths


def _first_fit_decreasing(lengths: Array, max_tokens: int) -> Array:
    """The size of each segment, row after row. That of padding is negative.

    It fills one row at a time with the longest sequences that still fit. That gives the same rows
    as trying each sequence in every row, with a binary search in place of the tries.
    """
    waiting = np.sort(lengths[lengths > 0]).tolist()
    sizes = []
    while waiting:
        room = max_tokens
        while fitting := bisect.bisect_right(waiting, room):
            size = waiting.pop(fitting - 1)
            sizes.append(size)
            room -= size
        if room:
            sizes.append(-room)
    return np.array(sizes, np.int64)


class _Segments:
    """Where each sequence goes, once the rows lie end to end."""

    def __init__(self, lengths: Array, max_tokens: int) -> None:
        signed_sizes = _first_fit_decreasing(lengths, max_tokens)
        self._sizes: Array = np.abs(signed_sizes)
        self._boundaries = np.append(0, self._sizes.cumsum())
        if self._boundaries[-1] > _MOST_TOKENS:
            raise InvalidValueError("the rows would hold over 2**31 tokens: pack fewer at once")
        self._shape = int(self._boundaries[-1]) // max_tokens, max_tokens
        self.longest = int(self._sizes.max(initial=0))

        # Sequences of one length take the segments of that size, in the order of the batch.
        count = np.count_nonzero(lengths)
        segments = np.argsort(-signed_sizes, kind="stable")[:count]
        self._sequences = np.full(len(signed_sizes), _PADDING, np.int32)
        self._sequences[segments] = np.argsort(-lengths, kind="stable")[:count]
        self._starts = (lengths.cumsum() - lengths)[self._sequences]

    def lay_out(self, values: torch.Tensor) -> torch.Tensor:
        """A `Ragged`'s values as ``[rows, max_tokens, *item_shape]``."""
        if is_host(values.device) and not values.requires_grad:
            return self._lay_out_on_host(as_array(values), values.dtype)
        # Index 0 stands for padding.
        indices = self._lay_out_on_host(np.arange(1, len(values) + 1, dtype=np.int64), torch.int64)
        signed = as_signed(values)
        padded = torch.cat([signed.new_zeros(1, *values.shape[1:]), signed])
        rows = padded[to_device(indices, values.device)]
        return rows if signed is values else rows.view(values.dtype)

    def indices(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The positions, the sequence ids and the boundaries of `Packed`, on the host."""
        (array,), (positions,) = OutputAllocator([_INDEX]).make(self._shape, pinned=False)
        counting = np.arange(self.longest, dtype=np.int64)
        self._copy(array, counting, np.zeros_like(self._starts), self._sizes > 0)
        sequence_ids = self._sequences.repeat(self._sizes).reshape(self._shape)
        boundaries = self._boundaries.astype(np.int32)
        return positions, torch.from_numpy(sequence_ids), torch.from_numpy(boundaries)

    def _lay_out_on_host(self, values: Array, dtype: torch.dtype) -> torch.Tensor:
        # The memory of an earlier output, since page faults would take most of the time.
        blanks = OutputAllocator([TensorSpec(values.shape[1:], dtype)])
        (array,), (tensor,) = blanks.make(self._shape, pinned=False)
        is_padding = self._sequences == _PADDING
        zeros = np.zeros((self._sizes[is_padding].max(initial=0), *values.shape[1:]), values.dtype)
        self._copy(array, values, self._starts, ~is_padding)
        self._copy(array, zeros, np.zeros_like(self._starts), is_padding)
        return tensor

    def _copy(self, rows: Array, source: Array, starts: Array, is_chosen: Array) -> None:
        """Fills the chosen segments of `rows` with the items of `source` from `starts` on."""
        target_bytes = rows.reshape(-1).view(np.uint8).data
        source_bytes = np.ascontiguousarray(source).reshape(-1).view(np.uint8).data
        edges = [self._boundaries[:-1], self._boundaries[1:], starts, starts + self._sizes]
        byte_edges = np.stack(edges)[:, is_chosen] * source[:1].nbytes
        for first, stop, start, end in zip(*byte_edges.tolist(), strict=True):
            target_bytes[first:stop] = source_bytes[start:end]
