"""The mean, spread, range and quantiles of stored fields, from a few rows at a time."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch

from alfbuf.buffers.numbering import NumberedAnchors
from alfbuf.byte_specs import is_ragged_or_text
from alfbuf.engine.anchors import ValidAnchors
from alfbuf.engine.interface import Engine
from alfbuf.engine.plan import AnchorRule
from alfbuf.engine.reading import read_rows
from alfbuf.errors import DTypeError, InvalidValueError, NotEnoughDataError
from alfbuf.nest.structure import Nest
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_fraction, widen_bfloat16
from alfbuf.store.record import Record
from alfbuf.store.selection import Fields, Selection, select
from alfbuf.store.tensors import as_array, refuse_capture
from alfbuf.system.memory import Array

_NUMBERS_AT_ONCE = 2**17  # As float64, that many stay in the cache.
_FEWEST_ROWS_AT_ONCE = 4
_MOST_SAMPLED_BYTES = 2**26
_MOST_SAMPLED_ROWS = 2**20


class FieldStatistics(NamedTuple):
    """The statistics of one leaf, which a buffer's `statistics` gives.

    All but `count` are float64 in the leaf's shape, so each element has its own figures. NaN and
    infinite values are left out. An element that has no other values gets NaN.

    Attributes:
        count: how many steps were read, as an int64 with no axes.
        mean: the mean over those steps.
        std: the standard deviation, with no correction, as in NumPy.
        min: the least value.
        max: the largest value.
        quantiles: those that were asked for, with one more axis in front.
    """

    count: torch.Tensor  # type: ignore[assignment]
    mean: torch.Tensor
    std: torch.Tensor
    min: torch.Tensor
    max: torch.Tensor
    quantiles: torch.Tensor


# This lets `torch.load` open a model's checkpoint that holds them.
torch.serialization.add_safe_globals([FieldStatistics])


def statistics_of(
    engine: Engine, fields: Fields, quantiles: Sequence[float], rows: Array | None = None
) -> Nest:
    """Does the work of `RingBuffer.statistics`.

    Args:
        rows: the only runs of rows to read, as `ValidAnchors.runs` takes them. By default all.
    """
    refuse_capture()
    store = engine.store
    chosen = _real_fields(store.record, fields)
    if isinstance(quantiles, str) or not np.iterable(quantiles):
        raise InvalidValueError(f"quantiles: expected a list of fractions, got {quantiles!r:.80}")
    fractions = np.array([as_fraction("a quantile", each) for each in quantiles])
    with store.lock_when_no_write_is_open():
        has_final_rows = bool(store.schema.endings and store.index.final_rows)
        valid = ValidAnchors(engine, AnchorRule(must_be_step=has_final_rows))
        steps = NumberedAnchors(valid.runs(rows))

    # One leaf after another, so that each has all the memory for its sample.
    return chosen.pack(
        [_statistics_of_leaf(engine, valid, steps, leaf, fractions) for leaf in chosen.leaves]
    )


def _statistics_of_leaf(
    engine: Engine, valid: ValidAnchors, steps: NumberedAnchors, leaf: int, fractions: Array
) -> FieldStatistics:
    spec = engine.store.record.specs[leaf]
    moments = _Moments(spec.numel)
    sample = _Sample(steps.count if len(fractions) else 0, spec)
    for values in _chunks(engine, valid, steps, leaf):
        moments.add(values)
        sample.add(values)
    if not moments.rows:
        raise NotEnoughDataError("statistics needs a stored step, and there is none")

    def shaped(figures: Array) -> torch.Tensor:
        return torch.from_numpy(figures.reshape(figures.shape[:-1] + tuple(spec.shape)))

    return FieldStatistics(
        count=torch.from_numpy(np.array(moments.rows, np.int64)),
        mean=shaped(moments.means()),
        std=shaped(moments.stds()),
        min=shaped(moments.lows),
        max=shaped(moments.highs),
        quantiles=shaped(sample.quantiles(fractions)),
    )


def _real_fields(record: Record, fields: Fields) -> Selection:
    """Selects the fields that a caller names, or by default all that hold real numbers."""
    chosen = select(record, fields)
    others = [
        path
        for path, spec in zip(chosen.paths, chosen.specs, strict=True)
        if is_ragged_or_text(spec) or spec.dtype.is_complex
    ]
    if others and (fields is not None or others == chosen.paths):
        raise DTypeError(f"statistics takes real numbers, and {others} are text, ragged or complex")
    if not others:
        return chosen
    return select(record, [path for path in chosen.paths if path not in others])


def _chunks(
    engine: Engine, valid: ValidAnchors, steps: NumberedAnchors, leaf: int
) -> Iterator[Array]:
    """Yields a leaf's values as ``[rows, elements]``. Steps that are gone by then are skipped."""
    spec = engine.store.record.specs[leaf]
    rows_at_once = max(_NUMBERS_AT_ONCE // max(spec.numel, 1), _FEWEST_ROWS_AT_ONCE)
    for first in range(0, steps.count, rows_at_once):
        numbers = np.arange(first, min(first + rows_at_once, steps.count), dtype=np.int64)
        env_ids, positions = steps.at(engine, numbers)
        with engine.store.lock:
            is_there = valid.holds(env_ids, positions)
            if not is_there.any():
                continue
            (rows,) = read_rows(engine, [leaf], env_ids[is_there], positions[is_there])
        values = as_array(rows).reshape(len(rows), spec.numel)
        yield widen_bfloat16(values) if spec.dtype is torch.bfloat16 else values


class _Moments:
    """The count, mean, sum of squared deviations and range so far, for each element of a leaf.

    Attributes:
        rows: how many rows were added.
        lows: the least finite value of each element, or NaN if it had none.
        highs: the largest, likewise.
    """

    def __init__(self, elements: int) -> None:
        self.rows = 0
        self.lows = np.full(elements, np.nan)
        self.highs = np.full(elements, np.nan)
        self._counts = np.zeros(elements)
        self._means = np.zeros(elements)
        self._squares = np.zeros(elements)

    @np.errstate(over="ignore", invalid="ignore")
    def add(self, rows: Array) -> None:
        """Counts ``[rows, elements]``, a few columns at a time."""
        self.rows += len(rows)
        # NumPy reduces quickly only if the longer axis is the inner one.
        order: Literal["F", "C"] = "F" if len(rows) > rows.shape[1] else "C"
        width = max(_FEWEST_ROWS_AT_ONCE * _NUMBERS_AT_ONCE // len(rows), 1)
        for first in range(0, rows.shape[1], width):
            columns = slice(first, first + width)
            self._add_columns(rows[:, columns].astype(np.float64, order), columns)

    def means(self) -> Array:
        return np.where(self._counts > 0, self._means, np.nan)

    @np.errstate(invalid="ignore")
    def stds(self) -> Array:
        stds: Array = np.sqrt(self._squares / self._counts)
        return stds

    def _add_columns(self, values: Array, columns: slice) -> None:
        """Merges new values of some elements, by the rule of Chan, Golub and LeVeque.

        `values` is float64 ``[rows, columns]``, and is overwritten.
        """
        new_counts: Array | int = len(values)
        is_left_out = None
        sums = values.sum(0)
        if not np.isfinite(sums).all():
            is_left_out = ~np.isfinite(values)
            values[is_left_out] = np.nan
            new_counts = len(values) - np.sum(is_left_out, 0)
            sums = np.nansum(values, 0)
        np.fmin(self.lows[columns], np.fmin.reduce(values), out=self.lows[columns])
        np.fmax(self.highs[columns], np.fmax.reduce(values), out=self.highs[columns])

        new_means = sums / np.maximum(new_counts, 1)
        values -= new_means
        if is_left_out is not None:
            values[is_left_out] = 0
        shifts = new_means - self._means[columns]
        new_shares = new_counts / np.maximum(self._counts[columns] + new_counts, 1)
        self._squares[columns] += np.einsum("rn,rn->n", values, values)
        self._squares[columns] += shifts * new_shares * self._counts[columns] * shifts
        self._means[columns] += shifts * new_shares
        self._counts[columns] += new_counts


class _Sample:
    """The rows of a leaf that its quantiles are taken from.

    It keeps all of the `total` rows if they fit its memory. Otherwise it divides them into as many
    equal parts as fit, and keeps a random row of each part.
    """

    def __init__(self, total: int, spec: TensorSpec) -> None:
        itemsize = 4 if spec.dtype is torch.bfloat16 else spec.dtype.itemsize
        rows_that_fit = max(_MOST_SAMPLED_BYTES // max(spec.numel * itemsize, 1), 1)
        size = min(total, _MOST_SAMPLED_ROWS, rows_that_fit)
        self._wanted_rows = np.arange(size, dtype=np.int64)
        if size < total:
            # The seed is fixed, so that all ranks get the same quantiles.
            offsets = np.random.default_rng(0).integers(total, size=size)
            self._wanted_rows = (self._wanted_rows * total + offsets) // size
        self._values: Array = np.empty((spec.numel, 0))  # [elements, rows], so that a sort is fast
        self._rows_seen = 0
        self._rows_kept = 0

    def add(self, rows: Array) -> None:
        """Takes the leaf's next ``[rows, elements]``, and keeps those that are wanted."""
        if not self._rows_seen:
            self._values = np.empty((rows.shape[1], len(self._wanted_rows)), rows.dtype)
        stop = int(self._wanted_rows.searchsorted(self._rows_seen + len(rows)))
        kept = rows[self._wanted_rows[self._rows_kept : stop] - self._rows_seen]
        if kept.dtype.kind == "f":
            kept[np.isinf(kept)] = np.nan  # NaN sorts last.
        self._values[:, self._rows_kept : stop] = kept.T
        self._rows_seen += len(rows)
        self._rows_kept = stop

    def quantiles(self, fractions: Array) -> Array:
        """Returns ``[len(fractions), elements]``, interpolated as NumPy does by default."""
        quantiles = np.full((len(fractions), len(self._values)), np.nan)
        if not self._rows_kept:
            return quantiles
        width = max(_NUMBERS_AT_ONCE // self._rows_kept, 1)
        for first in range(0, len(self._values), width):
            values = np.sort(self._values[first : first + width, : self._rows_kept])
            finite_counts = np.count_nonzero(values == values, axis=1)  # NaN differs from itself.
            ranks = fractions[:, None] * np.maximum(finite_counts - 1, 0)
            elements = np.arange(len(values), dtype=np.int64)
            below = values[elements, np.floor(ranks).astype(np.int64)].astype(np.float64)
            above = values[elements, np.ceil(ranks).astype(np.int64)].astype(np.float64)
            quantiles[:, first : first + width] = below + (above - below) * (ranks % 1)
        return quantiles
