"""The plots and videos of ``alfbuf inspect``: an overview of a stored buffer, and one episode."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import torch

from alfbuf.byte_specs import is_ragged_or_text
from alfbuf.errors import OutOfRangeError
from alfbuf.extras import needs_extra
from alfbuf.files.inspection import printable
from alfbuf.files.saved import SavedBuffer
from alfbuf.files.summaries import Summary, as_numbers, episode_statistics, number_chunks
from alfbuf.files.video_files import write_video
from alfbuf.replay.episodes import needs_episodes_error
from alfbuf.replay.listing import StoredEpisodes
from alfbuf.specs import TensorSpec
from alfbuf.store.index import Runs
from alfbuf.system.memory import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# A function that starts a new pass over some values, which come in chunks. It is called once to
# find their range, and once more to draw them, so they never have to be in memory together.
_ReadChunks: TypeAlias = Callable[[], Iterable[Array]]

_MAX_PANELS = 36
_MAX_COLUMNS = 3
_PANEL_WIDTH = 4.2  # In inches.
_PANEL_HEIGHT = 2.8
_DOTS_PER_INCH = 110
_MAX_NAME_LENGTH = 60  # The characters of a field's path that a title or a file's name shows.

_MAX_LINES = 16  # In one panel.
_MAX_POINTS = 10_000  # On one line.
_MARKERS_BELOW = 50  # A line with fewer points than this shows each as a dot.
_HISTOGRAM_BINS = 40
_HISTOGRAM_CHUNK = 2**20  # The most values that are converted to float64 at once.
_MAX_MAGNITUDE = (
    1e100  # Larger values are treated like infinities, since the scales would overflow.
)

_VIDEO_FPS = 20
_MIN_IMAGE_SIDE = 8


def draw_overview(saved: SavedBuffer, file: Path) -> None:
    """Saves histograms of the episodes' lengths and returns, and of each field's values."""
    statistics = episode_statistics(saved) if saved.episodes else {}
    paths = saved.schema.record.paths[: _MAX_PANELS - len(statistics)]
    figure, panels = _new_figure([*statistics, *paths])
    for axes, values in zip(panels, statistics.values(), strict=False):
        _draw_histogram(axes, functools.partial(_as_one_chunk, values))
    for leaf, axes in enumerate(panels[len(statistics) :]):
        _draw_histogram(axes, functools.partial(number_chunks, saved, leaf))
    figure.savefig(file, dpi=_DOTS_PER_INCH)


def draw_episode(saved: SavedBuffer, number: int, stem: Path) -> list[Path]:
    """Saves a plot of one episode's fields over time, and a video of each field of images.

    Args:
        number: the episode's index in `list_episodes`. A negative one counts from the end.
        stem: the path that the names of the files begin with.

    Returns:
        The paths of the plot and then of the videos.
    """
    if not saved.episodes:
        raise needs_episodes_error("--episode")
    count = len(saved.listed_episodes.firsts)
    if not -count <= number < count:
        raise OutOfRangeError(f"there is no episode {number}: {count:,} are stored, counted from 0")
    episode = saved.listed_episodes.subset(np.array([number]))
    record = saved.schema.record
    figure, panels = _new_figure(list(record.paths[:_MAX_PANELS]))
    stride = math.ceil(episode.lengths[0] / _MAX_POINTS)
    videos = []
    for leaf, spec in enumerate(record.specs):
        read_rows = functools.partial(_episode_chunks, saved, episode, leaf)
        has_panel = leaf < len(panels)
        if _is_image(spec):
            safe_name = re.sub(r"[^\w.-]", "_", record.paths[leaf], flags=re.ASCII)
            video = stem.with_name(f"{stem.name}-{leaf}-{safe_name[:_MAX_NAME_LENGTH]}.mp4")
            frames = _frames(read_rows, spec)
            first = next(frames)
            write_video(video, itertools.chain([first], frames), _VIDEO_FPS)
            videos.append(video)
            if has_panel:
                _draw_image(panels[leaf], first)
        elif has_panel:
            _draw_lines(panels[leaf], read_rows(stride), spec, stride)
    title = f"Episode {number}: env {episode.env_ids[0]}, from position {episode.firsts[0]:,}"
    if len(panels) < len(record.paths):
        title += f", the first {len(panels)} of {len(record.paths):,} fields"
    figure.suptitle(title)
    plot = stem.with_name(f"{stem.name}.png")
    figure.savefig(plot, dpi=_DOTS_PER_INCH)
    return [plot, *videos]


def _as_one_chunk(values: Array) -> list[Array]:
    return [values]


def _episode_chunks(
    saved: SavedBuffer, episode: StoredEpisodes, leaf: int, stride: int = 1
) -> Iterator[Array]:
    """Yields, in chunks, a leaf's values in every `stride`-th row of a single episode."""
    stop = episode.bounds.stop if saved.is_observation(leaf) else episode.firsts + episode.lengths
    row_bytes = saved.schema.record.specs[leaf].numel * torch.float64.itemsize
    for _, positions in Runs(episode.firsts, stop).in_chunks(row_bytes):
        positions = positions[(positions - episode.firsts) % stride == 0]
        yield saved.read(leaf, episode.env_ids.repeat(len(positions)), positions)


def _new_figure(titles: list[str]) -> tuple["Figure", list["Axes"]]:
    """Returns a figure that has an empty panel for each title, and a list of those panels."""
    with needs_extra("plot"):
        from matplotlib.figure import Figure
    columns = min(len(titles), _MAX_COLUMNS)
    rows = math.ceil(len(titles) / columns)
    figure = Figure(figsize=(_PANEL_WIDTH * columns, _PANEL_HEIGHT * rows), layout="constrained")
    panels = []
    for number, title in enumerate(titles, start=1):
        axes = figure.add_subplot(rows, columns, number)
        shown = printable(title or "(the record)")[:_MAX_NAME_LENGTH]
        axes.set_title(shown, fontsize=9, parse_math=False)
        panels.append(axes)
    return figure, panels


def _draw_histogram(axes: "Axes", read_chunks: _ReadChunks) -> None:
    def finite_chunks() -> Iterator[Array]:
        for chunk in read_chunks():
            for part in np.array_split(chunk.reshape(-1), chunk.size // _HISTOGRAM_CHUNK + 1):
                values = part.astype(float)
                yield values[np.abs(values) < _MAX_MAGNITUDE]

    summary = Summary()
    for values in finite_chunks():
        summary.add(values)
    if not summary.finite_count:
        axes.text(0.5, 0.5, "no finite values", ha="center", transform=axes.transAxes)
        return
    # The bins need some width even if all values are equal, and more than a rounding error.
    margin = (summary.high - summary.low) / 100 or 0.5
    margin = max(margin, abs(summary.high) * 1e-9)
    low = summary.low - margin
    high = summary.high + margin
    counts = np.zeros(_HISTOGRAM_BINS, np.int64)
    for values in finite_chunks():
        counts += np.histogram(values, _HISTOGRAM_BINS, (low, high))[0]
    axes.stairs(counts, np.linspace(low, high, _HISTOGRAM_BINS + 1), fill=True)


def _draw_lines(axes: "Axes", chunks: Iterable[Array], spec: TensorSpec, stride: int) -> None:
    """Plots a field's elements against the step. The chunks have every `stride`-th row."""
    lines = np.concatenate([_as_lines(chunk, spec) for chunk in chunks])
    steps = np.arange(len(lines), dtype=np.int64) * stride
    axes.plot(steps, lines, marker="." if len(lines) < _MARKERS_BELOW else None)
    axes.set_xlabel("step")
    if is_ragged_or_text(spec):
        axes.set_ylabel("bytes")
    elif spec.numel > _MAX_LINES:
        axes.set_ylabel(f"the first {_MAX_LINES} of {spec.numel:,}")


def _as_lines(values: Array, spec: TensorSpec) -> Array:
    """Returns float ``[rows, lines]``. A text or ragged field has one line, its size in bytes."""
    if is_ragged_or_text(spec):
        return np.array([len(value) for value in values], float)[:, None]
    elements = as_numbers(values, spec).reshape(len(values), spec.numel)
    lines = elements[:, :_MAX_LINES].astype(float)
    return np.where(np.abs(lines) < _MAX_MAGNITUDE, lines, np.nan)


def _draw_image(axes: "Axes", frame: Array) -> None:
    axes.imshow(frame, cmap="gray", vmin=0, vmax=255)
    axes.set_axis_off()


def _is_image(spec: TensorSpec) -> bool:
    """Returns whether a field's values look like images.

    Floats count only if their first or last axis has 1 or 3 channels, because a plain matrix of
    floats may be anything.
    """
    if spec.ndim not in (2, 3) or not spec.numel:
        return False
    has_channels = spec.ndim == 3 and min(spec.shape[0], spec.shape[2]) in (1, 3)
    if not (spec.dtype is torch.uint8 or (spec.dtype.is_floating_point and has_channels)):
        return False
    blank = np.broadcast_to(0, spec.shape)
    height, width = _as_frame(blank).shape[:2]
    return bool(min(height, width) >= _MIN_IMAGE_SIDE)


def _frames(read_chunks: _ReadChunks, spec: TensorSpec) -> Iterator[Array]:
    """Yields a field's images as uint8 frames.

    Floats are scaled so that the largest is white. Black is 0, or the least value if that is
    negative.
    """
    if spec.dtype is torch.uint8:
        for chunk in read_chunks():
            yield from map(_as_frame, chunk)
        return

    def float_chunks() -> Iterator[Array]:
        for chunk in read_chunks():
            values = as_numbers(chunk, spec).astype(float)
            yield np.where(np.abs(values) < _MAX_MAGNITUDE, values, 0)

    summary = Summary(low=0)
    for values in float_chunks():
        summary.add(values)
    value_range = summary.high - summary.low or 1
    for values in float_chunks():
        levels = (values - summary.low) / value_range * 255
        yield from map(_as_frame, levels.round().astype(np.uint8))


def _as_frame(image: Array) -> Array:
    """Returns a gray or an RGB image with its channels last.

    An image whose number of channels is not 3, such as a stack of frames, gives its last channel.
    """
    if image.ndim == 2:
        return image
    if image.shape[0] < image.shape[2]:
        image = image.transpose(1, 2, 0)
    return image if image.shape[2] == 3 else image[..., -1]
