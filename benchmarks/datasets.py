"""A buffer as a dataset: growing, the size of its folder, a new field, and opening it to read."""

import functools
import gc
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import alfbuf
from alfbuf import ReplayBuffer, TensorSpec
from benchmarks.timing import MICROSECONDS, Call, Row, Run, row

ENVS = 16
STEPS = 2**20
QUICK_STEPS = 2**16
VECTORS = {
    "observation": TensorSpec((17,)),
    "action": TensorSpec((6,)),
    "reward": TensorSpec(()),
    "next_observation": TensorSpec((17,)),
    "done": TensorSpec((), "bool"),
}

FLAG = TensorSpec((), "bool")
IMAGES = {
    "observation": TensorSpec((96, 96, 3), "uint8"),
    "action": TensorSpec((2,)),
    "terminated": FLAG,
    "truncated": FLAG,
}
IMAGE_ROW_BYTES = sum(spec.numel * spec.dtype.itemsize for spec in IMAGES.values())
EPISODE = 100
GIGABYTE = 10**9
QUICK_GIGABYTE = 10**7

GROWING = "growing"
RING = "ring"


def seconds_of(call: Call) -> float:
    gc.collect()
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def fill(max_length: int | None, steps: int, **options: Any) -> ReplayBuffer:
    """Makes a buffer, and adds to it step by step. Both kinds take their memory meanwhile."""
    step = {name: spec.zeros((ENVS,)).numpy() for name, spec in VECTORS.items()}
    buffer = ReplayBuffer(VECTORS, ENVS, max_length, **options)
    for _ in range(steps // ENVS):
        buffer.add_batch(step)
    return buffer


def time_of_an_add(max_length: int | None, steps: int, home: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        options = {"private": {}, "shared": {"allow_multiprocess": True}, "disk": {"path": folder}}
        kept = []
        seconds = seconds_of(lambda: kept.append(fill(max_length, steps, **options[home])))
        kept.clear()
    return seconds / (steps // ENVS) * 1e6


def add_demonstration(buffer: ReplayBuffer) -> None:
    steps = {name: spec.zeros((EPISODE,)).numpy() + 1 for name, spec in IMAGES.items()}
    steps["terminated"] = steps["truncated"] = np.arange(EPISODE) == EPISODE - 1
    buffer.add_episode(steps)


def record(path: Path, size: int) -> tuple[ReplayBuffer, list[float]]:
    """Also gives the folder's bytes over its rows', at each episode from a tenth of `size` on."""
    buffer = ReplayBuffer(IMAGES, 1, None, episodes="no_final", path=path)
    shares = []
    while (in_use := len(buffer) * IMAGE_ROW_BYTES) < size:
        if in_use >= size // 10:
            shares.append(sum(file.stat().st_size for file in path.iterdir()) / in_use)
        add_demonstration(buffer)
    buffer.flush()
    return buffer, shares


def copy_folder(source: Path, target: Path) -> float:
    """As `add_field` does, it ends when all is on the disk."""

    def copy() -> None:
        shutil.copytree(source, target)
        for file in target.iterdir():
            with file.open("rb") as stream:
                os.fsync(stream.fileno())

    seconds = seconds_of(copy)
    shutil.rmtree(target)
    return 1e3 * seconds


def add_and_remove(buffer: ReplayBuffer) -> float:
    seconds = seconds_of(lambda: buffer.add_field("label", TensorSpec(())))
    buffer.remove_field("label")
    return 1e3 * seconds


def open_and_draw(path: Path) -> float:
    return 1e3 * seconds_of(lambda: alfbuf.load(path, read_only=True, seed=0).get_batch(32))


def rows(run: Run) -> Iterator[Row]:
    steps = QUICK_STEPS if run.quick else STEPS
    for home in ("private", "shared", "disk"):
        if run.wants(name := f"an add to 16 envs, {home}"):
            lengths = {GROWING: None, RING: steps // ENVS}
            turns = {
                k: functools.partial(time_of_an_add, v, steps, home) for k, v in lengths.items()
            }
            samples = run.interleave(turns, rounds=7)
            yield row("adds", name, MICROSECONDS, samples, (GROWING, RING), at_most=1.25)

    size = QUICK_GIGABYTE if run.quick else GIGABYTE
    with tempfile.TemporaryDirectory() as scratch:
        small, large, copied = (Path(scratch, name) for name in ("small", "large", "copied"))
        if not any(map(run.wants, ["folder", "add_field", "read_only"])):
            return
        buffer, shares = record(small, size)
        name = "a folder's bytes over those of its rows, at most"
        yield row("size", name, "", {"ratio": [max(shares)]}, at_most=1.1)
        if run.wants(name := "add_field of a scalar"):
            turns = {
                "add_field": functools.partial(add_and_remove, buffer),
                "copying the folder": functools.partial(copy_folder, small, copied),
            }
            samples = run.interleave(turns, rounds=5)
            yield row("fields", name, "ms", samples, (*turns,), at_most=0.01)
        del buffer
        if run.wants(name := "read_only: opening a folder, and a first batch"):
            record(large, 10 * size)
            paths = {"10 GB": large, "1 GB": small}
            turns = {k: functools.partial(open_and_draw, v) for k, v in paths.items()}
            yield row("opening", name, "ms", run.interleave(turns), (*turns,), at_most=1.5)
