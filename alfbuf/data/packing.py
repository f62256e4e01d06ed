"""Sequences of different lengths, laid whole into rows of one length."""

import bisect
from typing import NamedTuple

import numpy as np
import torch

from alfbuf import nest
from alfbuf.engine.outputs import Blanks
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
        sequence_ids: int64 ``[rows, max_tokens]``: each token's index in the batch, or -1 for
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


def _first_fit_decreasing(lengths: Array, max_tokens: int) -> tuple[list[int], list[int]]:
    """The sequence and the size of each segment, row after row.

    It fills one row at a time with the longest sequences that still fit. That gives the same rows
    as trying each sequence in every row, with a binary search in place of the tries.
    """
    order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)][::-1]
    waiting = order.tolist()
    waiting_sizes = lengths[order].tolist()
    sequences = []
    sizes = []
    while waiting:
        room = max_tokens
        while fitting := bisect.bisect_right(waiting_sizes, room):
            sequences.append(waiting.pop(fitting - 1))
            sizes.append(waiting_sizes.pop(fitting - 1))
            room -= sizes[-1]
        if room:
            sequences.append(_PADDING)
            sizes.append(room)
    return sequences, sizes


class _Segments:
    """Where each sequence goes, once the rows lie end to end."""

    def __init__(self, lengths: Array, max_tokens: int) -> None:
        self._sequences, self._sizes = _first_fit_decreasing(lengths, max_tokens)
        self._boundaries = np.cumsum([0, *self._sizes])
        if self._boundaries[-1] > _MOST_TOKENS:
            raise InvalidValueError(
                "the rows would hold more than 2**31 tokens: pack fewer at once"
            )
        self._shape = int(self._boundaries[-1]) // max_tokens, max_tokens
        self.longest = max(self._sizes, default=0)
        self._starts = (lengths.cumsum() - lengths)[self._sequences].tolist()

    def lay_out(self, values: torch.Tensor) -> torch.Tensor:
        """A `Ragged`'s values as ``[rows, max_tokens, *item_shape]``."""
        if is_host(values.device) and not values.requires_grad:
            spec = TensorSpec(values.shape[1:], values.dtype)
            return self._joined(self._pieces_of(as_array(values)), spec)
        # Index 0 stands for padding.
        indices = self._joined(self._pieces_of(np.arange(1, len(values) + 1)), _INDEX)
        signed = as_signed(values)
        padded = torch.cat([signed.new_zeros(1, *values.shape[1:]), signed])
        rows = padded[to_device(indices, values.device)]
        return rows if signed is values else rows.view(values.dtype)

    def indices(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The positions, the sequence ids and the boundaries of `Packed`, on the host."""
        counting = np.arange(self.longest, dtype=np.int64)
        positions = self._joined([counting[:size] for size in self._sizes], _INDEX)
        sequence_ids = np.array(self._sequences, np.int64).repeat(self._sizes).reshape(self._shape)
        boundaries = self._boundaries.astype(np.int32)
        return positions, torch.from_numpy(sequence_ids), torch.from_numpy(boundaries)

    def _pieces_of(self, values: Array) -> list[Array]:
        zeros = np.broadcast_to(np.zeros((), values.dtype), (self.longest, *values.shape[1:]))
        return [
            zeros[:size] if sequence == _PADDING else values[start : start + size]
            for sequence, start, size in zip(
                self._sequences, self._starts, self._sizes, strict=True
            )
        ]

    def _joined(self, pieces: list[Array], spec: TensorSpec) -> torch.Tensor:
        """In the memory of an earlier output, since page faults would take most of the time."""
        (array,), (tensor,) = Blanks([spec]).make(self._shape, pinned=False)
        if pieces:
            np.concatenate(pieces, out=array.reshape(self._boundaries[-1], *spec.shape))
        return tensor
