import gymnasium
import torch

from alfbuf import ReplayBuffer, TensorSpec
from alfbuf.envs import step_spec
from alfbuf.replay import Online

envs = gymnasium.make_vec("Pendulum-v1", 4, max_episode_steps=30)
spec = step_spec(envs) | {"latent": TensorSpec((16,))}  # the state before the row
buffer = ReplayBuffer(spec, 4, 1000, episodes="next_step", selector=Online())

observation, _ = envs.reset(seed=0)
for _ in range(100):
    step = dict(
        observation=observation, action=envs.action_space.sample(), latent=torch.zeros(4, 16)
    )
    observation, reward, terminated, truncated, _ = envs.step(step["action"])
    buffer.add_batch(step | dict(reward=reward, terminated=terminated, truncated=truncated))

cell, head = torch.nn.GRUCell(4, 16), torch.nn.Linear(16, 3)
batch, info = buffer.get_batch(8, 12)
inputs = torch.cat([batch["observation"], batch["action"]], -1)
states = [batch["latent"][:, 0]]
for t in range(11):
    states.append(cell(inputs[:, t], states[-1] * ~info.is_first[:, t, None]))
latents = torch.stack(states[1:], 1)
errors = (head(latents) - batch["observation"][:, 1:]).square()
errors[info.mask[:, :-1]].mean().backward()  # nothing is predicted across a reset

positions = info.positions[:, None] + torch.arange(1, 12)
buffer.set_field("latent", info.env_ids[:, None], positions, latents)
