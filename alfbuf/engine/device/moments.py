"""The running statistics that `Normalize` scales by, and the scaling itself."""

from collections.abc import Sequence

import torch

from alfbuf.engine.plan import Scaled, Statistics, real_dtype

_NUMBERS_AT_ONCE = 2**24

# Numbers of this size or more are not counted, so that sums of squares stay finite.
_TOO_LARGE = {torch.float64: 1e100, torch.float32: 1e13}


class Moments:
    """Keeps the running statistics. Steps are counted as they are written.

    The host engine counts them when a batch needs them. That cannot be done here, because a draw
    does not know how many steps are new.

    Attributes:
        statistics: Which leaves are counted, and how.
        sums: ``[3, statistics.size]``. For each number, it holds the count, the mean and the sum of
            squared deviations. For a range, it holds the count, the minimum and the maximum.
    """

    def __init__(self, statistics: Statistics, device: torch.device, real: torch.dtype) -> None:
        self.statistics = statistics
        self.sums = torch.zeros(3, statistics.size, dtype=real, device=device)

    def mean_and_std(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns what to subtract and what to divide by, as new tensors ``[statistics.size]``.

        For a range, those are its middle and half its width. The second is at least `min_std`.
        Before any step, they are 0 and 1.
        """
        if self.statistics.is_range:
            count, low, high = self.sums
            std = (high - low) / 2
            mean = low + std
        else:
            count, mean, squares = self.sums
            std = (squares / count).sqrt_()
            mean = mean.clone()
        return mean, std.clamp_(min=self.statistics.min_std).masked_fill_(count == 0, 1)

    def sums_with(self, leaves: Sequence[torch.Tensor], is_step: torch.Tensor) -> torch.Tensor:
        """Returns a copy of `sums` in which some more rows are counted.

        Args:
            leaves: One tensor ``[rows, ...]`` for each of the statistics' leaves.
            is_step: Which of the rows count, ``[rows]``.
        """
        sums = self.sums.clone()
        count_into = _widen_range if self.statistics.is_range else _merge_moments
        for leaf, numbers in zip(leaves, self.statistics.numbers, strict=True):
            numbers_per_row = numbers.stop - numbers.start
            values = leaf.reshape(len(is_step), numbers_per_row)
            rows_at_once = max(_NUMBERS_AT_ONCE // max(numbers_per_row, 1), 1)
            for first in range(0, len(values), rows_at_once):
                chunk = slice(first, first + rows_at_once)
                floats = values[chunk].to(sums.dtype)
                is_counted = (floats.abs() < _TOO_LARGE[sums.dtype]) & is_step[chunk, None]
                count_into(sums[:, numbers], floats, is_counted)
        return sums


def scale(
    values: torch.Tensor, mean: torch.Tensor, std: torch.Tensor, clip: float | None
) -> torch.Tensor:
    """Returns ``(values - mean) / std``, clamped to `clip` either way unless that is None."""
    scaled = (values.to(mean.dtype) - mean) / std
    if clip is not None:
        scaled = scaled.clamp(-clip, clip)
    return scaled.to(real_dtype(values.dtype))


def scale_node(
    node: Scaled, values: torch.Tensor, mean_and_std: tuple[torch.Tensor, torch.Tensor]
) -> torch.Tensor:
    """Returns the value of `node`, given the `values` of its source, ``[N, k, *shape]``."""
    all_means, all_stds = mean_and_std
    mean = all_means[node.numbers].reshape(values.shape[2:])
    std = all_stds[node.numbers].reshape(values.shape[2:])
    return scale(values, mean, std, node.clip)


def _widen_range(sums: torch.Tensor, values: torch.Tensor, is_counted: torch.Tensor) -> None:
    """Updates the count, the minimum and the maximum in `sums` with `values`, ``[rows, n]``."""
    count, low, high = sums
    was_empty = count == 0
    count += is_counted.sum(0)
    for bound, neutral, extreme in ((low, torch.inf, torch.amin), (high, -torch.inf, torch.amax)):
        old = bound.masked_fill(was_empty, neutral)[None]
        new = values.where(is_counted, neutral)
        bound.copy_(extreme(torch.cat([old, new]), 0).masked_fill_(count == 0, 0))


def _merge_moments(sums: torch.Tensor, values: torch.Tensor, is_counted: torch.Tensor) -> None:
    """Updates the count, the mean and the squares in `sums` with `values`, ``[rows, n]``.

    This is the parallel algorithm for the variance of Chan, Golub and LeVeque.
    """
    count, mean, squares = sums
    is_left_out = ~is_counted
    new_count = is_counted.sum(0, dtype=sums.dtype)
    deviations = (values - mean).masked_fill_(is_left_out, 0)
    mean_difference = deviations.sum(0) / new_count.clamp(min=1)
    new_fraction = new_count / (count + new_count).clamp_(min=1)
    squares += deviations.sub_(mean_difference).masked_fill_(is_left_out, 0).square_().sum(0)
    squares.addcmul_(mean_difference.square(), count * new_fraction)
    mean.addcmul_(mean_difference, new_fraction)
    count += new_count
