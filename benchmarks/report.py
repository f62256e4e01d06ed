"""Makes the docs' tables and charts from benchmarks/results/."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import scaling_chart
from benchmarks.timing import BY_HAND, COPY, OURS, Row, is_met, number, target_text

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parent.parent / "docs"
SUITES = [
    "vectors",
    "frames",
    "features",
    "costs",
    "cliffs",
    "launches",
    "queues",
    "scaling",
    "growth",
    "files",
    "video",
    "episodes",
    "compression",
    "datasets",
    "training_sets",
    "advantages",
    "sb3",
    "cuda_torch",
    "cuda_kernels",
]
# The suites that give several tables. Any other gives one, under its own name.
SPLIT = ["costs", "launches", "scaling", "growth", "datasets", "training_sets", "video"]
MOST_BUSY_PERCENT = 20

# The chart's panels: each one's title, and the name of its row.
PANELS = {
    "Add a step to 16 envs": "add, 16 envs",
    "Sample 256": "sample 256",
    "Prioritized: add, sample 256, update": "learner's round",
    "Shared, prioritized: sample 256, update": "shared, prioritized: sample and update",
    "Sample 32 pairs of Atari frame stacks": "frames: sample 32",
    "Pass a record to another process": "queue of f32[17], f32[6], f32",
}
COLORS = {OURS: "#1565c0", BY_HAND: "#d5d9de"}


def read(suite: str) -> Any:
    return json.loads((RESULTS / f"{suite}.json").read_text(encoding="utf-8"))


def markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *lines])


def cell(value: dict[str, float] | None, suffix: str = "") -> str:
    if value is None:
        return ""
    median, low, high = (number(value[key]) for key in ("median", "min", "max"))
    return median + suffix + (f"<br><small>{low}\N{EN DASH}{high}</small>" if low != high else "")


def table(rows: Sequence[Row]) -> str:
    """Leaves out the columns that no row fills, and says once what all rows have in common."""
    columns = list(dict.fromkeys(column for row in rows for column in row["values"]))
    columns.sort(key=lambda column: (column == COPY, column == BY_HAND))
    has_one_unit = len({row["unit"] for row in rows}) == 1
    has_one_ratio = len({row.get("ratio_of") for row in rows}) == 1

    def line(row: Row) -> list[str]:
        ratio = cell(row.get("ratio"), "\N{MULTIPLICATION SIGN}")
        if ratio and not has_one_ratio:
            ratio += f"<br><small>{row['ratio_of']}</small>"
        return [
            row["name"] if has_one_unit else f"{row['name']} ({row['unit']})",
            *(cell(row["values"].get(column)) for column in columns),
            ratio,
            target_text(row),
            {True: "yes", False: "**no**", None: ""}[is_met(row)],
        ]

    ratio = rows[0].get("ratio_of", "") if has_one_ratio else "Ratio"
    header = [rows[0]["unit"] if has_one_unit else "", *columns, ratio, "Target", "Met"]
    filled = [column for column in zip(header, *map(line, rows), strict=True) if any(column[1:])]
    first, *lines = zip(*filled, strict=True)
    return markdown(first, lines)


def caveats(result: dict[str, Any]) -> list[str]:
    quick = ["From a quick run, on smaller buffers than the text says."] * result["quick"]
    is_busy = result["machine"]["busy_percent_before"] > MOST_BUSY_PERCENT
    return quick + ["Measured on a busy machine."] * is_busy + result["notes"]


def suite_tables(suite: str, result: dict[str, Any]) -> Iterator[tuple[str, str]]:
    groups: dict[str, list[Row]] = {}
    for row in result["rows"]:
        groups.setdefault(f"{suite}_{row['table']}" if suite in SPLIT else suite, []).append(row)
    note = " ".join(caveats(result))
    for name, rows in groups.items():
        yield name, table(rows) + (f"\n*{note}*\n" if note else "")


def vector_env_tables(result: dict[str, Any]) -> list[list[Row]]:
    """That script's results as rows: a table for each set of contenders, then all the ratios."""
    rates: dict[tuple[str, ...], list[Row]] = {}
    ratios = []
    for row in result["rows"]:
        values = row["steps_per_second"]
        common = {"name": row["name"], "unit": "steps a second"}
        rates.setdefault(tuple(values), []).append(common | {"values": values})
        for name, ratio in row["ratios"].items():
            target = {"at_least": row["targets"][name]} if name in row["targets"] else {}
            label = f"{row['name']}: {name}"
            ratios.append({"name": label, "unit": "", "values": {"Ratio": ratio}, **target})
    return [*rates.values(), ratios]


def hardware(result: dict[str, Any]) -> str:
    text = "{processor}, {cores} cores, {memory_gib} GiB, {system}"
    return text.format_map(result["machine"])


def settings(results: dict[str, Any]) -> str:
    lines = [
        [f"`{suite}`", hardware(result), result["machine"]["kernels"], f"{result['seconds']} s"]
        for suite, result in results.items()
    ]
    versions = dict.fromkeys(
        f"{package} {version}"
        for result in results.values()
        for package, version in result["versions"].items()
    )
    text = markdown(["Suite", "Machine", "Kernels", "Took"], lines)
    return f"{text}\nVersions: {', '.join(versions)}.\n"


def misses(rows: Sequence[Row]) -> str:
    verdicts = [is_met(row) for row in rows]
    met = verdicts.count(True)
    missed = verdicts.count(False)
    text = f"Of the {met + missed} rows with a target, {met} meet it."
    names = [row["name"] for row in rows if is_met(row) is False]
    return text + " These do not:\n\n" * bool(names) + "\n".join(f"- {n}" for n in names) + "\n"


def panel(axes: Axes, title: str, row: Row) -> None:
    def microseconds(value: dict[str, float]) -> list[float]:
        is_rate = row["unit"].endswith("a second")
        return sorted(1e6 / each if is_rate else each for each in value.values())

    times = {name: microseconds(value) for name, value in row["values"].items() if name != COPY}
    names = sorted(times, key=lambda name: times[name][1])
    longest = times[names[-1]][1]
    for index, name in enumerate(names):
        median = times[name][1]
        weight = "bold" if name == OURS else "normal"
        axes.barh(index, median, 0.72, color=COLORS.get(name, "#8d97a3"))
        axes.text(median + longest / 50, index, f"{number(median)} µs", va="center", weight=weight)
    axes.set(xlim=(0, 1.42 * longest), ylim=(5.6, -0.6), xticks=[])
    axes.set_yticks(range(len(names)), names)
    axes.get_yticklabels()[names.index(OURS)].set_fontweight("bold")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    peer = next(name for name in row["ratio_of"].split(" / ") if name != OURS)
    speed = f"{number(row['ratio']['median'])}\N{MULTIPLICATION SIGN} the speed of {peer}"
    axes.set_title(title, loc="left", x=-0.46, pad=19, fontsize=11, weight="bold")
    axes.text(-0.46, 1.03, speed, transform=axes.transAxes, color=COLORS[OURS])


def chart(results: dict[str, Any], file: Path) -> None:
    shown = [results[suite] for suite in ("vectors", "frames", "queues")]
    rows = {row["name"]: row for result in shown for row in result["rows"]}
    figure = Figure((12, 5.8), dpi=130)
    grid = {
        "left": 0.115,
        "right": 0.99,
        "top": 0.83,
        "bottom": 0.08,
        "wspace": 0.62,
        "hspace": 0.42,
    }
    panels = figure.subplots(2, 3, gridspec_kw=grid).flat
    for axes, (title, name) in zip(panels, PANELS.items(), strict=True):
        panel(axes, title, rows[name])
    figure.suptitle("Time a call: shorter is faster", x=0.021, ha="left", size=14, weight="bold")
    notes = " ".join(dict.fromkeys(note for result in shown for note in caveats(result)))
    method = (
        "Medians of interleaved runs on full buffers. Each panel has its own scale, from zero. "
        "Ratios are to the fastest other library, round by round."
    )
    figure.text(0.021, 0.02, f"{method}\n{hardware(shown[0])}. {notes}", size=9, color="#555555")
    figure.savefig(file)


def main() -> None:
    results = {suite: read(suite) for suite in SUITES if (RESULTS / f"{suite}.json").exists()}
    env_tables = vector_env_tables(read("vector_env"))
    rows = [row for result in results.values() for row in result["rows"]]
    pages = {
        "settings": settings(results | {"vector_env": read("vector_env")}),
        "misses": misses(rows + env_tables[-1]),
        "vector_env": "\n".join(map(table, env_tables)),
    }
    for suite, result in results.items():
        pages.update(suite_tables(suite, result))
    (DOCS / "results").mkdir(exist_ok=True)
    for name, text in pages.items():
        (DOCS / "results" / f"{name}.md").write_text(text, encoding="utf-8")
    chart(results, DOCS / "images" / "speed.png")
    if scaling := results.get("scaling"):
        footnote = " ".join([f"{hardware(scaling)}.", *caveats(scaling)])
        scaling_chart.draw(scaling["rows"], footnote, DOCS / "images" / "scaling.png")
    print(f"Wrote the charts in docs/images/, and {len(pages)} files in docs/results/.")


if __name__ == "__main__":
    main()
