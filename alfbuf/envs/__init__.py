"""Specs from gymnasium's spaces, and a vector env that steps in other processes."""

from alfbuf.envs.spaces import spec_from_space, step_spec

__all__ = ["spec_from_space", "step_spec"]
