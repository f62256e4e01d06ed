"""Goes through the values of a stored buffer and summarises them, for reports and for plots."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
import torch

from alfbuf.byte_specs import RaggedSpec, TextSpec
from alfbuf.files.saved import SavedBuffer
from alfbuf.replay.listing import returns_of
from alfbuf.specs import NUMPY_DTYPES, TensorSpec, bytes_of
from alfbuf.store.index import Runs
from alfbuf.store.inputs import widen_bfloat16
from alfbuf.system.memory import Array


@dataclasses.dataclass
class Summary:
    """The range and the mean of some real numbers, which are added a chunk at a time.

    Attributes:
        low: the least value that is not NaN. It is an int if the values are integers.
        high: the largest value that is not NaN.
        finite_sum: the sum of the finite values, from which the mean is worked out.
    """

    low: float = math.inf
    high: float = -math.inf
    finite_sum: float = 0
    finite_count: int = 0
    nan_count: int = 0

    def add(self, values: Array) -> None:
        """Counts an array of any shape in."""
        finite = values
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            is_nan = np.isnan(values)
            self.nan_count += int(is_nan.sum())
            values = values[~is_nan]
            finite = values[np.isfinite(values)]
        if not values.size:
            return
        self.low = min(self.low, values.min().item())
        self.high = max(self.high, values.max().item())
        with np.errstate(over="ignore"):
            self.finite_sum += float(finite.sum(dtype=float))
        self.finite_count += finite.size

    def format_mean(self) -> str:
        return f"{self.finite_sum / self.finite_count:.6g}" if self.finite_count else "-"

    def format_range(self) -> str:
        if self.low > self.high:
            return f"{self.nan_count:,} NaN" if self.nan_count else "no values"
        form = ".6g" if isinstance(self.low, float) else "d"
        text = f"{self.low:{form}} to {self.high:{form}}"
        return f"{text}, and {self.nan_count:,} NaN" if self.nan_count else text


def episode_statistics(saved: SavedBuffer) -> dict[str, Array]:
    """Returns the lengths of the complete episodes, and their returns if there is a reward field.

    An episode is complete if it is stored from its start to its real end. Each array is under its
    caption. The dict is empty if no episode is complete.
    """
    assert saved.episodes
    listed = saved.listed_episodes
    complete = listed.subset(listed.is_whole & listed.bounds.is_closed & ~listed.bounds.is_cut)
    count = len(complete.firsts)
    if not count:
        return {}
    terminated = complete.bounds.is_terminated.sum()
    caption = f"lengths of the {count:,} complete ones ({terminated:,} terminated)"
    statistics = {caption: complete.lengths}
    record = saved.schema.record
    reward = saved.episodes.reward
    if reward in record.indices:
        statistics["returns"] = returns_of(record, reward, complete, saved.read)
    return statistics


def value_chunks(saved: SavedBuffer, leaf: int) -> Iterator[Array]:
    """Yields all of a leaf's values, a few megabytes at a time, as `SavedBuffer.read` gives them.

    Dropped rows are left out. So are final rows, unless the leaf is part of the observation.
    """
    if saved.episodes:
        episodes = saved.listed_episodes
        env_ids = episodes.env_ids
        firsts = episodes.firsts
        stops = episodes.bounds.stop if saved.is_observation(leaf) else firsts + episodes.lengths
    else:
        env_ids = np.arange(saved.schema.envs, dtype=np.int64)
        firsts = saved.oldest
        stops = firsts + saved.sizes()
    spec = saved.schema.record.specs[leaf]
    row_bytes = bytes_of(spec) + saved.schema.room // saved.schema.max_length
    for run_indices, positions in Runs(firsts, stops).in_chunks(row_bytes):
        yield saved.read(leaf, env_ids[run_indices], positions)


def number_chunks(saved: SavedBuffer, leaf: int) -> Iterator[Array]:
    """Yields each chunk of `value_chunks`, converted by `as_numbers`."""
    spec = saved.schema.record.specs[leaf]
    for values in value_chunks(saved, leaf):
        yield as_numbers(values, spec)


def as_numbers(values: Array, spec: TensorSpec) -> Array:
    """Converts what `SavedBuffer.read` gives to real numbers.

    A text gives its size in bytes, a ragged field the elements of all its items, and a complex
    number its magnitude.
    """
    if isinstance(spec, TextSpec):
        return np.array([len(text) for text in values], np.int64)
    if isinstance(spec, RaggedSpec):
        values = np.frombuffer(b"".join(values), NUMPY_DTYPES[spec.dtype])
    if spec.dtype is torch.bfloat16:
        return widen_bfloat16(values)
    return np.abs(values) if spec.dtype.is_complex else values
