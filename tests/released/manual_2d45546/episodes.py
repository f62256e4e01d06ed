import gymnasium

from alfbuf import ReplayBuffer
from alfbuf.envs import step_spec

env = gymnasium.make("CartPole-v1", max_episode_steps=3)
buffer = ReplayBuffer(step_spec(env), 1, 100, episodes="same_step")

observation, _ = env.reset(seed=0)
for _ in range(6):
    following, reward, terminated, truncated, _ = env.step(0)
    step = dict(observation=observation, action=0, reward=reward)
    buffer.add(step | dict(terminated=terminated, truncated=truncated), final_observation=following)
    observation = env.reset()[0] if terminated or truncated else following

assert len(buffer) == 8  # six steps and two final rows

def add_atari_step(buffer, step, next_observation, infos):
    final = next_observation.copy()
    for env in step["truncated"].nonzero()[0]:  # nothing bootstraps from the other endings
        final[env] = infos["final_obs"][env]
    buffer.add_batch(step, final_observation=final)
