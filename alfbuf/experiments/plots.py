"""Learning curves."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from alfbuf.errors import FormatError, InvalidValueError
from alfbuf.experiments.run_folder import Row, RunFolder
from alfbuf.extras import needs_extra

_PANELS = {
    "eval_return": "Return of the greedy policy",
    "train_return": "Return while exploring",
    "buffer_fill": "Buffer fill",
    "replay_ratio": "Replay ratio (samples per env step)",
}


def plot_runs(folders: Sequence[str | Path], output: str | Path | None = None) -> Path:
    """Draws one line for each run in each panel, to a PNG. Returns its path."""
    runs = [RunFolder(folder) for folder in folders]
    target = Path(output).expanduser() if output else runs[0] / "curves.png"
    if target.suffix.lower() != ".png":
        raise InvalidValueError(f"the output must be a .png file, got {target}")
    common = Path(os.path.commonpath([run.path.resolve().parent for run in runs]))
    curves = {str(run.path.resolve().relative_to(common)): run.read_metrics() for run in runs}
    for name, rows in curves.items():
        if not rows:
            raise FormatError(f"{name} has no metrics yet")
    _draw(curves).savefig(target, dpi=110)
    return target


def _draw(curves: dict[str, list[Row]]) -> Any:
    with needs_extra("plot"):
        from matplotlib.figure import Figure
        from matplotlib.ticker import EngFormatter, PercentFormatter
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    panels = dict(zip(_PANELS, figure.subplots(2, 2, sharex=True).flat, strict=True))
    for column, axes in panels.items():
        for index, rows in enumerate(curves.values()):
            points = [row for row in rows if column in row]
            steps, values = ([row[name] for row in points] for name in ("env_steps", column))
            axes.plot(steps, values, ".", linestyle=("-", "--", ":")[index // 10 % 3])
        if not any(column in row for rows in curves.values() for row in rows):
            axes.text(0.5, 0.5, "none in these runs", ha="center", transform=axes.transAxes)
        axes.set_title(_PANELS[column])
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
    panels["eval_return"].set_xlim(left=0)
    panels["buffer_fill"].set(xlabel="env steps", ylim=(0, 1.05))
    panels["buffer_fill"].yaxis.set_major_formatter(PercentFormatter(1))
    panels["replay_ratio"].set_xlabel("env steps")
    panels["replay_ratio"].set_ylim(0, 1.05 * panels["replay_ratio"].get_ylim()[1])
    names = [name.replace("$", r"\$") for name in curves]  # or matplotlib would read mathematics
    figure.legend(panels["eval_return"].lines, names, loc="outside lower center", ncols=3)
    return figure
