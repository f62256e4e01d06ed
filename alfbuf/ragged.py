"""`Ragged`, the type in which a batch gives the rows of a ragged field."""

from collections.abc import Iterator
from typing import Any, Self

import torch
from torch.utils import _pytree


class Ragged:
    """A batch of rows of different lengths. It can be moved and pinned as a tensor can.

    `len`, iteration and indexing work on the axes of `lengths`. An index that names one row gives
    that row as a tensor ``[length, *item_shape]``, which is a view of `values`. Any other index
    gives a `Ragged`.

    Attributes:
        values: the items of all rows, row after row, as ``[lengths.sum(), *item_shape]``.
        lengths: the number of items in each row, as int64 in the shape of the batch.
    """

    __slots__ = ("lengths", "values")

    values: torch.Tensor
    lengths: torch.Tensor

    # There is no `__init__`, because pickles of release 0.1.0 call only this.
    def __new__(cls, values: torch.Tensor, lengths: torch.Tensor) -> Self:
        ragged = object.__new__(cls)
        ragged.values = values
        ragged.lengths = lengths
        return ragged

    def __reduce__(self) -> tuple[object, ...]:
        return Ragged, (self.values, self.lengths)

    def __repr__(self) -> str:
        return f"Ragged(values={self.values!r}, lengths={self.lengths!r})"

    @property
    def shape(self) -> torch.Size:
        """The shape of the batch, which is that of `lengths`."""
        return self.lengths.shape

    @property
    def offsets(self) -> torch.Tensor:
        """Where each row begins in `values`, and last the end: int64 ``[lengths.numel() + 1]``."""
        return torch.nn.functional.pad(self.lengths.flatten().cumsum(0), (1, 0))

    def __len__(self) -> int:
        if not self.lengths.ndim:
            raise TypeError("this Ragged is a single row with no batch axis: use its values")
        return len(self.lengths)

    def __bool__(self) -> bool:
        return not self.lengths.ndim or len(self.lengths) > 0

    def __iter__(self) -> Iterator[Any]:
        if not len(self):
            return iter(())
        if self.lengths.ndim == 1:
            return iter(torch.split(self.values, self.lengths.tolist()))
        parts = torch.split(self.values, self.lengths.flatten(1).sum(1).tolist())
        return map(Ragged, parts, self.lengths)

    def __getitem__(self, index: Any) -> Any:
        starts = self.offsets[:-1].view(self.shape)[index]
        lengths = self.lengths[index]
        if not lengths.ndim:
            return self.values.narrow(0, int(starts), int(lengths))
        flat_lengths = lengths.flatten()
        new_starts = flat_lengths.cumsum(0) - flat_lengths
        # For each item of the result, how much further on it lies in `self.values`.
        shifts = (starts.flatten() - new_starts).repeat_interleave(flat_lengths)
        item_indices = shifts + torch.arange(len(shifts), device=shifts.device)
        return Ragged(self.values.index_select(0, item_indices), lengths)

    def padded(self, fill: complex = 0) -> torch.Tensor:
        """Returns a tensor ``[*lengths.shape, longest, *item_shape]`` of the padded rows.

        Args:
            fill: the value that follows the end of each row, up to the length of the longest.
        """
        longest = int(self.lengths.max()) if self.lengths.numel() else 0
        is_real = torch.arange(longest, device=self.lengths.device) < self.lengths[..., None]
        result = self.values.new_full((*is_real.shape, *self.values.shape[1:]), fill)
        result[is_real] = self.values
        return result

    def to(self, *arguments: Any, **options: Any) -> "Ragged":
        """Moves or converts `values` as `torch.Tensor.to` does, and returns the new `Ragged`.

        The lengths go to the same device, and stay int64.
        """
        values = self.values.to(*arguments, **options)
        is_async = options.get("non_blocking", False)
        return Ragged(values, self.lengths.to(values.device, non_blocking=is_async))

    def cpu(self) -> "Ragged":
        """Returns these rows on the CPU."""
        return self.to("cpu")

    def cuda(self, *arguments: Any, **options: Any) -> "Ragged":
        """Returns these rows on a GPU. It takes the arguments of `torch.Tensor.cuda`."""
        values = self.values.cuda(*arguments, **options)
        lengths = self.lengths.cuda(*arguments, **options)
        return Ragged(values, lengths)

    def pin_memory(self) -> "Ragged":
        """Returns these rows in pinned memory. A DataLoader that pins its batches calls this."""
        return Ragged(self.values.pin_memory(), self.lengths.pin_memory())


_pytree.register_pytree_node(
    Ragged,
    lambda ragged: ([ragged.values, ragged.lengths], None),
    lambda parts, _: Ragged(*parts),
    serialized_type_name="alfbuf.Ragged",
)
