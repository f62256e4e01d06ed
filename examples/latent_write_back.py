"""Sequences that run over episode ends, with latent states written back, as in DreamerV3.

A recurrent model learns to predict Pendulum's next observation. A window starts from the latent
state stored in its first row, and the fresh states replace the stored ones for later windows.
"""

import gymnasium
import torch
from torch import nn

from alfbuf import ReplayBuffer, TensorSpec
from alfbuf.envs import step_spec

ENVS = 8
LATENT = 32
LENGTH = 12

torch.manual_seed(0)
envs = gymnasium.make_vec("Pendulum-v1", ENVS, max_episode_steps=30)
buffer = ReplayBuffer(
    step_spec(envs) | {"latent": TensorSpec((LATENT,))},  # the state before the row
    num_environments=ENVS,
    max_length=200,
    episodes="next_step",
)

observation, _ = envs.reset(seed=0)
envs.action_space.seed(0)
for _ in range(200):
    action = envs.action_space.sample()
    next_observation, reward, terminated, truncated, _ = envs.step(action)
    row = {"observation": observation, "action": action, "latent": torch.zeros(ENVS, LATENT)}
    buffer.add_batch(row | {"reward": reward, "terminated": terminated, "truncated": truncated})
    observation = next_observation
envs.close()

cell = nn.GRUCell(4, LATENT)
head = nn.Linear(LATENT, 3)
optimizer = torch.optim.Adam([*cell.parameters(), *head.parameters()], 1e-2)
for update in range(151):
    batch, info = buffer.get_batch(16, LENGTH)  # boundary="cross" is the default
    inputs = torch.cat([batch["observation"], batch["action"]], -1)
    latent = batch["latent"][:, 0]
    states = []
    for t in range(LENGTH - 1):
        latent = cell(inputs[:, t], latent * ~info.is_first[:, t, None])
        states.append(latent)
    latents = torch.stack(states, 1)

    # The mask is false on final rows, so nothing is predicted across a reset.
    errors = (head(latents) - batch["observation"].diff(dim=1)).square().sum(-1)
    loss = errors[info.mask[:, :-1]].mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

    # Ids [B, 1] broadcast against positions [B, T - 1]. Rows that are gone would be skipped.
    positions = info.positions[:, None] + torch.arange(1, LENGTH)
    buffer.set_field("latent", info.env_ids[:, None], positions, latents)

    if update % 50 == 0:
        written = buffer.gather_all()[0]["latent"].any(-1).float().mean()
        print(f"update {update:3}: loss {loss.item():.4f}, {written:.0%} of rows hold a latent")
