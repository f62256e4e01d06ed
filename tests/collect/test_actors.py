import multiprocessing
import os
import signal
import time

import gymnasium
import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces
from torch import nn

from alfbuf import ReplayBuffer, TensorSpec
from alfbuf.collect import Actors
from alfbuf.envs import step_spec
from alfbuf.errors import InvalidValueError, StateError, WorkerError
from alfbuf.replay import NStep, SamplesPerInsert


class Counter(gymnasium.Env):
    """Shows a random name for its episode, and its step. It reuses one array."""

    observation_space = spaces.Box(0, 2**40, (2,), np.int64)
    action_space = spaces.Box(-100, 100, (), np.float32)

    def __init__(self, length=3):
        self.length = length
        self.shown = np.zeros(2, np.int64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown[:] = self.np_random.integers(2**40), 0
        return self.shown, {}

    def step(self, action):
        if action < 0:
            raise ValueError("boom")
        self.shown[1] += 1
        return self.shown, 2.0, False, self.shown[1] == self.length, {}


class OneWeight(nn.Module):
    def __init__(self, value=1.0):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(value))

    def forward(self, observation, is_first, env_ids):
        return self.weight.expand(len(env_ids)), {"first": is_first, "env": env_ids}


def make_buffer(num_envs=3, **options):
    spec = step_spec(Counter())
    spec |= dict.fromkeys(["version", "env"], TensorSpec((), torch.int64))
    spec["first"] = TensorSpec((), torch.bool)
    defaults = {
        "episodes": "same_step",
        "transforms": [NStep(1, 0.5)],
        "limiter": SamplesPerInsert(1, 8, 64),
        "allow_multiprocess": True,
    }
    return ReplayBuffer(spec, num_envs, 10_000, **defaults | options)


def draw_until(actors, condition):
    while not condition():
        actors.get_batch(8, timeout=60)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("context", ["fork", "spawn", "forkserver"])
def test_later_steps_hold_the_published_weight_and_its_version(context):
    buffer = make_buffer()
    policy = OneWeight()
    start_method = multiprocessing.get_start_method(allow_none=True)
    with Actors(lambda: Counter(), policy, buffer, 2, context=context) as actors:
        draw_until(actors, lambda: buffer.get_current_position().min() > 0)
        policy.weight.data.fill_(2)
        assert actors.publish() == 1
        policy.weight.data.fill_(3)  # never published
        # One step may have been chosen already, and may bring a final row.
        later = buffer.get_current_position() + 2
        draw_until(actors, lambda: (buffer.get_current_position() > later + 4).all())
    buffer.stop()
    batch, info = buffer.get_batch(20_000)
    is_later = info.positions >= later[info.env_ids]
    assert set(info.env_ids[is_later].tolist()) == {0, 1, 2}
    assert (batch["version"][is_later] == 1).all()
    assert (batch["action"] == batch["version"] + 1).all()
    assert not policy.weight.is_shared()
    if context == "fork":  # the others fix it by themselves
        assert multiprocessing.get_start_method(allow_none=True) == start_method


def test_rows_hold_true_transitions_and_the_totals_count_them():
    buffer = make_buffer()
    with Actors(Counter, OneWeight(), buffer, 2, seed=0) as actors:
        draw_until(actors, lambda: buffer.get_current_position().min() > 20)
    buffer.stop()
    batch, info = buffer.get_batch(2000)
    assert (batch["next_observation"] - batch["observation"] == torch.tensor([0, 1])).all()
    assert (batch["discount"] == 0.5).all()
    assert (batch["env"] == info.env_ids).all()
    assert (batch["first"] == (batch["observation"][:, 1] == 0)).all()
    episodes = int((buffer.get_current_position() // 4).sum())
    assert actors.totals == (len(buffer) - episodes, episodes, 6 * episodes)


def test_a_seed_fixes_each_env_and_no_two_are_alike():
    def first_names(seed):
        buffer = make_buffer(4)
        with Actors(Counter, OneWeight(), buffer, 2, seed=seed) as actors:
            draw_until(actors, lambda: buffer.get_current_position().min() > 0)
        return buffer.get_field("observation", range(4), 0)[:, 0].tolist()

    assert first_names(1) == first_names(1)
    assert len({*first_names(1), *first_names(2)}) == 8


def test_a_killed_actor_is_reported_and_replaced_and_its_episodes_are_closed(caplog):
    buffer = make_buffer(2)
    with Actors(lambda: Counter(length=-1), OneWeight(), buffer, 2) as actors:
        draw_until(actors, lambda: buffer.get_current_position().min() > 3)
        spared, victim = actors.pids
        os.kill(victim, signal.SIGKILL)
        draw_until(actors, lambda: actors.failures)
        restart = buffer.get_current_position()[1]
        draw_until(actors, lambda: buffer.get_current_position()[1] > restart + 3)
        assert actors.pids[0] == spared
    assert actors.failures == ["actor 1 (envs [1]) exited with code -9"]
    assert actors.failures[0] in caplog.text
    buffer.stop()
    batch, info = buffer.get_batch(20_000)
    assert (batch["next_observation"] - batch["observation"] == torch.tensor([0, 1])).all()
    assert len(batch["observation"][info.env_ids == 1, 0].unique()) == 2


def test_a_waiting_learner_gets_the_traceback_once_the_restarts_are_spent():
    actors = Actors(Counter, OneWeight(-1.0), make_buffer(), max_restarts=2)
    with pytest.raises(WorkerError, match=r"(?s)after 2 restarts, actor 0 .*in step.*boom"):
        actors.get_batch(8)
    assert len(actors.failures) == 3
    with pytest.raises(StateError, match="closed"):
        actors.publish()


class Returns(nn.Module):
    def __init__(self, result):
        super().__init__()
        self.result = result

    def forward(self, *_):
        return self.result


@pytest.mark.parametrize(
    ("env_fn", "result", "named"),
    [
        (Counter, torch.ones(2), "a policy returns"),
        (Counter, (torch.ones(2), {"reward": torch.ones(2)}), "extras cannot"),
        (lambda: gymnasium.vector.SyncVectorEnv([Counter]), None, "one gymnasium.Env"),
    ],
)
def test_a_wrong_policy_or_env_is_named(env_fn, result, named):
    actors = Actors(env_fn, Returns(result), make_buffer(2), max_restarts=0)
    with pytest.raises(WorkerError, match=f"InvalidValueError: .*{named}"):
        actors.get_batch(8)


def test_get_batch_times_out():
    with (
        Actors(Counter, OneWeight(), make_buffer(limiter=SamplesPerInsert(1, 10**9, 64))) as actors,
        pytest.raises(TimeoutError),
    ):
        actors.get_batch(8, timeout=0.05)


def test_close_reaches_the_envs_of_actors_that_the_limiter_holds(tmp_path):
    class Closing(Counter):
        def close(self):
            (tmp_path / f"{os.getpid()}-{id(self)}").touch()

    buffer = make_buffer()
    actors = Actors(Closing, OneWeight(), buffer, 2)
    pids = actors.pids
    wait_until(lambda: len(buffer) > 60)
    actors.close()
    actors.close()
    assert len(list(tmp_path.iterdir())) == 3
    assert all(map(is_gone, pids))
    assert len(buffer) < 100


def start_actors_and_die(connection):
    connection.send(Actors(Counter, OneWeight(), make_buffer(), 2).pids)
    os.kill(os.getpid(), signal.SIGKILL)


def test_actors_end_with_a_killed_parent():
    here, there = multiprocessing.Pipe()
    parent = multiprocessing.get_context("fork").Process(target=start_actors_and_die, args=[there])
    parent.start()
    pids = here.recv()
    parent.join()
    assert len(pids) == 2
    wait_until(lambda: all(map(is_gone, pids)))


@pytest.mark.parametrize(
    ("buffer_options", "options", "named"),
    [
        ({"allow_multiprocess": False}, {}, "allow_multiprocess"),
        ({"episodes": "next_step"}, {}, "same_step"),
        ({}, {"num_actors": 4}, "3 envs"),
        ({}, {"seed": -1}, "seed"),
        ({}, {"hang_timeout": 0}, "hang_timeout"),
        ({}, {"context": "spwan"}, "spawn"),
    ],
)
def test_bad_arguments_are_named(buffer_options, options, named):
    with pytest.raises(InvalidValueError, match=named):
        Actors(Counter, OneWeight(), make_buffer(**buffer_options), **options)


def test_ranks_with_the_same_seed_play_different_episodes(monkeypatch):
    def first_episode(rank):
        monkeypatch.setenv("RANK", str(rank))  # as torchrun sets it
        limiter = SamplesPerInsert(1, 1, 1)  # which stops the actor within its first episode
        spec = step_spec(Counter())
        buffer = ReplayBuffer(spec, 1, episodes="same_step", limiter=limiter).share_memory()
        with Actors(Counter, Constant(), buffer, seed=0) as actors:
            return actors.get_batch(1, timeout=60)[0]["observation"][0, 0].item()

    class Constant(nn.Module):
        def forward(self, observation, is_first, env_ids):
            return torch.ones(len(env_ids)), {}

    assert first_episode(0) != first_episode(1) == first_episode(1)


def test_an_env_or_a_plain_function_is_refused_before_any_actor_starts():
    with pytest.raises(InvalidValueError, match=r"env_fn: expected a function.*got Counter"):
        Actors(Counter(), OneWeight(), make_buffer())
    with pytest.raises(InvalidValueError, match=r"policy: expected an nn\.Module"):
        Actors(Counter, lambda *_: (0, {}), make_buffer())
