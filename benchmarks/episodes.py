"""Epochs of action chunks, listing episodes, and the memory that passes over a folder take."""

import tempfile
import tracemalloc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from alfbuf import ReplayBuffer, spec_like
from alfbuf.files.inspection import describe
from alfbuf.replay import Chunk
from benchmarks import frames
from benchmarks.timing import OURS, Call, Row, Run, against_fastest, row

# The size of the Push-T demonstrations, and Diffusion Policy's window.
EPISODES = 205
LENGTH = 125
OFFSETS = range(-1, 15)
BATCH = 256
LISTED = 100_000
FOLDER_EPISODES = 710  # of 7 MB each
QUICK_FOLDER_EPISODES = 20


def demonstrations(count: int, length: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    steps = count * length
    shapes = {"observation": (steps, 5), "action": (steps, 2), "reward": (steps,)}
    data = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
    is_last = np.arange(steps) % length == length - 1
    return data | {"terminated": is_last, "truncated": np.zeros(steps, bool)}


def holding(data: dict[str, Any], **options: Any) -> ReplayBuffer:
    spec = spec_like({name: leaf[0] for name, leaf in data.items()})
    buffer = ReplayBuffer(spec, 1, len(data["action"]), episodes="no_final", **options)
    buffer.extend({name: leaf[None] for name, leaf in data.items()})
    return buffer


class Slices(torch.utils.data.Dataset[Any]):
    def __init__(self, data: dict[str, Any]) -> None:
        self.data = data
        self.offsets = np.array(OFFSETS)

    def __len__(self) -> int:
        return len(self.data["action"])

    def __getitem__(self, index: int) -> dict[str, Any]:
        wanted = index + self.offsets
        first = index - index % LENGTH
        rows = np.minimum(np.maximum(wanted, first), first + LENGTH - 1)
        chunks = {name: self.data[name][rows] for name in ("observation", "action")}
        return chunks | {"is_pad": rows != wanted}


def megabytes_allocated(call: Call) -> list[float]:
    """By Python and NumPy, at the peak. The folder's own pages are the kernel's cache."""
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return [peak / 1e6]


def folder_rows(count: int) -> Iterator[Row]:
    data = frames.episode()
    spec = spec_like({name: leaf[0] for name, leaf in data.items()})
    with tempfile.TemporaryDirectory() as home:
        source, target = (
            ReplayBuffer(spec, 1, count * frames.EPISODE, episodes=layout, path=Path(home, layout))
            for layout in ("next_step", "no_final")
        )
        for _ in range(count):
            source.add_episode(data)
        for name, call in {
            "batches": lambda: sum(1 for _ in source.batches(BATCH)),
            "copy_from": lambda: target.copy_from(source),
            "inspect": lambda: describe(Path(home, "next_step")),
        }.items():
            label = f"{name} on a folder of {source.nbytes / 1e9:.1f} GB"
            used = {OURS: megabytes_allocated(call)}
            yield row("episodes", label, "MB allocated", used, at_most=200)


def rows(run: Run) -> Iterator[Row]:
    def milliseconds(calls: dict[str, Call]) -> dict[str, list[float]]:
        return {name: [t / 1000 for t in times] for name, times in run.time(calls, 5).items()}

    if run.wants(name := "an epoch of chunks"):
        data = demonstrations(EPISODES, LENGTH)
        fields = ["observation", "action"]
        buffer = holding(data, transforms=[Chunk(field, OFFSETS) for field in fields])
        loader = torch.utils.data.DataLoader(Slices(data), BATCH, shuffle=True)
        calls = {
            OURS: lambda: sum(1 for _ in buffer.batches(BATCH, fields=[*fields, "is_pad"])),
            "DataLoader": lambda: sum(1 for _ in loader),
        }
        yield against_fastest("episodes", name, milliseconds(calls), 10, "ms")
    if run.wants(name := f"list {LISTED:,} episodes"):
        listing = holding(demonstrations(LISTED, 5 if run.quick else 50)).list_episodes
        yield row("episodes", name, "ms", milliseconds({OURS: listing}), at_most=1000)
    if run.wants("folder"):
        yield from folder_rows(QUICK_FOLDER_EPISODES if run.quick else FOLDER_EPISODES)
