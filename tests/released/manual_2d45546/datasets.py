import numpy as np

from alfbuf.data import from_arrays
from alfbuf.replay import NStep

arrays = {"observation": np.arange(5.0), "reward": np.ones(5), "terminated": [0, 1, 0, 0, 0]}
buffer = from_arrays(arrays, episodes="no_final", episode_ends=[2, 5], transforms=[NStep(1, 0.9)])
batch, info = buffer.get_batch(64)
assert 4 not in batch["observation"]  # it is truncated, and what came next is lost
