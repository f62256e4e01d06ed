"""Prioritized sequences with burn-in and stored recurrent state, as in R2D2.

A recurrent Q-network plays CartPole without seeing the velocities. Each row stores the state that
the network had before it, and the learner warms that stale state up on a few burn-in rows.
The run is short: it shows the data flow, and does not solve the task.
"""

import gymnasium
import torch
from torch import nn

from alfbuf import ReplayBuffer, TensorSpec
from alfbuf.envs import step_spec
from alfbuf.replay import Prioritized

ENVS = 8
HIDDEN = 32
BURN_IN = 4
LENGTH = 8
GAMMA = 0.97

torch.manual_seed(0)
envs = gymnasium.make_vec("CartPole-v1", ENVS)
cell = nn.GRUCell(2, HIDDEN)
head = nn.Linear(HIDDEN, 2)
optimizer = torch.optim.Adam([*cell.parameters(), *head.parameters()], 2e-3)
buffer = ReplayBuffer(
    step_spec(envs) | {"state": TensorSpec((HIDDEN,))},
    num_environments=ENVS,
    max_length=1000,
    episodes="next_step",
    selector=Prioritized(alpha=0.9, beta=0.6),
)


def advance(observation: torch.Tensor, state: torch.Tensor, is_first: torch.Tensor) -> torch.Tensor:
    return cell(observation[:, ::2], state * ~is_first[:, None])


def learn() -> float:
    # One row more than is learned from: the last one only gives a value to bootstrap from.
    batch, info = buffer.get_batch(32, LENGTH + 1, boundary="pad", burn_in=BURN_IN)
    state = batch["state"][:, 0]
    values = []
    for t in range(BURN_IN + LENGTH + 1):
        with torch.set_grad_enabled(t >= BURN_IN):
            state = advance(batch["observation"][:, t], state, info.is_first[:, t])
            values.append(head(state))
    q = torch.stack(values, 1)

    # After a time limit the next row is a final row, so its observation is the true last one.
    following = q[:, 1:].detach().amax(-1) * ~batch["terminated"][:, :-1]
    taken = q.gather(-1, batch["action"][..., None])[:, :-1, 0]
    mask = info.mask[:, :-1]  # false on burn-in, padding and final rows
    errors = (batch["reward"][:, :-1] + GAMMA * following - taken).abs() * mask

    loss = (info.importance_weights * errors.square().sum(1)).sum() / mask.sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    priorities = 0.9 * errors.amax(1) + 0.1 * errors.sum(1) / mask.sum(1)
    buffer.update_priority(info.env_ids, info.positions, priorities)
    return priorities.mean().item()


observation, _ = envs.reset(seed=0)
state = torch.zeros(ENVS, HIDDEN)
is_first = torch.ones(ENVS, dtype=torch.bool)
is_final = torch.zeros(ENVS, dtype=torch.bool)
for step in range(1, 301):
    with torch.no_grad():
        next_state = advance(torch.as_tensor(observation), state, is_first)
        greedy = head(next_state).argmax(-1)
    action = torch.where(torch.rand(ENVS) < 0.3, torch.randint(2, (ENVS,)), greedy)
    next_observation, reward, terminated, truncated, _ = envs.step(action.numpy())
    row = {"observation": observation, "state": state, "action": action, "reward": reward}
    buffer.add_batch(row | {"terminated": terminated, "truncated": truncated})
    observation = next_observation
    state = next_state
    is_first = is_final
    is_final = torch.as_tensor(terminated | truncated)

    if step >= 50 and step % 2 == 0:
        priority = learn()
        if step % 50 == 0:
            print(f"{len(buffer):5} rows stored, mean priority of the batch {priority:.2f}")
envs.close()
