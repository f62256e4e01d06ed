"""How time and memory grow: with steps, episode length, envs, leaves and writer processes."""

import compileall
import contextlib
import functools
import itertools
import subprocess
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

import alfbuf
from alfbuf import ReplayBuffer, nest, spec_like
from alfbuf.replay import EpisodeReturn, Episodes, FrameStack, Hindsight, NStep, Prioritized
from benchmarks import system
from benchmarks.contenders import Alfbuf, AlfbufThreeStep, BareCopy, Cpprb, full_buffer
from benchmarks.features import goal_reward
from benchmarks.records import BATCH, GAMMA, Setting, random_priorities, random_records
from benchmarks.timing import COPY, MICROSECONDS, OURS, Call, Row, Run, part, row
from benchmarks.vectors import QUICK_STEPS, STEPS

ENVS = 16
BLOCK = 625
WINDOW = 16
SLIM_BYTES = 38
ROUNDS = 5

# The buffer's options, and those of get_batch. Parts are made anew for each buffer.
CASES: dict[str, tuple[Any, dict[str, Any]]] = {
    "uniform": (dict, {}),
    "prioritized": (lambda: {"selector": Prioritized()}, {}),
    **{
        f"{prefix}windows, {boundary}": (options, {"batch_length": WINDOW, "boundary": boundary})
        for prefix, options in [("", dict), ("prioritized ", lambda: {"selector": Prioritized()})]
        for boundary in ("cross", "within", "pad")
    },
    "FrameStack": (lambda: {"transforms": [FrameStack("observation", 4)]}, {}),
    "NStep": (lambda: {"transforms": [NStep(3, GAMMA)]}, {}),
    "Hindsight": (lambda: {"transforms": [Hindsight(goal_reward, terminated_fn="keep")]}, {}),
    "EpisodeReturn": (lambda: {"transforms": [EpisodeReturn(GAMMA)]}, {}),
}


def slim_round(case: str, steps: int, episode: int) -> Call:
    """Fills a buffer, and gives a call that adds a step to each env and then samples.

    The record is small, so that copying hides nothing. The envs' episodes end out of step.
    """
    options, request = CASES[case]
    random = functools.partial(np.random.default_rng(0).random, dtype=np.float32)
    block = {
        "observation": {k: random((ENVS, BLOCK, 3)) for k in ("achieved_goal", "desired_goal")},
        "action": random((ENVS, BLOCK, 2)),
        "reward": random((ENVS, BLOCK)),
        "terminated": np.zeros((ENVS, BLOCK), bool),
        "truncated": np.zeros((ENVS, BLOCK), bool),
    }
    spec = spec_like(nest.map_structure(lambda leaf: leaf[0, 0], block))
    length = steps // ENVS
    buffer = ReplayBuffer(spec, ENVS, length, episodes="next_step", seed=0, **options())
    ends = np.arange(episode)[:, None] == np.arange(ENVS) * episode // ENVS
    for start in range(0, length, BLOCK):
        buffer.extend(block | {"terminated": ends[np.arange(start, start + BLOCK) % episode].T})
    step = nest.map_structure(lambda leaf: leaf[:, 0].copy(), block)
    flags = itertools.cycle(list(np.roll(ends, -length, axis=0)))
    errors = random_priorities(BATCH) if isinstance(buffer.selector, Prioritized) else None

    def call() -> Any:
        step["terminated"] = next(flags)
        buffer.add_batch(step)
        batch, info = buffer.get_batch(BATCH, **request)
        if errors is not None:
            batch["weights"] = info.importance_weights
            buffer.update_priority(info.env_ids, info.positions, errors)
        return batch

    return call


def sweep(run: Run, table: str, name: str, calls: dict[int, Call]) -> Row:
    samples = run.time({f"{size:,}": call for size, call in calls.items()}, ROUNDS)
    first, *_, last = samples
    return row(table, name, MICROSECONDS, samples, (last, first))


def capacities(run: Run) -> list[int]:
    return [10**4, 10**5, 10**6] if run.quick else [10**5, 10**6, 10**7]


def step_rows(run: Run) -> Iterator[Row]:
    for case in CASES:
        yield sweep(run, "steps", case, {n: slim_round(case, n, 200) for n in capacities(run)})
    copies = {n: BareCopy(Setting(n), SLIM_BYTES).round for n in capacities(run)}
    yield sweep(run, "steps", COPY, copies)


def episode_rows(run: Run) -> Iterator[Row]:
    steps, lengths = (160_000, (32, 300, 3000)) if run.quick else (10**6, (32, 1000, 20_000))
    for case in CASES:
        yield sweep(run, "episodes", case, {n: slim_round(case, steps, n) for n in lengths})


def env_rows(run: Run) -> Iterator[Row]:
    for kind, prioritized, methods in [
        (Alfbuf, False, {"add": "add", "sample 256": "sample"}),
        (Alfbuf, True, {"prioritized: sample and update": "sample", "learner's round": "round"}),
        (AlfbufThreeStep, True, {"learner's round with 3-step returns": "round"}),
    ]:
        steps = QUICK_STEPS if run.quick else STEPS
        buffers = {envs: kind(Setting(steps, envs, prioritized)) for envs in (1, 16, 256, 4096)}
        for name, method in methods.items():
            yield sweep(run, "envs", name, {n: getattr(b, method) for n, b in buffers.items()})


def leaf_rows(run: Run) -> Iterator[Row]:
    adds = {}
    samples = {}
    for leaves in (5, 50, 500):
        leaf = np.ones((ENVS, 128 if run.quick else 2048, 4), np.float32)
        data = {f"field{index}": leaf for index in range(leaves)}
        buffer = full_buffer(data)
        step = {name: leaf[:, 0].copy() for name in data}
        adds[leaves] = functools.partial(buffer.add_batch, step)
        samples[leaves] = functools.partial(buffer.get_batch, BATCH)
    yield sweep(run, "leaves", "add, 16 envs", adds)
    yield sweep(run, "leaves", "sample 256", samples)


def repeat_until(call: Call, deadline: float) -> int:
    calls = 0
    while time.monotonic() < deadline:
        call()
        calls += 1
    return calls


def learn_beside(writers: list[Connection], sample: Call, seconds: float) -> tuple[float, ...]:
    """The learner's median and 99th-percentile µs a call, and the writers' steps a second."""
    deadline = time.monotonic() + seconds
    waits = []
    for writer in writers:
        writer.send(deadline)
    while (began := time.monotonic()) < deadline or not waits:
        sample()
        waits.append(1e6 * (time.monotonic() - began))
    added = ENVS * sum(writer.recv() for writer in writers)
    return *np.percentile(waits, [50, 99]), added / seconds


def writer_rows(run: Run) -> Iterator[Row]:
    setting = Setting(QUICK_STEPS if run.quick else STEPS, prioritized=True, shared=True)
    ours = Alfbuf(setting)
    cpprb = Cpprb(setting)
    seconds = 0.05 if run.quick else 0.3
    # Processes that only spin show how much of a wait comes from having too few cores.
    kinds = {OURS: (ours.add, ours.sample), "cpprb": (cpprb.add, cpprb.sample)}
    for name, (add, sample) in (kinds | {"alfbuf beside spinners": (int, ours.sample)}).items():
        work = functools.partial(repeat_until, add)
        with contextlib.ExitStack() as stack:
            pipes = [stack.enter_context(system.child(work)) for _ in range(8)]
            turn = functools.partial(learn_beside, sample=sample, seconds=seconds)
            turns = {str(n): functools.partial(turn, pipes[:n]) for n in (1, 2, 4, 8)}
            samples = run.interleave(turns, ROUNDS)
        figures = [("learner's median", "µs"), ("learner's 99th percentile", "µs")]
        figures += [("written", "steps a second")] * (name in kinds)
        for index, (figure, unit) in enumerate(figures):
            yield row("writers", f"{name}: {figure}", unit, part(samples, index), ("8", "1"))


def bytes_a_step(steps: int, tracked: bool, shared: bool) -> tuple[float, int]:
    """What a full buffer in use takes, or has reserved if that is more; and the record's size."""
    block = random_records(ENVS, BLOCK)._asdict()
    step = {name: leaf[:, 0].copy() for name, leaf in block.items()}
    spec = spec_like({name: leaf[0] for name, leaf in step.items()})
    episodes = Episodes("transitions", terminated="done", truncated=None)
    options = {"episodes": episodes, "selector": Prioritized(), "transforms": [NStep(3, GAMMA)]}
    before = system.resident()
    buffer = ReplayBuffer(
        spec, ENVS, steps // ENVS, allow_multiprocess=shared, **(options if tracked else {})
    )
    for _ in range(steps // ENVS // BLOCK):
        buffer.extend(block)
    for _ in range(10):
        buffer.add_batch(step)
        buffer.get_batch(BATCH)
    used = max(system.resident() - before, buffer.nbytes)
    return used / steps, sum(leaf[0].nbytes for leaf in step.values())


def memory_rows(run: Run) -> Iterator[Row]:
    for name, tracked, shared in [
        ("plain", False, False),
        ("episodes and priorities", True, False),
        ("episodes and priorities, shared", True, True),
    ]:
        bytes_a_step(ENVS * BLOCK, tracked, shared)  # So that code loaded once is not counted.
        for steps in capacities(run):
            used, own = bytes_a_step(steps, tracked, shared)
            sizes = {OURS: [used], "the data": [own]}
            most = 1.05 * own + 32 * tracked
            yield row("memory", f"{name}, {steps:,} steps", "bytes a step", sizes, at_most=most)


def import_rows(run: Run) -> Iterator[Row]:
    # pip compiles what it installs, but not an editable checkout.
    compileall.compile_dir(alfbuf.__path__[0], quiet=1)
    script = (
        "from time import perf_counter as now; a = now(); import torch; b = now(); import alfbuf;"
        "print(now() - b, b - a)"
    )
    command = [sys.executable, "-c", script]
    tree = Path(alfbuf.__file__).parent.parent
    repeats = 2 if run.quick else ROUNDS
    runs = [subprocess.check_output(command, cwd=tree).split() for _ in range(repeats)]
    ours, theirs = 1e3 * np.array(runs, float).T
    samples = {OURS: ours, "torch": theirs}
    yield row("import", "import alfbuf, after torch", "ms", samples, at_most=100)


def rows(run: Run) -> Iterator[Row]:
    for name, group in {
        "steps": step_rows,
        "episodes": episode_rows,
        "envs": env_rows,
        "leaves": leaf_rows,
        "writers": writer_rows,
        "memory": memory_rows,
        "import": import_rows,
    }.items():
        if run.wants(name):
            yield from group(run)
