"""Env steps a second: SharedVectorEnv beside gymnasium's vector envs, and alternating groups.

Run ``python -m benchmarks.vector_env``. The contenders of a row take turns in a shuffled order,
and a ratio is the median of the ratios within each round, so that a drifting machine cancels out.
"""

import contextlib
import functools
import itertools
import json
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import ale_py
import gymnasium
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from alfbuf.collect import RolloutSampler
from alfbuf.envs import SharedVectorEnv
from benchmarks.__main__ import machine

RESULTS = Path(__file__).parent / "results" / "vector_env.json"
ROUNDS = 17
SECONDS = 0.15
WORKERS = 2
MANY_WORKERS = 8
HORIZON = 16
# The env, how many of it, and the share of the limit to reach.
WORKLOADS = [("CartPole-v1", 64, 0.75), ("ALE/Pong-v5", 8, 0.85)]
# The same for 14 workers. These rows need 16 cores.
WIDE_CORES = 16
WIDE_WORKERS = 14
WIDE_WORKLOADS = [
    ("CartPole-v1", 14, 0.5),
    ("CartPole-v1", 448, 0.85),
    ("CartPole-v1", 3584, 0.9),
    ("ALE/Pong-v5", 56, 0.9),
]

Measure = Callable[[], float]
Loop = Callable[[str, int], Measure]


def make(env_id: str) -> gymnasium.Env[Any, Any]:
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return gymnasium.make(env_id)


def rate(work: Callable[[], Any], steps: int) -> float:
    """Steps a second, where each call of `work` takes `steps`."""
    start = time.perf_counter()
    calls = 0
    while (elapsed := time.perf_counter() - start) < SECONDS:
        work()
        calls += 1
    return calls * steps / elapsed


def random_actions(space: Any, num_envs: int) -> Iterator[Any]:
    return itertools.cycle(np.random.default_rng(0).integers(space.n, size=(1000, num_envs)))


def stepping(envs: VectorEnv[Any, Any, Any]) -> Measure:
    envs.reset(seed=0)
    actions = random_actions(envs.single_action_space, envs.num_envs)
    return lambda: rate(lambda: envs.step(next(actions)), envs.num_envs)


def bare_loop(env_id: str, num_envs: int) -> Measure:
    """Steps envs and keeps nothing, not even a batch of observations."""
    envs = [make(env_id) for _ in range(num_envs)]
    ended = [False] * num_envs
    actions = random_actions(envs[0].action_space, num_envs)
    for seed, env in enumerate(envs):
        env.reset(seed=seed)

    def step() -> None:
        for index, (env, action) in enumerate(zip(envs, next(actions), strict=True)):
            if ended[index]:
                env.reset()
                ended[index] = False
            else:
                _, _, terminated, truncated, _ = env.step(action)
                ended[index] = terminated or truncated

    return lambda: rate(step, num_envs)


def sync_loop(env_id: str, num_envs: int) -> Measure:
    return stepping(SyncVectorEnv([functools.partial(make, env_id)] * num_envs))


def measure_on_request(connection: Connection, loop: Loop, env_id: str, num_envs: int) -> None:
    measure = loop(env_id, num_envs)
    while connection.recv():
        connection.send(measure())


@contextlib.contextmanager
def no_communication(loop: Loop, env_id: str, num_envs: int, processes: int) -> Iterator[Measure]:
    arguments = loop, env_id, num_envs // processes
    pipes = [multiprocessing.Pipe() for _ in range(processes)]
    children = [
        multiprocessing.Process(target=measure_on_request, args=(theirs, *arguments))
        for _, theirs in pipes
    ]

    def measure() -> float:
        for ours, _ in pipes:
            ours.send(True)
        return float(sum(ours.recv() for ours, _ in pipes))

    for child in children:
        child.start()
    try:
        yield measure
    finally:
        for child in children:
            child.kill()
            child.join()


def spread(values: list[float]) -> dict[str, float]:
    summary = {"median": statistics.median(values), "min": min(values), "max": max(values)}
    return {name: round(value, 3) for name, value in summary.items()}


def compare(contenders: dict[str, Measure], ratios: list[tuple[str, str]]) -> dict[str, Any]:
    rng = random.Random(0)
    orders = [rng.sample(list(contenders), len(contenders)) for _ in range(ROUNDS + 1)]
    rounds = [{name: contenders[name]() for name in order} for order in orders]
    del rounds[0]  # warms up
    return {
        "steps_per_second": {name: spread([one[name] for one in rounds]) for name in contenders},
        "ratios": {f"{a} / {b}": spread([one[a] / one[b] for one in rounds]) for a, b in ratios},
    }


def vector_row(env_id: str, num_envs: int, share: float) -> dict[str, Any]:
    env_fns = [functools.partial(make, env_id)] * num_envs
    shared = "SharedVectorEnv"
    many = f"SharedVectorEnv, {MANY_WORKERS} workers"
    makers: dict[str, Callable[[], Any]] = {
        "AsyncVectorEnv": lambda: AsyncVectorEnv(env_fns),
        "SyncVectorEnv": lambda: SyncVectorEnv(env_fns),
        many: lambda: SharedVectorEnv(env_fns, MANY_WORKERS),
        shared: lambda: SharedVectorEnv(env_fns, WORKERS),
    }
    with contextlib.ExitStack() as stack:
        contenders = {
            name: stepping(stack.enter_context(contextlib.closing(maker())))
            for name, maker in makers.items()
        }
        for name, loop in [("limit", bare_loop), ("unconnected SyncVectorEnvs", sync_loop)]:
            contenders[name] = stack.enter_context(
                no_communication(loop, env_id, num_envs, WORKERS)
            )
        peers = [name for name in contenders if name not in (shared, many)]
        row = compare(contenders, [*((shared, peer) for peer in peers), (many, shared)])
    goals = {"SyncVectorEnv": 1.0, "AsyncVectorEnv": 1.0, "limit": share}
    targets = {f"{shared} / {peer}": goal for peer, goal in goals.items()}
    return {"name": f"{env_id}, {num_envs} envs, {WORKERS} workers", **row, "targets": targets}


def wide_row(env_id: str, num_envs: int, share: float, workers: int) -> dict[str, Any]:
    shared = "SharedVectorEnv"
    unconnected = "unconnected SyncVectorEnvs"
    env_fns = [functools.partial(make, env_id)] * num_envs
    with contextlib.ExitStack() as stack:
        envs = stack.enter_context(contextlib.closing(SharedVectorEnv(env_fns, workers)))
        contenders = {shared: stepping(envs)}
        for name, loop in [("limit", bare_loop), (unconnected, sync_loop)]:
            contenders[name] = stack.enter_context(
                no_communication(loop, env_id, num_envs, workers)
            )
        row = compare(contenders, [(shared, "limit"), (shared, unconnected)])
    name = f"{env_id}, {num_envs:,} envs, {workers} workers"
    return {"name": name, **row, "targets": {f"{shared} / limit": share}}


def alternating_row(env_id: str, num_envs: int) -> dict[str, Any]:
    """The policy keeps a core busy, for each env, for as long as a step of that env takes."""
    with no_communication(bare_loop, env_id, num_envs, 1) as measure:
        seconds_a_step = 1 / statistics.median(measure() for _ in range(9))
    with make(env_id) as env:
        num_actions = int(env.action_space.n)  # type: ignore[attr-defined]

    def policy(_: Any, __: Any, env_ids: torch.Tensor) -> tuple[Any, Any]:
        until = time.thread_time() + seconds_a_step * len(env_ids)
        action = torch.randint(num_actions, env_ids.shape)
        while time.thread_time() < until:
            pass
        return action, {}

    env_fns = [functools.partial(make, env_id)] * num_envs
    layouts = {"two groups": (2, 1), "one group": (1, 1), "one group, 2 workers": (1, 2)}
    with contextlib.ExitStack() as stack:
        contenders: dict[str, Measure] = {}
        for name, (groups, workers) in layouts.items():
            sampler = RolloutSampler(
                env_fns, policy, HORIZON, num_groups=groups, num_workers=workers, seed=0
            )
            stack.enter_context(sampler)
            contenders[name] = functools.partial(rate, sampler.collect, HORIZON * num_envs)
        row = compare(contenders, [("two groups", other) for other in list(layouts)[1:]])
    return {
        "name": f"RolloutSampler, {env_id}, {num_envs} envs, 1 worker",
        "policy_microseconds_an_env": round(seconds_a_step * 1e6, 1),
        **row,
        "targets": {"two groups / one group": 1.5},
    }


def report(row: dict[str, Any]) -> dict[str, Any]:
    print(row["name"])
    for kind, style in [("steps_per_second", ",.0f"), ("ratios", ".2f")]:
        for name, values in row[kind].items():
            median, low, high = (format(value, style) for value in values.values())
            target = f"  target {row['targets'][name]}" if name in row["targets"] else ""
            print(f"  {name:48}{median:>9}  ({low} to {high}){target}", flush=True)
    return row


def main() -> None:
    torch.set_num_threads(1)
    began = time.perf_counter()
    hardware = machine()
    rows = [report(vector_row(*workload)) for workload in WORKLOADS]
    rows += [report(alternating_row(env_id, num_envs)) for env_id, num_envs, _ in WORKLOADS]
    if hardware["cores"] >= WIDE_CORES:
        rows += [report(wide_row(*workload, WIDE_WORKERS)) for workload in WIDE_WORKLOADS]
    setting = {
        "machine": hardware,
        "versions": {"gymnasium": gymnasium.__version__, "ale-py": ale_py.__version__},
        "seconds": round(time.perf_counter() - began),
        "rounds": ROUNDS,
        "seconds_a_round": SECONDS,
    }
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps({**setting, "rows": rows}, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
