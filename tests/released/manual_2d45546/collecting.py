import gymnasium
import torch

from alfbuf.collect import RolloutSampler

network = torch.nn.Linear(4, 2)


def policy(observation, is_first, env_ids):
    choices = torch.distributions.Categorical(logits=network(observation))
    action = choices.sample()
    return action, {"log_prob": choices.log_prob(action)}


if __name__ == "__main__":
    env_fns = [lambda: gymnasium.make("CartPole-v1")] * 8
    with RolloutSampler(env_fns, policy, horizon=32, seed=0) as sampler:
        rollout = sampler.collect()
    assert rollout.steps["extras"]["log_prob"].shape == (8, 32)
