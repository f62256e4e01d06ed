"""What a feature costs: each call beside the same call without it, or beside the bare library."""

import functools
import io
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from alfbuf import CompressedSpec, Queue, RaggedSpec, ReplayBuffer, TensorSpec, nest
from alfbuf.replay import Hindsight, Normalize, NStep, Online, Prioritized, Uniform
from benchmarks import queues, system
from benchmarks.contenders import full_buffer
from benchmarks.engines import kernels
from benchmarks.records import ACTION, ALPHA, BATCH, BETA, GAMMA, OBSERVATION
from benchmarks.timing import MICROSECONDS, Call, Measure, Row, Run, Samples, row, timer

ENVS = 16
LENGTH = 16_384
QUICK_LENGTH = 2048
EPISODE = 50
GOAL = 3
ROWS_AN_EPISODE = EPISODE + 1  # The last is its final row.
LATENT = 2048
LATENT_WINDOW = 65
LATENT_LENGTH = 1024
IMAGE = (96, 96, 3)
SCENES = 256
ADDED_IMAGES = 4
READ_IMAGES = 32
QUALITY = 90
TOKENS = 2048
LONG_WINDOW = 64
EPISODES_A_BATCH = 16
BACKLOG_ENVS = 4000
BACKLOG_LENGTH = 256
WITH = "this call"
BESIDE = "beside"
SMALL = "at one size"
LARGE = "at ten times the size"
MOST_GROWTH = 1.5


def random_steps(length: int, envs: int = ENVS) -> dict[str, Any]:
    """Leaves ``[envs, length, ...]``, in the layout "next_step"."""
    rng = np.random.default_rng(0)

    def uniform(*shape: int) -> Any:
        return rng.random((envs, length, *shape), np.float32)

    goals = {"achieved_goal": uniform(GOAL), "desired_goal": uniform(GOAL)}
    is_last_step = np.arange(length) % ROWS_AN_EPISODE == EPISODE - 1
    return {
        "observation": {"state": uniform(OBSERVATION), **goals},
        "action": uniform(ACTION),
        "reward": uniform(),
        "terminated": np.zeros((envs, length), bool),
        "truncated": np.tile(is_last_step, (envs, 1)),
    }


def filled(steps: dict[str, Any], *transforms: Any, selector: Any = None) -> ReplayBuffer:
    parts = {"transforms": [*transforms, NStep(1, GAMMA)], "selector": selector}
    return full_buffer(steps, episodes="next_step", **parts)


def following_steps(length: int) -> list[dict[str, Any]]:
    """One episode's worth of steps, which go on from ``random_steps(length)`` and can repeat."""
    steps = random_steps(ROWS_AN_EPISODE)
    indices = (length + np.arange(ROWS_AN_EPISODE)) % ROWS_AN_EPISODE
    return [
        nest.map_structure(lambda leaf, index=index: leaf[:, index].copy(), steps)
        for index in indices
    ]


def length_of(run: Run) -> int:
    return QUICK_LENGTH if run.quick else LENGTH


def sampling_with(run: Run, transform: Any) -> Samples:
    steps = random_steps(length_of(run))
    buffers = {WITH: filled(steps, transform), BESIDE: filled(steps)}
    return run.time({k: functools.partial(v.get_batch, BATCH) for k, v in buffers.items()})


def normalize(run: Run) -> Samples:
    return sampling_with(run, Normalize())


def hindsight(run: Run) -> Samples:
    return sampling_with(run, Hindsight(lambda achieved, _: achieved[:, 0]))


def adding_and_sampling(length: int, selector: Any) -> Call:
    buffer = filled(random_steps(length), selector=selector)
    steps = itertools.cycle(following_steps(length))
    buffer.get_batch(ENVS * length)  # which leaves Online no backlog

    def call() -> Any:
        buffer.add_batch(next(steps))
        return buffer.get_batch(BATCH)

    return call


def online(run: Run) -> Samples:
    selectors = {WITH: Online(), BESIDE: Uniform()}
    return run.time({k: adding_and_sampling(length_of(run), v) for k, v in selectors.items()})


def passes(run: Run) -> Samples:
    """Whole passes are timed, so that the work at the start of one counts."""
    buffer = filled(random_steps(length_of(run)))
    count = sum(1 for _ in buffer.batches(BATCH))
    calls = {
        WITH: lambda: sum(1 for _ in buffer.batches(BATCH)),
        BESIDE: lambda: sum(1 for _ in range(count) if buffer.get_batch(BATCH)),
    }
    return {name: [each / count for each in times] for name, times in run.time(calls).items()}


def adding(length: int, is_sliced: bool) -> Call:
    buffer = filled(random_steps(length))
    steps = following_steps(length)
    if is_sliced:
        for step in steps:
            wide = np.tile(step["action"], 2)
            step["action"] = wide[:, :ACTION]
    in_turn = itertools.cycle(steps)
    return lambda: buffer.add_batch(next(in_turn))


def sliced_action(run: Run) -> Samples:
    length = length_of(run)
    return run.time({WITH: adding(length, is_sliced=True), BESIDE: adding(length, is_sliced=False)})


def setting_latents(path: Path | None) -> Call:
    rng = np.random.default_rng(0)
    buffer = full_buffer({"latent": np.ones((ENVS, LATENT_LENGTH, LATENT), np.float32)}, path=path)
    latents = rng.random((ENVS, LATENT_WINDOW, LATENT), np.float32)
    starts = rng.integers(LATENT_LENGTH - LATENT_WINDOW, size=(256, ENVS, 1))
    windows = itertools.cycle(starts + np.arange(LATENT_WINDOW))
    env_ids = np.arange(ENVS)[:, None]
    return lambda: buffer.set_field("latent", env_ids, next(windows), latents)


def latents_on_disk(run: Run) -> Samples:
    with tempfile.TemporaryDirectory() as home:
        calls = {WITH: setting_latents(Path(home, "buffer")), BESIDE: setting_latents(None)}
        timers = {name: timer(call, run.seconds, time.perf_counter) for name, call in calls.items()}
        return run.interleave(timers)


@functools.cache
def scenes() -> Any:
    """Images like those of the task PushT: a disc, and two T shapes, on a plain background."""
    rng = np.random.default_rng(0)
    images = []
    corners = np.array([-60, 60, 60 + 30j, 15 + 30j, 15 + 120j, -15 + 120j, -15 + 30j, -60 + 30j])
    for _ in range(SCENES):
        image = Image.new("RGB", (512, 512), "white")
        pen = ImageDraw.Draw(image)
        pen.rectangle((3, 3, 508, 508), outline="lightgray", width=5)
        goal = corners * np.exp(0.25j * np.pi) + (256 + 256j)
        block = corners * np.exp(2j * np.pi * rng.random()) + complex(*rng.uniform(130, 380, 2))
        for shape, color in [(goal, "lightgreen"), (block, "lightslategray")]:
            pen.polygon([(corner.real, corner.imag) for corner in shape], color)
        left, top = rng.uniform(20, 460, 2)
        pen.ellipse((left, top, left + 30, top + 30), "royalblue")
        images.append(np.asarray(image.resize(IMAGE[:2], Image.Resampling.BILINEAR)))
    return np.stack(images)


def holding_scenes(codec: str, **settings: int) -> ReplayBuffer:
    spec = {"image": CompressedSpec(TensorSpec(IMAGE, np.uint8), codec, **settings)}
    buffer = ReplayBuffer(spec, ADDED_IMAGES, SCENES // ADDED_IMAGES, seed=0)
    buffer.extend({"image": scenes().reshape(ADDED_IMAGES, -1, *IMAGE)})
    return buffer


def lz4_add(run: Run) -> Samples:
    from lz4.block import compress

    buffer = holding_scenes("lz4", level=0)
    steps = itertools.cycle(scenes().reshape(-1, ADDED_IMAGES, *IMAGE))
    calls = {
        WITH: lambda: buffer.add_batch({"image": next(steps)}),
        BESIDE: lambda: [compress(image) for image in next(steps)],
    }
    return run.time(calls)


def as_jpeg(image: Any) -> bytes:
    stream = io.BytesIO()
    Image.fromarray(image).save(stream, "JPEG", quality=QUALITY)
    return stream.getvalue()


def jpeg_read(run: Run) -> Samples:
    from simplejpeg import decode_jpeg

    buffer = holding_scenes("jpeg", quality=QUALITY)
    files = [*map(as_jpeg, scenes())]
    draws = np.random.default_rng(0).integers(SCENES, size=(256, READ_IMAGES))
    batches = itertools.cycle(draws.tolist())
    calls = {
        WITH: lambda: buffer.get_batch(READ_IMAGES),
        BESIDE: lambda: [decode_jpeg(files[index]) for index in next(batches)],
    }
    return run.time(calls)


def ragged_queue(run: Run) -> Samples:
    dtypes = {"tokens": np.int64, "log_probabilities": np.float32, "mask": np.bool_}
    record = {name: np.ones(TOKENS, dtype) for name, dtype in dtypes.items()}
    spec = {name: RaggedSpec((), dtype) for name, dtype in dtypes.items()}
    room = queues.CAPACITY * sum(leaf.nbytes for leaf in record.values())
    both = {
        WITH: Queue(spec, queues.CAPACITY, max_bytes=room),
        BESIDE: system.FORK.Queue(queues.CAPACITY),
    }
    rates = queues.compare(run, both, record, 1000, queues.produce, queues.consume)
    return {name: [1e6 / rate for rate in each] for name, each in rates.items()}


# Each row's name, what measures it, and the most times as long that it may take.
FEATURES: list[tuple[str, Callable[[Run], Samples], float]] = [
    ("a sample with Normalize, beside one without", normalize, 1.5),
    ("a sample with Hindsight, beside one without", hindsight, 3),
    ("an add and a sample with Online, beside Uniform", online, 1.5),
    ("a batch of a pass, beside get_batch", passes, 1.25),
    ("an add whose action is a slice, beside a contiguous one", sliced_action, 1.5),
    ("set_field of 16 x 65 latents on disk, beside in memory", latents_on_disk, 3),
    ("an add of 4 images with lz4, beside lz4.block.compress", lz4_add, 2),
    ("a read of 32 JPEG images, beside simplejpeg", jpeg_read, 1.25),
    ("a Queue of ragged fields, beside multiprocessing.Queue", ragged_queue, 0.4),
]


def rationed(run: Run, call: Call, most_calls: int) -> Measure:
    """As `timer`, for a call that uses something up: all its turns make at most so many calls."""
    calls_a_turn = max(most_calls // (run.rounds + 1), 1)

    def measure() -> float:
        began = time.perf_counter()
        calls = 0
        while calls < calls_a_turn and time.perf_counter() - began < run.seconds:
            call()
            calls += 1
        return (time.perf_counter() - began) / calls * 1e6

    return measure


def online_within(run: Run, length: int) -> Measure:
    """Only the oldest episode is long enough for a window, and its windows have been given."""
    steps = random_steps(length)
    steps["truncated"][0, : 2 * LONG_WINDOW] = False
    buffer = filled(steps, selector=Online())
    call = functools.partial(buffer.get_batch, BATCH, LONG_WINDOW, boundary="within")
    return timer(call, run.seconds)


def dropping(run: Run, length: int) -> Measure:
    """Each call drops one more episode, up to a quarter of those of the smaller buffer."""
    buffer = filled(random_steps(length), selector=Prioritized(ALPHA, BETA))
    order = np.random.default_rng(0).permutation(ENVS * (length // ROWS_AN_EPISODE))
    episodes = iter(order.tolist())

    def call() -> Any:
        number, env = divmod(next(episodes), ENVS)
        buffer.drop_episodes(env, number * ROWS_AN_EPISODE)
        return buffer.get_batch(BATCH)

    return rationed(run, call, ENVS * (length_of(run) // ROWS_AN_EPISODE) // 4)


def whole_episodes(run: Run, length: int) -> Measure:
    buffer = filled(random_steps(length))
    return timer(functools.partial(buffer.get_episodes, EPISODES_A_BATCH), run.seconds)


GROWTH: dict[str, Callable[[Run, int], Measure]] = {
    "Online, with windows within episodes": online_within,
    "drop_episodes, then a prioritized sample": dropping,
    "get_episodes": whole_episodes,
}


def backlog_row(run: Run, name: str) -> Row:
    """The turns use up at most half of the backlog."""
    steps = random_steps(BACKLOG_LENGTH, BACKLOG_ENVS)
    most_calls = BACKLOG_ENVS * BACKLOG_LENGTH // BATCH // 2
    measures = {}
    for column, selector in {WITH: Online(), BESIDE: Uniform()}.items():
        call = functools.partial(filled(steps, selector=selector).get_batch, BATCH)
        measures[column] = rationed(run, call, most_calls)
    times = run.interleave(measures, rounds=3)
    return row("features", name, MICROSECONDS, times, (WITH, BESIDE))


def megabytes_beyond_the_rows(steps: dict[str, Any], *transforms: Any) -> float:
    """At the peak of one write that fills a buffer, and of the first sample after it."""
    filled(random_steps(2 * EPISODE), *transforms).get_batch(BATCH)  # which loads the code
    before = system.resident()
    buffer = filled(steps, *transforms)
    buffer.get_batch(BATCH)
    return (system.peak() - before - buffer.nbytes) / 1e6


def long_write(run: Run) -> dict[str, Any]:
    return random_steps(10 * length_of(run))


def wide_write(run: Run) -> dict[str, Any]:
    envs = 4096
    length = 2 if run.quick else 8
    steps = random_steps(length, envs)
    steps["observation"]["state"] = np.ones((envs, length, LATENT), np.float32)
    return steps


# What is written, and the value of ALFBUF_KERNELS.
LARGE_WRITES: dict[str, tuple[Callable[[Run], dict[str, Any]], str | None]] = {
    "memory of one long write": (long_write, None),
    "memory of one write of f32[2048] to 4,096 envs": (wide_write, None),
    "memory of one long write, on the device engine": (long_write, "plain"),
}


def memory_row(name: str, steps: dict[str, Any]) -> Row:
    sizes = {
        "with Normalize": [megabytes_beyond_the_rows(steps, Normalize())],
        "without": [megabytes_beyond_the_rows(steps)],
        "the rows themselves": [sum(leaf.nbytes for leaf in nest.flatten(steps)) / 1e6],
    }
    return row("memory", name, "MB", sizes)


def rows(run: Run) -> Iterator[Row]:
    for name, measure, target in FEATURES:
        if run.wants(name):
            yield row("features", name, MICROSECONDS, measure(run), (WITH, BESIDE), at_most=target)
    if run.wants(
        name := f"a sample with a backlog in {BACKLOG_ENVS:,} envs: Online, beside Uniform"
    ):
        yield backlog_row(run, name)
    for name, build in GROWTH.items():
        if run.wants(name):
            measures = {SMALL: build(run, length_of(run)), LARGE: build(run, 10 * length_of(run))}
            times = run.interleave(measures)
            yield row("growth", name, MICROSECONDS, times, (LARGE, SMALL), at_most=MOST_GROWTH)
    for name, (write, engine) in LARGE_WRITES.items():
        if run.wants(name):
            with kernels(engine):
                measured = memory_row(name, write(run))
            yield measured
