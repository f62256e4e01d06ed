"""The running mean and variance that `Normalize` scales by."""

from collections.abc import Sequence

import torch

from alfbuf.engine.plan import Scaled, Statistics, real_dtype

_NUMBERS_AT_ONCE = 2**24

# Larger numbers are left out, so that sums of squares stay finite.
_TOO_LARGE = {torch.float64: 1e100, torch.float32: 1e13}


class Moments:
    """Counts each step as it is written, since a draw cannot know how many are new.

    Attributes:
        sums: ``[3, numbers]``: the count, the mean and the sum of squared deviations of each.
            For a range, the count, the least value and the largest.
    """

    def __init__(self, statistics: Statistics, device: torch.device, real: torch.dtype) -> None:
        self.statistics = statistics
        self.sums = torch.zeros(3, statistics.size, dtype=real, device=device)

    def mean_and_std(self) -> tuple[torch.Tensor, torch.Tensor]:
        """New tensors ``[numbers]``. Before any step they are 0 and 1."""
        if self.statistics.is_range:
            count, low, high = self.sums
            std = (high - low) / 2
            mean = low + std
        else:
            count, mean, squares = self.sums
            std = (squares / count).sqrt_()
            mean = mean.clone()
        return mean, std.clamp_(min=self.statistics.min_std).masked_fill_(count == 0, 1)

    def with_more(self, leaves: Sequence[torch.Tensor], is_step: torch.Tensor) -> torch.Tensor:
        """`sums` with some rows counted too.

        Args:
            leaves: ``[rows, ...]``, one for each of the statistics' leaves.
            is_step: ``[rows]``, whether each row counts.
        """
        sums = self.sums.clone()
        merge = _widen_range if self.statistics.is_range else _merge
        for leaf, numbers in zip(leaves, self.statistics.numbers, strict=True):
            values = leaf.reshape(len(is_step), numbers.stop - numbers.start)
            stride = max(_NUMBERS_AT_ONCE // max(values.shape[1], 1), 1)
            for first in range(0, len(values), stride):
                some = slice(first, first + stride)
                reals = values[some].to(sums.dtype)
                is_counted = (reals.abs() < _TOO_LARGE[sums.dtype]) & is_step[some, None]
                merge(sums[:, numbers], reals, is_counted)
        return sums


def scale(
    values: torch.Tensor, mean: torch.Tensor, std: torch.Tensor, clip: float | None
) -> torch.Tensor:
    scaled = (values.to(mean.dtype) - mean) / std
    return (scaled if clip is None else scaled.clamp(-clip, clip)).to(real_dtype(values.dtype))


def scale_node(
    node: Scaled, values: torch.Tensor, mean_and_std: tuple[torch.Tensor, torch.Tensor]
) -> torch.Tensor:
    """`node`, given the `values` ``[N, k, *shape]`` of its source."""
    mean, std = (each[node.numbers].reshape(values.shape[2:]) for each in mean_and_std)
    return scale(values, mean, std, node.clip)


def _widen_range(sums: torch.Tensor, values: torch.Tensor, is_counted: torch.Tensor) -> None:
    count, low, high = sums
    had_none = count == 0
    count += is_counted.sum(0)
    for bound, far, extreme in ((low, torch.inf, torch.amin), (high, -torch.inf, torch.amax)):
        both = torch.cat([bound.masked_fill(had_none, far)[None], values.where(is_counted, far)])
        bound.copy_(extreme(both, 0).masked_fill_(count == 0, 0))


def _merge(sums: torch.Tensor, values: torch.Tensor, is_counted: torch.Tensor) -> None:
    """Counts `values`, ``[rows, numbers]``, by the rule of Chan, Golub and LeVeque."""
    count, mean, squares = sums
    is_left_out = ~is_counted
    more = is_counted.sum(0, dtype=sums.dtype)
    deviations = (values - mean).masked_fill_(is_left_out, 0)
    shift = deviations.sum(0) / more.clamp(min=1)
    share = more / (count + more).clamp_(min=1)
    squares += deviations.sub_(shift).masked_fill_(is_left_out, 0).square_().sum(0)
    squares.addcmul_(shift.square(), count * share)
    mean.addcmul_(shift, share)
    count += more
