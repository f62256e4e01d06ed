"""Buffers on a GPU beside one written by hand in torch: ``python -m benchmarks.cuda``.

The default engine, in torch, is measured first, and then the NVRTC kernels.
"""

import argparse
import dataclasses
import functools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from alfbuf import ReplayBuffer, nest, spec_like
from alfbuf.data import compilable, prefetch
from alfbuf.replay import FrameStack, Hindsight, NStep, Prioritized
from benchmarks.__main__ import RESULTS, record
from benchmarks.engines import kernels
from benchmarks.gpu_peer import ByHand
from benchmarks.records import ALPHA, BETA, GAMMA
from benchmarks.timing import MICROSECONDS, OURS, Call, Row, Run, Samples, against_fastest, row

THEIRS = "torch by hand"
LIMIT = "limit"
STEPS = 3
STACK = 4
FRAME = (84, 84)
PLAIN = "plain"
WITH_STEPS = "with 3 steps"
PRIORITIZED = "prioritized"


class Engine(NamedTuple):
    """Its targets are how many times faster it is to be than the hand-written buffer.

    Attributes:
        kernels: the value of ALFBUF_KERNELS that picks it.
        in_graph: by the kind of row.
        compiled: beside the hand-written graph, on the rows with 3 steps. None leaves them out.
    """

    kernels: str | None
    eager: float
    in_graph: dict[str, float]
    compiled: float | None


ENGINES = {
    "torch": Engine(None, 1, {PLAIN: 1, WITH_STEPS: 1, PRIORITIZED: 1}, 2),
    "kernels": Engine("cuda", 3, {PLAIN: 2, WITH_STEPS: 5, PRIORITIZED: 3}, None),
}


class Workload(NamedTuple):
    """`ours` takes a buffer, or its compilable view."""

    name: str
    kind: str
    ours: Callable[[Any], Any]
    theirs: Call


def graphed(call: Call) -> Call:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph.replay


def reduced_overhead(call: Call) -> Call:
    return torch.compile(call, mode="reduce-overhead", fullgraph=True)


@dataclasses.dataclass
class Bench:
    """The engine, the sizes, and how calls are timed. The tests make all of it small."""

    device: str = "cuda"
    engine: Engine = ENGINES["torch"]
    envs: int = 4096
    length: int = 1024
    batches: tuple[int, ...] = (256, 32_768)
    frames: int = 8192  # for each of 16 envs
    frame_batch: int = 512
    calls: int = 50
    rounds: int = 7
    capture: Callable[[Call], Call] = graphed
    compile: Callable[[Call], Call] = reduced_overhead

    def time(self, calls: dict[str, Call]) -> Samples:
        """Wall time a call, with the work that the calls left queued on the device."""
        wait = torch.get_device_module(self.device).synchronize

        def measure(call: Call) -> float:
            wait()
            began = time.perf_counter()
            for _ in range(self.calls):
                call()
            wait()
            return (time.perf_counter() - began) / self.calls * 1e6

        turns = {name: functools.partial(measure, call) for name, call in calls.items()}
        return Run().interleave(turns, self.rounds)

    def in_graph(self, call: Call) -> Call:
        call()  # Each kind of batch is prepared by one call outside the graph.
        return self.capture(call)

    def compiled(self, call: Callable[[Any], Any], buffer: ReplayBuffer) -> Call:
        torch.compiler.reset()  # or the second batch size would be compiled as a dynamic one
        view = compilable(buffer)
        return self.compile(lambda: call(view))

    def steps(self, envs: int, length: int, **shapes: tuple[int, ...]) -> dict[str, Any]:
        def uniform(*shape: int) -> torch.Tensor:
            return torch.rand(envs, length, *shape, device=self.device)

        steps = {name: uniform(*shape) for name, shape in shapes.items()} | {"reward": uniform()}
        return steps | {"terminated": uniform() < 0.004, "truncated": uniform() < 0.001}

    def filled(self, steps: dict[str, Any], **options: Any) -> ReplayBuffer:
        spec = spec_like(nest.map_structure(lambda leaf: leaf[0, 0], steps))
        options = {"device": self.device, "sync": False} | options
        with kernels(self.engine.kernels):
            buffer = ReplayBuffer(spec, *steps["reward"].shape, **options)
        buffer.extend(steps)
        return buffer


class Calls:
    """The calls of the vector rows, on both sides. Their inputs stay where they are on the GPU."""

    def __init__(self, steps: dict[str, torch.Tensor], size: int = 1) -> None:
        self.size = size
        self.step = {name: leaf[:, 0].contiguous() for name, leaf in steps.items()}
        self.without_next = {k: v for k, v in self.step.items() if k != "next_observation"}
        self.errors = torch.rand(size, device=steps["reward"].device)
        for tensor in (*self.step.values(), self.errors):
            torch._dynamo.mark_static_address(tensor)  # or each compiled call would copy it first

    def add(self, buffer: Any) -> None:
        buffer.add_batch(self.step)

    def add_with_final(self, buffer: Any) -> None:
        buffer.add_batch(self.without_next, final_observation=self.step["next_observation"])

    def sample(self, buffer: Any) -> Any:
        return buffer.get_batch(self.size)[0]

    def add_and_sample(self, buffer: Any) -> Any:
        self.add(buffer)
        return self.sample(buffer)

    def prioritized_round(self, buffer: Any) -> Any:
        self.add(buffer)
        batch, info = buffer.get_batch(self.size)
        weights = info.importance_weights
        buffer.update_priority(info.env_ids, info.positions, self.errors)
        return batch, weights

    def add_and_sample_by_hand(self, peer: ByHand) -> Any:
        peer.add(self.step)
        return peer.sample(self.size, STEPS)

    def prioritized_round_by_hand(self, peer: ByHand) -> Any:
        peer.add(self.step, is_prioritized=True)
        batch, rows, weights = peer.sample_by_priority(self.size, STEPS)
        peer.update(rows, self.errors)
        return batch, weights


def compare(bench: Bench, buffer: ReplayBuffer, workloads: Sequence[Workload]) -> Iterator[Row]:
    """The eager rows come first: once captured, a buffer can no longer reuse its last results."""
    engine = bench.engine
    for name, _, ours, theirs in workloads:
        times = bench.time({OURS: functools.partial(ours, buffer), THEIRS: theirs})
        yield against_fastest("eager", name, times, engine.eager)
    for name, kind, ours, theirs in workloads:
        their_graph = bench.in_graph(theirs)
        our_graph = bench.in_graph(functools.partial(ours, buffer))
        times = bench.time({OURS: our_graph, THEIRS: their_graph})
        yield against_fastest("graph", f"{name}, in a graph", times, engine.in_graph[kind])
        if engine.compiled and kind != PLAIN:
            times = bench.time({OURS: bench.compiled(ours, buffer), THEIRS: their_graph})
            yield against_fastest("compiled", f"{name}, compiled", times, engine.compiled)
    buffer.check()


def vector_rows(bench: Bench) -> Iterator[Row]:
    shapes = {"observation": (128,), "next_observation": (128,), "action": (32,)}
    steps = bench.steps(bench.envs, bench.length, **shapes)
    peer = ByHand(steps)
    adds = Calls(steps)
    add_by_hand = functools.partial(peer.add, adds.step)
    plain = [Workload("add, no episodes", PLAIN, adds.add, add_by_hand)]
    same_step = [Workload("add, same_step", PLAIN, adds.add_with_final, add_by_hand)]
    with_steps = [Workload("add, with episodes", PLAIN, adds.add, add_by_hand)]
    prioritized = []
    for size in bench.batches:
        calls = Calls(steps, size)
        theirs = functools.partial(peer.sample, size)
        plain.append(Workload(f"sample {size:,}", PLAIN, calls.sample, theirs))
        theirs = functools.partial(peer.sample, size, STEPS)
        with_steps.append(Workload(f"3-step sample {size:,}", WITH_STEPS, calls.sample, theirs))
        name = f"add and 3-step sample {size:,}"
        theirs = functools.partial(calls.add_and_sample_by_hand, peer)
        with_steps.append(Workload(name, WITH_STEPS, calls.add_and_sample, theirs))
        name = f"prioritized round, {size:,}"
        theirs = functools.partial(calls.prioritized_round_by_hand, peer)
        prioritized.append(Workload(name, PRIORITIZED, calls.prioritized_round, theirs))

    yield from compare(bench, bench.filled(steps), plain)
    never = torch.zeros_like(steps["truncated"])
    unended = {name: steps[name] for name in adds.without_next}
    unended |= {"terminated": never, "truncated": never}
    yield from compare(bench, bench.filled(unended, episodes="same_step"), same_step)
    parts = {"episodes": "transitions", "transforms": [NStep(STEPS, GAMMA)]}
    yield from compare(bench, bench.filled(steps, **parts), with_steps)
    selector = Prioritized(ALPHA, BETA)
    yield from compare(bench, bench.filled(steps, **parts, selector=selector), prioritized)


def frame_rows(bench: Bench) -> Iterator[Row]:
    def beside_limit(name: str, ours: Call, limit: Call, target: float) -> Row:
        times = bench.time({OURS: ours, LIMIT: limit})
        return row("frames", f"frames: {name}", MICROSECONDS, times, (OURS, LIMIT), at_most=target)

    steps = bench.steps(16, bench.frames)
    size = bench.frame_batch
    device = bench.device
    frames = torch.randint(256, (16, bench.frames, *FRAME), dtype=torch.uint8, device=device)
    steps["observation"] = frames
    transforms = [FrameStack("observation", STACK), NStep(STEPS, GAMMA)]
    parts = {"episodes": "next_step", "transforms": transforms}
    rows = torch.randint(16 * bench.frames, (2 * STACK * size,), device=device)
    words = frames.view(16 * bench.frames, -1).view(torch.int64)
    sample = functools.partial(bench.filled(steps, **parts).get_batch, size)
    gather = functools.partial(words.index_select, 0, rows)
    yield beside_limit("stored on the GPU", bench.in_graph(sample), bench.in_graph(gather), 3)

    host = bench.filled(steps, **parts, device="cpu", output_device=device, sync=True)
    sent = torch.empty(len(rows), *FRAME, dtype=torch.uint8, pin_memory=device == "cuda")
    link = functools.partial(sent.to, device, non_blocking=True)
    yield beside_limit("stored on the host", lambda: host.get_batch(size), link, 1.5)

    layers = [torch.nn.Conv2d(STACK, 32, 8, 4), torch.nn.ReLU(), torch.nn.Conv2d(32, 64, 4, 2)]
    layers += [torch.nn.ReLU(), torch.nn.Conv2d(64, 64, 3), torch.nn.Flatten()]
    network = torch.nn.Sequential(*layers, torch.nn.Linear(3136, 512)).to(device)

    def learn(batch: Any) -> None:
        with torch.no_grad():
            target = network(batch["next_observation"] / 255)
        (network(batch["observation"] / 255) - target).square().mean().backward()

    fixed = functools.partial(learn, host.get_batch(size)[0])
    with prefetch(host, size) as batches:
        yield beside_limit("a learner fed by prefetch", lambda: learn(next(batches)[0]), fixed, 1.1)


def hindsight_rows(bench: Bench) -> Iterator[Row]:
    steps = bench.steps(
        bench.envs, bench.length, achieved_goal=(3,), desired_goal=(3,), state=(25,)
    )
    steps["observation"] = {k: steps.pop(k) for k in ("achieved_goal", "desired_goal", "state")}
    steps["truncated"][:, 3::50] = True
    hindsight = Hindsight(
        lambda achieved, desired: -(achieved - desired).square().sum(-1), terminated_fn="keep"
    )
    buffer = bench.filled(steps, episodes="next_step", transforms=[hindsight, NStep(1, GAMMA)])
    size = bench.batches[-1] // 4
    times = bench.time({OURS: lambda: buffer.get_batch(size)})
    yield row("frames", f"hindsight, batch {size:,}", MICROSECONDS, times, at_most=500)


def measure(bench: Bench) -> Iterator[Row]:
    for rows in (vector_rows, frame_rows, hindsight_rows):
        yield from rows(bench)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cuda", description=__doc__)
    parser.add_argument("--engine", choices=ENGINES, help="measure only this one")
    wanted = parser.parse_args().engine
    if not torch.cuda.is_available():
        sys.exit("There is no GPU.")
    for name in [wanted] if wanted else ENGINES:
        print(f"Measuring the engine {name!r}.\n", flush=True)
        hardware = f"GPU: {torch.cuda.get_device_name()}. Threads: {torch.get_num_threads()}."
        rows = measure(Bench(engine=ENGINES[name]))
        record(f"cuda_{name}", rows, Run(notes=[hardware]), RESULTS)


if __name__ == "__main__":
    main()
