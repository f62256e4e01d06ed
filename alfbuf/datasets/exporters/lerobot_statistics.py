"""The statistics that a LeRobot dataset gives of a feature, for each episode and for all."""

from typing import Any, NamedTuple

import numpy as np

from alfbuf.datasets.exporters.lerobot_features import Feature, Kind
from alfbuf.datasets.exporters.lerobot_rows import Steps
from alfbuf.system.memory import Array

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_MOST_KEPT = 2**22  # numbers, from which the quantiles of the whole dataset are taken
_PIXELS_KEPT = 2**17  # likewise, of a camera
_FRAMES = 32  # of an episode, from which the statistics of a camera or a large array are taken
_SIDE = 128  # about the most pixels along a frame that count
_LARGEST_TABLE = 4096  # numbers; an array with more is large


class Samples(NamedTuple):
    """The values ``[n, ...]`` that stand for an episode, and whether those are all that it has."""

    values: Array
    are_all: bool = True


def samples_of(feature: Feature, steps: Steps) -> Samples:
    """As in LeRobot, all axes but the last are pooled, and colours are from 0 to 1."""
    shape = feature.listing["shape"]
    if feature.kind is Kind.NUMBERS and (len(shape) == 1 or feature.spec.numel <= _LARGEST_TABLE):
        return Samples(steps.values(feature.path).reshape(-1, shape[-1]))
    values = steps.spread(_FRAMES).values(feature.path)
    if feature.kind is Kind.NUMBERS:
        return Samples(values.reshape(-1, shape[-1]), are_all=False)
    stride = max(max(shape[:2]) // _SIDE, 1)
    pixels = values[:, ::stride, ::stride].reshape(-1, shape[-1], 1, 1)
    return Samples(pixels if feature.kind is Kind.DEPTH_VIDEO else pixels / 255, are_all=False)


class Statistics:
    """Of one feature. In the total, each episode weighs as much as it has steps.

    Args:
        steps: how many all the episodes have together.
    """

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._episodes: list[dict[str, Array]] = []
        self._kept: list[Array] = []
        self._rng = np.random.default_rng(0)

    @np.errstate(invalid="ignore", over="ignore")
    def add(self, given: Samples, steps: int) -> dict[str, Any]:
        """Takes an episode with so many steps, and gives its own statistics."""
        samples = given.values.astype(np.float64)
        episode = {
            "min": samples.min(0),
            "max": samples.max(0),
            "mean": samples.mean(0),
            "std": samples.std(0),
            "count": np.array([steps]),
        }
        self._episodes.append(episode)
        self._kept.append(self._share_to_keep(samples, steps, given.are_all))
        return _as_lists(episode | _quantiles(samples))

    @np.errstate(invalid="ignore", over="ignore")
    def total(self) -> dict[str, Any]:
        each = {name: np.stack([it[name] for it in self._episodes]) for name in self._episodes[0]}
        weights = each["count"][:, 0]
        mean = np.average(each["mean"], 0, weights)
        variance = np.average(each["std"] ** 2 + (each["mean"] - mean) ** 2, 0, weights)
        total = {
            "min": each["min"].min(0),
            "max": each["max"].max(0),
            "mean": mean,
            "std": np.sqrt(variance),
            "count": weights.sum(keepdims=True),
        }
        return _as_lists(total | _quantiles(np.concatenate(self._kept)))

    def _share_to_keep(self, samples: Array, steps: int, are_all: bool) -> Array:
        """All values of a small dataset. Of a large one, a random share that fits the memory."""
        most = _MOST_KEPT / samples[0].size if are_all else _PIXELS_KEPT
        count = max(round(most * steps / self._steps), 1)
        if are_all and count >= len(samples):
            return samples
        return samples[self._rng.choice(len(samples), count, replace=count > len(samples))]


def _quantiles(samples: Array) -> dict[str, Array]:
    return dict(zip(_QUANTILES, np.quantile(samples, [*_QUANTILES.values()], 0), strict=True))


def _as_lists(statistics: dict[str, Array]) -> dict[str, Any]:
    return {name: values.tolist() for name, values in statistics.items()}
