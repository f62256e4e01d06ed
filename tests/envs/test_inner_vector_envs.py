"""Vector envs, made by a factory, that keep to other conventions than gymnasium's own."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from alfbuf import ReplayBuffer, TensorSpec
from alfbuf.collect import RolloutSampler
from alfbuf.envs import SharedVectorEnv, step_spec
from alfbuf.replay import NStep

SAME_STEP = AutoresetMode.SAME_STEP
BOX = spaces.Box(0, 99, (2,))
FINALS = [[10.0, 11.0], [20.0, 21.0]]


class Simulator(VectorEnv):
    """Two envs that speak tensors. Every step truncates the second, and gives `info`."""

    num_envs = 2
    single_action_space = spaces.Discrete(2)

    def __init__(self, info, space=BOX):
        self.info = info
        self.single_observation_space = space
        self.metadata = {"autoreset_mode": SAME_STEP}

    def reset(self, *, seed=None, options=None):
        zeros = torch.zeros(2, 2)
        space = self.single_observation_space
        if isinstance(space, spaces.Dict):
            return dict.fromkeys(space, zeros), {}
        return (zeros, zeros) if isinstance(space, spaces.Tuple) else zeros, {}

    def step(self, actions):
        flags = torch.tensor([[False, False], [False, True]])
        return self.reset()[0], torch.ones(2), flags[0], flags[1], self.info


def info_after_a_step(info, space=BOX):
    with SharedVectorEnv([lambda: Simulator(info, space)], autoreset_mode=SAME_STEP) as envs:
        envs.reset()
        return envs.step([0, 0])[4]


def test_each_env_gets_its_own_part_of_any_kind_of_batch():
    info = info_after_a_step(
        {
            "success": torch.tensor([False, True]),
            "cost": torch.tensor([0.5, 1.5], dtype=torch.bfloat16, requires_grad=True),
            "log": {"pose": torch.tensor(FINALS)},
            "names": ["left", "right"],
            "score": torch.tensor([7, 8]),
            "_score": torch.tensor([False, True]),
            "gravity": np.array([0.0, 0.0, -9.8]),
            "time": 3,
        }
    )
    assert (info["success"].dtype, info["success"].tolist()) == (bool, [False, True])
    assert info["cost"].tolist() == [0.5, 1.5]
    assert info["log"]["pose"].tolist() == FINALS
    assert info["names"].tolist() == ["left", "right"]
    assert (info["score"].tolist(), info["_score"].tolist()) == ([0, 8], [False, True])
    assert info["gravity"].tolist() == [[0.0, 0.0, -9.8]] * 2
    assert info["time"].tolist() == [3, 3]


def test_infos_as_a_list_of_dicts():
    info = info_after_a_step([{}, {"score": 8}])
    assert (info["score"].tolist(), info["_score"].tolist()) == ([0, 8], [False, True])


@pytest.mark.parametrize(
    ("space", "batch", "wanted"),
    [
        (BOX, torch.tensor(FINALS), FINALS[1]),
        (BOX, tuple(np.array(FINALS)), FINALS[1]),
        (spaces.Dict(arm=BOX), {"arm": torch.tensor(FINALS)}, {"arm": FINALS[1]}),
        (spaces.Tuple([BOX, BOX]), (torch.tensor(FINALS), np.ones((2, 2))), (FINALS[1], [1, 1])),
    ],
)
def test_only_the_env_that_ended_gets_a_final_observation_and_it_is_its_own(space, batch, wanted):
    info = info_after_a_step({"final_obs": batch}, space)
    assert info["_final_obs"].tolist() == [False, True]
    np.testing.assert_equal(info["final_obs"][1], wanted)


def idle(observation, is_first, env_ids):
    return torch.zeros(len(env_ids), dtype=torch.int64), {}


def test_a_rollout_holds_each_envs_own_tensor_infos():
    info = {"success": torch.tensor([False, True]), "final_obs": torch.tensor(FINALS)}
    spec = {"success": TensorSpec((), torch.bool)}
    with RolloutSampler([lambda: Simulator(info)], idle, 2, info_spec=spec) as sampler:
        rollout = sampler.collect()
    assert rollout.steps["info"]["success"].tolist() == [[False, False], [True, True]]
    assert rollout.final_observation.tolist() == [FINALS[1]] * 2


@pytest.fixture
def breakout(monkeypatch):
    monkeypatch.setattr(VectorEnv, "metadata", {})  # ale-py writes its mode to the class's dict
    return functools.partial(AtariVectorEnv, "breakout", 2, num_threads=1, stack_num=1)


def test_an_atari_step_that_ends_an_episode_keeps_its_info(breakout):
    def make():
        return breakout(autoreset_mode=SAME_STEP, noop_max=0, max_num_frames_per_episode=12)

    spec = {"lives": TensorSpec((), torch.int64)}
    with RolloutSampler([make], idle, 8, info_spec=spec) as sampler:
        steps = sampler.collect().steps
    assert steps["truncated"].any()
    assert steps["info"]["lives"].tolist() == [[5] * 8] * 2  # no ball is lost in 12 frames


def test_the_manuals_way_with_lost_lives_loses_no_step(breakout):
    page = (Path(__file__).parents[2] / "docs/episodes.md").read_text()
    manual = {}
    exec(re.search(r"def add_atari_step.*?(?=```)", page, re.S)[0], manual)
    options = {"life_loss_info": True, "noop_max": 0, "max_num_frames_per_episode": 140}
    envs = breakout(autoreset_mode=SAME_STEP, img_height=20, img_width=20, **options)
    spec = step_spec(envs) | {"id": TensorSpec((), torch.int64)}
    buffer = ReplayBuffer(spec, 2, episodes="same_step", transforms=[NStep(1, 0.5)], seed=0)
    observation, _ = envs.reset(seed=0)
    expected = {}
    action = np.array([1, 0])
    for time in range(45):
        reached, reward, terminated, truncated, infos = envs.step(action)
        step = {"observation": observation, "action": action, "id": [2 * time, 2 * time + 1]}
        step |= {"reward": reward, "terminated": terminated, "truncated": truncated}
        manual["add_atari_step"](buffer, step, reached, infos)
        for env in range(2):
            after = infos["final_obs"][env] if truncated[env] else reached[env]
            expected[2 * time + env] = (0.0 if terminated[env] else 0.5, after.tobytes())
        observation = reached
    buffer.end_episodes()
    batch, _ = buffer.get_batch(3000)
    found = zip(batch["id"], batch["discount"], batch["next_observation"].numpy(), strict=True)
    del expected[88], expected[89]  # what followed the last steps was never added
    assert {int(id_): (float(d), after.tobytes()) for id_, d, after in found} == expected
    assert batch["terminated"].any() and batch["truncated"].any()


def test_each_atari_env_gets_its_own_seed(breakout):
    """The seed sets how many no-ops start an episode, which `episode_frame_number` shows."""
    oracle = breakout()
    first, second, third = (
        oracle.reset(seed=seed)[1]["episode_frame_number"][0] for seed in (5, 6, 9)
    )
    assert len({first, second, third}) == 3

    with SharedVectorEnv([breakout]) as envs:
        assert envs.reset(seed=[5, 9])[1]["episode_frame_number"].tolist() == [first, third]
        assert envs.reset(seed=[None, 5])[1]["episode_frame_number"][1] == first
        _, info = envs.reset(seed=5, options={"reset_mask": np.array([False, True])})
    assert info["episode_frame_number"][1] == second
    assert info["_episode_frame_number"].tolist() == [False, True]
