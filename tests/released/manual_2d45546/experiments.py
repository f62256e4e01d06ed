import gin
from torch import nn

from alfbuf.experiments import load_config, score, train


@gin.configurable
def linear(input_spec, outputs):
    return nn.Linear(input_spec.numel, outputs)


if __name__ == "__main__":
    load_config("dqn_cartpole", bindings=["DQN.network = @linear", "train.max_steps = 2000"])
    summary = train("runs/linear")
    assert score("runs/linear")["eval_return"] == summary["eval_return"]

from alfbuf.envs import step_spec
from alfbuf.experiments import WithBindings

load_config(bindings=["ReplayBuffer.max_length = 500", "make_env.env = 'Acrobot-v1'"])
env_fn = WithBindings("make_env")  # for SharedVectorEnv, RolloutSampler or Actors
buffer = gin.get_configurable("ReplayBuffer")(step_spec(env_fn()), num_environments=4)
assert buffer.max_length == 500
