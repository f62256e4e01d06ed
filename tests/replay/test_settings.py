"""Assigning to a part either takes effect or raises."""

import copy
import math
import shutil
import threading

import pytest
import torch

import alfbuf
from alfbuf import ReplayBuffer, TensorSpec
from alfbuf.errors import FormatError, InvalidValueError, StateError, UnsupportedError
from alfbuf.ipc import Event
from alfbuf.replay import (
    Episodes,
    FrameStack,
    Hindsight,
    NStep,
    Prioritized,
    Recent,
    SamplesPerInsert,
)
from tests.buffers.processes.children import Child, in_child

NUMBER = TensorSpec(())
FLAG = TensorSpec((), torch.bool)
SPEC = {"observation": NUMBER, "reward": NUMBER, "terminated": FLAG, "truncated": FLAG}


@pytest.mark.parametrize(
    ("part", "name", "value", "error"),
    [
        (NStep(1, 0.5), "n", 3, UnsupportedError),
        (NStep(1, 0.5), "gamma", 5, InvalidValueError),
        (FrameStack("observation", 2), "size", 3, UnsupportedError),
        (Hindsight(torch.eq), "strategy", "episode", UnsupportedError),
        (Hindsight(torch.eq), "fraction", 2, InvalidValueError),
        (Prioritized(), "bta", 1, UnsupportedError),
        (Recent(5, 0.5), "ratio", -0.5, InvalidValueError),
        (Recent(5, 0.5), "steps", 0, InvalidValueError),
        (Recent(5, 0.5), "base", Prioritized(), UnsupportedError),
        (Recent(5, 0.5), "beta", 1, UnsupportedError),
        (SamplesPerInsert(1, 1, 10), "ratio", 100, UnsupportedError),
    ],
)
def test_what_cannot_take_effect_is_refused(part, name, value, error):
    before = repr(part)
    with pytest.raises(error, match=name):
        setattr(part, name, value)
    assert repr(part) == before


def test_numbers_can_be_annealed():
    n_step = NStep(1, 0.5)
    selector = Recent(1, 0, Prioritized(alpha=1, beta=0, eps=0))
    buffer = ReplayBuffer(
        SPEC, 1, episodes="next_step", selector=selector, transforms=[n_step], seed=0
    )
    for priority in (1, 4, 1):
        buffer.add(dict.fromkeys(SPEC, False), priorities=priority)
    n_step.gamma = 0.25
    buffer.selector.beta = 1
    batch, info = buffer.get_batch(100)
    assert set(batch["discount"].tolist()) == {0.25}
    assert set(info.importance_weights.tolist()) == {1, 0.25}


@pytest.mark.parametrize(
    "paths",
    [
        {"next_observation": "discount"},
        {"next_observation": "observation.next"},
        {"reward": "truncated"},
    ],
)
def test_field_names_that_would_collide_are_refused(paths):
    with pytest.raises(InvalidValueError, match=next(iter(paths.values()))):
        ReplayBuffer(SPEC, 1, episodes=Episodes("same_step", **paths), transforms=[NStep(1, 1)])


def test_a_list_of_tensors_is_detached():
    buffer = ReplayBuffer(NUMBER, 2)
    buffer.add_batch([torch.tensor(1.5, requires_grad=True), torch.tensor(2).bfloat16()])
    assert buffer.gather_all()[0].tolist() == [[1.5], [2]]


def test_raising_alpha_past_what_the_priorities_allow_is_an_error():
    buffer = ReplayBuffer(NUMBER, 1, selector=Prioritized(alpha=1))
    buffer.add(0, priorities=1e200)
    buffer.selector.alpha = 2
    with pytest.raises(InvalidValueError, match="1e280"):
        buffer.get_batch(1)
    buffer.selector.alpha = 1
    assert buffer.get_batch(1)[1].importance_weights.tolist() == [1]


@pytest.mark.parametrize("selector", [Prioritized(eps=0), Recent(1, 0.5, Prioritized(eps=0))])
def test_a_priority_above_zero_ends_a_wait(selector):
    buffer = ReplayBuffer(NUMBER, 1, selector=selector, allow_multiprocess=True)
    buffer.add(7, priorities=0)
    update = threading.Timer(0.2, buffer.update_priority, (0, 0, 1))
    update.start()
    assert buffer.get_batch(1, timeout=20)[0].tolist() == [7]
    update.join()


def assignable(**options):
    parts = {
        "selector": Recent(9, 0, Recent(9, 0, Prioritized(alpha=1, beta=0.4, eps=0))),
        "transforms": [NStep(1, 0.5)],
    }
    buffer = ReplayBuffer(SPEC, 1, episodes="next_step", **parts | options)
    for priority in (1, 16, 1) if not len(buffer) else ():
        buffer.add(dict.fromkeys(SPEC, False), priorities=priority)
    return buffer


def assign(buffer):
    buffer.selector.beta = 0.75
    buffer.selector.base.steps = 3
    buffer.transforms[0].gamma = 0.25


def assert_assigned(buffer):
    batch, info = buffer.get_batch(200)
    assert set(batch["discount"].tolist()) == {0.25}
    assert set(info.importance_weights.tolist()) == {1, 16**-0.75}
    selector = buffer.selector
    assert (selector.beta, selector.steps, selector.base.steps) == (0.75, 9, 3)


@pytest.mark.parametrize("route", ["state_dict", "file", "reshaped", "folder", "loaded folder"])
def test_an_assigned_setting_is_saved(route, tmp_path):
    def run():
        buffer = assignable(path=tmp_path / "folder")
        assign(buffer)
        buffer.save(tmp_path / "file")
        torch.save(buffer.state_dict(), tmp_path / "state")

    in_child(run)
    if route == "state_dict":
        buffer = assignable()
        buffer.load_state_dict(torch.load(tmp_path / "state"))
    elif route == "folder":
        buffer = assignable(path=tmp_path / "folder")
    elif route == "reshaped":
        buffer = alfbuf.load(tmp_path / "folder", num_environments=2)
    else:
        buffer = alfbuf.load(tmp_path / route.split()[-1])
    assert_assigned(buffer)


def test_an_assigned_setting_holds_in_every_process():
    buffer = assignable(allow_multiprocess=True)
    go = Event()
    with Child(lambda: (go.wait(), assert_assigned(buffer))) as worker:
        in_child(assign, buffer)
        go.set()
        worker.result()
    assert buffer.transforms[0].gamma == 0.25
    assert_assigned(buffer)


def test_a_setting_that_nobody_assigned_is_the_constructors():
    buffer = assignable(transforms=[NStep(1, 0.125)])
    buffer.selector.beta = 1
    buffer.load_state_dict(assignable().state_dict())
    assert (buffer.transforms[0].gamma, buffer.selector.beta) == (0.125, 1)
    resumed = assignable()
    resumed.load_state_dict(buffer.state_dict())
    assert (resumed.transforms[0].gamma, resumed.selector.beta) == (0.5, 1)


@pytest.mark.parametrize("name", ["file", "folder"])
def test_a_part_that_is_passed_to_load_keeps_its_values(name, tmp_path):
    buffer = assignable(path=tmp_path / "folder")
    assign(buffer)
    buffer.save(tmp_path / "file")
    loaded = alfbuf.load(tmp_path / name, transforms=[NStep(1, 0.125)])
    assert set(loaded.get_batch(8)[0]["discount"].tolist()) == {0.125}
    assert loaded.selector.beta == 0.75


@pytest.mark.parametrize("value", [-2, 7, math.nan])
def test_a_stored_setting_that_makes_no_sense_is_refused(value):
    buffer = assignable()
    state = copy.deepcopy(buffer.state_dict())
    state["state|settings"][3] = value
    with pytest.raises(FormatError, match="gamma"):
        buffer.load_state_dict(state)
    assert buffer.transforms[0].gamma == 0.5


@pytest.mark.parametrize(
    ("other", "name"),
    [
        ({"selector": Prioritized(alpha=0.5)}, "alpha"),
        ({"selector": Prioritized(eps=0.1)}, "eps"),
        ({"limiter": SamplesPerInsert(2, 0, 100)}, "ratio"),
    ],
)
def test_users_of_one_folder_must_weigh_and_limit_alike(other, name, tmp_path):
    def opened(**changes):
        parts = {"selector": Prioritized(), "limiter": SamplesPerInsert(1, 0, 100)}
        return ReplayBuffer(NUMBER, 1, path=tmp_path, **parts | changes)

    def join_and_fail():
        with pytest.raises(StateError, match=f"in use with {name}="):
            opened()

    in_child(lambda: len(opened()))
    running = opened(**other)  # alone, it may have other values than the folder's maker
    in_child(join_and_fail)
    joined = alfbuf.load(tmp_path)
    assert (joined.selector, joined.limiter) == (running.selector, running.limiter)


def test_a_seed_counts_when_a_folder_is_opened(tmp_path):
    def draws(seed, name="folder"):
        buffer = ReplayBuffer(NUMBER, 1, 100, path=tmp_path / name, seed=seed)
        if not len(buffer):
            buffer.extend([[*range(100)]])
        return buffer.get_batch(20)[0].tolist()

    unbroken = ReplayBuffer(NUMBER, 1, 100, seed=1)
    unbroken.extend([[*range(100)]])
    for seed in (1, 1, None):  # the same program, started again, resumes
        assert in_child(draws, seed) == unbroken.get_batch(20)[0].tolist()
    for name in ("second", "third"):
        shutil.copytree(tmp_path / "folder", tmp_path / name)
    assert draws(2) == draws(2, "second") != draws(3, "third")
