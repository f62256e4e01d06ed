"""Steps and bytes a second through 1, 2 and 4 shards on two Ray nodes, beside the local buffer.

Both nodes are on this machine, in a network with no route out, so the rates show what its cores
can do between them. The CPU time of each role is what carries over to a larger cluster.
"""

import contextlib
import functools
import importlib.metadata
import json
import platform
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import psutil
import torch
from torch import nn

from alfbuf import ReplayBuffer, TensorSpec
from alfbuf.distributed import RemoteActors, ShardedReplay
from alfbuf.envs import step_spec
from alfbuf.replay import Prioritized
from benchmarks.__main__ import machine
from tests.distributed import network

RESULTS = Path(__file__).parent / "results" / "sharded.json"
PAGE = Path(__file__).parents[1] / "docs" / "results" / "sharded.md"
HEADER = "| Record | Call | Shards | Steps/s | MB/s | Learner µs | Others µs |"
# These two are ShardedReplay's defaults.
WRITE_STEPS = 32
PREFETCH = 8
SHARDS = (1, 2, 4)
ENVS = 16
BATCH = 256
TURNS = 3
SECONDS = 0.5
VECTOR = {
    **dict.fromkeys(["observation", "next_observation"], TensorSpec((17,))),
    "action": TensorSpec((6,)),
    "reward": TensorSpec(()),
    "done": TensorSpec((), torch.bool),
}
FRAME = {
    "observation": TensorSpec((84, 84), torch.uint8),
    "action": TensorSpec((), torch.int64),
    "reward": TensorSpec(()),
    "done": TensorSpec((), torch.bool),
}
RECORDS = {"vector": (VECTOR, 2**17), "frame": (FRAME, 2**13)}  # with the steps stored


class RandomPolicy(nn.Module):
    def forward(self, observation: Any, is_first: Any, env_ids: torch.Tensor) -> Any:
        return torch.randint(2, env_ids.shape), {}


def cpu_of_the_rest() -> float:
    """The seconds used by the shards, the actors and Ray's own processes."""
    seconds = 0.0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:2])
    return seconds


def measure(call: Callable[[], int], finish: Callable[[], Any]) -> dict[str, float]:
    """Medians over the turns. `call` gives the steps that it moved, and `finish` is timed too."""
    turns = []
    for seconds in [SECONDS / 2] + [SECONDS] * TURNS:
        rest = cpu_of_the_rest()
        steps = 0
        own = time.process_time()
        began = time.perf_counter()
        while not steps or time.perf_counter() - began < seconds:
            steps += call()
        finish()
        elapsed = time.perf_counter() - began
        own = time.process_time() - own
        turns.append((steps / elapsed, own / steps * 1e6, (cpu_of_the_rest() - rest) / steps * 1e6))
    names = "steps_per_second", "learner_cpu_us_a_step", "other_cpu_us_a_step"
    medians = map(statistics.median, zip(*turns[1:], strict=True))
    return {name: float(f"{value:.3g}") for name, value in zip(names, medians, strict=True)}


def buffer_rows(record: str, shards: int) -> list[dict[str, Any]]:
    spec, steps = RECORDS[record]
    arguments: Any = {"max_length": steps // ENVS, "selector": Prioritized(), "seed": 0}
    step = {name: leaf.ones((ENVS,)).numpy() for name, leaf in spec.items()}
    priorities = np.random.default_rng(0).random(BATCH)
    with contextlib.ExitStack() as stack:
        buffer: Any
        if shards:
            buffer = ShardedReplay(spec, ENVS, **arguments, num_shards=shards, patience=60)
            stack.enter_context(buffer)
        else:
            buffer = ReplayBuffer(spec, ENVS, **arguments)

        def add() -> int:
            buffer.add_batch(step)
            return ENVS

        def sample() -> int:
            info = buffer.get_batch(BATCH)[1]
            _ = info.importance_weights
            buffer.update_priority(info.env_ids, info.positions, priorities)
            return BATCH

        for _ in range(steps // ENVS):
            add()
        # The length waits for all that was sent, and keeps what was drawn ahead.
        found = {call.__name__: measure(call, buffer.__len__) for call in (add, sample)}
        assert len(buffer) == steps
    size = sum(leaf.numel * leaf.dtype.itemsize for leaf in spec.values())
    return [
        {"record": record, "call": call, "shards": shards, "bytes_a_step": size}
        | {"bytes_per_second": round(figures["steps_per_second"] * size), **figures}
        for call, figures in found.items()
    ]


def actor_row() -> dict[str, Any]:
    env_fn = functools.partial(gymnasium.make, "CartPole-v1")
    replay = ShardedReplay(step_spec(env_fn()), ENVS, episodes="same_step", num_shards=2)
    with replay, RemoteActors(env_fn, RandomPolicy(), replay, seed=0) as actors:

        def collect() -> int:
            before = actors.totals.steps
            time.sleep(0.002)
            actors.check()
            return actors.totals.steps - before

        network.wait_until(lambda: collect() and all(actor.is_ready for actor in actors._actors))
        figures = measure(collect, lambda: None)
    return {"record": "CartPole", "call": "actors", "shards": 2, "steps_a_chunk": 256, **figures}


def line(row: dict[str, Any]) -> str:
    megabytes = f"{row['bytes_per_second'] / 1e6:,.0f}" if "bytes_per_second" in row else ""
    cells = row["record"], row["call"], row["shards"] or "local", f"{row['steps_per_second']:,.0f}"
    cpu = f"{row['learner_cpu_us_a_step']:.2f}", f"{row['other_cpu_us_a_step']:.1f}"
    return f"| {' | '.join(map(str, (*cells, megabytes, *cpu)))} |"


def show(row: dict[str, Any]) -> dict[str, Any]:
    print(line(row), flush=True)
    return row


def about(value: float) -> str:
    """Two significant digits."""
    value = float(f"{value:.2g}")
    for unit, word in [(1e9, "billion"), (1e6, "million")]:
        if value >= unit:
            return f"{value / unit:g} {word}"
    return f"{value:,g}"


def page(result: dict[str, Any]) -> str:
    """The table, and the arithmetic for 100 machines, that docs/performance.md includes."""
    rows = {(row["record"], row["call"], row["shards"]): row for row in result["rows"]}
    vector = rows["vector", "add", 1]
    actors = rows["CartPole", "actors", 2]
    frame = rows["frame", "add", 1]
    sample = rows["frame", "sample", 1]
    own = "learner_cpu_us_a_step"
    other = "other_cpu_us_a_step"
    size = frame["bytes_a_step"]
    chunk = ENVS * WRITE_STEPS
    ordered = actors["steps_a_chunk"]
    call_ms = vector[own] * chunk / 1e3
    order_ms = actors[own] * ordered / 1e3

    def samples(prefetch: int) -> str:
        count = BATCH * prefetch
        return about(count / (100 * call_ms / 1e3 + count * sample[own] / 1e6))

    limits = [
        ("Memory", f"100 x 100 GB / {size:,} bytes", f"{about(1e13 / size)} frames"),
        (
            "Actors, on CartPole",
            f"1,500 cores / {actors[other]:g} µs",
            f"{about(1500e6 / actors[other])} steps/s",
        ),
        (
            "Shards, taking in frames from their own node",
            f"100 cores / {frame[other]:g} µs",
            f"{about(100e6 / frame[other])} steps/s",
        ),
        (
            "The learner's link",
            f"1.25 GB/s / {size:,} bytes",
            f"{about(1.25e9 / size)} frames/s, "
            f"or {about(1.25e9 / size / 8)} transitions between stacks of 4",
        ),
        (
            "**The learner's core, ordering chunks**",
            f"{chunk} steps / {order_ms:.3g} ms",
            f"{about(chunk * 1e3 / order_ms)} steps/s; "
            f"with `write_steps=256`, {about(ENVS * 256e3 / order_ms)}",
        ),
        (
            "**The learner's core, sampling frames**",
            f"{BATCH * PREFETCH:,} samples / "
            f"(100 x {call_ms:.3g} ms + {BATCH * PREFETCH:,} x {sample[own]:g} µs)",
            f"{samples(PREFETCH)} samples/s; with `prefetch=64`, {samples(64)}",
        ),
    ]
    records = [*RECORDS, "CartPole"]
    order = sorted(rows, key=lambda key: (records.index(key[0]), key))
    processor = f" ({result['processor']})" if "processor" in result else ""
    lines = [
        f"There are {ENVS} envs, and a batch has {BATCH} steps. A vector step has "
        f"{vector['bytes_a_step']:,} bytes and a frame step {size:,}. These are medians of {TURNS} "
        f"turns of {SECONDS} s, with Ray {result['ray']} on {result['cores']} cores{processor}, "
        f"which other programs kept {result['busy_percent_before']:.0f}% busy before the run.",
        "",
        HEADER,
        "|---|---|--:|--:|--:|--:|--:|",
        *(line(rows[key]) for key in order),
        "",
        "### What 100 machines would carry",
        "",
        "This is arithmetic from the table: nothing was run on more than one machine. Take one "
        f"shard, 15 actors of {ENVS} envs and 100 GB of buffer on each, and a learner with a "
        f"10 Gb/s link. A call to a shard costs the learner {call_ms:.3g} ms ({vector[own]:g} µs "
        f"for each of a chunk's {chunk} steps), and an order to an actor {order_ms:.3g} ms "
        f"({actors[own]:g} µs for each of {ordered}).",
        "",
        "| Limit | Worked out | Carries |",
        "|---|---|---|",
        *(f"| {' | '.join(cells)} |" for cells in limits),
    ]
    return "\n".join(lines) + "\n"


def write_page() -> None:
    PAGE.write_text(page(json.loads(RESULTS.read_text(encoding="utf-8"))), encoding="utf-8")


def measure_all() -> None:
    torch.set_num_threads(1)
    began = time.perf_counter()
    hardware = machine()
    print(HEADER)
    rows = [show(row) for record in RECORDS for row in buffer_rows(record, 0)]
    with network.Cluster():
        for record in RECORDS:
            rows += [show(row) for shards in SHARDS for row in buffer_rows(record, shards)]
        rows.append(show(actor_row()))
    result = {
        **{name: hardware[name] for name in ("processor", "cores", "busy_percent_before")},
        "python": platform.python_version(),
        **{package: importlib.metadata.version(package) for package in ("ray", "torch")},
        "seconds": round(time.perf_counter() - began),
        "rows": rows,
    }
    RESULTS.write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")
    write_page()


def main() -> None:
    if reason := network.obstacle():
        print(f"Skipped. {reason}")
        return
    inside = "from benchmarks.sharded import measure_all; measure_all()"
    sys.exit(network.run(["-c", inside], timeout=900).returncode)


if __name__ == "__main__":
    main()
