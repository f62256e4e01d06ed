from stable_baselines3 import DQN

from alfbuf.data.sb3 import SB3ReplayBuffer

model = DQN("MlpPolicy", "CartPole-v1", buffer_size=10_000, replay_buffer_class=SB3ReplayBuffer)
model.learn(200)
assert len(model.replay_buffer.buffer) == 200
