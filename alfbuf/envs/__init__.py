"""Specs from gymnasium's spaces, and a vector env that steps in other processes."""

from alfbuf.envs.spaces import spec_from_space, step_spec
from alfbuf.envs.vector import SharedVectorEnv

__all__ = ["SharedVectorEnv", "spec_from_space", "step_spec"]
