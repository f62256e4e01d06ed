import gymnasium
import torch

from alfbuf import ReplayBuffer
from alfbuf.collect import Actors
from alfbuf.envs import step_spec
from alfbuf.replay import NStep, Prioritized, SamplesPerInsert

envs = gymnasium.make_vec("CartPole-v1", 8)
parts = dict(selector=Prioritized(alpha=0.6, beta=0.4), transforms=[NStep(3, gamma=0.99)])
buffer = ReplayBuffer(step_spec(envs), 8, max_length=10_000, episodes="next_step", **parts)

observation, _ = envs.reset(seed=0)
for _ in range(200):
    step = dict(observation=observation, action=envs.action_space.sample())
    observation, reward, terminated, truncated, _ = envs.step(step["action"])
    buffer.add_batch(step | dict(reward=reward, terminated=terminated, truncated=truncated))

class Policy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q = torch.nn.Linear(4, 2)

    def forward(self, observation, is_first, env_ids):
        return torch.multinomial(self.q(observation).softmax(1), 1)[:, 0], {}


policy = Policy()
optimizer = torch.optim.SGD(policy.parameters(), 1e-3)


def learn(batch, info):
    best = policy.q(batch["next_observation"]).amax(1).detach()
    value = policy.q(batch["observation"]).gather(1, batch["action"][:, None])[:, 0]
    error = batch["reward"] + batch["discount"] * best - value
    optimizer.zero_grad()
    (info.importance_weights * error**2).mean().backward()
    optimizer.step()
    return error.abs()


batch, info = buffer.get_batch(256)
buffer.update_priority(info.env_ids, info.positions, learn(batch, info))

def make_env():
    return gymnasium.make("CartPole-v1")


if __name__ == "__main__":
    parts["limiter"] = SamplesPerInsert(ratio=8, min_size=200, tolerance=1000)
    buffer = ReplayBuffer(
        step_spec(envs), 8, 10_000, episodes="same_step", allow_multiprocess=True, **parts
    )
    with Actors(make_env, policy, buffer, num_actors=2, seed=0) as actors:
        for _ in range(100):
            batch, info = actors.get_batch(64)
            buffer.update_priority(info.env_ids, info.positions, learn(batch, info))
            actors.publish()  # the new weights

if __name__ == "__main__":
    agent = torch.nn.ModuleDict({"policy": policy, "buffer": buffer})
    torch.save(agent.state_dict(), "agent.pt")
    agent.load_state_dict(torch.load("agent.pt"))
