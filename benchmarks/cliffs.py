"""Calls that could be far slower than their neighbours, each beside alfbuf's own steady call."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from alfbuf.replay import Episodes, Prioritized
from benchmarks.contenders import full_buffer
from benchmarks.records import ALPHA, BATCH, BETA, MEAN_EPISODE, random_records, stream
from benchmarks.timing import MICROSECONDS, Call, Measure, Row, Run, row, timer
from benchmarks.vectors import QUICK_STEPS, STEPS

ENVS = 16
WINDOW = 16
SHORT_WINDOW = 8
ROUNDS = 9
STEADY = "steady"
CHANGED = "this call"


class Learner:
    """A full buffer of transitions, in which every env repeats the endings `pattern`, out of step.

    If `adds`, each sample comes after an add, which goes on with the pattern.
    """

    def __init__(self, steps: int, pattern: Any, adds: bool, selector: Any = None) -> None:
        length = steps // ENVS
        period = len(pattern)
        ends = pattern[(np.arange(period)[:, None] + np.arange(ENVS) * period // ENVS) % period]
        data = random_records(ENVS, length)._replace(done=ends[np.arange(length) % period].T)
        episodes = Episodes("transitions", terminated="done", truncated=None)
        self.buffer = full_buffer(data._asdict(), episodes=episodes, selector=selector)
        self.steps = stream(ENVS)
        self.ends = itertools.cycle(np.roll(ends, -length, axis=0))
        self.adds = adds

    def sample(self, length: int | None = None, boundary: str = "cross") -> Any:
        if self.adds:
            self.buffer.add_batch(next(self.steps)._asdict() | {"done": next(self.ends)})
        return self.buffer.get_batch(BATCH, length, boundary=boundary)


def episodes_of(length: int) -> Any:
    return np.arange(length) == length - 1


def rare_windows(one_in: int) -> Any:
    """Endings that leave a whole `WINDOW` ahead of one row in `one_in`.

    One episode is long enough for some windows, and those after it are too short for any.
    """
    anchors = math.ceil((WINDOW - 1) / (one_in - 1))
    pattern = episodes_of(anchors * one_in)
    pattern[anchors + WINDOW - 2 :: WINDOW // 2] = True
    return pattern


def prioritized_learner(steps: int, adds: bool) -> Learner:
    return Learner(steps, episodes_of(MEAN_EPISODE), adds, Prioritized(ALPHA, BETA))


def assigning_alpha(learner: Learner, alphas: Iterable[float]) -> Call:
    values = itertools.cycle(alphas)

    def call() -> Any:
        learner.buffer.selector.alpha = next(values)
        return learner.sample()

    return call


def alpha_measures(alphas: Any, steps: int, adds: bool, seconds: float) -> dict[str, Measure]:
    steady = prioritized_learner(steps, adds)
    changed = prioritized_learner(steps, adds)
    calls = {CHANGED: assigning_alpha(changed, alphas.tolist()), STEADY: steady.sample}
    return {name: timer(call, seconds) for name, call in calls.items()}


def two_window_measures(steps: int, adds: bool, seconds: float) -> dict[str, Measure]:
    """The steady figure is the mean of both windows' times, each on a buffer of its own."""
    windows = (SHORT_WINDOW, WINDOW)
    changed = prioritized_learner(steps, adds)
    alone = [functools.partial(prioritized_learner(steps, adds).sample, n) for n in windows]
    timers = [timer(call, seconds) for call in alone]
    both = timer(lambda: [changed.sample(length) for length in windows], seconds)
    return {CHANGED: lambda: both() / 2, STEADY: lambda: sum(each() for each in timers) / 2}


def within_measures(one_in: int, steps: int, adds: bool, seconds: float) -> dict[str, Measure]:
    """In the steady call, episodes are so long that nearly every anchor is valid."""
    measures = {}
    for name, pattern in {CHANGED: rare_windows(one_in), STEADY: episodes_of(1000)}.items():
        call = functools.partial(Learner(steps, pattern, adds).sample, WINDOW, "within")
        measures[name] = timer(call, seconds)
    return measures


CLIFFS: dict[str, Callable[[int, bool, float], dict[str, Measure]]] = {
    "alpha annealed before each sample": functools.partial(
        alpha_measures, np.linspace(ALPHA, 1, 100_000)
    ),
    "alpha drawn anew before each sample": functools.partial(
        alpha_measures, np.random.default_rng(0).uniform(0.4, 0.8, 100_000)
    ),
    "two windows in turn, prioritized": two_window_measures,
    **{
        f"within, 1 anchor in {one_in:,} valid": functools.partial(within_measures, one_in)
        for one_in in (2, 100, 10_000)
    },
}


def rows(run: Run) -> Iterator[Row]:
    steps = QUICK_STEPS if run.quick else STEPS
    for (cliff, measures), adds in itertools.product(CLIFFS.items(), (False, True)):
        if run.wants(name := cliff + ", with adds" * adds):
            samples = run.interleave(measures(steps, adds, run.seconds), min(run.rounds, ROUNDS))
            yield row("cliffs", name, MICROSECONDS, samples, (CHANGED, STEADY))
