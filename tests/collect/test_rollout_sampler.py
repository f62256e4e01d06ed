"""RolloutSampler, against hand-worked values and against envs replayed one at a time."""

import copy
import multiprocessing
import os
import pickle

import gymnasium
import numpy as np
import pytest
import torch
import torch.distributed
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from alfbuf import TensorSpec, errors, nest
from alfbuf.collect import RolloutSampler
from tests.envs.toys import Counter, Duel, Echo, assert_same, nested_space, wait_for


def cartpole():
    return gymnasium.make("CartPole-v1", max_episode_steps=14)


def coin(observation, is_first, env_ids):
    return torch.randint(2, env_ids.shape), {"noise": torch.rand(env_ids.shape)}


def ones(observation, is_first, env_ids):
    return torch.ones_like(env_ids), {}


def assert_equal(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def test_a_hand_worked_rollout():
    memory = torch.full((2,), 99)

    def recurrent(observation, is_first, env_ids):
        assert not torch.is_grad_enabled()
        memory[env_ids] = torch.where(is_first, 0, memory[env_ids]) + 1
        observation += 50  # must not reach the rollout
        return env_ids + 1, {"memory": memory[env_ids], "half": [is_first.bfloat16()]}

    env_fns = [lambda: Counter(3, truncates=True), lambda: Counter(2)]
    info_spec = {"count": TensorSpec((), torch.int32), "absent": TensorSpec((2,))}
    with RolloutSampler(env_fns, recurrent, 4, gamma=0.5, info_spec=info_spec) as sampler:
        first = sampler.collect()
        second = sampler.collect()

    steps = first.steps
    assert steps["observation"][..., 0].tolist() == [[0, 1, 2, 0], [0, 1, 0, 1]]
    assert steps["action"].tolist() == steps["reward"].tolist() == [[1] * 4, [2] * 4]
    assert steps["is_first"].tolist() == [[1, 0, 0, 1], [1, 0, 1, 0]]
    assert steps["truncated"].nonzero().tolist() == [[0, 2]]
    assert steps["terminated"].nonzero().tolist() == [[1, 1], [1, 3]]
    assert steps["info"]["count"].tolist() == [[1, 2, 3, 1], [1, 2, 1, 2]]
    assert_equal(steps["info"]["absent"], torch.zeros(2, 4, 2))
    assert steps["extras"]["memory"].tolist() == [[1, 2, 3, 1], [1, 2, 1, 2]]
    assert_equal(steps["extras"]["half"], [steps["is_first"].bfloat16()])
    assert first.final_observation.tolist() == [[3]]
    assert first.bootstrap_observation.tolist() == [[1], [0]]
    assert first.episodes.lengths.tolist() == [2, 3, 2]
    assert first.episodes.returns.tolist() == [4, 3, 4]
    assert first.episodes.discounted_returns.tolist() == [3, 1.75, 3]
    assert first.episodes.merged() is first.episodes

    assert second.steps["observation"][..., 0].tolist() == [[1, 2, 0, 1], [0, 1, 0, 1]]
    assert second.steps["is_first"][:, 0].tolist() == [False, True]
    assert second.episodes.discounted_returns.tolist() == [1.75, 3, 3]


@pytest.mark.parametrize(("num_groups", "num_workers"), [(1, 1), (2, 2), (3, 4), (9, 2), (2, 0)])
def test_rollouts_replay_on_plain_envs(num_groups, num_workers):
    class Tagged(gymnasium.Wrapper):
        def step(self, action):
            return *super().step(action)[:4], {"seed": self.np_random_seed}

    def make():
        return Tagged(cartpole())

    def pair():
        return SyncVectorEnv([make] * 2, autoreset_mode=AutoresetMode.SAME_STEP)

    options = {"num_groups": num_groups, "num_workers": num_workers, "seed": 0}
    info_spec = {"seed": TensorSpec((), torch.int64)}
    with RolloutSampler([make, pair, make, make], coin, 25, info_spec=info_spec, **options) as own:
        rollouts = [own.collect() for _ in range(3)]
    envs = [cartpole() for _ in range(5)]
    seeds = rollouts[0].steps["info"]["seed"][:, 0].tolist()
    assert len(set(seeds)) == 5
    current = [env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)]
    ages = [0] * 5
    for rollout in rollouts:
        finals = []
        lengths = []
        for index, env in enumerate(envs):
            for time in range(25):
                row = nest.map_structure(lambda x, at=(index, time): x[at].numpy(), rollout.steps)
                assert_same(row["observation"], current[index])
                assert row["is_first"] == (ages[index] == 0)
                current[index], *outcome, _ = env.step(row["action"].item())
                assert outcome == [row["reward"], row["terminated"], row["truncated"]]
                ages[index] += 1
                if row["truncated"]:
                    finals.append(current[index])
                if row["terminated"] or row["truncated"]:
                    lengths.append((time, index, ages[index]))
                    current[index] = env.reset()[0]
                    ages[index] = 0
        assert_same(rollout.final_observation.numpy(), np.stack(finals))
        assert_same(rollout.bootstrap_observation.numpy(), np.stack(current))
        assert rollout.episodes.lengths.tolist() == [length for *_, length in sorted(lengths)]


def test_nested_spaces_and_flat_views():
    def repeat(observation, is_first, env_ids):
        return observation, None

    with RolloutSampler([lambda: Echo(nested_space())] * 3, repeat, 20, seed=0) as sampler:
        rollout = sampler.collect()
    steps = rollout.steps
    assert_equal(steps["action"], steps["observation"])
    assert steps["truncated"].any()
    echoed = nest.map_structure(lambda leaf: leaf[steps["truncated"]], steps["action"])
    assert_equal(rollout.final_observation, echoed)
    for flat, leaf in zip(nest.flatten(rollout.flat()), nest.flatten(steps), strict=True):
        assert flat.data_ptr() == leaf.data_ptr() and flat.shape == (60, *leaf.shape[2:])
        assert_equal(flat[20:40], leaf[1])


def test_a_games_agents_are_envs():
    info_spec = {"time": TensorSpec((), torch.int64)}
    with RolloutSampler([Duel] * 2, ones, 4, info_spec=info_spec) as sampler:
        rollout = sampler.collect()
    assert rollout.steps["observation"].tolist() == [[0, 1, 1, 0], [0, 1, 2, 0]] * 2
    assert rollout.steps["info"]["time"].tolist() == [[1, 0, 0, 1], [1, 2, 3, 1]] * 2
    assert rollout.final_observation.tolist() == [3, 3]
    assert rollout.episodes.returns.tolist() == [1, 3] * 2


def test_one_group_is_served_while_the_other_steps():
    stepping = multiprocessing.Event()
    served = multiprocessing.Event()

    def slow_step():
        stepping.set()
        wait_for(served.is_set)

    def policy(observation, is_first, env_ids):
        if env_ids.tolist() == [1]:
            wait_for(stepping.is_set)
            served.set()
        return ones(observation, is_first, env_ids)

    env_fns = [lambda: Counter(on_step=slow_step), Counter]
    with RolloutSampler(env_fns, policy, 1, num_workers=1) as sampler:
        rollout = sampler.collect()
    assert rollout.bootstrap_observation.tolist() == [[1], [1]]
    assert (rollout.final_observation.shape, len(rollout.episodes)) == ((0, 1), 0)


def add_hundred(connection):
    connection.recv().steps["reward"] += 100
    connection.send("done")


def test_a_rollout_reaches_another_process_without_a_copy():
    ours, theirs = multiprocessing.Pipe()
    learner = multiprocessing.get_context("fork").Process(target=add_hundred, args=(theirs,))
    learner.start()
    with RolloutSampler([Counter], ones, 2) as sampler:
        rollout = sampler.collect()
    ours.send(rollout)
    assert ours.poll(60)
    learner.join()
    assert rollout.steps["reward"].tolist() == [[101, 101]]


def through_a_pipe(rollout):
    ours, theirs = multiprocessing.Pipe()
    with ours, theirs:
        ours.send(rollout)
        return theirs.recv()


def test_a_rollout_keeps_its_edits_when_it_is_sent_or_copied():
    with RolloutSampler([lambda: Counter(2, truncates=True)], ones, 2) as sampler:
        rollout = sampler.collect()
    rollout.steps["reward"] = rollout.steps["reward"] / 2
    rollout.steps["extras"]["advantage"] = torch.tensor([[3.0, 4.0]])
    del rollout.steps["is_first"]
    sent = through_a_pipe(through_a_pipe(rollout))
    copies = pickle.loads(pickle.dumps(rollout)), through_a_pipe(copy.deepcopy(rollout))
    for other in (sent, *copies):
        assert_equal(other.steps, rollout.steps)
        assert (other.final_observation.tolist(), other.episodes.returns.tolist()) == ([[2]], [2])
    rollout.steps["action"] += 1
    assert [other.steps["action"][0, 0] for other in (sent, *copies)] == [2, 1, 1]


def test_a_vector_env_that_gives_no_final_observation_is_named():
    class Silent(SyncVectorEnv):
        def step(self, actions):
            return *super().step(actions)[:4], {}

    def make():
        return Silent([lambda: Counter(1, truncates=True)], autoreset_mode=AutoresetMode.SAME_STEP)

    sampler = RolloutSampler([make], ones, 1)
    with sampler, pytest.raises(errors.InvalidValueError, match=r"env 0 .*'final_obs'"):
        sampler.collect()


def two_rollouts(between=lambda sampler: None, **options):
    options |= {"eval_env_fns": [cartpole] * 2, "decorrelation_steps": 5}
    with RolloutSampler([cartpole] * 4, coin, 9, **options) as sampler:
        first = sampler.collect()
        between(sampler)
        return [first.steps, sampler.collect().steps]


def test_a_seed_fixes_the_batches_whatever_happens_between_them():
    before = torch.get_rng_state()
    wanted = two_rollouts(seed=1, num_workers=1)
    assert_equal(torch.get_rng_state(), before)
    assert not torch.equal(*(steps["extras"]["noise"] for steps in wanted))
    assert_equal(two_rollouts(lambda _: torch.rand(5), seed=1, num_workers=3), wanted)
    assert_equal(two_rollouts(lambda sampler: sampler.evaluate(3), seed=1), wanted)
    other = two_rollouts(seed=2)
    assert not torch.isin(other[0]["observation"], wanted[0]["observation"]).any()


def test_without_a_seed_it_follows_torch():
    runs = []
    for seed in (5, 5, 6):
        torch.manual_seed(seed)
        runs.append(two_rollouts()[0]["observation"])
    assert torch.equal(runs[0], runs[1]) and not torch.equal(runs[0], runs[2])


def test_decorrelation_spreads_the_envs_over_their_episodes():
    with RolloutSampler([lambda: Counter(8)] * 64, ones, 8, decorrelation_steps=11, seed=0) as own:
        rollout = own.collect()
    assert set(rollout.steps["observation"][:, 0, 0].tolist()) == set(range(8))
    assert rollout.steps["is_first"][:, 0].all()
    assert rollout.episodes.lengths.tolist() == [8] * 64


def test_evaluation_gives_each_env_its_share_and_its_own_ids():
    def by_id(observation, is_first, env_ids):
        assert torch.equal(is_first, observation[:, 0] == 0)
        return env_ids, {}

    eval_env_fns = [lambda: Counter(1), lambda: Counter(10)]
    with RolloutSampler([Counter] * 3, ones, 1, eval_env_fns=eval_env_fns) as sampler:
        assert sampler.evaluate(5).lengths.tolist() == [1, 1, 1, 10, 10]
        assert sampler.evaluate(2, by_id).returns.tolist() == [3, 40]
    with RolloutSampler([cartpole], coin, 1, eval_env_fns=[cartpole] * 2) as sampler:
        assert_equal(sampler.evaluate(12).lengths, sampler.evaluate(12).lengths)


def test_cpu_affinity():
    cpu = max(os.sched_getaffinity(0))

    class Where(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"cpus": sorted(os.sched_getaffinity(0))}

    info_spec = {"cpus": TensorSpec((1,), torch.int64)}
    with RolloutSampler([Where], ones, 1, info_spec=info_spec, cpu_affinity=[cpu]) as sampler:
        assert sampler.collect().steps["info"]["cpus"].item() == cpu


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        (torch.ones(1), errors.InvalidValueError, r"returns \(action, extras\)"),
        (([[1, 1]], {"x": torch.ones(1)}), errors.ShapeError, "'action'"),
        (([1], {"x": torch.tensor(1.0)}), errors.ShapeError, r"'extras\.x'"),
        (([1], {"x": torch.ones(1).long()}), errors.DTypeError, r"'extras\.x'"),
        (([1], {"y": torch.ones(1)}), errors.StructureError, "lacks"),
    ],
)
def test_after_a_policys_fault_the_next_rollout_starts_afresh(result, error, message):
    results = iter([([1], {"x": torch.ones(1)})] * 3 + [result])
    with RolloutSampler([Counter] * 2, lambda *_: next(results), 3) as sampler:
        with pytest.raises(error, match=message):
            sampler.collect()
        sampler.policy = ones
        rollout = sampler.collect()
    assert rollout.steps["observation"][..., 0].tolist() == [[0, 1, 2]] * 2
    assert rollout.episodes.lengths.tolist() == [3, 3]


def test_misuse():
    for name, value in [("horizon", 0), ("num_groups", 1.5), ("gamma", 2), ("info_spec", ["x"])]:
        with pytest.raises(errors.InvalidValueError, match=name):
            RolloutSampler([Counter], ones, **{"horizon": 1, name: value})
    with pytest.raises(errors.InvalidValueError, match="eval_env_fns must be a list"):
        RolloutSampler([Counter], ones, 1, eval_env_fns=Counter)
    with RolloutSampler([Counter], None, 1) as sampler:
        with pytest.raises(errors.StateError, match="no policy"):
            sampler.collect()
        with pytest.raises(errors.StateError, match="eval_env_fns"):
            sampler.evaluate(1)
        sampler.policy = ones
        sampler.collect()
    with pytest.raises(errors.StateError, match="closed"):
        sampler.collect()


def test_an_envs_error_reaches_the_caller():
    sampler = RolloutSampler([Counter, lambda: Counter(on_step=lambda: 1 / 0)], ones, 2)
    with sampler, pytest.raises(errors.WorkerError, match=r"(?s)env 1 .*ZeroDivisionError"):
        sampler.collect()


def test_an_evaluation_that_would_never_end_raises():
    eval_env_fns = [lambda: Counter(length=5), lambda: Counter(length=-1)]
    with RolloutSampler([Counter], ones, 1, num_workers=0, eval_env_fns=eval_env_fns) as sampler:
        assert sampler.evaluate(1, max_episode_steps=5).lengths.tolist() == [5]
        with pytest.raises(errors.StateError, match=r"eval env 1 .* 5 steps.*TimeLimit"):
            sampler.evaluate(2, max_episode_steps=5)


def learn(rank, folder):
    with RolloutSampler([cartpole] * (2 + rank), coin, 30, seed=0, context="fork") as sampler:
        store = f"file://{folder}/store"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
        rollout = sampler.collect()
    results = rollout.steps, vars(rollout.episodes), vars(rollout.episodes.merged())
    torch.save(results, folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


def test_learners_have_distinct_seeds_and_merged_statistics(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(learn, (tmp_path,), nprocs=2)
    steps, own, merged = zip(*(torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)), strict=True)
    assert not np.isin(*(one["observation"][:, 0] for one in steps)).any()
    assert not np.isin(*(one["extras"]["noise"][:, 0] for one in steps)).any()
    assert 0 < len(own[0]["lengths"]) < len(own[1]["lengths"])
    assert_equal(merged, (nest.map_structure(lambda *parts: torch.cat(parts), *own),) * 2)


@pytest.mark.parametrize("layers", [1, 3])
def test_a_state_whose_batch_axis_is_not_first_is_named(layers):
    def policy(observation, is_first, env_ids):
        return torch.ones_like(env_ids), {"state": torch.zeros(layers, len(env_ids), 5)}

    message = rf"'extras\.state': the first axis.* 2 envs.*\({layers}, 2, 5\).*transpose"
    sampler = RolloutSampler([Counter] * 2, policy, 3, num_workers=0, num_groups=1)
    with sampler, pytest.raises(errors.ShapeError, match=message):
        sampler.collect()
