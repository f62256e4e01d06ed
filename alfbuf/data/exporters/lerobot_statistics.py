"""The statistics that a LeRobot dataset gives of a feature, for each episode and for all."""

from typing import Any

import numpy as np
import torch

from alfbuf.data.exporters.lerobot_features import Feature, Kind
from alfbuf.data.exporters.lerobot_rows import Steps
from alfbuf.system.memory import Array

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_MOST_KEPT = 2**22  # numbers, from which the quantiles of the whole dataset are taken
_FRAMES = 32  # of an episode, from which a camera's statistics are taken
_SIDE = 128  # about the most pixels along a frame that count
_LARGEST_TABLE = 4096  # numbers; a larger array with a few channels counts as a picture


def is_picture(feature: Feature) -> bool:
    """A picture has statistics for each channel. Any other feature has them for each number."""
    spec = feature.spec
    looks_like_one = spec.ndim == 3 and spec.shape[2] <= 4 and spec.numel > _LARGEST_TABLE
    return feature.kind is not Kind.NUMBERS or looks_like_one


def pixels_of(feature: Feature, steps: Steps) -> Array:
    """Some pixels ``[n, channels, 1, 1]`` of an episode. Colours are from 0 to 1."""
    stride = max(max(feature.spec.shape[:2]) // _SIDE, 1)
    pixels = steps.spread(_FRAMES).values(feature.path)[:, ::stride, ::stride]
    is_colour = feature.kind is not Kind.NUMBERS and feature.spec.dtype is torch.uint8
    return pixels.reshape(-1, feature.spec.shape[2], 1, 1) / (255 if is_colour else 1)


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

    def add(self, samples: Array, steps: int) -> dict[str, Any]:
        """Takes the values ``[n, ...]`` that stand for an episode, and gives its statistics."""
        samples = samples.astype(np.float64)
        episode = {
            "min": samples.min(0),
            "max": samples.max(0),
            "mean": samples.mean(0),
            "std": samples.std(0),
            "count": np.array([steps]),
        }
        self._episodes.append(episode)
        self._kept.append(self._share_to_keep(samples, steps))
        return _as_lists(episode | _quantiles(samples))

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

    def _share_to_keep(self, samples: Array, steps: int) -> Array:
        """All rows of a small dataset. Of a large one, a random share that fits the memory."""
        share = _MOST_KEPT / samples[0].size / self._steps
        if share >= 1 and len(samples) == steps:
            return samples
        count = max(round(share * steps), 1)
        return samples[self._rng.choice(len(samples), count, replace=count > len(samples))]


def _quantiles(samples: Array) -> dict[str, Array]:
    return dict(zip(_QUANTILES, np.quantile(samples, [*_QUANTILES.values()], 0), strict=True))


def _as_lists(statistics: dict[str, Array]) -> dict[str, Any]:
    return {name: values.tolist() for name, values in statistics.items()}
