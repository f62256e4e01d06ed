"""PettingZoo's parallel envs, with one env for each agent."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from mpe2 import simple_adversary_v3, simple_spread_v4

from alfbuf.envs import SharedVectorEnv
from alfbuf.errors import WorkerError
from tests.envs.toys import Duel


def spread():
    return simple_spread_v4.parallel_env(max_cycles=4)


def stacked(results):
    return np.array([result[f"agent_{index}"] for result in results for index in range(3)])


@pytest.mark.parametrize("mode", AutoresetMode)
def test_it_matches_the_games_played_directly(mode):
    games = [spread(), spread()]
    rng = np.random.default_rng(0)
    with SharedVectorEnv([spread] * 2, 2, autoreset_mode=mode) as envs:
        assert envs.num_envs == 6
        firsts = [game.reset(seed=seed)[0] for game, seed in zip(games, [5, 8], strict=True)]
        np.testing.assert_array_equal(envs.reset(seed=5)[0], stacked(firsts))
        for step in range(1, 11):
            actions = rng.integers(5, size=(2, 3))
            results = [
                game.step(dict(zip(game.agents, own, strict=True)))[:4]
                for game, own in zip(games, actions, strict=True)
            ]
            wanted = [stacked(column) for column in zip(*results, strict=True)]
            *got, info = envs.step(actions.flatten())
            if step % 4 == 0:
                assert got[3].all()
                if mode is AutoresetMode.SAME_STEP:
                    first = got[0]
                    got[0] = np.stack(info["final_obs"])
                elif mode is AutoresetMode.NEXT_STEP:
                    first = envs.step([0] * 6)[0]
                else:
                    first = envs.reset(options={"reset_mask": got[3]})[0]
                np.testing.assert_array_equal(first, stacked(game.reset()[0] for game in games))
            for pair in zip(got, wanted, strict=True):
                np.testing.assert_array_equal(*pair)
        envs.set_attr("max_cycles", 2)
        envs.reset()
        assert [envs.step([0] * 6)[3].all() for _ in range(2)] == [False, True]


def test_an_agent_that_leaves_early_ends_its_episode_once_with_the_others():
    with SharedVectorEnv([Duel]) as envs:
        envs.reset()
        results = [envs.step([4, 5]) for _ in range(4)]
        with pytest.raises(WorkerError, match=r"(?s)envs 0 to 1.*all of a game's agents"):
            envs.reset(options={"reset_mask": np.array([True, False])})
    observation, reward, terminated, truncated, infos = zip(*results, strict=True)
    assert np.array(observation).T.tolist() == [[1, 1, 1, 0], [1, 2, 3, 0]]
    assert np.array(reward).T.tolist() == [[4, 0, 0, 0], [5, 5, 5, 0]]
    assert np.argwhere(terminated).tolist() == [[2, 0]]
    assert np.argwhere(truncated).tolist() == [[2, 1]]
    assert (infos[1]["time"][1], infos[1]["_time"].tolist()) == (2, [False, True])


@pytest.mark.parametrize(
    ("env_fn", "message"),
    [(simple_spread_v4.env, "takes turns"), (simple_adversary_v3.parallel_env, "has spaces")],
)
def test_games_that_do_not_fit_are_refused(env_fn, message):
    with pytest.raises(WorkerError, match=message):
        SharedVectorEnv([env_fn])


class Scripted(Duel):
    """`cast[t]` is in the game at time t. Every agent but those in `blind` sees ``20 + t``."""

    possible_agents = ("early", "late")

    def __init__(self, cast, blind=()):
        self.cast = cast
        self.blind = blind

    def observation_space(self, agent):
        return spaces.Discrete(99)

    def reset(self, seed=None, options=None):
        self.time = 0
        self.agents = self.cast[0]
        return dict.fromkeys(self.agents, 20), {}

    def step(self, actions):
        self.time += 1
        self.agents = self.cast[self.time]
        seen = dict.fromkeys({*actions, *self.agents} - {*self.blind}, 20 + self.time)
        left = {agent: agent not in self.agents for agent in seen}
        return seen, dict.fromkeys(seen, 1.0), left, dict.fromkeys(seen, False), {}


BOTH = ["early", "late"]


@pytest.mark.parametrize(
    ("game", "message"),
    [
        (Scripted([["early"], ["early"], BOTH]), r"agents \['late'\] are not in the game"),
        (Scripted([BOTH, ["early"], BOTH]), "agent 'late' joined"),
        (Scripted([BOTH, BOTH, [*BOTH, "guest"]]), "agent 'guest' joined"),
        (Scripted([BOTH] * 3, blind=["late"]), "agent 'late' is in the game, but got no obs"),
    ],
)
def test_an_agent_whose_steps_would_be_made_up_is_refused_by_name(game, message):
    with SharedVectorEnv([lambda: game]) as envs, pytest.raises(WorkerError, match=message):
        envs.reset()
        envs.step([0, 0])
        envs.step([0, 0])
