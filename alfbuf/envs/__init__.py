"""Specs from gymnasium's spaces, and a vector env that steps in other processes.

A step of `SharedVectorEnv` (vector.py) passes through these modules, from the caller to the env:

1. pool.py writes the actions to shared arrays, and works out which workers have to step.
2. processes.py sends each of those workers a request, over the channel of channel.py.
3. worker.py receives the request in the worker's process.
4. runners.py steps each env, and writes its results to the shared arrays.
"""

from alfbuf.envs.spaces import spec_from_space, step_spec
from alfbuf.envs.vector import SharedVectorEnv

__all__ = ["SharedVectorEnv", "spec_from_space", "step_spec"]
