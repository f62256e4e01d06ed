"""Hindsight, worked by hand. An episode that starts at k achieves the goals k + 1, k + 2, ..."""

import gymnasium
import numpy as np
import pytest
import torch

from alfbuf import RaggedSpec, ReplayBuffer, TensorSpec, TextSpec, nest, spec_like
from alfbuf.envs import step_spec
from alfbuf.errors import InvalidValueError
from alfbuf.replay import EpisodeReturn, FrameStack, GoalEnvReward, Hindsight, NStep
from tests.replay.helpers import NUMBER, STEP, assert_frequencies, distinct, episode

STORED_GOAL = -1
STORED_REWARD = -5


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
        rows["reward"] = np.full(steps, STORED_REWARD, "f4")
        final = observe(achieved[-1] + 1)
        if layout == "transitions":
            rows["next_observation"] = observe(achieved + 1)
            final = None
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
        (0, 2, 2, True, 0.5, 0, 0.5),
        (0, 3, 2, False, 0, 0.25, 0.25),
        (1, 2, 2, True, 1, 0, 1),
        (1, 3, 3, True, 0.5, 0, 0.5),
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


def first_goal(achieved, desired, rng):
    return achieved


@pytest.mark.parametrize("fields", [None, ["observation.achieved_goal"]])
@pytest.mark.parametrize("later", [[], [NStep(2, 0.5)]], ids=repr)
def test_a_window_ends_where_it_reaches_its_new_goal(engine_name, layout, later, fields):
    hindsight = Hindsight(torch.eq, first_goal, 1, terminated_fn=torch.eq)
    buffer = holding(layout, hindsight, *later, firsts=(0, 10))
    _, info = buffer.read(0, 0, 6, fields=fields)
    its_own = 3 if layout == "transitions" else 4  # the rows of the first episode
    assert info.mask.tolist() == [True] + [False] * (its_own - 1) + [True] * (6 - its_own)
    assert info.is_last.tolist() == [True, False, False, False, False, layout == "transitions"]
    _, info = buffer.read(0, 1, 3, boundary="pad", burn_in=2, fields=fields)
    assert info.mask.tolist() == info.is_last.tolist() == [False, False, True, False, False]
    assert buffer.get_episode(0, 0, fields=fields)[1].mask.sum() == 1
    assert buffer.read(0, 0, fields=fields)[1].is_last


def ending_in_a_termination(hindsight):
    buffer = holding("same_step", hindsight, NStep(1, 0.5))
    steps = episode([7, 8], [0, 1]) | {"observation": plain_goals(np.array([7, 8]))}
    buffer.add_episode(steps, final_observation=plain_goals(9))
    return buffer


class OwnBind(Hindsight):
    def bind(self, read, rows, rng):
        return super().bind(read, rows, rng)


@pytest.mark.parametrize("fields", [None, ["terminated"]])
@pytest.mark.parametrize("kind", [Hindsight, OwnBind])
def test_a_termination_gets_no_new_goal_unless_its_cause_is_known(engine_name, kind, fields):
    buffer = ending_in_a_termination(kind(torch.eq, fraction=1))
    with pytest.raises(InvalidValueError, match=r'position 5 of env 0.*terminated_fn="keep"'):
        buffer.read(0, 5, fields=fields)
    with pytest.raises(InvalidValueError, match="terminated_fn"):
        buffer.get_batch(100, fields=fields)
    assert not buffer.read(0, [0, 1, 2], fields=fields)[0]["terminated"].any()
    buffer.transforms[0].fraction = 0
    assert buffer.read(0, 5, fields=fields)[0]["terminated"]


def test_endings_that_have_nothing_to_do_with_goals_are_kept():
    buffer = ending_in_a_termination(Hindsight(torch.eq, far_goal, 1, terminated_fn="keep"))
    batch, _ = buffer.read(0, [4, 5])
    assert goals_of(batch)[1].tolist() == [799, 899]
    assert (batch["terminated"].tolist(), batch["discount"].tolist()) == ([False, True], [0.5, 0])


def test_a_subclass_reads_its_anchors_goal_from_every_row_of_a_window(layout):
    buffer = holding(layout, OwnBind(torch.eq, first_goal, 1))
    assert goals_of(buffer.read(0, 1, 2, burn_in=1)[0])[1].tolist() == [2, 2, 2]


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


class Costly(gymnasium.Env):
    def compute_reward(self, achieved_goal, desired_goal, infos):
        self.infos = infos
        return (achieved_goal == desired_goal) - np.array([info.get("cost", 0) for info in infos])


def with_infos(reward_fn, spec, infos, earlier=(), later=()):
    """Two steps, of which the second reaches the final goal."""
    spec = STEP | {"observation": {"achieved_goal": NUMBER, "desired_goal": NUMBER}} | spec
    transforms = [*earlier, Hindsight(reward_fn, "final", 1), *later]
    buffer = ReplayBuffer(spec, 1, episodes="same_step", transforms=transforms)
    steps = episode([0, 1], ending="truncated") | {"observation": plain_goals(np.arange(2))}
    buffer.add_episode(steps | infos, final_observation=plain_goals(2))
    return buffer


COST = TensorSpec(())
COSTS = [0.25, 0.5]


@pytest.mark.parametrize("spec", [{"info": {"cost": COST}}, {"info.cost": COST}])
def test_an_envs_compute_reward_gets_the_stored_infos(engine_name, spec):
    parts = GoalEnvReward(Costly()), spec, {"info.cost": COSTS}
    assert with_infos(*parts).read(0, [0, 1])[0]["reward"].tolist() == [-0.25, 0.5]
    summed = with_infos(*parts, later=[NStep(2, 1)])
    assert summed.read(0, [0, 1])[0]["reward"].tolist() == [0.25, 0.5]
    with pytest.raises(InvalidValueError, match="Hindsight before FrameStack"):
        with_infos(*parts, earlier=[FrameStack("info", 2)])


def test_infos_may_have_another_path_and_hold_any_kind_of_field():
    kinds = {"cost": TensorSpec((), "bfloat16"), "at": {"room": TextSpec()}, "hits": RaggedSpec(())}
    infos = {"cost": COSTS, "at": {"room": ["hall", "attic"]}, "hits": [[1, 2], []]}
    env = Costly()
    buffer = with_infos(GoalEnvReward(env, "more"), {"more": kinds}, {"more": infos})
    assert buffer.read(0, [1, 0])[0]["reward"].tolist() == [0.5, -0.25]
    found = [(info["at"], info["hits"].tolist()) for info in env.infos]
    assert found == [({"room": "attic"}, []), ({"room": "hall"}, [1, 2])]


@pytest.mark.parametrize("path", ["cost", "info.time"])
def test_an_info_that_the_reward_asks_for_must_be_stored(path):
    stored = {path: COST}, {path: COSTS}
    with pytest.raises(InvalidValueError, match=r"asks for 'cost'.*info=None"):
        with_infos(GoalEnvReward(Costly()), *stored).get_batch(2)
    buffer = with_infos(GoalEnvReward(Costly(), info=None), *stored)
    assert buffer.read(0, [0, 1])[0]["reward"].tolist() == [0, 1]


@pytest.mark.parametrize(
    "cost_in", [lambda info: info["cost"] if info else 0, lambda info: info.copy().get("cost", 0)]
)
def test_so_must_one_that_it_tests_or_copies_first(cost_in):
    env = gymnasium.Env()
    env.compute_reward = lambda achieved, desired, infos: -np.array([*map(cost_in, infos)])
    with pytest.raises(InvalidValueError, match="asks for 'cost'"):
        with_infos(GoalEnvReward(env), {}, {}).get_batch(2)
