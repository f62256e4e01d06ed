"""The statistics that a LeRobot dataset gives of a feature, for each episode and for all."""

from typing import NamedTuple

import numpy as np

from alfbuf.datasets.exporters.episodes import Rows
from alfbuf.datasets.exporters.lerobot_features import Feature, FeatureKind
from alfbuf.system.memory import Array
from alfbuf.typing import Json

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}

# The statistics of a camera, or of a large array, are taken from only some frames of each episode.
_MOST_VALUES_OF_SMALL_ARRAY = 4096
_FRAMES_PER_EPISODE = 32
_PIXELS_PER_SIDE = 128  # about how many pixels along a frame's longer side count

# The quantiles of the whole dataset are taken from at most so many of a feature's samples.
_KEPT_NUMBERS = 2**22  # if every frame counts
_KEPT_SAMPLES_OF_SUBSET = 2**17  # if only some frames do


class Samples(NamedTuple):
    """The values that stand for one feature in one episode.

    Attributes:
        values: ``[n, ...]``. The statistics are taken along the first axis.
        is_complete: whether these are all the values that the episode has.
    """

    values: Array
    is_complete: bool = True


def samples_of(feature: Feature, steps: Rows) -> Samples:
    """Reads an episode's samples of a feature that is no text.

    As in LeRobot, all axes but the last are pooled. A camera gives ``[n, channels, 1, 1]``, with
    colours from 0 to 1.
    """
    shape = feature.listing["shape"]
    is_small = len(shape) == 1 or feature.spec.numel <= _MOST_VALUES_OF_SMALL_ARRAY
    if feature.kind is FeatureKind.NUMBERS and is_small:
        return Samples(steps.read_leaf(feature.path).reshape(-1, shape[-1]))
    values = steps.evenly_spaced(_FRAMES_PER_EPISODE).read_leaf(feature.path)
    if feature.kind is FeatureKind.NUMBERS:
        return Samples(values.reshape(-1, shape[-1]), is_complete=False)
    height, width, channels = shape
    stride = max(max(height, width) // _PIXELS_PER_SIDE, 1)
    pixels = values[:, ::stride, ::stride].reshape(-1, channels, 1, 1)
    if feature.kind is not FeatureKind.DEPTH_VIDEO:
        pixels = pixels / 255
    return Samples(pixels, is_complete=False)


class Statistics:
    """Gathers one feature's statistics. In the total, each episode weighs as much as it has steps.

    Args:
        total_steps: how many steps all the episodes have together.
    """

    def __init__(self, total_steps: int) -> None:
        self._total_steps = total_steps
        self._episodes: list[dict[str, Array]] = []
        self._kept_samples: list[Array] = []
        self._rng = np.random.default_rng(0)

    @np.errstate(invalid="ignore", over="ignore")
    def add_episode(self, samples: Samples, steps: int) -> dict[str, Json]:
        """Counts an episode of so many steps, and returns its own statistics."""
        values = samples.values.astype(np.float64)
        episode = {
            "min": values.min(0),
            "max": values.max(0),
            "mean": values.mean(0),
            "std": values.std(0),
            "count": np.array([steps]),
        }
        self._episodes.append(episode)
        self._kept_samples.append(self._samples_to_keep(values, steps, samples.is_complete))
        return _as_lists(episode | _quantiles(values))

    @np.errstate(invalid="ignore", over="ignore")
    def total(self) -> dict[str, Json]:
        """Returns the statistics of all episodes together."""
        means = self._stacked("mean")
        weights = self._stacked("count")[:, 0]
        mean = np.average(means, 0, weights)
        variance = np.average(self._stacked("std") ** 2 + (means - mean) ** 2, 0, weights)
        total = {
            "min": self._stacked("min").min(0),
            "max": self._stacked("max").max(0),
            "mean": mean,
            "std": np.sqrt(variance),
            "count": weights.sum(keepdims=True),
        }
        return _as_lists(total | _quantiles(np.concatenate(self._kept_samples)))

    def _stacked(self, name: str) -> Array:
        """Returns one statistic of every episode, ``[episodes, ...]``."""
        return np.stack([episode[name] for episode in self._episodes])

    def _samples_to_keep(self, values: Array, steps: int, is_complete: bool) -> Array:
        """Returns an episode's part of the samples from which the total's quantiles are taken.

        A small dataset keeps all values. Otherwise they are drawn at random, in proportion to the
        episode's steps.
        """
        budget = _KEPT_NUMBERS / values[0].size if is_complete else _KEPT_SAMPLES_OF_SUBSET
        count = max(round(budget * steps / self._total_steps), 1)
        if is_complete and count >= len(values):
            return values
        return values[self._rng.choice(len(values), count, replace=count > len(values))]


def _quantiles(values: Array) -> dict[str, Array]:
    quantiles = np.quantile(values, list(_QUANTILES.values()), axis=0)
    return dict(zip(_QUANTILES, quantiles, strict=True))


def _as_lists(statistics: dict[str, Array]) -> dict[str, Json]:
    return {name: values.tolist() for name, values in statistics.items()}
