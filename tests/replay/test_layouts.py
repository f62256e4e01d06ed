"""Episode boundaries in each layout: on real gymnasium envs, and worked by hand."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

from alfbuf import ReplayBuffer
from alfbuf.envs import step_spec
from alfbuf.errors import NotEnoughDataError
from alfbuf.replay import EpisodeReturn, Episodes, FrameStack, NStep
from tests.replay.helpers import FLAG, NUMBER, STEP, distinct, episode

pytestmark = pytest.mark.usefixtures("engine_name")

ENVS = 3
EPISODES = 5
LIMIT = 18
GAMMA = 0.5


def policy(observation):
    """Erratic, but a function of the observation, so that every run plays the same episodes."""
    return (abs(observation[..., 3]) * 1e4).astype(np.int64) % 2


def single_env_steps(stack=None):
    """Env id, observation, action, reward, terminated, truncated and next observation."""
    for env_id in range(ENVS):
        env = gymnasium.make("CartPole-v1", max_episode_steps=LIMIT)
        if stack:
            env = gymnasium.wrappers.FrameStackObservation(env, stack)
        for index in range(EPISODES):
            observation, _ = env.reset(seed=None if index else env_id)
            ended = False
            while not ended:
                action = int(policy(observation[-1] if stack else observation))
                following, reward, terminated, truncated, _ = env.step(action)
                yield env_id, observation, action, reward, terminated, truncated, following
                observation = following
                ended = terminated or truncated


def from_single_envs(layout, transforms):
    spec = step_spec(gymnasium.make("CartPole-v1"))
    if layout == "transitions":
        spec["next_observation"] = spec["observation"]
    buffer = ReplayBuffer(spec, ENVS, episodes=layout, transforms=transforms, seed=0)
    for env_id, *values, following in single_env_steps():
        names = "observation", "action", "reward", "terminated", "truncated"
        step = dict(zip(names, values, strict=True))
        if layout == "transitions":
            buffer.add(step | {"next_observation": following}, env_id)
        else:
            buffer.add(step, env_id, final_observation=following)
    return buffer


def from_vector_env(layout, transforms):
    options = {"autoreset_mode": AutoresetMode[layout.upper()]}
    envs = gymnasium.make_vec("CartPole-v1", ENVS, "sync", options, max_episode_steps=LIMIT)
    buffer = ReplayBuffer(step_spec(envs), ENVS, episodes=layout, transforms=transforms, seed=0)
    observation, _ = envs.reset(seed=0)
    played = np.zeros(ENVS, int)
    was_ending = np.zeros(ENVS, bool)
    while (ids := np.flatnonzero(played < EPISODES)).size:
        action = policy(observation)
        following, reward, terminated, truncated, infos = envs.step(action)
        step = {"observation": observation, "action": action, "reward": reward}
        step |= {"terminated": terminated, "truncated": truncated}
        final = infos["final_obs"][ids] if "final_obs" in infos else None
        buffer.add_batch(
            {key: leaf[ids] for key, leaf in step.items()}, ids, final_observation=final
        )
        played += was_ending if layout == "next_step" else terminated | truncated
        observation = following
        was_ending = terminated | truncated
    return buffer


def played_transitions(n, stack):
    steps = [*single_env_steps(stack)]
    columns = []
    for first, (env_id, observation, action, *_) in enumerate(steps):
        total = 0
        discount = 1
        for *_, reward, terminated, truncated, following in steps[first : first + n]:  # noqa: B007
            total = total + discount * reward
            discount = 0 if terminated else discount * GAMMA
            if terminated or truncated:
                break
        columns.append((env_id, observation, action, total, discount, following))
    assert {(True, False), (False, True), (False, False)} <= {step[4:6] for step in steps}
    return distinct(*map(np.array, zip(*columns, strict=True)))


@pytest.mark.parametrize(("n", "stack"), [(1, None), (3, 4)])
@pytest.mark.parametrize(
    ("collect", "layout"),
    [
        (from_vector_env, "next_step"),
        (from_vector_env, "same_step"),
        (from_single_envs, "same_step"),
        (from_single_envs, "transitions"),
    ],
)
def test_every_layout_gives_the_transitions_that_cartpole_played(collect, layout, n, stack):
    stacking = [FrameStack("observation", stack)] if stack else []
    batch, info = collect(layout, [*stacking, NStep(n, GAMMA)]).get_batch(4000)
    names = "observation", "action", "reward", "discount", "next_observation"
    assert distinct(info.env_ids, *map(batch.get, names)) == played_transitions(n, stack)


def transitions_in(buffer):
    batch, _ = buffer.get_batch(200)
    return distinct(*map(batch.get, ["observation", "reward", "next_observation", "discount"]))


def one_step_buffer(layout, max_length=16):
    return ReplayBuffer(STEP, 1, max_length, episodes=layout, transforms=[NStep(1, 0.5)], seed=0)


def add(buffer, observation, reward=0, terminated=False, truncated=False, **more):
    step = {"observation": observation, "reward": reward}
    buffer.add(step | {"terminated": terminated, "truncated": truncated}, **more)


@pytest.mark.parametrize(("terminated", "discount"), [(False, 0.5), (True, 0)])
@pytest.mark.parametrize("layout", ["next_step", "same_step"])
def test_a_time_limit_bootstraps_unless_the_step_also_terminated(layout, terminated, discount):
    buffer = one_step_buffer(layout)
    add(buffer, 10, 1)
    if layout == "same_step":
        add(buffer, 11, 2, terminated, truncated=True, final_observation=12)
    else:
        add(buffer, 11, 2, terminated, truncated=True)
        add(buffer, 12)
    add(buffer, 20, 3)
    add(buffer, 21, 4)
    assert transitions_in(buffer) == {(10, 1, 11, 0.5), (11, 2, 12, discount), (20, 3, 21, 0.5)}


def test_a_manual_reset_loses_no_terminal_reward():
    buffer = one_step_buffer("next_step")
    for first in (10, 20):
        add(buffer, first, 1)
        add(buffer, first + 1, first, terminated=True)
        buffer.end_episodes()
    found = {
        (observation, reward, discount)
        for observation, reward, _, discount in transitions_in(buffer)
    }
    assert found == {(10, 1, 0.5), (11, 10, 0), (20, 1, 0.5), (21, 20, 0)}


def test_a_row_whose_next_observation_never_came_is_no_anchor():
    buffer = one_step_buffer("next_step")
    buffer.extend({key: [leaf] for key, leaf in episode([10, 11], [1, 2], None).items()})
    buffer.end_episodes()
    add(buffer, 20)
    assert transitions_in(buffer) == {(10, 1, 11, 0.5)}


def test_a_final_row_is_not_drawn_even_when_it_is_all_that_is_left():
    buffer = ReplayBuffer(STEP, 1, 1, episodes="same_step")
    add(buffer, 10, terminated=True, final_observation=11)
    assert buffer.gather_all()[0]["observation"].tolist() == [[11]]
    with pytest.raises(NotEnoughDataError):
        buffer.get_batch(1)


@pytest.mark.parametrize("layout", ["same_step", "transitions"])
def test_fields_can_have_other_names_and_truncated_can_be_absent(layout):
    names = Episodes(
        layout,
        observation="s",
        reward="out.r",
        terminated="out.done",
        truncated=None,
        next_observation="s2",
    )
    spec = {"s": (NUMBER,), "out": {"r": NUMBER, "done": FLAG}}
    steps = {"s": ([1, 2, 3],), "out": {"r": [4, 8, 16], "done": [False, False, True]}}
    final = (4,)
    if layout == "transitions":
        spec["s2"] = (NUMBER,)
        steps["s2"] = ([2, 3, 4],)
        final = None
    transforms = [FrameStack("s", 2), NStep(2, 0.5)]
    buffer = ReplayBuffer(spec, 1, episodes=names, transforms=transforms, seed=0)
    buffer.add_episode(steps, final_observation=final)
    batch, _ = buffer.get_batch(100)
    assert batch["out"]["r"].dtype is torch.float32
    assert distinct(batch["s"][0], batch["out"]["r"], batch["s2"][0], batch["discount"]) == {
        ((1, 1), 8, (2, 3), 0.25),
        ((1, 2), 16, (3, 4), 0),
        ((2, 3), 16, (3, 4), 0),
    }


def without_final_observations(*transforms):
    """A time limit ends 1 2 3, and 4 5 terminates. The reward is ten times the observation."""
    buffer = ReplayBuffer(STEP, 1, 8, episodes="no_final", transforms=transforms, seed=0)
    for seen, ending in [([1, 2, 3], "truncated"), ([4, 5], "terminated")]:
        steps = episode(seen, [10 * each for each in seen], ending)
        buffer.extend({name: np.array(values)[None] for name, values in steps.items()})
    return buffer


def test_in_no_final_every_row_is_a_step(engine_name):
    batch, info = without_final_observations(EpisodeReturn(0.5)).get_batch(200)
    returns = {(1, 27.5), (2, 35), (3, 30), (4, 65), (5, 50)}
    assert distinct(batch["observation"], batch["discounted_return"]) == returns
    assert info.mask.all()


def test_in_no_final_n_steps_bootstrap_from_the_last_row_and_never_past_it(engine_name):
    batch, _ = without_final_observations(EpisodeReturn(1), NStep(3, 0.5)).get_batch(200)
    names = "observation", "reward", "discount", "next_observation", "discounted_return"
    assert distinct(*map(batch.get, names)) == {
        (1, 20, 0.25, 3, 60),
        (2, 20, 0.5, 3, 50),
        (4, 65, 0, 5, 90),
        (5, 50, 0, 5, 50),
    }
