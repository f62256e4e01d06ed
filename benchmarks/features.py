"""Replay's features beside the peers that have them: n-step, hindsight and windows."""

import functools
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

from alfbuf.replay import Episodes, Hindsight, NStep
from benchmarks import torchrl_peer
from benchmarks.contenders import AlfbufThreeStep, BareCopy, ByHand, Cpprb, Sb3, full_buffer
from benchmarks.records import BATCH, GAMMA, WINDOW_LENGTH, WINDOWS, Setting, random_records
from benchmarks.timing import BY_HAND, COPY, OURS, Call, Row, Run, against_fastest, timer
from benchmarks.vectors import QUICK_STEPS, STEPS

# The sizes of gymnasium-robotics' FetchReach.
GOAL_FIELDS = {"observation": 10, "achieved_goal": 3, "desired_goal": 3}
GOAL_ACTION = 4
GOAL_EPISODE = 50


class CpprbThreeStep(Cpprb):
    """It sums rewards while adding, for one env, and is told of each ending."""

    def __init__(self, setting: Setting) -> None:
        fields = {"rew": "reward", "next": "next_observation"}
        super().__init__(setting, Nstep={"size": 3, "gamma": GAMMA, **fields})
        self.buffer.on_episode_end()

    def add(self) -> None:
        step = next(self.steps)
        self.buffer.add(**step._asdict())
        if step.done[0]:
            self.buffer.on_episode_end()


def n_step_rows(run: Run, steps: int) -> Iterator[Row]:
    setting = Setting(steps, envs=1)
    contenders = {
        OURS: AlfbufThreeStep(setting),
        "cpprb": CpprbThreeStep(setting),
        "SB3": Sb3(setting, "NStepReplayBuffer", n_steps=3, gamma=GAMMA),
    }
    for name, method in [("sample 256", "sample"), ("add 1 env, sample 256", "round")]:
        calls = {column: getattr(contender, method) for column, contender in contenders.items()}
        yield against_fastest("others", f"n-step, n = 3: {name}", run.time(calls), 1)


def goal_reward(achieved: Any, desired: Any, _: Any = None) -> Any:
    """0 near the goal and -1 elsewhere, for arrays or tensors."""
    return -1.0 * (((achieved - desired) ** 2).sum(-1) > 0.05**2)


class GoalEnv(gymnasium.Env[Any, Any]):
    """SB3 asks an env for its spaces and its rewards."""

    observation_space = Dict({name: Box(0, 1, (size,)) for name, size in GOAL_FIELDS.items()})
    action_space = Box(0, 1, (GOAL_ACTION,))
    compute_reward = staticmethod(goal_reward)


def alfbuf_hindsight(steps: int) -> Call:
    random = functools.partial(np.random.default_rng(0).random, dtype=np.float32)
    data = {
        "observation": {name: random((1, steps, size)) for name, size in GOAL_FIELDS.items()},
        "action": random((1, steps, GOAL_ACTION)),
        "reward": random((1, steps)),
        "terminated": np.zeros((1, steps), bool),
        "truncated": np.arange(steps)[None] % (GOAL_EPISODE + 1) == GOAL_EPISODE - 1,
    }
    transforms = [Hindsight(goal_reward, "future", 0.8), NStep(1, GAMMA)]
    buffer = full_buffer(data, episodes="next_step", transforms=transforms)
    return lambda: buffer.get_batch(BATCH)[0]


def sb3_hindsight(steps: int) -> Call:
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.vec_env import DummyVecEnv

    spaces = GoalEnv.observation_space, GoalEnv.action_space
    buffer = HerReplayBuffer(steps, *spaces, DummyVecEnv([GoalEnv]), "cpu", n_sampled_goal=4)
    observations = [*buffer.observations.values(), *buffer.next_observations.values()]
    for array in (*observations, buffer.actions, buffer.rewards):
        array[:] = np.random.default_rng(0).random(array.shape, np.float32)
    positions = np.arange(steps)[:, None]
    buffer.dones[:] = buffer.timeouts[:] = positions % GOAL_EPISODE == GOAL_EPISODE - 1
    buffer.ep_start[:] = positions - positions % GOAL_EPISODE
    buffer.ep_length[:] = GOAL_EPISODE
    buffer.full = True
    return lambda: buffer.sample(BATCH)


def hindsight_rows(run: Run) -> Iterator[Row]:
    # SB3's sample reads a flag for every stored step, so the size decides the ratio.
    for steps, target in [(10**4, 3), (10**5 if run.quick else 10**6, 1)]:
        if run.wants(name := f"hindsight: sample 256 of {steps:,} steps"):
            calls = {OURS: alfbuf_hindsight(steps), "SB3": sb3_hindsight(steps)}
            yield against_fastest("others", name, run.time(calls), target)


def alfbuf_windows(steps: int) -> Any:
    episodes = Episodes("transitions", terminated="done", truncated=None)
    buffer = full_buffer(random_records(16, steps // 16)._asdict(), episodes=episodes)

    def sample(boundary: str) -> Any:
        batch, info = buffer.get_batch(WINDOWS, WINDOW_LENGTH, boundary=boundary)
        return batch, info.mask, info.is_first

    return sample


def window_rows(run: Run, steps: int) -> Iterator[Row]:
    setting = Setting(steps, windows=True)
    ours = alfbuf_windows(steps)
    by_hand = ByHand(setting)
    offsets = np.arange(WINDOW_LENGTH)
    width = WINDOW_LENGTH * sum(leaf.nbytes for leaf in random_records(1))
    copy = BareCopy(Setting(steps // WINDOW_LENGTH, batch=WINDOWS), width)

    def cross_by_hand() -> Any:
        return by_hand.read(
            by_hand.rng.integers(steps - WINDOW_LENGTH, size=(WINDOWS, 1)) + offsets
        )

    with torchrl_peer.connect(run) as torchrl:
        for boundary in ("cross", "within", "pad"):
            calls = {OURS: functools.partial(ours, boundary), COPY: copy.sample}
            calls |= {BY_HAND: cross_by_hand} if boundary == "cross" else {}
            measures = {name: timer(call, run.seconds) for name, call in calls.items()}
            if torchrl and boundary == "within":
                measures["TorchRL"] = torchrl(setting, "sample")
            name = f"windows: 16 x 64, {boundary}"
            yield against_fastest("others", name, run.interleave(measures), 1)


def rows(run: Run) -> Iterator[Row]:
    steps = QUICK_STEPS if run.quick else STEPS
    if run.wants("n-step"):
        yield from n_step_rows(run, steps)
    yield from hindsight_rows(run)
    if run.wants("windows"):
        yield from window_rows(run, steps)
