"""Training sets: statistics, packing, the start of a large pass, and a reader's draws."""

import functools
import time
import tracemalloc
from collections.abc import Iterator

import numpy as np
import torch

from alfbuf import Ragged, ReplayBuffer, TensorSpec
from alfbuf.data import pack
from benchmarks.timing import MICROSECONDS, OURS, Call, Row, Run, Samples, row

ENVS = 16
STEPS = 10**7
QUICK_STEPS = 10**5
ANCHORS = 10**8
QUICK_ANCHORS = 10**6
EPISODE = 50
BATCH = 256
QUANTILES = (0.01, 0.99)
SEQUENCES = 4096
MAX_TOKENS = 2048

FLAG = TensorSpec((), "bool")
FLAGS = {"terminated": FLAG, "truncated": FLAG}
VECTORS = {"observation": TensorSpec((17,)), "action": TensorSpec((6,)), "reward": TensorSpec(())}

NUMPY = "NumPy"
PYTHON = "first-fit-decreasing in Python"


def in_milliseconds(samples: Samples) -> Samples:
    return {name: [each / 1e3 for each in times] for name, times in samples.items()}


def cpu_milliseconds_of(call: Call) -> float:
    began = time.process_time()
    call()
    return 1e3 * (time.process_time() - began)


def megabytes_of(call: Call) -> float:
    """The most that Python and NumPy hold at once during the call, beyond what they held before."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def flags(length: int) -> dict[str, np.ndarray]:
    ends = np.broadcast_to(np.arange(length) % EPISODE == EPISODE - 1, (ENVS, length))
    return {"terminated": np.zeros_like(ends), "truncated": ends}


def vectors(steps: int) -> tuple[ReplayBuffer, dict[str, np.ndarray]]:
    """A buffer, and the same steps as arrays ``[steps, ...]``."""
    rng = np.random.default_rng(0)
    length = steps // ENVS
    arrays = {
        name: rng.standard_normal((ENVS, length, *spec.shape), np.float32)
        for name, spec in VECTORS.items()
    }
    buffer = ReplayBuffer(VECTORS | FLAGS, ENVS, length, episodes="no_final", seed=0)
    buffer.extend(arrays | flags(length))
    return buffer, {name: array.reshape(steps, -1) for name, array in arrays.items()}


def numpy_statistics(arrays: dict[str, np.ndarray]) -> list[tuple[np.ndarray, ...]]:
    return [
        (x.mean(0), x.std(0), x.min(0), x.max(0), np.quantile(x, QUANTILES, axis=0))
        for x in arrays.values()
    ]


def statistics_rows(run: Run) -> Iterator[Row]:
    buffer, arrays = vectors(QUICK_STEPS if run.quick else STEPS)
    ours = functools.partial(buffer.statistics, [*VECTORS], QUANTILES)
    calls = {OURS: ours, NUMPY: functools.partial(numpy_statistics, arrays)}
    timers = {name: functools.partial(cpu_milliseconds_of, call) for name, call in calls.items()}
    samples = run.interleave(timers, rounds=3, warm_up=0)
    yield row("statistics", "statistics of the vectors", "ms", samples, (NUMPY, OURS), at_least=1)
    memory = {OURS: [megabytes_of(ours)]}
    yield row("statistics", "the memory that statistics takes", "MB", memory, at_most=200)


def pack_in_python(sequences: list[np.ndarray]) -> tuple[np.ndarray, ...]:
    """The tokens, positions, sequence ids and boundaries, as `pack` gives them."""
    rooms: list[int] = []
    members: list[list[int]] = []
    for index in sorted(range(len(sequences)), key=lambda index: -len(sequences[index])):
        size = len(sequences[index])
        for at, room in enumerate(rooms):
            if size <= room:
                rooms[at] -= size
                members[at].append(index)
                break
        else:
            rooms.append(MAX_TOKENS - size)
            members.append([index])

    tokens = np.zeros((len(rooms), MAX_TOKENS), np.int64)
    positions = np.zeros_like(tokens)
    sequence_ids = np.full(tokens.shape, -1, np.int32)
    counting = np.arange(MAX_TOKENS)
    boundaries = [0]
    for at, indices in enumerate(members):
        start = 0
        for index in indices:
            stop = start + len(sequences[index])
            tokens[at, start:stop] = sequences[index]
            positions[at, start:stop] = counting[: stop - start]
            sequence_ids[at, start:stop] = index
            boundaries.append(at * MAX_TOKENS + stop)
            start = stop
        if start < MAX_TOKENS:
            positions[at, start:] = counting[: MAX_TOKENS - start]
            boundaries.append((at + 1) * MAX_TOKENS)
    return tokens, positions, sequence_ids, np.array(boundaries, np.int32)


def pack_rows(run: Run) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    count = SEQUENCES // 16 if run.quick else SEQUENCES
    kinds = {
        "lengths uniform up to a row": rng.integers(1, MAX_TOKENS + 1, count),
        "lengths log-normal about 300": rng.lognormal(np.log(300), 0.8, count).clip(1, MAX_TOKENS),
    }
    for kind, drawn in kinds.items():
        lengths = drawn.astype(np.int64)
        values = rng.integers(50_000, size=lengths.sum())
        ragged = Ragged(torch.from_numpy(values), torch.from_numpy(lengths))
        calls = {
            OURS: functools.partial(pack, ragged, MAX_TOKENS),
            PYTHON: functools.partial(pack_in_python, np.split(values, lengths.cumsum()[:-1])),
        }
        samples = in_milliseconds(run.time(calls))
        yield row("pack", f"pack, {kind}", "ms", samples, (PYTHON, OURS), at_least=10)
        counts = {OURS: [len(calls[OURS]().batch)], PYTHON: [len(calls[PYTHON]()[0])]}
        yield row("pack", f"pack's rows, {kind}", "rows", counts, (OURS, PYTHON), at_most=1)


def pass_rows(run: Run) -> Iterator[Row]:
    length = (QUICK_ANCHORS if run.quick else ANCHORS) // ENVS
    for layout in ("no_final", "next_step"):
        spec = {"observation": TensorSpec((), "uint8"), **FLAGS}
        buffer = ReplayBuffer(spec, ENVS, length, episodes=layout, seed=0)
        buffer.extend({"observation": np.zeros((ENVS, length), np.uint8), **flags(length)})
        buffer.get_batch(BATCH)

        def start(buffer: ReplayBuffer = buffer) -> None:
            next(buffer.batches(BATCH, seed=0, rank=3, world_size=8))

        times = in_milliseconds(run.time({OURS: start}, rounds=5))
        yield row("passes", f'a pass and its first batch, "{layout}"', "ms", times)
        memory = {OURS: [megabytes_of(start)]}
        yield row("passes", f'the memory of a pass, "{layout}"', "MB", memory)


def reader_rows(run: Run) -> Iterator[Row]:
    buffer, _ = vectors(2**14 if run.quick else 2**18)
    readers = {
        "all episodes": buffer.reader(),
        "every other episode": buffer.reader(buffer.list_episodes().select(slice(None, None, 2))),
    }
    for name, reader in readers.items():
        sources = {"reader": reader, "buffer": buffer}
        samples = run.time({k: functools.partial(v.get_batch, BATCH) for k, v in sources.items()})
        yield row("readers", f"a reader's sample, {name}", MICROSECONDS, samples, (*sources,))


def rows(run: Run) -> Iterator[Row]:
    groups = {
        "statistics": statistics_rows,
        "pack": pack_rows,
        "pass": pass_rows,
        "reader": reader_rows,
    }
    for name, group in groups.items():
        if run.wants(name):
            yield from group(run)
