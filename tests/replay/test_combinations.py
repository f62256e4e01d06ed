"""Layout x selector x transforms x window x boundary, against the model.

``--hypothesis-profile=long --timeout=0`` runs thirty times as many examples, new ones each time.
"""

import contextlib
import multiprocessing
import pickle
import tempfile
from pathlib import Path
from random import Random

import pytest
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st

from alfbuf.store.writers import ANYONE
from tests.replay.checks import Pair
from tests.replay.model import Window
from tests.replay.model_parts import (
    Chunk,
    EpisodeReturn,
    FrameStack,
    Hindsight,
    Map,
    Neighbours,
    NStep,
    Online,
    Prioritized,
    Recent,
    Uniform,
)

LAYOUTS = ("next_step", "same_step", "transitions", "no_final")
OPERATIONS = {
    "add_batch": 10,
    "add": 3,
    "extend": 3,
    "add_episode": 3,
    "end_episodes": 2,
    "remove": 2,
    "update_priority": 2,
    "set_field": 1,
    "drop_episodes": 0.5,
    "drop_selected": 0.5,
    "check_episodes": 1,
}
CHECKPOINTS = {"take_checkpoint": 2, "roll_back": 2}


def some_selector(random):
    prioritized = Prioritized(*map(random.choice, ([0, 0.5, 1], [0, 0.4, 1], [0, 0.25])))
    selector = random.choice([Uniform(), prioritized])
    if random.random() < 0.3:
        selector = Recent(random.randint(1, 4), random.choice([0, 0.3, 0.5, 1]), selector)
    return Online(selector) if random.random() < 0.15 else selector


def some_transforms(random, layout):
    def gamma():
        return random.choice([0, 0.5, 0.9, 0.9, 1])

    strategies = random.sample(["future", "final", "episode", "sampler"], random.choice([1, 1, 2]))
    hindsight = Hindsight(tuple(strategies), random.choice([0.5, 1]), random.random() < 0.5)
    fields = ["observation", "observation.frame", "observation.desired_goal", "reward"]
    candidates = [
        (0.1, FrameStack("observation.frame", 2)),
        (0.1, Neighbours(random.randint(1, 2))),
        (0.4, hindsight),
        (0.2, EpisodeReturn(gamma())),
        (0.4, FrameStack(random.choice(fields), random.randint(1, 4))),
        (0.5, NStep(random.randint(1, 4), gamma())),
    ]
    if random.random() < 0.15:
        return []
    chosen = [transform for chance, transform in candidates if random.random() < chance]
    if layout == "no_final" and hindsight in chosen:
        chosen = [each for each in chosen if not isinstance(each, EpisodeReturn)]
    if chosen and isinstance(chosen[-1], EpisodeReturn) and random.random() < 0.5:
        chosen.append(FrameStack("discounted_return", 2))
    has_steps = bool(chosen) and isinstance(chosen[-1], NStep)
    for field in random.sample(["action"] + fields * (not has_steps), 1 + (not has_steps)):
        is_free = not any(isinstance(each, Chunk) and each.field[0] == field[0] for each in chosen)
        if is_free and random.random() < 0.25:
            offsets = random.choice([range(-1, 3), (0,), (2, 4), (-3, -1, 0, 0, 1), (1, -1)])
            chosen.insert(len(chosen) - has_steps, Chunk(field, offsets))
    return chosen + [Map()] * (random.random() < 0.15)


def some_window(random, envs, layout):
    groups = random.choice([None, None, *(n for n in range(1, envs + 1) if envs % n == 0)])
    if random.random() < 0.25:
        return Window(groups=groups)
    boundary = random.choice(["cross", "within", "pad"]) if layout else "cross"
    return Window(random.choice([1, 2, 2, 3, 5]), boundary, random.choice([0, 0, 1, 2]), groups)


def some_pair(random, layout, **options):
    envs = random.choice([1, 2, 3, 4])
    max_length = random.choice([1, 2, 4, 5, 7, 8, 9, 12, 18])
    parts = some_selector(random), some_transforms(random, layout) if layout else []
    end_rate = random.choice([0.05, 0.2, 0.3, 0.7])
    note(f"{envs} x {max_length}, {layout}, {parts}, {end_rate=}")
    return Pair(envs, max_length, layout, *parts, end_rate, **options)


def play(random, pair, operations, folder=None):
    """One window is sampled often, so that its caches catch up, and another now and then."""
    usual, other = (some_window(random, pair.envs, pair.layout) for _ in range(2))
    sample_rate = random.choice([0.15, 0.5, 0.9])
    for name in random.choices([*operations], [*operations.values()], k=30):
        note(name)
        getattr(pair, name)(random, *[folder] * (name == "resume"))
        if random.random() < sample_rate:
            window = usual if random.random() < 0.85 else other
            note(window)
            pair.check_samples(window, random.randint(1, 3))
        if random.random() < 0.08:
            pair.check_pass(random, other._replace(groups=None))
    pair.check_contents()
    pair.check_samples(usual, 1)


def stories(share):
    """A seed gives a whole story, so that examples are long and evenly spread. Notes tell it."""

    def decorate(test):
        examples = max(int(settings.default.max_examples * share), 1)
        return settings(max_examples=examples, phases=[Phase.generate])(
            given(seed=st.integers())(test)
        )

    return decorate


@pytest.mark.parametrize("layout", LAYOUTS)
@stories(0.5)
def test_every_sample_is_right_and_every_valid_anchor_is_drawn(engine_name, layout, seed):
    random = Random(f"{engine_name} {layout} {seed}")
    play(random, some_pair(random, layout), OPERATIONS)


@stories(0.2)
def test_without_episodes(engine_name, seed):
    random = Random(f"{engine_name} {seed}")
    play(random, some_pair(random, None), OPERATIONS)


@stories(0.2)
def test_with_rows_laid_out_as_for_many_envs(engine_name, seed):
    random = Random(f"many {engine_name} {seed}")
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setattr("alfbuf.store.layout._MANY_ENVS", 1)
        layout = random.choice([*LAYOUTS, "same_step"])
        shared = random.random() < 0.5
        pair = some_pair(random, layout, allow_multiprocess=shared)
        play(random, pair, OPERATIONS | CHECKPOINTS | {"resume": 1}, Path(folder))


@pytest.mark.parametrize("home", ["memory", "disk"])
@stories(0.2)
def test_across_checkpoints(engine_name, home, seed):
    random = Random(f"{engine_name} {home} {seed}")
    with tempfile.TemporaryDirectory() as folder:
        options = {"path": Path(folder, "buffer")} if home == "disk" else {}
        pair = some_pair(random, random.choice(LAYOUTS), **options)
        play(random, pair, OPERATIONS | CHECKPOINTS | {"resume": 3}, Path(folder))


@stories(0.2)
def test_with_compressed_observations(engine_name, seed):
    random = Random(f"compressed {engine_name} {seed}")
    with tempfile.TemporaryDirectory() as folder:
        options = random.choice([{}, {}, {"path": Path(folder, "buffer")}])
        options |= {"codec": random.choice(["lz4", "zstd"]), "max_bytes": 20_000}
        pair = some_pair(random, random.choice(LAYOUTS), **options)
        play(random, pair, OPERATIONS | CHECKPOINTS | {"resume": 1}, Path(folder))


def serve(buffer, connection):
    while True:
        method, args, kwargs = pickle.loads(connection.recv_bytes())
        try:
            result = getattr(buffer, method)(*args, **kwargs)
            result = [*result] if method == "batches" else result
        except Exception as error:
            result = error
        connection.send_bytes(pickle.dumps(result))


@contextlib.contextmanager
def calls_from_two_processes(pair, random):
    """Each call is made here or in a child, by chance."""
    context = multiprocessing.get_context("fork")
    call_here = pair.call
    near, far = context.Pipe()
    child = context.Process(target=serve, args=(pair.buffer, far), daemon=True)
    child.start()
    far.close()

    def call(method, *args, **kwargs):
        pair.buffer.internals.store.runtime.writers.last[:] = (
            ANYONE  # the two act for the same envs
        )
        if random.random() < 0.5:
            return call_here(method, *args, **kwargs)
        near.send_bytes(pickle.dumps((method, args, kwargs)))
        if isinstance(result := pickle.loads(near.recv_bytes()), Exception):
            raise result
        return result

    pair.call = call
    try:
        yield
    finally:
        child.kill()
        child.join()
        near.close()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@stories(0.1)
def test_shared_between_processes(engine_name, seed):
    random = Random(f"shared {engine_name} {seed}")
    pair = some_pair(random, random.choice(LAYOUTS), allow_multiprocess=True)
    with calls_from_two_processes(pair, random):
        play(random, pair, OPERATIONS | CHECKPOINTS)
