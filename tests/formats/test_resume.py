"""The three routes: a state_dict, a saved file, and a folder."""

import contextlib
import io
import itertools
import os

import numpy as np
import pytest
import torch

import alfbuf
from alfbuf import DataBuffer, ReplayBuffer, TensorSpec, nest
from alfbuf.replay import (
    FrameStack,
    Hindsight,
    NStep,
    Prioritized,
    Recent,
    SamplesPerInsert,
    Uniform,
)
from tests import crash
from tests.buffers.processes.children import Child, until
from tests.formats.samples import FLAG, contents, make, write

pytestmark = pytest.mark.usefixtures("engine_name")


@pytest.fixture(params=["state_dict", "file", "folder"])
def resume(request, tmp_path):
    """``resume(build, prepare)`` gives a fresh buffer with the state that `prepare` left."""

    def run(build, prepare, **code):
        route = request.param
        buffer = build(seed=1, path=tmp_path if route == "folder" else None)
        prepare(buffer)
        if route == "state_dict":
            file = io.BytesIO()
            fresh = build(seed=2)
            torch.save(buffer.state_dict(), file)
            fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
            return fresh
        if route == "file":
            buffer.save(tmp_path / "file")
            return alfbuf.load(tmp_path / "file", **code)
        del buffer
        return alfbuf.load(tmp_path, **code)

    return run


GOAL = TensorSpec((2,))
SPEC = {"observation": {"achieved_goal": GOAL, "desired_goal": GOAL}, "reward": TensorSpec(())}
SPEC |= {"terminated": FLAG, "truncated": FLAG}
GOALS = [
    Hindsight(lambda achieved, desired: -(achieved - desired).abs().sum(-1), terminated_fn="keep"),
    NStep(2, 0.9),
]
SETUPS = {
    "uniform windows": ({}, {"batch_length": 3, "boundary": "within"}),
    "prioritized": (
        {
            "selector": Prioritized(),
            "transforms": [FrameStack("observation", 2), NStep(3, 0.9)],
            "limiter": SamplesPerInsert(2, 10, 1000),
        },
        {},
    ),
    "hindsight": ({"selector": Recent(8, 0.3, Prioritized()), "transforms": GOALS}, {}),
}


def train(buffer, request, seed, rounds):
    """Writes, draws and updates. Returns the bytes of everything that it saw."""
    rng = np.random.default_rng(seed)
    seen = []
    for _ in range(rounds):
        step = nest.map_structure(lambda spec: rng.random((3, *spec.shape)), SPEC)
        buffer.add_batch(step | {flag: step[flag] < 0.1 for flag in ("terminated", "truncated")})
        if len(buffer) > 30:
            batch, info = buffer.get_batch(6, **request)
            if not isinstance(buffer.selector, Uniform):
                buffer.update_priority(info.env_ids, info.positions, rng.exponential(size=6))
            extras = [info.env_ids, info.positions, info.probabilities, info.importance_weights]
            seen += [leaf.numpy().tobytes() for leaf in nest.flatten([batch, extras, info.mask])]
    return seen


@pytest.fixture(scope="module")
def expected():
    return {}


@pytest.mark.parametrize("setup", SETUPS)
def test_the_next_100_batches_are_bit_identical(resume, setup, expected):
    parts, window = SETUPS[setup]

    def build(**options):
        return ReplayBuffer(SPEC, 3, 23, episodes="next_step", **parts, **options)

    code = {"transforms": GOALS} if parts.get("transforms") is GOALS else {}
    resumed = resume(build, lambda buffer: train(buffer, window, 0, 30), **code)
    resumed.continue_episodes()
    key = setup, resumed.internals.store.on_host  # The device engine has a generator of its own.
    if key not in expected:  # It is the same for every route.
        never_saved = build(seed=1, allow_multiprocess=resumed.is_shared)
        train(never_saved, window, 0, 30)
        expected[key] = train(never_saved, window, 1, 100)
    assert train(resumed, window, 1, 100) == expected[key]


def test_a_data_buffer_goes_on_with_the_same_draws(resume):
    def prepare(buffer):
        write(buffer, *range(6))
        buffer.get_batch(3)

    resumed = resume(lambda **options: make(DataBuffer, **options), prepare)
    never_saved = make(DataBuffer, seed=1, allow_multiprocess=resumed.is_shared)
    prepare(never_saved)
    assert torch.equal(resumed.get_batch(50)["type"], never_saved.get_batch(50)["type"])


def test_priorities_and_the_write_cursor_come_back(resume):
    def prepare(buffer):
        write(buffer, *range(6))
        buffer.update_priority(0, [2, 3, 4, 5], [1, 2, 3, 4])

    buffer = resume(lambda **options: make(ReplayBuffer, **options), prepare)
    batch, info = buffer.get_batch(200)
    chances = dict(zip(batch["type"].tolist(), info.probabilities.tolist(), strict=True))
    assert chances == pytest.approx({2: 0.1, 3: 0.2, 4: 0.3, 5: 0.4})
    write(buffer, 6)
    assert contents(buffer) == [3, 4, 5, 6]
    assert buffer.state_dict()["state|priorities"].tolist() == [[3, 4, 4, 2]]


@pytest.mark.parametrize(("continues", "begin"), [(False, 2), (True, 0)])
def test_an_open_episode_goes_on_only_if_asked(resume, continues, begin):
    buffer = resume(lambda **options: make(ReplayBuffer, **options), lambda new: write(new, 0, 1))
    if continues:
        buffer.continue_episodes()
    write(buffer, 3)
    assert buffer.get_episode_begin_position(2, 0) == begin


@pytest.mark.parametrize(("route", "count"), [("state_dict", 200), ("file", 20)])
def test_a_checkpoint_under_two_writers_is_one_moment(route, count, tmp_path):
    """Each write fills two envs with rows that say where they belong, and sets their priority."""

    def build(**options):
        spec = alfbuf.spec_like(crash.steps_at(np.array(0), np.array([0])))
        spec = nest.map_structure(lambda leaf: leaf.replace(shape=leaf.shape[1:]), spec)
        return ReplayBuffer(spec, 4, 8, episodes="next_step", selector=Prioritized(), **options)

    def keep_writing(env_ids):
        for position in itertools.count():
            runtime.add_batch(crash.steps_at(env_ids, position), env_ids, priorities=[position] * 2)
            os.sched_yield()

    runtime = build(allow_multiprocess=True)
    loaded = build()
    env_ids = np.arange(4)[:, None]
    ends = np.full(4, 8)
    with contextlib.ExitStack() as stack:
        for pair in ([0, 2], [1, 3]):
            stack.enter_context(Child(keep_writing, np.array(pair)))
        for _ in range(count):
            until(lambda ends=ends: (runtime.get_current_position().numpy() > ends).all())
            if route == "file":
                runtime.save(tmp_path / "file")
                loaded = alfbuf.load(tmp_path / "file")
            else:
                loaded.load_state_dict(runtime.state_dict())
            ends = loaded.get_current_position().numpy()
            positions = ends[:, None] - 8 + np.arange(8)
            assert (ends[:2] == ends[2:]).all()
            crash.check_steps(loaded.get_field(None, env_ids, positions), env_ids, positions)
            begins = loaded.get_episode_begin_position(positions, env_ids).numpy()
            assert (begins == positions - positions % crash.PERIOD).all()
            priorities = loaded.state_dict()["state|priorities"].numpy()
            assert (priorities[env_ids, positions % 8] == positions).all()
