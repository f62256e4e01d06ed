"""`gae` and `vtrace`, against values worked by hand, their definitions, and Stable-Baselines3."""

import itertools
import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CallbackList
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv

from alfbuf.collect import RolloutSampler, gae, vtrace
from alfbuf.errors import InvalidValueError, ShapeError
from tests.engine.gpu.simulated import accelerator
from tests.envs.toys import Counter


def worked():
    """A time limit after the second step, a termination after the fourth, and an open episode."""
    return {
        "rewards": torch.ones(1, 5),
        "values": torch.tensor([[1.0, 2, 3, 4, 5]]),
        "next_values": torch.tensor([[2.0, 10, 4, 20, 16]]),
        "terminated": torch.tensor([[False, False, False, True, False]]),
        "truncated": torch.tensor([[False, True, False, False, False]]),
    }


# With a gamma of 0.5, the errors are 1 + 1 - 1, 1 + 5 - 2, 1 + 2 - 3, 1 - 4 and 1 + 8 - 5.
GAE = [1 + 4 / 4, 4, 0 - 3 / 4, -3, 4]


@pytest.mark.parametrize("has_both_flags", [False, True])
def test_gae_by_hand(has_both_flags):
    steps = worked()
    steps["truncated"][0, 3] = has_both_flags
    advantages, returns = gae(**steps, gamma=0.5, lam=0.5)
    assert advantages.tolist() == [GAE]
    assert returns.tolist() == [[3, 6, 2.25, 1, 9]]


def test_vtrace_by_hand():
    log_ratios = torch.tensor([[4, 0.5, 0.5, 4, 1]]).log()
    advantages, targets = vtrace(**worked(), log_ratios=log_ratios, gamma=0.5, rho_max=2, c_max=1)
    # rho is 2, 0.5, 0.5, 2, 1, so the weighted errors are 2, 2, 0, -6, 4. c is 1, 0.5, 0.5, 1, 1.
    assert targets[0].tolist() == pytest.approx([1 + 2 + 1, 2 + 2, 3 - 1.5, 4 - 6, 5 + 4])
    assert advantages[0].tolist() == pytest.approx([2 * (1 + 2 - 1), 2, 0.5 * (1 - 1 - 3), -6, 4])


def by_definition(rewards, values, next_values, terminated, truncated, rho, c, gamma):
    """One env's sums of weighted errors, and V-trace's advantages, as the papers write them."""
    sums = [0.0] * len(rewards)
    advantages = [0.0] * len(rewards)
    for t in reversed(range(len(rewards))):
        error = rewards[t] + (0 if terminated[t] else gamma * next_values[t]) - values[t]
        ends = terminated[t] or truncated[t] or t + 1 == len(rewards)
        later = 0 if ends else gamma * sums[t + 1]
        sums[t] = rho[t] * error + (0 if ends else c[t] * later)
        advantages[t] = rho[t] * (error + later)
    return sums, advantages


def random_steps(envs, horizon, flag_probability, seed):
    rng = np.random.default_rng(seed)
    return [
        *rng.normal(size=(3, envs, horizon)),
        *(rng.random((2, envs, horizon)) < flag_probability),
    ]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    envs=st.integers(1, 4),
    horizon=st.integers(1, 70),
    flag_probability=st.sampled_from([0, 0.03, 0.3]),
    seed=st.integers(0, 99),
    poison=st.sampled_from([0.5, math.nan, math.inf]),
)
def test_both_equal_their_definitions_even_beside_a_nan(
    envs, horizon, flag_probability, seed, poison
):
    steps = random_steps(envs, horizon, flag_probability, seed)
    rng = np.random.default_rng(seed + 1)
    log_ratios = rng.normal(size=(envs, horizon))
    steps[2][steps[3]] = poison
    for numbers in (*steps[:3], log_ratios):
        numbers[rng.random(numbers.shape) < 0.01] = poison
    advantages, _ = gae(*steps, 0.9, 0.8)
    weighted, targets = vtrace(*steps, log_ratios, 0.9, 1.5, 1.1)
    for env in range(envs):
        own = [each[env].tolist() for each in steps]
        wanted, _ = by_definition(*own, [1] * horizon, [0.8] * horizon, 0.9)
        np.testing.assert_allclose(advantages[env], wanted, atol=1e-9)
        ratios = np.exp(log_ratios[env])
        capped = np.minimum(ratios, 1.5).tolist(), np.minimum(ratios, 1.1).tolist()
        sums, wanted = by_definition(*own, *capped, 0.9)
        np.testing.assert_allclose(weighted[env], wanted, atol=1e-9)
        wanted = [value + total for value, total in zip(own[1], sums, strict=True)]
        np.testing.assert_allclose(targets[env], wanted, atol=1e-9)


def test_both_equal_what_stable_baselines3_collects_at_both_kinds_of_ending():
    env_fns = [lambda: Counter(3, truncates=True), lambda: Counter(4)]
    model = PPO("MlpPolicy", DummyVecEnv(env_fns), n_steps=10, batch_size=20, gamma=0.9, seed=0)
    for env in model.env.envs:  # SB3 keeps the final observation without copying it
        env.reset = lambda env=env, **options: fresh_reset(env, **options)
    model.set_logger(Logger(None, []))
    _, callback = model._setup_learn(20, CallbackList([]))
    model.collect_rollouts(model.env, callback, model.rollout_buffer, 10)
    theirs = model.rollout_buffer
    actions = iter(torch.from_numpy(theirs.actions[..., 0]).long())
    with RolloutSampler(
        env_fns, lambda *_: (next(actions), {}), 10, num_workers=0, num_groups=1
    ) as sampler:
        rollout = sampler.collect()
    steps = rollout.steps
    assert steps["truncated"].sum() == 3
    assert steps["terminated"].sum() == 2
    values = model.policy.predict_values(rollout.flat()["observation"]).view(2, 10)
    next_values = rollout.next_values(model.policy.predict_values)
    ours = steps["reward"], values, next_values, steps["terminated"], steps["truncated"]
    advantages, returns = gae(*ours, 0.9, model.gae_lambda)
    np.testing.assert_allclose(advantages.T, theirs.advantages, rtol=1e-6)
    np.testing.assert_allclose(returns.T, theirs.returns, rtol=1e-6)
    # With every ratio at 1, c_max plays the part of lambda.
    _, targets = vtrace(*ours, torch.zeros(2, 10), 0.9, c_max=model.gae_lambda)
    np.testing.assert_allclose(targets.T, theirs.returns, rtol=1e-6)


def fresh_reset(env, **options):
    env.count = env.count.copy()
    return Counter.reset(env, **options)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_manuals_recipe_for_each_autoreset_mode(mode):
    def make(truncates):
        return lambda: gymnasium.wrappers.TransformObservation(Counter(2, truncates), np.copy, None)

    def value(observation):  # a critic that gives NaN in the state that terminates
        return np.where((observation[:, 0] == 2) & [False, True], np.nan, 4.0 * observation[:, 0])

    envs = SyncVectorEnv([make(True), make(False)], autoreset_mode=mode)
    observation, _ = envs.reset(seed=0)
    rows = []
    for _ in range(5 if mode is AutoresetMode.NEXT_STEP else 4):
        reached, reward, terminated, truncated, info = envs.step(np.ones(2, int))
        final = np.stack(info["final_obs"]) if "final_obs" in info else reached
        rows.append((reward, value(observation), value(final), terminated, truncated))
        observation = reached
        if mode is AutoresetMode.DISABLED and (terminated | truncated).any():
            observation, _ = envs.reset(options={"reset_mask": terminated | truncated})
    advantages, _ = gae(*(np.stack(each, 1) for each in zip(*rows, strict=True)), 0.5, 1)
    if mode is AutoresetMode.NEXT_STEP:
        advantages = advantages[:, [0, 1, 3, 4]]  # the step that only resets
    assert advantages.tolist() == [[1 + 0.5 + 2, 1 + 4 - 4] * 2, [1 + 0.5, 1 - 4] * 2]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int64])
def test_any_dtype_and_layout_and_the_inputs_stay(dtype):
    steps = {name: each.repeat(3, 1).T.to(dtype).contiguous().T for name, each in worked().items()}
    before = {name: each.clone() for name, each in steps.items()}
    advantages, _ = gae(**steps, gamma=0.5, lam=0.5)
    assert advantages.tolist() == [GAE] * 3
    assert advantages.dtype == (dtype if dtype is torch.float64 else torch.float32)
    _, targets = vtrace(**steps, log_ratios=np.zeros((3, 5)), gamma=0.5, c_max=0.5)
    assert (targets - before["values"]).tolist() == [GAE] * 3
    torch.testing.assert_close(steps, before)


def test_on_a_device_nothing_is_read_back_and_no_gradient_flows():
    steps = random_steps(3, 9, 0.2, 0)  # float64, and on the host
    values = torch.tensor(steps[1], dtype=torch.float32, requires_grad=True)

    def both(values):
        inputs = steps[0], values, *steps[2:]
        return [*gae(*inputs, 0.9, 0.8), *vtrace(*inputs, steps[0], 0.9)]

    with accelerator(float64=False) as gpu:
        results = both(values.to(gpu.device))
        assert gpu.reads == 0
    assert not any(each.requires_grad for each in results)
    torch.testing.assert_close([each.on_host for each in results], both(values))
    assert all(each.is_meta and each.shape == (3, 9) for each in both(values.to("meta")))


@pytest.mark.parametrize(
    ("name", "shape"), [*itertools.product(worked(), [(5,), (1, 5, 1), (5, 1)])]
)
def test_a_shape_that_would_broadcast_is_refused(name, shape):
    steps = worked()
    steps[name] = steps[name].view(shape)
    with pytest.raises(ShapeError, match=name):
        gae(**steps, gamma=0.5, lam=0.5)


def test_rates_out_of_range_are_refused():
    with pytest.raises(InvalidValueError, match="lam"):
        gae(**worked(), gamma=0.5, lam=95)
    with pytest.raises(InvalidValueError, match="c_max"):
        vtrace(**worked(), log_ratios=torch.zeros(1, 5), gamma=0.5, c_max=-1)


def test_flags_may_be_numbers_and_an_argument_out_of_place_is_refused():
    steps = worked()
    wanted = gae(**steps, gamma=0.5, lam=0.5)
    views = {name: each.flip(1).float().numpy()[:, ::-1] for name, each in steps.items()}
    torch.testing.assert_close(gae(**views, gamma=0.5, lam=0.5), wanted)
    with pytest.raises(InvalidValueError, match="terminated must hold only 0 and 1"):
        gae(**steps | {"terminated": steps["next_values"]}, gamma=0.5, lam=0.5)
    with pytest.raises(InvalidValueError, match="truncated must be real numbers"):
        gae(**steps | {"truncated": None}, gamma=0.5, lam=0.5)
