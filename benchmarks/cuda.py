"""Both CUDA paths beside a torch buffer written by hand: ``python -m benchmarks.cuda [DEVICE]``.

With ``cpu`` it only checks this script. Those figures say nothing of a GPU, and are not saved.
"""

import argparse
import functools
import itertools
import json
import time
from collections.abc import Iterator
from typing import Any

import torch

from alfbuf import ReplayBuffer, nest, spec_like
from alfbuf.errors import UnsupportedError
from alfbuf.store.inputs import as_device
from benchmarks.__main__ import RESULTS, machine, show
from benchmarks.records import BATCH, as_tensors, random_records
from benchmarks.timing import OURS, Call, Row, Run, against_fastest

ENVS, THEIRS = 16, "torch by hand"


class ByHand:
    """A tensor ``[time, env, ...]`` for each field. It starts out full, and checks nothing."""

    def __init__(self, steps: Any, home: torch.device, output: torch.device) -> None:
        self.fields = [field.transpose(0, 1).contiguous().to(home) for field in steps]
        self.home, self.output, self.slot = home, output, 0
        self.pins = home.type == "cpu" and output.type == "cuda"

    def add_batch(self, batch: Any) -> None:
        for field, values in zip(self.fields, batch, strict=True):
            field[self.slot] = values
        self.slot = (self.slot + 1) % len(self.fields[0])

    def get_batch(self, size: int) -> list[torch.Tensor]:
        rows, batch = torch.randint(len(self.fields[0]) * ENVS, (size,), device=self.home), []
        for field in self.fields:
            shape = (size, *field.shape[2:])
            found = torch.empty(shape, dtype=field.dtype, device=self.home, pin_memory=self.pins)
            torch.index_select(field.flatten(0, 1), 0, rows, out=found)
            batch.append(found.to(self.output, non_blocking=True))
        return batch


def microseconds(call: Call, count: int, device: torch.device) -> float:
    """Wall time a call, with the work that the calls left queued on the device."""
    wait = torch.get_device_module(device).synchronize
    wait(device)
    began = time.perf_counter()
    for _ in range(count):
        call()
    wait(device)
    return (time.perf_counter() - began) / count * 1e6


def calls_of(buffer: Any, inputs: list[Any]) -> dict[str, Call]:
    stream = itertools.cycle(inputs)
    return {
        f"add, {ENVS} envs": lambda: buffer.add_batch(next(stream)),
        f"sample {BATCH}": lambda: buffer.get_batch(BATCH),
    }


def measure(device: torch.device, size: int = 2**20, count: int = 300) -> Iterator[Row]:
    steps = as_tensors(random_records(ENVS, size // ENVS))
    spec = spec_like(nest.map_structure(lambda field: field[0, 0], steps))
    for path, home in [("device", device), ("output_device", torch.device("cpu"))]:
        options: dict[str, Any] = {path: device}
        ours = ReplayBuffer(spec, ENVS, size // ENVS, **options)
        ours.extend(steps)
        inputs = [steps._make(f[:, t].contiguous().to(home) for f in steps) for t in range(8)]
        calls = {
            OURS: calls_of(ours, inputs),
            THEIRS: calls_of(ByHand(steps, home, device), inputs),
        }
        for what in calls[OURS]:
            turns = {
                n: functools.partial(microseconds, calls[n][what], count, device) for n in calls
            }
            yield against_fastest("CUDA", f"{path}={device}: {what}", Run().interleave(turns), 1)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cuda", description=__doc__)
    parser.add_argument("device", nargs="?", default="cuda")
    try:
        device = as_device("device", parser.parse_args().device)
    except UnsupportedError as error:
        parser.error(str(error))
    torch.set_num_threads(1)
    rows = list(measure(device))
    for row in rows:
        show(row)
    if device.type == "cuda":
        hardware = machine() | {"gpu": torch.cuda.get_device_name(device)}
        result = {"machine": hardware, "versions": {"torch": torch.__version__}, "rows": rows}
        text = json.dumps(result, indent=1, ensure_ascii=False) + "\n"
        (RESULTS / "cuda.json").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
