"""Reinforcement-learning experience for PyTorch: fast, shared, and saved with the model."""

from alfbuf import nest
from alfbuf.specs import BoundedTensorSpec, TensorSpec, spec_like

__all__ = ["BoundedTensorSpec", "TensorSpec", "nest", "spec_like"]
