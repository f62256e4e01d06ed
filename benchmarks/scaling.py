"""How the work done on one shared buffer grows with the processes that do it, a core for each."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np
import torch

from alfbuf import Queue, spec_like
from benchmarks import queues, workers
from benchmarks.timing import MICROSECONDS, Call, Row, Run, Samples, row, timer
from benchmarks.workers import SharedReplay

RATE = "calls a second"
FRAME_LEARNERS = "frame learners"
BARE_COPIES = "bare copies of a batch of frames"
QUEUE_PAIRS = "queue of u8[3, 256, 256], by pairs"
IMAGE = (3, 256, 256)
LARGE_BATCH = 512
# The targets are for so many processes, and apply only where there are at least so many cores.
TARGET_CORES = 16
TARGET_PROCESSES = 8
SHARE_OF_BARE_COPIES = 0.7
QUEUE_TARGET = 2.5


class Kind(NamedTuple):
    """What each process of a row does. `target` is for `TARGET_PROCESSES` of them, over one."""

    name: str
    role: Callable[[SharedReplay, int], Call]
    target: float
    frames: bool = False
    prioritized: bool = False


KINDS = [
    Kind("vector writers", SharedReplay.writer, 3),
    Kind("vector learners, uniform", SharedReplay.learner, 5),
    Kind("vector learners, prioritized, with updates", SharedReplay.learner, 2.5, prioritized=True),
    Kind("frame writers", SharedReplay.writer, 4, frames=True),
]


def counts(most: int) -> list[int]:
    """1, 2, 4 and so on, and `most` itself."""
    return sorted({most, *[2**power for power in range(most.bit_length())]})


def steps_a_writer(run: Run, frames: bool) -> int:
    return (2**15 if frames else 2**20) // (8 if run.quick else 1)


def rounds(run: Run) -> int:
    return 3 if run.quick else 9


def turn_seconds(run: Run) -> float:
    return 0.1 if run.quick else 0.3


def total_rate(pipes: Sequence[Connection], seconds: float) -> float:
    return sum(workers.rates(pipes, seconds))


def by_count(run: Run, groups: Mapping[str, Sequence[Call]]) -> dict[str, Samples]:
    """For each group, the calls a second of its first 1, 2, 4 ... calls, a process for each."""
    with contextlib.ExitStack() as stack:
        turns = {}
        for name, calls in groups.items():
            pipes = stack.enter_context(workers.processes(calls))
            for n in counts(len(calls)):
                turns[f"{name}/{n}"] = functools.partial(total_rate, pipes[:n], turn_seconds(run))
        samples = run.interleave(turns, rounds(run))
    return {
        name: {str(n): samples[f"{name}/{n}"] for n in counts(len(calls))}
        for name, calls in groups.items()
    }


def scaling_row(
    name: str, samples: Samples, cores: int, target: float | None, at: int = TARGET_PROCESSES
) -> Row:
    """The ratio is of `at` processes to one. With too few cores: of the most, and has no target."""
    if cores >= TARGET_CORES:
        return row("processes", name, RATE, samples, (str(at), "1"), at_least=target)
    *_, most = samples
    return row("processes", name, RATE, samples, (most, "1") if most != "1" else None)


def kind_rows(run: Run, cores: int, kind: Kind) -> Iterator[Row]:
    writers = cores if kind.role is SharedReplay.writer else 1
    replay = SharedReplay(kind.frames, kind.prioritized, writers, steps_a_writer(run, kind.frames))
    samples = by_count(run, {kind.name: [kind.role(replay, index) for index in range(cores)]})
    yield scaling_row(kind.name, samples[kind.name], cores, kind.target)


def frame_learner_rows(run: Run, cores: int) -> Iterator[Row]:
    steps = 2 * steps_a_writer(run, frames=True)
    replay = SharedReplay(frames=True, prioritized=False, writers=1, steps=steps)
    roles = {FRAME_LEARNERS: replay.learner, BARE_COPIES: workers.frame_copiers(steps)}
    samples = by_count(run, {name: [*map(role, range(cores))] for name, role in roles.items()})
    for name in roles:
        yield scaling_row(name, samples[name], cores, None)
    at, target = (
        (TARGET_PROCESSES, SHARE_OF_BARE_COPIES) if cores >= TARGET_CORES else (cores, None)
    )
    pair = {"learners": samples[FRAME_LEARNERS][str(at)], "copies": samples[BARE_COPIES][str(at)]}
    name = f"{FRAME_LEARNERS} beside bare copies, {at} of each"
    yield row("copies", name, RATE, pair, ("learners", "copies"), at_least=target)


def queue_rows(run: Run, cores: int) -> Iterator[Row]:
    """All pairs use one queue. A call is one record's put and its get."""
    image = np.ones(IMAGE, np.uint8)
    records = 1024 if run.quick else 4096
    queue = Queue(spec_like(image), queues.CAPACITY)
    pair = [
        functools.partial(queues.produce, queue, image),
        functools.partial(queues.consume, queue),
    ]
    with workers.children(pair * (cores // 2)) as pipes:

        def rate(pairs: int) -> float:
            each = records // pairs
            began = time.perf_counter()
            workers.ask(pipes[: 2 * pairs], each)
            return pairs * each / (time.perf_counter() - began)

        turns = {str(pairs): functools.partial(rate, pairs) for pairs in counts(cores // 2)}
        samples = run.interleave(turns, rounds(run))
    yield scaling_row(QUEUE_PAIRS, samples, cores, QUEUE_TARGET, at=TARGET_PROCESSES // 2)


def two_core_replay(run: Run) -> SharedReplay:
    return SharedReplay(True, prioritized=True, writers=2, steps=steps_a_writer(run, frames=True))


def two_over_one_rows(
    run: Run, name: str, role: Callable[[SharedReplay, int], Call], target: float
) -> Iterator[Row]:
    replay = two_core_replay(run)
    samples = by_count(run, {name: [role(replay, 0), role(replay, 1)]})[name]
    yield row("two", name, RATE, samples, ("2", "1"), at_least=target)


def shares_row(name: str, samples: Mapping[str, Sequence[Sequence[float]]]) -> Row:
    """From the rates of a ``"learner"`` and a ``"writer"`` alone, and of ``"both"`` together."""
    shares = np.array(samples["both"]) / np.hstack([samples["learner"], samples["writer"]])
    columns = {"the slower": shares.min(axis=1), "learner": shares[:, 0], "writer": shares[:, 1]}
    return row("fairness", name, "share of its speed alone", columns, at_least=0.7)


def fairness_rows(run: Run, name: str) -> Iterator[Row]:
    replay = two_core_replay(run)
    with workers.processes([replay.learner(), replay.writer(0)]) as (learner, writer):
        groups = {"learner": [learner], "writer": [writer], "both": [learner, writer]}
        turns = {
            group: functools.partial(workers.rates, pipes, turn_seconds(run))
            for group, pipes in groups.items()
        }
        samples = run.interleave(turns, rounds(run))
    yield shares_row(name, samples)


def thread_rows(run: Run, name: str, cores: int) -> Iterator[Row]:
    steps = 2 * steps_a_writer(run, frames=True)
    buffer = SharedReplay(frames=True, prioritized=False, writers=1, steps=steps).buffer
    gather = timer(lambda: buffer.get_batch(LARGE_BATCH), turn_seconds(run), time.perf_counter)

    def measure(threads: int) -> float:
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            return gather()
        finally:
            torch.set_num_threads(before)

    columns = {"1 thread": 1, f"{cores} threads": cores}
    turns = {column: functools.partial(measure, threads) for column, threads in columns.items()}
    one, every = columns
    yield row("threads", name, MICROSECONDS, run.interleave(turns, rounds(run)), (one, every))


def rows(run: Run) -> Iterator[Row]:
    cores = len(os.sched_getaffinity(0))
    for kind in KINDS:
        if run.wants(kind.name):
            yield from kind_rows(run, cores, kind)
    if run.wants(FRAME_LEARNERS) or run.wants(BARE_COPIES):
        yield from frame_learner_rows(run, cores)
    if cores == 1:
        run.notes.append("Rows that need two cores are left out.")
        return
    if run.wants(QUEUE_PAIRS):
        yield from queue_rows(run, cores)
    if run.wants(name := "prioritized frames: two learners, over one"):
        yield from two_over_one_rows(run, name, SharedReplay.learner, 1.6)
    if run.wants(name := "prioritized frames: two writers, over one"):
        yield from two_over_one_rows(run, name, SharedReplay.writer, 1.5)
    if run.wants(name := "prioritized frames: a learner beside a writer"):
        yield from fairness_rows(run, name)
    if run.wants(name := f"one large gather: {LARGE_BATCH} frame stacks and their next"):
        yield from thread_rows(run, name, cores)
