"""Drawing the learning curves of runs."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from alfbuf.errors import FormatError, InvalidValueError
from alfbuf.experiments.run_folder import MetricRow, RunFolder
from alfbuf.extras import needs_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The column of metrics.csv that each panel shows, and the panel's title.
_PANEL_TITLES = {
    "eval_return": "Return of the greedy policy",
    "train_return": "Return while exploring",
    "buffer_fill": "Buffer fill",
    "replay_ratio": "Replay ratio (samples per env step)",
}
# matplotlib repeats its colours after ten lines, so each ten runs get another style of line.
_NUM_COLORS = 10
_LINE_STYLES = ("-", "--", ":")


def plot_runs(folders: Sequence[str | Path], output: str | Path | None = None) -> Path:
    """Writes a PNG with one line for each run in each panel, and returns its path.

    Without `output`, that is curves.png in the first folder.
    """
    runs = [RunFolder(folder) for folder in folders]
    target = Path(output).expanduser() if output else runs[0] / "curves.png"
    if target.suffix.lower() != ".png":
        raise InvalidValueError(f"the output must be a .png file, got {target}")
    common_parent = Path(os.path.commonpath([run.path.resolve().parent for run in runs]))
    rows_by_run = {}
    for run in runs:
        name = str(run.path.resolve().relative_to(common_parent))
        rows_by_run[name] = run.read_metrics()
        if not rows_by_run[name]:
            raise FormatError(f"{name} has no metrics yet")
    _draw(rows_by_run).savefig(target, dpi=110)
    return target


def _draw(rows_by_run: dict[str, list[MetricRow]]) -> "Figure":
    with needs_extra("plot"):
        from matplotlib.figure import Figure
        from matplotlib.ticker import EngFormatter, PercentFormatter
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    panels = dict(zip(_PANEL_TITLES, figure.subplots(2, 2, sharex=True).flat, strict=True))
    for column, axes in panels.items():
        _draw_curves(axes, column, rows_by_run.values())
        axes.set_title(_PANEL_TITLES[column])
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)

    panels["eval_return"].set_xlim(left=0)
    panels["buffer_fill"].set(xlabel="env steps", ylim=(0, 1.05))
    panels["buffer_fill"].yaxis.set_major_formatter(PercentFormatter(1))
    _, highest_ratio = panels["replay_ratio"].get_ylim()
    panels["replay_ratio"].set(xlabel="env steps", ylim=(0, 1.05 * highest_ratio))
    labels = [name.replace("$", r"\$") for name in rows_by_run]  # "$" would begin a formula.
    figure.legend(panels["eval_return"].lines, labels, loc="outside lower center", ncols=3)
    return figure


def _draw_curves(axes: "Axes", column: str, runs: Iterable[list[MetricRow]]) -> None:
    """Draws `column` against env steps for each run, or a note if no run has that column."""
    is_empty = True
    for index, rows in enumerate(runs):
        steps = [row["env_steps"] for row in rows if column in row]
        values = [row[column] for row in rows if column in row]
        style = _LINE_STYLES[index // _NUM_COLORS % len(_LINE_STYLES)]
        axes.plot(steps, values, ".", linestyle=style)
        if values:
            is_empty = False
    if is_empty:
        axes.text(0.5, 0.5, "none in these runs", ha="center", transform=axes.transAxes)
