"""Forks while other threads are busy, and what a forked child may do."""

import contextlib
import multiprocessing
import threading

import numpy as np
import pytest
import torch

from alfbuf.collect import Actors, RolloutSampler, SharedWeights
from alfbuf.errors import StateError
from alfbuf.system import forking
from tests.buffers.processes.children import shared_integers
from tests.collect.test_actors import Counter, OneWeight, draw_until, make_buffer

pytestmark = pytest.mark.timeout(60)

# Each holds its generator's lock for nearly all of its time, and without the GIL.
DRAWS = {"torch": lambda: torch.randn(10**6), "numpy": lambda: np.random.randn(10**6)}


@contextlib.contextmanager
def in_a_thread(work):
    done = threading.Event()

    def repeat():
        while not done.is_set():
            work()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def exit_code_of(function):
    child = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    child.start()
    child.join(20)
    return child.exitcode


@pytest.mark.parametrize("library", DRAWS)
def test_actors_start_while_another_thread_draws(library):
    buffer = make_buffer(6)
    with in_a_thread(DRAWS[library]):
        actors = Actors(Counter, OneWeight(), buffer, 6, seed=0, context="fork")
    with actors:
        draw_until(actors, lambda: buffer.get_current_position().min() > 0)
    assert actors.failures == []


@pytest.mark.parametrize("library", DRAWS)
def test_a_rollout_sampler_starts_while_another_thread_draws(library):
    def policy(observation, is_first, env_ids):
        return torch.ones(len(env_ids)), {}

    with in_a_thread(DRAWS[library]):
        sampler = RolloutSampler([Counter] * 6, policy, 2, num_workers=6, seed=0, context="fork")
    with sampler:
        assert sampler.collect().steps["reward"].sum() == 6 * 2 * 2


def test_a_child_that_finds_torchs_generator_locked_is_forked_again(monkeypatch):
    fork = forking._fork
    verdicts = []
    runs = shared_integers(1)

    def fork_in_a_draw_at_first(*arguments):
        with monkeypatch.context() as patch:
            if False not in verdicts:
                patch.setattr(forking, "_GAP_WAIT_SECONDS", 0)
            verdicts.append(fork(*arguments))
        return verdicts[-1] and False in verdicts

    def seed():
        torch.manual_seed(0)
        runs[0] += 1

    monkeypatch.setattr(forking, "_fork", fork_in_a_draw_at_first)
    with in_a_thread(DRAWS["torch"]):
        context = multiprocessing.get_context("fork")
        child = forking.start_process(context, seed, (), name="child", daemon=True)
    child.join(20)
    assert child.exitcode == 0
    assert runs[0] == verdicts.count(True)


def test_a_child_that_finds_the_generators_free_goes_on_with_their_streams():
    numpys = np.random.RandomState()
    torchs = torch.Generator()
    numpys.set_state(np.random.get_state())
    torchs.set_state(torch.get_rng_state())

    def draw():
        assert np.random.rand() == numpys.rand()
        assert torch.rand(()) == torch.rand((), generator=torchs)

    assert exit_code_of(draw) == 0


def test_a_child_pulls_weights_that_another_thread_keeps_publishing():
    module = torch.nn.Linear(500, 500)
    weights = SharedWeights(module)
    with in_a_thread(lambda: weights.publish(module)):
        assert [exit_code_of(lambda: weights.pull(module)) for _ in range(5)] == [0] * 5


def test_a_forked_child_can_neither_use_nor_close_its_parents_actors():
    def meddle():
        with pytest.raises(StateError, match="only in the process"):
            actors.get_batch(8)
        actors.close()

    buffer = make_buffer()
    with Actors(Counter, OneWeight(), buffer, max_restarts=0) as actors:
        assert exit_code_of(meddle) == 0
        draw_until(actors, lambda: len(buffer) > 200)
