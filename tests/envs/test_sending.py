"""What is shared stays shared when a function or a policy takes it to another process."""

import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch import nn

from alfbuf import Queue, ReplayBuffer, TensorSpec, ipc
from alfbuf.collect import Actors
from alfbuf.envs import SharedVectorEnv, step_spec
from alfbuf.envs.sending import shared_objects_in
from tests.envs.toys import Counter, wait_for

NUMBER = TensorSpec((), torch.int64)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_an_envs_function_reaches_the_callers_own_objects(method):
    context = multiprocessing.get_context(method)
    queue = Queue(NUMBER, 8)
    event = ipc.Event()
    lock = ipc.RLock()
    level = torch.zeros(()).share_memory_()
    private = torch.zeros(())
    count = context.Value("i", 0)
    receiver, sender = context.Pipe(duplex=False)

    def report():
        with lock:
            queue.put(int(level))
        event.set()
        private.add_(1)
        count.value += 1
        sender.send("hello")

    with SharedVectorEnv([lambda: Counter(on_step=report)] * 2, 1, context=method) as envs:
        envs.reset()
        level.fill_(7)
        envs.step([0, 0])
    assert [queue.get(timeout=0).item() for _ in range(2)] == [7, 7]
    assert event.is_set()
    assert count.value == 2
    assert receiver.poll() and receiver.recv() == "hello"
    assert private == 0 and not private.is_shared()


def test_every_shared_object_of_multiprocessing_is_found():
    context = multiprocessing.get_context("spawn")
    shared = [
        *context.Pipe(),
        context.Queue(),
        context.JoinableQueue(),
        context.SimpleQueue(),
        context.Value("i"),
        context.Array("i", 2),
        context.Lock(),
        context.RLock(),
        context.BoundedSemaphore(),
        context.Condition(),
        context.Event(),
        context.Barrier(2),
    ]
    found = shared_objects_in({"private": torch.zeros(1), "shared": shared})
    assert [id(each) for each in found] == [id(each) for each in shared]


def test_the_search_for_shared_objects_does_not_look_into_rays_handles():
    ray = pytest.importorskip("ray")  # It is only imported, and not started.
    hidden = ipc.Event()
    event = ipc.Event()
    function = ray.remote(lambda: hidden.set())
    assert len(shared_objects_in([ray.ObjectRef.nil(), function])) == 0
    assert len(shared_objects_in([ray.ObjectRef.nil(), function, event])) == 1


def test_a_queue_stays_itself_in_calls_attributes_options_and_results():
    queue = Queue(NUMBER, 8)
    with SharedVectorEnv([Counter] * 2, 2) as envs:
        envs.call("run", lambda: queue.put(1))
        envs.set_attr("on_step", lambda: queue.put(2))
        envs.reset(options={"queue": queue})
        envs.step([0, 0])
        envs.get_attr("options")[0]["queue"].put(3)
    assert [queue.get(timeout=0).item() for _ in range(5)] == [1, 1, 2, 2, 3]


class Reporting(nn.Module):
    """Puts its weight into `queue` whenever that has changed."""

    def __init__(self, queue, event):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(1.0))
        self.queue = queue
        self.events = [event]
        self.reported = None

    def forward(self, observation, is_first, env_ids):
        if self.reported != int(self.weight):
            self.reported = int(self.weight)
            self.queue.put(self.reported)
            self.events[0].set()
        return torch.ones_like(env_ids), {}


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_an_actors_policy_and_env_reach_the_callers_own_objects(method):
    queue = Queue(NUMBER, 8)
    event = ipc.Event()
    buffer = ReplayBuffer(step_spec(Counter()), 1, episodes="same_step", allow_multiprocess=True)
    policy = Reporting(queue, event)
    policy.weight.share_memory_()  # the actor must still have weights of its own

    def env_fn():
        queue.put(100 + buffer.num_environments)
        return Counter()

    with Actors(env_fn, policy, buffer, context=method, max_restarts=0) as actors:
        wait_for(lambda: actors.check() or event.is_set())
        policy.weight.data.fill_(2)
        steps = actors.totals.steps
        wait_for(lambda: actors.totals.steps > steps + 2)
        assert [queue.get(timeout=0).item() for _ in range(2)] == [101, 1]
        assert len(queue) == 0
        queue.put(50)
        actors.publish()
        assert [queue.get(timeout=30).item() for _ in range(2)] == [50, 2]
    assert queue.training


def global_draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


def test_a_seed_fixes_each_workers_global_generators():
    def draws(seed):
        with SharedVectorEnv([Counter] * 2, 2) as envs:
            envs.reset(seed=seed)
            return envs.call("run", global_draws)

    first = draws(1)
    assert first == draws(1)
    numbers = np.array([first, draws(5), draws(None), draws(None)])
    assert len(np.unique(numbers)) == numbers.size


def test_a_seed_for_some_of_a_workers_envs_does_not_rewind_the_others():
    with SharedVectorEnv([Counter] * 2, 1) as envs:
        seen = set()
        for _ in range(2):
            envs.reset(seed=1, options={"reset_mask": np.array([True, False])})
            seen.add(envs.call("run", global_draws))
    assert len(seen) == 2
