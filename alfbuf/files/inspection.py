"""A report on a stored buffer: whether its data is sane."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from alfbuf.buffers.ring_buffer import PathLike
from alfbuf.byte_specs import CompressedSpec, RaggedSpec, TextSpec
from alfbuf.files.saved import Saved, open_saved
from alfbuf.files.text_counts import TextCounts
from alfbuf.formats.description import reading
from alfbuf.formats.disk import user_path
from alfbuf.replay.listing import returns_of
from alfbuf.specs import CARRIERS, TensorSpec, dtype_name
from alfbuf.store import metadata_slots
from alfbuf.store.index import Runs
from alfbuf.store.inputs import widen_bfloat16
from alfbuf.store.schema import METADATA_KEY
from alfbuf.system.memory import Array

_LONGEST_FACT = 300  # characters


class Summary(NamedTuple):
    """Of some numbers. The mean is that of the finite ones, and the extremes leave NaNs out."""

    low: Any = math.inf
    high: Any = -math.inf
    total: float = 0
    finite: int = 0
    nans: int = 0

    def with_more(self, values: Array) -> "Summary":
        nans = 0
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            values, nans = values[~np.isnan(values)], int(np.isnan(values).sum())
            finite = values[np.isfinite(values)]
        else:
            finite = values
        if not values.size:
            return self._replace(nans=self.nans + nans)
        low = min(self.low, values.min().item())
        high = max(self.high, values.max().item())
        with np.errstate(over="ignore"):
            total = self.total + float(finite.sum(dtype=float))
        return Summary(low, high, total, self.finite + finite.size, self.nans + nans)

    @property
    def mean(self) -> str:
        return f"{self.total / self.finite:.6g}" if self.finite else "-"

    @property
    def range(self) -> str:
        if self.low > self.high:
            return f"{self.nans:,} NaN" if self.nans else "no values"
        form = ".6g" if isinstance(self.low, float) else "d"
        return f"{self.low:{form}} to {self.high:{form}}" + f", and {self.nans:,} NaN" * bool(
            self.nans
        )


def describe(path: PathLike) -> str:
    """The report on a saved file or a folder, as lines of text."""
    source = user_path(path)
    with reading(source):
        saved = open_saved(source)
        names = {
            "episodes": "layout",
            **{name: name for name in ("selector", "transforms", "limiter")},
        }
        parts = {
            label: _as_call(saved.description[name])
            for name, label in names.items()
            if saved.description.get(name)
        }
        return report(saved, f"{printable(saved.description['class'])} in {source}", parts)


def report(saved: Saved, title: str, parts: dict[str, str], unread: Sequence[int] = ()) -> str:
    """`unread` has the leaves whose values cannot be decoded."""
    schema = saved.schema
    sizes = saved.sizes()
    room = "any number (it grows)"
    if not schema.grows:
        room = f"{schema.max_length:,} ({sizes.sum() / (schema.envs * schema.max_length):.1%})"
    lines = [
        title,
        f"steps: {sizes.sum():,} of {schema.envs:,} x {room}; "
        f"from {sizes.min():,} to {sizes.max():,} an env",
        f"bytes: {saved.nbytes:,}",
    ]
    if saved.episodes:
        lines.append(f"episodes: {len(saved.listed.firsts):,} stored, whole or in part")
        if dropped := saved.dropped_steps():
            lines.append(f"dropped steps: {dropped:,}")
        for name, values in complete_episodes(saved).items():
            summary = Summary().with_more(values)
            lines.append(f"{name}: {summary.range}; mean {summary.mean}")
    lines += [f"{label}: {printable(text)}" for label, text in parts.items()]
    lines += _metadata_lines(saved, title)
    table = [("field", "dtype", "shape", "mean", "range")]
    for leaf, (path, spec) in enumerate(zip(schema.record.paths, schema.record.specs, strict=True)):
        name = printable(path or "(the record)")
        if leaf in unread:
            table.append((name, "encoded", "", "", ""))
        else:
            table.append((name, *_kind_of(spec), *_mean_and_range(saved, leaf)))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join([*lines, "", *("  ".join(map(str.ljust, r, widths)).rstrip() for r in table)])


def _metadata_lines(saved: Saved, origin: str) -> list[str]:
    """A line for each key, or for each item of its dict."""
    try:
        slots = saved.array(METADATA_KEY)
    except KeyError:  # It is of a version that had none.
        return []
    lines = []
    for key, value in metadata_slots.decode(slots, origin).items():
        if value and isinstance(value, dict):
            lines += [_fact_line(f"{key}.{name}", item) for name, item in value.items()]
        else:
            lines.append(_fact_line(key, value))
    return ["metadata:", *lines] if lines else []


def _fact_line(name: str, value: Any) -> str:
    text = f"{name}: {json.dumps(value, ensure_ascii=False)}"
    if len(text) > _LONGEST_FACT:
        text = text[:_LONGEST_FACT] + "..."
    return "  " + "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def _mean_and_range(saved: Saved, leaf: int) -> tuple[str, str]:
    if isinstance(saved.schema.record.specs[leaf], TextSpec):
        counts = TextCounts()
        for texts in values_of(saved, leaf):
            counts.add(texts)
        return "-", str(counts)
    summary = Summary()
    for values in numbers_of(saved, leaf):
        summary = summary.with_more(values)
    return summary.mean, summary.range


def complete_episodes(saved: Saved) -> dict[str, Array]:
    """The lengths and any returns of the episodes that are stored from start to end, by caption."""
    assert saved.episodes
    found = saved.listed
    record = saved.schema.record
    found = found.only(found.is_whole & found.extent.is_closed & ~found.extent.is_cut)
    reward = saved.episodes.reward
    if not len(found.firsts):
        return {}
    count = len(found.firsts)
    ended = found.extent.is_terminated.sum()
    figures = {f"lengths of the {count:,} complete ones ({ended:,} terminated)": found.lengths}
    if reward in record.indices:
        figures["returns"] = returns_of(record, reward, found, saved.read)
    return figures


def numbers_of(saved: Saved, leaf: int) -> Iterator[Array]:
    spec = saved.schema.record.specs[leaf]
    return (as_numbers(values, spec) for values in values_of(saved, leaf))


def values_of(saved: Saved, leaf: int) -> Iterator[Array]:
    """A leaf's values, in pieces. Dropped rows are left out, and so is what a final row lacks."""
    env_ids = np.arange(saved.schema.envs, dtype=np.int64)
    low = saved.oldest
    high = saved.oldest + saved.sizes()
    if saved.episodes:
        env_ids, low, extent = saved.listed
        record = saved.schema.record
        is_seen = record.paths[leaf] in record.paths_in(saved.episodes.observation)
        high = extent.stop if is_seen else low + saved.listed.lengths
    spec = saved.schema.record.specs[leaf]
    row_bytes = spec.numel * spec.dtype.itemsize + saved.schema.room // saved.schema.max_length
    for runs, positions in Runs(low, high).in_chunks(row_bytes):
        yield saved.read(leaf, env_ids[runs], positions)


def as_numbers(values: Array, spec: TensorSpec) -> Array:
    """Stored values as real numbers: for text their sizes, and for a ragged field its items."""
    if isinstance(spec, TextSpec):
        return np.array([*map(len, values)], np.int64)
    if isinstance(spec, RaggedSpec):
        values = np.frombuffer(b"".join(values), CARRIERS[spec.dtype])
    values = widen_bfloat16(values) if spec.dtype is torch.bfloat16 else values
    return np.abs(values) if spec.dtype.is_complex else values


def _kind_of(spec: TensorSpec) -> tuple[str, str]:
    if isinstance(spec, TextSpec):
        return "text", "()"
    shape = str((-1, *spec.item_shape)).replace("-1", "n") if isinstance(spec, RaggedSpec) else None
    codec = f" as {spec.codec}" if isinstance(spec, CompressedSpec) else ""
    return dtype_name(spec.dtype) + codec, shape or str(spec.shape)


def _as_call(part: Any) -> str:
    if isinstance(part, list):
        return ", ".join(map(_as_call, part))
    if not isinstance(part, dict):
        return repr(part)
    if "code" in part:
        return f"<{part['code']}>"
    arguments = {name: _as_call(value) for name, value in part["with"].items()}
    if part["with"].get("statistics"):  # which may be thousands of numbers
        arguments["statistics"] = "<fixed>"
    return f"{part['part']}({', '.join(map('='.join, arguments.items()))})"


def printable(text: str) -> str:
    """A file's text must not be able to steer the terminal."""
    return text if text.isprintable() else repr(text)
