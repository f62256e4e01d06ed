"""Writes a run folder as a fixture: `python -m tests.released.make_runs NAME FOLDER`.

Each was made once, with the release that its name gives, and is never made again.
"""

import sys

from alfbuf.experiments import load_config, train
from tests.released.make_fixtures import SHORT_RUN, SMALL_REPLAY

RUNS = {
    # Its SAC worked out gradients by hand.
    "sac_2d45546": ("sac_pendulum", [*SMALL_REPLAY, "SAC.autograd=False"]),
    "ppo_format_2": (
        "ppo_cartpole",
        [
            "make_env.env='Pendulum-v1'",
            "OnPolicy.num_envs=2",
            "OnPolicy.horizon=50",
            "PPO.scale_observations=True",
            "PPO.scale_rewards=True",
            "train.log_every=100",
        ],
    ),
}

if __name__ == "__main__":
    config, bindings = RUNS[sys.argv[1]]
    load_config(config, bindings=[*SHORT_RUN, *bindings])
    train(sys.argv[2])
