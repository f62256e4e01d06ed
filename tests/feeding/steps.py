"""Steps whose values say where they came from."""

import numpy as np
import torch

from alfbuf import ReplayBuffer, TensorSpec

SPEC = {"x": TensorSpec((), torch.int64)}

STEP = {
    "observation": TensorSpec((2,)),
    "reward": TensorSpec(()),
    "terminated": TensorSpec((), torch.bool),
    "truncated": TensorSpec((), torch.bool),
}


def counting(steps, envs=1, base=0, **options):
    """A buffer in which x is ``base + 100 * env + position``."""
    buffer = ReplayBuffer(SPEC, envs, options.pop("max_length", max(steps, 8)), **options)
    if steps:
        buffer.extend({"x": base + 100 * np.arange(envs)[:, None] + np.arange(steps)})
    return buffer
