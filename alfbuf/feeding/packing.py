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
_PADDING = -1  # the sequence id of padding
_MOST_TOKENS = 2**31 - 1  # since the kernels' boundaries are int32


class Packed(NamedTuple):
    """A batch whose sequences lie in rows of one length. `pack` returns it.

    A *segment* is one sequence, or the padding at the end of a row.

    Attributes:
        batch: the batch, with ``[rows, max_tokens, *item_shape]`` for each `Ragged`, and zeros as
            padding. Its other fields stay as they are, so `sequence_ids` indexes them.
        positions: int64 ``[rows, max_tokens]``, from 0 in each segment.
        sequence_ids: int32 ``[rows, max_tokens]``: each token's index in the batch, or -1 for
            padding. Tokens of one row may attend to each other where these are equal.
        boundaries: int32 ``[segments + 1]``: where each segment begins once the rows lie end to
            end, and then the end. Kernels for variable lengths call it ``cu_seqlens``.
        longest: the length of the longest segment, which those kernels call ``max_seqlen``.
    """

    batch: Nest
    positions: torch.Tensor
    sequence_ids: torch.Tensor
    boundaries: torch.Tensor
    longest: int

    @property
    def mask(self) -> torch.Tensor:
        """A bool tensor ``[rows, max_tokens]`` that is false on padding."""
        return self.sequence_ids != _PADDING


def pack(batch: Nest, max_tokens: int) -> Packed:
    """Lays whole sequences into rows: the longest first, each in the first row that has room.

    Args:
        batch: a `Ragged`, or a nest with one or more that all have the same lengths. If the lengths
            have several axes, the sequences are numbered as if they were flat. An empty sequence
            takes no room.
        max_tokens: the length of a row.

    Returns:
        The packed batch, and the indices that attention needs, on the device of the values.

    Raises:
        InvalidValueError: if a sequence is longer than `max_tokens`, or there is no `Ragged`.
        ShapeError: if two ragged fields differ in their lengths.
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
    return Packed(
        batch=nest.pack_sequence_as(batch, list(leaves.values())),
        positions=to_device(segments.positions(), device),
        sequence_ids=to_device(segments.sequence_ids(), device),
        boundaries=to_device(segments.boundaries(), device),
        longest=segments.longest,
    )


def _common_lengths(ragged: dict[str, Ragged]) -> Array:
    """Returns the lengths, flattened, that all of the ragged fields must have."""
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
    """Returns the size of each segment, row after row. Padding has its size negated.

    It fills one row at a time with the longest sequences that still fit. That gives the same rows
    as trying each sequence in every row, with a binary search in place of the tries.
    """
    waiting = np.sort(lengths[lengths > 0]).tolist()
    sizes = []
    while waiting:
        room = max_tokens
        while waiting and waiting[0] <= room:
            longest_that_fits = waiting.pop(bisect.bisect_right(waiting, room) - 1)
            sizes.append(longest_that_fits)
            room -= longest_that_fits
        if room:
            sizes.append(-room)
    return np.array(sizes, np.int64)


class _Segments:
    """Says where each sequence goes. Tokens are counted as if the rows lay end to end."""

    def __init__(self, lengths: Array, max_tokens: int) -> None:
        signed_sizes = _first_fit_decreasing(lengths, max_tokens)
        self._sizes: Array = np.abs(signed_sizes)
        self._boundaries = np.append(0, self._sizes.cumsum())
        tokens = int(self._boundaries[-1])
        if tokens > _MOST_TOKENS:
            raise InvalidValueError("the rows would hold over 2**31 tokens: pack fewer at once")
        self._shape = (tokens // max_tokens, max_tokens)
        self.longest = int(self._sizes.max(initial=0))

        # Sequences of one length take the segments of that size, in the order of the batch.
        count = np.count_nonzero(lengths)
        segments_by_size = np.argsort(-signed_sizes, kind="stable")[:count]
        sequences_by_length = np.argsort(-lengths, kind="stable")[:count]
        # For each segment: the index of its sequence, and where that begins in a Ragged's values.
        self._sequences = np.full(len(signed_sizes), _PADDING, np.int32)
        self._sequences[segments_by_size] = sequences_by_length
        self._source_starts = (lengths.cumsum() - lengths)[self._sequences]

    def lay_out(self, values: torch.Tensor) -> torch.Tensor:
        """Returns a `Ragged`'s values as ``[rows, max_tokens, *item_shape]``."""
        if is_host(values.device) and not values.requires_grad:
            return self._lay_out_on_host(as_array(values), values.dtype)
        # The indices of the values are laid out instead. They count from 1, and 0 is for padding.
        indices = self._lay_out_on_host(np.arange(1, len(values) + 1, dtype=np.int64), torch.int64)
        signed = as_signed(values)
        padded = torch.cat([signed.new_zeros(1, *values.shape[1:]), signed])
        rows = padded[to_device(indices, values.device)]
        return rows if signed is values else rows.view(values.dtype)

    def positions(self) -> torch.Tensor:
        """Returns `Packed.positions`, on the host."""
        array, tensor = self._allocate_rows(_INDEX)
        counting = np.arange(self.longest, dtype=np.int64)
        self._copy_segments(array, counting, np.zeros_like(self._source_starts), self._sizes > 0)
        return tensor

    def sequence_ids(self) -> torch.Tensor:
        """Returns `Packed.sequence_ids`, on the host."""
        return torch.from_numpy(self._sequences.repeat(self._sizes).reshape(self._shape))

    def boundaries(self) -> torch.Tensor:
        """Returns `Packed.boundaries`, on the host."""
        return torch.from_numpy(self._boundaries.astype(np.int32))

    def _lay_out_on_host(self, values: Array, dtype: torch.dtype) -> torch.Tensor:
        item_shape = values.shape[1:]
        array, tensor = self._allocate_rows(TensorSpec(item_shape, dtype))
        is_padding = self._sequences == _PADDING
        longest_padding = self._sizes[is_padding].max(initial=0)
        zeros = np.zeros((longest_padding, *item_shape), values.dtype)
        self._copy_segments(array, values, self._source_starts, ~is_padding)
        self._copy_segments(array, zeros, np.zeros_like(self._source_starts), is_padding)
        return tensor

    def _allocate_rows(self, item: TensorSpec) -> tuple[Array, torch.Tensor]:
        """Returns an array and a tensor over one unfilled ``[rows, max_tokens, *item.shape]``.

        The memory is that of an earlier output, since page faults would take most of the time.
        """
        (array,), (tensor,) = OutputAllocator([item]).make(self._shape, pinned=False)
        return array, tensor

    def _copy_segments(self, rows: Array, source: Array, starts: Array, is_chosen: Array) -> None:
        """Fills each chosen segment of `rows` with the items of `source` from its start on.

        `starts` and `is_chosen` have one value for each segment.
        """
        # Slices of a memoryview are copied with less overhead than those of an array.
        target_bytes = rows.reshape(-1).view(np.uint8).data
        source_bytes = np.ascontiguousarray(source).reshape(-1).view(np.uint8).data
        item_bytes = source[:1].nbytes
        edges = [self._boundaries[:-1], self._boundaries[1:], starts, starts + self._sizes]
        byte_edges = (np.stack(edges)[:, is_chosen] * item_bytes).tolist()
        for target_start, target_stop, source_start, source_stop in zip(*byte_edges, strict=True):
            target_bytes[target_start:target_stop] = source_bytes[source_start:source_stop]
