"""Saving and loading a large buffer, beside a plain copy of its file, in the temporary folder."""

import functools
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import alfbuf
from benchmarks import frames, system
from benchmarks.timing import OURS, Call, Row, Run, part, row

EPISODES = 568  # of 7 MB each
QUICK_EPISODES = 40
ENVS = 8
ROUNDS = 3
SHARE = 0.7
MOST_MEGABYTES = 300
FILE_COPY = "file copy"


def filled(episodes: int) -> alfbuf.ReplayBuffer:
    data = frames.episode()
    spec = alfbuf.spec_like({name: leaf[0] for name, leaf in data.items()})
    buffer = alfbuf.ReplayBuffer(
        spec, ENVS, episodes // ENVS * frames.EPISODE, episodes="next_step"
    )
    for index in range(episodes):
        buffer.add_episode(data, index % ENVS)
    return buffer


def copy(source: Path, target: Path, sync: bool) -> None:
    shutil.copyfile(source, target)
    if sync:
        with target.open("rb") as stream:
            os.fsync(stream.fileno())


def measure(call: Call, file: Path, scratch: Path) -> tuple[float, float]:
    """Seconds, and the most MB used beyond any buffer that the call returns."""
    with file.open("rb", buffering=0) as stream:
        while stream.read(2**22):  # into the page cache
            pass
    before = system.resident()
    began = time.perf_counter()
    loaded = call()
    seconds = time.perf_counter() - began
    extra = system.peak() - before
    scratch.unlink(missing_ok=True)
    return seconds, max(extra - (0 if loaded is None else loaded.nbytes), 0) / 1e6


def rows(run: Run) -> Iterator[Row]:
    buffer = filled(QUICK_EPISODES if run.quick else EPISODES)
    size = f"{buffer.nbytes / 1e9:.1f} GB"
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "buffer")
        scratch = Path(folder, "scratch")
        buffer.save(file)

        def compare(name: str, call: Call, sync: bool) -> Iterator[Row]:
            calls = {OURS: call, FILE_COPY: functools.partial(copy, file, scratch, sync)}
            turns = {k: functools.partial(measure, v, file, scratch) for k, v in calls.items()}
            if run.wants(name):
                samples = run.interleave(turns, ROUNDS, warm_up=0)
                seconds = part(samples, 0)
                extra = {OURS: [max(part(samples, 1)[OURS])]}
                yield row("files", name, "s", seconds, (FILE_COPY, OURS), at_least=SHARE)
                yield row("files", f"{name}: extra memory", "MB", extra, at_most=MOST_MEGABYTES)

        yield from compare(f"save {size}", functools.partial(buffer.save, scratch), sync=True)
        del buffer
        yield from compare(f"load {size}", functools.partial(alfbuf.load, file), sync=False)
