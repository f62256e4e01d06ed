"""`gae` beside Stable-Baselines3, rsl_rl and TorchRL, and `vtrace` beside TorchRL.

Each peer runs its own function, on inputs that are already in its own layout. rsl_rl and TorchRL
take part if they can be imported: ``pip install --no-deps --target peers rsl-rl-lib torchrl``, and
add that folder to PYTHONPATH. Every result is checked against alfbuf's before it is timed.
"""

import importlib.metadata
from collections.abc import Iterator
from types import SimpleNamespace
from typing import NamedTuple

import torch
from gymnasium import spaces

from alfbuf.collect import gae, vtrace
from benchmarks.timing import OURS, Call, Row, Run, against_fastest

GAMMA = 0.99
LAM = 0.95
MEAN_EPISODE = 100
# The speed to reach, over the fastest peer's, for each number of envs and of steps.
TARGETS = {(4096, 24): 1, (16, 2048): 2}


class Steps(NamedTuple):
    """All ``[envs, T]``. There are no time limits, which two of the peers fold into rewards."""

    rewards: torch.Tensor
    values: torch.Tensor
    next_values: torch.Tensor
    terminated: torch.Tensor
    truncated: torch.Tensor


def random_steps(envs: int, horizon: int) -> Steps:
    torch.manual_seed(0)
    values = torch.randn(envs, horizon + 1)
    terminated = torch.rand(envs, horizon) < 1 / MEAN_EPISODE
    return Steps(
        torch.randn(envs, horizon),
        values[:, :-1].contiguous(),
        values[:, 1:].contiguous(),
        terminated,
        torch.zeros_like(terminated),
    )


def sb3_calls(steps: Steps) -> dict[str, Call]:
    from stable_baselines3.common.buffers import RolloutBuffer

    envs, horizon = steps.values.shape
    space = spaces.Discrete(2)
    buffer = RolloutBuffer(horizon, space, space, "cpu", LAM, GAMMA, envs)
    buffer.rewards[:] = steps.rewards.T.numpy()
    buffer.values[:] = steps.values.T.numpy()
    buffer.episode_starts[1:] = steps.terminated.T[:-1].numpy()
    last_values = steps.next_values[:, -1].contiguous()
    last_dones = steps.terminated[:, -1].contiguous().numpy()

    def call() -> torch.Tensor:
        buffer.compute_returns_and_advantage(last_values, last_dones)
        return torch.from_numpy(buffer.advantages).T

    return {"SB3": call}


class KnownCritic:
    """Stands in for rsl_rl's network, so that only its advantage code is timed."""

    def __call__(self, last_values: torch.Tensor) -> torch.Tensor:
        return last_values

    def get_hidden_state(self) -> None:
        pass

    def reset(self, hidden_state: None) -> None:
        pass


def rsl_rl_calls(steps: Steps) -> dict[str, Call]:
    from rsl_rl.algorithms import PPO

    storage = SimpleNamespace(
        num_transitions_per_env=steps.values.shape[1],
        rewards=steps.rewards.T[..., None].contiguous(),
        values=steps.values.T[..., None].contiguous(),
        dones=steps.terminated.T[..., None].contiguous().byte(),
    )
    storage.returns = torch.zeros_like(storage.values)
    algorithm = SimpleNamespace(
        storage=storage,
        critic=KnownCritic(),
        gamma=GAMMA,
        lam=LAM,
        normalize_advantage_per_mini_batch=True,  # or it would also standardise them here
    )
    last_values = steps.next_values[:, -1:].contiguous()

    def call() -> torch.Tensor:
        PPO.compute_returns(algorithm, last_values)
        return storage.advantages[..., 0].T

    return {"rsl_rl": call}


def torchrl_calls(steps: Steps) -> dict[str, Call]:
    from torchrl.objectives.value import functional

    rewards, values, next_values, terminated, _ = (each[..., None] for each in steps)
    arguments = GAMMA, LAM, values, next_values, rewards, terminated, terminated
    forms = {
        "TorchRL": functional.generalized_advantage_estimate,
        "TorchRL, vectorised": functional.vec_generalized_advantage_estimate,
    }
    return {name: lambda form=form: form(*arguments)[0][..., 0] for name, form in forms.items()}


def vtrace_calls(steps: Steps) -> dict[str, Call]:
    """With time limits too, since TorchRL takes both kinds of ending."""
    from torchrl.objectives.value.functional import vtrace_advantage_estimate

    steps = steps._replace(truncated=torch.rand(steps.values.shape) < 1 / MEAN_EPISODE)
    steps.next_values[steps.truncated] += 1  # a last observation is not the next row's
    log_ratios = torch.randn(steps.values.shape)
    rewards, values, next_values, terminated, truncated = (each[..., None] for each in steps)
    policies = log_ratios[..., None], torch.zeros_like(values)
    ends = terminated | truncated, terminated

    def theirs() -> list[torch.Tensor]:
        results = vtrace_advantage_estimate(GAMMA, *policies, values, next_values, rewards, *ends)
        return [each[..., 0] for each in results]

    return {OURS: lambda: vtrace(*steps, log_ratios, GAMMA), "TorchRL": theirs}


def checked_row(run: Run, name: str, calls: dict[str, Call], target: float | None) -> Row:
    for call in calls.values():
        torch.testing.assert_close(call(), calls[OURS](), rtol=1e-4, atol=1e-4)
    return against_fastest("advantages", name, run.time(calls), target)


PEERS = {"stable-baselines3": sb3_calls, "rsl-rl-lib": rsl_rl_calls, "torchrl": torchrl_calls}


def rows(run: Run) -> Iterator[Row]:
    present = []
    for package, calls_of in PEERS.items():
        try:
            run.versions[package] = importlib.metadata.version(package)
            present.append(calls_of)
        except importlib.metadata.PackageNotFoundError:
            run.notes.append(f"{package} is left out, because it is not installed.")
    for (envs, horizon), target in TARGETS.items():
        size = f"{envs:,} envs of {horizon:,} steps"
        steps = random_steps(envs, horizon)
        if run.wants(name := f"gae, {size}"):
            calls = {OURS: lambda steps=steps: gae(*steps, GAMMA, LAM)[0]}
            for calls_of in present:
                calls |= calls_of(steps)
            yield checked_row(run, name, calls, target)
        if torchrl_calls in present and run.wants(name := f"vtrace, {size}"):
            yield checked_row(run, name, vtrace_calls(steps), None)
