"""The chart of the scaling suite: calls a second against processes, a panel for each kind."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from benchmarks.scaling import BARE_COPIES, FRAME_LEARNERS, QUEUE_PAIRS
from benchmarks.timing import COPY, OURS, Row, number

BLUE = "#1565c0"
GREY = "#8d97a3"


def curve(axes: Axes, row: Row, label: str, color: str) -> None:
    counts = [*map(int, row["values"])]
    values = row["values"].values()
    low, median, high = ([value[key] for value in values] for key in ("min", "median", "max"))
    axes.fill_between(counts, low, high, color=color, alpha=0.18, linewidth=0)
    axes.plot(counts, median, "o-", color=color, label=label)


def panel(axes: Axes, row: Row, copies: Row | None) -> None:
    counts = [*map(int, row["values"])]
    alone = row["values"]["1"]["median"]
    curve(axes, row, OURS, BLUE)
    if copies:
        curve(axes, copies, COPY, GREY)
    # The ideal line may leave the panel, or it would flatten what was measured.
    highest = axes.dataLim.y1
    top = 1.1 * max(highest, min(alone * counts[-1], 2 * highest))
    ideal = [alone * count for count in counts]
    axes.plot(counts, ideal, ":", color="#333333", label="in proportion to processes")
    axes.set(ylim=(0, top), xticks=counts)
    axes.set_xlabel("pairs of processes" if row["name"] == QUEUE_PAIRS else "processes")
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    title = row["name"][0].upper() + row["name"][1:]
    axes.set_title(title, loc="left", pad=19, fontsize=10.5, weight="bold")
    if "ratio" in row:
        count = row["ratio_of"].split(" / ")[0]
        ratio = number(row["ratio"]["median"])
        text = f"{count} do {ratio}\N{MULTIPLICATION SIGN} the work of one"
        axes.text(0, 1.03, text, transform=axes.transAxes, color=BLUE)


def draw(rows: Sequence[Row], footnote: str, file: Path) -> None:
    curves = {row["name"]: row for row in rows if row["table"] == "processes"}
    copies = curves.pop(BARE_COPIES)
    figure = Figure((12, 7), dpi=130)
    figure.subplots_adjust(left=0.06, right=0.98, top=0.84, bottom=0.14, wspace=0.25, hspace=0.6)
    for index, (name, row) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(2, 3, index)
        panel(axes, row, copies if name == FRAME_LEARNERS else None)
        if name == FRAME_LEARNERS:
            figure.legend(handles=axes.get_lines(), loc="upper right", ncols=3, frameon=False)
    title = "Calls a second on one shared buffer: higher is faster"
    figure.suptitle(title, x=0.021, ha="left", size=14, weight="bold")
    method = (
        "All processes together, each on one torch thread. Medians of interleaved turns, with "
        "bands from the least to the greatest. Each panel has its own scale, from zero."
    )
    figure.text(0.021, 0.02, f"{method}\n{footnote}", size=9, color="#555555")
    figure.savefig(file)
