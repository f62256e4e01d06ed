"""Pictures of a stored buffer: its fields and episodes, and one episode's course."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from alfbuf.byte_specs import is_object
from alfbuf.errors import OutOfRangeError
from alfbuf.extras import needs_extra
from alfbuf.files.inspection import Summary, as_numbers, complete_episodes, numbers_of, printable
from alfbuf.files.saved import Saved
from alfbuf.files.video_files import write_video
from alfbuf.replay.episodes import needs_episodes
from alfbuf.specs import TensorSpec
from alfbuf.store.index import Runs
from alfbuf.system.memory import Array

MOST_PANELS = 36
MOST_LINES = 16
MOST_POINTS = 10_000
_BINS = 40
_FRAMES_A_SECOND = 20
_LARGEST = 1e100


def draw_overview(saved: Saved, file: Path) -> None:
    """Histograms of the episodes' lengths and returns, and of each field's values."""
    figures = complete_episodes(saved) if saved.episodes else {}
    paths = saved.schema.record.paths[: MOST_PANELS - len(figures)]
    figure, panels = _panels([*figures, *paths])
    for axes, values in zip(panels, figures.values(), strict=False):
        _histogram(axes, lambda values=values: iter([values]))
    for leaf, axes in enumerate(panels[len(figures) :]):
        _histogram(axes, lambda leaf=leaf: numbers_of(saved, leaf))
    figure.savefig(file, dpi=110)


def draw_episode(saved: Saved, number: int, stem: Path) -> list[Path]:
    """Plots the fields of the episode with this index in `list_episodes`, and films its images."""
    if not saved.episodes:
        raise needs_episodes("--episode")
    if not -(count := len(saved.listed.firsts)) <= number < count:
        raise OutOfRangeError(f"there is no episode {number}: {count:,} are stored, counted from 0")
    found = saved.listed.only(np.array([number]))
    record = saved.schema.record
    files = [stem.with_name(f"{stem.name}.png")]
    leaves = range(len(record.paths))[:MOST_PANELS]

    def rows(leaf: int, stride: int = 1) -> Iterator[Array]:
        is_seen = saved.episodes and record.paths[leaf] in record.paths_in(
            saved.episodes.observation
        )
        runs = Runs(found.firsts, found.extent.stop if is_seen else found.firsts + found.lengths)
        for _, positions in runs.in_chunks(record.specs[leaf].numel * 8):
            positions = positions[(positions - found.firsts) % stride == 0]
            yield saved.read(leaf, found.env_ids.repeat(len(positions)), positions)

    figure, panels = _panels([record.paths[leaf] for leaf in leaves])
    stride = math.ceil(found.lengths[0] / MOST_POINTS)
    for leaf, axes in zip(leaves, panels, strict=True):
        spec = record.specs[leaf]
        if _is_image(spec):
            frames = _frames(functools.partial(rows, leaf), spec)
            axes.imshow(first := next(frames), cmap="gray", vmin=0, vmax=255)
            axes.set_axis_off()
            name = re.sub(r"[^\w.-]", "_", record.paths[leaf], flags=re.ASCII)[:60]
            files.append(stem.with_name(f"{stem.name}-{leaf}-{name}.mp4"))
            write_video(files[-1], itertools.chain([first], frames), _FRAMES_A_SECOND)
            continue
        lines = np.concatenate([_as_lines(chunk, spec) for chunk in rows(leaf, stride)])
        axes.plot(
            np.arange(len(lines), dtype=np.int64) * stride,
            lines,
            marker="." if len(lines) < 50 else None,
        )
        shown = f"the first {MOST_LINES} of {spec.numel:,}" * (spec.numel > MOST_LINES)
        axes.set(xlabel="step", ylabel="bytes" if is_object(spec) else shown)
    figure.suptitle(f"Episode {number}: env {found.env_ids[0]}, from position {found.firsts[0]:,}")
    figure.savefig(files[0], dpi=110)
    return files


def _panels(titles: list[str]) -> tuple[Any, list[Any]]:
    with needs_extra("plot"):
        from matplotlib.figure import Figure
    columns = min(len(titles), 3)
    lines = math.ceil(len(titles) / columns)
    figure = Figure(figsize=(4.2 * columns, 2.8 * lines), layout="constrained")
    panels = [figure.add_subplot(lines, columns, at + 1) for at in range(len(titles))]
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(printable(title or "(the record)")[:60], fontsize=9, parse_math=False)
    return figure, panels


def _histogram(axes: Any, pieces: Any) -> None:
    """`pieces` is called twice, for the range and then for the counts."""

    def finite() -> Iterator[Array]:
        for piece in pieces():
            for part in np.array_split(piece.reshape(-1), piece.size // 2**20 + 1):
                values = part.astype(float)
                yield values[np.abs(values) < _LARGEST]

    summary = Summary()
    for values in finite():
        summary = summary.with_more(values)
    if not summary.finite:
        axes.text(0.5, 0.5, "no finite values", ha="center", transform=axes.transAxes)
        return
    margin = max((summary.high - summary.low) / 100 or 0.5, abs(summary.high) * 1e-9)
    span = summary.low - margin, summary.high + margin
    counts = sum(np.histogram(values, _BINS, span)[0] for values in finite())
    axes.stairs(counts, np.linspace(*span, _BINS + 1), fill=True)


def _as_lines(values: Array, spec: TensorSpec) -> Array:
    if is_object(spec):
        return np.array([*map(len, values)], float)[:, None]
    lines = as_numbers(values, spec).reshape(len(values), spec.numel)[:, :MOST_LINES].astype(float)
    return np.where(np.abs(lines) < _LARGEST, lines, np.nan)


def _is_image(spec: TensorSpec) -> bool:
    """Floats count only with an axis of 1 or 3 channels, since a matrix of them may be anything."""
    has_channels = spec.ndim == 3 and min(spec.shape[::2]) in (1, 3)
    is_of_pixels = spec.dtype is torch.uint8 or (spec.dtype.is_floating_point and has_channels)
    if not is_of_pixels or spec.ndim not in (2, 3) or not spec.numel:
        return False
    return bool(min(_as_frame(np.broadcast_to(0, spec.shape)).shape[:2]) >= 8)


def _frames(chunks: Callable[[], Iterator[Array]], spec: TensorSpec) -> Iterator[Array]:
    """As uint8. Floats go from black, at 0 or their least, to white at their largest."""
    if spec.dtype is torch.uint8:
        yield from (_as_frame(frame) for chunk in chunks() for frame in chunk)
        return

    def floats() -> Iterator[Array]:
        for values in (as_numbers(chunk, spec).astype(float) for chunk in chunks()):
            yield np.where(np.abs(values) < _LARGEST, values, 0)

    summary = functools.reduce(Summary.with_more, floats(), Summary(low=0))
    for values in floats():
        levels = (values - summary.low) / (summary.high - summary.low or 1) * 255
        yield from map(_as_frame, levels.round().astype(np.uint8))


def _as_frame(image: Array) -> Array:
    """Gray or RGB, with channels last. Of any other number of channels, it shows the last."""
    if image.ndim == 3 and image.shape[0] < image.shape[2]:
        image = image.transpose(1, 2, 0)
    return image[..., -1] if image.ndim == 3 and image.shape[2] != 3 else image
