"""A buffer takes its layout from the env, and refuses one that the env's steps do not have."""

import pickle

import gymnasium
import pytest
from gymnasium.vector import AutoresetMode

from alfbuf import ReplayBuffer, TensorSpec, nest
from alfbuf.envs import SharedVectorEnv, step_spec
from alfbuf.errors import InvalidValueError
from alfbuf.replay import Episodes, NStep

NEXT = AutoresetMode.NEXT_STEP
SAME = AutoresetMode.SAME_STEP
DISABLED = AutoresetMode.DISABLED


class Counter(gymnasium.Env):
    """It counts from 0 to 3, so each true transition adds 1."""

    observation_space = gymnasium.spaces.Discrete(4)
    action_space = gymnasium.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self.count, {}

    def step(self, action):
        self.count += 1
        return self.count, 1.0, False, self.count == 3, {}


def vector(mode, kind=gymnasium.vector.SyncVectorEnv, **options):
    return kind([Counter] * 2, autoreset_mode=mode, **options)


EDITS = [
    lambda spec: spec,
    lambda spec: spec | {"latent": TensorSpec((4,))},
    lambda spec: {**spec},
    lambda spec: nest.map_structure(lambda leaf: leaf, spec),
    lambda spec: pickle.loads(pickle.dumps(spec)),
]


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize(
    ("mode", "layout", "right"),
    [
        (SAME, "next_step", "same_step"),
        (DISABLED, "next_step", "same_step"),
        (NEXT, "same_step", "next_step"),
        (NEXT, Episodes("no_final"), "next_step"),
        (NEXT, "transitions", "next_step"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(mode, layout, right, edit):
    envs = vector(mode)
    with pytest.raises(InvalidValueError, match=f"episodes='{right}'.*check_layout=False"):
        ReplayBuffer(edit(step_spec(envs)), 2, episodes=layout)
    assert ReplayBuffer(edit(step_spec(envs, check_layout=False)), 2, episodes=layout).episodes


@pytest.mark.parametrize("mode", [NEXT, SAME])
@pytest.mark.parametrize("is_ours", [False, True])
def test_the_envs_pick_a_layout_that_gives_true_transitions(mode, is_ours):
    envs = vector(mode, SharedVectorEnv, num_workers=0) if is_ours else vector(mode)
    envs = gymnasium.vector.VectorWrapper(envs)
    vector(SAME if mode is NEXT else NEXT)  # which overwrites the metadata of all Counters
    buffer = ReplayBuffer(step_spec(envs), 2, episodes=envs, transforms=[NStep(1, 0.9)])
    observation, _ = envs.reset()
    for _ in range(12):
        step = {"observation": observation, "action": [0, 0]}
        observation, reward, terminated, truncated, infos = envs.step(step["action"])
        step |= {"reward": reward, "terminated": terminated, "truncated": truncated}
        buffer.add_batch(step, final_observation=infos.get("final_obs"))
    envs.close()
    batch, _ = next(buffer.batches(100))
    assert (batch["next_observation"] - batch["observation"] == 1).all()
    assert set(batch["observation"].tolist()) == {0, 1, 2}


def test_a_single_env_picks_same_step():
    assert ReplayBuffer(step_spec(Counter()), 1, episodes=Counter()).episodes.layout == "same_step"


def test_a_single_env_that_resets_itself_picks_next_step():
    env = gymnasium.Wrapper(gymnasium.wrappers.Autoreset(Counter()))
    assert ReplayBuffer(step_spec(env), 1, episodes=env).episodes.layout == "next_step"
    with pytest.raises(InvalidValueError, match="episodes='next_step'"):
        ReplayBuffer(step_spec(env), 1, episodes="same_step")


def test_the_spec_is_otherwise_a_plain_one_and_a_buffers_own_fits_any_layout():
    spec = step_spec(vector(NEXT))
    assert spec == step_spec(Counter()) == spec
    assert {spec["terminated"]} == {TensorSpec((), "bool")}
    assert spec["terminated"].replace(shape=(2,)) == TensorSpec((2,), "bool")
    buffer = ReplayBuffer(spec, 2, episodes="next_step")
    assert ReplayBuffer(buffer.data_spec, 2, episodes="no_final").data_spec == spec
