import gymnasium

from alfbuf import ReplayBuffer
from alfbuf.envs import step_spec
from alfbuf.replay import NStep, Prioritized

envs = gymnasium.make_vec("CartPole-v1", 8)
buffer = ReplayBuffer(
    step_spec(envs),
    num_environments=8,
    max_length=100_000,
    episodes="next_step",
    selector=Prioritized(alpha=0.6, beta=0.4),
    transforms=[NStep(3, gamma=0.99)],
)

observation, _ = envs.reset(seed=0)
for _ in range(100):
    step = dict(observation=observation, action=envs.action_space.sample())
    observation, reward, terminated, truncated, _ = envs.step(step["action"])
    buffer.add_batch(step | dict(reward=reward, terminated=terminated, truncated=truncated))

batch, info = buffer.get_batch(256)  # adds next_observation and discount
buffer.update_priority(info.env_ids, info.positions, batch["reward"].abs())
