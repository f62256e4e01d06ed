"""Interleaved measurement, and the rows and tables that every suite gives."""

import dataclasses
import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

Call = Callable[[], Any]
Measure = Callable[[], float]
Samples = Mapping[str, Sequence[float]]
Row = dict[str, Any]

OURS = "alfbuf"
MICROSECONDS = "µs a call"
# Shown for scale. They are not libraries, so no target is set against them.
BY_HAND = "NumPy by hand"
COPY = "bare copy"


@dataclasses.dataclass
class Run:
    """How one suite is run, and what it has to add to its rows."""

    quick: bool = False
    only: Sequence[str] = ()
    notes: list[str] = dataclasses.field(default_factory=list)
    versions: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def rounds(self) -> int:
        return 5 if self.quick else 15

    @property
    def seconds(self) -> float:
        """The length of one contender's turn."""
        return 0.015 if self.quick else 0.04

    def wants(self, name: str) -> bool:
        return not self.only or any(text.lower() in name.lower() for text in self.only)

    def interleave(
        self, measures: Mapping[str, Call], rounds: int | None = None, warm_up: int = 1
    ) -> dict[str, list[Any]]:
        """Each takes one turn a round, in a shuffled order. Gives what the turns returned."""
        rng = random.Random(0)
        samples = {name: list[Any]() for name in measures}
        for _ in range(warm_up + (rounds or self.rounds)):
            for name in rng.sample(list(measures), len(measures)):
                samples[name].append(measures[name]())
        return {name: values[warm_up:] for name, values in samples.items()}

    def time(self, calls: Mapping[str, Call], rounds: int | None = None) -> Samples:
        timers = {name: timer(call, self.seconds) for name, call in calls.items()}
        return self.interleave(timers, rounds)


def timer(call: Call, seconds: float, clock: Measure = time.process_time) -> Measure:
    """Mean µs a call over a turn of about `seconds`, for a call that never sleeps.

    By default the clock is this process's CPU time, so that other programs' turns do not count.
    """
    count = 1

    def measure() -> float:
        nonlocal count
        call()  # The turn before was another contender's, and this one's code has left the cache.
        began = clock()
        calls = 0
        while (elapsed := clock() - began) < seconds:
            for _ in range(count):
                call()
            calls += count
        count = calls // 8 + 1
        return elapsed / calls * 1e6

    return measure


def part(samples: Mapping[str, Sequence[Any]], index: int) -> Samples:
    """One figure, of turns that each gave several."""
    return {name: [turn[index] for turn in turns] for name, turns in samples.items()}


def spread(values: Iterable[float]) -> dict[str, float]:
    ordered = sorted(values)
    summary = {"median": statistics.median(ordered), "min": ordered[0], "max": ordered[-1]}
    return {
        name: value if isinstance(value, int) else float(f"{value:.5g}")
        for name, value in summary.items()
    }


def row(
    table: str,
    name: str,
    unit: str,
    samples: Samples,
    ratio: tuple[str, str] | None = None,
    *,
    at_least: float | None = None,
    at_most: float | None = None,
) -> Row:
    """One line of a table. `ratio` names two columns, which are divided within each round."""
    values = {column: spread(values) for column, values in samples.items()}
    result: Row = {"table": table, "name": name, "unit": unit, "values": values}
    if ratio:
        above, below = (samples[column] for column in ratio)
        result["ratio"] = spread(a / b for a, b in zip(above, below, strict=True))
        result["ratio_of"] = " / ".join(ratio)
    targets = {"at_least": at_least, "at_most": at_most}
    return result | {kind: target for kind, target in targets.items() if target is not None}


def against_fastest(
    table: str, name: str, samples: Samples, target: float | None, unit: str = MICROSECONDS
) -> Row:
    """A row whose ratio says how many times faster alfbuf is than the fastest other library."""
    peers = [column for column in samples if column not in (OURS, BY_HAND, COPY)]
    if not peers:
        return row(table, name, unit, samples)
    peers.sort(key=lambda peer: statistics.median(samples[peer]))
    ratio = (OURS, peers[-1]) if unit.endswith("a second") else (peers[0], OURS)
    return row(table, name, unit, samples, ratio, at_least=target)


def is_met(row: Row) -> bool | None:
    """Whether the row's ratio, or else its first value, meets its target. None without one."""
    value = row.get("ratio", next(iter(row["values"].values())))["median"]
    if "at_least" in row:
        return bool(value >= row["at_least"])
    return bool(value <= row["at_most"]) if "at_most" in row else None


def number(value: float) -> str:
    """Three significant digits, with no exponent. A count is given whole."""
    is_whole = isinstance(value, int) or abs(value) >= 99.95
    return f"{value:,.0f}" if is_whole else f"{value:#.3g}"


def target_text(row: Row) -> str:
    signs = {"at_least": "≥", "at_most": "≤"}
    return "".join(f"{sign} {row[kind]:,g}" for kind, sign in signs.items() if kind in row)
