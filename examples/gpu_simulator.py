"""A training loop for a GPU simulator, with normalised observations. It never waits for the GPU.

Pucks slide on a line, and are to be pushed to a mark. Their sensors report in awkward units, so the
networks need normalised inputs: the buffer scales its batches, and a `Scaler` does the same for the
policy when it acts. Without a GPU, the same code runs on the host.
"""

import copy

import torch
from torch import nn

from alfbuf import ReplayBuffer, TensorSpec
from alfbuf.replay import Normalize, NStep, Scaler

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ENVS = 256
LIMIT = 40
GAMMA = 0.9
BATCH = 256
ROUNDS = 200
PUSHES = 3  # left, none and right
EXPLORATION = 0.2


class Pucks:
    """A batched simulator. An env that ends is reset in place, and its last state is never seen."""

    def __init__(self) -> None:
        self.position = self.random_positions()
        self.velocity = torch.zeros(ENVS, device=DEVICE)
        self.time = torch.randint(LIMIT, (ENVS,), device=DEVICE)

    def random_positions(self) -> torch.Tensor:
        return 2 * torch.rand(ENVS, device=DEVICE) - 1

    def observe(self) -> torch.Tensor:
        """Millimetres from a wall that is 5 m from the mark, and kilometres a step."""
        return torch.stack([1000 * (self.position + 5), self.velocity / 1000], dim=1)

    def step(self, action: torch.Tensor) -> dict[str, torch.Tensor]:
        self.velocity = 0.8 * self.velocity + 0.04 * (action - 1)
        self.position = self.position + self.velocity
        self.time = self.time + 1
        distance = self.position.abs()
        reward = (1 - 2 * distance).clamp(min=0)
        terminated = distance > 2
        truncated = self.time == LIMIT

        ended = terminated | truncated
        self.position = torch.where(ended, self.random_positions(), self.position)
        self.velocity = self.velocity.masked_fill(ended, 0)
        self.time = self.time.masked_fill(ended, 0)
        return {"reward": reward, "terminated": terminated, "truncated": truncated}


class Policy(nn.Module):
    """Takes raw observations. Its `values` take normalised ones, such as those of a batch."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        super().__init__()
        self.scaler = Scaler(buffer)
        self.values = nn.Sequential(
            nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, PUSHES)
        )

    @torch.no_grad()
    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        scaled = self.scaler({"observation": observation})["observation"]
        return self.values(scaled).argmax(dim=1)


def mean_reward(policy: Policy) -> float:
    pucks = Pucks()
    rewards = [pucks.step(policy(pucks.observe()))["reward"] for _ in range(2 * LIMIT)]
    return float(torch.stack(rewards).mean())


def main() -> None:
    torch.manual_seed(0)
    spec = {
        "observation": TensorSpec((2,)),
        "action": TensorSpec((), torch.int64),
        "reward": TensorSpec(()),
        "terminated": TensorSpec((), torch.bool),
        "truncated": TensorSpec((), torch.bool),
    }
    buffer = ReplayBuffer(
        spec,
        ENVS,
        128,
        episodes="no_final",
        transforms=[Normalize(min_std=1e-6), NStep(3, GAMMA)],
        device=DEVICE,
        sync=False,
        seed=0,
    )
    pucks = Pucks()
    policy = Policy(buffer).to(DEVICE)
    target_values = copy.deepcopy(policy.values)
    optimizer = torch.optim.Adam(policy.parameters(), lr=3e-3)

    def act(exploration: float) -> None:
        observation = pucks.observe()
        explores = torch.rand(ENVS, device=DEVICE) < exploration
        random_action = torch.randint(PUSHES, (ENVS,), device=DEVICE)
        action = torch.where(explores, random_action, policy(observation))
        buffer.add_batch({"observation": observation, "action": action, **pucks.step(action)})

    def learn() -> None:
        batch, _ = buffer.get_batch(BATCH)
        with torch.no_grad():
            best_next = target_values(batch["next_observation"]).amax(dim=1)
        target = batch["reward"] + batch["discount"] * best_next
        value = policy.values(batch["observation"]).gather(1, batch["action"][:, None])[:, 0]
        optimizer.zero_grad()
        nn.functional.mse_loss(value, target).backward()
        optimizer.step()

    for _ in range(LIMIT):
        act(exploration=1)
    policy.scaler.refresh(buffer)
    before = mean_reward(policy)

    for count in range(ROUNDS):
        act(EXPLORATION)
        learn()
        policy.scaler.refresh(buffer)
        if count % 10 == 0:
            target_values.load_state_dict(policy.values.state_dict())
    buffer.check()  # With sync=False, this is where a bad add or an empty draw raises.

    after = mean_reward(policy)
    print(f"the reward a step, of at most 1, went from {before:.2f} to {after:.2f}")
    assert after > 0.7


if __name__ == "__main__":
    main()
