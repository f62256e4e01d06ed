"""Reading a rollout: next values, and minibatches of steps and of sequences."""

import pytest
import torch

from alfbuf import nest
from alfbuf.collect import RolloutSampler
from alfbuf.errors import InvalidValueError, ShapeError
from tests.envs.toys import Counter, Echo, nested_space


def counted(horizon, skipped=0):
    """Env 0 is truncated after 3 steps, env 1 terminates after 2, and env 2 goes on."""

    def policy(observation, is_first, env_ids):
        return env_ids, {"state": (100 * env_ids + observation[:, 0], env_ids)}

    env_fns = [lambda: Counter(3, truncates=True), lambda: Counter(2), lambda: Counter(99)]
    with RolloutSampler(env_fns, policy, horizon, num_workers=0) as sampler:
        rollout = [sampler.collect() for _ in range(skipped + 1)][-1]
    rollout.steps["row"] = torch.arange(3 * horizon).view(3, horizon)
    return rollout


def test_next_values_by_hand():
    values = counted(4).next_values(lambda observation: 10.0 + observation)
    assert values.tolist() == [[11, 12, 13, 11], [11, 0, 11, 0], [11, 12, 13, 14]]


def test_a_time_limit_on_the_last_step_and_a_nan_after_a_termination():
    values = counted(6).next_values(lambda observation: 6 / observation[:, 0] * observation[:, 0])
    assert values.tolist() == [[6] * 6, [6, 0] * 3, [6] * 6]  # an episode's first state gives NaN


def test_a_recurrent_critic_gets_each_steps_own_input():
    rollout = counted(4)
    values = rollout.next_values(lambda _, more: more["row"], {"row": rollout.steps["row"]})
    assert values.tolist() == [[0, 1, 2, 3], [4, 0, 6, 0], [8, 9, 10, 11]]


def test_next_values_of_nested_observations():
    space = nested_space()

    def total(nested):
        return sum(leaf.reshape(len(leaf), -1).double().sum(1) for leaf in nest.flatten(nested))

    def policy(observation, is_first, env_ids):
        drawn = [space.sample() for _ in env_ids]
        return nest.map_structure(lambda *rows: torch.stack([*map(torch.tensor, rows)]), *drawn), {}

    space.seed(0)
    with RolloutSampler(
        [lambda: Echo(nested_space())] * 3, policy, 20, num_workers=0, seed=0
    ) as sampler:
        rollout = sampler.collect()
    flat = rollout.flat()
    assert (flat["truncated"] & ~flat["terminated"]).any()
    wanted = torch.where(flat["terminated"], 0, total(flat["action"]))  # it observes its action
    torch.testing.assert_close(rollout.next_values(total).flatten(), wanted)


def test_a_pass_of_steps_has_each_once_in_an_order_that_follows_the_seed():
    rollout = counted(7)

    def one_pass(seed):
        torch.manual_seed(seed)
        batches = list(rollout.minibatches(8))
        assert [len(batch["row"]) for batch in batches] == [8, 8, 5]
        for batch in batches:
            wanted = nest.map_structure(lambda leaf, b=batch: leaf[b["row"]], rollout.flat())
            torch.testing.assert_close(batch, wanted)
        return torch.cat([batch["row"] for batch in batches]).tolist()

    assert sorted(one_pass(0)) == list(range(21))
    assert one_pass(0) == one_pass(0) != one_pass(1)


def test_sequences_by_hand():
    batches = list(counted(5, skipped=1).minibatches(4, length=2))
    assert [len(batch["mask"]) for batch in batches] == [4, 4, 2]
    found = nest.map_structure(lambda *parts: torch.cat(parts), *batches)
    columns = found["row"].tolist(), found["mask"].tolist(), found["first_state"][0].tolist()
    assert sorted(zip(*columns, strict=True)) == [
        ([0, 0], [True, False], 2),  # the end of an episode that began in the rollout before
        ([1, 2], [True, True], 0),
        ([3, 3], [True, False], 2),
        ([4, 4], [True, False], 0),
        ([5, 5], [True, False], 101),
        ([6, 7], [True, True], 100),
        ([8, 9], [True, True], 100),
        ([10, 11], [True, True], 205),
        ([12, 13], [True, True], 207),
        ([14, 14], [True, False], 209),
    ]


@pytest.mark.parametrize("length", [1, 3, 5, 40])
def test_a_gru_gives_in_sequences_the_states_that_it_had_when_it_acted(length):
    torch.manual_seed(0)
    gru = torch.nn.GRU(1, 4, batch_first=True)
    states = torch.zeros(3, 4)

    def policy(observation, is_first, env_ids):
        state = torch.where(is_first[:, None], 0, states[env_ids])
        states[env_ids] = gru(observation[:, None].float(), state[None])[1][0]
        return env_ids, {"state": state, "output": states[env_ids]}

    env_fns = [lambda length=length: Counter(length) for length in (2, 7, 99)]
    with RolloutSampler(env_fns, policy, 11, num_workers=0) as sampler:
        sampler.collect()
        rollout = sampler.collect()
    steps = 0
    for batch in rollout.minibatches(3, length):
        outputs, _ = gru(batch["observation"].float(), batch["first_state"][None])
        mask = batch["mask"]
        torch.testing.assert_close(outputs[mask], batch["extras"]["output"][mask])
        steps += mask.sum()
    assert steps == 33


def test_mistakes_are_named_at_the_call():
    rollout = counted(4)
    with pytest.raises(ShapeError, match=r"each of 12 observations, got \[12, 2\]"):
        rollout.next_values(lambda observation: observation.repeat(1, 2))
    with pytest.raises(InvalidValueError, match="size"):
        rollout.minibatches(0)
    with pytest.raises(InvalidValueError, match="length"):
        rollout.minibatches(2, 0)
    rollout.steps["mask"] = torch.ones(3, 4)
    with pytest.raises(InvalidValueError, match="mask"):
        rollout.minibatches(2, 2)
    rollout.steps["advantage"] = torch.ones(4, 3)
    with pytest.raises(ShapeError, match=r"steps\.advantage must begin with .*\[3, 4\]"):
        rollout.minibatches(2)
