"""Actors and envs that are alive and stuck, and those that only look so."""

import ctypes
import multiprocessing
import os
import signal
import time

import pytest
import torch

from alfbuf.collect import Actors, RolloutSampler, hangs
from alfbuf.errors import WaitTimeoutError, WorkerError
from tests.collect.test_actors import (
    Counter,
    OneWeight,
    draw_until,
    is_gone,
    make_buffer,
    wait_until,
)

pytestmark = pytest.mark.timeout(60)

TIMEOUT = 1.0


def sleep():
    time.sleep(1000)


def keep_the_gil():
    ctypes.PyDLL(None).sleep(1000)


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


class Faulty(Counter):
    """Calls `fault` in `method` after its first step, unless `mark` shows that one has done so."""

    def __init__(self, method, fault, mark):
        super().__init__()
        self.method = method
        self.fault = fault
        self.mark = mark

    def reset(self, **options):
        self.strike("reset")
        return super().reset(**options)

    def step(self, action):
        self.strike("step")
        return super().step(action)

    def strike(self, method):
        if method == self.method and self.shown[1] and not self.mark.exists():
            self.mark.touch()
            self.fault()


FAULTS = [("step", keep_the_gil), ("reset", sleep), ("step", stop)]


@pytest.mark.parametrize(("method", "fault"), FAULTS)
def test_a_hung_actor_is_killed_and_replaced(method, fault, tmp_path):
    def env_fn():
        return Faulty(method, fault, tmp_path / "struck")

    buffer = make_buffer(1)
    with Actors(env_fn, OneWeight(), buffer, hang_timeout=TIMEOUT) as actors:
        [first] = actors.pids
        draw_until(actors, lambda: len(buffer) > 20)
        assert is_gone(first)
    assert actors.failures == [
        "actor 0 (envs [0]) made no progress for 1 s (hang_timeout), and was killed"
    ]
    buffer.stop()
    batch = buffer.get_batch(5000)[0]
    assert (batch["next_observation"] - batch["observation"] == torch.tensor([0, 1])).all()


def test_an_actor_that_is_stopped_while_the_limiter_holds_it_is_replaced():
    buffer = make_buffer(1)
    with Actors(Counter, OneWeight(), buffer, hang_timeout=TIMEOUT) as actors:
        wait_until(lambda: len(buffer) > 68)
        os.kill(actors.pids[0], signal.SIGSTOP)
        draw_until(actors, lambda: len(buffer) > 100)
    assert len(actors.failures) == 1


def stopping_with_the_lock(buffer, mark, env_id):
    class Policy(OneWeight):
        def forward(self, observation, is_first, env_ids):
            if env_id in env_ids and not mark.exists():
                with buffer.frozen():
                    mark.touch()
                    stop()
            return super().forward(observation, is_first, env_ids)

    return Policy()


def test_only_the_actor_that_stops_with_the_lock_is_killed_and_the_learner_goes_on(tmp_path):
    buffer = make_buffer(2)
    mark = tmp_path / "stopped"
    policy = stopping_with_the_lock(buffer, mark, env_id=1)
    with Actors(Counter, policy, buffer, 2, context="fork", hang_timeout=TIMEOUT) as actors:
        wait_until(mark.exists)
        with buffer.frozen():  # no call of `check` can help here
            pass
        draw_until(actors, lambda: buffer.get_current_position().min() > 10)
    assert [failure[:7] for failure in actors.failures] == ["actor 1"]


def test_close_ends_an_actor_that_stops_with_the_lock(tmp_path, monkeypatch):
    monkeypatch.setattr("alfbuf.collect.actors.GRACE_SECONDS", 0.2)
    buffer = make_buffer(2)
    mark = tmp_path / "stopped"
    policy = stopping_with_the_lock(buffer, mark, env_id=1)
    with Actors(Counter, policy, buffer, 2, context="fork") as actors:
        pids = actors.pids
        wait_until(mark.exists)
    assert all(map(is_gone, pids))


def test_an_actor_that_starts_slowly_steps_slowly_or_waits_is_left_alone():
    class Slow(Counter):
        def __init__(self):
            super().__init__()
            time.sleep(1.5 * TIMEOUT)
            self.slow_steps = 5

        def step(self, action):
            self.slow_steps -= 1
            time.sleep(0.3 * TIMEOUT * (self.slow_steps >= 0))
            return super().step(action)

    buffer = make_buffer(1)
    with Actors(Slow, OneWeight(), buffer, hang_timeout=TIMEOUT, max_restarts=0) as actors:
        wait_until(lambda: len(buffer) > 68)
        time.sleep(1.5 * TIMEOUT)  # the limiter holds it
        with buffer.frozen():
            time.sleep(1.8 * TIMEOUT)
        draw_until(actors, lambda: len(buffer) > 100)
    assert actors.failures == []


def learn_around_a_suspension(connection):
    os.setsid()
    buffer = make_buffer(1)
    with Actors(Counter, OneWeight(), buffer, hang_timeout=TIMEOUT) as actors:
        wait_until(lambda: len(buffer) > 68)
        connection.send(actors.pids[0])
        os.killpg(0, signal.SIGSTOP)
        draw_until(actors, lambda: len(buffer) > 100)
    connection.send(actors.failures)


def test_a_suspension_of_the_whole_job_is_no_hang():
    here, there = multiprocessing.Pipe()
    context = multiprocessing.get_context("fork")
    learner = context.Process(target=learn_around_a_suspension, args=[there])
    learner.start()
    actor = here.recv()
    time.sleep(1.5 * TIMEOUT)
    os.kill(learner.pid, signal.SIGCONT)
    time.sleep(0.2 * TIMEOUT)  # so the learner looks before the actor can beat again
    os.kill(actor, signal.SIGCONT)
    assert here.recv() == []
    learner.join()


def test_an_actor_that_never_starts_is_given_up(monkeypatch):
    monkeypatch.setattr(hangs, "START_SECONDS", 0.2)
    actors = Actors(sleep, OneWeight(), make_buffer(), hang_timeout=0.1, max_restarts=1)
    with pytest.raises(WorkerError, match=r"after 1 restarts.*had not started after 0\.3 s"):
        actors.get_batch(8)


def test_an_env_that_raises_and_then_hangs_in_close_still_gives_its_traceback():
    class Unclosable(Counter):
        def close(self):
            sleep()

    actors = Actors(Unclosable, OneWeight(-1.0), make_buffer(), hang_timeout=0.3, max_restarts=0)
    with pytest.raises(WorkerError, match="boom"):
        actors.get_batch(8)


@pytest.mark.parametrize(("method", "fault"), FAULTS[1:])
def test_a_rollout_sampler_names_a_hung_env(method, fault, tmp_path):
    def policy(observation, is_first, env_ids):
        return torch.ones(len(env_ids)), {}

    env_fns = [Counter, lambda: Faulty(method, fault, tmp_path / "struck")]
    with (
        RolloutSampler(env_fns, policy, 8, timeout=0.5) as sampler,
        pytest.raises(WaitTimeoutError, match=r"env(_fns\[| )1"),
    ):
        sampler.collect()
