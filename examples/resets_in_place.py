"""Feeds a buffer from a simulator that resets its envs in place, as those on GPUs do.

Such a simulator never shows the observation after an ending, so the layout is "no_final". Every
reward here is 1 and only a time limit ends an episode, so each state is worth 1 / (1 - gamma). A
buffer that took the time limit for a termination, or bootstrapped across a reset, would miss that.
"""

import torch

from alfbuf import ReplayBuffer, TensorSpec
from alfbuf.replay import NStep

ENVS = 64
LIMIT = 12
GAMMA = 0.8
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Clocks:
    """Each env shows how long it has run."""

    def __init__(self) -> None:
        self.time = torch.randint(LIMIT, (ENVS,), device=DEVICE)

    def step(self) -> tuple[torch.Tensor, torch.Tensor]:
        self.time += 1
        truncated = self.time == LIMIT
        self.time.masked_fill_(truncated, 0)
        return torch.ones(ENVS, device=DEVICE), truncated


def main() -> None:
    flag = TensorSpec((), torch.bool)
    spec = {"observation": TensorSpec((), torch.int64), "reward": TensorSpec(())}
    spec |= {"terminated": flag, "truncated": flag}
    buffer = ReplayBuffer(
        spec, ENVS, 64, episodes="no_final", transforms=[NStep(3, GAMMA)], device=DEVICE
    )
    simulator = Clocks()
    for _ in range(100):
        observation = simulator.time.clone()
        reward, truncated = simulator.step()
        flags = {"terminated": torch.zeros_like(truncated), "truncated": truncated}
        buffer.add_batch({"observation": observation, "reward": reward, **flags})

    batch, _ = buffer.get_batch(1024)
    assert (batch["next_observation"] > batch["observation"]).all()
    value = 1 / (1 - GAMMA)
    targets = batch["reward"] + batch["discount"] * value
    print(
        f"a state is worth {value:.3f}; the targets are {targets.min():.3f} to {targets.max():.3f}"
    )
    assert (targets - value).abs().max() < 1e-5


if __name__ == "__main__":
    main()
