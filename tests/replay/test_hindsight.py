"""Hindsight, worked by hand. An episode that starts at k achieves the goals k + 1, k + 2, ..."""

import gymnasium
import numpy as np
import pytest
import torch

from alfbuf import ReplayBuffer, nest, spec_like
from alfbuf.envs import step_spec
from alfbuf.errors import InvalidValueError
from alfbuf.replay import EpisodeReturn, GoalEnvReward, Hindsight, NStep
from tests.replay.helpers import assert_frequencies, distinct, episode

STORED_GOAL, STORED_REWARD = -1, -5


@pytest.fixture(params=["next_step", "same_step", "transitions"])
def layout(request):
    return request.param


def plain_goals(achieved):
    return {"achieved_goal": achieved, "desired_goal": np.full_like(achieved, STORED_GOAL)}


def holding(layout, *transforms, firsts=(0,), steps=3, max_length=32, observe=plain_goals):
    buffer = None
    for first in firsts:
        achieved = np.arange(first, first + steps)
        rows = episode(achieved, ending="truncated") | {"observation": observe(achieved)}
        rows["reward"], final = np.full(steps, STORED_REWARD, "f4"), observe(achieved[-1] + 1)
        if layout == "transitions":
            rows["next_observation"], final = observe(achieved + 1), None
        if buffer is None:
            spec = spec_like(nest.map_structure(lambda leaf: leaf[0], rows))
            buffer = ReplayBuffer(
                spec, 1, max_length, episodes=layout, transforms=transforms, seed=0
            )
        buffer.add_episode(rows, final_observation=final)
    return buffer


def goals_of(batch):
    return batch["observation"]["achieved_goal"], batch["observation"]["desired_goal"]


def far_goal(achieved, desired, rng):
    return 100 * achieved + desired


@pytest.mark.parametrize(
    ("strategy", "fraction", "goals"),
    [
        ("future", 1, [{1: 2, 2: 2, 3: 2}, {2: 3, 3: 3}, {3: 6}]),
        ("final", 1, [{3: 1}] * 3),
        ("episode", 1, [{1: 1, 2: 1, 3: 1}] * 3),
        (far_goal, 1, [{99: 1}, {199: 1}, {299: 1}]),
        ("final", 0.8, [{3: 4, STORED_GOAL: 1}] * 3),
        ("final", 0, [{STORED_GOAL: 1}] * 3),
        ({"final": 3, "future": 0, far_goal: 1}, 1, [{3: 3, g: 1} for g in (99, 199, 299)]),
        ({"episode": 3, "final": 1}, 0.5, [{1: 1, 2: 1, 3: 2, STORED_GOAL: 4}] * 3),
    ],
)
def test_how_often_each_goal_comes(layout, strategy, fraction, goals):
    batch, _ = holding(layout, Hindsight(torch.sub, strategy, fraction)).get_batch(10_000)
    achieved, desired = goals_of(batch)
    wanted = {(t, goal): weight for t in range(3) for goal, weight in goals[t].items()}
    assert_frequencies([*zip(achieved.tolist(), desired.tolist(), strict=True)], wanted)
    rewards = torch.where(desired == STORED_GOAL, STORED_REWARD, achieved + 1 - desired)
    assert batch["reward"].tolist() == rewards.tolist()


def test_a_goal_from_a_wrapped_episode_is_its_own_and_later(layout):
    hindsight = Hindsight(torch.eq, fraction=1)
    buffer = holding(layout, hindsight, firsts=(100, 200), steps=8, max_length=12)
    before = buffer.gather_all()[0]
    oldest = 104 if layout == "transitions" else 106
    assert distinct(*goals_of(buffer.get_batch(3000)[0])) == {
        (at, goal)
        for first, end in [(oldest, 108), (200, 208)]
        for at in range(first, end)
        for goal in range(at + 1, end + 1)
    }
    torch.testing.assert_close(buffer.gather_all()[0], before)


def test_reaching_the_new_goal_ends_the_sum_and_the_bootstrap(layout):
    hindsight = Hindsight(torch.eq, fraction=1, terminated_fn=torch.eq)
    batch, _ = holding(layout, hindsight, EpisodeReturn(0.5), NStep(2, 0.5)).get_batch(500)
    following = batch["next_observation"]
    assert torch.equal(following["desired_goal"], goals_of(batch)[1])
    columns = [batch[name] for name in ("terminated", "reward", "discount", "discounted_return")]
    assert distinct(*goals_of(batch), following["achieved_goal"], *columns) == {
        (0, 1, 1, True, 1, 0, 1),
        (0, 2, 2, False, 0.5, 0, 0.5),
        (0, 3, 2, False, 0, 0.25, 0.25),
        (1, 2, 2, True, 1, 0, 1),
        (1, 3, 3, False, 0.5, 0, 0.5),
        (2, 3, 3, True, 1, 0, 1),
    }


@pytest.mark.parametrize(("old_goal", "expected"), [(8, (0, False, 0.5)), (9, (0, True, 0))])
def test_under_a_new_goal_a_success_is_no_ending_and_a_failure_still_is(old_goal, expected):
    buffer = holding("same_step", Hindsight(torch.eq, far_goal, 1, torch.eq), NStep(1, 0.5))
    buffer.clear()
    observation = {"achieved_goal": 7, "desired_goal": old_goal}
    step = {"observation": observation, "reward": 1, "terminated": True, "truncated": False}
    buffer.add(step, final_observation=plain_goals(8))
    batch, _ = buffer.get_batch(5)
    assert distinct(batch["reward"], batch["terminated"], batch["discount"]) == {expected}


def test_a_window_has_one_goal_and_another_episode_in_it_keeps_its_own():
    buffer = holding("transitions", Hindsight(torch.sub, "final", 1), firsts=(0, 10), steps=2)
    batch, _ = buffer.get_batch(100, 2, burn_in=1)
    assert distinct(*goals_of(batch), batch["reward"]) == {
        ((0, 1, 10), (2, 2, STORED_GOAL), (-1, 0, STORED_REWARD)),
        ((1, 10, 11), (STORED_GOAL, 12, 12), (STORED_REWARD, -1, 0)),
    }


def nested_goals(achieved):
    def pose(value):
        return {"xy": np.stack([value, -value], -1), "angle": (value / 2).astype("f4")}

    stored = np.full_like(achieved, STORED_GOAL)
    return {"is": pose(achieved), "wants": pose(stored), "view": 10 * achieved, "aim": stored}


def with_extra_goals(strategy):
    def reward(achieved, desired):
        return (achieved["xy"] - desired["xy"])[:, 0] + desired["angle"]

    paths = {"achieved_goal": "observation.is", "desired_goal": "observation.wants"}
    return Hindsight(
        reward, strategy, 1, extra_goals={"observation.aim": "observation.view"}, **paths
    )


def test_nested_and_extra_goals_come_from_one_step(layout):
    buffer = holding(layout, with_extra_goals("future"), NStep(1, 1), steps=2, observe=nested_goals)
    batch, _ = buffer.get_batch(100)
    for seen in (batch["observation"], batch["next_observation"]):
        goal = seen["wants"]["xy"], seen["wants"]["angle"], seen["aim"]
        assert distinct(batch["observation"]["view"], *goal, batch["reward"]) == {
            (0, (1, -1), 0.5, 10, 0.5),
            (0, (2, -2), 1, 20, 0),
            (10, (2, -2), 1, 20, 1),
        }


def test_a_sampler_gives_extra_goals_by_path_once_for_each_anchor(layout):
    def sampler(achieved, desired, rng):
        return {
            "observation.wants": achieved,
            "observation.aim": rng.permutation(len(desired["xy"])),
        }

    buffer = holding(layout, with_extra_goals(sampler), observe=nested_goals)
    seen = buffer.get_batch(20, 2, boundary="within")[0]["observation"]
    assert distinct(seen["aim"]) == {(aim, aim) for aim in range(20)}
    assert (seen["wants"]["xy"][..., 0] == seen["is"]["xy"][:, :1, 0] + 1).all()


@pytest.mark.parametrize(
    ("hindsight", "observe", "message"),
    [
        (Hindsight(lambda achieved, desired: 0.0), plain_goals, r"reward_fn.*\(4,\).*\(\)"),
        (Hindsight(torch.eq, terminated_fn=torch.sub), plain_goals, "terminated_fn.*bool"),
        (Hindsight(torch.eq, lambda a, d, rng: a[:1]), plain_goals, "sampler.*desired_goal.*shape"),
        (with_extra_goals(lambda a, d, rng: a), nested_goals, "dict with the keys"),
    ],
)
def test_a_wrong_result_of_a_users_function_is_named(hindsight, observe, message):
    with pytest.raises(InvalidValueError, match=message):
        holding("same_step", hindsight, observe=observe).get_batch(4)


class Walk(gymnasium.Env):
    """A walk on a plane, with the interface of gymnasium's goal envs."""

    action_space = gymnasium.spaces.Box(-1, 1, (2,))
    observation_space = gymnasium.spaces.Dict(
        dict.fromkeys(["achieved_goal", "desired_goal"], gymnasium.spaces.Box(-9, 9, (2,)))
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.uniform(-1, 1, (2, 2)).astype("f4")
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action):
        self.place = self.place + action
        reward = self.compute_reward(self.place[None], self.goal[None], [{}])[0]
        return {"achieved_goal": self.place, "desired_goal": self.goal}, reward, False, False, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        assert isinstance(achieved_goal, np.ndarray) and len(info) == len(achieved_goal)
        return -np.linalg.norm(achieved_goal - desired_goal, axis=-1).astype(float)


def test_an_envs_compute_reward_is_found_through_its_wrappers():
    envs = gymnasium.vector.SyncVectorEnv([lambda: gymnasium.wrappers.TimeLimit(Walk(), 5)] * 2)
    transforms = [Hindsight(GoalEnvReward(envs.envs[0]), fraction=0.5), NStep(1, 0.9)]
    buffer = ReplayBuffer(step_spec(envs), 2, episodes="next_step", transforms=transforms, seed=0)
    observation, _ = envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(20):
        action = envs.action_space.sample()
        following, reward, terminated, truncated, _ = envs.step(action)
        step = {"observation": observation, "action": action, "reward": reward}
        buffer.add_batch(step | {"terminated": terminated, "truncated": truncated})
        observation = following
    batch, _ = buffer.get_batch(500)
    achieved, desired = goals_of(batch)
    torch.testing.assert_close(batch["reward"], -(achieved + batch["action"] - desired).norm(dim=1))
    # Half are relabelled, and those with their own next goal in (1 + 1/2 + ... + 1/5) / 5 of cases.
    assert (batch["reward"] == 0).float().mean() == pytest.approx(0.228, abs=0.08)
    with pytest.raises(InvalidValueError, match="compute_reward"):
        GoalEnvReward(gymnasium.make("CartPole-v1"))
