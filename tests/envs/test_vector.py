"""SharedVectorEnv against gymnasium's SyncVectorEnv, and the rest of its interface."""

import multiprocessing
import os

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from alfbuf import ReplayBuffer, errors
from alfbuf.envs import SharedVectorEnv, step_spec
from alfbuf.envs.channel import SLOT_BYTES
from tests.envs.toys import Counter, Echo, assert_same, nested_space


class FloatProb(gymnasium.Wrapper):
    """FrozenLake's reset gives `prob` as an int, to which gymnasium rounds the other envs'."""

    def reset(self, **arguments):
        observation, info = super().reset(**arguments)
        return observation, {"prob": float(info["prob"])}


TAXI = next(name for name in gymnasium.registry if name.startswith("Taxi"))
FACTORIES = {
    "CartPole": lambda: gymnasium.make("CartPole-v1", max_episode_steps=15),
    "Pendulum": lambda: gymnasium.make("Pendulum-v1", max_episode_steps=7),
    "FrozenLake": lambda: FloatProb(gymnasium.make("FrozenLake-v1")),
    "Blackjack": lambda: gymnasium.make("Blackjack-v1"),
    "Taxi": lambda: gymnasium.make(TAXI, max_episode_steps=9),
    "nested": lambda: Echo(nested_space()),
}


def play_both(shared, oracle, mode, steps=40, seed=3):
    assert_same(shared.reset(seed=seed), oracle.reset(seed=seed))
    oracle.action_space.seed(0)
    endings = 0
    for _ in range(steps):
        actions = oracle.action_space.sample()
        got = shared.step(actions)
        wanted = oracle.step(actions)
        for result in (got, wanted):
            result[4].get("episode", {}).pop("t", None)  # wall-clock time
        assert_same(got, wanted)
        ended = wanted[2] | wanted[3]
        endings += ended.sum()
        if mode is AutoresetMode.DISABLED and ended.any():
            assert_same(*(envs.reset(options={"reset_mask": ended}) for envs in (shared, oracle)))
    assert endings


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("name", FACTORIES)
@pytest.mark.parametrize("workers", [2, 0], ids=["workers", "no_workers"])
def test_it_matches_sync_vector_env(name, mode, workers):
    env_fns = [FACTORIES[name]] * 5
    oracle = SyncVectorEnv(env_fns, autoreset_mode=mode)
    with SharedVectorEnv(env_fns, workers, autoreset_mode=mode) as envs:
        assert isinstance(envs, VectorEnv)
        for attribute in ("observation_space", "action_space", "single_action_space", "metadata"):
            assert getattr(envs, attribute) == getattr(oracle, attribute)
        play_both(envs, oracle, mode)


def wrap(envs, mode):
    envs = wrappers.vector.RecordEpisodeStatistics(wrappers.vector.ClipAction(envs))
    if mode is AutoresetMode.NEXT_STEP:  # the only mode that these support
        envs = wrappers.vector.NormalizeObservation(wrappers.vector.FlattenObservation(envs))
    return wrappers.vector.NormalizeReward(envs)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_it_matches_under_vector_wrappers(mode):
    env_fns = [FACTORIES["Pendulum"]] * 3
    with SharedVectorEnv(env_fns, 2, autoreset_mode=mode) as envs:
        play_both(wrap(envs, mode), wrap(SyncVectorEnv(env_fns, autoreset_mode=mode), mode), mode)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_masked_reset_takes_seeds_and_options_and_cancels_the_autoreset(mode):
    env_fns = [FACTORIES["nested"]] * 4
    oracle = SyncVectorEnv(env_fns, autoreset_mode=mode)
    oracle.action_space.seed(0)
    with SharedVectorEnv(env_fns, 3, autoreset_mode=mode.value) as envs:
        assert_same(envs.reset(seed=[7, 1, 7, 0]), oracle.reset(seed=[7, 1, 7, 0]))
        for step in range(20):
            actions = oracle.action_space.sample()
            result = oracle.step(actions)
            assert_same(envs.step(actions), result)
            options = {"reset_mask": result[2] | result[3] | (np.arange(4) == step % 4), "level": 2}
            seed = [step, None, 5, None]
            got = envs.reset(seed=seed, options=options)
            assert "reset_mask" in options
            assert_same(got, oracle.reset(seed=seed, options=options))


@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_envs_of_different_sizes_are_concatenated(mode):
    make = FACTORIES["nested"]
    env_fns = [
        lambda: SyncVectorEnv([make] * 3, autoreset_mode=mode),
        make,
        lambda: SharedVectorEnv([make] * 2, 1, autoreset_mode=mode),
    ]
    with SharedVectorEnv(env_fns, 2, autoreset_mode=mode) as envs:
        play_both(envs, SyncVectorEnv([make] * 6, autoreset_mode=mode), mode)
        envs.set_attr("tag", list("abcdef"))
        assert envs.get_attr("tag") == tuple("abcdef")


def test_a_natively_vectorized_env():
    def make():
        return gymnasium.make_vec("CartPole-v1", 3, vectorization_mode="vector_entry_point")

    with SharedVectorEnv([make]) as envs:
        oracle = make()
        assert_same(envs.reset(seed=1)[0], oracle.reset(seed=1)[0])
        for _ in range(30):
            got = envs.step([1, 1, 0])
            wanted = oracle.step(np.array([1, 1, 0]))
            for pair in zip(got[:4], wanted[:4], strict=True):
                np.testing.assert_array_equal(*pair)
        envs.set_attr("gravity", 1.5)
        assert envs.get_attr("gravity") == (1.5,) * 3
        with pytest.raises(errors.WorkerError, match="one 'gravity' for all"):
            envs.set_attr("gravity", [1, 2, 3])
        with pytest.raises(errors.InvalidValueError, match="all of the envs that one factory"):
            envs.send([0], [1])
        with pytest.raises(errors.WorkerError, match="changed envs that reset_mask left out"):
            envs.reset(options={"reset_mask": np.array([True, False, False])})
    with pytest.raises(errors.WorkerError, match=r"autoreset mode .*NEXT_STEP"):
        SharedVectorEnv([make], autoreset_mode=AutoresetMode.SAME_STEP)


def test_the_final_observation_and_info_survive_an_env_that_reuses_them():
    with SharedVectorEnv([Counter], autoreset_mode=AutoresetMode.SAME_STEP) as envs:
        envs.reset()
        observation, _, terminated, _, info = [envs.step([0]) for _ in range(3)][-1]
    assert (terminated[0], info["final_obs"][0].tolist(), observation.tolist()) == (1, [3], [[0]])
    assert (info["final_info"]["count"].tolist(), info["count"].tolist()) == ([3], [0])


def test_seeds_and_global_generators_differ_between_workers():
    with SharedVectorEnv([Counter] * 4, 2) as envs:
        envs.reset(seed=10)
        assert envs.np_random_seed == (10, 11, 12, 13)
        assert len(set(envs.call("run", lambda: np.random.random()))) == 4
        assert len(set(envs.call("run", lambda: torch.rand(()).item()))) == 4


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_lambdas_under_each_start_method(method):
    length = 1
    with SharedVectorEnv([lambda: Counter(length)] * 2, 1, context=method) as envs:
        envs.reset()
        _, reward, terminated, _, _ = envs.step([42, 43])
    assert (reward.tolist(), terminated.tolist()) == ([42, 43], [True, True])


@pytest.mark.parametrize("copy", [True, False])
def test_copy(copy):
    with SharedVectorEnv([Counter], copy=copy) as envs:
        first, _ = envs.reset()
        reward = envs.step([5])[1]
        envs.step([6])
    assert (first.item(), reward.item()) == (0 if copy else 2, 5)


def test_an_env_may_keep_its_action():
    class Keeper(Echo):
        def step(self, action):
            self.actions = [*getattr(self, "actions", []), action]
            return super().step(action)

    space = spaces.Box(0, 9, (1,))
    with SharedVectorEnv([lambda: Keeper(space)], autoreset_mode=AutoresetMode.SAME_STEP) as envs:
        envs.reset()
        envs.step(torch.ones(1, 1, requires_grad=True))
        envs.step([[2]])
        assert np.array(envs.get_attr("actions")).flatten().tolist() == [1, 2]


def test_calls_attributes_and_wrappers():
    env_fns = [
        Counter,
        lambda: wrappers.TimeLimit(Counter(), 5),
        lambda: SyncVectorEnv([Counter, lambda: wrappers.TimeLimit(Counter(), 5)]),
    ]
    with SharedVectorEnv(env_fns, 2) as envs:
        assert envs.env_is_wrapped(wrappers.TimeLimit) == (False, True, False, True)
        assert envs.call("run", int, "11", base=2) == (3,) * 4
        envs.set_attr("length", (1, 2, 1, 2))
        with pytest.raises(errors.WorkerError, match=r"(?s)env 0 in worker 0.*AttributeError"):
            envs.get_attr("missing")
        envs.reset()
        assert envs.step([0] * 4)[2].tolist() == [True, False, True, False]
        envs.set_attr("length", 9)
        assert envs.get_attr("length") == (9,) * 4


def test_render():
    env_fns = [lambda: FloatProb(gymnasium.make("FrozenLake-v1", render_mode="ansi"))] * 3
    with SharedVectorEnv(env_fns, 2) as envs:
        oracle = SyncVectorEnv(env_fns)
        play_both(envs, oracle, AutoresetMode.NEXT_STEP, steps=11)
        assert (envs.render_mode, envs.render()) == ("ansi", oracle.render())


def test_cpu_affinity():
    cpus = sorted(os.sched_getaffinity(0))[::-1][:2]
    with SharedVectorEnv([Counter] * 3, 3, cpu_affinity=cpus) as envs:
        assert envs.call("run", os.sched_getaffinity, 0) == ({cpus[0]}, {cpus[-1]}, {cpus[0]})


def test_a_slow_env_does_not_hold_up_the_others():
    release = multiprocessing.Event()
    env_fns = [lambda: Counter(99), lambda: Counter(99, on_step=release.wait), lambda: Counter(99)]
    with SharedVectorEnv(env_fns, 3) as envs:
        envs.reset()
        envs.send([10, 11, 12])
        counts = np.zeros(3, int)
        while counts.max() < 20:
            observation, reward, _, _, info, env_ids = envs.recv()
            counts[env_ids] += 1
            assert 1 not in env_ids
            assert observation[:, 0].tolist() == info["count"].tolist() == counts[env_ids].tolist()
            assert reward.tolist() == (env_ids + 10).tolist()
            envs.send(env_ids[::-1] + 10, torch.tensor(env_ids).flip(0))
        with pytest.raises(errors.StateError, match=r"envs \[1\] already have a step in flight"):
            envs.send([0], [1])
        release.set()
        observation, reward, *_ = envs.step_wait()
    assert (observation[1, 0], reward[1]) == (1, 11)


def test_first_ready_ids_go_straight_into_a_replay_buffer():
    with SharedVectorEnv([Counter] * 3, 3) as envs:
        buffer = ReplayBuffer(step_spec(envs), num_environments=3, episodes="next_step")
        observation, _ = envs.reset()
        counts = np.zeros(3, int)
        envs.send([0, 1, 2])
        while counts.min() < 6:
            following, reward, terminated, truncated, _, ids = envs.recv()
            step = {"observation": observation[ids], "action": ids, "reward": reward}
            buffer.add_batch(step | {"terminated": terminated, "truncated": truncated}, ids)
            observation[ids] = following
            counts[ids] += 1
            if (going := ids[counts[ids] < 6]).size:
                envs.send(going, going)
    stored, _ = buffer.gather_all()
    assert stored["observation"][..., 0].tolist() == [[0, 1, 2, 3, 0, 1]] * 3
    assert stored["reward"].tolist() == [[i, i, i, 0, i, i] for i in range(3)]


def test_many_small_sends_to_one_worker_do_not_deadlock():
    with SharedVectorEnv([Counter] * 1500, 1, timeout=30) as envs:
        envs.reset()
        for env_id in range(1500):
            envs.send([env_id % 7], [env_id])
        assert envs.step_wait()[1].tolist() == [env_id % 7 for env_id in range(1500)]


def test_messages_of_every_length_around_a_slots_arrive_whole():
    rng = np.random.default_rng(0)
    with SharedVectorEnv([Counter]) as envs:
        for length in [*range(SLOT_BYTES - 200, SLOT_BYTES + 2), 10**6]:
            data = rng.bytes(length)
            envs.set_attr("data", data)
            assert envs.get_attr("data") == (data,)


def test_a_reset_drops_only_the_steps_in_flight_of_the_envs_that_it_resets():
    with SharedVectorEnv([Counter] * 3, 1) as envs:
        envs.reset()
        envs.send([4, 5, 6])
        envs.reset(options={"reset_mask": np.array([False, True, False])})
        observation, reward, _, _, info, env_ids = envs.recv()
        assert (env_ids.tolist(), reward.tolist()) == ([0, 2], [4, 6])
        assert observation[:, 0].tolist() == info["count"].tolist() == [1, 1]
        assert envs.step([0, 0, 0])[0][:, 0].tolist() == [2, 1, 2]


def test_misuse_is_refused_and_changes_nothing():
    invalid = errors.InvalidValueError
    state = errors.StateError
    with SharedVectorEnv([lambda: Counter(2)] * 2, autoreset_mode=AutoresetMode.DISABLED) as envs:
        with pytest.raises(state, match="need a reset before"):
            envs.step([0, 0])
        envs.reset()
        for error, message, misuse in [
            (errors.ShapeError, r"'action': expected shape \(2,\), got \(\)", lambda: envs.step(0)),
            (errors.DTypeError, "expected int64, got float64", lambda: envs.step([0.5, 1])),
            (errors.DTypeError, "does not fit", lambda: envs.step(np.full(2, 2**63, np.uint64))),
            (errors.OutOfRangeError, "from 0 to 1", lambda: envs.send([0], [-1])),
            (invalid, "more than once", lambda: envs.send([0, 0], [1, 1])),
            (invalid, "integers", lambda: envs.send([0, 0], [True, False])),
            (invalid, "at least one", lambda: envs.send([], [])),
            (errors.ShapeError, "'action'", lambda: envs.step([[0], 1])),
            (invalid, "seed must", lambda: envs.reset(seed=[1])),
            (invalid, "seed must", lambda: envs.reset(seed=-1)),
            (invalid, "reset_mask must", lambda: envs.reset(options={"reset_mask": [0, 1]})),
            (invalid, "expected 2 values", lambda: envs.set_attr("length", [1])),
            (state, "call step_async", envs.step_wait),
            (state, "call send", envs.recv),
        ]:
            with pytest.raises(error, match=message):
                misuse()
        assert envs.step([0, 0])[0].tolist() == [[1], [1]]
        envs.step([0, 0])
        with pytest.raises(state, match=r"envs \[0, 1\] have ended"):
            envs.step([0, 0])
    for use in (envs.reset, envs.render, lambda: envs.step([0, 0])):
        with pytest.raises(state, match="closed"):
            use()


def test_a_bfloat16_action_from_autocast_is_widened():
    with SharedVectorEnv([lambda: Echo(spaces.Box(-1, 1, (1,)))]) as envs:
        envs.reset()
        assert envs.step(torch.full((1, 1), 0.5, dtype=torch.bfloat16))[0].tolist() == [[0.5]]


def test_a_nested_action_is_refused_by_its_path():
    with SharedVectorEnv([FACTORIES["nested"]]) as envs:
        envs.reset()
        actions = envs.action_space.sample()
        with pytest.raises(errors.StructureError, match=r"'action\.floats': expected 3 parts"):
            envs.step(actions | {"floats": actions["floats"][:2]})
        with pytest.raises(errors.StructureError, match=r"'action\.choices': expected a dict"):
            envs.step(actions | {"choices": {"one": [0]}})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env_fns": [lambda: Echo(spaces.Dict(note=spaces.Text(5)))]}, r"observation\.note.*Text"),
        ({"env_fns": [lambda: Echo(spaces.Sequence(spaces.Discrete(2)))]}, "Sequence"),
        ({"env_fns": [Counter, FACTORIES["CartPole"]]}, r"env_fns\[1\] has the observation_space"),
        ({"env_fns": []}, "one or more functions"),
        ({"env_fns": [Counter()]}, "one or more functions"),
        ({"env_fns": Counter}, "a list of"),
        ({"num_workers": -1}, "num_workers"),
        ({"num_workers": 0, "cpu_affinity": [0]}, "pins workers"),
        ({"num_workers": 1.5}, "num_workers"),
        ({"context": "thread"}, "context must be one of"),
        ({"autoreset_mode": "same_step"}, "autoreset_mode must"),
        ({"timeout": 0}, "timeout"),
        ({"cpu_affinity": [10**6]}, "cpu_affinity"),
    ],
)
def test_bad_arguments_are_refused_and_leave_no_worker(arguments, message):
    before = set(multiprocessing.active_children())
    with pytest.raises(errors.InvalidValueError, match=message):
        SharedVectorEnv(**{"env_fns": [Counter], **arguments})
    assert set(multiprocessing.active_children()) <= before
