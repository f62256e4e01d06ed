"""The CUDA driver beside a torch buffer written by hand: ``python -m benchmarks.cuda``."""

import dataclasses
import functools
import json
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from alfbuf import ReplayBuffer, nest, spec_like
from alfbuf.data import prefetch
from alfbuf.replay import FrameStack, Hindsight, NStep, Prioritized
from benchmarks.__main__ import RESULTS, machine, show
from benchmarks.gpu_peer import ByHand
from benchmarks.records import ALPHA, BETA, GAMMA
from benchmarks.timing import MICROSECONDS, OURS, Call, Row, Run, against_fastest, row

THEIRS, LIMIT, STEPS, STACK, FRAME = "torch by hand", "limit", 3, 4, (84, 84)


def graphed(call: Call) -> Call:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph.replay


@dataclasses.dataclass
class Bench:
    """The sizes, and how calls are timed. The tests make all of it small."""

    device: str = "cuda"
    envs: int = 4096
    length: int = 1024
    batches: tuple[int, ...] = (256, 32_768)
    frames: int = 8192  # for each of 16 envs
    frame_batch: int = 512
    calls: int = 50
    rounds: int = 7
    capture: Callable[[Call], Call] = graphed

    def time(self, calls: dict[str, Call], in_graph: bool = False) -> Any:
        """Wall time a call, with the work that the calls left queued on the device."""
        wait = torch.get_device_module(self.device).synchronize

        def measure(call: Call) -> float:
            wait()
            began = time.perf_counter()
            for _ in range(self.calls):
                call()
            wait()
            return (time.perf_counter() - began) / self.calls * 1e6

        for call in calls.values():
            call()
        calls = {name: self.capture(call) if in_graph else call for name, call in calls.items()}
        turns = {name: functools.partial(measure, call) for name, call in calls.items()}
        return Run().interleave(turns, self.rounds)

    def steps(self, envs: int, length: int, **shapes: tuple[int, ...]) -> dict[str, Any]:
        def uniform(*shape: int) -> torch.Tensor:
            return torch.rand(envs, length, *shape, device=self.device)

        steps = {name: uniform(*shape) for name, shape in shapes.items()} | {"reward": uniform()}
        return steps | {"terminated": uniform() < 0.004, "truncated": uniform() < 0.001}

    def filled(self, steps: dict[str, Any], **options: Any) -> ReplayBuffer:
        spec = spec_like(nest.map_structure(lambda leaf: leaf[0, 0], steps))
        options = {"device": self.device, "sync": False} | options
        buffer = ReplayBuffer(spec, *steps["reward"].shape, **options)
        buffer.extend(steps)
        return buffer


def vector_rows(bench: Bench) -> Iterator[Row]:
    shapes = {"observation": (128,), "next_observation": (128,), "action": (32,)}
    steps = bench.steps(bench.envs, bench.length, **shapes)
    step, peer = {name: leaf[:, 0].contiguous() for name, leaf in steps.items()}, ByHand(steps)

    def both(name: str, ours: Call, theirs: Call, target: float) -> Iterator[Row]:
        calls = {OURS: ours, THEIRS: theirs}
        yield against_fastest("eager", name, bench.time(calls), 3)
        yield against_fastest("graph", f"{name}, in a graph", bench.time(calls, True), target)

    add = functools.partial(peer.add, step)
    buffer = bench.filled(steps)
    yield from both("add, no episodes", lambda: buffer.add_batch(step), add, 2)
    for size in bench.batches:
        calls = functools.partial(buffer.get_batch, size), functools.partial(peer.sample, size)
        yield from both(f"sample {size:,}", *calls, 2)
    once = {name: leaf for name, leaf in step.items() if name != "next_observation"}
    quiet = {name: steps[name] for name in once} | dict.fromkeys(
        ["terminated", "truncated"], torch.zeros_like(steps["truncated"])
    )
    buffer, final = bench.filled(quiet, episodes="same_step"), step["next_observation"]
    yield from both(
        "add, same_step", lambda: buffer.add_batch(once, final_observation=final), add, 2
    )
    parts = {"episodes": "transitions", "transforms": [NStep(STEPS, GAMMA)]}
    buffer = bench.filled(steps, **parts)
    yield from both("add, with episodes", lambda: buffer.add_batch(step), add, 2)
    for size in bench.batches:
        ours = functools.partial(buffer.get_batch, size)
        theirs = functools.partial(peer.sample, size, STEPS)
        yield from both(f"3-step sample {size:,}", ours, theirs, 5)
        pairs = lambda f=ours: (buffer.add_batch(step), f()), lambda f=theirs: (add(), f())
        yield from both(f"add and 3-step sample {size:,}", *pairs, 5)
    buffer = bench.filled(steps, **parts, selector=Prioritized(ALPHA, BETA))
    for size in bench.batches:
        errors = torch.rand(size, device=bench.device)

        def our_round(errors: torch.Tensor = errors) -> None:
            buffer.add_batch(step)
            _, info = buffer.get_batch(len(errors))
            buffer.update_priority(info.env_ids, info.positions, errors)

        def their_round(errors: torch.Tensor = errors) -> None:
            peer.add(step, is_prioritized=True)
            peer.sample_and_update(errors, STEPS)

        yield from both(f"prioritized round, {size:,}", our_round, their_round, 3)
    buffer.check()


def frame_rows(bench: Bench) -> Iterator[Row]:
    def beside_limit(
        name: str, ours: Call, limit: Call, target: float, in_graph: bool = False
    ) -> Row:
        times = bench.time({OURS: ours, LIMIT: limit}, in_graph)
        return row("frames", name, MICROSECONDS, times, (OURS, LIMIT), at_most=target)

    steps, size, device = bench.steps(16, bench.frames), bench.frame_batch, bench.device
    frames = torch.randint(256, (16, bench.frames, *FRAME), dtype=torch.uint8, device=device)
    steps["observation"] = frames
    transforms = [FrameStack("observation", STACK), NStep(STEPS, GAMMA)]
    parts = {"episodes": "next_step", "transforms": transforms}
    rows = torch.randint(16 * bench.frames, (2 * STACK * size,), device=device)
    words = frames.view(16 * bench.frames, -1).view(torch.int64)
    sample = functools.partial(bench.filled(steps, **parts).get_batch, size)
    yield beside_limit("stored on the GPU", sample, lambda: words.index_select(0, rows), 3, True)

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
    if not torch.cuda.is_available():
        sys.exit("There is no GPU.")
    rows = []
    for each in measure(Bench()):
        show(each)
        rows.append(each)
    hardware = machine() | {"gpu": torch.cuda.get_device_name(), "threads": torch.get_num_threads()}
    result = {"machine": hardware, "versions": {"torch": torch.__version__}, "rows": rows}
    text = json.dumps(result, indent=1, ensure_ascii=False) + "\n"
    (RESULTS / "cuda.json").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
